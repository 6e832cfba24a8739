"""Bringing the hosts together: at the start, and when one comes back.

A host is admitted once it is known to agree with host 0 and has made its slots.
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
from tenure.supervisor.hosts.membership import Membership
from tenure.supervisor.hosts.protocol import Deliver, End
from tenure.supervisor.hosts.remote import RemoteNode
from tenure.supervisor.hosts.replication import Replication
from tenure.supervisor.node.checkpoints import UNREADABLE_CURE
from tenure.supervisor.node.local import LocalNode
from tenure.supervisor.node.profile import code_of, difference, edited, portable, profile
from tenure.supervisor.node.protocol import (
    Align,
    Begin,
    Holding,
    Inventory,
    Profile,
    Recall,
    Recalled,
    Stage,
)
from tenure.supervisor.policy.commands import RunState, Say
from tenure.supervisor.policy.events import ReplaceRequest
from tenure.supervisor.policy.failure import HostLost
from tenure.supervisor.policy.resumption import OtherConventions, Resumption, check_source, judge
from tenure.supervisor.policy.view import awaiting, name_hosts


class Absent(Exception):
    """The wait for the other hosts has run out before the run began."""


class Admission:
    def __init__(
        self,
        home: LocalNode,
        membership: Membership,
        replication: Replication,
        say: Callable[[Say], None],
    ) -> None:
        self._home = home
        self._context = home.context
        self._cluster = home.launch.cluster
        self._membership = membership
        self._replication = replication
        self._say = say
        self._deadline_s = 0.0
        self._profiles: dict[RemoteNode, Profile] = {}
        self._admitting: set[RemoteNode] = set()

    def describe(self) -> str:
        """The wait for the hosts to arrive, if that is on."""
        missing = self._membership.missing
        return awaiting(missing, self._left_s()) if missing and self._deadline_s else ""

    async def gather(self) -> None:
        """At the start. Raises `Absent`, or `JobError` if the hosts disagree."""
        membership, home = self._membership, self._home
        await self._await_arrivals()
        ours = await home.ask(self._stage())
        theirs = {
            host.node: self._profiles[host] for host in membership.hosts if host in self._profiles
        }
        for node, found in theirs.items():
            if found.fresh != home.launch.fresh:
                hosts = (node, 0) if found.fresh else (0, node)
                raise JobError("host {} was given --fresh, and host {} was not".format(*hosts))
        if theirs:
            self._adopt_identity({0: ours, **theirs})
            home.identity["leader"] = membership.supervisor
            await self._align(home.identity)

    async def _align(self, record: dict[str, Any]) -> None:
        """Has every host go by this `run.json`, which only one may have had, and compares them."""
        home, hosts = self._home, [h for h in self._membership.hosts if h in self._profiles]
        await home.ask(Align(record))
        await asyncio.gather(*(self._inspect(host, Align(home.identity)) for host in hosts))
        ours = await home.ask(self._stage())
        for host in hosts:
            self._compare(ours, self._profiles[host], host.node)

    async def recall(self) -> Resumption | None:
        """The newest whole checkpoint that any host has, which becomes the current snapshot."""
        try:
            return await self._recall()
        except OtherConventions as other:
            await self._align(self._home.identity | other.conventions.to_record())
            return await self._recall()

    async def _recall(self) -> Resumption | None:
        home, hosts = self._home, self._membership.hosts
        own = await home.checkpoints.resume(home.launch, home.plan, home.identity)
        best: tuple[RemoteNode, Recalled] | None = None
        step = own.position.step if own else -1
        for host in sorted(hosts, key=self._newest_step, reverse=True):
            if self._newest_step(host) > step:
                recalled = await host.ask(Recall())
                if recalled.block.get("step", -1) > step:
                    best, step = (host, recalled), recalled.block["step"]
        for node in range(1, self._cluster.nodes):  # It may have had the newest.
            if not any(host.node == node and not host.lost for host in self._profiles):
                raise HostLost(node, "the run had not begun yet; start every host again")
        if best is None and own is None:
            home.checkpoints.refuse_if_unreadable()
            if spoilt := [host.node for host in hosts if self._newest_step(host) >= 0]:
                owners = name_hosts(spoilt)
                raise JobError(f"no checkpoint of {owners} can be read; {UNREADABLE_CURE}")
            return await home.checkpoints.resume_origin(home.launch, home.plan, home.identity)
        if best is None:
            return own
        host, recalled = best
        if recalled.is_folder:
            launch, path = attrs.evolve(home.launch, source=None), Path(recalled.path)
            if not path.is_dir():
                raise JobError(
                    f"host {host.node} has the newest checkpoint, {path}, which is sharded; move "
                    "it into host 0's checkpoints, on a disk that all hosts share"
                )
            own = await home.checkpoints.resume(launch, home.plan, home.identity, [path]) or own
            if own is None:
                home.checkpoints.refuse_if_unreadable()
            return own
        home.checkpoints.bookmarks.add(recalled.block.get("bookmarks", ()))
        found = judge(Path(recalled.path), recalled.block, home.plan, None)
        cargo = recalled.size_bytes, found.position, found.plan.facts(), True
        await self._replication.fetch(lambda group: Deliver(group, host.node, *cargo))
        return attrs.evolve(found, path=Path(f"{host.hello.name}:{recalled.path}"))

    async def begin(self, start: Position | None) -> None:
        """Has host 0, and those that `gather` has found to agree with it, make their slots."""
        hosts = [host for host in self._membership.hosts if host in self._profiles]
        self._profiles.clear()
        order = self._beginning(start, at_start=True)
        await asyncio.gather(self._home.ask(order), *(self._begin(host, order) for host in hosts))

    def admit_newcomers(self) -> None:
        for host in self._membership.hosts:
            if not host.admitted and host not in self._admitting:
                self._admitting.add(host)
                self._context.spawner.background(self._admit(host))

    async def _await_arrivals(self) -> None:
        membership, wait_s = self._membership, self._cluster.wait_s
        self._deadline_s = time.monotonic() + wait_s
        if missing := membership.missing:
            message = f"waiting up to {wait_s:g} s for {name_hosts(missing)} to arrive"
            self._say(Say("waiting", message, "yellow", {"hosts": missing, "seconds": wait_s}))
        while membership.missing or any(host not in self._profiles for host in membership.hosts):
            came = await self._context.until(
                lambda: not membership.missing or membership.objection, self._left_s()
            )
            if membership.objection:
                raise JobError(membership.objection)
            if not came:
                raise Absent(
                    f"timed out: {name_hosts(membership.missing)} of {self._cluster.nodes} did "
                    f"not arrive at {self._cluster.rendezvous} within {wait_s:g} s"
                )
            await asyncio.gather(*map(self._inspect, membership.hosts))
        self._deadline_s = 0.0

    def _left_s(self) -> float:
        return max(self._deadline_s - time.monotonic(), 0.0)

    def _newest_step(self, host: RemoteNode) -> int:
        """Those of a host that has missed a rewind may be of steps that were taken back."""
        found, rewinds = self._profiles.get(host), self._home.identity.get("rewinds", ())
        if found is None or found.newest_step is None:
            return -1
        return -1 if len(found.record.get("rewinds", ())) < len(rewinds) else found.newest_step

    async def _inspect(self, host: RemoteNode, align: Align | None = None) -> None:
        with contextlib.suppress(HostLost):
            if align:
                await host.ask(align)
            self._profiles[host] = await host.ask(self._stage())

    def _stage(self) -> Stage:
        """Has a host import the code that the run has now, which may have been replaced."""
        adopted, launch = self._home.generations.adopted, self._home.launch
        outline, asked = adopted.plan.outline, None
        if adopted.number > 1:
            code = adopted.job.code
            args = None if code.args == launch.code.args else list(code.args)
            job = portable(f"{code.path}:{code.name}", launch)
            policy = [f"{name}={value!r}" for name, value in attrs.asdict(outline.policy).items()]
            asked = ReplaceRequest(job, args, outline.microbatch, outline.ranks, True, policy)
        return Stage(adopted.id, adopted.number, asked)

    def _beginning(self, start: Position | None, at_start: bool) -> Begin:
        home = self._home
        bookmarks = home.checkpoints.bookmarks.leading_to(start.cursor) if start else ()
        return Begin(home.generations.adopted.id, start, home.identity, at_start, tuple(bookmarks))

    def _compare(self, ours: Profile, theirs: Profile, node: int) -> None:
        if reason := difference(ours, theirs, node):
            raise JobError(f"the hosts disagree: {reason}")
        if theirs.args != ours.args:
            self._context.journal.warn_once(
                f"the job's arguments are {theirs.args} on host {node} and {ours.args} on host 0"
            )

    def _adopt_identity(self, profiles: dict[int, Profile]) -> None:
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
        check_source(self._home.launch.source, records[first], f"host {first}")
        identity = self._home.identity
        known = (each.get("rewinds", []) for each in (identity, *records.values()))
        rewinds = max(known, key=len)
        identity.update(records[first] | ({"rewinds": rewinds} if rewinds else {}))

    async def _admit(self, host: RemoteNode) -> None:
        home, journal = self._home, self._context.journal
        try:
            await host.ask(Align(home.identity))
            theirs, adopted = await host.ask(self._stage()), home.generations.adopted
            self._compare(profile(adopted), theirs, host.node)
            if theirs.record.get("id", home.identity["id"]) != home.identity["id"]:
                raise JobError(f"host {host.node} has another run's checkpoints; give it --fresh")
            if edited(code_of(adopted.data_job), theirs.code):
                journal.warn(
                    f"the workers of host {host.node} run the present code, and the others' an "
                    "earlier one; if that changes the samples, run `tenure replace --data`"
                )
            start = home.snapshots.current.position if home.snapshots.current else None
            await self._begin(host, self._beginning(start, at_start=False))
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

    async def _begin(self, host: RemoteNode, order: Begin) -> None:
        with contextlib.suppress(HostLost):
            await host.ask(order)
            holding: Holding = await host.ask(Inventory())
            host.parts = {key: set(ranks) for key, ranks in holding.parts.items()}
            host.admitted = True
