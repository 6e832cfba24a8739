"""This module keeps track of a host's snapshots, and of the shared memory that they lie in.

The supervisor owns the buffers, so a snapshot outlives the consumer that wrote it. A snapshot has
one *shard* from each rank that writes one. If all ranks have the same state, only rank 0 writes. Of
a sharded snapshot, a host holds its own ranks' shards and a copy of its neighbour's.

Invariant: a buffer is written only while it is its rank's *spare*. It can become the spare again
only when its snapshot is no longer pending, current, durable or pinned. So a consumer that dies in
the middle of a write never damages the snapshot that its successor needs.
"""

import contextlib
import itertools
import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

import attrs

from tenure.actors.consumer.protocol import SpareBuffer
from tenure.actors.runtime.descriptors import Descriptor, shared_memory
from tenure.job.schedule import Position

_MOST_PINNED = 3  # Beyond this the consumer waits, so a slow disk cannot take all the memory.


@attrs.frozen(eq=False)
class SnapshotBuffer:
    """Shared memory for one shard. Consumers and the supervisor refer to it by its number."""

    number: int
    memory: Descriptor


@attrs.define(eq=False)
class Snapshot:
    """The kept state at one position of the run, as far as this host holds it."""

    shards: dict[int, SnapshotBuffer]
    """The buffers that this host holds, by rank."""
    position: Position
    facts: dict[str, Any]
    """What a checkpoint of it is to record about the run, such as the seed and the rank count."""
    count: int = 0
    """How many shards it has on all hosts together, or 0 if it is not sharded."""
    key: str = ""
    """The name under which all hosts know a sharded snapshot."""
    taken_s: float = attrs.Factory(time.time)

    @property
    def memories(self) -> dict[int, Descriptor]:
        return {rank: buffer.memory for rank, buffer in self.shards.items()}

    @property
    def size_bytes(self) -> int:
        """The size of the largest shard."""
        return max((os.fstat(each.fileno()).st_size for each in self.memories.values()), default=0)


class Snapshots:
    """A host's snapshots by their role, and the spare buffer of each rank."""

    def __init__(self) -> None:
        self.pending: Snapshot | None = None
        """A sharded snapshot that does not count yet, since some host may lack its shards."""
        self.current: Snapshot | None = None
        """The snapshot that a new attempt would start from."""
        self.durable: Snapshot | None = None
        """The newest that no rollback can undo. It lags behind while new code is on trial."""
        self.on_unpinned: Callable[[], None] = lambda: None
        """Is called when a pin ends, since `offer` may then have a spare to give again."""
        self._spares: dict[int, SnapshotBuffer] = {}
        self._written: dict[int, Position] = {}
        self._pins: Counter[Snapshot] = Counter()
        self._numbers = itertools.count()

    @property
    def position(self) -> Position:
        return self.current.position if self.current else Position()

    def spare_buffer(self, rank: int = 0) -> SnapshotBuffer:
        """Returns the rank's spare, which is made if there is none."""
        if rank not in self._spares:
            self._spares[rank] = SnapshotBuffer(next(self._numbers), shared_memory("snapshot"))
        if any(each.shards.get(rank) is self._spares[rank] for each in self.held()):
            raise RuntimeError(f"the spare buffer of rank {rank} holds a snapshot that is needed")
        return self._spares[rank]

    def take_spare(self, rank: int = 0) -> SnapshotBuffer:
        """Hands out the rank's spare for good, to be filled from a checkpoint or another host."""
        self.spare_buffer(rank)
        return self._spares.pop(rank)

    def find(self, key: str) -> Snapshot | None:
        return next((each for each in self.held() if each.key == key), None)

    def offer(self, rank: int) -> SpareBuffer | None:
        """Returns the message that lets a rank write its next shard, or None if it must wait."""
        if len(self._pins) >= _MOST_PINNED:
            return None
        self._written.pop(rank, None)
        spare = self.spare_buffer(rank)
        held = self.current.shards.get(rank) if self.current else None
        in_use = (spare.number, held.number) if held else (spare.number,)
        return SpareBuffer(spare.number, spare.memory, in_use)

    def collect(
        self, number: int, position: Position, writers: Collection[int]
    ) -> dict[int, SnapshotBuffer] | None:
        """Notes that the spare with this number has been written.

        Once all `writers` have written at the same position, this returns their buffers by rank.
        """
        rank = next((rank for rank, spare in self._spares.items() if spare.number == number), None)
        if rank is None:
            raise RuntimeError(f"a snapshot was written to buffer {number}, which is not a spare")
        self._written[rank] = position
        if any(self._written.get(writer) != position for writer in writers):
            return None
        self._written.clear()
        return {writer: self._spares.pop(writer) for writer in writers}

    def begin_attempt(self) -> None:
        """Drops any snapshot that the last attempt left unfinished."""
        self.pending = None
        self._written.clear()

    def adopt(self, snapshot: Snapshot, is_durable: bool = True) -> Snapshot:
        """Makes a snapshot the current one. That of code on trial is not durable."""
        self.pending = None
        self._move(snapshot, snapshot if is_durable else self.durable)
        return snapshot

    def confirm(self) -> None:
        """Makes the current snapshot durable, since the code on trial has been adopted."""
        self._move(self.current, self.current)

    def revert(self) -> None:
        """Goes back to the durable snapshot, since the code on trial has been rolled back."""
        self._move(self.durable, self.durable)

    def clear(self) -> None:
        self._move(None, None)

    @contextlib.contextmanager
    def pinned(self, snapshot: Snapshot | None) -> Iterator[None]:
        """Keeps a snapshot's buffers from being reused while they are being saved or sent."""
        pin = Counter([snapshot] if snapshot else [])
        self._pins += pin
        try:
            yield
        finally:
            self._pins -= pin
            self._recycle(snapshot)
            self.on_unpinned()

    def _move(self, current: Snapshot | None, durable: Snapshot | None) -> None:
        before = self.current, self.durable
        self.current, self.durable = current, durable
        for snapshot in before:
            self._recycle(snapshot)

    def held(self) -> list[Snapshot]:
        """Lists the snapshots that are still needed. One may appear more than once."""
        return list(filter(None, (self.pending, self.current, self.durable, *self._pins)))

    def _recycle(self, snapshot: Snapshot | None) -> None:
        """Reuses an unneeded snapshot's buffers as spares, since fresh memory is slow to write."""
        if snapshot and snapshot not in self.held():
            wanted = self.current.shards if self.current else ()
            for rank, buffer in snapshot.shards.items():
                if rank in wanted:
                    self._spares.setdefault(rank, buffer)
