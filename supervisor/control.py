"""The control socket: one line of JSON in; lines of progress and one of outcome back.

Only the run's owner may connect. Whatever a client sends or fails to read, only it suffers.
"""

import asyncio
import contextlib
import json
import os
import socket
import struct
from collections.abc import AsyncIterator
from typing import Any

from ..actors.errors import JobError
from .requests import BadRequest, Requests
from .training import Training

_REQUEST_BYTES = 1 << 16
_PATIENCE_S = 10.0
_MOST_IDLE = 256  # Well above the backlog, which is accepted at once before any of it is read.
_READ_ONLY = ("status", "history", "report", "stack", "actor")


class Control:
    def __init__(self, training: Training, requests: Requests) -> None:
        self._training = training
        self._requests = requests
        self._idle: dict[asyncio.StreamWriter, None] = {}
        self._answering = 0

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        context = self._training.context
        listener = socket.socket(socket.AF_UNIX)
        with context.folder.socket_address() as address:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(address)
            umask = os.umask(0o177)
            try:
                listener.bind(address)
            except OSError as error:
                raise JobError(f"cannot make a socket in {context.folder.path}: {error}") from None
            finally:
                os.umask(umask)
        server = await asyncio.start_unix_server(self._accept, sock=listener, limit=_REQUEST_BYTES)
        try:
            yield
        finally:
            await context.until(lambda: not self._answering, 2)
            server.close()
            (context.folder.path / "control.sock").unlink(missing_ok=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("iII", peer)[1] not in (os.getuid(), 0):
            return writer.close()
        self._idle[writer] = None
        if len(self._idle) > _MOST_IDLE:  # Silent clients must not use up our descriptors.
            del self._idle[oldest := next(iter(self._idle))]
            oldest.close()
        self._training.context.nursery.background(self._serve(reader, writer))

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
            try:
                send(await self._answer(request, lambda text: send({"progress": text})))
                writer.close()
                with contextlib.suppress(OSError):
                    await asyncio.wait_for(writer.wait_closed(), _PATIENCE_S)
            finally:
                self._answering -= 1
                self._training.context.notify()
        finally:
            writer.transport.abort()

    async def _answer(self, request: Any, progress: Any) -> dict[str, Any]:
        if not isinstance(request, dict):
            return {"error": "a request is one line of JSON, holding an object", "status": 2}
        costs = self._training.costs
        since = costs.ended
        reply: dict[str, Any]
        try:
            reply = {"result": await self._requests.handle(request, progress)}
        except BadRequest as error:
            reply = {"error": str(error), "status": 2}
        except JobError as error:
            reply = {"error": str(error), "detail": getattr(error, "detail", ""), "status": 1}
        except Exception as error:
            reply = {"error": f"the request failed: {error!r}", "status": 1}
        if request.get("request") not in _READ_ONLY:
            reply["report"] = costs.report(since, self._training.term).to_json()
        return reply
