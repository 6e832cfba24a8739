"""This module makes all ranks do equally many forward passes, where the model needs that.

FSDP, tensor parallelism and SyncBatchNorm have collectives in their forward passes, so a rank that
made fewer passes would leave the others waiting. A rank that has no batch for a pass therefore
borrows another rank's, and what it computes from that does not count.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from tenure.data.packing import Packed, unpack_copy
from tenure.job.errors import JobError
from tenure.loop.group import Group
from tenure.state.objects import is_fsdp


class Lockstep:
    """Knows whether a job's modules need the ranks in lockstep, and lends batches if they do."""

    def __init__(self, group: Group, modules: Collection[torch.nn.Module]) -> None:
        self._group = group
        self.fsdp: list[Any] = list(filter(is_fsdp, modules))
        own: dict[int, Any] = {id(p): p for each in modules for p in each._parameters.values()}
        self.parameters: list[torch.Tensor] = [
            each for each in own.values() if isinstance(each, DTensor)
        ]
        """The sharded parameters. They are noted here, as FSDP swaps them while a module runs."""
        self._layers = [m for m in modules if isinstance(m, torch.nn.Linear | torch.nn.Embedding)]
        is_synced = any(isinstance(module, torch.nn.SyncBatchNorm) for module in modules)
        is_wanted = is_synced or self.fsdp or self.parameters or group.model_parallel > 1
        self.is_on = group.ranks > 1 and bool(is_wanted)

    def needs_model_parallel(self) -> bool:
        """Returns whether layers are split over ranks that are not given the same samples."""
        found = (p for layer in self._layers for p in layer.parameters() if isinstance(p, DTensor))
        splits = (sum(not each.is_replicate() for each in p.placements) for p in found)
        # FSDP accounts for one split of a parameter, and gathers that before it is used.
        is_split = max(splits, default=0) > (1 if self.fsdp else 0)
        return is_split and self._group.replicas == self._group.ranks > 1

    def reduce_each_backward(self) -> None:
        """Stops FSDP from holding gradients back, where a weighted pass could not rescale them."""
        for module in self.fsdp:
            module.set_requires_gradient_sync(True, recurse=False)

    def even_out(self, own: Any, has_batch: Sequence[bool]) -> Any:
        """Returns the batch for this rank's next pass: `own`, or a borrowed one if it has none.

        `has_batch` says which ranks have one of their own. All ranks must make the call.
        """
        group = self._group
        lenders = [self._lender_of(rank, has_batch) for rank in range(group.ranks)]
        if not has_batch[group.rank]:
            return unpack_copy(group.receive(lenders[group.rank]))
        borrowers = [
            rank
            for rank, lender in enumerate(lenders)
            if lender == group.rank and rank != group.rank
        ]
        if borrowers:
            try:
                data = bytes(Packed(own))
            except Exception as error:
                raise JobError(f"with a sharded model a batch must pickle: {error}") from None
            for borrower in borrowers:
                group.send(data, borrower)
        return own

    def _lender_of(self, rank: int, has_batch: Sequence[bool]) -> int:
        """Returns whose batch a rank uses. The ranks of one replica must use the same."""
        first_of_replica = rank - rank % self._group.model_parallel
        if has_batch[rank]:
            return rank
        return first_of_replica if has_batch[first_of_replica] else has_batch.index(True)
