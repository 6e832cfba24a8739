"""This module has `tenure check`, which finds out whether a job comes back the same from a crash.

It runs the job's first steps twice, in scratch folders. The reference run has one worker and no
fault. The disturbed run has three workers, and rank 0 is killed twice. Both write a trace with a
digest of every sample and of all the state in sight, and `verdict.py` explains their first
difference.
"""

import json
import multiprocessing
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import attrs
import typer

from tenure.actors.template.code import Code
from tenure.cli.options import (
    AccelerateConfig,
    GpuList,
    Ignored,
    JobArgs,
    Module,
    Ranks,
    ignoring,
    job_arguments,
)
from tenure.cli.verdict import Trace, first_difference, unreached
from tenure.files.rules import FileRules
from tenure.job.errors import JobError
from tenure.scripts import reading
from tenure.scripts.target import find_script, with_launcher
from tenure.supervisor.launch import Launch, parse_job
from tenure.supervisor.records.console import printable


def check(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Your training script or job file.")],
    args: JobArgs = None,
    run_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Make the scratch folder here. It is removed afterwards."),
    ] = None,
    steps: Annotated[int, typer.Option(min=3, metavar="N", help="Compare this many steps.")] = 6,
    ranks: Ranks = None,
    gpus: GpuList = None,
    ignore: Ignored = None,
    script: Annotated[
        bool,
        typer.Option(
            "--script",
            help="Take the file for a script, even if it imports `tenure` or defines `job`.",
        ),
    ] = False,
    module: Module = False,
    accelerate_config: AccelerateConfig = None,
) -> None:
    """Test in a few steps whether your training gives the same results after a crash.

    It trains twice in a scratch folder, and is killed twice the second time. If the two differ, it
    exits with 1 and names the first sample or object that differs, with the likely cause.
    Otherwise it says which steps it did not reach. Your own files are not changed.

    For a script, raise `--steps` to get past an epoch's end. A job file's long epoch is cut short
    for that, its second run has other workers, and both runs end with the final evaluation and the
    code after the loop. A stream also fails the check if its lanes repeat each other, or if it
    gives other items when it is read again.
    """
    arguments = tuple(job_arguments(args) or ())
    code = _code_in(file, arguments, is_script=script, is_module=module)
    if code.script:
        code, ranks, _ = with_launcher(code, ranks, accelerate_config)
    overrides: dict[str, Any] = {"steps": steps, "policy": ignoring(ignore)}
    if ranks:
        overrides["ranks"] = ranks
    if run_dir:
        run_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="tenure-check-", dir=run_dir) as scratch:
        reference = Launch(
            code=code,
            directory=Path(scratch, "reference"),
            overrides=overrides | {"workers": 1},
            gpus=gpus,
        )
        disturbed = attrs.evolve(
            reference,
            directory=Path(scratch, "disturbed"),
            overrides=overrides | {"workers": 3},
            kill_after=(steps // 3, 2 * steps // 3),
        )
        if not code.script:
            reference, disturbed = _with_short_epochs(reference), _with_short_epochs(disturbed)
        one, three = ("", "") if code.script else (" with 1 worker", " with 3 workers")
        print(f"running {steps} steps{one}", flush=True)
        first = _trace(reference)
        print(f"running them again{three}, killing the training process twice", flush=True)
        second = _trace(disturbed)
        events = _events(reference)
        disturbed_events = _events(disturbed)

    for event in events:
        if event["event"] == "warning":
            print(printable(f"warning: {event['message']}"))
        elif event["event"] == "notice":
            print(printable(f"note: {event['message']}"))
    started = next(event for event in events if event["event"] == "started")
    difference = _diverged_lane(disturbed_events) or first_difference(
        first,
        second,
        disturbed.kill_after,
        is_streamed=bool(started.get("lanes")),
        is_script=bool(code.script),
    )
    if difference:
        print(printable(difference))
        raise typer.Exit(1)
    kills = sum(event["event"] == "recovered" for event in disturbed_events)
    same = "the same state" if code.script else "the same samples and the same state"
    print(f"ok: {same}, bit for bit, after {kills} kills")
    reached = max((step for step, kind, _ in first if kind == "sample"), default=0)
    declared = started["declared_steps"]
    if code.script:
        reached = max(step for step, _, _ in first) - 1
        declared = reached if any(event["event"] == "completed" for event in events) else None
    if rest := unreached(reached, declared, started["epoch_steps"]):
        print(rest)


def _diverged_lane(events: list[dict[str, Any]]) -> str:
    """Returns the run's first warning about a lane, which says more than the traces could."""
    for event in events:
        if event["event"] == "warning" and "lane" in event:
            return str(event["message"])
    return ""


def _with_short_epochs(launch: Launch) -> Launch:
    """Returns the launch with an epoch's end half-way, since many jobs do their own work there."""
    code = attrs.evolve(launch.code, most_epoch_steps=launch.overrides["steps"] // 2)
    return attrs.evolve(launch, code=code)


def _code_in(target: str, args: tuple[str, ...], *, is_script: bool, is_module: bool) -> Code:
    """Takes the target for a script unless it may declare a job."""
    if not (is_script or is_module or (shutil.which(target) and not Path(target).exists())):
        code = parse_job(target, args)
        if reading.may_have_job(reading.parse(code), code.name):
            return code
    return find_script(target, args, is_module=is_module)


def _trace(launch: Launch) -> Trace:
    """Runs the launch in a child process and returns its trace. Exits if the run fails."""
    launch.directory.mkdir()
    code = attrs.evolve(launch.code, files=FileRules(scratch=f"{launch.directory}-files"))
    audited = attrs.evolve(launch, code=code, audit=str(launch.directory / "trace"))
    process = multiprocessing.get_context("fork").Process(target=_supervise, args=(audited,))
    process.start()
    process.join()
    if process.exitcode:
        sys.stderr.write((launch.directory / "output").read_text(errors="replace"))
        raise typer.Exit(2 if process.exitcode == 2 else 1)
    trace: Trace = {}
    for file in sorted(launch.directory.glob("trace.*")):  # Each rank writes one.
        for line in file.read_text().splitlines(keepends=True):
            if line.endswith("\n"):  # A kill may have cut the last line short.
                step, kind, name, digest = json.loads(line)
                trace[step, kind, name] = digest
    return trace


def _supervise(launch: Launch) -> None:
    """Supervises the run in this child process, with all its output going to a file."""
    from tenure.supervisor.main import supervise

    with open(launch.directory / "output", "wb") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    try:
        sys.exit(supervise(launch))
    except JobError as error:
        print(f"{getattr(error, 'detail', '')}tenure: {error}", file=sys.stderr)
        sys.exit(2)


def _events(launch: Launch) -> list[dict[str, Any]]:
    return list(map(json.loads, (launch.directory / "events.jsonl").read_text().splitlines()))
