"""`metrics.jsonl`, in which a replayed step appears once, and a bounded summary for curves."""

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
_MOST_CURVES = 32
_MOST_PENDING = 50_000
_MOST_RECENT = 2048

Place = tuple[int, int]
"""A row's step, and the number of its phase."""


class Row(NamedTuple):
    place: Place
    logged: dict[str, Any]


def end_of(step: int) -> Place:
    return step, PHASES.index("evaluation")


def parse_row(line: bytes) -> Row | None:
    """None for a line that is no row."""
    try:
        row = json.loads(line)
        place = int(row.pop("step")), PHASES.index(row.pop("phase"))
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    is_sound = all(isinstance(value, int | float | None) for value in row.values())
    return Row(place, row) if is_sound else None


def rows_between(path: Path, first: int, last: int) -> Iterator[Row]:
    """It finds the first by bisection, so a long file costs no more than a short one."""

    def step_after(file: BinaryIO, offset: int) -> int:
        file.seek(offset)
        file.readline()
        return next((row.place[0] for row in map(parse_row, file) if row), FAR)

    if not path.exists():
        return
    with open(path, "rb") as file:
        offsets = range(file.seek(0, os.SEEK_END))
        file.seek(
            max(bisect.bisect_left(offsets, first, key=lambda at: step_after(file, at)) - 1, 0)
        )
        for row in filter(None, map(parse_row, file)):
            if row.place[0] > last:
                return
            if row.place[0] >= first:
                yield row


class Metrics:
    def __init__(self, path: Callable[[], Path]) -> None:
        """The run folder may move, so the path is asked for at each use."""
        self.latest: dict[str, float | None] = {}
        self.curves: dict[str, Curve] = {}
        self.recent: OrderedDict[Place, dict[str, float | None]] = OrderedDict()
        self._path = path
        self._pending: list[str] = []
        self._written = 0, -1

    def open(self, start: Position | None) -> None:
        self._written = (start.step, 1 + start.evaluated) if start else (0, -1)
        if self._path().exists():
            self._continue()

    def rewound(self, step: int) -> "Metrics":
        """Those that are to take our place. The rows after this step move aside."""
        self.flush()
        metrics = Metrics(self._path)
        metrics._written = min(self._written, end_of(step))
        if self._path().exists():
            metrics._continue()
        return metrics

    def at(self, step: int) -> dict[str, float]:
        """What a recent step and its evaluation have logged."""
        rows = (self.recent.get((step, phase), {}) for phase in (1, 2))
        return {name: value for row in rows for name, value in row.items() if value is not None}

    def add(self, step: int, phase: str, logged: dict[str, float]) -> None:
        place = step, PHASES.index(phase)
        if place <= self._written:
            return
        self._written = place
        if logged:
            finite = {name: v if math.isfinite(v) else None for name, v in logged.items()}
            self._pending.append(json.dumps({"step": step, "phase": phase, **finite}) + "\n")
            self._note(Row(place, finite))

    def flush(self) -> None:
        """Rows that a full disk refuses wait for room, up to a limit."""
        if self._pending and append(self._path(), "".join(self._pending).encode()):
            self._pending.clear()
        del self._pending[:-_MOST_PENDING]

    def _note(self, row: Row) -> None:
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
