"""This module finds kept weights that have become NaN or infinite.

Each checkpoint is checked as it is written, so that the last one with finite weights is never
pruned.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tenure.data.packing import is_plain
from tenure.state.objects import state_of, uncompiled
from tenure.state.pieces import local

Watched = dict[str, list[str]]
"""For each kept module and tensor, the keys that were not finite to begin with, as in a mask."""


def watch(objects: Mapping[str, Any], before: Watched) -> Watched:
    """Decides what to check in these objects, unless that was decided `before`."""
    watched = {}
    for name, value in objects.items():
        if name in before:
            watched[name] = before[name]
        elif isinstance(value, torch.Tensor):
            watched[name] = list(_not_finite(state_of(value)))
        elif isinstance(value, torch.nn.Module):
            buffers = {
                uncompiled(key): buffer
                for key, buffer in value.named_buffers(remove_duplicate=False)
            }
            watched[name] = list(_not_finite(buffers))
    return watched


def newly_not_finite(states: Mapping[str, Any], watched: Watched) -> list[str]:
    """Returns the names of the tensors that have stopped being finite."""
    return [
        f"{name}.{key}".rstrip(".")
        for name, excused in watched.items()
        for key in _not_finite(states[name])
        if key not in excused
    ]


def _not_finite(state: Any) -> Iterator[str]:
    """Yields the keys of a state dict's non-finite tensors. A lone tensor has the empty key."""
    for key, tensor in state.items() if isinstance(state, Mapping) else [("", state)]:
        tensor = local(tensor)
        if not (is_plain(tensor) and tensor.numel()):
            continue
        real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        # Checking the extremes needs no second tensor of this size. Torch cannot find them for
        # 8-bit floats, which go unchecked.
        if (
            real.is_floating_point()
            and real.itemsize > 1
            and not all(map(torch.isfinite, real.aminmax()))
        ):
            yield key
