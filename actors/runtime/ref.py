"""This module has the `Ref`, a handle on a supervised actor that stays good across its restarts."""

import time
from typing import Any

import attrs

from tenure.actors.runtime.channel import Channel
from tenure.actors.runtime.descriptors import Descriptor
from tenure.actors.runtime.errors import ActorDied, AskTimeout
from tenure.actors.runtime.link import Accepts, Link


@attrs.frozen
class Locate:
    """A `Ref` asks the supervisor for an actor's `Address`, or the reason why it has none.

    The answer waits while the actor is being restarted.
    """

    name: str


@attrs.frozen
class Address:
    """The supervisor answers `Locate` with a new pipe to the actor's present incarnation."""

    incarnation: int
    pid: int
    end: Descriptor
    accepts: Accepts


@attrs.frozen
class ExplainExit:
    """A `Ref` whose pipe has closed asks the supervisor how that incarnation ended."""

    name: str
    incarnation: int


class Ref:
    """A `Ref` sends messages to one actor. Get it from `Supervisor.ref` or `Actor.ref`.

    It stays good across restarts: a call that finds the actor dead waits for the next incarnation.
    Messages go straight to the actor, over a pipe that belongs to this `Ref`, so use it from one
    thread at a time.

    Attributes:
        name: The actor's name, as its `ActorSpec` has it.
    """

    def __init__(self, name: str, supervisor: Link) -> None:
        self.name = name
        self._supervisor = supervisor
        self._link: Link | None = None
        self._incarnation = self._pid = 0

    @property
    def pid(self) -> int:
        """The process ID of the actor's present incarnation. It waits for one to be running."""
        link = self._connect(None)
        link.channel.receive_all()
        if link.channel.ended:
            self._on_death()
            self._connect(None)
        return self._pid

    def tell(self, message: object) -> None:
        """Sends a message without waiting for it to be handled.

        This blocks only while the actor is restarting or its pipe is full. The message is lost if
        the actor dies before it has handled it.

        Raises:
            UndeclaredMessage: The actor does not accept this class of message.
            ActorDied: The supervisor has given up.
        """
        while True:
            link = self._connect(None)
            link.tell(message)
            if not link.channel.broken:
                return
            self._on_death()

    def ask(self, message: object, timeout: float | None = 30.0) -> Any:
        """Sends a message, and returns what the actor's `receive` returns for it.

        Args:
            message: An instance of a class in the actor's `accepts`.
            timeout: The seconds to wait for the answer, or None for no limit.

        Raises:
            UndeclaredMessage: The actor does not accept this class of message.
            RemoteError: `receive` raised. The actor lives on.
            AskTimeout: No answer came in time. The actor may still handle the message.
            ActorDied: The actor died before it answered, or the supervisor has given up. The
                message is not sent again, since it may have been handled in part.
        """
        started_s = time.monotonic()
        link = self._link or self._connect(timeout)
        number = link.question(message)
        while link.channel.broken:  # It died before this message, so its successor may have it.
            self._on_death()
            link = self._connect(timeout)
            number = link.question(message)
        try:
            spent_s = time.monotonic() - started_s
            return link.answer(number, None if timeout is None else timeout - spent_s)
        except AskTimeout:
            raise self._timeout_error(timeout) from None
        except ActorDied:
            raise ActorDied(f"{self.name} died before it answered: {self._on_death()}") from None

    def _close(self) -> None:
        if self._link:
            self._link.channel.close()
            self._link = None

    def _timeout_error(self, timeout: float | None) -> AskTimeout:
        return AskTimeout(f"{self.name} did not answer within {timeout:g} s")

    def _connect(self, timeout_s: float | None) -> Link:
        """Returns the link to the actor, and asks the supervisor for one if there is none."""
        if self._link is None:
            try:
                address: Address | str = self._supervisor.ask(Locate(self.name), timeout_s)
            except AskTimeout:
                raise self._timeout_error(timeout_s) from None
            if isinstance(address, str):
                raise ActorDied(address)
            self._incarnation, self._pid = address.incarnation, address.pid
            self._link = Link(self.name, Channel(address.end), address.accepts)
        return self._link

    def _on_death(self) -> str:
        """Drops the link to a dead incarnation, and returns how that died."""
        self._close()
        return str(self._supervisor.ask(ExplainExit(self.name, self._incarnation), None))
