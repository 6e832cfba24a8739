"""This module gives a new fork the files that the first run had at the fork's step.

It is a rewind of the user's files, done on copies. The first run's journals say what was there at
the step, and how long each log was. The fork gets those journals too, with the places of its own
copies, so that it can be rewound to before the step.

Invariants:
- Nothing of the first run's is changed, and that run may be live.
- Every place in the fork's journals lies in the fork's run folder.
- A file of weights from a later step is never passed off as the step's.
"""

import contextlib
import functools
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import attrs

from tenure.files.disk import Disk, is_within, size_of
from tenure.files.fork_disk import ForkDisk, disk_of
from tenure.files.journal import Act, Change, Closed, JournalTail, Milestone, tails_of
from tenure.files.records import FileRecords
from tenure.files.rules import FileRules, ForkRules
from tenure.files.scratch import Scratch
from tenure.files.strays import is_checkpoint
from tenure.files.written import Trait, WrittenPaths, pattern_of

_MOST_PATTERNS = 4096


@attrs.frozen
class InheritedFiles:
    """What a fork has got of the first run's files."""

    rules: ForkRules
    emptied: list[str]
    """The paths of the files that the first run has removed since the step, and of the files of
    weights that it has overwritten, unless the replay has written them again. The fork's code can
    remove them, but not load them."""
    later: list[str]
    """The paths of the other files that it has overwritten, which come as they are now."""


@attrs.frozen
class ReplayedFiles:
    """What the replay that has led to the fork's step has written, in its scratch run folder."""

    folder: Path
    after_step: int
    """It has the writes of the steps after this one."""

    def place_of(self, path: str, run_folder: str) -> str:
        """Returns where the replay has put a file that the run had at this path."""
        if is_within(path, run_folder):
            path = str(self.folder) + path.removeprefix(run_folder)
        return _scratch_of(self.folder).place_of(path)


def named_paths(home: str, values: Iterable[str], earlier_values: Iterable[str]) -> ForkRules:
    """Returns the rules for a fork whose arguments have these values, where the first had those.

    Any value may be a path. One that is not does no harm, since nothing is ever written to it.
    """

    def paths(texts: Iterable[str]) -> set[str]:
        return {os.path.abspath(os.path.join(home, os.path.expanduser(text))) for text in texts}

    def is_free(path: str) -> bool:
        return not os.listdir(path) if os.path.isdir(path) else not os.path.lexists(path)

    new = sorted(
        path for path in paths(values) - paths(earlier_values) if not is_within(home, path)
    )
    return ForkRules(home=home, own=tuple(filter(is_free, new)), shown=tuple(new))


def inherit_files(
    first: FileRecords,
    earlier: ForkRules | None,
    fork: FileRecords,
    rules: ForkRules,
    step: int,
    replayed: ReplayedFiles | None = None,
) -> InheritedFiles:
    """Copies the files and the journals. `earlier` has the first run's rules, if it is a fork too.

    The result has `rules` with all that the fork needs in order to know the first run's outputs.
    """
    heir = _Heir(first, earlier, fork, rules, step)
    heir.copy()
    emptied, later = heir.take_back(replayed)
    patterns = {*heir.patterns(), *(earlier.patterns if earlier else ())}
    since_ns = earlier.since_ns if earlier else _time_ns(first.entered)
    rules = attrs.evolve(
        rules, patterns=tuple(sorted(patterns)[:_MOST_PATTERNS]), since_ns=since_ns
    )
    return InheritedFiles(rules, emptied, later)


class _Heir:
    """Carries one run's files over to its fork."""

    def __init__(
        self,
        first: FileRecords,
        earlier: ForkRules | None,
        fork: FileRecords,
        rules: ForkRules,
        step: int,
    ) -> None:
        self._first_disk = disk_of(first.directory, earlier)
        self._tails = functools.partial(tails_of, first, (step, True))
        self._directory = first.directory
        self._fork = fork
        self._disk = ForkDisk(fork.directory, rules)
        self._files: set[str] = set()
        """The first run's places that had a file at the step."""
        self._written: set[str] = set()
        """All the places that its journals name."""
        self._written_at: dict[str, int] = {}
        """The last step, up to the fork's, that wrote each file anew."""

    def copy(self) -> None:
        """Copies the journals up to the step, and the present contents of the step's files."""
        folders: set[str] = set()
        tails = list(self._tails())
        for records, journal, tail in tails:
            rewritten: list[str] = []
            with open(self._fork.path / journal.name, "wb") as copy:
                for line in _lines_until(records, journal, tail.offset):
                    copy.write(self._fork.encode(self._translated(line)))
                    if isinstance(line, Milestone):
                        self._written.update(line.lengths)
                        self._written_at |= dict.fromkeys(rewritten, line.step)
                        rewritten.clear()
                    else:
                        self._written.add(line.place)
                        (folders if line.act is Act.MADE_FOLDER else self._files).add(line.place)
                        if line.act is Act.WROTE:
                            rewritten.append(line.place)
            self._files.update(tail.lengths)
        changes = [change for _, _, tail in tails for change in tail.first.values()]
        self._written.update(change.place for change in changes)
        self._files.update(change.place for change in changes if change.size is not None)
        self._files -= {change.place for change in changes if change.size is None}
        for folder in filter(os.path.isdir, folders):
            os.makedirs(self._own(folder), exist_ok=True)
        written = WrittenPaths(self._fork)
        for place in self._files:
            written.add(Trait.ROUTINE, self._own(place))
            with contextlib.suppress(FileNotFoundError):
                _copy(place, self._own(place))

    def take_back(self, replayed: ReplayedFiles | None) -> tuple[list[str], list[str]]:
        """Cuts the copies back to the step. Returns the `emptied` and the `later` paths.

        It reads the journals again, since a live run may have written more during the copying.
        """
        tails = [tail for _, _, tail in self._tails()]
        rewritten = {place for tail in tails for place in tail.rewritten} & self._files
        for place, length in _log_lengths(tails).items():
            is_log = place in self._files and place not in rewritten
            if is_log and (size_of(self._own(place)) or 0) > length:
                os.truncate(self._own(place), length)
        emptied, later = [], []
        for place in sorted(rewritten):
            own, path = self._own(place), self._first_disk.path_of(place)
            if os.path.lexists(own) and not is_checkpoint(place):
                later.append(path)
                continue
            _empty(own)
            is_replayed = replayed and self._written_at.get(place, 0) > replayed.after_step
            again = replayed.place_of(path, self._directory) if replayed and is_replayed else ""
            if os.path.exists(again) and not os.path.islink(again):
                _copy(again, own)
            else:
                emptied.append(path)
        for _, journal, tail in self._tails():
            left = {own: size_of(own) or 0 for own in map(self._own, tail.lengths)}
            with open(self._fork.path / journal.name, "ab") as copy:
                copy.write(self._fork.encode(Closed(left)))
        return emptied, later

    def patterns(self) -> set[str]:
        """Returns the patterns of what the first run has written outside its run folder."""
        paths = map(self._first_disk.path_of, self._written)
        return {pattern_of(path) for path in paths if not is_within(path, self._directory)}

    def _own(self, place: str) -> str:
        """Returns the fork's place for one of the first run's."""
        path = self._first_disk.path_of(place)
        if is_within(path, self._directory):
            return self._fork.directory + path.removeprefix(self._directory)
        return self._disk.place_of(path)

    def _translated(self, line: Change | Milestone) -> Change | Milestone:
        if isinstance(line, Change):
            return line._replace(place=self._own(line.place))
        return line._replace(lengths={self._own(place): n for place, n in line.lengths.items()})


def _scratch_of(replay: Path) -> Scratch:
    return Scratch(Disk(), FileRules().writing_in(replay).scratch)


def _lines_until(records: FileRecords, journal: Path, offset: int) -> Iterator[Change | Milestone]:
    with open(journal, "rb") as file:
        for line in file:
            if (offset := offset - len(line)) < 0:
                return
            with contextlib.suppress(ValueError):  # A power cut may have torn it.
                match records.decode(line):
                    case [str(act), str(place), size]:
                        yield Change(Act(act), place, size)
                    case [int(step), bool(evaluated), dict(lengths)]:
                        yield Milestone(step, evaluated, lengths)


def _log_lengths(tails: list[JournalTail]) -> dict[str, int]:
    """Returns the length at the step of each file that was held open, or appended to afterwards."""
    held: dict[str, int] = {}
    opened: dict[str, int] = {}
    for tail in tails:
        for place, length in tail.lengths.items():
            held[place] = max(length, held.get(place, 0))
        for act, place, size in tail.first.values():
            if act is Act.APPENDED and size is not None:
                opened[place] = min(size, opened.get(place, size))
    return opened | held


def _copy(place: str, target: str) -> None:
    """Copies a file, a link, or the folder of a sharded checkpoint. A pipe has nothing to copy."""
    if os.path.islink(place) and not os.path.isabs(os.readlink(place)):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.symlink(os.readlink(place), target)
    elif os.path.isdir(place) and is_checkpoint(place):
        shutil.copytree(place, target, dirs_exist_ok=True)
    elif os.path.isfile(place):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        shutil.copy2(place, target)


def _empty(place: str) -> None:
    if os.path.isdir(place) and not os.path.islink(place):
        shutil.rmtree(place)
        return os.mkdir(place)
    Path(place).parent.mkdir(parents=True, exist_ok=True)
    Path(place).unlink(missing_ok=True)
    return Path(place).touch()


def _time_ns(path: Path) -> int:
    return path.stat().st_mtime_ns if path.exists() else 0
