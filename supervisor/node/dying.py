"""Seeing that a process has died before the kernel says so, which is once its memory is freed.

That takes about a tenth of a second for each GB.
"""

import contextlib
import resource
from pathlib import Path

_FLAGS, _RESIDENT_PAGES, _EXIT_CODE = 6, 21, 49  # Of the fields of `stat` that follow the name.
_PF_EXITING = 0x4


def _stat(path: Path) -> list[str]:
    return path.read_text().rpartition(")")[2].split()


def resident_bytes(pid: int) -> int | None:
    """None once it has begun to exit."""
    with contextlib.suppress(OSError, IndexError):
        fields = _stat(Path(f"/proc/{pid}/stat"))
        if not int(fields[_FLAGS]) & _PF_EXITING:
            return int(fields[_RESIDENT_PAGES]) * resource.getpagesize()
    return None


def final_status(pid: int) -> int:
    """Its wait status, if that is a failure and none of its threads can run again. Or else 0."""
    with contextlib.suppress(OSError, IndexError):
        threads = map(_stat, Path(f"/proc/{pid}/task").glob("*/stat"))
        if all(int(fields[_FLAGS]) & _PF_EXITING for fields in threads):
            return int(_stat(Path(f"/proc/{pid}/stat"))[_EXIT_CODE])
    return 0
