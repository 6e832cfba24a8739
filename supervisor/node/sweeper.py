"""Ends the processes that a job has set loose, if the supervisor dies before it can do so.

The lifeline kills each actor's process group. A process in a session of its own, as experiment
trackers start, escapes that, but it still carries the run's mark in its environment. This file also
runs as a script in a bare interpreter, so it imports only the standard library.
"""

import contextlib
import os
import signal
import sys
import time
from collections import deque

MARK = "TENURE_MARK"
_ROUNDS = 40


def start(mark: str) -> int:
    """Returns a descriptor. When that is closed, every process with `MARK=mark` is killed.

    The files that the last line written to it names are then removed.
    """
    reader, writer = os.pipe()
    os.posix_spawn(
        sys.executable,
        [sys.executable, "-I", "-S", __file__, mark],
        os.environ,
        file_actions=[
            (os.POSIX_SPAWN_DUP2, reader, 0),
            (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
            (os.POSIX_SPAWN_DUP2, 1, 2),
        ],
        setsigmask=signal.valid_signals(),
    )
    os.set_blocking(writer, False)
    os.close(reader)
    return writer


def _kill_marked(entry: bytes) -> bool:
    found = False
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
            if entry in file.read().split(b"\0"):
                os.kill(int(pid), signal.SIGKILL)
                found = True
    return found


def _sweep(mark: str) -> None:
    os.setsid()  # Conda's Pythons cannot ask `posix_spawn` for this.
    files = deque([b""], maxlen=1)
    files.extend(sys.stdin.buffer)
    for _ in range(_ROUNDS):  # One that was forking during a round is found in the next.
        if not _kill_marked(f"{MARK}={mark}".encode()):
            break
        time.sleep(0.05)
    for path in files[0].split():
        with contextlib.suppress(OSError):
            os.unlink(path)


if __name__ == "__main__":
    _sweep(sys.argv[1])
