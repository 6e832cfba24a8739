"""This module chooses which of a run's curves come first, and lays other runs' over them.

It knows nothing of Textual, so the commands that print charts use it too.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tenure.supervisor.records.folder import RunFolder
from tenure.tui.chart import Points, Series

History = Mapping[str, Any]
"""This is what `Client.history` returns."""

_EVALUATION_WORDS = {"eval", "evaluation", "val", "valid", "validation", "test", "dev", "held"}
_BOOKKEEPING_WORDS = {"epoch", "epochs", "runtime", "second", "flos"}


def logged_curves(history: History) -> dict[str, Points]:
    """Returns the history's curves by name, in the order in which a user would look at them.

    The training loss is first, then the evaluation's loss and its other numbers, and then the rest
    as they were first logged. The points are the extremes, so that a spike keeps its height.
    """
    curves = history.get("extremes") or history.get("curves", {})
    # A loss that is logged far more rarely than another is an evaluation's, whatever its name.
    losses = [name for name in curves if "loss" in name.lower()]
    most = max((len(curves[name]) for name in losses), default=0)
    rare = [name for name in losses if 4 * len(curves[name]) < most]
    evaluated = [name for name in curves if _words(name) & _EVALUATION_WORDS]
    training = [name for name in curves if name not in (*rare, *evaluated)]
    training.sort(key=lambda name: (name != "loss", name not in losses, _is_bookkeeping(name)))
    first = [
        *training[:1],
        *sorted((name for name in evaluated if name in losses), key=len)[:1],
        *evaluated,
        *rare,
    ]
    names = dict.fromkeys([*first, *curves])
    return {name: curves[name] for name in sorted(names, key=_is_bookkeeping)}


def overlaid(name: str, histories: Mapping[str, History]) -> list[Series]:
    """Returns one curve of each run. The points are means, since noisy bands would hide others."""
    return [Series(run, each.get("curves", {}).get(name, ())) for run, each in histories.items()]


def curve_names(histories: Mapping[str, History]) -> list[str]:
    """Returns the first run's curves in their order, and then those that only other runs have."""
    return list(dict.fromkeys(name for each in histories.values() for name in logged_curves(each)))


def run_labels(folders: Sequence[Path]) -> list[str]:
    """Returns each run's name, or its whole path if another of them has the same name."""
    names = [RunFolder(path).name for path in folders]
    pairs = zip(names, folders, strict=True)
    return [name if names.count(name) == 1 else str(path) for name, path in pairs]


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.lower()))


def _is_bookkeeping(name: str) -> bool:
    """Trainers log such numbers of their own accord. Lightning's `val_loss_epoch` is not one."""
    last = re.findall("[a-z]+", name.lower())[-1:]
    is_by_epoch = last == ["epoch"] and len(_words(name) - {"train"}) > 1
    return bool(_BOOKKEEPING_WORDS.intersection(last)) and not is_by_epoch
