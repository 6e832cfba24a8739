"""This module writes and reads `metrics.jsonl`, which holds the numbers that a job logs.

Each line is one row: a step, a phase, and the numbers logged there. The rows are in strict order,
so a step that is replayed after a crash appears only once, and readers can bisect the file. When a
run continues from an earlier step, the later rows move to `metrics-superseded.jsonl`.

Nothing here reads more of a long file than of a short one. The summary of the earlier rows comes
from the file's index, which `metrics_index` describes.
"""

import bisect
import contextlib
import json
import math
import os
import shutil
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tenure.job.errors import JobError
from tenure.job.schedule import FAR, Position
from tenure.supervisor.records.curve import Bucket, Curve, extremes
from tenure.supervisor.records.folder import stamp_of
from tenure.supervisor.records.journal import append
from tenure.supervisor.records.metrics_index import OUTLINE_BUCKETS, IndexWriter, MetricsIndex

PHASES = ("start", "train", "evaluation", "end")
_TRAIN, _EVALUATION = PHASES.index("train"), PHASES.index("evaluation")
_BEFORE_ALL = 0, -1
_MOST_CURVES = 32
_MOST_NAMES = 20_000
_MOST_PENDING_BYTES = 16 << 20
_MOST_RECENT_BYTES = 1 << 18
_COPIED_BYTES = 1 << 20
_NUMBER_TYPES = frozenset((int, float, bool, type(None)))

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
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        return None
    return Row(place, row) if _NUMBER_TYPES.issuperset(map(type, row.values())) else None


def rows_between(path: Path, first: int, last: int) -> Iterator[Row]:
    """Yields the rows from step `first` to step `last`, inclusive."""
    if not path.exists():
        return
    with open(path, "rb") as file:
        _seek_step(file, first)
        for row in filter(None, map(parse_row, file)):
            if row.place[0] > last:
                return
            if row.place[0] >= first:
                yield row


def copy_rows(source: Path, target: Path, first: int, last: int) -> None:
    """Makes a file of the rows from step `first` to step `last`, inclusive."""
    with open(target, "wb") as file:
        file.writelines(map(_line_of, rows_between(source, first, last)))


def copy_until(source: Path, target: Path, step: int) -> None:
    """Makes a file of all the rows up to the end of a step, without parsing more than a few."""
    with open(source, "rb") as file, open(target, "wb") as copy:
        _seek_step(file, step)
        end = file.tell()
        for line in file:
            row = parse_row(line)
            if (row and row.place > end_of(step)) or not line.endswith(b"\n"):
                break
            end += len(line)
        file.seek(0)
        while block := file.read(min(end - file.tell(), _COPIED_BYTES)):
            copy.write(block)


def summary_of(path: Path) -> "Summary":
    """Returns the summary of all the rows in a file, and changes nothing."""
    index = MetricsIndex(lambda: path)
    index.load((FAR, len(PHASES)))
    summary = Summary(index.state())
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(index.last.end)
        for row in filter(None, map(parse_row, file)):
            summary.add(row)
    return summary


def read_window(path: Path, name: str, first: int, last: int) -> list[tuple[int, float]]:
    """Returns the extremes of one curve from step `first` to step `last`, inclusive.

    A narrow window is read row by row, and so shows single steps. Of a wide one only the ends are.
    """
    index = MetricsIndex(lambda: path)
    index.load((last, len(PHASES)))
    if not (found := index.outline(name, first)):
        return extremes(_buckets(rows_between(path, first, last), name, Curve()))
    before, middle = found
    head = (row for row in rows_between(path, first, before.step) if row.place <= before.place)
    tail = (
        row for row in rows_between(path, index.last.step, last) if row.place > index.last.place
    )
    start, end = (_buckets(rows, name, Curve(OUTLINE_BUCKETS)) for rows in (head, tail))
    return extremes([*start, *middle, *end])


def skip_to(path: Path, place: Place) -> tuple[int, dict[str, int]]:
    """Returns an offset shortly before the first row after a place, and `Summary.first_phases`.

    The phases are those of the rows before that offset.
    """
    index = MetricsIndex(lambda: path)
    index.load(place)
    state = index.state()
    return index.last.end, state["first_phases"] if state else {}


class Summary:
    """A `Summary` holds what is known of all the rows so far, in bounded memory."""

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        """Begins with no rows, or with those of a `state` that `end_block` has stored."""
        state = state or {"place": _BEFORE_ALL, "latest": {}, "curves": {}, "first_phases": {}}
        self.place: Place = tuple(state["place"])
        """The highest place of any row."""
        self.latest: dict[str, float | None] = state["latest"]
        self.curves = {name: Curve.from_plain(plain) for name, plain in state["curves"].items()}
        self.first_phases: dict[str, int] = state["first_phases"]
        """The phase that was the first to log each name, by which the trackers name a curve."""
        self._outline = {name: Curve(OUTLINE_BUCKETS) for name in self.curves}
        """The curves of the rows since the index's last block."""

    def add(self, row: Row) -> None:
        (step, phase), logged = row
        self.place = max(self.place, row.place)
        if not logged.keys() <= self.first_phases.keys():
            for name in logged:
                if len(self.first_phases) < _MOST_NAMES:
                    self.first_phases.setdefault(name, phase)
                if name not in self.curves and len(self.curves) < _MOST_CURVES:
                    self.curves[name], self._outline[name] = Curve(), Curve(OUTLINE_BUCKETS)
        for name, curve in self.curves.items():
            if name in logged:
                value = self.latest[name] = logged[name]
                if value is not None:
                    curve.add(step, value)
                    self._outline[name].add(step, value)

    def end_block(self, index: IndexWriter) -> None:
        """Stores the summary in the index, which must have been given the same rows."""
        state = {
            "place": self.place,
            "latest": self.latest,
            "curves": {name: curve.to_plain() for name, curve in self.curves.items()},
            "first_phases": self.first_phases,
        }
        outline = {name: curve.buckets for name, curve in self._outline.items()}
        index.end_block(self.place, state, outline)
        self._outline = {name: Curve(OUTLINE_BUCKETS) for name in self.curves}


class Metrics:
    """`Metrics` appends the rows of a live run, and keeps their `Summary` and their index.

    `path` is a function, since the run folder may be moved while the run is live.
    """

    def __init__(self, path: Callable[[], Path]) -> None:
        self._path = path
        self._summary = Summary()
        self._index = IndexWriter(path)
        self._pending: deque[bytes] = deque()
        self._written: Place = _BEFORE_ALL
        """The place of the last row so far. `add` ignores any row that is not after it."""
        self._recent: OrderedDict[Place, tuple[Row, int]] = OrderedDict()
        """All the rows after `_forgotten`, each with the size of its line."""
        self._recent_bytes = 0
        self._forgotten: Place = _BEFORE_ALL
        self._looked_up: tuple[Place, int] | None = None
        """The last place that was looked up in the file, and the offset of the rows from there."""

    @property
    def latest(self) -> dict[str, float | None]:
        """The last value of each name that has a curve."""
        return self._summary.latest

    @property
    def curves(self) -> dict[str, Curve]:
        return self._summary.curves

    def open(self, start: Position | None) -> None:
        """Takes up the file for a run that continues from `start`, or begins anew with None."""
        if start:
            self._continue((start.step, _EVALUATION if start.evaluated else _TRAIN))
        else:
            self._continue(_BEFORE_ALL)

    def rewound(self, step: int) -> "Metrics":
        """Moves the rows after this step aside, and returns new `Metrics` to replace these.

        Moving many rows may take long, so it runs in a thread while these stay in use.
        """
        self.flush()
        metrics = Metrics(self._path)
        metrics._continue(min(self._written, end_of(step)))
        return metrics

    def at(self, step: int) -> dict[str, float]:
        """Returns the finite numbers that a step and its evaluation have logged."""
        rows = (self.logged_at((step, phase)) for phase in (_TRAIN, _EVALUATION))
        return {name: value for row in rows for name, value in row.items() if value is not None}

    def logged_at(self, place: Place) -> dict[str, float | None]:
        """Returns the numbers of the row at a place, or none if there is no such row."""
        if place > self._forgotten:
            return self._recent[place][0].logged if place in self._recent else {}
        self.flush()
        with contextlib.suppress(OSError), open(self._path(), "rb") as file:
            return self._look_up(file, place)
        return {}

    def add(self, step: int, phase: str, logged: dict[str, float]) -> None:
        """Queues a row for `flush`, unless it is the replay of a row that is already there."""
        place = step, PHASES.index(phase)
        if place <= self._written:
            return
        self._written = place
        if logged:
            row = Row(place, {name: v if math.isfinite(v) else None for name, v in logged.items()})
            self._pending.append(_line_of(row))
            self._note(row, len(self._pending[-1]))

    def flush(self) -> None:
        """Writes the queued rows. On a full disk they stay queued, up to a limit."""
        if not self._pending:
            return
        lines = b"".join(self._pending)
        with self._index.changing():
            if append(self._path(), lines):
                self._pending.clear()
                if self._index.add(lines):
                    self._summary.end_block(self._index)
                return
        size_bytes = len(lines)
        while size_bytes > _MOST_PENDING_BYTES:
            size_bytes -= len(self._pending.popleft())
            self._index.is_stopped = True  # The summary now has a row that the file never will.

    def _note(self, row: Row, size_bytes: int) -> None:
        """Adds a row to the summary, and to the recent rows."""
        self._summary.add(row)
        self._recent_bytes += size_bytes - self._recent.pop(row.place, (row, 0))[1]
        self._recent[row.place] = row, size_bytes
        # A snapshot asks for the last step and its evaluation, so those stay however wide they are.
        while self._recent_bytes > _MOST_RECENT_BYTES and len(self._recent) > len(PHASES):
            place, (_, freed_bytes) = self._recent.popitem(last=False)
            self._forgotten = max(self._forgotten, place)
            self._recent_bytes -= freed_bytes

    def _look_up(self, file: BinaryIO, place: Place) -> dict[str, float | None]:
        """Finds a row in the file. A replay asks for one after another, and needs no bisection."""
        if self._looked_up and self._looked_up[0] <= place <= end_of(self._looked_up[0][0] + 1):
            file.seek(self._looked_up[1])
        else:
            _seek_step(file, place[0])
        for line in iter(file.readline, b""):
            if (row := parse_row(line)) and row.place >= place:
                self._looked_up = place, file.tell() - len(line)
                return row.logged if row.place == place else {}
        return {}

    def _continue(self, place: Place) -> None:
        """Takes up the summary of the rows up to a place, and moves aside the rows after it."""
        self._written, index = place, IndexWriter(self._path)
        index.load(place)
        self._index, self._summary = index, Summary(index.state())
        self._forgotten = index.last.place
        index.cut()
        if not self._path().exists():
            return
        with open(self._path(), "r+b") as file:
            end = file.seek(index.last.end)
            for line in file:
                row = parse_row(line)
                if (row and row.place > place) or not line.endswith(b"\n"):
                    break
                end += len(line)
                if row:
                    self._note(row, len(line))
                if index.add(line):
                    self._summary.end_block(index)
            with index.changing():
                if file.seek(0, os.SEEK_END) > end:
                    _move_aside(file, end, self._path().with_name("metrics-superseded.jsonl"))


def _line_of(row: Row) -> bytes:
    (step, phase), logged = row
    return json.dumps({"step": step, "phase": PHASES[phase], **logged}).encode() + b"\n"


def _seek_step(file: BinaryIO, step: int) -> None:
    """Moves to just before the first row of this step or a later one, by bisection.

    That may be within a line, whose rest is then no row.
    """

    def step_after(offset: int) -> int:
        """Returns the step of the first row that begins after this offset."""
        file.seek(offset)
        file.readline()
        return next((row.place[0] for row in map(parse_row, file) if row), FAR)

    offsets = range(file.seek(0, os.SEEK_END))
    file.seek(max(bisect.bisect_left(offsets, step, key=step_after) - 1, 0))


def _buckets(rows: Iterable[Row], name: str, curve: Curve) -> list[Bucket]:
    """Adds the rows' values of one name to a curve, and returns its buckets."""
    for row in rows:
        if (value := row.logged.get(name)) is not None:
            curve.add(row.place[0], value)
    return curve.buckets


def _move_aside(file: BinaryIO, offset: int, aside: Path) -> None:
    """Moves all after an offset to the end of another file, or raises `JobError` and moves none."""
    size_bytes = stamp_of(aside)[0]
    file.seek(offset)
    try:
        with open(aside, "ab") as target:
            shutil.copyfileobj(file, target)
    except OSError:
        with contextlib.suppress(OSError):
            os.truncate(aside, size_bytes)
        raise JobError(f"cannot write to {aside}; is the disk full?") from None
    file.truncate(offset)
