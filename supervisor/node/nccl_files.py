"""This module removes the NCCL files that a killed rank leaves behind in `/dev/shm`."""

import contextlib
import glob
import math
import os
import time
from collections.abc import Callable, Iterable

_PREFIX = "/dev/shm/nccl-"


def _mapped_by(pid: int) -> set[str]:
    """Returns the NCCL files that the process has mapped, and that still exist."""
    if not (existing := set(glob.glob(f"{_PREFIX}*"))):
        return set()
    with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", errors="replace") as maps:
        return existing.intersection(line.split(maxsplit=5)[-1].rstrip() for line in maps)
    return set()


class NcclFiles:
    """`NcclFiles` collects the paths of one attempt's NCCL files, to remove them at its end.

    Other programs' files have names of the same form, so ours are known only by the ranks that map
    them. A dead process no longer shows that, so we look while they live.

    Args:
        sweep_later: Takes the paths that must be removed if the supervisor itself is killed.
    """

    def __init__(self, sweep_later: Callable[[set[str]], None]) -> None:
        self._sweep_later = sweep_later
        self._paths: set[str] = set()
        self._looked_s = -math.inf

    def note(self, pids: Iterable[int], every_s: float) -> None:
        """Looks at what these processes have mapped, unless it has in the last `every_s`."""
        if time.monotonic() - self._looked_s < every_s:
            return
        self._looked_s = time.monotonic()
        if new := {path for pid in pids for path in _mapped_by(pid)} - self._paths:
            self._paths |= new
            self._sweep_later(self._paths)

    def remove(self) -> None:
        """Removes the files that have been noted."""
        for path in self._paths:
            with contextlib.suppress(OSError):
                os.unlink(path)
        if self._paths:
            self._sweep_later(set())
