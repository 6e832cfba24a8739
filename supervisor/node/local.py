"""This host's node, which owns its code, its data pipeline, its consumers and its snapshots.

The node carries out orders and reports what happens, and decides nothing. On host 0 the orders come
from the executor, and on any other host through the store. `_carry_out` is the list of them all.
"""

import asyncio
import contextlib
import inspect
import os
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Coroutine
from typing import Any

import attrs

from tenure.actors.checkpoint_io.protocol import Task
from tenure.actors.coordinator.protocol import Agreed, HaltAsked, Snapshotted
from tenure.actors.runtime.descriptors import Descriptor, shared_memory
from tenure.data.lengths import NO_DATA
from tenure.files.records import FileRecords
from tenure.files.replaying import hide_later_files
from tenure.files.undo import remove_scratch, rewind_files, undo_lost_steps
from tenure.job.schedule import FAR, Position
from tenure.loop.protocol import AttemptSpec, StepsExpected
from tenure.state import store
from tenure.supervisor.continuation import record_for
from tenure.supervisor.launch import Launch, start_afresh
from tenure.supervisor.limits import LIMITS
from tenure.supervisor.node.checkpoint_io import run_checkpoint_task
from tenure.supervisor.node.checkpoints import Checkpoints
from tenure.supervisor.node.context import Context
from tenure.supervisor.node.costs import Costs
from tenure.supervisor.node.freeing import in_a_thread
from tenure.supervisor.node.generations import Generations
from tenure.supervisor.node.memory_budget import MemoryBudget
from tenure.supervisor.node.memory_report import MemoryReport
from tenure.supervisor.node.past import Recorder
from tenure.supervisor.node.pipelines import DataPipelines
from tenure.supervisor.node.profile import localised, profile, with_checkpoints
from tenure.supervisor.node.protocol import (
    AdoptSnapshot,
    Align,
    CheckpointLoaded,
    HostProfile,
    ImportGeneration,
    JoinRun,
    LoadCheckpoint,
    LoadShards,
    Network,
    Pin,
    Prepare,
    Prepared,
    SetAside,
    StartRanks,
    StoreShards,
)
from tenure.supervisor.node.rank_group import HostData, HostResources, RankGroup
from tenure.supervisor.node.retrying import unless_abandoned
from tenure.supervisor.node.run_record import RunRecord
from tenure.supervisor.node.snapshots import Snapshot, Snapshots
from tenure.supervisor.node.standby_pool import StandbyPool
from tenure.supervisor.plan import Plan, check_summary, make_plan
from tenure.supervisor.policy.commands import (
    AskHalt,
    AskSnapshot,
    CollectStacks,
    DismissStandbys,
    EndRanks,
    KeepGeneration,
    Log,
    Note,
    Print,
    RecordOutcome,
    RenewLimits,
    Save,
    Say,
    UndoEarlyStop,
    WarmStandbys,
    Warn,
)
from tenure.supervisor.policy.events import (
    AttemptEvent,
    Progressed,
    RankEntered,
    Saved,
    SaveFailed,
    ShardsTaken,
    SnapshotTaken,
    StandbyEvent,
    StandbyLoss,
    StandbysLost,
)
from tenure.supervisor.policy.generation import Generation
from tenure.supervisor.policy.timeouts import Timeouts
from tenure.supervisor.records.progress import ProgressRecord
from tenure.supervisor.records.provenance import Provenance
from tenure.supervisor.records.retention import read_retention

_NCCL_FILES_EVERY_S = 2.0
# Under a `step_timeout`, a wait counts as slow after this many of them, but not before this time.
_SLOW_STEPS, _LEAST_SLOW_S = 5, 10.0


class LocalNode:
    """Everything that a run has on one host.

    It is first *loaded*, which imports the job and builds the datasets. It has *begun* once the
    leader has told it where the run stands, and only then does it have slots and write records.
    """

    generations: Generations
    timeouts: Timeouts

    def __init__(
        self,
        context: Context,
        launch: Launch,
        network: Network,
        report: Callable[[AttemptEvent | StandbyEvent], None],
    ) -> None:
        folder, journal = context.folder, context.journal
        self.context = context
        self.launch = launch
        self.is_loaded = self.has_begun = False
        self.rank_group: RankGroup | None = None
        self.pipelines: DataPipelines | None = None
        """It stays None for a script, which loads its own data."""
        self.snapshots = Snapshots(sweeps_in_background=True)
        self.checkpoints = Checkpoints(folder, journal, self.snapshots, self._run_checkpoint_task)
        self.progress = ProgressRecord(folder, journal)
        self.costs = Costs(folder, journal)
        self.standbys = StandbyPool(context, network, report)
        self._record = RunRecord(context, launch, self.checkpoints)
        self._recorder = Recorder(folder)
        self._memory_report = MemoryReport(journal)
        self._network = network
        self._report = report
        self._losses = shared_memory("losses")
        self._batches: defaultdict[int, Descriptor] = defaultdict(lambda: shared_memory("batches"))
        self._dtensor_shapes: dict[int, bytes] = {}
        self._preparing: asyncio.Future[HostResources] | None = None
        self._resources: HostResources | None = None
        """What the next attempt is to work with, between `Prepare` and `StartRanks`."""
        self._pins: dict[int, contextlib.ExitStack] = {}
        self._changing_slots = asyncio.Lock()

    @property
    def identity(self) -> dict[str, Any]:
        """The contents of `run.json`."""
        return self._record.identity

    @property
    def plan(self) -> Plan:
        """The plan of the adopted generation."""
        return self.generations.adopted.plan

    @property
    def position(self) -> Position:
        return (self.rank_group or self.snapshots).position

    @property
    def batch_bytes(self) -> int:
        """The memory in the slots of a script's loaders. Their files are sparse."""
        return sum(os.fstat(each.fileno()).st_blocks * 512 for each in self._batches.values())

    @property
    def step(self) -> int:
        return self.position.step

    @property
    def workers(self) -> int | None:
        """How many workers load the samples. It is None for a script."""
        return self.pipelines.current.workers if self.pipelines else None

    @property
    def _file_records(self) -> FileRecords:
        run_key = self.generations.adopted.job.code.files.run_key
        return FileRecords(str(self.context.folder.path), run_key)

    def tell(self, order: object) -> None:
        if inspect.iscoroutine(work := self._carry_out(order)):
            self.context.spawner.background(work)

    def ask(self, order: object) -> "asyncio.Future[Any]":
        work = self._carry_out(order)
        return asyncio.ensure_future(work if inspect.iscoroutine(work) else asyncio.sleep(0))

    def on_tick(self) -> None:
        """Does the chores that go by the clock."""
        rank_group, now_s = self.rank_group, time.monotonic()
        metered = rank_group.members[0].metered if rank_group and rank_group.members else None
        self.progress.throughput.sample(now_s, metered.seconds if metered else {})
        self.progress.metrics.flush()
        self._recorder.note(self.generations.adopted)
        if self.pipelines:
            if durable := self.snapshots.durable:  # No restart can need a stream from before this.
                self.pipelines.current.cursor = durable.position.cursor
                self.checkpoints.bookmarks.forget_before(durable.position.cursor)
            is_training = rank_group and rank_group.entered
            self.pipelines.adapt(now_s, self.plan, metered if is_training else None)
        if rank_group:
            rank_group.note_nccl_files(_NCCL_FILES_EVERY_S)
            rank_group.watch_for_stalls()
        self.standbys.on_tick()

    async def close(self) -> None:
        self.standbys.dismiss()
        if coordinator := self.context.record("coordinator").running:
            await coordinator.stop(1)
        if self.is_loaded:
            if self.pipelines:
                self.pipelines.collators.close()
                await self.pipelines.current.close(grace_s=0.2)
            remove_scratch(self._file_records, of_the_living=True)

    def _carry_out(self, order: object) -> Coroutine[Any, Any, Any] | None:
        """Does at once what needs no wait, and returns the rest of the work, if there is any.

        The first part is what makes orders take effect in the order in which they were given.
        """
        match order:
            case Say() | Print() | Log():
                self._on_said(order)
            case Note(event, message, fields):
                self.context.journal.record(event, message, **fields)
            case Warn(message, fields):
                self.context.journal.warn(message, **fields)
            case Align(record):
                return self._align(record)
            case ImportGeneration():
                return self._profile_of(self._stage(order))
            case LoadCheckpoint():
                return self._load_checkpoint()
            case JoinRun():
                return self._begin(order)
            case KeepGeneration(generation):
                self._keep(generation)
            case Prepare(spec):
                self._preparing = asyncio.ensure_future(self._prepare(spec))
                return self._prepared(self._preparing)
            case StartRanks():
                self._start_ranks(order)
            case AskHalt(attempt) if rank_group := self._rank_group_of(attempt):
                rank_group.coordinator.tell(HaltAsked(attempt))
            case AskSnapshot(attempt) if rank_group := self._rank_group_of(attempt):
                rank_group.ask_for_snapshot()
            case CollectStacks(attempt, clock) if rank_group := self._rank_group_of(attempt):
                return rank_group.collect_stacks(clock)
            case RenewLimits(attempt) if rank_group := self._rank_group_of(attempt):
                rank_group.renew_limits()
            case EndRanks():
                return self._end_ranks(order)
            case RecordOutcome():
                self._conclude(order)
            case WarmStandbys():
                self._warm_standbys(order)
            case DismissStandbys(key):
                self.standbys.dismiss(key)
            case AdoptSnapshot():
                self._adopt_snapshot(order)
            case Pin():
                self._pin(order)
            case Save():
                return self._save(order)
            case StoreShards() | LoadShards():
                return self.checkpoints.serve(order)
            case SetAside():
                return self._set_aside(order)
            case UndoEarlyStop():
                self.checkpoints.go_on()
        return None

    def _on_said(self, order: Say | Print | Log) -> None:
        self.progress.carry_out(order)
        if isinstance(order, Say) and order.event == "recovered" and self.rank_group:
            self.rank_group.recovery_s = order.fields["seconds"]
            self.rank_group.recovery_parts = order.fields["parts"]

    # Joining the run

    async def load(self) -> None:
        """Imports the job and builds its datasets. Bad input raises `JobError`."""
        folder, journal = self.context.folder, self.context.journal
        launch = self.launch
        self._record.identity = folder.identity()  # A mirror may have filled the folder.
        if not launch.fresh:
            read_retention(folder)  # A mistake in it must not wait for the import.
        await self._load(record_for(launch, folder))
        if launch.fresh:  # Only now is it known that there is a job to put in the old run's place.
            self.launch = start_afresh(launch, folder, journal)
            self.costs = Costs(folder, journal)
            self._record.identity = folder.identity()
        self._update_record()
        self.is_loaded = True
        self.context.notify()

    async def _load(self, record: dict[str, Any] | None) -> None:
        """Makes the first generation and its data pipeline, for the run with this `run.json`."""
        context, cluster = self.context, self.launch.cluster
        job, summary = await self._record.import_job(self.launch, record)
        check_summary(summary, job.description.gpus, cluster.nodes)
        if step_s := summary.policy.step_timeout:
            context.waits.slow_s = min(LIMITS.slow_s, max(_SLOW_STEPS * step_s, _LEAST_SLOW_S))
        self.timeouts, lengths = Timeouts(summary.policy), NO_DATA
        if not summary.is_script:
            bookmarks = self.checkpoints.bookmarks
            self.pipelines = DataPipelines(context, job, summary, self.timeouts, bookmarks)
            lengths = await self.pipelines.current.begin()
        plan = make_plan(summary, lengths, job.description.gpus, cluster.nodes, cluster.node)
        first = Generation(id=uuid.uuid4().hex, number=1, plan=plan, job=job, data_job=job)
        self.generations = Generations(context, first)

    async def _align(self, record: dict[str, Any]) -> None:
        if self.has_begun:
            return
        if not self._record.switch_to(self.launch, record, self.generations.adopted):
            if self.pipelines:
                await self.pipelines.current.close()
            self.context.templates.retire(keep=set())
            self.context.forget_records("loader")
            await self._load(record)
        self._update_record()

    async def _load_checkpoint(self) -> CheckpointLoaded:
        for step, path in self.context.folder.reachable_checkpoints()[:1]:
            if store.is_sharded(path):
                return CheckpointLoaded(str(path), {"step": step}, is_folder=True)
        launch = attrs.evolve(self.launch, source=None)
        found = await self.checkpoints.resume(launch, self.plan, self.identity)
        if found is None or self.snapshots.current is None:
            return CheckpointLoaded()
        return CheckpointLoaded(str(found.path), found.block, self.snapshots.current.size_bytes)

    async def _begin(self, order: JoinRun) -> None:
        folder = self.context.folder
        async with self._changing_slots:
            self._keep(order.generation)
            if self.has_begun:
                # This host had only lost touch, and may have missed the end of a save.
                for number in list(self._pins):
                    self._pin(Pin(number))
                return
            if order.at_start and self.launch.fresh:
                folder.disown_relatives()
            known = folder.recorded().get("rewinds", ())
            if missed := order.identity.get("rewinds", [])[len(known) :]:  # It was away for those.
                folder.set_aside_after(min(missed), len(known) + 1)
                await self._rewind_files(min(missed), len(known) + 1)
            self._record.identity = order.identity
            self.checkpoints.begin(self.plan.summary.policy)
            self.checkpoints.bookmarks.add(order.bookmarks)
            if self.pipelines:
                await self.pipelines.current.size(self.plan, order.start or Position())
            await in_a_thread(lambda: self.progress.metrics.open(order.start))
            folder.write_record(self.identity)
            self.checkpoints.set_torn_aside()
            Provenance(folder).protect()
            self._file_records.make_current(self.identity["id"])
            self._recorder.note(self.generations.adopted)
            self.has_begun = True
            job = self.generations.adopted.job
            self.progress.begin(self.plan, job.code.path, job.description.summary)
            if order.at_start:
                self._record.announce_remembered(job.description.summary)
            self.context.notify()

    def _settle_seeds(self, training_seed: int | None) -> None:
        """Fixes the run's last seed after its first set-up, which lets the workers begin."""
        conventions = self.context.templates.conventions
        if not conventions.is_settled:
            self._record.settle(training_seed)
            # The first sample was drawn under the seed of the build.
            if self.pipelines and training_seed != conventions.build_seed:
                self.pipelines.current.forget_first_sample()
            self._update_record()
            self.context.notify()

    def _update_record(self) -> None:
        self._record.update(self.generations.adopted, self.has_begun)

    # Generations

    def _stage(self, order: ImportGeneration) -> "asyncio.Future[Generation]":
        asked = order.asked and localised(order.asked, self.launch)
        slots = self.pipelines.current.sizing.slots if self.has_begun and self.pipelines else 0
        return self.generations.stage(attrs.evolve(order, asked=asked), slots)

    async def _profile_of(self, importing: "asyncio.Future[Generation]") -> HostProfile:
        found = profile(await unless_abandoned(importing))
        return with_checkpoints(found, self.context.folder, self.launch.fresh)

    def _keep(self, generation_id: str) -> None:
        """Ends any trial: its snapshots and metrics stay if it is the generation that is kept."""
        generations = self.generations
        was_on_trial, is_adopted = generations.is_on_trial, generations.current.id == generation_id
        generations.keep(generation_id)
        if was_on_trial:
            if is_adopted:
                self.snapshots.confirm()
            else:
                self.snapshots.revert()
            self.progress.end_trial(is_adopted)
        if self.pipelines:
            self.pipelines.on_kept(self.plan.summary, is_adopted)
        if self.has_begun:
            self.checkpoints.follow(self.plan.summary.policy)
            self._recorder.note(generations.adopted)
            self._update_record()

    # Attempts

    def _rank_group_of(self, attempt: int | None) -> RankGroup | None:
        return self.rank_group if self.rank_group and self.rank_group.number == attempt else None

    def _take_files_back(self, spec: AttemptSpec) -> None:
        """Has an attempt find the user's files as they were where it starts."""
        records, start = self._file_records, spec.start.order
        if spec.until:  # A rewind's replay changes none of them.
            fork = self.generations.adopted.job.code.files.fork
            with self.context.folder.writing():
                hide_later_files(records, fork, start, str(records.replay_scratch))
        else:
            undo_lost_steps(records, start)

    async def _prepare(self, spec: AttemptSpec) -> HostResources:
        """Switches to the attempt's generation, and returns what its ranks are to work with."""
        async with self._changing_slots:
            await self.context.until(lambda: self.rank_group is None)
            self.generations.switch(spec.generation, spec.microbatch, spec.asked_ranks)
            self.timeouts.policy = self.generations.current.plan.summary.policy
            if spec.asked_ranks:
                self._update_record()
            if self.generations.is_on_trial:
                self.progress.begin_trial()
            await in_a_thread(lambda: self._take_files_back(spec))
            if not spec.has_snapshot:
                self.snapshots.clear()
            return HostResources(
                data=await self._prepare_data(self.pipelines, spec) if self.pipelines else None,
                snapshots=self.snapshots,
                standbys=self.standbys,
                timeouts=self.timeouts,
                losses=self._losses,
                batches=self._batches,
                dtensor_shapes=self._dtensor_shapes,
                rows=self.generations.rows,
            )

    async def _prepare_data(self, pipelines: DataPipelines, spec: AttemptSpec) -> HostData:
        if spec.reloads_samples:
            pipelines.current.cursor = spec.start.cursor
        # New workers show `tenure check` a dataset that depends on its earlier calls.
        renew = spec.reloads_samples or bool(self.launch.kill_after and self.costs.ended)
        ledger = await pipelines.open(self.generations.current, spec.start, renew)
        return HostData(pipelines.current, ledger, pipelines.collators)

    async def _prepared(self, preparing: "asyncio.Future[HostResources]") -> Prepared:
        host = self._resources = await unless_abandoned(preparing)
        if self.launch.audit:  # A replay would rebuild the unkept state that the check looks for.
            return Prepared(1)
        return Prepared(host.data.pipeline.retained_steps if host.data else FAR)

    def _start_ranks(self, order: StartRanks) -> None:
        host, self._resources = self._resources, None
        if host is None or self.rank_group:  # The attempt was ended before this order came.
            return
        spec, generation = order.spec, self.generations.current
        assignment = attrs.evolve(
            generation.plan.assignment(self.context.folder.path, self.identity, spec),
            retained_steps=order.retained_steps,
            ahead_steps=FAR,
            audit=self.launch.audit,
            kill_after=tuple(n for n in self.launch.kill_after if n > spec.highest_step),
        )
        if host.data:
            sizing = host.data.pipeline.sizing
            ahead_steps = sizing.ahead // generation.plan.portion.count
            step_bytes = sizing.slot_bytes * generation.plan.portion.count
            assignment = attrs.evolve(
                assignment, ahead_steps=ahead_steps, step_bytes=step_bytes, lends=sizing.lends
            )
        self.checkpoints.skips = spec.skips
        self.progress.is_checking = spec.until is not None
        self.snapshots.begin_attempt()
        rank_group = self.rank_group = RankGroup(
            self.context, generation, assignment, host, lambda news: self._hear(rank_group, news)
        )
        self.snapshots.on_unpinned = rank_group.offer_spares
        rank_group.start(self._network)

    def _hear(
        self, rank_group: RankGroup, news: AttemptEvent | Agreed | Snapshotted | StepsExpected
    ) -> None:
        """Updates this host's records with news of its ranks, and passes the news on."""
        match news:
            case Agreed():
                self.progress.on_agreed(news)
                self.checkpoints.on_agreed(news)
                self._report(Progressed(rank_group.number, news.position, news.evaluation))
            case Snapshotted():
                self._on_snapshot_written(rank_group, news)
            case StepsExpected(total):
                self.progress.expected_steps = total
            case RankEntered():
                self._settle_seeds(news.entered.training_seed)
                if rank_group.entered:
                    self.progress.on_entered()
                self._report(news)
            case _:
                self._report(news)

    async def _end_ranks(self, order: EndRanks) -> None:
        self._resources = None
        if self._preparing and self._preparing.cancel():
            await asyncio.wait([self._preparing])
        if rank_group := self._rank_group_of(order.attempt):
            await rank_group.end(order.returned)

    def _conclude(self, order: RecordOutcome) -> None:
        if rank_group := self._rank_group_of(order.attempt):
            self.rank_group = None
            self.costs.close(rank_group, order)
            self.context.notify()
        self.progress.on_concluded(order.failure)

    def _warm_standbys(self, order: WarmStandbys) -> None:
        if self.rank_group is None or order.generation not in self.generations:
            cause = "the attempt has ended"
            return self._report(StandbysLost(order.key, StandbyLoss.TOO_LATE, cause))
        snapshot = self.snapshots.current
        snapshot_bytes = snapshot.changing_bytes if snapshot else 0
        budget = MemoryBudget(self.rank_group.members, snapshot_bytes)
        self.standbys.warm(order, self.generations[order.generation], self.identity, budget)

    # Snapshots and checkpoints

    def _on_snapshot_written(self, rank_group: RankGroup, news: Snapshotted) -> None:
        """Notes one rank's shard. The last of this host's makes the snapshot pending."""
        position, assignment = news.position, rank_group.assignment
        collected = self.snapshots.collect(news, assignment.own_ranks if news.shards else [0])
        if collected is None:
            return
        if collected.is_torn:
            return rank_group.on_torn(position)
        shards = collected.shards
        key = f"{rank_group.number}/{position.step}/{position.evaluated}"
        self.snapshots.pending = Snapshot(shards, position, assignment.facts, news.shards, key)
        if news.shards and self.plan.nodes > 1:  # The leader says when every shard is safe.
            self._report(ShardsTaken(rank_group.number, key))
        else:
            self._adopt_snapshot(AdoptSnapshot(key, rank_group.number))

    def _adopt_snapshot(self, order: AdoptSnapshot) -> None:
        if (snapshot := self.snapshots.pending) is None or snapshot.key != order.key:
            return
        is_of_a_trial = order.attempt is not None and self.generations.is_on_trial
        self.snapshots.adopt(snapshot, is_durable=not is_of_a_trial)
        if rank_group := self._rank_group_of(order.attempt):
            step = snapshot.position.step
            self._memory_report.note(snapshot)
            rank_group.forget_rows(snapshot.position)
            self.progress.throughput.on_snapshot(step)
            if self.plan.node:
                rank_group.owe_spares(order.sending_s)
            else:
                is_best = self.checkpoints.is_best(step, self.progress.metrics.at(step))
                self._report(SnapshotTaken(rank_group.number, snapshot.position, is_best))

    def _pin(self, order: Pin) -> None:
        self._pins.pop(order.number, contextlib.ExitStack()).close()
        if order.key:
            pin = self._pins[order.number] = contextlib.ExitStack()
            pin.enter_context(self.snapshots.pinned(self.snapshots.find(order.key)))

    def _save(self, order: Save) -> Coroutine[Any, Any, Saved | SaveFailed]:
        self.progress.metrics.flush()
        durable = self.snapshots.durable  # The run's last snapshot may never have reached us.
        is_final = durable is not None and self.plan.schedule.is_final(durable.position)
        if self.plan.summary.is_script:  # Its ranks go on only once every host has the snapshot.
            is_final = True
        self.checkpoints.code = self.generations.adopted.id
        logged = self.progress.metrics.at(durable.position.step if durable else 0)
        order = attrs.evolve(order, completed=order.completed and is_final)
        return self.checkpoints.save(order, logged)

    async def _run_checkpoint_task(self, message: Task) -> Any:
        return await run_checkpoint_task(self.context, self.generations.adopted.job, message)

    async def _rewind_files(self, step: int, rewind: int) -> None:
        aside = self.context.folder.rewound(rewind)
        await in_a_thread(lambda: rewind_files(self._file_records, step, aside))

    async def _set_aside(self, order: SetAside) -> None:
        """Moves away the checkpoints, files and metrics that came after a rewind's step."""
        folder, rewinds = self.context.folder, order.identity["rewinds"]
        step = rewinds[-1]
        await self.checkpoints.go_back(step, len(rewinds))
        await self._rewind_files(step, len(rewinds))
        self.progress.metrics.flush()
        metrics = await in_a_thread(lambda: self.progress.metrics.rewound(step))
        self.progress.go_back(step, metrics)
        self.checkpoints.skips, self._losses = order.skips, shared_memory("losses")
        self._record.identity = order.identity
        folder.write_record(self.identity)  # This comes last, since trackers and mirrors go by it.
