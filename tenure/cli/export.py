"""`tenure export`: a run's kept state as one file of whole tensors."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tenure.cli.options import RunDir, check_output
from tenure.job.errors import JobError
from tenure.supervisor.client import connect
from tenure.supervisor.records.console import printable
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.retention import holding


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
    typer.echo(
        printable(f"exported step {step} to {out}" + f", without {left_out}" * bool(left_out))
    )


def _checkpoint(client: Any, step: int | None) -> Path:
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
