"""This module has the functions that instrumented code calls. It knows it as `__tenure__`.

They do nothing unless this process runs a script. So an instrumented function behaves as it was
written in a loader's worker, in another program that has unpickled it, and under `torch.compile`.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, Protocol

import torch
from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling


class LoopListener(Protocol):
    """Is told what the loops of the script's main thread do. Each frame is at a loop's own line."""

    def on_enter(self, frame: FrameType) -> bool:
        """Returns whether it has run the loop, so that the frame must go on after it."""

    def on_tick(self, frame: FrameType) -> None: ...

    def on_exhausted(self, frame: FrameType) -> None: ...

    def on_returning(self, frame: FrameType, value: Any) -> None: ...

    def on_leave(self, frame: FrameType) -> None: ...

    def on_backward(self, frame: FrameType) -> None: ...

    def on_update(self, frame: FrameType, *, is_optimizers: bool) -> None:
        """Is called in whichever thread makes the update. The frame is not at a loop's line."""


class ModeWatcher(Protocol):
    """Is told of what may be an evaluation. `tenure.scripts.evaluations` explains each call."""

    def on_mode(self, module: Any, is_training: bool, frame: FrameType) -> None: ...

    def on_iteration(self, frame: FrameType) -> None: ...

    def give_way(self) -> None: ...


listener: LoopListener | None = None
watcher: ModeWatcher | None = None
is_watching = False
"""The watcher wants to hear of every iteration, and not only of those with gradients off."""
is_due = False
"""An update has been made, so the top of a loop's body may be a boundary."""
results: list[Any] = []
"""What a `return` has given within a loop that the listener has run, if one has."""
resumer: Any = None
"""The `LoopResumption` that rebuilt code is being run by, until it is back at its boundary."""
_thread = 0
_compiler = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: None)


def listen(new: LoopListener | None) -> None:
    """Has the calling thread's loops reported to a listener, or to none."""
    global listener, is_due, _thread
    listener, is_due, _thread = new, False, threading.get_ident()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Keeps the loops and the updates within the block from the listener."""
    global listener
    was, listener = listener, None
    try:
        yield
    finally:
        listener = was


def is_scripts_thread() -> bool:
    return threading.get_ident() == _thread


def is_watched() -> bool:
    """Whether the watcher may be called. Within a compiled function it would be compiled too."""
    return listener is not None and is_scripts_thread() and not _compiler()


def enter() -> bool:
    """Comes before a loop that lies in no other loop of its function."""
    if is_dynamo_compiling() or listener is None or not is_scripts_thread():
        return False
    return listener.on_enter(sys._getframe(1))


def tick() -> None:
    """Is the first statement of every loop's body."""
    if is_dynamo_compiling() or listener is None:
        return
    if watcher and (is_watching or not is_grad_enabled()) and is_watched():
        watcher.on_iteration(sys._getframe(1))
    if is_due and is_scripts_thread():
        listener.on_tick(sys._getframe(1))


def exhausted() -> None:
    """Says that the loop has run out, and was not left by `break`."""
    if not is_dynamo_compiling() and listener and is_scripts_thread():
        listener.on_exhausted(sys._getframe(1))


def returning(value: Any) -> Any:
    """Passes on the value of a `return` within a loop."""
    if not is_dynamo_compiling() and listener and is_scripts_thread():
        listener.on_returning(sys._getframe(1), value)
    return value


def leave() -> None:
    """Follows each `enter`, however the loop has been left."""
    if not is_dynamo_compiling() and listener and is_scripts_thread():
        listener.on_leave(sys._getframe(1))
