"""Scaling each microbatch's gradient, so that they add up to the whole batch's mean."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from tenure.job.errors import JobError
from tenure.loop.context import RankContext
from tenure.loop.work import Work, name_samples, samples_in
from tenure.state.shards import local


class LossLimitExceeded(ArithmeticError):
    pass


def check_limit(loss: torch.Tensor, context: RankContext, work: Work) -> None:
    limit = context.assignment.policy.loss_limit
    if limit is not None and (not math.isfinite(value := loss.item()) or value > limit):
        samples = name_samples(samples_in(work, context.stager.ring, context.assignment))
        raise LossLimitExceeded(
            f"the loss is {value:g}, and loss_limit is {limit:g}; this rank has {samples} "
            f"(see `tenure samples {context.position.step + 1}`)"
        )


class Pass:
    """One trip through a step's microbatches.

    With weights the divisor is known only at the last microbatch. Until then gradients accumulate
    in units of the largest weight so far, which keeps each factor near 1 for fp16's sake.

    In a *thin* step some rank has no sample, and so no backward pass in which DDP could meet it.
    Then no microbatch counts as the last, and the gradients are averaged at the end of the pass.
    Ranks that must keep in step borrow a peer's batch instead.
    """

    def __init__(self, context: RankContext, work: Work, is_in_lockstep: bool) -> None:
        self.weight: float | None = None
        shape = work.shape
        self.is_thin = bool(shape and shape.is_thin) and not is_in_lockstep
        self.is_averaged = False
        """Whether the gradients of a plain `backward` have been averaged in this pass."""
        self._batch_size = shape.samples if shape else context.assignment.schedule.ids_per_step
        self._context, self._work = context, work
        self._is_first_step = context.position.step == context.assignment.position.step
        self._size = self._calls = self._calls_before = 0
        self._last = self._normalised = False
        self._unit = 0.0
        self._leaves: dict[int, torch.Tensor] = {}
        self._earlier: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._witness: tuple[torch.Tensor, torch.Tensor, int] | None = None

    @property
    def is_partial(self) -> bool:
        """Some of the gradient is there, and more is to come."""
        return self._calls > 0 and (not self._last or self._calls == self._calls_before)

    @property
    def is_borrowed(self) -> bool:
        return not self._size

    def begin(self, size: int, last: bool) -> None:
        self._check_gradients()
        last = last and not self.is_thin
        self._size, self._last, self._calls_before = size, last, self._calls
        self._context.group.begin_microbatch(last)

    def end(self, is_first: bool) -> None:
        if self.is_thin:
            return self._end_thin()
        if self.is_partial and self._context.group.ranks > 1:
            raise JobError(
                "with several ranks the last microbatch must call step.backward, since that is "
                "when gradients are synchronised; if it is to add nothing, give it a weight of 0 "
                "and every other microbatch its own weight"
            )
        if self.weight is not None and not self._normalised:
            self._normalise(self.weight)
        # The job may have assigned the gradients itself. A later pass may be one rank's alone.
        group = self._context.group
        is_ours = group.averaged or (is_first and not group.models)
        if is_ours and not (self._calls or self.is_averaged):
            self._context.averaging.average()
        self._calls = 0

    def backward(
        self, loss: torch.Tensor, weight: float | None, scaler: Any, options: dict[str, Any]
    ) -> None:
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
            factor = self._size * group.replicas / self._batch_size  # DDP averages.
            if limit is not None and self._last:
                group.sum(0)  # No rank goes on to its optimizer until all have passed the limit.
        self._calls += 1
        if not factor and not loss.requires_grad and not (self._last and group.ranks > 1):
            return
        scaled = loss if factor == 1 else loss * factor
        # A mean over no items is NaN, so multiplying by 0 is not enough. DDP needs the call itself.
        muted = [] if factor else [leaf.register_hook(_mute) for leaf in self._leaves.values()]
        try:
            self._check_shared(loss)
            (scaler.scale(scaled) if scaler else scaled).backward(**options)
        finally:
            for hook in muted:
                hook.remove()
        if not self._last:
            self._choose_witness(loss)
        else:
            self._context.averaging.average(with_ddp=group.was_ddp_bypassed())

    def _check_shared(self, loss: torch.Tensor) -> None:
        averaging = self._context.averaging
        if self._is_first_step and averaging.is_idle:
            found = (leaf for leaf in leaves_of(loss) if isinstance(leaf, torch.nn.Parameter))
            if any(id(leaf) not in averaging.per_rank for leaf in found):
                raise JobError(
                    "each rank would train a model of its own, since Tenure does not know of its "
                    "parameters; pass the model to run.keep"
                )

    def _end_thin(self) -> None:
        group = self._context.group
        weight = group.sum(self.weight or 0.0)
        if self.weight is not None:
            self._normalise(weight / group.ranks)
        if group.sum(self._calls):
            self._context.averaging.average(with_ddp=True)
        self._calls = 0

    def _weigh(self, loss: torch.Tensor, weight: float) -> float:
        if not 0 <= weight < math.inf:
            raise ValueError(f"step.backward's weight must be finite and not negative: {weight}")
        if self._normalised:
            raise JobError("with a weight, call step.backward once per microbatch: sum the losses")
        self.weight = (self.weight or 0.0) + weight
        if not weight or not self._last:
            self._find_leaves(loss)
        group, lockstep = self._context.group, self._context.lockstep
        lockstep.reduce_each_backward()
        if self._last:
            self._normalise(group.sum(self.weight) / group.ranks)
        else:  # FSDP adds up the ranks' gradients in every backward pass, so they need one unit.
            size = group.sum(weight) / group.ranks if lockstep.is_on else weight
            if size > 2 * self._unit:
                self._rescale(size)
        return weight / self._unit if weight else 0.0

    def _find_leaves(self, loss: torch.Tensor) -> None:
        found = list(leaves_of(loss))
        if not self._leaves:  # Re-entrant checkpointing hides parameters from the graph.
            found += *self._context.kept.parameters(), *self._context.lockstep.parameters
            found += (p for model in self._context.group.models for p in model.parameters())
        for leaf in found:
            if leaf.requires_grad and leaf.is_leaf and id(leaf) not in self._leaves:
                self._leaves[id(leaf)] = leaf
                if leaf.grad is not None:
                    # What an earlier pass or step left is whole, so it must not be rescaled.
                    self._earlier.append((leaf, leaf.grad))
                    leaf.grad = None

    def _normalise(self, weight: float) -> None:
        self._normalised = True
        self._rescale(weight)
        while self._earlier:
            leaf, gradient = self._earlier.pop()
            leaf.grad = gradient if leaf.grad is None else gradient + leaf.grad

    def _rescale(self, unit: float) -> None:
        if self._unit and unit != self._unit:
            gradients = [local(p.grad) for p in self._leaves.values() if p.grad is not None]
            if gradients:
                torch._foreach_mul_(gradients, self._unit / unit)
        self._unit, self._witness = unit, None

    def _choose_witness(self, loss: torch.Tensor) -> None:
        """Notes one gradient, whose loss will show that they have all been cleared."""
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
        if self._witness is None or not self.is_partial:
            return
        leaf, gradient, version = self._witness
        if leaf.grad is None or (gradient._version != version and not local(leaf.grad).any()):
            raise JobError(
                "gradients were cleared between two microbatches; call zero_grad() outside "
                "`for batch in step.microbatches():`"
            )


def _mute(gradient: torch.Tensor | None) -> torch.Tensor | None:
    """DDP sends None to the parameters behind an output that the loss does not use."""
    return None if gradient is None else torch.zeros_like(gradient)


def leaves_of(loss: torch.Tensor) -> Iterator[torch.Tensor]:
    """The tensors that its backward pass would give a gradient."""
    stack, seen = [loss.grad_fn], set()
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable"):
                yield node.variable
            stack.extend(parent for parent, _ in node.next_functions)
