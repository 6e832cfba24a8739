"""Tell and ask over a channel, for a supervisor's event loop. It speaks `link`'s protocol."""

import asyncio
import inspect
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

from tenure.actors.runtime.channel import Channel
from tenure.actors.runtime.errors import ActorDied, AskTimeout, Fault, RemoteError

Handler = Callable[[Any], object]


class Port:
    def __init__(
        self, peer: str, channel: Channel, on_message: Handler, on_end: Callable[[], None]
    ) -> None:
        self._peer = peer
        self._channel = channel
        self._on_message = on_message
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._pending: dict[int, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self._open = True
        self._loop.add_reader(channel.fileno(), self._read)

    def send(self, item: object) -> None:
        """Never blocks, and drops the item if the peer is gone."""
        if self._open and not self._channel.send(item):
            self._loop.add_writer(self._channel.fileno(), self._write)

    async def ask(self, message: object, timeout_s: float | None) -> Any:
        if not self._open:
            raise ActorDied(f"{self._peer} is dead")
        number = next(self._numbers)
        answer = self._pending[number] = self._loop.create_future()
        try:
            self.send((number, message))
            del message  # Or we would hold its descriptors open, and hide their end of file.
            async with asyncio.timeout(timeout_s):
                return await answer
        except TimeoutError:
            raise AskTimeout(f"{self._peer} did not answer within {timeout_s:g} s") from None
        finally:
            del self._pending[number]

    def close(self) -> None:
        """Handles what is still in the pipe, then fails the asks that are pending."""
        if not self._open:
            return
        self._open = False
        self._loop.remove_reader(self._channel.fileno())
        self._loop.remove_writer(self._channel.fileno())
        for item in self._channel.receive_all():
            self._handle(item)
        self._channel.close()
        for answer in self._pending.values():
            if not answer.done():
                answer.set_exception(ActorDied(f"{self._peer} died before it answered"))

    def _write(self) -> None:
        if self._channel.flush():
            self._loop.remove_writer(self._channel.fileno())

    def _read(self) -> None:
        for item in self._channel.receive():
            self._handle(item)
        if self._channel.ended and self._open:
            self.close()
            self._on_end()

    def _handle(self, item: object) -> None:
        if type(item) is not tuple:
            self._on_message(item)
        elif len(item) == 2:
            task = self._loop.create_task(self._answer(item[0], self._on_message(item[1])))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)
        elif (answer := self._pending.get(item[0])) and not answer.done():
            if isinstance(item[2], Fault):
                answer.set_exception(RemoteError(self._peer, item[2]))
            else:
                answer.set_result(item[1])

    async def _answer(self, number: int, value: object | Awaitable[object]) -> None:
        self.send((number, await value if inspect.isawaitable(value) else value, None))
