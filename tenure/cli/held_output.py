"""This module keeps what the user's code prints out of the answer of a command that runs it."""

import os
import tempfile
from types import TracebackType

from tenure.actors.runtime.startup import flush_output
from tenure.supervisor.records.console import printable

_MOST_SHOWN_BYTES = 1 << 16


class HeldOutput:
    """As a context, it sends the process's standard output and error to a temporary file.

    If the block fails, the end of that file goes to standard error. Otherwise the output stays held
    after the block, since the code's threads and `atexit` handlers may print until the very end.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._output, self._error = os.dup(1), os.dup(2)

    def __enter__(self) -> "HeldOutput":
        flush_output()
        for fd in (1, 2):
            os.dup2(self._file.fileno(), fd)
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None:
            self.release(shows_held=not isinstance(error, BrokenPipeError))

    def show(self, text: str) -> None:
        """Prints the command's answer on the real standard output."""
        if text:
            _write(self._output, f"{text}\n")

    def warn(self, text: str) -> None:
        """Prints a warning of Tenure's own on the real standard error."""
        _write(self._error, printable(f"tenure: warning: {text}\n"))

    def release(self, *, shows_held: bool) -> None:
        """Gives the process its real standard output and error back."""
        flush_output()
        os.dup2(self._output, 1)
        os.dup2(self._error, 2)
        if shows_held:
            size = os.fstat(self._file.fileno()).st_size
            held = os.pread(self._file.fileno(), size, max(size - _MOST_SHOWN_BYTES, 0))
            _write(self._error, printable(held.decode(errors="replace")))


def _write(fd: int, text: str) -> None:
    data = memoryview(text.encode(errors="replace"))
    while data:
        data = data[os.write(fd, data) :]
