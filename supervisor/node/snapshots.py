"""The snapshot buffers.

A snapshot is a set of parts, one from each rank that writes one, and is complete when all of them
are there. Ranks that share their state need only rank 0's.

Invariant: a buffer is written only while it is its rank's spare. It becomes the spare again once
its snapshot is neither the current one, nor the durable one, nor pinned.
"""

import contextlib
import itertools
import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

import attrs

from ...actors.consumer.protocol import Spare
from ...actors.runtime.descriptors import Descriptor, shared_memory
from ...actors.schedule import Position

_MOST_PINNED = 3  # Beyond this the consumer waits, so a slow disk cannot take all the memory.


@attrs.frozen(eq=False)
class Buffer:
    number: int
    memory: Descriptor


@attrs.frozen(eq=False)
class Snapshot:
    parts: dict[int, Buffer]
    """By rank."""
    position: Position
    facts: dict[str, Any]
    taken_s: float = attrs.Factory(time.time)

    @property
    def shared(self) -> Descriptor:
        """Rank 0's part, which has the state that all ranks share."""
        return self.parts[0].memory

    @property
    def size_bytes(self) -> int:
        return os.fstat(self.shared.fileno()).st_size


class Snapshots:
    def __init__(self, writers: Collection[int] = (0,)) -> None:
        self.writers = writers
        self.current: Snapshot | None = None
        self.durable: Snapshot | None = None
        """The newest that no rollback can undo."""
        self.on_room: Callable[[], None] = lambda: None
        self._spares: dict[int, Buffer] = {}
        self._written: dict[int, Position] = {}
        self._pins: Counter[Snapshot] = Counter()
        self._numbers = itertools.count()

    @property
    def position(self) -> Position:
        return self.current.position if self.current else Position()

    def spare_buffer(self, rank: int = 0) -> Buffer:
        if rank not in self._spares:
            self._spares[rank] = Buffer(next(self._numbers), shared_memory("snapshot"))
        return self._spares[rank]

    def offer(self, rank: int) -> Spare | None:
        if len(self._pins) >= _MOST_PINNED:
            return None
        self._written.pop(rank, None)
        spare = self.spare_buffer(rank)
        alive = spare.number, *([self.current.parts[rank].number] if self.current else [])
        return Spare(spare.number, spare.memory, alive)

    def accept(
        self, number: int, position: Position, facts: dict[str, Any], is_durable: bool = True
    ) -> Snapshot | None:
        """Acknowledges what has been written to a spare. Returns the snapshot that it completes."""
        rank = next((rank for rank, spare in self._spares.items() if spare.number == number), None)
        if rank is None:
            raise RuntimeError(f"a snapshot was written to buffer {number}, which is not a spare")
        self._written[rank] = position
        if any(self._written.get(writer) != position for writer in self.writers):
            return None
        self._written.clear()
        parts = {writer: self._spares.pop(writer) for writer in self.writers}
        snapshot = Snapshot(parts, position, facts)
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

    def _recycle(self, snapshot: Snapshot | None) -> None:
        if snapshot and snapshot not in (self.current, self.durable, *self._pins):
            self._spares = snapshot.parts | self._spares
