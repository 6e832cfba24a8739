"""This module is the command `tenure export`, which writes a run's kept state to one file."""

from pathlib import Path
from typing import Annotated

import typer

from tenure.cli.options import RunDir, check_output
from tenure.job.errors import JobError
from tenure.state.store import holding
from tenure.supervisor.client import Client, connect
from tenure.supervisor.records.console import printable
from tenure.supervisor.records.folder import RunFolder


def export(
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A .pt or a .safetensors file.")],
    run_dir: RunDir = None,
    step: Annotated[int | None, typer.Option(metavar="N", help="That checkpoint.")] = None,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="Only this.")] = None,
) -> None:
    """Write the kept state of a live or ended run to one file, with every tensor whole."""
    from tenure.state import exporting  # The other commands do without torch.

    check_output(out)
    source = _checkpoint(connect(run_dir), step)
    with holding(source):
        step, left_out = exporting.export(source, out, name)
    message = f"exported step {step} to {out}"
    if left_out:
        message += f", without {left_out}"
    typer.echo(printable(message))


def _checkpoint(client: Client, step: int | None) -> Path:
    """Returns this step's checkpoint, or else the newest. A live run is asked for a new one."""
    folder = RunFolder(client.dir)
    if step is None and folder.is_live():
        return Path(client.checkpoint().wait()["path"])
    found = dict(reversed(folder.reachable_checkpoints()))
    if not found:
        raise JobError(f"{folder.path} has no checkpoint")
    if step is not None and step not in found:
        raise JobError(
            f"there is no checkpoint of step {step}, only of {', '.join(map(str, found))}"
        )
    return found[max(found) if step is None else step]
