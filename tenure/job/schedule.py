"""Where a run is, and what comes next."""

from collections.abc import Iterator
from typing import Any

import attrs

from tenure.job.cursor import Cursor, Shape

TRAINING = ""
"""The source of training samples. Any other source is the name of an evaluation set."""

FAR = 1 << 40
"""Stands for a count of steps or of groups that is not known."""


@attrs.frozen(slots=False)
class Position:
    """A boundary between steps. One with an evaluation has two positions: before it and after."""

    step: int = 0
    evaluated: bool = False
    stopping: bool = False
    """`run.stop()` or `break` has made this step the last."""
    cursor: Cursor = attrs.field(default=Cursor(), eq=False, repr=False)

    @property
    def order(self) -> tuple[int, bool]:
        return self.step, self.evaluated

    @property
    def ends_epoch(self) -> bool:
        """Whether this step has ended one unannounced."""
        return self.cursor.epoch > 0 and self.cursor.start == self.step

    def after(
        self, step: int, evaluation: bool, stop: bool, left: bool, shape: Shape | None
    ) -> "Position":
        cursor = self.cursor.after(step, shape) if shape and not evaluation else self.cursor
        return Position(step, evaluation or left, self.stopping or stop or left, cursor)

    def to_block(self) -> dict[str, Any]:
        """As a checkpoint records it."""
        block = {"step": self.step, "evaluated": self.evaluated, "stopping": self.stopping}
        return block if self.cursor == Cursor() else {**block, "cursor": self.cursor.to_plain()}

    @classmethod
    def from_block(cls, block: dict[str, Any]) -> "Position":
        cursor = Cursor.from_plain(block["cursor"]) if "cursor" in block else Cursor()
        return cls(block["step"], block["evaluated"], block["stopping"], cursor)


@attrs.frozen
class Batches:
    """Which samples each step has. Nothing else turns steps into sample IDs."""

    size: int

    def end(self, step: int) -> int:
        """The first ID after this step's. Step 0 has none."""
        return step * self.size

    def ids(self, step: int) -> range:
        return range(self.end(step - 1), self.end(step))

    def share(self, step: int, ranks: int, rank: int) -> range:
        places = share(self.size, ranks, rank)
        return self.ids(step)[places.start : places.stop]


@attrs.frozen
class Schedule:
    batch_size: int
    """Places in a step."""
    total_steps: int | None
    """None if the run ends after `epochs` of unknown length."""
    epoch_steps: int | None = None
    """None for an endless dataset, and where epochs end unannounced."""
    evaluates: bool = False
    evaluate_every: int | None = None
    evaluate_initially: bool = False
    drop_last: bool = True
    """Also true where the batches divide an epoch evenly, so that no step is short."""
    outlasts_hosts: bool = False
    """Each host drops its last incomplete portion of a stream, and the others read on."""
    is_open: bool = False
    """Its epochs end unannounced."""
    epochs: int | None = None
    evaluate_at_epochs: bool = False

    @property
    def batches(self) -> Batches:
        return Batches(self.batch_size)

    @property
    def is_regular(self) -> bool:
        """Whether each step is known to be full before it is loaded."""
        return self.drop_last and not self.is_open

    @property
    def end_step(self) -> int:
        return FAR if self.total_steps is None else self.total_steps

    def is_last(self, position: Position) -> bool:
        is_through = self.epochs is not None and position.cursor.epoch >= self.epochs
        return position.stopping or position.step >= self.end_step or is_through

    def evaluation_due(self, position: Position) -> bool:
        if position.evaluated or not self.evaluates:
            return False
        if self.is_last(position) or (self.evaluate_at_epochs and position.ends_epoch):
            return True
        if position.step == 0:
            return self.evaluate_initially
        return self.evaluate_every is not None and position.step % self.evaluate_every == 0

    def is_final(self, position: Position) -> bool:
        return self.is_last(position) and not self.evaluation_due(position)

    def has_reached(self, position: Position, goal: Position) -> bool:
        """A goal that is `evaluated` takes in the evaluation after its step, if there is one."""
        is_due = goal.evaluated and position.step == goal.step and self.evaluation_due(position)
        return position.step >= goal.step and not is_due

    def horizon(self, position: Position) -> int:
        """The last step that can run from here without a foreseen evaluation coming first."""
        if self.is_last(position) or self.evaluation_due(position):
            return position.step
        if self.evaluate_every is None:
            return self.end_step
        following = (position.step // self.evaluate_every + 1) * self.evaluate_every
        return min(following, self.end_step)

    def epoch(self, position: Position) -> int:
        """That of the step which has led to this position."""
        if self.is_open:
            return position.cursor.epoch - position.ends_epoch
        return max(position.step - 1, 0) // self.epoch_steps if self.epoch_steps else 0


def share(batch_size: int, ranks: int, rank: int) -> range:
    """A rank's places within a batch. Shares are contiguous and differ by at most one."""
    size, extra = divmod(batch_size, ranks)
    first = rank * size + min(rank, extra)
    return range(first, first + size + (rank < extra))


def split(samples: range, size: int | None) -> list[range]:
    """Consecutive parts of `size`, of which the last may be short."""
    size = size or len(samples)
    return [samples[start : start + size] for start in range(0, len(samples), size)]


@attrs.frozen
class Portion:
    """One host's part of every batch. Its ledger numbers those samples without gaps, by *place*."""

    batch_size: int
    first: int
    count: int

    @classmethod
    def of(cls, batch_size: int, ranks: int, own: range) -> "Portion":
        first = share(batch_size, ranks, own[0]).start
        return cls(batch_size, first, share(batch_size, ranks, own[-1]).stop - first)

    @property
    def is_whole(self) -> bool:
        return self.count == self.batch_size

    @property
    def places(self) -> Batches:
        """Which places each step has."""
        return Batches(self.count)

    def id_at(self, place: int) -> int:
        steps, at = divmod(place, self.count)
        return steps * self.batch_size + self.first + at

    def place_of(self, sample_id: int) -> int:
        steps, at = divmod(sample_id, self.batch_size)
        return steps * self.count + at - self.first

    def ids(self, place: int, count: int) -> Iterator[range]:
        """The IDs at `count` places from this one, as consecutive runs."""
        while count:
            size = count if self.is_whole else min(count, self.count - place % self.count)
            yield range(self.id_at(place), self.id_at(place) + size)
            place, count = place + size, count - size
