"""This module runs the checks of `tenure doctor` in order, and prints what they find.

The first checks look at the machine (`machine.py`). The others train a small job and break it
(`trials.py`). They all work in a scratch folder on the file system that a run would use.
"""

import contextlib
import functools
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import attrs
import typer

from tenure.cli.doctor.finding import Finding, examine
from tenure.cli.options import AsJson
from tenure.job.errors import JobError
from tenure.supervisor.records.console import printable

_COLOURS = {"passed": "green", "failed": "red", "skipped": "yellow"}


def doctor(
    run_dir: Annotated[
        Path | None,
        typer.Option("--run-dir", metavar="DIR", help="Test the disk that this folder is on."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Test in a few minutes whether Tenure works on this machine.

    It looks at Python, torch, the memory, the disk and the GPUs. It then trains a small model, runs
    it out of memory, kills it, replaces its code, and checks that the results are the same bit for
    bit. On a GPU it also tries mixed precision, the copies to and from the GPU and, with two, NCCL.

    Each line is `passed`, `failed` with the cause, or `skipped` with the reason, and a failure
    makes it exit with 1. `--json` adds the failed runs' output, for a bug report. Nothing is sent
    anywhere.
    """
    from tenure.supervisor.node.profile import version

    started_s = time.monotonic()
    findings = []
    folder = (run_dir or Path()).resolve()
    parent = next(path for path in (folder, *folder.parents) if path.exists())
    try:
        scratch = tempfile.TemporaryDirectory(prefix="tenure-doctor-", dir=parent)
    except OSError as error:
        raise JobError(f"cannot write to {parent}: {error.strerror}; try --run-dir") from None
    with scratch:
        for finding in _findings(Path(scratch.name)):
            findings.append(finding)
            if not as_json:
                status = typer.style(f"{finding.status:8}", _COLOURS[finding.status])
                typer.echo(f"{status} {finding.name:22} {printable(finding.detail)}")
    failed = sum(finding.status == "failed" for finding in findings)
    seconds = round(time.monotonic() - started_s, 1)
    if as_json:
        checks = list(map(attrs.asdict, findings))
        report = {"tenure": version(), "ok": not failed, "seconds": seconds, "checks": checks}
        print(json.dumps(report, indent=2))
    else:
        verdict = f"{failed} failed; --json has their output" if failed else "nothing failed"
        print(f"\n{verdict} ({seconds:g} s)")
    raise typer.Exit(1 if failed else 0)


def _findings(scratch: Path) -> Iterator[Finding]:
    """Yields each finding as soon as it is known."""
    from tenure.cli.doctor import machine, trials
    from tenure.supervisor.node.gpu_claim import hide_held_gpus

    held = hide_held_gpus()
    yield examine("Python", machine.python)
    yield examine("frames", machine.frames)
    torch = examine("torch", machine.pytorch)
    yield torch
    yield examine("memory", machine.memory)
    yield examine("limits", machine.limits)
    yield examine("file system", functools.partial(machine.file_system, scratch))
    yield examine("GPUs", machine.gpus)
    if held:
        cure = "to check on a held GPU, name it in CUDA_VISIBLE_DEVICES"
        yield Finding("GPUs in use", "skipped", f"{held}; {cure}")

    gpus = machine.gpu_count() if torch.status == "passed" else 0
    runs = trials.ON_ANY_MACHINE
    if gpus >= 1:
        runs += trials.ON_A_GPU
    if gpus >= 2:
        runs += trials.ON_TWO_RANKS
    with contextlib.closing(trials.Trials(scratch, runs, machine.has_exclusive_gpus())) as running:
        for name, check in running.checks():
            yield examine(name, check)
