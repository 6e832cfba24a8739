"""This package is the `tenure` command, and this module lists its subcommands.

Typer builds each subcommand's options from its function's signature, and shows its docstring as
help. That is Markdown, and the manual's reference of the commands is made from it too.

Every subcommand's module is imported at each start. So those modules import torch, Textual and the
supervisor only inside the functions that need them, which keeps `tenure status` quick.
"""

import os
import signal
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from tenure.cli import (
    check,
    checkpoints,
    compare,
    export,
    fork,
    listing,
    operate,
    past,
    report,
    show,
    start,
    top,
)
from tenure.cli.doctor import command as doctor
from tenure.job.errors import JobError
from tenure.supervisor.client import RequestFailed
from tenure.supervisor.records.console import printable

_PANELS: dict[str, dict[str, Any]] = {
    "Start or continue a run": {"run": start.run, "start": start.start},
    "Watch a run": {
        "status": show.status,
        "top": top.top,
        "logs": show.logs,
        "stack": show.stack,
        "profile": operate.profile,
        "report": report.report,
    },
    "Change a live run": {
        "replace": operate.replace,
        "pause": operate.pause,
        "resume": operate.resume,
        "workers": operate.workers,
        "stop": operate.stop,
    },
    "Experiments": {
        "list": listing.list_runs,
        "fork": fork.fork,
        "compare": compare.compare,
    },
    "Checkpoints and earlier steps": {
        "checkpoint": operate.checkpoint,
        "checkpoints": checkpoints.checkpoints,
        "export": export.export,
        "rewind": past.rewind,
        "replay": past.replay,
        "samples": past.samples,
    },
    "Try Tenure out": {"demo": start.demo, "check": check.check, "doctor": doctor.doctor},
}


class _Commands(TyperGroup):
    """Shows its help in panels, but its errors as plain lines, which a log keeps whole."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        self.rich_markup_mode = None
        return super().main(*args, **kwargs)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        self.rich_markup_mode = "markdown"
        _leave_out_types(self.get_params(ctx))
        super().format_help(ctx, formatter)


class _Subcommand(TyperCommand):
    """Shows its usage as one would type it, and says where an unknown option may belong."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [each for each in self.params if each.param_type_name == "argument"]
        return ["[OPTIONS]", *(each.metavar or str(each.name).upper() for each in arguments)]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        _leave_out_types(self.get_params(ctx))
        super().format_help(ctx, formatter)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as caught:
            error: Any = caught  # Typer does not export the class of this error.
            is_unknown = type(error).__name__ == "NoSuchOption"
            if is_unknown and any(each.name == "args" for each in self.params):
                error.message = (
                    f"{error.message.rstrip('.')}. Your program's own options go after --"
                )
            raise


def _leave_out_types(parameters: list[Any]) -> None:
    """Keeps `<bool>`, `<str>` and `[x>=1]` out of the help, for which Typer has no setting."""
    for each in parameters:
        value = each.metavar if each.param_type_name == "option" else None
        each.display_type_rich = lambda ctx, value=value: value
        each._get_number_range_help_str = lambda: None


app = typer.Typer(
    cls=_Commands,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["--help", "-h"]},
)
for _panel, _commands in _PANELS.items():
    for _name, _command in _commands.items():
        app.command(_name, cls=_Subcommand, rich_help_panel=_panel)(_command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from tenure.supervisor.node.profile import version

        print(f"tenure {version()}")
        raise typer.Exit


@app.callback()
def _tenure(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print Tenure's version."
        ),
    ] = False,
) -> None:
    """Tenure keeps PyTorch training going through crashes, stops and changes to its code.

    Begin with `tenure run train.py` where you would type `python train.py`. `tenure COMMAND --help`
    explains each command. Those that act on a live run work only on that run's machine.

    A command exits with 0 if it is done, 1 if the run or the request failed, and 2 for wrong input.
    """


def _reset_inherited_state() -> None:
    """Undoes what a launcher may have left: closed standard streams, and an ignored SIGCHLD.

    While SIGCHLD is ignored, the kernel discards the exit status of every child. While a standard
    stream is closed, the next file to be opened takes its number and receives our output.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
            os.set_inheritable(number, True)
            setattr(sys, name, open(number, "w" if number else "r", closefd=False))  # noqa: SIM115


def main() -> None:
    """Runs the command, and turns errors that a user can mend into a line and an exit status."""
    _reset_inherited_state()
    try:
        app(prog_name="tenure")
    except (JobError, RequestFailed, TimeoutError) as error:
        if detail := getattr(error, "detail", ""):
            print(printable(detail.rstrip()), file=sys.stderr)
        print(printable(f"tenure: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, JobError) else getattr(error, "exit_status", 1))
    except OSError as error:
        if error.filename is None:
            raise
        print(printable(f"tenure: {error.filename}: {error.strerror}"), file=sys.stderr)
        sys.exit(2)
