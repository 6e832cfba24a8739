"""This module has the one loop that restarts actors, for training and for `tenure.Supervisor`.

Its user supplies a coroutine function that runs one incarnation: it starts the process, works with
it, reports its end in whatever words suit, and returns one of the three outcomes below.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import attrs

from tenure.actors.runtime.restart import RestartPolicy

Result = TypeVar("Result")


@attrs.frozen
class Succeeded(Generic[Result]):
    """The actor is not needed any more, and `keep_alive` returns this result."""

    result: Result


@attrs.frozen
class Died:
    """The incarnation has failed, which counts against the policy's budget."""

    error: Exception
    """`keep_alive` raises this if the budget is spent."""
    at_s: float = attrs.Factory(time.monotonic)


@attrs.frozen
class Excused:
    """The incarnation has ended through no fault of its own, which ends a series of failures."""


async def keep_alive(
    run_incarnation: Callable[[], Awaitable[Succeeded[Result] | Died | Excused]],
    policy: RestartPolicy,
    sleep: Callable[[float], Awaitable[None]] = asyncio.sleep,
) -> Result:
    """Runs one incarnation after another, until one succeeds or the policy gives up.

    An exception from `run_incarnation` ends the loop at once. So does cancelling it, which leaves
    the process to the caller.
    """
    while True:
        outcome = await run_incarnation()
        if isinstance(outcome, Succeeded):
            return outcome.result
        if isinstance(outcome, Excused):
            policy.on_recovery()
            await sleep(0.0)
        elif (pause_s := policy.on_failure(outcome.at_s)) is not None:
            await sleep(pause_s)
        else:
            raise outcome.error
