"""Why a job cannot be run: as an exception, and as a message."""

import enum

import attrs

from tenure.actors.runtime.errors import Fault


class JobError(ValueError):
    """The job, or what it was started with, cannot be run. Trying again would not help."""


@attrs.frozen
class Refusal:
    """What was asked cannot be done, and trying again would not help."""

    reason: str
    detail: str = ""


class Refused(JobError):
    """A `JobError` that another process met, with the user's traceback if there is one."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.reason)
        self.detail = refusal.detail


def refusal_from(error: JobError) -> Refusal:
    return Refusal(str(error), error.detail if isinstance(error, Refused) else "")


def refusal_of(error: BaseException, doing: str) -> Refusal:
    if isinstance(error, JobError):
        return Refusal(str(error))
    if isinstance(error, SystemExit):
        return Refusal(f"{doing} ended in sys.exit({error.code!r})")
    fault = Fault.of(error)
    return Refusal(f"{doing} raised {fault.summary}", fault.traceback)


class Kind(enum.StrEnum):
    """Of a failure. The values stand in `events.jsonl`."""

    ERROR = "error"
    REFUSAL = "refusal"
    """The API was misused, so trying again would not help."""
    EXIT = "exit"
    CLEAN_EXIT = "clean exit"
    MEMORY = "memory"
    CONNECTION = "connection"
    """A peer's doing, most likely."""
    DEATH = "death"
    HANG = "hang"
    DATA = "data"
    REQUESTED = "requested"
    HOST = "host"
    UNREAPED = "unreaped"
    """A killed process does not end."""
