"""This module has tell and ask over a channel, for a supervisor's event loop, which never blocks.

The peer is a `Link`. On the pipe a tell is the bare message, an ask is `(number, message)`, and an
answer is `(number, value, fault)`.
"""

import asyncio
import inspect
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

from tenure.actors.runtime.channel import Channel
from tenure.actors.runtime.errors import ActorDied, AskTimeout, Fault, RemoteError

Handler = Callable[[Any], object]
"""Takes a tell or an ask. For an ask it returns the answer, or an awaitable of the answer."""


class Port:
    """A `Port` is a supervisor's end of the pipe to one peer, which the event loop reads.

    Args:
        on_message: Is called for each tell and ask, in the order of their arrival.
        on_end: Is called when the peer has closed its end, after its last message.
    """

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
        """Sends without blocking, and drops the item if the peer is gone."""
        if self._open and not self._channel.send(item):
            self._loop.add_writer(self._channel.fileno(), self._write)

    async def ask(self, message: object, timeout_s: float | None) -> Any:
        """Returns the peer's answer. Raises `AskTimeout`, `RemoteError` or `ActorDied`."""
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
            number, message = item
            task = self._loop.create_task(self._answer(number, self._on_message(message)))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)
        else:
            self._on_answer(*item)

    def _on_answer(self, number: int, value: object, fault: Fault | None) -> None:
        answer = self._pending.get(number)
        if answer is None or answer.done():
            return  # The ask has timed out or been cancelled.
        if fault is None:
            answer.set_result(value)
        else:
            answer.set_exception(RemoteError(self._peer, fault))

    async def _answer(self, number: int, value: object | Awaitable[object]) -> None:
        if inspect.isawaitable(value):
            value = await value
        self.send((number, value, None))
