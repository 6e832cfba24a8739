"""Carries out the machine's commands on the list of nodes, and reports what comes of them."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import attrs

from tenure.job.errors import JobError, Refusal, refusal_from
from tenure.supervisor.hosts.membership import Membership
from tenure.supervisor.hosts.replication import Replication, ShardsLost
from tenure.supervisor.hosts.sharding import Sharding
from tenure.supervisor.node.local import LocalNode
from tenure.supervisor.node.profile import difference
from tenure.supervisor.node.protocol import Convene, Node, Pin, Prepare, Prepared, Stage
from tenure.supervisor.node.rank_group import RankGroup
from tenure.supervisor.node.snapshots import Snapshot
from tenure.supervisor.policy.commands import (
    BeginAttempt,
    Command,
    Conclude,
    Dissolve,
    EndRewind,
    GoBack,
    GoOn,
    Import,
    Keep,
    Look,
    Replicate,
    Save,
    StandBy,
)
from tenure.supervisor.policy.events import (
    Dissolved,
    Event,
    Faulted,
    RewindRefused,
    Saved,
    SaveFailed,
    ShardsTaken,
    Sighted,
    SnapshotTaken,
    Staged,
    StagingFailed,
    Version,
    Warming,
)
from tenure.supervisor.policy.failure import Failure
from tenure.supervisor.rewinds import RewindExecutor, Unfinished
from tenure.supervisor.standbys import Standbys


class Executor:
    def __init__(
        self,
        home: LocalNode,
        membership: Membership,
        replication: Replication,
        report: Callable[[Event], None],
    ) -> None:
        self._home = home
        self._membership = membership
        self._replication = replication
        self._report = report
        self._start = home.context.spawner.background
        self._forming: asyncio.Task[None] | None = None
        self._sharding = Sharding(home, membership, replication)
        self._settling: asyncio.Task[None] | None = None
        """What may yet change the snapshot that the attempt ends with."""
        self._has_fallen_back = False
        self._standbys = Standbys(home.context, lambda: self._nodes)
        self.past = RewindExecutor(home, lambda: self._nodes)

    @property
    def _nodes(self) -> list[Node]:
        return [self._home, *self._membership.admitted]

    def carry_out(self, command: Command) -> None:
        match command:
            case BeginAttempt():
                self.past.note_skips(command.skips)
                self._forming = self._start(self._form(command))
            case GoBack():
                self._start(self._go_back(command))
            case EndRewind():
                self.past.note(rewind=None)
            case StandBy(version):
                self._standbys.stand_by(version)
            case Look():
                self._start(self._look(command.attempt, self._ask_all(command)))
            case Dissolve():
                if self._forming:
                    self._forming.cancel()
                self._start(self._dissolve(command.attempt, self._ask_all(command)))
            case Import():
                order = Stage(uuid.uuid4().hex, command.number, command.wish)
                self._start(self._import(command, order, self._ask_all(order)))
            case Save():
                self._start(self._report_later(self._begin_save(command)))
            case Replicate():
                self._start(self._replication.level_if_possible())
            case Keep() | Conclude() | GoOn():
                for node in self._nodes:
                    node.tell(command)
                if isinstance(command, Conclude):
                    self.past.note()
            case _:
                self._home.tell(command)

    def acknowledge(self, taken: SnapshotTaken) -> None:
        """The slots that a snapshot covers are freed only once every host has it."""
        if rank_group := self._home.rank_group:
            self._start(self._acknowledge(rank_group, taken))

    def on_parts(self, taken: ShardsTaken) -> None:
        if self._sharding.is_last(taken):
            self._settling = self._start(self._commit(taken))

    async def _commit(self, taken: ShardsTaken) -> None:
        try:
            await self._sharding.commit(taken)
        except JobError as error:
            self._report(Faulted(taken.attempt, Failure.of(error)))

    async def _fall_back(self, attempt: int, lost: ShardsLost) -> None:
        self._has_fallen_back = True
        try:
            self._report(await self._sharding.fall_back(attempt, lost))
        except JobError as error:
            self._report(Faulted(attempt, Failure.of(error)))

    async def _go_back(self, order: GoBack) -> None:
        try:
            if self._home.step:
                answer = await self._begin_save(Save(awaited=True))
                if isinstance(answer, SaveFailed):
                    raise JobError(f"the present state would be lost: {answer.reason}")
            went = await self.past.go(order)
            if not went.segments and self._home.checkpoints.take_over_source():
                await self._begin_save(Save(awaited=True))
        except JobError as error:
            return self._report(RewindRefused(refusal_from(error), isinstance(error, Unfinished)))
        self._has_fallen_back = True
        self._report(went)

    async def _report_later(self, event: Awaitable[Event]) -> None:
        self._report(await event)

    def _begin_save(self, order: Save) -> Awaitable[Saved | SaveFailed]:
        """It is of the snapshot that is durable now, whenever it is awaited."""
        if (durable := self._home.snapshots.durable) and durable.count:
            self._membership.tell(Pin(order.number, durable.key))
            return self._save_parts(order, durable, self._home.ask(order))
        return self._save(order, durable.position.step if durable else 0, self._home.ask(order))

    async def _acknowledge(self, rank_group: RankGroup, taken: SnapshotTaken) -> None:
        try:
            await self._replication.level()
        except JobError as error:
            self._report(Faulted(taken.attempt, Failure.of(error)))
        else:
            rank_group.acknowledge(taken.position, self._replication.took_s)

    def _ask_all(self, order: object) -> "asyncio.Future[list[Any]]":
        """Each node's answer or error, host 0's first."""
        return asyncio.gather(*(node.ask(order) for node in self._nodes), return_exceptions=True)

    async def _form(self, begin: BeginAttempt) -> None:
        try:
            # A delivery must not be cut short, even if this attempt is.
            leveling = asyncio.gather(self._replication.level(), return_exceptions=True)
            _results(await asyncio.shield(leveling))
            restore = self._home.snapshots.current is not None
            version, renew = begin.version, self._has_fallen_back
            order = Prepare(version.tag, version.plan.microbatch, restore, renew)
            prepared: list[Prepared] = _results(await self._ask_all(order))
            self._has_fallen_back = False
        except ShardsLost as lost:
            self._settling = self._start(self._fall_back(begin.attempt, lost))
            return None
        except JobError as error:
            return self._report(Faulted(begin.attempt, Failure.of(error)))
        retained_steps = min(each.retained_steps for each in prepared)
        about = begin.attempt, begin.highest_step, begin.halt_on_entry, retained_steps
        convene = Convene(*about, self._standbys.take(begin.version), begin.skips, begin.until)
        for node in self._nodes:
            node.tell(convene)

    async def _look(self, attempt: int, asked: Awaitable[list[Any]]) -> None:
        answers = [answer for answer in await asked if isinstance(answer, Sighted)]
        self._report(Sighted(attempt, [each for answer in answers for each in answer.sightings]))

    async def _dissolve(self, attempt: int, asked: Awaitable[list[Any]]) -> None:
        own, *_ = await asked
        if self._settling:
            await asyncio.wait([self._settling])
        self._report(Dissolved(attempt))
        _results([own])

    async def _import(self, command: Import, order: Stage, asked: Awaitable[list[Any]]) -> None:
        """Every host imports the new code from its own disk. None of it crosses the network."""
        try:
            ours, *others = _results(await asked)
            for host, theirs in zip(self._membership.everyone(), others, strict=False):
                if reason := difference(ours, theirs, host.node):
                    cure = "each reads the job from its own disk"
                    raise JobError(f"the hosts disagree: {reason}; {cure}")
            candidate = self._home.codebook[order.tag]
        except JobError as error:
            return self._report(StagingFailed(command.request, refusal_from(error)))
        except Exception as error:
            refusal = Refusal(f"the request failed: {error!r}")
            return self._report(StagingFailed(command.request, refusal))
        version = Version(order.tag, order.number, candidate.deployment.plan)
        if (
            rank_group := self._home.rank_group
        ) and rank_group.position.step > rank_group.assignment.position.step:
            if version.plan.outline.policy.standby == "warm":
                self._report(Warming(command.request))
            await self._standbys.warm_up(version)
        self._report(Staged(command.request, version, candidate.changes, command.wish.data))

    async def _save(
        self, order: Save, step: int, own: Awaitable[Saved | SaveFailed]
    ) -> Saved | SaveFailed:
        elsewhere = None if order.to else self._start(self._save_elsewhere(order, step))
        answer = await own
        if elsewhere and order.awaited and await elsewhere and isinstance(answer, SaveFailed):
            answer = attrs.evolve(answer, is_final=True)
        return answer

    async def _save_parts(
        self, order: Save, snapshot: Snapshot, own: Awaitable[Saved | SaveFailed]
    ) -> Saved | SaveFailed:
        answer = await own
        self._membership.tell(Pin(order.number))
        try:
            self._replication.sources(snapshot)
        except ShardsLost:  # No later try could do better.
            answer = (
                attrs.evolve(answer, is_final=True) if isinstance(answer, SaveFailed) else answer
            )
        return answer

    async def _save_elsewhere(self, order: Save, step: int) -> bool:
        await self._replication.level_if_possible()
        asks = (host.ask(order) for host in self._membership.admitted)
        answers = await asyncio.gather(*asks, return_exceptions=True)
        return any(isinstance(answer, Saved) and answer.step >= step for answer in answers)


def _results(answers: Sequence[Any]) -> list[Any]:
    """Raises the first error among them."""
    for answer in answers:
        if isinstance(answer, BaseException):
            raise answer
    return list(answers)
