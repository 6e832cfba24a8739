"""The course of a run: one attempt after another, until it is complete, stopped or given up.

Invariants:
- At most one attempt runs, and only while every host is there.
- An attempt starts from the newest snapshot, unless the code that took that one was rolled back.
- Every request gets exactly one answer, before the run ends.
- An event from an attempt that is over changes nothing.
"""

import enum
import itertools
from collections import deque

import attrs

from tenure.actors.consumer.protocol import Halted, Returned
from tenure.actors.phases import Phase
from tenure.job.errors import Kind, Refusal
from tenure.job.schedule import Position
from tenure.job.skips import Skips
from tenure.loop.protocol import Entered
from tenure.supervisor.limits import LIMITS
from tenure.supervisor.plan import Plan
from tenure.supervisor.policy.absence import Absence
from tenure.supervisor.policy.attempt import AttemptMachine
from tenure.supervisor.policy.commands import (
    ENDED,
    Answer,
    AskSnapshot,
    BeginAttempt,
    Command,
    EndRewind,
    GoOn,
    Inform,
    Keep,
    Log,
    Outbox,
    Replicate,
    RunState,
    StandBy,
    Wake,
)
from tenure.supervisor.policy.events import (
    AttemptEvent,
    CheckpointAsked,
    ClientLeft,
    Dissolved,
    Event,
    Faulted,
    FellBack,
    HostsChanged,
    Lingered,
    PassedOver,
    PauseAsked,
    Progressed,
    RankEntered,
    ReplaceAsked,
    RequestEvent,
    ResumeAsked,
    Rewind,
    RewindAsked,
    RewindRefused,
    Saved,
    SaveFailed,
    Segment,
    SnapshotTaken,
    Staged,
    StagingFailed,
    StopAsked,
    Ticked,
    Version,
    Warming,
    WentBack,
)
from tenure.supervisor.policy.failure import Failure
from tenure.supervisor.policy.outage import Outage
from tenure.supervisor.policy.recovery import RecoveryPolicy, Retry, Shrink, StopRetrying
from tenure.supervisor.policy.replacing import Replacing
from tenure.supervisor.policy.resumption import Resumption
from tenure.supervisor.policy.rewinding import Rewinding
from tenure.supervisor.policy.saving import Saving
from tenure.supervisor.policy.skipping import Skipping
from tenure.supervisor.policy.view import RunView


class Goal(enum.Enum):
    """What the run is to do once the present attempt, if there is one, has ended."""

    TRAIN = enum.auto()
    PAUSE = enum.auto()
    HOLD = enum.auto()
    STOP = enum.auto()


_PARKED = {Goal.PAUSE: RunState.PAUSED, Goal.HOLD: RunState.HELD}
_REWINDING = "a rewind is under way; wait for it, or end it where it is with `tenure rewind {}`"


@attrs.frozen(kw_only=True)
class Options:
    hold: bool = False
    """After a lasting failure, wait for new code."""
    spare_retries: int = 0
    """For the kills that `tenure check` plants."""
    restarts: bool = True
    """False if `train` runs in the supervisor's own process, which nobody can send a request to."""
    host_wait_s: float = 0.0
    skips: Skips = attrs.Factory(Skips)
    rewind: Rewind | None = None
    """To be done before anything else."""
    only_rewinds: bool = False


class RunMachine:
    def __init__(self, version: Version, resumption: Resumption | None, options: Options) -> None:
        """Its times count from 0."""
        self.state = RunState.STARTING
        self.attempt: AttemptMachine | None = None
        self.refusal: Refusal | None = None
        """If the job has turned out to be wrong input."""
        self.snapshot = self.durable = resumption.position if resumption else None
        """The newest snapshot, and the newest that no rollback can undo."""
        self._options = options
        self._resumption = resumption
        self._out = out = Outbox()
        self._goal = Goal.TRAIN
        self._ending: RunState | None = None
        self._failure: Failure | None = None
        self._replacing = Replacing(out, version)
        self._saving = Saving(out, LIMITS.hold_s if options.restarts else 0.0)
        self._recovery = RecoveryPolicy(self.step)
        self._skipping = Skipping(out, options.skips, self.step)
        self._rewinding = Rewinding(out)
        self._rewinding.waiting = RewindAsked(0, options.rewind) if options.rewind else None
        self._outage = Outage(out)
        self._absence = Absence(out, options.host_wait_s)
        self._attempts = itertools.count(1)
        self._turns: deque[PauseAsked | ResumeAsked | CheckpointAsked] = deque()
        self._resumed: list[tuple[int, int]] = []
        self._not_before_s = self._left_s = 0.0
        self._is_replicated = self._has_standbys = False

    @property
    def step(self) -> int:
        """The last one committed."""
        position = self.attempt.position if self.attempt else self.snapshot
        return position.step if position else 0

    @property
    def checkpoint_due_s(self) -> float:
        """When the clock will next call for one."""
        return self._saving.due_s

    @property
    def rewind_target(self) -> int | None:
        """While a rewind needs it, the checkpoint that leads to this step must stay."""
        return self._rewinding.target

    @property
    def is_unsaved(self) -> bool:
        return self._saving.unsaved or bool(self._saving.hold)

    def view(self) -> RunView:
        saving, has_ended = self._saving, self.state in ENDED
        return RunView(
            self.state,
            saving.hold or (str(self._failure) if self._failure else None),
            "" if self._ending else self._absence.describe(),
            f"{self.state} at step {self.step}{saving.result}" if has_ended else "",
            self.is_unsaved,
        )

    def handle(self, event: Event, now_s: float) -> list[Command]:
        self._out.now_s = now_s
        if self.state in ENDED:
            if isinstance(event, RequestEvent):
                self._out.refuse(event.request, f"the run has ended: {self.view().summary}")
            return self._out.take()
        self._apply(event)
        while not self._ending:
            before = len(self._out), len(self._turns)
            self._advance()
            if before == (len(self._out), len(self._turns)):
                break
        if self._ending:
            self._close(self._ending)
        return self._out.take()

    def _apply(self, event: Event) -> None:
        match event:
            case AttemptEvent():
                if self.attempt and self.attempt.number == event.attempt:
                    self._on_attempt_event(self.attempt, event)
            case Ticked():
                self._on_tick(event)
            case ReplaceAsked() if self._rewinding.is_active:
                self._out.refuse(event.request, _REWINDING.format(self.step))
            case RewindAsked() if self._replacing.current or self._ending:
                doing = "ending" if self._ending else "being replaced"
                self._out.refuse(event.request, f"the run is {doing}; try again after that")
            case RewindAsked():
                self._rewinding.ask(event, self._recovery.highest_step)
            case WentBack():
                self._on_went_back(event)
            case RewindRefused():
                self._on_rewind_refused(event)
            case ReplaceAsked():
                self._replacing.ask(event)
            case PauseAsked() | ResumeAsked() | CheckpointAsked():
                if self._turns:
                    self._out.append(Inform(event.request, "waiting for an earlier request"))
                self._turns.append(event)
            case StopAsked():
                self._goal = Goal.STOP
            case ClientLeft():
                self._replacing.on_left(event)
            case Staged() | StagingFailed():
                self._replacing.on_staged(event, self.step)
            case Warming():
                self._replacing.on_warming(event)
            case Saved() | SaveFailed():
                self._saving.handle(event)
            case HostsChanged():
                self._absence.on_changed(event)
                self._is_replicated = False
                if event.lost and self.attempt:
                    self.attempt.handle(Faulted(self.attempt.number, event.lost))

    def _on_tick(self, event: Ticked) -> None:
        if self.attempt:
            self.attempt.handle(event)
        if event.idle_workers and self._goal is not Goal.PAUSE:
            self._replacing.on_idle_workers()
        can_save = not (self._ending or self._rewinding.ordered)
        if can_save and self.durable and self.durable.step and self._saving.is_due():
            self._saving.in_background()
        self._saving.on_tick()

    # What to do next

    def _advance(self) -> None:
        attempt, replacing = self.attempt, self._replacing
        if self._rewinding.ordered:  # There is no telling which snapshot is the current one.
            return
        if self._turns:
            self._take_turn(self._turns[0])
        replacing.advance(is_pause_waiting=self._goal is Goal.PAUSE and bool(self._turns))
        if attempt is None:
            self._between_attempts()
        elif replacing.trial and replacing.trial.abandoned:
            attempt.abort()
        elif self._should_halt(attempt):
            attempt.halt()
        elif not (self._has_standbys or replacing.current or self._rewinding.replaying):
            self._has_standbys = attempt.position.step > attempt.start.step
            self._out.extend([StandBy(replacing.adopted)] * self._has_standbys)
        self._has_standbys &= not replacing.current  # Its own take their place.
        is_coming = bool(self.attempt or self._goal is Goal.TRAIN) and not replacing.trial
        if not self._rewinding.ordered:
            self._saving.serve(self.durable, self.step, is_coming)
        if self._is_settled():
            self._answer_settled()

    def _should_halt(self, attempt: AttemptMachine) -> bool:
        if self._goal is Goal.STOP or self._replacing.is_ready or self._rewinding.waiting:
            return True
        if self._rewinding.replaying:  # A paused run replays too, and is paused again after it.
            return False
        if self._replacing.trial:  # While paused, new code is tried as far as its restore.
            return self._goal is Goal.PAUSE and attempt.entered is not None
        return self._goal is not Goal.TRAIN

    def _between_attempts(self) -> None:
        replacing = self._replacing
        if self._goal is Goal.STOP:
            self._outage.abandon()
            self._end(RunState.STOPPED, "the run was stopped before the new code had committed")
        elif not self._absence.is_whole:
            if replacing.is_ready or replacing.trial:
                self._roll_back(Refusal("a host was lost before the new code had committed"))
            self._park()
            if failure := self._absence.wait(self.step):
                self._failure = failure
                self._outage.on_lasting([failure])
                self._end(RunState.FAILED)
        elif self._rewinding.waiting:
            self._outage.abandon()
            self._out.append(StandBy(None))
            self._rewinding.order(self._skipping.skips)
        elif self._rewinding.replaying and self._goal is not Goal.HOLD:
            self._replay()
        elif replacing.trial and replacing.trial.abandoned:
            self._roll_back(replacing.trial.abandoned)
        elif replacing.is_ready:
            # The pause began when the old consumers left the loop, if they were running.
            replacing.begin_trial(
                self._left_s if self.state is RunState.RUNNING else self._out.now_s
            )
        elif replacing.trial or self._goal is Goal.TRAIN:
            if replacing.trial or self._out.now_s >= self._not_before_s:
                self._begin_attempt()
        else:
            self._park()
            if not self._is_replicated:
                self._is_replicated = True
                self._out.append(Replicate())

    def _begin_attempt(self, segment: Segment | None = None) -> None:
        version, number = (
            segment.version if segment else self._replacing.version,
            next(self._attempts),
        )
        self.attempt = AttemptMachine(number, version.plan, self.snapshot or Position(), self._out)
        self._is_replicated = self._has_standbys = False
        highest = max(self._recovery.highest_step, segment.until.step if segment else 0)
        only_restores, skips = self._goal is Goal.PAUSE and not segment, self._skipping.skips
        self._out.append(
            BeginAttempt(
                number, version, highest, only_restores, skips, segment.until if segment else None
            )
        )

    def _park(self) -> None:
        if (state := _PARKED.get(self._goal)) and state is not self.state:
            self._outage.abandon()
            self._out.append(StandBy(None))
            self.state = state
            if state is RunState.PAUSED:
                self._out.say("paused", f"paused at step {self.step}", step=self.step)

    # Rewinds

    def _on_went_back(self, went: WentBack) -> None:
        self._rewinding.on_went_back(went)
        self.snapshot = self.durable = went.position
        self._recovery, self._resumption, self._failure = RecoveryPolicy(self.step), None, None
        self._goal = Goal.TRAIN if self._goal is Goal.HOLD else self._goal
        self._is_replicated = False
        if asked := self._rewinding.replaying:
            self._skipping.go_back(asked.rewind.step, went.skips)

    def _on_rewind_refused(self, event: RewindRefused) -> None:
        if not self._rewinding.replaying:
            self._out.append(Keep(self._replacing.adopted.tag))
        if not self._rewinding.on_refused(event.refusal) or event.is_fatal:
            self.refusal = event.refusal
            self._end(RunState.FAILED)

    def _replay(self) -> None:
        position = self.snapshot or Position()
        segment = self._rewinding.segment_from(position)
        is_evaluating = segment and segment.version.plan.schedule.evaluation_due(position)
        if position.stopping and not is_evaluating and self._rewinding.has_passed(position):
            self.snapshot = self.durable = attrs.evolve(position, stopping=False)
            self._out.append(GoOn())
        if segment:
            if self._out.now_s >= self._not_before_s:
                self._begin_attempt(segment)
            return
        self._out.extend([Keep(self._replacing.adopted.tag), EndRewind()])
        self._rewinding.arrive(self.step)
        if self._options.only_rewinds:
            self._goal = Goal.STOP
        elif self.step:
            self._saving.in_background()

    # Requests

    def _take_turn(self, asked: PauseAsked | ResumeAsked | CheckpointAsked) -> None:
        """Only a pause keeps the requests behind it waiting, until the consumers have left."""
        if isinstance(asked, CheckpointAsked):
            self._saving.ask(asked, self.step)
            if (
                self.attempt
                and self.attempt.entered
                and (self.durable or Position(-1)).step < self.step
            ):
                self._out.append(AskSnapshot(self.attempt.number))
        elif self._goal is Goal.STOP:
            self._out.refuse(asked.request, "the run is stopping")
        elif isinstance(asked, ResumeAsked):
            self._resume(asked.request)
        elif not self._pause(asked.request):
            return
        self._turns.popleft()

    def _pause(self, request: int) -> bool:
        if self._goal is Goal.TRAIN or self._replacing.current:
            self._goal = Goal.PAUSE
        is_replaying = self._rewinding.replaying and self._goal is not Goal.HOLD
        if self.attempt or self._replacing.trial or self._rewinding.waiting or is_replaying:
            return False
        self._park()
        result = {"message": f"{self.state} at step {self.step}", "step": self.step}
        self._out.append(Answer(request, result))
        return True

    def _resume(self, request: int) -> None:
        if self._goal is Goal.TRAIN:
            result = {"message": "the run is not paused", "step": self.step}
            return self._out.append(Answer(request, result))
        self._goal, self._failure = Goal.TRAIN, None
        self._out.say("unpaused", f"resuming from step {self.step}", step=self.step)
        self._resumed.append((request, self.step))

    def _is_settled(self) -> bool:
        """Whether consumers are in the loop, or none are about to be."""
        if self.attempt:
            return self.attempt.is_training
        return self._goal is not Goal.TRAIN or not self._absence.is_whole

    def _answer_settled(self) -> None:
        self._out.extend(self._replacing.refusals)
        self._replacing.refusals.clear()
        while self._resumed:
            request, step = self._resumed.pop(0)
            result = {"message": f"resumed from step {step}", "step": step}
            self._out.append(
                Answer(request, Refusal(str(self._failure)) if self._failure else result)
            )

    # Attempts

    def _on_attempt_event(self, attempt: AttemptMachine, event: AttemptEvent) -> None:
        was_entered = attempt.entered
        if isinstance(event, Dissolved):
            self._outage.end(attempt.left_s, is_cut_short=True)
        attempt.handle(event)
        match event:
            case Progressed(_, position, False):
                self._follow_outage(attempt, position.step > self._recovery.highest_step)
                self._recovery.on_commit(position.step)
                is_proof = position.step not in self._skipping.skips
                if is_proof and self._adopt(attempt) and self._goal is Goal.TRAIN:
                    self.state = RunState.RUNNING
            case SnapshotTaken():
                self._on_snapshot(attempt, event)
            case PassedOver():
                self._skipping.on_passed_over(event)
            case RankEntered() if attempt.entered and not was_entered:
                self._on_entered(attempt, attempt.entered)
            case FellBack(_, position, message):
                self.snapshot = self.durable = position
                self._out.say("fell_back", message, "red", step=position.step if position else 0)
                attempt.abort()
            case Lingered() if self.durable and self.durable.step:
                self._saving.in_background()
        if attempt.outcome:
            self._on_ended(attempt, attempt.outcome)

    def _on_entered(self, attempt: AttemptMachine, entered: Entered) -> None:
        self._out.append(Log(attempt.start.step, "start", entered.logged))
        self._replacing.on_entered(entered, attempt.is_at_no_step or self._goal is Goal.PAUSE)
        if self._goal is Goal.TRAIN and not self._replacing.trial:
            self.state = RunState.RUNNING
        if self._resumption:
            self._out.append(self._resumption.announce(entered.restoration, entered.training_seed))
            self._resumption = None
        self._outage.on_entered(entered, attempt.start.step, attempt.reused)
        if attempt.is_at_no_step and attempt.position.step >= self._recovery.highest_step:
            self._outage.end(self._out.now_s)

    def _follow_outage(self, attempt: AttemptMachine, is_new: bool) -> None:
        """An evaluation that comes before the next new step is work that has not been lost."""
        if is_new or (
            attempt.is_at_no_step and attempt.position.step == self._recovery.highest_step
        ):
            self._outage.end(self._out.now_s)
        else:
            self._outage.on_replayed()

    def _on_snapshot(self, attempt: AttemptMachine, taken: SnapshotTaken) -> None:
        position = self.snapshot = taken.position
        if self._replacing.trial:
            return
        self.durable, plan = position, attempt.plan
        is_wanted = taken.is_best or plan.outline.policy._is_checkpointed(position.step)
        is_due = is_wanted and position.step and position != attempt.start
        if is_due and not plan.schedule.evaluation_due(position):
            self._saving.in_background()

    def _adopt(self, attempt: AttemptMachine) -> bool:
        if not self._replacing.adopt(attempt.start.step, attempt.reused):
            return False
        self.durable, self._failure = self.snapshot, None
        self._goal = Goal.TRAIN if self._goal is Goal.HOLD else self._goal
        self._recovery.streak.clear()
        return True

    def _roll_back(self, refusal: Refusal) -> None:
        self.snapshot = self.durable
        self._skipping.go_back(self.step)
        self._recovery.streak.clear()
        self._replacing.drop(refusal)

    def _on_ended(self, attempt: AttemptMachine, outcome: Failure | Halted | Returned) -> None:
        self.attempt, self._left_s = None, attempt.left_s
        if isinstance(outcome, Failure):
            return self._on_failure(outcome, attempt.plan)
        if (attempt.entered and self._goal is not Goal.STOP) or isinstance(outcome, Returned):
            self._adopt(attempt)
        if self._replacing.trial:
            self._roll_back(Refusal("the run was stopped before the new code had committed"))
        elif isinstance(outcome, Returned):
            self._out.append(Log(self.step, "end", outcome.logged))
            self._end(RunState.COMPLETED)

    def _on_failure(self, failure: Failure, plan: Plan) -> None:
        options, trial, rewinding = self._options, self._replacing.trial, self._rewinding
        can_adapt = options.restarts and not rewinding.replaying  # A replay must change nothing.
        if can_adapt and self._skipping.on_failure(failure, plan.outline.policy):
            return self._outage.on_retry(failure, self._left_s)
        # Ranks that have never met will not meet the next time either.
        is_hopeless = self.state is RunState.STARTING and failure.kind is Kind.HANG
        is_hopeless = not options.restarts or (is_hopeless and failure.phase is Phase.SETUP)
        retries = 0 if is_hopeless else plan.outline.policy.retries + options.spare_retries
        can_halve = can_adapt and not plan.outline.script_batches
        microbatch = plan.microbatch if can_halve else None
        verdict = self._recovery.on_failure(failure, retries, microbatch, plan.largest_share)
        if failure.kind is Kind.UNREAPED:
            return self._give_up(failure)
        if isinstance(verdict, Shrink) and not (trial and trial.abandoned):
            self._replacing.halve(verdict.microbatch)
            self._outage.on_halved(failure, verdict.microbatch)
        elif trial:
            return self._roll_back(Refusal(str(failure), failure.detail))
        elif isinstance(verdict, StopRetrying) and not (
            self._replacing.is_ready or rewinding.waiting
        ):
            return self._give_up(failure)  # Either of those may have been the cure.
        self._outage.on_retry(failure, self._left_s)
        if isinstance(verdict, Retry) and verdict.delay_s:
            self._not_before_s = self._out.now_s + verdict.delay_s
            self._out.append(Wake(verdict.delay_s))

    def _give_up(self, failure: Failure) -> None:
        if failure.kind is Kind.CLEAN_EXIT:
            self._out.say("exited", f"the job called {failure.cause}")
            is_final = self._replacing.version.plan.schedule.is_final(self.snapshot or Position())
            return self._end(RunState.COMPLETED if is_final else RunState.STOPPED)
        is_early = failure.phase is not None and failure.phase <= Phase.RESTORE
        holds = self._options.hold and failure.kind is not Kind.UNREAPED
        if (
            failure.kind is Kind.REFUSAL
            and is_early
            and self.state is RunState.STARTING
            and not holds
        ):
            self.refusal = Refusal(failure.cause, failure.detail)
            return self._end(RunState.FAILED)
        self._failure = failure
        self._rewinding.fail(f"the replay has failed: {failure}")
        self._outage.on_lasting(self._recovery.streak)
        self._recovery.streak.clear()
        if not holds:
            self._end(RunState.FAILED)
        elif self._goal is not Goal.STOP:
            self._goal = Goal.HOLD
            if self.step:
                self._saving.in_background()
            message = f"held at step {self.step}; fix the job and run `tenure replace`"
            self._out.say("held", message, "yellow", step=self.step, cause=str(failure))

    # The end

    def _end(
        self, state: RunState, reason: str = "the run ended before it could be replaced"
    ) -> None:
        self._ending, self.snapshot = state, self.durable
        self._out.append(StandBy(None))
        self._replacing.close(reason)
        self._rewinding.close()
        self._saving.close(self.durable, completed=state is RunState.COMPLETED)

    def _close(self, state: RunState) -> None:
        saving = self._saving
        reason = saving.hold or "the run is ending"
        self._replacing.close(reason)
        self._answer_settled()
        while self._turns:
            if isinstance(asked := self._turns.popleft(), CheckpointAsked):
                saving.ask(asked, self.step)
            else:
                self._out.refuse(asked.request, reason)
        saving.serve(self.durable, self.step, is_coming=False)
        if saving.hold:
            self.state = RunState.HELD
        elif saving.result is not None and saving.is_idle:
            self.state = state
