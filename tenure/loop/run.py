"""This module defines `Run`, the object that a job's `train` function is called with."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tenure.actors.coordinator.protocol import Sums
from tenure.actors.runtime.descriptors import Descriptor
from tenure.files.guard import user_files
from tenure.job.errors import JobError
from tenure.loop.loop import Evaluate, Loop
from tenure.loop.plain_backward import watching_backward
from tenure.loop.saving import save
from tenure.loop.step import Step
from tenure.state.scope import Scope


class Run:
    """A `Run` is what `train` uses to loop over the steps and log numbers.

    Tenure calls `train` from the top in every process that trains: once for each rank, and again
    after each restart. As the loop begins, all that it had changed comes back.

    ```python
    def train(run):
        model = Model().to(run.device)
        optimizer = torch.optim.AdamW(model.parameters())
        net = run.parallel(model)
        for step in run.steps():
            for x, y in step.microbatches():
                step.backward(loss_fn(net(x), y))
            optimizer.step()
            optimizer.zero_grad()
    ```

    `sys.exit` is never retried. With status 0 the run stops, or completes if the loop is over. With
    any other status it fails.

    Attributes:
        device: The device that this rank trains on, and on which its batches arrive.
        rank: This process's number among those that train together, from 0.
        ranks: How many processes train together, over all hosts.
        id: The run's ID, which stays the same across restarts.
        total_steps: The number of the last step. It is None if the job counts epochs whose length
            is not known, as with a stream or a batch sampler.
        epoch_steps: How many steps an epoch has. It is None for an endless dataset, a stream or a
            batch sampler.
    """

    def __init__(self, loop: Loop) -> None:
        context = loop.context
        assignment = context.assignment
        self.device: torch.device = context.group.device
        self.rank: int = context.group.rank
        self.ranks: int = assignment.ranks
        self.id: str = assignment.run_id
        # `Any` spares the jobs that always have a number from checking for None.
        self.total_steps: int | Any = assignment.schedule.total_steps
        self.epoch_steps: int | None = assignment.schedule.epoch_steps
        self._context = context
        self._loop = loop
        self._dir = Path(assignment.directory)
        self._folder: Descriptor | None = None
        """The open run folder, through which `dir` finds it again after a move."""
        with contextlib.suppress(OSError):
            self._folder = Descriptor(os.open(self._dir, os.O_PATH))

    @property
    def dir(self) -> Path:
        """The run folder. The path stays right if the folder is moved while the run trains."""
        if self._folder:
            now = Path(os.readlink(f"/proc/self/fd/{self._folder.fileno()}"))
            if now != self._dir and now.is_dir():
                self._dir = now
        return self._dir

    @property
    def state(self) -> dict[str, Any]:
        """A dict of plain values that the set-up needs, such as the ID of a tracker's run.

        It is restored before `train` is called, so the set-up may read it. A warm standby that
        reads it before the loop waits there until it takes over.
        """
        self._loop.await_takeover("at run.state")
        return self._context.kept.run_state

    @state.setter
    def state(self, values: dict[str, Any]) -> None:
        self._loop.await_takeover("at run.state")
        self._context.kept.run_state = values

    @property
    def completed_steps(self) -> int:
        """How many steps are committed. Before the loop, that is where the run continues from."""
        self._loop.await_takeover("at run.completed_steps")
        self._context.kept.is_rebuilt_by_hand |= not self._loop.is_restored
        if self._context.position.step:  # The set-up may rebuild some state from the loop's files.
            user_files.show_own_files()
        return self._context.position.step

    @property
    def dataset(self) -> Any:
        """The training dataset, for looking at its classes or its vocabulary, or for changing it.

        It is built in this process on first use, which leaves the random generators as they were.
        A change reaches the workers at the next epoch, as it does under a `DataLoader`.
        """
        return self._context.data.dataset()

    def keep(self, **objects: Any) -> None:
        """Chooses the names under which a checkpoint has these objects' state dicts.

        Call it before the loop. Unless it is given a module or a tensor, the modules, optimizers
        and schedulers are named after their variables. What has no name comes back all the same.
        An object under a new name starts fresh.

        Args:
            **objects: Modules, optimizers, schedulers, tensors and the like, by the names under
                which they are saved. None is ignored. A model that is wrapped by `torch.compile`
                or DistributedDataParallel is kept as the model inside.

        Raises:
            JobError: If the loop has begun, or an object has no state that can be saved.
        """
        self._keep(objects, per_rank=False)

    def keep_per_rank(self, **objects: Any) -> None:
        """Names objects as `keep` does, for state that differs from rank to rank.

        Each rank gets its own state back. Under another number of ranks the objects start afresh.
        """
        self._keep(objects, per_rank=True)

    def _keep(self, objects: dict[str, Any], per_rank: bool) -> None:
        if self._loop.is_restored:
            raise JobError("run.keep must come before the loop over run.steps()")
        for name, value in objects.items():
            self._context.kept.add(name, value, per_rank)

    def ignore(self, *objects: Any) -> None:
        """Says that some objects are not state, so that Tenure neither saves nor restores them.

        After a restart they are as the set-up makes them. Loggers, locks and trackers are ignored
        without this.

        Raises:
            JobError: If this comes neither before the loop nor in the step that makes the object.
        """
        for each in objects:
            self._context.kept.ignore(each)

    def parallel(self, model: torch.nn.Module, **ddp_options: Any) -> torch.nn.Module:
        """Wraps a model so that the ranks average its gradients during the backward pass.

        Every rank must call it. Without it the gradients of kept models are still averaged, but
        only after the backward pass, which is slower.

        Args:
            model: The model, already on `device`.
            **ddp_options: Options for DistributedDataParallel, other than `static_graph`.

        Returns:
            The model under DistributedDataParallel. It is the model itself with one rank, under
            FSDP, or if the job has `model_parallel`.
        """
        return self._context.group.parallel(model, ddp_options)

    def log(self, **numbers: Any) -> None:
        """Records numbers in the run's metrics, under the current step or evaluation.

        Each is averaged over the calls within that step and over the ranks. A tensor on a GPU is
        read only at the step's end, so logging it does not wait for the GPU.

        Args:
            **numbers: Numbers, or tensors of one element, by name.

        Raises:
            JobError: If a value is not a single number, or a name is `step` or `phase`.
        """
        if self._context.is_borrowing:
            return
        for name, value in numbers.items():
            if name in ("step", "phase"):
                raise JobError(f"run.log records {name!r} itself; choose another name")
            number = loggable(name, value)  # A refused value must leave no empty entry behind.
            self._loop.logged[name].append(number)

    def stop(self) -> None:
        """Completes the run early, when the current step or evaluation ends.

        One rank's call is enough: the loop then ends on every rank, and the code after it runs.
        """
        self._loop.is_stopping = True

    def save(self, name: str) -> Path:
        """Writes the state, as it is at this moment, atomically to the run folder.

        Rank 0 writes it to the file `NAME.pt`. State that is sharded or kept per rank goes to the
        folder `NAME.dcp` instead, and then every rank must make the call.

        Args:
            name: A name with no folder in it, such as `"best"`.

        Returns:
            The path of the file or the folder.
        """
        if not name or Path(name).name != name:
            raise JobError(f"run.save takes a name without a folder, not {name!r}")
        self._loop.await_takeover("at run.save")
        return save(self._context, self._loop.step, self.dir / name.removesuffix(".pt"))

    def steps(self, evaluate: Evaluate | None = None) -> Iterator[Step]:
        """Restores the state, and yields the steps that are left.

        Asking for the next step commits the last one. The code after the loop runs only when the
        run completes, and again if it fails there. When this process must leave early, for a
        pause, a stop or a replacement, the loop raises a `BaseException`, so that `finally` and
        `with` blocks still run.

        `break` completes the run if every rank does it. Its step counts only if `train` then
        returns, and no evaluation follows.

        Args:
            evaluate: A function that is called with an `EvaluationPhase`, between two steps,
                whenever the job's `Evaluation` is due.

        Raises:
            JobError: If `train` loops over the steps a second time.
        """
        loop = self._loop
        if self._context.assignment.schedule.evaluates and evaluate is None:
            self._context.warn(
                "the job has an Evaluation, but run.steps() was given no function for it, so "
                "nothing is evaluated; write run.steps(evaluate)"
            )
        loop.restore(averages_gradients=True)
        # A plain `loss.backward()` can go wrong only if a batch is split in some way.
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
                except GeneratorExit:  # The job has left the loop, by `break` or by an error.
                    break
                loop.end_step()
        loop.leave()


def loggable(name: str, value: Any) -> float | torch.Tensor:
    """Returns the value as a float, or as a copy on its GPU, where reading it would be a wait."""
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_cpu:
        return value.detach().clone()
    try:
        if isinstance(value, str | bytes):  # `float` would parse these.
            raise TypeError
        return float(value.detach() if torch.is_tensor(value) else value)
    except (TypeError, ValueError, RuntimeError):
        kind = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
        raise JobError(f"run.log takes single numbers, but {name} is {kind}") from None


def call_train(loop: Loop) -> Sums:
    """Calls the job's `train` with a `Run` on this loop. Returns what it logged after the loop."""
    run = Run(loop)
    loop.context.kept.scope = Scope(call_train.__code__)
    loop.context.data.begin()
    loop.context.seeding.begin_set_up()
    loop.context.job.train(run)
    return loop.conclude()
