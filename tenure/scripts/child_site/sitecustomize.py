"""This module stops a script's child process before it updates a model, and tells the consumer.

Python imports it as it starts, in each program that a supervised script runs (see
`tenure.scripts.layers.children`). That may be any Python, with or without Tenure and torch. So it
uses only the standard library, does nothing until torch's optimizers are imported, and goes on to
the `sitecustomize` that it hides.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import signal
import sys

TYPE_CHECKING = False  # Importing `typing` would slow every child's start.
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

VARIABLE = "TENURE_CHILD_GUARD"
"""It holds the consumer's ID, a descriptor of that process, and the name of the file behind it."""
SIGNAL = signal.SIGRTMIN + 9  # The two below it ask an actor for its stack, and for a sign of work.
FOLDER = os.path.dirname(os.path.abspath(__file__))


def stop_if_guarded(guard: str, description: str) -> None:
    """Reports this process to the consumer and ends it, unless it is allowed to train."""
    data = sys.modules.get("torch.utils.data")
    if os.environ.get(VARIABLE) == "off" or (data and data.get_worker_info()):
        return
    consumer, descriptor, name = guard.split()
    path = f"/proc/{consumer}/fd/{descriptor}"
    try:
        if name in os.readlink(path):  # Or else another process has the dead consumer's ID.
            os.write(os.open(path, os.O_WRONLY | os.O_APPEND), os.fsencode(description) + b"\0")
            os.kill(int(consumer), SIGNAL)
    finally:
        os._exit(1)


def _guard_optimizers(module: ModuleType) -> None:
    guard = os.environ.get(VARIABLE)

    def before_update(*_: object) -> None:
        if guard and "tenure.actors.consumer.actor" not in sys.modules:  # A run of its own is safe.
            words = [
                os.path.basename(sys.executable),
                *getattr(sys, "orig_argv", ["", *sys.argv])[1:],
            ]
            is_spawned = "--multiprocessing-fork" in words
            stop_if_guarded(guard, "from multiprocessing" if is_spawned else f"`{' '.join(words)}`")

    if hasattr(module, "register_optimizer_step_pre_hook"):
        module.register_optimizer_step_pre_hook(before_update)


class _Finder:
    """Waits for the import of torch's optimizers."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "torch.optim.optimizer":
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_guard(module: ModuleType) -> None:
                execute(module)
                _guard_optimizers(module)

            spec.loader.exec_module = execute_and_guard
        return spec


def _start() -> None:
    sys.meta_path.insert(0, _Finder())
    sys.path[:] = [folder for folder in sys.path if folder != FOLDER]
    hidden = importlib.machinery.PathFinder.find_spec(__name__)
    if hidden and hidden.loader:
        module = sys.modules[__name__] = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(module)


if __name__ == "sitecustomize":
    _start()
