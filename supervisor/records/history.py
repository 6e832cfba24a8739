"""`provenance/history.json`: which code and split each step had, and what rewinds have asked."""

import contextlib
import itertools
from pathlib import Path

import attrs
import cattrs

from tenure.job.errors import JobError
from tenure.job.schedule import Position
from tenure.job.skips import Skips
from tenure.supervisor.policy.events import Rewind
from tenure.supervisor.records.folder import RunFolder, read_json, replace_json


@attrs.frozen
class Stretch:
    """The steps after this position, up to the next stretch's."""

    step: int
    evaluated: bool
    code: str
    """The tag of its record."""
    microbatch: int | None
    ranks: int
    nodes: int

    @property
    def start(self) -> Position:
        return Position(self.step, self.evaluated)


@attrs.frozen
class Origin:
    """The `--from` file that the run began with."""

    path: str
    step: int
    given_step: int | None
    advance_scheduler: bool
    time_ns: int
    is_trusted: bool = True
    """A record without this is of a file whose pickles have been run already."""

    def is_there(self) -> bool:
        return Path(self.path).exists() and Path(self.path).stat().st_mtime_ns == self.time_ns


@attrs.frozen
class Route:
    """How to reach the end of a step."""

    checkpoint: Path | None
    """None for the run's own beginning."""
    first_step: int
    segments: list[tuple[Stretch, Position]]


@attrs.define
class History:
    stretches: list[Stretch] = attrs.Factory(list)
    reached: int = 0
    origin: Origin | None = None
    skips: Skips | None = None
    """They overrule a checkpoint's, which may be from before the rewind that asked for them."""
    rewind: Rewind | None = None
    """One whose replay has not arrived."""

    @classmethod
    def read(cls, folder: RunFolder) -> "History":
        path = folder.provenance / "history.json"
        try:
            return cattrs.structure(read_json(path), cls) if path.exists() else cls()
        except (cattrs.BaseValidationError, TypeError):
            raise JobError(
                f"{path} is damaged; without it the run goes on, but cannot replay its past steps"
            ) from None

    def write(self, folder: RunFolder) -> None:
        """Raises `OSError`."""
        folder.provenance.mkdir(exist_ok=True)
        replace_json(folder.provenance / "history.json", cattrs.unstructure(self))

    def note(self, folder: RunFolder, stretch: Stretch) -> None:
        """Whatever came after its start has been done again."""
        kept = [each for each in self.stretches if each.start.order < stretch.start.order]
        if not kept or attrs.astuple(kept[-1])[2:] != attrs.astuple(stretch)[2:]:
            kept.append(stretch)
        if kept != self.stretches:
            self.stretches, self.reached = kept, stretch.step
            with contextlib.suppress(OSError):
                self.write(folder)

    def stretch_of(self, step: int) -> Stretch | None:
        return next((each for each in reversed(self.stretches) if each.step < step), None)

    def route(self, folder: RunFolder, step: int) -> Route:
        """Raises `JobError`, with the earliest step that can be reached."""
        bases: dict[int, Path | None] = dict(reversed(folder.reachable_checkpoints()))
        if self.origin.is_there() if self.origin else "source" not in folder.recorded():
            bases.setdefault(self.origin.step if self.origin else 0, None)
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
