"""How much memory is left, and shared memory that is known to exist before it is touched."""

import ctypes
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from tenure.actors.runtime.descriptors import Descriptor
from tenure.job.errors import JobError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_CHECKED_BYTES = 1 << 24
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("inactive_file", "active_file")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
}


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def keep_freed_pages() -> None:
    """Has malloc keep one sample's or step's memory for the next, which then faults no page in."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def free_bytes() -> int:
    """What the machine can still give, or less if a cgroup of ours has less."""
    return min([psutil.virtual_memory().available, *cgroup_room()])


def cgroup_room(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """The room under each limit from our cgroup up. Cached files count as room."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, usage_file, cached = _CGROUP_FILES[controller]
        own = Path(path.lstrip("/"))
        for group in (root / controller / part for part in (own, *own.parents)):
            try:
                room = int((group / limit_file).read_text()) - int((group / usage_file).read_text())
                stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):
                continue  # No such group in this namespace, or no limit on it.
            yield max(room + sum(int(stat.get(name, 0)) for name in cached), 0)


def require(size_bytes: int, purpose: str, advice: str = "") -> None:
    free = free_bytes()
    if size_bytes > free:
        raise JobError(
            f"not enough shared memory for {purpose}: {format_bytes(size_bytes)} needed, "
            f"{format_bytes(free)} free{advice and '; '}{advice}"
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


def map_snapshot(memory: Descriptor, size_bytes: int) -> mmap.mmap:
    """Maps all of a snapshot's buffer, after growing it if it is smaller than this."""
    held, purpose = os.fstat(memory.fileno()).st_size, "a snapshot of the kept state"
    if size_bytes - held > _CHECKED_BYTES:
        require(size_bytes - held, purpose)
    if size_bytes > held:
        allocate(memory, 0, size_bytes, purpose)
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE  # One call, in place of a fault per page.
    return mmap.mmap(memory.fileno(), max(size_bytes, held), flags)
