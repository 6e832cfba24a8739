"""This module runs one host's data pipeline: the slots, the ledger and the workers.

A consumer's death leaves all of these untouched, which is why a restart loses no loaded sample.

A worker that dies is restarted here at once, and the ledger gives its work to others. So is one
that needs another revision of the data. The ledger is not, since only it knew what the slots held.
Its death ends the attempt, and the next attempt's `open` starts a new ledger and new workers.
"""

import asyncio
import functools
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
    PoolResized,
    Stuck,
    View,
    WorkerLost,
)
from tenure.actors.phases import LOADING
from tenure.actors.runtime.child import Child, Ending, Exit
from tenure.actors.runtime.descriptors import pipe, shared_memory
from tenure.actors.runtime.errors import ActorDied, ActorError
from tenure.actors.runtime.keep_alive import Died, Excused, keep_alive
from tenure.actors.runtime.restart import RestartPolicy, backoff_s
from tenure.actors.template.protocol import Warned
from tenure.actors.worker.protocol import (
    WORKER,
    FaultInSlots,
    FindBookmark,
    MeasureData,
    MeasureSample,
    SampleMeasured,
    StartLoading,
)
from tenure.data.lengths import Lengths
from tenure.data.revision import ORIGINAL, Outdated, Revision
from tenure.data.slots import memory
from tenure.data.slots.handle import RingHandle
from tenure.job.cursor import Cursor
from tenure.job.errors import FailureKind, JobError, Refusal, Refused, refusal_from
from tenure.job.kinds import SourceKind
from tenure.job.schedule import TRAINING, Position
from tenure.supervisor.node.bookmarks import Bookmarks
from tenure.supervisor.node.context import ActorRecord, Context
from tenure.supervisor.plan import Plan, Sizing, size_slots
from tenure.supervisor.policy.failure import Failure
from tenure.supervisor.policy.generation import ImportedJob
from tenure.supervisor.policy.timeouts import Timeouts
from tenure.supervisor.records.feeding import News

_UNSIZED_SLOT_BYTES = 1 << 16  # For when no sample could be loaded to size the slots by.
_MAX_WORKER_RESTARTS = 3
_HEALTHY_S = 600.0  # A crash after a life this long is not one of a series.


async def ask_for_lengths(
    context: Context, worker: Child, revision: Revision = ORIGINAL
) -> Lengths | Refusal:
    """Has a worker build the datasets, and returns their lengths or why it could not."""
    try:
        with context.waits.watching("building the dataset", lambda: [worker]):
            answer: Lengths | Refusal = await worker.ask(MeasureData(revision))
    except ActorDied:
        exit = await worker.wait()
        return Refusal(f"building the dataset failed: {exit.cause}", exit.detail)
    return answer


class DataPipeline:
    """A `DataPipeline` loads samples with one generation's code, for one portion of each batch.

    It comes up in three stages, since each needs the answer of the one before. `begin` starts the
    workers, which measure the datasets. `size` has one of them load a sample, and makes slots that
    fit it. `open` starts the ledger, and the workers then load what it tells them to.
    """

    def __init__(
        self,
        context: Context,
        job: ImportedJob,
        workers: int,
        timeouts: Timeouts,
        bookmarks: Bookmarks,
    ) -> None:
        self.job = job
        self.workers = workers
        """How many workers are to load. Any others are parked."""
        self.cursor = Cursor()
        """Where a new worker begins. No load is of a step before this."""
        self.lengths: Lengths | None = None
        self.trouble: Failure | None = None
        """Why no attempt can go on until the pipeline has been started again."""
        self.stuck: Stuck | None = None
        """The ledger's report of a sample that it cannot get loaded."""
        self.on_trouble: Callable[[], None] = lambda: None
        """Is called whenever `trouble` or `stuck` may have changed."""
        self._context = context
        self._timeouts = timeouts
        self._bookmarks = bookmarks
        self._ledger_record = context.record("ledger")
        self._ledger: Child | None = None
        self._worker_tasks: list[asyncio.Task[None]] = []
        self._with_datasets: set[Child] = set()
        """The workers that have built their datasets."""
        self._ledger_ids: dict[str, int] = {}
        """The ledger's number for each worker that it knows, by name. No number is used twice."""
        self._next_ledger_id = itertools.count()
        self._revisions: dict[str, Revision] = {}
        """The revision of the data that each worker has last asked for, by its name."""
        self._first_sample: MeasureSample | None = None
        """The sample that sized the slots, which is kept so that it need not be loaded again."""
        self._measurer: Child | None = None
        """The worker that has loaded it."""

    async def begin(self) -> Lengths:
        """Starts the workers, and returns what the first to build the datasets finds.

        Raises `Refused` if that fails.
        """
        self.resize(self.workers)
        while self.lengths is None:
            if self.trouble:
                raise Refused(Refusal(self.trouble.cause, self.trouble.detail))
            await self._context.until(lambda: self.lengths or self.trouble)
        return self.lengths

    async def size(self, plan: Plan, position: Position) -> Sizing:
        """Makes the slots, to fit the sample that will be needed first after this position."""
        self.cursor = position.cursor
        self._context.feeding.kind = plan.kind
        primed = await self._load_first_sample(plan, position)
        self.portion = plan.portion
        slot_bytes = primed.slot_bytes if primed else _UNSIZED_SLOT_BYTES
        self.sizing = size_slots(plan, self.workers, slot_bytes)
        ring_bytes = self.sizing.slots * slot_bytes
        ring = shared_memory("slots")
        os.ftruncate(ring.fileno(), ring_bytes)
        self.ring = RingHandle(ring, shared_memory("spill"), self.sizing.slots, slot_bytes)
        if "memfd:" not in os.readlink(f"/proc/self/fd/{ring.fileno()}"):
            # The memory is a temporary file, so its disk could fill up under the workers.
            memory.allocate(ring, 0, ring_bytes, "the slots")
        elif primed and primed.columnar:
            columns = shared_memory("columns")
            os.ftruncate(columns.fileno(), ring_bytes)
            self.ring = attrs.evolve(self.ring, columns=columns, columnar=primed.columnar)
            self.sizing = self.sizing.lending(plan)
            if self._measurer:
                self._measurer.tell(FaultInSlots(self.ring, self.sizing.first_used(plan)))
        return self.sizing

    def forget_first_sample(self) -> None:
        """Drops the sample that sized the slots, because the seed has changed since its load."""
        self._first_sample = None

    @property
    def retained_steps(self) -> int:
        """For how many committed steps the slots can retain the samples."""
        return self.sizing.retained_steps(self.portion.count)

    async def open(self, plan: Plan, position: Position, renew: bool) -> Child:
        """Returns the ledger for an attempt, and starts it if there is none.

        With `renew`, or after the ledger's death or any `trouble`, all processes start again.
        """
        if self._ledger and (renew or self.trouble or not self._ledger.alive):
            try:
                await self.close()
            finally:
                self.trouble = None
                self.resize(self.workers)
        if self._ledger is None:
            rules = attrs.evolve(
                plan.rules(self.sizing, position), awaits_revision=position.step > 0
            )
            self._ledger = self._context.fork_actor(
                self._ledger_record, LEDGER, self._on_message, rules, self.portion
            )
            self._ledger.tell(PoolResized(self.workers))
            self._context.notify()
        return self._ledger

    def resize(self, workers: int) -> None:
        """Parks or wakes workers, and starts more if there are too few."""
        self.workers = workers
        if self._ledger:
            self._ledger.tell(PoolResized(workers))
        for number in range(max(workers, len(self._worker_tasks))):
            record = self._context.record("loader", number)
            record.parked = number >= workers
            if number == len(self._worker_tasks):
                task = self._context.spawner.background(self._keep_worker(record, number))
                self._worker_tasks.append(task)
            elif self._ledger and record.name in self._ledger_ids:
                self._ledger.tell(Parked(self._ledger_ids[record.name], record.parked))

    def working_pids(self) -> list[int]:
        """Returns the unparked workers' process IDs, or none unless all of them are at work."""
        records = [self._context.record("loader", number) for number in range(self.workers)]
        children = [record.running for record in records if record.name in self._ledger_ids]
        pids = [child.pid for child in children if child and child.pid]
        return pids if len(pids) == self.workers else []

    async def view(self, timeout_s: float = 1.0) -> View | None:
        """Returns the ledger's view of the slots, or None if no ledger answers in time."""
        try:
            return await self._ledger.ask(Inspect(), timeout_s) if self._ledger else None
        except ActorError:
            return None

    async def close(self, grace_s: float = 0.0) -> None:
        """Stops the workers and the ledger, and returns when nothing can write to a slot."""
        for task in self._worker_tasks:
            task.cancel()
        workers = [record for record in self._context.records.values() if record.role == "loader"]
        records = (*reversed(workers), self._ledger_record)
        children = [record.running for record in records if record.running]
        self._worker_tasks = []
        self._ledger = None
        self._ledger_ids.clear()
        self._revisions.clear()
        self._with_datasets.clear()
        self._context.feeding.replaying.clear()
        try:
            await asyncio.gather(*(child.stop(grace_s) for child in children))
        finally:
            for child in children:
                child.kill()

    async def _load_first_sample(self, plan: Plan, position: Position) -> SampleMeasured | None:
        """Loads the next training sample, or an evaluation sample if no step is left."""
        if plan.schedule.is_last(attrs.evolve(position, stopping=False)):
            sets = plan.lengths.sets
            return await self._load_one_of(next(iter(sets)), [0]) if sets else None
        if plan.kind is SourceKind.STREAMED:
            # Worker 0 will go on reading the first lane, so it must be the one to begin it.
            record = self._context.record("loader", 0)
            await self._context.until(lambda: record.running in self._with_datasets or self.trouble)
            return await self._load_one_of(TRAINING, list(plan.own_lanes[:2]))
        place = plan.portion.places.end(position.step)
        candidates = [plan.portion.id_at(place), plan.portion.id_at(place + 1)]
        return await self._load_one_of(TRAINING, candidates)

    async def _load_one_of(self, source: str, candidates: list[int]) -> SampleMeasured | None:
        """Measures the first of these samples that loads. For a stream they are lane numbers."""
        for candidate in candidates:
            await self._context.until(lambda: self._with_datasets or self.trouble)
            if not self._with_datasets:
                break
            question = MeasureSample(source, candidate, shared_memory("first"), self.cursor)
            worker = min(self._with_datasets, key=lambda child: child.name)
            try:
                primed: SampleMeasured | Refusal | None = await worker.ask(question)
            except ActorError as error:  # The ledger will meet this sample too, and deal with it.
                if isinstance(error, ActorDied):
                    self._with_datasets.discard(worker)
                continue
            if isinstance(primed, Refusal):
                raise Refused(primed)
            if primed:
                is_kept = os.fstat(question.memory.fileno()).st_size > 0
                self._first_sample = question if is_kept else None
                self._measurer = worker
                return primed
        return None

    async def _keep_worker(self, record: ActorRecord, number: int) -> None:
        """Keeps one worker alive. If it keeps failing, that becomes the pipeline's `trouble`."""
        policy = RestartPolicy(
            pause_s=lambda failures: backoff_s(failures, 0.1), max_restarts=_MAX_WORKER_RESTARTS
        )
        try:
            await keep_alive(functools.partial(self._run_incarnation, record, number), policy)
        except Refused as error:
            self._on_message(refusal_from(error))

    async def _run_incarnation(self, record: ActorRecord, number: int) -> Died | Excused:
        try:
            refusal = await self._run_worker(record, number)
        except JobError as error:
            refusal = Refusal(str(error))
        # If the first build of the datasets raised, the error is the job's own, and a second try
        # would only hide it.
        is_jobs_error = self.lengths is None and record.running is not None
        if record.running:
            await record.running.stop(0)
        if refusal is None:
            return Excused()
        if is_jobs_error:
            raise Refused(refusal)
        return Died(Refused(refusal))

    async def _run_worker(self, record: ActorRecord, number: int) -> Refusal | None:
        """Runs one worker process. Returns a `Refusal` if its end counts against the budget.

        A death inside a load does not count, since the ledger charges it to the sample. Nor does
        a kill from outside, or a crash after a long life.
        """
        context, job = self._context, self.job
        revision = self._revisions.get(record.name, ORIGINAL)

        def on_message(message: object) -> object:
            if isinstance(message, Outdated):
                self._revisions[record.name] = message.revision
                record.retire(context.spawner)
            return self._on_message(message)

        child = await context.templates.fork(job, record.name, WORKER, on_message, job.code)
        record.add_incarnation(child)
        child.hang_limits = self._timeouts
        child.exited.add_done_callback(context.notify)
        lengths = await ask_for_lengths(context, child, revision)
        if isinstance(lengths, Refusal):
            if not child.alive and self.lengths:
                self._on_worker_lost(record, await child.wait())
            return lengths
        if not revision.key:
            if self.lengths not in (None, lengths):
                return Refusal(
                    f"the datasets differ between workers: {lengths}, and {self.lengths}"
                )
            self.lengths = lengths
        self._with_datasets.add(child)
        context.notify()
        # In a new run the set-up may yet set a seed, which would change every sample.
        await context.until(
            lambda: (self._ledger and context.templates.conventions.is_settled) or not child.alive
        )
        if self._ledger and self.lengths and child.alive:
            self._connect(child, record, number, self._ledger, self.lengths)
        connected_at_s = time.monotonic()
        exit = await child.wait()
        self._with_datasets.discard(child)
        self._on_worker_lost(record, exit)
        has_crashed = exit.kind in (Ending.RAISED, Ending.CRASHED, Ending.EXITED)
        is_soon = time.monotonic() - connected_at_s < _HEALTHY_S
        if has_crashed and is_soon and exit.beat.clock not in LOADING:
            return Refusal(f"{record.name} failed: {exit.cause}", exit.detail)
        return None

    def _connect(
        self, worker: Child, record: ActorRecord, number: int, ledger: Child, lengths: Lengths
    ) -> None:
        """Gives a worker the slots, and a pipe on which the ledger tells it what to load."""
        ledger_id = self._ledger_ids[record.name] = next(self._next_ledger_id)
        near, far = pipe()
        conventions = self._context.templates.conventions
        worker.tell(
            StartLoading(
                ledger_id,
                self.ring,
                near,
                None if record.name in self._revisions else self._first_sample,
                self.portion,
                self.cursor,
                conventions,
                lengths,
            )
        )
        ledger.tell(AddWorker(ledger_id, number, far))
        ledger.tell(Parked(ledger_id, record.parked))

    def _on_worker_lost(self, record: ActorRecord, exit: Exit) -> None:
        """Tells the ledger and the user of a death, and of the sample that was being loaded."""
        feeding, journal, beat = self._context.feeding, self._context.journal, exit.beat
        blamed = None
        if beat.clock in LOADING:
            # A loading worker's heartbeat has the sample's ID and index, and its lane plus one.
            lane = beat.phase - 1 if beat.phase else None
            blamed = BadSample(TRAINING, beat.item, beat.detail, exit.cause, exit.detail, lane)
            if lane is not None:
                feeding.replaying.pop(lane, None)
        if exit.kind is Ending.HUNG:
            self._timeouts.on_hang(beat.clock)
        ledger_id = self._ledger_ids.pop(record.name, None)
        if self._ledger and ledger_id is not None:
            self._ledger.tell(WorkerLost(ledger_id, blamed))
        if record.is_retiring:
            return
        where = f" on {blamed.describe(feeding.kind)}" if blamed else ""
        message = f"{record.name} failed{where}: {exit.cause}; restarting it"
        journal.note(record.name, f"{message}\n{exit.detail}")
        journal.say(
            "worker_restarted",
            message,
            "yellow",
            actor=record.name,
            cause=exit.cause,
            detail=exit.detail,
        )

    def _on_message(self, message: object) -> object:
        """Handles a message from the ledger or a worker, and returns the answer if it is an ask."""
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
                self.trouble = self.trouble or Failure("loader", reason, detail, FailureKind.DATA)
        self.on_trouble()
        self._context.notify()
        return None
