"""Which samples a rank has in a step, as numbers and in words."""

from typing import Any

from tenure.data.slots.ring import Ring
from tenure.job.cursor import LANE_SPAN
from tenure.loop.protocol import Assignment
from tenure.loop.work import Work

_MOST_NAMED = 16


def samples_in(work: Work, ring: Ring, assignment: Assignment) -> list[dict[str, int]]:
    """Each one's `id` and `index`. A stream's item has a `lane`, and its position for an index."""
    found = []
    for unit in work.units:
        for at, index in enumerate(ring.indices(unit)):
            if assignment.is_streamed:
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
