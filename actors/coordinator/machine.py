"""This module decides, with no I/O, when an attempt's ranks may begin a step and when it commits.

Invariants:
- A position is agreed only when every rank has reached it, and positions are agreed in order.
- With several ranks, a step begins only on `Go`, which waits until every rank has its samples. So
  no rank enters a collective that a peer cannot join, and a halt never cuts a step in two.
- Several ranks take each snapshot together. All hear of it at the same boundary, before its `Go`:
  with `Agreed` if it is wanted by then, and otherwise by `SnapshotNow`.
- A lone rank has nobody to agree with. It waits for no answer, and halts at its next boundary.
- A vote that stands for several ranks counts exactly as their own votes would.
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
    SnapshotAsked,
    SnapshotNow,
)
from tenure.actors.coordinator.votes import combined, logged_means
from tenure.job.cursor import Shape
from tenure.job.schedule import Position


class Coordinator:
    """A `Coordinator` counts the votes of all the ranks of one attempt, and returns commands.

    With several ranks, each step takes two votes. All are `Ready`, and hear `Go`. Then all have
    `Finished`, and hear `Agreed`. An evaluation takes only the second.
    """

    def __init__(self, attempt: int, ranks: int, position: Position) -> None:
        self.attempt = attempt
        self.ranks = ranks
        self.position = position
        """The last position that all ranks have agreed on."""
        self.granted = position.step
        """The last step that got its `Go`. It is under way if it is beyond `position`."""
        self._finished: dict[int, Finished] = {}
        """The votes on the step or evaluation that is under way, by their first rank."""
        self._shape: Shape | None = None
        """What the granted step holds, over all ranks."""
        self._ready: dict[int, Shape | None] = {}
        """The ranks that have asked to begin the step after the last one granted."""
        # These are sets of ranks, with one bit for each.
        self._everyone = (1 << ranks) - 1
        self._have_finished = self._have_stepped = self._are_ready = 0
        self._halting = False
        self._halted = False
        self._wants_snapshot = False

    def handle(self, event: Event) -> list[Command]:
        if event.attempt != self.attempt or (self._halted and self.ranks > 1):
            return []
        commands: list[Command] = []
        match event:
            case Finished():
                voters = self._voters(event)
                self._check(event, voters)
                self._finished[event.rank] = event
                self._have_finished |= voters
                if not event.evaluation:
                    self._have_stepped |= voters
                if self._have_finished == self._everyone:
                    commands.append(self._agree())
            case Ready(_, rank, step):
                voters, following = self._voters(event), self.position.step + 1
                if ahead := voters & self._have_stepped:
                    following += 1  # It is ahead of its peers, who have yet to finish that step.
                if step != following or ahead not in (0, voters):
                    raise IllegalMove(f"rank {rank} is ready for step {step}, not {following}")
                if step > self.granted:
                    self._ready[rank] = event.share
                    self._are_ready |= voters
            case HaltAsked():
                self._halting = True
            case SnapshotAsked(_, torn) if self.granted <= self.position.step:
                commands.append(SnapshotNow(self.position, again=torn == self.position))
            case SnapshotAsked():
                self._wants_snapshot = True
        if self.granted <= self.position.step:
            commands.extend(self._between_steps())
        return commands

    def _voters(self, vote: Finished | Ready) -> int:
        """Returns the set of ranks that a vote stands for."""
        if not 0 <= vote.rank < vote.rank + vote.ranks <= self.ranks:
            raise IllegalMove(f"{vote} is not of this attempt's {self.ranks} ranks")
        return ((1 << vote.ranks) - 1) << vote.rank

    def _check(self, event: Finished, voters: int) -> None:
        """Raises `IllegalMove` unless these ranks may finish this step or evaluation now."""
        position = self.position
        if event.evaluation:
            # A script may leave its loop after `Go`, without the update that would make a step.
            is_between_steps = event.left or position.step >= self.granted
            legal = event.step == position.step and is_between_steps and not position.evaluated
        else:
            permitted = self.ranks == 1 or event.step == self.granted
            legal = event.step == position.step + 1 and permitted and not position.stopping
        if not legal or voters & self._have_finished:
            what = "the evaluation after step" if event.evaluation else "step"
            raise IllegalMove(f"rank {event.rank} cannot finish {what} {event.step} at {position}")

    def _agree(self) -> Agreed:
        """Moves the position past what all the ranks have finished, and averages their logs."""
        vote = combined([self._finished.pop(rank) for rank in sorted(self._finished)])
        self._have_finished = self._have_stepped = 0
        evaluation = vote.evaluation
        shape = None if evaluation else vote.shape or self._shape
        self.position = self.position.after(vote.step, evaluation, vote.stop, vote.left, shape)
        is_asked, self._wants_snapshot = self._wants_snapshot or self._halting, False
        snapshot = self.ranks > 1 and (is_asked or vote.can_snapshot)
        logged = logged_means(vote)
        samples, bookmarks = (shape.samples, shape.bookmarks) if shape else (None, ())
        return Agreed(
            self.position, evaluation, logged, samples, bookmarks, snapshot, vote.arrivals
        )

    def _between_steps(self) -> list[Command]:
        """Returns `Halt` if that was asked for, or else `Go` if every rank is ready."""
        if self._halting:
            if self._halted:
                return []
            self._halted = True
            return [Halt()]
        following = self.position.step + 1
        if self._are_ready == self._everyone and not self.position.stopping and not self._finished:
            self.granted = following
            shares = list(filter(None, self._ready.values()))
            self._ready.clear()
            self._are_ready = 0
            self._shape = Shape.of(shares) if shares else None
            # The ranks have no use for the bookmarks, which may be large.
            return [Go(following, self._shape and attrs.evolve(self._shape, bookmarks=()))]
        return []
