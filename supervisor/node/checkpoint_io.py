"""Hands one checkpoint to an archivist, a fork that lives only as long as that takes."""

from typing import Any

from tenure.actors.checkpoint_io.protocol import ARCHIVIST, Open, OpenParts, Task
from tenure.actors.runtime.errors import ActorError
from tenure.job.errors import JobError, Refusal
from tenure.supervisor.node.context import Context
from tenure.supervisor.node.generations import Generation
from tenure.supervisor.node.retrying import Interrupted, retrying


async def archive(context: Context, generation: Generation, message: Task) -> Any:
    """The archivist's answer, or a `Refusal` if one after another dies."""
    doing = f"{'reading' if isinstance(message, Open | OpenParts) else 'writing'} a checkpoint"

    async def attempt() -> Any:
        child = await context.templates.fork(
            generation, "archivist", ARCHIVIST, lambda message: None, generation.code
        )
        context.seat("archivist").fill(child)
        try:
            with context.waits.watching(doing, lambda: [child]):
                return await child.ask(message)
        except ActorError as error:
            raise Interrupted(Refusal(str(error))) from None
        finally:
            await child.stop(0)

    try:
        return await retrying(attempt)
    except JobError as error:
        return Refusal(str(error))
