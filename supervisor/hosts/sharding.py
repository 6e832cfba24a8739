"""Host 0's work on sharded snapshots: making one count, and sharing out a checkpoint's parts."""

import asyncio
from collections import Counter

import attrs

from tenure.actors.checkpoint_io.protocol import Torn
from tenure.job.errors import JobError
from tenure.supervisor.hosts.membership import Membership
from tenure.supervisor.hosts.replication import Replication, ShardsLost
from tenure.supervisor.node.local import LocalNode
from tenure.supervisor.node.protocol import Adopt, LoadShards, Node, StoreShards
from tenure.supervisor.policy.events import FellBack, ShardsTaken
from tenure.supervisor.policy.partners import owner


class Sharding:
    def __init__(self, home: LocalNode, membership: Membership, replication: Replication) -> None:
        self._home = home
        self._membership = membership
        self._replication = replication
        self._taken: Counter[str] = Counter()
        home.checkpoints.everywhere = self._everywhere

    def is_last(self, taken: ShardsTaken) -> bool:
        """Whether every host has now said so."""
        self._taken[taken.key] += 1
        if self._taken[taken.key] < self._membership.nodes:
            return False
        self._taken.clear()
        return True

    async def commit(self, taken: ShardsTaken) -> None:
        """Until each part is on two hosts, the snapshot before is the one to go back to."""
        if snapshot := self._home.snapshots.find(taken.key):
            await self._replication.spread(snapshot)
            self._adopt(Adopt(taken.key, taken.attempt, self._replication.took_s))

    async def fall_back(self, attempt: int, lost: ShardsLost) -> FellBack:
        home, step = self._home, self._home.snapshots.position.step
        launch = attrs.evolve(home.launch, fresh=False)
        found = await home.checkpoints.resume(launch, home.plan, home.identity)
        if found is None:
            home.checkpoints.refuse_if_unreadable()
            home.snapshots.clear()
        home.checkpoints.set_torn_aside()
        where = (
            f"step {found.position.step} of {found.path}"
            if found
            else "the start, as there is no checkpoint"
        )
        message = f"{lost}; falling back from step {step} to {where}"
        return FellBack(attempt, found.position if found else None, message)

    def _adopt(self, order: Adopt) -> None:
        self._membership.tell(order)
        self._home.tell(order)  # Last, since it may lead to orders that need the snapshot.

    async def _everywhere(self, order: StoreShards | LoadShards) -> Torn | None:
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
            self._replication.note_own_parts(snapshots.pending)
            self._adopt(Adopt(order.key))
        return None
