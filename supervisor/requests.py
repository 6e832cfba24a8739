"""The control socket's requests, and those of them that each host serves by itself."""

import abc
import asyncio
from collections.abc import Callable
from typing import Any

from ..actors.errors import JobError
from ..actors.runtime.child import Child
from .context import Seat
from .plan import MOST_WORKERS, count
from .status import ROLES, Status
from .term import REQUESTED
from .training import ENDED, Training

Progress = Callable[[str], None]
Result = dict[str, Any]


class BadRequest(ValueError):
    """The request itself is wrong, as opposed to one that was tried and failed."""


class Requests(abc.ABC):
    def __init__(self, training: Training, status: Status) -> None:
        self._training = training
        self._context = training.context
        self._status = status
        self._turn = asyncio.Lock()

    async def handle(self, request: dict[str, Any], progress: Progress) -> Result:
        """Raises `BadRequest`, or `JobError` if it cannot be done."""
        training = self._training
        match request:
            case {"request": "status"}:
                return await self._status.fresh()
            case {"request": "history"}:
                return self._status.history()
            case {"request": "report"}:
                return training.costs.report(training.costs.ended, training.term).to_json()
            case {"request": "stack", "actor": str() | None as name}:
                return await self._stacks(name)
            case {"request": "actor", "actor": str(name)}:
                exit = self._seat(name).last_exit
                return {"cause": exit and exit.cause, "detail": exit and exit.detail}
            case {"request": "stop"}:
                self.stop()
                await self._context.until(lambda: training.state in ENDED)
                if training.unsaved:
                    raise JobError(training.summary)
                return {"message": training.summary, "step": training.step}
            # These two take no turn: an earlier request may be waiting for samples, or be stuck.
            case {"request": "workers", "count": workers}:
                await self._until(lambda: training.prepared)
                return self._workers(workers)
            case {"request": "restart", "actor": str(name)}:
                await self._until(lambda: training.prepared)
                return await self._restart(name)
            case {"request": "replace" | "pause" | "resume" | "checkpoint"}:
                if self._turn.locked():
                    progress("waiting for an earlier request")
                async with self._turn:
                    await self._until(lambda: training.prepared)
                    return await self._operate(request, progress)
        raise BadRequest(f"not a request: {str(request)[:100]}")

    def stop(self) -> None:
        self._training.stopping = True
        self._training.interrupt()

    @abc.abstractmethod
    async def _operate(self, request: dict[str, Any], progress: Progress) -> Result:
        """A request that concerns the whole run, and not this host alone."""

    async def _until(self, condition: Callable[[], object]) -> None:
        training = self._training
        await self._context.until(lambda: condition() or training.state in ENDED)
        if training.state in ENDED:
            raise JobError(f"the run has ended: {training.summary or training.state}")

    def _workers(self, workers: Any) -> Result:
        if type(workers) is not int or not 0 <= workers <= MOST_WORKERS:
            raise BadRequest(f"workers must be from 0 to {MOST_WORKERS}, not {workers!r}")
        self._training.set_workers(workers)
        message = f"{count(workers, 'worker')} now"
        self._context.journal.say("workers", message, workers=workers)
        return {"message": message, "workers": workers}

    async def _restart(self, name: str) -> Result:
        if (child := self._seat(name).occupant) is None:
            raise JobError(f"{name} is not running")
        child.kill(REQUESTED)
        await child.wait()
        return {"message": f"{name} is restarting"}

    async def _stacks(self, name: str | None) -> Result:
        seats = [self._seat(name)] if name else self._seats()
        children = [seat.occupant for seat in seats if seat.occupant]

        async def stack(child: Child) -> str:
            return "It is stopped by a signal." if child.stopped else await child.stack()

        stacks = await asyncio.gather(*map(stack, children))
        return {child.name: text for child, text in zip(children, stacks, strict=True)}

    def _seats(self) -> list[Seat]:
        return [seat for seat in self._context.seats.values() if seat.role in ROLES]

    def _seat(self, name: str) -> Seat:
        seats = self._seats()
        for seat in seats:
            if name in (seat.name, seat.role):
                return seat
        raise BadRequest(f"there is no actor {name!r}, only {', '.join(s.name for s in seats)}")
