"""The leader's knowledge of the other hosts: who is here, and who has been lost."""

import asyncio
import contextlib
import ipaddress
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

import attrs

from ...actors.errors import JobError, Refusal, Refused
from ...actors.hosts.protocol import Meeting
from ..context import Context
from ..recovery import HostLost
from ..requests import Progress
from .cluster import Cluster, interface_towards
from .letters import Brief, Done, End, Farewell, Hello, Ping, Stranger, Welcome
from .post import LEADER, Answer, Post
from .profile import version

BEAT_S = 1.0
_CONTESTED_S = 3.0  # A host has this long to answer when another claims its node rank.


@attrs.define(eq=False)
class Host:
    """One follower, from its `Hello` until it is lost."""

    inbox: str
    hello: Hello
    brief: Brief
    admitted: bool = False
    """It has been found to agree, and has its slots."""
    snapshot: tuple[float, bool] | None = None
    """When the one that it holds was taken, and whether that is durable."""
    silent_s: float = 0.0
    lost: HostLost | None = None

    @property
    def node(self) -> int:
        return self.hello.node


class Roster:
    def __init__(
        self,
        context: Context,
        cluster: Cluster,
        handler: Callable[[Host, Any, Progress], Awaitable[object]],
        on_lost: Callable[[Host, HostLost], None],
    ) -> None:
        self.supervisor = uuid.uuid4().hex
        self.post = Post(context, cluster, self._receive)
        self.post.on_heard = self._on_heard
        self.objection = ""
        """Why a host cannot be part of this run as it was started."""
        self.is_ending = False
        self._context = context
        self._cluster = cluster
        self._handler = handler
        self._on_lost = on_lost
        self._hosts: dict[int, Host] = {}
        self._by_inbox: dict[str, Host] = {}
        self._interface: str | None = None

    @property
    def hosts(self) -> list[Host]:
        return sorted(self._hosts.values(), key=lambda host: host.node)

    @property
    def admitted(self) -> list[Host]:
        return [host for host in self.hosts if host.admitted]

    @property
    def missing(self) -> list[int]:
        return [node for node in range(1, self._cluster.nodes) if node not in self._hosts]

    @property
    def is_whole(self) -> bool:
        return sum(host.admitted for host in self._hosts.values()) == self._cluster.nodes - 1

    def everyone(self) -> list[Host]:
        """Raises `HostLost` unless all are admitted."""
        for node in range(1, self._cluster.nodes):
            if node not in self._hosts or not self._hosts[node].admitted:
                raise HostLost(node, "it has not come back yet")
        return self.hosts

    def meeting(self, name: str) -> Meeting:
        # Our own name may resolve to loopback here. The followers know where they found us.
        if self._interface is None:
            found = [host.hello.reached for host in self.hosts]
            self._interface = interface_towards(min(found, key=_is_loopback, default=""))
        return self._cluster.meeting(f"{self.supervisor}/{name}", self._interface)

    async def open(self) -> None:
        while await self.post.open(LEADER) is None:
            await asyncio.sleep(BEAT_S)

    async def watch(self, beat: Callable[[], None]) -> None:
        while True:
            await self._context.until(
                lambda: not (self.post.envoy and self.post.envoy.alive), BEAT_S
            )
            if not (self.post.envoy and self.post.envoy.alive):
                for host in self.hosts:
                    self.lose(host, "the envoy of host 0 died")
                await self.open()
            for host in self.hosts:
                host.silent_s += BEAT_S  # Not the clock's time: we may have been suspended.
                if host.silent_s > self._cluster.silence_s:
                    self.lose(host, f"it has been silent for {self._cluster.silence_s:g} s")
            beat()

    def tell(self, letter: object, hosts: list[Host] | None = None) -> None:
        present = (host for host in (self.hosts if hosts is None else hosts) if not host.lost)
        self.post.tell(letter, *(host.inbox for host in present))

    async def ask(self, host: Host, letter: object, kind: type[Answer]) -> Answer:
        """Raises `HostLost`, or `Refused` in the host's name."""
        if host.lost:
            raise host.lost
        try:
            return await self.post.ask(host.inbox, letter, kind)
        except Refused as error:
            raise Refused(Refusal(f"host {host.node}: {error}", error.detail)) from None

    async def ask_those_left(
        self, hosts: list[Host], letter: object, kind: type[Answer]
    ) -> list[Answer]:
        """The answers of the hosts that give one."""
        asks = (self.ask(host, letter, kind) for host in hosts)
        answers = await asyncio.gather(*asks, return_exceptions=True)
        return [answer for answer in answers if isinstance(answer, kind)]

    def lose(self, host: Host, cause: str) -> None:
        if host.lost:
            return
        host.lost, self._interface = HostLost(host.node, cause), None
        del self._hosts[host.node], self._by_inbox[host.inbox]
        self.post.abandon(host.inbox, host.lost)
        self._on_lost(host, host.lost)
        self._context.notify()

    async def dismiss(self, order: End) -> None:
        """Returns when each host has acted on it, or is lost."""

        async def see_off(host: Host) -> None:
            with contextlib.suppress(JobError):
                await self.ask(host, order, Done)
                host.lost = HostLost(host.node, "it has ended")
                self.post.abandon(host.inbox, host.lost)

        self.is_ending = True
        await asyncio.gather(*map(see_off, self.hosts))

    def _on_heard(self, inbox: str) -> None:
        if host := self._by_inbox.get(inbox):
            host.silent_s = 0.0

    async def _receive(self, inbox: str, letter: Any, report: Progress) -> object:
        host = self._by_inbox.get(inbox)
        if host is None:
            if isinstance(letter, Hello):
                return await self._on_hello(inbox, letter)
            self.post.tell(Stranger(), inbox)
            raise JobError("host 0 has lost touch with this host")
        if isinstance(letter, Brief):
            host.brief = letter
        elif isinstance(letter, Farewell):
            self.objection = f"host {host.node}: {letter.reason}"
            self.lose(host, letter.reason)
        else:
            return await self._handler(host, letter, report)
        return None

    async def _on_hello(self, inbox: str, hello: Hello) -> Welcome:
        node, nodes = hello.node, self._cluster.nodes
        pairs = {"the Tenure version": (hello.version, version()), "--nodes": (hello.nodes, nodes)}
        for name, (theirs, ours) in pairs.items():
            if theirs != ours:
                reason = f"{name} is {theirs} on host {node} and {ours} on host 0"
                # The objection may end the run and its store, so the host must have heard by then.
                with contextlib.suppress(JobError, TimeoutError):
                    async with asyncio.timeout(self._cluster.silence_s):
                        await self.post.ask(inbox, End("failed", reason, refused=True), Done)
                self.objection = reason
                self._context.notify()
                raise self._refusal(reason)
        if node not in range(1, nodes):
            raise self._refusal(f"there is no node rank {node} to join as")
        while not self.is_ending and (holder := self._hosts.get(node)):
            if holder.hello.supervisor == hello.supervisor:
                self.lose(holder, "its envoy died")
            elif await self._answers(holder):
                raise self._refusal(
                    f"node rank {node} is repeated: {holder.hello.name} has it already, "
                    f"so {hello.name} cannot"
                )
            else:
                self.lose(holder, "it fell silent, and has been started again")
        await self._context.until(lambda: not self.is_ending)  # It is early for the next start.
        host = Host(inbox, hello, Brief(node, "joining", hello.name))
        self._hosts[node] = self._by_inbox[inbox] = host
        self._interface = None
        self._context.notify()
        return Welcome(self.supervisor)

    async def _answers(self, host: Host) -> bool:
        with contextlib.suppress(JobError, TimeoutError):
            async with asyncio.timeout(max(_CONTESTED_S - host.silent_s, BEAT_S)):
                return bool(await self.ask(host, Ping(), Done))
        return False

    def _refusal(self, reason: str) -> JobError:
        self._context.journal.warn(f"refused a host: {reason}")
        return JobError(reason)


def _is_loopback(address: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return True
