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

MARK = "TENURE_MARK"
_ROUNDS = 40


def start(mark: str) -> int:
    """Returns a descriptor. When that is closed, every process with `MARK=mark` is killed."""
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
        setsid=True,
        setsigmask=signal.valid_signals(),
    )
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
    os.read(0, 1)
    for _ in range(_ROUNDS):  # One that was forking during a round is found in the next.
        if not _kill_marked(f"{MARK}={mark}".encode()):
            return
        time.sleep(0.05)


if __name__ == "__main__":
    _sweep(sys.argv[1])
