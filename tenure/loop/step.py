"""This module defines `Step`, which `Run.steps` yields for each optimizer update."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tenure.actors.phases import Phase
from tenure.job.errors import JobError
from tenure.job.schedule import TRAINING, Position
from tenure.loop.context import RankContext
from tenure.loop.interfaces import BatchSource
from tenure.loop.passes import Pass
from tenure.loop.work import Work, samples_in


class Step:
    """A `Step` is one optimizer update, on one batch that is shared out among the ranks.

    Loop over `microbatches()`, and give each one's loss to `backward`. The gradient is then that of
    the whole batch's mean loss, however the batch was split over ranks and microbatches. Step the
    optimizer and clear the gradients only outside that inner loop: between two microbatches, either
    raises `JobError`.

    So does a plain `loss.backward()`, in a step of several microbatches or of unequal shares. One
    that is given its own `gradient`, or only `inputs` that are no parameters, is left alone.

    Attributes:
        number: The step's number, from 1.
        epoch: The number of its epoch, from 0.
        ends_epoch: Whether it is the last step of its epoch.
        replayed: Whether an earlier process has already finished this step, before a restart. Use
            it to guard side effects, such as writing to a file.
    """

    def __init__(self, context: RankContext, batches: BatchSource, number: int, work: Work) -> None:
        assignment, schedule = context.assignment, context.assignment.schedule
        self.number = number
        self.epoch = schedule.epoch(Position(number))
        self.ends_epoch = bool(schedule.epoch_steps and number % schedule.epoch_steps == 0)
        if schedule.epoch_length_unknown and work.shape:
            self.epoch, self.ends_epoch = context.position.cursor.epoch, work.shape.ends_epoch
        self.replayed = number <= assignment.attempt.highest_step
        self._work = work
        self._context = context
        self._batches = batches
        self._passes = 0
        self._pass: Pass | None = None
        """The pass that `backward` adds to."""
        self._is_over = False
        self._is_iterating = False
        """The job is inside a loop over `microbatches()`."""
        self._is_in_backward = False
        self._has_used_backward = False
        self._has_weighted_pass = False
        self._plain_calls = 0
        """How often the job has called `loss.backward()` itself."""
        # With `drop_last` the job counts on every rank having a batch. Once one host's lanes of a
        # stream have ended, that host's ranks must therefore borrow batches from the others.
        is_outlasted = schedule.outlasts_hosts and bool(work.shape and work.shape.is_thin)
        self._is_in_lockstep = context.lockstep.is_on or is_outlasted

    @functools.cached_property
    def indices(self) -> list[int]:
        """The dataset indices of this rank's samples, in order. Read it before the step ends.

        For a stream they are the items' positions in their lanes.
        """
        if self._is_over:
            raise JobError(f"step {self.number} is over; read step.indices before the next begins")
        samples = samples_in(self._work, self._context.stager.ring, self._context.assignment)
        return [sample["index"] for sample in samples]

    def microbatches(self) -> Iterator[Any]:
        """Yields this rank's consecutive share of the batch, in microbatches on `run.device`.

        Each microbatch belongs to the job, which may keep it or change it in place. Call this
        again for another pass over the same samples, as for a GAN's second optimizer.

        In a short step a rank may get no microbatch. Under a sharded model, whose forward pass
        needs every rank, it gets another rank's instead, which adds nothing to the gradient.
        """
        context, units = self._context, self._work.units
        pass_number = self._passes
        self._passes += 1
        current = self._pass = Pass(context, self._work, self._is_in_lockstep)
        context.group.begin_pass()
        counts = self._microbatch_counts()
        turns = max(counts)
        self._is_iterating = True
        try:
            for turn in range(turns):
                if self._is_over:
                    raise JobError(
                        f"step {self.number} is over, so its samples are gone; loop over "
                        "step.microbatches() before the next step begins"
                    )
                unit = units[turn] if turn < len(units) else None
                current.begin_microbatch(unit.size if unit else 0, is_last=turn == turns - 1)
                context.heartbeat.phase = Phase.LOADING
                context.is_borrowing = unit is None
                if unit:
                    staged = self._batches.microbatch(unit, pass_number)
                    batch = context.deliver(TRAINING, staged, "microbatch", unit.first, pass_number)
                    del staged
                else:
                    batch = None
                    context.seeding.seed("borrowed", self.number, turn, pass_number)
                if turn >= min(counts):
                    batch = context.lockstep.even_out(batch, [turn < count for count in counts])
                context.heartbeat.phase = Phase.FORWARD
                yield batch
                del batch  # Its memory can be reused once the job has let go of it too.
            current.end(is_first=pass_number == 0)
            context.seeding.seed("pass", self.number, pass_number)
            context.heartbeat.phase = Phase.UPDATE
        finally:
            context.group.synchronise_gradients(True)
            context.is_borrowing = self._is_iterating = False
            # After a pass of one microbatch, `backward` may still come once the loop has ended.
            if self._pass is current and (turns != 1 or current.is_thin):
                self._pass = None

    def _microbatch_counts(self) -> list[int]:
        """Returns each rank's count if ranks in lockstep may differ, or else only this rank's."""
        context, own = self._context, len(self._work.units)
        assignment = context.assignment
        smallest = assignment.schedule.ids_per_step // assignment.replicas
        if self._is_in_lockstep and not (
            assignment.schedule.is_regular and smallest >= assignment.turns
        ):
            return context.group.gather(own)
        return [own]

    def backward(
        self,
        loss: torch.Tensor,
        weight: float | torch.Tensor | None = None,
        scaler: Any = None,
        **options: Any,
    ) -> None:
        """Adds this microbatch's part to the gradient of the whole batch's mean loss.

        Use it in place of `loss.backward()`, and do not divide the loss by the number of
        microbatches or ranks. With several ranks, the last microbatch must call it, since that is
        when their gradients are averaged.

        Args:
            loss: The mean loss over the microbatch's samples, or over `weight` items.
            weight: How many items, such as tokens, the loss is a mean over. A weight of 0 adds
                nothing, even if the loss is NaN. A pass with weights calls this once for each
                microbatch, always with a weight, and a step may have only one such pass.
            scaler: A `GradScaler`, which scales the loss.
            **options: Options for `Tensor.backward`, such as `retain_graph`.

        Raises:
            JobError: If the call is outside the microbatches, the weights break the rules above,
                or the gradients were cleared between two microbatches.
            ArithmeticError: If the loss is not finite or too high for `Policy.loss_limit`.
        """
        if self._pass is None or self._is_over:
            raise JobError("step.backward belongs inside `for batch in step.microbatches():`")
        if weight is not None and self._pass.weight is None:
            if self._has_weighted_pass:
                raise JobError(
                    "step.backward takes a weight in only one pass of a step; leave it out in "
                    "the other loops over step.microbatches()"
                )
            self._has_weighted_pass = True
        self._context.heartbeat.phase = Phase.BACKWARD
        if weight is not None:
            weight = 0.0 if self._pass.is_borrowed else float(weight)
        self._has_used_backward = self._is_in_backward = True
        try:
            self._pass.backward(loss, weight, scaler, options)
        finally:
            self._is_in_backward = False
        # A mean over no items is NaN, which does no harm and should draw no warning.
        if weight != 0 and not self._pass.is_borrowed:
            self._context.losses.note(self.number, loss)
        self._context.heartbeat.phase = Phase.FORWARD

    def _is_between_microbatches(self) -> bool:
        return self._pass is not None and self._pass.is_partial

    def _plain_backward(self, backward: Callable[[], None], leaves: list[torch.Tensor]) -> None:
        """Makes or refuses the job's own `loss.backward()`, which would train these `leaves`.

        Such a call gives the whole batch's mean only if each replica has one microbatch, and they
        are all of one size.
        """
        assignment, units = self._context.assignment, self._work.units
        samples = self._work.shape.samples if self._work.shape else assignment.schedule.ids_per_step
        is_even = sum(unit.size for unit in units) * assignment.replicas == samples
        self._plain_calls += 1
        # Outside the microbatches it is a penalty if `step.backward` has had the loss. Otherwise it
        # is the loss itself, which one call may take over all the microbatches together.
        is_the_loss = self._is_iterating or not self._has_used_backward
        is_summed = len(units) > 1 and (self._is_iterating or self._plain_calls > 1)
        if is_the_loss and (is_summed or not is_even):
            wrong = "adds up the microbatches" if is_summed else "ignores the ranks' unequal shares"
            raise JobError(
                f"a plain backward() {wrong} in step {self.number}, so the gradient would not be "
                "that of the batch's mean; call step.backward(loss), and do not divide the loss"
            )
        self._is_in_backward = True
        try:
            backward()
        finally:
            self._is_in_backward = False
        if self._context.averaging.has_any_of(leaves):
            self._context.averaging.average()
            if self._pass:
                self._pass.is_averaged = True
