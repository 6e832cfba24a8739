"""This module scales each microbatch's gradient, so that they add up to the whole batch's mean.

It also catches the mistakes that would silently spoil that sum, such as clearing the gradients
between two microbatches.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from tenure.job.errors import JobError
from tenure.loop.capturing import is_capturing
from tenure.loop.context import RankContext
from tenure.loop.work import Work, name_samples, samples_in
from tenure.state.pieces import local


class LossLimitExceeded(ArithmeticError):
    """A loss was above `Policy.loss_limit`, or was not finite."""


def check_limit(loss: torch.Tensor, context: RankContext, work: Work) -> None:
    """Raises `LossLimitExceeded`, naming this rank's samples, if the loss breaks the limit."""
    limit = context.assignment.policy.loss_limit
    if limit is not None and is_capturing():
        raise JobError(
            "loss_limit has to read each loss, which a CUDA graph does not let it; call "
            "step.backward outside the capture, or set no loss_limit"
        )
    if limit is not None and (not math.isfinite(value := loss.item()) or value > limit):
        samples = name_samples(samples_in(work, context.stager.ring, context.assignment))
        raise LossLimitExceeded(
            f"the loss is {value:g}, and loss_limit is {limit:g}; this rank has {samples} "
            f"(see `tenure samples {context.position.step + 1}`)"
        )


class Pass:
    """A `Pass` is one trip through a step's microbatches, and does their backward passes.

    Without weights, each loss is scaled by its microbatch's fraction of the batch. With weights,
    the divisor is the sum of all ranks' weights, which is known only at the last microbatch. Until
    then the gradients accumulate in a provisional *unit* that is close to the largest weight so
    far, and are rescaled when the unit changes. That keeps each factor near 1, for fp16's sake.

    In a *thin* step some rank has no sample, and so no backward pass in which DDP could meet it.
    Then no microbatch counts as the last, and the gradients are averaged at the end of the pass.
    Ranks in lockstep borrow another rank's batch instead, so their steps are never thin.
    """

    def __init__(self, context: RankContext, work: Work, is_in_lockstep: bool) -> None:
        self.weight: float | None = None
        """The sum of this rank's weights so far. It is None in a pass without weights."""
        shape = work.shape
        self.is_thin = bool(shape and shape.is_thin) and not is_in_lockstep
        self.is_averaged = False
        """Whether the gradients of a plain `backward` have been averaged in this pass."""
        self._batch_size = shape.samples if shape else context.assignment.schedule.ids_per_step
        self._context = context
        self._work = work
        self._is_first_step = context.position.step == context.assignment.attempt.start.step
        self._size = 0
        """How many samples of its own the rank has in the current microbatch."""
        self._is_last = False
        self._calls = 0
        """How often `backward` has been called in this pass."""
        self._calls_before = 0
        """How many of those calls came before the current microbatch."""
        self._unit = 0.0
        """The weight that the gradients so far have been divided by."""
        self._is_normalised = False
        """The unit is the final divisor."""
        self._leaves: dict[int, torch.Tensor] = {}
        """The tensors whose gradients a weighted pass may have to rescale, by `id`."""
        self._earlier: list[tuple[torch.Tensor, torch.Tensor]] = []
        """Each leaf that had a gradient before this pass, and that gradient, set aside."""
        self._witness: tuple[torch.Tensor, torch.Tensor, int] | None = None
        """One leaf, its gradient and that gradient's version, to notice a `zero_grad()` by."""

    @property
    def is_partial(self) -> bool:
        """Whether some of the gradient has been accumulated, and more is to come."""
        return self._calls > 0 and (not self._is_last or self._calls == self._calls_before)

    @property
    def is_borrowed(self) -> bool:
        """Whether the current microbatch is another rank's, and so must add nothing."""
        return not self._size

    def begin_microbatch(self, size: int, is_last: bool) -> None:
        """Prepares for a microbatch of `size` samples, which is 0 if it is borrowed."""
        self._check_gradients()
        self._size = size
        self._is_last = is_last and not self.is_thin
        self._calls_before = self._calls
        self._context.group.begin_microbatch(self._is_last)

    def end(self, is_first: bool) -> None:
        """Completes the gradient after the last microbatch. `is_first` is the step's first pass."""
        if self.is_thin:
            return self._end_thin()
        if self.is_partial and self._context.group.ranks > 1:
            raise JobError(
                "with several ranks the last microbatch must call step.backward, since that is "
                "when gradients are synchronised; if it is to add nothing, give it a weight of 0 "
                "and every other microbatch its own weight"
            )
        if self.weight is not None and not self._is_normalised:
            self._normalise(self.weight)
        # With no backward call the job may have assigned the gradients itself, and they still need
        # averaging. But a later pass may be one rank's alone, where a collective would hang.
        group = self._context.group
        needs_averaging = group.averaged or (is_first and not group.models)
        if needs_averaging and not (self._calls or self.is_averaged):
            self._context.averaging.average()
        self._calls = 0

    def backward(
        self, loss: torch.Tensor, weight: float | None, scaler: Any, options: dict[str, Any]
    ) -> None:
        """Scales the loss by its part of the whole batch, and runs its backward pass."""
        self._context.stopwatch.before_backward(loss)
        group = self._context.group
        if self._calls and (weight is None) != (self.weight is None):
            raise JobError("give step.backward a weight in every call of a pass, or in none")
        self._check_gradients()
        limit = self._context.assignment.policy.loss_limit
        if weight != 0:
            check_limit(loss, self._context, self._work)
        if weight is not None:
            factor = self._weigh(loss, weight)
        else:
            # The replicas' gradients will be averaged, which divides by their number again.
            factor = self._size * group.replicas / self._batch_size
            if limit is not None and self._is_last:
                group.sum(0)  # No rank goes on to its optimizer until all have passed the limit.
        self._calls += 1
        if not factor and not loss.requires_grad and not (self._is_last and group.ranks > 1):
            return
        scaled = loss if factor == 1 else loss * factor
        # DDP needs the backward pass even if it is to add nothing. Multiplying by 0 is not enough
        # for that, since a mean over no items is NaN, so hooks replace the gradients with zeros.
        muted = [] if factor else [leaf.register_hook(_mute) for leaf in self._leaves.values()]
        try:
            self._check_shared(loss)
            (scaler.scale(scaled) if scaler else scaled).backward(**options)
        finally:
            for hook in muted:
                hook.remove()
        if not self._is_last:
            self._choose_witness(loss)
        else:
            self._context.averaging.average(with_ddp=group.was_ddp_bypassed())

    def _check_shared(self, loss: torch.Tensor) -> None:
        """Refuses a first step whose parameters nothing would average over the ranks."""
        averaging = self._context.averaging
        if self._is_first_step and averaging.is_idle:
            found = (leaf for leaf in leaves_of(loss) if isinstance(leaf, torch.nn.Parameter))
            if any(id(leaf) not in averaging.per_rank for leaf in found):
                raise JobError(
                    "each rank would train a model of its own, since Tenure does not know of its "
                    "parameters; pass the model to run.keep"
                )

    def _end_thin(self) -> None:
        """Averages a thin step's gradients. Every rank comes here, with or without samples."""
        group = self._context.group
        weight = group.sum(self.weight or 0.0)
        if self.weight is not None:
            self._normalise(weight / group.ranks)
        if group.sum(self._calls):
            self._context.averaging.average(with_ddp=True)
        self._calls = 0

    def _weigh(self, loss: torch.Tensor, weight: float) -> float:
        """Adds a microbatch's weight to the pass, and returns the factor for its loss."""
        if not 0 <= weight < math.inf:
            raise ValueError(f"step.backward's weight must be finite and not negative: {weight}")
        if self._is_normalised:
            raise JobError("with a weight, call step.backward once per microbatch: sum the losses")
        self.weight = (self.weight or 0.0) + weight
        if not weight or not self._is_last:
            self._find_leaves(loss)
        group, lockstep = self._context.group, self._context.lockstep
        lockstep.reduce_each_backward()
        if self._is_last:
            self._normalise(group.sum(self.weight) / group.ranks)
        else:  # FSDP adds up the ranks' gradients in every backward pass, so they need one unit.
            size = group.sum(weight) / group.ranks if lockstep.is_on else weight
            if size > 2 * self._unit:
                self._rescale(size)
        return weight / self._unit if weight else 0.0

    def _find_leaves(self, loss: torch.Tensor) -> None:
        """Notes the tensors that the loss may give a gradient, and sets their old ones aside."""
        found = list(leaves_of(loss))
        if not self._leaves:  # Re-entrant checkpointing hides parameters from the graph.
            found += *self._context.kept.parameters(), *self._context.lockstep.parameters
            found += (p for model in self._context.group.models for p in model.parameters())
        for leaf in found:
            if leaf.requires_grad and leaf.is_leaf and id(leaf) not in self._leaves:
                self._leaves[id(leaf)] = leaf
                if leaf.grad is not None:
                    # What an earlier pass or step left is already scaled, and must stay as it is.
                    self._earlier.append((leaf, leaf.grad))
                    leaf.grad = None

    def _normalise(self, weight: float) -> None:
        """Rescales to the final divisor, and adds back the gradients that were set aside."""
        self._is_normalised = True
        self._rescale(weight)
        while self._earlier:
            leaf, gradient = self._earlier.pop()
            leaf.grad = gradient if leaf.grad is None else gradient + leaf.grad

    def _rescale(self, unit: float) -> None:
        """Converts the gradients that have accumulated so far to another unit."""
        if self._unit and unit != self._unit:
            gradients = [local(p.grad) for p in self._leaves.values() if p.grad is not None]
            if gradients:
                torch._foreach_mul_(gradients, self._unit / unit)
        self._unit = unit
        self._witness = None

    def _choose_witness(self, loss: torch.Tensor) -> None:
        """Notes one gradient to watch. If it is cleared, they probably all have been."""
        candidates = [self._witness[0]] if self._witness else leaves_of(loss)
        for leaf in itertools.chain(candidates, self._context.lockstep.parameters):
            # An input may have a gradient too, for a penalty, and nobody clears that.
            if leaf.grad is not None and local(leaf).numel() and self._is_trained(leaf):
                self._witness = leaf, leaf.grad, leaf.grad._version
                return

    def _is_trained(self, leaf: torch.Tensor) -> bool:
        kept = self._context.kept.parameters()
        return isinstance(leaf, torch.nn.Parameter) or any(leaf is other for other in kept)

    def _check_gradients(self) -> None:
        """Refuses to go on if the watched gradient was cleared while more was still to come."""
        if self._witness is None or not self.is_partial:
            return
        leaf, gradient, version = self._witness
        if leaf.grad is None or (gradient._version != version and not local(leaf.grad).any()):
            raise JobError(
                "gradients were cleared between two microbatches; call zero_grad() outside "
                "`for batch in step.microbatches():`"
            )


def _mute(gradient: torch.Tensor | None) -> torch.Tensor | None:
    """Replaces a gradient with zeros. DDP sends None for the parameters of an unused output."""
    return None if gradient is None else torch.zeros_like(gradient)


def leaves_of(loss: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields the tensors that the loss's backward pass would give a gradient."""
    stack, seen = [loss.grad_fn], set()
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable"):
                yield node.variable
            stack.extend(parent for parent, _ in node.next_functions)
