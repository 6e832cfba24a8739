"""This module is the command `tenure export`, which writes a run's saved state to one file."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from tenure.cli.options import WHICH_RUN, RunDir, check_output, chosen_run, complete_name
from tenure.job.errors import JobError
from tenure.state.store import holding
from tenure.supervisor.client import Client
from tenure.supervisor.records.console import printable
from tenure.supervisor.records.finding import known_names
from tenure.supervisor.records.folder import RunFolder


def export(
    out: Annotated[
        Path, typer.Argument(metavar="OUT", help="The `.pt` or `.safetensors` file to write.")
    ],
    name: Annotated[
        str | None,
        typer.Option(
            "--name",
            metavar="NAME",
            help="The run's name. Without `--object`, an object's name works here too.",
            autocompletion=complete_name,
            rich_help_panel=WHICH_RUN,
        ),
    ] = None,
    run_dir: RunDir = None,
    step: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Take the checkpoint of this step, and not the latest state."
        ),
    ] = None,
    only: Annotated[
        str | None,
        typer.Option(
            "--object",
            metavar="NAME",
            help="Write only the state dict of this object, such as `model`. Objects are named "
            "after their variables.",
        ),
    ] = None,
) -> None:
    """Write a run's model and optimizer to one file that loads without Tenure.

    The run may be live or have ended. Sharded tensors are put together. A `.safetensors` file holds
    the weights of one model.

        tenure export model.safetensors --name baseline --object model
    """
    from tenure.state import exporting  # The other commands do without torch.

    check_output(out)
    if name is not None and only is None and _means_object(name, run_dir):
        name, only = None, name
    client = chosen_run(name, run_dir)
    source = _checkpoint(client, step)
    with holding(source):
        step, left_out = exporting.export(source, out, only)
    message = f"exported step {step} to {out}"
    if left_out:
        message += f", without {left_out}"
    whole = f"the run {RunFolder(client.dir).name}"
    typer.echo(printable(f"{message} ({f'{only} of {whole}' if only else whole})"))


def _means_object(name: str, run_dir: Path | None) -> bool:
    """Says whether `--name` stands for `--object`, as it does in commands that name no run by it.

    A word that names both a run and an object of the likeliest run stands for the object, and the
    user is told how to ask for the run.
    """
    if run_dir is not None:
        return True
    try:
        likeliest = RunFolder(chosen_run(None, None).dir)
    except JobError:
        return False
    is_run = name in known_names()
    if not (checkpoints := likeliest.reachable_checkpoints()):
        return not is_run
    from tenure.state import exporting

    _, newest = checkpoints[0]
    with holding(newest):
        objects = exporting.names_in(newest)
    if name in objects and is_run:
        note = (
            f"tenure: {name} names both a run and an object, and is taken for the object. For the "
            "whole run, give its folder with --run-dir"
        )
        print(printable(note), file=sys.stderr)
    if not is_run and objects and name not in objects:
        try:
            chosen_run(name, None)
        except JobError as error:
            others = f"Nor is it an object of the run {likeliest.name}: {', '.join(objects)}"
            raise JobError(f"{error}\n{others}") from None
    return name in objects or not is_run


def _checkpoint(client: Client, step: int | None) -> Path:
    """Returns this step's checkpoint, or else the newest. A live run is asked for a new one."""
    folder = RunFolder(client.dir)
    if step is None and folder.is_live():
        return Path(client.checkpoint().wait()["path"])
    found = dict(reversed(folder.reachable_checkpoints()))
    if not found:
        raise JobError(f"the run {folder.name} has no checkpoint")
    if step is not None and step not in found:
        raise JobError(
            f"there is no checkpoint of step {step}, only of {', '.join(map(str, found))}"
        )
    return found[max(found) if step is None else step]
