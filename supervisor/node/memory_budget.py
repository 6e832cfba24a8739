"""Works out whether a host has the memory for standbys, from what its consumers have needed.

A warm standby holds a second copy of the model. It must never take memory that the training may
want, so it is started only with a margin to spare, and is ended when half of that margin is gone.
"""

import contextlib
from pathlib import Path

from tenure.data.slots.memory import format_bytes, free_bytes
from tenure.supervisor.node.member import Member

_MARGIN = 0.25  # A later batch or an evaluation may exceed the consumers' peak by this share.
_LEAST_BYTES = 128 << 20


class MemoryBudget:
    """Compares the free memory with the peak that these consumers had when it was made."""

    def __init__(self, members: list[Member], snapshot_bytes: int) -> None:
        self.members = members
        self._peak_bytes = sum(_peak_bytes(m.child.pid) for m in members)
        # The run may yet need a spare buffer, and one more while a checkpoint is written.
        self._reserve_bytes = max(int(_MARGIN * self._peak_bytes), _LEAST_BYTES) + snapshot_bytes
        self._snapshot_bytes = snapshot_bytes

    def lack(self, copies: int) -> str:
        """Returns why so many more copies of the consumers would not fit, or an empty string."""
        needed = copies * (self._peak_bytes + self._snapshot_bytes)
        if (needed := needed + self._reserve_bytes) > (free := free_bytes()):
            return _short(needed, free, "memory")
        return ""

    def shortage(self) -> str:
        """Returns why the standbys must go, or an empty string if they may stay."""
        needed = self._reserve_bytes // 2
        return _short(needed, free, "memory") if needed > (free := free_bytes()) else ""


def _short(needed: int, free: int, kind: str) -> str:
    return f"that needs {format_bytes(needed)} of free {kind}, and there is {format_bytes(free)}"


def _peak_bytes(pid: int | None) -> int:
    """Returns a process's peak memory, less the slots and libraries that a second would share."""
    with contextlib.suppress(OSError, KeyError):
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        sizes = {name: rest.split() for name, _, rest in (line.partition(":") for line in lines)}
        peak, shared, files = (int(sizes[name][0]) for name in ("VmHWM", "RssShmem", "RssFile"))
        return (peak - shared - files) << 10
    return 0
