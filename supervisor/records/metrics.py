"""This module writes and reads `metrics.jsonl`, which holds the numbers that a job logs.

Each line is one row: a step, a phase, and the numbers logged there. The rows are in strict order,
so a step that is replayed after a crash appears only once, and readers can bisect the file. When a
run continues from an earlier step, the later rows move to `metrics-superseded.jsonl`.
"""

import bisect
import json
import math
import os
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tenure.job.errors import JobError
from tenure.job.schedule import FAR, Position
from tenure.supervisor.records.curve import Curve
from tenure.supervisor.records.journal import append

PHASES = ("start", "train", "evaluation", "end")
_TRAIN, _EVALUATION = PHASES.index("train"), PHASES.index("evaluation")
_BEFORE_ALL = 0, -1
_MOST_CURVES = 32
_MOST_PENDING = 50_000
_MOST_RECENT = 2048

Place = tuple[int, int]
"""A place is a row's step and the index of its phase in `PHASES`. Rows are ordered by it."""


class Row(NamedTuple):
    """A `Row` is one line of the file. A number that was not finite is None in `logged`."""

    place: Place
    logged: dict[str, Any]


def end_of(step: int) -> Place:
    """Returns the last place that belongs to a step, which is that of its evaluation."""
    return step, _EVALUATION


def parse_row(line: bytes) -> Row | None:
    """Returns the line's row, or None if the line is torn or is not a row."""
    try:
        row = json.loads(line)
        place = int(row.pop("step")), PHASES.index(row.pop("phase"))
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    is_sound = all(isinstance(value, int | float | None) for value in row.values())
    return Row(place, row) if is_sound else None


def rows_between(path: Path, first: int, last: int) -> Iterator[Row]:
    """Yields the rows from step `first` to step `last`, inclusive.

    It finds the first of them by bisection, so a long file costs little more than a short one.
    """

    def step_after(file: BinaryIO, offset: int) -> int:
        """Returns the step of the first row that begins after this offset."""
        file.seek(offset)
        file.readline()
        return next((row.place[0] for row in map(parse_row, file) if row), FAR)

    if not path.exists():
        return
    with open(path, "rb") as file:
        offsets = range(file.seek(0, os.SEEK_END))
        found = bisect.bisect_left(offsets, first, key=lambda at: step_after(file, at))
        file.seek(max(found - 1, 0))  # This may be within a line, whose rest is then no row.
        for row in filter(None, map(parse_row, file)):
            if row.place[0] > last:
                return
            if row.place[0] >= first:
                yield row


class Metrics:
    """`Metrics` appends the rows of a live run, and keeps bounded summaries of them in memory.

    `latest` has each name's last value, `curves` has each name's `Curve`, and `recent` has the last
    rows. `path` is a function, since the run folder may be moved while the run is live.
    """

    def __init__(self, path: Callable[[], Path]) -> None:
        self.latest: dict[str, float | None] = {}
        self.curves: dict[str, Curve] = {}
        self.recent: OrderedDict[Place, dict[str, float | None]] = OrderedDict()
        self._path = path
        self._pending: list[str] = []
        self._written: Place = _BEFORE_ALL
        """The place of the last row so far. `add` ignores any row that is not after it."""

    def open(self, start: Position | None) -> None:
        """Takes up the file for a run that continues from `start`, or begins anew with None."""
        self._written = _BEFORE_ALL
        if start:
            self._written = start.step, _EVALUATION if start.evaluated else _TRAIN
        if self._path().exists():
            self._continue()

    def rewound(self, step: int) -> "Metrics":
        """Moves the rows after this step aside, and returns new `Metrics` to replace these.

        Reading the file again may take long, so it runs in a thread while these stay in use.
        """
        self.flush()
        metrics = Metrics(self._path)
        metrics._written = min(self._written, end_of(step))
        if self._path().exists():
            metrics._continue()
        return metrics

    def at(self, step: int) -> dict[str, float]:
        """Returns the finite numbers that a recent step and its evaluation have logged."""
        rows = (self.recent.get((step, phase), {}) for phase in (_TRAIN, _EVALUATION))
        return {name: value for row in rows for name, value in row.items() if value is not None}

    def add(self, step: int, phase: str, logged: dict[str, float]) -> None:
        """Queues a row for `flush`, unless it is the replay of a row that is already there."""
        place = step, PHASES.index(phase)
        if place <= self._written:
            return
        self._written = place
        if logged:
            finite = {name: v if math.isfinite(v) else None for name, v in logged.items()}
            self._pending.append(json.dumps({"step": step, "phase": phase, **finite}) + "\n")
            self._note(Row(place, finite))

    def flush(self) -> None:
        """Writes the queued rows. On a full disk they stay queued, up to a limit."""
        if self._pending and append(self._path(), "".join(self._pending).encode()):
            self._pending.clear()
        del self._pending[:-_MOST_PENDING]

    def _note(self, row: Row) -> None:
        """Adds a row to the summaries in memory."""
        self.recent[row.place] = row.logged
        if len(self.recent) > _MOST_RECENT:
            self.recent.popitem(last=False)
        for name, value in row.logged.items():
            if name not in self.curves:
                if len(self.curves) == _MOST_CURVES:
                    continue
                self.curves[name] = Curve()
            self.latest[name] = value
            if value is not None:
                self.curves[name].add(row.place[0], value)

    def _continue(self) -> None:
        """Reads the rows up to where the run continues, and moves aside those that it will redo."""
        with open(self._path(), "r+b") as file:
            for line in iter(file.readline, b""):
                row = parse_row(line)
                if (row and row.place > self._written) or not line.endswith(b"\n"):
                    end = file.tell() - len(line)
                    aside = self._path().with_name("metrics-superseded.jsonl")
                    if not append(aside, line + file.read()):
                        raise JobError(f"cannot write to {aside}; is the disk full?")
                    file.truncate(end)
                    return
                if row:
                    self._note(row)
