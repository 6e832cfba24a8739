"""This module decides when a rank takes a snapshot, and takes it.

A snapshot is *needed* where the run could not go on without one, or would break a promise. It is
*affordable* while snapshots take only a small fraction of the time. Each goes into the spare
buffer, and the supervisor sends the next spare once it has adopted that snapshot.

The samples of the steps since the last snapshot are retained in their slots. When no more fit, a
snapshot frees them if it is cheap. Otherwise they are let go, and a restart loads them again.

Several ranks take each snapshot together. If the state is sharded, each writes its own shard,
less what another rank of its host has too (see `state.siblings`). Otherwise the others send rank 0
what differs from its state, and it alone lays out a buffer (see `state.ranks`), of which those on
its host copy a share (see `state.shares`). So whether a snapshot is needed must depend only on what
all ranks know.

From a GPU, the copy runs during the next step (see `device_copy`). The snapshot is *in flight*
until then, and is published only when it is known to be whole.
"""

import math
import pickle
import statistics
import time
from collections import deque
from collections.abc import Callable, Container
from typing import cast

import attrs
import torch
from torch.optim import Optimizer

from tenure.actors.consumer.device_copy import DeviceCopier, DeviceCopy
from tenure.actors.consumer.protocol import SpareBuffer
from tenure.actors.coordinator.protocol import Snapshotted
from tenure.actors.phases import Clock
from tenure.actors.runtime.heartbeat import Heartbeat
from tenure.job.kinds import SourceKind
from tenure.job.schedule import Position
from tenure.loop.protocol import Assignment
from tenure.state import ranks, snapshot
from tenure.state.buffers import SnapshotBuffer, SnapshotMemory
from tenure.state.kept import Kept
from tenure.state.pinning import BufferMapping
from tenure.state.shares import Division, SharedBuffer, divide
from tenure.state.siblings import SiblingRanks
from tenure.state.snapshot import SnapshotState
from tenure.state.tracking import loader_workers
from tenure.state.writer import FrozenWatch, MappedBuffer

_BUDGET = 0.018  # The share of the time for optional snapshots, which are to stay under 2%.
_FIRST_SNAPSHOTS = 3
# The same for sending them to other hosts, which holds nobody up but does use the network.
_SENDING_BUDGET = 0.1
_REPLAY_S = 5.0  # A replay goes for this long without an optional snapshot.
_QUICK_S = 0.05
_CHEAP_S = 0.01
_LARGE_STEP_BYTES = 4 << 20
_PAGES_PER_SNAPSHOT_BYTES = 2 << 20  # A quick snapshot costs about as much as these new pages.
_BYTES_PER_S = 20e9  # About what PCIe 4 carries, and more than one core copies.


@attrs.frozen
class _InFlight:
    """A snapshot that the GPU is still copying, while the next forward pass runs."""

    message: Snapshotted
    before: Position | None
    """The position of the snapshot before this one, to go back to if this one is torn."""
    copy: DeviceCopy


class Snapshotter:
    """Takes one rank's part in each snapshot, and tells the coordinator once it is complete.

    `check` may refuse a snapshot after it has been laid out in its buffer. `links` lead to the
    other ranks, if there are any.
    """

    def __init__(
        self,
        assignment: Assignment,
        kept: Kept,
        heartbeat: Heartbeat,
        tell: Callable[[Snapshotted], None],
        check: Callable[[MappedBuffer], None] = lambda buffer: None,
        links: ranks.Links | None = None,
    ) -> None:
        self.spare: SpareBuffer | None = None
        """The buffer for the next snapshot. It is None until the last one is acknowledged."""
        self.last: Position | None = None
        """The position of the newest snapshot."""
        self.newest: dict[int, SnapshotMemory] = {}
        """This host's shards of the last snapshot that this rank has had a spare for."""
        self.asked = False
        """A lone rank is to take a snapshot at the next boundary, whatever it costs."""
        self.waited_s = 0.0
        """How long the rank has waited for samples since the newest snapshot."""
        self._assignment = assignment
        self._kept = kept
        self._heartbeat = heartbeat
        self._tell = tell
        self._links = links
        self._gathering = ranks.Gathering(links) if links else None
        self._siblings = None
        if links and len(assignment.own_ranks) > 1:
            self._siblings = SiblingRanks(links, assignment.own_ranks)
        self._proven: set[str] = set()
        """The classes and functions that only this rank's state names, and that can be read."""
        self._check_written = check
        self.shards = 0
        """How many ranks write a shard of each snapshot. It is 0 if rank 0 writes it whole."""
        self._buffers: dict[int, MappedBuffer] = {}
        self._shared: dict[int, SharedBuffer] = {}
        """Rank 0's buffers, on a rank that copies a share of them."""
        self._frozen = FrozenWatch()
        self._changing_bytes = self._late_bytes = 0
        self._most_steps_between = assignment.policy.snapshot_every or 1 << 62
        if assignment.audit:  # `tenure check` must not see steps replayed.
            self._most_steps_between = min(self._most_steps_between, assignment.retained_steps)
        self._let_go_step = 0
        """The last step whose slots were freed without a snapshot."""
        self._costs_s: deque[float] = deque(maxlen=_FIRST_SNAPSHOTS + 3)
        self._taken_s = time.perf_counter()
        self._in_flight: _InFlight | None = None
        self._copier: DeviceCopier | None = None
        """It makes the copies from the GPUs, once `use_gpu` has been called."""
        self._scored_step = assignment.attempt.start.step - 1
        """The last step that logged the number by which `keep_best` ranks checkpoints."""
        self._is_candidate = False
        """The present step may turn out to be the best."""

    @property
    def is_writer(self) -> bool:
        """Whether this rank lays out a buffer, and does not only contribute to rank 0's."""
        return self._links is None or self._links.rank == 0 or self.shards > 0

    @property
    def needs_spare(self) -> bool:
        """Whether this rank writes into a buffer, which on rank 0's host any may have to."""
        return self.is_writer or 0 in self._assignment.own_ranks

    def use_gpu(self) -> None:
        """Has the copies overlap the next step."""
        self._copier = DeviceCopier(lambda: self._kept.of_type(Optimizer))

    def on_logged(self, position: Position, names: Container[str]) -> None:
        """Notes whether a commit has logged the number of `keep_best`, and so needs a snapshot.

        A number that is logged in every step does not force one, as that would cost too much.
        """
        best = self._assignment.policy.keep_best
        is_scored = best is not None and best[0] in names
        self._is_candidate = is_scored and self._scored_step < position.step - 1
        self._scored_step = position.step if is_scored else self._scored_step

    def on_spare(self, spare: SpareBuffer) -> None:
        """Takes the next spare buffer, and unmaps those that the supervisor has dropped."""
        self.spare, self._changing_bytes = spare, spare.changing_bytes
        for mapped in (self._buffers, self._shared):
            for number in mapped.keys() - set(spare.alive):
                del mapped[number]

    def is_awaited(self, position: Position) -> bool:
        """Returns whether the run cannot go on until a snapshot covers this position."""
        is_at_horizon = self._assignment.schedule.horizon(position) == position.step
        has_left_loop = self._assignment.is_script and position.evaluated
        return (
            is_at_horizon
            or has_left_loop
            or (self._assignment.schedule.kind is SourceKind.STREAMED and position.ends_epoch)
        )

    def is_needed(self, position: Position) -> bool:
        """Returns whether the run would stall, or break a promise, without a snapshot here."""
        return position != self.last and (
            self.last is None
            or self.asked
            or position.step - self.last.step >= self._most_steps_between
            or position.evaluated
            or self.is_awaited(position)
            or self._is_candidate
            or self._assignment.policy._is_checkpointed(position.step)
        )

    def is_affordable(self, step: int) -> bool:
        """Returns whether an optional snapshot after this step is worth its time."""
        # A buffer's first use costs several times its later ones, so the first few are left out.
        costs_s = list(self._costs_s)[_FIRST_SNAPSHOTS:][-3:]
        # Until then the size gives a guess, which keeps a large state's out of a recovery.
        cost_s = statistics.median_low(costs_s) if costs_s else self._changing_bytes / _BYTES_PER_S
        if cost_s < _CHEAP_S and (self._are_slots_full(step) or loader_workers.wants_snapshot()):
            return True
        if self.spare is None:
            return False
        if cost_s < self.waited_s and self._retains_new_slots(step):
            return True
        since_s = time.perf_counter() - self._taken_s
        # A new process's first snapshots are its slowest, and a recovery should not wait for them.
        attempt = self._assignment.attempt
        if step <= attempt.highest_step and attempt.until is None and since_s < _REPLAY_S:
            return False
        return cost_s <= _BUDGET * since_s and self.spare.sending_s <= _SENDING_BUDGET * since_s

    def let_go(self, step: int) -> bool:
        """Returns whether the slots up to this step must be freed, with no snapshot of it."""
        if is_due := self._are_slots_full(step):
            self._let_go_step = step
        return is_due

    def is_quick(self) -> bool:
        """Returns whether a snapshot at the next boundary is known to take almost no time."""
        return self.spare is not None and max(list(self._costs_s)[-3:], default=_QUICK_S) < _QUICK_S

    def take(self, position: Position) -> None:
        """Does this rank's part in a snapshot, for which it must have its `spare` if it needs one.

        It is a collective, and `settle` has to follow.
        """
        self._await_step(position)
        started_s = time.perf_counter()
        gathering = None if self.shards else self._gathering
        state = self._capture(position, gathering)
        buffer, self._late_bytes = None, 0
        if self.needs_spare and self.spare:
            buffer = self.spare.buffers[self._links.rank if self._links and self.shards else 0]
            written = self.spare.buffers if self.shards else {0: buffer}
            self.spare, self.newest = None, {rank: each.memory for rank, each in written.items()}
        if self.is_writer and buffer:
            self._write(state, buffer, position, gathering)
        elif gathering:
            self._contribute(state, buffer, position, gathering)
        if gathering:
            gathering.let_go()
        self.last = position
        self.asked = False
        self.waited_s = 0.0
        self._taken_s = time.perf_counter()
        # What overlaps the forward pass is not free: it holds up the optimizer if it is slow.
        late_s = self._late_bytes / _BYTES_PER_S
        self._costs_s.append(self._taken_s - started_s + late_s)

    def pin_some(self) -> None:
        """Pins some more of the buffers' pages for the GPU, if any are left and none is in use."""
        if self._copier and not self._in_flight:
            own = (each.mapping for each in self._buffers.values())
            for mapping in filter(None, (*own, *(each.mapping for each in self._shared.values()))):
                mapping.pin_some()

    def before_update(self) -> None:
        """Keeps an optimizer from changing what is still being copied."""
        if self._copier:
            self._copier.before_update()

    def settle(self, wait: bool) -> None:
        """Publishes the snapshot in flight, if its copy has ended or we are to wait for that."""
        flight = self._in_flight
        if flight is None or not (wait or flight.copy.is_torn() or flight.copy.is_done()):
            return
        flight.copy.wait()
        self._in_flight = None
        is_torn = flight.copy.is_torn()
        self._tell(attrs.evolve(flight.message, is_torn=is_torn))
        if is_torn and not self._links:  # Several ranks hear of it from the supervisor, together.
            self.last, self.asked = flight.before, True

    def _retains_new_slots(self, step: int) -> bool:
        """Returns whether the steps since the last snapshot take more new slots than they should.

        A page's first use costs the workers several times as much as a later one. So a loop that
        waits for large samples spends some of that wait on snapshots, and takes up slots gradually.
        Their number grows with the root of the steps, at which the two costs are about equal.
        """
        start, step_bytes = self._assignment.attempt.start, self._assignment.step_bytes
        if step_bytes < _LARGE_STEP_BYTES:
            return False
        most = 1 + math.isqrt((step - start.step) * _PAGES_PER_SNAPSHOT_BYTES // step_bytes)
        return step - (self.last or start).step > most

    def _are_slots_full(self, step: int) -> bool:
        freed_step = max(self.last.step if self.last else 0, self._let_go_step)
        return step - freed_step >= self._assignment.retained_steps

    def _await_step(self, position: Position) -> None:
        """Waits for the GPUs to finish the step's own work, which can hang like any other."""
        if self._copier:
            self._heartbeat.begin(Clock.STEP, position.step)
            self._copier.wait_for_step()
            self._heartbeat.rest()

    def _capture(self, position: Position, gathering: ranks.Gathering | None) -> SnapshotState:
        """Returns this rank's state, with the other ranks' differences if it writes for them."""
        # Capturing runs the user's `state_dict` methods, which may hang, so it has a time limit.
        self._heartbeat.begin(Clock.STEP, position.step)
        state = self._kept.capture()
        self._heartbeat.rest()
        # The wait for the other ranks has no limit. One that hangs or dies ends the attempt.
        return gathering.gather(state) if gathering else state

    def _write(
        self,
        state: SnapshotState,
        spare: SnapshotBuffer,
        position: Position,
        gathering: ranks.Gathering | None,
    ) -> None:
        """Lays the snapshot out, and copies what it does not leave to the other ranks."""
        if spare.number not in self._buffers:
            self._buffers[spare.number] = MappedBuffer(spare.memory, self._frozen)
        buffer = self._buffers[spare.number]
        buffer.memory = spare.memory
        siblings = self._siblings if self.shards else None
        targets, sources = buffer.lay_out(state, siblings.find_twins if siblings else None)
        self._check_written(buffer)
        if self._kept.proof.is_due(buffer):
            self._kept.proof.check(state)
        links, division = self._links if gathering else None, None
        if gathering:
            division = divide(buffer, targets, sources, gathering, self._assignment.own_ranks)
        if links and division:
            links.announce(pickle.dumps(division))
        buffer.claim(division.pages() if division else ())
        writers = division.writers if division else 1
        message = Snapshotted(position, spare.number, self.shards, writers)
        self._copy(targets, sources, buffer.mapping, message)
        # A rank that went on sooner would spend its step's time limit waiting for a slower one.
        # One that left sooner would break the connection that rank 0 is reading.
        if links and division:
            links.sum(0)
        elif links:
            links.announce(pickle.dumps(None))

    def _contribute(
        self,
        state: SnapshotState,
        common: SnapshotBuffer | None,
        position: Position,
        gathering: ranks.Gathering,
    ) -> None:
        """Copies this rank's share into rank 0's buffer, if it gets one, and waits for the rest."""
        links = cast(ranks.Links, self._links)
        # Rank 0 checks that its own state can be read back, which covers most of ours.
        if not gathering.named_alone <= self._proven:
            self._proven |= gathering.named_alone
            self._check_written(self._kept.proof.check(state))
        division: Division | None = pickle.loads(links.announce(b""))
        if common and division and links.rank in division.shares:
            buffer = self._shared.setdefault(common.number, SharedBuffer())
            copies = buffer.lay_out(common.memory, division, links.rank, gathering.counterparts())
            self._copy(
                *copies, buffer.mapping, Snapshotted(position, common.number, 0, division.writers)
            )
        elif common:
            self._shared.pop(common.number, None)
        if division:
            links.sum(0)

    def _copy(
        self,
        targets: list[torch.Tensor],
        sources: list[torch.Tensor],
        mapping: BufferMapping | None,
        message: Snapshotted,
    ) -> None:
        """Copies the tensors and sends the message. A GPU only begins, and `settle` sends it."""
        if self._copier is None or mapping is None:
            snapshot.copy(targets, sources)
            return self._tell(message)
        mapping.pin_some()
        # A rank cannot drop its shard alone, so one of several must never be torn.
        copy = self._copier.start(targets, sources, may_tear=self.shards < 2)
        self._in_flight = _InFlight(message, self.last, copy)
        self._late_bytes = copy.late_bytes
