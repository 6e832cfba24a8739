"""This module looks after the files that the job's code holds open.

A fork shares its parent's file offsets and copies its buffers, so it could skip data or write it
twice. And a file that a standby has opened is a scratch file, although the same object must write
to the real one after the takeover. Both are mended below the file objects, in their descriptors.
"""

import _io
import contextlib
import ctypes
import fcntl
import gc
import gzip
import io
import mmap
import os
import stat
import threading
import weakref
import zlib
from collections.abc import Iterable
from typing import Any

import attrs

from tenure.files.disk import Disk, size_of
from tenure.files.scratch import Scratch

_MAP_FIXED = 0x10
MEMORY_DEVICES = 1
"""The major number of `/dev/null`, `/dev/urandom` and their like."""


@attrs.define
class _Output:
    """A descriptor through which the user's code writes."""

    place: str
    inode: int
    original: int | None = None
    """While it leads to a scratch file, this is a copy of what it was."""


class OpenFiles:
    """`OpenFiles` tracks the regular files that the job has open, in a template and its forks."""

    def __init__(self) -> None:
        self._offsets: dict[int, int] = {}
        self._writers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._outputs: dict[int, _Output] = {}
        self._may_be_mapped: set[str] = set()
        self._is_setting_up = True
        self.has_imported_channel = False
        """Whether the job's import has left a socket, a pipe or a device open."""

    def on_descriptor(self, fd: int, place: str, flags: int) -> None:
        """Notes that the user's code has opened a place for writing."""
        status = os.fstat(fd)
        # Another thread writes when it gets round to it, so its lines belong to no certain step.
        if stat.S_ISREG(status.st_mode) and threading.current_thread() is threading.main_thread():
            self._outputs[fd] = _Output(place, status.st_ino)
            if flags & os.O_RDWR and self._is_setting_up:
                self._may_be_mapped.add(place)

    def on_opened(self, file: Any) -> None:
        if file.fileno() in self._outputs:
            self._writers.add(file)

    def end_set_up(self) -> set[str]:
        """Returns the places that the set-up has mapped into memory, to write to them."""
        self._is_setting_up = False
        return {place for _, _, _, place in self._mappings()}

    def lengths(self) -> dict[str, int]:
        """Returns the length of each file that the user's code holds open for writing."""
        if not self._outputs:
            return {}
        lengths = {}
        for output in self._open_outputs().values():
            with contextlib.suppress(OSError):  # It has been renamed or removed.
                if (status := os.stat(output.place)).st_ino == output.inode:
                    lengths[output.place] = status.st_size
        return lengths

    def divert(self, scratch: Scratch) -> None:
        """Makes the files that are open already write to a scratch folder."""
        self.flush()
        for fd, output in self._open_outputs().items():
            with contextlib.suppress(OSError):
                flags = fcntl.fcntl(fd, fcntl.F_GETFL)
                place = scratch.write(scratch.path_of(output.place), flags & os.O_ACCMODE)
                if scratch.holds(place):
                    original = os.dup(fd)
                    self._point(fd, place, os.open(place, flags))
                    self._outputs[fd].original = original

    def bring_back(self, scratch: Scratch, disk: Disk) -> None:
        """Makes the files that are open in a scratch folder go on at the end of those on a disk."""
        for fd, output in self._open_outputs().items():
            if scratch.holds(output.place):
                flags = fcntl.fcntl(fd, fcntl.F_GETFL)
                place = disk.write(scratch.path_of(output.place), flags & os.O_ACCMODE)
                # The original shares its offset with the other forks of the template.
                real = output.original or os.open(place, flags | os.O_CREAT, 0o666)
                self._point(fd, place, real)
                self._continue_archives(fd, place)
        for address, size, offset, place in self._mappings():
            if scratch.holds(place):
                real_place = disk.write(scratch.path_of(place), os.O_RDWR)
                _map_again(address, size, offset, real_place, size_of(place) or 0)
                self._may_be_mapped.add(real_place)

    def _open_outputs(self) -> dict[int, _Output]:
        """Forgets the descriptors that have been closed, and returns the others."""
        for fd, output in list(self._outputs.items()):
            with contextlib.suppress(OSError):
                if os.fstat(fd).st_ino == output.inode:
                    continue
            del self._outputs[fd]
        return dict(self._outputs)

    def _point(self, fd: int, place: str, opened: int) -> None:
        """Makes a descriptor a copy of one that has just been opened, and closes that."""
        offset = os.lseek(fd, 0, os.SEEK_CUR)
        is_read_too = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_RDWR
        if is_read_too and offset < os.fstat(fd).st_size:  # It is no log.
            os.lseek(opened, offset, os.SEEK_SET)
        else:
            os.lseek(opened, 0, os.SEEK_END)
        os.dup2(opened, fd, os.get_inheritable(fd))
        os.close(opened)
        self._outputs[fd] = _Output(place, os.fstat(fd).st_ino)

    def _continue_archives(self, fd: int, place: str) -> None:
        """Makes a `GzipFile` go on with the checksum and the length of what the real file has."""
        for archive in list(self._writers):
            if isinstance(archive, gzip.GzipFile) and not archive.closed and archive.fileno() == fd:
                # After this flush the stream no longer refers to what went to the scratch file.
                archive.compress.flush(zlib.Z_FULL_FLUSH)
                checksum, size = _last_member(place)
                vars(archive).update(crc=checksum, size=size)

    def _mappings(self) -> list[tuple[int, int, int, str]]:
        """Lists the address, size, offset and place of each writable mapping of a user's file."""
        if not self._may_be_mapped:
            return []
        found = []
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            for line in (line for line in maps if " rw-s " in line):
                span, _, offset, _, _, place = line.rstrip("\n").split(maxsplit=5)
                start, end = (int(each, 16) for each in span.split("-"))
                if place in self._may_be_mapped:
                    found.append((start, end - start, int(offset, 16), place))
        return found

    def on_imported(self, descriptors: Iterable[int]) -> None:
        """Notes the offsets of the files that the import has opened, and flushes what it wrote.

        Otherwise each fork would write its own copy of the buffered data.
        """
        found = {fd: os.fstat(fd) for fd in descriptors}
        regular = [fd for fd, status in found.items() if stat.S_ISREG(status.st_mode)]
        self.has_imported_channel |= any(map(_is_channel, found.values()))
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


def _map_again(address: int, size: int, offset: int, place: str, least_bytes: int) -> None:
    """Puts another file behind a range of memory, so that a `numpy.memmap` writes to that one."""
    fd = os.open(place, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        if os.fstat(fd).st_size < least_bytes:
            os.ftruncate(fd, least_bytes)
        call = ctypes.CDLL(None, use_errno=True).mmap
        call.restype = ctypes.c_void_p
        call.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
        access = mmap.PROT_READ | mmap.PROT_WRITE
        if call(address, size, access, mmap.MAP_SHARED | _MAP_FIXED, fd, offset) != address:
            raise OSError(ctypes.get_errno(), "it cannot be mapped again", place)
    finally:
        os.close(fd)


def _last_member(place: str) -> tuple[int, int]:
    """Returns the checksum and the length of the data in a gzip file's unfinished last member."""
    checksum = size = 0
    reader = zlib.decompressobj(wbits=31)
    with open(place, "rb") as file, contextlib.suppress(zlib.error):
        while block := reader.unused_data or file.read(1 << 16):
            if reader.eof:
                checksum, size, reader = 0, 0, zlib.decompressobj(wbits=31)
            data = reader.decompress(block)
            checksum, size = zlib.crc32(data, checksum), size + len(data)
    return checksum, size


def _is_channel(status: os.stat_result) -> bool:
    if stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode):
        return os.major(status.st_rdev) != MEMORY_DEVICES
    return stat.S_ISSOCK(status.st_mode) or stat.S_ISFIFO(status.st_mode)


open_files = OpenFiles()
