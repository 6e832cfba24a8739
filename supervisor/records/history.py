"""Reads and writes `provenance/history.json`, and plans the route of a rewind from it.

The file says which code and which split each step had, and what rewinds have asked for. The names
of the fields of these classes are its keys, so they must not change.
"""

import contextlib
import itertools
from pathlib import Path

import attrs
import cattrs

from tenure.job.errors import JobError
from tenure.job.schedule import Position
from tenure.job.skips import Skips
from tenure.state import migrations
from tenure.supervisor.policy.events import Rewind
from tenure.supervisor.records.folder import RunFolder, read_json, replace_json


@attrs.frozen
class Stretch:
    """Consecutive steps with the same code and split, from this position to the next stretch."""

    step: int
    evaluated: bool
    code: str
    """The ID of their generation, under which its source is recorded."""
    microbatch: int | None
    ranks: int
    nodes: int

    @property
    def start(self) -> Position:
        return Position(self.step, self.evaluated)

    def runs_like(self, other: "Stretch") -> bool:
        return attrs.evolve(other, step=self.step, evaluated=self.evaluated) == self


@attrs.frozen
class Origin:
    """The `--from` file that the run began with, and the options that it was read with."""

    path: str
    step: int
    given_step: int | None
    advance_scheduler: bool
    time_ns: int
    """When the file was last changed, by which a later rewind knows that it is the same."""
    is_trusted: bool
    """Whether its pickles may be run."""

    def is_there(self) -> bool:
        return Path(self.path).exists() and Path(self.path).stat().st_mtime_ns == self.time_ns


@attrs.frozen
class Route:
    """The way to the end of some step: a checkpoint, and the steps to replay from there."""

    checkpoint: Path | None
    """It is None if the route starts at the run's own beginning."""
    first_step: int
    segments: list[tuple[Stretch, Position]]
    """Each stretch to replay, with the position at which it ends."""


@attrs.define
class History:
    """The contents of `history.json`."""

    stretches: list[Stretch] = attrs.Factory(list)
    reached: int = 0
    """The highest step that the run has committed since its last rewind."""
    origin: Origin | None = None
    skips: Skips | None = None
    """The run's skips. They overrule a checkpoint's, which may be older than their rewind."""
    rewind: Rewind | None = None
    """A rewind whose replay has not arrived yet, and which the next start must finish."""

    @classmethod
    def read(cls, folder: RunFolder) -> "History":
        path = folder.provenance / "history.json"
        try:
            if not path.exists():
                return cls()
            return cattrs.structure(migrations.upgrade_history(read_json(path)), cls)
        except (cattrs.BaseValidationError, TypeError):
            raise JobError(
                f"{path} is damaged; without it the run goes on, but cannot replay its past steps"
            ) from None

    def write(self, folder: RunFolder) -> None:
        """Replaces the file in one move, or raises `OSError`."""
        folder.provenance.mkdir(exist_ok=True)
        replace_json(folder.provenance / "history.json", cattrs.unstructure(self))

    def note(self, folder: RunFolder, stretch: Stretch) -> None:
        """Adds a stretch, in the place of whatever the run had done after that stretch's start."""
        kept = [each for each in self.stretches if each.start.order < stretch.start.order]
        if not kept or not kept[-1].runs_like(stretch):
            kept.append(stretch)
        if kept != self.stretches:
            self.stretches, self.reached = kept, stretch.step
            with contextlib.suppress(OSError):
                self.write(folder)

    def stretch_of(self, step: int) -> Stretch | None:
        return next((each for each in reversed(self.stretches) if each.step < step), None)

    def route(self, folder: RunFolder, step: int) -> Route:
        """Returns the shortest route to a step, or raises `JobError` and names one that exists."""
        bases: dict[int, Path | None] = dict(reversed(folder.reachable_checkpoints()))
        if self.origin.is_there() if self.origin else "source" not in folder.recorded():
            bases.setdefault(self.origin.step if self.origin else 0, None)
        # Steps can be replayed only from where the record of their code begins.
        known = self.stretches[0].step if self.stretches else None
        usable = [at for at in bases if at == step or (known is not None and known <= at < step)]
        if not usable:
            later = [at for at in bases if at > step]
            why = "no checkpoint comes before it"
            if any(at < step for at in bases):
                why = "the run folder has no record of the code that led to it"
            earliest = f"; the earliest after it that can be is {min(later)}" if later else ""
            raise JobError(f"step {step} cannot be reached, since {why}{earliest}")
        first, goal = max(usable), Position(step, evaluated=True)
        stretches = [each for each in self.stretches if each.start.order < goal.order]
        ends = itertools.chain((each.start for each in stretches[1:]), [goal])
        segments = [
            segment for segment in zip(stretches, ends, strict=False) if segment[1].step > first
        ]
        return Route(bases[first], first, segments)
