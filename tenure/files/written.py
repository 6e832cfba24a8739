"""This module remembers which paths the run's loop has written, in a bounded space.

A loop may write a new file at every step, and a start must not have to read a list of millions. So
the run remembers *patterns*, in which each number is replaced: `samples/#.png` stands for them all.
The patterns only decide what a set-up is shown and what is protected from it. Whatever moves or
cuts a file goes by its exact path in the journal.
"""

import contextlib
import enum
import os
import re

from tenure.files.records import FileRecords, append

_MOST_PATTERNS = 4096
# A number, or a name that `tempfile` or `uuid` has made up.
_VARYING = re.compile(r"(?<=/tmp)\w{8}|[0-9a-f]{8,}|\d+")


class Trait(enum.StrEnum):
    """What is known of the paths that have one pattern."""

    OWN = "own"
    """The loop has written such a path, or something inside it."""
    ROUTINE = "routine"
    """The set-up or a committed step has written it, so it is no crash dump."""
    SAVED = "saved"
    """`run.save` has written it."""
    SHARED = "shared"
    """Somebody else appends to it too."""


class WrittenPaths:
    """The patterns of what the run has written, on this host and on those that share its disk."""

    def __init__(self, records: FileRecords) -> None:
        self._records = records
        self._known: set[tuple[str, ...]] = set()
        self._descriptor: int | None = None
        self.reload()

    def reload(self) -> None:
        for records in (self._records, *self._records.relatives()):
            with contextlib.suppress(OSError):
                for line in records.written.read_text().splitlines():
                    self._known.add(tuple(line.split(" ", 1)))

    def has(self, trait: Trait, path: str) -> bool:
        return bool(self._known) and (trait, self._pattern(path)) in self._known

    def is_saved(self, path: str) -> bool:
        """Whether `run.save` has written this file, or the folder that it is in."""
        return self.has(Trait.SAVED, path) or self.has(Trait.SAVED, os.path.dirname(path))

    def add(self, trait: Trait, path: str) -> None:
        """Records a path. With `Trait.OWN` it records the folders above it too."""
        while (entry := (trait, self._pattern(path))) not in self._known:
            if len(self._known) >= _MOST_PATTERNS:
                return
            self._known.add(entry)
            if self._descriptor is None:
                self._descriptor = self._records.open_for_appending(self._records.written)
            append(self._descriptor, f"{' '.join(entry)}\n".encode())
            if trait is Trait.OWN:
                path = os.path.dirname(path)

    def _pattern(self, path: str) -> str:
        return pattern_of(self._records.shortened(path))


def pattern_of(path: str) -> str:
    return _VARYING.sub("#", path).encode("unicode_escape").decode()
