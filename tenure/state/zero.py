"""This module saves and loads a `ZeroRedundancyOptimizer` one rank at a time.

Its own `state_dict` would gather all the state on one rank. Here each rank saves a plain
optimizer's state dict, which has state only for the parameters that the rank updates. Parameters
are numbered across all groups, as torch does, so any rank count can load the result.
"""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer


def is_zero(value: object) -> bool:
    """Recognises the optimizer by its class's name, since importing that class is slow."""
    return any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(value).__mro__)


def inner(optimizer: Any) -> Any:
    """Returns the optimizer that does this rank's updates."""
    return optimizer.optim if is_zero(optimizer) else optimizer


def own_numbers(optimizer: Optimizer) -> list[int]:
    """Returns the numbers of this rank's parameters, in the inner optimizer's order."""
    every = (p for group in optimizer.param_groups for p in group["params"])
    numbers = {id(parameter): number for number, parameter in enumerate(every)}
    return [numbers[id(p)] for group in inner(optimizer).param_groups for p in group["params"]]


def state_of(optimizer: Any) -> dict[str, Any]:
    """Returns the settings of all groups, and the state of this rank's parameters."""
    numbers, own = own_numbers(optimizer), optimizer.optim.state_dict()["state"]
    groups = Optimizer.state_dict(optimizer)["param_groups"]
    return {"state": {numbers[at]: state for at, state in own.items()}, "param_groups": groups}


def for_inner(optimizer: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """Gives the outer optimizer the saved settings, and returns what the inner one is to load."""
    groups = saved["param_groups"]
    if [len(g["params"]) for g in groups] != [len(g["params"]) for g in optimizer.param_groups]:
        raise ValueError("its parameter groups have other sizes")
    keys = [key for group in groups for key in group["params"]]
    wanted = [keys[number] for number in own_numbers(optimizer)]
    numbers = iter(wanted)
    own = []
    for group, outer, held in zip(
        groups, optimizer.param_groups, optimizer.optim.param_groups, strict=True
    ):
        settings = {k: value for k, value in group.items() if k not in ("params", "param_names")}
        outer.update(settings)
        own.append(settings | {"params": [next(numbers) for _ in held["params"]]})
    return {
        "state": {k: saved["state"][k] for k in wanted if k in saved["state"]},
        "param_groups": own,
    }


def lacking(objects: Mapping[str, Any], origin: Mapping[str, Any]) -> dict[str, set[int]]:
    """Returns, by kept name, the parameters that this rank updates and another rank had saved."""
    had = {name: numbers for name, numbers in origin.get("zero", {}).items() if name in objects}
    wanted = {name: set(own_numbers(objects[name])) - set(had[name]) for name in had}
    return {name: numbers for name, numbers in wanted.items() if numbers}
