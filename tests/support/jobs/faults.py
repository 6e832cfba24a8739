"""Faults for test jobs. Each leaves a file in `$LAB`, which is the proof that it fired.

These files are how a test and its job talk, across restarts and standbys. So they are reached
through `posix`, which Tenure does not intercept, and no restart takes them back.
"""

import ctypes
import os
import posix
import signal
import time
from pathlib import Path

LAB = Path(os.environ["LAB"])


def _append(name, text="", flags=0):
    file = posix.open(LAB / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND | flags, 0o666)
    posix.write(file, text.encode())
    posix.close(file)


def first_time(name):
    """True once for each name, across all of a run's processes."""
    try:
        _append(f"fired-{name}", flags=os.O_EXCL)
    except FileExistsError:
        return False
    return True


def inflict(kind):
    match kind:
        case "raise":
            raise RuntimeError("planted fault")
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "segfault":
            ctypes.string_at(0)
        case "stop":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "gil":
            while True:
                ctypes.PyDLL(None).sleep(1000)
        case "hang":
            pass
        case _:
            raise ValueError(kind)
    while True:
        time.sleep(1000)


def kill_once(name, kind="kill"):
    """Inflicts the fault the first time that it is called by this name, but not in a plain run."""
    if "NO_FAULTS" not in os.environ and first_time(name):
        inflict(kind)


def exists(name):
    return posix.access(LAB / name, os.F_OK)


def gate(name):
    """Waits until the test creates `$LAB/open-NAME`."""
    _append(f"at-{name}")
    while not exists(f"open-{name}"):
        time.sleep(0.005)


def note(name, *values):
    _append(name, f"{' '.join(map(str, values))}\n")
