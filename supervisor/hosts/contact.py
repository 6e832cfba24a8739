"""This module makes a follower's contact with the leader, keeps it, and notices its end.

Contact breaks whenever the follower's store relay dies, as it also does when it loses the store. A
new relay then says `Hello` from a new inbox, so that no message from before the break can arrive
after it. Contact is lost for good only if the leader refuses us, is started again, or stays silent
for too long. `Membership` is the leader's side of this.
"""

import socket
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from tenure.actors.hosts.protocol import StoreAddress
from tenure.actors.runtime.descriptors import Descriptor
from tenure.actors.runtime.errors import ActorDied
from tenure.actors.runtime.keep_alive import Died, Succeeded, keep_alive
from tenure.actors.runtime.restart import RestartPolicy
from tenure.job.errors import JobError, Refused
from tenure.supervisor.cluster import ARRIVAL_CURE, Cluster, interface_towards
from tenure.supervisor.hosts.membership import BEAT_S
from tenure.supervisor.hosts.protocol import End, Hello, HostSummary, Leaving, UnknownSender
from tenure.supervisor.hosts.rpc import LEADER, Reporter, Rpc
from tenure.supervisor.node.context import Context
from tenure.supervisor.node.profile import version
from tenure.supervisor.policy.commands import RunState
from tenure.supervisor.policy.failure import HostLost

_RECONNECT_S = 0.1


class Contact:
    """A `Contact` is a follower's connection to the leader, across restarts of its store relay.

    Args:
        handler: Carries out a message from the leader, and returns the answer.
        on_broken: Is called each time that contact breaks, whether or not it comes back.
    """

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
        """The ID of the supervisor on host 0 that has welcomed us. We never follow another."""
        self.is_made = False
        """The leader has welcomed us through the present store relay."""
        self._context = context
        self._cluster = cluster
        self._handler = handler
        self._on_broken = on_broken
        self._supervisor = uuid.uuid4().hex
        self._interface = ""
        self._silent_s = 0.0

    def attach(self, attempt: int, ranks: int) -> Descriptor:
        """Returns a pipe that leads this attempt's coordinator to the leader's."""
        return self.rpc.attach(attempt, ranks, LEADER)

    def store_address(self, name: str) -> StoreAddress:
        """Returns where in the store the process group of this name finds its members."""
        return self.rpc.store_address(f"{self.leader}/{name}", self._interface)

    async def keep(self, heartbeat: Callable[[], HostSummary]) -> End:
        """Makes contact and keeps it, and returns why it is lost for good.

        While there is contact, the leader is sent what `heartbeat` returns once a second.
        """
        cluster, context = self._cluster, self._context
        policy = RestartPolicy(pause_s=lambda failures: _RECONNECT_S)
        connecting = context.spawner.background(keep_alive(self._run_relay, policy))
        connecting.add_done_callback(context.notify)
        while not await context.until(connecting.done, BEAT_S):
            if self.rpc.store_relay is None:
                continue  # Under `torchrun` the first relay waits for torch to be imported.
            self._silent_s += BEAT_S  # Not the clock's time, in which we may have been suspended.
            if self.is_made:
                self.rpc.tell(heartbeat(), LEADER)
            if self._silent_s > (cluster.silence_s if self.leader else cluster.wait_s):
                connecting.cancel()
                return self._give_up()
        ending: End = connecting.result()
        return ending

    async def ask(self, message: object, report: Reporter) -> Any:
        """Returns the leader's answer. Raises `JobError` if there is no contact, or it breaks."""
        if not self.is_made:
            raise JobError("this host is out of touch with host 0, which decides")
        return await self.rpc.ask(LEADER, message, report)

    async def close(self, reason: str) -> None:
        """Ends the contact. With a reason, it tells the leader that we leave of our own accord."""
        if reason and self.is_made:
            self.rpc.tell(Leaving(reason), LEADER)
        self.is_made = False
        self.rpc.abandon(LEADER, JobError("the run has ended"))
        await self.rpc.close()

    async def _run_relay(self) -> Succeeded[End] | Died:
        """Joins the run through a new store relay, and returns when that dies or we are refused."""
        try:
            address = await self.rpc.open(uuid.uuid4().hex)
        except JobError as error:
            return Succeeded(End(RunState.FAILED, str(error), refused=True))
        relay = self.rpc.store_relay
        if address and relay:
            relay.exited.add_done_callback(lambda _: self._break("the store is out of reach"))
            self._interface = interface_towards(address)
            if relay.alive and (ending := await self._say_hello()):
                return Succeeded(ending)
            await relay.wait()
        return Died(ActorDied("the store relay died"))

    async def _say_hello(self) -> End | None:
        """Asks the leader to take us in. Returns an `End` if it never will."""
        cluster = self._cluster
        hello = Hello(
            version(), cluster.node, cluster.nodes, socket.gethostname(), self._supervisor
        )
        try:
            welcome = await self.rpc.ask(LEADER, hello)
        except Refused as error:
            return End(RunState.FAILED, str(error), refused=True)
        except HostLost:  # The relay has died, and the next one asks again.
            return None
        if self.leader not in ("", welcome.supervisor):
            return End(RunState.FAILED, "the rendezvous host 0 was lost, and started again")
        self.leader = welcome.supervisor
        self.is_made = True
        self.rpc.keep_port()  # No sooner, or it might be the port of a start that was ending.
        self._context.notify()
        return None

    def _give_up(self) -> End:
        cluster = self._cluster
        if not self.leader:
            where = f"at {cluster.rendezvous} within {cluster.wait_s:g} s"
            return End(RunState.FAILED, f"timed out: host 0 did not arrive {where}; {ARRIVAL_CURE}")
        lost = self._break(f"it has been silent for {cluster.silence_s:g} s")
        return End(RunState.FAILED, f"the rendezvous {lost}")

    def _break(self, cause: str) -> HostLost:
        """Fails the asks that are waiting for the leader, and tells the follower of the break."""
        self.is_made = False
        lost = HostLost(0, cause)
        self.rpc.abandon(LEADER, lost)
        self._on_broken(lost)
        self._context.notify()
        return lost

    def _on_heard(self, inbox: str) -> None:
        self._silent_s = 0.0

    async def _receive(self, inbox: str, message: Any, report: Reporter) -> object:
        if isinstance(message, UnknownSender):
            # The leader has counted us as lost. With a new relay we say `Hello` again.
            if self.rpc.store_relay:
                self.rpc.store_relay.kill()
            return None
        return await self._handler(message, report)
