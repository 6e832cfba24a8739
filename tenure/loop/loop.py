"""This module is the training loop as explicit calls, which `Run.steps` drives.

    loop.restore()
    while not loop.is_over:
        if loop.is_evaluation_due:
            loop.evaluate(function)
        else:
            step = loop.begin_step()
            ...  # The job's update, unless `loop.is_skipping`.
            loop.end_step()
    loop.leave()
    loop.conclude()  # Once `train` has returned.

In a warm standby the first step is a rehearsal. Its `end_step` takes the step back, waits for the
takeover and restores the run's snapshot, so the caller goes on as if the loop had just begun.
"""

import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tenure.actors.coordinator.protocol import Sums
from tenure.actors.phases import Clock, Phase
from tenure.actors.runtime.errors import is_ours
from tenure.actors.template.protocol import FilesRead, Warned
from tenure.data.streamed import twins_refusal
from tenure.files.guard import user_files
from tenure.job.conventions import OTHER_SEEDS
from tenure.job.cursor import Shape
from tenure.job.errors import JobError
from tenure.job.kinds import SourceKind
from tenure.job.notice import Notice
from tenure.job.schedule import Position
from tenure.loop.audit import Audit, samples_of
from tenure.loop.calls import MapCalls
from tenure.loop.context import RankContext
from tenure.loop.evaluation import EvaluationPhase
from tenure.loop.interfaces import BatchSource, CommitChannel, CommitRequest, Takeover
from tenure.loop.lockstep import Lockstep
from tenure.loop.protocol import Entered, Skipped
from tenure.loop.revising import revise
from tenure.loop.step import Step
from tenure.loop.work import Work, name_samples, samples_in
from tenure.state import casts
from tenure.state.rehearsal import Rehearsal
from tenure.state.zero import inner

Evaluate = Callable[[EvaluationPhase], object]

# The ranks' state is compared after this many steps of an incarnation. One step would be too few,
# since a learning rate that warms up may make the first update zero.
_COMPARED_AFTER_STEPS = (2, 100)
# This many updates outside the loop draw no warning. Capturing a CUDA graph under DDP takes eleven.
_WARM_UP_UPDATES = 12
_LEFT_REHEARSAL = "it left the loop in its rehearsal"


class Loop:
    """Takes one rank through its steps and evaluations.

    It draws the batches from `batches` and commits to `channel`. A loop with a `takeover` is a
    standby's, and exchanges both when it takes over.
    """

    def __init__(
        self,
        context: RankContext,
        batches: BatchSource,
        channel: CommitChannel,
        takeover: Takeover | None = None,
    ) -> None:
        self.context = context
        self.step: Step | None = None
        """The step that has begun and not yet ended."""
        self.is_restored = False
        """`restore` has been called."""
        self.is_stopping = False
        """The job has asked to complete the run at the next commit."""
        self.logged: dict[str, list[float | torch.Tensor]] = defaultdict(list)
        """The values that `run.log` was given since the last commit, by name."""
        self._takeover = takeover
        self._rehearsal: Rehearsal | None = None
        self._was_stopping = False
        """What `is_stopping` was before the rehearsal."""
        self._logged_in_set_up: Sums = {}
        self._first_step = context.position.step + 1
        self._averages_gradients = False
        self._is_inside = False
        self._updates_outside = 0
        self._step_began_s = 0.0
        self._connect(batches, channel)
        context.is_standing_by = takeover is not None
        register_optimizer_step_pre_hook(self._before_update)

    @property
    def is_rehearsing(self) -> bool:
        return self._rehearsal is not None

    @property
    def is_over(self) -> bool:
        return not self.is_rehearsing and self._schedule.is_final(self.context.position)

    @property
    def is_evaluation_due(self) -> bool:
        return not self.is_rehearsing and self._schedule.evaluation_due(self.context.position)

    @property
    def is_skipping(self) -> bool:
        """Whether the step that has begun is one that the user has asked to pass over."""
        skips = self.context.assignment.attempt.skips
        return not self.is_rehearsing and self.context.position.step + 1 in skips

    def await_takeover(self, where: str) -> None:
        """Makes a standby wait, before something that it cannot do ahead, until it takes over.

        A consumer does not wait. Nor does a rehearsal, which stands for step 1 of a new run.
        """
        if self._takeover and self.context.is_standing_by and not self.is_rehearsing:
            batches, channel = self._takeover.wait(where)
            self._connect(batches, channel)

    def abandon_standby(self, error: BaseException) -> NoReturn:
        """Ends a standby's process at once because of this error. Any other loop raises it."""
        if self._takeover:
            self._takeover.abandon(error)
        raise error

    def restore(self, averages_gradients: bool = False) -> None:
        """Ends the job's set-up, and restores the kept state or begins a standby's rehearsal.

        With `averages_gradients` the loop keeps the ranks' models alike, since no framework does.
        """
        context = self.context
        if self.is_restored:
            raise JobError(
                "train may loop over run.steps() only once, since that loop covers all the "
                "epochs; use step.ends_epoch for what follows each one"
            )
        if not context.seeding.end_set_up(context.assignment.lengths.seeds):
            context.warn(OTHER_SEEDS)
        self._averages_gradients = averages_gradients
        self.is_restored = True
        rehearses = self._takeover is not None and self._takeover.agree_to_rehearse()
        self._logged_in_set_up = self._take_logged()
        if rehearses and context.data.may_ask_for_dataset:
            context.data.dataset()  # So that what the rehearsal does to it is taken back.
        context.kept.watch()
        context.agree_on_shards()
        if rehearses:
            self._begin_rehearsal()
        else:
            self.await_takeover("at the loop")
            self._enter()

    def begin_step(self) -> Step:
        """Waits for the next step's samples, and starts the step's clock."""
        context = self.context
        number = context.position.step + 1
        work = self.batches.await_step(number)
        if work.shape and context.assignment.schedule.kind is SourceKind.STREAMED:
            self._check_stream(work.shape)
        step = self.step = Step(context, self.batches, number, work)
        if self._audit:
            self._audit.before_step(number, samples_of(step, context))
        if self.is_skipping:
            if number == self._first_step:  # The first real step still needs its longer limit.
                self._first_step += 1
            self._report_skip(number, work)
        clock = Clock.FIRST_STEP if number == self._first_step else Clock.STEP
        context.heartbeat.begin(clock, number)
        context.heartbeat.phase = Phase.FORWARD
        self._step_began_s = time.perf_counter()
        context.group.begin_step()
        if self._averages_gradients:
            context.averaging.begin_step()
        if number - self._first_step in _COMPARED_AFTER_STEPS and context.group.ranks > 1:
            self._compare_ranks()
        context.seeding.seed("step", number)
        return step

    def end_step(self) -> None:
        """Commits the step. A rehearsal is taken back instead, and the standby waits."""
        for values in self.logged.values():  # This waits for the GPU, so the clock must still run.
            values[:] = map(float, values)
        self._stop_clock()
        self.context.kept.on_step_ended()
        if self.is_rehearsing:
            self._end_rehearsal()
        elif step := self.step:
            if step.ends_epoch:
                position, shape = self.context.position, step._work.shape
                self._revise_data(
                    position.after(
                        step.number, evaluation=False, stop=False, left=False, shape=shape
                    )
                )
            self._commit_step(left=False)

    def evaluate(self, evaluate: Evaluate | None) -> None:
        """Calls the job's function, if it has one, and commits the evaluation."""
        context, started_s = self.context, time.perf_counter()
        context.heartbeat.phase = Phase.EVALUATION
        context.seeding.seed("evaluation", context.position.step)
        if evaluate:
            calls = MapCalls(context.group, self.batches, self.channel)
            evaluate(EvaluationPhase(context, self.batches, self.channel, calls))
            calls.close()
            context.evaluations += 1
            self._revise_data(context.position)
        context.rows.clear()
        context.seconds["evaluation"] += time.perf_counter() - started_s
        user_files.commit((context.position.step, True))
        self.channel.commit(
            CommitRequest(
                context.position.step,
                self._take_logged(),
                is_evaluation=True,
                stop=self.is_stopping,
            )
        )

    def leave(self) -> None:
        """Notes that the loop is over, or that the job has broken out of it within a step.

        Such a step is committed only by `conclude`, since the job may be leaving with an error.
        """
        context = self.context
        self._is_inside = False
        if self.is_rehearsing:
            _before_the_jobs_next_line(self.abandon_standby)
            return
        if self.step:
            self._stop_clock()
        else:
            if self._audit:
                self._audit.after()
            context.losses.collect(wait=True)
            context.seeding.seed("end")
            context.heartbeat.phase = Phase.AFTER_THE_LOOP
        context.kept.on_loop_ended()

    def conclude(self) -> Sums:
        """Checks that `train` was right to return, and returns what it logged after the loop."""
        if not self.is_restored:
            raise JobError(
                "train returned without looping over run.steps(); put the training inside `for "
                "step in run.steps():`"
            )
        if self.is_rehearsing:
            raise JobError(_LEFT_REHEARSAL)
        if self.step:
            self._commit_step(left=True)
        elif not self.is_over:
            raise JobError(
                "train caught an error from run.steps(), and returned in mid-run; let the error "
                "pass, so that Tenure can restart the training"
            )
        return self._take_logged()

    def _connect(self, batches: BatchSource, channel: CommitChannel) -> None:
        """Adopts a batch source and a commit channel, and the assignment that came with them."""
        context = self.context
        self.batches = batches
        self.channel = channel
        context.on_warning = lambda text: channel.report(Warned(text))
        self._schedule = context.assignment.schedule
        self._audit = Audit(context) if context.assignment.audit else None

    def _enter(self) -> None:
        """Restores the kept state, and announces that this rank is in the loop."""
        context, started_s = self.context, time.perf_counter()
        context.heartbeat.phase = Phase.RESTORE
        if checksums := user_files.enter(context.position.order):
            self.channel.report(FilesRead(checksums))
        self._first_step = context.position.step + 1
        restoration = context.kept.restore()
        self._note_parallelism()
        if self._averages_gradients:
            is_restored = bool(restoration.restored) and not restoration.missing
            context.averaging.begin(is_restored=is_restored)
        self._revise_data(context.position)
        self._is_inside = True
        self._updates_outside = 0
        seconds = {
            "set-up": started_s - context.attached_s,
            "restore": time.perf_counter() - started_s + context.opening_s,
        }
        device = str(context.group.device)
        seed = context.job._conventions.training_seed
        self.channel.enter(
            Entered(device, restoration, self._logged_in_set_up, context.shards, seconds, seed)
        )
        if self.is_stopping:  # The ranks agree on a stop only with a commit.
            context.warn(
                Notice("run.stop() came before the loop, so it takes effect after the next step")
            )
        if context.position.step and casts.are_held():
            context.warn(casts.STALE)
        if context.position.step and context.assignment.cuda and torch.backends.cudnn.benchmark:
            context.warn(
                Notice(
                    "torch.backends.cudnn.benchmark has each process choose its kernels by timing "
                    "them, so this restart may not be exact; set it to False if you need the same "
                    "bits"
                )
            )

    def _begin_rehearsal(self) -> None:
        context = self.context
        self._rehearsal = Rehearsal(context.kept)
        self._was_stopping = self.is_stopping
        self._note_parallelism()
        self._is_inside = True

    def _end_rehearsal(self) -> None:
        """Takes the rehearsed step back, waits for the takeover, and enters the loop anew."""
        self.step = None
        self.is_stopping = self._was_stopping
        self.logged.clear()
        try:
            if self._rehearsal:
                self._rehearsal.undo()
        except Exception as error:
            self.abandon_standby(error)
        self._rehearsal = None
        self.await_takeover("")
        self._enter()

    def _revise_data(self, position: Position) -> None:
        """Has the next epoch loaded with the loop's changes to the data, if one begins here.

        It is a collective, so it must come before the commit, after which a rank may leave.
        """
        follows = self._schedule.begins_epoch(position) and not self._schedule.is_last(position)
        if follows and revise(self.context, is_training=True):
            self.batches.revise(position)

    def _stop_clock(self) -> None:
        self.context.heartbeat.rest()
        self.context.seconds["training"] += time.perf_counter() - self._step_began_s

    def _commit_step(self, left: bool) -> None:
        if step := self.step:
            step._is_over = True
            user_files.commit((step.number, False))
            self.channel.commit(
                CommitRequest(
                    step.number,
                    self._take_logged(),
                    stop=self.is_stopping or left,
                    left=left,
                    shape=step._work.shape,
                )
            )
            self.step = None

    def _take_logged(self) -> Sums:
        sums = {name: (sum(map(float, each)), len(each)) for name, each in self.logged.items()}
        self.logged.clear()
        return sums

    def _report_skip(self, number: int, work: Work) -> None:
        """Has rank 0 report the samples that all ranks pass over. It is a collective."""
        context, group = self.context, self.context.group
        shares = group.gather(samples_in(work, context.stager.ring, context.assignment))
        if group.rank == 0:
            samples = [each for share in shares[:: group.model_parallel] for each in share]
            self.channel.report(Skipped(number, samples, name_samples(samples)))

    def _note_parallelism(self) -> None:
        """Finds out from the kept modules whether the ranks must make their passes together."""
        context = self.context
        context.lockstep = Lockstep(context.group, context.kept.modules())
        if context.lockstep.is_on:
            # No rank may reuse an evaluation's rows, since all must make the same passes again.
            context.rows.clear()
        if context.lockstep.needs_model_parallel():
            raise JobError(
                "the model's layers are split over the ranks, as by tensor parallelism, but every "
                "rank gets other samples; set the job's model_parallel to the number of ranks that "
                "share each layer"
            )

    def _check_stream(self, shape: Shape) -> None:
        """Refuses a stream that is too short for a step, or whose lanes give the same items."""
        position, schedule = self.context.position, self._schedule
        epoch = position.cursor.epoch
        begins_epoch = position.step == position.cursor.start
        needs_whole_batch = begins_epoch and schedule.drop_last and not schedule.outlasts_hosts
        if shape.samples < (schedule.ids_per_step if needs_whole_batch else 1):
            where = f"epoch {epoch}" if begins_epoch else f"the rest of epoch {epoch}"
            advice = (
                "; each epoch needs a stream that starts anew, so open its source in __iter__"
                if epoch
                else "; check that it finds its data, or lower batch_size"
            )
            raise JobError(
                f"the stream has {shape.samples} items for {where}, fewer than one batch of "
                f"{schedule.ids_per_step}{advice}"
            )
        if not epoch and (twins := shape.twins()):
            raise twins_refusal(*twins)

    def _compare_ranks(self) -> None:
        """Warns if the ranks no longer train one model. It is a collective."""
        context = self.context
        if context.group.models and not context.group.parameters_agree():
            context.warn(
                "the ranks' parameters have drifted apart; have every rank change the weights and "
                "the optimizer's settings alike, and do not leave step.microbatches() early"
            )

    def _before_update(self, optimizer: torch.optim.Optimizer, *arguments: object) -> None:
        """Catches updates that a restart would get wrong. Torch calls it for every optimizer."""
        context, kind = self.context, type(optimizer).__name__
        self.channel.before_update()
        if not self._is_inside:
            self._updates_outside += 1
            if self._updates_outside == _WARM_UP_UPDATES + 1:
                context.warn(
                    Notice(
                        f"an optimizer ({kind}) keeps stepping outside run.steps(), so that "
                        "training is unprotected: a restart repeats it from its beginning. If it "
                        "is long, move it into the loop over run.steps()"
                    )
                )
        elif self.step:
            context.heartbeat.phase = Phase.UPDATE
            if self.step._is_between_microbatches() and self._is_kept(optimizer):
                raise JobError(
                    "an optimizer stepped between two microbatches; call optimizer.step() "
                    "after `for batch in step.microbatches():`"
                )

    def _is_kept(self, optimizer: torch.optim.Optimizer) -> bool:
        # A kept wrapper, such as Lookahead, shares the groups of the optimizer inside it.
        for kept in self.context.kept.objects.values():
            for each in (kept, inner(kept)):
                if getattr(each, "param_groups", None) is optimizer.param_groups:
                    return True
        return False


def _before_the_jobs_next_line(end: Callable[[BaseException], None]) -> None:
    """Calls `end` just before the job's code runs another line.

    A standby whose rehearsal leaves the loop must not run what follows it, which may save or
    publish. But `run.steps()` learns of that as a generator that is being closed, where an
    exception would be ignored, and where a `break` cannot be told from an error. So a trace
    function waits for the next line. An error that nothing handles reaches no such line, and goes
    on with its traceback.
    """

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        if event == "line":
            end(sys.exception() or JobError(_LEFT_REHEARSAL))
        return trace

    sys.settrace(lambda *_: None)
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not is_ours(frame.f_code.co_filename):
            frame.f_trace = trace
