"""One attempt's consumers on this host: starting them, passing on their news, and ending them."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

import attrs

from tenure.actors.consumer.protocol import (
    Failed,
    Halted,
    Metered,
    Profiled,
    RankSpec,
    Returned,
    StartProfile,
    TakeSnapshot,
    Used,
    WarmupBatch,
)
from tenure.actors.coordinator.protocol import (
    COORDINATOR,
    Agreed,
    Disband,
    Form,
    SnapshotAsked,
    Snapshotted,
)
from tenure.actors.hosts.protocol import Meeting
from tenure.actors.ledger.protocol import Covered, FrontierReset, ResetFrontier
from tenure.actors.phases import Phase
from tenure.actors.runtime.child import Child, Ending, Exit
from tenure.actors.runtime.descriptors import Descriptor, pipe
from tenure.actors.runtime.errors import ActorDied
from tenure.actors.template.protocol import Warned
from tenure.job.errors import JobError, Kind
from tenure.job.schedule import Position
from tenure.loop.protocol import Assignment, Entered, RowFinished, RowKey, Skipped
from tenure.supervisor.limits import LIMITS
from tenure.supervisor.node.collators import Collators, Customers
from tenure.supervisor.node.context import Context
from tenure.supervisor.node.generations import Generation
from tenure.supervisor.node.member import Member
from tenure.supervisor.node.nccl_files import NcclFiles
from tenure.supervisor.node.pipeline import DataPipeline
from tenure.supervisor.node.protocol import Convene, Network, rendezvous_for
from tenure.supervisor.node.retrying import Interrupted
from tenure.supervisor.node.snapshots import Snapshots
from tenure.supervisor.node.standby_pool import StandbyPool
from tenure.supervisor.policy.events import (
    AttemptEvent,
    Faulted,
    Lingered,
    Overdue,
    PassedOver,
    RankEntered,
    RankHalted,
    RankReturned,
    Sighted,
    Starved,
)
from tenure.supervisor.policy.failure import Failure
from tenure.supervisor.policy.timeouts import Timeouts


@attrs.frozen
class Provisions:
    """What a host has ready for an attempt."""

    generation: Generation
    assignment: Assignment
    supply: DataPipeline
    collators: Collators
    ledger: Child
    snapshots: Snapshots
    timeouts: Timeouts
    losses: Descriptor
    rows: dict[RowKey, bytes]
    """The finished rows of the evaluations that no snapshot has passed."""
    reserve: StandbyPool
    on_warmup_batch: Callable[[int, WarmupBatch], None]


class RankGroup:
    def __init__(
        self,
        context: Context,
        order: Convene,
        provisions: Provisions,
        report: Callable[[AttemptEvent | Agreed | Snapshotted], None],
    ) -> None:
        self.number = order.attempt
        self.assignment = provisions.assignment
        self.generation = provisions.generation
        self.position = self.assignment.position
        self.members: list[Member] = []
        self.reused = self.parts = 0
        self.recovery_s: float | None = None
        self.recovery_parts: dict[str, float] | None = None
        self._standbys = provisions.reserve.take(order.standbys)
        self._context = context
        self._order = order
        self._provisions = provisions
        self._report = report
        self._entered: set[int] = set()
        self._nccl_files = NcclFiles(context.templates.sweep_later)
        self._owed: dict[int, float] = {}
        """The ranks that wait for a spare, each with how long its last snapshot took to carry."""
        self._is_over = self._is_starved = False
        self._setting_up = contextlib.ExitStack()
        self._profile: asyncio.Future[Profiled] | None = None
        seat = context.seat("coordinator")
        self.coordinator = seat.occupant or context.start_own(
            seat, COORDINATOR, self._on_coordinator
        )

    @property
    def entered(self) -> bool:
        return len(self._entered) == len(self.assignment.own_ranks)

    def form(self, network: Network) -> None:
        assignment, context = self.assignment, self._context
        self.coordinator.on_message = self._on_coordinator
        for helper in (self.coordinator, self._provisions.ledger):
            helper.exited.add_done_callback(self._on_helper_exit)
        self._provisions.supply.on_trouble = self._on_trouble
        ends = self._connect(network)
        # Steps that are replayed under another split end in other weights, so later rows go too.
        self._keep_rows(lambda step: (step, False) == self.position.order)
        rendezvous = rendezvous_for(network, f"attempt-{self.number}", assignment.ranks)
        watch = context.waits.watching("setting up", lambda: [m.child for m in self.members])
        self._setting_up.enter_context(watch)
        context.spawner.background(self._count_reused())
        self._forming = context.spawner.background(self._appoint_all(rendezvous, ends))
        self._on_trouble()

    def acknowledge(self, position: Position, carried_s: float) -> None:
        """Frees the slots that the newest snapshot covers, and lets another be taken."""
        if not self._is_over:
            horizon = self.assignment.schedule.horizon(position)
            self.coordinator.tell(
                Covered(self.number, position.step, horizon, position.cursor.epoch)
            )
            self.owe_spares(carried_s)

    def owe_spares(self, carried_s: float) -> None:
        self._owed = dict.fromkeys(self.assignment.own_ranks if self.parts else [0], carried_s)
        self.offer_spares()

    def offer_spares(self) -> None:
        snapshots = self._provisions.snapshots
        for member in () if self._is_over else self.members:
            if member.rank in self._owed and (spare := snapshots.offer(member.rank)):
                member.child.tell(attrs.evolve(spare, carried_s=self._owed.pop(member.rank)))

    def ask_for_snapshot(self) -> None:
        if self.parts > 1:  # They must all take it at the same boundary.
            self.coordinator.tell(SnapshotAsked(self.number))
        elif self.members:
            self.members[0].child.tell(TakeSnapshot())

    def profile(self, order: StartProfile) -> "asyncio.Future[Profiled]":
        if self._profile and not self._profile.done():
            raise JobError("a profile is being recorded already")
        if self._is_over or not self.entered:
            raise JobError("the consumers are not in their loop; try again in a moment")
        self._profile = asyncio.Future()
        self.members[0].child.tell(order)
        return self._profile

    def forget_rows(self, covered: Position) -> None:
        self._keep_rows(lambda step: (step, False) >= covered.order)

    def note_nccl_files(self, every_s: float = 0.0) -> None:
        children = (member.child for member in self.members)
        self._nccl_files.note(
            (child.pid for child in children if child.pid and child.alive), every_s
        )

    async def sight(self, clock: int) -> Sighted:
        is_frozen = any(member.child.stopped for member in self.members)
        self._provisions.timeouts.on_hang(0 if is_frozen else clock)
        return Sighted(self.number, await asyncio.gather(*(m.sight() for m in self.members)))

    async def dissolve(self, returned: bool) -> None:
        """Returns once no consumer runs any more, and all that they said has been reported."""
        self._is_over = True
        self._forming.cancel()
        for standby in self._standbys.values():
            if all(member.child is not standby.child for member in self.members):
                standby.child.kill()
        self._call_collators(None)
        self._setting_up.close()
        for helper in (self.coordinator, self._provisions.ledger):
            helper.exited.remove_done_callback(self._on_helper_exit)
        self.note_nccl_files()
        await asyncio.gather(*(member.stop(returned) for member in reversed(self.members)))
        with contextlib.suppress(ActorDied):
            await self.coordinator.ask(Disband())
        if stuck := [member for member in self.members if member.child.alive]:
            self._report(Lingered(self.number))
            await asyncio.wait([member.child.exited for member in stuck], timeout=LIMITS.reaping_s)
        for member in (member for member in stuck if member.child.alive):
            cause = (
                f"rank {member.rank} (PID {member.child.pid}) was killed and does not end, as when "
                "its GPU has fallen off the bus; this machine needs looking at"
            )
            self._fail(Failure(member.seat.name, cause, kind=Kind.UNREAPED, rank=member.rank))
        self._nccl_files.remove()
        self._on_profiled(Profiled(0, 0, error="the consumer ended before those steps did"))

    def _connect(self, network: Network) -> dict[int, tuple[Descriptor, Descriptor]]:
        """Gives the ledger and the coordinator their new pipes. Returns each rank's two ends."""
        assignment, position, schedule = self.assignment, self.position, self.assignment.schedule
        commits = pipe()
        reads = {rank: pipe() for rank in assignment.own_ranks}
        votes = {rank: pipe() for rank in assignment.own_ranks}
        limits = schedule.horizon(position), schedule.end_step, position.cursor.epoch
        readers = {rank: ends[0] for rank, ends in reads.items()}
        rewind = ResetFrontier(
            FrontierReset(self.number, position.step, *limits), commits[0], readers
        )
        self._provisions.ledger.tell(rewind)
        every = assignment.policy.snapshot_every or math.inf
        slack = int(min(assignment.ahead_steps, assignment.retained_steps, every))
        ranks = tuple(ends[0] for ends in votes.values())
        form = Form(self.number, position, commits[1], ranks, slack, assignment.ranks, schedule)
        relays = 0 not in assignment.own_ranks
        self.coordinator.tell(
            attrs.evolve(form, store_relay=network.attach(self.number), relays=relays)
        )
        return {rank: (reads[rank][1], votes[rank][1]) for rank in assignment.own_ranks}

    async def _appoint_all(
        self,
        rendezvous: Descriptor | Meeting | None,
        ends: dict[int, tuple[Descriptor, Descriptor]],
    ) -> None:
        provisions, ranks = self._provisions, self.assignment.ranks
        if self._order.standbys and self._standbys.keys() != set(self.assignment.own_ranks):
            return self._fail(Failure("standby", "it had just been lost", kind=Kind.REQUESTED))
        current, lanes = provisions.snapshots.current, self.assignment.lengths.lanes
        for rank in self.assignment.own_ranks:
            rows = {
                key: row
                for key, row in provisions.rows.items()
                if key.group % lanes.get(key.source, ranks) % ranks == rank
            }
            ledger, coordinator = ends.pop(rank)
            rank_spec = RankSpec(
                code=self.generation.code,
                assignment=self.assignment,
                attempt=self.number,
                rank=rank,
                ring=provisions.supply.ring,
                ledger=ledger,
                coordinator=coordinator,
                rendezvous=rendezvous,
                snapshot=current.memories if current else {},
                parts=current.count if current else 0,
                losses=provisions.losses,
                rows=rows,
                halt_on_entry=self._order.halt_on_entry,
            )
            try:
                await self._appoint(rank_spec)
            except JobError as error:
                return self._fail(attrs.evolve(Failure.of(error), kind=_kind_of(error)))
        self._owed = dict.fromkeys(self.assignment.own_ranks, 0.0)  # Any may turn out to need one.
        self.offer_spares()
        customers = Customers(
            [member.child for member in self.members],
            provisions.supply.ring,
            self.assignment.threads_shared_by,
            lambda error: self._fail(Failure.of(error)),
        )
        self._call_collators(customers)

    def _call_collators(self, customers: Customers | None) -> None:
        generation, provisions = self.generation, self._provisions
        wanted = generation if generation.description.outline.has_collators else None
        provisions.collators.serve(wanted, customers, provisions.supply.workers)

    async def _appoint(self, rank_spec: RankSpec) -> None:
        rank, seat = rank_spec.rank, self._context.seat("consumer", rank_spec.rank)

        def on_message(message: object) -> None:
            self._on_consumer(member, message)

        if standby := self._standbys.get(rank):
            child = standby.appoint(rank_spec, on_message)
        else:
            generation, fork = self.generation, self._context.templates.fork
            child = await fork(
                generation, seat.name, generation.consumer, on_message, rank_spec, echo=rank == 0
            )
        member = Member(rank, seat, seat.fill(child))
        self.members.append(member)
        # A GPU may go on writing to a snapshot's buffer until the process is quite gone.
        reserve, is_cpu = self._provisions.reserve, not self.assignment.cuda
        self._context.spawner.background(
            member.attend(lambda: is_cpu and reserve.describe() == "ready")
        )
        child.patience = self._provisions.timeouts
        child.on_hang = lambda _, hang: self._on_overdue(member, hang)
        child.exited.add_done_callback(lambda done: self._on_exit(member, done.result()))

    async def _count_reused(self) -> None:
        if view := await self._provisions.supply.view():
            self.reused = sum(view.counts[state] for state in ("ready", "leased", "retained"))

    def _on_coordinator(self, message: Any) -> None:
        if isinstance(message, Snapshotted):
            self.parts = message.parts
        elif isinstance(message, Agreed):
            self.position = message.position
            if not message.evaluation and self.position.step == self.assignment.position.step + 1:
                self.note_nccl_files()
                self._stand_by()
        self._report(message)

    def _stand_by(self) -> None:
        for member in self.members if self.assignment.policy.standby is None else ():
            self._context.templates.stand_by(self.generation, member.seat.name, member.rank == 0)

    async def _preload(self, modules: tuple[str, ...]) -> None:
        if await self._context.templates.preload(self.generation, modules):
            self._stand_by()

    def _on_consumer(self, member: Member, message: object) -> None:
        match message:
            case Metered():
                member.metered = message
            case RowFinished(key, row):
                self._provisions.rows[key] = row
            case WarmupBatch():
                self._provisions.on_warmup_batch(member.rank, message)
            case Skipped():
                self._report(PassedOver(self.number, message))
            case Profiled():
                self._on_profiled(message)
            case Used(modules):
                self._context.spawner.background(self._preload(modules))
            case Warned(text):
                self._context.journal.warn_once(text)
            case Entered():
                self._entered.add(member.rank)
                self.parts = message.parts
                self.note_nccl_files()
                if self.entered:
                    self._setting_up.close()
                self._report(RankEntered(self.number, member.rank, message, self.reused))
            case Failed(_, Phase.AFTER_THE_LOOP, Kind.CLEAN_EXIT):
                self._on_consumer(member, Returned({}))  # Its peers may have the model to save.
            case Failed(fault, phase, kind, shortfall_bytes, on_gpu, is_bad_loss):
                member.outcome, name = message, member.seat.name
                if kind is Kind.MEMORY and self._provisions.reserve.make_room():
                    kind = Kind.REQUESTED  # Halving the microbatch would change the bits.
                failure = Failure(name, fault.summary, fault.traceback, kind, member.rank, phase)
                failure = attrs.evolve(failure, shortfall_bytes=shortfall_bytes, on_gpu=on_gpu)
                self._fail(attrs.evolve(failure, is_bad_loss=is_bad_loss))
            case Halted():
                member.outcome = message
                self._report(RankHalted(self.number, member.rank))
            case Returned(logged):
                member.outcome = message
                self._report(RankReturned(self.number, member.rank, logged))

    def _on_profiled(self, result: Profiled) -> None:
        if self._profile and not self._profile.done():
            self._profile.set_result(result)

    def _on_exit(self, member: Member, exit: Exit) -> None:
        if member.outcome is None and exit.kind is not Ending.STOPPED and not self._is_over:
            failure = _death(member.seat.name, exit)
            if member.died_s:
                failure = attrs.evolve(failure, unnoticed_s=time.monotonic() - member.died_s)
            if self._standbys and member.rank not in self._entered:  # It may have been dying.
                failure = attrs.evolve(failure, kind=Kind.REQUESTED)
            self._fail(attrs.evolve(failure, rank=member.rank, phase=Phase(exit.reading.phase)))

    def _on_helper_exit(self, exited: "asyncio.Future[Exit]") -> None:
        if not self._is_over:
            actor = "coordinator" if exited is self.coordinator.exited else "ledger"
            self._fail(_death(actor, exited.result()))

    def _on_overdue(self, member: Member, hang: Exit) -> None:
        if member.outcome or self._is_over:
            member.child.kill()
        else:
            clock = 0 if member.child.stopped else member.child.reading().clock
            self._report(
                Overdue(self.number, member.rank, hang.cause, clock, member.child.overdue_s)
            )

    def _on_trouble(self) -> None:
        supply = self._provisions.supply
        failure, stuck = supply.trouble, supply.stuck
        if stuck and stuck.attempt == self.number:
            sample, name = stuck.sample, stuck.sample.describe(self.assignment.has_bundles)
            cause = f"{name} failed {stuck.tries} times: {sample.cause}"
            failure = Failure("loader", cause, sample.detail, Kind.DATA)
        if failure and not self._is_starved:
            self._is_starved = True
            self._report(Starved(self.number, failure))

    def _fail(self, failure: Failure) -> None:
        self._report(Faulted(self.number, failure))

    def _keep_rows(self, is_wanted: Callable[[int], bool]) -> None:
        rows = self._provisions.rows
        for key in [key for key in rows if not is_wanted(key.step)]:
            del rows[key]


def _kind_of(error: JobError) -> Kind:
    """Processes that kept dying may live the next time. An import that raised will not pass."""
    return Kind.DEATH if isinstance(error, Interrupted) else Kind.DATA


def _death(actor: str, exit: Exit) -> Failure:
    kind = Kind.REQUESTED if exit.kind is Ending.RESTARTED else Kind.DEATH
    return Failure(actor, exit.cause, exit.detail, kind)
