"""The files that NCCL keeps in `/dev/shm`, which a killed rank would leave behind."""

import contextlib
import glob
import os

_PREFIX = "/dev/shm/nccl-"


def mapped_by(pid: int) -> set[str]:
    """Those that the process has mapped, and that still have their names."""
    if not (existing := set(glob.glob(f"{_PREFIX}*"))):
        return set()
    with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", errors="replace") as maps:
        return existing.intersection(line.split(maxsplit=5)[-1].rstrip() for line in maps)
    return set()


def remove(paths: set[str]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)
