"""This module dispatches the requests that arrive at the control socket.

Questions, and requests about this host's own actors, are served here. Requests that change the
course of the whole run, such as `replace` and `pause`, go to the leader's policy.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from tenure.actors.consumer.protocol import StartProfile
from tenure.actors.runtime.child import Ending, Exit
from tenure.job.errors import JobError
from tenure.supervisor.control.controller import RunController
from tenure.supervisor.control.status import ROLES, StatusBuilder
from tenure.supervisor.node.context import ActorRecord
from tenure.supervisor.node.waits import stacks_of
from tenure.supervisor.plan import MOST_WORKERS, count
from tenure.supervisor.policy.commands import RunState
from tenure.supervisor.policy.requests import OPERATIONS, BadRequest

Result = dict[str, Any]


class RequestHandler:
    """`RequestHandler` answers one host's clients.

    `stop` asks the supervisor to stop the run. `wait_for_sidecars` returns once the trackers and
    the mirror have had their last turn at the run's end.
    """

    def __init__(
        self,
        course: RunController,
        status: StatusBuilder,
        stop: Callable[[], None],
        wait_for_sidecars: Callable[[], Awaitable[object]],
    ) -> None:
        self._wait_for_sidecars = wait_for_sidecars
        self._course = course
        self._node = course.node
        self._context = course.node.context
        self._status = status
        self._stop = stop

    async def handle(
        self, request: dict[str, Any], report: Callable[[str], None], left: "asyncio.Future[bool]"
    ) -> Result:
        """Carries out a request, and returns its result.

        `report` sends the client a line of progress, and `left` completes if the client goes away.
        Raises `BadRequest` if the request is malformed, and `JobError` if it cannot be carried out.
        """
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
                exit = self._actor_named(name).last_exit
                return {"cause": exit and exit.cause, "detail": exit and exit.detail}
            case {"request": "stop"}:
                return await self._stop_and_wait()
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
                runs_code = name not in ("pause", "checkpoint")
                with self._context.gpus.serving(self._may_free_gpus, runs_code=runs_code):
                    return await self._course.operate(request, report, left)
        raise BadRequest(f"not a request: {str(request)[:100]}")

    def _may_free_gpus(self) -> bool:
        is_paused = self._status.view().state is RunState.PAUSED
        return is_paused and self._node.launch.cluster.nodes == 1

    async def _stop_and_wait(self) -> Result:
        """Stops the run, and waits for its end. Raises `JobError` if its state cannot be saved."""
        self._stop()
        view = self._status.view
        await self._context.until(lambda: view().has_ended or view().unsaved)
        if view().unsaved:
            raise JobError(view().summary or view().failure)
        await self._wait_for_sidecars()
        return {"message": view().summary, "step": self._node.step}

    async def _until_begun(self) -> None:
        """Holds a request back while the run is starting. Raises `JobError` if the
        run has ended.
        """
        view = self._status.view
        await self._context.until(lambda: self._node.has_begun or view().has_ended)
        if view().has_ended:
            raise JobError(f"the run has ended: {view().summary or view().state}")

    def _workers(self, workers: Any) -> Result:
        if type(workers) is not int or not 0 <= workers <= MOST_WORKERS:
            raise BadRequest(f"workers must be from 0 to {MOST_WORKERS}, not {workers!r}")
        if self._node.pipelines is None:
            raise JobError(
                "a script has its own workers; change its num_workers, and use `tenure replace`"
            )
        self._node.pipelines.set_workers(workers)
        message = f"{count(workers, 'worker')} now"
        self._context.journal.say("workers", message, workers=workers)
        return {"message": message, "workers": workers}

    async def _profile(self, steps: Any) -> Result:
        """Waits until the ranks are in their loop, and has the next steps recorded."""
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
        """Kills an actor. The usual recovery then starts it again, without spending a retry."""
        if (child := self._actor_named(name).running) is None:
            raise JobError(f"{name} is not running")
        child.kill(Exit(Ending.RESTARTED, "restarted on request"))
        await child.stop(0)
        return {"message": f"{name} is restarting"}

    async def _stacks(self, name: str | None) -> Result:
        """Returns one actor's stack, or those of all actors and of any process that we wait for."""
        actors = [self._actor_named(name)] if name else self._actors()
        children = [actor.running for actor in actors if actor.running]
        return await stacks_of(children if name else [*children, *self._context.waits.children()])

    def _actors(self) -> list[ActorRecord]:
        return [actor for actor in self._context.records.values() if actor.role in ROLES]

    def _actor_named(self, name: str) -> ActorRecord:
        """Returns the actor of this name, or the first one with this role."""
        actors = self._actors()
        for actor in actors:
            if name in (actor.name, actor.role):
                return actor
        names = ", ".join(actor.name for actor in actors)
        raise BadRequest(f"there is no actor {name!r}, only {names}")
