"""Host 0's supervisor, which decides the course of the whole run."""

import asyncio
import time
import uuid
from pathlib import Path
from typing import Any

import attrs

from ...actors.errors import JobError, Refusal
from ...actors.loop.protocol import Assignment
from ...actors.runtime.child import Child
from ...actors.schedule import Position
from ..checkpoints import Resumption
from ..context import Context
from ..director import Director
from ..launch import Launch
from ..recovery import Failure, HostLost
from ..replacement import Replacement, Wish
from ..requests import BadRequest, Progress, Requests
from ..snapshots import Snapshot
from ..term import Term
from ..training import ENDED
from . import letters
from .freight import Dock, Freight
from .muster import Muster, name_hosts
from .profile import brief, difference, localised, portable, profile
from .roster import Host, Roster
from .terms import LeadingTerm

_RUN_EVENTS = (
    *("resumed", "recovered", "halved", "replaced", "rolled_back", "paused", "unpaused", "held"),
    *("exited", "waiting", "host_lost", "host_joined"),
)
_RUN_REQUESTS = ("replace", "pause", "resume", "checkpoint", "stop")


class _Absent(Exception):
    """The wait for the other hosts has run out before the run began."""


class Leader(Director):
    requests: Requests

    def __init__(self, context: Context, launch: Launch) -> None:
        super().__init__(context, launch)
        self._roster = Roster(context, launch.cluster, self._on_letter, self._on_lost)
        dock = Dock(context, launch.cluster, self.snapshots)
        self._freight = Freight(dock, self._roster, self.snapshots, self._is_durable)
        self._muster = Muster(self, self._roster, self._freight)
        self._retained_steps = 1
        context.journal.on_said = self._on_said

    async def prepare(self) -> bool:
        await self._roster.open()
        self.context.nursery.background(self._roster.watch(self._publish))
        try:
            return await super().prepare()
        except (_Absent, HostLost) as error:
            self.state, self.summary = "failed", str(error)
            return False

    async def take_leave(self, error: BaseException | None) -> None:
        if error is None and self.state in ENDED:
            reason = str(self.failure or self.summary)
            await self._roster.dismiss(letters.End(self.state, reason, saved=not self.unsaved))
        else:
            refused = isinstance(error, JobError) and self.state == "starting"
            await self._roster.dismiss(letters.End("failed", f"host 0: {error}", refused))
        await self._roster.post.close()

    def shared_status(self) -> dict[str, Any]:
        hosts = list(map(attrs.asdict, self._briefs()))
        return {"nodes": self.launch.cluster.nodes, "node": 0, "hosts": hosts, **self._waiting()}

    def interrupt(self) -> None:
        super().interrupt()
        if self.parked and self._muster.deadline_s is not None:  # No consumer is left to halt.
            self._set_state(self.parked)

    def is_settled(self) -> bool:
        return super().is_settled() or bool(self._roster.missing)

    async def stage(self, wish: Wish) -> Replacement:
        """Every host imports the new code from its own disk. None of it crosses the network."""
        hosts, number = self._roster.everyone(), self.setup.generation.number + 1
        order = letters.Stage(
            uuid.uuid4().hex, number, attrs.evolve(wish, job=portable(wish.job, self))
        )
        own = asyncio.ensure_future(super().stage(wish))
        asks = [asyncio.ensure_future(self._roster.ask(h, order, letters.Profile)) for h in hosts]
        await asyncio.gather(own, *asks, return_exceptions=True)
        replacement = own.result()
        replacement.setup.generation.tag = order.tag
        ours = profile(replacement.setup)
        for host, ask in zip(hosts, asks, strict=True):
            if reason := difference(ours, ask.result(), host.node):
                raise JobError(
                    f"the hosts disagree: {reason}; each reads the job from its own disk"
                )
        return replacement

    def retire_others(self) -> None:
        super().retire_others()
        self._roster.tell(letters.Keep(self.setup.generation.tag), self._roster.admitted)

    async def save(self, snapshot: Snapshot, completed: bool = False) -> Path | Refusal:
        elsewhere = self.context.nursery.background(self._save_elsewhere(completed))
        written = await super().save(snapshot, completed)
        await elsewhere
        return written

    def save_in_background(self, snapshot: Snapshot) -> None:
        super().save_in_background(snapshot)
        self.context.nursery.background(self._save_elsewhere(completed=False))

    async def _save_elsewhere(self, completed: bool) -> None:
        await self._freight.level_if_possible()
        await self._roster.ask_those_left(
            self._roster.admitted, letters.Save(completed), letters.Done
        )

    async def _resume(self) -> Resumption | None:
        if not await self._muster.gather():
            cluster = self.launch.cluster
            raise _Absent(
                f"timed out: {name_hosts(self._roster.missing)} of {cluster.nodes} did not arrive "
                f"at {cluster.rendezvous} within {cluster.wait_s:g} s"
            )
        return await self._muster.recall(await super()._resume())

    async def _begin(self, start: Position | None) -> None:
        self.identity["leader"] = self._roster.supervisor
        await asyncio.gather(self._muster.begin(start), super()._begin(start))

    async def _advance(self) -> None:
        if self.parked and not self._is_roused() and not self.trial:
            await self._freight.level_if_possible()
        if self._roster.is_whole or self.stopping:
            return await super()._advance()
        self._roll_back(JobError("a host was lost before the new code had committed"))
        if not await self._muster.regather():
            cause = f"it did not come back within {self.launch.cluster.wait_s:g} s"
            hosts = name_hosts(self._roster.missing)
            self.failure = Failure(hosts, cause, kind="host", step=self.step)
            self._outage.on_lasting([self.failure], self.failure)
            await self._end("failed")

    def _is_roused(self) -> bool:
        return super()._is_roused() or not self._roster.is_whole

    async def _open_supply(self) -> Child:
        await self._freight.level()
        setup, restore = self.setup, self.snapshots.current is not None
        order = letters.Prepare(setup.generation.tag, setup.plan.microbatch, restore)
        hosts = self._roster.everyone()
        asks = [asyncio.ensure_future(self._roster.ask(h, order, letters.Prepared)) for h in hosts]
        try:
            ledger = await super()._open_supply()
        finally:
            await asyncio.gather(*asks, return_exceptions=True)
        self._retained_steps = min(ask.result().retained_steps for ask in asks)
        return ledger

    def _new_term(self, *fields: Any) -> Term:
        return LeadingTerm(self._roster, self._freight, *fields)

    def _assignment(self, highest_step: int) -> Assignment:
        assignment = super()._assignment(highest_step)
        retained_steps = min(assignment.retained_steps, self._retained_steps)
        return attrs.evolve(assignment, retained_steps=retained_steps)

    def _set_state(self, state: str) -> None:
        super()._set_state(state)
        self._publish()

    def _is_durable(self, snapshot: Snapshot) -> bool:
        return snapshot is self.durable and not self.checkpoints.source_of(snapshot)

    def _briefs(self) -> list[letters.Brief]:
        known = {0: brief(self), **{host.node: host.brief for host in self._roster.hosts}}
        return [known.get(node, letters.Brief(node)) for node in range(self.launch.cluster.nodes)]

    def _waiting(self) -> dict[str, Any]:
        deadline_s, missing = self._muster.deadline_s, self._roster.missing
        if deadline_s is None or not missing or self.state in ENDED:
            return {}
        left_s = max(deadline_s - time.monotonic(), 0)
        words = f"waiting for {name_hosts(missing)}: {left_s:.0f} s left"
        return {"phase": "waiting for hosts", "bottleneck": words}

    def _publish(self) -> None:
        status = {"failure": str(self.failure) if self.failure else None, **self._waiting()}
        status["totals"] = self.costs.report(self.costs.ended, self.term).totals.to_json()
        self._roster.tell(letters.Bulletin(self.state, self._briefs(), status))

    def _on_said(self, event: str, message: str, style: str, fields: dict[str, Any]) -> None:
        if event in _RUN_EVENTS:
            self._roster.tell(letters.Said(event, message, style, fields))

    def _on_lost(self, host: Host, lost: HostLost) -> None:
        if host.admitted and not self._roster.is_ending:
            self._journal.say("host_lost", str(lost), "yellow", host=host.node, cause=lost.cause)
            if isinstance(self.term, LeadingTerm):
                self.term.on_lost(lost)

    async def _on_letter(self, host: Host, letter: Any, report: Progress) -> object:
        match letter:
            case letters.Heard() | letters.Blamed() | letters.Suspected():
                if isinstance(self.term, LeadingTerm) and self.term.number == letter.term:
                    self.term.on_letter(letter)
            case letters.Relayed(request) if request.get("request") in _RUN_REQUESTS:
                if isinstance(job := request.get("job"), str):
                    request["job"] = localised(Wish(job), self).job
                try:
                    return letters.Outcome(await self.requests.handle(request, report))
                except BadRequest as error:
                    return letters.Outcome({}, str(error))
        return None
