"""This module lets saved state refer to kept objects, and puts the live ones in their place.

`run.state` or a scheduler may hold the model, one of its layers or a parameter. Saving a copy would
leave the restored state pointing at an object that nobody trains. So a snapshot stores an *address*
instead, such as `("model", "parameter", "head.weight")`. It names what was at that place in a kept
object when the loop was entered, and in the next process it names the counterpart.
"""

import contextlib
import types
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np
import torch

from tenure.data.trees import slots_of
from tenure.job.errors import JobError

Address = tuple[str | int, ...]

_ATOMS = frozenset((str, bytes, int, float, bool, complex, type(None)))
# `replace` never looks inside these.
_SEALED = (torch.Tensor, type, types.ModuleType, types.FunctionType, types.MethodType)


class Reference:
    """Stands for a kept object, or a part of one, until `run.keep` is given that again."""

    __slots__ = ("address",)

    def __init__(self, address: Address) -> None:
        self.address = address

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        kept = self.address[0]
        raise JobError(
            f"this saved value refers to the kept {kept}, so it can be used only after "
            f"run.keep({kept}=...)"
        )


def replace(tree: Any, change: Callable[[Any], Any], spared: Iterable[object] = ()) -> Any:
    """Puts `change(value)` in the place of every value in a tree, and returns the tree.

    Containers and objects are changed in place, and only tuples and frozen sets are rebuilt. It
    does not look inside what `change` has put in, nor inside the `spared` objects.
    """
    seen = {id(value): value for value in spared}

    def visit(value: Any) -> Any:
        if type(value) in _ATOMS:
            return value
        if (changed := change(value)) is not value:
            return changed
        if isinstance(value, tuple | frozenset):
            items = visit_all(value)
            base: Any = tuple if isinstance(value, tuple) else frozenset
            return value if items is None else base.__new__(type(value), items)
        if id(value) not in seen and not isinstance(value, _SEALED):
            seen[id(value)] = value
            mend(value)
        return value

    def visit_all(values: Iterable[Any]) -> list[Any] | None:
        """Returns the values after their visits, or None if all are the same objects as before."""
        before = list(values)
        after = list(map(visit, before))
        return after if any(a is not b for a, b in zip(after, before, strict=True)) else None

    def mend(value: Any) -> None:
        """Visits a mutable value's items and attributes, and stores those that have changed."""
        if isinstance(value, dict):
            if (items := visit_all(value.items())) is not None:
                value.clear()
                for key, item in items:
                    value[key] = item
        elif isinstance(value, list | deque | set) and (items := visit_all(value)) is not None:
            value.clear()
            if isinstance(value, set):
                value.update(items)
            else:
                value.extend(items)
        elif isinstance(value, np.ndarray) and value.dtype == object:
            for at, item in enumerate(visit_all(value.flat) or ()):
                value.flat[at] = item
        visit(getattr(value, "__dict__", None))
        for slot in slots_of(type(value)):
            with contextlib.suppress(AttributeError):  # It is empty, or cannot be written.
                if (items := visit_all([slot.__get__(value)])) is not None:
                    slot.__set__(value, items[0])

    return visit(tree)
