"""This module takes a rank's snapshots, at the times that `snapshot_timing` chooses.

Each goes into the spare buffer, and the supervisor sends the next spare once it has adopted that
snapshot.

Several ranks take each snapshot together. If the state is sharded, each writes its own shard,
less what another rank of its host has too (see `state.siblings`). Otherwise the others send rank 0
what differs from its state, and it alone lays out a buffer (see `state.ranks`), of which those on
its host copy a share (see `state.shares`).

From a GPU, the copy runs during the next step (see `device_copy`). The snapshot is *in flight*
until then, and is published only when it is known to be whole.
"""

import time
from collections.abc import Callable
from typing import Any

import attrs
from torch.optim import Optimizer

from tenure.actors.consumer.device_copy import DeviceCopier, DeviceCopy
from tenure.actors.consumer.protocol import SpareBuffer
from tenure.actors.consumer.snapshot_timing import SnapshotTiming
from tenure.actors.coordinator.protocol import Snapshotted
from tenure.actors.phases import Clock
from tenure.actors.runtime.heartbeat import Heartbeat
from tenure.job.schedule import Position
from tenure.loop.protocol import Assignment
from tenure.state import ranks, snapshot
from tenure.state.buffers import SnapshotBuffer, SnapshotMemory
from tenure.state.kept import Kept
from tenure.state.shares import Copies, Sharing
from tenure.state.siblings import SiblingRanks
from tenure.state.snapshot import SnapshotState
from tenure.state.writer import FrozenWatch, MappedBuffer


@attrs.frozen
class _InFlight:
    """A snapshot that the GPU is still copying, while the next forward pass runs."""

    message: Snapshotted
    before: Position | None
    """The position of the snapshot before this one, to go back to if this one is torn."""
    copy: DeviceCopy


class Snapshotter:
    """Takes one rank's part in each snapshot, and tells the coordinator once it is complete.

    `check_shards` is told whether a snapshot has a piece of a DTensor, and may refuse it. `links`
    lead to the other ranks, if there are any.
    """

    def __init__(
        self,
        assignment: Assignment,
        kept: Kept,
        heartbeat: Heartbeat,
        tell: Callable[[Snapshotted], None],
        check_shards: Callable[[bool], None] = lambda has_shards: None,
        links: ranks.Links | None = None,
    ) -> None:
        self.timing = SnapshotTiming(assignment)
        self.spare: SpareBuffer | None = None
        """The buffer for the next snapshot. It is None until the last one is acknowledged."""
        self.newest: dict[int, SnapshotMemory] = {}
        """This host's shards of the last snapshot that this rank has had a spare for."""
        self._assignment = assignment
        self._kept = kept
        self._heartbeat = heartbeat
        self._tell = tell
        self._links = links
        self._gathering = ranks.Gathering(links) if links else None
        self._sharing = Sharing(links, assignment.own_ranks) if links else None
        self._siblings = None
        if links and len(assignment.own_ranks) > 1:
            self._siblings = SiblingRanks(links, assignment.own_ranks)
        self._check_shards = check_shards
        self.shards = 0
        """How many ranks write a shard of each snapshot. It is 0 if rank 0 writes it whole."""
        self._buffers: dict[int, MappedBuffer] = {}
        self._frozen = FrozenWatch()
        self._late_bytes = 0
        self._in_flight: _InFlight | None = None
        self._copier: DeviceCopier | None = None
        """It makes the copies from the GPUs, once `use_gpu` has been called."""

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

    def on_spare(self, spare: SpareBuffer) -> None:
        """Takes the next spare buffer, and unmaps those that the supervisor has dropped."""
        self.spare, self.timing.changing_bytes = spare, spare.changing_bytes
        for number in self._buffers.keys() - set(spare.alive):
            del self._buffers[number]
        if self._sharing:
            self._sharing.keep_only(spare.alive)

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
        number = buffer.number if buffer else 0

        def copy(copies: Copies) -> None:
            self._copy(copies, Snapshotted(position, number, self.shards, copies.writers))

        if self.is_writer and buffer:
            self._write(state, buffer, gathering, copy)
        elif gathering and self._sharing:
            # Rank 0 checks that its own state can be read back, which covers most of ours.
            self._check(state, gathering.named_alone, gathering.has_shards)
            self._sharing.copy_share(buffer, gathering, copy)
        if gathering:
            gathering.let_go()
        self.timing.on_taken(position, started_s, self._late_bytes)

    def pin_some(self) -> None:
        """Pins some more of the buffers' pages for the GPU, if any are left and none is in use."""
        if self._copier and not self._in_flight:
            own = [each.mapping for each in self._buffers.values()]
            for mapping in filter(None, own + (self._sharing.mappings() if self._sharing else [])):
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
            self.timing.last, self.timing.asked = flight.before, True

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
        gathering: ranks.Gathering | None,
        copy: Callable[[Copies], None],
    ) -> None:
        """Lays the snapshot out, and copies what it does not leave to the other ranks."""
        if spare.number not in self._buffers:
            self._buffers[spare.number] = MappedBuffer(spare.memory, self._frozen)
        buffer = self._buffers[spare.number]
        buffer.memory = spare.memory
        siblings = self._siblings if self.shards else None
        targets, sources = buffer.lay_out(state, siblings.find_twins if siblings else None)
        self._check(state, buffer.named, buffer.has_shards)
        if gathering and self._sharing:
            self._sharing.deal_out(buffer, targets, sources, gathering, copy)
        else:
            buffer.claim(())
            copy(Copies(targets, sources, buffer.mapping, writers=1))

    def _check(self, state: SnapshotState, named: set[Any], has_shards: bool) -> None:
        """Refuses a state that could not be restored. It names these classes and functions."""
        self._check_shards(has_shards)
        if self._kept.proof.is_due(named):
            self._kept.proof.check(state)

    def _copy(self, copies: Copies, message: Snapshotted) -> None:
        """Copies the tensors and sends the message. A GPU only begins, and `settle` sends it."""
        targets, sources, mapping, _ = copies
        if self._copier is None or mapping is None:
            snapshot.copy(targets, sources)
            return self._tell(message)
        mapping.pin_some()
        # A rank cannot drop its shard alone, so one of several must never be torn.
        copy = self._copier.start(targets, sources, may_tear=self.shards < 2)
        self._in_flight = _InFlight(message, self.timing.last, copy)
        self._late_bytes = copy.late_bytes
