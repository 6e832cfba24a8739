"""The files that the job's code reads or holds open, which forks and restarts must not spoil."""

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
_MOST_BYTES = 1 << 20  # A larger file goes by its size and time.
_CHANGING = ("/proc/", "/sys/", "/dev/")
_CACHES = ("/.cache/", "/torchinductor_", "/.triton/")


class Reads:
    """While it is on, notes a checksum of each of the user's files that is opened for reading."""

    def __init__(self, *ignored_folders: str) -> None:
        self.checksums: dict[str, str] = {}
        self._ignored = (*_CHANGING, *(os.path.join(folder, "") for folder in ignored_folders))
        self._open: Any = builtins.open
        self._on = False

    def __enter__(self) -> "Reads":
        self._on, builtins.open, io.open = True, self, self
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._on = False
        for module in (builtins, io):
            if module.open is self:
                module.open = self._open  # type: ignore[attr-defined]

    def __call__(self, file: Any, mode: str = "r", *options: Any, **named: Any) -> Any:
        opened = self._open(file, mode, *options, **named)
        wanted = self._on and len(self.checksums) < _MOST_FILES and not set(mode) & set("wax+")
        if wanted and not isinstance(file, int):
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
    """The regular files that the job has open. Forks share their offsets and copy their buffers."""

    def __init__(self) -> None:
        self._offsets: dict[int, int] = {}
        self._writers: weakref.WeakSet[Any] = weakref.WeakSet()

    def on_imported(self, descriptors: Iterable[int]) -> None:
        """The import has opened these. What it wrote goes out now, and not once for each fork."""
        regular = [fd for fd in descriptors if stat.S_ISREG(os.fstat(fd).st_mode)]
        if regular:
            self.find_writers()
            self.flush()
        for fd in regular:
            with contextlib.suppress(OSError):
                self._offsets[fd] = os.lseek(fd, 0, os.SEEK_CUR)

    def separate(self, *modes: int) -> None:
        """Gives this process its own offset in those that were opened in one of these modes."""
        for fd, offset in self._offsets.items():
            with contextlib.suppress(OSError):
                flags = fcntl.fcntl(fd, fcntl.F_GETFL)
                if flags & os.O_ACCMODE in modes:
                    own = os.open(f"/proc/self/fd/{fd}", flags & ~(os.O_TMPFILE | os.O_NOFOLLOW))
                    os.lseek(own, offset, os.SEEK_SET)
                    os.dup2(own, fd, os.get_inheritable(fd))
                    os.close(own)

    def find_writers(self) -> None:
        """Among the objects made since this process was forked, which are few."""
        for each in gc.get_objects():
            if issubclass(type(each), io.TextIOWrapper | _io._BufferedIOBase):
                with contextlib.suppress(Exception):  # It is closed, or has no file behind it.
                    regular = each.fileno() > 2 and stat.S_ISREG(os.fstat(each.fileno()).st_mode)
                    if regular and each.writable():
                        self._writers.add(each)

    def flush(self) -> None:
        """A fork ends without the interpreter's clean-up, and may be killed at any time."""
        for _ in range(2 if self._writers else 0):  # One may write through another.
            for file in list(self._writers):
                with contextlib.suppress(OSError, ValueError):
                    file.flush()

    def close(self) -> None:
        """As the interpreter would at its exit, outermost first, so that an archive is whole."""
        self.find_writers()
        depths: dict[type, int] = {io.TextIOWrapper: 0, io.BufferedWriter: 2, io.BufferedRandom: 2}
        for file in sorted(self._writers, key=lambda file: depths.get(type(file), 1)):
            with contextlib.suppress(OSError, ValueError):
                file.close()


open_files = OpenFiles()
