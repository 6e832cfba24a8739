"""This module ends the processes that a job has set loose, if the supervisor dies before it can.

The kernel kills each actor's process group when the supervisor is gone. A process in a session of
its own, as experiment trackers start, escapes that, but it still carries the run's mark in its
environment. The *sweeper* is a process that waits for the supervisor's end and then kills those.

It runs this file as a script in a bare interpreter, so only the standard library may be imported.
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
    """Starts the sweeper, and returns the descriptor of a pipe to it.

    When that is closed, the sweeper kills every process with `TENURE_MARK=mark`. It then removes
    the files that are named in the last line written to the pipe.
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
    """Kills every process with this entry in its environment, and returns whether any had it."""
    found = False
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
            if entry in file.read().split(b"\0"):
                os.kill(int(pid), signal.SIGKILL)
                found = True
    return found


def _sweep(mark: str) -> None:
    os.setsid()  # Conda's Pythons cannot ask `posix_spawn` for this.
    last_line = deque([b""], maxlen=1)
    last_line.extend(sys.stdin.buffer)
    for _ in range(_ROUNDS):  # One that was forking during a round is found in the next.
        if not _kill_marked(f"{MARK}={mark}".encode()):
            break
        time.sleep(0.05)
    for path in last_line[0].split():
        with contextlib.suppress(OSError):
            os.unlink(path)


if __name__ == "__main__":
    _sweep(sys.argv[1])
