"""Waits that may rightly be long, and so have no limit: warned of, with stacks, and shown."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator

import attrs

from tenure.actors.runtime.child import Child
from tenure.actors.runtime.spawner import Spawner
from tenure.supervisor.limits import LIMITS
from tenure.supervisor.records.journal import Journal


@attrs.define(eq=False)
class Wait:
    what: str
    children: Callable[[], Iterable[Child]]
    seconds: float = 0.0
    is_overdue: bool = False


class Waits:
    def __init__(self, spawner: Spawner, journal: Journal) -> None:
        self.slow_s = LIMITS.slow_s
        self._spawner = spawner
        self._journal = journal
        self._waits: list[Wait] = []
        self._longest_s: dict[str, float] = {}

    @contextlib.contextmanager
    def watching(self, what: str, children: Callable[[], Iterable[Child]]) -> Iterator[None]:
        self._waits.append(wait := Wait(what, children))
        try:
            yield
        finally:
            self._waits.remove(wait)
            self._longest_s[what] = max(wait.seconds, self._longest_s.get(what, 0.0))

    def on_tick(self, elapsed_s: float) -> None:
        for wait in self._waits:
            wait.seconds += elapsed_s
            # What took long at the start takes as long at each restart, and is no news then.
            limit_s = max(self.slow_s, 2 * self._longest_s.get(wait.what, 0.0))
            if wait.seconds > limit_s and not wait.is_overdue:
                if wait.what not in self.overdue():
                    self._spawner.background(self._warn(wait))
                wait.is_overdue = True

    def overdue(self) -> dict[str, int]:
        """Seconds so far, by what is being waited for."""
        return {w.what: round(w.seconds) for w in reversed(self._waits) if w.is_overdue}

    def children(self) -> list[Child]:
        return [child for wait in self._waits for child in wait.children()]

    async def _warn(self, wait: Wait) -> None:
        stacks = await stacks_of(wait.children())
        message = f"{wait.what} has taken {wait.seconds:.0f} s so far; still waiting"
        self._journal.warn(message, stacks=stacks)
        self._journal.show_once("".join(f"== {name} ==\n{text}\n" for name, text in stacks.items()))


async def stacks_of(children: Iterable[Child]) -> dict[str, str]:
    async def stack(child: Child) -> tuple[str, str]:
        return child.name, "It is stopped by a signal." if child.stopped else await child.stack()

    return dict(await asyncio.gather(*(stack(c) for c in dict.fromkeys(children) if c.alive)))
