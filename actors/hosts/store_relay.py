"""This module has the store relay, which carries one host's messages to and from the other hosts.

Every host has one inbox in the store. Two kinds of message go there, told apart by the first byte:
- Those between supervisors are text that the relay does not look into.
- Those between coordinators carry their attempt's number, and one of another attempt is dropped.

Whatever goes wrong with the store ends the relay, so no other actor ever waits on the network.

A host is silent until its dead relay has been replaced, and is given up after some seconds of
silence. So a new relay must start at once, and this module must never import torch.
"""

import contextlib
import json
import threading
from collections.abc import Iterator
from typing import Any

import attrs

from tenure.actors.coordinator.protocol import ACROSS_HOSTS, COORDINATOR
from tenure.actors.hosts.client import InboxClient
from tenure.actors.hosts.codec import Codec
from tenure.actors.hosts.protocol import (
    STORE_RELAY,
    Arrived,
    Attach,
    ConnectionRejected,
    Listen,
    Send,
)
from tenure.actors.hosts.rendezvous import await_server, listen
from tenure.actors.hosts.server import Server
from tenure.actors.runtime.actor import Actor
from tenure.actors.runtime.channel import Channel
from tenure.actors.runtime.descriptors import pipe
from tenure.actors.runtime.link import Link
from tenure.job.errors import JobError, Refusal

_CODEC = Codec(*ACROSS_HOSTS)
_FOR_SUPERVISOR = b"s"
_FOR_COORDINATOR = b"c"
_MOST_REJECTED_ADDRESSES = 20  # A scan of the network must not fill the log.


@attrs.frozen
class _Received:
    """The thread that reads the inbox has taken this out of it."""

    data: bytes


@attrs.frozen
class _StoreLost:
    """The thread that reads the inbox has lost its connection, and so the relay dies."""

    cause: str


class StoreRelay(Actor):
    """A `StoreRelay` sends to other hosts' inboxes, and delivers what comes to its own.

    Host 0's relay also serves the store, on threads of its own.
    """

    accepts = STORE_RELAY.accepts

    def __init__(self) -> None:
        self._store: Server | InboxClient | None = None
        self._coordinator: Link | None = None
        self._attempt = 0
        self._peer_inboxes: tuple[str, ...] = ()
        """Where the coordinator's messages go."""
        self._from_coordinator: list[Any] = []
        """The coordinator's messages of this round, encoded. They are pushed as one."""

    def receive(self, message: Any) -> object:
        match message:
            case _Received(data):
                with contextlib.suppress(ValueError, TypeError, RecursionError):  # It is garbled.
                    self._deliver(data[:1], data[1:].decode())
            case _StoreLost(cause):
                raise ConnectionError(f"the store is gone: {cause}")
            case ConnectionRejected():
                self._mailbox.post(self._mailbox.parent, message)
            case Listen():
                return self._listen(message)
            case Send(inboxes, text):
                self._push_from_coordinator()  # Messages leave in the order in which they came.
                self._push(inboxes, _FOR_SUPERVISOR, text)
            case Attach():
                self._attach(message)
            case _:
                self._from_coordinator.append(_CODEC.encode(message))
        return None

    def on_stop(self) -> None:
        if self._store:
            self._store.flush()

    def _between_rounds(self) -> None:
        self._push_from_coordinator()

    def _listen(self, order: Listen) -> tuple[str, int] | Refusal:
        """Serves or reaches the store, begins to read our inbox, and returns the IP and port."""
        near, far = pipe()
        self._mailbox.connect("the inbox", near)
        accepts = (_Received, _StoreLost, ConnectionRejected)
        bridge = _ThreadBridge(Link("the store relay", Channel(far), accepts))
        try:
            if order.serve:
                listener, store = listen(order)
                self._store = Server(listener, store.certificate, bridge.on_rejected)
            else:
                wire, store = await_server(order)
                self._store = InboxClient(wire, store)
        except JobError as error:
            return Refusal(str(error))
        inbox = self._store.follow(order.inbox)
        threading.Thread(target=bridge.read, args=(inbox,), daemon=True).start()
        return store.address, store.port

    def _attach(self, order: Attach) -> None:
        self._push_from_coordinator()  # These still belong to the attempt before.
        if self._coordinator:
            self._mailbox.disconnect(self._coordinator)
        self._coordinator = self._mailbox.connect(
            "the coordinator", order.coordinator, COORDINATOR.accepts
        )
        self._attempt = order.attempt
        self._peer_inboxes = order.inboxes

    def _push_from_coordinator(self) -> None:
        if self._from_coordinator:
            text = json.dumps([self._attempt, self._from_coordinator])
            self._push(self._peer_inboxes, _FOR_COORDINATOR, text)
            self._from_coordinator.clear()

    def _push(self, inboxes: tuple[str, ...], addressee: bytes, text: str) -> None:
        if self._store:
            data = addressee + text.encode()
            for inbox in inboxes:
                self._store.push(inbox, data)

    def _deliver(self, addressee: bytes, text: str) -> None:
        if addressee == _FOR_SUPERVISOR:
            self._mailbox.post(self._mailbox.parent, Arrived(text))
        elif addressee == _FOR_COORDINATOR:
            attempt, items = json.loads(text)
            if attempt == self._attempt and self._coordinator:
                messages = [_CODEC.decode(item) for item in items]  # All of them, or none.
                for message in messages:
                    self._mailbox.post(self._coordinator, message)


class _ThreadBridge:
    """A `_ThreadBridge` turns what the relay's other threads hear into messages to the actor.

    The actor thus handles everything on one thread, and waits only on pipes.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._lock = threading.Lock()
        self._rejected: set[str] = set()

    def read(self, inbox: Iterator[bytes]) -> None:
        try:
            for data in inbox:
                self._tell(_Received(data))
        except OSError as error:
            self._tell(_StoreLost(str(error) or type(error).__name__))

    def on_rejected(self, address: str) -> None:
        if address not in self._rejected and len(self._rejected) < _MOST_REJECTED_ADDRESSES:
            self._rejected.add(address)
            self._tell(ConnectionRejected(address))

    def _tell(self, message: object) -> None:
        with self._lock:
            self._link.tell(message)
