"""Decides when checkpoints are written, and what happens when the last one cannot be.

If the last checkpoint fails, as on a full disk, the run does not end. It *holds* its state in
memory and tries again every few seconds, while the user makes room or saves it somewhere else.

Invariant: a run that has state to save ends only once some disk has it, or the hold has run out.
"""

import itertools
import math
from typing import Any

from tenure.job import wording
from tenure.job.schedule import Position
from tenure.supervisor.limits import LIMITS
from tenure.supervisor.policy.commands import Answer, Inform, Outbox, Save
from tenure.supervisor.policy.events import CheckpointAsked, Saved, SaveFailed

_RETRY_S = 5.0


def saved_result(path: str, step: int) -> dict[str, Any]:
    """Returns the answer to a successful `tenure checkpoint`."""
    return {"message": f"saved {path}", "path": path, "step": step}


class Saving:
    """Orders every checkpoint, and answers the requests that wait for one."""

    def __init__(self, out: Outbox, hold_s: float) -> None:
        self.hold: str | None = None
        """While the last checkpoint keeps failing, this says why, and what the user can do."""
        self.result: str | None = None
        """The end of the run's summary, which tells of the last checkpoint once that is settled."""
        self.unsaved = False
        """Whether the last checkpoint has been given up."""
        self._out = out
        self._hold_s = hold_s
        self._numbers = itertools.count(1)
        self._tried_s = out.now_s
        self._rested_s = out.now_s
        """The end of the rest after the last checkpoint, which is as long as that took, at most."""
        self._waiting: list[tuple[CheckpointAsked, int]] = []
        """The requests that wait for a snapshot, each with the step that it came at."""
        self._writing: dict[int, CheckpointAsked | None] = {}
        """The saves that are under way, by number, each with the request that it serves."""
        self._completed = self._is_interrupted = False
        self._last: int | None = None
        """The number of the newest try at the last checkpoint."""
        self._first_final = math.inf
        """The saves from this number on are of the state that the run ends with."""
        self._until_s = math.inf
        """When the hold runs out."""

    @property
    def is_idle(self) -> bool:
        """Whether every request has been answered."""
        return not self._waiting and not any(self._writing.values())

    @property
    def due_s(self) -> float:
        """When the next periodic checkpoint is due.

        A write pins a snapshot, which holds later ones up. So a slow one is followed by a rest.
        """
        return max(self._tried_s + LIMITS.checkpoint_s, self._rested_s)

    def is_due(self) -> bool:
        """Whether the clock calls for a checkpoint.

        It never does while one is being written. Each save pins a snapshot, so saves that piled up
        behind a hanging disk would stall the training.
        """
        return self._out.now_s > self.due_s and not self._writing

    def in_background(self) -> None:
        self._write(None)

    def on_every_host(self) -> int:
        """Orders a save whose answer waits for every host's disk, and returns its number."""
        return self._write(None, awaited=True)

    def ask(self, asked: CheckpointAsked, step: int) -> None:
        self._waiting.append((asked, step))

    def serve(self, durable: Position | None, step: int, is_snapshot_coming: bool) -> None:
        """Writes a checkpoint for each waiting request whose step the durable snapshot covers.

        A failure may have undone the step that a request came at. It then gets the present step.
        """
        waiting, self._waiting = self._waiting, []
        for asked, wanted in waiting:
            if durable and durable.step >= min(wanted, step):
                self._out.append(Inform(asked.request, f"writing step {durable.step}"))
                self._write(asked)
            elif is_snapshot_coming:
                self._waiting.append((asked, wanted))
            else:
                reason = f"there is nothing to save: {wording.program()} has not reached its loop"
                self._out.refuse(asked.request, reason)

    def close(
        self, durable: Position | None, completed: bool, is_interrupted: bool = False
    ) -> None:
        """Orders the last checkpoint. A run that `is_interrupted` has steps left to take."""
        self._completed, self._is_interrupted = completed, is_interrupted
        # A checkpoint of nothing learnt would only tie the mended job to this one's shapes.
        if durable and (durable.step or completed):
            self._first_final = self._last = self._write(None, awaited=True)
        else:
            self.result = ""

    def on_tick(self) -> None:
        """Tries the last checkpoint again during a hold, and once more as the hold runs out."""
        if not self.hold or self._last in self._writing:
            return
        if self._out.now_s - self._tried_s >= _RETRY_S or self._out.now_s >= self._until_s:
            self._last = self._write(None, awaited=True)

    def handle(self, event: Saved | SaveFailed) -> None:
        if event.number not in self._writing:
            return
        asked = self._writing.pop(event.number)
        if isinstance(event, SaveFailed):
            if asked:
                self._out.refuse(asked.request, event.reason)
            elif event.number == self._last and self.result is None:
                self._on_last_failed(event)
            return
        if not (asked and asked.to):
            took_s = self._out.now_s - self._tried_s
            self._rested_s = self._out.now_s + min(took_s, LIMITS.checkpoint_s)
        if asked:
            self._out.append(Answer(asked.request, saved_result(event.path, event.step)))
        is_rescue = self.hold and event.number >= self._first_final
        if self.result is None and (is_rescue or event.number == self._last):
            self.on_rescued(event.path, is_elsewhere=bool(asked and asked.to))

    def on_rescued(self, path: str, is_elsewhere: bool) -> None:
        """Ends the hold, if there is one, because the state is now on a disk."""
        self.hold, self.result = None, f"; saved {path}"
        if is_elsewhere:
            self.result += f"; to continue, add `--fresh --trust --from {path}` to the next start"
        elif self._is_interrupted:
            self.result += "; start it again to continue from there"

    def _on_last_failed(self, event: SaveFailed) -> None:
        # A hold gains nothing if the state is safe on another host, or is no longer whole.
        is_pointless = event.is_saved_elsewhere or event.has_lost_shards
        if is_pointless or not self._hold_s or self._out.now_s >= self._until_s:
            self.hold, self.result, self.unsaved = None, ", but that could not be saved", True
        elif not self.hold:
            self._until_s = self._out.now_s + self._hold_s
            self.hold = (
                f"the last checkpoint could not be saved ({event.reason}). The state stays in "
                f"memory for {self._hold_s:g} s, and Tenure keeps trying: make room, or run "
                "`tenure checkpoint --to FILE`"
            )
            self._out.say("unsaved", self.hold, "red", seconds=self._hold_s)

    def _write(self, asked: CheckpointAsked | None, awaited: bool = False) -> int:
        number, to = next(self._numbers), asked.to if asked else None
        self._writing[number] = asked
        if not to:  # A copy somewhere else does not put the run's own checkpoint off.
            self._tried_s = self._out.now_s
        self._out.append(Save(number, self._completed, to, awaited=awaited or asked is not None))
        return number
