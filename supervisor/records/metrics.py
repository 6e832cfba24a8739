"""`metrics.jsonl`, in which a replayed step appears once, and a bounded summary for curves."""

import json
import math
from collections.abc import Callable
from pathlib import Path

from ...actors.errors import JobError
from ...actors.schedule import Position
from .journal import append

_PHASES = ("start", "train", "evaluation", "end")
_MOST_POINTS = 256
_MOST_CURVES = 32
_MOST_PENDING = 50_000


class Curve:
    """Means over equal stretches of a series. The stretches double in length as it grows."""

    def __init__(self) -> None:
        self._buckets: list[list[float]] = []  # Last step, sum, count.
        self._width = 1

    def add(self, step: int, value: float) -> None:
        buckets = self._buckets
        if buckets and buckets[-1][2] < self._width:
            buckets[-1] = [step, buckets[-1][1] + value, buckets[-1][2] + 1]
            return
        if len(buckets) == _MOST_POINTS:
            pairs = zip(buckets[::2], buckets[1::2], strict=True)
            buckets[:] = [[b[0], a[1] + b[1], a[2] + b[2]] for a, b in pairs]
            self._width *= 2
        buckets.append([step, value, 1])

    def points(self) -> list[tuple[float, float]]:
        return [(step, float(f"{total / count:.6g}")) for step, total, count in self._buckets]


class Metrics:
    def __init__(self, path: Callable[[], Path]) -> None:
        """The run folder may move, so the path is asked for at each use."""
        self.latest: dict[str, float | None] = {}
        self.curves: dict[str, Curve] = {}
        self._path = path
        self._pending: list[str] = []
        self._written = 0, -1

    def open(self, start: Position | None) -> None:
        self._written = (start.step, 1 + start.evaluated) if start else (0, -1)
        if self._path().exists():
            self._continue()

    def add(self, step: int, phase: str, logged: dict[str, float]) -> None:
        place = step, _PHASES.index(phase)
        if place <= self._written:
            return
        self._written = place
        if logged:
            finite = {name: v if math.isfinite(v) else None for name, v in logged.items()}
            self._pending.append(json.dumps({"step": step, "phase": phase, **finite}) + "\n")
            self._note(step, finite)

    def flush(self) -> None:
        """Rows that a full disk refuses wait for room, up to a limit."""
        if self._pending and append(self._path(), "".join(self._pending).encode()):
            self._pending.clear()
        del self._pending[:-_MOST_PENDING]

    def _note(self, step: int, logged: dict[str, float | None]) -> None:
        for name, value in logged.items():
            if name not in self.curves:
                if len(self.curves) == _MOST_CURVES:
                    continue
                self.curves[name] = Curve()
            self.latest[name] = value
            if value is not None:
                self.curves[name].add(step, value)

    def _continue(self) -> None:
        """Reads the rows up to where the run continues, and moves aside those that it will redo."""
        with open(self._path(), "r+b") as file:
            for line in iter(file.readline, b""):
                try:
                    row = json.loads(line)
                    step, phase = row.pop("step"), _PHASES.index(row.pop("phase"))
                    later = (step, phase) > self._written
                    if not later:
                        self._note(step, row)
                except (ValueError, LookupError, TypeError, AttributeError):
                    later = False
                if later or not line.endswith(b"\n"):
                    end = file.tell() - len(line)
                    aside = self._path().with_name("metrics-superseded.jsonl")
                    if not append(aside, line + file.read()):
                        raise JobError(f"cannot write to {aside}; is the disk full?")
                    file.truncate(end)
                    return
