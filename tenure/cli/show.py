"""This module has the commands that only look: `status`, `list`, `report`, `stack` and `logs`."""

import json
import os
import sys
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from tenure.cli.options import AsJson, BareRun, RunDir, RunName, chosen_run
from tenure.data.slots.memory import format_bytes
from tenure.job.errors import JobError
from tenure.supervisor.client import Client, RequestFailed
from tenure.supervisor.records.console import duration, number, numbers, printable
from tenure.supervisor.records.finding import known_runs
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.reports import Incarnation

ActorName = Annotated[str | None, typer.Argument(help="Such as consumer-0, loader-1 or ledger.")]
_SLOT_STATES = ("retained", "leased", "ready", "loading", "evaluation", "free")


def status(
    run: BareRun = None, name: RunName = None, run_dir: RunDir = None, as_json: AsJson = False
) -> None:
    """Show where a run stands."""
    now = chosen_run(name, run_dir, run, only_looks=True).status()
    print(json.dumps(now, indent=2) if as_json else printable("\n".join(_status_lines(now))))


def _status_lines(now: dict[str, Any]) -> Iterator[str]:
    """Yields what `tenure status` prints for the status `now`."""
    yield f"{now['state']}: {now['job']} in {now['dir']}"
    if now["generation"] is None:  # The run has not begun, or its full status has been lost.
        if now["step"]:
            yield f"step {now['step']}"
        yield from filter(None, [now.get("failure"), now.get("bottleneck")])
        yield from _host_lines(now)
        return
    yield _progress_line(now)
    logged = "  ".join(numbers(now["logged"]))
    yield from filter(None, (logged, now["failure"], now["bottleneck"]))
    if slots := now["slots"]:
        states = ", ".join(f"{slots[state]} {state}" for state in _SLOT_STATES if slots[state])
        yield f"frontier {now['frontier']}; {slots['total']} slots: {states}"
    if batch_bytes := now.get("batch_bytes"):
        yield f"the DataLoader's slots hold {format_bytes(batch_bytes)}"
    if lanes := now.get("lanes"):
        positions = (f"{lane['position']}{' (ended)' if lane['ended'] else ''}" for lane in lanes)
        yield "lanes at " + ", ".join(positions)
    for gpu in now["gpus"]:
        yield f"GPU {gpu['index']}: {_size(gpu['used_bytes'])} of {_size(gpu['total_bytes'])} used"
    yield from _host_lines(now)
    columns = ("name", "state", "pid", "restarts", "last_exit")
    yield ""
    yield from table(columns, ([actor[key] for key in columns] for actor in now["actors"]))


def _progress_line(now: dict[str, Any]) -> str:
    has_total = now["total_steps"] is not None
    step = f"step {now['step']} of {now['total_steps']}" if has_total else f"step {now['step']}"
    unit = "steps" if now.get("is_script") else "samples"
    epoch = [] if now.get("is_script") else [f"epoch {now['epoch']}"]
    facts = [step, *epoch, f"generation {now['generation']}"]
    if now["state"] == "running":
        facts.append(f"{number(now[f'{unit}_per_s'])} {unit}/s")
        if has_total:
            facts.append(f"{duration(now['left_s'])} left")
    return ", ".join(facts)


def _host_lines(now: dict[str, Any]) -> Iterator[str]:
    columns = ("node", "name", "state", "step", "ranks", "workers", "restarts", "dir")
    hosts = [
        host | {"ranks": ",".join(map(str, host["ranks"])) or None} for host in now.get("hosts", ())
    ]
    if hosts:
        yield ""
        yield from table(columns, ([host[key] for key in columns] for host in hosts))


def list_runs(run_dir: RunDir = None, as_json: AsJson = False) -> None:
    """List your live runs, and those under ./runs."""
    folders = known_runs()
    if run_dir:  # It may be a run folder, or a folder of them.
        locks = [*run_dir.glob("lock"), *sorted(run_dir.glob("*/lock"))]
        folders = [RunFolder(lock.parent) for lock in locks]
    keys = ("state", "step", "total_steps", "dir", "job")
    rows = []
    for folder in folders:
        try:
            now = Client(folder).status(timeout=5)
        except (RequestFailed, TimeoutError, JobError):
            continue
        rows.append({key: now[key] for key in keys})
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        print("\n".join(table(keys, (list(row.values()) for row in rows))) if rows else "no runs")


def report(
    run: BareRun = None, name: RunName = None, run_dir: RunDir = None, as_json: AsJson = False
) -> None:
    """Show what each consumer incarnation cost, and the run's totals."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = chosen_run(name, run_dir, run, only_looks=True).report()
    for warning in caught:
        print(f"tenure: warning: {warning.message}", file=sys.stderr)
    if as_json:
        return print(json.dumps(found.to_json(), indent=2))
    columns = ("actor", "generation", "steps", "runtime", "peak_host", "peak_gpu", "outcome")
    print("\n".join(table(columns, map(_cost_row, found.incarnations))))
    totals = found.totals
    print(
        f"\ntraining {totals.training_s:.1f} s, evaluating {totals.evaluating_s:.1f} s, "
        f"waiting for data {totals.waiting_s:.1f} s, snapshotting {totals.snapshotting_s:.1f} s, "
        f"recovering {totals.recovering_s:.2f} s\n{totals.samples_reused:,} samples reused, "
        f"{totals.steps_replayed:,} steps replayed"
    )
    parts: Counter[str] = Counter()
    for cost in found.incarnations:
        if not cost.rank:  # The ranks recover side by side, so rank 0's time is the run's.
            parts.update(cost.recovery_parts or {})
    if parts:
        print("recovering: " + ", ".join(f"{name} {s:.2f} s" for name, s in parts.items()))
    if totals.losses_compared:
        print(f"{totals.losses_compared:,} losses replayed, {totals.losses_differing:,} differed")
    first = next((c for c in found.incarnations if c.outcome == "failed" and c.detail), None)
    if first and first.detail:
        print(f"\nThe first error, in {first.actor}:\n{printable(first.detail.rstrip())}")


def _cost_row(cost: Incarnation) -> list[object]:
    """Returns one incarnation's row in the table of `tenure report`."""
    gpus = cost.gpus or []
    outcome = cost.outcome or "-"
    if cost.cause and cost.cause != outcome:
        if cost.phase:
            outcome += f" at step {cost.step} ({cost.phase})"
        outcome += f": {cost.cause}"
    for shortfall in [cost.host_shortfall_bytes] + [gpu.shortfall_bytes for gpu in gpus]:
        if shortfall:
            outcome += f" ({format_bytes(shortfall)} short)"
    on_gpus = ", ".join(f"{_size(gpu.peak_bytes)} ({gpu.peak_percent}%)" for gpu in gpus)
    runtime = None if cost.runtime_s is None else f"{cost.runtime_s:.1f} s"
    host = _size(cost.peak_host_bytes)
    return [cost.actor, cost.generation, cost.steps, runtime, host, on_gpus or None, outcome]


def stack(actor: ActorName = None, name: RunName = None, run_dir: RunDir = None) -> None:
    """Show what an actor, or each of them, is doing now."""
    for each, text in chosen_run(name, run_dir, only_looks=True).stack(actor).items():
        print(f"== {each} ==\n{printable(text)}\n")


def logs(
    actor: ActorName = None,
    name: RunName = None,
    run_dir: RunDir = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the run ends.")] = False,
) -> None:
    """Show an actor's output; or the run's events and every actor's output."""
    client = chosen_run(name, run_dir, only_looks=True)
    folder = RunFolder(client.dir)
    if actor:
        names = {path.stem for path in folder.logs.glob("*.log")}
        names |= {each["name"] for each in client.status()["actors"]}
        actor = f"{actor}-0" if f"{actor}-0" in names else actor
        if actor not in names:
            raise JobError(f"there is no actor {actor!r}, only {', '.join(sorted(names))}")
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


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Yields the lines of a plain table with aligned columns. None is shown as a dash."""
    cells = [[name.replace("_", " ").upper() for name in columns]]
    cells += [["-" if value is None else printable(str(value)) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
