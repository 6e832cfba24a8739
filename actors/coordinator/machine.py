"""The coordinator as a pure state machine: one attempt's commits and phase changes.

Invariants:
- A position is agreed only when every rank has reached it, and positions are agreed in order.
- With several ranks, a step begins only on `Go`, which waits until every rank has its samples. So
  no rank enters a collective that a peer cannot join, and a halt never cuts a step in two.
- Ranks that each write a part of a snapshot all hear `Snap` at the same boundary, before its `Go`.
- A lone rank has nobody to agree with. It waits for no answer, and halts at its next boundary.
- An illegal event raises and changes nothing. A stale one is ignored.
"""

import attrs

from tenure.actors.coordinator.protocol import (
    Agreed,
    Command,
    Event,
    Finished,
    Go,
    Halt,
    HaltAsked,
    IllegalMove,
    Ready,
    Snap,
    SnapshotAsked,
    add_up,
    means,
)
from tenure.job.cursor import Shape
from tenure.job.schedule import Position


class Coordinator:
    def __init__(self, attempt: int, ranks: int, position: Position) -> None:
        self.attempt = attempt
        self.ranks = ranks
        self.position = position
        self.granted = position.step
        self._finished: dict[int, Finished] = {}
        self._shape: Shape | None = None
        self._ready: dict[int, Shape | None] = {}
        """The ranks that have asked to begin the step after the last one granted."""
        self._halting = self._halted = self._wants_snapshot = False

    def handle(self, event: Event) -> list[Command]:
        if event.attempt != self.attempt or (self._halted and self.ranks > 1):
            return []
        commands: list[Command] = []
        match event:
            case Finished():
                self._check(event)
                self._finished[event.rank] = event
                if len(self._finished) == self.ranks:
                    commands.append(self._agree())
            case Ready(_, rank, step):
                following = self.position.step + 1
                if rank in self._finished and not self._finished[rank].evaluation:
                    following += 1
                if rank not in range(self.ranks) or step != following:
                    raise IllegalMove(f"rank {rank} is ready for step {step}, not {following}")
                if step > self.granted:
                    self._ready[rank] = event.share
            case HaltAsked():
                self._halting = True
            case SnapshotAsked():
                self._wants_snapshot = True
        if self.granted <= self.position.step:
            if self._wants_snapshot:
                self._wants_snapshot = False
                commands.append(Snap(self.position))
            commands.extend(self._between_steps())
        return commands

    def _check(self, event: Finished) -> None:
        position = self.position
        if event.evaluation:
            legal = event.step == position.step >= self.granted and not position.evaluated
        else:
            permitted = self.ranks == 1 or event.step == self.granted
            legal = event.step == position.step + 1 and permitted and not position.stopping
        if not legal or event.rank in self._finished or event.rank not in range(self.ranks):
            what = "the evaluation after step" if event.evaluation else "step"
            raise IllegalMove(f"rank {event.rank} cannot finish {what} {event.step} at {position}")

    def _agree(self) -> Agreed:
        events = [self._finished.pop(rank) for rank in range(self.ranks)]
        step, evaluation, shape = events[0].step, events[0].evaluation, events[0].shape
        shape = None if evaluation else shape or self._shape
        stop, left = any(event.stop for event in events), any(event.left for event in events)
        self.position = self.position.after(step, evaluation, stop, left, shape)
        self._wants_snapshot |= all(event.can_snapshot for event in events)
        logged = means(add_up(event.logged for event in events))
        if shape is None:
            return Agreed(self.position, evaluation, logged)
        return Agreed(self.position, evaluation, logged, shape.samples, shape.bookmarks)

    def _between_steps(self) -> list[Command]:
        if self._halting:
            told, self._halted = self._halted, True
            return [] if told else [Halt()]
        following = self.position.step + 1
        if len(self._ready) == self.ranks and not self.position.stopping and not self._finished:
            self.granted = following
            shares = list(filter(None, self._ready.values()))
            self._ready.clear()
            self._shape = Shape.of(shares) if shares else None
            return [Go(following, self._shape and attrs.evolve(self._shape, bookmarks=()))]
        return []


class Relay:
    """Holds one host's votes until all its ranks have cast them, so that they travel together."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._held: list[Finished | Ready] = []
        self._cast = {Finished: 0, Ready: 0}

    def handle(self, vote: Finished | Ready) -> list[Finished | Ready]:
        self._held.append(vote)
        self._cast[type(vote)] += 1
        if self._cast[type(vote)] % self._ranks:
            return []
        votes, self._held = self._held, []
        return votes
