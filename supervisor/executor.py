"""Carries out the machine's commands on every host, and turns the answers into events.

The executor decides nothing about the run's course. Each method does one command, however many
hosts and messages that takes, and reports what has come of it.
"""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

import attrs

from tenure.job.errors import JobError, Refusal, refusal_from
from tenure.loop.protocol import AttemptSpec
from tenure.supervisor.hosts.membership import Membership
from tenure.supervisor.hosts.replication import Replication, ShardsLost
from tenure.supervisor.hosts.sharding import Sharding
from tenure.supervisor.node.local import LocalNode
from tenure.supervisor.node.profile import difference
from tenure.supervisor.node.protocol import (
    ImportGeneration,
    Node,
    Pin,
    Prepare,
    Prepared,
    StartRanks,
    ask_all,
    raise_first_error,
)
from tenure.supervisor.node.rank_group import RankGroup
from tenure.supervisor.node.snapshots import Snapshot
from tenure.supervisor.policy import commands, events
from tenure.supervisor.policy.events import Saved, SaveFailed
from tenure.supervisor.policy.failure import Failure
from tenure.supervisor.rewinds import RewindExecutor, RewindUnfinished


class Executor:
    """Acts for the run's machine on host 0. `home` is that host's own node."""

    def __init__(
        self,
        home: LocalNode,
        membership: Membership,
        replication: Replication,
        report: Callable[[events.Event], None],
    ) -> None:
        self.rewinds = RewindExecutor(home, lambda: self._nodes)
        self._home = home
        self._membership = membership
        self._replication = replication
        self._report = report
        self._in_background = home.context.spawner.background
        self._sharding = Sharding(home, membership, replication)
        self._starting: asyncio.Task[None] | None = None
        self._committing_shards: asyncio.Task[None] | None = None

    @property
    def _nodes(self) -> list[Node]:
        return [self._home, *self._membership.admitted]

    def carry_out(self, command: commands.Command) -> None:
        """Begins the work, and returns at once.

        Where the order of commands matters, the nodes are asked here and only the wait for their
        answers goes to the background.
        """
        match command:
            case commands.BeginAttempt(spec):
                self.rewinds.note_skips(spec.skips)
                self._starting = self._in_background(self._start_attempt(spec))
            case commands.CollectStacks(attempt):
                self._report_later(self._join_stacks(attempt, ask_all(self._nodes, command)))
            case commands.EndRanks(attempt):
                if self._starting:
                    self._starting.cancel()
                self._in_background(self._await_ranks_end(attempt, ask_all(self._nodes, command)))
            case commands.RecordOutcome():
                self._tell_all(command)
                self.rewinds.write_history()
            case commands.ImportReplacement():
                order = ImportGeneration(
                    uuid.uuid4().hex, command.number, command.asked, is_alone=command.is_alone
                )
                self._report_later(
                    self._import(command.request, order, ask_all(self._nodes, order))
                )
            case commands.Save():
                self._report_later(self._begin_save(command))
            case commands.Replicate():
                self._in_background(self._replication.replicate_if_possible())
            case commands.FallBack():
                self._report_later(self._fall_back())
            case commands.GoBack():
                self._report_later(self._go_back(command))
            case commands.EndRewind():
                self.rewinds.note_arrival()
            case commands.KeepGeneration() | commands.UndoEarlyStop() | commands.RenewLimits():
                self._tell_all(command)
            case commands.WarmStandbys() | commands.DismissStandbys():
                self._tell_all(command)
            case _:
                self._home.tell(command)

    def acknowledge(self, taken: events.SnapshotTaken) -> None:
        """Frees the slots that a snapshot covers, as soon as every host has that snapshot."""
        if rank_group := self._home.rank_group:
            self._in_background(self._acknowledge(rank_group, taken))

    def on_shards_taken(self, taken: events.ShardsTaken) -> None:
        """Makes a sharded snapshot the current one, once every host has reported its shards."""
        if self._sharding.is_last(taken):
            self._committing_shards = self._in_background(self._commit_shards(taken))

    def _tell_all(self, order: object) -> None:
        for node in self._nodes:
            node.tell(order)

    def _report_later(self, event: Awaitable[events.Event]) -> None:
        async def report() -> None:
            self._report(await event)

        self._in_background(report())

    # Attempts

    async def _start_attempt(self, spec: AttemptSpec) -> None:
        """Gives every host the snapshot and ready slots, and then starts the ranks together."""
        try:
            # A copy between hosts must not be cut short, even if this attempt is.
            copying = asyncio.gather(self._replication.replicate_current(), return_exceptions=True)
            raise_first_error(await asyncio.shield(copying))
            prepared: list[Prepared] = raise_first_error(await ask_all(self._nodes, Prepare(spec)))
        except ShardsLost as error:
            self._report(events.SnapshotLost(spec.number, str(error)))
        except JobError as error:
            self._report(events.Faulted(spec.number, Failure.of(error)))
        else:
            self._tell_all(StartRanks(spec, min(each.retained_steps for each in prepared)))

    async def _join_stacks(
        self, attempt: int, asked: Awaitable[list[Any]]
    ) -> events.StacksCollected:
        answers = [answer for answer in await asked if isinstance(answer, events.StacksCollected)]
        return events.StacksCollected(
            attempt, [each for answer in answers for each in answer.stacks_of_ranks]
        )

    async def _await_ranks_end(self, attempt: int, asked: Awaitable[list[Any]]) -> None:
        own, *_ = await asked  # Another host that fails to answer is reported as lost.
        if self._committing_shards:  # The attempt may yet end with a newer snapshot.
            await asyncio.wait([self._committing_shards])
        self._report(events.RanksEnded(attempt))
        raise_first_error([own])

    # Code

    async def _import(
        self, request: int, order: ImportGeneration, asked: Awaitable[list[Any]]
    ) -> events.ReplacementImported | events.ImportFailed:
        """Checks that the hosts have imported the same code. None of it crosses the network."""
        try:
            ours, *others = raise_first_error(await asked)
            for host, theirs in zip(self._membership.everyone(), others, strict=False):
                if reason := difference(ours, theirs, host.node):
                    cure = "each reads the code from its own disk, so make it the same on all"
                    raise JobError(f"the hosts disagree: {reason}; {cure}")
            return events.ReplacementImported(request, self._home.generations[order.generation])
        except JobError as error:
            return events.ImportFailed(request, refusal_from(error))
        except Exception as error:  # Whatever is wrong with new code must not end the run.
            return events.ImportFailed(request, Refusal(f"the request failed: {error!r}"))

    # Snapshots

    async def _acknowledge(self, rank_group: RankGroup, taken: events.SnapshotTaken) -> None:
        try:
            await self._replication.replicate_current()
        except JobError as error:
            self._report(events.Faulted(taken.attempt, Failure.of(error)))
        else:
            rank_group.acknowledge(taken.position, self._replication.took_s)

    async def _commit_shards(self, taken: events.ShardsTaken) -> None:
        try:
            await self._sharding.commit(taken)
        except JobError as error:
            self._report(events.Faulted(taken.attempt, Failure.of(error)))

    async def _fall_back(self) -> events.FellBack | events.FallBackFailed:
        try:
            return await self._sharding.fall_back()
        except JobError as error:
            return events.FallBackFailed(Failure.of(error))

    async def _go_back(self, order: commands.GoBack) -> events.WentBack | events.RewindRefused:
        try:
            return await self.rewinds.go_back(order)
        except JobError as error:
            is_fatal = isinstance(error, RewindUnfinished)
            return events.RewindRefused(refusal_from(error), is_fatal)

    # Checkpoints

    def _begin_save(self, order: commands.Save) -> Awaitable[Saved | SaveFailed]:
        """Starts saving the snapshot that is durable now, however late the result is awaited."""
        durable = self._home.snapshots.durable
        if durable and durable.count:
            self._membership.tell(Pin(order.number, durable.key))
            return self._save_shards(order, durable, self._home.ask(order))
        step = durable.position.step if durable else 0
        return self._save_whole(order, step, self._home.ask(order))

    async def _save_whole(
        self, order: commands.Save, step: int, own: Awaitable[Saved | SaveFailed]
    ) -> Saved | SaveFailed:
        """Every host has a snapshot that is not sharded, so each writes it to its own disk."""
        if order.to:
            return await own
        elsewhere = self._in_background(self._save_on_other_hosts(order, step))
        answer = await own
        if order.awaited and await elsewhere and isinstance(answer, SaveFailed):
            return attrs.evolve(answer, is_saved_elsewhere=True)
        return answer

    async def _save_on_other_hosts(self, order: commands.Save, step: int) -> bool:
        """Returns whether any of them has written this step, or a later one."""
        await self._replication.replicate_if_possible()
        answers = await ask_all(self._membership.admitted, order)
        return any(isinstance(answer, Saved) and answer.step >= step for answer in answers)

    async def _save_shards(
        self, order: commands.Save, snapshot: Snapshot, own: Awaitable[Saved | SaveFailed]
    ) -> Saved | SaveFailed:
        """Host 0 has the hosts write one checkpoint together, and then lets go of their pins."""
        answer = await own
        self._membership.tell(Pin(order.number))
        if isinstance(answer, SaveFailed):
            try:
                self._replication.sources(snapshot)
            except ShardsLost:
                return attrs.evolve(answer, has_lost_shards=True)
        return answer
