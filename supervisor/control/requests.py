"""The control socket's requests, and those of them that each host serves by itself."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from tenure.actors.consumer.protocol import StartProfile
from tenure.actors.runtime.child import Ending, Exit
from tenure.job.errors import JobError
from tenure.supervisor.control.course import Course
from tenure.supervisor.control.status import ROLES, Status
from tenure.supervisor.node.context import ActorRecord
from tenure.supervisor.node.waits import stacks_of
from tenure.supervisor.plan import MOST_WORKERS, count
from tenure.supervisor.policy.requests import OPERATIONS, BadRequest

Result = dict[str, Any]


class Requests:
    def __init__(
        self,
        course: Course,
        status: Status,
        stop: Callable[[], None],
        parted: Callable[[], Awaitable[object]],
    ) -> None:
        """`parted` returns once the trackers and the mirror have had their last turn."""
        self._parted = parted
        self._course = course
        self._node = course.node
        self._context = course.node.context
        self._status = status
        self._stop = stop

    async def handle(
        self, request: dict[str, Any], report: Callable[[str], None], left: "asyncio.Future[bool]"
    ) -> Result:
        """Raises `BadRequest`, or `JobError` if it cannot be done."""
        node = self._node
        match request:
            case {"request": "status"}:
                return await self._status.fresh()
            case {"request": "history"}:
                return self._status.history()
            case {"request": "report"}:
                return node.costs.report(node.costs.ended, node.rank_group).to_json()
            case {"request": "stack", "actor": str() | None as name}:
                return await self._stacks(name)
            case {"request": "actor", "actor": str(name)}:
                exit = self._seat(name).last_exit
                return {"cause": exit and exit.cause, "detail": exit and exit.detail}
            case {"request": "stop"}:
                return await self._stopped()
            case {"request": "workers", "count": workers}:
                await self._until_begun()
                return self._workers(workers)
            case {"request": "restart", "actor": str(name)}:
                await self._until_begun()
                return await self._restart(name)
            case {"request": "profile", "steps": steps}:
                await self._until_begun()
                return await self._profile(steps)
            case {"request": str(name)} if name in OPERATIONS:
                await self._until_begun()
                return await self._course.operate(request, report, left)
        raise BadRequest(f"not a request: {str(request)[:100]}")

    async def _stopped(self) -> Result:
        self._stop()
        view = self._status.view
        await self._context.until(lambda: view().has_ended or view().unsaved)
        if view().unsaved:
            raise JobError(view().summary or view().failure)
        await self._parted()
        return {"message": view().summary, "step": self._node.step}

    async def _until_begun(self) -> None:
        view = self._status.view
        await self._context.until(lambda: self._node.has_begun or view().has_ended)
        if view().has_ended:
            raise JobError(f"the run has ended: {view().summary or view().state}")

    def _workers(self, workers: Any) -> Result:
        if type(workers) is not int or not 0 <= workers <= MOST_WORKERS:
            raise BadRequest(f"workers must be from 0 to {MOST_WORKERS}, not {workers!r}")
        self._node.supplies.set_workers(workers)
        message = f"{count(workers, 'worker')} now"
        self._context.journal.say("workers", message, workers=workers)
        return {"message": message, "workers": workers}

    async def _profile(self, steps: Any) -> Result:
        if type(steps) is not int or steps < 1:
            raise BadRequest(f"steps must be a whole number of at least 1, not {steps!r}")
        view, node = self._status.view, self._node
        await self._context.until(
            lambda: (
                (node.rank_group and node.rank_group.entered)
                or view().state not in ("starting", "running")
            )
        )
        if node.rank_group is None:
            raise JobError(f"the run is {view().state}, so it takes no steps")
        found = await node.rank_group.profile(
            StartProfile(steps, str(self._context.folder.profiles))
        )
        if found.error:
            raise JobError(f"no profile was recorded: {found.error}")
        message = f"recorded steps {found.first_step} to {found.last_step} in {found.path}"
        self._context.journal.record("profiled", message, path=found.path)
        return {"message": message, "path": found.path, "table": found.table}

    async def _restart(self, name: str) -> Result:
        if (child := self._seat(name).occupant) is None:
            raise JobError(f"{name} is not running")
        child.kill(Exit(Ending.RESTARTED, "restarted on request"))
        await child.stop(0)
        return {"message": f"{name} is restarting"}

    async def _stacks(self, name: str | None) -> Result:
        seats = [self._seat(name)] if name else self._seats()
        children = [seat.occupant for seat in seats if seat.occupant]
        return await stacks_of(children if name else [*children, *self._context.waits.children()])

    def _seats(self) -> list[ActorRecord]:
        return [seat for seat in self._context.seats.values() if seat.role in ROLES]

    def _seat(self, name: str) -> ActorRecord:
        seats = self._seats()
        for seat in seats:
            if name in (seat.name, seat.role):
                return seat
        raise BadRequest(f"there is no actor {name!r}, only {', '.join(s.name for s in seats)}")
