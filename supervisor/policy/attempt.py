"""One life of the consumers as a group: when it ends, and whose fault that was.

Invariants:
- A group is never rescued. When one member fails, all are ended.
- The cause is chosen only once every rank's last words have been heard, since a peer's connection
  error may arrive before the death behind it.
- `Dissolve` is ordered once, and `Conclude` once, after `Dissolved`.
"""

import enum
import math

import attrs

from tenure.actors.consumer.protocol import Halted, Returned
from tenure.actors.coordinator.protocol import Sums, add_up
from tenure.actors.phases import Phase
from tenure.job.errors import Kind
from tenure.job.schedule import Position
from tenure.loop.protocol import Entered
from tenure.supervisor.plan import Plan
from tenure.supervisor.policy.commands import AskHalt, Conclude, Dissolve, Look, Outbox
from tenure.supervisor.policy.events import (
    AttemptEvent,
    Dissolved,
    Faulted,
    Overdue,
    Progressed,
    RankEntered,
    RankHalted,
    RankReturned,
    Sighted,
    SnapshotTaken,
    Starved,
    Ticked,
)
from tenure.supervisor.policy.failure import Failure, Sighting, blame_hang

_BLAME_S = 0.5  # How long a connection error waits for the death that would explain it.
_LEAVING_S = 1.0  # How long the other ranks have to halt, once the snapshot is there.


class _Stage(enum.Enum):
    RUNNING = enum.auto()
    BLAMING = enum.auto()
    SAVING = enum.auto()
    LEAVING = enum.auto()
    DISSOLVING = enum.auto()
    OVER = enum.auto()


class AttemptMachine:
    def __init__(self, number: int, plan: Plan, start: Position, out: Outbox) -> None:
        self.number = number
        self.start = self.position = start
        self.entered: Entered | None = None
        """Rank 0's, with all ranks' logged numbers, once every rank is in the loop."""
        self.reused = 0
        self.is_halting = False
        self.left_s = math.inf
        """When the training stopped: at the fault, or at the boundary where it was to halt."""
        self.outcome: Failure | Halted | Returned | None = None
        self.plan = plan
        self._ranks, self._schedule = plan.ranks, plan.schedule
        self._out = out
        self._stage = _Stage.RUNNING
        self._deadline_s = math.inf
        self._snapshot = start
        self._entries: dict[int, Entered] = {}
        self._halted: set[int] = set()
        self._returned: dict[int, Sums] = {}
        self._all_returned = False
        self._failures: list[Failure] = []
        self._starved: Failure | None = None
        self._suspect: Overdue | None = None

    @property
    def is_training(self) -> bool:
        return self.entered is not None and self._stage is _Stage.RUNNING and not self.is_halting

    @property
    def is_at_no_step(self) -> bool:
        """Whether an evaluation or the end comes next."""
        return self._schedule.evaluation_due(self.position) or self._schedule.is_last(self.position)

    def handle(self, event: AttemptEvent | Ticked) -> None:
        match event:
            case Progressed(_, position):
                self.position = position
                if self.is_halting and self._stage is _Stage.RUNNING and not self._suspect:
                    self.left_s = self._out.now_s
            case SnapshotTaken(_, position):
                self._snapshot = position
            case RankEntered():
                self._on_entered(event)
            case RankHalted(_, rank):
                self._halted.add(rank)
            case RankReturned(_, rank, logged):
                self._returned[rank] = logged
            case Faulted(_, failure):
                self._failures.append(failure)
                self._note_left(failure.unnoticed_s)
            case Starved(_, failure):
                self._starved = self._starved or failure
            case Overdue() if self._suspect is None and self._is_open():
                self._suspect = event
                self._note_left(event.for_s)
                self._out.append(Look(self.number, event.clock))
            case Sighted(_, sightings) if self._suspect and self._is_open():
                self._on_sighted(self._suspect, sightings)
            case Dissolved() if self._stage is _Stage.DISSOLVING:
                self._conclude()
        self._advance()

    def halt(self) -> None:
        """Ends the attempt at the next boundary. Before the loop there is nothing to wait for."""
        if not self.is_halting:
            self.is_halting = True
            if self.entered:
                self._out.append(AskHalt(self.number))
            self._advance()

    def abort(self) -> None:
        """Ends the attempt at once. What it did is not wanted."""
        self.is_halting = True
        if self._is_open():
            self._dissolve()

    def _is_open(self) -> bool:
        return self._stage not in (_Stage.DISSOLVING, _Stage.OVER)

    def _on_entered(self, event: RankEntered) -> None:
        self._entries[event.rank] = event.entered
        if event.rank == 0:
            self.reused = event.reused
        if len(self._entries) == self._ranks:
            logged = _total({rank: entry.logged for rank, entry in self._entries.items()})
            self.entered = attrs.evolve(self._entries[0], logged=logged)

    def _on_sighted(self, suspect: Overdue, sightings: list[Sighting]) -> None:
        if any(each.rank == suspect.rank for each in sightings):  # Or else its host has been lost.
            self._failures.append(blame_hang(suspect.rank, suspect.cause, suspect.clock, sightings))

    def _advance(self) -> None:
        now_s = self._out.now_s
        if self._stage is _Stage.RUNNING:
            if self._starved and self.entered:
                self.halt()
            self._decide()
        if self._stage is _Stage.SAVING and (self._failures or self._is_saved()):
            self._wait(_Stage.LEAVING, _LEAVING_S)
        if self._stage is _Stage.BLAMING:
            is_done = bool(self._causes() or self._halted)
        elif self._stage is _Stage.LEAVING:
            is_done = bool(self._failures) or len({*self._halted, *self._returned}) == self._ranks
        else:
            return
        if is_done or now_s >= self._deadline_s:
            self._dissolve()

    def _decide(self) -> None:
        if self._stage is not _Stage.RUNNING:
            return
        if len(self._returned) == self._ranks or self._causes():
            self._dissolve()
        elif self._failures:
            self._wait(_Stage.BLAMING, _BLAME_S)
        elif self._halted and self.entered:  # Or else slower ranks are still restoring.
            self._stage = _Stage.SAVING
            self._note_left()
        elif self.is_halting and not self.entered:
            self._dissolve()

    def _is_saved(self) -> bool:
        """A snapshot may take any time. Within an evaluation it is there already."""
        evaluating = self._schedule.evaluation_due(self.position)
        is_there = evaluating and self.entered is not None and self._snapshot == self.position
        writers = range(max(self.entered.parts if self.entered else 0, 1))
        return is_there or {*self._halted, *self._returned}.issuperset(writers)

    def _wait(self, stage: _Stage, seconds: float) -> None:
        self._stage, self._deadline_s = stage, self._out.now_s + seconds

    def _note_left(self, ago_s: float = 0.0) -> None:
        self.left_s = min(self.left_s, self._out.now_s - ago_s)

    def _dissolve(self) -> None:
        self._note_left()
        self._stage, self._all_returned = _Stage.DISSOLVING, len(self._returned) == self._ranks
        self._out.append(Dissolve(self.number, self._all_returned))

    def _causes(self) -> list[Failure]:
        return [failure for failure in self._failures if failure.kind is not Kind.CONNECTION]

    def _conclude(self) -> None:
        failure = self._blame()
        if failure:
            evaluating, phase = self._schedule.evaluation_due(self.position), failure.phase
            within = phase is not None and Phase.LOADING <= phase <= Phase.UPDATE and not evaluating
            failure = attrs.evolve(failure, step=self.position.step + within, in_step=within)
        returned = self._all_returned and not failure
        self.outcome = failure or (Returned(_total(self._returned)) if returned else Halted())
        self._stage = _Stage.OVER
        self._out.append(Conclude(self.number, failure, returned))

    def _blame(self) -> Failure | None:
        failures = self._causes() or ([] if self._halted and self.entered else self._failures)
        first = min(failures, key=_precedence, default=None)
        if not self._all_returned or (first and first.kind is Kind.UNREAPED):
            return first or (self._starved if self.entered else None)
        if self._schedule.is_final(self._snapshot):
            return None
        return Failure("coordinator", "it died before the last step was committed", kind=Kind.DEATH)


def _precedence(failure: Failure) -> tuple[bool, bool, bool]:
    """Whatever else seemed to fail was waiting for a lost host, a ledger or a coordinator."""
    is_helper = failure.rank is None and failure.kind in (Kind.DEATH, Kind.REQUESTED)
    return failure.kind is not Kind.UNREAPED, failure.kind is not Kind.HOST, not is_helper


def _total(by_rank: dict[int, Sums]) -> Sums:
    return add_up(by_rank[rank] for rank in sorted(by_rank))
