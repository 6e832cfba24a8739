"""This module finds out early whether the state in a snapshot could be read back.

Some values pickle without complaint and fail only when they are unpickled. Unchecked, that would
come to light at the first restart, when every snapshot and checkpoint is useless already.
"""

from collections.abc import Mapping
from typing import Any

import attrs

from tenure.actors.runtime.errors import Fault
from tenure.actors.template.code import importer
from tenure.job import wording
from tenure.job.errors import JobError
from tenure.job.interruptions import raise_if_interruption
from tenure.state.buffers import SnapshotMemory
from tenure.state.reader import Reader
from tenure.state.references import Address
from tenure.state.regions import UNWRITTEN, is_leaf
from tenure.state.snapshot import SnapshotState
from tenure.state.writer import MappedBuffer

_TRUSTED = ("builtins", "collections", "numpy", "tenure", "torch")


class ReadBackCheck:
    """Reads a snapshot back whenever it holds a class or a function that no earlier one did."""

    def __init__(self) -> None:
        self._proven: set[Any] = set()
        self._kinds: dict[Any, bool] = {}

    def is_due(self, named: set[Any]) -> bool:
        """Says whether any of these is new, apart from those of libraries known to unpickle."""
        new = named - self._proven
        self._proven |= {each for each in new if each.__module__.partition(".")[0] in _TRUSTED}
        return not new <= self._proven

    def check(self, state: SnapshotState) -> None:
        """Raises `JobError` unless another process could read this state.

        The trial leaves out the data of large tensors, which would only take time and memory.
        """
        buffer = MappedBuffer(SnapshotMemory.private())
        without_frozen = attrs.evolve(state, frozen=())
        buffer.write(without_frozen, lambda large: {each.region: UNWRITTEN for each in large})
        if not self.is_due(buffer.named):
            return
        problem = wording.pick(
            job="run.state or a kept object's state cannot be checkpointed",
            script="a model's, an optimizer's or a scheduler's state cannot be checkpointed",
        )
        new = sorted(buffer.named - self._proven, key=lambda each: each.__qualname__)
        for each in new:
            if not importer.can_import(each.__module__, each.__qualname__):
                raise JobError(
                    f"{problem}: it holds {each.__module__}.{each.__qualname__}, which another "
                    "process cannot import; define that at the top level of a module"
                )
        try:
            Reader(buffer.memory).entries()
        except Exception as error:
            raise_if_interruption(error)
            names = ", ".join(each.__qualname__ for each in new)
            raise JobError(
                f"{problem}: reading back {names} raised {Fault.of(error).summary}"
            ) from None
        self._proven.update(new)

    def can_hold(self, state: SnapshotState) -> bool:
        """Says whether this state survives a snapshot, by trying it in a buffer of its own."""
        try:
            self.check(state)
        except JobError:
            return False
        return True

    def can_hold_kind(self, value: Any, addresses: Mapping[int, Address]) -> bool:
        """Does the same for one value, but tries only the first of each class and each function."""
        if is_leaf(value) or id(value) in addresses:
            return True
        kind = type(value), getattr(value, "__qualname__", None) if callable(value) else None
        if kind not in self._kinds:
            self._kinds[kind] = self.can_hold(SnapshotState({"value": value}, addresses))
        return self._kinds[kind]
