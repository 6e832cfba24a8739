"""The store relay: a host's mail to and from the other hosts, through queues in the store.

Every host has one queue, its inbox. The supervisors' letters pass through as text. The
coordinators' messages carry their attempt, and one that names another attempt is dropped. Whatever
goes wrong with the store ends the store relay, so no other actor ever waits on the network.
"""

import contextlib
import json
import threading
from collections.abc import Iterator
from typing import Any

import attrs

from tenure.actors.coordinator.protocol import ACROSS_HOSTS, COORDINATOR
from tenure.actors.hosts.codec import Codec
from tenure.actors.hosts.protocol import STORE_RELAY, Arrived, Attach, Listen, Rebuffed, Send
from tenure.actors.hosts.rendezvous import await_server, listen
from tenure.actors.hosts.server import Server
from tenure.actors.hosts.store import Mail
from tenure.actors.runtime.actor import Actor
from tenure.actors.runtime.channel import Channel
from tenure.actors.runtime.descriptors import pipe
from tenure.actors.runtime.link import Link
from tenure.job.errors import JobError, Refusal

_CODEC = Codec(*ACROSS_HOSTS)
_FOR_SUPERVISOR, _FOR_COORDINATOR = b"s", b"c"
_MOST_NAMED = 20  # Strangers. A scan of the network must not fill the log.


@attrs.frozen
class _Popped:
    data: bytes
    error: str = ""


class StoreRelay(Actor):
    accepts = STORE_RELAY.accepts

    def __init__(self) -> None:
        self._store: Server | Mail | None = None
        self._coordinator: Link | None = None
        self._attempt = 0
        self._peers: tuple[str, ...] = ()
        self._outgoing: list[Any] = []

    def receive(self, message: Any) -> object:
        match message:
            case _Popped(data, error):
                if error:
                    raise ConnectionError(f"the store is gone: {error}")
                with contextlib.suppress(ValueError, TypeError, RecursionError):  # It is garbled.
                    self._deliver(data[:1], data[1:].decode())
            case Rebuffed():
                self._mailroom.post(self._mailroom.parent, message)
            case Listen():
                return self._listen(message)
            case Send(inboxes, text):
                self._between_rounds()
                self._push(inboxes, _FOR_SUPERVISOR, text)
            case Attach(attempt, end, inboxes):
                self._between_rounds()
                if self._coordinator:
                    self._mailroom.disconnect(self._coordinator)
                link = self._mailroom.connect("the coordinator", end, COORDINATOR.accepts)
                self._attempt, self._coordinator, self._peers = attempt, link, inboxes
            case _:
                self._outgoing.append(_CODEC.encode(message))
        return None

    def on_stop(self) -> None:
        if self._store:
            self._store.flush()

    def _between_rounds(self) -> None:
        if self._outgoing:
            self._push(self._peers, _FOR_COORDINATOR, json.dumps([self._attempt, self._outgoing]))
            self._outgoing.clear()

    def _push(self, inboxes: tuple[str, ...], addressee: bytes, text: str) -> None:
        for inbox in inboxes if self._store else ():
            self._store.push(inbox, addressee + text.encode())  # type: ignore[union-attr]

    def _deliver(self, addressee: bytes, text: str) -> None:
        if addressee == _FOR_SUPERVISOR:
            self._mailroom.post(self._mailroom.parent, Arrived(text))
        elif addressee == _FOR_COORDINATOR:
            attempt, items = json.loads(text)
            if attempt == self._attempt and self._coordinator:
                for message in [_CODEC.decode(item) for item in items]:
                    self._mailroom.post(self._coordinator, message)

    def _listen(self, order: Listen) -> tuple[str, int] | Refusal:
        near, far = pipe()
        self._mailroom.connect("the inbox", near)
        store_relay = _Feed(Link("the store relay", Channel(far), (_Popped, Rebuffed)))
        try:
            if order.serve:
                listener, meeting = listen(order)
                self._store = Server(listener, meeting.certificate, store_relay.on_stranger)
            else:
                wire, meeting = await_server(order)
                self._store = Mail(wire, meeting)
        except JobError as error:
            return Refusal(str(error))
        inbox = self._store.follow(order.inbox)
        threading.Thread(target=store_relay.read, args=(inbox,), daemon=True).start()
        return meeting.address, meeting.port


class _Feed:
    """Passes on to the store relay's own thread what the other threads have heard."""

    def __init__(self, link: Link) -> None:
        self._link, self._lock = link, threading.Lock()
        self._strangers: set[str] = set()

    def read(self, inbox: Iterator[bytes]) -> None:
        try:
            for data in inbox:
                self._tell(_Popped(data))
        except OSError as error:
            self._tell(_Popped(b"", str(error) or type(error).__name__))

    def on_stranger(self, address: str) -> None:
        if address not in self._strangers and len(self._strangers) < _MOST_NAMED:
            self._strangers.add(address)
            self._tell(Rebuffed(address))

    def _tell(self, message: object) -> None:
        with self._lock:
            self._link.tell(message)
