"""Host 0's work on sharded snapshots, which no single host holds whole.

Such a snapshot is *pending* until every host has reported its ranks' shards and has copied them to
its partner. Only then do all hosts adopt it. Writing or reading its checkpoint is likewise shared
out among the hosts. Host 0 alone knows which host holds which shards.
"""

import asyncio
from collections import Counter

import attrs

from tenure.actors.checkpoint_io.protocol import Torn
from tenure.job.errors import JobError
from tenure.supervisor.hosts.membership import Membership
from tenure.supervisor.hosts.replication import Replication
from tenure.supervisor.node.local import LocalNode
from tenure.supervisor.node.protocol import AdoptSnapshot, LoadShards, Node, StoreShards
from tenure.supervisor.policy.events import FellBack, ShardsTaken
from tenure.supervisor.policy.partners import owner


class Sharding:
    """Has the hosts adopt, write and read a sharded snapshot together."""

    def __init__(self, home: LocalNode, membership: Membership, replication: Replication) -> None:
        self._home = home
        self._membership = membership
        self._replication = replication
        self._taken: Counter[str] = Counter()
        home.checkpoints.everywhere = self._everywhere

    def is_last(self, taken: ShardsTaken) -> bool:
        """Counts one host's report, and returns whether every host has now made one."""
        self._taken[taken.key] += 1
        if self._taken[taken.key] < self._membership.nodes:
            return False
        self._taken.clear()
        return True

    async def commit(self, taken: ShardsTaken) -> None:
        """Copies each shard to a second host, and then makes the pending snapshot current."""
        if snapshot := self._home.snapshots.find(taken.key):
            await self._replication.spread(snapshot)
            self._adopt(AdoptSnapshot(taken.key, taken.attempt, self._replication.took_s))

    async def fall_back(self) -> FellBack:
        """Makes the newest whole checkpoint the current snapshot, on every host."""
        home = self._home
        launch = attrs.evolve(home.launch, fresh=False)
        found = await home.checkpoints.resume(launch, home.plan, home.identity)
        if found is None:
            home.checkpoints.refuse_if_unreadable()
            home.snapshots.clear()
        home.checkpoints.set_torn_aside()
        return FellBack(found.position, str(found.path)) if found else FellBack(None)

    def _adopt(self, order: AdoptSnapshot) -> None:
        self._membership.tell(order)
        self._home.tell(order)  # Last, since it may lead to orders that need the snapshot.

    async def _everywhere(self, order: StoreShards | LoadShards) -> Torn | None:
        """Has each host write or read its part of a checkpoint. Returns any damage found."""
        snapshots = self._home.snapshots
        nodes: dict[int, Node] = {0: self._home, **{h.node: h for h in self._membership.hosts}}
        if isinstance(order, LoadShards):
            hosts = {rank: owner(rank, order.count, self._membership.nodes) for rank in order.ranks}
            if missing := self._membership.missing:
                raise JobError(f"host {missing[0]} was lost while a checkpoint was being read")
        elif snapshot := snapshots.find(order.key):
            hosts = self._replication.sources(snapshot)
            nodes = {number: nodes[number] for number in set(hosts.values())}
        asks = (
            node.ask(attrs.evolve(order, ranks=[rank for rank in hosts if hosts[rank] == number]))
            for number, node in nodes.items()
        )
        for answer in await asyncio.gather(*asks, return_exceptions=True):
            if isinstance(answer, BaseException):
                raise answer
            if isinstance(answer, Torn):
                return answer
        if isinstance(order, LoadShards) and snapshots.pending:
            self._replication.note_own_shards(snapshots.pending)
            self._adopt(AdoptSnapshot(order.key))
        return None
