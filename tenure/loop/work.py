"""A rank's share of a step, as the microbatches that it finds in its slots."""

from collections.abc import Sequence

import attrs

from tenure.actors.ledger.protocol import Grant
from tenure.data.slots.handle import Runs, Unit, part_of, runs_of, slots_in
from tenure.data.slots.ring import Ring
from tenure.job.cursor import Shape
from tenure.job.schedule import TRAINING, share, split
from tenure.loop.protocol import Assignment


@attrs.frozen
class Work:
    units: list[Unit]
    shape: Shape | None = None
    """None where every step is known to be full."""


def group_in(grant: Grant, ring: Ring, assignment: Assignment) -> Unit:
    is_bundle = grant.source in assignment.lengths.lanes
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
    if all(counts) and not assignment.schedule.is_open:
        return Work(microbatches(grant.runs, ids), shape)
    filled = [each for each in zip(ids, slots_in(grant.runs), counts, strict=True) if each[2]]
    if assignment.schedule.is_open:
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
