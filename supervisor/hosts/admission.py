"""This module brings a run's hosts together: at the start, and when one comes back.

At the start the leader takes three steps. `gather` waits for every host and checks that they agree,
`recall` finds the newest checkpoint that any has, and `begin` has them make their slots. A host is
*admitted* once it has been through all that. A run on one host takes the same steps with no
followers.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs

from tenure.job.errors import JobError
from tenure.job.schedule import Position
from tenure.supervisor.cluster import ARRIVAL_CURE
from tenure.supervisor.hosts.membership import Membership
from tenure.supervisor.hosts.protocol import DeliverSnapshot, End
from tenure.supervisor.hosts.remote import RemoteNode
from tenure.supervisor.hosts.replication import Replication
from tenure.supervisor.node.checkpoints import UNREADABLE_CURE
from tenure.supervisor.node.local import LocalNode
from tenure.supervisor.node.profile import code_of, difference, edited, portable, profile
from tenure.supervisor.node.protocol import (
    Align,
    CheckpointLoaded,
    HostProfile,
    ImportGeneration,
    JoinRun,
    ListShards,
    LoadCheckpoint,
    ShardsHeld,
)
from tenure.supervisor.policy.commands import RunState, Say
from tenure.supervisor.policy.events import ReplaceRequest
from tenure.supervisor.policy.failure import HostLost
from tenure.supervisor.policy.resumption import OtherConventions, Resumption, check_source, judge
from tenure.supervisor.policy.view import awaiting, name_hosts


class HostsMissing(Exception):
    """The wait for the other hosts has run out before the run began."""


class Admission:
    """`Admission` checks the followers against host 0, and brings them to where the run stands."""

    def __init__(
        self,
        local: LocalNode,
        membership: Membership,
        replication: Replication,
        say: Callable[[Say], None],
    ) -> None:
        self._local = local
        self._context = local.context
        self._cluster = local.launch.cluster
        self._membership = membership
        self._replication = replication
        self._say = say
        self._deadline_s = 0.0
        """When the wait for the hosts to arrive runs out; 0 unless we are waiting."""
        self._profiles: dict[RemoteNode, HostProfile] = {}
        """What each follower has said of its job and its checkpoints, until the run begins."""
        self._admitting: set[RemoteNode] = set()

    def describe(self) -> str:
        """Returns words for the status while hosts have yet to arrive, and otherwise ""."""
        missing = self._membership.missing
        return awaiting(missing, self._left_s()) if missing and self._deadline_s else ""

    async def gather(self) -> None:
        """Waits for all hosts. Raises `HostsMissing`, or `JobError` if they disagree."""
        membership, local = self._membership, self._local
        await self._await_arrivals()
        ours = await local.ask(self._stage_order())
        theirs = {host.node: self._profiles[host] for host in self._profiled_hosts()}
        for node, found in theirs.items():
            if found.fresh != local.launch.fresh:
                given, other = (node, 0) if found.fresh else (0, node)
                raise JobError(f"host {given} was given --fresh, and host {other} was not")
        if theirs:
            self._adopt_identity({0: ours, **theirs})
            local.identity["leader"] = membership.supervisor
            await self._align(local.identity)

    async def _align(self, record: dict[str, Any]) -> None:
        """Has every host take its settings from this `run.json`, and then compares their jobs."""
        local, hosts = self._local, self._profiled_hosts()
        await local.ask(Align(record))
        await asyncio.gather(*(self._fetch_profile(host, Align(local.identity)) for host in hosts))
        ours = await local.ask(self._stage_order())
        for host in hosts:
            self._compare(ours, self._profiles[host], host.node)

    async def recall(self) -> Resumption | None:
        """Finds the newest whole checkpoint on any host, and makes it the current snapshot.

        Returns None if the run starts from nothing.
        """
        try:
            return await self._find_checkpoint()
        except OtherConventions as other:  # The checkpoint has other seeds, so all import anew.
            await self._align(self._local.identity | other.conventions.to_record())
            return await self._find_checkpoint()

    async def _find_checkpoint(self) -> Resumption | None:
        local, hosts = self._local, self._membership.hosts
        own = await local.checkpoints.resume(local.launch, local.plan, local.identity)
        best: tuple[RemoteNode, CheckpointLoaded] | None = None
        step = own.position.step if own else -1
        for host in sorted(hosts, key=self._newest_step, reverse=True):
            if self._newest_step(host) > step:
                recalled = await host.ask(LoadCheckpoint())
                if recalled.block.get("step", -1) > step:
                    best, step = (host, recalled), recalled.block["step"]
        for node in range(1, self._cluster.nodes):  # A lost host may have had the newest.
            if not any(host.node == node and not host.lost for host in self._profiles):
                raise HostLost(node, "the run had not begun yet; start every host again")
        if best is None and own is None:
            local.checkpoints.refuse_if_unreadable()
            if unreadable := [host.node for host in hosts if self._newest_step(host) >= 0]:
                owners = name_hosts(unreadable)
                raise JobError(f"no checkpoint of {owners} can be read; {UNREADABLE_CURE}")
            return await local.checkpoints.resume_origin(local.launch, local.plan, local.identity)
        if best is None:
            return own
        host, recalled = best
        return await self._take_checkpoint(host, recalled, own)

    async def _take_checkpoint(
        self, host: RemoteNode, recalled: CheckpointLoaded, own: Resumption | None
    ) -> Resumption | None:
        """Continues from a follower's checkpoint, which is newer than host 0's own.

        A single file's state is copied from that host's memory. A sharded checkpoint is read from
        its folder, which must therefore be on a shared disk.
        """
        local = self._local
        if recalled.is_folder:
            launch, path = attrs.evolve(local.launch, source=None), Path(recalled.path)
            if not path.is_dir():
                raise JobError(
                    f"host {host.node} has the newest checkpoint, {path}, which is sharded; move "
                    "it into host 0's checkpoints, on a disk that all hosts share"
                )
            own = await local.checkpoints.resume(launch, local.plan, local.identity, [path]) or own
            if own is None:
                local.checkpoints.refuse_if_unreadable()
            return own
        local.checkpoints.bookmarks.add(recalled.block.get("bookmarks", ()))
        found = judge(Path(recalled.path), recalled.block, local.plan, None)
        size_bytes, position, facts = recalled.size_bytes, found.position, found.plan.facts()
        await self._replication.fetch(
            lambda group: DeliverSnapshot(
                group, host.node, size_bytes, position, facts, durable=True
            )
        )
        return attrs.evolve(found, path=Path(f"{host.hello.name}:{recalled.path}"))

    async def begin(self, start: Position | None) -> None:
        """Has host 0, and those that `gather` has found to agree with it, make their slots."""
        hosts = self._profiled_hosts()
        self._profiles.clear()
        order = self._begin_order(start, at_start=True)
        await asyncio.gather(self._local.ask(order), *(self._begin(host, order) for host in hosts))

    def admit_newcomers(self) -> None:
        """Begins to admit, in the background, each host that has come back during the run."""
        for host in self._membership.hosts:
            if not host.admitted and host not in self._admitting:
                self._admitting.add(host)
                self._context.spawner.background(self._admit(host))

    async def _await_arrivals(self) -> None:
        """Waits until every host is here and has given its profile. One may be lost meanwhile."""
        membership, wait_s = self._membership, self._cluster.wait_s
        self._deadline_s = time.monotonic() + wait_s
        if missing := membership.missing:
            message = f"waiting up to {wait_s:g} s for {name_hosts(missing)} to arrive"
            self._say(Say("waiting", message, "yellow", {"hosts": missing, "seconds": wait_s}))
        while membership.missing or any(host not in self._profiles for host in membership.hosts):
            has_come = await self._context.until(
                lambda: not membership.missing or membership.objection, self._left_s()
            )
            if membership.objection:
                raise JobError(membership.objection)
            if not has_come:
                raise HostsMissing(
                    f"timed out: {name_hosts(membership.missing)} of {self._cluster.nodes} did "
                    f"not arrive at {self._cluster.rendezvous} within {wait_s:g} s; {ARRIVAL_CURE}"
                )
            await asyncio.gather(*map(self._fetch_profile, membership.hosts))
        self._deadline_s = 0.0

    def _profiled_hosts(self) -> list[RemoteNode]:
        return [host for host in self._membership.hosts if host in self._profiles]

    def _left_s(self) -> float:
        return max(self._deadline_s - time.monotonic(), 0.0)

    def _newest_step(self, host: RemoteNode) -> int:
        """Returns the step of a host's newest checkpoint, or -1 if it has none that counts.

        Those of a host that has missed a rewind may be of steps that were taken back.
        """
        found, rewinds = self._profiles.get(host), self._local.identity.get("rewinds", ())
        if found is None or found.newest_step is None:
            return -1
        return -1 if len(found.record.get("rewinds", ())) < len(rewinds) else found.newest_step

    async def _fetch_profile(self, host: RemoteNode, align: Align | None = None) -> None:
        with contextlib.suppress(HostLost):
            if align:
                await host.ask(align)
            self._profiles[host] = await host.ask(self._stage_order())

    def _stage_order(self) -> ImportGeneration:
        """Returns the order to import the code that the run has now, which may be a replacement."""
        adopted, launch = self._local.generations.adopted, self._local.launch
        request = None
        if adopted.number > 1:
            code, summary = adopted.job.code, adopted.plan.summary
            args = None if code.args == launch.code.args else list(code.args)
            job = portable(f"{code.path}:{code.name}", launch)
            policy = [f"{name}={value!r}" for name, value in attrs.asdict(summary.policy).items()]
            request = ReplaceRequest(
                job, args, summary.microbatch, summary.ranks, data=True, policy=policy
            )
        return ImportGeneration(adopted.id, adopted.number, request)

    def _begin_order(self, start: Position | None, at_start: bool) -> JoinRun:
        local = self._local
        bookmarks = local.checkpoints.bookmarks.leading_to(start.cursor) if start else ()
        return JoinRun(
            local.generations.adopted.id, start, local.identity, at_start, tuple(bookmarks)
        )

    def _compare(self, ours: HostProfile, theirs: HostProfile, node: int) -> None:
        """Raises `JobError` if the profiles disagree. Other arguments are only told of."""
        if reason := difference(ours, theirs, node):
            raise JobError(f"the hosts disagree: {reason}")
        if theirs.args != ours.args:
            self._context.journal.notice(
                f"the arguments are {theirs.args} on host {node} and {ours.args} on host 0"
            )

    def _adopt_identity(self, profiles: dict[int, HostProfile]) -> None:
        """Takes `run.json` from the first host that has one, and the longest list of rewinds."""
        records = {node: found.record for node, found in profiles.items() if "id" in found.record}
        if not records:
            return
        first = min(records)
        for node, record in records.items():
            if record["id"] != records[first]["id"]:
                raise JobError(
                    f"the checkpoints of host {first} and host {node} are from different runs; "
                    "move one's away, or give every host --fresh"
                )
        check_source(self._local.launch.source, records[first], f"host {first}")
        identity = self._local.identity
        known = (each.get("rewinds", []) for each in (identity, *records.values()))
        rewinds = max(known, key=len)
        identity.update(records[first])
        if rewinds:
            identity["rewinds"] = rewinds

    async def _admit(self, host: RemoteNode) -> None:
        """Admits a host that has come back, or refuses it, which does the run no harm."""
        local, journal = self._local, self._context.journal
        try:
            await host.ask(Align(local.identity))
            theirs = await host.ask(self._stage_order())
            adopted = local.generations.adopted
            self._compare(profile(adopted), theirs, host.node)
            if theirs.record.get("id", local.identity["id"]) != local.identity["id"]:
                raise JobError(f"host {host.node} has another run's checkpoints; give it --fresh")
            if edited(code_of(adopted.data_job), theirs.code):
                journal.warn(
                    f"the workers of host {host.node} run the present code, and the others' an "
                    "earlier one; if that changes the samples, run `tenure replace --data`"
                )
            start = local.snapshots.current.position if local.snapshots.current else None
            await self._begin(host, self._begin_order(start, at_start=False))
            if host.admitted:
                message = f"host {host.node} ({host.hello.name}) is back"
                self._say(Say("host_joined", message, "green", {"host": host.node}))
                self._membership.on_change(None)
        except HostLost:
            pass
        except JobError as error:
            journal.warn(f"refused host {host.node}: {error}")
            host.tell(End(RunState.FAILED, str(error), refused=True))
            self._membership.lose(host, str(error))
        finally:
            self._admitting.remove(host)

    async def _begin(self, host: RemoteNode, order: JoinRun) -> None:
        """Has a host make its slots, notes the shards that it still holds, and admits it."""
        with contextlib.suppress(HostLost):
            await host.ask(order)
            holding: ShardsHeld = await host.ask(ListShards())
            host.shards = {key: set(ranks) for key, ranks in holding.shards.items()}
            host.admitted = True
