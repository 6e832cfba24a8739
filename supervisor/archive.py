"""Hands one checkpoint to an archivist, a fork that lives only as long as that takes."""

from typing import Any

from ..actors.archivist.protocol import ARCHIVIST, Open, Write
from ..actors.errors import JobError, Refusal
from ..actors.runtime.errors import ActorError
from .context import Context
from .generations import Generation

_ATTEMPTS = 3


async def archive(context: Context, generation: Generation, message: Write | Open) -> Any:
    """The archivist's answer, or a `Refusal` if one after another dies."""
    for _ in range(_ATTEMPTS):
        try:
            child = await context.templates.fork(
                generation, "archivist", ARCHIVIST, lambda message: None, generation.code
            )
            context.seat("archivist").fill(child)
            try:
                return await child.ask(message)
            finally:
                await child.stop(0)
        except (ActorError, JobError) as error:
            reason = str(error)
    return Refusal(reason)
