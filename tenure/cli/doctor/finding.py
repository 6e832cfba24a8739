"""This module turns the outcome of one check into one line of the doctor's report.

A check is a function that returns what it has found, or raises one of the two exceptions here.
"""

from collections.abc import Callable
from typing import Literal

import attrs


class CheckFailed(Exception):
    """The check has failed. Its arguments are the reason and, optionally, a run's output."""


class CheckSkipped(Exception):
    """The check does not apply to this machine, for the reason given."""


@attrs.frozen
class Finding:
    """A `Finding` is one check's outcome. Its fields are the keys of `tenure doctor --json`."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str
    output: str = ""
    """The end of the output of the run that failed, if the check had a run."""


def examine(name: str, check: Callable[[], str]) -> Finding:
    """Runs a check. Whatever it raises becomes a finding, so that the other checks still run."""
    try:
        return Finding(name, "passed", check())
    except CheckSkipped as reason:
        return Finding(name, "skipped", str(reason))
    except CheckFailed as failure:
        return Finding(name, "failed", *failure.args)
    except Exception as error:
        return Finding(name, "failed", f"{type(error).__name__}: {error}")
