"""The course of a run: one term after another, until it is complete, stopped or given up.

`Training.run` is the only code that starts or ends a term. A request sets a flag, halts the term,
and waits for the loop to act on it. So requests and faults cannot interleave.
"""

import asyncio
import contextlib
import itertools
import time
from collections import deque
from pathlib import Path
from typing import Any

import attrs

from ..actors.coordinator.protocol import Agreed
from ..actors.job import JobError
from ..actors.messages import (
    ARCHIVIST,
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
from ..actors.runtime.errors import ActorError
from .checkpoints import Checkpoints, Resumption
from .context import Context
from .costs import Costs
from .folder import write_json
from .generations import Refused
from .launch import Launch
from .metrics import Metrics
from .pace import Pace
from .plan import check_outline, count, default_workers, make_plan, override
from .recovery import Failure, GiveUp, RecoveryPolicy, Retry, Shrink, Timeouts
from .replacement import Replacement, Setup
from .snapshots import Snapshot, Snapshots
from .supply import Supply
from .term import Term

ENDED = ("completed", "stopped", "failed")
_ARCHIVIST_ATTEMPTS = 3


class Training:
    def __init__(self, context: Context, launch: Launch) -> None:
        self.context = context
        self.launch = launch
        self.state = "starting"
        self.supplied = self.prepared = False
        self.summary = ""
        self.failure: Failure | None = None
        """Why the run is held or has failed."""
        self.term: Term | None = None
        self.stopping = False
        self.parked: str | None = None
        """`paused` or `held`, while no consumer is to run."""
        self.waiting: Replacement | None = None
        self.trial: Replacement | None = None
        """A replacement whose consumers have not committed a step yet."""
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
        self._recovering: tuple[Failure, float] | None = None
        self._pin = contextlib.ExitStack()
        self._pinned: Snapshot | None = None
        self._left_s = 0.0

    async def prepare(self) -> bool:
        """Raises `JobError` for bad input. Returns False if the run is complete already."""
        launch, folder = self.launch, self.context.folder
        generation = await self.context.templates.load(launch.code, 1)
        outline = override(generation.description.outline, launch.overrides)
        check_outline(outline, generation.description.gpus)
        self.timeouts = Timeouts(outline.policy)
        workers = outline.workers or default_workers()
        self.supply = Supply(self.context, generation, workers, self.timeouts)
        self.supplied = True
        plan = make_plan(outline, await self.supply.begin(), generation.description.gpus)
        self.setup = Setup(generation, plan, generation)
        found = self._resumption = await self.checkpoints.resume(launch, plan, self.identity)
        if found and found.completed:
            self._journal.console.say(found.describe_completion())
            return False
        if found:
            self.setup = attrs.evolve(self.setup, plan=found.plan)
        await self.supply.size(plan, self.snapshots.position.step)
        self.policy = RecoveryPolicy(self.snapshots.position.step)
        self.metrics = Metrics(folder.metrics, found.position if found else None)
        write_json(folder.record, self.identity)
        self.prepared = True
        self._journal.say(
            "started", self.setup.plan.describe(), job=launch.code.path, **self.setup.plan.facts()
        )
        return True

    async def run(self) -> None:
        while self.state not in ENDED:
            if self.stopping:
                await self._end("failed" if self.parked == "held" else "stopped")
            elif self.waiting:
                self._begin_trial(self.waiting)
            elif self.parked and not self.trial:
                self._set_state(self.parked)
                await self.context.until(lambda: self.stopping or self.waiting or not self.parked)
            else:
                await self._after_term(await self._run_term())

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
        return self._pinned if self.trial else self.snapshots.current

    async def save(self, snapshot: Snapshot, completed: bool = False) -> Path | Refusal:
        self.metrics.flush()
        return await self.checkpoints.save(snapshot, completed)

    def save_in_background(self, snapshot: Snapshot) -> None:
        self.metrics.flush()
        self.context.nursery.background(self.checkpoints.save(snapshot))

    async def _run_term(self) -> Failure | Halted | Returned:
        setup, position = self.setup, self.snapshots.position
        plan = setup.plan
        self.timeouts.policy = plan.outline.policy
        try:
            if self.supply.generation is not setup.data_generation:
                await self._swap_supply(setup)
            ledger = await self.supply.open(plan, position.step)
            term = self.term = Term(
                self.context,
                self,
                next(self._terms),
                setup.generation,
                self._setting(),
                self.supply,
                self.snapshots,
                self.timeouts,
                self._rows,
                halt_on_entry=self.parked == "paused" and self.trial is not None,
            )
            self.snapshots.on_room = term.offer_spare
            if self.stopping or self.waiting:
                term.halt()
            ending = await term.run(ledger)
        except JobError as error:
            return Failure("job", str(error), getattr(error, "detail", ""), "data")
        finally:
            self.term = None
        self.costs.close(term, ending)
        self._left_s = term.left_s
        restored = isinstance(ending, Halted) and term.entered and term.halt_on_entry
        if restored or isinstance(ending, Returned):
            self._adopt(term)
        return ending

    def _setting(self) -> Setting:
        plan = self.setup.plan
        path, tag = self.context.folder.path, self.setup.generation.tag
        return attrs.evolve(
            plan.setting(path, self.identity["id"], tag, self.snapshots.position),
            highest_step=self.policy.highest_step,
            retained_steps=self.supply.sizing.retained_steps(plan.outline.batch_size),
            audit=self.launch.audit,
            kill_after=tuple(n for n in self.launch.kill_after if n > self.policy.highest_step),
        )

    async def _swap_supply(self, setup: Setup) -> None:
        await self.supply.close()
        supply = Supply(self.context, setup.data_generation, self.supply.workers, self.timeouts)
        try:
            await supply.begin()
            await supply.size(setup.plan, self.snapshots.position.step)
        except JobError:
            await supply.close()
            self.supply.resize(self.supply.workers)
            raise
        self.supply = supply

    async def _after_term(self, ending: Failure | Halted | Returned) -> None:
        if isinstance(ending, Returned):
            self.metrics.add_sums(self.step, "end", ending.logged)
            await self._end("completed")
        elif isinstance(ending, Failure):
            await self._on_failure(ending)
        elif self.trial:
            self._roll_back(JobError("the run was stopped before the new code had committed"))

    async def _on_failure(self, failure: Failure) -> None:
        plan, journal, failed_s = self.setup.plan, self._journal, time.monotonic()
        retries = plan.outline.policy.retries
        verdict = self.policy.on_failure(failure, retries, plan.microbatch, plan.largest_share)
        journal.record("failure", str(failure), **failure.to_json())
        if isinstance(verdict, Shrink):
            self.setup = attrs.evolve(
                self.setup, plan=attrs.evolve(plan, microbatch=verdict.microbatch)
            )
            journal.say(
                "halved",
                f"step {failure.step} ran out of memory, so the microbatch is now "
                f"{verdict.microbatch}; batch norm and dropout results may change",
                "yellow",
                microbatch=verdict.microbatch,
            )
        elif self.trial:
            self.policy.streak.clear()
            return self._roll_back(Refused(Refusal(str(failure), failure.detail)))
        elif isinstance(verdict, GiveUp):
            return await self._give_up(failure)
        if failure.phase == Phase.AFTER_THE_LOOP:  # The rerun may well pass, with no steps to take.
            journal.show_once(failure.detail)
        if self._recovering:
            journal.console.say(f"{self._recovering[0]}; trying again", "yellow")
        self._recovering = failure, self._recovering[1] if self._recovering else failed_s
        if isinstance(verdict, Retry) and verdict.delay_s:
            await asyncio.sleep(verdict.delay_s)

    async def _give_up(self, failure: Failure) -> None:
        self._recovering = None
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
        streak, self.failure = self.policy.streak, failure
        for each in streak:
            self._journal.show_once(each.detail)
        times = f" ({len(streak)} failures in a row)" if len(streak) > 1 else ""
        self._journal.console.say(f"{failure}{times}", "red", error=True)
        streak.clear()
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
            saved = f"; saved {written}" if isinstance(written, Path) else "; not saved"
        self._set_state(state)
        self.summary = f"{state} at step {self.step}{saved}"
        self._journal.record(state, self.summary, step=self.step)

    def _set_state(self, state: str) -> None:
        if state == "paused" and self.state != state:
            self._journal.say("paused", f"paused at step {self.step}", step=self.step)
        self.state = state
        self.context.notify()

    def _begin_trial(self, replacement: Replacement) -> None:
        self.waiting, self.trial, self._pinned = None, replacement, self.snapshots.current
        self._pin.enter_context(self.snapshots.pinned(self._pinned))
        replacement.rows_before = self._rows
        self._rows = dict(self._rows) if replacement.same_code else {}
        replacement.before, self.setup = self.setup, replacement.setup
        replacement.halted_s = time.monotonic()
        if self.state == "running":  # The pause began when the old consumers left the loop.
            replacement.halted_s = self._left_s

    def _adopt(self, term: Term) -> None:
        if (trial := self.trial) is None:
            return
        self.trial = self.failure = None
        self._pin.close()
        self.parked = None if self.parked == "held" else self.parked
        self.context.templates.retire(keep={self.setup.generation, self.setup.data_generation})
        if self.setup.plan.outline.workers != trial.before.plan.outline.workers:
            self.supply.resize(self.setup.plan.outline.workers or default_workers())
        step, number = term.setting.position.step, self.setup.generation.number
        reused = term.reused if self.setup.data_generation is trial.before.data_generation else 0
        result = {"generation": number, "step": step, "changes": trial.changes}
        result |= {"pause_s": round(trial.pause_s, 4), "samples_reused": reused}
        message = (
            f"generation {number} took over after step {step}: paused {trial.pause_s:.2f} s, "
            f"{count(reused, 'sample')} reused; {'; '.join(trial.changes) or 'nothing changed'}"
        )
        self.marks.append({"step": step, "kind": "replacement"})
        self._journal.say("replaced", message, "green", **result)
        trial.verdict.set_result({"message": message, **result})

    def _roll_back(self, error: JobError) -> None:
        if (trial := self.trial) is None:
            return
        self.snapshots.return_to(self._pinned)
        self._pin.close()
        self.trial, self.setup, self._rows = None, trial.before, trial.rows_before
        self._journal.say(
            "rolled_back",
            f"back to generation {self.setup.generation.number}: {error}",
            "yellow",
            detail=getattr(error, "detail", ""),
        )
        trial.verdict.set_result(error)

    def on_entered(self, term: Term, entered: Entered) -> None:
        now_s, step = time.monotonic(), term.position.step
        self.pace.on_start(now_s)
        self.metrics.add_sums(step, "start", entered.logged)
        if self.trial:
            self.trial.pause_s = now_s - self.trial.halted_s
            self.trial.changes += entered.restoration.changes
            self.trial.changes += [f"{name} starts fresh" for name in entered.restoration.missing]
            self.trial.changes += [f"{name} is dropped" for name in entered.restoration.unused]
        elif not self.parked:
            self._set_state("running")
        if self._resumption:
            self._resumption.announce(self._journal, entered.restoration)
            self._resumption = None
        if self._recovering:
            (failure, since_s), self._recovering = self._recovering, None
            term.recovery_s = now_s - since_s
            self.marks.append({"step": step, "kind": "restart"})
            self._journal.say(
                "recovered",
                f"{failure}; continued from step {step} in {term.recovery_s:.2f} s, "
                f"{count(term.reused, 'sample')} reused",
                "yellow",
                cause=failure.cause,
                step=step,
                seconds=round(term.recovery_s, 4),
                samples_reused=term.reused,
            )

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
                    name = member.seat.name
                    self.context.templates.stand_by(
                        term.generation, name, member is term.members[0]
                    )
        self.metrics.add(step, "evaluation" if agreed.evaluation else "train", agreed.logged)

    def on_snapshot(self, term: Term, snapshot: Snapshot) -> None:
        position, setting = snapshot.position, term.setting
        if setting.schedule.evaluation_due(position):
            return
        self._rows.clear()
        every = setting.policy.checkpoint_every
        periodic = every and position.step % every == 0 and position != setting.position
        if periodic and position.step and not self.trial:
            self.save_in_background(snapshot)

    async def _archive(self, message: Write | Open) -> Any:
        for _ in range(_ARCHIVIST_ATTEMPTS):
            generation = self.setup.generation
            try:
                child = await self.context.templates.fork(
                    generation, "archivist", ARCHIVIST, lambda message: None, generation.code
                )
                self.context.seat("archivist").fill(child)
                try:
                    return await child.ask(message)
                finally:
                    await child.stop(0)
            except (ActorError, JobError) as error:
                reason = str(error)
        return Refusal(reason)
