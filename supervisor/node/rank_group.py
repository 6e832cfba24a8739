"""Runs one attempt's consumers on this host: starts them, reports their news, and ends them.

A rank group decides nothing. It reports each failure with its true kind, and goes on until the
run's machine ends it. Each attempt gets new pipes to the ledger and the coordinator, so a
late message from a dead consumer cannot reach the next attempt.
"""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import attrs

from tenure.actors.collator.protocol import CollatorsWanted
from tenure.actors.consumer.protocol import (
    Failed,
    FirstStepTaken,
    Halted,
    Metered,
    Profiled,
    RankSpec,
    Recompiled,
    Returned,
    SampleSupply,
    StartAgain,
    StartProfile,
    TakeSnapshot,
    WarmupBatch,
)
from tenure.actors.coordinator.protocol import (
    COORDINATOR,
    Agreed,
    CloseAttempt,
    OpenAttempt,
    SnapshotAsked,
    Snapshotted,
)
from tenure.actors.hosts.protocol import StoreAddress
from tenure.actors.ledger.protocol import Covered, FrontierReset, ResetFrontier
from tenure.actors.phases import Phase
from tenure.actors.runtime.child import Child, Ending, Exit
from tenure.actors.runtime.descriptors import Descriptor, pipe
from tenure.actors.runtime.errors import ActorDied
from tenure.actors.template.protocol import Libraries, Warned
from tenure.data.slots.memory import free_bytes
from tenure.job.allowances import state_bytes_within
from tenure.job.errors import FailureKind, JobError
from tenure.job.schedule import Position
from tenure.loop.protocol import Assignment, Entered, RowFinished, RowKey, Skipped, StepsExpected
from tenure.supervisor.limits import LIMITS
from tenure.supervisor.node.collators import Collators, ServedRanks
from tenure.supervisor.node.context import Context
from tenure.supervisor.node.member import Member
from tenure.supervisor.node.nccl_files import NcclFiles
from tenure.supervisor.node.pipeline import DataPipeline
from tenure.supervisor.node.protocol import Network, rendezvous_for
from tenure.supervisor.node.retrying import Interrupted
from tenure.supervisor.node.snapshots import Snapshots
from tenure.supervisor.node.stalls import StallWatch
from tenure.supervisor.node.standby_pool import StandbyPool
from tenure.supervisor.node.templates import consumer_type
from tenure.supervisor.node.working import WorkWatch
from tenure.supervisor.policy.events import (
    AttemptEvent,
    DataFailed,
    Faulted,
    Lingered,
    Overdue,
    RankEntered,
    RankHalted,
    RankReturned,
    RankStartsAgain,
    StacksCollected,
    StepSkipped,
    StillWorking,
)
from tenure.supervisor.policy.failure import Failure
from tenure.supervisor.policy.generation import Generation
from tenure.supervisor.policy.timeouts import Timeouts


@attrs.frozen
class HostData:
    """What loads a job's samples on a host. A script has none of it."""

    pipeline: DataPipeline
    ledger: Child
    collators: Collators


@attrs.frozen(kw_only=True)
class HostResources:
    """The things of a host that outlive an attempt, and that a rank group works with."""

    data: HostData | None
    snapshots: Snapshots
    standbys: StandbyPool
    timeouts: Timeouts
    losses: Descriptor
    batches: defaultdict[int, Descriptor]
    """For each rank, the memory in which a script's loaders leave their batches."""
    dtensor_shapes: dict[int, bytes]
    """For each rank, what its last consumer has worked out about DTensor operations."""
    rows: dict[RowKey, bytes]
    """The finished rows of the evaluations that no snapshot has passed."""


class RankGroup:
    """This host's consumers in one attempt, with their ends of the ledger and the coordinator."""

    def __init__(
        self,
        context: Context,
        generation: Generation,
        assignment: Assignment,
        host: HostResources,
        report: Callable[[AttemptEvent | Agreed | Snapshotted | StepsExpected], None],
    ) -> None:
        self.generation = generation
        self.assignment = assignment
        self.spec = assignment.attempt
        self.number = self.spec.number
        self.position = self.spec.start
        """How far the ranks have committed."""
        self.members: list[Member] = []
        self.reused = 0
        """How many samples were in the slots when the attempt began."""
        self.shards = 0
        """How many ranks write a shard of each snapshot, or 0 if rank 0 writes it whole."""
        self.recovery_s: float | None = None
        self.recovery_parts: dict[str, float] | None = None
        self._context = context
        self._host = host
        self._report = report
        self._standbys = host.standbys.take(self.spec.standbys)
        self._entered: set[int] = set()
        self._nccl_files = NcclFiles(context.templates.sweep_later)
        self._sending_s: float | None = None
        """While the ranks wait for spares, how long the last snapshot took to reach other hosts."""
        self._is_over = self._is_starved = False
        self._setting_up = contextlib.ExitStack()
        self._stalls = StallWatch(context.waits)
        self._work = WorkWatch(host.timeouts, assignment.ranks, is_script=assignment.is_script)
        self._profile: asyncio.Future[Profiled] | None = None
        record = context.record("coordinator")
        self.coordinator = record.running or context.fork_actor(
            record, COORDINATOR, self._on_coordinator
        )

    @property
    def entered(self) -> bool:
        """Whether all of this host's ranks are in the loop."""
        return len(self._entered) == len(self.assignment.own_ranks)

    @property
    def _helpers(self) -> list[Child]:
        """The actors whose death ends the attempt."""
        data = self._host.data
        return [self.coordinator, data.ledger] if data else [self.coordinator]

    # Starting

    def start(self, network: Network) -> None:
        context = self._context
        self.coordinator.on_message = self._on_coordinator
        for helper in self._helpers:
            helper.exited.add_done_callback(self._on_helper_exit)
        pipes = self._connect(network)
        # Steps that are replayed under another split end in other weights, so later rows go too.
        self._keep_rows(lambda step: (step, False) == self.position.order)
        rendezvous = rendezvous_for(network, f"attempt-{self.number}", self.assignment.ranks)
        watch = context.waits.watching("setting up", lambda: [m.child for m in self.members])
        self._setting_up.enter_context(watch)
        self._starting = context.spawner.background(self._start_ranks(rendezvous, pipes))
        if data := self._host.data:
            data.pipeline.on_trouble = lambda: self._on_data_trouble(data.pipeline)
            context.spawner.background(self._count_reused(data.pipeline))
            self._on_data_trouble(data.pipeline)

    def _connect(self, network: Network) -> dict[int, tuple[Descriptor, SampleSupply | None]]:
        """Gives the ledger and the coordinator new pipes, and returns each rank's ends of those."""
        assignment, position, schedule = self.assignment, self.position, self.assignment.schedule
        votes = {rank: pipe() for rank in assignment.own_ranks}
        commits, supplies = self._connect_ledger(self._host.data) if self._host.data else (None, {})
        # The coordinator may hold back this many commits from the ledger without starving a rank.
        every = assignment.policy.snapshot_every or math.inf
        slack = int(min(assignment.ahead_steps, assignment.retained_steps, every))
        voters = tuple(ends[0] for ends in votes.values())
        form = OpenAttempt(
            self.number, position, commits, voters, slack, assignment.ranks, schedule
        )
        is_follower = 0 not in assignment.own_ranks
        relay = network.attach(self.number, ranks=len(voters))
        self.coordinator.tell(attrs.evolve(form, store_relay=relay, is_follower=is_follower))
        return {rank: (votes[rank][1], supplies.get(rank)) for rank in assignment.own_ranks}

    def _connect_ledger(self, data: HostData) -> tuple[Descriptor, dict[int, SampleSupply]]:
        """Resets the ledger, and returns the coordinator's pipe to it and each rank's supply."""
        position, schedule = self.position, self.assignment.schedule
        commits = pipe()
        reads = {rank: pipe() for rank in self.assignment.own_ranks}
        horizon, epoch = schedule.horizon(position), position.cursor.epoch
        reset = FrontierReset(self.number, position.step, horizon, schedule.end_step, epoch)
        readers = {rank: ends[0] for rank, ends in reads.items()}
        data.ledger.tell(ResetFrontier(reset, commits[0], readers))
        ring = data.pipeline.ring
        supplies = {
            rank: SampleSupply(ring, ends[1], self._rows_of(rank)) for rank, ends in reads.items()
        }
        return commits[1], supplies

    async def _start_ranks(
        self,
        rendezvous: Descriptor | StoreAddress | None,
        pipes: dict[int, tuple[Descriptor, SampleSupply | None]],
    ) -> None:
        host, own_ranks = self._host, self.assignment.own_ranks
        await self._context.templates.await_free_gpus()
        # The standbys of all hosts are one process group, which a new fork could not join.
        if self.spec.standbys and self._standbys.keys() != set(own_ranks):
            return self._fail(Failure("standby", "it had just been lost", kind=FailureKind.DEATH))
        snapshot = host.snapshots.current
        for rank in own_ranks:
            coordinator, samples = pipes.pop(rank)
            spec = RankSpec(
                code=self.generation.job.code,
                assignment=self.assignment,
                rank=rank,
                samples=samples,
                coordinator=coordinator,
                rendezvous=rendezvous,
                snapshot=snapshot.memories if snapshot else {},
                shards=snapshot.count if snapshot else 0,
                losses=host.losses,
                batches=host.batches[rank],
                dtensor_shapes=host.dtensor_shapes.get(rank, b""),
            )
            try:
                await self._start_rank(spec)
            except JobError as error:
                # Processes that kept dying may live next time. An import that raised will not.
                kind = FailureKind.DEATH if isinstance(error, Interrupted) else FailureKind.DATA
                return self._fail(attrs.evolve(Failure.of(error), kind=kind))
        self.owe_spares(0.0)
        if host.data:
            served = ServedRanks(
                [member.child for member in self.members],
                host.data.pipeline.ring,
                self.assignment.threads_shared_by,
                lambda error: self._fail(Failure.of(error)),
            )
            self._connect_collators(served)

    async def _start_rank(self, spec: RankSpec) -> None:
        rank, record = spec.rank, self._context.record("consumer", spec.rank)

        def on_message(message: object) -> None:
            self._on_consumer(member, message)

        if standby := self._standbys.get(rank):
            child = standby.take_over(spec, on_message)
        else:
            job = self.generation.job
            child = await self._context.templates.fork(
                job, record.name, consumer_type(job), on_message, spec, echo=rank == 0
            )
        member = Member(rank, record, record.add_incarnation(child))
        self.members.append(member)
        self._context.spawner.background(member.watch_for_death(self._can_take_over_early))
        child.hang_limits = self._host.timeouts
        child.on_hang = lambda _, hang: self._on_overdue(member, hang)
        child.exited.add_done_callback(lambda done: self._on_exit(member, done.result()))

    def _can_take_over_early(self) -> bool:
        """Whether the next attempt may begin while the kernel still frees a dead rank's memory."""
        # A GPU may go on writing to a snapshot's buffer until the process is quite gone.
        if self.assignment.cuda:
            return False
        if self._host.standbys.describe() == "ready":  # They have run the set-up beside it.
            return True
        if any(member.may_hold_exclusively for member in self.members):
            return False
        return free_bytes() > sum(member.peak_bytes for member in self.members)

    def _connect_collators(self, served: ServedRanks | None) -> None:
        if data := self._host.data:
            data.collators.serve(self.generation.job, served, data.pipeline.workers)

    async def _count_reused(self, pipeline: DataPipeline) -> None:
        if view := await pipeline.view():
            self.reused = sum(view.counts[state] for state in ("ready", "leased", "retained"))

    # Snapshots and evaluation rows

    def acknowledge(self, position: Position, sending_s: float) -> None:
        """Frees the slots that the newest snapshot covers, and lets another be taken."""
        if not self._is_over:
            horizon = self.assignment.schedule.horizon(position)
            self.coordinator.tell(
                Covered(self.number, position.step, horizon, position.cursor.epoch)
            )
            self.owe_spares(sending_s)

    def owe_spares(self, sending_s: float) -> None:
        """Gives the ranks the buffers for the next snapshot, as soon as those are free."""
        self._sending_s = sending_s
        self.offer_spares()

    def offer_spares(self) -> None:
        if self._is_over or self._sending_s is None:
            return
        if spares := self._host.snapshots.offer(self.assignment.own_ranks):
            for member in self.members:
                member.child.tell(attrs.evolve(spares, sending_s=self._sending_s))
            self._sending_s = None

    def on_torn(self, position: Position) -> None:
        """Has the ranks take a snapshot again. A lone rank has asked itself to already."""
        text = f"the snapshot of step {position.step} changed while it was copied, and is dropped"
        self._context.journal.record("snapshot_dropped", text, step=position.step)
        self.owe_spares(0.0)
        if self.assignment.ranks > 1:
            self.coordinator.tell(SnapshotAsked(self.number, position))

    def ask_for_snapshot(self) -> None:
        if self.assignment.ranks > 1:  # They must all take it at the same boundary.
            self.coordinator.tell(SnapshotAsked(self.number))
        elif self.members:
            self.members[0].child.tell(TakeSnapshot())

    def forget_rows(self, covered: Position) -> None:
        """Drops the rows of the evaluations that a snapshot has passed."""
        self._keep_rows(lambda step: (step, False) >= covered.order)

    def _keep_rows(self, is_wanted: Callable[[int], bool]) -> None:
        rows = self._host.rows
        for key in [key for key in rows if not is_wanted(key.step)]:
            del rows[key]

    def _rows_of(self, rank: int) -> dict[RowKey, bytes]:
        """Returns the finished rows among the evaluation groups that fall to this rank."""
        ranks, lanes = self.assignment.ranks, self.assignment.lengths.lanes
        # The groups are dealt out in turn: to a stream's lanes if it has any, and so to the ranks.
        return {
            key: row
            for key, row in self._host.rows.items()
            if key.group % lanes.get(key.source, ranks) % ranks == rank
        }

    # Looking at the ranks

    def profile(self, order: StartProfile) -> "asyncio.Future[Profiled]":
        if self._profile and not self._profile.done():
            raise JobError("a profile is being recorded already")
        if self._is_over or not self.entered:
            raise JobError("the training loop is not running yet; try again in a moment")
        self._profile = asyncio.Future()
        self.members[0].child.tell(order)
        return self._profile

    def watch_for_stalls(self) -> None:
        if snapshot := self._host.snapshots.current:
            self._host.timeouts.state_bytes = snapshot.size_bytes
        else:
            peak_bytes = max((member.peak_bytes for member in self.members), default=0)
            self._host.timeouts.state_bytes = state_bytes_within(peak_bytes)
        if self.entered and not self._is_over:
            ranks = [member.child for member in self.members if not member.outcome]
            self._stalls.on_tick(ranks)
            if self._work.has_seen_work(ranks):
                self._report(StillWorking(self.number))

    def renew_limits(self) -> None:
        for member in self.members:
            member.child.excuse()

    def note_nccl_files(self, every_s: float = 0.0) -> None:
        children = (member.child for member in self.members)
        self._nccl_files.note(
            (child.pid for child in children if child.pid and child.alive), every_s
        )

    async def collect_stacks(self, clock: int) -> StacksCollected:
        """Finds where each rank is, after the limit of this clock has run out on one of them."""
        # A rank that a signal has stopped is no sign that the limit was too short.
        if not any(member.child.stopped for member in self.members):
            self._host.timeouts.on_hang(clock)
        stacks = await asyncio.gather(*(member.stack() for member in self.members))
        return StacksCollected(self.number, stacks)

    # Ending

    async def end(self, returned: bool) -> None:
        """Ends the consumers, and returns once all that they said has been reported."""
        self._is_over = True
        self._starting.cancel()
        for standby in self._standbys.values():
            if all(member.child is not standby.child for member in self.members):
                standby.child.kill()
        self._connect_collators(None)
        self._setting_up.close()
        self._stalls.close()
        for helper in self._helpers:
            helper.exited.remove_done_callback(self._on_helper_exit)
        self.note_nccl_files()
        await asyncio.gather(*(member.stop(returned) for member in reversed(self.members)))
        with contextlib.suppress(ActorDied):  # It first reads the votes that are left in its pipes.
            await self.coordinator.ask(CloseAttempt())
        await self._await_stuck_ranks()
        self._nccl_files.remove()
        self._on_profiled(Profiled(0, 0, error="the training process ended before those steps did"))

    async def _await_stuck_ranks(self) -> None:
        """Gives killed processes that hang in the kernel more time, and reports those that stay."""
        if stuck := [member for member in self.members if member.child.alive]:
            self._report(Lingered(self.number))
            limit_s = LIMITS.reaping_s + sum(member.freeing_s for member in stuck)
            await asyncio.wait([member.child.exited for member in stuck], timeout=limit_s)
        for member in stuck:
            if member.child.alive:
                cause = (
                    f"rank {member.rank} (PID {member.child.pid}) was killed and does not end, as "
                    "when its GPU has fallen off the bus; look at `dmesg` and `nvidia-smi`, since "
                    "this machine may need a reboot"
                )
                self._fail(
                    Failure(member.record.name, cause, kind=FailureKind.UNREAPED, rank=member.rank)
                )

    # News

    def _on_coordinator(self, message: Any) -> None:
        if isinstance(message, Snapshotted):
            self.shards = message.shards
        elif isinstance(message, Agreed):
            self.position = message.position
            if not message.evaluation and self.position.step == self.spec.start.step + 1:
                self.note_nccl_files()
            # Forking sooner would take the cores from a replay.
            first_new_step = max(self.spec.start.step, self.spec.highest_step) + 1
            if not message.evaluation and self.position.step == first_new_step:
                self._fork_ahead()
        self._report(message)

    def _fork_ahead(self) -> None:
        """Gets plain forks ready for the next restart, which is what the default policy wants."""
        if self.assignment.policy.standby is None:
            for member in self.members:
                name, echo = member.record.name, member.rank == 0
                self._context.templates.fork_ahead(self.generation.job, name, echo)

    async def _preload(self, libraries: tuple[Libraries, ...]) -> None:
        if await self._context.templates.preload(self.generation.job, libraries):
            self._fork_ahead()

    def _on_consumer(self, member: Member, message: object) -> None:
        match message:
            case Metered():
                member.metered = message
            case RowFinished(key, row):
                self._host.rows[key] = row
            case WarmupBatch():
                self._host.standbys.keep_warmup_batch(self.generation, member.rank, message)
            case Recompiled():
                self._host.standbys.on_recompiled(self.generation)
            case Skipped():
                self._report(StepSkipped(self.number, message))
            case Profiled():
                self._on_profiled(message)
            case FirstStepTaken(libraries, dtensor_shapes, holds_exclusively):
                member.may_hold_exclusively = holds_exclusively
                self._host.dtensor_shapes[member.rank] = dtensor_shapes
                self._context.spawner.background(self._preload(libraries))
            case CollatorsWanted() if self._host.data:
                self._host.data.collators.on_wanted(self._host.data.pipeline.workers)
            case StepsExpected():
                self._report(message)
            case StartAgain():
                member.outcome = message
                self._report(RankStartsAgain(self.number, message))
            case Warned(text):
                self._context.journal.warn_once(text)
            case Entered():
                self._on_entered(member, message)
            case Failed(phase=Phase.AFTER_THE_LOOP, kind=FailureKind.CLEAN_EXIT):
                # A `sys.exit(0)` after the loop is a return. Its peers may have the model to save.
                self._on_consumer(member, Returned({}))
            case Failed():
                member.outcome = message
                self._fail(member.failure_of(message))
            case Halted():
                member.outcome = message
                self._report(RankHalted(self.number, member.rank))
            case Returned(logged):
                member.outcome = message
                self._report(RankReturned(self.number, member.rank, logged))

    def _on_entered(self, member: Member, entered: Entered) -> None:
        self._entered.add(member.rank)
        self.shards = entered.shards
        self.note_nccl_files()
        if self.entered:
            self._setting_up.close()
        self._report(RankEntered(self.number, member.rank, entered, self.reused))

    def _on_profiled(self, result: Profiled) -> None:
        if self._profile and not self._profile.done():
            self._profile.set_result(result)

    def _on_exit(self, member: Member, exit: Exit) -> None:
        if member.outcome or exit.kind is Ending.STOPPED or self._is_over:
            return  # It has said why it ends, or we have ended it ourselves.
        failure = attrs.evolve(
            _death(member.record.name, exit),
            rank=member.rank,
            phase=Phase(exit.beat.phase),
            unnoticed_s=time.monotonic() - member.died_s if member.died_s else 0.0,
        )
        self._fail(failure)

    def _on_helper_exit(self, exited: "asyncio.Future[Exit]") -> None:
        if not self._is_over:
            actor = "coordinator" if exited is self.coordinator.exited else "ledger"
            self._fail(_death(actor, exited.result()))

    def _on_overdue(self, member: Member, hang: Exit) -> None:
        """Leaves a hanging rank alive, so that the stacks can show which rank is to blame."""
        child = member.child
        if member.outcome or self._is_over:
            return child.kill()
        clock = 0 if child.stopped else child.last_beat().clock
        self._report(Overdue(self.number, member.rank, hang.cause, clock, child.overdue_s))

    def _on_data_trouble(self, pipeline: DataPipeline) -> None:
        """Reports, once, that the workers cannot deliver some sample."""
        failure, stuck = pipeline.trouble, pipeline.stuck
        if stuck and stuck.attempt == self.number:
            sample, name = stuck.sample, stuck.sample.describe(self.assignment.schedule.kind)
            cause = f"{name} failed {stuck.tries} times: {sample.cause}"
            failure = Failure("loader", cause, sample.detail, FailureKind.DATA, is_bad_sample=True)
        if failure and not self._is_starved:
            self._is_starved = True
            self._report(DataFailed(self.number, failure))

    def _fail(self, failure: Failure) -> None:
        self._report(Faulted(self.number, failure))


def _death(actor: str, exit: Exit) -> Failure:
    """Returns the failure for a process that has died, or that `tenure restart` has killed."""
    kind = FailureKind.REQUESTED if exit.kind is Ending.RESTARTED else FailureKind.DEATH
    return Failure(actor, exit.cause, exit.detail, kind)
