"""A tracker's process. It follows `metrics.jsonl`, and passes on each row that the tracker lacks.

Invariants:
- Where a tracker stands is asked of the tracker, so a kill at any moment repeats and drops nothing.
- A step that is done again after a restart is not sent again. One that is after a rewind is.
"""

import importlib
import math
import os
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tenure.actors.runtime.actor import Actor
from tenure.actors.sidecars import TRACKER, CatchUp
from tenure.supervisor.records.folder import RunFolder, read_json
from tenure.supervisor.records.metrics import PHASES, Place, Row, end_of, parse_row

_ROUND_BYTES = 1 << 18


class Mark(NamedTuple):
    """How far a tracker has got."""

    rewinds: int = 0
    step: int = 0
    phase: int = -1

    @property
    def place(self) -> Place:
        return self.step, self.phase


class Sink(Protocol):
    mark: Mark
    """As it was found, or as `rewind` has left it."""

    def rewind(self, mark: Mark) -> None:
        """The steps after this mark have been taken back."""

    def send(self, rows: list[Row], mark: Mark) -> None: ...

    def close(self, state: str) -> None: ...


class Tracker(Actor):
    accepts = TRACKER.accepts

    def __init__(self, path: str, name: str) -> None:
        os.nice(10)
        self._folder = RunFolder(Path(path))
        module = importlib.import_module(f"tenure.actors.trackers.to_{name}")
        self._sink: Sink = module.Sink(self._folder)
        self._mark, self._offset = self._sink.mark, 0
        self._phases: dict[str, int] = {}

    def receive(self, message: CatchUp) -> bool:
        lines: list[bytes] = []
        if self._folder.metrics.exists():
            with open(self._folder.metrics, "rb") as file:
                file.seek(self._offset)
                lines = [line for line in file.readlines(_ROUND_BYTES) if line.endswith(b"\n")]
        # After the rows, which are then known to be from before any rewind that is not listed.
        rewinds = self._folder.recorded().get("rewinds", [])
        if missed := rewinds[self._mark.rewinds :]:
            self._sink.rewind(Mark(len(rewinds), *min(self._mark.place, end_of(min(missed)))))
            self._mark, self._offset = self._sink.mark, 0
            return True
        rows = map(self._named, filter(None, map(parse_row, lines)))
        if new := [row for row in rows if row.place > self._mark.place]:
            self._mark = Mark(self._mark.rewinds, *new[-1].place)
            self._sink.send(new, self._mark)
        self._offset += (size_bytes := sum(map(len, lines)))
        if message.is_last and not size_bytes:
            self._sink.close(last_state(self._folder))
        return size_bytes > (0 if message.is_last else _ROUND_BYTES // 2)

    def _named(self, row: Row) -> Row:
        """A name that two phases log would have two values at one step."""
        phase, logged = row.place[1], dict[str, Any]()
        for name, value in row.logged.items():
            is_own = self._phases.setdefault(name, phase) == phase
            logged[name if is_own else f"{PHASES[phase]}/{name}"] = (
                math.nan if value is None else value
            )
        return Row(row.place, logged)


def last_state(folder: RunFolder) -> str:
    return str((read_json(folder.status) or {}).get("state"))
