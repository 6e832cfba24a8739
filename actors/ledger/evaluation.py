"""Evaluation samples in slots, counted per sample so that readers may overlap.

Invariants:
- Reads get slots in the order in which they were made, each all of its slots at once. So the
  fewest slots allowed, one group's worth, are enough for any number of readers.
- A slot is freed when its sample is ready and no read or lease claims it.
"""

from collections import deque
from collections.abc import Iterator

import attrs

from tenure.actors.ledger.loads import Loads, PendingLoad
from tenure.actors.ledger.protocol import Grant, IllegalMove, Read, Released
from tenure.actors.ledger.slots import Slots
from tenure.data.slots.handle import runs_of


@attrs.define
class Cell:
    slot: int
    claims: int = 0
    readers: int = 0


@attrs.define
class Held:
    """A granted read, and which of its samples have not been released."""

    read: Read
    samples: set[int]
    since_s: float


def _ids(claim: Read | Released) -> range:
    return range(claim.first, claim.first + claim.count)


class EvaluationTable:
    def __init__(self, slots: Slots, loads: Loads) -> None:
        self._slots = slots
        self._loads = loads
        self.cells: dict[tuple[str, int], Cell] = {}
        self.queued: deque[Read] = deque()
        self.placed: list[Read] = []
        self.leases: list[Held] = []
        self.finished: dict[str, bytearray] = {}
        """One byte per sample of each set: 1 once a reader has released it in this phase."""

    def place_next(self) -> bool:
        """Gives slots to the oldest read, if there are enough."""
        read = self.queued[0]
        missing = [n for n in _ids(read) if (read.source, n) not in self.cells]
        if len(missing) > self._slots.free:
            return False
        self.placed.append(self.queued.popleft())
        most = self._loads.size(read.source, read.count)
        for first, count in runs_of(missing):
            while count:
                slot, size = self._slots.take(min(count, most))
                self._loads.queue.append(PendingLoad(read.source, first, size, slot))
                self.cells.update({(read.source, first + n): Cell(slot + n) for n in range(size)})
                first, count = first + size, count - size
        for n in _ids(read):
            self.cells[read.source, n].claims += 1
        return True

    def grants(self, now_s: float) -> Iterator[Grant]:
        for read in list(self.placed):
            # Samples are loaded roughly in order, so the last is the likeliest to be missing.
            cells = (self.cells[read.source, n] for n in reversed(_ids(read)))
            if all(self._slots.ready[cell.slot] for cell in cells):
                self.placed.remove(read)
                self.leases.append(Held(read, set(_ids(read)), now_s))
                granted = [self.cells[read.source, n] for n in _ids(read)]
                for cell in granted:
                    cell.readers += 1
                runs = runs_of([cell.slot for cell in granted])
                yield Grant(read.reader, read.source, read.first, read.count, runs)

    def on_released(self, event: Released) -> None:
        own = [
            held
            for held in self.leases
            if (held.read.reader, held.read.source) == (event.reader, event.source)
        ]
        holders = [next((held for held in own if n in held.samples), None) for n in _ids(event)]
        if not holders or any(holder is None for holder in holders):
            raise IllegalMove(
                f"rank {event.reader} holds no lease on samples {_ids(event)} of {event.source!r}"
            )
        finished = self.finished.setdefault(event.source, bytearray())
        finished.extend(bytes(max(event.first + event.count - len(finished), 0)))
        for n, holder in zip(_ids(event), filter(None, holders), strict=True):
            holder.samples.remove(n)
            finished[n] = 1
            cell = self.cells[event.source, n]
            cell.claims -= 1
            cell.readers -= 1
            self._free_if_idle(event.source, n)
        self.leases = [held for held in self.leases if held.samples]

    def on_ready(self, pending_load: PendingLoad) -> None:
        for n in range(pending_load.first, pending_load.first + pending_load.count):
            self._free_if_idle(pending_load.source, n)

    def revoke(self) -> None:
        """Ends every read and lease. A slot that is still loading is freed when it is ready."""
        self.queued.clear()
        self.placed.clear()
        self.leases.clear()
        for (source, n), cell in list(self.cells.items()):
            cell.claims = cell.readers = 0
            self._free_if_idle(source, n)

    def drop_unwanted_failures(self) -> None:
        for key in [key for key in self._loads.bad if key in self.cells]:
            if not self.cells[key].claims:
                del self._loads.bad[key]
                self._slots.give_back(self.cells.pop(key).slot, 1)

    def _free_if_idle(self, source: str, n: int) -> None:
        cell = self.cells[source, n]
        if not cell.claims and self._slots.ready[cell.slot]:
            self._slots.give_back(self.cells.pop((source, n)).slot, 1)
