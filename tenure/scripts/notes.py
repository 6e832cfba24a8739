"""This module stores what a script's run must remember whichever step it goes back to.

A framework's loggers write at once, and a restore does not take that back. So where they write, and
how far they have got, is kept in files in the run folder and not in the snapshot.
"""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tenure.actors.template.script import Script
from tenure.supervisor.records.folder import read_json, write_json

Value = TypeVar("Value")


class Notes:
    """Reads those files on any rank, and writes them on the one that `is_writer`."""

    def __init__(self, script: Script, is_writer: bool) -> None:
        self._folder = Path(script.directory, "script", f"{script.began_s:.3f}")
        self._is_writer = is_writer
        self._reported: list[int] | None = None

    def pin(self, key: Any, choose: Callable[[], Value]) -> Value:
        """What was chosen the first time, such as a logger's version number."""
        pins, key = read_json(self._folder / "pins.json") or {}, json.dumps(key)
        if key not in pins:
            pins[key] = choose()
            self._write("pins.json", pins)
        value: Value = pins[key]
        return value

    def has_reported(self, place: list[int]) -> bool:
        if self._reported is None:
            self._reported = (read_json(self._folder / "reported.json") or {}).get("place", [])
        return place <= self._reported

    def on_reported(self, place: list[int]) -> None:
        self._reported = place
        self._write("reported.json", {"place": place})

    def _write(self, name: str, value: object) -> None:
        if self._is_writer:
            with contextlib.suppress(OSError):
                self._folder.mkdir(parents=True, exist_ok=True)
            write_json(self._folder / name, value)
