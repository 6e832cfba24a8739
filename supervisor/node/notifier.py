"""`--notify`: the user's command, run for one event at a time with the event on standard input."""

import asyncio
import json
import socket
from collections import deque
from typing import Any

from tenure.actors.runtime.errors import ActorError, AskTimeout
from tenure.actors.sidecars import Execute
from tenure.supervisor.limits import LIMITS
from tenure.supervisor.node.context import Context
from tenure.supervisor.node.shell import execute

EVENTS = ("held", "unsaved", "failed", "completed", "skipped")
_MOST_WAITING = 1000


class Notifier:
    def __init__(self, context: Context, command: str, job: str) -> None:
        self._context, self._command, self._job = context, command, job
        self._waiting: deque[dict[str, Any]] = deque(maxlen=_MOST_WAITING)
        self._task: asyncio.Task[None] | None = None

    def tell(self, event: dict[str, Any]) -> None:
        about = {
            "dir": str(self._context.folder.path),
            "job": self._job,
            "host": socket.gethostname(),
        }
        event = self._context.journal.masker.mask(event)
        # Many skips must not hold up the news that somebody is waiting for.
        is_urgent = event["event"] != "skipped" and len(self._waiting) > 10
        (self._waiting.appendleft if is_urgent else self._waiting.append)(event | about)
        if self._task is None or self._task.done():
            self._task = self._context.spawner.background(self._work())

    async def finish(self) -> None:
        if self._task:
            await asyncio.wait([self._task], timeout=LIMITS.parting_s + 1)

    async def _work(self) -> None:
        while self._waiting:
            event = self._waiting.popleft()
            order = Execute(("/bin/sh", "-c", self._command), json.dumps(event).encode() + b"\n")
            try:
                done = await execute(self._context, "notifier", order, LIMITS.parting_s)
            except AskTimeout:
                trouble = f"took over {LIMITS.parting_s:g} s, and was killed"
            except ActorError as error:
                trouble = f"could not be run: {error}"
            else:
                self._context.journal.note("notifier", f"{event['event']}: {done.output}")
                said = done.output.strip().rpartition("\n")[2]
                trouble = f"exited with status {done.status}: {said}" * bool(done.status)
            if trouble:
                self._context.journal.warn_once(f"the --notify command {trouble}")
