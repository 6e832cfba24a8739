"""The `tenure` command. Exit status: 0 done, 1 the run or request failed, 2 wrong input."""

import sys

import typer

from ..actors.job import JobError
from ..supervisor.client import RequestFailed
from . import check, operate, show, start, top

app = typer.Typer(
    help="Supervised PyTorch training that survives crashes and code changes.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (
    *(start.start, show.status, top.top, show.logs, show.stack, show.report),
    *(operate.replace, operate.workers, operate.pause, operate.resume, operate.checkpoint),
    *(operate.stop, check.check, start.demo),
):
    app.command()(_command)
app.command("list")(show.list_runs)


def main() -> None:
    try:
        app(prog_name="tenure")
    except (JobError, RequestFailed, TimeoutError) as error:
        if detail := getattr(error, "detail", ""):
            print(detail.rstrip(), file=sys.stderr)
        print(f"tenure: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, JobError) else getattr(error, "exit_status", 1))
