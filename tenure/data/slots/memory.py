"""Measures free memory, maps it, and allocates shared memory so that a shortage is a clear error.

Shared memory gets its pages only when they are first touched. A shortage at that moment would kill
the process, with nothing to say why.
"""

import ctypes
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from tenure.actors.runtime.descriptors import Descriptor
from tenure.job.errors import JobError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_POPULATE_READ = 22  # From Linux 5.14. It maps many pages at once, and shared ones as writable.
_MAP_FIXED = 0x10
_MAP_FAILED = ctypes.c_void_p(-1).value
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
# For cgroups v2 and v1: the file of the limit, the file of the usage, and the keys of cached files.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("inactive_file", "active_file")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
}


def format_bytes(size: float) -> str:
    """Returns a size as text, such as "1.5 MiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def keep_freed_pages() -> None:
    """Has malloc keep one sample's or step's memory for the next, which then faults no page in."""
    if mallopt := getattr(_libc, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def free_bytes() -> int:
    """Returns what the machine can still give, or less if a cgroup of this process has less."""
    return min([psutil.virtual_memory().available, *cgroup_free_bytes()])


def cgroup_free_bytes(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """Yields the free bytes under each limit from this process's cgroup up to the root.

    Cached files count as free, since the kernel drops them when it has to.
    """
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, usage_file, cached = _CGROUP_FILES[controller]
        own = Path(path.lstrip("/"))
        for group in (root / controller / part for part in (own, *own.parents)):
            try:
                free = int((group / limit_file).read_text()) - int((group / usage_file).read_text())
                stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):
                continue  # No such group in this namespace, or no limit on it.
            yield max(free + sum(int(stat.get(name, 0)) for name in cached), 0)


def require(size_bytes: int, purpose: str, advice: str = "") -> None:
    """Raises a `JobError` unless this much memory is free. It reserves nothing."""
    free = free_bytes()
    if size_bytes > free:
        advice = f"; {advice}" if advice else ""
        raise JobError(
            f"not enough shared memory for {purpose}: {format_bytes(size_bytes)} needed, "
            f"{format_bytes(free)} free{advice}"
        )


def allocate(memory: Descriptor, offset: int, size_bytes: int, purpose: str) -> None:
    """Backs a range with pages now, so that a shortage is an error here and no bus error later."""
    try:
        os.posix_fallocate(memory.fileno(), offset, size_bytes)
    except OSError as error:
        raise JobError(
            f"not enough shared memory for {purpose}: {format_bytes(size_bytes)} needed, "
            f"{format_bytes(free_bytes())} free ({error.strerror})"
        ) from None


def map_range(
    size_bytes: int, flags: int, file: Descriptor | None = None, offset: int = 0, over: int = 0
) -> int:
    """Maps pages for reading and writing, and returns their address, or raises `OSError`.

    With `over`, they take the place of whatever is at that address. It calls libc directly, since
    Python's `mmap` cannot do that, and holds a file descriptor for each mapping.
    """
    access, fd = mmap.PROT_READ | mmap.PROT_WRITE, file.fileno() if file else -1
    flags |= _MAP_FIXED if over else 0
    address: int = _libc.mmap(over, size_bytes, access, flags, fd, offset)
    if address == _MAP_FAILED:
        raise _last_error()
    return address


def unmap_range(address: int, size_bytes: int) -> None:
    _libc.munmap(address, size_bytes)


def advise(address: int, size_bytes: int, advice: int) -> OSError | None:
    """Calls `madvise`. It returns its error, since most advice is only a hint."""
    return _last_error() if _libc.madvise(address, size_bytes, advice) else None


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def map_now(address: int, size_bytes: int) -> None:
    """Maps a range of shared memory in one call, which is quicker than a fault for each page.

    If the kernel cannot do that, the faults come as they would have.
    """
    skip = address % mmap.PAGESIZE
    advise(address - skip, size_bytes + skip, _POPULATE_READ)


def give_back(memory: Descriptor, offset: int, size_bytes: int) -> None:
    """Frees the pages of a range, which then reads as zeros."""
    _libc.fallocate(memory.fileno(), _PUNCH_HOLE, *map(ctypes.c_int64, (offset, size_bytes)))
