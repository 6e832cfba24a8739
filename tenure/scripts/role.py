"""This module has what the probe and the consumers share in the way that they run a script."""

import builtins
import contextlib
import os
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tenure.actors.template.code import Code, importer
from tenure.actors.template.script import Script
from tenure.data.digest import digest
from tenure.data.generators import get_state, global_generators, set_state
from tenure.data.seeds import derive, seed_generators
from tenure.job.errors import JobError
from tenure.scripts.notes import Notes

_CALLS = "transformers' Trainer.train() or Lightning's Trainer.fit()"
_STRAY_UPDATES = 12  # A few may be a warm-up, or a test of the model.


class Role:
    """A `Role` is why this process runs the script: to find its data, or to train.

    It seeds the script so that its set-up goes alike in every process, and refuses what cannot be
    supervised. The adapters find the role of their process in `Role.current`.
    """

    current: ClassVar["Role | None"] = None

    def __init__(
        self, code: Code, script: Script, rank: int, own_ranks: range, ranks: int, cuda: bool
    ) -> None:
        self.script = script
        self.rank, self.own_ranks, self.ranks, self.cuda = rank, own_ranks, ranks, cuda
        self.notes = Notes(script, is_writer=rank == 0)
        self.generators = ""
        self.warn: Callable[[str], None] = warnings.warn
        self._code = code
        self._is_called = False
        self._setting_up = contextlib.ExitStack()
        self._updates = 0
        self._error: BaseException | None = None

    def run_script(self) -> None:
        Role.current = self
        os.environ.setdefault("WANDB_RUN_ID", f"{derive(str(self.script.began_s)):016x}")
        os.environ.setdefault("WANDB_RESUME", "allow")
        seed_generators(derive("import"))  # Every process must make the same split of the data.
        guard = register_optimizer_step_pre_hook(self._before_update)
        try:
            with _no_entropy(), self._setting_up:
                self._setting_up.enter_context(_imports_that_draw_nothing())
                importer.run_script(self._code)
        except SystemExit as exit:
            if exit.code and self._error is None:
                raise
        finally:
            guard.remove()
        if self._error:  # The script has caught it, and must not pass for complete.
            raise self._error
        if not self._is_called:
            raise JobError(
                f"{self._code.path} ended without calling {_CALLS}, so there is nothing to "
                "supervise"
            )

    @contextlib.contextmanager
    def training_call(self, name: str) -> Iterator[None]:
        if self._is_called:
            self.refuse(
                f"the script calls {name} a second time, and one run supervises one training; "
                "give each its own `tenure run`"
            )
        self._is_called = True
        self._setting_up.close()
        self.generators = digest(list(map(get_state, global_generators())))
        self.on_call()
        try:
            yield
        except BaseException as error:
            self._error = error
            raise

    def on_call(self) -> None:
        """The script has reached its training call."""

    def refuse(self, reason: str) -> Any:
        self._error = JobError(reason)
        raise self._error

    def refuse_any(self, features: dict[str, object]) -> None:
        """Refuses those that the script uses."""
        if used := [name for name, is_used in features.items() if is_used]:
            self.refuse(f"`tenure run` cannot supervise {' or '.join(used)}")

    def _before_update(self, optimizer: object, *arguments: object) -> None:
        self._updates += not self._is_called
        if self._updates > _STRAY_UPDATES:
            self.refuse(
                f"the script steps an optimizer ({type(optimizer).__name__}) outside {_CALLS}, "
                "where nothing would protect it; write a loop of your own as a tenure.Job"
            )


@contextlib.contextmanager
def _no_entropy() -> Iterator[None]:
    """A generator made with no seed gets one that is the same in every process of the run."""
    numpy: Any = np.random.bit_generator
    source, draw = random.Random(0), numpy.randbits
    numpy.randbits = source.getrandbits
    try:
        yield
    finally:
        numpy.randbits = draw


@contextlib.contextmanager
def _imports_that_draw_nothing() -> Iterator[None]:
    """A library may draw as it is imported, which it is in the probe but not in a consumer."""
    load: Any = builtins.__import__

    def guarded(name: str, globals: Any = None, *others: Any, **named: Any) -> Any:
        if (globals or {}).get("__name__") not in importer.sources:
            return load(name, globals, *others, **named)
        states = [(each, get_state(each)) for each in global_generators()]
        module = load(name, globals, *others, **named)
        if not any(
            own.partition(".")[0] == module.__name__.partition(".")[0] for own in importer.sources
        ):
            for generator, state in states:
                set_state(generator, state)
        return module

    builtins.__import__ = guarded
    try:
        yield
    finally:
        builtins.__import__ = load
