"""This module has the commands that change a live run. Each sends one request and waits for it."""

import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from tenure.cli.options import (
    BareRun,
    Microbatch,
    Policies,
    Ranks,
    RunDir,
    RunName,
    Sets,
    chosen_run,
    complete_name,
    run_and_arguments,
)
from tenure.supervisor.client import Request
from tenure.supervisor.launch import parse_job, parse_policy
from tenure.supervisor.records.arguments import parse_setting
from tenure.supervisor.records.console import printable
from tenure.supervisor.records.folder import RunFolder

_CLEAR_LINE = "\r\x1b[K"


def replace(
    args: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RUN] [-- ARGS]",
            help="The run's name or folder, and after `--` all of your program's new arguments. "
            "Without `--` the arguments stay. Write `***` to keep a secret's present value.",
            autocompletion=complete_name,
            show_default=False,
        ),
    ] = None,
    name: RunName = None,
    run_dir: RunDir = None,
    settings: Sets = None,
    job: Annotated[
        str | None,
        typer.Option(metavar="FILE[:NAME]", help="Go on with another script or job file."),
    ] = None,
    microbatch: Microbatch = None,
    ranks: Ranks = None,
    data: Annotated[
        bool,
        typer.Option(
            "--data", help="Give a job file's data workers the new code too, and load afresh."
        ),
    ] = False,
    policy: Policies = None,
) -> None:
    """Load your edited code or new arguments into a live run, and go on from the same step.

    The model, the optimizer and the place in the data all carry over. If the new code fails before
    it has finished a step, the run goes back to the old code, and this command shows the error.

        tenure replace baseline --set learning_rate=1e-4
    """
    if job is not None:
        code = parse_job(job, ())
        job = f"{code.path}:{code.name}"
    run, arguments = run_and_arguments(args)
    policy = policy or []
    parse_policy(policy)  # This refuses a wrong setting before the run hears of it.
    for each in settings or ():
        parse_setting(each)
    request = chosen_run(name, run_dir, run).replace(
        job=job,
        args=arguments,
        set=settings or [],
        microbatch=microbatch,
        ranks=ranks,
        data=data,
        policy=policy,
    )
    follow(request)


def workers(
    count: Annotated[
        int, typer.Argument(min=0, metavar="N", help="How many should be loading. 0 is allowed.")
    ],
    name: RunName = None,
    run_dir: RunDir = None,
) -> None:
    """Change how many workers load a job file's data.

    A worker that is no longer needed keeps its process and its dataset, so it is back at once when
    you raise the number again. A script sets its `DataLoader`'s `num_workers` itself.
    """
    follow(chosen_run(name, run_dir).workers(count))


def pause(run: BareRun = None, name: RunName = None, run_dir: RunDir = None) -> None:
    """Pause training and free the GPUs, until `tenure resume`.

    The training processes exit after the present step. Their state and the loaded data stay in this
    machine's memory.
    """
    follow(chosen_run(name, run_dir, run).pause())


def resume(run: BareRun = None, name: RunName = None, run_dir: RunDir = None) -> None:
    """Continue a paused run, or try again one that waits after a failure.

    To continue a run that has stopped, repeat the command that started it.
    """
    follow(chosen_run(name, run_dir, run).resume())


def checkpoint(
    run: BareRun = None,
    name: RunName = None,
    run_dir: RunDir = None,
    to: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write it to this file, and not to the run's folder."),
    ] = None,
) -> None:
    """Write a checkpoint now, and go on training."""
    follow(chosen_run(name, run_dir, run).checkpoint(to))


def stop(run: BareRun = None, name: RunName = None, run_dir: RunDir = None) -> None:
    """Finish the present step, write a checkpoint, and end the run.

    The command that started the run then exits with 0, and repeating it continues the run. If the
    checkpoint cannot be written, this command exits with 1, and the run waits with its state in
    memory, so that you can make room or use `tenure checkpoint --to FILE`.
    """
    client = chosen_run(name, run_dir, run)
    follow(client.stop())
    RunFolder(client.dir).await_release()


def profile(
    run: BareRun = None,
    name: RunName = None,
    run_dir: RunDir = None,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="Record this many steps.")] = 5,
) -> None:
    """Record the next steps with `torch.profiler`, and show the slowest operations.

    Rank 0 is recorded. The trace goes to `profiles/` in the run's folder, and opens in Perfetto or
    `chrome://tracing`.
    """
    request = chosen_run(name, run_dir, run).profile(steps)
    typer.echo(printable(request.wait()["table"]))
    follow(request)


def follow(request: Request) -> None:
    """Prints a request's progress as it comes, and then its result. Raises `RequestFailed`.

    On a terminal each update takes the place of the last, and only the result stays.
    """
    is_terminal = sys.stderr.isatty()
    try:
        for update in request:
            text = printable(f"{update}…")
            if is_terminal:
                text = (
                    _CLEAR_LINE + " ".join(text.split())[: shutil.get_terminal_size().columns - 1]
                )
            typer.secho(text, dim=True, err=True, nl=not is_terminal)
    finally:
        if is_terminal:
            typer.echo(_CLEAR_LINE, err=True, nl=False)
    typer.echo(printable(request.wait()["message"]))
