"""This module has file descriptors that can travel in a message, and makes pipes and memory."""

import ctypes
import multiprocessing
import os
import tempfile
import threading
from collections import deque
from collections.abc import Callable

_libc = ctypes.CDLL(None)
_MFD_CLOEXEC = 1


class _InTransit(threading.local):
    """This holds the descriptors of the message that the thread is pickling or unpickling."""

    outgoing: list["Descriptor"] | None = None
    incoming: deque["Descriptor"] | None = None


in_transit = _InTransit()


class Descriptor:
    """A `Descriptor` owns an open file descriptor, and can carry it inside a message.

    Put it anywhere in a message or an answer. The receiver gets a `Descriptor` of its own for the
    same open file, with which it shares the offset, and yours stays open. Each is closed by
    `close`, or when nothing refers to it any more. Pickling one outside a message raises
    `TypeError`.

    Args:
        fd: The descriptor to take over. To go on using it yourself, call `duplicate` instead.
    """

    def __init__(self, fd: int) -> None:
        self._fd = fd

    @classmethod
    def duplicate(cls, fd: int) -> "Descriptor":
        """Returns a new `Descriptor` for the file behind `fd`, which the caller still owns."""
        return cls(os.dup(fd))

    def fileno(self) -> int:
        """Returns the number, which this object still owns. Raises `ValueError` once closed."""
        if self._fd < 0:
            raise ValueError("this descriptor is closed")
        return self._fd

    def detach(self) -> int:
        """Returns the number and gives up owning it, so the caller must close it."""
        fd, self._fd = self.fileno(), -1
        return fd

    def close(self, _close: Callable[[int], None] = os.close) -> None:
        """Closes the descriptor. A second call does nothing."""
        # `os` may already be gone when the interpreter finalises us, hence the default argument.
        if self._fd >= 0:
            _close(self.detach())

    __del__ = close

    def __reduce__(self) -> tuple[Callable[[], "Descriptor"], tuple[()]]:
        # The pickle holds only a placeholder. `Channel` sends the descriptors beside it, in order.
        if in_transit.outgoing is None:
            raise TypeError("a Descriptor can be pickled only as part of a message")
        in_transit.outgoing.append(Descriptor.duplicate(self.fileno()))
        return _take_received, ()


def _take_received() -> Descriptor:
    if not in_transit.incoming:
        raise OSError("a descriptor was lost on its way: too many open files (see ulimit -n)")
    return in_transit.incoming.popleft()


def pipe() -> tuple[Descriptor, Descriptor]:
    """Returns the two ends of a new pipe, which works in both directions."""
    near, far = multiprocessing.Pipe()
    with near, far:
        return Descriptor.duplicate(near.fileno()), Descriptor.duplicate(far.fileno())


def shared_memory(label: str) -> Descriptor:
    """Returns empty memory with no name, which goes away with its last descriptor or mapping.

    The label only helps to recognise it in `/proc`.
    """
    # Conda's Pythons are built without `os.memfd_create`.
    if (fd := _libc.memfd_create(f"tenure-{label}".encode(), _MFD_CLOEXEC)) >= 0:
        return Descriptor(fd)
    with tempfile.TemporaryFile(prefix=f"tenure-{label}") as file:  # A sandbox may forbid the call.
        return Descriptor.duplicate(file.fileno())


def open_descriptors() -> frozenset[int]:
    """Returns every descriptor that this process has open."""
    listed = os.listdir("/proc/self/fd")
    # The listing includes the descriptor through which it was read, which is closed by now.
    return frozenset(int(fd) for fd in listed if os.path.lexists(f"/proc/self/fd/{fd}"))
