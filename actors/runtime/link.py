"""This module has tell and ask over a channel, for code that may block.

A message is an instance of a frozen attrs class that its receiver has declared. On the pipe a tell
is the bare message. An ask is `(number, message)`, and its answer is `(number, value, fault)`. No
message can be a tuple, and tuples pickle much faster than an envelope class would.
"""

import itertools
import time
from collections import deque
from typing import Any

import attrs

from tenure.actors.runtime.channel import Channel
from tenure.actors.runtime.errors import (
    ActorDied,
    AskTimeout,
    Fault,
    RemoteError,
    UndeclaredMessage,
)

Accepts = tuple[type, ...]


def check_declaration(owner: str, accepts: Accepts) -> None:
    """Raises `TypeError` unless `accepts` is a tuple of frozen attrs classes."""
    if not isinstance(accepts, tuple):
        raise TypeError(f"{owner}.accepts must be a tuple of message classes")
    for kind in accepts:
        frozen = attrs.has(kind) and kind.__setattr__.__name__ == "_frozen_setattrs"
        if not frozen:
            raise TypeError(f"{owner} accepts {kind!r}, which is not an @attrs.frozen class")


def check_message(receiver: str, accepts: Accepts, message: object) -> None:
    """Raises `UndeclaredMessage` unless the receiver accepts this message's class."""
    if not isinstance(message, accepts):
        declared = ", ".join(kind.__name__ for kind in accepts) or "nothing"
        raise UndeclaredMessage(
            f"{receiver} does not accept {type(message).__name__}; it accepts {declared}"
        )


class Link:
    """A `Link` is this process's end of the pipe to one peer. It checks what is sent there."""

    def __init__(self, peer: str, channel: Channel, accepts: Accepts = ()) -> None:
        self.peer = peer
        self.channel = channel
        self.accepts = accepts
        """The message classes that the peer accepts."""
        self.unread: deque[object] = deque()
        """The messages that have arrived and have not been handled yet."""
        self._numbers = itertools.count()

    def post(self, message: object) -> None:
        """Sends without blocking. What does not fit in the pipe waits for the next flush."""
        self.queue(message)
        self.channel.flush()

    def queue(self, message: object) -> None:
        """Holds the message until the channel is next flushed. It must not change meanwhile."""
        check_message(self.peer, self.accepts, message)
        self.channel.queue_unchanging(message)

    def tell(self, message: object) -> None:
        """Returns once the whole message is in the pipe, where it outlives this process."""
        self.post(message)
        self.drain()

    def drain(self) -> None:
        """Blocks until all is sent. It reads meanwhile, since the peer may be blocked on us."""
        while not self.channel.flush():
            self.channel.wait(None)
            self.unread.extend(self.channel.receive())

    def ask(self, message: object, timeout_s: float | None) -> Any:
        """Sends a message, and returns its answer."""
        return self.answer(self.question(message), timeout_s)

    def question(self, message: object) -> int:
        """Sends an ask, and returns the number that `answer` takes."""
        check_message(self.peer, self.accepts, message)
        number = next(self._numbers)
        self.channel.send((number, message))
        return number

    def answer(self, number: int, timeout_s: float | None) -> Any:
        """Waits for an ask's answer. Raises `AskTimeout`, `RemoteError` or `ActorDied`.

        Other messages that arrive meanwhile are kept in `unread`.
        """
        channel = self.channel
        deadline_s = None if timeout_s is None else time.monotonic() + timeout_s
        while not channel.ended:
            if not channel.wait(None if deadline_s is None else deadline_s - time.monotonic()):
                raise AskTimeout(f"{self.peer} did not answer within {timeout_s:g} s")
            if channel.backlog:
                channel.flush()
            found: tuple[int, Any, Fault | None] | None = None
            for item in channel.receive():
                if type(item) is not tuple or len(item) != 3:
                    self.unread.append(item)
                elif item[0] == number:  # Another number is that of an ask that timed out.
                    found = item
            if found is not None:
                _, value, fault = found
                if fault is not None:
                    raise RemoteError(self.peer, fault)
                return value
        raise ActorDied(f"{self.peer} died before it answered")
