"""This module defines the consumer, the actor that runs the job's `train` for one rank."""

import atexit
import contextlib
import os
import sys
import time
from collections.abc import Callable
from typing import NoReturn

import attrs
import torch

from tenure.actors.consumer.allowance import AllocatorLimit
from tenure.actors.consumer.batches import LedgerBatches
from tenure.actors.consumer.commits import CoordinatorChannel, SetUpRecord
from tenure.actors.consumer.compiled_shapes import follow_record
from tenure.actors.consumer.confinement import Confinement
from tenure.actors.consumer.dtensor_shapes import DTensorShapes
from tenure.actors.consumer.failure import describe
from tenure.actors.consumer.feed import Feed
from tenure.actors.consumer.holdings import any_is_exclusive
from tenure.actors.consumer.protocol import (
    CONSUMER,
    Failed,
    FirstStepTaken,
    RankSpec,
    Recompiled,
    Returned,
    SampleSupply,
    StandbySpec,
    StartAgain,
)
from tenure.actors.consumer.speculation import Speculation
from tenure.actors.consumer.standby import StandbyTakeover, standby_loop
from tenure.actors.consumer.warmup_batch import small_ring
from tenure.actors.coordinator.protocol import Sums
from tenure.actors.ledger.protocol import LEDGER
from tenure.actors.phases import Phase
from tenure.actors.runtime.actor import Actor, Quit
from tenure.actors.runtime.descriptors import open_descriptors, shared_memory
from tenure.actors.runtime.startup import flush_output
from tenure.actors.template.actor import Threads, import_job
from tenure.actors.template.code import Code, importer
from tenure.actors.template.protocol import Imported, Libraries
from tenure.data.slots.memory import keep_freed_pages
from tenure.data.slots.ring import Ring
from tenure.files.guard import user_files
from tenure.files.open_files import open_files
from tenure.job.declaration import Job
from tenure.job.errors import JobError
from tenure.loop.context import RankContext
from tenure.loop.group import Group
from tenure.loop.interfaces import BatchSource, CommitChannel, Leave
from tenure.loop.loop import Loop
from tenure.loop.run import call_train
from tenure.state.shards import Shards


class RankActor(Actor):
    """Trains one rank once, and tells the supervisor whether that has returned or failed.

    One that is started with a `RankSpec` joins the run at once. One that is started with a
    `StandbySpec` is a standby, and joins when its `RankSpec` arrives.
    """

    accepts = CONSUMER.accepts

    def __init__(self, spec: RankSpec | StandbySpec) -> None:
        self._spec = spec
        self._channel: CoordinatorChannel | None = None
        """It is None until the consumer has joined the run."""
        self._outcome: Returned | Failed | StartAgain | None = None
        self._gpu_limit = AllocatorLimit(
            spec.gpu_allowance if isinstance(spec, StandbySpec) else None
        )
        self._shapes = DTensorShapes()
        self._shapes.install()
        self._is_confined = isinstance(spec, StandbySpec) and spec.is_confined
        self._confinement = Confinement(self._end_standby)
        # Such a standby runs the consumers' code, and could only put an older record over theirs.
        follow_record(lambda: not self._is_confined, self._report_compiling)
        keep_freed_pages()

    def _train(self, code: Code) -> Sums:
        """Runs the user's code to its end, and returns what that has logged after its loop."""
        raise NotImplementedError

    def _serve(self) -> None:
        atexit.register(self._leave_files)  # It runs after the job's own exit handlers.
        try:
            logged = self._train(self._guard_files())
        except Leave:
            return
        except BaseException as error:
            return self._conclude(error)
        self._conclude(Returned(logged))

    def _conclude(self, ending: Returned | StartAgain | BaseException) -> None:
        """Sends the consumer's last message, and waits until the process may exit."""
        phase = Phase(self._mailbox.heartbeat.phase)
        self._outcome = describe(ending, phase) if isinstance(ending, BaseException) else ending
        flush_output()
        open_files.flush()
        if self._channel:
            with contextlib.suppress(RuntimeError):  # After a CUDA error the GPU cannot be asked.
                self._channel.meter.send()
        self._mailbox.parent.tell(self._outcome)
        self._linger()

    def _report_imports(self) -> None:
        """Has the supervisor record each of the user's modules that is imported from now on."""
        importer.on_new = lambda source: self._mailbox.parent.tell(Imported(source))

    def _report_compiling(self) -> None:
        if self._channel:
            self._channel.report(Recompiled())

    def _end_standby(self, reason: str) -> NoReturn:
        """Ends a confined standby where it stands, without the job's handlers of any kind."""
        self._mailbox.parent.tell(describe(JobError(reason), Phase.SETUP))
        os._exit(1)

    def _begin_set_up(
        self, imported: Callable[[], tuple[Libraries, ...]], process_group_s: float
    ) -> SetUpRecord:
        """Starts the record of the user's set-up. Our own process group must have been formed."""
        ours = open_descriptors()

        def findings() -> FirstStepTaken:
            holds_exclusively = any_is_exclusive(open_descriptors() - ours)
            return FirstStepTaken(imported(), self._shapes.packed(), holds_exclusively)

        return SetUpRecord(findings, process_group_s)

    def _guard_files(self) -> Code:
        """Decides where this process's writes go, and returns the code that it is to run."""
        code, assignment = self._spec.code, self._spec.assignment
        code = attrs.evolve(code, files=code.files.moved_to(assignment.directory))
        user_files.follow(code.files)
        if isinstance(self._spec, StandbySpec):
            user_files.stand_by()
        elif assignment.attempt.until:
            user_files.replay()
        return code

    def _leave_files(self) -> None:
        """Closes the job's files, unless it has only halted and a later incarnation goes on."""
        outcome = self._outcome
        is_complete = isinstance(outcome, Returned) or (
            isinstance(outcome, Failed) and outcome.phase is Phase.AFTER_THE_LOOP
        )
        if outcome:
            open_files.close()
        else:
            open_files.flush()
        if is_complete or outcome is None:
            user_files.close(is_complete=is_complete)

    def _linger(self) -> None:
        """Keeps the process group's connections open until the supervisor says to quit.

        If they closed, the other ranks would fail too, and one of them might be blamed.
        """
        parent = self._mailbox.parent
        while not parent.channel.ended and Quit() not in parent.unread:
            parent.unread.extend(parent.channel.receive(block=True))


class Consumer(RankActor):
    """The consumer of a job file, which calls the job's `train`."""

    def _train(self, code: Code) -> Sums:
        assignment = self._spec.assignment
        if self._is_confined:
            self._confinement.begin()
        job = import_job(code)
        self._report_imports()
        torch.set_num_threads(Threads.per_rank(assignment.threads_shared_by))
        user_files.begin_train(self._spec.rank, assignment.ranks)
        loop = self._make_loop(job)
        try:
            return call_train(loop)
        except BaseException as error:
            if loop.context.is_standing_by:
                loop.abandon_standby(error)
            raise

    def _make_loop(self, job: Job) -> Loop:
        """Forms the process group with the other ranks, and builds this rank's loop."""
        spec, heartbeat = self._spec, self._mailbox.heartbeat
        assignment = spec.assignment
        modules, started_s = frozenset(sys.modules), time.perf_counter()
        group = Group(
            rank=spec.rank,
            ranks=assignment.ranks,
            cuda=assignment.cuda,
            rendezvous=spec.rendezvous,
            heartbeat=heartbeat,
            local_rank=assignment.own_ranks.index(spec.rank),
            model_parallel=assignment.model_parallel,
        )
        process_group_s = time.perf_counter() - started_s
        set_up = self._begin_set_up(lambda: _imported_since(modules), process_group_s)
        if isinstance(spec, StandbySpec):
            return self._make_standby_loop(job, spec, group, set_up)
        context = RankContext(
            job,
            assignment,
            group,
            heartbeat,
            ring=Ring(_samples_in(spec).ring),
            snapshot=snapshot_in(spec, group),
            losses=spec.losses,
        )
        batches, channel = self._join(context, spec, set_up)
        return Loop(context, batches, channel)

    def _make_standby_loop(
        self, job: Job, spec: StandbySpec, group: Group, set_up: SetUpRecord
    ) -> Loop:
        """Builds a loop on memory of its own, which it exchanges for the run's at the takeover."""
        context = RankContext(
            job,
            spec.assignment,
            group,
            self._mailbox.heartbeat,
            ring=Ring(spec.warmup_batch.ring if spec.warmup_batch else small_ring(1)),
            snapshot=None,
            losses=shared_memory("losses"),
        )

        def join(order: RankSpec) -> tuple[BatchSource, CommitChannel]:
            self._gpu_limit.lift()
            self._confinement.lift()
            self._is_confined = False
            context.attach(
                order.assignment, snapshot=snapshot_in(order, group), losses=order.losses
            )
            context.read_from(Ring(_samples_in(order).ring))
            # The process group was formed ahead, so it has cost the recovery nothing.
            return self._join(context, order, attrs.evolve(set_up, process_group_s=0.0))

        return standby_loop(context, spec, StandbyTakeover(context, spec, self._mailbox, join))

    def _join(
        self, context: RankContext, spec: RankSpec, set_up: SetUpRecord
    ) -> tuple[LedgerBatches, CoordinatorChannel]:
        """Connects to the ledger and the coordinator, and asks for the first steps' samples."""
        samples = _samples_in(spec)
        context.rows.update(samples.rows)
        self._shapes.learn(spec.dtensor_shapes)
        ledger = self._mailbox.connect("the ledger", samples.ledger, LEDGER.accepts)
        feed = Feed(
            context.job,
            spec,
            samples.ring,
            ledger,
            context.stager,
            context.seeding.for_collate,
            lambda: context.lockstep.is_on,
            lambda collation: Speculation(context, collation, self._mailbox.parent.tell),
        )
        self._channel = CoordinatorChannel(context, spec, self._mailbox, feed, set_up)
        feed.revise(context.position, context.data.training)
        feed.advance(context.position)
        return LedgerBatches(context, feed, self._channel), self._channel


def _samples_in(spec: RankSpec) -> SampleSupply:
    if spec.samples is None:
        raise RuntimeError("a job's rank was given no slots")
    return spec.samples


def _imported_since(known: frozenset[str]) -> tuple[Libraries, ...]:
    return (Libraries(tuple(name for name in list(sys.modules) if name not in known)),)


def snapshot_in(spec: RankSpec, group: Group) -> Shards:
    return Shards(spec.snapshot, spec.shards, group)
