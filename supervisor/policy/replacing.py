"""Replacements, one at a time: imported, then on trial, then adopted or rolled back.

Invariants:
- Until new code is adopted nothing that it does is final. One `Keep` then settles all of it.
- A replacement that is slow to take over gives way to a newer one, to a pause, and when its client
  has left. One that is quick is never disturbed, so requests that arrive together all succeed.
"""

import math
from collections import deque
from typing import Any

import attrs

from tenure.job.errors import Refusal
from tenure.loop.protocol import Entered
from tenure.supervisor.limits import LIMITS
from tenure.supervisor.plan import count
from tenure.supervisor.policy.commands import Answer, Import, Inform, Keep, Outbox
from tenure.supervisor.policy.delay import Delay
from tenure.supervisor.policy.events import (
    ClientLeft,
    ReplaceAsked,
    ReplaceRequest,
    Staged,
    StagingFailed,
    Version,
    Warming,
)

_IDLE_S = 1.0


@attrs.define
class Replacement:
    request: int
    wish: ReplaceRequest
    since_s: float = 0.0
    """When its import began, or its trial."""
    patience_s: float = math.inf
    """For how long after that it is still wanted."""
    staged: Staged | None = None
    trial: Version | None = None
    """Its version, from when the old consumers have left."""
    abandoned: Refusal | None = None
    changes: list[str] = attrs.Factory(list)
    pause: Delay = attrs.Factory(lambda: Delay(0.0, 0.0))
    was_told_of_workers: bool = False


class Replacing:
    def __init__(self, out: Outbox, adopted: Version) -> None:
        self.adopted = adopted
        self.current: Replacement | None = None
        self.refusals: list[Answer] = []
        """Of those rolled back. Their clients hear once the old code is in its loop again."""
        self._out = out
        self._queue: deque[Replacement] = deque()

    @property
    def trial(self) -> Replacement | None:
        return self.current if self.current and self.current.trial else None

    @property
    def is_ready(self) -> bool:
        """Whether new code waits for the old consumers to leave."""
        return bool(self.current and self.current.staged and not self.current.trial)

    @property
    def version(self) -> Version:
        """What the next attempt runs."""
        return (self.current and self.current.trial) or self.adopted

    def ask(self, asked: ReplaceAsked) -> None:
        if self.current:
            self._out.append(Inform(asked.request, "waiting for an earlier request"))
        self._queue.append(Replacement(asked.request, asked.wish))

    def on_left(self, event: ClientLeft) -> None:
        for each in filter(None, (self.current, *self._queue)):
            if each.request == event.request:
                each.patience_s = 0.0 if event.was_waiting else LIMITS.unattended_s

    def on_staged(self, event: Staged | StagingFailed, step: int) -> None:
        current = self.current
        if current is None or current.request != event.request or current.staged:
            return
        if isinstance(event, StagingFailed):
            self.drop(event.refusal)
        elif (total := event.version.plan.schedule.end_step) < step:
            self.drop(Refusal(f"the new job has {total} steps, and the run is at {step}"))
        else:
            current.staged, current.changes = event, list(event.changes)
            self._out.append(Inform(current.request, "waiting for a boundary between steps"))

    def advance(self, is_pause_waiting: bool) -> None:
        """Gives up on the present one if it is in the way, and begins the next."""
        current = self.current
        if current and not current.abandoned and (why := self._unwanted(current, is_pause_waiting)):
            doing = "committed a step" if current.trial else "taken over"
            waited_s = self._out.now_s - current.since_s
            reason = f"the new code had not {doing} after {waited_s:.0f} s, and {why}"
            current.abandoned = Refusal(reason)
            if not current.trial:
                self._out.say("abandoned", reason, "yellow")
                self.drop(current.abandoned)
        while self.current is None and self._queue:
            following = self._queue.popleft()
            if not following.patience_s:
                self._out.refuse(following.request, "its client has left")
                continue
            self.current, following.since_s = following, self._out.now_s
            self._out.append(Inform(following.request, "importing the new code"))
            self._out.append(Import(following.request, self.adopted.number + 1, following.wish))

    def begin_trial(self, halted_s: float) -> None:
        if (current := self.current) and current.staged:
            current.trial, current.pause = current.staged.version, Delay(halted_s, self._out.now_s)
            current.since_s = self._out.now_s
            self._out.append(Inform(current.request, "trying the new code"))

    def on_warming(self, event: Warming) -> None:
        if self.current and self.current.request == event.request:
            self._out.append(Inform(event.request, "warming the new code up, while the old trains"))

    def on_entered(self, entered: Entered, is_at_no_step: bool) -> None:
        if trial := self.trial:
            done = entered.restoration
            trial.pause.on_entered(entered, self._out.now_s)
            if is_at_no_step:
                trial.pause.end(self._out.now_s)
            trial.changes += done.changes
            trial.changes += [f"{name} starts fresh" for name in done.missing]
            trial.changes += [f"{name} is dropped" for name in done.unused]

    def on_idle_workers(self) -> None:
        trial = self.trial
        if trial and not trial.was_told_of_workers and self._out.now_s - trial.since_s > _IDLE_S:
            trial.was_told_of_workers = True
            text = "the new code cannot commit while no worker is loading; try `tenure workers 2`"
            self._out.append(Inform(trial.request, text))

    def halve(self, microbatch: int) -> None:
        plan = attrs.evolve(self.version.plan, microbatch=microbatch)
        halved = attrs.evolve(self.version, plan=plan)
        if trial := self.trial:
            trial.trial = halved
            trial.changes.append(f"microbatch halved to {microbatch} for want of memory")
        else:
            self.adopted = halved

    def adopt(self, step: int, held: int) -> bool:
        """The code on trial takes over after `step`, when the slots had `held` samples in them."""
        trial = self.trial
        if trial is None or trial.staged is None or trial.abandoned:
            return False
        self.adopted, self.current = self.version, None
        number, changes = self.adopted.number, list(dict.fromkeys(trial.changes))
        reused = 0 if trial.staged.new_workers else held
        result: dict[str, Any] = {"generation": number, "step": step, "changes": changes}
        (pause := trial.pause).end(self._out.now_s)
        result |= {"pause_s": round(pause.seconds, 4), "samples_reused": reused, **pause.fields()}
        message = (
            f"generation {number} took over after step {step}: paused {pause.describe()}, "
            f"{count(reused, 'sample')} reused; {'; '.join(changes) or 'nothing changed'}"
        )
        self._out.append(Keep(self.adopted.tag))
        self._out.say("replaced", message, "green", **result)
        self._out.append(Answer(trial.request, {"message": message, **result}))
        return True

    def drop(self, refusal: Refusal) -> None:
        """The present one will not take over. If it was on trial, its attempt has ended."""
        current, self.current = self.current, None
        if current is None:
            return
        refusal = current.abandoned or refusal
        self._out.append(Keep(self.adopted.tag))
        if current.trial:
            message = f"back to generation {self.adopted.number}: {refusal.reason}"
            self._out.say("rolled_back", message, "yellow", detail=refusal.detail)
            self.refusals.append(Answer(current.request, refusal))
        else:
            self._out.append(Answer(current.request, refusal))

    def close(self, reason: str) -> None:
        self.drop(Refusal(reason))
        while self._queue:
            self._out.refuse(self._queue.popleft().request, reason)

    def _unwanted(self, current: Replacement, is_pause_waiting: bool) -> str:
        if current.staged and not current.trial and current.patience_s:
            return ""  # It is the old code that is slow to leave.
        waited_s = self._out.now_s - current.since_s
        if waited_s >= current.patience_s:
            return "its client has left"
        if waited_s < LIMITS.contested_s:
            return ""
        if any(each.patience_s for each in self._queue):
            return "a newer replacement has come"
        return "the run is to pause" if is_pause_waiting and current.trial else ""
