"""The ring of slots, as it is passed to another process."""

from collections.abc import Iterable

import attrs

from ..runtime.descriptors import Descriptor

Runs = tuple[tuple[int, int], ...]
"""Slots in sample order, as (first slot, count) for each consecutive run."""


def slots_in(runs: Runs) -> list[int]:
    if runs:
        firsts, counts = zip(*runs, strict=True)
        if counts.count(1) == len(counts):
            return list(firsts)
    return [slot for first, count in runs for slot in range(first, first + count)]


def runs_of(slots: Iterable[int]) -> Runs:
    runs: list[list[int]] = []
    for slot in slots:
        if runs and sum(runs[-1]) == slot:
            runs[-1][1] += 1
        else:
            runs.append([slot, 1])
    return tuple((first, count) for first, count in runs)


def part_of(runs: Runs, skip: int, count: int) -> Runs:
    """The slots of `count` samples, after the first `skip`."""
    part = []
    for slot, size in runs:
        taken = min(size - skip, count)
        if taken > 0:
            part.append((slot + skip, taken))
            count -= taken
        skip = max(skip - size, 0)
    return tuple(part)


@attrs.frozen
class RingHandle:
    memory: Descriptor
    spill: Descriptor
    slots: int
    slot_bytes: int
