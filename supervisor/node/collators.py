"""A host's collators. They run the consumers' generation, and outlive an attempt."""

import asyncio
from collections.abc import Callable

import attrs

from tenure.actors.collator.protocol import COLLATOR, CollatorStarted, Serve
from tenure.actors.phases import Clock
from tenure.actors.runtime.child import Child, Ending, Exit
from tenure.actors.runtime.descriptors import pipe, shared_memory
from tenure.actors.runtime.restart import backoff_s
from tenure.data.slots.handle import RingHandle
from tenure.job.errors import JobError
from tenure.supervisor.node.context import ActorRecord, Context
from tenure.supervisor.policy.generation import ImportedJob
from tenure.supervisor.policy.timeouts import Timeouts

_MOST_FOR_A_RANK = 8
_START_ATTEMPTS = 4


@attrs.frozen(eq=False)
class Customers:
    """One attempt's ranks on this host."""

    ranks: list[Child]
    ring: RingHandle
    threads_shared_by: int
    on_failure: Callable[[JobError], None]


class Collators:
    def __init__(self, context: Context, timeouts: Timeouts) -> None:
        self._context = context
        self._timeouts = timeouts
        self._generation: ImportedJob | None = None
        self._customers: Customers | None = None
        self._keepers: list[tuple[ActorRecord, asyncio.Task[None]]] = []

    def serve(
        self, generation: ImportedJob | None, customers: Customers | None, workers: int
    ) -> None:
        """With no generation there are none. With no customers they wait."""
        if generation is not self._generation:
            self.close()
        self._generation, self._customers = generation, customers
        self.grow(workers)
        self._context.notify()

    def grow(self, workers: int) -> None:
        """To one for each worker, and at least one for each rank."""
        if not (self._generation and self._customers):
            return
        ranks = len(self._customers.ranks)
        for number in range(len(self._keepers), max(min(workers, _MOST_FOR_A_RANK * ranks), ranks)):
            seat = self._context.seat("collator", number)
            keeper = self._keep(seat, number, self._generation)
            self._keepers.append((seat, self._context.spawner.background(keeper)))

    def close(self) -> None:
        while self._keepers:
            seat, keeper = self._keepers.pop()
            keeper.cancel()
            if seat.occupant:
                seat.occupant.kill()

    async def _keep(self, seat: ActorRecord, number: int, generation: ImportedJob) -> None:
        context, ended, failures = self._context, None, 0
        while True:
            await asyncio.sleep(backoff_s(failures, 0.1))
            try:
                child = await context.templates.fork(
                    generation, seat.name, COLLATOR, lambda message: None, generation.code
                )
                seat.fill(child).patience = self._timeouts
                child.exited.add_done_callback(context.notify)
                is_started = await child.started
                exit = await self._employ(child, number, ended)
                if not is_started:
                    raise JobError(f"{seat.name} could not be started: {exit.cause}")
            except JobError as error:
                failures += 1
                if failures >= _START_ATTEMPTS and self._customers:
                    self._customers.on_failure(error)
            else:
                ended, failures = exit, 0
                self._report(seat, exit)

    async def _employ(self, child: Child, number: int, ended: Exit | None) -> Exit:
        served = None
        while child.alive:
            if (customers := self._customers) and customers is not served:
                served, (near, far), output = customers, pipe(), shared_memory("collated")
                child.tell(Serve(customers.ring, near, output, customers.threads_shared_by))
                was_busy = ended and ended.reading.clock == Clock.COLLATE
                cause = (ended.cause, ended.detail) if ended and was_busy else ()
                rank = customers.ranks[number % len(customers.ranks)]
                rank.tell(CollatorStarted(child.name, far, output, *cause))
                del near, far
            await self._context.until(
                lambda known=served: self._customers not in (None, known) or not child.alive  # type: ignore[misc]
            )
        return await child.wait()

    def _report(self, seat: ActorRecord, exit: Exit) -> None:
        reading, journal = exit.reading, self._context.journal
        if exit.kind is Ending.HUNG:
            self._timeouts.on_hang(reading.clock)
        batch = f" on the {reading.detail} samples from {reading.item}"
        message = f"{seat.name} failed{batch * (reading.clock == Clock.COLLATE)}: {exit.cause}"
        journal.note(seat.name, f"{message}\n{exit.detail}")
        fields = {"actor": seat.name, "cause": exit.cause, "detail": exit.detail}
        journal.say("worker_restarted", f"{message}; restarting it", "yellow", **fields)
