"""This module finds whether a consumer holds something that its successor could not have too.

The kernel frees a dead process's memory first, and closes its descriptors only then. A successor
that began in between would find a port still bound, a file still locked or a device still busy.
"""

import contextlib
import os
import socket
import stat
from collections.abc import Iterable
from pathlib import Path

from tenure.files.open_files import MEMORY_DEVICES


def any_is_exclusive(descriptors: Iterable[int]) -> bool:
    """Says whether any of these is a socket that waits at an address, a locked file or a device."""
    for descriptor in descriptors:
        with contextlib.suppress(OSError):  # Another thread may have closed it.
            if _is_exclusive(descriptor):
                return True
    return False


def _is_exclusive(descriptor: int) -> bool:
    found = os.fstat(descriptor)
    if stat.S_ISSOCK(found.st_mode):
        # A socket object would otherwise set the shared blocking mode by the default timeout.
        kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
        with socket.socket(socket.AF_UNIX, kind, 0, os.dup(descriptor)) as duplicate:
            with contextlib.suppress(OSError):
                duplicate.getpeername()
                return False  # It is connected, and its successor can connect beside it.
            return bool(duplicate.getsockname())
    if stat.S_ISCHR(found.st_mode) or stat.S_ISBLK(found.st_mode):
        return os.major(found.st_rdev) != MEMORY_DEVICES
    return "\nlock:" in Path(f"/proc/self/fdinfo/{descriptor}").read_text()
