"""This module writes the supervisor's output from a thread.

A write blocks when the reader of a pipe stops reading, or the user presses Ctrl-S. If that happened
in the supervisor's event loop, it would stall the whole run.
"""

import contextlib
import io
import os
import select
import signal
import sys
import threading
from collections import deque

_MOST_BYTES = 8 << 20
_PIECE_BYTES = 1 << 12
_PATIENCE_S = 2.0
_DROPPED = b"\ntenure: some output was dropped here, since nobody read it; `tenure logs` has it\n"


class Outlet:
    """An `Outlet` is a bounded queue of output, with a thread that writes it.

    The output keeps its order, even across descriptors. While the queue is full, new output is
    dropped, and a line later says so.
    """

    def __init__(self) -> None:
        self._waiting: deque[tuple[int, bytes]] = deque()
        self._waiting_bytes = self._written_bytes = 0
        self._has_dropped = False
        self._changed = threading.Condition()
        threading.Thread(target=self._write_all, name="outlet", daemon=True).start()

    def write(self, fd: int, data: bytes) -> None:
        """Queues `data` for the descriptor `fd`, and returns at once."""
        with self._changed:
            if self._waiting_bytes > _MOST_BYTES:
                self._has_dropped = True
                return
            if self._has_dropped:
                data = _DROPPED + data
                self._has_dropped = False
            self._waiting.append((fd, data))
            self._waiting_bytes += len(data)
            self._changed.notify_all()

    def drain(self) -> None:
        """Waits until all is written, but gives up once the reader has taken nothing
        for a while.
        """
        with self._changed:
            before = -1
            while self._waiting and self._written_bytes > before:
                before = self._written_bytes
                self._changed.wait_for(lambda: not self._waiting, _PATIENCE_S)

    def _write_all(self) -> None:
        # Signals are the main thread's business, so this thread takes none.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                fd, data = self._waiting[0]
            self._write(fd, memoryview(data))
            with self._changed:
                self._waiting.popleft()
                self._waiting_bytes -= len(data)
                self._changed.notify_all()

    def _write(self, fd: int, data: memoryview) -> None:
        """Writes in small pieces, so that `drain` can tell a slow reader from one
        that has stopped.
        """
        with contextlib.suppress(OSError):  # The terminal or the reader has gone.
            while data:
                select.select([], [fd], [])  # Someone may have made it non-blocking.
                with contextlib.suppress(BlockingIOError):
                    written = os.write(fd, data[:_PIECE_BYTES])
                    data = data[written:]
                    self._written_bytes += written


class OutletFile(io.TextIOBase):
    """An `OutletFile` is a text file for Rich, which writes to standard output
    through an outlet.
    """

    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return sys.stdout.encoding

    def write(self, text: str) -> int:
        self._outlet.write(1, text.encode(self.encoding, "replace"))
        return len(text)

    def isatty(self) -> bool:
        return os.isatty(1)
