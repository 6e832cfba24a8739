"""A follower's contact with the leader: making it, keeping it, and noticing its end."""

import asyncio
import socket
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from ...actors.errors import JobError, Refused
from ...actors.hosts.protocol import Meeting
from ..context import Context
from ..recovery import HostLost
from ..requests import Progress
from .cluster import Cluster, interface_towards
from .letters import Brief, End, Farewell, Hello, Stranger, Welcome
from .post import LEADER, Answer, Post
from .profile import version
from .roster import BEAT_S


class Contact:
    def __init__(
        self,
        context: Context,
        cluster: Cluster,
        handler: Callable[[Any, Progress], Awaitable[object]],
        on_broken: Callable[[HostLost], None],
    ) -> None:
        self.post = Post(context, cluster, self._receive)
        self.post.on_heard = self._on_heard
        self.leader = ""
        """Which start of host 0 we follow."""
        self.is_made = False
        self._context = context
        self._cluster = cluster
        self._handler = handler
        self._on_broken = on_broken
        self._supervisor = uuid.uuid4().hex
        self._interface = ""
        self._silent_s = 0.0

    def meeting(self, name: str) -> Meeting:
        return self._cluster.meeting(f"{self.leader}/{name}", self._interface)

    async def keep(self, brief: Callable[[], Brief]) -> End:
        """Returns why contact is lost for good."""
        cluster, calling = self._cluster, self._context.nursery.background(self._call())
        calling.add_done_callback(self._context.notify)
        while not await self._context.until(calling.done, BEAT_S):
            if self.post.envoy is None:  # We are still importing torch, and have not listened yet.
                continue
            self._silent_s += BEAT_S  # Not the clock's time, in which we may have been suspended.
            if self.is_made:
                self.post.tell(brief(), LEADER)
            if self._silent_s > (cluster.silence_s if self.leader else cluster.wait_s):
                calling.cancel()
                if not self.leader:
                    where = f"at {cluster.rendezvous} within {cluster.wait_s:g} s"
                    return End("failed", f"timed out: host 0 did not arrive {where}")
                lost = self._break(f"it has been silent for {cluster.silence_s:g} s")
                return End("failed", f"the rendezvous {lost}")
        ending: End = calling.result()
        return ending

    async def ask(self, letter: object, kind: type[Answer], report: Progress) -> Answer:
        if not self.is_made:
            raise JobError("this host is out of touch with host 0, which decides")
        return await self.post.ask(LEADER, letter, kind, report)

    async def close(self, reason: str) -> None:
        """With a reason, the leader is told that we are leaving of our own accord."""
        if reason and self.is_made:
            self.post.tell(Farewell(reason), LEADER)
        self.is_made = False
        self.post.abandon(LEADER, JobError("the run has ended"))
        await self.post.close()

    async def _call(self) -> End:
        """Says `Hello`, and again with a new envoy whenever one ends."""
        cluster = self._cluster
        while True:
            try:
                reached = await self.post.open(uuid.uuid4().hex)
            except JobError as error:
                return End("failed", str(error), refused=True)
            if reached and (envoy := self.post.envoy):
                envoy.exited.add_done_callback(lambda _: self._break("the store is out of reach"))
                self._interface = interface_towards(reached)
                place = cluster.node, cluster.nodes, socket.gethostname()
                hello = Hello(version(), *place, self._supervisor, reached)
                try:
                    welcome = await self.post.ask(LEADER, hello, Welcome) if envoy.alive else None
                except Refused as error:
                    return End("failed", str(error), refused=True)
                except HostLost:
                    welcome = None
                if welcome and self.leader not in ("", welcome.supervisor):
                    return End("failed", "the rendezvous host 0 was lost, and started again")
                if welcome:
                    self.leader, self.is_made = welcome.supervisor, True
                    self._context.notify()
                await envoy.wait()
            await asyncio.sleep(0.1)

    def _break(self, cause: str) -> HostLost:
        self.is_made, lost = False, HostLost(0, cause)
        self.post.abandon(LEADER, lost)
        self._on_broken(lost)
        self._context.notify()
        return lost

    def _on_heard(self, inbox: str) -> None:
        self._silent_s = 0.0

    async def _receive(self, inbox: str, letter: Any, report: Progress) -> object:
        if isinstance(letter, Stranger):
            if self.post.envoy:
                self.post.envoy.kill()
            return None
        return await self._handler(letter, report)
