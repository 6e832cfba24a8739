"""This module has `Scratch`, the layer that takes the writes of code which must change nothing.

It works like an overlay file system. What is written goes to the same path below a scratch folder,
and is found there first. What is removed gets a marker, which hides the real file. All of that is
on the disk, so several processes can share one scratch folder.
"""

import contextlib
import errno
import filecmp
import os
import shutil
from collections.abc import Callable

import xxhash

from tenure.files.disk import REPLACING, Disk, Layer, failure, files_in, is_within, missing

_MOST_COPIED_BYTES = 1 << 20


def _always(path: str) -> bool:
    return True


class Scratch(Layer):
    """A `Scratch` diverts every change, or only the changes to the paths that it is to guard.

    Nothing is made in `folder` until something is diverted.
    """

    _leaves_holes = True
    """Whether a long file that is only appended to may lack its beginning until it is read."""

    def __init__(
        self,
        lower: Disk,
        folder: str,
        guards_writing: Callable[[str], bool] = _always,
        guards_removal: Callable[[str], bool] = _always,
    ) -> None:
        super().__init__(lower)
        self.folder = folder = os.path.realpath(folder)
        self._files = os.path.join(folder, "files")
        self._markers = os.path.join(folder, "removed")
        self._guards_writing = guards_writing
        self._guards_removal = guards_removal
        self._holes: dict[str, int] = {}
        """For each long file that is only appended to, how much of it has not been copied."""

    def place_of(self, path: str) -> str:
        """Returns where a path lies once it has been diverted."""
        return self._files + path

    def holds(self, place: str) -> bool:
        return is_within(place, self._files)

    def is_plain(self, folder: str) -> bool:
        return not os.path.lexists(self.place_of(folder)) and self.lower.is_plain(folder)

    def path_of(self, place: str) -> str:
        if self.holds(place):
            return place.removeprefix(self._files) or os.sep
        return self.lower.path_of(place)

    def find(self, path: str) -> str:
        place = self.place_of(path)
        if os.path.lexists(place):
            if os.path.islink(place):
                return place if os.path.exists(place) else self.find(self._followed(path))
            # A folder that is in both layers is asked about below, where it has its true times.
            is_in_both = os.path.isdir(place) and self._is_below(path)
            return self.lower.find(path) if is_in_both else place
        if os.path.lexists(self._marker(path)):
            raise missing(path)
        return self.lower.find(path)

    def read(self, path: str) -> str:
        if size := self._holes.pop(path, 0):
            with open(self.lower.find(path), "rb") as real, open(self.place_of(path), "r+b") as own:
                while size and (block := real.read(min(size, _MOST_COPIED_BYTES))):
                    size -= own.write(block)
        return self.find(path)

    def write(self, path: str, flags: int) -> str:
        path = self._followed(path)
        if not self._diverts(path, self._guards_writing):
            return self.lower.write(path, flags)
        place = self.place_of(path)
        if flags & os.O_TRUNC:
            self._holes.pop(path, None)
        if os.path.lexists(place):
            return place
        if not self._is_below(path):
            return self._prepared(path)
        real = self.lower.find(path)
        if not os.path.isfile(real) and not os.path.isdir(real):
            return real  # It is a pipe or a device, which has nothing to overwrite.
        if flags & os.O_EXCL:
            raise failure(errno.EEXIST, path)
        self._prepared(path)
        if os.path.isdir(real):
            os.makedirs(place, exist_ok=True)
        elif flags & os.O_TRUNC:
            os.close(os.open(place, REPLACING, os.stat(real).st_mode))
        elif (
            self._leaves_holes
            and not flags & os.O_RDWR
            and (size := os.path.getsize(real)) > _MOST_COPIED_BYTES
        ):
            # A log grows with the run, and copying it would make each restart slower than the last.
            with open(place, "wb") as file:
                self._holes[path] = file.truncate(size)
        else:  # Another process may be making the same copy, and must not see half of this one.
            os.makedirs(self.folder, exist_ok=True)
            draft = shutil.copy2(real, os.path.join(self.folder, f"copy-{os.getpid()}"))
            if os.path.lexists(place):
                os.unlink(draft)
            else:
                os.replace(draft, place)
        return place

    def adjust(self, path: str) -> str:
        if self._diverts(path, self._guards_writing):
            return self.write(path, os.O_WRONLY)
        return self.lower.adjust(path)

    def names(self, path: str) -> list[str]:
        place = self.place_of(path)
        own = os.listdir(place) if os.path.isdir(place) else None
        if own is not None and not self._is_below(path):
            return own
        self.find(path)  # This raises if the folder has been removed.
        real = self.lower.names(path)
        if os.path.isdir(self._markers):
            real = [n for n in real if not os.path.lexists(self._marker(os.path.join(path, n)))]
        return list(dict.fromkeys([*real, *(own or ())]))

    def mkdir(self, path: str, mode: int) -> None:
        if not self._diverts(path, self._guards_writing):
            self.lower.mkdir(path, mode)
        elif self.exists(path):
            raise failure(errno.EEXIST, path)
        else:
            os.mkdir(self._prepared(path), mode)

    def remove(self, path: str) -> None:
        if not self._diverts(path, self._guards_removal):
            return self.lower.remove(path)
        if self.is_folder(path):
            raise failure(errno.EISDIR, path)
        self._take_away(path, os.unlink)

    def rmdir(self, path: str) -> None:
        if self.names(path):
            raise failure(errno.ENOTEMPTY, path)
        if self._diverts(path, self._guards_removal) or self.lower.names(path):
            self._take_away(path, os.rmdir)
        else:
            self.lower.rmdir(path)

    def rename(self, source: str, target: str) -> None:
        leaves_source = self._diverts(source, self._guards_removal)
        if not leaves_source and not self._diverts(target, self._guards_writing):
            return self.lower.rename(source, target)
        os.lstat(self.find(source))  # A missing source must leave the target as it is.
        if source == target:
            return None
        if self.is_folder(source):
            if is_within(target, source):
                raise failure(errno.EINVAL, target)
            if self.exists(target) and self.names(target):
                raise failure(errno.ENOTEMPTY, target)
            return self.move_contents(source, target)
        if self.is_folder(target):
            raise failure(errno.EISDIR, target)
        own = self.place_of(source)
        origin = own if os.path.islink(own) else self.read(source)
        place = self._prepared(target)
        self._holes.pop(target, None)
        if origin == own:
            os.replace(own, place)
        else:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(place)
            shutil.copy2(origin, place, follow_symlinks=False)
        if self.exists(source):
            self.remove(source)
        return None

    def contents(self) -> dict[str, int | None]:
        """Returns the size of each file that has been diverted, and None for each folder."""
        folders = {self.path_of(place): None for place, _, _ in os.walk(self._files)}
        paths = (os.sep + name for name in files_in(self._files))
        sizes = {path: os.lstat(self.place_of(path)).st_size for path in paths}
        return {**folders, **sizes}

    def apply(self, contents: dict[str, int | None], is_guarded: Callable[[str], bool]) -> None:
        """Writes these of its files to the disk below, but for the guarded ones that are there.

        A file that has grown since `contents` was called loses what was added. Removals are never
        applied, and a file that is the same below is not touched.
        """
        for path, size in contents.items():
            place, is_below = self.place_of(path), self.lower.exists(path)
            if not os.path.lexists(place) or path in self._holes:
                continue
            if is_below and (size is None or is_guarded(path)):
                continue
            if size is None:
                self.lower.mkdir(path, os.stat(place).st_mode)
                continue
            if os.path.isfile(place) and not os.path.islink(place):
                if os.path.getsize(place) > size:
                    os.truncate(place, size)
                if is_below and filecmp.cmp(place, self.lower.find(path), shallow=False):
                    continue
            target = self.lower.write(path, REPLACING)
            draft = f"{target}.{os.getpid()}.partial"
            shutil.copy2(place, draft, follow_symlinks=False)
            os.replace(draft, target)

    def hide(self, path: str) -> None:
        """Makes whatever the disk below has at this path seem to be gone."""
        os.makedirs(self._markers, exist_ok=True)
        os.close(os.open(self._marker(path), REPLACING))

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _diverts(self, path: str, guards: Callable[[str], bool]) -> bool:
        """Whether a change to this path belongs here: if it is guarded, or was diverted before."""
        if guards(path):
            return True
        if not os.path.isdir(self.folder):
            return False
        place, parent = self.place_of(path), os.path.dirname(path)
        if os.path.lexists(self._marker(path)) or os.path.isfile(place) or os.path.islink(place):
            return True
        return any(
            os.path.isdir(self.place_of(folder)) and not self._is_below(folder)
            for folder in (path, parent)
        )

    def _is_below(self, path: str) -> bool:
        return self.lower.exists(path) and not os.path.lexists(self._marker(path))

    def _marker(self, path: str) -> str:
        return os.path.join(self._markers, xxhash.xxh3_128_hexdigest(os.fsencode(path)))

    def _followed(self, path: str) -> str:
        """Follows the links that were made here, which may lead out of the scratch folder."""
        place = self.place_of(path)
        resolved = os.path.realpath(place)
        return path if resolved == place else self.path_of(resolved)

    def _prepared(self, path: str) -> str:
        """Returns the path's place here, after making the folders that lead to it."""
        parent = os.path.dirname(path)
        if not (self.exists(parent) and os.path.isdir(self.find(parent))):
            raise missing(path)
        os.makedirs(self.place_of(parent), exist_ok=True)
        return self.place_of(path)

    def _take_away(self, path: str, remove: Callable[[str], None]) -> None:
        self._holes.pop(path, None)
        is_below = self._is_below(path)
        if os.path.lexists(place := self.place_of(path)):
            remove(place)
        elif not is_below:
            raise missing(path)
        if is_below:
            self.hide(path)
