"""This module has `ForkDisk`, the layer that gives a fork files of its own.

A fork runs the same code as the run that it came from, with the same answers from the clock and
the disk. So it chooses the same output folder, which must stay as it is. The first run may also be
live, and nobody knows which paths it will yet write. So all that a fork writes goes to its own run
folder, and is read back from there:

    fork-files/             what belongs in the working directory, by its relative path
    fork-files-elsewhere/   all else, by its absolute path
    fork-files-removed/     a marker for each real file that the fork has removed

The exceptions are the run folder itself, and the new paths that the fork's arguments name.

What the first run's loop has written is hidden, since much of it comes from later steps. The fork
has its own copies of the rest, which `inheriting` makes.
"""

import os
import shutil

from tenure.files.disk import Disk, is_within, missing
from tenure.files.rules import FORK_FILES, ForkRules
from tenure.files.scratch import Scratch
from tenure.files.written import pattern_of


class _WithoutOutputs(Disk):
    """The real disk, less the outputs of the run that the fork came from."""

    def __init__(self, directory: str, rules: ForkRules) -> None:
        self._shown = directory, *rules.shown
        self._patterns = frozenset(rules.patterns)
        self._since_ns = rules.since_ns

    def find(self, path: str) -> str:
        if self._is_hidden(path):
            raise missing(path)
        return path

    def names(self, path: str) -> list[str]:
        names = os.listdir(self.find(path))
        return [name for name in names if not self._is_hidden(os.path.join(path, name))]

    def is_recent(self, path: str) -> bool:
        """Whether the path has been changed since the first run entered its loop."""
        try:
            return os.lstat(path).st_mtime_ns >= self._since_ns
        except OSError:
            return False

    def _is_hidden(self, path: str) -> bool:
        if pattern_of(path) not in self._patterns:
            return False
        is_shown = any(is_within(path, each) or is_within(each, path) for each in self._shown)
        return not is_shown and self.is_recent(path)


class ForkDisk(Scratch):
    """A scratch folder that lasts, and lies in the fork's run folder where the user can find it."""

    _leaves_holes = False

    def __init__(self, directory: str, rules: ForkRules) -> None:
        self._real = _WithoutOutputs(directory, rules)
        folder = os.path.join(directory, FORK_FILES)
        super().__init__(self._real, folder, self._guards_path, self._is_foreign)
        self._files, self._markers = f"{self.folder}-elsewhere", f"{self.folder}-removed"
        self._home = rules.home
        self._own = directory, *rules.own

    def place_of(self, path: str) -> str:
        if is_within(path, self._home):
            return self.folder + path.removeprefix(self._home)
        return super().place_of(path)

    def holds(self, place: str) -> bool:
        return is_within(place, self.folder) or super().holds(place)

    def path_of(self, place: str) -> str:
        if is_within(place, self.folder):
            return self._home + place.removeprefix(self.folder)
        return super().path_of(place)

    def rename(self, source: str, target: str) -> None:
        is_brought_out = self._is_foreign(source) and not self._is_foreign(target)
        if is_brought_out and os.path.isfile(place := self.find(source)):
            shutil.copy2(place, target)
            return self.remove(source)
        return super().rename(source, target)

    def is_input(self, path: str) -> bool:
        """Whether a file was there before the first run, and neither run has written it."""
        return not (self._real.is_recent(path) or os.path.lexists(self.place_of(path)))

    def _is_foreign(self, path: str) -> bool:
        return not any(is_within(path, each) for each in self._own)

    def _guards_path(self, path: str) -> bool:
        """The folders that lead to a path of the fork's own must be made on the real disk too."""
        return self._is_foreign(path) and not any(is_within(each, path) for each in self._own)


def disk_of(directory: str, rules: ForkRules | None) -> Disk:
    """Returns the lowest layer of the run in this folder. It has `rules` if it is a fork."""
    return ForkDisk(directory, rules) if rules else Disk()
