"""This module has the `Actor` base class, and the loop that feeds an actor its messages."""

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

HANDLING = 1  # The heartbeat's clock while `receive` runs.


@attrs.frozen
class Quit:
    """The supervisor tells an actor to exit, after it has handled the earlier messages."""


@attrs.frozen
class Introduce:
    """The supervisor hands an actor a pipe on which another process will send it messages."""

    peer: str
    end: Descriptor


class Mailbox:
    """This holds an actor's pipes to its supervisor and its peers, and waits on all at once.

    Sending never blocks, so two actors that send to each other cannot deadlock. Messages that are
    posted during one round of the actor's loop go out together, which saves system calls.
    """

    def __init__(
        self, name: str, parent: Link, heartbeat: Heartbeat, inherited: frozenset[int]
    ) -> None:
        self.name = name
        self.parent = parent
        self.heartbeat = heartbeat
        self.inherited = inherited
        """The descriptors that are not the runtime's, and that forks therefore keep."""
        self.sender = parent
        """The link on which the message that is being handled arrived."""
        self.refs: dict[str, Ref] = {}
        self._poller = select.epoll()
        self._links: dict[int, Link] = {}
        self._backlogged: set[Link] = set()
        """The links whose pipes were too full to take all that was sent."""
        self._posted: dict[Link, None] = {}
        """The links with messages for the next `flush`, as an ordered set."""
        self._add(parent)

    def connect(self, peer: str, end: Descriptor, accepts: Accepts = ()) -> Link:
        """Adds a pipe to a peer, to which messages of the classes in `accepts` may be sent."""
        return self._add(Link(peer, Channel(end), accepts))

    def disconnect(self, link: Link) -> list[object]:
        """Closes the pipe, and returns the messages that were still in it."""
        self.flush()
        unread = [*link.unread, *link.channel.receive_all()]
        link.unread.clear()
        if self._links.pop(link.channel.fileno(), None):
            self._poller.unregister(link.channel)
        self._backlogged.discard(link)
        link.channel.close()
        return unread

    def post(self, link: Link, message: object) -> None:
        """Queues a message for the next `flush`."""
        link.queue(message)
        self._posted[link] = None

    def flush(self) -> None:
        """Sends what has been posted, without ever blocking."""
        for link in self._posted:
            if not link.channel.flush():
                self.flush_when_writable(link)
        self._posted.clear()

    def flush_when_writable(self, link: Link) -> None:
        """Has `collect` send what did not fit in this link's pipe, once there is space."""
        if link.channel.backlog and link not in self._backlogged:
            self._backlogged.add(link)
            self._poller.modify(link.channel, select.EPOLLIN | select.EPOLLOUT)

    def collect(self, timeout_s: float | None = None) -> Iterable[Link]:
        """Waits for a pipe to be ready, and yields each such link with its `unread` filled.

        A link whose peer has closed it is disconnected after it has been yielded.
        """
        if self.parent.unread:  # It arrived during an ask, so the pipe will not wake us for it.
            yield self.parent
            return
        for fd, _ in self._poller.poll(timeout_s):
            link = self._links.get(fd)
            if link is None:
                continue
            if link in self._backlogged and link.channel.flush():
                self._backlogged.remove(link)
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
    """An `Actor` runs in a process of its own, and handles one message at a time.

    Subclass it, list the message classes in `accepts`, and define `receive`. Do not make instances
    yourself: give the class to a `Supervisor`, in an `ActorSpec`.

    ```python
    @attrs.frozen
    class Add:
        amount: int


    class Counter(tenure.Actor):
        accepts = (Add,)

        def __init__(self, start):
            self.total = start

        def receive(self, message):
            self.total += message.amount
            return self.total
    ```

    `__init__` runs in the actor's process, at the first start and at each restart, so a restarted
    actor has none of its earlier state. Messages from one sender arrive in the order in which they
    were sent.
    """

    accepts: ClassVar[Accepts] = ()
    """The `@attrs.frozen` classes that may be sent to it. Any other raises in the sender."""

    _mailbox: ClassVar[Mailbox]  # One process holds one actor.

    def __init_subclass__(cls) -> None:
        check_declaration(cls.__name__, cls.accepts)

    def receive(self, message: Any) -> object:
        """Handles one message. After an ask, the result is pickled and sent back as the answer.

        If this raises during an ask, the asker gets a `RemoteError` and the actor lives on. After a
        tell there is nobody to take the exception, so the actor dies and is restarted.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define receive()")

    def on_stop(self) -> None:
        """Runs last when the supervisor stops the actor, but not if it dies or is killed."""

    def ref(self, name: str) -> Ref:
        """Returns the `Ref` of another actor of the same supervisor, by its name."""
        refs = self._mailbox.refs
        if name not in refs:
            refs[name] = Ref(name, self._mailbox.parent)
        return refs[name]

    def _serve(self) -> None:
        """Runs the actor's loop until `Quit` comes or the supervisor is gone.

        Each round handles all the messages that have arrived, and then sends what was posted.
        """
        mailbox = self._mailbox
        while not mailbox.parent.channel.ended:
            for link in mailbox.collect():
                while link.unread:
                    if type(link.unread[0]) is Quit:
                        self.on_stop()
                        return
                    mailbox.sender = link
                    mailbox.heartbeat.begin(HANDLING)
                    self._handle(link, link.unread.popleft())
                    mailbox.heartbeat.rest()
            mailbox.flush()
            self._between_rounds()

    def _between_rounds(self) -> None:
        """Runs after each round of the loop, for a subclass that batches its work."""

    def _handle(self, link: Link, item: object) -> None:
        """Handles one item from a pipe: a tell, or an ask, which is `(number, message)`.

        A longer tuple is a late answer to an ask of our own that timed out, and is dropped.
        """
        if type(item) is Introduce:
            self._mailbox.connect(item.peer, item.end)
        elif type(item) is not tuple:
            self.receive(item)
        elif len(item) == 2:
            number, message = item
            try:
                link.channel.send((number, self.receive(message), None))
            except Exception as error:
                link.channel.send((number, None, Fault.of(error)))
            self._mailbox.flush_when_writable(link)
