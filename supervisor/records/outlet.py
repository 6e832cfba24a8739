"""Standard output or error, written by a thread, so that a reader that stops stalls nothing."""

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
    """What it is given keeps its order, also across the descriptors that it is given for."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[int, bytes]] = deque()
        self._waiting_bytes = self._written_bytes = 0
        self._has_dropped = False
        self._changed = threading.Condition()
        threading.Thread(target=self._write_all, name="outlet", daemon=True).start()

    def write(self, fd: int, data: bytes) -> None:
        with self._changed:
            if self._waiting_bytes > _MOST_BYTES:
                self._has_dropped = True
                return
            data, self._has_dropped = _DROPPED * self._has_dropped + data, False
            self._waiting.append((fd, data))
            self._waiting_bytes += len(data)
            self._changed.notify_all()

    def drain(self) -> None:
        """Waits for as long as the reader keeps reading."""
        with self._changed:
            before = -1
            while self._waiting and self._written_bytes > before:
                before = self._written_bytes
                self._changed.wait_for(lambda: not self._waiting, _PATIENCE_S)

    def _write_all(self) -> None:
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
        with contextlib.suppress(OSError):  # The terminal or the reader has gone.
            while data:
                select.select([], [fd], [])  # Someone may have made it non-blocking.
                with contextlib.suppress(BlockingIOError):
                    written = os.write(fd, data[:_PIECE_BYTES])
                    data = data[written:]
                    self._written_bytes += written


class Screen(io.TextIOBase):
    """Standard output, as Rich needs it."""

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
