"""What the control socket's requests do to a run."""

import asyncio
from collections.abc import Callable
from typing import Any

import cattrs

from ..actors.job import JobError, whole
from ..actors.messages import Refusal
from ..actors.runtime.child import Child
from .context import Seat
from .plan import count
from .replacement import Wish
from .status import ROLES, Status
from .term import REQUESTED
from .training import ENDED, Training

Progress = Callable[[str], None]
Result = dict[str, Any]
_MOST_WORKERS = 1024


class BadRequest(ValueError):
    """The request itself is wrong, as opposed to one that was tried and failed."""


class Requests:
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

    async def _operate(self, request: dict[str, Any], progress: Progress) -> Result:
        match request:
            case {"request": "replace"}:
                return await self._replace(request, progress)
            case {"request": "pause"}:
                return await self._pause()
            case {"request": "resume"}:
                return await self._resume()
            case {"request": "checkpoint"}:
                return await self._checkpoint(progress)
        raise BadRequest(f"not a request: {str(request)[:100]}")

    async def _until(self, condition: Callable[[], object]) -> None:
        training = self._training
        await self._context.until(lambda: condition() or training.state in ENDED)
        if training.state in ENDED:
            raise JobError(f"the run has ended: {training.summary or training.state}")

    async def _replace(self, request: dict[str, Any], progress: Progress) -> Result:
        training = self._training
        try:
            wish = cattrs.structure(request, Wish)
            for name in ("microbatch", "ranks"):
                whole(name, 1 if request.get(name) is None else request[name])
        except (cattrs.BaseValidationError, JobError) as error:
            raise BadRequest(str(error)) from None
        progress("importing the new code")
        try:
            replacement = await training.stage(wish)
            if (total := replacement.setup.plan.schedule.total_steps) < training.step:
                raise JobError(f"the new job has {total} steps, and the run is at {training.step}")
            progress("waiting for a boundary between steps")
            training.waiting = replacement
            training.interrupt()
            await self._context.until(lambda: not training.waiting or training.state in ENDED)
            progress("trying the new code")
            replacement.verdict.add_done_callback(self._context.notify)
            await self._context.until(lambda: replacement.verdict.done() or training.state in ENDED)
            if not replacement.verdict.done():
                raise JobError(f"the run ended before it could be replaced: {training.summary}")
            if isinstance(verdict := replacement.verdict.result(), JobError):
                await self._context.until(training.is_settled)
                raise verdict
            return verdict
        finally:
            training.retire_others()

    async def _pause(self) -> Result:
        training = self._training
        training.parked = training.parked or "paused"
        training.interrupt()
        await self._until(lambda: training.state == training.parked)
        return {"message": f"{training.state} at step {training.step}", "step": training.step}

    async def _resume(self) -> Result:
        training, step = self._training, self._training.step
        if not training.parked:
            return {"message": "the run is not paused", "step": step}
        training.parked = training.failure = None
        self._context.journal.say("unpaused", f"resuming from step {step}", step=step)
        self._context.notify()
        await self._context.until(training.is_settled)
        if training.failure:
            raise JobError(str(training.failure))
        return {"message": f"resumed from step {step}", "step": step}

    async def _checkpoint(self, progress: Progress) -> Result:
        training, snapshots, step = self._training, self._training.snapshots, self._training.step
        asked = None

        def is_covered() -> bool:
            nonlocal asked
            if training.state in ("paused", "held") or (
                snapshots.current and snapshots.position.step >= step
            ):
                return True
            if training.term and training.term.entered and training.term is not asked:
                asked = training.term
                asked.ask_for_snapshot()
            return False

        await self._context.until(lambda: is_covered() or training.state in ENDED)
        if (snapshot := snapshots.current) is None:
            raise JobError("there is nothing to save: the job has not reached its loop")
        progress(f"writing step {snapshot.position.step}")
        path = await training.save(snapshot, completed=training.state == "completed")
        if isinstance(path, Refusal):
            raise JobError(path.reason)
        return {"message": f"saved {path}", "path": str(path), "step": snapshot.position.step}

    def _workers(self, workers: Any) -> Result:
        if type(workers) is not int or not 0 <= workers <= _MOST_WORKERS:
            raise BadRequest(f"workers must be from 0 to {_MOST_WORKERS}, not {workers!r}")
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
