"""The plain values that name slots in messages: the ring as a whole, and a microbatch in it."""

from collections.abc import Iterable, Sequence

import attrs

from tenure.actors.runtime.descriptors import Descriptor

Runs = tuple[tuple[int, int], ...]
"""A sequence of slots in sample order, as (first slot, count) for each consecutive run."""


def slots_in(runs: Runs) -> list[int]:
    """Returns each slot of these runs, in order."""
    if runs:
        firsts, counts = zip(*runs, strict=True)
        if counts.count(1) == len(counts):  # A stream's grants are like this, and long.
            return list(firsts)
    return [slot for first, count in runs for slot in range(first, first + count)]


def runs_of(slots: Iterable[int]) -> Runs:
    """Joins consecutive slots into runs."""
    runs: list[list[int]] = []
    for slot in slots:
        if runs and sum(runs[-1]) == slot:
            runs[-1][1] += 1
        else:
            runs.append([slot, 1])
    return tuple((first, count) for first, count in runs)


def part_of(runs: Runs, skip: int, count: int) -> Runs:
    """Returns the runs of `count` samples, after the first `skip`."""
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
    """What is collated into one batch: a microbatch or an evaluation group, and its slots."""

    source: str
    first: int
    """The ID that it goes by, and that its seeds come from."""
    size: int
    """How many samples it has."""
    runs: Runs
    keys: Sequence[int]
    """What the slots' headers must hold: sample IDs, or for a stream's items, their digests."""
    is_bundle: bool = False
    """Whether all its samples lie in one slot, as a batch sampler's and a streamed set's do."""

    def describe(self) -> str:
        source = f" of the evaluation set {self.source!r}" if self.source else ""
        if self.is_bundle:
            return f"{'group' if source else 'microbatch'} {self.first}{source}"
        return f"samples {self.first} to {self.first + self.size - 1}{source}"


@attrs.frozen
class RingHandle:
    """All that a process needs to map the ring of slots. The supervisor holds the memory."""

    memory: Descriptor
    spill: Descriptor
    """A sparse file for the samples that outgrow their slots."""
    slots: int
    slot_bytes: int
    columns: Descriptor | None = None
    """The memory in which each field of large samples lies side by side, if the run has one."""
    columnar: int = 0
    """The digest of the layout whose fields lie in `columns`."""
