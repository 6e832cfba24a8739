"""The supervisor of any host but 0. It keeps its own workers and slots, and does as it is told."""

import asyncio
import contextlib
from pathlib import Path
from typing import Any

import attrs

from ...actors.errors import JobError, Refusal
from ...actors.loop.protocol import RowKey
from ...actors.runtime.child import Child
from ..context import Context
from ..folder import RunFolder
from ..launch import Launch
from ..recovery import Failure, HostLost
from ..replacement import Setup, prepare
from ..requests import BadRequest, Progress, Requests, Result
from ..snapshots import Snapshot
from ..status import Status
from ..term import Term
from ..training import ENDED, Training
from . import letters
from .contact import Contact
from .freight import Dock, size_bytes
from .post import LEADER
from .profile import brief, localised, portable, profile, with_checkpoints
from .terms import FollowingTerm

_MARKS = {"recovered": "restart", "replaced": "replacement"}


@attrs.define
class _Code:
    """A generation that the leader may name, and its finished evaluation rows."""

    setup: Setup
    rows: dict[RowKey, bytes] | None
    """None until its first term, if it is to take over the rows of the code before it."""


class Follower(Training):
    def __init__(self, context: Context, launch: Launch) -> None:
        super().__init__(context, launch)
        self.contact = Contact(context, launch.cluster, self._on_letter, self._on_broken)
        self._dock = Dock(context, launch.cluster, self.snapshots)
        self._codes: dict[str, _Code] = {}
        self._loaded = self._left = False
        self._ledger: Child | None = None
        self._bulletin = letters.Bulletin("starting", [], {})
        self._ending: letters.End | None = None
        self._answering_end: asyncio.Task[Any] | None = None
        self._durable: Snapshot | None = None
        self._pin = contextlib.ExitStack()
        self._turn, self._saving = asyncio.Lock(), asyncio.Lock()

    async def prepare(self) -> bool:
        self.context.nursery.background(self._keep_contact())
        loading = asyncio.ensure_future(self._load())
        loading.add_done_callback(self.context.notify)
        try:
            await self.context.until(lambda: loading.done() or self._ending)
            if loading.done():
                await loading
        finally:
            loading.cancel()
        self._loaded = not self._ending
        if not (self.contact.leader or self._ending):
            cluster = self.launch.cluster
            message = f"waiting up to {cluster.wait_s:g} s for host 0 at {cluster.rendezvous}"
            self._journal.say("waiting", message, "yellow", hosts=[0], seconds=cluster.wait_s)
        self.context.notify()
        await self.context.until(lambda: self.prepared or self._ending)
        if self._ending and not self.prepared:
            if self._ending.refused:
                raise JobError(self._ending.reason)
            self.state, self.summary = self._ending.state, self._ending.reason
        return self.prepared

    async def run(self) -> None:
        contact = self.contact
        await self.context.until(lambda: self._ending or (self.stopping and not contact.is_made))
        ending = self._ending = self._ending or letters.End("stopped")
        self._on_broken(HostLost(0, ending.reason or "the run has ended"))
        await self.context.until(lambda: self.term is None)
        self.snapshots.return_to(self._durable)
        if ending.state == "failed" and not ending.refused:
            self.failure = Failure("host 0", ending.reason, kind="data")
            self._journal.console.say(ending.reason, "red", error=True)
        if ending.saved and self._shares_disk():
            self._announce_end(ending.state)
        else:
            await self._end(ending.state)
        if ending.refused:
            raise JobError(ending.reason)

    async def take_leave(self, error: BaseException | None) -> None:
        self._left = True
        self.context.notify()
        if self._answering_end:
            await self._answering_end
        await self.contact.close("" if self._ending else str(error or "it was stopped"))

    def interrupt(self) -> None:
        if self.stopping and self.contact.is_made and self.prepared:
            self.contact.post.tell(letters.Relayed({"request": "stop"}), LEADER)
        self.context.notify()

    def shared_status(self) -> dict[str, Any]:
        cluster, bulletin = self.launch.cluster, self._bulletin
        known = {host.node: host for host in bulletin.hosts} | {cluster.node: brief(self)}
        status = {} if self.state in ENDED else dict(bulletin.status)
        if not self.contact.is_made and self.state not in ENDED:
            known.pop(0, None)
            status |= {"phase": "waiting for hosts", "bottleneck": "waiting for host 0"}
        hosts = [attrs.asdict(known.get(n, letters.Brief(n))) for n in range(cluster.nodes)]
        return {**status, "nodes": cluster.nodes, "node": cluster.node, "hosts": hosts}

    @property
    def durable(self) -> Snapshot | None:
        return self._durable

    async def save(self, snapshot: Snapshot, completed: bool = False) -> Path | Refusal:
        """The run's last snapshot may never have reached this host."""
        final = self.setup.plan.schedule.is_final(snapshot.position)
        return await super().save(snapshot, completed and final)

    def on_snapshot(self, term: Term, snapshot: Snapshot) -> None:
        """The leader says which ones to save."""

    async def _keep_contact(self) -> None:
        ending = await self.contact.keep(lambda: brief(self))
        self._ending = self._ending or ending
        self.context.notify()

    def _on_broken(self, lost: HostLost) -> None:
        self._dock.dismiss()
        if isinstance(self.term, FollowingTerm):
            failure = attrs.evolve(Failure.of(lost), step=self.step)
            self.term.conclude(letters.Concluded(self.term.number, failure))

    def _shares_disk(self) -> bool:
        """Whether host 0's checkpoints land beside ours, so that a copy would add nothing."""
        return (
            RunFolder(self.context.folder.path.parent).recorded().get("leader")
            == self.contact.leader
        )

    async def _on_letter(self, letter: Any, report: Progress) -> object:
        match letter:
            case letters.Bulletin(state):
                self._bulletin = letter
                if self.prepared and state not in ENDED and not self._ending:
                    self.state = state
            case letters.Said(event, message, style, fields):
                self._journal.say(event, message, style, **fields)
                if event in _MARKS:
                    self.marks.append({"step": fields.get("step"), "kind": _MARKS[event]})
            case letters.End():
                self._ending, self._answering_end = self._ending or letter, asyncio.current_task()
                self.context.notify()
                await self.context.until(lambda: self._left)
            case letters.Look() | letters.Dissolve() | letters.Concluded():
                return await self._on_term_letter(letter)
            case letters.Ping():
                pass
            case _ if self._ending:
                await self.context.until(lambda: self._left)
                raise JobError("it has ended")
            case letters.Convene():
                await self._follow(letter)
            case letters.Deliver():
                await self._on_delivery(letter)
            case letters.Save(completed):
                async with self._saving:  # So that a slow disk pins one snapshot, and not many.
                    if self._durable and self._durable.position.step and not self._shares_disk():
                        await self.save(self._durable, completed)
            case _:
                await self.context.until(lambda: self._loaded)
                return await self._on_order(letter)
        return None

    async def _on_order(self, letter: Any) -> object:
        match letter:
            case letters.Stage():
                return await self._stage(letter)
            case letters.Recall():
                launch = attrs.evolve(self.launch, source=None)
                found = await self.checkpoints.resume(launch, self.setup.plan, self.identity)
                if found is None or self.snapshots.current is None:
                    return letters.Recalled()
                return letters.Recalled(
                    str(found.path), found.block, size_bytes(self.snapshots.current)
                )
            case letters.Begin(tag, start, identity, at_start):
                async with self._turn:
                    if not self.prepared:
                        if at_start and self.launch.fresh:
                            self.context.folder.disown_relatives()
                        self.setup, self.identity = self._code(tag).setup, identity
                        await self._begin(start)
                    self.context.notify()
            case letters.Prepare():
                async with self._turn:
                    return await self._prepare(letter)
            case letters.Keep(tag):
                self._codes = {tag: self._code(tag)}
                self._switch_to(tag)
                self.retire_others()
        return None

    async def _on_term_letter(
        self, letter: letters.Look | letters.Dissolve | letters.Concluded
    ) -> object:
        term = self.term
        if not isinstance(term, FollowingTerm) or term.number != letter.term:
            raise JobError(f"term {letter.term} is over")
        if isinstance(letter, letters.Look):
            return letters.Sighted(await term.sight(letter.clock))
        if isinstance(letter, letters.Dissolve):
            await term.dissolve(letter)
        else:
            term.conclude(letter)
        return None

    async def _stage(self, order: letters.Stage) -> letters.Profile:
        if order.tag not in self._codes:
            code = _Code(self.setup, {})
            if order.wish:
                slots = self.supply.sizing.slots if self.prepared else 0
                wish = localised(order.wish, self)
                new = await prepare(self.context, self.setup, wish, order.number, slots)
                code = _Code(new.setup, None if new.same_code else {})
            code.setup.generation.tag = order.tag
            self._codes[order.tag] = code
        found = profile(self._codes[order.tag].setup)
        return with_checkpoints(found, self.context.folder, self.launch.fresh)

    def _code(self, tag: str) -> _Code:
        if tag not in self._codes:
            raise JobError("it was started again after the new code had been imported")
        return self._codes[tag]

    def _switch_to(self, tag: str) -> None:
        code, before = self._code(tag), self.setup
        code.rows = self._rows = dict(self._rows) if code.rows is None else code.rows
        self.setup = code.setup
        self._resize_if_changed(before)

    async def _prepare(self, order: letters.Prepare) -> letters.Prepared:
        await self.context.until(lambda: self.term is None)
        code = self._code(order.tag)
        plan = attrs.evolve(code.setup.plan, microbatch=order.microbatch)
        code.setup = attrs.evolve(code.setup, plan=plan)
        self._switch_to(order.tag)
        if not order.restore:
            self.snapshots.return_to(None)
        self._ledger = await self._open_supply()
        return letters.Prepared(self.supply.retained_steps)

    async def _follow(self, order: letters.Convene) -> None:
        if self._ledger is None or self.term or not self.contact.is_made:
            return
        contact, meeting = self.contact, self.contact.meeting(f"term-{order.term}")
        term = self.term = FollowingTerm(
            *(contact.post, meeting, self.launch.cluster.node, self.context, self, order.term),
            *(self.setup.generation, self._assignment(order.highest_step), self.supply),
            *(self.snapshots, self.timeouts, self.losses, self._rows, order.halt_on_entry),
        )
        try:
            ending = await term.run(self._ledger)
        finally:
            self.term = None
            self.context.notify()
        self.costs.close(term, ending)
        if isinstance(ending, Failure):
            self._journal.record("failure", str(ending), **ending.to_json())

    async def _on_delivery(self, order: letters.Deliver) -> None:
        own = self.snapshots.current if order.source == self.launch.cluster.node else None
        meeting = self.contact.meeting(f"couriers-{order.group}")
        snapshot = await self._dock.handle(order, meeting, own)
        if self.term:
            self.term.forget_rows(snapshot.position)
        if order.durable:
            before, self._pin, self._durable = self._pin, contextlib.ExitStack(), snapshot
            self._pin.enter_context(self.snapshots.pinned(snapshot))
            before.close()


class RelayedRequests(Requests):
    """A follower's control socket: whatever concerns the whole run goes to the leader."""

    def __init__(self, follower: Follower, status: Status) -> None:
        super().__init__(follower, status)
        self._follower = follower

    async def _operate(self, request: dict[str, Any], progress: Progress) -> Result:
        follower = self._follower
        if isinstance(job := request.get("job"), str):
            request = {**request, "job": portable(job, follower)}
        outcome = await follower.contact.ask(letters.Relayed(request), letters.Outcome, progress)
        if outcome.bad_request:
            raise BadRequest(outcome.bad_request)
        result, own = outcome.result, follower.checkpoints.last
        if request["request"] == "checkpoint" and own and own["step"] >= result["step"]:
            return {"message": f"saved {own['path']}", "path": own["path"], "step": own["step"]}
        return result
