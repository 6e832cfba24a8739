"""This module checks that state which is kept once for all ranks is in fact the same on all.

Where it is not, a restart would silently give every rank the state of rank 0.
"""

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
    """Returns the names of the kept objects that differ between ranks. It is a collective."""
    meant_to_differ = kept.per_rank | kept.may_differ
    names = [
        name
        for name, value in kept.objects.items()
        if name not in meant_to_differ and not zero.is_zero(value)
    ]
    by_rank = group.gather({name: _digest_of(kept.objects[name], with_buffers) for name in names})
    return [
        name for name in names if any(each.get(name) != by_rank[0].get(name) for each in by_rank)
    ]


def _digest_of(value: Any, with_buffers: bool) -> str:
    state = state_of(value)
    if isinstance(value, torch.nn.Module) and not with_buffers:
        buffers = {uncompiled(key) for key, _ in value.named_buffers(remove_duplicate=False)}
        state = {key: item for key, item in state.items() if key not in buffers}
    return digest(map_leaves(state, _shortened))


def _shortened(leaf: Any) -> Any:
    """Returns a tensor's checksum in its place. A DTensor's data is meant to differ by rank."""
    if isinstance(leaf, DTensor):
        return None
    return frozen.checksum(leaf) if is_plain(leaf) else leaf
