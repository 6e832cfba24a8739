"""When a rank takes a snapshot, and how it gets one off a GPU without holding up the next step."""

import time
from collections import deque
from collections.abc import Callable, Container

import attrs
import torch
from torch.optim import Optimizer

from tenure.actors.consumer.protocol import Spare
from tenure.actors.coordinator.protocol import Snapshotted
from tenure.actors.phases import Clock
from tenure.actors.runtime.heartbeat import Heartbeat
from tenure.data.packing import is_plain
from tenure.job.kinds import SourceKind
from tenure.job.schedule import Position
from tenure.loop.protocol import Assignment
from tenure.state import snapshot
from tenure.state.kept import Kept

_BUDGET = 0.02  # The share of the time that optional snapshots may take.
_CARRYING_BUDGET = 0.1  # Their way to other hosts holds nobody up, but shares the network.
_QUICK_S = 0.05
_GPU_BYTES_PER_S = 20e9  # About what PCIe 4 carries.


@attrs.frozen
class _InFlight:
    """A snapshot that the GPU is still copying, while the next forward pass runs."""

    message: Snapshotted
    spare: Spare
    before: Position | None
    computed: torch.cuda.Event
    copied: torch.cuda.Event
    sources: list[torch.Tensor]
    versions: list[int]


class Snapshotter:
    def __init__(
        self,
        assignment: Assignment,
        kept: Kept,
        heartbeat: Heartbeat,
        publish: Callable[[Snapshotted], None],
        check: Callable[[snapshot.MappedBuffer], None] = lambda buffer: None,
    ) -> None:
        self.spare: Spare | None = None
        self.last: Position | None = None
        self.asked = False
        self._assignment = assignment
        self._kept = kept
        self._heartbeat = heartbeat
        self._publish = publish
        self._check_written = check
        self.shards = 0
        self._buffers: dict[int, snapshot.MappedBuffer] = {}
        self._gap = min(assignment.retained_steps, assignment.policy.snapshot_every or 1 << 62)
        self._costs_s: deque[float] = deque(maxlen=3)
        self._taken_s = 0.0
        self._in_flight: _InFlight | None = None
        self._stream = torch.cuda.Stream() if assignment.cuda else None
        self._overlap = True
        self._updated = False
        self._scored_step, self._is_candidate = assignment.position.step - 1, False

    def on_logged(self, position: Position, names: Container[str]) -> None:
        """A step that logs `keep_best`'s number may be wanted on disk, unless every step does."""
        best = self._assignment.policy.keep_best
        is_scored = best is not None and best[0] in names
        self._is_candidate = is_scored and self._scored_step < position.step - 1
        self._scored_step = position.step if is_scored else self._scored_step

    def on_spare(self, spare: Spare) -> None:
        self.spare = spare
        for number in self._buffers.keys() - set(spare.alive):
            self._buffers.pop(number).release()

    def is_awaited(self, position: Position) -> bool:
        """Whether nothing more is loaded until a snapshot covers this position."""
        is_at_horizon = self._assignment.schedule.horizon(position) == position.step
        return is_at_horizon or (
            self._assignment.schedule.kind is SourceKind.STREAMED and position.ends_epoch
        )

    def is_needed(self, position: Position) -> bool:
        """Whether the run cannot go on, or would break a promise, without a snapshot here."""
        return position != self.last and (
            self.last is None
            or self.asked
            or position.step - self.last.step >= self._gap
            or position.evaluated
            or self.is_awaited(position)
            or self._is_candidate
            or self._assignment.policy._is_checkpointed(position.step)
        )

    def is_affordable(self, position: Position | None = None) -> bool:
        if self.spare is None or (position and position == self.last):
            return False
        # A buffer's first use costs several times its later ones, so go by the least.
        cost_s = min(self._costs_s) if len(self._costs_s) == self._costs_s.maxlen else 0.0
        since_s = time.perf_counter() - self._taken_s
        return cost_s <= _BUDGET * since_s and self.spare.carried_s <= _CARRYING_BUDGET * since_s

    def is_quick(self) -> bool:
        """Whether a snapshot at the next boundary is known to take next to no time."""
        return self.spare is not None and max(self._costs_s, default=_QUICK_S) < _QUICK_S

    def take(self, position: Position, spare: Spare) -> None:
        started_s = time.perf_counter()
        if spare.buffer not in self._buffers:
            self._buffers[spare.buffer] = snapshot.MappedBuffer(spare.memory)
        self._heartbeat.begin(
            Clock.STEP, position.step
        )  # This runs the user's code, which may hang.
        state = self._kept.capture()
        if self._stream and state.frozen:  # Their checksums would wait for the GPU, with no clock.
            torch.cuda.current_stream().synchronize()
        self._heartbeat.rest()
        buffer = self._buffers[spare.buffer]
        targets, sources = buffer.lay_out(state)
        self._check_written(buffer)
        if self._kept.proof.is_due(buffer):
            snapshot.copy(targets, sources)
            self._kept.proof.check(buffer)
        message = Snapshotted(position, spare.buffer, self.shards)
        if self._stream is None:
            snapshot.copy(targets, sources)
            self._publish(message)
        else:
            self._start_copy(self._stream, message, spare, targets, sources)
        self.spare, self.last, self.asked = None, position, False
        self._taken_s = time.perf_counter()
        # What overlaps the forward pass is not free: it holds up the optimizer if it is slow.
        on_gpu_s = sum(source.nbytes for source in sources if source.is_cuda) / _GPU_BYTES_PER_S
        self._costs_s.append(self._taken_s - started_s + on_gpu_s)

    def before_update(self) -> None:
        """Keeps an optimizer from changing what is still being copied."""
        self._updated = True
        flight = self._in_flight
        if flight is None:
            return
        torch.cuda.current_stream().wait_event(flight.copied)
        self._check(flight)
        if self._in_flight:
            self._in_flight = attrs.evolve(flight, sources=[], versions=[])

    def settle(self, wait: bool) -> None:
        """Publishes the snapshot in flight, if its copy has ended or we are to wait for that."""
        if self._in_flight:
            self._check(self._in_flight)
        if (flight := self._in_flight) and (wait or flight.copied.query()):
            self._await(flight)
            self._in_flight = None
            self._publish(flight.message)

    def _await(self, flight: _InFlight) -> None:
        # The GPU may still be at the step's own work, and that can hang like any other.
        self._heartbeat.begin(Clock.STEP, flight.message.position.step)
        flight.computed.synchronize()
        self._heartbeat.rest()
        flight.copied.synchronize()

    def _check(self, flight: _InFlight) -> None:
        if [source._version for source in flight.sources] != flight.versions:
            # The step changed a parameter outside the optimizer, so the copy may be torn.
            flight.copied.synchronize()
            self._in_flight, self._overlap = None, False
            self.spare, self.last, self.asked = flight.spare, flight.before, True

    def _start_copy(
        self,
        stream: torch.cuda.Stream,
        message: Snapshotted,
        spare: Spare,
        targets: list[torch.Tensor],
        sources: list[torch.Tensor],
    ) -> None:
        # Only what waits for an optimizer may be copied late. Buffers change in the forward pass.
        # An update that is replayed from a CUDA graph calls no hook, and so would not wait.
        # A rank cannot drop its part alone, so one of several must never be torn.
        may_overlap = self._overlap and self._updated and self.shards < 2
        guarded = self._optimized() if may_overlap else set()
        self._updated = False
        computed = torch.cuda.current_stream().record_event()
        late = [source.is_cuda and source.data_ptr() in guarded for source in sources]

        def pick(tensors: list[torch.Tensor], wanted: bool) -> list[torch.Tensor]:
            return [t for t, is_late in zip(tensors, late, strict=True) if is_late == wanted]

        snapshot.copy(pick(targets, False), pick(sources, False), wait=False)
        stream.wait_stream(torch.cuda.current_stream())
        overlapping = pick(sources, True)
        with torch.cuda.stream(stream):
            snapshot.copy(pick(targets, True), overlapping, wait=False)
        versions = [source._version for source in overlapping]
        copied = stream.record_event()
        self._in_flight = _InFlight(
            message, spare, self.last, computed, copied, overlapping, versions
        )

    def _optimized(self) -> set[int]:
        addresses: set[int] = set()
        for optimizer in self._kept.of_type(Optimizer):
            groups = (group for group in optimizer.param_groups if not group.get("capturable"))
            for parameter in (parameter for group in groups for parameter in group["params"]):
                values = parameter.detach(), *optimizer.state.get(parameter, {}).values()
                addresses.update(value.data_ptr() for value in values if is_plain(value))
        return addresses
