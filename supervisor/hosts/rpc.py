"""Tell and ask between supervisors, through this host's store relay."""

import asyncio
import itertools
import json
import os
from collections.abc import Awaitable, Callable
from typing import Any

import attrs

from tenure.actors.hosts.protocol import (
    STORE_RELAY,
    Arrived,
    Attach,
    Listen,
    Meeting,
    Rebuffed,
    Send,
)
from tenure.actors.runtime.child import Child
from tenure.actors.runtime.descriptors import Descriptor, pipe
from tenure.actors.runtime.errors import ActorError
from tenure.job.errors import JobError, Refusal, Refused, refusal_from
from tenure.supervisor.cluster import Cluster
from tenure.supervisor.hosts.key import certificate_for, shared_key
from tenure.supervisor.hosts.protocol import CODEC, Done, Progress
from tenure.supervisor.node.context import Context

LEADER = "leader"
"""Host 0's inbox. A follower has a new one each time that it says `Hello`."""

Reporter = Callable[[str], None]
Handler = Callable[[str, Any, Reporter], Awaitable[object]]
"""Takes the sender's inbox, the letter and a way to report progress. A `JobError` refuses."""


@attrs.frozen
class _Pending:
    inbox: str
    answer: asyncio.Future[Any]
    report: Reporter


class Rpc:
    def __init__(self, context: Context, cluster: Cluster, handler: Handler) -> None:
        self.store_relay: Child | None = None
        self.on_heard: Callable[[str], None] = lambda inbox: None
        self._context = context
        self._cluster = cluster
        self._handler = handler
        self._inbox = ""
        certificate = certificate_for(shared_key(os.environ)) if cluster.nodes > 1 else ""
        self._rendezvous = self._store = Meeting(cluster.address, cluster.port, "", certificate)
        self._numbers = itertools.count()
        self._pending: dict[int, _Pending] = {}

    async def open(self, inbox: str) -> str | None:
        """Returns the store's IP address once a new relay has reached it; None if that died."""
        cluster, context, self._inbox = self._cluster, self._context, inbox
        store_relay = self.store_relay = await context.templates.fork(
            None, "store_relay", STORE_RELAY, self._receive
        )
        context.seat("store_relay").fill(store_relay).exited.add_done_callback(context.notify)
        order = Listen(
            self._rendezvous, inbox, cluster.node == 0, cluster.rendezvous, cluster.has_store
        )
        try:
            reached: tuple[str, int] | Refusal = await store_relay.ask(order)
        except ActorError:
            await store_relay.stop(0)
            return None
        if isinstance(reached, Refusal):
            raise JobError(reached.reason)
        self._store = attrs.evolve(self._rendezvous, address=reached[0], port=reached[1])
        return reached[0]

    def meeting(self, name: str, interface: str) -> Meeting:
        """Where a process group of this name finds its members."""
        return attrs.evolve(self._store, prefix=f"tenure/{name}", interface=interface)

    async def close(self) -> None:
        """Sends what has been told, if that can be done soon."""
        if self.store_relay:
            await self.store_relay.stop(1)

    def attach(self, attempt: int, *inboxes: str) -> Descriptor:
        """A pipe for this attempt's coordinator, which leads to those of the other hosts."""
        near, far = pipe()
        if self.store_relay:
            self.store_relay.tell(Attach(attempt, near, inboxes))
        return far

    def tell(self, letter: object, *inboxes: str) -> None:
        self._send(inboxes, letter)

    def ask(
        self, inbox: str, letter: object, report: Reporter = lambda text: None
    ) -> "asyncio.Future[Any]":
        """Sends at once. The answer may be a `Refused`, or whatever the inbox is abandoned with."""
        number = next(self._numbers)
        pending = self._pending[number] = _Pending(inbox, asyncio.Future(), report)
        pending.answer.add_done_callback(lambda _: self._pending.pop(number))
        self._send((inbox,), letter, asks=number)
        return pending.answer

    def abandon(self, inbox: str, error: JobError) -> None:
        for pending in self._pending.values():
            if pending.inbox == inbox and not pending.answer.done():
                pending.answer.set_exception(error)

    def _send(self, inboxes: tuple[str, ...], letter: object, **numbers: int) -> None:
        if self.store_relay and inboxes:
            envelope = {"from": self._inbox, "letter": CODEC.encode(letter), **numbers}
            self.store_relay.tell(Send(inboxes, json.dumps(envelope)))

    def _receive(self, arrived: Arrived | Rebuffed) -> None:
        if isinstance(arrived, Rebuffed):
            return self._context.journal.warn(
                f"refused a connection from {arrived.address}, which does not have this run's key"
            )
        try:
            envelope = json.loads(arrived.text)
            sender, letter = str(envelope["from"]), CODEC.decode(envelope["letter"])
            pending = self._pending.get(envelope.get("answers"))
        except (ValueError, LookupError, TypeError, RecursionError):
            return self._context.journal.warn_once("ignored an unreadable message in the store")
        self.on_heard(sender)
        if "answers" not in envelope:
            self._context.spawner.background(self._answer(sender, letter, envelope.get("asks")))
        elif pending and pending.inbox == sender and not pending.answer.done():
            if isinstance(letter, Progress):
                pending.report(letter.text)
            elif isinstance(letter, Refusal):
                pending.answer.set_exception(Refused(letter))
            else:
                pending.answer.set_result(letter)

    async def _answer(self, sender: str, letter: object, number: int | None) -> None:
        store_relay = self.store_relay

        def reply(answer: object) -> None:
            if number is not None and self.store_relay is store_relay:
                self._send((sender,), answer, answers=number)

        try:
            answer = await self._handler(sender, letter, lambda text: reply(Progress(text)))
            reply(answer or Done())
        except JobError as error:
            reply(refusal_from(error))
        except Exception as error:
            if number is None:
                raise
            reply(Refusal(f"the request failed: {error!r}"))
