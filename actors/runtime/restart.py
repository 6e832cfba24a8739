"""This module decides whether an actor that has died is restarted, when, and with which others.

It does no I/O and reads no clock. `keep_alive` is the loop that acts on its decisions.

Invariants:
- Restarts never exceed the policy's budget.
- Siblings start in their declared order and stop in reverse.
- News of an incarnation that was already stopped or replaced changes nothing.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Literal

Strategy = Literal["one_for_one", "one_for_all", "rest_for_one"]

_MOST_COUNTED = 64  # Without a budget only the pause depends on the count, and it has a ceiling.


def backoff_s(failures: int, first_s: float, most_s: float = 5.0) -> float:
    """Returns no pause after a first failure, `first_s` after a second, and then ever double."""
    if failures < 2:
        return 0.0
    return min(first_s * 2.0 ** min(failures - 2, 32), most_s)


class RestartPolicy:
    """A `RestartPolicy` counts a series of failures, and says what follows each one.

    Args:
        pause_s: Gives the pause before a restart, from the number of failures in the series.
        max_restarts: The budget. One failure more means giving up. None never gives up.
        within_s: Failures that are older than this drop out of the series.
    """

    def __init__(
        self,
        *,
        pause_s: Callable[[int], float] = lambda failures: 0.0,
        max_restarts: int | None = None,
        within_s: float = math.inf,
    ) -> None:
        self._pause_s = pause_s
        self._max_restarts = max_restarts
        self._within_s = within_s
        self._failed_at_s: deque[float] = deque(
            maxlen=_MOST_COUNTED if max_restarts is None else None
        )

    @property
    def failures(self) -> int:
        """The number of failures in the present series."""
        return len(self._failed_at_s)

    def on_failure(self, at_s: float) -> float | None:
        """Returns the pause before the restart, or None if the budget is spent."""
        self._failed_at_s.append(at_s)
        while at_s - self._failed_at_s[0] > self._within_s:
            self._failed_at_s.popleft()
        if self._max_restarts is not None and self.failures > self._max_restarts:
            return None
        return self._pause_s(self.failures)

    def on_recovery(self) -> None:
        """Ends the series, since the actor has shown that it can work."""
        self._failed_at_s.clear()


class Siblings:
    """`Siblings` knows which of a supervisor's actors should be running, and in what order.

    The strategies are those of Erlang's supervisors. A death takes down no other actor under
    `one_for_one`, all of them under `one_for_all`, and the later ones under `rest_for_one`.
    """

    def __init__(self, names: Sequence[str], strategy: Strategy) -> None:
        self._names = list(names)
        self._strategy = strategy
        self._running: dict[str, int] = {}

    def is_current(self, name: str, incarnation: int) -> bool:
        """Returns False for an incarnation that has been stopped or replaced."""
        return self._running.get(name) == incarnation

    def to_start(self) -> list[str]:
        return [name for name in self._names if name not in self._running]

    def on_spawn(self, name: str, incarnation: int) -> None:
        self._running[name] = incarnation

    def on_death(self, name: str) -> list[str]:
        """Returns the actors to stop because this one has died, in the order to stop them."""
        del self._running[name]
        match self._strategy:
            case "one_for_one":
                return []
            case "one_for_all":
                return self._stop(self._names)
            case "rest_for_one":
                return self._stop(self._names[self._names.index(name) :])

    def on_close(self) -> list[str]:
        """Returns all the actors that are running, in the order to stop them."""
        return self._stop(self._names)

    def _stop(self, names: Sequence[str]) -> list[str]:
        stopped = [name for name in reversed(names) if name in self._running]
        for name in stopped:
            del self._running[name]
        return stopped
