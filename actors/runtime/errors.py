"""What can go wrong between actors, and exceptions in a form that crosses a pipe."""

import os
import traceback

import attrs

_HERE = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_MACHINERY = ("actors", "supervisor", "cli", "scripts", "job", "data", "state", "loop", "extras")
_OURS = tuple(os.path.join(_HERE, folder, "") for folder in _MACHINERY)


def is_ours(filename: str) -> bool:
    """Whether a frame in this file is machinery that a user need not see."""
    return filename.startswith(_OURS) or filename.startswith("<frozen importlib")


@attrs.frozen
class Fault:
    """An exception as text: its last line, and its traceback without Tenure's own frames."""

    summary: str
    traceback: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Fault":
        described = traceback.TracebackException.from_exception(error)
        _hide_ours(described)
        first_line = str(error).strip().partition("\n")[0]
        name = type(error).__name__
        return cls(f"{name}: {first_line}" if first_line else name, "".join(described.format()))


def _hide_ours(described: traceback.TracebackException) -> None:
    theirs = [frame for frame in described.stack if not is_ours(frame.filename)]
    # With none of the user's frames, ours are the only clue, unless the error has its own place.
    if theirs or getattr(described, "lineno", None):
        described.stack = traceback.StackSummary.from_list(theirs)
    for linked in (described.__cause__, described.__context__):
        if linked is not None:
            _hide_ours(linked)


class ActorError(Exception):
    """The base of the actor runtime's errors."""


class UndeclaredMessage(ActorError, TypeError):
    """The receiver does not list this message's class in `accepts`. Nothing was sent."""


class AskTimeout(ActorError, TimeoutError):
    """No answer came in time. The actor may still handle the message; its answer is dropped."""


class ActorDied(ActorError):
    """The actor died before it answered, or its supervisor has given up."""


class RemoteError(ActorError):
    """The actor raised while answering. `traceback` is the text of its own traceback."""

    def __init__(self, actor: str, fault: Fault) -> None:
        super().__init__(f"{actor} raised {fault.summary}\n\n{fault.traceback}")
        self.fault = fault
        self.traceback = fault.traceback
