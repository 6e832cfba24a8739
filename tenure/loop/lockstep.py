"""Equal numbers of forward passes on all ranks, for models that have collectives in theirs.

A rank that has no batch for a pass borrows a peer's, and what it makes of that does not count.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from tenure.data.packing import Packed, unpack_copy
from tenure.job.errors import JobError
from tenure.loop.group import Group
from tenure.state.objects import is_fsdp


class Lockstep:
    def __init__(self, group: Group, roots: Iterable[torch.nn.Module]) -> None:
        self._group = group
        roots = list(roots)
        self.fsdp: list[Any] = [m for root in roots for m in root.modules() if is_fsdp(m)]
        self.parameters = [p for root in roots for p in root.parameters() if isinstance(p, DTensor)]
        """While a module runs, FSDP has others in their place."""
        modules = [module for root in roots for module in root.modules()]
        self._layers = [m for m in modules if isinstance(m, torch.nn.Linear | torch.nn.Embedding)]
        is_synced = any(isinstance(module, torch.nn.SyncBatchNorm) for module in modules)
        is_wanted = is_synced or self.fsdp or self.parameters or group.replicas < group.ranks
        self.is_on = group.ranks > 1 and bool(is_wanted)

    def needs_model_parallel(self) -> bool:
        """Whether the model is split within its layers, though every rank has other samples."""
        found = (p for layer in self._layers for p in layer.parameters() if isinstance(p, DTensor))
        splits = (sum(not each.is_replicate() for each in p.placements) for p in found)
        is_split = max(splits, default=0) > bool(self.fsdp)
        return is_split and self._group.replicas == self._group.ranks > 1

    def reduce_each_backward(self) -> None:
        """Gradients that FSDP holds back could not be rescaled."""
        for module in self.fsdp:
            module.set_requires_gradient_sync(True, recurse=False)

    def even_out(self, own: Any, has: Sequence[bool]) -> Any:
        """What the rank is to use, if these ranks have something of their own. A collective."""
        group, width = self._group, self._group.model_parallel
        leaders = [rank - rank % width for rank in range(group.ranks)]
        givers = [
            r if has[r] else at if has[at] else has.index(True) for r, at in enumerate(leaders)
        ]
        if not has[group.rank]:
            return unpack_copy(group.receive(givers[group.rank]))
        if takers := [r for r, giver in enumerate(givers) if giver == group.rank != r]:
            try:
                data = bytes(Packed(own))
            except Exception as error:
                raise JobError(f"with a sharded model a batch must pickle: {error}") from None
            for taker in takers:
                group.send(data, taker)
        return own
