"""`tenure check`: does this job keep the promises' conditions?"""

import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import attrs
import typer

from ..actors.job import JobError
from ..supervisor.launch import Launch, parse_job
from .options import JobArgs, JobFile, Ranks, RunDir, job_arguments

Trace = dict[tuple[int, str, str], str]
"""A digest by step, kind and name."""

_KINDS = ("unkept", "kept", "sample")  # State is from before the step that uses the samples.


def check(
    file: JobFile,
    args: JobArgs = None,
    run_dir: RunDir = None,
    steps: Annotated[int, typer.Option(min=3, metavar="N", help="Steps to compare.")] = 6,
    ranks: Ranks = None,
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
        first = _trace(calm)
        print("running them again with 3 workers, killing the consumer twice", flush=True)
        second = _trace(rough)
        warnings = [e["message"] for e in _events(calm) if e["event"] == "warning"]
        kills = sum(event["event"] == "recovered" for event in _events(rough))
    for warning in warnings:
        print(f"warning: {warning}")
    if difference := first_difference(first, second, rough.kill_after):
        print(difference)
        raise typer.Exit(1)
    print(f"ok: the same samples and the same state, bit for bit, after {kills} kills")


def first_difference(calm: Trace, rough: Trace, kill_after: tuple[int, ...]) -> str:
    keys = sorted(calm.keys() | rough.keys(), key=lambda key: (key[0], _KINDS.index(key[1])))
    order = {key: at for at, key in enumerate(calm)}
    differing = [key for key in keys if calm.get(key) != rough.get(key)]
    differing.sort(key=lambda key: (key[0], _KINDS.index(key[1]), order.get(key, 0)))
    # What is not kept matters only if it changes something that is.
    harmful = next((key for key in differing if key[1] != "unkept"), None)
    if harmful is None:
        return ""
    step, kind, name = harmful
    if kind == "sample":
        return (
            f"sample {name} (step {step}) differs between the runs. The dataset depends on its "
            "earlier calls or on a private generator; draw from the global generators of torch, "
            "NumPy or `random`, which are seeded for each sample"
        )
    text = f"the state of {name} differs after step {step - 1}"
    if suspects := dict.fromkeys(k[2] for k in differing if k[1] == "unkept" and k[0] <= step):
        return f"{text}, since this is not kept: {', '.join(suspects)}. Add it to run.keep"
    if step - 1 < min(kill_after):
        return f"{text}, before any kill: the job is not deterministic (a private generator?)"
    return (
        f"{text}, following a restart. Something that the loop changes is not kept: put plain "
        "values in run.state, and objects in run.keep"
    )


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
    from ..supervisor.main import supervise

    with open(launch.directory / "output", "wb") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    try:
        sys.exit(supervise(launch))
    except JobError as error:
        print(f"{getattr(error, 'detail', '')}tenure: {error}", file=sys.stderr)
        sys.exit(2)


def _events(launch: Launch) -> list[dict[str, str]]:
    return list(map(json.loads, (launch.directory / "events.jsonl").read_text().splitlines()))
