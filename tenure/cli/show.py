"""This module has the commands that look at a run as it is now: `status`, `stack` and `logs`."""

import json
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from tenure.cli.options import AsJson, BareRun, RunDir, RunName, chosen_run
from tenure.data.slots.memory import format_bytes
from tenure.job.errors import JobError
from tenure.supervisor.client import Client
from tenure.supervisor.records.console import duration, number, numbers, printable
from tenure.supervisor.records.finding import known_names, words_for
from tenure.supervisor.records.folder import RunFolder

GAP = "  "
"""What stands between the columns of a table."""
OUTCOMES = {"halted": "ended on request", "peer rank failed": "another rank failed"}
"""The words for those of a process's outcomes that do not explain themselves."""
ProcessName = Annotated[
    str | None,
    typer.Argument(
        metavar="[PROCESS]",
        help="One process, as `tenure status` lists it. `consumer-N` trains rank N.",
        show_default=False,
    ),
]
_SLOT_STATES = {
    "loading": "loading",
    "ready": "ready",
    "leased": "in use",
    "retained": "kept for a restart",
    "evaluation": "for evaluation",
    "free": "free",
}
_TASKS = {
    "consumer": "trains",
    "loader": "loads data",
    "collator": "collates",
    "ledger": "hands out data",
    "coordinator": "counts steps",
}
_PROCESS = re.compile(rf"({'|'.join(_TASKS)})(-\d+)?")


def status(
    run: BareRun = None, name: RunName = None, run_dir: RunDir = None, as_json: AsJson = False
) -> None:
    """Show a run's step, speed and latest metrics, and what slows it down or has ended it.

    From another machine that shares the disk, this shows what the run last recorded, and how old
    that is.
    """
    client = chosen_run(name, run_dir, run, only_looks=True)
    now = client.status()
    if as_json:
        return print(json.dumps(now, indent=2))
    print(printable("\n".join(status_lines(now, RunFolder(client.dir)))))


def status_lines(now: dict[str, Any], folder: RunFolder) -> Iterator[str]:
    """Yields what `tenure status` prints for the status `now`."""
    yield f"{now['state']}: {folder.name} ({os.path.basename(now['job'])}), in {folder.path}"
    if now["generation"] is None:  # The run has not begun, or its full status has been lost.
        if now["step"]:
            yield f"step {now['step']}"
        yield from filter(None, [now.get("failure"), now.get("bottleneck")])
        yield from _host_lines(now)
        return
    yield _progress_line(now)
    logged = "  ".join(numbers(now["logged"]))
    yield from filter(None, (logged, now["failure"], now["bottleneck"]))
    if newest := now.get("checkpoint"):
        yield f"the last checkpoint is of step {newest['step']}"
    if advice := _advice(now, words_for(folder)):
        yield advice
    if lanes := now.get("lanes"):
        positions = (f"{lane['position']}{' (ended)' if lane['ended'] else ''}" for lane in lanes)
        yield "the stream has its lanes at " + ", ".join(positions)
    if now["live"]:
        yield from _memory_lines(now)
    yield from _host_lines(now)
    if now["live"]:
        yield ""
        yield from table(
            ("process", "task", "state", "pid", "restarts", "last_exit"),
            map(_process_row, now["actors"]),
        )


def _progress_line(now: dict[str, Any]) -> str:
    has_total = now["total_steps"] is not None
    facts = [f"step {now['step']} of {now['total_steps']}" if has_total else f"step {now['step']}"]
    unit = "steps" if now.get("is_script") else "samples"
    if not now.get("is_script"):
        facts.append(f"epoch {now['epoch']}")
    if now["state"] == "running":
        facts.append(f"{number(now[f'{unit}_per_s'])} {unit}/s")
        if has_total and now["left_s"] is not None:
            facts.append(f"{duration(now['left_s'])} left")
    if now["generation"] > 1:
        facts.append(f"after {counted(now['generation'] - 1, 'replacement')}")
    return ", ".join(facts)


def _advice(now: dict[str, Any], run: str) -> str:
    """Says how to go on with a run that is not training. `run` names it in a command."""
    if now["state"] == "paused":
        return f"continue it with `tenure resume {run}`"
    if now["state"] == "held":
        return f"it waits for you with its state in memory; see `tenure logs {run}`"
    if now["state"] == "stopped":
        return "to continue it, repeat the command that started it"
    if now["state"] == "failed":
        return f"`tenure logs {run}` has its output"
    return ""


def _memory_lines(now: dict[str, Any]) -> Iterator[str]:
    if slots := now["slots"]:
        states = (
            f"{slots[state]} {words}" for state, words in _SLOT_STATES.items() if slots[state]
        )
        yield f"{slots['total']} slots for samples: {', '.join(states)}"
    if batch_bytes := now.get("batch_bytes"):
        yield f"the DataLoader's batches take {format_bytes(batch_bytes)} of memory"
    if held := now.get("held_gpus"):
        yield f"it holds {'GPU' if len(held) == 1 else 'GPUs'} {','.join(map(str, held))}"
    for gpu in now["gpus"]:
        yield f"GPU {gpu['index']}: {_size(gpu['used_bytes'])} of {_size(gpu['total_bytes'])} used"


def _process_row(actor: dict[str, Any]) -> list[object]:
    task = _TASKS.get(actor["role"])
    if actor["role"] == "consumer":
        task = f"{task} rank {actor['name'].rpartition('-')[2]}"
    last_exit = OUTCOMES.get(actor["last_exit"], actor["last_exit"])
    return [actor["name"], task, actor["state"], actor["pid"], actor["restarts"], last_exit]


def _host_lines(now: dict[str, Any]) -> Iterator[str]:
    columns = ["node", "name", "state", "step", "ranks", "workers", "restarts", "dir"]
    if now.get("is_script"):
        columns.remove("workers")
    hosts = [
        host | {"ranks": ",".join(map(str, host["ranks"])) or None} for host in now.get("hosts", ())
    ]
    if hosts:
        yield ""
        yield from table(columns, ([host[key] for key in columns] for host in hosts))


def stack(
    run: BareRun = None, actor: ProcessName = None, name: RunName = None, run_dir: RunDir = None
) -> None:
    """Show the line of Python that each of a live run's processes is at, as when it seems stuck.

    This also works for a process that is blocked inside a library.
    """
    client, actor = _run_and_process(run, actor, name, run_dir)
    if actor:
        actor = _among(actor, {each["name"] for each in client.status()["actors"]}, client)
    for process, text in client.stack(actor).items():
        print(f"== {process} ==\n{printable(text)}\n")


def logs(
    run: BareRun = None,
    actor: ProcessName = None,
    name: RunName = None,
    run_dir: RunDir = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing new lines until the run ends.")
    ] = False,
) -> None:
    """Show what has happened in a run, and then all that its processes have printed.

    With a process, it shows only the output of that one. This is what your code printed on rank 0:

        tenure logs baseline consumer-0
    """
    client, actor = _run_and_process(run, actor, name, run_dir)
    folder = RunFolder(client.dir)
    if actor:
        names = {path.stem for path in folder.logs.glob("*.log")}
        actor = _among(actor, names | {each["name"] for each in client.status()["actors"]}, client)
    tails: dict[Path, _Tail] = {}
    while True:
        # This is asked before reading, so the last round sees all that the run has written.
        live = follow and client.live
        everything = [folder.events, *sorted(folder.logs.glob("*.log"))]
        for path in [folder.logs / f"{actor}.log"] if actor else everything:
            for line in tails.setdefault(path, _Tail(path)).lines(final=not live):
                if path == folder.events:
                    print(_event(line))
                else:
                    print(line if actor else f"{path.stem}: {line}")
        sys.stdout.flush()
        if not live:
            return
        time.sleep(0.2)


def _run_and_process(
    first: str | None, second: str | None, name: str | None, run_dir: Path | None
) -> tuple[Client, str | None]:
    """Reads `[RUN] [PROCESS]`. A single word is the process, unless it can only be a run."""
    if first is not None and second is None:
        may_be_run = name is None and run_dir is None and not _PROCESS.fullmatch(first)
        is_log = may_be_run and "/" not in first and first not in known_names() and _has_log(first)
        if is_log or not may_be_run:
            first, second = None, first
    return chosen_run(name, run_dir, first, only_looks=True), second


def _has_log(process: str) -> bool:
    """Whether the likeliest run has a log of this name, such as that of a tracker."""
    try:
        folder = RunFolder(chosen_run(None, None, only_looks=True).dir)
    except JobError:
        return False
    return os.path.exists(folder.logs / f"{process}.log")


def _among(process: str, names: set[str], client: Client) -> str:
    """Returns the process's full name, such as `consumer-0` for `consumer`."""
    numbered = sorted(each for each in names if re.fullmatch(rf"{re.escape(process)}-\d+", each))
    if process in names or numbered:
        return numbered[0] if numbered else process
    others = f", only {', '.join(sorted(names))}" if names else ""
    raise JobError(f"the run {RunFolder(client.dir).name} has no process {process!r}{others}")


class _Tail:
    """A `_Tail` reads the new lines of a growing file, and follows the file through a rotation.

    The supervisor rotates a full log by renaming it to `NAME.1`. If the file that we were reading
    now has that name, we read the rest of it before the new file.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._inode = self._offset = 0
        self._rest = b""

    def lines(self, final: bool) -> list[str]:
        """Returns the lines since the last call. An unfinished line is held back unless `final`."""
        for path in (self._path.with_name(f"{self._path.name}.1"), self._path):
            try:
                with open(path, "rb") as file:
                    inode = os.fstat(file.fileno()).st_ino
                    if inode != self._inode and path != self._path:
                        continue
                    file.seek(self._offset if inode == self._inode else 0)
                    self._rest += file.read()
                    self._inode, self._offset = inode, file.tell()
            except FileNotFoundError:
                continue
        *whole, self._rest = self._rest.split(b"\n")
        if final and self._rest:
            whole.append(self._rest)
        return [line.decode(errors="replace") for line in whole]


def _event(line: str) -> str:
    """Formats a line of `events.jsonl`. A line that cannot be parsed is returned as it is."""
    try:
        event = json.loads(line)
        when = time.strftime("%H:%M:%S", time.localtime(event["time"]))
        return printable(f"{when} {event['message']}")
    except (ValueError, LookupError, TypeError):
        return line


def _size(size_bytes: int | None) -> str:
    return "-" if size_bytes is None else format_bytes(size_bytes)


def counted(count: int, noun: str) -> str:
    """Returns a phrase such as `1 step` or `1,200 steps`."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Yields the lines of a plain table with aligned columns. None is shown as a dash."""
    cells = [[name.replace("_", " ").upper() for name in columns]]
    cells += [["-" if value is None else printable(str(value)) for value in row] for row in rows]
    return aligned(cells)


def aligned(rows: Iterable[Sequence[str]]) -> Iterator[str]:
    """Yields each row as a line, with its cells padded to the widths of their columns."""
    cells = list(rows)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield GAP.join(map(str.ljust, row, widths)).rstrip()
