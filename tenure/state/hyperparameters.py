"""This module lets edited optimizer and scheduler settings win over the restored ones.

Restoring a state dict puts back its hyperparameters too. So a snapshot also records them as the
code constructed them, and whichever the new code constructs differently is taken from the new code.
"""

import bisect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from tenure.job import wording
from tenure.job.errors import JobError
from tenure.state import zero
from tenure.state.objects import called

# These follow from a scheduler's progress, or from settings that are compared in their own right.
_NOT_SETTINGS = {"params", "param_names", "last_epoch", "_step_count", "_last_lr"}
# Each of their rates comes from the one before, so after an edit they would miss the new curve.
_RECURSIVE = (
    *(lr_scheduler.CosineAnnealingLR, lr_scheduler.PolynomialLR),
    *(lr_scheduler.LinearLR, lr_scheduler.ConstantLR),
)

Path = tuple[Any, ...]


def as_constructed(kept: Any) -> dict[Path, Any] | None:
    """The plain settings of an optimizer or a scheduler, by their path in its state dict."""
    settings: dict[Path, Any] = {(): type(zero.inner(kept)).__name__}
    if isinstance(kept, Optimizer):
        settings.update(_flatten(("param_groups",), kept.param_groups))
        # Under a scheduler `lr` is only where the schedule starts, and `initial_lr` is the setting.
        scheduled = {(*path[:-1], "lr") for path in settings if "initial_lr" in path}
        return {path: value for path, value in settings.items() if path not in scheduled}
    # Not every library's schedulers derive from torch's.
    drives_one = isinstance(getattr(kept, "optimizer", None), Optimizer)
    if drives_one and not hasattr(kept, "param_groups") and type(kept.state_dict()) is dict:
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
        rename = wording.pick(job="keep it under another name", script="rename its variable")
        raise JobError(
            f"{called(name)} was {before[()]} and is now {now[()]}; {rename} to start it afresh"
        )
    changes = [f"{name}: {before[()]} → {now[()]}"] if before[()] != now[()] else []
    for path, value in now.items():
        rate = {"initial_lr": "lr", "lr": "initial_lr"}.get(path[-1]) if path else None
        old = before.get(path, before.get((*path[:-1], rate)))  # A scheduler came or went.
        if not path or (path in before and old == value):
            continue
        target, source = _at(saved, path[:-1]), _at(fresh, path[:-1])
        if target is None or (isinstance(target, list) and path[-1] >= len(target)):
            continue
        if path[-1] == "initial_lr":  # Stay at the same point of the schedule, on the new base.
            scheduled = old and path in before  # A scheduler that is new starts at its own start.
            target["lr"] = target["lr"] * (value / old) if scheduled else source["lr"]
        target[path[-1]] = source[path[-1]]
        if old != value:
            changes.append(f"{_label(name, path, fresh)}: {old} → {value}")
    return changes


def realign(name: str, scheduler: LRScheduler, edited: bool, alone: bool) -> list[str]:
    """Puts the optimizer on the curve that the new code gives a restored scheduler.

    If the scheduler is not `alone` in setting the rates, its curve does not say what they are.
    """
    active: Any = scheduler
    while isinstance(active, lr_scheduler.SequentialLR):
        active = active._schedulers[bisect.bisect_right(active._milestones, active.last_epoch)]
    groups, rates, changes = scheduler.optimizer.param_groups, None, []
    if alone and edited and type(active) in _RECURSIVE:
        rates = active._get_closed_form_lr()
    elif alone and edited and type(active) in (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR):
        active._get_lr_called_within_step = True  # Or torch warns of a call from outside.
        rates = active.get_lr()
        active._get_lr_called_within_step = False
    elif alone and type(active) is lr_scheduler.LambdaLR:
        # Its function is no part of its state, so an edit shows only in the rates that it gives.
        pairs = zip(active.base_lrs, active.lr_lambdas, strict=True)
        given = [base * factor(active.last_epoch) for base, factor in pairs]
        was, now = _plain(active._last_lr), _plain(given)
        if not all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(was, now, strict=True)):
            rates, changes = given, [f"{name} now gives {now}, not {was}"]
    for group, rate in zip(groups, rates, strict=True) if rates else ():
        group["lr"] = group["lr"].fill_(float(rate)) if torch.is_tensor(group["lr"]) else rate
    if edited or rates:
        scheduler._last_lr = active._last_lr = [group["lr"] for group in groups]
    return [] if edited else changes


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
