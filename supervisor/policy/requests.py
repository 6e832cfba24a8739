"""From a request as a client sends it, to the event that the run's machine takes."""

from typing import Any

import cattrs

from ...actors.errors import JobError
from ...actors.job import whole
from .events import CheckpointAsked, PauseAsked, ReplaceAsked, RequestEvent, ResumeAsked, Wish

OPERATIONS = ("replace", "pause", "resume", "checkpoint")


class BadRequest(ValueError):
    """The request itself is wrong, as opposed to one that was tried and failed."""


def parse_request(number: int, request: dict[str, Any]) -> RequestEvent:
    match request:
        case {"request": "replace"}:
            try:
                for name in ("microbatch", "ranks"):
                    whole(name, 1 if request.get(name) is None else request[name])
                return ReplaceAsked(number, cattrs.structure(request, Wish))
            except (cattrs.BaseValidationError, JobError) as error:
                raise BadRequest(str(error)) from None
        case {"request": "pause"}:
            return PauseAsked(number)
        case {"request": "resume"}:
            return ResumeAsked(number)
        case {"request": "checkpoint"} if isinstance(request.get("to"), str | None):
            return CheckpointAsked(number, request.get("to"))
    raise BadRequest(f"not a request: {str(request)[:100]}")
