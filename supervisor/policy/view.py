"""Where a run stands, for whatever shows that or waits for it."""

from collections.abc import Iterable

import attrs

from tenure.supervisor.policy.commands import ENDED, RunState


@attrs.frozen
class RunView:
    state: RunState = RunState.STARTING
    failure: str | None = None
    """Why the run is held or has failed."""
    awaited: str = ""
    """Which hosts it is waiting for, and for how much longer."""
    summary: str = ""
    """Once it has ended."""
    unsaved: bool = False
    """It has ended, or is about to, without the checkpoint that it should leave."""

    @property
    def has_ended(self) -> bool:
        return self.state in ENDED


def name_hosts(nodes: Iterable[int]) -> str:
    numbers = list(map(str, nodes))
    return f"host{'s' * (len(numbers) > 1)} {', '.join(numbers)}"


def awaiting(nodes: Iterable[int], left_s: float) -> str:
    return f"waiting for {name_hosts(nodes)}: {max(left_s, 0):.0f} s left"
