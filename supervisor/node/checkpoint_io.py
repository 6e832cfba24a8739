"""This module runs one task in a checkpoint I/O actor, which lives only as long as that takes."""

from typing import Any

from tenure.actors.checkpoint_io.protocol import CHECKPOINT_IO, Open, OpenShards, Task
from tenure.actors.runtime.errors import ActorError
from tenure.job.errors import JobError, Refusal
from tenure.supervisor.node.context import Context
from tenure.supervisor.node.retrying import Interrupted, retrying
from tenure.supervisor.policy.generation import ImportedJob


async def run_checkpoint_task(context: Context, job: ImportedJob, message: Task) -> Any:
    """Forks the actor from the template that has imported this job, and returns its answer.

    An actor that dies is replaced. If that keeps happening, the answer is a `Refusal`.
    """
    doing = f"{'reading' if isinstance(message, Open | OpenShards) else 'writing'} a checkpoint"

    async def try_once() -> Any:
        child = await context.templates.fork(
            job, "checkpoint_io", CHECKPOINT_IO, lambda message: None, job.code
        )
        context.record("checkpoint_io").add_incarnation(child)
        try:
            with context.waits.watching(doing, lambda: [child]):
                return await child.ask(message)
        except ActorError as error:
            raise Interrupted(Refusal(str(error))) from None
        finally:
            await child.stop(0)

    try:
        return await retrying(try_once)
    except JobError as error:
        return Refusal(str(error))
