"""One optimizer update, in microbatches whose gradients add up to the whole batch's."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from ..errors import JobError
from ..phases import Phase
from ..schedule import TRAINING, Position
from .backend import Backend
from .naming import samples_in
from .passes import Pass
from .work import Work


class Step:
    """What `run.steps()` yields."""

    def __init__(self, backend: Backend, number: int, work: Work) -> None:
        assignment, schedule = backend.assignment, backend.assignment.schedule
        self.number = number
        self.epoch = schedule.epoch(Position(number))
        self.ends_epoch = bool(schedule.epoch_steps and number % schedule.epoch_steps == 0)
        if schedule.is_open and work.shape:
            self.epoch, self.ends_epoch = backend.position.cursor.epoch, work.shape.ends_epoch
        self.replayed = number <= assignment.highest_step
        self._work = work
        self._backend = backend
        self._passes = 0
        self._pass: Pass | None = None
        self._weighted = self._over = False

    @functools.cached_property
    def indices(self) -> list[int]:
        """The dataset index of each of this rank's samples; in a stream, its position in a lane."""
        if self._over:
            raise JobError(f"step {self.number} is over, so its samples are gone")
        samples = samples_in(self._work, self._backend.stager.ring, self._backend.assignment)
        return [sample["index"] for sample in samples]

    def microbatches(self) -> Iterator[Any]:
        """This rank's share of the batch, on `run.device`. Call it again for another pass."""
        backend, number, units = self._backend, self._passes, self._work.units
        self._passes += 1
        current = self._pass = Pass(backend, self._work)
        backend.group.begin_pass()
        is_watched = len(units) > 1 and self.number == backend.assignment.position.step + 1
        gradients = _gradients(backend) if is_watched else None
        counts = self._counts()
        try:
            for turn in range(turns := max(counts)):
                if self._over:
                    raise JobError(f"step {self.number} is over, so its samples are gone")
                unit, batch = units[turn] if turn < len(units) else None, None
                current.begin(unit.size if unit else 0, last=turn == turns - 1)
                backend.vitals.phase, backend.is_borrowing = Phase.LOADING, unit is None
                if unit:
                    staged = backend.microbatch(unit, number)
                    batch = backend.batch(TRAINING, staged, "microbatch", unit.first, number)
                    del staged
                else:
                    backend.seed("borrowed", self.number, turn, number)
                if turn >= min(counts):
                    batch = backend.lockstep.even_out(batch, [turn < count for count in counts])
                backend.vitals.phase = Phase.FORWARD
                yield batch
                del batch
            if gradients is not None and current.is_empty:
                _warn_of_plain_backward(backend, gradients)
            current.end()
            backend.seed("pass", self.number, number)
            backend.vitals.phase = Phase.UPDATE
        finally:
            backend.group.synchronise_gradients(True)
            backend.is_borrowing = False
            if self._pass is current and (max(counts) != 1 or current.is_thin):
                self._pass = None

    def _counts(self) -> list[int]:
        """How many microbatches the ranks have, if they must keep in step and may differ."""
        backend, own = self._backend, len(self._work.units)
        assignment = backend.assignment
        smallest = assignment.schedule.batch_size // assignment.replicas
        if backend.lockstep.is_on and not (
            assignment.schedule.is_regular and smallest >= assignment.turns
        ):
            return backend.group.gather(own)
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
        if self._pass is None or self._over:
            raise JobError("step.backward belongs inside `for batch in step.microbatches():`")
        if weight is not None and self._pass.weight is None:
            if self._weighted:
                raise JobError("step.backward takes a weight in only one pass of a step")
            self._weighted = True
        self._backend.vitals.phase = Phase.BACKWARD
        weight = None if weight is None else 0.0 if self._pass.is_borrowed else float(weight)
        self._pass.backward(loss, weight, scaler, options)
        if (
            weight != 0 and not self._pass.is_borrowed
        ):  # A mean over no items is NaN, and does no harm.
            self._backend.losses.note(self.number, loss)
        self._backend.vitals.phase = Phase.FORWARD

    def _is_between_microbatches(self) -> bool:
        return self._pass is not None and self._pass.is_partial


def _gradients(backend: Backend) -> set[tuple[int, int]]:
    """Which gradients there are, and how often each has been written."""
    found = (parameter.grad for parameter in backend.kept.parameters())
    return {(id(gradient), gradient._version) for gradient in found if gradient is not None}


def _warn_of_plain_backward(backend: Backend, before: set[tuple[int, int]]) -> None:
    if _gradients(backend) - before:
        backend.warn(
            "gradients were made without step.backward in a step of several microbatches, so "
            "they add up and are not averaged; call step.backward(loss), unless you scale each "
            "loss yourself"
        )
