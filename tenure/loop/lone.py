"""This module gives a lone rank a process group, but only when something asks torch for one.

Most jobs with one rank expect no group, while `fully_shard` and ZeRO cannot do without.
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
    """Patches torch so that a group of one rank is formed in memory on first use.

    A job that sets `MASTER_ADDR` is forming a group of its own, and gets torch's usual behaviour.
    """
    by_environment = _rendezvous_handlers["env"]
    default_group = distributed_c10d._get_default_group

    def meet(url: str, **options: Any) -> Iterator[Any]:
        if "MASTER_ADDR" in os.environ:
            return by_environment(url, **options)
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        return iter([(c10d.HashStore(), 0, 1)])  # The store, the rank and the number of ranks.

    def made_group() -> Any:
        if not dist.is_initialized() and "MASTER_ADDR" not in os.environ:
            dist.init_process_group()
        return default_group()

    _rendezvous_handlers["env"] = meet
    distributed_c10d._get_default_group = made_group
    # ZeRO's constructor reads the default group before it calls anything that is patched above.
    if module := sys.modules.get("torch.distributed.optim"):
        construct = module.ZeroRedundancyOptimizer.__init__

        @functools.wraps(construct)
        def with_group(*arguments: Any, **options: Any) -> None:
            made_group()
            construct(*arguments, **options)

        module.ZeroRedundancyOptimizer.__init__ = with_group
