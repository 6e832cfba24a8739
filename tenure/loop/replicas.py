"""Whether what is kept as one for all ranks is in fact the same on all."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from tenure.data.digest import digest
from tenure.data.packing import is_plain
from tenure.data.trees import map_leaves
from tenure.loop.group import Group
from tenure.state import frozen, zero
from tenure.state.kept import Kept
from tenure.state.objects import state_of, uncompiled


def differing(kept: Kept, group: Group, with_buffers: bool) -> list[str]:
    """The kept names. A collective."""
    own = kept.per_rank | kept.may_differ
    names = [n for n, v in kept.objects.items() if not (n in own or zero.is_zero(v))]
    each = group.gather({name: _summary(kept.objects[name], with_buffers) for name in names})
    return [name for name in names if any(other.get(name) != each[0].get(name) for other in each)]


def _summary(value: Any, with_buffers: bool) -> str:
    state = state_of(value)
    if isinstance(value, torch.nn.Module) and not with_buffers:
        buffers = {uncompiled(key) for key, _ in value.named_buffers(remove_duplicate=False)}
        state = {key: item for key, item in state.items() if key not in buffers}
    return digest(map_leaves(state, _brief))


def _brief(leaf: Any) -> Any:
    if isinstance(leaf, DTensor):
        return None
    return frozen.checksum(leaf) if is_plain(leaf) else leaf
