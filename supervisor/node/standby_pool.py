"""Runs one host's warm standbys: one for each of its ranks, which live and go together.

The run's machine decides when there are standbys, in `policy/standbys.py`. This module starts them
if there is memory for them, watches them, and reports when they are ready or lost.
"""

from collections.abc import Callable
from typing import Any

import attrs

from tenure.actors.consumer.protocol import (
    Failed,
    RankSpec,
    SendWarmupBatch,
    StandbyDepth,
    StandbySpec,
    Waiting,
    WarmupBatch,
)
from tenure.actors.runtime.child import Child, Sink
from tenure.actors.runtime.port import Handler
from tenure.job.errors import FailureKind, JobError
from tenure.job.schedule import Position
from tenure.loop.protocol import AttemptSpec
from tenure.supervisor.node import priority
from tenure.supervisor.node.context import Context
from tenure.supervisor.node.gpu_budget import GpuBudget
from tenure.supervisor.node.memory_budget import MemoryBudget
from tenure.supervisor.node.protocol import Network, rendezvous_for
from tenure.supervisor.node.templates import consumer_type
from tenure.supervisor.policy.commands import WarmStandbys
from tenure.supervisor.policy.events import StandbyEvent, StandbyLoss, StandbysLost, StandbysReady
from tenure.supervisor.policy.generation import Generation

# A lost connection means that a peer has died. Any other exception comes from the user's code.
_LOSS_BY_KIND = {
    FailureKind.MEMORY: StandbyLoss.NO_MEMORY,
    FailureKind.CONNECTION: StandbyLoss.DIED,
}


class Standby:
    """One standby's process. Until it takes over, its output is dropped."""

    child: Child

    def __init__(self, on_message: Handler) -> None:
        self.on_message = on_message
        self.is_waiting = False
        self._has_taken_over = False

    def muted(self, sink: Sink) -> Sink:
        """Returns a sink that passes output on only after the takeover."""
        return lambda data: sink(data) if self._has_taken_over else None

    def take_over(self, spec: RankSpec, on_message: Handler) -> Child:
        """Makes it the consumer of its rank."""
        self.on_message, self._has_taken_over = on_message, True
        self.child.tell(spec)
        if pid := self.child.pid:
            priority.restore(pid)
        return self.child


@attrs.define(eq=False)
class _HostStandbys:
    """This host's part of the standbys that one order has started."""

    order: WarmStandbys
    generation: Generation
    budget: MemoryBudget
    gpu_budget: GpuBudget
    identity: dict[str, Any]
    awaited_batches: set[int] = attrs.Factory(set)
    """The ranks whose warm-up batches must come before the standbys can start."""
    by_rank: dict[int, Standby] = attrs.Factory(dict)
    is_ready: bool = False


class StandbyPool:
    """Holds at most one order's standbys, and the batches that later ones will warm up on."""

    def __init__(
        self, context: Context, network: Network, report: Callable[[StandbyEvent], None]
    ) -> None:
        self._context = context
        self._network = network
        self._report = report
        self._present: _HostStandbys | None = None
        self._warmup_batches: dict[int, tuple[object, WarmupBatch]] = {}
        """For each rank, what its batch was shaped by, and the batch."""

    def children(self) -> list[Child]:
        standbys = self._present.by_rank.values() if self._present else ()
        return [each.child for each in standbys if each.child.alive]

    def describe(self) -> str | None:
        """Returns the value of `standby` in the status."""
        if self._present is None:
            return None
        return "ready" if self._present.is_ready else "warming"

    def keep_warmup_batch(self, generation: Generation, rank: int, batch: WarmupBatch) -> None:
        self._warmup_batches[rank] = _batch_shape(generation), batch
        if (present := self._present) and rank in present.awaited_batches:
            present.awaited_batches.remove(rank)
            self._start_if_supplied(present)

    def on_recompiled(self, generation: Generation) -> None:
        """Gives up the standbys whose rehearsal may have compiled this code otherwise."""
        present = self._present
        is_rehearsed = present and present.order.depth is StandbyDepth.REHEARSAL
        if present and is_rehearsed and present.generation.id == generation.id:
            self._lose(present, StandbyLoss.OUTDATED, "the job has compiled something")

    def warm(
        self,
        order: WarmStandbys,
        generation: Generation,
        identity: dict[str, Any],
        budget: MemoryBudget,
    ) -> None:
        """Starts standbys in the place of any that are there, if they fit in the memory."""
        self.dismiss()
        generation = generation.with_microbatch(order.microbatch)
        gpu_budget = GpuBudget(budget.members)
        standbys = self._present = _HostStandbys(order, generation, budget, gpu_budget, identity)
        # Standbys that nobody has asked for take at most half of what there is to spare.
        copies = 2 if order.is_confined else int(order.depth > StandbyDepth.GROUP)
        gpu_copies = max(copies, int(generation.job.description.uses_gpu))
        if gpu_budget.is_exclusive():
            self._lose(standbys, StandbyLoss.EXCLUSIVE_GPU, "the GPU is in exclusive-process mode")
        elif lack := budget.lack(copies) or gpu_budget.lack(gpu_copies):
            self._lose(standbys, StandbyLoss.NO_MEMORY, lack)
        else:
            # Under the default policy a consumer copies a batch only if it is asked to.
            for member in budget.members if order.is_confined else ():
                if self._warmup_batch(generation, member.rank) is None:
                    standbys.awaited_batches.add(member.rank)
                    member.child.tell(SendWarmupBatch())
            self._start_if_supplied(standbys)

    def take(self, key: str) -> dict[int, Standby]:
        """Hands over the standbys with this key, by rank. There are none if they have gone."""
        present = self._present
        if present is None or present.order.key != key:
            return {}
        if any(each.child.stopped for each in present.by_rank.values()):
            self.dismiss()
            return {}
        self._present = None
        return present.by_rank

    def dismiss(self, key: str | None = None) -> None:
        """Kills the standbys with this key, or whichever are there."""
        present = self._present
        if present and key in (None, present.order.key):
            self._present = None
            for each in present.by_rank.values():
                each.child.kill()

    def on_tick(self) -> None:
        """Gives the memory back before a shortage can reach the training."""
        if (present := self._present) and (reason := present.budget.shortage()):
            self._lose(present, StandbyLoss.NO_MEMORY, reason)

    def _warmup_batch(self, generation: Generation, rank: int) -> WarmupBatch | None:
        shape, batch = self._warmup_batches.get(rank, (None, None))
        return batch if shape == _batch_shape(generation) else None

    def _start_if_supplied(self, standbys: _HostStandbys) -> None:
        if not standbys.awaited_batches:
            self._context.spawner.background(self._start(standbys))

    async def _start(self, standbys: _HostStandbys) -> None:
        order, generation, plan = standbys.order, standbys.generation, standbys.generation.plan
        # The warm-up poses as a replay of step 1, so that `step.replayed` keeps it from the user's
        # own side effects.
        warm_up = AttemptSpec(
            generation=generation.id,
            microbatch=order.microbatch,
            start=Position(),
            highest_step=1,
            first_loop=order.first_loop,
        )
        assignment = plan.assignment(self._context.folder.path, standbys.identity, warm_up)
        rendezvous = rendezvous_for(self._network, f"standby-{order.key}", plan.ranks)
        for rank in plan.own_ranks:
            if standbys is not self._present:
                return
            spec = StandbySpec(
                code=generation.job.code,
                assignment=assignment,
                rank=rank,
                rendezvous=rendezvous,
                depth=order.depth,
                warmup_batch=self._warmup_batch(generation, rank),
                gpu_allowance=standbys.gpu_budget.allowance(rank),
                is_confined=order.is_confined,
            )
            try:
                await self._fork(standbys, spec)
            except JobError as error:
                self._lose(standbys, StandbyLoss.DIED, str(error))

    async def _fork(self, standbys: _HostStandbys, spec: StandbySpec) -> None:
        def on_message(message: object) -> None:
            if isinstance(message, Failed):
                loss = _LOSS_BY_KIND.get(message.kind, StandbyLoss.RAISED)
                self._lose(standbys, loss, message.fault.summary, message.fault.traceback)
            elif isinstance(message, Waiting):
                standby.is_waiting = True
                self._on_waiting(standbys, message.where)

        job, name, standby = standbys.generation.job, f"consumer-{spec.rank}", Standby(on_message)
        sinks = self._context.journal.sinks(name, spec.rank == 0)
        child = standby.child = await self._context.templates.fork(
            job,
            name,
            consumer_type(job),
            lambda message: standby.on_message(message),  # The handler changes at the takeover.
            spec,
            sinks=tuple(map(standby.muted, sinks)),
        )
        if standbys is not self._present:
            return child.kill()
        standbys.by_rank[spec.rank] = standby
        if child.pid:
            priority.kill_first(child.pid)
            if not standbys.order.is_awaited:
                priority.lower(child.pid)
        child.exited.add_done_callback(
            lambda done: self._lose(standbys, StandbyLoss.DIED, done.result().cause)
        )

    def _on_waiting(self, standbys: _HostStandbys, where: str) -> None:
        """Reports them ready once all wait, or one has stopped early and may block the rest."""
        waiting = sum(each.is_waiting for each in standbys.by_rank.values())
        is_ready = bool(where) or waiting == len(standbys.generation.plan.own_ranks)
        if is_ready and standbys is self._present and not standbys.is_ready:
            standbys.is_ready = True
            self._report(StandbysReady(standbys.order.key, where))

    def _lose(
        self, standbys: _HostStandbys, loss: StandbyLoss, cause: str, detail: str = ""
    ) -> None:
        if standbys is self._present:  # Otherwise they were dismissed, or are consumers by now.
            self.dismiss()
            self._report(StandbysLost(standbys.order.key, loss, cause, detail))


def _batch_shape(generation: Generation) -> object:
    """Returns all that shapes a rank's batch. A warm-up batch suits code for which it is equal."""
    plan = generation.plan
    return generation.data_job, plan.ranks, plan.replicas, plan.microbatch
