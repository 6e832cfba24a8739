"""One line of the report."""

from collections.abc import Callable
from typing import Literal

import attrs


class CheckFailed(Exception):
    pass


class CheckSkipped(Exception):
    pass


@attrs.frozen
class Finding:
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str
    output: str = ""
    """Of the run that failed."""


def examine(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, "passed", check())
    except CheckSkipped as reason:
        return Finding(name, "skipped", str(reason))
    except CheckFailed as failure:
        return Finding(name, "failed", *failure.args)
    except Exception as error:  # The other lines are still worth having.
        return Finding(name, "failed", f"{type(error).__name__}: {error}")
