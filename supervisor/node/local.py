"""This host's node: its code, its supply of samples, its consumers and its snapshots.

It carries out orders and reports what happens. On host 0 the orders come from the driver, and on
any other host through the store.
"""

import asyncio
import contextlib
import functools
import inspect
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import attrs

from tenure.actors.checkpoint_io.protocol import Task
from tenure.actors.coordinator.protocol import Agreed, HaltAsked, Snapshotted
from tenure.actors.runtime.child import Child
from tenure.actors.runtime.descriptors import shared_memory
from tenure.actors.template.code import Code
from tenure.job.conventions import IMPORTING_AGAIN, Conventions
from tenure.job.errors import JobError, Kind
from tenure.job.schedule import Position
from tenure.supervisor.continuation import Continuation, record_for
from tenure.supervisor.launch import Launch, as_script, identity_of, start_afresh
from tenure.supervisor.limits import LIMITS
from tenure.supervisor.node.checkpoint_io import archive
from tenure.supervisor.node.checkpoints import Checkpoints
from tenure.supervisor.node.codebook import Codebook
from tenure.supervisor.node.context import Context
from tenure.supervisor.node.costs import Costs
from tenure.supervisor.node.generations import Generation
from tenure.supervisor.node.memory_budget import MemoryBudget
from tenure.supervisor.node.past import Recorder
from tenure.supervisor.node.pipelines import DataPipelines
from tenure.supervisor.node.profile import localised, profile, with_checkpoints
from tenure.supervisor.node.protocol import (
    Adopt,
    Align,
    Begin,
    Convene,
    Dismiss,
    LoadShards,
    Network,
    Pin,
    Prepare,
    Prepared,
    Profile,
    Recall,
    Recalled,
    SetAside,
    Stage,
    StandbyNews,
    StoreShards,
    Warm,
    Watch,
)
from tenure.supervisor.node.rank_group import Provisions, RankGroup
from tenure.supervisor.node.retrying import unless_abandoned
from tenure.supervisor.node.snapshots import Snapshot, Snapshots
from tenure.supervisor.node.staging import Candidate, Deployment
from tenure.supervisor.node.standby_pool import StandbyPool
from tenure.supervisor.plan import Plan, check_outline, make_plan
from tenure.supervisor.policy.commands import (
    AskHalt,
    AskSnapshot,
    Conclude,
    Dissolve,
    GoOn,
    Keep,
    Log,
    Look,
    Print,
    Save,
    Say,
)
from tenure.supervisor.policy.events import (
    AttemptEvent,
    Progressed,
    RankEntered,
    Saved,
    SaveFailed,
    ShardsTaken,
    SnapshotTaken,
)
from tenure.supervisor.records.folder import write_json
from tenure.supervisor.records.progress import ProgressRecord
from tenure.supervisor.records.provenance import Provenance
from tenure.supervisor.records.retention import read_retention

_SEGMENTS_S = 2.0
_LEAST_SLOW_S, _SLOW_STEPS = 10.0, 5


class LocalNode:
    codebook: Codebook
    _continuation: Continuation
    supplies: DataPipelines

    def __init__(
        self,
        context: Context,
        launch: Launch,
        network: Network,
        report: Callable[[AttemptEvent], None],
    ) -> None:
        self.context = context
        self.launch = launch
        self.is_loaded = self.has_begun = False
        self.rank_group: RankGroup | None = None
        self.snapshots = Snapshots()
        folder, journal = context.folder, context.journal
        self.checkpoints = Checkpoints(folder, journal, self.snapshots, self._archive)
        self.chronicle = ProgressRecord(folder, journal)
        self.costs, self.identity = Costs(folder, journal), identity_of(launch, folder)
        self.reserve = StandbyPool(context, network)
        self._recorder = Recorder(folder)
        self._network = network
        self._report = report
        self._losses = shared_memory("losses")
        self._preparing: asyncio.Future[Child] | None = None
        self._ledger: Child | None = None
        self._pins: dict[int, contextlib.ExitStack] = {}
        self._turn = asyncio.Lock()

    @property
    def plan(self) -> Plan:
        """Of the code that no rollback can undo."""
        return self.codebook.adopted.deployment.plan

    @property
    def position(self) -> Position:
        return (self.rank_group or self.snapshots).position

    @property
    def step(self) -> int:
        return self.position.step

    async def load(self) -> None:
        """Imports the job and builds its datasets. Raises `JobError` for bad input."""
        context = self.context
        launch = self.launch = as_script(self.launch) if self.launch.code.script else self.launch
        self.identity = identity_of(launch, context.folder)  # A mirror may have filled the folder.
        if not launch.fresh:
            read_retention(context.folder)  # A mistake in it must not wait for the import.
        await self._load(record_for(launch, context.folder))
        if launch.fresh:  # Only now is it known that there is a job to put in the old run's place.
            self.launch = start_afresh(launch, context.folder, context.journal)
            self.costs = Costs(context.folder, context.journal)
            self.identity = identity_of(launch, context.folder)
        self._remember()
        self.is_loaded = True
        context.notify()

    async def _load(self, record: dict[str, Any] | None) -> None:
        """As the run with this `run.json` has it; or for a new run."""
        context, cluster = self.context, self.launch.cluster
        continuation = self._continuation = Continuation(self.launch, context.folder, record)
        generation = await self._import(continuation.code)
        outline, gpus = (
            continuation.outline(generation.description.outline),
            generation.description.gpus,
        )
        check_outline(outline, gpus, cluster.nodes)
        if step_s := outline.policy.step_timeout:
            context.waits.slow_s = min(LIMITS.slow_s, max(_SLOW_STEPS * step_s, _LEAST_SLOW_S))
        self.supplies = DataPipelines(context, generation, outline, self.checkpoints.bookmarks)
        lengths = await self.supplies.current.begin()
        plan = make_plan(outline, lengths, gpus, cluster.nodes, cluster.node)
        self.codebook = Codebook(context, Deployment(generation, plan, generation))

    async def _import(self, code: Code) -> Generation:
        """A new run takes its first conventions from what this import does."""
        templates = self.context.templates
        self._follow(code.conventions)
        generation = await templates.load(code, 1)
        own = generation.description.conventions
        if code.conventions.build_seed is None and own.import_seed != code.conventions.import_seed:
            self.context.journal.say("importing", IMPORTING_AGAIN)
            templates.retire(keep=set())
            again = attrs.evolve(code.conventions, import_seed=own.import_seed)
            return await self._import(attrs.evolve(code, conventions=again))
        if code.conventions.build_seed is None:
            self._follow(own)
        return generation

    async def _align(self, record: dict[str, Any]) -> None:
        if self.has_begun:
            return
        wanted, adopted = (
            Continuation(self.launch, self.context.folder, record),
            self.codebook.adopted,
        )
        generation = adopted.deployment.generation
        was, now = (attrs.evolve(each.code, sources={}) for each in (self._continuation, wanted))
        was = attrs.evolve(was, conventions=generation.code.conventions)
        if was == now and wanted.outline(generation.description.outline) == self.plan.outline:
            self._continuation = wanted
        else:
            await self.supplies.current.close()
            self.context.templates.retire(keep=set())
            self.context.forget_seats("loader")
            await self._load(record)
        self._remember()

    def _follow(self, conventions: Conventions) -> None:
        self.context.templates.follow(conventions)
        self.checkpoints.conventions = conventions

    def _settle(self, training_seed: int | None) -> None:
        """The first set-up is over, so the workers can begin."""
        conventions = self.context.templates.conventions
        if not conventions.is_settled:
            self._follow(attrs.evolve(conventions, training_seed=training_seed))
            if training_seed != conventions.build_seed:
                self.supplies.current.forget_first_sample()
            self._remember()
            self.context.notify()

    def _remember(self) -> None:
        """Brings `run.json` up to date with the code that is adopted."""
        generation = self.codebook.adopted.deployment.generation
        declared = generation.description.outline
        record = self._continuation.record(generation.code, declared, self.plan.outline)
        if self.launch.cluster.node and self.has_begun and generation.number == 1:
            del record["settings"]  # Host 0's arguments are the run's, until a replacement.
        is_news, self.identity = self.identity != self.identity | record, self.identity | record
        if is_news and self.has_begun:
            with contextlib.suppress(JobError):  # A full disk is no reason to end a run.
                self.context.folder.write_record(self.identity)

    def tell(self, order: object) -> None:
        if inspect.iscoroutine(work := self._carry_out(order)):
            self.context.spawner.background(work)

    def ask(self, order: object) -> "asyncio.Future[Any]":
        work = self._carry_out(order)
        return asyncio.ensure_future(work if inspect.iscoroutine(work) else asyncio.sleep(0))

    def on_tick(self) -> None:
        rank_group = self.rank_group
        seconds = rank_group.members[0].metered.seconds if rank_group and rank_group.members else {}
        self.chronicle.throughput.sample(time.monotonic(), seconds)
        self.chronicle.metrics.flush()
        self._recorder.note(self.codebook.adopted)
        if durable := self.snapshots.durable:
            self.supplies.current.cursor = durable.position.cursor
            self.checkpoints.bookmarks.forget_before(durable.position.cursor)
        self.supplies.adapt(
            time.monotonic(),
            self.plan,
            rank_group.members[0].metered if rank_group and rank_group.entered else None,
        )
        if rank_group:
            rank_group.note_nccl_files(_SEGMENTS_S)
        self.reserve.on_tick()

    async def close(self) -> None:
        self.reserve.dismiss()
        if coordinator := self.context.seat("coordinator").occupant:
            await coordinator.stop(1)
        if self.is_loaded:
            self.supplies.collators.close()
            await self.supplies.current.close(grace_s=0.2)

    def _carry_out(self, order: object) -> Coroutine[Any, Any, Any] | None:
        """Does at once what needs no wait. Returns the rest of the work, which gives the answer."""
        match order:
            case Say() | Print() | Log():
                self._on_said(order)
            case Align(record):
                return self._align(record)
            case GoOn():
                self.checkpoints.go_on()
            case Stage():
                wish = order.wish and localised(order.wish, self.launch)
                slots = self.supplies.current.sizing.slots if self.has_begun else 0
                return self._staged(self.codebook.stage(attrs.evolve(order, wish=wish), slots))
            case Recall():
                return self._recall()
            case Begin():
                return self._begin(order)
            case SetAside():
                return self._set_aside(order)
            case Keep(tag):
                self._keep(tag)
            case Save():
                return self._save(order)
            case StoreShards() | LoadShards():
                return self.checkpoints.serve(order)
            case Adopt():
                self._adopt(order)
            case Pin(number, key):
                self._pins.pop(number, contextlib.ExitStack()).close()
                if key:
                    pin = self._pins[number] = contextlib.ExitStack()
                    pin.enter_context(self.snapshots.pinned(self.snapshots.find(key)))
            case Prepare():
                self._preparing = asyncio.ensure_future(self._prepare(order))
                return self._prepared(self._preparing)
            case Convene():
                self._convene(order)
            case Warm():
                return self._warmed(self._warm(order))
            case Watch(key):
                return self.reserve.watch(key)
            case Dismiss(key):
                self.reserve.dismiss(unless=lambda present: present.key != key)
            case Dissolve():
                return self._dissolve(order)
            case Conclude():
                self._conclude(order)
            case AskHalt(attempt) if rank_group := self._rank_group_of(attempt):
                rank_group.coordinator.tell(HaltAsked(attempt))
            case AskSnapshot(attempt) if rank_group := self._rank_group_of(attempt):
                rank_group.ask_for_snapshot()
            case Look(attempt, clock) if rank_group := self._rank_group_of(attempt):
                return rank_group.sight(clock)
        return None

    def _on_said(self, order: Say | Print | Log) -> None:
        self.chronicle.carry_out(order)
        if isinstance(order, Say) and order.event == "recovered" and self.rank_group:
            self.rank_group.recovery_s = order.fields["seconds"]
            self.rank_group.recovery_parts = order.fields["parts"]

    # Code and checkpoints

    async def _staged(self, staging: "asyncio.Future[Candidate]") -> Profile:
        found = profile((await unless_abandoned(staging)).deployment)
        return with_checkpoints(found, self.context.folder, self.launch.fresh)

    def _keep(self, tag: str) -> None:
        codebook = self.codebook
        was_on_trial, is_adopted = codebook.is_on_trial, codebook.current.tag == tag
        codebook.keep(tag)
        self.reserve.dismiss(unless=lambda present: present.tag == tag)
        if was_on_trial:
            (self.snapshots.confirm if is_adopted else self.snapshots.revert)()
            self.chronicle.end_trial(is_adopted)
        self.supplies.on_kept(self.plan.outline, is_adopted)
        if self.has_begun:
            self.checkpoints.follow(self.plan.outline.policy)
            self._recorder.note(codebook.adopted)
            self._remember()

    async def _recall(self) -> Recalled:
        for step, path in self.context.folder.reachable_checkpoints()[:1]:
            if path.is_dir():
                return Recalled(str(path), {"step": step}, is_folder=True)
        launch = attrs.evolve(self.launch, source=None)
        found = await self.checkpoints.resume(launch, self.plan, self.identity)
        if found is None or self.snapshots.current is None:
            return Recalled()
        return Recalled(str(found.path), found.block, self.snapshots.current.size_bytes)

    async def _begin(self, order: Begin) -> None:
        folder = self.context.folder
        async with self._turn:
            self._keep(order.tag)
            if self.has_begun:
                return
            if order.at_start and self.launch.fresh:
                folder.disown_relatives()
            known = folder.recorded().get("rewinds", ())
            if missed := order.identity.get("rewinds", [])[len(known) :]:
                folder.set_aside_after(min(missed), len(known) + 1)
            self.identity = order.identity
            self.checkpoints.begin(self.plan.outline.policy)
            self.checkpoints.bookmarks.add(order.bookmarks)
            await self.supplies.current.size(self.plan, order.start or Position())
            with ThreadPoolExecutor(1) as thread:  # A long file would silence us to other hosts.
                await asyncio.wrap_future(thread.submit(self.chronicle.metrics.open, order.start))
            folder.write_record(self.identity)
            self.checkpoints.set_torn_aside()
            Provenance(folder).protect()
            self._recorder.note(self.codebook.adopted)
            self.has_begun = True
            generation = self.codebook.adopted.deployment.generation
            declared = generation.description.outline
            self.chronicle.begin(self.plan, generation.code.path, declared)
            if order.at_start and (remembered := self._continuation.describe(declared)):
                self.context.journal.say("remembered", remembered, "yellow")
            self.context.notify()

    async def _set_aside(self, order: SetAside) -> None:
        folder, rewinds = self.context.folder, order.identity["rewinds"]
        step = rewinds[-1]
        await self.checkpoints.go_back(step, len(rewinds))
        self.chronicle.metrics.flush()
        with ThreadPoolExecutor(1) as thread:
            metrics = await asyncio.wrap_future(thread.submit(self.chronicle.metrics.rewound, step))
        self.chronicle.go_back(step, metrics)
        self.checkpoints.skips, self._losses = order.skips, shared_memory("losses")
        for path in folder.path.glob("script/*/reported.json"):  # Its loggers are to go on too.
            write_json(path, {"place": [step + 1]})
        self.identity = order.identity
        folder.write_record(self.identity)  # Last, since trackers and mirrors go by it.

    def _save(self, order: Save) -> Coroutine[Any, Any, Saved | SaveFailed]:
        self.chronicle.metrics.flush()
        durable = self.snapshots.durable  # The run's last snapshot may never have reached us.
        is_final = durable is not None and self.plan.schedule.is_final(durable.position)
        logged = self.chronicle.metrics.at(durable.position.step if durable else 0)
        order = attrs.evolve(order, completed=order.completed and is_final)
        return self.checkpoints.save(order, logged)

    async def _archive(self, message: Task) -> Any:
        return await archive(self.context, self.codebook.adopted.deployment.generation, message)

    # Attempts

    def _warm(self, order: Warm) -> "asyncio.Future[StandbyNews] | None":
        if self.rank_group is None or order.tag not in self.codebook:
            return None
        current = self.snapshots.current
        room = MemoryBudget(
            self.rank_group.members, current.size_bytes * len(current.parts) if current else 0
        )
        return self.reserve.warm(order, self.codebook[order.tag], self.identity["id"], room)

    async def _warmed(self, warming: "asyncio.Future[StandbyNews] | None") -> StandbyNews:
        return await warming if warming else StandbyNews("the attempt has ended", Kind.REQUESTED)

    def _rank_group_of(self, attempt: int) -> RankGroup | None:
        return self.rank_group if self.rank_group and self.rank_group.number == attempt else None

    async def _prepare(self, order: Prepare) -> Child:
        async with self._turn:
            await self.context.until(lambda: self.rank_group is None)
            self.codebook.switch(order.tag, order.microbatch)
            if self.codebook.is_on_trial:
                self.chronicle.begin_trial()
            if not order.restore:
                self.snapshots.clear()
            # New workers show `tenure check` a dataset that depends on its earlier calls.
            renew = order.renew or bool(self.launch.kill_after and self.costs.ended)
            deployment, position = self.codebook.current.deployment, self.snapshots.position
            if order.renew:
                self.supplies.current.cursor = position.cursor
            return await self.supplies.open(deployment, position, renew)

    async def _prepared(self, preparing: "asyncio.Future[Child]") -> Prepared:
        self._ledger = await unless_abandoned(preparing)
        # A replay would rebuild the unkept state that `tenure check` is looking for.
        return Prepared(1 if self.launch.audit else self.supplies.current.retained_steps)

    def _convene(self, order: Convene) -> None:
        ledger, self._ledger = self._ledger, None
        if ledger is None or self.rank_group:
            return
        code, supply = self.codebook.current, self.supplies.current
        plan, path = code.deployment.plan, self.context.folder.path
        assignment = attrs.evolve(
            plan.assignment(path, self.identity["id"], code.tag, self.snapshots.position),
            highest_step=order.highest_step,
            retained_steps=order.retained_steps,
            ahead_steps=supply.sizing.ahead // plan.portion.count,
            lends=supply.sizing.lends,
            skips=order.skips,
            until=order.until,
            audit=self.launch.audit,
            kill_after=tuple(n for n in self.launch.kill_after if n > order.highest_step),
        )
        code.rows = code.rows or {}
        self.checkpoints.skips, self.chronicle.is_checking = order.skips, order.until is not None
        self.snapshots.begin_attempt()
        provisions = Provisions(
            *(code.deployment.generation, assignment, supply, self.supplies.collators, ledger),
            *(self.snapshots, self.supplies.timeouts, self._losses, code.rows),
            *(self.reserve, functools.partial(self.reserve.keep_warmup_batch, code)),
        )
        rank_group = self.rank_group = RankGroup(
            self.context, order, provisions, lambda news: self._hear(rank_group, news)
        )
        self.snapshots.on_room = rank_group.offer_spares
        rank_group.form(self._network)

    async def _dissolve(self, order: Dissolve) -> None:
        self._ledger = None
        if self._preparing and self._preparing.cancel():
            await asyncio.wait([self._preparing])
        if rank_group := self._rank_group_of(order.attempt):
            await rank_group.dissolve(order.returned)

    def _conclude(self, order: Conclude) -> None:
        if rank_group := self._rank_group_of(order.attempt):
            self.rank_group = None
            self.costs.close(rank_group, order)
            self.context.notify()
        self.chronicle.on_concluded(order.failure)

    def _hear(self, rank_group: RankGroup, news: AttemptEvent | Agreed | Snapshotted) -> None:
        if isinstance(news, Agreed):
            self.chronicle.on_agreed(news)
            self.checkpoints.on_agreed(news)
            self._report(Progressed(rank_group.number, news.position, news.evaluation))
        elif isinstance(news, Snapshotted):
            self._on_written(rank_group, news)
        else:
            if isinstance(news, RankEntered):
                self._settle(news.entered.training_seed)
            if isinstance(news, RankEntered) and rank_group.entered:
                self.chronicle.on_entered()
            self._report(news)

    def _on_written(self, rank_group: RankGroup, news: Snapshotted) -> None:
        position, writers = news.position, rank_group.assignment.own_ranks if news.parts else [0]
        if parts := self.snapshots.collect(news.buffer, position, writers):
            key = f"{rank_group.number}/{position.step}/{position.evaluated}"
            self.snapshots.pending = Snapshot(
                parts, position, rank_group.assignment.facts, news.parts, key
            )
            if news.parts and self.plan.nodes > 1:
                self._report(ShardsTaken(rank_group.number, key))
            else:
                self._adopt(Adopt(key, rank_group.number))

    def _adopt(self, order: Adopt) -> None:
        if (snapshot := self.snapshots.pending) is None or snapshot.key != order.key:
            return
        self.snapshots.adopt(snapshot, is_durable=not (order.attempt and self.codebook.is_on_trial))
        if rank_group := self._rank_group_of(order.attempt or 0):
            rank_group.forget_rows(snapshot.position)
            self.chronicle.throughput.on_snapshot(snapshot.position.step)
            if self.plan.node:
                rank_group.owe_spares(order.carried_s)
            else:
                step = snapshot.position.step
                is_best = self.checkpoints.is_best(step, self.chronicle.metrics.at(step))
                self._report(SnapshotTaken(rank_group.number, snapshot.position, is_best))
