"""This module keeps one sidecar, a tracker or the mirror, following the run folder.

Training never waits for a sidecar. Its failures cost a warning and a new process, and nothing else.
"""

import asyncio
import contextlib
import os
import time
from pathlib import Path
from typing import Any

from tenure.actors.runtime.child import ActorType, Child
from tenure.actors.runtime.errors import ActorError, AskTimeout, RemoteError
from tenure.actors.runtime.keep_alive import Died, Succeeded, keep_alive
from tenure.actors.runtime.restart import RestartPolicy, backoff_s
from tenure.actors.sidecars import CatchUp
from tenure.job.errors import Refusal, Refused
from tenure.supervisor.node.context import Context

_ROUND_S = 1.0  # The pause between two rounds of a sidecar that is up to date.


def _pause_s(failures: int) -> float:
    """Pauses after the first failure too, since the cause is most likely a service that is down."""
    return backoff_s(failures + 1, first_s=0.5, most_s=30.0)


class SidecarFailed(Exception):
    """The sidecar raised, died or timed out, and has been stopped. A new one may do better."""


class Sidecar:
    """A `Sidecar` is the supervisor's handle on one sidecar, whose process it starts on demand.

    Args:
        name: What messages to the user call it, such as "wandb" or "the mirror".
        round_limit_s: How long one `CatchUp` may take, or None for no limit.
        args: The actor's arguments after the first, which is the run folder's path.
    """

    def __init__(
        self,
        context: Context,
        name: str,
        actor_type: ActorType,
        round_limit_s: float | None,
        args: tuple[object, ...],
    ) -> None:
        self.name = name
        self.longest_round_s = 0.0
        self._context = context
        self._actor_type = actor_type
        self._round_limit_s = round_limit_s
        self._args = args
        self._policy = RestartPolicy(pause_s=_pause_s)
        self._child: Child | None = None
        self._child_folder: Path | None = None
        self._task: asyncio.Task[None] | None = None
        self._is_ending = asyncio.Event()
        self._progressed_at_s = 0.0

    def start(self) -> None:
        """Has the sidecar catch up round after round, in the background, until `finish`."""
        self._task = self._context.spawner.background(
            keep_alive(self._follow_run_folder, self._policy, self._sleep)
        )

    async def finish(self, wait_s: float, working_s: float = 0.0) -> None:
        """Waits for the last round, and gives up with a warning after `wait_s` with no progress.

        A sidecar that is not failing gets `working_s` more, since one round may be a long copy.
        """
        if self._task is None:
            return
        self._is_ending.set()
        self._progressed_at_s = time.monotonic()
        while not self._task.done():
            limit_s = wait_s if self._policy.failures else wait_s + working_s
            if time.monotonic() - self._progressed_at_s > limit_s:
                self._task.cancel()
                cure = "the same command brings it up to date, even if the run is complete"
                self._context.journal.warn(f"{self.name} is behind; {cure}")
                return
            await asyncio.wait([self._task], timeout=0.1)

    async def ask(self, message: object, timeout_s: float | None) -> Any:
        """Returns the answer. Raises `SidecarFailed`, or `Refused` if trying again is pointless."""
        child = self._process()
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
            raise SidecarFailed(cause) from None
        if isinstance(answer, Refusal):
            raise Refused(answer)
        return answer

    def _process(self) -> Child:
        """Returns the sidecar's process. It starts one if there is none for the run folder."""
        context, folder = self._context, self._context.folder.path
        if self._child and self._child_folder == folder:
            return self._child
        if self._child:  # The run has moved to another folder since this one was started.
            self._child.kill()
        record = context.record(self.name.removeprefix("the "))
        sinks = context.journal.sinks(record.name)
        child = record.add_incarnation(
            context.spawner.spawn(record.name, environment=os.environ, sinks=sinks)
        )
        child.begin(self._actor_type, lambda message: None, str(folder), *self._args)
        self._child, self._child_folder = child, folder
        return child

    async def _follow_run_folder(self) -> Succeeded[None] | Died:
        """Asks one process for round after round, until the last is done or the process fails."""
        journal = self._context.journal
        while True:
            is_last, started_s = self._is_ending.is_set(), time.monotonic()
            try:
                has_more = await self.ask(CatchUp(is_last), self._round_limit_s)
            except Refused as error:
                journal.warn(f"{self.name} is not used from now on: {error}")
                return Succeeded(None)
            except SidecarFailed as error:
                if not self._policy.failures:
                    journal.warn(f"{self.name} has failed ({error}); it will catch up later")
                return Died(error)
            self._progressed_at_s = time.monotonic()
            self.longest_round_s = max(self.longest_round_s, self._progressed_at_s - started_s)
            if has_more:
                continue
            if self._policy.failures:
                self._policy.on_recovery()
                journal.say("caught_up", f"{self.name} has caught up", "green")
            if is_last:
                return Succeeded(None)
            if not self._is_ending.is_set():
                await self._sleep(_ROUND_S)

    async def _sleep(self, seconds: float) -> None:
        """Sleeps, but wakes when the run ends, and only briefly from then on."""
        if self._is_ending.is_set():
            await asyncio.sleep(min(seconds, _ROUND_S))
            return
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._is_ending.wait(), seconds)
