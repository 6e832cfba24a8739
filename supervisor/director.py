"""The course of a run: one term after another, until it is complete, stopped or given up.

`Director.run` is the only code that starts or ends a term. A request sets a flag, halts the term,
and waits for the loop to act on it. So requests and faults cannot interleave.
"""

import asyncio
import itertools
import time
from typing import Any

import attrs

from ..actors.consumer.protocol import Halted, Returned
from ..actors.coordinator.protocol import Agreed
from ..actors.errors import JobError, Refusal, Refused
from ..actors.loop.protocol import Entered
from ..actors.phases import Phase
from ..actors.schedule import Position
from .checkpoints import Resumption
from .context import Context
from .launch import Launch
from .metrics import means
from .outage import Outage
from .recovery import Failure, GiveUp, RecoveryPolicy, Retry, Shrink
from .replacement import Replacement, Setup, Wish, prepare
from .snapshots import Snapshot
from .term import Term
from .training import ENDED, Training
from .trial import Trial


class Director(Training):
    def __init__(self, context: Context, launch: Launch) -> None:
        super().__init__(context, launch)
        self.parked: str | None = None
        """`paused` or `held`, while no consumer is to run."""
        self.waiting: Replacement | None = None
        self.trial: Trial | None = None
        self._terms = itertools.count(1)
        self._resumption: Resumption | None = None
        self._outage = Outage(context.journal)
        self._left_s = 0.0

    async def prepare(self) -> bool:
        await self._load()
        found = self._resumption = await self._resume()
        if found is None:
            self.checkpoints.refuse_if_unreadable()
        elif found.completed:
            self.state, self.summary = "completed", found.describe_completion()
            return False
        if found:
            self.setup = attrs.evolve(self.setup, plan=found.plan)
        await self._begin(found.position if found else None)
        return True

    async def _resume(self) -> Resumption | None:
        return await self.checkpoints.resume(self.launch, self.setup.plan, self.identity)

    async def _begin(self, start: Position | None) -> None:
        self.policy = RecoveryPolicy(start.step if start else 0)
        await super()._begin(start)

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
        """A run of one host has nobody to tell."""

    def shared_status(self) -> dict[str, Any]:
        return {"nodes": 1, "node": 0, "hosts": []}

    async def stage(self, wish: Wish) -> Replacement:
        number = self.setup.generation.number + 1
        return await prepare(self.context, self.setup, wish, number, self.supply.sizing.slots)

    def interrupt(self) -> None:
        if self.term:
            self.term.halt()
        self.context.notify()

    def is_settled(self) -> bool:
        """Whether consumers are in the loop, or none are meant to be."""
        return self.state in (*ENDED, self.parked) or bool(self.term and self.term.entered)

    @property
    def durable(self) -> Snapshot | None:
        return self.trial.pinned if self.trial else self.snapshots.current

    @property
    def adopted(self) -> Setup:
        return self.trial.before if self.trial else self.setup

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
                self._assignment(self.policy.highest_step),
                self.supply,
                self.snapshots,
                self.timeouts,
                self.losses,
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

    def _begin_trial(self, replacement: Replacement) -> None:
        # The pause began when the old consumers left the loop, if they were running.
        halted_s = self._left_s if self.state == "running" else time.monotonic()
        self.trial = Trial(replacement, self.setup, self.snapshots, self._rows, halted_s)
        self.waiting, self.setup = None, replacement.setup

    def _adopt(self, term: Term) -> None:
        if (trial := self.trial) is None:
            return
        setup, step = self.setup, term.assignment.position.step
        self.trial, self.failure, self._rows = None, None, trial.rows
        self.parked = None if self.parked == "held" else self.parked
        self.policy.streak.clear()
        self.retire_others()
        self._resize_if_changed(trial.before)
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
            super()._log(step, phase, logged)

    def on_tick(self) -> None:
        super().on_tick()
        if (snapshot := self.durable) and snapshot.position.step and self.checkpoints.is_due():
            self.save_in_background(snapshot)

    def on_entered(self, term: Term, entered: Entered) -> None:
        super().on_entered(term, entered)
        step = term.position.step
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
        if not agreed.evaluation:
            self.policy.on_commit(agreed.position.step)
            if self.trial:
                self._adopt(term)
                self._set_state("running")
        super().on_agreed(term, agreed)

    def on_snapshot(self, term: Term, snapshot: Snapshot) -> None:
        position, assignment = snapshot.position, term.assignment
        if assignment.schedule.evaluation_due(position):
            return
        every = assignment.policy.checkpoint_every
        periodic = every and position.step % every == 0 and position != assignment.position
        if periodic and position.step and not self.trial:
            self.save_in_background(snapshot)
