"""Whether the kept weights are still finite."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tenure.data.packing import is_plain
from tenure.state.objects import state_of, uncompiled
from tenure.state.shards import local

Watched = dict[str, list[str]]
"""Each kept module and tensor, with the keys that were never finite, as a mask's are not."""


def watch(objects: Mapping[str, Any], before: Watched) -> Watched:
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
    """The names of the tensors that have stopped being finite."""
    return [
        f"{name}.{key}".rstrip(".")
        for name, excused in watched.items()
        for key in _not_finite(states[name])
        if key not in excused
    ]


def _not_finite(state: Any) -> Iterator[str]:
    for key, tensor in state.items() if isinstance(state, Mapping) else [("", state)]:
        if not (is_plain(tensor := local(tensor)) and tensor.numel()):
            continue
        real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        # The extremes need no second tensor of its size. Torch has none for 8-bit floats.
        if (
            real.is_floating_point()
            and real.itemsize > 1
            and not all(map(torch.isfinite, real.aminmax()))
        ):
            yield key
