"""This module notices when a job calls `loss.backward()` itself, in place of `step.backward`.

Such a call knows nothing of microbatches or ranks, and may silently give a wrong gradient. So it is
handed to the current `Step`, which makes it if it is safe and refuses it otherwise.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tenure.loop.passes import leaves_of
from tenure.loop.step import Step


@contextlib.contextmanager
def watching_backward(current_step: Callable[[], Step | None]) -> Iterator[None]:
    """Patches `torch.autograd.backward`, so the step decides on calls that train a parameter."""
    original = torch.autograd.backward

    @functools.wraps(original)
    def backward(tensors: Any, grad_tensors: Any = None, *others: Any, **options: Any) -> None:
        call = functools.partial(original, tensors, grad_tensors, *others, **options)
        step = current_step()
        # A job that passes its own gradients has done the weighing itself.
        if step is None or step._is_in_backward or grad_tensors is not None:
            return call()
        reached = (leaf for loss in _tensors(tensors) for leaf in leaves_of(loss))
        leaves = _tensors(options.get("inputs")) or reached
        kept = set(map(id, step._context.kept.of_type(torch.Tensor)))
        trained = [
            each for each in leaves if isinstance(each, torch.nn.Parameter) or id(each) in kept
        ]
        if not trained:
            return call()
        step._context.stopwatch.before_backward(trained[0])
        return step._plain_backward(call, trained)

    torch.autograd.backward = backward
    try:
        yield
    finally:
        torch.autograd.backward = original


def _tensors(given: Any) -> list[torch.Tensor]:
    """Returns the tensors in an argument that may be one, a sequence, a dict or None."""
    if torch.is_tensor(given):
        return [given]
    each = given.values() if isinstance(given, dict) else given or ()
    return list(filter(torch.is_tensor, each))
