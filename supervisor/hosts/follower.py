"""The supervisor of any host but 0, which passes the leader's orders on to its own node.

A follower has no machine of its own. It acts by itself in one case only: when the leader is lost or
has ended, it ends its consumers and makes sure that the state which it holds reaches a disk.
"""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

import attrs

from tenure.job.errors import FailureKind, JobError
from tenure.supervisor.clock import AwakeClock
from tenure.supervisor.hosts.contact import Contact
from tenure.supervisor.hosts.host_summary import list_hosts, summarize_host
from tenure.supervisor.hosts.protocol import (
    DeliverSnapshot,
    End,
    Outcome,
    Ping,
    Relayed,
    RelayedClientLeft,
    RunUpdate,
    SwapShards,
)
from tenure.supervisor.hosts.replication import SnapshotTransfer
from tenure.supervisor.hosts.rpc import LEADER, Reporter
from tenure.supervisor.launch import Launch
from tenure.supervisor.limits import LIMITS
from tenure.supervisor.node.context import Context
from tenure.supervisor.node.local import LocalNode
from tenure.supervisor.node.profile import portable
from tenure.supervisor.node.protocol import ListShards, ShardsHeld, StartRanks
from tenure.supervisor.policy.commands import (
    CollectStacks,
    EndRanks,
    Outbox,
    Print,
    RecordOutcome,
    RunState,
    Save,
    Say,
    WarmStandbys,
)
from tenure.supervisor.policy.events import (
    AttemptEvent,
    DataFailed,
    Faulted,
    Progressed,
    SaveFailed,
    StandbyEvent,
)
from tenure.supervisor.policy.failure import Failure, HostLost
from tenure.supervisor.policy.requests import BadRequest
from tenure.supervisor.policy.saving import Saving, saved_result
from tenure.supervisor.policy.view import RunView
from tenure.supervisor.records.folder import RunFolder

_TICK_S = 0.2


class Follower:
    """Has the same methods as host 0's `Driver`, so the control socket serves both alike."""

    def __init__(self, context: Context, launch: Launch) -> None:
        self._contact = Contact(context, launch.cluster, self._on_message, self._on_broken)
        self.node = LocalNode(context, launch, self._contact, self._report)
        self._context = context
        self._cluster = launch.cluster
        self._transfer = SnapshotTransfer(context, launch.cluster, self.node.snapshots)
        self._update = RunUpdate(RunView(), [])
        self._ending: End | None = None
        """How the run has ended, once that is known. This host may still have to save."""
        self._closing: Saving | None = None
        """The policy of the last checkpoint, while this host writes that by itself."""
        self._ended: RunView | None = None
        self._answering_end: asyncio.Task[Any] | None = None
        self._abandoning: asyncio.Task[Any] | None = None
        self._is_stopping = self._has_left = False
        self.is_orphan = False
        """Whether host 0 is lost and this is host 1, which then notifies the user in its place."""
        self._saving = asyncio.Lock()

    def view(self) -> RunView:
        if self._ended:
            return self._ended
        if self._closing and self._closing.hold:
            return RunView(RunState.HELD, self._closing.hold, unsaved=True)
        view = self._update.view
        awaited = view.awaited if self._contact.is_made or self._ending else "waiting for host 0"
        return attrs.evolve(
            view, state=view.state if self.node.has_begun else RunState.STARTING, awaited=awaited
        )

    def shared_status(self) -> dict[str, Any]:
        """Returns the keys of the status that concern all hosts, as the leader last sent them."""
        is_in_touch = self._contact.is_made or self._ending
        others = (each for each in self._update.hosts if each.node or is_in_touch)
        totals = self._update.totals if not self._ended else None
        return {"hosts": list_hosts(self.node, others)} | ({"totals": totals} if totals else {})

    async def prepare(self, fetch: Callable[[], Awaitable[None]]) -> None:
        """Imports the job, and waits for the leader. Only the leader fetches from the mirror."""
        context = self._context
        context.spawner.background(self._keep_contact())
        loading = asyncio.ensure_future(self.node.load())
        loading.add_done_callback(context.notify)
        try:
            await context.until(lambda: loading.done() or self._ending)
            if loading.done():
                await loading
        finally:
            loading.cancel()
        if not (self._contact.leader or self._ending):
            cluster = self._cluster
            message = f"waiting up to {cluster.wait_s:g} s for host 0 at {cluster.rendezvous}"
            context.journal.say("waiting", message, "yellow", hosts=[0], seconds=cluster.wait_s)
        await context.until(lambda: self.node.has_begun or self._ending)
        if self._ending and not self.node.has_begun:
            if self._ending.refused:
                raise JobError(self._ending.reason)
            self._ended = RunView(self._ending.state, summary=self._ending.reason)

    async def run(self) -> None:
        """Waits for the run's end, and then saves the state unless the leader has done so."""
        context, node, contact = self._context, self.node, self._contact
        await context.until(lambda: self._ending or (self._is_stopping and not contact.is_made))
        ending = self._ending = self._ending or End(RunState.STOPPED)
        self._on_broken(HostLost(0, ending.reason or "the run has ended"))
        await context.until(lambda: node.rank_group is None)
        node.snapshots.revert()
        failure = ending.reason if ending.state is RunState.FAILED and not ending.refused else None
        node.tell(Print(failure or "", "red"))
        saving = await self._save_last(ending)
        summary = f"{ending.state} at step {node.step}{saving.result}"
        self._ended = RunView(ending.state, failure, "", summary, saving.unsaved)
        if ending.refused:
            raise JobError(ending.reason)

    def on_tick(self) -> None:
        """Does nothing, since host 0 keeps the run's time."""

    def stop(self) -> None:
        self._is_stopping = True
        if self._contact.is_made and self.node.has_begun:
            self._contact.rpc.tell(Relayed({"request": "stop"}), LEADER)
        self._context.notify()

    async def operate(
        self, request: dict[str, Any], report: Reporter, left: "asyncio.Future[bool]"
    ) -> dict[str, Any]:
        """Relays a client's request to the leader, unless it asks for a file on this host."""
        if isinstance(to := request.get("to"), str):
            return await self._save_to(to)
        if isinstance(job := request.get("job"), str):
            request = {**request, "job": portable(job, self.node.launch)}
        key = uuid.uuid4().hex
        left.add_done_callback(
            lambda _: self._contact.rpc.tell(RelayedClientLeft(key, left.result()), LEADER)
        )
        outcome: Outcome = await self._contact.ask(Relayed(request, key), report)
        if outcome.bad_request:
            raise BadRequest(outcome.bad_request)
        result, own = outcome.result, self.node.checkpoints.last
        if request["request"] == "checkpoint" and own and own["step"] >= result["step"]:
            return saved_result(own["path"], own["step"])
        return result

    async def announce_end(self, error: BaseException | None) -> None:
        """Answers the leader's `End` if that has come, and closes the connection."""
        self._has_left = True
        self._context.notify()
        if self._answering_end:
            await self._answering_end
        await self._contact.close("" if self._ending else str(error or "it was stopped"))

    async def _save_last(self, ending: End) -> Saving:
        """Writes the last checkpoint where needed. If host 0 has not, ours may be the only copy."""
        out, clock, durable = Outbox(), AwakeClock(), self.node.snapshots.durable
        saving = self._closing = Saving(out, 0.0 if ending.saved else LIMITS.hold_s)
        is_needed = not (ending.saved and self._shares_disk())
        if durable and durable.count:  # Only with two hosts does each have all the shards.
            is_needed = not ending.saved and len(durable.shards) == durable.count
        position = durable.position if durable and is_needed else None
        saving.close(position, completed=ending.state is RunState.COMPLETED)
        while saving.result is None:
            for command in out.take():
                if answer := await self.node.ask(command):
                    saving.handle(answer)
            self._context.notify()
            await self._context.until(lambda: saving.result is not None, _TICK_S)
            out.now_s = clock.now_s()
            saving.on_tick()
        return saving

    async def _save_to(self, path: str) -> dict[str, Any]:
        answer = await self.node.ask(Save(to=path))
        if isinstance(answer, SaveFailed):
            raise JobError(answer.reason)
        if self._closing and self._closing.hold:
            self._closing.on_rescued(path, is_elsewhere=True)
        return saved_result(path, answer.step)

    async def _keep_contact(self) -> None:
        ending = await self._contact.keep(lambda: summarize_host(self.node))
        self.is_orphan = self._ending is None and self._cluster.node == 1
        self._ending = self._ending or ending
        self._context.notify()

    def _report(self, news: AttemptEvent | StandbyEvent) -> None:
        if isinstance(news, Faulted | DataFailed):
            news = type(news)(news.attempt, self._named(news.failure))
        if not isinstance(news, Progressed):  # Host 0's own coordinator has told it.
            self._contact.rpc.tell(news, LEADER)

    def _named(self, failure: Failure) -> Failure:
        """Adds this host's number to a failure, unless the number of a rank tells it already."""
        if failure.kind in (FailureKind.DATA, FailureKind.UNREAPED):
            return attrs.evolve(failure, cause=f"host {self._cluster.node}: {failure.cause}")
        if failure.rank is None:
            return attrs.evolve(failure, actor=f"{failure.actor} of host {self._cluster.node}")
        return failure

    def _on_broken(self, lost: HostLost) -> None:
        """Ends all that depends on other hosts, because the contact with the leader is broken."""
        self._transfer.dismiss()
        self.node.standbys.dismiss()
        is_abandoning = self._abandoning is not None and not self._abandoning.done()
        if (rank_group := self.node.rank_group) and not is_abandoning:
            abandoning = self._abandon(rank_group.number, lost)
            self._abandoning = self._context.spawner.background(abandoning)

    async def _abandon(self, attempt: int, lost: HostLost) -> None:
        await self.node.ask(EndRanks(attempt, returned=False))
        self.node.tell(RecordOutcome(attempt, attrs.evolve(Failure.of(lost), step=self.node.step)))

    def _shares_disk(self) -> bool:
        """Whether host 0's checkpoints land beside ours, so that a copy would add nothing."""
        above = RunFolder(self._context.folder.path.parent)
        return above.recorded().get("leader") == self._contact.leader

    async def _on_message(self, message: Any, report: Reporter) -> object:
        """Handles a message from the leader, and returns the answer to it."""
        context, node = self._context, self.node
        match message:
            case RunUpdate(view):
                if view.has_ended or self._ending:  # We end when we have saved too.
                    message = attrs.evolve(message, view=self._update.view)
                self._update = message
                context.notify()
            case End():
                self._ending, self._answering_end = self._ending or message, asyncio.current_task()
                context.notify()
                await context.until(
                    lambda: self._has_left or (self._closing and self._closing.hold)
                )
            case Say() | CollectStacks() | EndRanks() | RecordOutcome() | Ping():
                return await node.ask(message)
            case _ if self._ending:
                await context.until(lambda: self._has_left)
                raise JobError("it has ended")
            case ListShards():
                return ShardsHeld({s.key: list(s.shards) for s in node.snapshots.held() if s.count})
            case SwapShards():
                meeting = self._contact.store_address(f"snapshot-senders-{message.group}")
                await self._transfer.handle(message, meeting, None)
            case DeliverSnapshot():
                await self._on_delivery(message)
            case Save():
                async with self._saving:  # So that a slow disk pins one snapshot, and not many.
                    durable = node.snapshots.durable
                    if durable and durable.position.step and not self._shares_disk():
                        return await node.ask(message)
            case StartRanks() | WarmStandbys() if not self._contact.is_made:
                pass  # Nobody would be there to end these processes.
            case _:
                await context.until(lambda: node.is_loaded)
                return await node.ask(message)
        return None

    async def _on_delivery(self, order: DeliverSnapshot) -> None:
        own = self.node.snapshots.current if order.source == self._cluster.node else None
        await self._transfer.handle(
            order, self._contact.store_address(f"snapshot-senders-{order.group}"), own
        )
        if self.node.rank_group:
            self.node.rank_group.forget_rows(order.position)
