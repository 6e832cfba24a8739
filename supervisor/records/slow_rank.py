"""This module decides, from the arrivals in the commits, whether one rank holds the others up.

`tenure.loop.stopwatch` explains the arrivals. A rank is named only if nearly all of its recent
steps were later than most of the others', by enough to matter, and that has lasted some seconds. So
noise, and work that one rank does now and then, name nobody.
"""

from collections.abc import Sequence

import attrs

from tenure.actors.coordinator.protocol import Arrival

_LEAST_SHARE = 0.1
_LEAST_LATE_S = 0.01
_LASTING_S = 3.0


@attrs.frozen
class SlowRank:
    """The other ranks wait for this one for at least `late_s` in nearly every step."""

    rank: int
    late_s: float


class SlowRankWatch:
    """A `SlowRankWatch` follows one attempt. It reads no clock, and is given the time."""

    def __init__(self) -> None:
        self.found: SlowRank | None = None
        self._suspect: int | None = None
        self._suspected_s = 0.0

    def hear(self, now_s: float, arrivals: Sequence[Arrival]) -> None:
        """Takes a commit's arrivals, of which the last is at the step's end. Most have none."""
        if not arrivals:
            return
        latest = max(arrivals, key=_late_s)
        late_s, step_s = _late_s(latest), arrivals[-1].least_us / 1e6
        suspect = latest.rank if late_s >= max(_LEAST_LATE_S, _LEAST_SHARE * step_s) else None
        if suspect != self._suspect:
            self._suspect, self._suspected_s = suspect, now_s
        has_lasted = suspect is not None and now_s - self._suspected_s >= _LASTING_S
        self.found = SlowRank(latest.rank, round(late_s, 3)) if has_lasted else None


def _late_s(arrival: Arrival) -> float:
    if not arrival.others:
        return 0.0
    return (arrival.least_us - arrival.others_most_us / arrival.others) / 1e6
