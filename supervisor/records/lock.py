"""This module has the lock that keeps two supervisors out of one run folder."""

import errno
import fcntl
import hashlib
import os
import socket
from pathlib import Path

from tenure.actors.runtime.descriptors import Descriptor

_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class Lock:
    """An exclusive lock on a file, which the kernel releases however its process ends.

    Making one raises `BlockingIOError` if another process holds it.
    """

    def __init__(self, path: Path) -> None:
        self._file = Descriptor(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        self._name: Descriptor | None = None
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            self._name = _claim_name(path)

    @property
    def is_local(self) -> bool:
        """Whether only this machine sees the lock, since the file system (Lustre, say) has none."""
        return self._name is not None

    def release(self) -> None:
        for held in filter(None, (self._file, self._name)):
            held.close()

    def sign(self) -> None:
        """Writes this process's ID into the file."""
        os.ftruncate(self._file.fileno(), 0)
        os.write(self._file.fileno(), b"%d\n" % os.getpid())


def _claim_name(path: Path) -> Descriptor:
    """Stands in for a file lock by binding an abstract socket, whose name only one process gets."""
    with socket.socket(socket.AF_UNIX) as holder:
        try:
            holder.bind(f"\0tenure-{hashlib.sha256(bytes(path)).hexdigest()}")
        except OSError as error:
            raise (BlockingIOError() if error.errno == errno.EADDRINUSE else error) from None
        return Descriptor(holder.detach())
