"""This module has `tenure top`, and attaches the dashboard for `--tui` as well."""

import signal
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from tenure.cli.options import BareRun, RunDir, RunName, chosen_run, complete_name
from tenure.job.errors import JobError
from tenure.supervisor.client import Client
from tenure.supervisor.records.finding import find_named, words_for
from tenure.supervisor.records.folder import RunFolder


def top(
    run: BareRun = None,
    others: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[OTHER]...",
            help="Other runs, whose curves are drawn over those of the first.",
            autocompletion=complete_name,
            show_default=False,
        ),
    ] = None,
    name: RunName = None,
    run_dir: RunDir = None,
    once: Annotated[
        bool, typer.Option("--once", help="Print the dashboard once, and exit.")
    ] = False,
    readonly: Annotated[
        bool, typer.Option("--readonly", help="Turn off the keys that change the run.")
    ] = False,
) -> None:
    """Watch a run in a live dashboard.

    Press `?` there for the keys. Leaving the dashboard never ends the run.

        tenure top baseline low-lr
    """
    client = chosen_run(name, run_dir, run, only_looks=True)
    compared = [Client(find_named(each)) for each in others or ()]
    if once:
        from tenure.tui.once import print_once

        return print_once(client, compared)
    require_terminal("use --once, or `tenure status`")
    attach(client, readonly, compared)


def require_terminal(advice: str) -> None:
    """Raises `JobError`, ending in `advice`, unless both input and output are a terminal."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise JobError(f"the dashboard needs a terminal; {advice}")


def attach(client: Client, readonly: bool = False, others: Sequence[Client] = ()) -> None:
    """Shows the dashboard until the user leaves it. That never ends the run."""
    from tenure.tui.app import Dashboard

    # Even under nohup, a hang-up should end the dashboard. It would only spin on the dead input.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    dashboard = Dashboard(client, readonly, others)
    dashboard.run()
    client = dashboard.overview.client  # The user may have switched to another run.
    where = words_for(RunFolder(client.dir))
    if client.live:
        print("The run goes on.")
        print(f"  attach again:  tenure top {where}")
        print(f"  stop it:       tenure stop {where}")
    else:
        print(f"The run has ended. See: tenure report {where}")
    if dashboard.return_code:
        raise typer.Exit(1)
