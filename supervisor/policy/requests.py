"""Turns a request, as a client sends it in JSON, into an event for the run's machine."""

from collections.abc import Sequence
from typing import Any

import cattrs

from tenure.job.declaration import whole
from tenure.job.errors import JobError
from tenure.job.skips import parse_span
from tenure.supervisor.policy.events import (
    CheckpointAsked,
    PauseAsked,
    ReplaceAsked,
    ReplaceRequest,
    RequestEvent,
    ResumeAsked,
    Rewind,
    RewindAsked,
)

OPERATIONS = ("replace", "pause", "resume", "checkpoint", "rewind")
"""The requests that concern the whole run, and so go to the machine."""


class BadRequest(ValueError):
    """The request itself is wrong, as opposed to one that was tried and failed."""


def parse_rewind(step: int, skips: Sequence[str]) -> Rewind:
    """Reads a rewind's options. Skipping a step before `step` goes back to before that one."""
    spans = tuple(parse_span(str(text)) for text in skips if text != "none")
    step = min([whole("the step", step, 0), *(first - 1 for first, _ in spans)])
    return Rewind(step, spans, "none" in skips)


def parse_request(number: int, request: dict[str, Any]) -> RequestEvent:
    """Returns the event for a request, or raises `BadRequest`."""
    match request:
        case {"request": "replace"}:
            try:
                for name in ("microbatch", "ranks"):
                    whole(name, 1 if request.get(name) is None else request[name])
                return ReplaceAsked(number, cattrs.structure(request, ReplaceRequest))
            except (cattrs.BaseValidationError, JobError) as error:
                raise BadRequest(str(error)) from None
        case {"request": "rewind", "step": step, "skip": list(skips)}:
            try:
                return RewindAsked(number, parse_rewind(step, skips))
            except JobError as error:
                raise BadRequest(str(error)) from None
        case {"request": "pause"}:
            return PauseAsked(number)
        case {"request": "resume"}:
            return ResumeAsked(number)
        case {"request": "checkpoint"} if isinstance(request.get("to"), str | None):
            return CheckpointAsked(number, request.get("to"))
    raise BadRequest(f"not a request: {str(request)[:100]}")
