"""File descriptors that can travel inside a message."""

import ctypes
import multiprocessing
import os
import tempfile
import threading
from collections import deque
from collections.abc import Callable

_libc = ctypes.CDLL(None)
_MFD_CLOEXEC = 1


class _Parcel(threading.local):
    """The descriptors of the message that this thread is pickling or unpickling."""

    outgoing: list["Descriptor"] | None = None
    incoming: deque["Descriptor"] | None = None


parcel = _Parcel()


class Descriptor:
    """Owns an open file descriptor, and closes it when nothing refers to it any more.

    In a message it arrives as the receiver's own descriptor for the same open file.
    """

    def __init__(self, fd: int) -> None:
        self._fd = fd

    @classmethod
    def duplicate(cls, fd: int) -> "Descriptor":
        """A descriptor for the file behind `fd`, which the caller still owns."""
        return cls(os.dup(fd))

    def fileno(self) -> int:
        if self._fd < 0:
            raise ValueError("this descriptor is closed")
        return self._fd

    def detach(self) -> int:
        """Hands the number over to the caller, who must close it."""
        fd, self._fd = self.fileno(), -1
        return fd

    def close(self, _close: Callable[[int], None] = os.close) -> None:
        # `os` may already be gone when the interpreter finalises us, hence the default argument.
        if self._fd >= 0:
            _close(self.detach())

    __del__ = close

    def __reduce__(self) -> tuple[Callable[[], "Descriptor"], tuple[()]]:
        if parcel.outgoing is None:
            raise TypeError("a Descriptor can be pickled only as part of a message")
        parcel.outgoing.append(Descriptor.duplicate(self.fileno()))
        return _arrive, ()


def _arrive() -> Descriptor:
    if not parcel.incoming:
        raise OSError("a descriptor was lost on its way: too many open files (see ulimit -n)")
    return parcel.incoming.popleft()


def pipe() -> tuple[Descriptor, Descriptor]:
    """The two ends of a duplex `multiprocessing` pipe."""
    near, far = multiprocessing.Pipe()
    with near, far:
        return Descriptor.duplicate(near.fileno()), Descriptor.duplicate(far.fileno())


def shared_memory(label: str) -> Descriptor:
    """Empty memory with no name, which goes away with its last descriptor or mapping."""
    # Conda's Pythons are built without `os.memfd_create`.
    if (fd := _libc.memfd_create(f"tenure-{label}".encode(), _MFD_CLOEXEC)) >= 0:
        return Descriptor(fd)
    with tempfile.TemporaryFile(prefix=f"tenure-{label}") as file:  # A sandbox may forbid the call.
        return Descriptor.duplicate(file.fileno())


def open_descriptors() -> frozenset[int]:
    """Every descriptor that this process has open."""
    listed = os.listdir("/proc/self/fd")
    return frozenset(int(fd) for fd in listed if os.path.lexists(f"/proc/self/fd/{fd}"))
