"""The ring of slots, as it is passed to another process."""

from collections.abc import Iterable, Sequence

import attrs

from tenure.actors.runtime.descriptors import Descriptor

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


@attrs.frozen(slots=False)
class Unit:
    """A microbatch or an evaluation group, and the slots that it is in."""

    source: str
    first: int
    """The ID that it goes by, and that its seeds come from."""
    size: int
    runs: Runs
    keys: Sequence[int]
    """What the slots' headers must have."""
    is_bundle: bool = False

    def describe(self) -> str:
        source = f" of the evaluation set {self.source!r}" if self.source else ""
        if self.is_bundle:
            return f"{'group' if source else 'microbatch'} {self.first}{source}"
        return f"samples {self.first} to {self.first + self.size - 1}{source}"


@attrs.frozen
class RingHandle:
    memory: Descriptor
    spill: Descriptor
    slots: int
    slot_bytes: int
    columns: Descriptor | None = None
    columnar: int = 0
    """The digest of the layout whose fields lie in `columns`."""
