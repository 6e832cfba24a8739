"""The loop's host in a consumer: its side of the protocol with the ledger and the coordinator."""

import contextlib
import sys
import time
from collections.abc import Generator
from concurrent import futures

import attrs
import torch

from tenure.actors.collator.protocol import CollatorStarted
from tenure.actors.consumer.feed import Feed
from tenure.actors.consumer.profiling import Profiling
from tenure.actors.consumer.protocol import (
    GpuMemory,
    Halted,
    Metered,
    RankSpec,
    Spare,
    StandbySpec,
    StartProfile,
    TakeSnapshot,
    Used,
)
from tenure.actors.consumer.snapshotter import Snapshotter
from tenure.actors.consumer.warmup_batch import small_ring, warmup_batch_of
from tenure.actors.coordinator.protocol import (
    COORDINATOR,
    Agreed,
    Finished,
    Go,
    Halt,
    Ready,
    Snap,
    Sums,
)
from tenure.actors.ledger.protocol import LEDGER, Grant
from tenure.actors.phases import Phase
from tenure.actors.runtime.actor import Mailroom, Quit
from tenure.actors.runtime.descriptors import Descriptor, shared_memory
from tenure.actors.template.files import Reads, open_files
from tenure.actors.template.protocol import FilesRead
from tenure.data.slots.handle import Unit
from tenure.data.slots.ring import Ring
from tenure.job.cursor import Shape
from tenure.job.declaration import Job
from tenure.job.errors import JobError
from tenure.job.schedule import Position
from tenure.loop.backend import Backend, Leave
from tenure.loop.batches import StagedBatch
from tenure.loop.group import Group
from tenure.loop.protocol import Entered, RowKey
from tenure.loop.work import Work
from tenure.state.parts import Shards

_METER_S = 0.1
_COLLATION_POLL_S = 0.01


class SupervisedBackend(Backend):
    def __init__(
        self, job: Job, order: RankSpec | StandbySpec, mailroom: Mailroom, reads: Reads
    ) -> None:
        assignment, started_s = order.assignment, time.perf_counter()
        self._mailroom, self._reads = mailroom, reads
        self._modules = set(sys.modules)
        self.group = Group(
            order.rank,
            assignment.ranks,
            assignment.cuda,
            order.rendezvous,
            mailroom.heartbeat,
            assignment.own_ranks.index(order.rank),
            assignment.model_parallel,
        )
        self.meeting_s = time.perf_counter() - started_s
        ring, snapshot, losses = self._memories_of(order)
        super().__init__(job, assignment, self.group, ring, mailroom.heartbeat, snapshot, losses)
        if isinstance(order, RankSpec):
            self._join(order)

    def _memories_of(self, order: RankSpec | StandbySpec) -> tuple[Ring, Shards | None, Descriptor]:
        if isinstance(order, RankSpec):
            return Ring(order.ring), Shards(order.snapshot, order.parts, self.group), order.losses
        ring = order.warmup_batch.ring if order.warmup_batch else small_ring(1)
        return Ring(ring), None, shared_memory("losses")

    def _join(self, rank_spec: RankSpec) -> None:
        job, assignment, mailroom = self.job, self.assignment, self._mailroom
        self.rows.update(rank_spec.rows)
        self._address = rank_spec.attempt, rank_spec.rank
        self._coordinator = mailroom.connect(
            "the coordinator", rank_spec.coordinator, COORDINATOR.accepts
        )
        ledger = mailroom.connect("the ledger", rank_spec.ledger, LEDGER.accepts)
        self._feed = Feed(job, rank_spec, ledger, self.stager, self.collate_seed)
        self._snapshotter = Snapshotter(
            assignment, self.kept, self.heartbeat, self._to_coordinator, self.check_written
        )
        self._profiling = Profiling(assignment.cuda, self.report)
        self._abandoned: list[tuple[str, int]] = []
        self._halting = rank_spec.halt_on_entry
        self._ready = self._permitted = self._steps = 0
        self._shape: Shape | None = None
        self._snap: Position | None = None
        self._metered_s = 0.0
        self._feed.advance(self.position)

    @property
    def _is_writer(self) -> bool:
        return self.group.rank == 0 or bool(self.parts)

    def enter(self, entered: Entered) -> None:
        self._reads.stop()
        open_files.find_writers()
        if self._reads.checksums:
            self.report(FilesRead(self._reads.checksums))
        seconds = {"process group": self.meeting_s, **entered.seconds}
        self.report(attrs.evolve(entered, seconds=seconds))
        self._snapshotter.parts, self._feed.is_in_lockstep = self.parts, self.lockstep.is_on
        is_new = not self.kept.is_as_saved()
        if not (self.group.sum(is_new) if self.parts else is_new):
            self._snapshotter.last = self.position
        self._at_boundary()

    def await_step(self, step: int) -> Work:
        self.heartbeat.phase = Phase.WAITING
        self._say_if_ready(step)
        if self._permitted < step:
            started_s = time.perf_counter()
            self._snapshotter.settle(wait=not self._feed.work(step))
            while self._permitted < step:
                work, part = self._feed.work(step), "waiting" if self._ready < step else "agreeing"
                collating = self._ready < step and work and self._feed.first_collation(work)
                if collating:
                    futures.wait([collating], _COLLATION_POLL_S)
                self._pump(0 if collating else _METER_S * 5)
                self._snapshotter.settle(wait=False)  # A peer's samples may need the slots.
                self._obey()
                self._say_if_ready(step)
                now_s = time.perf_counter()
                self.seconds[part] += now_s - started_s
                started_s = now_s
                self.meter()
        work = self._feed.work(step)
        work = Work(work.units if work else [], self._shape)
        if not self._steps and self.assignment.policy.standby == "warm":
            with contextlib.suppress(JobError):  # There is no memory for it.
                self.report(warmup_batch_of(work, self.stager))
        self._profiling.before(step)
        return work

    def microbatch(self, unit: Unit, number: int) -> StagedBatch:
        self._pump(0)
        return self._feed.take(unit, number, self._await_collator)

    def groups(
        self, source: str, groups: dict[RowKey, range]
    ) -> Generator[StagedBatch, None, None]:
        self._feed.expect_groups(source, groups)
        taken = 0
        try:
            for ids in groups.values():
                self._pump(0)
                self._obey()
                staged = self._take_group(source, ids.start)
                taken += 1
                self.meter()
                yield staged
        except GeneratorExit:  # The function raised. `evaluate` may catch that and map again.
            never_asked = self._feed.abandon_groups()
            left = [ids.start for ids in groups.values()][taken:]
            self._abandoned += [(source, first) for first in left if first not in never_asked]
            raise

    def return_abandoned(self) -> None:
        while self._abandoned:
            self._take_group(*self._abandoned.pop(0))

    def finish(self, step: int, evaluation: bool, logged: Sums, stop: bool, left: bool) -> None:
        self.return_abandoned()
        open_files.flush()  # A step that is committed may never be run again.
        self._feed.forget(step)
        self._feed.settle_loans(step)
        self._profiling.after(step, stop or left or step >= self.assignment.schedule.end_step)
        self._steps += not evaluation
        if self._steps == 1 and not evaluation:
            self.report(
                Used(tuple(name for name in list(sys.modules) if name not in self._modules))
            )
            self.meter(force=True)
        shape = None if evaluation else self._shape
        if shape and shape.ends_epoch and self.assignment.is_streamed:
            self._feed.end_epoch(step)
        vote = *self._address, step, evaluation, logged, stop, left
        can_snapshot = self.parts > 1 and self._snapshotter.is_affordable()
        self._to_coordinator(
            Finished(*vote, shape if self.group.ranks == 1 else None, can_snapshot)
        )
        if self.group.ranks == 1:
            self.position = self.position.after(step, evaluation, stop, left, shape)
            self._snapshotter.on_logged(self.position, logged)
            self._pump(0)
        else:
            started_s, before = time.perf_counter(), self.position
            self.heartbeat.phase = Phase.WAITING
            # Once we are ready our peers' clocks may start, and a long snapshot would run them out.
            may_end = shape and shape.ends_epoch  # Then an evaluation may come first, or nothing.
            if (not self._is_writer or self._snapshotter.is_quick()) and not may_end:
                self._say_if_ready(step + 1)
            while self.position is before:
                if self._halting:  # In mid-evaluation: the coordinator agrees to nothing more.
                    self._leave()
                self._pump(None)
            self.seconds["agreeing"] += time.perf_counter() - started_s
        self._at_boundary()

    def idle(self, seconds: float) -> None:
        time.sleep(seconds)
        self._pump(0)
        self._obey()

    def report(self, message: object) -> None:
        self._mailroom.parent.tell(message)

    def warn(self, text: str) -> None:
        super().warn(text)
        self.meter(force=True)  # So that the report counts what was warned of, whatever comes next.

    def before_update(self) -> None:
        self._snapshotter.before_update()

    def meter(self, force: bool = False) -> None:
        now_s = time.perf_counter()
        if force or now_s - self._metered_s > _METER_S:
            self._metered_s = now_s
            counts = self.losses.compared, self.losses.differing
            self.report(Metered(self._steps, dict(self.seconds), self._gpu_memory(), *counts))

    def _gpu_memory(self) -> GpuMemory | None:
        if not self.assignment.cuda:
            return None
        device, stats = self.group.device, torch.cuda.memory_stats(self.group.device)
        properties = torch.cuda.get_device_properties(device)
        names = (
            "allocated_bytes.all.current",
            "reserved_bytes.all.current",
            "allocated_bytes.all.peak",
        )
        sizes = [stats.get(name, 0) for name in names]
        return GpuMemory(f"GPU-{properties.uuid}", properties.total_memory, *sizes)

    def _at_boundary(self) -> None:
        position, snapshotter = self.position, self._snapshotter
        self._feed.advance(position)
        if self._is_writer:
            snapshotter.settle(wait=False)
            is_wanted = self.parts < 2 and snapshotter.is_affordable(position)
            if snapshotter.is_needed(position) or is_wanted:
                self._snapshot(wait=snapshotter.is_awaited(position))
        self.meter()
        schedule, until = self.assignment.schedule, self.assignment.until
        # A replay halts at an early stop too. The run may have been extended from there.
        has_arrived = until is not None and (
            schedule.has_reached(position, until)
            or (position.stopping and schedule.is_final(position))
        )
        self._halting |= has_arrived
        if has_arrived or not schedule.is_final(position):
            self._obey()

    def _obey(self) -> None:
        """Acts on the orders that have come. In an evaluation the snapshot is there already."""
        if self._is_writer and (self._halting or self._snapshotter.asked):
            self._snapshot(wait=True)
            self._snapshotter.asked = False
        elif self._snap == self.position != self._snapshotter.last:
            self._snapshot(wait=False)
        if self._halting:
            self._leave()

    def _leave(self) -> None:
        self.meter(force=True)
        self.report(Halted())
        raise Leave

    def _snapshot(self, wait: bool) -> None:
        snapshotter, phase, started_s = self._snapshotter, self.heartbeat.phase, time.perf_counter()
        self.heartbeat.phase = Phase.SNAPSHOT
        snapshotter.settle(wait=True)
        if snapshotter.last != self.position:
            while snapshotter.spare is None:
                self._pump(None)
            snapshotter.take(self.position, snapshotter.spare)
            snapshotter.settle(wait=wait)
        self.heartbeat.phase = phase
        self.seconds["snapshot"] += time.perf_counter() - started_s

    def _say_if_ready(self, step: int) -> None:
        if self._ready < step and (work := self._feed.work(step)) and self._feed.is_collated(work):
            self._ready = step
            if self.group.ranks == 1:
                self._permitted, self._shape = step, work.shape and Shape.of([work.shape])
            else:
                is_counted = self.group.rank % self.assignment.model_parallel == 0
                self._to_coordinator(
                    Ready(*self._address, step, work.shape if is_counted else None)
                )

    def _take_group(self, source: str, first: int) -> StagedBatch:
        while (unit := self._feed.unit(source, first)) is None:
            self._pump(None)
            self._obey()
        return self._feed.take(unit, 0, self._await_collator)

    def _await_collator(self, future: "futures.Future[StagedBatch]") -> None:
        """The collator has a clock of its own, so the step's begins again afterwards."""
        if future.done():
            return
        with self.heartbeat.paused():
            while not futures.wait([future], _COLLATION_POLL_S).done:
                self._pump(0)

    def _to_coordinator(self, message: object) -> None:
        self._coordinator.post(message)
        while not self._coordinator.channel.flush():
            self._coordinator.channel.wait(None)

    def _pump(self, timeout_s: float | None) -> None:
        for link in self._mailroom.collect(timeout_s):
            while link.unread:
                match link.unread.popleft():
                    case Grant() as grant:
                        self._feed.on_grant(grant)
                    case CollatorStarted() as started:
                        self._feed.collation.on_started(started)
                    case Spare() as spare:
                        self._snapshotter.on_spare(spare)
                    case Agreed(position, _, logged):
                        self.position = position
                        self._snapshotter.on_logged(position, logged)
                    case StartProfile() as order:
                        self._profiling.order = order
                    case Go(step, shape):
                        self._permitted, self._shape = step, shape
                    case Snap(position):
                        self._snap = position
                    case Halt():
                        self._halting = True
                    case TakeSnapshot():
                        self._snapshotter.asked = True
                    case Quit():
                        raise Leave
