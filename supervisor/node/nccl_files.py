"""The files that NCCL keeps in `/dev/shm`, which a killed rank would leave behind."""

import contextlib
import glob
import math
import os
import time
from collections.abc import Callable, Iterable

_PREFIX = "/dev/shm/nccl-"


def _mapped_by(pid: int) -> set[str]:
    """Those that the process has mapped, and that still have their names."""
    if not (existing := set(glob.glob(f"{_PREFIX}*"))):
        return set()
    with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", errors="replace") as maps:
        return existing.intersection(line.split(maxsplit=5)[-1].rstrip() for line in maps)
    return set()


class NcclFiles:
    """One attempt's NCCL files. A dead process no longer shows them, so we look while it lives."""

    def __init__(self, sweep_later: Callable[[set[str]], None]) -> None:
        self._sweep_later = sweep_later
        self._paths: set[str] = set()
        self._looked_s = -math.inf

    def note(self, pids: Iterable[int], every_s: float) -> None:
        if time.monotonic() - self._looked_s < every_s:
            return
        self._looked_s = time.monotonic()
        if new := {path for pid in pids for path in _mapped_by(pid)} - self._paths:
            self._paths |= new
            self._sweep_later(self._paths)

    def remove(self) -> None:
        for path in self._paths:
            with contextlib.suppress(OSError):
                os.unlink(path)
        if self._paths:
            self._sweep_later(set())
