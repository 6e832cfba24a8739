"""Decides the course of a run: one attempt after another, until it completes, stops or fails.

`RunMachine.handle` takes an event and returns commands. It does no I/O and reads no clock, so the
tests drive it through any order of faults and requests without a process. What it knows is
in `facts.py`, and what it does about a failure is in `failing.py`.

Each event is handled in two stages. `_apply` notes the fact. `_advance` then does whatever has
become possible, again and again until nothing is left. So no handler needs to know what follows
from its event, and requests that had to wait are served without being woken.

Invariants:
- The mode changes only along the table in `modes.py`.
- At most one attempt runs, and only while every host is there.
- An attempt starts from the newest snapshot, unless the code that took that one was rolled back.
- Every request gets exactly one answer, before the run ends.
- An event from an attempt that is over changes nothing.
"""

import attrs

from tenure.actors.consumer.protocol import Halted, Returned, StartAgain
from tenure.job.errors import FailureKind, Refusal
from tenure.job.schedule import Position
from tenure.loop.protocol import AttemptSpec, Entered
from tenure.supervisor.plan import count
from tenure.supervisor.policy import commands, events
from tenure.supervisor.policy.attempt import AttemptMachine
from tenure.supervisor.policy.commands import Command, RunState
from tenure.supervisor.policy.facts import RunFacts
from tenure.supervisor.policy.failing import on_failure
from tenure.supervisor.policy.failure import Failure
from tenure.supervisor.policy.generation import Generation
from tenure.supervisor.policy.modes import ENDING, EXCHANGING, Goal, Mode
from tenure.supervisor.policy.recovery import RecoveryPolicy
from tenure.supervisor.policy.replacing import ReplacementStage
from tenure.supervisor.policy.rewinding import Replay
from tenure.supervisor.policy.view import RunView

_STOPPED_ON_TRIAL = "the run was stopped before the new code had finished a step"
_HOST_LOST_ON_TRIAL = "a host was lost before the new code had finished a step"
_REWINDING = "a rewind is under way; wait for it, or end it where it is with `tenure rewind {}`"


class RunMachine(RunFacts):
    """The one place that decides what a run does next. Its times count from its own creation."""

    @property
    def checkpoint_due_s(self) -> float:
        """The time at which a checkpoint will next be due by the clock."""
        return self.saving.due_s

    @property
    def rewind_target(self) -> int | None:
        """The step that a rewind is heading for. The checkpoint that leads to it must stay."""
        return self.rewinding.target

    @property
    def is_unsaved(self) -> bool:
        return self.saving.unsaved or bool(self.saving.hold)

    def view(self) -> RunView:
        summary = f"{self.state} at step {self.step}{self.saving.result}"
        is_script = self.replacing.adopted.plan.summary.is_script
        return RunView(
            state=self.state,
            failure=self.saving.hold or (str(self.failure) if self.failure else None),
            awaited="" if self.mode in ENDING else self.missing_hosts.describe(),
            summary=summary if self.mode is Mode.ENDED else "",
            unsaved=self.is_unsaved,
            failed_status=self.failure.exit_status if self.failure and is_script else 1,
        )

    def handle(self, event: events.Event, now_s: float) -> list[Command]:
        """Takes in one event, and returns the commands that follow from it, in order."""
        self.out.now_s = now_s
        if self.mode is Mode.ENDED:
            if isinstance(event, events.RequestEvent):
                self.out.refuse(event.request, f"the run has ended: {self.view().summary}")
            return self.out.take()
        self._apply(event)
        while self.mode not in ENDING and self.mode not in EXCHANGING:
            before = len(self.out), len(self.pausing.queue)
            self._advance()
            if before == (len(self.out), len(self.pausing.queue)):
                break
        if self.mode in ENDING:
            self._advance_to_the_end()
        return self.out.take()

    # Noting what has happened

    def _apply(self, event: events.Event) -> None:
        match event:
            case events.AttemptEvent():
                if self.attempt and self.attempt.number == event.attempt:
                    self._on_attempt_event(self.attempt, event)
            case events.Ticked():
                self._on_tick(event)
            case events.StandbysReady() | events.StandbysLost():
                self.standbys.handle(event)
            case events.PauseAsked() | events.ResumeAsked() | events.CheckpointAsked():
                self.pausing.ask(event)
            case events.StopAsked():
                self.pausing.goal = Goal.STOP
            case events.ReplaceAsked() if self.rewind_target is not None:
                self.out.refuse(event.request, _REWINDING.format(self.step))
            case events.ReplaceAsked():
                self.replacing.ask(event)
            case events.ClientLeft():
                self.replacing.on_client_left(event)
            case events.ReplacementImported() | events.ImportFailed():
                self._on_imported(event)
            case events.RewindAsked() if self.replacing.current or self.mode in ENDING:
                doing = "ending" if self.mode in ENDING else "being replaced"
                self.out.refuse(event.request, f"the run is {doing}; try again after that")
            case events.RewindAsked():
                self.rewinding.ask(event, self.recovery.highest_step)
            case events.WentBack():
                self._on_went_back(event)
            case events.RewindRefused():
                self._refuse_rewind(event.refusal, is_fatal=event.is_fatal)
            case events.FellBack() | events.FallBackFailed():
                self._on_fell_back(event)
            case events.Saved() | events.SaveFailed():
                self.saving.handle(event)
                if self.mode is Mode.SAVING_FOR_REWIND and event.number == self.rewind_save:
                    self._on_saved_for_rewind(event)
            case events.HostsChanged():
                self._on_hosts_changed(event)

    def _on_tick(self, event: events.Ticked) -> None:
        if self.attempt:
            self.attempt.handle(event)
        if event.idle_workers and self.goal is not Goal.PAUSE:
            self.replacing.on_idle_workers()
        if self.mode not in ENDING and self.mode not in EXCHANGING and self.saving.is_due():
            self.save_progress()
        self.saving.on_tick()

    def _on_hosts_changed(self, event: events.HostsChanged) -> None:
        self.missing_hosts.on_changed(event)
        if event.lost:
            self.standbys.on_host_lost()
            if self.attempt:
                self.attempt.handle(events.Faulted(self.attempt.number, event.lost))

    def _on_imported(self, event: events.ReplacementImported | events.ImportFailed) -> None:
        generation = self.replacing.on_imported(event)
        # Standbys are sized by what the consumers needed in a step, and warm up on that batch.
        # Without every host their process group could never form.
        can_warm = self.attempt and self.attempt.has_stepped and self.missing_hosts.is_whole
        if generation and can_warm:
            if generation.plan.summary.policy.standby == "warm":
                text = "warming the new code up, while the old trains"
                self.out.append(commands.Inform(event.request, text))
            self.standbys.keep_for(generation, is_awaited=True)

    # Doing what has become possible

    def _advance(self) -> None:
        replacing, attempt = self.replacing, self.attempt
        if self.pausing.queue:
            self._serve_next_request()
        replacing.advance(self.pausing.is_pause_waiting)
        self._advance_standbys()
        if attempt is None:
            self._choose_next_mode()
        elif replacing.trial and replacing.trial.abandoned:
            attempt.abort()
        elif self._should_halt(attempt):
            attempt.halt()
        elif self._is_training_steadily(attempt) and self.options.restarts:
            self.standbys.keep_for(replacing.adopted)
        if self.mode not in EXCHANGING:
            will_train = bool(self.attempt or self.goal is Goal.TRAIN) and not replacing.trial
            self.saving.serve(self.durable, self.step, is_snapshot_coming=will_train)
        if self._is_settled():
            self._answer_settled()

    def _advance_standbys(self) -> None:
        """Lets a replacement go on once its standbys are warm, and ends those of dropped code."""
        replacing, standbys = self.replacing, self.standbys
        if replacing.stage is ReplacementStage.WARMING:
            is_its_own = standbys.wanted and standbys.wanted.id != replacing.adopted.id
            if not (is_its_own and standbys.is_first_warming):
                replacing.on_warmed_up(self.step)
        if standbys.wanted and not replacing.knows(standbys.wanted):
            standbys.dismiss()

    def _is_training_steadily(self, attempt: AttemptMachine) -> bool:
        """Whether the adopted code has made a step, and nothing is about to end its attempt."""
        is_undisturbed = attempt.is_training and not self.replacing.current
        return self.mode is Mode.TRAINING and attempt.has_stepped and is_undisturbed

    def _should_halt(self, attempt: AttemptMachine) -> bool:
        if self.goal is Goal.STOP or self.replacing.is_ready or self.rewinding.asked:
            return True
        if self.replacing.needs_gpus:
            return True
        match self.mode:
            case Mode.REPLAYING:  # A paused run replays too, and is paused again afterwards.
                return False
            case Mode.ON_TRIAL:  # A paused run tries new code as far as the end of its restore.
                return self.goal is Goal.PAUSE and attempt.entered is not None
            case _:
                return self.goal is not Goal.TRAIN

    def _choose_next_mode(self) -> None:
        """Decides what an idle run does. The order of the branches is their precedence."""
        replacing, replay = self.replacing, self.rewinding.replay
        if self.snapshot_loss and self.missing_hosts.is_whole:
            self.move(Mode.FALLING_BACK)
            self.out.append(commands.FallBack())
        elif self.goal is Goal.STOP:
            self.outage.abandon()
            self.end(RunState.STOPPED, _STOPPED_ON_TRIAL)
        elif not self.missing_hosts.is_whole:
            self._wait_for_hosts()
        elif self.rewinding.asked:
            self._begin_rewind()
        elif replay and self.goal is not Goal.HOLD:
            self._continue_replay(replay)
        elif replacing.trial and replacing.trial.abandoned:
            self.roll_back(replacing.trial.abandoned)
        elif replacing.needs_gpus:
            self.standbys.dismiss()
            replacing.import_alone()
        elif replacing.is_ready:
            was_training = self.state is RunState.RUNNING
            replacing.begin_trial(self.stopped_training_s if was_training else self.out.now_s)
        elif replacing.trial:
            self._begin_attempt(Mode.ON_TRIAL, replacing.next_generation)
        elif self.goal is Goal.TRAIN:
            self._begin_attempt(Mode.TRAINING, replacing.adopted)
        else:
            self._rest(Mode.PAUSED if self.goal is Goal.PAUSE else Mode.HELD)

    def _begin_attempt(
        self, mode: Mode, generation: Generation, until: Position | None = None
    ) -> None:
        """Starts consumers, once the pause after a failure is over. New code need not wait."""
        if mode is not Mode.ON_TRIAL and self.out.now_s < self.retry_at_s:
            return self.move(Mode.BETWEEN_ATTEMPTS)
        self.move(mode)
        spec = AttemptSpec(
            number=next(self.attempt_numbers),
            generation=generation.id,
            microbatch=generation.plan.microbatch,
            asked_ranks=generation.asked_ranks,
            start=self.snapshot or Position(),
            has_snapshot=self.snapshot is not None,
            reloads_samples=self.needs_earlier_samples,
            highest_step=max(self.recovery.highest_step, until.step if until else 0),
            until=until,
            halts_on_entry=self.goal is Goal.PAUSE and mode is not Mode.REPLAYING,
            skips=self.skipping.skips,
            standbys=self.standbys.take(generation),
            first_loop=self.standbys.first_loop,
        )
        self.attempt = AttemptMachine(spec, generation.plan, self.out)
        self.out.append(commands.BeginAttempt(spec))

    def _rest(self, mode: Mode) -> None:
        """Enters `PAUSED` or `HELD`, in which any host must be able to save the snapshot."""
        if self.mode is not mode:
            self.move(mode)
            self._announce_rest()
            self.out.append(commands.Replicate())

    def _announce_rest(self) -> None:
        """Shows the run as paused or held, if that is its goal and it is not shown so yet."""
        state = {Goal.PAUSE: RunState.PAUSED, Goal.HOLD: RunState.HELD}.get(self.goal)
        if state and state is not self.state:
            self.state = state
            self.outage.abandon()
            self.standbys.dismiss()
            if state is RunState.PAUSED:
                self.out.say("paused", f"paused at step {self.step}", step=self.step)

    def _wait_for_hosts(self) -> None:
        self.move(Mode.WAITING_FOR_HOSTS)
        # A host that had only lost touch still has its shards, so the next attempt looks again.
        self.snapshot_loss = ""
        if self.replacing.is_ready or self.replacing.trial:
            self.roll_back(Refusal(_HOST_LOST_ON_TRIAL))
        self._announce_rest()
        if failure := self.missing_hosts.wait(self.step):
            self.failure = failure
            self.outage.on_lasting([failure])
            self.end(RunState.FAILED)

    def _on_fell_back(self, event: events.FellBack | events.FallBackFailed) -> None:
        self.move(Mode.BETWEEN_ATTEMPTS)
        loss, self.snapshot_loss = self.snapshot_loss, ""
        if isinstance(event, events.FallBackFailed):
            failure = attrs.evolve(event.failure, step=self.step)
            self.out.append(commands.Note("failure", str(failure), failure.to_json()))
            return on_failure(self, failure, self.replacing.adopted.plan)
        where = "the start, as there is no checkpoint"
        if event.position:
            where = f"step {event.position.step} of {event.path}"
        message = f"{loss}; falling back from step {self.step} to {where}"
        self.snapshot = self.durable = event.position
        self.needs_earlier_samples = True
        self.out.say("fell_back", message, "red", step=self.step)

    # Rewinds

    def _begin_rewind(self) -> None:
        """Saves the present state first, so that the user can undo the rewind."""
        self.outage.abandon()
        self.standbys.dismiss()
        self.rewinding.inform("saving the present state, and loading the earlier one")
        if self.step:
            self._save_for_rewind()
        else:
            self._go_back()

    def _save_for_rewind(self) -> None:
        self.move(Mode.SAVING_FOR_REWIND)
        self.rewind_save = self.saving.on_every_host()

    def _on_saved_for_rewind(self, event: events.Saved | events.SaveFailed) -> None:
        if not self.rewinding.asked:  # This was the copy of an imported file, after going back.
            self.move(Mode.BETWEEN_ATTEMPTS)
        elif isinstance(event, events.SaveFailed):
            self._refuse_rewind(Refusal(f"the present state would be lost: {event.reason}"))
        else:
            self._go_back()

    def _go_back(self) -> None:
        self.move(Mode.GOING_BACK)
        self.rewinding.go_back(self.skipping.skips)

    def _on_went_back(self, went: events.WentBack) -> None:
        replay = self.rewinding.on_went_back(went)
        self.snapshot = self.durable = went.position
        self.needs_earlier_samples = True
        self.recovery, self.resumption, self.failure = RecoveryPolicy(self.step), None, None
        self.pausing.end_hold()
        self.skipping.go_back(replay.step, went.skips)
        if went.is_imported:  # The run folder has nothing to continue from until it has a copy.
            self._save_for_rewind()
        else:
            self.move(Mode.BETWEEN_ATTEMPTS)

    def _refuse_rewind(self, refusal: Refusal, is_fatal: bool = False) -> None:
        self.move(Mode.BETWEEN_ATTEMPTS)
        if not self.rewinding.replay:  # The hosts drop any past code that they have imported.
            self.out.append(commands.KeepGeneration(self.replacing.adopted.id))
        had_client = self.rewinding.refuse(refusal)
        if is_fatal or not had_client:
            self.refusal = refusal
            self.end(RunState.FAILED)

    def _continue_replay(self, replay: Replay) -> None:
        position = self.snapshot or Position()
        segment = replay.segment_from(position)
        is_evaluating = segment and segment.generation.plan.schedule.evaluation_due(position)
        if position.stopping and not is_evaluating and replay.has_passed(position):
            self.snapshot = self.durable = attrs.evolve(position, stopping=False)
            self.out.append(commands.UndoEarlyStop())
        if segment:
            return self._begin_attempt(Mode.REPLAYING, segment.generation, segment.until)
        self.out.extend([commands.KeepGeneration(self.replacing.adopted.id), commands.EndRewind()])
        self.rewinding.arrive(replay, self.step)
        if self.options.only_rewinds:
            self.pausing.goal = Goal.STOP
        else:
            self.save_progress()

    # Pauses, resumes and checkpoints

    def _serve_next_request(self) -> None:
        event = self.pausing.queue[0]
        if isinstance(event, events.CheckpointAsked):
            self.saving.ask(event, self.step)
            is_behind = self.durable is None or self.durable.step < self.step
            if self.attempt and self.attempt.entered and is_behind:
                self.out.append(commands.AskSnapshot(self.attempt.number))
        elif self.goal is Goal.STOP:
            self.out.refuse(event.request, "the run is stopping")
        elif isinstance(event, events.ResumeAsked):
            if self.pausing.resume(event.request, self.step):
                self.failure = None
        elif not self._pause(event.request):
            return
        self.pausing.queue.popleft()

    def _pause(self, request: int) -> bool:
        """Makes a pause the goal. Returns whether the run now rests and the client was told so."""
        # A held run stays held, unless new code is about to end the hold and must not train on.
        if self.goal is Goal.TRAIN or self.replacing.current:
            self.pausing.goal = Goal.PAUSE
        will_replay = self.rewinding.replay and self.goal is not Goal.HOLD
        will_go_back = self.rewinding.asked or self.snapshot_loss
        if self.attempt or self.replacing.trial or will_go_back or will_replay:
            return False
        self._announce_rest()
        result = {"message": f"{self.state} at step {self.step}", "step": self.step}
        self.out.append(commands.Answer(request, result))
        return True

    def _is_settled(self) -> bool:
        """Whether consumers are in the loop, or none are about to be."""
        if self.attempt:
            return self.attempt.is_training
        return self.goal is not Goal.TRAIN or not self.missing_hosts.is_whole

    def _answer_settled(self) -> None:
        self.replacing.answer_rollbacks()
        self.pausing.answer_resumes(self.failure)

    # A running attempt

    def _on_attempt_event(self, attempt: AttemptMachine, event: events.AttemptEvent) -> None:
        had_entered = attempt.entered
        if isinstance(event, events.RanksEnded):
            self.outage.end(attempt.stopped_training_s, is_cut_short=True)
        attempt.handle(event)
        match event:
            case events.Progressed(evaluation=False):
                self._on_commit(attempt, event.position.step)
            case events.SnapshotTaken():
                self._on_snapshot(attempt, event)
            case events.RankStartsAgain(_, request):
                self._on_starting_again(request)
            case events.StepSkipped():
                self.skipping.on_skipped(event)
            case events.RankEntered() if attempt.entered and not had_entered:
                self._on_entered(attempt, attempt.entered)
            case events.Faulted() if event.failure.kind is FailureKind.MEMORY:
                attempt.was_crowded |= self.standbys.yield_memory()
            case events.SnapshotLost():
                self.snapshot_loss = event.cause
                attempt.abort()
            case events.Lingered():  # The run will fail, and the wait for that may be long.
                self.save_progress()
        if attempt.outcome:
            self._on_attempt_ended(attempt, attempt.outcome)

    def _on_starting_again(self, request: StartAgain) -> None:
        self.standbys.dismiss()
        self.standbys.first_loop = request.first_loop or self.standbys.first_loop
        if request.ranks:
            self.replacing.set_ranks(request.ranks)
            message = f"the script starts {count(request.ranks, 'rank')}, so the run has as many"
            self.out.say("ranks", message, ranks=request.ranks)

    def _on_entered(self, attempt: AttemptMachine, entered: Entered) -> None:
        start = attempt.spec.start.step
        self.needs_earlier_samples = False
        self.standbys.first_loop = entered.first_loop
        self.out.append(commands.Log(start, "start", entered.logged))
        self.replacing.on_entered(entered, attempt.has_no_step_next or self.goal is Goal.PAUSE)
        if self.goal is Goal.TRAIN and self.mode is not Mode.ON_TRIAL:
            self.state = RunState.RUNNING
        if self.resumption:
            self.out.append(self.resumption.announce(entered.restoration, entered.training_seed))
            self.resumption = None
        is_rehearsed = attempt.spec.standbys == self.standbys.rehearsed_key
        self.outage.on_entered(entered, start, attempt.reused, is_rehearsed=is_rehearsed)
        is_past_loop = attempt.plan.summary.is_script and attempt.position.evaluated
        has_no_step_next = attempt.has_no_step_next or is_past_loop
        if has_no_step_next and attempt.position.step >= self.recovery.highest_step:
            self.outage.end(self.out.now_s)

    def _on_commit(self, attempt: AttemptMachine, step: int) -> None:
        # An outage ends with new work. An evaluation after the last replayed step counts as that.
        highest = self.recovery.highest_step
        if step > highest or (step == highest and attempt.has_no_step_next):
            self.outage.end(self.out.now_s)
        else:
            self.outage.on_replayed()
        self.recovery.on_commit(step)
        # A skipped step has run none of the new code, and so proves nothing.
        if self.mode is Mode.ON_TRIAL and step not in self.skipping.skips and self._adopt(attempt):
            self.move(Mode.TRAINING)
            if self.goal is Goal.TRAIN:
                self.state = RunState.RUNNING

    def _on_snapshot(self, attempt: AttemptMachine, taken: events.SnapshotTaken) -> None:
        position = self.snapshot = taken.position
        if self.mode is Mode.ON_TRIAL:
            return
        self.durable, plan = position, attempt.plan
        is_wanted = taken.is_best or plan.summary.policy._is_checkpointed(position.step)
        # A step that is evaluated gets its checkpoint from the snapshot after the evaluation.
        is_evaluated_next = plan.schedule.evaluation_due(position)
        if is_wanted and position != attempt.spec.start and not is_evaluated_next:
            self.save_progress()

    def _adopt(self, attempt: AttemptMachine) -> bool:
        """Makes the code on trial the run's, with its snapshots. Returns whether there was any."""
        if not self.replacing.adopt(attempt.spec.start.step, attempt.reused):
            return False
        self.durable, self.failure = self.snapshot, None
        self.pausing.end_hold()
        self.recovery.streak.clear()
        return True

    # The end of an attempt

    def _on_attempt_ended(
        self, attempt: AttemptMachine, outcome: Failure | Halted | Returned
    ) -> None:
        self.move(Mode.BETWEEN_ATTEMPTS)
        self.attempt, self.stopped_training_s = None, attempt.stopped_training_s
        if attempt.spec.standbys and not attempt.entered:  # Some host may never have taken them.
            self.out.append(commands.DismissStandbys(attempt.spec.standbys))
        if isinstance(outcome, Failure):
            return on_failure(self, outcome, attempt.plan, attempt.is_standbys_fault(outcome))
        if attempt.starts_again:
            return
        # New code that has restored in a paused run, or has no step left, needs no commit.
        if (attempt.entered and self.goal is not Goal.STOP) or isinstance(outcome, Returned):
            self._adopt(attempt)
        if self.replacing.trial:
            self.roll_back(Refusal(self.snapshot_loss or _STOPPED_ON_TRIAL))
        elif isinstance(outcome, Returned):
            self.out.append(commands.Log(self.step, "end", outcome.logged))
            self.end(RunState.COMPLETED)
        elif attempt.has_had_its_steps and self.goal is Goal.TRAIN:
            self.end(RunState.STOPPED)

    # The end of the run

    def _advance_to_the_end(self) -> None:
        """Refuses every request but a checkpoint, which may yet rescue an unsaved state."""
        saving, queue = self.saving, self.pausing.queue
        reason = saving.hold or "the run is ending"
        self.replacing.close(reason)
        self._answer_settled()
        while queue:
            if isinstance(event := queue.popleft(), events.CheckpointAsked):
                saving.ask(event, self.step)
            else:
                self.out.refuse(event.request, reason)
        saving.serve(self.durable, self.step, is_snapshot_coming=False)
        if saving.hold and self.mode is Mode.CLOSING:
            self.move(Mode.UNSAVED)
            self.state = RunState.HELD
        elif saving.result is not None and saving.is_idle:
            self.move(Mode.ENDED)
            self.state = self.final_state
