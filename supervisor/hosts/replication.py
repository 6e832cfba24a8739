"""Getting a snapshot into the memory of other hosts.

Rank 0's goes to every host. Of a sharded one, each host's parts go to the next host. The slots that
a snapshot covers are freed only when that is done.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable
from typing import Any

from tenure.actors.hosts.protocol import SNAPSHOT_SENDER, Carry, Meeting, Trade
from tenure.actors.runtime.child import Child
from tenure.actors.runtime.errors import ActorError
from tenure.job.errors import JobError, Refusal, Refused
from tenure.supervisor.cluster import Cluster
from tenure.supervisor.hosts.membership import Membership
from tenure.supervisor.hosts.protocol import Deliver, Swap
from tenure.supervisor.hosts.remote import RemoteNode
from tenure.supervisor.node.context import Context
from tenure.supervisor.node.protocol import Adopt
from tenure.supervisor.node.retrying import Interrupted, retrying
from tenure.supervisor.node.snapshots import Snapshot, Snapshots
from tenure.supervisor.policy import partners

_PATIENCE_S = 60
_SLOWEST_RATE = 5 << 20  # Bytes a second.


class ShardsLost(JobError):
    """A host and its partner have both been lost."""


class Dock:
    """One host's part in a delivery."""

    def __init__(self, context: Context, cluster: Cluster, snapshots: Snapshots) -> None:
        self._context = context
        self._cluster = cluster
        self._snapshots = snapshots
        self._snapshot_sender: Child | None = None
        self._meeting: Meeting | None = None
        self._turn = asyncio.Lock()

    async def handle(self, order: Deliver | Swap, meeting: Meeting, own: Snapshot | None) -> None:
        """Sends our own snapshot, or receives one that becomes the current. Raises `JobError`."""
        if meeting != self._meeting:
            self.dismiss()
            self._meeting = meeting
        snapshots = self._snapshots
        with snapshots.pinned(own):
            async with self._turn:
                if isinstance(order, Swap):
                    return await self._swap(order, meeting)
                buffer = own.parts[0] if own else snapshots.take_spare()
                await self._carry(meeting, Carry(order.source, buffer.memory, order.size_bytes))
                if own is None:
                    snapshots.adopt(
                        Snapshot({0: buffer}, order.position, order.facts), order.durable
                    )

    async def _swap(self, order: Swap, meeting: Meeting) -> None:
        snapshots, node = self._snapshots, self._cluster.node
        if (snapshot := snapshots.find(order.key)) is None:
            snapshot = Snapshot({}, order.position, order.facts, order.count, order.key)
            snapshots.pending = snapshot
        sent = [
            (r, to, snapshot.parts[r].memory) for r, source, to in order.moves if source == node
        ]
        sources = {rank: source for rank, source, to in order.moves if to == node}
        parts = {rank: snapshots.take_spare(rank) for rank in sources}
        with snapshots.pinned(snapshot):
            await self._carry(
                meeting, Trade(sent, [(r, sources[r], parts[r].memory) for r in parts])
            )
        snapshot.parts.update(parts)

    def dismiss(self) -> None:
        """Ends the snapshot sender, and with it any delivery that is under way."""
        snapshot_sender, self._snapshot_sender, self._meeting = self._snapshot_sender, None, None
        if snapshot_sender:
            snapshot_sender.kill()

    async def _carry(self, meeting: Meeting, carry: Carry | Trade) -> None:
        """Returns or raises only when the snapshot sender has stopped writing."""
        context, place = self._context, (meeting, self._cluster.node, self._cluster.nodes)
        snapshot_sender = self._snapshot_sender if meeting == self._meeting else None
        if snapshot_sender is None:
            snapshot_sender = await context.templates.fork(
                None, "snapshot_sender", SNAPSHOT_SENDER, lambda _: None, *place
            )
            context.seat("snapshot_sender").fill(snapshot_sender)
            if meeting == self._meeting:
                self._snapshot_sender = snapshot_sender
            else:
                snapshot_sender.kill()
        try:
            refusal = await snapshot_sender.ask(carry)
        except ActorError as error:
            await snapshot_sender.stop(0)
            refusal = Refusal(str(error).partition("\n")[0])
        if refusal:
            raise Refused(refusal)


class Replication:
    """Host 0's deliveries, one at a time."""

    def __init__(
        self,
        dock: Dock,
        membership: Membership,
        snapshots: Snapshots,
        is_durable: Callable[[Snapshot], bool],
    ) -> None:
        self.took_s = 0.0
        self._dock = dock
        self._membership = membership
        self._snapshots = snapshots
        self._is_durable = is_durable
        self._groups = itertools.count()
        self._group: tuple[int, list[RemoteNode]] | None = None
        self._turn = asyncio.Lock()

    async def level(self) -> None:
        """Gives every host the current snapshot. Raises `HostLost`, or another `JobError`."""
        async with self._turn:
            hosts = self._membership.everyone()
            if (snapshot := self._snapshots.current) is None:
                for host in hosts:
                    host.snapshot = None
            elif snapshot.count:
                await self._spread(hosts, snapshot)
                self._membership.tell(Adopt(snapshot.key))  # A host may have missed it.
            elif any(host.snapshot != self._key(snapshot) for host in hosts):
                with self._snapshots.pinned(snapshot):
                    await self._send(hosts, snapshot)

    async def spread(self, snapshot: Snapshot) -> None:
        """For a sharded one, of which each host has just got its own parts."""
        async with self._turn:
            hosts, started_s, formed = self._membership.everyone(), time.monotonic(), self._group
            self.note_own_parts(snapshot)
            await self._spread(hosts, snapshot)
            if formed is self._group:
                self.took_s = time.monotonic() - started_s

    def note_own_parts(self, snapshot: Snapshot) -> None:
        nodes, count = self._membership.nodes, snapshot.count
        for host in self._membership.hosts:
            host.parts = {
                key: held for key, held in host.parts.items() if self._snapshots.find(key)
            }
            own = (rank for rank in range(count) if partners.owner(rank, count, nodes) == host.node)
            host.parts[snapshot.key] = set(own)

    def sources(self, snapshot: Snapshot) -> dict[int, int]:
        """Which host to take each part from. Raises `ShardsLost`."""
        found = partners.sources(self._holdings(snapshot), snapshot.count, self._membership.nodes)
        if lost := [rank for rank, host in found.items() if host is None]:
            hosts = sorted(partners.keepers(lost[0], snapshot.count, self._membership.nodes))
            raise ShardsLost(
                f"hosts {hosts[0]} and {hosts[1]} were both lost, and with them some shards"
            )
        return {rank: host or 0 for rank, host in found.items()}

    def _holdings(self, snapshot: Snapshot) -> partners.Holdings:
        others = {host.node: host.parts.get(snapshot.key, ()) for host in self._membership.hosts}
        return {0: snapshot.parts, **others}

    async def _spread(self, hosts: list[RemoteNode], snapshot: Snapshot) -> None:
        self.sources(snapshot)
        nodes, count, key = self._membership.nodes, snapshot.count, snapshot.key
        moves = partners.moves(self._holdings(snapshot), count, nodes)
        if not moves and all(key in host.parts for host in hosts):
            return
        about = key, moves, 2 * snapshot.size_bytes * -(-count // nodes), snapshot.position
        await self._deliver(hosts, lambda n: Swap(n, *about, snapshot.facts, count), snapshot)
        for host in hosts:
            held = host.parts.setdefault(key, set())
            held.update(rank for rank, _, to in moves if to == host.node)
            host.snapshot = None

    async def level_if_possible(self) -> None:
        with contextlib.suppress(JobError):  # The next attempt will say what is wrong.
            await self.level()

    async def fetch(self, make_order: Callable[[int], Deliver]) -> None:
        """Gives every host the snapshot of the follower that the order names."""
        async with self._turn:
            hosts = self._membership.hosts
            await self._deliver(hosts, make_order, None)
            current = self._snapshots.current
            for host in hosts:
                host.snapshot = self._key(current) if current else None

    def _key(self, snapshot: Snapshot) -> tuple[float, bool]:
        return snapshot.taken_s, self._is_durable(snapshot)

    async def _send(self, hosts: list[RemoteNode], snapshot: Snapshot) -> None:
        key, started_s, formed = self._key(snapshot), time.monotonic(), self._group
        cargo = snapshot.size_bytes, snapshot.position, snapshot.facts, key[1]
        for host in hosts:
            host.snapshot = None
        await self._deliver(hosts, lambda group: Deliver(group, 0, *cargo), snapshot)
        for host in hosts:
            host.snapshot = key
        if formed is self._group:
            self.took_s = time.monotonic() - started_s

    async def _deliver(
        self,
        hosts: list[RemoteNode],
        make_order: Callable[[int], Deliver | Swap],
        sent: Snapshot | None,
    ) -> None:
        async def try_once() -> None:
            if self._group is None or self._group[1] != hosts:
                self._group = next(self._groups), hosts
            order = make_order(self._group[0])
            meeting = self._membership.meet(f"snapshot senders-{order.group}")
            own = asyncio.ensure_future(self._dock.handle(order, meeting, sent))
            asks = [host.ask(order) for host in hosts]
            limit_s = _PATIENCE_S + order.size_bytes // _SLOWEST_RATE
            if (error := await _first_error([own, *asks], limit_s)) is None:
                return
            self._group = None
            self._dock.dismiss()
            for ask in asks:
                ask.cancel()
            await asyncio.gather(own, *asks, return_exceptions=True)
            if not isinstance(error, Refused | TimeoutError):
                raise error
            refusal = Refusal(f"a snapshot could not be copied to every host: {error}")
            raise Interrupted(refusal) if isinstance(error, Refused) else Refused(refusal)

        await retrying(try_once)


async def _first_error(parts: list[asyncio.Future[Any]], limit_s: int) -> BaseException | None:
    for _ in range(limit_s):  # Second by second, so that time spent suspended does not count.
        done, pending = await asyncio.wait(parts, timeout=1, return_when=asyncio.FIRST_EXCEPTION)
        error = next(filter(None, (part.exception() for part in done)), None)
        if error or not pending:
            return error
    return TimeoutError(f"it took over {limit_s} s; each host must reach every other, on any port")
