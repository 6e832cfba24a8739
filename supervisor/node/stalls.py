"""This module notices ranks that stand still where no time limit would soon end them.

A first step may compile for half an hour. An evaluation's own code and the code outside the steps
have no limit at all. While the ranks are in such a place and begin no new task, that counts as a
wait, which the user is told of.
"""

import contextlib

from tenure.actors.phases import Clock, Phase
from tenure.actors.runtime.child import Child
from tenure.actors.runtime.heartbeat import Beat
from tenure.supervisor.node.waits import Waits

_PATIENCE = 4.0  # Compiling and a final test are often slow, so they are told of later than most.
_OUTSIDE_A_STEP = (Phase.FORWARD, Phase.BACKWARD, Phase.UPDATE, Phase.AFTER_THE_LOOP)
"""The phases of the user's code outside the steps. After a `break` the step's last phase stays."""


def _place_of(beat: Beat) -> str | None:
    """Names the place that a rank is in, unless a short limit or another wait covers it."""
    if beat.clock == Clock.FIRST_STEP:
        return "the first step"
    if beat.phase == Phase.EVALUATION and beat.clock in (0, Clock.FIRST_GROUP):
        return "an evaluation"
    if beat.phase in _OUTSIDE_A_STEP and not beat.clock:
        return "the code outside the steps"
    return None


class StallWatch:
    """Keeps a wait open for as long as one attempt's ranks stay in such a place."""

    def __init__(self, waits: Waits) -> None:
        self._waits = waits
        self._wait = contextlib.ExitStack()
        self._last_seen: tuple[str | None, list[int]] = (None, [])

    def on_tick(self, ranks: list[Child]) -> None:
        """Reads the heartbeats of the ranks that are still in `train`."""
        beats = [rank.last_beat() for rank in ranks]
        place = next(filter(None, map(_place_of, beats)), None)
        seen = place, [beat.serial for beat in beats]
        if seen != self._last_seen:
            self._last_seen = seen
            self._wait.close()
            if place:
                self._wait.enter_context(self._waits.watching(place, lambda: ranks, _PATIENCE))

    def close(self) -> None:
        self._wait.close()
