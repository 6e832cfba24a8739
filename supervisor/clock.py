"""This module has the clock by which the supervisor judges its time limits."""

import time

_LONGEST_GAP_S = 1.0


class AwakeClock:
    """An `AwakeClock` counts seconds from its creation, but not while the process is suspended.

    Ctrl-Z or a batch system may suspend the whole job for hours. By an ordinary clock, every time
    limit would have run out when it wakes. A process cannot see that it was suspended, so this
    clock counts at most one second between two readings.
    """

    def __init__(self) -> None:
        self._read_at_s = time.monotonic()
        self._now_s = 0.0

    def now_s(self) -> float:
        """Returns the time. Call it several times a second, or the clock falls behind."""
        before_s, self._read_at_s = self._read_at_s, time.monotonic()
        self._now_s += min(self._read_at_s - before_s, _LONGEST_GAP_S)
        return self._now_s
