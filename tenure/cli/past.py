"""The commands that go back in a run: `rewind`, `samples`, `replay` and `checkpoints`."""

import contextlib
import json
import multiprocessing
import os
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import attrs
import typer

from tenure.actors.template.script import Script
from tenure.cli.operate import follow
from tenure.cli.options import AsJson, RunDir, check_output
from tenure.cli.show import table
from tenure.cli.start import settle_hashes
from tenure.data.slots.memory import format_bytes
from tenure.job.errors import JobError
from tenure.supervisor.client import Client, RequestFailed, connect
from tenure.supervisor.launch import Launch
from tenure.supervisor.policy.commands import ENDED
from tenure.supervisor.policy.events import Rewind
from tenure.supervisor.policy.requests import parse_rewind
from tenure.supervisor.policy.retention import Retention
from tenure.supervisor.records.console import number, printable
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.history import History, Stretch
from tenure.supervisor.records.provenance import Provenance
from tenure.supervisor.records.retention import holding, read_retention
from tenure.supervisor.records.settings import migrated

Step = Annotated[int, typer.Argument(min=1, metavar="STEP")]


def rewind(
    step: Annotated[int, typer.Argument(min=0, metavar="STEP")],
    run_dir: RunDir = None,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="A-B", help="Steps to pass over, or none.")
    ] = None,
) -> None:
    """Take a run back to the end of a step. What came later is set aside."""
    client, wish = connect(run_dir), parse_rewind(step, skip or [])
    if client.live or client.status()["state"] not in ENDED:
        return follow(client.rewind(step, skip or []))
    folder = RunFolder(client.dir)
    history = History.read(folder)
    _check_reached(client, history, wish.step)
    history.route(folder, wish.step)
    last = history.stretches[-1] if history.stretches else None
    if last and last.nodes == 1 and Provenance(folder).read(last.code).host == socket.gethostname():
        from tenure.supervisor.main import supervise

        status = supervise(_launch(folder, folder, last, wish))
        raise typer.Exit(status)
    folder.claim()
    with folder.writing():
        attrs.evolve(history, rewind=wish).write(folder)
    print(f"the run's next start will take it back to the end of step {wish.step}")


def _check_reached(client: Client, history: History, step: int) -> None:
    if step > (reached := max(client.status()["step"], history.reached)):
        raise RequestFailed(f"the run has only reached step {reached}")


def _launch(run: RunFolder, folder: RunFolder, stretch: Stretch, wish: Rewind) -> Launch:
    """Of a supervisor that only rewinds, with the run's own code and settings."""
    provenance = Provenance(run)
    record = provenance.read(stretch.code)
    code = provenance.code(record)
    if record.is_script:
        code = attrs.evolve(code, script=Script(0, 0.0, "", is_check=folder is not run))
    with contextlib.suppress(OSError):
        os.chdir(record.folder)
    overrides = {k: v for k, v in record.settings.items() if v is not None} | {
        "ranks": stretch.ranks
    }
    return Launch(code=code, directory=folder.path, overrides=overrides, rewind=wish)


def samples(
    step: Step,
    run_dir: RunDir = None,
    as_json: AsJson = False,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the batch itself.")
    ] = None,
) -> None:
    """List the samples of a step, or save its batch."""
    folder, save = RunFolder(connect(run_dir).dir), save and save.absolute()
    if save:
        check_output(save)
    settle_hashes()
    from tenure.cli.local.samples import PastStep
    from tenure.state import checkpoint  # The other commands do without torch.

    with _scratch() as scratch, _output_to_stderr():
        past = PastStep(folder, step, scratch.path)
        listed = past.listed() if as_json or not save else []
        if save:
            checkpoint.save(save, past.batch())
    if as_json:
        print(json.dumps(listed))
    elif save:
        print(printable(f"saved the batch of step {step} to {save}"))
    else:
        print("\n".join(table(list(listed[0]), (list(each.values()) for each in listed))))


def replay(
    step: Step,
    run_dir: RunDir = None,
    debug: Annotated[bool, typer.Option("--pdb", help="Stop at the step's first line.")] = False,
) -> None:
    """Run one step again in this process. Nothing in the run changes."""
    client = connect(run_dir)
    history = History.read(folder := RunFolder(client.dir))
    _check_reached(client, history, step - 1)
    route = history.route(folder, step - 1)
    settle_hashes()
    with _scratch() as scratch:
        _lend(folder, scratch, history, route.checkpoint)
        if route.segments:
            print(f"replaying steps {route.first_step + 1} to {step - 1} first", flush=True)
            _replay_apart(_launch(folder, scratch, route.segments[-1][0], Rewind(step - 1)))
        from tenure.cli.local.replay import run_step

        status = run_step(folder, scratch, step, debug)
    raise typer.Exit(status)


def _lend(run: RunFolder, scratch: RunFolder, history: History, checkpoint: Path | None) -> None:
    """Copies, since a live run may prune its checkpoint at any time."""
    with scratch.writing():
        shutil.copytree(
            run.provenance, scratch.provenance, ignore=shutil.ignore_patterns("*.partial")
        )
        attrs.evolve(history, rewind=None).write(scratch)
        scratch.write_record(migrated(run))
        if run.metrics.exists():
            shutil.copy(run.metrics, scratch.metrics)
        scratch.checkpoints.mkdir()
        if checkpoint:
            copy = shutil.copytree if checkpoint.is_dir() else shutil.copy
            with holding(checkpoint):
                copy(checkpoint, scratch.checkpoints / checkpoint.name)


def _replay_apart(launch: Launch) -> None:
    """In a process of its own, whose output is shown only if it fails. Its warnings always are."""

    def work() -> None:
        from tenure.supervisor.main import supervise

        for fd in (1, 2):
            os.dup2(output.fileno(), fd)
        try:
            sys.exit(supervise(launch))
        except JobError as error:
            sys.exit(str(error))

    with tempfile.TemporaryFile() as output:
        (process := multiprocessing.get_context("fork").Process(target=work)).start()
        process.join()
        output.seek(0)
        said = output.read().decode(errors="replace")
    if process.exitcode or not RunFolder(launch.directory).checkpoint_files():
        raise RequestFailed("the steps before it could not be replayed", said)
    for line in (line for line in said.splitlines() if "warning: " in line):
        print(printable(line), file=sys.stderr)


def checkpoints(run_dir: RunDir = None, as_json: AsJson = False) -> None:
    """List the checkpoints that are kept, and why."""
    folder = RunFolder(connect(run_dir).dir)
    retention, files = read_retention(folder), folder.checkpoint_files()
    reasons, rows = retention.reasons(step for step, _ in files), []
    aside = sorted(folder.rewound_files(), key=lambda each: each[1])
    for step, path in (*files, *aside):
        with contextlib.suppress(FileNotFoundError):  # It has just been pruned.
            is_aside = path.parent != folder.checkpoints
            size_bytes = sum(
                each.stat().st_size for each in (path, *path.rglob("*")) if each.is_file()
            )
            row = {
                "step": step,
                "path": str(path),
                "bytes": size_bytes,
                "time": path.stat().st_mtime,
            }
            logged = {} if is_aside else retention.logged.get(step, {})
            rows.append(
                row | {"reasons": ["rewound"] if is_aside else reasons[step], "logged": logged}
            )
    if as_json:
        return print(json.dumps(rows, indent=2))
    lines = table(
        ("step", "written", "size", "kept as", "path"),
        (_cells(folder, retention, row) for row in rows),
    )
    print("\n".join(lines) if rows else "no checkpoints")


def _cells(folder: RunFolder, retention: Retention, row: dict[str, Any]) -> list[object]:
    name = retention.keep_best[0] if retention.keep_best else ""
    words = {
        "last": f"one of the last {retention.keep_last}",
        "every": f"every {retention.keep_every}",
        "best": f"best {name} ({number(row['logged'].get(name))})",
        "finite": "the last with finite weights",
        "promised": "kept by an earlier policy, or put there",
        "rewound": "set aside by a rewind",
    }
    why = ", ".join(words[reason] for reason in row["reasons"]) or "not yet pruned"
    written = time.strftime("%Y-%m-%d %H:%M", time.localtime(row["time"]))
    return [
        row["step"],
        written,
        format_bytes(row["bytes"]),
        why,
        Path(row["path"]).relative_to(folder.path),
    ]


@contextlib.contextmanager
def _scratch() -> Iterator[RunFolder]:
    with tempfile.TemporaryDirectory(prefix="tenure-past-") as path:
        yield RunFolder(Path(path))


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """What the job prints must not get into the JSON."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
