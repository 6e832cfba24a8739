"""Connects the run's machine to the world, on host 0.

News from the nodes, requests from clients and the passing of time all become events here. They go
to the machine one at a time, and its commands go on to the executor. The driver decides nothing
itself. A run on one host is the same code with no other hosts in its list.
"""

import asyncio
import itertools
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import attrs

from tenure.job.errors import JobError, Refusal, Refused
from tenure.job.skips import Skips
from tenure.supervisor.clock import AwakeClock
from tenure.supervisor.executor import Executor
from tenure.supervisor.hosts.admission import Admission, HostsMissing
from tenure.supervisor.hosts.host_summary import list_hosts
from tenure.supervisor.hosts.membership import Membership
from tenure.supervisor.hosts.protocol import End, Outcome, Relayed, RelayedClientLeft, RunUpdate
from tenure.supervisor.hosts.remote import RemoteNode
from tenure.supervisor.hosts.replication import Replication, SnapshotTransfer
from tenure.supervisor.hosts.rpc import Reporter
from tenure.supervisor.launch import Launch
from tenure.supervisor.node.context import Context
from tenure.supervisor.node.local import LocalNode
from tenure.supervisor.node.profile import localised, portable
from tenure.supervisor.node.snapshots import Snapshot
from tenure.supervisor.policy.commands import Admit, Answer, Command, Inform, RunState, Say, Wake
from tenure.supervisor.policy.events import (
    AttemptEvent,
    ClientLeft,
    Event,
    HostsChanged,
    Progressed,
    ReplaceAsked,
    ReplaceRequest,
    ShardsTaken,
    SnapshotTaken,
    StandbyEvent,
    StandbysLost,
    StandbysReady,
    StopAsked,
    Ticked,
)
from tenure.supervisor.policy.facts import Options
from tenure.supervisor.policy.failure import Failure, HostLost
from tenure.supervisor.policy.requests import BadRequest, parse_request
from tenure.supervisor.policy.run import RunMachine
from tenure.supervisor.policy.view import RunView
from tenure.supervisor.records.history import History
from tenure.supervisor.rewinds import continued


class Driver:
    """The supervisor of host 0. Every other host has a `Follower`, with the same methods."""

    is_orphan = False
    """Only a follower can be left without host 0."""

    def __init__(self, context: Context, launch: Launch) -> None:
        self._context = context
        self._membership = Membership(context, launch.cluster, self._on_message, self._on_hosts)
        node = self.node = LocalNode(context, launch, self._membership, self._on_news)
        transfer = SnapshotTransfer(context, launch.cluster, node.snapshots)
        replication = Replication(transfer, self._membership, node.snapshots, self._is_durable)
        self._admission = Admission(node, self._membership, replication, self._carry_out)
        self._executor = Executor(node, self._membership, replication, self._handle)
        self._machine: RunMachine | None = None
        self._never_began: RunView | None = None
        """How the run has ended, if it did so before there was a machine."""
        self._events: deque[Event] = deque()
        self._requests: dict[int, tuple[asyncio.Future[Any], Reporter]] = {}
        """For each open request, the future of its answer and the way to inform its client."""
        self._relayed: dict[str, tuple[RemoteNode, asyncio.Future[bool]]] = {}
        """For each request from another host, that host and the future of its client leaving."""
        self._numbers = itertools.count(1)
        self._clock = AwakeClock()

    def view(self) -> RunView:
        if self._machine:
            return self._machine.view()
        return self._never_began or RunView(awaited=self._admission.describe())

    def shared_status(self) -> dict[str, Any]:
        """Returns the keys of the status that concern all hosts."""
        return {"hosts": list_hosts(self.node, (host.summary for host in self._membership.hosts))}

    async def prepare(self, fetch: Callable[[], Awaitable[None]]) -> None:
        """Imports the job, gathers the hosts, loads the newest checkpoint and makes the machine.

        `fetch` brings a newer checkpoint from the mirror. Bad input raises `JobError`. If a host
        stays away, or the run is complete already, the run ends without a machine.
        """
        node, launch = self.node, self.node.launch
        await self._membership.open(self._publish)
        await fetch()
        await node.load()
        try:
            await self._admission.gather()
            found = await self._admission.recall()
        except (HostsMissing, HostLost) as error:
            self._never_began = RunView(RunState.FAILED, summary=str(error))
            return
        history = History.read(self._context.folder)
        rewind = launch.rewind or history.rewind
        if found and not rewind:
            found = node.checkpoints.with_edits(found, node.generations.adopted.job.code)
        if found and found.completed and not rewind:
            self._never_began = RunView(RunState.COMPLETED, summary=found.describe_completion())
            return
        job = node.generations.adopted.job
        self._context.gpus.take(job.code, node.plan.summary.ranks, job.description.gpus)
        await self._admission.begin(found.position if found else None)
        self._executor.rewinds.history = history = continued(history, node.launch, found)
        first = attrs.evolve(node.generations.adopted, plan=found.plan if found else node.plan)
        options = Options(
            hold=launch.hold,
            spare_retries=len(launch.kill_after),
            is_check=bool(launch.audit),
            host_wait_s=launch.cluster.wait_s,
            skips=history.skips or Skips(),
            rewind=rewind,
            only_rewinds=launch.rewind is not None,
        )
        self._machine, self._clock = RunMachine(first, found, options), AwakeClock()
        self._on_hosts(None)

    async def run(self) -> None:
        """Returns when the run has ended, or raises if that was because of wrong input."""
        await self._context.until(lambda: self.view().has_ended)
        if self._machine and self._machine.refusal:
            raise Refused(self._machine.refusal)

    def on_tick(self) -> None:
        if self._machine:
            workers = [host.summary.workers for host in self._membership.admitted]
            self._handle(Ticked(idle_workers=0 in (self.node.workers, *workers)))

    def stop(self) -> None:
        self._handle(StopAsked())

    async def operate(
        self, request: dict[str, Any], report: Reporter, left: "asyncio.Future[bool]"
    ) -> dict[str, Any]:
        """Passes a client's request to the machine, and returns the answer or raises `Refused`.

        `report` shows the client some progress. `left` is resolved if the client disconnects.
        """
        event = parse_request(next(self._numbers), request)
        if isinstance(event, ReplaceAsked):  # Each host finds the file from its own job's folder.
            job = portable(event.asked.job, self.node.launch)
            event = attrs.evolve(event, asked=attrs.evolve(event.asked, job=job))
        await self._context.until(lambda: self._machine)
        self._requests[event.request] = (answer := asyncio.Future[Any]()), report
        self._handle(event)
        size_bytes = self.node.timeouts.state_bytes
        left.add_done_callback(
            lambda _: self._handle(ClientLeft(event.request, left.result(), size_bytes))
        )
        if isinstance(result := await answer, Refusal):
            raise Refused(result)
        return dict(result)

    async def announce_end(self, error: BaseException | None) -> None:
        """Tells the other hosts how the run has ended."""
        view = self.view()
        if error is not None:
            order = End(RunState.FAILED, f"host 0: {error}", refused=isinstance(error, JobError))
        elif view.has_ended:
            order = End(view.state, view.failure or view.summary, saved=not view.unsaved)
        else:
            order = End(RunState.STOPPED, "stopped before the run began")
        await self._membership.end_all(order)

    def _handle(self, event: Event) -> None:
        """Hands an event to the machine, and carries out the commands that follow.

        A command may lead to a new event at once, which calls this method again. That event is
        queued until the remaining commands are done, so that commands never overtake each other.
        """
        if (machine := self._machine) is None:
            return
        self._events.append(event)
        if len(self._events) > 1:
            return
        before = machine.state, machine.is_unsaved
        try:
            while self._events:
                commands = machine.handle(self._events[0], self._clock.now_s())
                self.node.checkpoints.rewind_to = machine.rewind_target
                for command in commands:
                    self._carry_out(command)
                self._events.popleft()
        finally:
            self._events.clear()
        if (machine.state, machine.is_unsaved) != before:
            self._publish()
            self._context.notify()

    def _carry_out(self, command: Command) -> None:
        match command:
            case Inform(request, text):
                self._requests[request][1](text)
            case Answer(request, result):
                if not (answer := self._requests.pop(request)[0]).done():
                    answer.set_result(result)
            case Wake(delay_s):
                asyncio.get_running_loop().call_later(delay_s + 1e-3, self.on_tick)
            case Admit():
                self._admission.admit_newcomers()
            case Say():
                self.node.tell(command)
                self._membership.tell(command)
            case _:
                self._executor.carry_out(command)

    def _on_news(self, news: AttemptEvent | StandbyEvent) -> None:
        if isinstance(news, ShardsTaken):
            return self._executor.on_shards_taken(news)
        self._handle(news)
        if isinstance(news, SnapshotTaken):
            self._executor.acknowledge(news)
        elif isinstance(news, Progressed):
            self._executor.rewinds.on_progress()

    def _on_hosts(self, lost: HostLost | None) -> None:
        membership = self._membership
        if lost:
            fields = {"host": lost.node, "cause": lost.cause}
            self._carry_out(Say("host_lost", str(lost), "yellow", fields))
        for host, left in self._relayed.values():
            if host.lost and not left.done():
                left.set_result(False)
        joining = tuple(host.node for host in membership.hosts if not host.admitted)
        failure = Failure.of(lost) if lost else None
        self._handle(HostsChanged(tuple(membership.missing), joining, failure))

    def _is_durable(self, snapshot: Snapshot) -> bool:
        """Whether the other hosts may write this snapshot as a checkpoint."""
        node = self.node
        return snapshot is node.snapshots.durable and not node.checkpoints.source_of(snapshot)

    def _publish(self) -> None:
        """Sends the run's state to the other hosts, for their own status."""
        if self._membership.hosts:
            costs = self.node.costs
            totals = costs.report(costs.ended, self.node.rank_group).totals.to_json()
            self._membership.tell(RunUpdate(self.view(), self.shared_status()["hosts"], totals))

    async def _on_message(self, host: RemoteNode, message: Any, report: Reporter) -> object:
        """Handles a message from another host, and returns the answer to it."""
        match message:
            case AttemptEvent() | StandbysReady() | StandbysLost():
                self._on_news(message)
            case RelayedClientLeft(key, was_waiting) if key in self._relayed:
                if not (left := self._relayed[key][1]).done():
                    left.set_result(was_waiting)
            case Relayed({"request": "stop"}):
                self.stop()
            case Relayed():
                return await self._on_relayed(host, message, report)
        return None

    async def _on_relayed(self, host: RemoteNode, relayed: Relayed, report: Reporter) -> Outcome:
        request = relayed.request | {"to": None}  # No other host names a file for us to write.
        if isinstance(job := request.get("job"), str):
            request["job"] = localised(ReplaceRequest(job), self.node.launch).job
        self._relayed[relayed.key] = host, (left := asyncio.Future[bool]())
        try:
            return Outcome(await self.operate(request, report, left))
        except BadRequest as error:
            return Outcome({}, str(error))
        finally:
            self._relayed.pop(relayed.key, None)
