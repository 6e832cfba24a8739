"""This module runs the user's `--notify` command, which reads an event as JSON on its input."""

import asyncio
import json
import socket
from collections import deque
from typing import Any

from tenure.actors.runtime.errors import ActorError, AskTimeout
from tenure.actors.shell.protocol import Execute
from tenure.supervisor.limits import LIMITS
from tenure.supervisor.node.context import Context

NOTIFIED_EVENTS = ("held", "unsaved", "failed", "completed", "skipped")
_MOST_WAITING = 1000
_LONG_QUEUE = 10


class Notifier:
    """A `Notifier` queues events, and runs the command for one at a time in the background.

    A command that fails or hangs costs a warning, and is not run again for that event.
    """

    def __init__(self, context: Context, command: str, job: str) -> None:
        self._context = context
        self._command = command
        self._job = job
        self._waiting: deque[dict[str, Any]] = deque(maxlen=_MOST_WAITING)
        self._task: asyncio.Task[None] | None = None

    def tell(self, event: dict[str, Any]) -> None:
        """Queues the event, with its secrets masked and with keys that say which run it is of."""
        event = self._context.journal.masker.mask(event) | {
            "dir": str(self._context.folder.path),
            "job": self._job,
            "host": socket.gethostname(),
        }
        # Only skips come in floods, and they must not hold up news that somebody is waiting for.
        if event["event"] != "skipped" and len(self._waiting) > _LONG_QUEUE:
            self._waiting.appendleft(event)
        else:
            self._waiting.append(event)
        if self._task is None or self._task.done():
            self._task = self._context.spawner.background(self._drain())

    async def finish(self) -> None:
        """Waits for the queue to empty, but little longer than one command may take."""
        if self._task:
            await asyncio.wait([self._task], timeout=LIMITS.parting_s + 1)

    async def _drain(self) -> None:
        while self._waiting:
            if trouble := await self._run_command(self._waiting.popleft()):
                self._context.journal.warn_once(f"the --notify command {trouble}")

    async def _run_command(self, event: dict[str, Any]) -> str | None:
        """Returns what went wrong, if anything did."""
        command = Execute(("/bin/sh", "-c", self._command), json.dumps(event).encode() + b"\n")
        try:
            done = await self._context.execute("notifier", command, LIMITS.parting_s)
        except AskTimeout:
            return f"took over {LIMITS.parting_s:g} s, and was killed"
        except ActorError as error:
            return f"could not be run: {error}"
        self._context.journal.note("notifier", f"{event['event']}: {done.output}")
        if done.status == 0:
            return None
        last_line = done.output.strip().rpartition("\n")[2]
        return f"exited with status {done.status}: {last_line}"
