"""A rank's share of a step, as the microbatches that it finds in its slots."""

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
    units: list[Unit]
    shape: Shape | None = None
    """None where every step is known to be full."""


def group_in(grant: Grant, ring: Ring, assignment: Assignment) -> Unit:
    is_bundle = assignment.lengths.kind_of(grant.source) is SourceKind.STREAMED
    size = ring.contents(grant.runs)[0][0] if is_bundle else grant.count
    ids = range(grant.first, grant.first + grant.count)
    return Unit(grant.source, grant.first, size, grant.runs, ids, is_bundle)


def share_in(grant: Grant, ring: Ring, assignment: Assignment, turns: int = 0) -> Work:
    """A full share is split into at least so many microbatches, if it has the samples."""

    def microbatches(runs: Runs, keys: Sequence[int]) -> list[Unit]:
        least = min(turns, len(keys)) if len(keys) == grant.count else 0
        return _microbatches(grant.first, runs, keys, assignment.microbatch, least)

    ids = range(grant.first, grant.first + grant.count)
    if assignment.schedule.is_regular:
        return Work(microbatches(grant.runs, ids))
    if items := grant.items:
        return Work(microbatches(grant.runs, items.digests), items.shape)
    ring.check(TRAINING, ids, grant.runs)
    counts, ends_epoch = ring.contents(grant.runs)
    shape = Shape(sum(counts), ends_epoch)
    if all(counts) and assignment.schedule.kind is SourceKind.INDEXED:
        return Work(microbatches(grant.runs, ids), shape)
    filled = [each for each in zip(ids, slots_in(grant.runs), counts, strict=True) if each[2]]
    if assignment.schedule.kind is SourceKind.BATCHED:
        return Work(
            [Unit(TRAINING, n, size, ((at, 1),), [n], True) for n, at, size in filled], shape
        )
    runs, keys = runs_of(each[1] for each in filled), [each[0] for each in filled]
    return Work(microbatches(runs, keys), shape)


def _microbatches(
    first: int, runs: Runs, keys: Sequence[int], size: int | None, least: int
) -> list[Unit]:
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
    """Each one's `id` and `index`. A stream's item has a `lane`, and its position for an index."""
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
    is_streamed = any("lane" in each for each in samples)
    names = [f"{each.get('lane')}:" * is_streamed + str(each["index"]) for each in samples]
    more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    kind = "the items at lane:position" if is_streamed else "dataset indices"
    return f"{kind} {', '.join(names[:_MOST_NAMED])}{more}" if names else "no samples"
