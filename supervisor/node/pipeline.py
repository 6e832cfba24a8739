"""The slots, the ledger and the loader workers: all that a consumer's death leaves untouched."""

import asyncio
import itertools
import os
import time
from collections.abc import Callable

import attrs

from tenure.actors.ledger.protocol import (
    LEDGER,
    AddWorker,
    BadSample,
    Inspect,
    Parked,
    Staffed,
    Stuck,
    View,
    WorkerLost,
)
from tenure.actors.phases import LOADING
from tenure.actors.runtime.child import Child, Ending, Exit
from tenure.actors.runtime.descriptors import pipe, shared_memory
from tenure.actors.runtime.errors import ActorDied, ActorError
from tenure.actors.runtime.restart import backoff_s
from tenure.actors.template.protocol import Warned
from tenure.actors.worker.protocol import (
    WORKER,
    FindBookmark,
    MeasureData,
    Prime,
    Primed,
    StartLoading,
)
from tenure.data.lengths import Lengths
from tenure.data.slots import memory
from tenure.data.slots.handle import RingHandle
from tenure.job.cursor import Cursor
from tenure.job.errors import JobError, Kind, Refusal, Refused
from tenure.job.schedule import TRAINING, Position
from tenure.supervisor.node.bookmarks import Bookmarks
from tenure.supervisor.node.context import ActorRecord, Context
from tenure.supervisor.plan import Plan, Sizing, size_slots
from tenure.supervisor.policy.failure import Failure
from tenure.supervisor.policy.generation import ImportedJob
from tenure.supervisor.policy.timeouts import Timeouts
from tenure.supervisor.records.feeding import News

_UNSIZED_SLOT_BYTES = 1 << 16
_BUILD_ATTEMPTS = 4
_HEALTHY_S = 600.0  # A crash after a life this long is not one of a series.


async def survey(context: Context, child: Child) -> Lengths | Refusal:
    try:
        with context.waits.watching("building the dataset", lambda: [child]):
            answer: Lengths | Refusal = await child.ask(MeasureData())
    except ActorDied:
        exit = await child.wait()
        return Refusal(f"building the dataset failed: {exit.cause}", exit.detail)
    return answer


class DataPipeline:
    def __init__(
        self,
        context: Context,
        generation: ImportedJob,
        workers: int,
        timeouts: Timeouts,
        bookmarks: Bookmarks,
    ) -> None:
        self.cursor = Cursor()
        """No load is of a step before this."""
        self._bookmarks = bookmarks
        self.generation = generation
        self.workers = workers
        self.trouble: Failure | None = None
        """Why no attempt can go on with this supply as it is."""
        self.stuck: Stuck | None = None
        self.lengths: Lengths | None = None
        self.on_trouble: Callable[[], None] = lambda: None
        self._context = context
        self._timeouts = timeouts
        self._seat = context.seat("ledger")
        self._ledger: Child | None = None
        self._keepers: list[asyncio.Task[None]] = []
        self._numbers = itertools.count()
        self._surveyed: set[Child] = set()
        self._employed: dict[str, int] = {}
        self._primed: Prime | None = None

    async def begin(self) -> Lengths:
        """Starts the workers, and returns what the first to build the datasets finds."""
        self.resize(self.workers)
        while self.lengths is None:
            if self.trouble:
                raise Refused(Refusal(self.trouble.cause, self.trouble.detail))
            await self._context.until(lambda: self.lengths or self.trouble)
        return self.lengths

    async def size(self, plan: Plan, position: Position) -> Sizing:
        """Makes the slots, to fit the sample that will be needed first."""
        primed, portion, self.cursor = None, plan.portion, position.cursor
        self._context.feeding.has_bundles = plan.outline.has_batch_sampler
        if not plan.schedule.is_last(attrs.evolve(position, stopping=False)):
            first = [portion.id_at(portion.places.end(position.step) + at) for at in (0, 1)]
            if plan.lanes:  # The first seat's worker will go on reading the first lane.
                seat, first = self._context.seat("loader", 0), list(plan.own_lanes[:2])
                await self._context.until(lambda: seat.occupant in self._surveyed or self.trouble)
            primed = await self._prime(TRAINING, *first)
        elif plan.lengths.sets:
            primed = await self._prime(next(iter(plan.lengths.sets)), 0)
        self.portion, slot_bytes = portion, primed.slot_bytes if primed else _UNSIZED_SLOT_BYTES
        sizing = self.sizing = size_slots(plan, self.workers, slot_bytes)
        ring = shared_memory("slots")
        os.ftruncate(ring.fileno(), sizing.slots * slot_bytes)
        self.ring = RingHandle(ring, shared_memory("spill"), sizing.slots, slot_bytes)
        if "memfd:" not in os.readlink(f"/proc/self/fd/{ring.fileno()}"):  # Its disk may fill.
            memory.allocate(ring, 0, sizing.slots * slot_bytes, "the slots")
        elif primed and primed.columnar:
            os.ftruncate((columns := shared_memory("columns")).fileno(), sizing.slots * slot_bytes)
            self.ring = attrs.evolve(self.ring, columns=columns, columnar=primed.columnar)
            self.sizing = sizing.lending(plan)
        return self.sizing

    def forget_first_sample(self) -> None:
        """The one that sized the slots was loaded under a seed that has not stayed."""
        self._primed = None

    @property
    def retained_steps(self) -> int:
        return self.sizing.retained_steps(self.portion.count)

    async def open(self, plan: Plan, position: Position, renew: bool) -> Child:
        """The ledger. If it has died, or the workers are in trouble, all of them start again."""
        if self._ledger and (renew or self.trouble or not self._ledger.alive):
            try:
                await self.close()
            finally:
                self.trouble = None
                self.resize(self.workers)
        if self._ledger is None:
            rules = plan.rules(self.sizing, position)
            self._ledger = self._context.start_own(
                self._seat, LEDGER, self._on_message, rules, self.portion
            )
            self._ledger.tell(Staffed(self.workers))
            self._context.notify()
        return self._ledger

    def resize(self, workers: int) -> None:
        """Parks or wakes workers, and starts more if there are too few."""
        self.workers = workers
        if self._ledger:
            self._ledger.tell(Staffed(workers))
        for number in range(max(workers, len(self._keepers))):
            seat = self._context.seat("loader", number)
            seat.parked = number >= workers
            if number == len(self._keepers):
                self._keepers.append(self._context.spawner.background(self._keep(seat, number)))
            elif self._ledger and seat.name in self._employed:
                self._ledger.tell(Parked(self._employed[seat.name], seat.parked))

    def working_pids(self) -> list[int]:
        """Empty unless all the workers that are wanted are at work."""
        seats = [self._context.seat("loader", number) for number in range(self.workers)]
        children = [seat.occupant for seat in seats if seat.name in self._employed]
        pids = [child.pid for child in children if child and child.pid]
        return pids if len(pids) == self.workers else []

    async def view(self, timeout_s: float = 1.0) -> View | None:
        try:
            return await self._ledger.ask(Inspect(), timeout_s) if self._ledger else None
        except ActorError:
            return None

    async def close(self, grace_s: float = 0.0) -> None:
        """Returns when every process that could write to a slot is dead."""
        for keeper in self._keepers:
            keeper.cancel()
        seats = [s for s in self._context.seats.values() if s.role == "loader"]
        children = [s.occupant for s in (*reversed(seats), self._seat) if s.occupant]
        self._keepers, self._ledger = [], None
        self._employed.clear()
        self._context.feeding.replaying.clear()
        self._surveyed.clear()
        try:
            await asyncio.gather(*(child.stop(grace_s) for child in children))
        finally:
            for child in children:
                child.kill()

    async def _prime(self, source: str, *candidates: int) -> Primed | None:
        for sample_id in candidates:
            await self._context.until(lambda: self._surveyed or self.trouble)
            if not self._surveyed:
                break
            prime = Prime(source, sample_id, shared_memory("first"), self.cursor)
            worker = min(self._surveyed, key=lambda child: child.name)
            try:
                primed: Primed | Refusal | None = await worker.ask(prime)
            except ActorError as error:  # The ledger will meet this sample too, and deal with it.
                if isinstance(error, ActorDied):
                    self._surveyed.discard(worker)
                continue
            if isinstance(primed, Refusal):
                raise Refused(primed)
            if not primed:
                continue
            self._primed = prime if os.fstat(prime.memory.fileno()).st_size else None
            return primed
        return None

    async def _keep(self, seat: ActorRecord, place: int) -> None:
        """Keeps one worker alive."""
        failures = 0
        while True:
            await asyncio.sleep(backoff_s(failures, 0.1))
            try:
                refusal = await self._live(seat, place)
            except JobError as error:
                refusal = Refusal(str(error))
            failures = failures + 1 if refusal else 0
            # At the start an error is the job's own, and a second try would only hide it.
            at_start = self.lengths is None and seat.occupant is not None
            if seat.occupant:
                await seat.occupant.stop(0)
            if refusal and (at_start or failures >= _BUILD_ATTEMPTS):
                self._on_message(refusal)
                return

    async def _live(self, seat: ActorRecord, place: int) -> Refusal | None:
        """One incarnation of a worker. Returns why it was of no use, if it was not."""
        context, generation = self._context, self.generation
        child = await context.templates.fork(
            generation, seat.name, WORKER, self._on_message, generation.code
        )
        seat.fill(child).patience = self._timeouts
        child.exited.add_done_callback(context.notify)
        lengths = await survey(context, child)
        if isinstance(lengths, Refusal):
            if not child.alive and self.lengths:
                self._on_lost(seat, await child.wait())
            return lengths
        if self.lengths not in (None, lengths):
            return Refusal(f"the datasets differ between workers: {lengths}, and {self.lengths}")
        self.lengths = lengths
        self._surveyed.add(child)
        context.notify()
        # In a new run the set-up may yet set a seed, which would change every sample.
        templates = context.templates
        await context.until(
            lambda: (self._ledger and templates.conventions.is_settled) or not child.alive
        )
        if self._ledger and child.alive:
            number = self._employed[seat.name] = next(self._numbers)
            near, far = pipe()
            where = self.portion, self.cursor, templates.conventions
            child.tell(StartLoading(number, self.ring, near, self._primed, *where))
            self._ledger.tell(AddWorker(number, place, far))
            self._ledger.tell(Parked(number, seat.parked))
            del near, far
        employed_s = time.monotonic()
        exit = await child.wait()
        self._surveyed.discard(child)
        self._on_lost(seat, exit)
        crashed = exit.kind in (Ending.RAISED, Ending.CRASHED, Ending.EXITED)
        soon = time.monotonic() - employed_s < _HEALTHY_S
        by_itself = crashed and soon and exit.reading.clock not in LOADING
        return Refusal(f"{seat.name} failed: {exit.cause}", exit.detail) if by_itself else None

    def _on_lost(self, seat: ActorRecord, exit: Exit) -> None:
        blame, reading = None, exit.reading
        if reading.clock in LOADING:
            lane = reading.phase - 1 if reading.phase else None
            blame = BadSample(TRAINING, reading.item, reading.detail, exit.cause, exit.detail, lane)
            self._context.feeding.replaying.pop(reading.phase - 1, None)
        if exit.kind is Ending.HUNG:
            self._timeouts.on_hang(reading.clock)
        number = self._employed.pop(seat.name, None)
        if self._ledger and number is not None:
            self._ledger.tell(WorkerLost(number, blame))
        loading = f" on {blame.describe(self._context.feeding.has_bundles)}" if blame else ""
        message = f"{seat.name} failed{loading}: {exit.cause}; restarting it"
        self._context.journal.note(seat.name, f"{message}\n{exit.detail}")
        self._context.journal.say(
            "worker_restarted",
            message,
            "yellow",
            actor=seat.name,
            cause=exit.cause,
            detail=exit.detail,
        )

    def _on_message(self, message: object) -> object:
        match message:
            case FindBookmark(wanted):
                return self._bookmarks.find(wanted)
            case _ if isinstance(message, News):
                self._context.feeding.hear(message)
            case Warned(text):
                self._context.journal.warn_once(text)
            case Stuck():
                self.stuck = message
            case Refusal(reason, detail):
                self.trouble = self.trouble or Failure("loader", reason, detail, Kind.DATA)
        self.on_trouble()
        self._context.notify()
        return None
