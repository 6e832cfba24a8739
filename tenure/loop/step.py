"""One optimizer update, in microbatches whose gradients add up to the whole batch's."""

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
    """What `run.steps()` yields."""

    def __init__(self, context: RankContext, batches: BatchSource, number: int, work: Work) -> None:
        assignment, schedule = context.assignment, context.assignment.schedule
        self.number = number
        self.epoch = schedule.epoch(Position(number))
        self.ends_epoch = bool(schedule.epoch_steps and number % schedule.epoch_steps == 0)
        if schedule.epoch_length_unknown and work.shape:
            self.epoch, self.ends_epoch = context.position.cursor.epoch, work.shape.ends_epoch
        self.replayed = number <= assignment.highest_step
        self._work = work
        self._context = context
        self._batches = batches
        self._passes = 0
        self._pass: Pass | None = None
        self._weighted = self._is_over = False
        self._is_iterating = self._has_used_backward = self._is_in_backward = False
        self._plain_calls = 0
        # With drop_last the job counts on every rank having a batch, also once its host has none.
        is_outlasted = schedule.outlasts_hosts and bool(work.shape and work.shape.is_thin)
        self._is_in_lockstep = context.lockstep.is_on or is_outlasted

    @functools.cached_property
    def indices(self) -> list[int]:
        """The dataset index of each of this rank's samples; in a stream, its position in a lane."""
        if self._is_over:
            raise JobError(f"step {self.number} is over, so its samples are gone")
        samples = samples_in(self._work, self._context.stager.ring, self._context.assignment)
        return [sample["index"] for sample in samples]

    def microbatches(self) -> Iterator[Any]:
        """This rank's share of the batch, on `run.device`. Call it again for another pass."""
        context, number, units = self._context, self._passes, self._work.units
        self._passes += 1
        current = self._pass = Pass(context, self._work, self._is_in_lockstep)
        context.group.begin_pass()
        counts, self._is_iterating = self._counts(), True
        try:
            for turn in range(turns := max(counts)):
                if self._is_over:
                    raise JobError(f"step {self.number} is over, so its samples are gone")
                unit, batch = units[turn] if turn < len(units) else None, None
                current.begin(unit.size if unit else 0, last=turn == turns - 1)
                context.heartbeat.phase, context.is_borrowing = Phase.LOADING, unit is None
                if unit:
                    staged = self._batches.microbatch(unit, number)
                    batch = context.deliver(TRAINING, staged, "microbatch", unit.first, number)
                    del staged
                else:
                    context.seeding.seed("borrowed", self.number, turn, number)
                if turn >= min(counts):
                    batch = context.lockstep.even_out(batch, [turn < count for count in counts])
                context.heartbeat.phase = Phase.FORWARD
                yield batch
                del batch
            current.end(is_first=not number)
            context.seeding.seed("pass", self.number, number)
            context.heartbeat.phase = Phase.UPDATE
        finally:
            context.group.synchronise_gradients(True)
            context.is_borrowing = self._is_iterating = False
            if self._pass is current and (max(counts) != 1 or current.is_thin):
                self._pass = None

    def _counts(self) -> list[int]:
        """How many microbatches the ranks have, if they must keep in step and may differ."""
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
        """Adds this microbatch's part of the gradient of the whole batch's mean loss.

        `loss` is a mean over the microbatch's samples, or over `weight` items such as tokens.
        `scaler` is a `GradScaler`, and `options` go to `Tensor.backward`.
        """
        if self._pass is None or self._is_over:
            raise JobError("step.backward belongs inside `for batch in step.microbatches():`")
        if weight is not None and self._pass.weight is None:
            if self._weighted:
                raise JobError("step.backward takes a weight in only one pass of a step")
            self._weighted = True
        self._context.heartbeat.phase = Phase.BACKWARD
        weight = None if weight is None else 0.0 if self._pass.is_borrowed else float(weight)
        self._has_used_backward = self._is_in_backward = True
        try:
            self._pass.backward(loss, weight, scaler, options)
        finally:
            self._is_in_backward = False
        if (
            weight != 0 and not self._pass.is_borrowed
        ):  # A mean over no items is NaN, and does no harm.
            self._context.losses.note(self.number, loss)
        self._context.heartbeat.phase = Phase.FORWARD

    def _is_between_microbatches(self) -> bool:
        return self._pass is not None and self._pass.is_partial

    def _plain_backward(self, backward: Callable[[], None], leaves: list[torch.Tensor]) -> None:
        """The job has called `backward` itself, on a loss that reaches these parameters.

        That gives the whole batch's mean only if every replica has one microbatch of one size.
        """
        assignment, units = self._context.assignment, self._work.units
        samples = self._work.shape.samples if self._work.shape else assignment.schedule.ids_per_step
        is_even = sum(unit.size for unit in units) * assignment.replicas == samples
        self._plain_calls += 1
        # Outside the microbatches it may be a penalty, or one loss over all of them.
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
