"""Takes replacements through their stages, one at a time.

New code is imported while the old code still trains. If standbys are wanted, its own warm up next.
Then the old consumers leave at a boundary, and the new code is on trial until it commits a step. At
that moment it is adopted. If it fails first, it is rolled back.

An import that would use a GPU is stopped before it does. The old consumers then leave first, and
the code is imported again.

Invariants:
- No consumer or standby runs beside an import that may use the GPUs.
- Until new code is adopted nothing that it does is final. One `KeepGeneration` then settles all of
  it.
- A replacement that is slow to take over gives way to a newer one, to a pause, and when its client
  has left. One that is quick is never disturbed, so requests that arrive together all succeed.
"""

import enum
import math
from collections import deque
from typing import Any

import attrs

from tenure.job.allowances import Pace, allowance_s
from tenure.job.errors import Refusal
from tenure.loop.protocol import Entered
from tenure.supervisor.limits import LIMITS
from tenure.supervisor.plan import count
from tenure.supervisor.policy.commands import (
    Answer,
    ImportReplacement,
    Inform,
    KeepGeneration,
    Outbox,
)
from tenure.supervisor.policy.delay import Delay
from tenure.supervisor.policy.events import (
    ClientLeft,
    ImportFailed,
    ReplaceAsked,
    ReplacementImported,
    ReplaceRequest,
)
from tenure.supervisor.policy.generation import Generation

_IDLE_WORKERS_HINT_S = 1.0
_LINE_CHARACTERS = 80
_HALTING_TO_IMPORT = "the new code uses the GPU as it is imported, so the training halts for that"


class ReplacementStage(enum.Enum):
    """How far a replacement has got. The stages follow each other in this order."""

    IMPORTING = enum.auto()
    NEEDING_GPUS = enum.auto()
    """Its import would use a GPU, so it waits for the old consumers to leave. Most skip this."""
    IMPORTING_ALONE = enum.auto()
    WARMING = enum.auto()
    """Its standbys warm up. Where there are none, this stage takes no time."""
    READY = enum.auto()
    """It waits for the old consumers to leave."""
    ON_TRIAL = enum.auto()


@attrs.define
class Replacement:
    """One `tenure replace`, from its arrival to its answer."""

    request: int
    asked: ReplaceRequest
    stage: ReplacementStage = ReplacementStage.IMPORTING
    generation: Generation | None = None
    """Its code, once that has been imported."""
    since_s: float = 0.0
    """When its import began, or when its trial began once it is on trial."""
    wanted_for_s: float = math.inf
    """For how long after `since_s` it is still wanted. This is finite once its client has left."""
    abandoned: Refusal | None = None
    """Why it has been given up, if it has."""
    changes: list[str] = attrs.Factory(list)
    pause: Delay = attrs.Factory(lambda: Delay(0.0, 0.0))
    """The time for which its takeover has stopped the training."""
    was_told_of_workers: bool = False


def _in_short(changes: list[str], asked: ReplaceRequest) -> str:
    """Returns as many of the changes as fit a line or so. The event and the result have all."""
    if not changes:
        names = [setting.partition("=")[0] for setting in asked.set]
        if len(names) == 1:
            return f"nothing changed: {names[0]} has that value already"
        return "nothing changed" + (": the arguments have those values already" if names else "")
    # The arguments come first, and then any doubt about them. The rest mostly repeats a `--set`.
    shown, room = len(asked.set) + 1, _LINE_CHARACTERS * (1 if asked.set else 2)
    while shown < len(changes) and len("; ".join(changes[: shown + 1])) <= room:
        shown += 1
    rest = len(changes) - shown
    more = [f"{rest} more in `tenure logs`"] if rest > 0 else []
    return "; ".join([*changes[:shown], *more])


class Replacing:
    """Knows which generation is adopted, and which replacement is under way or waiting."""

    def __init__(self, out: Outbox, adopted: Generation) -> None:
        self.adopted = adopted
        self.current: Replacement | None = None
        self._out = out
        self._queue: deque[Replacement] = deque()
        self._rollback_answers: list[Answer] = []

    @property
    def stage(self) -> ReplacementStage | None:
        return self.current.stage if self.current else None

    @property
    def trial(self) -> Replacement | None:
        """The current replacement, if it is on trial."""
        return self.current if self.stage is ReplacementStage.ON_TRIAL else None

    @property
    def is_ready(self) -> bool:
        """Whether new code waits for the old consumers to leave."""
        return self.stage is ReplacementStage.READY

    @property
    def needs_gpus(self) -> bool:
        """Whether an import waits for the GPUs or has them, so that no attempt may run."""
        return self.stage in (ReplacementStage.NEEDING_GPUS, ReplacementStage.IMPORTING_ALONE)

    @property
    def next_generation(self) -> Generation:
        """The generation that the next attempt runs."""
        return (self.trial and self.trial.generation) or self.adopted

    def knows(self, generation: Generation) -> bool:
        """Whether this generation is the adopted one, or may yet be."""
        incoming = self.current and self.current.generation
        return generation.id in (self.adopted.id, incoming and incoming.id)

    # Before the trial

    def ask(self, event: ReplaceAsked) -> None:
        if self.current:
            self._out.append(Inform(event.request, "waiting for an earlier request"))
        self._queue.append(Replacement(event.request, event.asked))

    def on_client_left(self, event: ClientLeft) -> None:
        unattended_s = LIMITS.unattended_s + allowance_s(event.state_bytes, Pace.DISK)
        for each in filter(None, (self.current, *self._queue)):
            if each.request == event.request:
                each.wanted_for_s = 0.0 if event.was_waiting else unattended_s

    def advance(self, is_pause_waiting: bool) -> None:
        """Gives up on the current replacement if it is in the way, and begins the next one."""
        current = self.current
        if current and (why := self._why_unwanted(current, is_pause_waiting)):
            self._abandon(current, why)
        while self.current is None and self._queue:
            following = self._queue.popleft()
            if not following.wanted_for_s:
                self._out.refuse(following.request, "its client has left")
                continue
            self.current, following.since_s = following, self._out.now_s
            self._out.append(Inform(following.request, "importing the new code"))
            self._out.append(
                ImportReplacement(following.request, self.adopted.number + 1, following.asked)
            )

    def import_alone(self) -> None:
        """Imports the code that waits for the GPUs, now that nothing else has them."""
        if (current := self.current) and current.stage is ReplacementStage.NEEDING_GPUS:
            current.stage, current.since_s = ReplacementStage.IMPORTING_ALONE, self._out.now_s
            number = self.adopted.number + 1
            self._out.append(
                ImportReplacement(current.request, number, current.asked, is_alone=True)
            )

    def on_imported(self, event: ReplacementImported | ImportFailed) -> Generation | None:
        """Returns the new generation, unless its import has failed or is no longer wanted."""
        current = self.current
        if current is None or current.request != event.request or current.generation:
            return None
        if isinstance(event, ImportFailed):
            if event.refusal.needs_gpu and current.stage is ReplacementStage.IMPORTING:
                current.stage = ReplacementStage.NEEDING_GPUS
                self._out.append(
                    KeepGeneration(self.adopted.id)
                )  # Other hosts may have imported it.
                self._out.append(Inform(current.request, _HALTING_TO_IMPORT))
            else:
                self.drop(event.refusal)
            return None
        current.stage, current.generation = ReplacementStage.WARMING, event.generation
        current.changes = list(event.generation.changes)
        return event.generation

    def on_warmed_up(self, step: int) -> None:
        """Makes the new code ready, unless the run has meanwhile trained past that code's end."""
        current = self.current
        if current is None or current.generation is None:
            return
        if (total := current.generation.plan.schedule.end_step) < step:
            self.drop(Refusal(f"the new job has {total} steps, and the run is at {step}"))
        else:
            current.stage = ReplacementStage.READY
            self._out.append(Inform(current.request, "waiting for the present step to end"))

    # The trial

    def begin_trial(self, halted_s: float) -> None:
        """Puts the ready code on trial. The training has stood still since `halted_s`."""
        if current := self.current:
            current.stage, current.since_s = ReplacementStage.ON_TRIAL, self._out.now_s
            current.pause = Delay(halted_s, self._out.now_s)
            self._out.append(Inform(current.request, "trying the new code"))

    def on_entered(self, entered: Entered, has_no_step_next: bool) -> None:
        """Notes what the restore into the code on trial has changed."""
        if trial := self.trial:
            restoration = entered.restoration
            trial.pause.on_entered(entered, self._out.now_s)
            if has_no_step_next:
                trial.pause.end(self._out.now_s)
            trial.changes += restoration.changes
            trial.changes += [f"{name} starts fresh" for name in restoration.missing]
            trial.changes += [f"{name} is dropped" for name in restoration.unused]

    def on_idle_workers(self) -> None:
        """Tells the client, once, why a trial that has no samples does not end."""
        trial = self.trial
        if trial is None or trial.was_told_of_workers:
            return
        if self._out.now_s - trial.since_s > _IDLE_WORKERS_HINT_S:
            trial.was_told_of_workers = True
            text = "the new code cannot train while no worker is loading; try `tenure workers 2`"
            self._out.append(Inform(trial.request, text))

    def set_microbatch(self, microbatch: int) -> None:
        """Gives the code that has just run out of memory a smaller microbatch."""
        smaller = self.next_generation.with_microbatch(microbatch)
        self._amend(smaller, f"microbatch halved to {microbatch} for want of memory")

    def set_ranks(self, ranks: int) -> None:
        """Gives the script that has just asked for them this many ranks."""
        changed = self.next_generation.with_ranks(ranks)
        self._amend(changed, f"ranks: {self.adopted.plan.ranks} → {changed.plan.ranks}")

    def _amend(self, generation: Generation, change: str) -> None:
        """Takes this as the code that runs next. A replacement on trial reports the change."""
        if trial := self.trial:
            trial.generation = generation
            trial.changes.append(change)
        else:
            self.adopted = generation

    # The outcome

    def adopt(self, step: int, samples_held: int) -> bool:
        """Adopts the code on trial, which took over after `step`. Returns whether there was any."""
        trial = self.trial
        if trial is None or trial.abandoned:
            return False
        self.adopted, self.current = self.next_generation, None
        number, changes = self.adopted.number, list(dict.fromkeys(trial.changes))
        reused = 0 if trial.asked.data else samples_held
        trial.pause.end(self._out.now_s)
        result: dict[str, Any] = {
            "generation": number,
            "step": step,
            "changes": changes,
            "pause_s": round(trial.pause.seconds, 4),
            "samples_reused": reused,
            **trial.pause.fields(),
        }
        samples = (
            "" if self.adopted.plan.summary.is_script else f", {count(reused, 'sample')} reused"
        )
        message = (
            f"generation {number} took over after step {step}: paused {trial.pause.describe()}"
            f"{samples}; {'; '.join(changes) or 'nothing changed'}"
        )
        self._out.append(KeepGeneration(self.adopted.id))
        self._out.say("replaced", message, "green", **result)
        answer = (
            f"{_in_short(changes, trial.asked)}\n"
            f"the new code took over after step {step}; training paused {trial.pause.seconds:.2f} s"
        )
        self._out.append(Answer(trial.request, {"message": answer, **result}))
        return True

    def drop(self, refusal: Refusal) -> None:
        """Refuses the current replacement. If it was on trial, its attempt must have ended."""
        current, self.current = self.current, None
        if current is None:
            return
        refusal = current.abandoned or refusal
        self._out.append(KeepGeneration(self.adopted.id))
        if current.stage is ReplacementStage.ON_TRIAL:
            message = f"back to generation {self.adopted.number}: {refusal.reason}"
            self._out.say("rolled_back", message, "yellow", detail=refusal.detail)
            reason = f"{refusal.reason}\nthe run keeps its old code and arguments"
            answer = Answer(current.request, attrs.evolve(refusal, reason=reason))
            self._rollback_answers.append(answer)
        else:
            self._out.append(Answer(current.request, refusal))

    def answer_rollbacks(self) -> None:
        """Replies to the requests that were rolled back.

        The replies wait until the old code trains again, so that a client which gets one can rely
        on the run being as it was.
        """
        self._out.extend(self._rollback_answers)
        self._rollback_answers.clear()

    def close(self, reason: str) -> None:
        """Refuses every replacement, because the run is ending."""
        self.drop(Refusal(reason))
        while self._queue:
            self._out.refuse(self._queue.popleft().request, reason)

    def _why_unwanted(self, current: Replacement, is_pause_waiting: bool) -> str:
        """Returns why this replacement should be given up, or an empty string."""
        if current.abandoned:
            return ""
        is_waiting = self.is_ready or current.stage is ReplacementStage.NEEDING_GPUS
        if is_waiting and current.wanted_for_s:
            return ""  # It is the old code that is slow to leave.
        waited_s = self._out.now_s - current.since_s
        if waited_s >= current.wanted_for_s:
            return "its client has left"
        if waited_s < LIMITS.contested_s:
            return ""
        if any(each.wanted_for_s for each in self._queue):
            return "a newer replacement has come"
        return "the run is to pause" if is_pause_waiting and self.trial else ""

    def _abandon(self, current: Replacement, why: str) -> None:
        """Code on trial is only marked, since it can be dropped once its consumers have gone."""
        doing = "finished a step" if self.trial else "taken over"
        waited_s = self._out.now_s - current.since_s
        reason = f"the new code had not {doing} after {waited_s:.0f} s, and {why}"
        current.abandoned = Refusal(reason)
        if not self.trial:
            self._out.say("abandoned", reason, "yellow")
            self.drop(current.abandoned)
