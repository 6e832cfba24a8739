"""The control socket: one line of JSON in; lines of progress and one of outcome back.

Anything after the first line says that the client is waiting for the outcome. Only the run's owner
may connect. Whatever a client sends or fails to read, only it suffers.
"""

import asyncio
import contextlib
import json
import os
import socket
import struct
from collections.abc import AsyncIterator
from typing import Any

from tenure.job.errors import JobError
from tenure.supervisor.control.requests import Requests
from tenure.supervisor.node.local import LocalNode
from tenure.supervisor.policy.requests import BadRequest

_REQUEST_BYTES = 1 << 16
_PATIENCE_S = 10.0
_MOST_IDLE = 256  # Well above the backlog, which is accepted at once before any of it is read.
_READ_ONLY = ("status", "history", "report", "stack", "actor")


class Control:
    def __init__(self, node: LocalNode, requests: Requests) -> None:
        self._node = node
        self._context = node.context
        self._requests = requests
        self._idle: dict[asyncio.StreamWriter, None] = {}
        self._answering = 0

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        context = self._context
        await self.listen()
        try:
            yield
        finally:
            await context.until(lambda: not self._answering, 2)
            self._server.close()
            if context.folder.is_ours():
                (context.folder.path / "control.sock").unlink(missing_ok=True)

    async def listen(self) -> None:
        """Again, if the run folder has been made anew."""
        folder, listener = self._context.folder, socket.socket(socket.AF_UNIX)
        with folder.socket_address() as address:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(address)
            umask = os.umask(0o177)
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
        peer = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("iII", peer)[1] not in (os.getuid(), 0):
            return writer.close()
        self._idle[writer] = None
        if len(self._idle) > _MOST_IDLE:  # Silent clients must not use up our descriptors.
            del self._idle[oldest := next(iter(self._idle))]
            oldest.close()
        self._context.spawner.background(self._serve(reader, writer))

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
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
        self, request: Any, progress: Any, left: "asyncio.Future[bool]"
    ) -> dict[str, Any]:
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
        if request.get("request") not in _READ_ONLY:
            reply["report"] = costs.report(since, self._node.rank_group).to_json()
        return reply


async def _watch(reader: asyncio.StreamReader, left: "asyncio.Future[bool]") -> None:
    """Sets `left` when the client has gone, to whether it had been waiting."""
    was_waiting = False
    with contextlib.suppress(OSError):
        while await reader.read(_REQUEST_BYTES):
            was_waiting = True
    left.set_result(was_waiting)
