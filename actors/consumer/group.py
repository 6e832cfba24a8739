"""A rank's device and process group. With one rank there is no group, and nothing to agree on."""

import datetime
import os
from collections.abc import Iterable
from typing import Any

import torch
import torch._C._distributed_c10d as c10d
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..job import JobError
from ..runtime.descriptors import Descriptor

# The supervisor ends a group whose member is dead or hung, so torch's own limit would only misfire.
_TIMEOUT = datetime.timedelta(days=7)
_BROADCAST_BYTES = 1 << 26


class Group:
    def __init__(self, rank: int, ranks: int, cuda: bool, rendezvous: Descriptor | None) -> None:
        self.rank = rank
        self.ranks = ranks
        self.device = torch.device("cuda", rank) if cuda else torch.device("cpu")
        self.models: list[DistributedDataParallel] = []
        self._sharing_buffers: list[torch.nn.Module] = []
        self._rendezvous = rendezvous
        if cuda:
            torch.cuda.set_device(self.device)
            torch.cuda.init()
        if rendezvous is None:
            return
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        # A store in nameless memory: there is no port to guard, and no file to leave behind.
        store = c10d.FileStore(f"/proc/self/fd/{rendezvous.fileno()}", ranks)
        store.set_timeout(_TIMEOUT)
        dist.init_process_group(
            "nccl" if cuda else "gloo", store=store, rank=rank, world_size=ranks, timeout=_TIMEOUT
        )
        # Our own small agreements go through the CPU, so that they never wait for the GPU.
        self._control = dist.new_group(backend="gloo", timeout=_TIMEOUT) if cuda else None

    def parallel(self, model: torch.nn.Module, options: dict[str, Any]) -> torch.nn.Module:
        if self.ranks == 1:
            return model
        if options.get("static_graph"):
            raise JobError("run.parallel cannot use static_graph, which rules out microbatches")
        # Without this DDP regroups its buckets after its first step, and a restart changes bits.
        defaults: dict[str, Any] = {"find_unused_parameters": True}
        if self.device.type == "cuda":
            defaults["device_ids"] = [self.device.index]
        wrapped = DistributedDataParallel(model, **(defaults | options))
        # DDP would share buffers in some forward passes and not others, which ranks with unequal
        # numbers of microbatches or evaluation groups do not agree on. We do it once per step.
        if wrapped.broadcast_buffers:
            self._sharing_buffers.append(model)
        wrapped.broadcast_buffers = False
        self.models.append(wrapped)
        return wrapped

    def begin_step(self) -> None:
        self.broadcast(buffer for model in self._sharing_buffers for buffer in model.buffers())

    def begin_pass(self) -> None:
        for model in self.models:
            # A forward pass with no backward (a GAN's generator, in the other's pass) leaves DDP
            # armed, and it would then synchronise on the next pass's first microbatch.
            model.reducer._reset_state()

    def synchronise_gradients(self, wanted: bool) -> None:
        for model in self.models:
            model.require_backward_grad_sync = wanted

    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        """Gives every rank rank 0's values."""
        if self.ranks > 1 and (shared := [t for t in tensors if t.device == self.device]):
            c10d._broadcast_coalesced(
                dist.distributed_c10d._get_default_group(), shared, _BROADCAST_BYTES, 0
            )

    def sum(self, value: float) -> float:
        if self.ranks == 1:
            return value
        total = torch.tensor([value], dtype=torch.float64, device="cpu")
        dist.all_reduce(total, group=self._control)
        return total.item()

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.ranks
        if self.ranks > 1:
            dist.all_gather_object(values, value, group=self._control)
        return values
