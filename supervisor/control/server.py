"""This module serves the control socket, a Unix socket in the run folder.

A client sends one request as a line of JSON. It gets any number of `progress` lines, and then one
line with the `result` or the `error`. Anything that it sends after its first line means that it is
waiting for the outcome, which decides what becomes of a replacement if the client goes away.

Only the run's owner and root may connect. Every read and write has a limit in size or time, so a
client that misbehaves or stops reading harms nobody but itself.
"""

import asyncio
import contextlib
import json
import os
import socket
import struct
from collections.abc import AsyncIterator, Callable
from typing import Any

from tenure.job.errors import JobError
from tenure.supervisor.control.requests import RequestHandler
from tenure.supervisor.node.local import LocalNode
from tenure.supervisor.policy.requests import BadRequest

_REQUEST_BYTES = 1 << 16
_PATIENCE_S = 10.0
# This many clients may be connected without having sent a request. It is well above the listening
# backlog, since a full backlog is accepted at once, before any of its requests is read.
_MOST_IDLE = 256
_CREDENTIALS = struct.Struct("iII")  # A peer's process, user and group IDs, from SO_PEERCRED.
_READ_ONLY = ("status", "history", "report", "stack", "actor")


class ControlServer:
    """`ControlServer` accepts connections from clients, and has `RequestHandler` answer each."""

    def __init__(self, node: LocalNode, requests: RequestHandler) -> None:
        self._node = node
        self._context = node.context
        self._requests = requests
        self._idle: dict[asyncio.StreamWriter, None] = {}
        """The clients that have sent no request yet, oldest first. The dict is an ordered set."""
        self._answering = 0

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        """Serves the socket within the block. At its end, open requests get a moment
        to be answered.
        """
        context = self._context
        await self.listen()
        try:
            yield
        finally:
            await context.until(lambda: not self._answering, 2)
            self._server.close()
            if context.folder.is_ours():  # Otherwise the path may lead to another run's socket.
                (context.folder.path / "control.sock").unlink(missing_ok=True)

    async def listen(self) -> None:
        """Binds the socket. This is called again if the run folder was deleted and made anew."""
        folder, listener = self._context.folder, socket.socket(socket.AF_UNIX)
        with folder.socket_address() as address:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(address)
            umask = os.umask(0o177)  # The socket has mode 600 from its first moment.
            try:
                listener.bind(address)
            except OSError as error:
                raise JobError(f"cannot make a socket in {folder.path}: {error}") from None
            finally:
                os.umask(umask)
        self._server = await asyncio.start_unix_server(
            self._accept, sock=listener, limit=_REQUEST_BYTES
        )

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = writer.get_extra_info("socket")
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        _, user, _ = _CREDENTIALS.unpack(peer)
        if user not in (os.getuid(), 0):
            return writer.close()
        self._idle[writer] = None
        if len(self._idle) > _MOST_IDLE:  # Silent clients must not use up our descriptors.
            oldest = next(iter(self._idle))
            del self._idle[oldest]
            oldest.close()
        self._context.spawner.background(self._serve(reader, writer))

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Reads one client's request, answers it, and closes the connection."""

        def send(reply: dict[str, Any]) -> None:
            if not writer.is_closing():
                writer.write(json.dumps(reply).encode() + b"\n")

        try:
            try:
                async with asyncio.timeout(_PATIENCE_S):
                    request = json.loads(await reader.readline())
            except (OSError, ValueError, RecursionError):
                request = None
            self._idle.pop(writer, None)
            self._answering += 1
            left = asyncio.Future[bool]()
            watching = self._context.spawner.background(_watch(reader, left))
            try:
                send(await self._answer(request, lambda text: send({"progress": text}), left))
                watching.cancel()
                writer.close()
                with contextlib.suppress(OSError):
                    await asyncio.wait_for(writer.wait_closed(), _PATIENCE_S)
            finally:
                self._answering -= 1
                self._context.notify()
        finally:
            writer.transport.abort()

    async def _answer(
        self, request: Any, progress: Callable[[str], None], left: "asyncio.Future[bool]"
    ) -> dict[str, Any]:
        """Returns the last line of the reply. No error in a request may reach the event loop.

        An error's `status` is the exit status for the client's command. A request that may change
        the run also gets the report of the incarnations that it has ended or left running.
        """
        if not isinstance(request, dict):
            return {"error": "a request is one line of JSON, holding an object", "status": 2}
        costs = self._node.costs
        since = costs.ended
        reply: dict[str, Any]
        try:
            reply = {"result": await self._requests.handle(request, progress, left)}
        except BadRequest as error:
            reply = {"error": str(error), "status": 2}
        except JobError as error:
            reply = {"error": str(error), "detail": getattr(error, "detail", ""), "status": 1}
        except Exception as error:
            reply = {"error": f"the request failed: {error!r}", "status": 1}
        if "error" in reply:  # The user's code may have quoted its arguments.
            reply = self._context.journal.masker.mask(reply)
        if request.get("request") not in _READ_ONLY:
            reply["report"] = costs.report(since, self._node.rank_group).to_json()
        return reply


async def _watch(reader: asyncio.StreamReader, left: "asyncio.Future[bool]") -> None:
    """Completes `left` when the client has gone, with whether it had been waiting."""
    was_waiting = False
    with contextlib.suppress(OSError):
        while await reader.read(_REQUEST_BYTES):
            was_waiting = True
    left.set_result(was_waiting)
