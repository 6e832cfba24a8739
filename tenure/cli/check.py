"""`tenure check`: does this job keep the promises' conditions?"""

import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import attrs
import typer

from tenure.cli.options import JobArgs, JobFile, Ranks, RunDir, job_arguments
from tenure.cli.verdict import Trace, first_difference, unreached
from tenure.job.errors import JobError
from tenure.scripts import reading
from tenure.supervisor.launch import Launch, as_script, parse_job
from tenure.supervisor.records.console import printable


def check(
    file: JobFile,
    args: JobArgs = None,
    run_dir: RunDir = None,
    steps: Annotated[int, typer.Option(min=3, metavar="N", help="Steps to compare.")] = 6,
    ranks: Ranks = None,
    script: Annotated[bool, typer.Option("--script", help="It is for `tenure run`.")] = False,
) -> None:
    """Run a few steps twice, once with kills and other workers, and name the first difference."""
    code = parse_job(file, tuple(job_arguments(args) or ()))
    overrides = {"steps": steps} | ({"ranks": ranks} if ranks else {})
    if run_dir:
        run_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="tenure-check-", dir=run_dir) as scratch:
        calm = Launch(
            code=code, directory=Path(scratch, "calm"), overrides=overrides | {"workers": 1}
        )
        rough = attrs.evolve(
            calm,
            directory=Path(scratch, "rough"),
            overrides=overrides | {"workers": 3},
            kill_after=(steps // 3, 2 * steps // 3),
        )
        print(f"running {steps} steps with 1 worker", flush=True)
        is_script = reading.is_script(reading.parse(code), code.name) or script
        calm, rough = (_as_check(each) if is_script else each for each in (calm, rough))
        first = _trace(calm)
        print("running them again with 3 workers, killing the consumer twice", flush=True)
        second = _trace(rough)
        events = _events(calm)
        diverged = [e for e in _events(rough) if e["event"] == "warning" and "lane" in e]
        kills = sum(event["event"] == "recovered" for event in _events(rough))
    for event in events:
        if event["event"] == "warning":
            print(printable(f"warning: {event['message']}"))
    started = next(event for event in events if event["event"] == "started")
    difference = first_difference(first, second, rough.kill_after, bool(started.get("lanes")))
    if difference := diverged[0]["message"] if diverged else difference:
        print(printable(difference))
        raise typer.Exit(1)
    print(f"ok: the same samples and the same state, bit for bit, after {kills} kills")
    reached = max((step for step, kind, _ in first if kind == "sample"), default=0)
    if rest := unreached(reached, started["declared_steps"], started["epoch_steps"]):
        print(rest)


def _as_check(launch: Launch) -> Launch:
    code = as_script(launch).code
    script = code.script and attrs.evolve(code.script, is_check=True)
    return attrs.evolve(launch, code=attrs.evolve(code, script=script))


def _trace(launch: Launch) -> Trace:
    launch.directory.mkdir()
    audited = attrs.evolve(launch, audit=str(launch.directory / "trace"))
    process = multiprocessing.get_context("fork").Process(target=_supervise, args=(audited,))
    process.start()
    process.join()
    if process.exitcode:
        sys.stderr.write((launch.directory / "output").read_text(errors="replace"))
        raise typer.Exit(2 if process.exitcode == 2 else 1)
    files = sorted(launch.directory.glob("trace.*"))
    lines = (line for file in files for line in file.read_text().splitlines(keepends=True))
    entries = (json.loads(line) for line in lines if line.endswith("\n"))
    return {(step, kind, name): digest for step, kind, name, digest in entries}


def _supervise(launch: Launch) -> None:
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
