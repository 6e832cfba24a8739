"""Why a job cannot be run, as an exception and as a message; and the kinds of failure."""

import enum

import attrs

from tenure.actors.runtime.errors import Fault
from tenure.job.complaints import complaint_of


class JobError(ValueError):
    """The job, or what it was started with, cannot be run. Trying again would not help."""


@attrs.frozen
class Refusal:
    """An actor's answer that what was asked cannot be done, and that trying again would not help.

    It is the form in which a `JobError`, or an error in the job's own code, passes between
    processes.
    """

    reason: str
    detail: str = ""
    """The user's traceback, if there is one."""
    needs_gpu: bool = False
    """It is refused only while the consumers have the GPUs."""
    is_unexplained: bool = False
    """The code has exited, and only what it has printed can tell why."""


class Refused(JobError):
    """A `Refusal` raised as an exception, in the process that has received it."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.reason)
        self.refusal = refusal
        self.detail = refusal.detail


def refusal_from(error: JobError) -> Refusal:
    """Returns the message for a `JobError`, with the traceback that it may have come with."""
    return error.refusal if isinstance(error, Refused) else Refusal(str(error))


def refusal_of(error: BaseException, doing: str) -> Refusal:
    """Returns the message for any error of the job's code. `doing` is as in "the sampler"."""
    if isinstance(error, JobError):
        return Refusal(str(error))
    if isinstance(error, SystemExit):
        if complaint := complaint_of(error):
            return Refusal(f"{doing} failed: {complaint.summary}", complaint.traceback)
        return Refusal(f"{doing} called sys.exit({error.code!r})", is_unexplained=True)
    fault = Fault.of(error)
    return Refusal(f"{doing} raised {fault.summary}", fault.traceback)


class FailureKind(enum.StrEnum):
    """What kind of failure has ended an attempt.

    The supervisor decides by this, and never by a message's wording. The values are written to
    `events.jsonl`.
    """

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
