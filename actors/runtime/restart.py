"""Whom to restart after a death, and when. Pure: events in, commands out, time inside events.

Invariants: actors start in their declared order and stop in reverse; news of an incarnation that
was already stopped or replaced changes nothing; restarts never exceed the budget.
"""

from collections import deque
from collections.abc import Sequence
from typing import Literal

import attrs

Strategy = Literal["one_for_one", "one_for_all", "rest_for_one"]


def backoff_s(failures: int, first_s: float, most_s: float = 5.0) -> float:
    """No pause after a first failure, then one that doubles."""
    return 0.0 if failures < 2 else min(first_s * 2.0 ** min(failures - 2, 32), most_s)


@attrs.frozen
class Exited:
    name: str
    incarnation: int
    at_s: float


@attrs.frozen
class Start:
    name: str


@attrs.frozen
class Stop:
    name: str


@attrs.frozen
class BackOff:
    delay_s: float


@attrs.frozen
class GiveUp:
    name: str


Command = Start | Stop | BackOff | GiveUp


class RestartPolicy:
    def __init__(
        self,
        names: Sequence[str],
        strategy: Strategy,
        max_restarts: int,
        within_s: float,
        first_backoff_s: float,
    ) -> None:
        self._names = list(names)
        self._strategy = strategy
        self._max_restarts = max_restarts
        self._within_s = within_s
        self._first_backoff_s = first_backoff_s
        self._running: dict[str, int] = {}
        self._deaths_s: deque[float] = deque()

    def on_spawn(self, name: str, incarnation: int) -> None:
        self._running[name] = incarnation

    def on_exit(self, event: Exited) -> list[Command]:
        if self._running.get(event.name) != event.incarnation:
            return []
        del self._running[event.name]
        self._deaths_s.append(event.at_s)
        while event.at_s - self._deaths_s[0] > self._within_s:
            self._deaths_s.popleft()
        if len(self._deaths_s) > self._max_restarts:
            return [*self.stop_all(), GiveUp(event.name)]
        affected = {
            "one_for_one": [],
            "one_for_all": self._names,
            "rest_for_one": self._names[self._names.index(event.name) :],
        }[self._strategy]
        stops = self._stop(affected)
        return [
            *stops,
            BackOff(backoff_s(len(self._deaths_s), self._first_backoff_s)),
            *self.starts(),
        ]

    def starts(self) -> list[Command]:
        return [Start(name) for name in self._names if name not in self._running]

    def stop_all(self) -> list[Command]:
        return self._stop(self._names)

    def _stop(self, names: Sequence[str]) -> list[Command]:
        return [Stop(n) for n in reversed(names) if self._running.pop(n, None) is not None]
