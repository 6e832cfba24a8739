"""This module reads from `/proc` that a process has died, before the kernel reports it.

The kernel reports a death only once the process's memory is freed. That takes about a tenth of a
second for each GB, which a recovery need not wait for.
"""

import contextlib
import resource
from pathlib import Path

# Indices among the fields of `/proc/PID/stat` that follow the process's name.
_FLAGS = 6
_RESIDENT_PAGES = 21
_EXIT_CODE = 49

_PF_EXITING = 0x4


def _stat(path: Path) -> list[str]:
    """Returns the fields that follow the name, which may itself hold spaces and brackets."""
    return path.read_text().rpartition(")")[2].split()


def resident_bytes(pid: int) -> int | None:
    """Returns the process's resident memory, or None once it has begun to exit."""
    with contextlib.suppress(OSError, IndexError):
        fields = _stat(Path(f"/proc/{pid}/stat"))
        if not int(fields[_FLAGS]) & _PF_EXITING:
            return int(fields[_RESIDENT_PAGES]) * resource.getpagesize()
    return None


def final_status(pid: int) -> int:
    """Returns the wait status of a process none of whose threads can run again, or else 0."""
    with contextlib.suppress(OSError, IndexError):
        threads = map(_stat, Path(f"/proc/{pid}/task").glob("*/stat"))
        if all(int(fields[_FLAGS]) & _PF_EXITING for fields in threads):
            return int(_stat(Path(f"/proc/{pid}/stat"))[_EXIT_CODE])
    return 0
