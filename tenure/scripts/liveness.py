"""This module lets the supervisor ask whether a script's long step is still computing.

A script's step takes in its evaluation, which may be far longer than any update. So before a step's
limit runs out the supervisor sends `PROBE_SIGNAL` (see `tenure.supervisor.node.working`). A profile
function then watches the main thread until it sees work, marks that in the heartbeat, and removes
itself. A step that is never probed pays nothing.

Work is a call of an extension, such as torch or NumPy, or a quick run of calls into an installed
library. A wait, a poll and a spin in the user's own lines show neither.
"""

import signal
import sys
import time
from types import FrameType
from typing import Any

from tenure.actors.runtime.heartbeat import PROBE_SIGNAL, Heartbeat
from tenure.job.origin import INSTALLED
from tenure.scripts.engine import hooks

_BUSY_CALLS, _BUSY_S = 5000, 0.5


class Liveness:
    """Answers the probes of one consumer."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self._calls = 0
        self._counting_since_s = 0.0

    def install(self) -> None:
        signal.signal(PROBE_SIGNAL, self._on_probe)
        signal.siginterrupt(PROBE_SIGNAL, False)

    def _on_probe(self, number: int, frame: FrameType | None) -> None:
        if hooks.watcher:
            hooks.watcher.give_way()
        if sys.getprofile() is None:
            sys.setprofile(self._watch)
        elif sys.getprofile() != self._watch:  # The script is being profiled, so we cannot look.
            self._heartbeat.mark()

    def _watch(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "c_call":
            is_work = _is_of_an_extension(argument)
        else:
            is_work = frame.f_code.co_filename.startswith(INSTALLED) and self._is_busy()
        if is_work:
            sys.setprofile(None)
            self._heartbeat.mark()

    def _is_busy(self) -> bool:
        now_s = time.monotonic()
        if now_s - self._counting_since_s > _BUSY_S:
            self._calls, self._counting_since_s = 0, now_s
        self._calls += 1
        return self._calls > _BUSY_CALLS


def _is_of_an_extension(function: Any) -> bool:
    owner = function.__self__
    kind = owner if isinstance(owner, type) else type(owner)
    # A method is the work of the class that defines it, which may be a base such as `dict`.
    defining = (base for base in kind.__mro__ if function.__name__ in vars(base))
    module = function.__module__ or next(defining, object).__module__
    return str(module).partition(".")[0] not in sys.stdlib_module_names
