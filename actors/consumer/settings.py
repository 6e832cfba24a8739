"""Lets edited optimizer and scheduler settings win over the restored ones.

Restoring a state dict puts back its hyperparameters too. So a snapshot also records them as the
code constructed them, and whichever the new code constructs differently is taken from the new code.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler

from ..job import JobError

# These follow from a scheduler's progress, or from settings that are compared in their own right.
_NOT_SETTINGS = {"params", "param_names", "last_epoch", "_step_count", "_last_lr"}

Path = tuple[Any, ...]


def as_constructed(kept: object) -> dict[Path, Any] | None:
    """The plain settings of an optimizer or a scheduler, by their path in its state dict."""
    settings: dict[Path, Any] = {(): type(kept).__name__}
    if isinstance(kept, Optimizer):
        settings.update(_flatten(("param_groups",), kept.param_groups))
        # Under a scheduler `lr` is only where the schedule starts, and `initial_lr` is the setting.
        scheduled = {(*path[:-1], "lr") for path in settings if "initial_lr" in path}
        return {path: value for path, value in settings.items() if path not in scheduled}
    if isinstance(kept, LRScheduler):
        return settings | dict(_flatten((), kept.state_dict()))
    return None


def _flatten(path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
    if type(value) is dict:
        for key, item in value.items():
            if key not in _NOT_SETTINGS:
                yield from _flatten((*path, key), item)
    elif isinstance(value, list) and any(type(item) is dict for item in value):
        for at, item in enumerate(value):
            yield from _flatten((*path, at), item)
    else:
        yield path, _plain(value)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    # Anything else may print its address, which differs between processes.
    return value if isinstance(value, int | float | str | None) else type(value).__name__


def prefer_edits(
    name: str, saved: Any, fresh: Any, before: dict[Path, Any], now: dict[Path, Any]
) -> list[str]:
    """Writes into the state dict `saved` what has been edited, and says what that was."""
    if "param_groups" in fresh and before[()] != now[()]:
        raise JobError(
            f"the kept {name} was {before[()]} and is now {now[()]}; keep it under another name "
            "to start it afresh"
        )
    changes = [f"{name}: {before[()]} → {now[()]}"] if before[()] != now[()] else []
    for path, value in now.items():
        old = before.get(path, before.get((*path[:-1], "lr")) if "initial_lr" in path else None)
        if not path or (path in before and old == value):
            continue
        target, source = _at(saved, path[:-1]), _at(fresh, path[:-1])
        if target is None or (isinstance(target, list) and path[-1] >= len(target)):
            continue
        if path[-1] == "initial_lr":  # Stay at the same point of the schedule, on the new base.
            target["lr"] = target["lr"] * (value / old) if old else source["lr"]
        target[path[-1]] = source[path[-1]]
        if old != value:
            changes.append(f"{_label(name, path, fresh)}: {old} → {value}")
    return changes


def realign(scheduler: LRScheduler, edited: bool) -> None:
    """Brings a restored scheduler and its optimizer's rates into line after an edit."""
    groups = scheduler.optimizer.param_groups
    if edited and isinstance(scheduler, CosineAnnealingLR):
        # Each of its rates comes from the one before, so it would never reach the new curve.
        for group, rate in zip(groups, scheduler._get_closed_form_lr(), strict=True):
            group["lr"] = torch.tensor(float(rate)) if torch.is_tensor(group["lr"]) else rate
    scheduler._last_lr = [group["lr"] for group in groups]


def _at(tree: Any, path: Path) -> Any:
    try:
        for key in path:
            tree = tree[key]
    except (LookupError, TypeError):
        return None
    return tree


def _label(name: str, path: Path, fresh: Any) -> str:
    if path[0] != "param_groups":
        return ".".join(map(str, (name, *path)))
    group = f" group {path[1]}" if len(fresh["param_groups"]) > 1 else ""
    return f"{name}{group} {'lr' if path[2] == 'initial_lr' else path[2]}"
