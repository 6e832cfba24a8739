"""The time that limits go by."""

import time

_LONGEST_GAP_S = 1.0


class AwakeClock:
    """Seconds since it was made, without those for which the whole job was suspended."""

    def __init__(self) -> None:
        self._then_s, self._now_s = time.monotonic(), 0.0

    def now_s(self) -> float:
        """It must be read several times a second."""
        before_s, self._then_s = self._then_s, time.monotonic()
        self._now_s += min(self._then_s - before_s, _LONGEST_GAP_S)
        return self._now_s
