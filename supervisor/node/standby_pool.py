"""A host's standbys that run ahead: one for each rank, which live and go together."""

import asyncio
from collections.abc import Callable
from typing import Any

import attrs

from tenure.actors.consumer.protocol import (
    Depth,
    Failed,
    RankSpec,
    StandbySpec,
    Waiting,
    WarmupBatch,
)
from tenure.actors.runtime.child import Child, Sink
from tenure.actors.runtime.port import Handler
from tenure.job.errors import JobError, Kind
from tenure.job.schedule import Position
from tenure.supervisor.node import priority
from tenure.supervisor.node.context import Context
from tenure.supervisor.node.memory_budget import MemoryBudget
from tenure.supervisor.node.protocol import Network, StandbyNews, Warm, rendezvous_for
from tenure.supervisor.node.staging import Candidate

_DISMISSED = StandbyNews("it is not needed", Kind.REQUESTED)


class Standby:
    """Until it is appointed, its output is dropped."""

    child: Child

    def __init__(self, on_message: Handler) -> None:
        self.on_message = on_message
        self.is_waiting = self._is_appointed = False

    def gate(self, sink: Sink) -> Sink:
        return lambda data: sink(data) if self._is_appointed else None

    def appoint(self, rank_spec: RankSpec, on_message: Handler) -> Child:
        self.on_message, self._is_appointed = on_message, True
        self.child.tell(rank_spec)
        if pid := self.child.pid:
            priority.restore(pid)
        return self.child


@attrs.define(eq=False)
class Standbys:
    order: Warm
    room: MemoryBudget | None = None
    members: dict[int, Standby] = attrs.Factory(dict)
    ready: "asyncio.Future[StandbyNews]" = attrs.Factory(asyncio.Future)
    gone: "asyncio.Future[StandbyNews]" = attrs.Factory(asyncio.Future)

    def settle(self, news: StandbyNews) -> None:
        for future in (self.ready, self.gone):
            if not future.done():
                future.set_result(news)


class StandbyPool:
    def __init__(self, context: Context, network: Network) -> None:
        self._context, self._network = context, network
        self._present: Standbys | None = None
        self._warmup_batches: dict[int, tuple[object, WarmupBatch]] = {}
        self._crowded_at: object = ()
        """The microbatch at which the training has run out of memory beside standbys."""

    def children(self) -> list[Child]:
        members = self._present.members.values() if self._present else ()
        return [each.child for each in members if each.child.alive]

    def describe(self) -> str | None:
        if self._present is None:
            return None
        return "ready" if self._present.ready.done() else "warming"

    def keep_warmup_batch(self, code: Candidate, rank: int, warmup_batch: WarmupBatch) -> None:
        self._warmup_batches[rank] = _feeding_of(code), warmup_batch

    def warm(
        self, order: Warm, code: Candidate, run_id: str, room: MemoryBudget
    ) -> "asyncio.Future[StandbyNews]":
        self.dismiss()
        standbys = self._present = Standbys(order, room)
        lack = room.lack(Depth(order.depth))
        if self._crowded_at == order.microbatch:
            lack = "the training has run out of memory beside one"
        if lack:
            self._lose(standbys, StandbyNews(lack, Kind.MEMORY))
        else:
            self._context.spawner.background(self._start(standbys, code, run_id))
        return asyncio.shield(standbys.ready)

    async def watch(self, key: str) -> StandbyNews:
        present = self._present
        return (
            await asyncio.shield(present.gone)
            if present and present.order.key == key
            else _DISMISSED
        )

    def take(self, key: str) -> dict[int, Standby]:
        """Empty if they have gone."""
        present = self._present
        if present is None or present.order.key != key:
            return {}
        if any(each.child.stopped for each in present.members.values()):
            self._lose(present, StandbyNews("stopped by a signal", Kind.DEATH))
            return {}
        self._present = None
        present.settle(_DISMISSED)
        return present.members

    def dismiss(self, unless: Callable[[Warm], bool] = lambda order: False) -> None:
        if self._present and not unless(self._present.order):
            self._lose(self._present, _DISMISSED)

    def make_room(self) -> bool:
        """The training has run out of memory. Returns whether standbys may have caused that."""
        if present := self._present:
            self._crowded_at = present.order.microbatch
            self._lose(present, StandbyNews("the training needs the memory", Kind.MEMORY))
        return present is not None

    def on_tick(self) -> None:
        if (present := self._present) and present.room and (reason := present.room.shortage()):
            self._lose(present, StandbyNews(reason, Kind.MEMORY))

    async def _start(self, standbys: Standbys, code: Candidate, run_id: str) -> None:
        order, context, generation = standbys.order, self._context, code.deployment.generation
        plan = attrs.evolve(code.deployment.plan, microbatch=order.microbatch)
        assignment = plan.assignment(context.folder.path, run_id, code.tag, Position())
        assignment = attrs.evolve(assignment, highest_step=1)
        rendezvous = rendezvous_for(self._network, f"standby-{order.key}", plan.ranks)
        for rank in plan.own_ranks:
            feeding, warmup_batch = self._warmup_batches.get(rank, (None, None))
            warmup_batch = warmup_batch if feeding == _feeding_of(code) else None
            standby_spec = StandbySpec(
                generation.code, assignment, rank, rendezvous, Depth(order.depth), warmup_batch
            )
            try:
                await self._fork(standbys, code, standby_spec)
            except JobError as error:
                self._lose(standbys, StandbyNews(str(error), Kind.DEATH))
            if standbys.gone.done():
                return

    async def _fork(self, standbys: Standbys, code: Candidate, standby_spec: StandbySpec) -> None:
        def on_message(message: object) -> None:
            if isinstance(message, Failed):
                kind = Kind.MEMORY if message.kind is Kind.MEMORY else Kind.ERROR
                kind = Kind.DEATH if message.kind is Kind.CONNECTION else kind
                self._lose(
                    standbys, StandbyNews(message.fault.summary, kind, message.fault.traceback)
                )
            elif isinstance(message, Waiting):
                self._on_waiting(standbys, standby, message, len(standby_spec.assignment.own_ranks))

        context, generation = self._context, code.deployment.generation
        standby, name = Standby(on_message), f"consumer-{standby_spec.rank}"
        sinks = tuple(map(standby.gate, context.journal.sinks(name, standby_spec.rank == 0)))
        child = standby.child = await context.templates.fork(
            generation,
            name,
            generation.consumer,
            lambda m: standby.on_message(m),
            standby_spec,
            sinks=sinks,
        )
        if standbys.gone.done():
            return child.kill()
        standbys.members[standby_spec.rank] = standby
        if child.pid:
            priority.lower(child.pid)
        child.exited.add_done_callback(
            lambda done: self._lose(standbys, StandbyNews(done.result().cause, Kind.DEATH))
        )

    def _on_waiting(self, standbys: Standbys, standby: Standby, news: Waiting, count: int) -> None:
        """Once one rank waits early none can rehearse, and its peers may be waiting for it."""
        standby.is_waiting = True
        waiting = sum(each.is_waiting for each in standbys.members.values())
        if (news.where or waiting == count) and not standbys.ready.done():
            standbys.ready.set_result(StandbyNews(news.where))

    def _lose(self, standbys: Standbys, news: StandbyNews) -> None:
        if standbys is self._present:
            self._present = None
            standbys.settle(news)
            for each in standbys.members.values():
                each.child.kill()


def _feeding_of(code: Candidate) -> Any:
    """A warm-up batch suits the code for which this is the same."""
    plan = code.deployment.plan
    return code.deployment.data_generation, plan.ranks, plan.replicas, plan.microbatch
