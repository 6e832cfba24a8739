"""How many workers a job gets that names no number: more, for as long as that helps."""

import math

import attrs

MOST_WORKERS = 128
_WAITING = 0.1
_GAIN = 1.1
_PATIENCE = 8  # Periods, after more workers have not helped. It doubles each time.


@attrs.frozen
class Period:
    """What was seen while all the workers were at work."""

    workers: int
    steps_per_s: float
    waiting: float
    """The share of its time that the loop waited for data."""
    worker_cores: float
    """How much CPU one worker used."""
    idle_cores: float
    affordable: int
    """How many more workers the free memory has room for."""


class Autoscaler:
    def __init__(self) -> None:
        self._before: Period | None = None
        self._rest = self._disappointments = 0

    def decide(self, now: Period) -> int:
        before, self._before = self._before, None
        if before and now.steps_per_s < _GAIN * before.steps_per_s and now.waiting > _WAITING:
            self._rest, self._disappointments = (
                _PATIENCE << self._disappointments,
                self._disappointments + 1,
            )
            return before.workers
        if self._rest or now.waiting <= _WAITING or not now.steps_per_s:
            self._rest = max(self._rest - 1, 0)
            return now.workers
        needed = math.ceil(now.workers * now.waiting / max(1 - now.waiting, 0.25))
        fitting = int(0.8 * now.idle_cores / max(now.worker_cores, 0.005))
        more = min(needed, fitting, now.affordable, MOST_WORKERS - now.workers)
        if more < max(now.workers * (_GAIN - 1) * 2, 1):  # Too few to show whether they help.
            return now.workers
        self._before = now
        return now.workers + more
