"""One host's part of a run: its code, its supply of samples, its snapshots and its records.

A `Director` decides the run's course. On several hosts, each `Follower` does as host 0's says.
"""

import abc
import asyncio
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import attrs

from ..actors.archivist.protocol import Open, Write
from ..actors.coordinator.protocol import Agreed
from ..actors.errors import JobError, Refusal
from ..actors.loop.protocol import Assignment, Entered, RowKey
from ..actors.runtime.child import Child
from ..actors.runtime.descriptors import shared_memory
from ..actors.schedule import Position
from .archive import archive
from .checkpoints import Checkpoints
from .context import Context
from .costs import Costs
from .launch import Launch, start_afresh
from .metrics import Metrics
from .pace import Pace
from .plan import check_outline, default_workers, make_plan, override
from .recovery import Failure, Timeouts
from .replacement import Setup
from .snapshots import Snapshot, Snapshots
from .supply import Supply
from .term import Term

ENDED = ("completed", "stopped", "failed")
_SEGMENTS_S = 2.0


class Training(abc.ABC):
    setup: Setup

    def __init__(self, context: Context, launch: Launch) -> None:
        self.context = context
        self.launch = launch
        self.state = "starting"
        self.supplied = self.prepared = False
        self.summary = ""
        self.unsaved = False
        """Whether the run has ended without the checkpoint that it should have left."""
        self.failure: Failure | None = None
        """Why the run is held or has failed."""
        self.term: Term | None = None
        self.stopping = False
        self.marks: deque[dict[str, Any]] = deque(maxlen=64)
        self.snapshots = Snapshots()
        self.checkpoints = Checkpoints(
            context.folder, context.journal, self.snapshots, self._archive
        )
        self.losses = shared_memory("losses")
        self.pace = Pace()
        self._journal = context.journal
        self._read_records()
        self._rows: dict[RowKey, bytes] = {}
        self._swapping = False
        self._looked_s = 0.0

    @abc.abstractmethod
    async def prepare(self) -> bool:
        """Raises `JobError` for bad input. Returns False if the run has ended without beginning."""

    @abc.abstractmethod
    async def run(self) -> None:
        """Returns when the run has ended."""

    @abc.abstractmethod
    async def take_leave(self, error: BaseException | None) -> None:
        """The supervisor is about to exit, perhaps because of this error."""

    @abc.abstractmethod
    def interrupt(self) -> None:
        """Has `run` look at the flags, at the next boundary."""

    @abc.abstractmethod
    def shared_status(self) -> dict[str, Any]:
        """What the status says of the run's hosts."""

    @property
    @abc.abstractmethod
    def durable(self) -> Snapshot | None:
        """The newest snapshot that no rollback can undo."""

    @property
    def adopted(self) -> Setup:
        """The newest setup that no rollback can undo."""
        return self.setup

    @property
    def step(self) -> int:
        return (self.term.position if self.term else self.snapshots.position).step

    def retire_others(self) -> None:
        self.context.templates.retire(keep={self.setup.generation, self.setup.data_generation})

    def set_workers(self, workers: int) -> None:
        if self._swapping:  # The old supply is closed. The new one takes the number from it.
            self.supply.workers = workers
        else:
            self.supply.resize(workers)

    async def save(self, snapshot: Snapshot, completed: bool = False) -> Path | Refusal:
        self.metrics.flush()
        return await self.checkpoints.save(snapshot, completed)

    def on_tick(self) -> None:
        term = self.term
        seconds = term.members[0].metered.seconds if term and term.members else {}
        self.pace.sample(time.monotonic(), self.setup.plan.outline.batch_size, seconds)
        if term and time.monotonic() - self._looked_s > _SEGMENTS_S:
            self._looked_s = time.monotonic()
            term.note_segments()
        self.metrics.flush()

    def on_entered(self, term: Term, entered: Entered) -> None:
        self.pace.on_start(time.monotonic())

    def on_agreed(self, term: Term, agreed: Agreed) -> None:
        step = agreed.position.step
        if not agreed.evaluation:
            self.pace.on_commit(time.monotonic())
            if step == term.assignment.position.step + 1:
                term.note_segments()
                for member in term.members:
                    name, echo = member.seat.name, member.rank == 0
                    self.context.templates.stand_by(term.generation, name, echo)
        self._log(step, "evaluation" if agreed.evaluation else "train", agreed.logged)

    @abc.abstractmethod
    def on_snapshot(self, term: Term, snapshot: Snapshot) -> None: ...

    async def _load(self) -> None:
        launch, cluster = self.launch, self.launch.cluster
        generation = await self.context.templates.load(launch.code, 1)
        outline = override(generation.description.outline, launch.overrides)
        gpus = generation.description.gpus
        check_outline(outline, gpus, cluster.nodes)
        self.timeouts = Timeouts(outline.policy)
        workers = outline.workers or default_workers()
        self.supply = Supply(self.context, generation, workers, self.timeouts)
        self.supplied = True
        plan = make_plan(outline, await self.supply.begin(), gpus, cluster.nodes, cluster.node)
        self.setup = Setup(generation, plan, generation)
        if launch.fresh:  # Only now is it known that there is a job to put in the old run's place.
            self.launch = start_afresh(launch, self.context.folder, self._journal)
            self._read_records()

    def _read_records(self) -> None:
        self.costs = Costs(self.context.folder, self._journal)
        self.identity = self.context.folder.identity()

    async def _begin(self, start: Position | None) -> None:
        plan, folder, step = self.setup.plan, self.context.folder, start.step if start else 0
        await self.supply.size(plan, step)
        with ThreadPoolExecutor(1) as thread:  # A long file would silence us to the other hosts.
            self.metrics = await asyncio.wrap_future(thread.submit(Metrics, folder.metrics, start))
        folder.write_record(self.identity)
        self.checkpoints.set_torn_aside()
        self.prepared = True
        declared, epoch_steps = self.setup.generation.description.outline, plan.schedule.epoch_steps
        steps = declared.steps or (declared.epochs or 0) * (epoch_steps or 0)
        facts = plan.facts()
        facts.update(declared_steps=steps, epoch_steps=epoch_steps)
        self._journal.say("started", plan.describe(), job=self.launch.code.path, **facts)
        for warning in plan.warnings():
            self._journal.warn(warning)

    async def _open_supply(self) -> Child:
        """The ledger, of a supply that suits the present setup."""
        setup, supply = self.setup, self.supply
        self.timeouts.policy = setup.plan.outline.policy
        if supply.generation is not setup.data_generation or supply.portion != setup.plan.portion:
            await self._swap_supply(setup)
        return await self.supply.open(setup.plan, self.snapshots.position.step)

    async def _swap_supply(self, setup: Setup) -> None:
        old, self._swapping = self.supply, True
        await old.close()
        # One worker is needed to size the slots, even if it is parked afterwards.
        supply = Supply(self.context, setup.data_generation, max(old.workers, 1), self.timeouts)
        try:
            await supply.begin()
            await supply.size(setup.plan, self.snapshots.position.step)
            self.supply = supply
        except JobError:
            await supply.close()
            raise
        finally:
            self._swapping = False
            self.supply.resize(old.workers)

    def _resize_if_changed(self, before: Setup) -> None:
        """Only a job that asks for another number of workers overrules `tenure workers`."""
        if (workers := self.setup.plan.outline.workers) != before.plan.outline.workers:
            self.set_workers(workers or default_workers())

    def _assignment(self, highest_step: int) -> Assignment:
        plan, retained_steps = self.setup.plan, self.supply.retained_steps
        path, tag = self.context.folder.path, self.setup.generation.tag
        return attrs.evolve(
            plan.assignment(path, self.identity["id"], tag, self.snapshots.position),
            highest_step=highest_step,
            # A replay would rebuild the unkept state that `tenure check` is looking for.
            retained_steps=1 if self.launch.audit else retained_steps,
            ahead_steps=self.supply.sizing.ahead // plan.portion.count,
            audit=self.launch.audit,
            kill_after=tuple(n for n in self.launch.kill_after if n > highest_step),
        )

    async def _end(self, state: str) -> None:
        snapshot, saved = self.snapshots.current, ""
        # A checkpoint of nothing learnt would only tie the mended job to this one's shapes.
        if snapshot and (snapshot.position.step or state == "completed"):
            written = await self.save(snapshot, completed=state == "completed")
            self.unsaved = isinstance(written, Refusal)
            saved = ", but that could not be saved" if self.unsaved else f"; saved {written}"
        self._announce_end(state, saved)

    def _announce_end(self, state: str, saved: str = "") -> None:
        self._set_state(state)
        self.summary = f"{state} at step {self.step}{saved}"
        self._journal.record(state, self.summary, step=self.step)

    def _set_state(self, state: str) -> None:
        if state == "paused" and self.state != state:
            self._journal.say("paused", f"paused at step {self.step}", step=self.step)
        self.state = state
        self.context.notify()

    def _log(self, step: int, phase: str, logged: dict[str, float]) -> None:
        self.metrics.add(step, phase, logged)

    async def _archive(self, message: Write | Open) -> Any:
        return await archive(self.context, self.adopted.generation, message)
