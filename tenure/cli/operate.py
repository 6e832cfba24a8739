"""This module has the commands that change a live run. Each sends one request and waits for it."""

from pathlib import Path
from typing import Annotated

import typer

from tenure.cli.options import JobArgs, Microbatch, Policies, Ranks, RunDir, job_arguments
from tenure.supervisor.client import Request, connect
from tenure.supervisor.launch import parse_job, parse_policy
from tenure.supervisor.records.console import printable
from tenure.supervisor.records.folder import RunFolder


def replace(
    args: JobArgs = None,
    run_dir: RunDir = None,
    job: Annotated[
        str | None, typer.Option(metavar="FILE[:NAME]", help="Another job file.")
    ] = None,
    microbatch: Microbatch = None,
    ranks: Ranks = None,
    data: Annotated[bool, typer.Option("--data", help="Swap the loader workers too.")] = False,
    policy: Policies = None,
) -> None:
    """Swap the consumers for the job file as it is now, and go on from the same step."""
    if job is not None:
        code = parse_job(job, ())
        job = f"{code.path}:{code.name}"
    arguments = job_arguments(args)
    policy = policy or []
    parse_policy(policy)  # This refuses a wrong setting before the run hears of it.
    request = connect(run_dir).replace(
        job=job, args=arguments, microbatch=microbatch, ranks=ranks, data=data, policy=policy
    )
    follow(request)


def workers(
    count: Annotated[int, typer.Argument(min=0, metavar="N")], run_dir: RunDir = None
) -> None:
    """Park or start loader workers, so that N are loading."""
    follow(connect(run_dir).workers(count))


def pause(run_dir: RunDir = None) -> None:
    """End the consumers and free their GPUs. Samples and state stay in memory."""
    follow(connect(run_dir).pause())


def resume(run_dir: RunDir = None) -> None:
    """Continue a paused run, or try a held one again."""
    follow(connect(run_dir).resume())


def checkpoint(
    run_dir: RunDir = None,
    to: Annotated[Path | None, typer.Option(metavar="FILE", help="Save it there instead.")] = None,
) -> None:
    """Write a checkpoint now."""
    follow(connect(run_dir).checkpoint(to))


def stop(run_dir: RunDir = None) -> None:
    """Write a checkpoint at the next boundary, and end the run."""
    client = connect(run_dir)
    follow(client.stop())
    RunFolder(client.dir).await_release()


def profile(
    run_dir: RunDir = None,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="How many to record.")] = 5,
) -> None:
    """Record the next steps with torch.profiler, and show the top operations."""
    request = connect(run_dir).profile(steps)
    typer.echo(printable(request.wait()["table"]))
    follow(request)


def follow(request: Request) -> None:
    """Prints a request's progress as it comes, and then its result. Raises `RequestFailed`."""
    for update in request:
        typer.secho(f"{update}…", dim=True, err=True)
    typer.echo(printable(request.wait()["message"]))
