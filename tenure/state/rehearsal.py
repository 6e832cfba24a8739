"""This module takes back the step that a standby rehearses, so that a restore can follow."""

import copy
from typing import Any

import torch
from torch.optim import Optimizer

from tenure.data.digest import digest
from tenure.job.errors import JobError
from tenure.state import zero
from tenure.state.kept import Kept
from tenure.state.objects import load, state_of
from tenure.state.regions import is_leaf


class Rehearsal:
    """Remembers the state just before a rehearsed step, and puts it back in `undo`."""

    def __init__(self, kept: Kept) -> None:
        self._kept = kept
        self._take_back = kept.remember()
        # These may have state that the tracker cannot see. A copy must not copy what they refer to.
        shared = {id(each): each for each in kept.addresses.live.values()}
        self._states = {
            name: copy.deepcopy(state_of(value), dict(shared))
            for name, value in kept.objects.items()
            if _has_hidden_state(value)
        }

    def undo(self) -> None:
        """Raises `JobError` if the step has changed something that cannot be taken back."""
        kept = self._kept
        optimizers = list(kept.of_type(Optimizer))
        states = [list(each.state.values()) for each in optimizers]
        tensors = [[t for state in each for t in state.values() if is_leaf(t)] for each in states]
        self._take_back()
        # A new optimizer has no state yet, and memory that has never been touched is slow to write.
        pairs = zip(optimizers, tensors, strict=True)
        kept.spare = [tensor for optimizer, own in pairs if not optimizer.state for tensor in own]
        for name, state in self._states.items():
            value, wanted = kept.objects[name], digest(state)
            if digest(state_of(value)) != wanted:
                load(name, value, state, check_shapes=False)
                if digest(state_of(value)) != wanted:
                    raise JobError(f"the load_state_dict of {name} does not undo a rehearsed step")


def _has_hidden_state(value: Any) -> bool:
    if isinstance(value, torch.nn.Module):
        return any(isinstance(each, torch.jit.ScriptModule) for each in value.modules())
    return zero.is_zero(value) or not isinstance(value, Optimizer | torch.Tensor)
