"""Keeps one sidecar at work. Its failures cost a warning and a new process, and nothing else."""

import asyncio
import contextlib
import os
import time
from pathlib import Path
from typing import Any

from tenure.actors.runtime.child import ActorType, Child
from tenure.actors.runtime.errors import ActorError, AskTimeout, RemoteError
from tenure.actors.sidecars import CatchUp
from tenure.job.errors import Refusal, Refused
from tenure.supervisor.node.context import Context

_ROUND_S = 1.0
_LONGEST_PAUSE_S = 30.0


class Trouble(Exception):
    """Another try may do better."""


class Sidecar:
    def __init__(
        self,
        context: Context,
        name: str,
        actor_type: ActorType,
        patience_s: float | None,
        *args: object,
    ) -> None:
        self.name, self.longest_s = name, 0.0
        self._context, self._actor_type, self._args = context, actor_type, args
        self._patience_s = patience_s
        self._child: tuple[Child, Path] | None = None
        self._task: asyncio.Task[None] | None = None
        self._is_ending = asyncio.Event()
        self._failures, self._progress_s = 0, 0.0

    def start(self) -> None:
        self._task = self._context.spawner.background(self._keep())

    async def finish(self, wait_s: float, working_s: float = 0.0) -> None:
        """Gives up after `wait_s` with no progress; `working_s` later, if nothing has failed."""
        if self._task is None:
            return
        self._is_ending.set()
        self._progress_s = time.monotonic()
        while not self._task.done():
            if time.monotonic() - self._progress_s > wait_s + working_s * (not self._failures):
                self._task.cancel()
                cure = "the same command brings it up to date, even if the run is complete"
                return self._context.journal.warn(f"{self.name} is behind; {cure}")
            await asyncio.wait([self._task], timeout=0.1)

    async def ask(self, message: object, timeout_s: float | None) -> Any:
        """Raises `Trouble`, or `Refused` if trying again is pointless."""
        child = self._employ()
        try:
            answer = await child.ask(message, timeout_s)
        except ActorError as error:
            if isinstance(error, RemoteError):
                self._context.journal.note(child.name, error.traceback)
                cause = error.fault.summary
            elif isinstance(error, AskTimeout):
                cause = f"no answer within {timeout_s:g} s"
            else:
                cause = (await child.wait()).cause
            self._child = None
            await child.stop(0)
            raise Trouble(cause) from None
        if isinstance(answer, Refusal):
            raise Refused(answer)
        return answer

    def _employ(self) -> Child:
        context, path = self._context, self._context.folder.path
        if self._child and self._child[1] == path:
            return self._child[0]
        if self._child:
            self._child[0].kill()
        seat = context.seat(self.name.removeprefix("the "))
        sinks = context.journal.sinks(seat.name)
        child = seat.fill(context.spawner.spawn(seat.name, environment=os.environ, sinks=sinks))
        child.begin(self._actor_type, lambda message: None, str(path), *self._args)
        self._child = child, path
        return child

    async def _keep(self) -> None:
        journal = self._context.journal
        while True:
            is_last, started_s = self._is_ending.is_set(), time.monotonic()
            try:
                has_more = await self.ask(CatchUp(is_last), self._patience_s)
            except Refused as error:
                return journal.warn(f"{self.name} is not used from now on: {error}")
            except Trouble as error:
                if not self._failures:
                    journal.warn(f"{self.name} has failed ({error}); it will catch up later")
                self._failures += 1
                await self._rest(min(0.25 * 2 ** min(self._failures, 10), _LONGEST_PAUSE_S))
                continue
            self._progress_s = time.monotonic()
            self.longest_s = max(self.longest_s, self._progress_s - started_s)
            if self._failures and not has_more:
                self._failures = 0
                journal.say("caught_up", f"{self.name} has caught up", "green")
            if is_last and not has_more:
                return
            if not (has_more or self._is_ending.is_set()):
                await self._rest(_ROUND_S)

    async def _rest(self, seconds: float) -> None:
        if self._is_ending.is_set():
            return await asyncio.sleep(min(seconds, _ROUND_S))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._is_ending.wait(), seconds)
