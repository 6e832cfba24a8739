"""Bringing the hosts together: at the start, and when one comes back.

A host is admitted once it is known to agree with the leader and has made its slots.
"""

import asyncio
import time
from collections.abc import Iterable
from pathlib import Path

import attrs

from ...actors.errors import JobError
from ...actors.schedule import Position
from ..checkpoints import UNREADABLE_CURE, Resumption, check_source, judge
from ..recovery import HostLost
from ..replacement import Wish
from ..training import Training
from .freight import Freight
from .letters import Begin, Deliver, Done, End, Profile, Recall, Recalled, Stage
from .profile import code_of, difference, edited, portable, profile, with_checkpoints
from .roster import Host, Roster


def name_hosts(nodes: Iterable[int]) -> str:
    numbers = list(map(str, nodes))
    return f"host{'s' * (len(numbers) > 1)} {', '.join(numbers)}"


class Muster:
    def __init__(self, training: Training, roster: Roster, freight: Freight) -> None:
        self.deadline_s: float | None = None
        """While hosts are being waited for."""
        self._training = training
        self._context = training.context
        self._cluster = training.launch.cluster
        self._roster = roster
        self._freight = freight
        self._profiles: dict[Host, Profile] = {}
        self._admitting: set[Host] = set()

    async def gather(self) -> bool:
        """At the start: whether every host came in time. Raises `JobError` if they disagree."""
        roster, launch = self._roster, self._training.launch
        ours = with_checkpoints(profile(self._training.setup), self._context.folder, launch.fresh)
        self._announce_wait("to arrive")
        while roster.missing or any(host not in self._profiles for host in roster.hosts):
            came = await self._context.until(
                lambda: not roster.missing or roster.objection, self._left_s()
            )
            if roster.objection:
                raise JobError(roster.objection)
            if not came:
                return False
            await asyncio.gather(*(self._inspect(host) for host in roster.hosts))
        self.deadline_s = None
        theirs = {host.node: self._profiles[host] for host in roster.hosts}
        for node, found in theirs.items():
            self._compare(ours, found, node)
            if found.fresh != launch.fresh:
                hosts = (node, 0) if found.fresh else (0, node)
                raise JobError("host {} was given --fresh, and host {} was not".format(*hosts))
        self._adopt_identity({0: ours, **theirs})
        return True

    async def recall(self, own: Resumption | None) -> Resumption | None:
        """The newest whole checkpoint that any host has, which becomes the current snapshot."""
        best: tuple[Host, Recalled] | None = None
        step = own.position.step if own else -1
        for host in sorted(self._roster.hosts, key=self._newest_step, reverse=True):
            if self._newest_step(host) > step:
                recalled = await self._roster.ask(host, Recall(), Recalled)
                if recalled.block.get("step", -1) > step:
                    best, step = (host, recalled), recalled.block["step"]
        for node in range(1, self._cluster.nodes):  # It may have had the newest.
            if not any(host.node == node and not host.lost for host in self._profiles):
                raise HostLost(node, "the run had not begun yet; start every host again")
        if best is None:
            if own is None and (
                spoilt := [h.node for h in self._roster.hosts if self._newest_step(h) >= 0]
            ):
                raise JobError(
                    f"no checkpoint of {name_hosts(spoilt)} can be read; {UNREADABLE_CURE}"
                )
            return own
        host, recalled = best
        found = judge(Path(recalled.path), recalled.block, self._training.setup.plan, None)
        cargo = recalled.size_bytes, found.position, found.plan.facts(), True
        await self._freight.fetch(lambda group: Deliver(group, host.node, *cargo))
        return attrs.evolve(found, path=Path(f"{host.hello.name}:{recalled.path}"))

    async def begin(self, start: Position | None) -> None:
        """Admits the hosts that `gather` has found to agree."""
        hosts = [host for host in self._roster.hosts if host in self._profiles]
        self._profiles.clear()
        await asyncio.gather(*(self._begin(host, start, at_start=True) for host in hosts))

    async def regather(self) -> bool:
        """Whether every host is back, or the run is to stop, before the wait runs out."""
        roster, training = self._roster, self._training
        self._announce_wait("to be started again; the samples and the state stay in memory")

        def newcomers() -> list[Host]:
            return [h for h in roster.hosts if not h.admitted and h not in self._admitting]

        def is_over() -> bool:
            return bool(roster.missing and not self._left_s())

        while not (roster.is_whole or training.stopping or is_over()):
            for host in newcomers():
                self._admitting.add(host)
                self._context.nursery.background(self._admit(host))
            await self._context.until(
                lambda: roster.is_whole or training.stopping or newcomers() or is_over(),
                self._left_s() or None,
            )
        self.deadline_s = None
        return roster.is_whole or training.stopping

    def _announce_wait(self, purpose: str) -> None:
        wait_s = self._cluster.wait_s
        self.deadline_s = time.monotonic() + wait_s
        if missing := self._roster.missing:
            message = f"waiting up to {wait_s:g} s for {name_hosts(missing)} {purpose}"
            self._context.journal.say("waiting", message, "yellow", hosts=missing, seconds=wait_s)

    def _left_s(self) -> float:
        return max((self.deadline_s or 0.0) - time.monotonic(), 0.0)

    def _newest_step(self, host: Host) -> int:
        step = self._profiles[host].newest_step if host in self._profiles else None
        return -1 if step is None else step

    async def _inspect(self, host: Host) -> None:
        try:
            self._profiles[host] = await self._roster.ask(host, self._stage(), Profile)
        except HostLost:
            return

    def _stage(self) -> Stage:
        """Has a host import the code that the run has now, which may have been replaced."""
        training = self._training
        setup = training.setup
        generation, outline, wish = setup.generation, setup.plan.outline, None
        if generation.number > 1:
            code = generation.code
            args = None if code.args == training.launch.code.args else list(code.args)
            job = portable(f"{code.path}:{code.name}", training)
            wish = Wish(job, args, outline.microbatch, outline.ranks, data=True)
        return Stage(generation.tag, generation.number, wish)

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
        first, source = min(records), self._training.launch.source
        for node, record in records.items():
            if record["id"] != records[first]["id"]:
                raise JobError(
                    f"the checkpoints of host {first} and host {node} are from different runs; "
                    "move one's away, or give every host --fresh"
                )
        check_source(source, records[first], f"host {first}")
        self._training.identity.update(records[first])

    async def _admit(self, host: Host) -> None:
        training, journal = self._training, self._context.journal
        try:
            theirs = await self._roster.ask(host, self._stage(), Profile)
            self._compare(profile(training.setup), theirs, host.node)
            if theirs.record.get("id", training.identity["id"]) != training.identity["id"]:
                raise JobError(f"host {host.node} has another run's checkpoints; give it --fresh")
            if edited(code_of(training.setup.data_generation), theirs.code):
                journal.warn(
                    f"the workers of host {host.node} run the present code, and the others' an "
                    "earlier one; if that changes the samples, run `tenure replace --data`"
                )
            current = training.snapshots.current
            await self._begin(host, current.position if current else None, at_start=False)
            if host.admitted:
                message = f"host {host.node} ({host.hello.name}) is back"
                journal.say("host_joined", message, "green", host=host.node)
        except HostLost:
            pass
        except JobError as error:
            journal.warn(f"refused host {host.node}: {error}")
            self._roster.tell(End("failed", str(error), refused=True), [host])
            self._roster.lose(host, str(error))
        finally:
            self._admitting.remove(host)
            self._context.notify()

    async def _begin(self, host: Host, start: Position | None, at_start: bool) -> None:
        training = self._training
        order = Begin(training.setup.generation.tag, start, training.identity, at_start)
        try:
            await self._roster.ask(host, order, Done)
        except HostLost:
            return
        host.admitted = True
