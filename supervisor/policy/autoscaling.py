"""Decides how many workers a job gets if it names no number.

Workers are added while the loop waits for data and the machine has cores and memory to spare. Each
addition is an experiment: if the next period is not clearly faster, it is taken back.
"""

import math

import attrs

MOST_WORKERS = 128
_WAITING = 0.1  # A loop that waits for less than this share of its time is fed well enough.
_GAIN = 1.1  # More workers must make the steps this much faster to stay.
_FIRST_REST = 8  # How many periods to leave alone after a failed experiment. It doubles each time.


@attrs.frozen
class Period:
    """The measurements of a stretch of time in which all the workers were at work."""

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
    """Chooses the number of workers anew after each period."""

    def __init__(self) -> None:
        self._before: Period | None = None
        """The period before the last addition, until that addition has been judged."""
        self._rest = self._failed_experiments = 0

    def decide(self, now: Period) -> int:
        """Returns the number of workers for the next period."""
        before, self._before = self._before, None
        if before and now.steps_per_s < _GAIN * before.steps_per_s and now.waiting > _WAITING:
            self._rest = _FIRST_REST << self._failed_experiments
            self._failed_experiments += 1
            return before.workers
        if self._rest or now.waiting <= _WAITING or not now.steps_per_s:
            self._rest = max(self._rest - 1, 0)
            return now.workers
        # This many more would end the waiting, if the loading grew with the workers.
        needed = math.ceil(now.workers * now.waiting / max(1 - now.waiting, 0.25))
        fitting = int(0.8 * now.idle_cores / max(now.worker_cores, 0.005))
        more = min(needed, fitting, now.affordable, MOST_WORKERS - now.workers)
        if more < max(now.workers * (_GAIN - 1) * 2, 1):  # Too few to show whether they help.
            return now.workers
        self._before = now
        return now.workers + more
