"""This module knows the kinds of object that `run.keep` takes, and gets and loads their state.

They are modules, optimizers, tensors, random generators, and anything else that has `state_dict`
and `load_state_dict`. A module's state is saved without the prefixes of `torch.compile` and
DistributedDataParallel, so that a job can add or drop those wrappers and still continue.
"""

import copy
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from tenure.data.generators import GENERATORS, get_state, set_state
from tenure.job import wording
from tenure.job.errors import JobError
from tenure.state import quantized, zero

# The kinds of sharding that cannot be kept, by class name, each with what to use instead.
_REFUSED = {
    "FullyShardedDataParallel": "use fully_shard, from torch.distributed.fsdp",
    "ShardedTensor": "use DTensors, as fully_shard makes them",
    "DeepSpeedEngine": "use fully_shard or ZeroRedundancyOptimizer",
    "DeepSpeedOptimizer": "use fully_shard or ZeroRedundancyOptimizer",
    "ShardedDataParallel": "use fully_shard or ZeroRedundancyOptimizer",
    "OSS": "use ZeroRedundancyOptimizer",
}


def unwrap(value: Any) -> Any:
    """Returns the module inside the wrappers of `torch.compile` and DistributedDataParallel."""
    while isinstance(value, torch.nn.Module):
        if isinstance(value, DistributedDataParallel):
            value = value.module
        elif "_orig_mod" in value._modules:
            value = value._modules["_orig_mod"]
        else:
            break
    return value


def uncompiled(key: str) -> str:
    """Returns the key that an entry of a state dict would have without `torch.compile`."""
    return key.replace("_orig_mod.", "")


def modules_of(root: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """Yields each submodule but the wrappers, with the prefix of its keys in the saved state."""
    for path, module in root.named_modules():
        if unwrap(module) is module:
            yield uncompiled(f"{path}.") if path else "", module


def persistent_buffers(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the module's own saved buffers. Any other is a cache, which may differ by rank."""
    for name, buffer in module._buffers.items():
        kept = name not in module._non_persistent_buffers_set
        if kept and buffer is not None and not torch.nn.parameter.is_lazy(buffer):
            yield name, buffer


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def has_state(value: object) -> bool:
    pair = hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")
    return pair or isinstance(value, GENERATORS)


def called(name: str) -> str:
    """Returns what a message calls the object of this name. A script has no `run.keep`."""
    return wording.pick(job=f"the kept {name}", script=f"the script's {name}")


def check_keepable(name: str, value: Any) -> None:
    """Raises `JobError`, with what to do instead, if `run.keep` cannot keep this value."""
    methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    if not (methods or isinstance(value, (torch.Tensor, *GENERATORS))):
        raise JobError(
            f"run.keep cannot keep {name}, a {type(value).__name__}: it takes objects with "
            "state_dict and load_state_dict, tensors and random generators. Put plain values "
            "in run.state"
        )
    for part in _one_part_of_each_type(value):
        refuse_unknown_sharding(name, part)
    if zero.is_zero(value) and value._overlap_with_ddp:
        raise JobError(f"Tenure cannot save {name}, which has overlap_with_ddp; leave that out")


def _one_part_of_each_type(value: Any) -> list[Any]:
    """Samples the value and what it is made of, for checks that go only by type."""
    parts = [value, getattr(value, "optimizer", None)]
    if isinstance(value, torch.nn.Module):
        parts += [*value.modules(), *value.parameters(), *value.buffers()]
    elif isinstance(value, Optimizer):
        parts += parameters_of(value)
    return list({type(part): part for part in parts}.values())


def refuse_unknown_sharding(owner: str, value: object) -> None:
    for kind in (kind.__name__ for kind in type(value).__mro__):
        if kind in _REFUSED:
            raise JobError(
                f"{owner} has sharded state that Tenure cannot save ({kind}); {_REFUSED[kind]}"
            )


def is_sharded(value: Any) -> bool:
    """Says whether a kept object's state is spread over the ranks, so that each must save."""
    parts = _one_part_of_each_type(value)
    return any(isinstance(part, DTensor) or zero.is_zero(part) or is_fsdp(part) for part in parts)


def add_fsdp_hooks(module: Any) -> None:
    """Has FSDP add the hooks now that it would add in its first forward pass.

    They hold FSDP's own objects, which are not state, so a restore could not make them.
    """
    state = module._get_fsdp_state()
    for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
        if group:
            group._register_state_dict_hooks()


def is_fsdp(value: object) -> bool:
    return any(kind.__name__ == "FSDPModule" for kind in type(value).__mro__)


def state_of(value: Any) -> Any:
    """Returns a kept object's state. Its tensors are the live ones, not copies."""
    if isinstance(value, torch.Tensor):
        return value.detach()
    if isinstance(value, GENERATORS):
        return get_state(value)
    state = zero.state_of(value) if zero.is_zero(value) else value.state_dict()
    if isinstance(value, torch.nn.Module) and any("_orig_mod." in key for key in state):
        return OrderedDict((uncompiled(key), item) for key, item in state.items())
    # An object that is its own state would be saved as a mere reference to itself.
    return copy.copy(state) if state is value else state


def load(name: str, value: Any, state: Any, check_shapes: bool) -> None:
    """Loads a state into a kept object, which may hold on to any part of that state."""
    match value:
        case torch.Tensor():
            _check_shape(name, state, value)
            value.detach().copy_(state)
        case torch.nn.Module():
            fresh = value.state_dict()
            fitted = fit_keys(state, fresh)
            for key, item in fitted.items():
                if check_shapes and not key.endswith("_extra_state"):
                    _check_shape(f"{name}.{key}", item, fresh.get(key))
            quantized.load_scales(value, fitted)
            value.load_state_dict(fitted)
        case Optimizer() if zero.is_zero(value):
            _load_optimizer(zero.inner(value), zero.for_inner(value, state))
        case Optimizer():
            _load_optimizer(value, state)
        case _ if isinstance(value, GENERATORS):
            set_state(value, state)
        case _:
            value.load_state_dict(state)


def fit_keys(saved: Any, fresh: Any) -> Any:
    """Returns a module's saved state under the keys of its `fresh` one, wrapped or not."""
    names = {uncompiled(key): key for key in fresh}
    fitted: Any = OrderedDict()
    fitted._metadata = getattr(fresh, "_metadata", None)
    for key, item in saved.items():
        key = uncompiled(key)
        fitted[names.get(key) or names.get(key.removeprefix("module.")) or key] = item
    return fitted


def is_like(live: object, saved: Any) -> bool:
    """Says whether `live` is a tensor of the dtype and shape that `saved` has."""
    if not isinstance(live, torch.Tensor) or torch.nn.parameter.is_lazy(live):
        return False
    return bool(live.dtype == getattr(saved, "dtype", None) and live.shape == saved.shape)


def _check_shape(name: str, saved: object, now: object) -> None:
    if not (isinstance(saved, torch.Tensor) and isinstance(now, torch.Tensor)):
        return
    if not any(map(torch.nn.parameter.is_lazy, (saved, now))) and saved.shape != now.shape:
        raise JobError(
            f"a saved tensor's shape cannot change: {name} was {tuple(saved.shape)}, and is now "
            f"{tuple(now.shape)}; undo that change, or start a new run with another --name"
        )


def _load_optimizer(optimizer: Optimizer, state: Any) -> None:
    """Loads an optimizer's state into the groups and tensors that it already has.

    Torch's own loading replaces them, but the loop or a CUDA graph may still hold the old ones.
    """
    groups, states = list(optimizer.param_groups), dict(optimizer.state)
    optimizer.load_state_dict(state)
    filled: set[int] = set()
    for at, (held, loaded) in enumerate(zip(groups, optimizer.param_groups, strict=False)):
        optimizer.param_groups[at] = _refill(held, loaded, filled)
    numbers = (number for group in state["param_groups"] for number in group["params"])
    for number, parameter in zip(numbers, parameters_of(optimizer), strict=True):
        if parameter not in optimizer.state:
            continue
        loaded = optimizer.state[parameter]
        # Torch cast the state to the parameter's dtype, which loses bits if it was a wider one.
        for key, saved in state["state"].get(number, {}).items():
            cast = loaded.get(key)
            if torch.is_tensor(saved) and torch.is_tensor(cast) and saved.dtype != cast.dtype:
                loaded[key] = saved.to(cast.device)
        optimizer.state[parameter] = _refill(states.get(parameter, loaded), loaded, filled)


def _refill(held: dict[str, Any], loaded: dict[str, Any], filled: set[int]) -> dict[str, Any]:
    """Gives `held` the contents of `loaded`, copying into its tensors where they fit.

    `filled` has the tensors that were copied into already. One that several groups share is not
    overwritten with a second value.
    """
    if held is loaded:
        return held
    for key, value in loaded.items():
        if is_like(tensor := held.get(key), value) and tensor is not None:
            if id(tensor) not in filled or torch.equal(tensor, value.to(tensor.device)):
                tensor.detach().copy_(value.detach())
                loaded[key] = tensor
            filled.add(id(tensor))
    held.clear()
    held.update(loaded)
    return held
