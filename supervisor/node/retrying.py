"""This module serves work that may not get done: its process dies, or a later order cancels it.

Such work runs in a process that lives for one task, like importing the job or writing a
checkpoint. The death of that process need not be the task's fault, so a new one tries again.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from tenure.actors.runtime.keep_alive import Died, Succeeded, keep_alive
from tenure.actors.runtime.restart import RestartPolicy
from tenure.job.errors import JobError, Refused

_MAX_RESTARTS = 3

Result = TypeVar("Result")


class Interrupted(Refused):
    """A process died before it had done its task. Another process may succeed."""


async def retrying(try_once: Callable[[], Awaitable[Result]]) -> Result:
    """Returns the result of the first try that is not `Interrupted`, or raises the fourth's."""

    async def run_incarnation() -> Succeeded[Result] | Died:
        try:
            return Succeeded(await try_once())
        except Interrupted as error:
            return Died(error)

    return await keep_alive(run_incarnation, RestartPolicy(max_restarts=_MAX_RESTARTS))


async def unless_abandoned(work: "asyncio.Future[Result]") -> Result:
    """Returns the work's result, or raises `JobError` if somebody else has cancelled the work.

    Awaiting the work itself would cancel the waiter too, which could then answer nobody.
    """
    await asyncio.wait([work])
    if work.cancelled():
        raise JobError("that has been abandoned")
    return work.result()
