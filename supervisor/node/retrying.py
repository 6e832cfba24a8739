"""Work that may not get done: tried again when a helper dies, or called off by a later order."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

from tenure.job.errors import JobError, Refused

_ATTEMPTS = 4

Result = TypeVar("Result")


class Interrupted(Refused):
    """This try has failed, and another may not."""


async def retrying(try_once: Callable[[], Awaitable[Result]]) -> Result:
    """Raises the last try's `Interrupted`."""
    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(Interrupted):
            return await try_once()
    return await try_once()


async def unless_abandoned(work: "asyncio.Future[Result]") -> Result:
    """Its result. If it is called off, whoever waits for it gets an error that can be passed on."""
    await asyncio.wait([work])
    if work.cancelled():
        raise JobError("that has been abandoned")
    return work.result()
