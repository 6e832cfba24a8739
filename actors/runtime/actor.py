"""The actor, and the loop that feeds it messages in its own process."""

import select
from collections.abc import Iterable
from typing import Any, ClassVar

import attrs

from tenure.actors.runtime.channel import Channel
from tenure.actors.runtime.descriptors import Descriptor
from tenure.actors.runtime.errors import Fault
from tenure.actors.runtime.heartbeat import Heartbeat
from tenure.actors.runtime.link import Accepts, Link, check_declaration
from tenure.actors.runtime.ref import Ref

HANDLING = 1  # The clock that runs while `receive` does.


@attrs.frozen
class Quit:
    """From the parent: finish the message in hand, then exit."""


@attrs.frozen
class Introduce:
    """From the parent: a pipe on which another process will send messages."""

    peer: str
    end: Descriptor


class Mailroom:
    """An actor's pipes, and one wait over all of them."""

    def __init__(
        self, name: str, parent: Link, heartbeat: Heartbeat, inherited: frozenset[int]
    ) -> None:
        self.name = name
        self.parent = parent
        self.heartbeat = heartbeat
        self.inherited = inherited
        """The descriptors that are not the runtime's, and that forks therefore keep."""
        self.sender = parent
        """Where the message in hand came from."""
        self.refs: dict[str, Ref] = {}
        self._poller = select.epoll()
        self._links: dict[int, Link] = {}
        self._clogged: set[Link] = set()
        self._posted: dict[Link, None] = {}
        self._add(parent)

    def connect(self, peer: str, end: Descriptor, accepts: Accepts = ()) -> Link:
        return self._add(Link(peer, Channel(end), accepts))

    def disconnect(self, link: Link) -> list[object]:
        """Closes the pipe, and returns the messages that were still in it."""
        self.flush()
        last_words = [*link.unread, *link.channel.receive_all()]
        link.unread.clear()
        if self._links.pop(link.channel.fileno(), None):
            self._poller.unregister(link.channel)
        self._clogged.discard(link)
        link.channel.close()
        return last_words

    def post(self, link: Link, message: object) -> None:
        """Sends at the next `flush`, with whatever else is for that peer by then."""
        link.queue(message)
        self._posted[link] = None

    def flush(self) -> None:
        """Sends what has been posted, without ever blocking."""
        for link in self._posted:
            if not link.channel.flush():
                self.mind(link)
        self._posted.clear()

    def mind(self, link: Link) -> None:
        """Arranges for what did not fit in the pipe to follow when there is room."""
        if link.channel.backlog and link not in self._clogged:
            self._clogged.add(link)
            self._poller.modify(link.channel, select.EPOLLIN | select.EPOLLOUT)

    def collect(self, timeout_s: float | None = None) -> Iterable[Link]:
        """Waits for mail, and yields each link that has some in `unread`."""
        if self.parent.unread:
            yield self.parent
            return
        for fd, _ in self._poller.poll(timeout_s):
            link = self._links.get(fd)
            if link is None:
                continue
            if link in self._clogged and link.channel.flush():
                self._clogged.remove(link)
                self._poller.modify(fd, select.EPOLLIN)
            link.unread.extend(link.channel.receive())
            yield link
            if link.channel.ended:
                self.disconnect(link)

    def _add(self, link: Link) -> Link:
        self._links[link.channel.fileno()] = link
        self._poller.register(link.channel, select.EPOLLIN)
        return link


class Actor:
    """A process that handles one message at a time.

    `__init__` runs in the actor's own process, at each start. An exception from `receive` goes to
    the asker; after a tell there is nobody to take it, so the actor dies and is restarted.
    """

    accepts: ClassVar[Accepts] = ()
    """The frozen attrs classes that may be sent to this actor."""

    _mailroom: ClassVar[Mailroom]  # One process holds one actor.

    def __init_subclass__(cls) -> None:
        check_declaration(cls.__name__, cls.accepts)

    def receive(self, message: Any) -> object:
        """Handles a message. If it was an ask, the result is the answer."""
        raise NotImplementedError(f"{type(self).__name__} does not define receive()")

    def on_stop(self) -> None:
        """Runs when the supervisor stops the actor in good order."""

    def ref(self, name: str) -> Ref:
        """Another actor of the same supervisor."""
        refs = self._mailroom.refs
        if name not in refs:
            refs[name] = Ref(name, self._mailroom.parent)
        return refs[name]

    def _serve(self) -> None:
        mailroom = self._mailroom
        while not mailroom.parent.channel.ended:
            for link in mailroom.collect():
                while link.unread:
                    if type(link.unread[0]) is Quit:
                        self.on_stop()
                        return
                    mailroom.sender = link
                    mailroom.heartbeat.begin(HANDLING)
                    self._handle(link, link.unread.popleft())
                    mailroom.heartbeat.rest()
            mailroom.flush()
            self._between_rounds()

    def _between_rounds(self) -> None:
        """All the mail that had come is handled, and the answers are sent."""

    def _handle(self, link: Link, item: object) -> None:
        if type(item) is Introduce:
            self._mailroom.connect(item.peer, item.end)
        elif type(item) is not tuple:
            self.receive(item)
        elif len(item) == 2:
            try:
                link.channel.send((item[0], self.receive(item[1]), None))
            except Exception as error:
                link.channel.send((item[0], None, Fault.of(error)))
            self._mailroom.mind(link)
