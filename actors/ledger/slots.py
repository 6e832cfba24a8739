"""The ledger's account of the slots: which are taken, which are loaded, and by which samples."""

import bisect
from collections.abc import Iterable

import attrs

from tenure.data.slots.handle import Runs


class Slots:
    """Hands out the lowest free slots, so that as few pages as possible are ever touched.

    `taken` and `ready` have one byte for each slot, so that searching them runs at C speed.
    """

    def __init__(self, total: int) -> None:
        self.total = self.free = total
        self.taken = bytearray(total)
        self.ready = bytearray(total)
        self.first_unused = 0
        """No slot from this one on has ever been taken, so none of them has pages yet."""

    def take(self, most: int, start: int = 0) -> tuple[int, int]:
        """Takes up to `most` consecutive slots, and returns the first and their count.

        They begin at the lowest free slot from `start` on, and there must be one.
        """
        first = self.taken.index(0, start)
        end = self.taken.find(1, first, first + most)
        count = min(most, self.total - first) if end < 0 else end - first
        self.taken[first : first + count] = b"\1" * count
        self.free -= count
        self.first_unused = max(self.first_unused, first + count)
        return first, count

    def fill(self, first: int, count: int) -> None:
        """Notes that these slots are loaded."""
        self.ready[first : first + count] = b"\1" * count

    def give_back(self, first: int, count: int) -> None:
        self.taken[first : first + count] = self.ready[first : first + count] = bytes(count)
        self.free += count

    def take_again(self, first: int, count: int) -> None:
        """Takes these very slots, which have just been given back."""
        self.taken[first : first + count] = b"\1" * count
        self.free -= count

    def take_each(self, count: int) -> tuple[int, ...]:
        """Takes exactly this many slots, wherever they are."""
        taken: list[int] = []
        while len(taken) < count:
            first, size = self.take(count - len(taken))
            taken += range(first, first + size)
        return tuple(taken)

    def give_each_back(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self.taken[slot] = self.ready[slot] = 0
            self.free += 1

    def are_ready(self, runs: Runs) -> bool:
        return all(self.ready.find(0, first, first + count) < 0 for first, count in runs)


@attrs.define
class _Extent:
    """Says that `count` consecutive samples from `first` lie in consecutive slots from `slot`."""

    first: int
    count: int
    slot: int


class Placement:
    """Says which slots the training samples from `start` up to `end` have. All of them have one.

    It serves data with indices. For a stream, `Lanes` takes its place.
    """

    def __init__(self, slots: Slots, start: int, ids_per_step: int) -> None:
        self._free_step = bytes(ids_per_step)  # How a step's worth of free slots looks.
        self._slots = slots
        self._extents: list[_Extent] = []
        self.start = self.end = start

    def extend(self, most: int) -> tuple[int, int, int]:
        """Gives slots to up to `most` more samples. Returns (first ID, count, first slot)."""
        last, start = self._extents[-1] if self._extents else None, self._next_slot()
        slot, count = self._slots.take(self._before_unused(start, most), start)
        if last and last.slot + last.count == slot:
            last.count += count
        else:
            self._extents.append(_Extent(self.end, count, slot))
        self.end += count
        return self.end - count, count, slot

    @property
    def is_at_unused_slots(self) -> bool:
        """Whether the next sample would get a slot that has never been used."""
        return self._next_slot() >= self._slots.first_unused

    def _next_slot(self) -> int:
        """Returns the slot from which to look for a free one for the next sample."""
        last, taken = self._extents[-1] if self._extents else None, self._slots.taken
        # A step's samples lie side by side if they can, so that a batch can be a view of them.
        start = last.slot + last.count if last and self.end % len(self._free_step) else -1
        if not 0 <= start < len(taken) or taken[start]:
            return max(taken.find(self._free_step), 0)
        return start

    def _before_unused(self, start: int, most: int) -> int:
        """Shortens a load that would carry a new step into unused slots while used ones are free.

        Only a load that begins with a step can go back to those. Loads whose size varies would
        seldom do that, and would walk through all the slots, at several times the usual cost.
        """
        used = max(self._slots.first_unused - start, 1)
        to_steps_end = used + -(self.end + used) % len(self._free_step)
        if to_steps_end < most and self._slots.taken.find(self._free_step, 0, start) >= 0:
            return to_steps_end
        return most

    def runs(self, first: int, count: int) -> Runs:
        """Returns the slots of `count` samples from `first`."""
        runs = []
        at = bisect.bisect_right(self._extents, first, key=lambda extent: extent.first) - 1
        while count:
            extent = self._extents[at]
            skip = first - extent.first
            size = min(count, extent.count - skip)
            runs.append((extent.slot + skip, size))
            first, count, at = first + size, count - size, at + 1
        return tuple(runs)

    def is_ready(self, first: int, end: int) -> bool:
        """Returns whether all samples from `first` up to `end` are loaded."""
        return end <= self.end and self._slots.are_ready(self.runs(first, end - first))

    def readiness(self) -> bytearray:
        """Returns one byte for each sample from `start` on, which is 1 if it is loaded."""
        runs = self.runs(self.start, self.end - self.start)
        return bytearray().join(self._slots.ready[slot : slot + count] for slot, count in runs)

    def free_before(self, start: int) -> None:
        """Frees the slots of the samples before this one."""
        while self.start < start:
            extent = self._extents[0]
            size = min(extent.count, start - self.start)
            self._slots.give_back(extent.slot, size)
            extent.slot += size
            extent.count -= size
            self.start = extent.first = self.start + size
            if not extent.count:
                del self._extents[0]

    def restart_at(self, start: int) -> None:
        """Frees the slots from this sample on, which may lie before the first that has one."""
        end = max(start, self.start)
        while self.end > end:
            extent = self._extents[-1]
            size = min(extent.count, self.end - end)
            extent.count, self.end = extent.count - size, self.end - size
            self._slots.give_back(extent.slot + extent.count, size)
            if not extent.count:
                self._extents.pop()
        self.start, self.end = min(start, self.start), start
