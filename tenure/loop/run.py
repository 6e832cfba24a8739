"""What `train` is given."""

import contextlib
import functools
import os
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tenure.actors.coordinator.protocol import Sums
from tenure.actors.runtime.descriptors import Descriptor
from tenure.data.building import build
from tenure.data.entropy import entropy
from tenure.data.generators import global_generators, preserved
from tenure.job.errors import JobError
from tenure.job.schedule import TRAINING
from tenure.loop.loop import Evaluate, Loop
from tenure.loop.plain_backward import watching_backward
from tenure.loop.saving import save
from tenure.loop.step import Step


class Run:
    """One incarnation's view of the run."""

    def __init__(self, loop: Loop) -> None:
        context = loop.context
        assignment = context.assignment
        self.device: torch.device = context.group.device
        self.rank: int = context.group.rank
        self.ranks: int = assignment.ranks
        self.id: str = assignment.run_id
        self.total_steps: int | Any = assignment.schedule.total_steps
        """None if the job counts epochs of unknown length. Other jobs need not check for that."""
        self.epoch_steps: int | None = assignment.schedule.epoch_steps
        self._context = context
        self._loop = loop
        self._dir = Path(assignment.directory)
        self._folder: Descriptor | None = None
        with contextlib.suppress(OSError):
            self._folder = Descriptor(os.open(self._dir, os.O_PATH))

    @property
    def _backend(self) -> Any:
        snapshotter = getattr(self._loop.channel, "snapshotter", None)
        return types.SimpleNamespace(_snapshotter=snapshotter, stager=self._context.stager)

    @property
    def dir(self) -> Path:
        """The run folder, also after it has been moved."""
        if self._folder:
            now = Path(os.readlink(f"/proc/self/fd/{self._folder.fileno()}"))
            if now != self._dir and now.is_dir():
                self._dir = now
        return self._dir

    @property
    def state(self) -> dict[str, Any]:
        """Plain values that survive, such as the best score. Restored before `train` is called."""
        self._loop.await_takeover("at run.state")
        return self._context.kept.run_state

    @state.setter
    def state(self, values: dict[str, Any]) -> None:
        self._loop.await_takeover("at run.state")
        self._context.kept.run_state = values

    @property
    def completed_steps(self) -> int:
        self._loop.await_takeover("at run.completed_steps")
        return self._context.position.step

    @functools.cached_property
    def dataset(self) -> Any:
        """The training dataset, built in this process on first use."""
        with preserved(global_generators()), entropy.preserved():
            return build(self._context.job, TRAINING)[0]

    def keep(self, **objects: Any) -> None:
        """Names what survives. The objects are restored on entering `run.steps()`."""
        self._keep(objects, per_rank=False)

    def keep_per_rank(self, **objects: Any) -> None:
        """For state that differs by rank. It starts afresh under another rank count."""
        self._keep(objects, per_rank=True)

    def _keep(self, objects: dict[str, Any], per_rank: bool) -> None:
        if self._loop.is_restored:
            raise JobError("run.keep must come before the loop over run.steps()")
        for name, value in objects.items():
            self._context.kept.add(name, value, per_rank)

    def parallel(self, model: torch.nn.Module, **ddp_options: Any) -> torch.nn.Module:
        """The model under DistributedDataParallel; the model itself when there is one rank."""
        return self._context.group.parallel(model, ddp_options)

    def log(self, **numbers: Any) -> None:
        """Records numbers or scalar tensors, averaged over the step's calls and the ranks."""
        if self._context.is_borrowing:
            return
        for name, value in numbers.items():
            if name in ("step", "phase"):
                raise JobError(f"run.log records {name!r} itself; choose another name")
            if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_cpu:
                self._loop.logged[name].append(value.detach().clone())  # Read at the step's end.
                continue
            try:
                if isinstance(value, str | bytes):
                    raise TypeError
                number = float(value.detach() if torch.is_tensor(value) else value)
            except (TypeError, ValueError, RuntimeError):
                kind = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
                raise JobError(f"run.log takes single numbers, but {name} is {kind}") from None
            self._loop.logged[name].append(number)

    def stop(self) -> None:
        """Completes the run, on every rank, when this step or evaluation ends."""
        self._loop.is_stopping = True

    def save(self, name: str) -> Path:
        """Writes the kept state, atomically, to `NAME.pt` in the run folder. Rank 0 does it.

        Sharded state goes to the folder `NAME.dcp`, and every rank must make the call.
        """
        if not name or Path(name).name != name:
            raise JobError(f"run.save takes a name without a folder, not {name!r}")
        self._loop.await_takeover("at run.save")
        return save(self._context, self._loop.step, self.dir / name.removesuffix(".pt"))

    def steps(self, evaluate: Evaluate | None = None) -> Iterator[Step]:
        """Yields the steps that are left. Asking for the next one completes the last."""
        loop = self._loop
        if self._context.assignment.schedule.evaluates and evaluate is None:
            self._context.warn(
                "the job has an Evaluation, but run.steps() was given no function for it"
            )
        loop.restore(averages_gradients=True)
        is_split = self.ranks > 1 or self._context.assignment.turns > 1
        with watching_backward(lambda: loop.step) if is_split else contextlib.nullcontext():
            while not loop.is_over:
                if loop.is_evaluation_due:
                    loop.evaluate(evaluate)
                    continue
                step = loop.begin_step()
                try:
                    if not loop.is_skipping:
                        yield step
                except GeneratorExit:
                    break
                loop.end_step()
        loop.leave()


def call_train(loop: Loop) -> Sums:
    """Calls the job's `train` with a `Run` on this loop. Returns what it logged after the loop."""
    run = Run(loop)
    loop.context.seeding.begin_set_up()
    loop.context.job.train(run)
    return loop.conclude()
