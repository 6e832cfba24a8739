"""This module finds the kept objects' state in a `--from` file that other code has written.

People save a bare state dict, or a dict with keys such as `state_dict`, `model_state_dict` and
`optimizer_states`. An entry that has a kept object's own name is taken to be that object's. Any
other is matched by what it holds, and only where that leaves no doubt.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tenure.job.errors import JobError
from tenure.state.objects import called, parameters_of, state_of, uncompiled
from tenure.state.pieces import TensorPiece
from tenure.state.restoration import Restoration

_USUAL_NAMES = (
    "state_dict",
    "model_state_dict",
    "model",
    "model_state",
    "net",
    "module",
    "weights",
)


def match_states(states: dict[str, Any], objects: Mapping[str, Any]) -> None:
    """Renames the file's entries, in place, after the kept objects that they belong to."""
    if len(states) == 1 and not states.keys() & objects.keys():
        (inside,) = states.values()  # Torch's recipes put everything under "app".
        if isinstance(inside, dict) and inside.keys() & objects.keys() and not _is_weights(inside):
            states.clear()
            states.update(inside)
    if _is_weights(states) and not states.keys() <= objects.keys():
        bare = dict(states)
        states.clear()
        states["state_dict"] = bare
    entries = dict(_entries(states))
    found: dict[str, Any] = {}
    taken = {name for name in objects if states.get(name) is not None}
    used = set(taken)
    for name, value in objects.items():
        own = states.get(name)
        if own is not None:
            fitted = _fitted(value, own) if isinstance(value, torch.nn.Module) else None
            found[name] = own if fitted is None else fitted
            continue
        # Several modules may start from the same weights, as an average of the model does.
        is_module = isinstance(value, torch.nn.Module)
        free = (key for key in entries if is_module or key not in used)
        fitting = {key: each for key in free if (each := _fitted(value, entries[key])) is not None}
        if key := _choose(name, [k for k in fitting if k not in taken] or list(fitting)):
            found[name] = fitting[key]
            used.add(key)
    for key in used:
        states.pop(key, None)
        states.pop(key.partition("[")[0], None)
    states.update(found)


def check_model_is_there(
    objects: Mapping[str, Any], states: Mapping[str, Any], done: Restoration
) -> None:
    """Raises `JobError` if a module that should have got weights from the file has got none.

    A run must not go on with untrained weights while its user believes that they were loaded. A
    module may be missing only if another was loaded, the file has no weights left over, and no
    restored optimizer trains it.
    """
    modules = {
        name: set(map(id, value.parameters()))
        for name, value in objects.items()
        if isinstance(value, torch.nn.Module) and any(True for _ in value.parameters())
    }
    loaded = {key for name in done.restored for key in modules.get(name, ())}
    missing = [name for name in done.missing if modules.get(name, loaded) - loaded]
    optimizers = (objects[name] for name in done.restored if isinstance(objects[name], Optimizer))
    trained = {id(parameter) for each in optimizers for parameter in parameters_of(each)}
    has_other_weights = any(_is_weights(states[name]) for name in done.unused)
    for name in missing:
        if not loaded or has_other_weights or modules[name] & trained:
            wanted = list(state_of(objects[name]))[:3]
            weights = (states[key] for key in done.unused if _is_weights(states[key]))
            raise JobError(
                f"the checkpoint has no weights that fit {called(name)}, whose first keys are "
                f"{wanted}; its own first keys are {list(next(weights, states))[:5]}. Save them "
                f"as {{{name!r}: state_dict}}, or load them yourself before the loop"
            )
    if done.missing and not done.restored:
        raise JobError(
            f"the checkpoint has none of the names {done.missing}; its first keys are "
            f"{done.unused[:5]}. Save the state dicts under those names, or load them yourself "
            "before the loop"
        )


def _entries(states: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """Yields the mappings that could be an object's state, also from lists such as Lightning's."""
    for key, value in states.items():
        if isinstance(value, Mapping):
            yield str(key), value
        elif isinstance(value, list | tuple):
            yield from ((f"{key}[{at}]", v) for at, v in enumerate(value) if isinstance(v, Mapping))


def _is_weights(value: Any) -> bool:
    """Says whether a value looks like a module's state dict."""
    if not (isinstance(value, Mapping) and value and all(type(key) is str for key in value)):
        return False
    tensors = (item for key, item in value.items() if not key.endswith("_extra_state"))
    return all(isinstance(item, torch.Tensor | TensorPiece) for item in tensors)


def _fitted(value: Any, state: Any) -> Any:
    """Returns the entry as this object would load it, or None if it is not such an object's."""
    if isinstance(value, torch.nn.Module):
        return _fitted_weights(value, state) if _is_weights(state) else None
    if isinstance(value, Optimizer):
        groups = state.get("param_groups") if "state" in state else None
        sizes = [len(each["params"]) for each in value.param_groups]
        is_alike = isinstance(groups, list) and [len(g.get("params", ())) for g in groups] == sizes
        return state if is_alike else None
    if isinstance(value, LRScheduler):
        return state if "last_epoch" in state else None
    own = state_of(value)
    return state if isinstance(own, Mapping) and own and own.keys() == state.keys() else None


def _fitted_weights(module: torch.nn.Module, saved: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns the weights under the module's own keys, or None unless they fit in just one way.

    A wrapper, such as DDP or a LightningModule, may have put its own name before every key.
    """
    live = {uncompiled(key): item for key, item in module.state_dict(keep_vars=True).items()}
    saved = {uncompiled(key): item for key, item in saved.items()}
    # Whatever comes before one of the module's first keys may be the prefix.
    ends = (key.removesuffix(own) for key in saved for own in list(live)[:2] if key.endswith(own))
    fitting = []
    for prefix in sorted({end for end in ends if end[-1:] in ("", ".")}, key=len):
        given = {key.removeprefix(prefix): v for key, v in saved.items() if key.startswith(prefix)}
        # A safetensors file has each tied weight only once.
        by_tensor = {id(live[key]): item for key, item in given.items() if key in live}
        if given.keys() <= live.keys() and all(id(item) in by_tensor for item in live.values()):
            fitting.append({key: given.get(key, by_tensor[id(live[key])]) for key in live})
    return fitting[0] if len(fitting) == 1 else None


def _choose(name: str, keys: list[str]) -> str | None:
    """Picks the kept object's entry among those that fit it, or raises `JobError` if in doubt.

    It prefers a key that contains the kept name, then a usual name, then the first of a list.
    """
    named = [key for key in keys if name.lower() in key.lower()]
    usual = [key for key in keys if key in _USUAL_NAMES]
    listed = keys[:1] if len({key.partition("[")[0] for key in keys}) == 1 else []
    for chosen in (keys, [key for key in named if key in usual], named, usual, listed):
        if len(chosen) == 1:
            return chosen[0]
    if keys:
        raise JobError(
            f"the checkpoint's {' and '.join(keys)} would each fit {called(name)}; save the one "
            f"that is meant under the key {name!r}"
        )
    return None
