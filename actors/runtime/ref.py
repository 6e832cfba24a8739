"""A handle on a supervised actor that stays good across its restarts."""

import time
from typing import Any

import attrs

from tenure.actors.runtime.channel import Channel
from tenure.actors.runtime.descriptors import Descriptor
from tenure.actors.runtime.errors import ActorDied, AskTimeout
from tenure.actors.runtime.link import Accepts, Link


@attrs.frozen
class Locate:
    """Asks the supervisor for an `Address`, or for the reason why there is none."""

    name: str


@attrs.frozen
class Address:
    incarnation: int
    pid: int
    end: Descriptor
    accepts: Accepts


@attrs.frozen
class Inquire:
    """Asks the supervisor how an incarnation ended."""

    name: str
    incarnation: int


class Ref:
    """Sends to one actor, over a pipe of its own. Use it from one thread at a time."""

    def __init__(self, name: str, supervisor: Link) -> None:
        self.name = name
        self._supervisor = supervisor
        self._link: Link | None = None
        self._incarnation = self._pid = 0

    @property
    def pid(self) -> int:
        """The process ID of the actor's present incarnation."""
        link = self._connect(None)
        link.channel.receive_all()
        if link.channel.ended:
            self._mourn()
            self._connect(None)
        return self._pid

    def tell(self, message: object) -> None:
        """Sends and returns, unless the actor's pipe is full. Lost if the actor dies first."""
        while True:
            link = self._connect(None)
            link.tell(message)
            if not link.channel.broken:
                return
            self._mourn()

    def ask(self, message: object, timeout: float | None = 30.0) -> Any:
        """Sends, and waits up to `timeout` seconds for what the actor's `receive` returns."""
        started_s = time.monotonic()
        link = self._link or self._connect(timeout)
        number = link.question(message)
        while link.channel.broken:  # It died before this message, so its successor may have it.
            self._mourn()
            link = self._connect(timeout)
            number = link.question(message)
        try:
            spent_s = time.monotonic() - started_s
            return link.answer(number, None if timeout is None else timeout - spent_s)
        except AskTimeout:
            raise self._late(timeout) from None
        except ActorDied:
            raise ActorDied(f"{self.name} died before it answered: {self._mourn()}") from None

    def _close(self) -> None:
        if self._link:
            self._link.channel.close()
            self._link = None

    def _late(self, timeout: float | None) -> AskTimeout:
        return AskTimeout(f"{self.name} did not answer within {timeout:g} s")

    def _connect(self, timeout_s: float | None) -> Link:
        if self._link is None:
            try:
                address: Address | str = self._supervisor.ask(Locate(self.name), timeout_s)
            except AskTimeout:
                raise self._late(timeout_s) from None
            if isinstance(address, str):
                raise ActorDied(address)
            self._incarnation, self._pid = address.incarnation, address.pid
            self._link = Link(self.name, Channel(address.end), address.accepts)
        return self._link

    def _mourn(self) -> str:
        self._close()
        return str(self._supervisor.ask(Inquire(self.name, self._incarnation), None))
