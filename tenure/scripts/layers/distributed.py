"""This layer lets a script form torch's process groups, and refuses what cannot be kept in them.

`init_process_group` meets in Tenure's store, whichever address or file the script names. So no port
is opened, a restart does not find the last attempt's keys, and standbys do not meet the live ranks.
"""

import functools
import itertools
import os
import sys
import time
from types import ModuleType
from typing import Any

import torch._C._distributed_c10d as c10d
import wrapt
from torch.distributed.algorithms.join import Join

from tenure.actors.hosts.protocol import StoreAddress
from tenure.loop.group import PrivateGroup
from tenure.scripts import moments

_REFUSED = {
    "deepspeed.runtime.engine": ("DeepSpeedEngine", "DeepSpeed"),
    "torch.distributed.fsdp.fully_sharded_data_parallel": ("FullyShardedDataParallel", "FSDP 1"),
}
_SHORT_WAIT_S = 0.01
_CURE = (
    "use FSDP2, which is `fully_shard` in torch, `fsdp_version: 2` in Accelerate and Trainer, and "
    "`ModelParallelStrategy` in Lightning"
)


def install() -> None:
    for module, (name, title) in _REFUSED.items():
        wrapt.register_post_import_hook(functools.partial(_refuse_class, name, title), module)


def _refuse_class(name: str, title: str, module: ModuleType) -> None:
    def refuse(construct: Any, _: Any, arguments: Any, options: Any) -> Any:
        if stage := moments.stage():
            stage.refuse(f"`tenure run` cannot save the sharded state of {title}; {_CURE}")
        return construct(*arguments, **options)

    wrapt.wrap_function_wrapper(module, f"{name}.__init__", refuse)


def route_through(group: PrivateGroup) -> None:
    """Makes this process's rendezvous by `env://`, `tcp://` and `file://` use the group's store."""
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
    over_network, in_file = rendezvous._create_c10d_store, rendezvous.FileStore
    meetings, own_id = itertools.count(), os.getpid()

    def store_of(ranks: int) -> c10d.Store:
        if ranks == 1:
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(name, "lo")
            return c10d.HashStore()
        if ranks != group.ranks and (stage := moments.stage()):
            stage.refuse(
                f"the script forms a process group of {ranks} ranks, but the run has "
                f"{group.ranks}; pass --ranks {ranks}, and have it read its rank from RANK"
            )
        return group.store_for(f"meeting-{next(meetings)}")

    def meet(host: str, port: int, rank: int, world_size: int, *others: Any, **named: Any) -> Any:
        if os.getpid() != own_id:
            return over_network(host, port, rank, world_size, *others, **named)
        return store_of(world_size)

    def meet_in_file(path: str, world_size: int) -> Any:
        return store_of(world_size) if os.getpid() == own_id else in_file(path, world_size)

    rendezvous._create_c10d_store, rendezvous.FileStore = meet, meet_in_file
    _refuse_uneven_joins(group)


def _refuse_uneven_joins(group: PrivateGroup) -> None:
    """Ends the run if a rank leaves a `Join` in which another takes one more step.

    The ranks commit each step together, so the other would wait for it for ever. The rank that has
    left is in `Join`'s own collectives by then, so it only leaves a mark in the store.
    """
    store, numbers = group.store_for("joins"), itertools.count()
    open_joins: list[str] = []

    def enter(real: Any, join: Any, arguments: Any, options: Any) -> Any:
        if join._enable:
            open_joins.append(str(next(numbers)))
        return real(*arguments, **options)

    def leave(real: Any, join: Any, arguments: Any, options: Any) -> Any:
        if join._enable and open_joins and (key := open_joins.pop()) and arguments[0] is None:
            store.set(key, "")
        return real(*arguments, **options)

    def look_for_mark(seconds: float) -> None:
        time.sleep(seconds)
        if seconds > _SHORT_WAIT_S and store.check(open_joins[-1:]) and (stage := moments.stage()):
            stage.refuse(
                "the ranks take different numbers of steps under `Join`, but Tenure needs all "
                "ranks to take each step; give them equally many batches, as `DistributedSampler` "
                "does"
            )

    def meet_at_boundary() -> None:
        if open_joins:
            group.exchange([0], look_for_mark)

    if group.ranks > 1:
        wrapt.wrap_function_wrapper(Join, "__enter__", enter)
        wrapt.wrap_function_wrapper(Join, "__exit__", leave)
        moments.step_ending.insert(0, meet_at_boundary)


def torchruns_variables(group: PrivateGroup, own_ranks: range) -> dict[str, str]:
    """Returns what torchrun would add to this rank's environment."""
    on_host, meeting = len(own_ranks), group.rendezvous
    defaults = {
        # The ranks meet in Tenure's store, so nothing listens here unless the script sees to it.
        "MASTER_ADDR": meeting.address if isinstance(meeting, StoreAddress) else "localhost",
        "MASTER_PORT": "29500",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
    }
    numbers = {
        "RANK": group.rank,
        "LOCAL_RANK": own_ranks.index(group.rank),
        "WORLD_SIZE": group.ranks,
        "LOCAL_WORLD_SIZE": on_host,
        "GROUP_RANK": own_ranks.start // on_host,
        "GROUP_WORLD_SIZE": group.ranks // on_host,
        "ROLE_RANK": group.rank,
        "ROLE_WORLD_SIZE": group.ranks,
        # A script must not learn of restarts, or it would load a checkpoint of its own.
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    return {
        **{name: os.environ.get(name, value) for name, value in defaults.items()},
        **{name: str(number) for name, number in numbers.items()},
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }
