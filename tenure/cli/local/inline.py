"""This module implements `tenure start --inline`, which trains in the command's own process.

It is for debuggers and profilers. The run folder is kept as under a supervisor, and the same
`RunMachine` decides when to save and how the run ends. But there is one rank, and nothing restarts.
"""

import asyncio
import bdb
import contextlib
import functools
import json
import os
import sys
import time
import uuid
from collections.abc import Callable
from typing import Any, NoReturn

import attrs
import torch

from tenure.actors.consumer.failure import describe
from tenure.actors.consumer.protocol import StartAgain
from tenure.actors.coordinator.protocol import Agreed, Sums
from tenure.actors.phases import Phase
from tenure.actors.runtime.startup import flush_output
from tenure.actors.template.actor import Threads
from tenure.actors.template.code import importer
from tenure.actors.template.protocol import Description, FilesRead, Warned
from tenure.cli.local.run import LocalRun, local_checkpoints
from tenure.cli.local.script import LocalScript, known_first_loop, start_again
from tenure.data.lengths import NO_DATA
from tenure.files.guard import user_files
from tenure.files.open_files import open_files
from tenure.files.records import FileRecords
from tenure.files.undo import undo_lost_steps
from tenure.job.conventions import Conventions
from tenure.job.errors import JobError, Refused
from tenure.job.schedule import Position
from tenure.job.skips import Skips
from tenure.job.summary import JobSummary
from tenure.loop.context import Rank
from tenure.loop.interfaces import Leave
from tenure.loop.protocol import Assignment, Entered, Skipped, StepsExpected
from tenure.loop.run import call_train
from tenure.scripts import moments
from tenure.state.writer import FrozenWatch, MappedBuffer
from tenure.supervisor.continuation import Continuation, record_for
from tenure.supervisor.launch import Launch, start_afresh
from tenure.supervisor.main import open_run
from tenure.supervisor.node.gpu_claim import GpuClaim
from tenure.supervisor.node.snapshots import Snapshot, Snapshots
from tenure.supervisor.plan import Plan, make_plan
from tenure.supervisor.policy.commands import (
    BeginAttempt,
    EndRanks,
    Log,
    Print,
    RecordOutcome,
    RunState,
    Save,
    Say,
)
from tenure.supervisor.policy.events import (
    AttemptEvent,
    Event,
    Faulted,
    Progressed,
    RankEntered,
    RankHalted,
    RankReturned,
    RanksEnded,
    SnapshotTaken,
    StepSkipped,
    Ticked,
)
from tenure.supervisor.policy.facts import Options
from tenure.supervisor.policy.failure import Failure
from tenure.supervisor.policy.generation import Generation, ImportedJob
from tenure.supervisor.policy.resumption import OtherConventions, Resumption
from tenure.supervisor.policy.run import RunMachine
from tenure.supervisor.records.console import Console
from tenure.supervisor.records.feeding import DataEvents, News
from tenure.supervisor.records.folder import RunFolder, write_json
from tenure.supervisor.records.history import History, Stretch
from tenure.supervisor.records.journal import Journal
from tenure.supervisor.records.last_status import blank_status
from tenure.supervisor.records.progress import ProgressRecord
from tenure.supervisor.records.provenance import Provenance, record_of
from tenure.supervisor.rewinds import continued

_ATTEMPT = 1
_CONVENTIONS = "TENURE_CONVENTIONS"
"""The environment variable in which the command passes what it has learnt to its next process."""


def run_inline(launch: Launch) -> int:
    """Trains until the run ends, and returns the exit status.

    The job may turn out to need other seeds than it was imported under. Few modules can be imported
    twice, so the command then replaces its process, and starts again with those seeds.
    """
    environment = dict(os.environ)  # `--gpus` changes it, and must not be applied twice.
    try:
        return _run_inline(launch, json.loads(os.environ.pop(_CONVENTIONS, "{}")))
    except OtherConventions as other:
        flush_output()
        environment[_CONVENTIONS] = json.dumps(other.conventions.to_record())
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def _run_inline(launch: Launch, learnt: dict[str, Any]) -> int:
    with contextlib.closing(Console(inline=True)) as console:
        folder, journal = open_run(launch, console)
        record = record_for(launch, folder)
        if learnt:
            record = (record or {}) | learnt
        continuation = Continuation(launch, folder, record)
        journal.learn_secrets(continuation.code.args)
        code = continuation.code
        gpus = GpuClaim(launch, folder.name, journal)  # Its hold lasts as long as it does.
        gpus.take(code, 1, torch.cuda.device_count())
        local = None if code.script else LocalRun(code, journal.warn_once)
        driver = _InlineDriver(folder, journal, continuation, local)
        summary = attrs.evolve(continuation.summary(driver.declared), ranks=1, model_parallel=1)
        lengths = local.datasets.lengths if local else NO_DATA
        plan = make_plan(summary, lengths, torch.cuda.device_count())
        launch = start_afresh(launch, folder, journal) if launch.fresh else launch
        return driver.run(launch, plan)


class _InlineDriver:
    """Stands in for the supervisor, around a loop in the same thread.

    It turns the loop's reports into events for the run's machine, and carries out the machine's
    commands at once. `local` is None for a script, which cannot be imported ahead.
    """

    def __init__(
        self,
        folder: RunFolder,
        journal: Journal,
        continuation: Continuation,
        local: LocalRun | None,
    ) -> None:
        self._folder = folder
        self._journal = journal
        self._continuation = continuation
        self._local = local
        self._code = continuation.code
        self.declared = local.declared if local else JobSummary.of_script()
        self._snapshots = Snapshots()
        self._frozen = FrozenWatch()
        self._progress = ProgressRecord(folder, journal)
        self._feeding = DataEvents(journal)
        self._has_entered = False
        self._checksums: dict[str, str] = {}
        self._recorded_sources = -1
        """How many of the user's modules were imported when the code was last recorded."""
        self._checkpoints = local_checkpoints(folder, journal, self._snapshots)

    def run(self, launch: Launch, plan: Plan) -> int:
        """Continues from the newest checkpoint, if any, and trains. Returns the exit status."""
        folder, self._launch = self._folder, launch
        identity = self._identity = folder.identity()
        self._checkpoints.conventions = self._conventions()
        found = asyncio.run(self._checkpoints.resume(launch, plan, identity))
        found = found or asyncio.run(self._checkpoints.resume_origin(launch, plan, identity))
        if History.read(folder).rewind:
            raise JobError("a rewind has yet to be replayed; start the run once without --inline")
        found = found and self._checkpoints.with_edits(found, self._code)
        if found and found.completed:
            self._journal.console.say(found.describe_completion())
            return 0
        plan = self._plan = found.plan if found else plan
        self._begin_records(launch, found)
        self._start_machine(found)
        spec = attrs.evolve(self._spec, first_loop=known_first_loop())
        assignment = plan.assignment(folder.path, identity, spec)
        self._feeding.kind = plan.kind
        records = FileRecords.of(self._code.files)
        records.make_current(identity["id"])
        undo_lost_steps(records, self._spec.start.order)
        return self._conclude(self._train(assignment))

    def _conventions(self) -> Conventions:
        """Returns the run's seeds as far as they are settled. A script's are at its first step."""
        if self._local:
            return self._local.job._conventions
        known = self._code.conventions
        return (
            attrs.evolve(known, training_seed=0)
            if self._has_entered and not known.is_settled
            else known
        )

    def _conclude(self, ending: AttemptEvent) -> int:
        """Ends the run after this last news of its rank, and returns the exit status."""
        self._handle(ending)
        # The machine may wait for another rank's death to explain an error. None can come here.
        self._handle(Ticked(), later_s=60)
        return self._finish(self._launch)

    def _begin_records(self, launch: Launch, found: Resumption | None) -> None:
        """Prepares the run folder for training from the checkpoint that was found, if any."""
        folder, plan, code = self._folder, self._plan, self._code
        self._progress.metrics.open(found.position if found else None)
        self._remember()
        Provenance(folder).protect()
        self._checkpoints.set_torn_aside()
        self._progress.begin(plan, code.path, self.declared)
        if remembered := self._continuation.describe(self.declared):
            self._journal.say("remembered", remembered, "yellow")
        self._checkpoints.begin(plan.summary.policy)
        self._history = continued(History.read(folder), launch, found)
        self._checkpoints.skips = self._history.skips or Skips()

    def _start_machine(self, found: Resumption | None) -> None:
        """Makes the run's machine, whose first tick begins the only attempt."""
        plan, code = self._plan, self._code
        self._generation_id = self._checkpoints.code = uuid.uuid4().hex
        options = Options(restarts=False, skips=self._checkpoints.skips)
        description = Description(
            self.declared, module="", sources={}, files={}, spoiled="", gpus=0
        )
        imported = ImportedJob(code, description)
        first = Generation(
            id=self._generation_id, number=1, plan=plan, job=imported, data_job=imported
        )
        self._machine = RunMachine(first, found, options)
        self._began_s = time.monotonic()
        self._handle(Ticked())

    def _remember(self) -> None:
        """Records the run's settings as they were asked for, without the single rank used here."""
        conventions = self._checkpoints.conventions = self._conventions()
        code = attrs.evolve(self._continuation.code, conventions=conventions)
        summary = self._continuation.summary(self.declared)
        self._identity |= self._continuation.record(code, self.declared, summary)
        self._folder.write_record(self._identity)
        self._journal.learn_secrets((), importer.sources.values())

    def _train(self, assignment: Assignment) -> AttemptEvent:
        """Runs the user's code, and returns the event that says how it ended."""
        train: Callable[[], Sums]
        if self._local:
            bookmarks = self._checkpoints.bookmarks
            loop = self._local.loop(self._plan, assignment, self._snapshots, bookmarks, self._hear)
            self._context: Rank = loop.context
            torch.set_num_threads(Threads.per_rank(1))
            train = functools.partial(call_train, loop)
        else:
            script = LocalScript(self._code, assignment, self._snapshots, self._hear)
            self._context = script.context
            train = functools.partial(script.run, self._end_script)
        try:
            logged = train()
            open_files.flush()
            user_files.close(is_complete=True)
            return RankReturned(_ATTEMPT, 0, logged)
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            return self._fault(error)

    def _fault(self, error: BaseException) -> Faulted:
        failed = describe(error, Phase(self._context.heartbeat.phase))
        detail = "" if isinstance(error, bdb.BdbQuit) else failed.fault.traceback
        cause, kind = failed.fault.summary, failed.kind
        return Faulted(
            _ATTEMPT,
            Failure(
                "consumer-0", cause, detail, kind, 0, failed.phase, exit_status=failed.exit_status
            ),
        )

    def _end_script(self, cause: BaseException | StartAgain) -> NoReturn:
        """Ends the run and the process in the middle of a script, which is not unwound."""
        status = 2
        try:
            if isinstance(cause, StartAgain):
                start_again(cause)
            if isinstance(cause, Leave):
                moments.announce(moments.halting)
            open_files.flush()
            status = self._conclude(
                RankHalted(_ATTEMPT, 0) if isinstance(cause, Leave) else self._fault(cause)
            )
        except JobError as error:
            self._journal.console.say(str(error), error=True)
        finally:
            self._journal.console.close()
            flush_output()
            os._exit(status)

    def _hear(self, news: object) -> None:
        """Acts on a report from the loop or from the data pipeline."""
        match news:
            case Warned(text):
                self._journal.warn_once(text)
            case _ if isinstance(news, News):
                self._feeding.hear(news)
            case FilesRead(checksums):
                self._checksums = checksums
            case Skipped():
                self._handle(StepSkipped(_ATTEMPT, news))
            case StepsExpected(total):
                self._progress.expected_steps = total
            case Entered():
                self._has_entered = True
                self._remember()
                self._progress.on_entered()
                self._handle(RankEntered(_ATTEMPT, 0, news))
                if self._local and self._plan.schedule.is_final(self._context.position):
                    self._at_boundary(self._context.position)
            case Agreed(position, evaluation):
                self._note_history()
                self._progress.on_agreed(news)
                self._checkpoints.on_agreed(news)
                self._checkpoints.bookmarks.forget_before(position.cursor)
                self._progress.metrics.flush()
                self._progress.show(self._plan.schedule, position.step)
                self._handle(Progressed(_ATTEMPT, position, evaluation))
                self._at_boundary(position)

    def _note_history(self) -> None:
        """Records the job's code at the first commit, and again if it has imported more since."""
        if self._recorded_sources != len(importer.sources):
            self._recorded_sources = len(importer.sources)
            plan = self._plan
            code = attrs.evolve(self._code, sources=importer.sources)
            record = record_of(code, 1, plan.summary, plan.cuda)
            Provenance(self._folder).write(self._generation_id, record, code, self._checksums)
            start = self._context.assignment.attempt.start
            self._history.note(
                self._folder, Stretch(*start.order, self._generation_id, plan.microbatch, 1, 1)
            )

    def _at_boundary(self, position: Position) -> None:
        """Takes a snapshot if a checkpoint is due. With no restarts, no other would be of use."""
        schedule, step = self._plan.schedule, position.step
        is_best = self._checkpoints.is_best(step, self._progress.metrics.at(step))
        is_due = self._plan.summary.policy._is_checkpointed(step) or schedule.is_last(position)
        is_due |= is_best or (self._plan.summary.is_script and position.evaluated)
        is_late = time.monotonic() - self._began_s > self._machine.checkpoint_due_s
        if (is_due or is_late) and not schedule.evaluation_due(position):
            buffer = self._snapshots.take_spare()
            self._write_snapshot(MappedBuffer(buffer.memory, self._frozen))
            whole = Snapshot({0: buffer}, position, self._plan.facts(), self._context.shards)
            self._snapshots.adopt(whole)
            self._handle(SnapshotTaken(_ATTEMPT, position, is_best))
            self._handle(Ticked())

    def _write_snapshot(self, buffer: MappedBuffer) -> None:
        kept = self._context.kept
        buffer.write(state := kept.capture())
        self._context.check_shards(buffer.has_shards)
        if kept.proof.is_due(buffer.named):
            kept.proof.check(state)

    def _handle(self, event: Event, later_s: float = 0.0) -> None:
        """Gives the machine an event, as if `later_s` had passed, and carries out its commands."""
        for command in self._machine.handle(event, time.monotonic() - self._began_s + later_s):
            match command:
                case BeginAttempt(spec):
                    self._spec = spec
                case Say() | Print() | Log():
                    self._progress.carry_out(command)
                case RecordOutcome():
                    self._progress.on_concluded(command.failure)
                case EndRanks():
                    self._handle(RanksEnded(_ATTEMPT))
                case Save():
                    logged = self._progress.metrics.at(self._snapshots.position.step)
                    self._handle(asyncio.run(self._checkpoints.save(command, logged)))

    def _finish(self, launch: Launch) -> int:
        """Writes the run's last status, and returns the exit status."""
        view, step = self._machine.view(), self._machine.step
        self._progress.metrics.flush()
        self._journal.console.end_progress()
        self._journal.record(view.state, view.summary, step=step)
        status = blank_status(self._folder, launch.code.path)
        status |= {"state": view.state, "step": step, "time": time.time()}
        status["failure"] = self._journal.masker.mask(view.failure)
        status["frontier"] = self._plan.schedule.batches.end(step)
        write_json(self._folder.status, status)
        if self._machine.refusal:
            raise Refused(self._machine.refusal)
        self._journal.console.say(view.summary)
        return view.failed_status if view.state is RunState.FAILED else int(view.unsaved)
