"""This module watches the waits that may rightly take any time, such as an import or a write.

They have no limit, and most long ones are healthy. So after a while the user gets a line of
progress and no warning, and the status shows the wait. In case it is stuck, its event keeps the
stacks of the processes concerned.
"""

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
    """A `Wait` is under way for something, which the processes that `children` gives are doing."""

    what: str
    children: Callable[[], Iterable[Child]]
    patience: float
    """It is overdue after this many times as long as most waits are."""
    seconds: float = 0.0
    is_overdue: bool = False


class Waits:
    """`Waits` times the waits that are under way, and tells of each kind that is overdue."""

    def __init__(self, spawner: Spawner, journal: Journal) -> None:
        self.slow_s = LIMITS.slow_s
        self._spawner = spawner
        self._journal = journal
        self._waits: list[Wait] = []
        self._longest_s: dict[str, float] = {}

    @contextlib.contextmanager
    def watching(
        self, what: str, children: Callable[[], Iterable[Child]], patience: float = 1.0
    ) -> Iterator[None]:
        """Counts the block as a wait. `what` is a phrase such as "importing the job"."""
        wait = Wait(what, children, patience)
        self._waits.append(wait)
        try:
            yield
        finally:
            self._waits.remove(wait)
            self._longest_s[what] = max(wait.seconds, self._longest_s.get(what, 0.0))

    def on_tick(self, elapsed_s: float) -> None:
        """Adds this much time to every wait."""
        for wait in self._waits:
            wait.seconds += elapsed_s
            # What took long at the start takes as long at each restart, and is no news then.
            limit_s = max(wait.patience * self.slow_s, 2 * self._longest_s.get(wait.what, 0.0))
            if wait.seconds > limit_s and not wait.is_overdue:
                if wait.what not in self.overdue():
                    self._spawner.background(self._tell(wait))
                wait.is_overdue = True

    def overdue(self) -> dict[str, int]:
        """Returns the seconds so far of the overdue waits, by what they are for."""
        newest_first = reversed(self._waits)  # So the oldest wait of each kind has the last word.
        return {wait.what: round(wait.seconds) for wait in newest_first if wait.is_overdue}

    def children(self) -> list[Child]:
        """Returns the processes that are being waited for."""
        return [child for wait in self._waits for child in wait.children()]

    async def _tell(self, wait: Wait) -> None:
        stacks = await stacks_of(wait.children())
        taken = f"{wait.what} has taken {wait.seconds:.0f} s so far"
        self._journal.say("slow", f"{taken} (`tenure stack` shows where it is)", stacks=stacks)


async def stacks_of(children: Iterable[Child]) -> dict[str, str]:
    """Returns the stacks of those of the processes that are alive, by name."""

    async def stack(child: Child) -> tuple[str, str]:
        if child.stopped:  # Asking for its stack would continue it.
            return child.name, "It is stopped by a signal."
        return child.name, await child.stack()

    alive = [child for child in dict.fromkeys(children) if child.alive]
    return dict(await asyncio.gather(*map(stack, alive)))
