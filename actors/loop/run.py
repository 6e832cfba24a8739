"""What `train` is given."""

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..coordinator.protocol import Sums
from ..data.datasets import build
from ..data.generators import global_generators, preserved
from ..errors import JobError
from ..phases import Clock, Phase
from ..runtime.descriptors import shared_memory
from ..schedule import TRAINING
from ..state import checkpoint, snapshot
from .audit import Audit
from .backend import Backend
from .evaluation import EvaluationPhase
from .protocol import Entered
from .step import Step

Evaluate = Callable[[EvaluationPhase], object]

_COMPARED_AFTER_STEPS = (2, 100)  # Of an incarnation. A warm-up's first update may be zero.
_WARM_UP_UPDATES = 12  # Capturing a CUDA graph under DDP takes eleven.


class Run:
    """One incarnation's view of the run."""

    def __init__(self, backend: Backend) -> None:
        assignment = backend.assignment
        self.device: torch.device = backend.group.device
        self.rank: int = backend.group.rank
        self.ranks: int = assignment.ranks
        self.dir = Path(assignment.directory)
        self.id: str = assignment.run_id
        self.total_steps: int = assignment.schedule.total_steps
        self.epoch_steps: int | None = assignment.schedule.epoch_steps
        self._backend = backend
        self._logged: dict[str, list[float | torch.Tensor]] = defaultdict(list)
        self._step: Step | None = None
        self._entered = self._looping = self._stop = False
        self._unprotected_updates = 0
        self._warn = backend.warn
        register_optimizer_step_pre_hook(self._before_update)

    @property
    def state(self) -> dict[str, Any]:
        """Plain values that survive, such as the best score. Restored before `train` is called."""
        return self._backend.kept.run_state

    @state.setter
    def state(self, values: dict[str, Any]) -> None:
        self._backend.kept.run_state = values

    @property
    def completed_steps(self) -> int:
        return self._backend.position.step

    @functools.cached_property
    def dataset(self) -> Any:
        """The training dataset, built in this process on first use."""
        with preserved(global_generators()):
            return build(self._backend.job, TRAINING)

    def keep(self, **objects: Any) -> None:
        """Names what survives. The objects are restored on entering `run.steps()`."""
        if self._entered:
            raise JobError("run.keep must come before the loop over run.steps()")
        for name, value in objects.items():
            self._backend.kept.add(name, value)

    def parallel(self, model: torch.nn.Module, **ddp_options: Any) -> torch.nn.Module:
        """The model under DistributedDataParallel; the model itself when there is one rank."""
        return self._backend.group.parallel(model, ddp_options)

    def log(self, **numbers: Any) -> None:
        """Records numbers or scalar tensors, averaged over the step's calls and the ranks."""
        for name, value in numbers.items():
            if name in ("step", "phase"):
                raise JobError(f"run.log records {name!r} itself; choose another name")
            if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_cpu:
                self._logged[name].append(value.detach().clone())  # Read at the step's end.
                continue
            try:
                if isinstance(value, str | bytes):
                    raise TypeError
                number = float(value.detach() if torch.is_tensor(value) else value)
            except (TypeError, ValueError, RuntimeError):
                kind = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
                raise JobError(f"run.log takes single numbers, but {name} is {kind}") from None
            self._logged[name].append(number)

    def stop(self) -> None:
        """Completes the run, on every rank, when this step or evaluation ends."""
        self._stop = True

    def save(self, name: str) -> Path:
        """Writes the kept state, atomically, to `NAME.pt` in the run folder. Rank 0 does it."""
        if not name or Path(name).name != name:
            raise JobError(f"run.save takes a name without a folder, not {name!r}")
        path = self.dir / f"{name.removesuffix('.pt')}.pt"
        if self.rank == 0:
            backend = self._backend
            step = self._step.number if self._step else backend.position.step
            position = {"step": step, "evaluated": True, "stopping": False}
            at_boundary = backend.vitals.phase == Phase.AFTER_THE_LOOP
            block = backend.assignment.facts | position | {"at_boundary": at_boundary}
            buffer = snapshot.Buffer(shared_memory("saving"))
            buffer.write(backend.kept.capture(at_boundary))
            buffer.release()
            checkpoint.write(path, buffer.descriptor, block)
        return path

    def steps(self, evaluate: Evaluate | None = None) -> Iterator[Step]:
        """Yields the steps that are left. Asking for the next one completes the last."""
        self._enter(evaluate)
        self._looping, self._unprotected_updates = True, 0
        try:
            yield from self._steps(evaluate)
        except GeneratorExit:  # The loop was left by `break`.
            self._backend.kept.on_loop_ended()
            raise
        finally:
            self._looping = False
        self._backend.losses.collect(wait=True)
        self._backend.kept.on_loop_ended()

    def _steps(self, evaluate: Evaluate | None) -> Iterator[Step]:
        backend, schedule = self._backend, self._backend.assignment.schedule
        audit = Audit(backend) if backend.assignment.audit else None
        clock, first = Clock.FIRST_STEP, backend.position.step + 1
        if self._stop:  # Before the loop, where the ranks have not agreed on anything yet.
            self._warn("run.stop() came before the loop, so it takes effect after the next step")
        while not schedule.is_final(backend.position):
            if schedule.evaluation_due(backend.position):
                self._evaluate(evaluate)
                continue
            number = backend.position.step + 1
            backend.await_step(number)
            step = self._step = Step(backend, number)
            if audit:
                audit.before(step)
            backend.vitals.begin(clock, number)
            backend.vitals.phase = Phase.FORWARD
            started_s = time.perf_counter()
            if number - first in _COMPARED_AFTER_STEPS and backend.group.models:
                self._compare_ranks()
            backend.group.begin_step()
            backend.seed("step", number)
            try:
                yield step
                self._read_logged()  # This waits for the GPU, so the clock must still be running.
            finally:
                backend.vitals.rest()
                backend.seconds["training"] += time.perf_counter() - started_s
            self._finish_step(step, left=False)
            clock = Clock.STEP
        if audit:
            audit.after()
        backend.seed("end")
        backend.vitals.phase = Phase.AFTER_THE_LOOP

    def _enter(self, evaluate: Evaluate | None) -> None:
        backend = self._backend
        if self._entered:
            raise JobError("train may loop over run.steps() only once")
        self._entered = True
        if backend.assignment.schedule.evaluates and evaluate is None:
            self._warn("the job has an Evaluation, but run.steps() was given no function for it")
        if self.ranks > 1 and not backend.group.models and self.total_steps:
            self._warn("run.parallel was not called, so the ranks do not share their gradients")
        backend.vitals.phase = Phase.RESTORE
        done = backend.kept.restore()
        backend.enter(Entered(str(self.device), done, self._take_logged()))

    def _evaluate(self, evaluate: Evaluate | None) -> None:
        backend, started_s = self._backend, time.perf_counter()
        backend.vitals.phase = Phase.EVALUATION
        backend.seed("evaluation", backend.position.step)
        if evaluate:
            evaluate(EvaluationPhase(backend))
        backend.rows.clear()
        backend.seconds["evaluation"] += time.perf_counter() - started_s
        backend.finish(backend.position.step, True, self._take_logged(), self._stop, False)

    def _compare_ranks(self) -> None:
        if not self._backend.group.parameters_agree():
            self._warn(
                "the ranks' parameters have drifted apart; run every forward pass through what "
                "run.parallel returned, call step.backward once after each, and do not leave "
                "step.microbatches() early"
            )

    def _finish_step(self, step: Step, left: bool) -> None:
        step._over = True
        self._backend.finish(step.number, False, self._take_logged(), self._stop, left)
        self._step = None

    def _conclude(self) -> Sums:
        """`train` has returned. Returns what it logged after the loop."""
        if not self._entered:
            raise JobError("train returned without looping over run.steps()")
        if self._step:
            self._finish_step(self._step, left=True)
        elif not self._backend.assignment.schedule.is_final(self._backend.position):
            raise JobError("train caught an error from run.steps(), and returned in mid-run")
        return self._take_logged()

    def _read_logged(self) -> None:
        for calls in self._logged.values():
            calls[:] = map(float, calls)

    def _take_logged(self) -> Sums:
        sums = {name: (sum(map(float, calls)), len(calls)) for name, calls in self._logged.items()}
        self._logged.clear()
        return sums

    def _before_update(self, optimizer: torch.optim.Optimizer, *arguments: object) -> None:
        backend = self._backend
        backend.before_update()
        self._unprotected_updates += not self._looping
        if self._unprotected_updates == _WARM_UP_UPDATES + 1 and not self._looping:
            self._warn(
                f"an optimizer ({type(optimizer).__name__}) keeps stepping outside run.steps(), so "
                "that training is unprotected: no snapshot holds it, and a restart repeats it"
            )
        if self._step is None or not self._looping:
            return
        backend.vitals.phase = Phase.UPDATE
        # A kept wrapper, such as Lookahead, shares the groups of the optimizer inside it.
        groups = (getattr(kept, "param_groups", None) for kept in backend.kept.objects.values())
        if not any(kept is optimizer.param_groups for kept in groups):
            self._warn(
                f"an optimizer ({type(optimizer).__name__}) steps but is not kept, so a restart "
                "would lose its state; add it to run.keep"
            )
        elif self._step._is_between_microbatches():
            raise JobError(
                "a kept optimizer stepped between two microbatches; call optimizer.step() after "
                "`for batch in step.microbatches():`"
            )
