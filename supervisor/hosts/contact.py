"""A follower's contact with the leader: making it, keeping it, and noticing its end."""

import asyncio
import socket
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from tenure.actors.hosts.protocol import Meeting
from tenure.actors.runtime.descriptors import Descriptor
from tenure.job.errors import JobError, Refused
from tenure.supervisor.cluster import Cluster, interface_towards
from tenure.supervisor.hosts.membership import BEAT_S
from tenure.supervisor.hosts.protocol import Brief, End, Farewell, Hello, Stranger
from tenure.supervisor.hosts.rpc import LEADER, Reporter, Rpc
from tenure.supervisor.node.context import Context
from tenure.supervisor.node.profile import version
from tenure.supervisor.policy.commands import RunState
from tenure.supervisor.policy.failure import HostLost


class Contact:
    def __init__(
        self,
        context: Context,
        cluster: Cluster,
        handler: Callable[[Any, Reporter], Awaitable[object]],
        on_broken: Callable[[HostLost], None],
    ) -> None:
        self.rpc = Rpc(context, cluster, self._receive)
        self.rpc.on_heard = self._on_heard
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

    def attach(self, attempt: int) -> Descriptor:
        return self.rpc.attach(attempt, LEADER)

    def meeting(self, name: str) -> Meeting:
        return self.rpc.meeting(f"{self.leader}/{name}", self._interface)

    async def keep(self, brief: Callable[[], Brief]) -> End:
        """Returns why contact is lost for good."""
        cluster, calling = self._cluster, self._context.spawner.background(self._call())
        calling.add_done_callback(self._context.notify)
        while not await self._context.until(calling.done, BEAT_S):
            if (
                self.rpc.store_relay is None
            ):  # We are still importing torch, and have not listened yet.
                continue
            self._silent_s += BEAT_S  # Not the clock's time, in which we may have been suspended.
            if self.is_made:
                self.rpc.tell(brief(), LEADER)
            if self._silent_s > (cluster.silence_s if self.leader else cluster.wait_s):
                calling.cancel()
                if not self.leader:
                    where = f"at {cluster.rendezvous} within {cluster.wait_s:g} s"
                    return End(RunState.FAILED, f"timed out: host 0 did not arrive {where}")
                lost = self._break(f"it has been silent for {cluster.silence_s:g} s")
                return End(RunState.FAILED, f"the rendezvous {lost}")
        ending: End = calling.result()
        return ending

    async def ask(self, letter: object, report: Reporter) -> Any:
        if not self.is_made:
            raise JobError("this host is out of touch with host 0, which decides")
        return await self.rpc.ask(LEADER, letter, report)

    async def close(self, reason: str) -> None:
        """With a reason, the leader is told that we are leaving of our own accord."""
        if reason and self.is_made:
            self.rpc.tell(Farewell(reason), LEADER)
        self.is_made = False
        self.rpc.abandon(LEADER, JobError("the run has ended"))
        await self.rpc.close()

    async def _call(self) -> End:
        """Says `Hello`, and again with a new store relay whenever one ends."""
        cluster = self._cluster
        while True:
            try:
                reached = await self.rpc.open(uuid.uuid4().hex)
            except JobError as error:
                return End(RunState.FAILED, str(error), refused=True)
            if reached and (store_relay := self.rpc.store_relay):
                store_relay.exited.add_done_callback(
                    lambda _: self._break("the store is out of reach")
                )
                self._interface = interface_towards(reached)
                place = cluster.node, cluster.nodes, socket.gethostname()
                hello = Hello(version(), *place, self._supervisor)
                try:
                    welcome = await self.rpc.ask(LEADER, hello) if store_relay.alive else None
                except Refused as error:
                    return End(RunState.FAILED, str(error), refused=True)
                except HostLost:
                    welcome = None
                if welcome and self.leader not in ("", welcome.supervisor):
                    return End(RunState.FAILED, "the rendezvous host 0 was lost, and started again")
                if welcome:
                    self.leader, self.is_made = welcome.supervisor, True
                    self._context.notify()
                await store_relay.wait()
            await asyncio.sleep(0.1)

    def _break(self, cause: str) -> HostLost:
        self.is_made, lost = False, HostLost(0, cause)
        self.rpc.abandon(LEADER, lost)
        self._on_broken(lost)
        self._context.notify()
        return lost

    def _on_heard(self, inbox: str) -> None:
        self._silent_s = 0.0

    async def _receive(self, inbox: str, letter: Any, report: Reporter) -> object:
        if isinstance(letter, Stranger):
            if self.rpc.store_relay:
                self.rpc.store_relay.kill()
            return None
        return await self._handler(letter, report)
