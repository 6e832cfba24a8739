"""A process group for a lone rank, made only when something asks torch for one.

Most jobs with one rank expect none, while `fully_shard` and ZeRO cannot do without.
"""

import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch._C._distributed_c10d as c10d
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.rendezvous import _rendezvous_handlers


@functools.cache
def offer_group() -> None:
    by_environment, default_group = _rendezvous_handlers["env"], distributed_c10d._get_default_group

    def meet(url: str, **options: Any) -> Iterator[Any]:
        if "MASTER_ADDR" in os.environ:
            return by_environment(url, **options)
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        return iter([(c10d.HashStore(), 0, 1)])

    def made_group() -> Any:
        if not dist.is_initialized() and "MASTER_ADDR" not in os.environ:
            dist.init_process_group()
        return default_group()

    _rendezvous_handlers["env"], distributed_c10d._get_default_group = meet, made_group
    if module := sys.modules.get("torch.distributed.optim"):  # It reads the group before it asks.
        construct = module.ZeroRedundancyOptimizer.__init__

        @functools.wraps(construct)
        def with_group(*arguments: Any, **options: Any) -> None:
            made_group()
            construct(*arguments, **options)

        module.ZeroRedundancyOptimizer.__init__ = with_group
