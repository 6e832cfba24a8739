"""The course of a run: one term after another, until it is complete, stopped or given up.

`Training.run` is the only code that starts or ends a term. A request sets a flag, halts the term,
and waits for the loop to act on it. So requests and faults cannot interleave.
"""

import asyncio
import itertools
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import attrs

from ..actors.coordinator.protocol import Agreed
from ..actors.job import JobError
from ..actors.messages import (
    Entered,
    Halted,
    Open,
    Phase,
    Refusal,
    Returned,
    RowKey,
    Setting,
    Write,
)
from ..actors.runtime.child import Child
from ..actors.schedule import Position
from .archive import archive
from .checkpoints import Checkpoints, Resumption
from .context import Context
from .costs import Costs
from .folder import write_json
from .generations import Refused
from .launch import Launch
from .metrics import Metrics, means
from .outage import Outage
from .pace import Pace
from .plan import check_outline, default_workers, make_plan, override
from .recovery import Failure, GiveUp, RecoveryPolicy, Retry, Shrink, Timeouts
from .replacement import Replacement, Setup, Wish, prepare
from .snapshots import Snapshot, Snapshots
from .supply import Supply
from .term import Term
from .trial import Trial

ENDED = ("completed", "stopped", "failed")


class Training:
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
        self.parked: str | None = None
        """`paused` or `held`, while no consumer is to run."""
        self.waiting: Replacement | None = None
        self.trial: Trial | None = None
        self.marks: deque[dict[str, Any]] = deque(maxlen=64)
        self.snapshots = Snapshots()
        self.checkpoints = Checkpoints(
            context.folder, context.journal, self.snapshots, self._archive
        )
        self.costs = Costs(context.folder, context.journal)
        self.pace = Pace()
        self.identity = context.folder.identity()
        self._journal = context.journal
        self._terms = itertools.count(1)
        self._rows: dict[RowKey, bytes] = {}
        self._resumption: Resumption | None = None
        self._outage = Outage(context.journal)
        self._swapping = False
        self._left_s = 0.0

    async def prepare(self) -> bool:
        """Raises `JobError` for bad input. Returns False if the run has ended without beginning."""
        await self._load()
        found = self._resumption = await self._resume()
        if found and found.completed:
            self.state, self.summary = "completed", found.describe_completion()
            return False
        if found:
            self.setup = attrs.evolve(self.setup, plan=found.plan)
        await self._begin(found.position if found else None)
        return True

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

    async def _resume(self) -> Resumption | None:
        return await self.checkpoints.resume(self.launch, self.setup.plan, self.identity)

    async def _begin(self, start: Position | None) -> None:
        plan, folder, step = self.setup.plan, self.context.folder, start.step if start else 0
        await self.supply.size(plan, step)
        self.policy = RecoveryPolicy(step)
        with ThreadPoolExecutor(1) as thread:  # A long file would silence us to the other hosts.
            self.metrics = await asyncio.wrap_future(thread.submit(Metrics, folder.metrics, start))
        write_json(folder.record, self.identity)
        self.prepared = True
        self._journal.say("started", plan.describe(), job=self.launch.code.path, **plan.facts())
        for warning in plan.warnings():
            self._journal.warn(warning)

    async def run(self) -> None:
        while self.state not in ENDED:
            await self._advance()

    async def _advance(self) -> None:
        if self.stopping:
            self._roll_back(JobError("the run was stopped before the new code had committed"))
            self._outage.abandon()
            await self._end("stopped")
        elif self.waiting:
            self._begin_trial(self.waiting)
        elif self.parked and not self.trial:
            self._outage.abandon()
            self._set_state(self.parked)
            await self.context.until(self._is_roused)
        else:
            await self._after_term(await self._run_term())

    def _is_roused(self) -> bool:
        return bool(self.stopping or self.waiting or not self.parked)

    async def take_leave(self, error: BaseException | None) -> None:
        """The supervisor is about to exit, perhaps because of this error."""

    def shared_status(self) -> dict[str, Any]:
        """What the status says of the run's hosts."""
        return {"nodes": 1, "node": 0, "hosts": []}

    async def stage(self, wish: Wish) -> Replacement:
        number = self.setup.generation.number + 1
        return await prepare(self.context, self.setup, wish, number, self.supply.sizing.slots)

    def retire_others(self) -> None:
        self.context.templates.retire(keep={self.setup.generation, self.setup.data_generation})

    def interrupt(self) -> None:
        """Has `run` look at the flags, at the next boundary."""
        if self.term:
            self.term.halt()
        self.context.notify()

    def is_settled(self) -> bool:
        """Whether consumers are in the loop, or none are meant to be."""
        return self.state in (*ENDED, self.parked) or bool(self.term and self.term.entered)

    @property
    def step(self) -> int:
        return (self.term.position if self.term else self.snapshots.position).step

    @property
    def durable(self) -> Snapshot | None:
        """The newest snapshot that no rollback can undo."""
        return self.trial.pinned if self.trial else self.snapshots.current

    def set_workers(self, workers: int) -> None:
        if self._swapping:  # The old supply is closed. The new one takes the number from it.
            self.supply.workers = workers
        else:
            self.supply.resize(workers)

    async def save(self, snapshot: Snapshot, completed: bool = False) -> Path | Refusal:
        self.metrics.flush()
        return await self.checkpoints.save(snapshot, completed)

    def save_in_background(self, snapshot: Snapshot) -> None:
        self.metrics.flush()
        self.context.nursery.background(self.checkpoints.save(snapshot))

    async def _run_term(self) -> Failure | Halted | Returned:
        try:
            ledger = await self._open_supply()
            term = self.term = self._new_term(
                self.context,
                self,
                next(self._terms),
                self.setup.generation,
                self._setting(),
                self.supply,
                self.snapshots,
                self.timeouts,
                self.trial.rows if self.trial else self._rows,
                self.parked == "paused" and self.trial is not None,
            )
            self.snapshots.on_room = term.offer_spare
            if self.stopping or self.waiting or (self.parked and not self.trial):
                term.halt()
            ending = await term.run(ledger)
        except JobError as error:
            return attrs.evolve(Failure.of(error), step=self.snapshots.position.step)
        finally:
            self.term = None
        self.costs.close(term, ending)
        self._left_s = term.left_s
        restored = isinstance(ending, Halted) and term.entered and term.halt_on_entry
        if restored or isinstance(ending, Returned):
            self._adopt(term)
        return ending

    def _new_term(self, *fields: Any) -> Term:
        return Term(*fields)

    async def _open_supply(self) -> Child:
        """The ledger, of a supply that suits the present setup."""
        setup, supply = self.setup, self.supply
        self.timeouts.policy = setup.plan.outline.policy
        if supply.generation is not setup.data_generation or supply.portion != setup.plan.portion:
            await self._swap_supply(setup)
        return await self.supply.open(setup.plan, self.snapshots.position.step)

    def _setting(self) -> Setting:
        plan, retained_steps = self.setup.plan, self.supply.retained_steps
        path, tag = self.context.folder.path, self.setup.generation.tag
        return attrs.evolve(
            plan.setting(path, self.identity["id"], tag, self.snapshots.position),
            highest_step=self.policy.highest_step,
            # A replay would rebuild the unkept state that `tenure check` is looking for.
            retained_steps=1 if self.launch.audit else retained_steps,
            ahead_steps=self.supply.sizing.ahead // plan.portion.count,
            audit=self.launch.audit,
            kill_after=tuple(n for n in self.launch.kill_after if n > self.policy.highest_step),
        )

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

    async def _after_term(self, ending: Failure | Halted | Returned) -> None:
        if isinstance(ending, Returned):
            self._log(self.step, "end", means(ending.logged))
            await self._end("completed")
        elif isinstance(ending, Failure):
            await self._on_failure(ending)

    async def _on_failure(self, failure: Failure) -> None:
        plan = self.setup.plan
        retries = plan.outline.policy.retries + len(self.launch.kill_after)
        verdict = self.policy.on_failure(failure, retries, plan.microbatch, plan.largest_share)
        self._journal.record("failure", str(failure), **failure.to_json())
        if isinstance(verdict, Shrink):
            halved = attrs.evolve(plan, microbatch=verdict.microbatch)
            self.setup = attrs.evolve(self.setup, plan=halved)
            self._outage.on_halved(failure, verdict.microbatch)
            if self.trial:
                self.trial.on_halved(verdict.microbatch)
        elif self.trial:
            self.policy.streak.clear()
            return self._roll_back(Refused(Refusal(str(failure), failure.detail)))
        elif isinstance(verdict, GiveUp) and not self.waiting:  # What is waiting may be the cure.
            return await self._give_up(failure)
        self._outage.on_retry(failure)
        if self.launch.kill_after:  # New workers expose a dataset that depends on earlier calls.
            await self.supply.close()
            self.supply.resize(self.supply.workers)
        if isinstance(verdict, Retry) and verdict.delay_s:
            await asyncio.sleep(verdict.delay_s)

    async def _give_up(self, failure: Failure) -> None:
        if failure.kind == "clean exit":
            self._journal.say("exited", f"the job called {failure.cause}")
            final = self.setup.plan.schedule.is_final(self.snapshots.position)
            return await self._end("completed" if final else "stopped")
        early = failure.phase is not None and failure.phase <= Phase.RESTORE
        if (
            failure.kind == "refusal"
            and early
            and self.state == "starting"
            and not self.launch.hold
        ):
            raise Refused(Refusal(failure.cause, failure.detail))
        self.failure = failure
        self._outage.on_lasting(self.policy.streak, failure)
        self.policy.streak.clear()
        if not self.launch.hold:
            return await self._end("failed")
        self.parked = "held"
        if (snapshot := self.snapshots.current) and snapshot.position.step:
            self.save_in_background(snapshot)
        self._journal.say(
            "held", f"held at step {self.step}; fix the job and run `tenure replace`", "yellow"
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

    def _begin_trial(self, replacement: Replacement) -> None:
        # The pause began when the old consumers left the loop, if they were running.
        halted_s = self._left_s if self.state == "running" else time.monotonic()
        self.trial = Trial(replacement, self.setup, self.snapshots, self._rows, halted_s)
        self.waiting, self.setup = None, replacement.setup

    def _adopt(self, term: Term) -> None:
        if (trial := self.trial) is None:
            return
        setup, step = self.setup, term.setting.position.step
        self.trial, self.failure, self._rows = None, None, trial.rows
        self.parked = None if self.parked == "held" else self.parked
        self.policy.streak.clear()
        self.retire_others()
        if setup.plan.outline.workers != trial.before.plan.outline.workers:
            self.supply.resize(setup.plan.outline.workers or default_workers())
        self.marks.append({"step": step, "kind": "replacement"})
        trial.adopt(setup, step, term.reused, self._journal, self.metrics)

    def _roll_back(self, error: JobError) -> None:
        if trial := self.trial:
            self.trial, self.setup = None, trial.before
            trial.roll_back(error, self._journal)

    def _log(self, step: int, phase: str, logged: dict[str, float]) -> None:
        if self.trial:
            self.trial.logged.append((step, phase, logged))
        else:
            self.metrics.add(step, phase, logged)

    def on_entered(self, term: Term, entered: Entered) -> None:
        step = term.position.step
        self.pace.on_start(time.monotonic())
        self._log(step, "start", means(entered.logged))
        if self.trial:
            self.trial.on_entered(entered.restoration)
        elif not self.parked:
            self._set_state("running")
        if self._resumption:
            self._resumption.announce(self._journal, entered.restoration)
            self._resumption = None
        term.recovery_s = self._outage.on_entered(step, term.reused)
        if term.recovery_s is not None:
            self.marks.append({"step": step, "kind": "restart"})

    def on_agreed(self, term: Term, agreed: Agreed) -> None:
        step = agreed.position.step
        if not agreed.evaluation:
            self.policy.on_commit(step)
            self.pace.on_commit(time.monotonic())
            if self.trial:
                self._adopt(term)
                self._set_state("running")
            if step == term.setting.position.step + 1:
                for member in term.members:
                    name, echo = member.seat.name, member.rank == 0
                    self.context.templates.stand_by(term.generation, name, echo)
        self._log(step, "evaluation" if agreed.evaluation else "train", agreed.logged)

    def on_snapshot(self, term: Term, snapshot: Snapshot) -> None:
        position, setting = snapshot.position, term.setting
        if setting.schedule.evaluation_due(position):
            return
        every = setting.policy.checkpoint_every
        periodic = every and position.step % every == 0 and position != setting.position
        if periodic and position.step and not self.trial:
            self.save_in_background(snapshot)

    async def _archive(self, message: Write | Open) -> Any:
        setup = self.trial.before if self.trial else self.setup
        return await archive(self.context, setup.generation, message)
