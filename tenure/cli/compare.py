"""This module is the command `tenure compare`, which sets runs side by side.

It only reads the runs' folders, so they may be live, and it imports no torch.
"""

import difflib
import json
import shutil
from collections.abc import Iterator
from typing import Annotated, Any

import attrs
import typer
from rich.console import Console
from rich.text import Text

from tenure.cli.options import AsJson, complete_name
from tenure.cli.show import table
from tenure.job.errors import JobError
from tenure.supervisor.client import Client, RequestFailed
from tenure.supervisor.records import arguments
from tenure.supervisor.records.comparison import RecordedCode, file_differences, setting_differences
from tenure.supervisor.records.console import number, printable
from tenure.supervisor.records.curve import Curve
from tenure.supervisor.records.finding import find_named
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.metrics import Summary, rows_between, summary_of
from tenure.supervisor.records.parting import find_parting
from tenure.tui.chart import Chart, Series, legend
from tenure.tui.choice import curve_names, run_labels

_CHART_ROWS = 14
_MOST_COLUMNS = 140
_MOST_DIFF_LINES = 40
_MOST_SETTINGS = 20
_MOST_NAMES = 12
_SUBJECTS = {"arguments": "arguments", "files": "code"}
_DIFF_STYLES = {"+": "green", "-": "red", "@": "dim"}


def compare(
    runs: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN RUN...",
            help="The runs' names or folders. Each is held against the first.",
            autocompletion=complete_name,
        ),
    ],
    metrics: Annotated[
        list[str] | None,
        typer.Option(
            "--metric",
            metavar="NAME",
            help="Compare this logged number, and not the loss. May be repeated.",
        ),
    ] = None,
    is_log: Annotated[bool, typer.Option("--log", help="Draw on a logarithmic scale.")] = False,
    as_json: AsJson = False,
) -> None:
    """Draw runs' curves together, and show how their arguments and code differ.

    It also names the first step at which each run's loss differs from the first run's, in any bit.
    The arguments and the code are those that each run had last, as Tenure recorded them. Secrets
    are masked, and a file that only its owner may read is named but not shown.

        tenure compare baseline low-lr --metric accuracy
    """
    folders = [find_named(each) for each in runs]
    if len({folder.path for folder in folders}) < max(len(folders), 2):
        raise JobError("name two or more different runs, as `tenure list` shows them")
    labels = run_labels([folder.path for folder in folders])
    found = _comparison(folders, labels, metrics or [])
    if as_json:
        return print(json.dumps(found, indent=2))
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    for line in _lines(found, min(shutil.get_terminal_size().columns, _MOST_COLUMNS), is_log):
        console.print(printable(line) if isinstance(line, str) else line)


def _comparison(folders: list[RunFolder], labels: list[str], asked: list[str]) -> dict[str, Any]:
    """Returns all that the command shows, as its JSON."""
    summaries = [summary_of(folder.metrics) for folder in folders]
    codes = list(map(RecordedCode, folders, labels))
    metrics = {}
    for name in _chosen_metrics(summaries, asked):
        partings = [find_parting(folders[0].metrics, each.metrics, name) for each in folders[1:]]
        curves = [_curve(f, summary, name) for f, summary in zip(folders, summaries, strict=True)]
        metrics[name] = {
            "latest": [latest for latest, _ in curves],
            "curves": [points for _, points in curves],
            "partings": [
                {"run": label, **attrs.asdict(parting)}
                for label, parting in zip(labels[1:], partings, strict=True)
            ],
        }
    files = (each for other in codes[1:] for each in file_differences(codes[0], other))
    return {
        "runs": list(map(_facts, folders, codes, summaries)),
        "metrics": metrics,
        "arguments": arguments.differences(code.args for code in codes),
        "settings": setting_differences(codes),
        "files": list(map(attrs.asdict, files)),
    }


def _facts(folder: RunFolder, code: RecordedCode, summary: Summary) -> dict[str, Any]:
    try:
        status = Client(folder).status()
    except (RequestFailed, JobError, TimeoutError):
        status = {"state": None, "step": summary.place[0]}
    return {
        "name": code.label,
        "dir": str(folder.path),
        "state": status["state"],
        "step": status["step"],
        "fork": folder.recorded().get("fork"),
        "has_code": code.record is not None,
    }


def _chosen_metrics(summaries: list[Summary], asked: list[str]) -> list[str]:
    """Returns the names that were asked for, or else that of the training loss, if there is any."""
    known = list(dict.fromkeys(name for summary in summaries for name in summary.first_phases))
    for name in asked:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, _MOST_NAMES, cutoff=0)
            advice = f"they have {', '.join(nearest)}" if known else "they have logged nothing yet"
            raise JobError(f"none of these runs has logged {name}; {advice}")
    histories = {
        str(at): {"curves": {name: curve.buckets for name, curve in summary.curves.items()}}
        for at, summary in enumerate(summaries)
    }
    names = curve_names(histories)
    shared = [name for name in names if all(name in summary.curves for summary in summaries)]
    return list(dict.fromkeys(asked)) or (shared or names)[:1]


def _curve(folder: RunFolder, summary: Summary, name: str) -> tuple[float | None, list[Any]]:
    """Returns the latest value of a name, and a few hundred points of its curve."""
    if name in summary.curves:
        return summary.latest.get(name), summary.curves[name].points()
    if name not in summary.first_phases:
        return None, []
    curve, latest = Curve(), None  # A summary has only the first few dozen names.
    for row in rows_between(folder.metrics, 0, summary.place[0]):
        if name in row.logged and (latest := row.logged[name]) is not None:
            curve.add(row.place[0], latest)
    return latest, curve.points()


def _lines(found: dict[str, Any], width: int, is_log: bool) -> Iterator[str | Text]:
    labels = [run["name"] for run in found["runs"]]
    yield from _run_lines(found)
    if not found["metrics"]:
        yield from ("", "These runs have logged no numbers yet.")
    for name, metric in found["metrics"].items():
        yield from ("", Text(printable(name), "bold"))
        series = list(map(Series, labels, metric["curves"]))
        if chart := Chart(series, is_log=is_log).draw(width, _CHART_ROWS):
            yield from chart + legend(labels, width)
            yield ""
        yield from (_parting_line(name, labels[0], each) for each in metric["partings"])
    yield from _difference_lines(found, labels)


def _run_lines(found: dict[str, Any]) -> Iterator[str]:
    columns = ["run", "state", "step", *found["metrics"]]
    rows = [[run["name"], run["state"], run["step"]] for run in found["runs"]]
    for metric in found["metrics"].values():
        for row, latest, points in zip(rows, metric["latest"], metric["curves"], strict=True):
            row.append(number(latest) if points else None)
    if any(run["fork"] for run in found["runs"]):
        columns.append("forked from")
        for row, run in zip(rows, found["runs"], strict=True):
            row.append(run["fork"] and f"{run['fork']['name']} at step {run['fork']['step']}")
    return table(columns, rows)


def _parting_line(name: str, first: str, parting: dict[str, Any]) -> str:
    both = f"{first} and {parting['run']}"
    if parting["step"] is not None:
        values = parting["values"]
        is_close = number(values[0]) == number(values[1])
        ours, theirs = map(repr if is_close else number, values)
        return f"{both} part at step {parting['step']}: {name} {ours} against {theirs}"
    if (last := parting["equal_until"]) is not None:
        return f"{both} have the same {name} wherever both logged it, up to step {last}"
    return f"{both} have no step at which both logged {name}"


def _difference_lines(found: dict[str, Any], labels: list[str]) -> Iterator[str | Text]:
    for title, key, unset in (
        ("argument", "arguments", arguments.UNSET),
        ("setting", "settings", "-"),
    ):
        rows = [
            [name, *(unset if value is None else value for value in values)]
            for name, values in found[key].items()
        ]
        if rows:
            # The names go in a row, since a table's headings are put in capitals.
            _, *lines = table([""] * len(rows[0]), [[title.upper(), *labels], *rows])
            shown = lines[: 1 + _MOST_SETTINGS] if key == "settings" else lines
            yield from ("", *shown, *_more(len(lines) - len(shown), "settings"))
    for each in found["files"]:
        title = f"{each['file']}, from {labels[0]} to {each['run']}"
        yield from ("", Text(printable(f"{title}: {each['note']}".rstrip()), "bold"))
        diff = each["diff"] or []
        for line in diff[:_MOST_DIFF_LINES]:
            yield Text(printable(line), _DIFF_STYLES.get(line[0], ""))
        yield from _more(len(diff) - _MOST_DIFF_LINES, "lines")
    if unknown := [run["name"] for run in found["runs"] if not run["has_code"]]:
        yield from ("", f"No code or arguments have been recorded for {', '.join(unknown)}.")
    elif same := [words for key, words in _SUBJECTS.items() if not found[key]]:
        yield from ("", f"The runs have the same {' and the same '.join(same)}.")


def _more(count: int, things: str) -> list[str]:
    return [f"… and {count} more {things}, which --json has"] if count > 0 else []
