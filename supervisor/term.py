"""One life of the consumers as a group: forming it, following it, and ending it.

A group is never rescued. When one member fails, all are killed, their last messages are read, and
only then is the cause chosen: a peer's connection error may arrive before the death behind it.
"""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterable
from typing import Protocol

import attrs

from ..actors.coordinator.protocol import Agreed, HaltAsked, Sums
from ..actors.ledger.protocol import Covered, Rewound
from ..actors.messages import (
    CONSUMER,
    COORDINATOR,
    Appointment,
    Clock,
    Disband,
    Entered,
    Failed,
    Form,
    Halted,
    Metered,
    Phase,
    Returned,
    Rewind,
    RowFinished,
    RowKey,
    Setting,
    Snapshotted,
    TakeSnapshot,
    Warned,
)
from ..actors.runtime.child import Child, Exit
from ..actors.runtime.descriptors import pipe, shared_memory
from ..actors.runtime.errors import ActorDied
from .context import Context, Seat
from .generations import Generation
from .recovery import Failure, Timeouts, hung_rank
from .snapshots import Snapshot, Snapshots
from .supply import Supply, name_sample

_BLAME_S = 0.5  # How long a connection error waits for the death that would explain it.
_HALT_GRACE_S = 5.0
_EXIT_GRACE_S = 60.0  # For the user's exit handlers, which may be uploading a run's records.
REQUESTED = "restarted on request"


@attrs.define
class Member:
    seat: Seat
    child: Child
    began_s: float = attrs.Factory(time.monotonic)
    entered: Entered | None = None
    metered: Metered = attrs.Factory(Metered)
    outcome: Failed | Halted | Returned | None = None


class Listener(Protocol):
    def on_entered(self, term: "Term", entered: Entered) -> None: ...

    def on_agreed(self, term: "Term", agreed: Agreed) -> None: ...

    def on_snapshot(self, term: "Term", snapshot: Snapshot) -> None: ...


@attrs.define(eq=False, slots=False)
class Term:
    context: Context
    listener: Listener
    number: int
    generation: Generation
    setting: Setting
    supply: Supply
    snapshots: Snapshots
    timeouts: Timeouts
    rows: dict[RowKey, bytes]
    """The finished rows of the evaluations that no snapshot has passed."""
    halt_on_entry: bool = False

    def __attrs_post_init__(self) -> None:
        self.position = self.setting.position
        self.members: list[Member] = []
        self.reused = 0
        self.recovery_s: float | None = None
        self.left_s = 0.0
        self.entered = False
        self._failures: list[Failure] = []
        self._halting = self._owed_spare = self._over = False
        self._coordinator: Child | None = None

    async def run(self, ledger: Child) -> Failure | Halted | Returned:
        """Returns once every consumer is dead and all that they said has been heard."""
        await self._form(ledger)
        await self.context.until(lambda: self._is_decided(ledger))
        self.left_s = time.monotonic()
        if self._failures and not self._causes():
            await self.context.until(lambda: self._causes() or self._count(Halted), _BLAME_S)
        elif self._count(Halted) and not self._failures:
            await self._let_halt()
        return await self._disband(ledger)

    def halt(self) -> None:
        """Ends the term at the next boundary. Before the loop there is nothing to wait for."""
        if not self._halting and self._coordinator:
            self._coordinator.tell(HaltAsked(self.number))
        self._halting = True
        self.context.notify()

    def ask_for_snapshot(self) -> None:
        if self.members:
            self.members[0].child.tell(TakeSnapshot())

    def _on_coordinator(self, message: object) -> None:
        if isinstance(message, Agreed):
            self.position = message.position
            self.listener.on_agreed(self, message)
        elif isinstance(message, Snapshotted) and self._coordinator:
            position = message.position
            snapshot = self.snapshots.accept(message.buffer, position, self.setting.facts)
            horizon = self.setting.schedule.horizon(position)
            self._coordinator.tell(Covered(self.number, position.step, horizon))
            self._owed_spare = True
            self._keep_rows(lambda step: (step, False) >= position.order)
            self.listener.on_snapshot(self, snapshot)
            self.offer_spare()
            self.context.notify()

    def offer_spare(self) -> None:
        if self._owed_spare and self.members and (spare := self.snapshots.offer()):
            self._owed_spare = False
            self.members[0].child.tell(spare)

    def _keep_rows(self, is_wanted: Callable[[int], bool]) -> None:
        for key in [key for key in self.rows if not is_wanted(key.step)]:
            del self.rows[key]

    async def _form(self, ledger: Child) -> None:
        context, setting, position = self.context, self.setting, self.position
        seat = context.seat("coordinator")
        if (coordinator := seat.occupant) is None:
            coordinator = context.start_own(seat, COORDINATOR, self._on_coordinator)
        coordinator.on_message = self._on_coordinator
        self._coordinator = coordinator
        commits, reads, votes = pipe(), [], []
        for _ in range(setting.ranks):
            reads.append(pipe())
            votes.append(pipe())
        schedule = setting.schedule
        rewound = Rewound(
            self.number, position.step, schedule.horizon(position), schedule.total_steps
        )
        ledger.tell(Rewind(rewound, commits[0], tuple(ends[0] for ends in reads)))
        slack = min(
            setting.ahead_steps, setting.retained_steps, setting.policy.snapshot_every or math.inf
        )
        ranks = tuple(ends[0] for ends in votes)
        coordinator.tell(Form(self.number, position, commits[1], ranks, int(slack)))
        if self._halting:
            coordinator.tell(HaltAsked(self.number))
        context.nursery.background(self._count_reused())
        rendezvous = shared_memory("rendezvous") if setting.ranks > 1 else None
        current = self.snapshots.current
        # Steps that are replayed under another split end in other weights, so later rows go too.
        self._keep_rows(lambda step: (step, False) == position.order)
        for rank in range(setting.ranks):
            appointment = Appointment(
                self.generation.code,
                setting,
                self.number,
                rank,
                self.supply.ring,
                reads[rank][1],
                votes[rank][1],
                rendezvous,
                current.buffer.memory if current else None,
                {key: row for key, row in self.rows.items() if key.group % setting.ranks == rank},
                self.halt_on_entry,
            )
            await self._appoint(appointment)
        self._owed_spare = True
        self.offer_spare()

    async def _appoint(self, appointment: Appointment) -> None:
        rank, seat = appointment.rank, self.context.seat("consumer", appointment.rank)
        on_message = functools.partial(self._on_consumer, rank)
        child = await self.context.templates.fork(
            self.generation, seat.name, CONSUMER, on_message, appointment, echo=rank == 0
        )
        self.members.append(Member(seat, seat.fill(child)))
        child.patience = self.timeouts
        child.on_hang = lambda _, cause: self.context.nursery.background(self._on_hang(rank, cause))
        child.exited.add_done_callback(lambda done: self._on_exit(rank, done.result()))

    async def _count_reused(self) -> None:
        if view := await self.supply.view():
            self.reused = sum(view.counts[state] for state in ("ready", "leased", "retained"))

    def _on_consumer(self, rank: int, message: object) -> None:
        member = self.members[rank]
        match message:
            case Metered():
                member.metered = message
                return
            case RowFinished(key, row):
                self.rows[key] = row
                return
            case Warned(text):
                self.context.journal.warn_once(text)
            case Entered():
                member.entered = message
                self.entered = sum(bool(m.entered) for m in self.members) == self.setting.ranks
                if self.entered and (first := self.members[0].entered):
                    logged = _total(m.entered.logged for m in self.members if m.entered)
                    self.listener.on_entered(self, attrs.evolve(first, logged=logged))
            case Failed(_, Phase.AFTER_THE_LOOP, "clean exit"):
                member.outcome = Returned({})  # Its peers may still have the model to save.
            case Failed(fault, phase, kind):
                member.outcome = message
                failure = Failure(
                    member.seat.name, fault.summary, fault.traceback, kind, rank, phase
                )
                self._failures.append(
                    attrs.evolve(
                        failure, shortfall_bytes=message.shortfall_bytes, on_gpu=message.on_gpu
                    )
                )
            case Halted() | Returned():
                member.outcome = message
        self.context.notify()

    def _on_exit(self, rank: int, exit: Exit) -> None:
        member = self.members[rank]
        if member.outcome is None and not exit.expected and not self._over:
            kind = "requested" if exit.cause == REQUESTED else "death"
            phase = Phase(exit.reading.phase)
            self._failures.append(
                Failure(member.seat.name, exit.cause, exit.detail, kind, rank, phase)
            )
        self.context.notify()

    async def _on_hang(self, rank: int, cause: str) -> None:
        children = [member.child for member in self.members]
        if self.members[rank].outcome or self._over:
            return children[rank].kill()
        for child in children:
            child.on_hang = lambda *_: None
        readings = [child.reading() for child in children]
        stopped = [child.stopped for child in children]
        self.timeouts.on_hang(0 if any(stopped) else readings[rank].clock)
        stacks = await asyncio.gather(*(child.stack() for child in children))
        # Evaluation groups do not wait for each other, so there the clock names the right rank.
        if any(stopped) or readings[rank].clock not in (Clock.FIRST_GROUP, Clock.GROUP):
            rank = hung_rank(stopped, [reading.phase for reading in readings], stacks)
        cause = "stopped by a signal" if stopped[rank] else cause
        failure = Failure(
            children[rank].name, cause, stacks[rank], "hang", rank, Phase(readings[rank].phase)
        )
        self._failures.append(attrs.evolve(failure, stacks=dict(enumerate(stacks))))
        self.context.notify()

    def _causes(self) -> list[Failure]:
        return [failure for failure in self._failures if failure.kind != "connection"]

    def _count(self, kind: type) -> int:
        return sum(isinstance(member.outcome, kind) for member in self.members)

    def _data_failure(self) -> Failure | None:
        stuck = self.supply.stuck
        if stuck is None or stuck.term != self.number:
            return self.supply.trouble
        sample = stuck.sample
        cause = f"{name_sample(sample)} failed {stuck.attempts} times: {sample.cause}"
        return Failure("loader", cause, sample.detail, "data")

    def _is_decided(self, ledger: Child) -> bool:
        if self._data_failure() and self.entered and not self._halting:
            self.halt()
        return bool(
            self._failures
            or self._count(Halted)
            or self._count(Returned) == len(self.members)
            or (self._halting and not self.entered)
            or not (ledger.alive and self._coordinator and self._coordinator.alive)
        )

    async def _let_halt(self) -> None:
        """Waits for rank 0's snapshot, however long it takes, and briefly for the other ranks."""
        first, coordinator = self.members[0], self._coordinator

        def is_saved() -> bool:
            evaluating = self.setting.schedule.evaluation_due(self.position)
            saved = evaluating and self.entered and self.snapshots.position == self.position
            return bool(
                saved or first.outcome or self._failures or not (coordinator and coordinator.alive)
            )

        await self.context.until(is_saved)
        await self.context.until(
            lambda: self._failures or all(m.outcome for m in self.members), 1.0
        )

    async def _disband(self, ledger: Child) -> Failure | Halted | Returned:
        returned = self._count(Returned) == len(self.members)
        coordinator = self._coordinator
        dead = [child for child in (ledger, coordinator) if child and not child.alive]
        self._over = True
        await asyncio.gather(*(m.child.stop(_grace_s(m, returned)) for m in reversed(self.members)))
        if coordinator:
            with contextlib.suppress(ActorDied):
                await coordinator.ask(Disband())
        if not returned:
            for child in dead:
                exit = await child.wait()
                kind = "requested" if exit.cause == REQUESTED else "death"
                self._failures.insert(0, Failure(child.name, exit.cause, exit.detail, kind))
        failures = self._causes() or ([] if self._count(Halted) else self._failures)
        failure = failures[0] if failures else self._data_failure() if self.entered else None
        if returned and not self.setting.schedule.is_final(self.snapshots.position):
            failure = Failure(
                "coordinator", "it died before the last step was committed", kind="death"
            )
        elif returned:
            outcomes = (member.outcome for member in self.members)
            return Returned(_total(o.logged for o in outcomes if isinstance(o, Returned)))
        return self._place(failure) if failure else Halted()

    def _place(self, failure: Failure) -> Failure:
        evaluating = self.setting.schedule.evaluation_due(self.position)
        phase = failure.phase
        in_step = phase is not None and Phase.LOADING <= phase <= Phase.UPDATE and not evaluating
        return attrs.evolve(failure, step=self.position.step + in_step, in_step=in_step)


def _total(by_rank: Iterable[Sums]) -> Sums:
    totals: Sums = {}
    for sums in by_rank:
        for name, (total, count) in sums.items():
            before = totals.get(name, (0.0, 0))
            totals[name] = before[0] + total, before[1] + count
    return totals


def _grace_s(member: Member, returned: bool) -> float:
    outcome = member.outcome
    if returned or (isinstance(outcome, Failed) and outcome.kind == "clean exit"):
        return _EXIT_GRACE_S
    return _HALT_GRACE_S if isinstance(outcome, Halted) else 0.0
