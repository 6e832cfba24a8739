"""This module is the command `tenure list`, which sets the runs side by side in one table."""

import json
import math
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from tenure.cli.options import AsJson
from tenure.cli.show import GAP, aligned
from tenure.job.errors import JobError
from tenure.supervisor.client import Client, RequestFailed
from tenure.supervisor.records import arguments
from tenure.supervisor.records.console import number, printable
from tenure.supervisor.records.finding import known_runs
from tenure.supervisor.records.folder import DEFAULT_PARENT, RunFolder
from tenure.supervisor.records.last_status import last_status
from tenure.supervisor.records.masking import masked

_ANSWER_S = 5
_CELL_WIDTH = 20
_MOST_LEFT_OUT = 6
_EVALUATION_WORDS = ("eval", "val", "test")

Listed = dict[str, Any]
"""One run, as `tenure list --json` prints it."""


class _Column(NamedTuple):
    title: str
    cells: list[str]


def list_runs(
    run_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="List the runs in this folder, and no others."),
    ] = None,
    wide: Annotated[
        bool, typer.Option("--wide", help="Show every column in full, however wide the table gets.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List your runs, with their latest metrics and the arguments in which they differ.

    These are the runs under `./runs`, and your live ones anywhere on this machine. An argument that
    a run was not given is shown as `default`. A fork has the run and the step that it came from.
    """
    folders = known_runs() if run_dir is None else _runs_in(run_dir)
    runs = [listed for folder in folders if (listed := _describe(folder))]
    if as_json:
        print(json.dumps(runs, indent=2))
    elif runs:
        print(
            "\n".join(listing_lines(runs, math.inf if wide else shutil.get_terminal_size().columns))
        )
    else:
        where = f"in {run_dir}" if run_dir else "under ./runs, and none is live"
        print(printable(f"no runs {where}; start one with `tenure run train.py`"))


def _runs_in(directory: Path) -> list[RunFolder]:
    """The directory may be a run's folder, or a folder of them."""
    locks = [*directory.glob("lock"), *sorted(directory.glob("*/lock"))]
    return [RunFolder(lock.parent) for lock in locks]


def _describe(folder: RunFolder) -> Listed | None:
    """Returns None if no run has begun in the folder."""
    try:
        now = Client(folder).status(timeout=_ANSWER_S)
    except RequestFailed:
        return None
    except (TimeoutError, JobError):  # It is suspended, or another user's.
        if (recorded := last_status(folder)) is None:
            return None
        now = recorded | {"state": "unreachable"}
    record = folder.recorded()
    had = record.get("settings", {}).get("arguments") or [[]]
    origin = record.get("fork")
    return {
        "name": folder.name,
        **{key: now[key] for key in ("state", "step", "total_steps", "job", "ranks")},
        "dir": str(folder.path),  # It may have been moved since it recorded its status.
        "args": masked(now.get("args", had[-1])),
        "held_gpus": now.get("held_gpus", []) if now["live"] else [],
        "logged": now.get("logged", {}),
        "fork": origin and {key: origin.get(key) for key in ("name", "path", "step")},
    }


def listing_lines(runs: list[Listed], width: float) -> Iterator[str]:
    """Yields the table, with as many columns as fit the width, and then which are left out."""
    folders = {run["dir"] for run in runs}
    # Each further host of a run has a folder inside the first one's.
    runs = [run for run in runs if os.path.dirname(run["dir"]) not in folders or _is_own(run)]
    first = [_names(runs), _Column("STATE", [run["state"] for run in runs]), _steps(runs)]
    if any(run["held_gpus"] for run in runs):
        first.append(_Column("GPUS", [",".join(map(str, r["held_gpus"])) or "-" for r in runs]))
    metrics, origins, settings = _metrics(runs), _origins(runs), _settings(runs)
    by_importance = [
        *metrics[:1],
        *origins,
        *settings[:2],
        *metrics[1:2],
        *settings[2:],
        *metrics[2:],
    ]
    room = width - sum(map(_width, first)) - len(GAP) * (len(first) - 1)
    kept: dict[int, _Column] = {}
    for column in by_importance:
        short = column if math.isinf(width) else _shortened(column)
        if _width(short) + len(GAP) <= room:
            kept[id(column)] = short
            room -= _width(short) + len(GAP)
    shown = first + [kept[id(each)] for each in (*metrics, *settings, *origins) if id(each) in kept]
    texts = [list(map(_one_line, (column.title, *column.cells))) for column in shown]
    yield from aligned(zip(*texts, strict=True))
    if left_out := [_one_line(each.title) for each in by_importance if id(each) not in kept]:
        titles = ", ".join(left_out[:_MOST_LEFT_OUT])
        if len(left_out) > _MOST_LEFT_OUT:
            titles += f" and {len(left_out) - _MOST_LEFT_OUT} more"
        yield f"\n--wide also shows {titles}"


def _is_own(run: Listed) -> bool:
    return bool(run["name"] == os.path.basename(run["dir"]))


def _names(runs: list[Listed]) -> _Column:
    """A run that its name would not find is shown by its folder, which commands take as well."""
    counts = Counter(run["name"] for run in runs)

    def word(run: Listed) -> str:
        is_here = Path(run["dir"]) == (DEFAULT_PARENT / run["name"]).resolve()
        return str(run["name"] if is_here or counts[run["name"]] == 1 else run["dir"])

    return _Column("NAME", list(map(word, runs)))


def _steps(runs: list[Listed]) -> _Column:
    def cell(step: int, total: int | None) -> str:
        return str(step) if total in (None, step) else f"{step}/{total}"

    return _Column("STEP", [cell(run["step"], run["total_steps"]) for run in runs])


def _metrics(runs: list[Listed]) -> list[_Column]:
    """Returns a column for each logged name: the loss, then the evaluations', then the rest."""
    counts = Counter(name for run in runs for name in run["logged"])

    def order(name: str) -> tuple[bool, bool, bool, int]:
        is_evaluations = name.lower().startswith(_EVALUATION_WORDS)
        return name != "loss", not is_evaluations, "loss" not in name.lower(), -counts[name]

    return [
        _Column(name, [number(r["logged"][name]) if name in r["logged"] else "-" for r in runs])
        for name in sorted(counts, key=order)
    ]


def _origins(runs: list[Listed]) -> list[_Column]:
    forks = [run["fork"] for run in runs]
    cells = [f"{fork['name']}@{fork['step']}" if fork else "-" for fork in forks]
    return [_Column("FORK OF", cells)] if any(forks) else []


def _settings(runs: list[Listed]) -> list[_Column]:
    """Returns a column for each thing in which the runs differ.

    Arguments are compared only among the runs of one file, since another has other options.
    """
    files = [os.path.basename(run["job"]) for run in runs]
    columns: dict[str, _Column] = {}
    for file in dict.fromkeys(files):
        places = [place for place, each in enumerate(files) if each == file]
        lists = [runs[place]["args"] for place in places]
        titles = {each.name: _title(each) for args in lists for each in arguments.parse(args)}
        for name, values in arguments.differences(lists).items():
            column = columns.setdefault(name, _Column(titles[name], ["-"] * len(runs)))
            for place, value in zip(places, values, strict=True):
                column.cells[place] = arguments.UNSET if value is None else value or "''"
    found = list(columns.values())
    if len({run["ranks"] for run in runs} - {None}) > 1:
        found.append(_Column("RANKS", [str(run["ranks"] or "-") for run in runs]))
    if len(set(files)) > 1:
        found.append(_Column("FILE", files))
    return found


def _title(argument: arguments.Argument) -> str:
    if argument.form is arguments.Form.POSITIONAL:
        return f"ARG {argument.name.lstrip('#')}"
    is_override = argument.form is arguments.Form.OVERRIDE
    return f"{argument.spelling.lstrip('+~')}=" if is_override else argument.spelling


def _shortened(column: _Column) -> _Column:
    """Cuts long cells so that they still differ: first the beginning that they share."""
    long = [cell for cell in set(column.cells) if len(cell) > _CELL_WIDTH]
    shared = len(os.path.commonprefix(long))  # noqa: RUF071  (These are texts, and not paths.)

    def cut(cell: str) -> str:
        if len(cell) <= _CELL_WIDTH:
            return cell
        if len(cell) - shared < _CELL_WIDTH:
            return f"…{cell[1 - _CELL_WIDTH :]}"
        rest, half = (f"…{cell[shared:]}" if shared else cell), _CELL_WIDTH // 2
        return f"{rest[: half - 1]}…{rest[-half:]}"

    return _Column(column.title, list(map(cut, column.cells)))


def _width(column: _Column) -> int:
    return max(len(_one_line(text)) for text in (column.title, *column.cells))


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))
