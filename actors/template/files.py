"""This module looks after the files that the job's code reads or holds open.

A restart runs the job's set-up again, so a file that has changed meanwhile may change the run.
`Reads` notices that. A fork shares its parent's file offsets and copies its buffers, so it could
skip data or write it twice. `OpenFiles` prevents that.
"""

import _io
import builtins
import contextlib
import fcntl
import gc
import io
import os
import stat
import weakref
import zlib
from collections.abc import Iterable
from typing import Any

from tenure.job.origin import is_users

_MOST_FILES = 256
_MOST_BYTES = 1 << 20  # For a larger file, its size and its time stand in for a checksum.
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/")
_CACHES = ("/.cache/", "/torchinductor_", "/.triton/")


class Reads:
    """`Reads` wraps `open` for a block, and checksums each of the user's files that is read."""

    def __init__(self, *ignored_folders: str) -> None:
        self.checksums: dict[str, str] = {}
        self._ignored = (
            *_SYSTEM_FOLDERS,
            *(os.path.join(folder, "") for folder in ignored_folders),
        )
        self._real_open: Any = builtins.open
        self._is_on = False

    def __enter__(self) -> "Reads":
        self._is_on = True
        builtins.open = io.open = self
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Puts the real `open` back. Code that has kept this one can still call it."""
        self._is_on = False
        for module in (builtins, io):
            if module.open is self:
                module.open = self._real_open  # type: ignore[attr-defined]

    def __call__(self, file: Any, mode: str = "r", *options: Any, **named: Any) -> Any:
        opened = self._real_open(file, mode, *options, **named)
        is_read = not set(mode) & set("wax+") and not isinstance(file, int)
        if is_read and self._is_on and len(self.checksums) < _MOST_FILES:
            with contextlib.suppress(OSError):
                self._note(os.path.abspath(os.fsdecode(file)), opened.fileno())
        return opened

    def _note(self, path: str, fd: int) -> None:
        status = os.fstat(fd)
        ignored = path.startswith(self._ignored) or any(part in path for part in _CACHES)
        if ignored or path.endswith(".py") or not is_users(path):
            return
        if status.st_size > _MOST_BYTES:
            self.checksums.setdefault(path, f"{status.st_size} {status.st_mtime_ns}")
        elif stat.S_ISREG(status.st_mode):
            self.checksums.setdefault(path, str(zlib.crc32(os.pread(fd, _MOST_BYTES, 0))))


class OpenFiles:
    """`OpenFiles` tracks the regular files that the job has open, in a template and its forks."""

    def __init__(self) -> None:
        self._offsets: dict[int, int] = {}
        self._writers: weakref.WeakSet[Any] = weakref.WeakSet()

    def on_imported(self, descriptors: Iterable[int]) -> None:
        """Notes the offsets of the files that the import has opened, and flushes what it wrote.

        Otherwise each fork would write its own copy of the buffered data.
        """
        regular = [fd for fd in descriptors if stat.S_ISREG(os.fstat(fd).st_mode)]
        if regular:
            self.find_writers()
            self.flush()
        for fd in regular:
            with contextlib.suppress(OSError):
                self._offsets[fd] = os.lseek(fd, 0, os.SEEK_CUR)

    def separate(self, *modes: int) -> None:
        """Reopens the files that have one of these access modes, for an offset of our own."""
        for fd, offset in self._offsets.items():
            with contextlib.suppress(OSError):
                flags = fcntl.fcntl(fd, fcntl.F_GETFL)
                if flags & os.O_ACCMODE in modes:
                    own = os.open(f"/proc/self/fd/{fd}", flags & ~(os.O_TMPFILE | os.O_NOFOLLOW))
                    os.lseek(own, offset, os.SEEK_SET)
                    os.dup2(own, fd, os.get_inheritable(fd))
                    os.close(own)

    def find_writers(self) -> None:
        """Finds the file objects that are open for writing.

        This is quick in a fork: what it inherited is frozen, so `gc` lists only newer objects.
        """
        for each in gc.get_objects():
            if issubclass(type(each), io.TextIOWrapper | _io._BufferedIOBase):
                with contextlib.suppress(Exception):  # It is closed, or has no file behind it.
                    regular = each.fileno() > 2 and stat.S_ISREG(os.fstat(each.fileno()).st_mode)
                    if regular and each.writable():
                        self._writers.add(each)

    def flush(self) -> None:
        """Flushes the writers, since a fork may be killed and has no clean-up at its exit."""
        if not self._writers:
            return
        for _ in range(2):  # One may write into another that has been flushed already.
            for file in list(self._writers):
                with contextlib.suppress(OSError, ValueError):
                    file.flush()

    def close(self) -> None:
        """Closes the writers, outermost first, so that an archive gets its last bytes."""
        self.find_writers()
        # A text wrapper comes first, then any other kind such as `GzipFile`, then plain buffers.
        depths: dict[type, int] = {io.TextIOWrapper: 0, io.BufferedWriter: 2, io.BufferedRandom: 2}
        for file in sorted(self._writers, key=lambda file: depths.get(type(file), 1)):
            with contextlib.suppress(OSError, ValueError):
                file.close()


open_files = OpenFiles()
