"""The envoy: a host's mail to and from the other hosts, through queues in the store.

Every host has one queue, its inbox. The supervisors' letters pass through as text. The
coordinators' messages carry their term, and one that names another term is dropped. Whatever
goes wrong with the store ends the envoy, so no other actor ever waits on the network.
"""

import contextlib
import json
import threading
from typing import Any

import attrs
import torch
import torch._C._distributed_c10d as c10d

from ..coordinator.protocol import ACROSS_HOSTS, COORDINATOR
from ..errors import Refusal
from ..runtime.actor import Actor
from ..runtime.channel import Channel
from ..runtime.descriptors import pipe
from ..runtime.link import Link
from . import store
from .codec import Codec
from .protocol import ENVOY, Arrived, Attach, Listen, Meeting, Send

_CODEC = Codec(*ACROSS_HOSTS)
_FOR_SUPERVISOR, _FOR_COORDINATOR = b"s", b"c"


@attrs.frozen
class _Popped:
    data: bytes
    error: str = ""


class Envoy(Actor):
    accepts = ENVOY.accepts

    def __init__(self) -> None:
        self._store: c10d.Store | None = None
        self._coordinator: Link | None = None
        self._term = 0
        self._peers: tuple[str, ...] = ()
        self._outgoing: list[Any] = []

    def receive(self, message: Any) -> object:
        match message:
            case _Popped(data, error):
                if error:
                    raise ConnectionError(f"the store is gone: {error}")
                with contextlib.suppress(ValueError, TypeError, RecursionError):  # A stranger's.
                    self._deliver(data[:1], data[1:].decode())
            case Listen():
                return self._listen(message)
            case Send(inboxes, text):
                self._between_rounds()
                self._push(inboxes, _FOR_SUPERVISOR, text)
            case Attach(term, end, inboxes):
                self._between_rounds()
                if self._coordinator:
                    self._mailroom.disconnect(self._coordinator)
                link = self._mailroom.connect("the coordinator", end, COORDINATOR.accepts)
                self._term, self._coordinator, self._peers = term, link, inboxes
            case _:
                self._outgoing.append(_CODEC.encode(message))
        return None

    def on_stop(self) -> None:
        if self._store:
            self._store.check(["flushed"])  # A push has no answer. This does, and comes after it.

    def _between_rounds(self) -> None:
        if self._outgoing:
            self._push(self._peers, _FOR_COORDINATOR, json.dumps([self._term, self._outgoing]))
            self._outgoing.clear()

    def _push(self, inboxes: tuple[str, ...], addressee: bytes, text: str) -> None:
        for inbox in inboxes if self._store else ():
            self._store.queue_push(inbox, addressee + text.encode())  # type: ignore[union-attr]

    def _deliver(self, addressee: bytes, text: str) -> None:
        if addressee == _FOR_SUPERVISOR:
            self._mailroom.post(self._mailroom.parent, Arrived(text))
        elif addressee == _FOR_COORDINATOR:
            term, items = json.loads(text)
            if term == self._term and self._coordinator:
                for message in [_CODEC.decode(item) for item in items]:
                    self._mailroom.post(self._coordinator, message)

    def _listen(self, order: Listen) -> str | Refusal:
        meeting = order.meeting
        if not hasattr(c10d.Store, "queue_pop"):
            return Refusal(
                f"several hosts need torch 2.8 or newer, and this is {torch.__version__}"
            )
        if order.serve:
            try:
                self._server = store.serve(meeting.address, meeting.port)
            except OSError as error:
                reason = (error.strerror or str(error)).partition(" (")[0]
                return Refusal(
                    f"cannot listen on {order.rendezvous}: {reason}; node rank 0 belongs on that "
                    "host, and must not be repeated"
                )
        reached = store.await_server(meeting.address, meeting.port)
        meeting = attrs.evolve(meeting, address=reached)
        self._store = store.connect(meeting)
        near, far = pipe()
        self._mailroom.connect("the inbox", near)
        link = Link("the envoy", Channel(far), (_Popped,))
        threading.Thread(target=_read, args=(meeting, order.inbox, link), daemon=True).start()
        return reached


def _read(meeting: Meeting, inbox: str, envoy: Link) -> None:
    try:
        for data in store.follow(meeting, inbox):
            envoy.tell(_Popped(data))
    except RuntimeError as error:
        envoy.tell(_Popped(b"", str(error).partition("\n")[0] or type(error).__name__))
