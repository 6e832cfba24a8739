"""This module finds out why the user's code has called `sys.exit`, in that code's own words.

Command-line libraries print their complaint and then exit with a number. What they printed is in
the log of whichever rank they ran on, but it can also be had from the exception. Argparse still has
it in a frame, and Hydra and Typer exit while they handle an exception of their own.
"""

import argparse
import traceback

from tenure.actors.runtime.errors import Fault

# The errors of these packages are written for the user, who has no use for their tracebacks.
_SPEAKING_PLAINLY = ("hydra", "click", "typer", "absl")
_HYDRA_REPORTER = "hydra._internal.utils"
_MOST_CHARACTERS = 500


def complaint_of(exit: SystemExit) -> Fault | None:
    """Returns the complaint behind a failing exit, or None if only the code's output can tell."""
    if not exit.code:
        return None
    if not isinstance(exit.code, int):
        return Fault(_one_line(str(exit.code)))
    for frame, _ in traceback.walk_tb(exit.__traceback__):
        names = frame.f_locals if frame.f_code.co_name == "error" else {}
        if isinstance(parser := names.get("self"), argparse.ArgumentParser) and "message" in names:
            return Fault(_one_line(f"{parser.prog}: error: {names['message']}"))
    cause = exit.__cause__ or exit.__context__
    if not isinstance(cause, Exception):
        return None
    if _speaks_plainly(cause):
        return Fault(_one_line(getattr(cause, "format_message", cause.__str__)()))
    fault = Fault.of(cause)
    return Fault(f"sys.exit({exit.code}) after {fault.summary}", fault.traceback)


def error_behind(error: BaseException) -> BaseException:
    """Returns the error itself, or the one that Hydra has turned into this exit.

    Hydra prints any exception of the function that it runs, and exits. The script has not chosen
    to end, so that is a crash like any other.
    """
    if not isinstance(error, SystemExit) or not isinstance(cause := error.__context__, Exception):
        return error
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_hydras_exit = bool(frames) and frames[-1].f_globals.get("__name__") == _HYDRA_REPORTER
    return cause if is_hydras_exit and not _speaks_plainly(cause) else error


def _speaks_plainly(error: Exception) -> bool:
    return type(error).__module__.partition(".")[0] in _SPEAKING_PLAINLY


def _one_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _MOST_CHARACTERS else f"{line[:_MOST_CHARACTERS]}…"
