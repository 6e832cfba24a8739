"""The training loop as explicit calls, for `Run.steps` and for whatever else drives a run.

`restore` comes first. Then, until `is_over`, either `evaluate` if `is_evaluation_due`, or else
`begin_step`, the user's update unless `is_skipping`, and `end_step`. Then `leave`, and `conclude`
once `train` returns.
In a warm standby the first step is a rehearsal, and the restore happens within its `end_step`.
"""

import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tenure.actors.coordinator.protocol import Sums
from tenure.actors.phases import Clock, Phase
from tenure.actors.runtime.errors import is_ours
from tenure.data.iterables import twins_refusal
from tenure.job.conventions import OTHER_SEEDS
from tenure.job.cursor import Shape
from tenure.job.errors import JobError
from tenure.loop.audit import Audit
from tenure.loop.backend import Backend
from tenure.loop.evaluation import EvaluationPhase
from tenure.loop.lockstep import Lockstep
from tenure.loop.naming import name_samples, samples_in
from tenure.loop.protocol import Entered, Skipped
from tenure.loop.replicas import differing
from tenure.loop.step import Step
from tenure.loop.work import Work
from tenure.state.rehearsal import Rehearsal
from tenure.state.zero import inner

Evaluate = Callable[[EvaluationPhase], object]

_COMPARED_AFTER_STEPS = (2, 100)  # Of an incarnation. A warm-up's first update may be zero.
_WARM_UP_UPDATES = 12  # Capturing a CUDA graph under DDP takes eleven.
_LEFT = "it left the loop in its rehearsal"


class Loop:
    def __init__(self, backend: Backend) -> None:
        self.step: Step | None = None
        """The one that has begun, until it ends."""
        self.is_restored = self.is_stopping = False
        self.logged: dict[str, list[float | torch.Tensor]] = defaultdict(list)
        self._backend = backend
        self._schedule = backend.assignment.schedule
        self._first_step = backend.position.step + 1
        self._audit = Audit(backend) if backend.assignment.audit else None
        self._rehearsal: Rehearsal | None = None
        self._logged_before: Sums = {}
        self._is_inside = self._was_stopping = self._averages = False
        self._unprotected_updates = 0
        self._began_s = 0.0
        register_optimizer_step_pre_hook(self._before_update)

    @property
    def is_rehearsing(self) -> bool:
        return self._rehearsal is not None

    @property
    def is_over(self) -> bool:
        return not self.is_rehearsing and self._schedule.is_final(self._backend.position)

    @property
    def is_evaluation_due(self) -> bool:
        return not self.is_rehearsing and self._schedule.evaluation_due(self._backend.position)

    @property
    def is_skipping(self) -> bool:
        """Whether the step that has begun is to be passed over."""
        skips = self._backend.assignment.skips
        return not self.is_rehearsing and self._backend.position.step + 1 in skips

    def await_run(self, where: str) -> None:
        """For set-up that cannot be done ahead. A rehearsal stands for step 1, and goes on."""
        if not self.is_rehearsing:
            self._backend.await_run(where)

    def restore(self, averages: bool = False) -> None:
        """`averages` says that no framework keeps the ranks' models alike, so we do."""
        backend = self._backend
        if self.is_restored:
            raise JobError("train may loop over run.steps() only once")
        if not backend.seeding.end_set_up(backend.assignment.lengths.seeds):
            backend.warn(OTHER_SEEDS)
        self._averages = averages
        self.is_restored, rehearses = True, backend.will_rehearse()
        self._logged_before = self._take_logged()
        backend.parts = backend.group.ranks * bool(backend.group.sum(backend.is_split()))
        if not rehearses:
            backend.await_run("at the loop")
            return self._enter()
        self._rehearsal = Rehearsal(backend.kept, backend.group, backend.parts)
        self._was_stopping = self.is_stopping
        self._note_parallelism()
        self._is_inside = True

    def _enter(self) -> None:
        backend, started_s = self._backend, time.perf_counter()
        backend.heartbeat.phase, self._first_step = Phase.RESTORE, backend.position.step + 1
        done = backend.kept.restore()
        self._note_parallelism()
        if self._averages:
            backend.averaging.begin(is_restored=bool(done.restored) and not done.missing)
        self._is_inside, self._unprotected_updates = True, 0
        seconds = {
            "set-up": started_s - backend.set_up_s,
            "restore": time.perf_counter() - started_s + backend.opening_s,
        }
        device = str(backend.group.device)
        seed = backend.job._conventions.training_seed
        backend.enter(Entered(device, done, self._logged_before, backend.parts, seconds, seed))
        if self.is_stopping:  # The ranks have not agreed on anything yet.
            backend.warn("run.stop() came before the loop, so it takes effect after the next step")
        if backend.position.step and backend.assignment.cuda and torch.backends.cudnn.benchmark:
            backend.warn(
                "torch.backends.cudnn.benchmark has each process choose its kernels by timing "
                "them, so this restart may not be exact"
            )

    def _take_over(self) -> None:
        backend, self.step, self.is_stopping = self._backend, None, self._was_stopping
        self.logged.clear()
        try:
            if self._rehearsal:
                self._rehearsal.undo()
        except Exception as error:
            backend.abandon_rehearsal(error)
        self._rehearsal = None
        backend.await_run("")
        self._enter()

    def begin_step(self) -> Step:
        """Waits for the next step's samples, and starts its clock."""
        backend, number = self._backend, self._backend.position.step + 1
        work = backend.await_step(number)
        if work.shape and backend.assignment.is_streamed:
            self._check_stream(work.shape)
        step = self.step = Step(backend, number, work)
        if self._audit:
            self._audit.before(step)
        if self.is_skipping:
            self._first_step += number == self._first_step
            self._report_skip(number, work)
        backend.heartbeat.begin(
            Clock.FIRST_STEP if number == self._first_step else Clock.STEP, number
        )
        backend.heartbeat.phase = Phase.FORWARD
        self._began_s = time.perf_counter()
        backend.group.begin_step()
        if self._averages:
            backend.averaging.begin_step()
        if number - self._first_step in _COMPARED_AFTER_STEPS and backend.group.ranks > 1:
            self._compare_ranks()
        backend.seed("step", number)
        return step

    def end_step(self) -> None:
        for calls in self.logged.values():  # This waits for the GPU, so the clock must still run.
            calls[:] = map(float, calls)
        self._stop_clock()
        if self.is_rehearsing:
            return self._take_over()
        self._commit(left=False)

    def evaluate(self, evaluate: Evaluate | None) -> None:
        backend, started_s = self._backend, time.perf_counter()
        backend.heartbeat.phase = Phase.EVALUATION
        backend.seed("evaluation", backend.position.step)
        if evaluate:
            evaluate(phase := EvaluationPhase(backend))
            phase._close()
        backend.rows.clear()
        backend.seconds["evaluation"] += time.perf_counter() - started_s
        backend.finish(backend.position.step, True, self._take_logged(), self.is_stopping, False)

    def leave(self) -> None:
        """The loop has ended; or it was left within a step, which `conclude` may yet commit."""
        backend, self._is_inside = self._backend, False
        if self.is_rehearsing:
            return _before_the_next_line(backend.abandon_rehearsal)
        if self.step:
            self._stop_clock()
        else:
            if self._audit:
                self._audit.after()
            backend.losses.collect(wait=True)
            backend.seed("end")
            backend.heartbeat.phase = Phase.AFTER_THE_LOOP
        backend.kept.on_loop_ended()

    def conclude(self) -> Sums:
        """`train` has returned. Returns what it logged after the loop."""
        if not self.is_restored:
            raise JobError("train returned without looping over run.steps()")
        if self.is_rehearsing:
            raise JobError(_LEFT)
        if self.step:
            self._commit(left=True)
        elif not self.is_over:
            raise JobError("train caught an error from run.steps(), and returned in mid-run")
        return self._take_logged()

    def _note_parallelism(self) -> None:
        backend, group = self._backend, self._backend.group
        lockstep = backend.lockstep = Lockstep(group, backend.kept.of_type(torch.nn.Module))
        if lockstep.is_on:
            backend.rows.clear()  # The ranks must all make the same passes again.
        if lockstep.misfit():
            raise JobError(
                "the model's layers are split over the ranks, as by tensor parallelism, but every "
                "rank gets other samples; set the job's model_parallel to the number of ranks that "
                "share each layer"
            )

    def _check_stream(self, shape: Shape) -> None:
        position, batch_size = self._backend.position, self._schedule.batch_size
        is_first, epoch = position.step == position.cursor.start, position.cursor.epoch
        needs_whole = is_first and self._schedule.drop_last and not self._schedule.outlasts_hosts
        if shape.samples < (batch_size if needs_whole else 1):
            where = f"epoch {epoch}" if is_first else f"the rest of epoch {epoch}"
            raise JobError(
                f"the stream has {shape.samples} items for {where}, fewer than one batch of "
                f"{batch_size}" + "; each epoch needs a stream that starts anew" * bool(epoch)
            )
        if not epoch and (twins := shape.twins()):
            raise twins_refusal(*twins)

    def _report_skip(self, number: int, work: Work) -> None:
        backend, assignment = self._backend, self._backend.assignment
        shares = backend.group.gather(samples_in(work, backend.stager.ring, assignment))
        if backend.group.rank == 0:
            samples = [each for share in shares[:: assignment.model_parallel] for each in share]
            backend.report(Skipped(number, samples, name_samples(samples)))

    def _stop_clock(self) -> None:
        self._backend.heartbeat.rest()
        self._backend.seconds["training"] += time.perf_counter() - self._began_s

    def _commit(self, left: bool) -> None:
        if step := self.step:
            step._over = True
            self._backend.finish(step.number, False, self._take_logged(), self.is_stopping, left)
            self.step = None

    def _take_logged(self) -> Sums:
        sums = {name: (sum(map(float, calls)), len(calls)) for name, calls in self.logged.items()}
        self.logged.clear()
        return sums

    def _compare_ranks(self) -> None:
        backend = self._backend
        if backend.group.models and not backend.group.parameters_agree():
            backend.warn(
                "the ranks' parameters have drifted apart; have every rank change the weights and "
                "the optimizer's settings alike, and do not leave step.microbatches() early"
            )
        elif names := differing(backend.kept, backend.group, with_buffers=not backend.parts):
            when = "under another rank count" if backend.parts else "after a restart"
            backend.warn(
                f"the kept {', '.join(names)} is not the same on all ranks, and {when} all would "
                "get rank 0's; if that is meant, use run.keep_per_rank"
            )

    def _before_update(self, optimizer: torch.optim.Optimizer, *arguments: object) -> None:
        backend, kind = self._backend, type(optimizer).__name__
        backend.before_update()
        if not self._is_inside:
            self._unprotected_updates += 1
            if self._unprotected_updates == _WARM_UP_UPDATES + 1:
                backend.warn(
                    f"an optimizer ({kind}) keeps stepping outside run.steps(), so that training "
                    "is unprotected: no snapshot holds it, and a restart repeats it"
                )
        elif self.step:
            backend.heartbeat.phase = Phase.UPDATE
            # A kept wrapper, such as Lookahead, shares the groups of the optimizer inside it.
            objects = (
                each for kept in backend.kept.objects.values() for each in (kept, inner(kept))
            )
            groups = (getattr(kept, "param_groups", None) for kept in objects)
            if not any(kept is optimizer.param_groups for kept in groups):
                backend.warn(
                    f"an optimizer ({kind}) steps but is not kept, so a restart would lose its "
                    "state; add it to run.keep"
                )
            elif self.step._is_between_microbatches():
                raise JobError(
                    "a kept optimizer stepped between two microbatches; call optimizer.step() "
                    "after `for batch in step.microbatches():`"
                )


def _before_the_next_line(end: Callable[[BaseException], None]) -> None:
    """What follows the loop must not run, and a generator that is being closed cannot raise.

    If an exception has left the loop and nothing handles it, it goes on with its traceback.
    """

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        if event == "line":
            end(sys.exception() or JobError(_LEFT))
        return trace

    sys.settrace(lambda *_: None)
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not is_ours(frame.f_code.co_filename):
            frame.f_trace = trace
