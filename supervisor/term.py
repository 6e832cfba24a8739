"""One life of the consumers as a group: forming it, following it, and ending it.

A group is never rescued. When one member fails, all are killed, their last messages are read, and
only then is the cause chosen: a peer's connection error may arrive before the death behind it.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Iterable
from typing import Protocol

import attrs

from ..actors.consumer.protocol import (
    CONSUMER,
    Appointment,
    Failed,
    Halted,
    Metered,
    Returned,
    TakeSnapshot,
)
from ..actors.coordinator.protocol import (
    COORDINATOR,
    Agreed,
    Disband,
    Form,
    HaltAsked,
    Snapshotted,
    Sums,
)
from ..actors.errors import JobError
from ..actors.hosts.protocol import Meeting
from ..actors.ledger.protocol import Covered, Rewind, Rewound
from ..actors.loop.protocol import Assignment, Entered, RowFinished, RowKey
from ..actors.phases import Phase
from ..actors.runtime.child import Child, Exit
from ..actors.runtime.descriptors import Descriptor, pipe, shared_memory
from ..actors.runtime.errors import ActorDied
from ..actors.schedule import Position
from ..actors.template.protocol import Warned
from . import segments
from .context import Context
from .generations import Generation
from .member import Member
from .recovery import Failure, Sighting, Timeouts, blame_hang
from .snapshots import Snapshot, Snapshots
from .supply import Supply, name_sample

_BLAME_S = 0.5  # How long a connection error waits for the death that would explain it.
REQUESTED = "restarted on request"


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
    assignment: Assignment
    supply: Supply
    snapshots: Snapshots
    timeouts: Timeouts
    losses: Descriptor
    rows: dict[RowKey, bytes]
    """The finished rows of the evaluations that no snapshot has passed."""
    halt_on_entry: bool = False

    def __attrs_post_init__(self) -> None:
        self.position = self.assignment.position
        self.members: list[Member] = []
        """The consumers on this host."""
        self.reused = 0
        self.recovery_s: float | None = None
        self.left_s = 0.0
        self.entered = False
        self._failures: list[Failure] = []
        self._entries: dict[int, Entered] = {}
        self._outcomes: dict[int, Halted | Returned] = {}
        self._halting = self._owed_spare = self._over = self._hung = False
        self._carried_s = 0.0
        self._coordinator: Child | None = None
        self._segments: set[str] = set()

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

    def note_segments(self) -> None:
        """A dead process no longer shows what it had mapped, so we look while it lives."""
        pids = (m.child.pid for m in self.members if m.child.pid and m.child.alive)
        if new := {path for pid in pids for path in segments.mapped_by(pid)} - self._segments:
            self._segments |= new
            self.context.templates.sweep_later(self._segments)

    def ask_for_snapshot(self) -> None:
        if self.members:
            self.members[0].child.tell(TakeSnapshot())

    def fail(self, failure: Failure) -> None:
        self._failures.append(failure)
        self.context.notify()

    def hear(self, rank: int, news: Entered | Halted | Returned) -> None:
        if isinstance(news, Entered):
            self._entries[rank] = news
            self.entered = len(self._entries) == self.assignment.ranks
            if self.entered:
                logged = _total(self._entries[rank].logged for rank in sorted(self._entries))
                self.listener.on_entered(self, attrs.evolve(self._entries[0], logged=logged))
        else:
            self._outcomes[rank] = news
        self.context.notify()

    def suspect(self, rank: int, cause: str, clock: int) -> None:
        """A rank has run out of time. It may only be waiting for the one that hangs."""
        if not self._hung:
            self._hung = True
            self.context.nursery.background(self._diagnose(rank, cause, clock))

    async def sight(self, clock: int) -> list[Sighting]:
        self.timeouts.on_hang(0 if any(m.child.stopped for m in self.members) else clock)
        return await asyncio.gather(*(member.sight() for member in self.members))

    def _on_coordinator(self, message: object) -> None:
        if isinstance(message, Agreed):
            self.position = message.position
            self.listener.on_agreed(self, message)
        elif isinstance(message, Snapshotted):
            position = message.position
            snapshot = self.snapshots.accept(message.buffer, position, self.assignment.facts)
            self.forget_rows(position)
            self.listener.on_snapshot(self, snapshot)
            self._acknowledge(position)
            self.context.notify()

    def _acknowledge(self, position: Position) -> None:
        """Frees the slots that the newest snapshot covers, and lets rank 0 take another."""
        if self._coordinator:
            horizon = self.assignment.schedule.horizon(position)
            self._coordinator.tell(Covered(self.number, position.step, horizon))
        self._owed_spare = True
        self.offer_spare()

    def offer_spare(self) -> None:
        if self._owed_spare and self.members and (spare := self.snapshots.offer()):
            self._owed_spare = False
            self.members[0].child.tell(attrs.evolve(spare, carried_s=self._carried_s))

    def forget_rows(self, covered: Position) -> None:
        self._keep_rows(lambda step: (step, False) >= covered.order)

    def _keep_rows(self, is_wanted: Callable[[int], bool]) -> None:
        for key in [key for key in self.rows if not is_wanted(key.step)]:
            del self.rows[key]

    async def _form(self, ledger: Child) -> None:
        context, assignment, position = self.context, self.assignment, self.position
        seat = context.seat("coordinator")
        if (coordinator := seat.occupant) is None:
            coordinator = context.start_own(seat, COORDINATOR, self._on_coordinator)
        coordinator.on_message = self._on_coordinator
        self._coordinator = coordinator
        commits, schedule = pipe(), assignment.schedule
        reads = {rank: pipe() for rank in assignment.own_ranks}
        votes = {rank: pipe() for rank in assignment.own_ranks}
        rewound = Rewound(
            self.number, position.step, schedule.horizon(position), schedule.total_steps
        )
        ledger.tell(Rewind(rewound, commits[0], {rank: ends[0] for rank, ends in reads.items()}))
        slack = min(
            assignment.ahead_steps,
            assignment.retained_steps,
            assignment.policy.snapshot_every or math.inf,
        )
        ranks = tuple(ends[0] for ends in votes.values())
        self._convene(
            coordinator,
            Form(self.number, position, commits[1], ranks, int(slack), assignment.ranks),
        )
        if self._halting:
            coordinator.tell(HaltAsked(self.number))
        context.nursery.background(self._count_reused())
        rendezvous, current = self._rendezvous(), self.snapshots.current
        # Steps that are replayed under another split end in other weights, so later rows go too.
        self._keep_rows(lambda step: (step, False) == position.order)
        for rank in assignment.own_ranks:
            appointment = Appointment(
                self.generation.code,
                assignment,
                self.number,
                rank,
                self.supply.ring,
                reads[rank][1],
                votes[rank][1],
                rendezvous,
                current.buffer.memory if current else None,
                self.losses,
                {
                    key: row
                    for key, row in self.rows.items()
                    if key.group % assignment.ranks == rank
                },
                self.halt_on_entry,
            )
            try:
                await self._appoint(appointment)
            except JobError as error:
                return self.fail(Failure.of(error))
        self._owed_spare = 0 in assignment.own_ranks
        self.offer_spare()

    def _convene(self, coordinator: Child, form: Form) -> None:
        coordinator.tell(form)

    def _rendezvous(self) -> Descriptor | Meeting | None:
        return shared_memory("rendezvous") if self.assignment.ranks > 1 else None

    async def _appoint(self, appointment: Appointment) -> None:
        rank, seat = appointment.rank, self.context.seat("consumer", appointment.rank)
        child = await self.context.templates.fork(
            self.generation,
            seat.name,
            CONSUMER,
            lambda message: self._on_consumer(member, message),
            appointment,
            echo=rank == 0,
        )
        member = Member(rank, seat, seat.fill(child))
        self.members.append(member)
        child.patience = self.timeouts
        child.on_hang = lambda _, cause: self._on_overdue(member, cause)
        child.exited.add_done_callback(lambda done: self._on_exit(member, done.result()))

    async def _count_reused(self) -> None:
        if view := await self.supply.view():
            self.reused = sum(view.counts[state] for state in ("ready", "leased", "retained"))

    def _on_consumer(self, member: Member, message: object) -> None:
        match message:
            case Metered():
                member.metered = message
            case RowFinished(key, row):
                self.rows[key] = row
            case Warned(text):
                self.context.journal.warn_once(text)
            case Entered():
                self.note_segments()
                self.hear(member.rank, message)
            case Failed(_, Phase.AFTER_THE_LOOP, "clean exit"):
                self._on_consumer(member, Returned({}))  # Its peers may have the model to save.
            case Failed(fault, phase, kind, shortfall_bytes, on_gpu):
                member.outcome = message
                failure = Failure(
                    member.seat.name, fault.summary, fault.traceback, kind, member.rank, phase
                )
                self.fail(attrs.evolve(failure, shortfall_bytes=shortfall_bytes, on_gpu=on_gpu))
            case Halted() | Returned():
                member.outcome = message
                self.hear(member.rank, message)

    def _on_exit(self, member: Member, exit: Exit) -> None:
        if member.outcome is None and not exit.expected and not self._over:
            failure = _death(member.seat.name, exit)
            self.fail(attrs.evolve(failure, rank=member.rank, phase=Phase(exit.reading.phase)))
        self.context.notify()

    def _on_overdue(self, member: Member, cause: str) -> None:
        if member.outcome or self._over:
            member.child.kill()
        else:
            self.suspect(
                member.rank, cause, 0 if member.child.stopped else member.child.reading().clock
            )

    async def _diagnose(self, rank: int, cause: str, clock: int) -> None:
        sightings = await self.sight(clock)
        if any(each.rank == rank for each in sightings):  # Or else its host has been lost.
            self.fail(blame_hang(rank, cause, clock, sightings))

    def _causes(self) -> list[Failure]:
        return [failure for failure in self._failures if failure.kind != "connection"]

    def _count(self, kind: type) -> int:
        return sum(isinstance(outcome, kind) for outcome in self._outcomes.values())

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
            or self._count(Returned) == self.assignment.ranks
            or (self._halting and not self.entered)
            or not (ledger.alive and self._coordinator and self._coordinator.alive)
        )

    async def _let_halt(self) -> None:
        """Waits for rank 0's snapshot, however long it takes, and briefly for the other ranks."""
        first, coordinator = self.members[0], self._coordinator

        def is_saved() -> bool:
            evaluating = self.assignment.schedule.evaluation_due(self.position)
            saved = evaluating and self.entered and self.snapshots.position == self.position
            return bool(
                saved or first.outcome or self._failures or not (coordinator and coordinator.alive)
            )

        await self.context.until(is_saved)
        await self.context.until(
            lambda: self._failures or len(self._outcomes) == self.assignment.ranks, 1.0
        )

    async def _disband(self, ledger: Child) -> Failure | Halted | Returned:
        returned = self._count(Returned) == self.assignment.ranks
        deaths = [] if returned else self._deaths(ledger)
        await self._stop_consumers(returned)
        self._failures[:0] = deaths
        failures = self._causes() or ([] if self._count(Halted) else self._failures)
        failure = failures[0] if failures else self._data_failure() if self.entered else None
        if returned and not self.assignment.schedule.is_final(self.snapshots.position):
            failure = Failure(
                "coordinator", "it died before the last step was committed", kind="death"
            )
        elif returned:
            outcomes = (self._outcomes[rank] for rank in sorted(self._outcomes))
            return Returned(_total(o.logged for o in outcomes if isinstance(o, Returned)))
        return self._place(failure) if failure else Halted()

    def _deaths(self, ledger: Child) -> list[Failure]:
        dead = (child for child in (self._coordinator, ledger) if child and not child.alive)
        return [_death(child.name, child.exited.result()) for child in dead]

    async def _stop_consumers(self, returned: bool) -> None:
        self._over = True
        self.note_segments()
        await asyncio.gather(*(member.stop(returned) for member in reversed(self.members)))
        if self._segments:
            segments.remove(self._segments)
            self.context.templates.sweep_later(set())
        if self._coordinator:
            with contextlib.suppress(ActorDied):
                await self._coordinator.ask(Disband())

    def _place(self, failure: Failure) -> Failure:
        evaluating = self.assignment.schedule.evaluation_due(self.position)
        phase = failure.phase
        in_step = phase is not None and Phase.LOADING <= phase <= Phase.UPDATE and not evaluating
        return attrs.evolve(failure, step=self.position.step + in_step, in_step=in_step)


def _death(actor: str, exit: Exit) -> Failure:
    kind = "requested" if exit.cause == REQUESTED else "death"
    return Failure(actor, exit.cause, exit.detail, kind)


def _total(by_rank: Iterable[Sums]) -> Sums:
    totals: Sums = {}
    for sums in by_rank:
        for name, (total, count) in sums.items():
            before = totals.get(name, (0.0, 0))
            totals[name] = before[0] + total, before[1] + count
    return totals
