"""The snapshot buffers.

A snapshot is a set of parts, one from each rank that writes one. Ranks that share their state need
only rank 0's. Of a sharded snapshot a host holds its own ranks' parts, and its neighbour's.

Invariant: a buffer is written only while it is its rank's spare. It becomes the spare again once
its snapshot is not pending, current, durable or pinned.
"""

import contextlib
import itertools
import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

import attrs

from tenure.actors.consumer.protocol import Spare
from tenure.actors.runtime.descriptors import Descriptor, shared_memory
from tenure.job.schedule import Position

_MOST_PINNED = 3  # Beyond this the consumer waits, so a slow disk cannot take all the memory.


@attrs.frozen(eq=False)
class SnapshotBuffer:
    number: int
    memory: Descriptor


@attrs.define(eq=False)
class Snapshot:
    parts: dict[int, SnapshotBuffer]
    """By rank."""
    position: Position
    facts: dict[str, Any]
    count: int = 0
    """How many parts it has on all hosts. 0 if it is not sharded."""
    key: str = ""
    """What all hosts know a sharded one by."""
    taken_s: float = attrs.Factory(time.time)

    @property
    def memories(self) -> dict[int, Descriptor]:
        return {rank: buffer.memory for rank, buffer in self.parts.items()}

    @property
    def size_bytes(self) -> int:
        """Of the largest part."""
        return max((os.fstat(each.fileno()).st_size for each in self.memories.values()), default=0)


class Snapshots:
    def __init__(self) -> None:
        self.pending: Snapshot | None = None
        """A sharded one, until every host has its parts."""
        self.current: Snapshot | None = None
        self.durable: Snapshot | None = None
        """The newest that no rollback can undo."""
        self.on_room: Callable[[], None] = lambda: None
        self._spares: dict[int, SnapshotBuffer] = {}
        self._written: dict[int, Position] = {}
        self._pins: Counter[Snapshot] = Counter()
        self._numbers = itertools.count()

    @property
    def position(self) -> Position:
        return self.current.position if self.current else Position()

    def spare_buffer(self, rank: int = 0) -> SnapshotBuffer:
        if rank not in self._spares:
            self._spares[rank] = SnapshotBuffer(next(self._numbers), shared_memory("snapshot"))
        if any(each.parts.get(rank) is self._spares[rank] for each in self.held()):
            raise RuntimeError(f"the spare buffer of rank {rank} holds a snapshot that is needed")
        return self._spares[rank]

    def take_spare(self, rank: int = 0) -> SnapshotBuffer:
        """For a buffer that no consumer is to write."""
        self.spare_buffer(rank)
        return self._spares.pop(rank)

    def find(self, key: str) -> Snapshot | None:
        return next((each for each in self.held() if each.key == key), None)

    def offer(self, rank: int) -> Spare | None:
        if len(self._pins) >= _MOST_PINNED:
            return None
        self._written.pop(rank, None)
        spare = self.spare_buffer(rank)
        held = self.current.parts.get(rank) if self.current else None
        return Spare(spare.number, spare.memory, (spare.number, *([held.number] if held else [])))

    def collect(
        self, number: int, position: Position, writers: Collection[int]
    ) -> dict[int, SnapshotBuffer] | None:
        """Notes what has been written to a spare. Returns the parts, once all are there."""
        rank = next((rank for rank, spare in self._spares.items() if spare.number == number), None)
        if rank is None:
            raise RuntimeError(f"a snapshot was written to buffer {number}, which is not a spare")
        self._written[rank] = position
        if any(self._written.get(writer) != position for writer in writers):
            return None
        self._written.clear()
        return {writer: self._spares.pop(writer) for writer in writers}

    def begin_attempt(self) -> None:
        """What the last one left unfinished is of no use."""
        self.pending = None
        self._written.clear()

    def adopt(self, snapshot: Snapshot, is_durable: bool = True) -> Snapshot:
        self.pending = None
        self._move(snapshot, snapshot if is_durable else self.durable)
        return snapshot

    def confirm(self) -> None:
        self._move(self.current, self.current)

    def revert(self) -> None:
        self._move(self.durable, self.durable)

    def clear(self) -> None:
        self._move(None, None)

    @contextlib.contextmanager
    def pinned(self, snapshot: Snapshot | None) -> Iterator[None]:
        self._pins += Counter([snapshot] if snapshot else [])
        try:
            yield
        finally:
            self._pins -= Counter([snapshot] if snapshot else [])
            self._recycle(snapshot)
            self.on_room()

    def _move(self, current: Snapshot | None, durable: Snapshot | None) -> None:
        before, self.current, self.durable = (self.current, self.durable), current, durable
        for snapshot in before:
            self._recycle(snapshot)

    def held(self) -> list[Snapshot]:
        return list(filter(None, (self.pending, self.current, self.durable, *self._pins)))

    def _recycle(self, snapshot: Snapshot | None) -> None:
        if snapshot and snapshot not in self.held():
            wanted = self.current.parts if self.current else ()
            self._spares = {r: b for r, b in snapshot.parts.items() if r in wanted} | self._spares
