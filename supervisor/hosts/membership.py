"""Host 0's knowledge of the other hosts, if there are any: who is here, and who has been lost."""

import asyncio
import contextlib
import ipaddress
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from tenure.actors.hosts.protocol import Meeting
from tenure.actors.runtime.descriptors import Descriptor
from tenure.job.errors import JobError
from tenure.supervisor.cluster import Cluster, interface_towards
from tenure.supervisor.hosts.protocol import Brief, End, Farewell, Hello, Ping, Stranger, Welcome
from tenure.supervisor.hosts.remote import RemoteNode
from tenure.supervisor.hosts.rpc import LEADER, Reporter, Rpc
from tenure.supervisor.node.context import Context
from tenure.supervisor.node.profile import version
from tenure.supervisor.policy.commands import RunState
from tenure.supervisor.policy.failure import HostLost

BEAT_S = 1.0
_CONTESTED_S = 3.0  # A host has this long to answer when another claims its node rank.


class Membership:
    def __init__(
        self,
        context: Context,
        cluster: Cluster,
        handler: Callable[[RemoteNode, Any, Reporter], Awaitable[object]],
        on_change: Callable[[HostLost | None], None],
    ) -> None:
        self.supervisor = uuid.uuid4().hex
        self.nodes = cluster.nodes
        self.rpc = Rpc(context, cluster, self._receive)
        self.rpc.on_heard = self._on_heard
        self.objection = ""
        """Why a host cannot be part of this run as it was started."""
        self.is_ending = False
        self._context = context
        self._cluster = cluster
        self._handler = handler
        self.on_change = on_change
        """Takes the loss, if a host that had been admitted has gone."""
        self._hosts: dict[int, RemoteNode] = {}
        self._by_inbox: dict[str, RemoteNode] = {}
        self._interface = ""

    @property
    def hosts(self) -> list[RemoteNode]:
        return sorted(self._hosts.values(), key=lambda host: host.node)

    @property
    def admitted(self) -> list[RemoteNode]:
        return [host for host in self.hosts if host.admitted]

    @property
    def missing(self) -> list[int]:
        return [node for node in range(1, self._cluster.nodes) if node not in self._hosts]

    def everyone(self) -> list[RemoteNode]:
        """Raises `HostLost` unless all are admitted."""
        for node in range(1, self._cluster.nodes):
            if node not in self._hosts or not self._hosts[node].admitted:
                raise HostLost(node, "it has not come back yet")
        return self.hosts

    def meeting(self, name: str) -> Meeting | None:
        return self.meet(name) if self._cluster.nodes > 1 else None

    def attach(self, attempt: int) -> Descriptor | None:
        inboxes = [host.inbox for host in self.admitted]
        return self.rpc.attach(attempt, *inboxes) if inboxes else None

    def meet(self, name: str) -> Meeting:
        return self.rpc.meeting(f"{self.supervisor}/{name}", self._interface)

    async def open(self, beat: Callable[[], None]) -> None:
        """Listens for the other hosts, and calls `beat` once a second."""
        if self._cluster.nodes > 1:
            await self._listen()
            self._context.spawner.background(self._watch(beat))

    async def _listen(self) -> None:
        while (address := await self.rpc.open(LEADER)) is None:
            await asyncio.sleep(BEAT_S)
        self._interface, named = interface_towards(address), self._cluster.address
        if ipaddress.ip_address(address).is_loopback and named not in (address, "localhost"):
            self._context.journal.warn_once(
                f"{named} stands for {address} on this host, which no other machine can reach; "
                "for those, give its IP address in --rendezvous or MASTER_ADDR"
            )

    async def _watch(self, beat: Callable[[], None]) -> None:
        while True:
            await self._context.until(
                lambda: not (self.rpc.store_relay and self.rpc.store_relay.alive), BEAT_S
            )
            if not (self.rpc.store_relay and self.rpc.store_relay.alive):
                for host in self.hosts:
                    self.lose(host, "the store relay of host 0 died")
                await self._listen()
            for host in self.hosts:
                host.silent_s += BEAT_S  # Not the clock's time: we may have been suspended.
                if host.silent_s > self._cluster.silence_s:
                    self.lose(host, f"it has been silent for {self._cluster.silence_s:g} s")
            beat()

    def tell(self, letter: object) -> None:
        """To every host, admitted or not."""
        self.rpc.tell(letter, *(host.inbox for host in self.hosts if not host.lost))

    def lose(self, host: RemoteNode, cause: str) -> None:
        if host.lost:
            return
        lost = host.lose(cause)
        del self._hosts[host.node], self._by_inbox[host.inbox]
        self.on_change(lost if host.admitted and not self.is_ending else None)
        self._context.notify()

    async def dismiss(self, order: End) -> None:
        """Returns when each host has acted on it, or is lost."""

        async def see_off(host: RemoteNode) -> None:
            with contextlib.suppress(JobError):
                await host.ask(order)
                host.lose("it has ended")

        self.is_ending = True
        await asyncio.gather(*map(see_off, self.hosts))
        await self.rpc.close()

    def _on_heard(self, inbox: str) -> None:
        if host := self._by_inbox.get(inbox):
            host.silent_s = 0.0

    async def _receive(self, inbox: str, letter: Any, report: Reporter) -> object:
        host = self._by_inbox.get(inbox)
        if host is None:
            if isinstance(letter, Hello):
                return await self._on_hello(inbox, letter)
            self.rpc.tell(Stranger(), inbox)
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
                        await self.rpc.ask(inbox, End(RunState.FAILED, reason, refused=True))
                self.objection = reason
                self._context.notify()
                raise self._refusal(reason)
        if node not in range(1, nodes):
            raise self._refusal(f"there is no node rank {node} to join as")
        while not self.is_ending and (holder := self._hosts.get(node)):
            if holder.hello.supervisor == hello.supervisor:
                self.lose(holder, "its store relay died")
            elif await self._answers(holder):
                raise self._refusal(
                    f"node rank {node} is repeated: {holder.hello.name} has it already, "
                    f"so {hello.name} cannot"
                )
            else:
                self.lose(holder, "it fell silent, and has been started again")
        await self._context.until(lambda: not self.is_ending)  # It is early for the next start.
        host = RemoteNode(self.rpc, inbox, hello)
        self._hosts[node] = self._by_inbox[inbox] = host
        self._context.notify()
        asyncio.get_running_loop().call_soon(self.on_change, None)  # After its `Welcome` has gone.
        return Welcome(self.supervisor)

    async def _answers(self, host: RemoteNode) -> bool:
        with contextlib.suppress(JobError, TimeoutError):
            async with asyncio.timeout(max(_CONTESTED_S - host.silent_s, BEAT_S)):
                return bool(await host.ask(Ping()))
        return False

    def _refusal(self, reason: str) -> JobError:
        self._context.journal.warn(f"refused a host: {reason}")
        return JobError(reason)
