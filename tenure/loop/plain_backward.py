"""Notices a `loss.backward()` of the job's own, which knows nothing of microbatches or ranks."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tenure.loop.passes import leaves_of
from tenure.loop.step import Step


@contextlib.contextmanager
def watching_backward(step_in_hand: Callable[[], Step | None]) -> Iterator[None]:
    """Has the step decide about each call that would train a parameter on a scalar loss."""
    original = torch.autograd.backward

    @functools.wraps(original)
    def backward(tensors: Any, grad_tensors: Any = None, *others: Any, **options: Any) -> None:
        call = functools.partial(original, tensors, grad_tensors, *others, **options)
        step = step_in_hand()
        # A job that passes its own gradients has done the weighing itself.
        if step is None or step._is_in_backward or grad_tensors is not None:
            return call()
        reached = (leaf for loss in _tensors(tensors) for leaf in leaves_of(loss))
        leaves = _tensors(options.get("inputs")) or reached
        kept = set(map(id, step._context.kept.of_type(torch.Tensor)))
        trained = [
            each for each in leaves if isinstance(each, torch.nn.Parameter) or id(each) in kept
        ]
        return step._plain_backward(call, trained) if trained else call()

    torch.autograd.backward = backward
    try:
        yield
    finally:
        torch.autograd.backward = original


def _tensors(given: Any) -> list[torch.Tensor]:
    if torch.is_tensor(given):
        return [given]
    each = given.values() if isinstance(given, dict) else given or ()
    return list(filter(torch.is_tensor, each))
