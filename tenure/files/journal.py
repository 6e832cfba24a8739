"""This module has the journal in which a rank notes what its loop writes, step by step.

A journal is a file of JSON lines. A `Change` is written before the change is made, so a kill cannot
come between them unseen. A `Milestone` follows each commit that has written anything, and has the
lengths of the files that the rank holds open. So the lines after the last milestone at or before a
position are all that has happened since, and they are found by reading backwards from the end. A
step that writes nothing adds nothing.
"""

import contextlib
import enum
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tenure.files.disk import REPLACING, Disk, Layer, files_in, size_of
from tenure.files.open_files import open_files
from tenure.files.records import FileRecords, append
from tenure.files.strays import Strays
from tenure.files.written import Trait, WrittenPaths

Order = tuple[int, bool]
"""A position, as `Position.order` gives it."""

_MOST_LENGTHS = 64
_BLOCK_BYTES = 1 << 14


class Act(enum.StrEnum):
    """What the loop does to a path."""

    WROTE = "wrote"
    APPENDED = "appended"
    REMOVED = "removed"
    MADE_FOLDER = "folder"


class Change(NamedTuple):
    """The loop is about to change the file at this place."""

    act: Act
    place: str
    size: int | None
    """The size that it has before. It is None if the file is new."""


class Milestone(NamedTuple):
    """The rank has reached a position, where the files that it holds open have these lengths."""

    step: int
    evaluated: bool
    lengths: dict[str, int]


class Closed(NamedTuple):
    """The rank has ended in good order, and left the files that it wrote with these lengths."""

    lengths: dict[str, int]


class JournalDisk(Layer):
    """The layer that a rank's loop writes through. It changes nothing, and notes everything.

    It notes places and not paths, so the supervisor can act on them without knowing the layers.
    """

    def __init__(
        self, lower: Disk, records: FileRecords, written: WrittenPaths, rank: int, ranks: int
    ) -> None:
        super().__init__(lower)
        self._records = records
        self._written = written
        self._strays = Strays(records)
        self._descriptor = records.open_for_appending(records.journal(rank))
        self._thread = threading.get_ident()
        self._held: dict[str, int] | None = None
        self._changed: dict[str, Act] = {}
        """The places that have been changed since the last milestone."""
        self._appended: dict[str, int] = {}
        """The lengths in which the rank has left the files that it opens anew to append."""
        self._is_lone = ranks == 1
        """Without other ranks, whoever else writes to a file is a stranger."""

    def write(self, path: str, flags: int) -> str:
        place = self.lower.write(path, flags)
        # Another thread writes when it gets round to it, so its lines belong to no certain step.
        is_appending = flags & os.O_APPEND and threading.get_ident() == self._thread
        if is_appending and not flags & os.O_TRUNC:
            self._note_appending(place)
        elif not (flags & os.O_EXCL and os.path.lexists(place)):
            self._note(Act.WROTE, place, is_new=self._strays.make_room(place))
        return place

    def mkdir(self, path: str, mode: int) -> None:
        # A lost step may have made it, and the replay does not expect to find it.
        if not (self.lower.exists(path) and self._strays.adopt(self.lower.find(path))):
            self.lower.mkdir(path, mode)
        self._note(Act.MADE_FOLDER, self.lower.find(path), is_new=True)

    def remove(self, path: str) -> None:
        self._note_removal(path)
        self.lower.remove(path)

    def rename(self, source: str, target: str) -> None:
        if self.lower.is_folder(source):
            is_new = self._strays.make_room(target) or not self.lower.exists(target)
            names = files_in(self.lower.find(source))
            self.lower.rename(source, target)
            place = self.lower.find(target)
            self._note(Act.MADE_FOLDER, place, is_new)
            for name in names:
                self._note(Act.WROTE, os.path.join(place, name), is_new=True)
        elif self.lower.exists(source):
            self._note_removal(source)
            self.write(target, REPLACING)
            self.lower.rename(source, target)
        else:
            self.lower.rename(source, target)  # This raises the right error.

    def is_stray(self, path: str) -> bool:
        return self._strays.has(self.lower.find(path))

    def mark(self, position: Order) -> None:
        """Notes that all so far belongs to the steps up to this position. Flush the files first."""
        held = open_files.lengths()
        if held == self._held and not self._changed:
            return
        changed, self._changed = self._changed, {}
        for place in held.keys() - (self._held or {}).keys():
            self._written.add(Trait.OWN, self.lower.path_of(place))
        for place, act in list(changed.items()):
            self._written.add(Trait.ROUTINE, place)
            if act is Act.APPENDED and place not in held:
                self._remember_length(place)
        self._held = held
        self._add(Milestone(*position, held))

    def close(self) -> None:
        """Notes how the files are left, so that what others write to them later is never cut."""
        places = *(self._held or ()), *list(self._changed)[:_MOST_LENGTHS]
        self._add(Closed(self._appended | {place: size_of(place) or 0 for place in places}))

    def _note_appending(self, place: str) -> None:
        known = self._appended.pop(place, None)
        if self._is_lone and known is not None and size_of(place) not in (known, None):
            self._written.add(Trait.SHARED, place)
        if self._changed.get(place) is not Act.APPENDED:
            self._note(Act.APPENDED, place)

    def _remember_length(self, place: str) -> None:
        if (size := size_of(place)) is not None:
            self._appended[place] = size
            if len(self._appended) > _MOST_LENGTHS:
                del self._appended[next(iter(self._appended))]

    def _note_removal(self, path: str) -> None:
        if self.lower.exists(path):
            self._note(Act.REMOVED, self.lower.find(path))

    def _note(self, act: Act, place: str, is_new: bool = False) -> None:
        self._appended.pop(place, None)
        self._changed[place] = act
        self._written.add(Trait.OWN, self.lower.path_of(place))
        self._add(Change(act, place, None if is_new else size_of(place)))

    def _add(self, line: Change | Milestone | Closed) -> None:
        append(self._descriptor, self._records.encode(line))


class JournalTail(NamedTuple):
    """What a journal says of the time since a position."""

    lengths: dict[str, int]
    """The lengths that the rank's open files had at that position."""
    first: dict[str, Change]
    """The first change to each place since."""
    rewritten: set[str]
    """The places that have had any other change than an addition at their end."""
    closed: dict[str, int] | None
    """How the rank left its files, if it ended in good order."""
    offset: int
    """Where the lines since that position begin."""


def read_tail(records: FileRecords, journal: Path, position: Order) -> JournalTail:
    """Reads a journal backwards, as far as the position."""
    lengths: dict[str, int] = {}
    first, rewritten, closed, offset, is_last = {}, set(), None, 0, True
    for end, line in _backwards(journal):
        with contextlib.suppress(ValueError):  # A power cut may have torn it.
            match records.decode(line):
                case [str(act), str(place), size]:
                    first[place] = Change(Act(act), place, size)
                    if act != Act.APPENDED:
                        rewritten.add(place)
                case [dict(left)] if is_last:
                    closed = left
                case [int(step), bool(evaluated), dict(held)] if (step, evaluated) <= position:
                    lengths, offset = held, end
                    break
        is_last = False
    return JournalTail(lengths, first, rewritten, closed, offset)


def _backwards(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yields each line with the offset of its end, from the last to the first."""
    with open(path, "rb") as file:
        start = end = file.seek(0, os.SEEK_END)
        partial = b""
        while start:
            size = min(start, _BLOCK_BYTES)
            start = file.seek(start - size)
            lines = (file.read(size) + partial).splitlines(keepends=True)
            partial = lines.pop(0) if start else b""
            for line in reversed(lines):
                yield end, line
                end -= len(line)


def tails_of(run: FileRecords, position: Order) -> Iterator[tuple[FileRecords, Path, JournalTail]]:
    """Yields what each rank's journal says since a position, on any host of this disk."""
    for records in (run, *run.relatives()):
        for journal in records.journals():
            yield records, journal, read_tail(records, journal, position)
