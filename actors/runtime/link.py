"""Tell and ask over a channel, for code that may block.

A message is an instance of a frozen attrs class that its receiver has declared. On the pipe a tell
is the bare message. An ask and its answer are tuples, which no message can be, and which pickle
much faster than an envelope class would: `(number, message)` and `(number, value, fault)`.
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
    if not isinstance(accepts, tuple):
        raise TypeError(f"{owner}.accepts must be a tuple of message classes")
    for kind in accepts:
        frozen = attrs.has(kind) and kind.__setattr__.__name__ == "_frozen_setattrs"
        if not frozen:
            raise TypeError(f"{owner} accepts {kind!r}, which is not an @attrs.frozen class")


def check_message(receiver: str, accepts: Accepts, message: object) -> None:
    if not isinstance(message, accepts):
        declared = ", ".join(kind.__name__ for kind in accepts) or "nothing"
        raise UndeclaredMessage(
            f"{receiver} does not accept {type(message).__name__}; it accepts {declared}"
        )


class Link:
    """This process's end of the pipe to one peer."""

    def __init__(self, peer: str, channel: Channel, accepts: Accepts = ()) -> None:
        self.peer = peer
        self.channel = channel
        self.accepts = accepts
        self.unread: deque[object] = deque()
        """What arrived while we were waiting for something else."""
        self._numbers = itertools.count()

    def post(self, message: object) -> None:
        """Never blocks: what does not fit in the pipe waits for the actor's loop to flush it."""
        self.queue(message)
        self.channel.flush()

    def queue(self, message: object) -> None:
        """Holds the message until the channel is next flushed."""
        check_message(self.peer, self.accepts, message)
        self.channel.queue(message)

    def tell(self, message: object) -> None:
        """Returns once the whole message is in the pipe, where it outlives this process."""
        self.post(message)
        self.drain()

    def drain(self) -> None:
        while not self.channel.flush():
            self.channel.wait(None)
            self.unread.extend(self.channel.receive())

    def ask(self, message: object, timeout_s: float | None) -> Any:
        return self.answer(self.question(message), timeout_s)

    def question(self, message: object) -> int:
        check_message(self.peer, self.accepts, message)
        number = next(self._numbers)
        self.channel.send((number, message))
        return number

    def answer(self, number: int, timeout_s: float | None) -> Any:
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
                elif item[0] == number:  # Any other answers an ask that timed out.
                    found = item
            if found is not None:
                if found[2] is not None:
                    raise RemoteError(self.peer, found[2])
                return found[1]
        raise ActorDied(f"{self.peer} died before it answered")
