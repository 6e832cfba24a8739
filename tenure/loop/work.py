"""This module turns what the ledger has granted a rank into microbatches, and names their samples.

A `Grant` says which slots hold some consecutive sample IDs. A `Unit` is the part of those slots
that makes one microbatch or one evaluation group.
"""

from collections.abc import Sequence
from typing import Any

import attrs

from tenure.actors.ledger.protocol import Grant
from tenure.data.slots.handle import Runs, Unit, part_of, runs_of, slots_in
from tenure.data.slots.ring import Ring
from tenure.job.cursor import LANE_SPAN, Shape
from tenure.job.kinds import SourceKind
from tenure.job.schedule import TRAINING, share, split
from tenure.loop.protocol import Assignment

_MOST_NAMED = 16


@attrs.frozen
class Work:
    """A rank's share of one step: its microbatches, which are still in their slots."""

    units: list[Unit]
    shape: Shape | None = None
    """What the share holds, or the whole step once the ranks have added their shapes up.

    It is None where every step is known to be full.
    """


def group_in(grant: Grant, ring: Ring, assignment: Assignment) -> Unit:
    """Returns the evaluation group in a grant. A stream's group lies in one slot, as a bundle."""
    is_bundle = assignment.lengths.kind_of(grant.source) is SourceKind.STREAMED
    size = ring.contents(grant.runs)[0][0] if is_bundle else grant.count
    ids = range(grant.first, grant.first + grant.count)
    return Unit(grant.source, grant.first, size, grant.runs, ids, is_bundle)


def share_in(grant: Grant, ring: Ring, assignment: Assignment, turns: int = 0) -> Work:
    """Splits a grant of training samples into microbatches.

    A full share is split into at least `turns` of them if it has that many samples, so that ranks
    in lockstep need not borrow batches.
    """

    def microbatches(runs: Runs, keys: Sequence[int]) -> list[Unit]:
        least = min(turns, len(keys)) if len(keys) == grant.count else 0
        return _microbatches(grant.first, runs, keys, assignment.attempt.microbatch, least)

    ids = range(grant.first, grant.first + grant.count)
    if assignment.schedule.is_regular:
        return Work(microbatches(grant.runs, ids))
    if items := grant.items:  # A stream's items are known by their digests, and not by their IDs.
        return Work(microbatches(grant.runs, items.digests), items.shape)
    # Only the slots know what such a step holds: a short step leaves some of them empty.
    ring.check(TRAINING, ids, grant.runs)
    counts, ends_epoch = ring.contents(grant.runs)
    shape = Shape(sum(counts), ends_epoch)
    if all(counts) and assignment.schedule.kind is SourceKind.INDEXED:
        return Work(microbatches(grant.runs, ids), shape)
    slots = zip(ids, slots_in(grant.runs), counts, strict=True)
    filled = [(sample_id, slot, size) for sample_id, slot, size in slots if size]
    if assignment.schedule.kind is SourceKind.BATCHED:  # Each slot holds one whole microbatch.
        units = [
            Unit(TRAINING, sample_id, size, ((slot, 1),), [sample_id], is_bundle=True)
            for sample_id, slot, size in filled
        ]
        return Work(units, shape)
    runs = runs_of(slot for _, slot, _ in filled)
    return Work(microbatches(runs, [sample_id for sample_id, _, _ in filled]), shape)


def _microbatches(
    first: int, runs: Runs, keys: Sequence[int], size: int | None, least: int
) -> list[Unit]:
    """Cuts samples into units of at most `size`, or evenly into `least` if that makes more."""
    if least < 2 and len(keys) <= (size or len(keys)):
        return [Unit(TRAINING, first, len(keys), runs, keys)] if keys else []
    if len(parts := split(range(len(keys)), size)) < least:
        parts = [share(len(keys), least, at) for at in range(least)]
    return [
        Unit(
            TRAINING,
            first + part.start,
            len(part),
            part_of(runs, part.start, len(part)),
            keys[part.start : part.stop],
        )
        for part in parts
    ]


def samples_in(work: Work, ring: Ring, assignment: Assignment) -> list[dict[str, int]]:
    """Returns the `id` and the dataset `index` of each sample.

    A stream's item also has a `lane`, and its `index` is its position in that lane.
    """
    found = []
    for unit in work.units:
        for at, index in enumerate(ring.indices(unit)):
            if assignment.schedule.kind is SourceKind.STREAMED:
                lane, position = divmod(index, LANE_SPAN)
                found.append({"id": unit.first + at, "index": position, "lane": lane})
            else:
                found.append({"id": unit.keys[0 if unit.is_bundle else at], "index": index})
    return found


def name_samples(samples: list[dict[str, Any]]) -> str:
    """Describes the first few of the samples that `samples_in` has listed, for a message."""
    if not samples:
        return "no samples"
    named = samples[:_MOST_NAMED]
    if any("lane" in each for each in samples):
        kind = "the items at lane:position"
        names = [f"{each['lane']}:{each['index']}" for each in named]
    else:
        kind = "dataset indices"
        names = [str(each["index"]) for each in named]
    more = f" and {len(samples) - len(named)} more" if len(samples) > len(named) else ""
    return f"{kind} {', '.join(names)}{more}"
