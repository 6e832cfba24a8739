"""The snapshot buffers. A buffer is written only while it is the spare.

It becomes the spare once a newer snapshot is acknowledged and nothing has it pinned.
"""

import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from ..actors.consumer.protocol import Spare
from ..actors.runtime.descriptors import Descriptor, shared_memory
from ..actors.schedule import Position

_MOST_PINNED = 3  # Beyond this the consumer waits, so a slow disk cannot take all the memory.


@attrs.frozen(eq=False)
class Buffer:
    number: int
    memory: Descriptor


@attrs.frozen(eq=False)
class Snapshot:
    buffer: Buffer
    position: Position
    facts: dict[str, Any]
    taken_s: float = attrs.Factory(time.time)


class Snapshots:
    def __init__(self) -> None:
        self.current: Snapshot | None = None
        self.on_room: Callable[[], None] = lambda: None
        self._spare: Buffer | None = None
        self._pins: Counter[Snapshot] = Counter()
        self._numbers = itertools.count()

    @property
    def position(self) -> Position:
        return self.current.position if self.current else Position()

    def spare_buffer(self) -> Buffer:
        self._spare = self._spare or Buffer(next(self._numbers), shared_memory("snapshot"))
        return self._spare

    def offer(self) -> Spare | None:
        if len(self._pins) >= _MOST_PINNED:
            return None
        spare = self.spare_buffer()
        alive = spare.number, *([self.current.buffer.number] if self.current else [])
        return Spare(spare.number, spare.memory, alive)

    def accept(self, number: int, position: Position, facts: dict[str, Any]) -> Snapshot:
        """Acknowledges what has been written to the spare."""
        if self._spare is None or self._spare.number != number:
            raise RuntimeError(f"a snapshot was written to buffer {number}, which is not the spare")
        snapshot, self._spare = Snapshot(self._spare, position, facts), None
        self.return_to(snapshot)
        return snapshot

    def return_to(self, snapshot: Snapshot | None) -> None:
        before, self.current = self.current, snapshot
        self._recycle(before)

    @contextlib.contextmanager
    def pinned(self, snapshot: Snapshot | None) -> Iterator[None]:
        self._pins += Counter([snapshot] if snapshot else [])
        try:
            yield
        finally:
            self._pins -= Counter([snapshot] if snapshot else [])
            self._recycle(snapshot)
            self.on_room()

    def _recycle(self, snapshot: Snapshot | None) -> None:
        if snapshot and snapshot is not self.current and snapshot not in self._pins:
            self._spare = self._spare or snapshot.buffer
