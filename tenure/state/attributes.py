"""This module records the plain attributes of a module that the loop changes, such as a cache.

A change is recorded beside what the code had constructed. So new code that constructs another value
is known to be an edit, and wins. Attributes may depend on each other, as a cached table and its
length do, so those of one module come back together or not at all.
"""

import enum
import functools
import inspect
import operator
import types
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch

from tenure.data.digest import contents

# Torch's own bookkeeping. The modes, parameters and buffers among it are kept by other means.
_INTERNAL = frozenset((*vars(torch.nn.Module()), "_compiled_call_impl"))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_SCALARS = (int, float, complex, str, bytes, type(None), enum.Enum, np.generic, torch.dtype)
_MOST_ITEMS = 10_000  # A larger container or array is watched only for being replaced or resized.
_MOST_BYTES = 1 << 20
_DEEPEST = 8
_ABSENT = "absent"


class _Same:
    """A mark that equals another only if both are of the very same object in the same state."""

    def __init__(self, value: object, state: object = None) -> None:
        self.value, self.state = value, state

    def __eq__(self, other: object) -> bool:
        return type(other) is _Same and (self.value is other.value) and self.state == other.state

    def __repr__(self) -> str:
        shape = tuple(self.value.shape) if type(self.value) in (torch.Tensor, np.ndarray) else ""  # type: ignore[attr-defined]
        return f"{type(self.value).__name__}{shape}"


def mark_of(
    value: Any, registered: set[int], size: Callable[[Any], int] = len, depth: int = 0
) -> Any:
    """What to compare later, to see whether the value has changed."""
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, torch.Tensor):
        derived = id(value) in registered or not value.is_leaf or value.is_inference()
        return _Same(value, None if derived else value._version)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject and value.nbytes <= _MOST_BYTES:
        return _Same(value, zlib.crc32(contents(value).data))
    if not isinstance(value, list | tuple | set | dict | deque):
        return _Same(value)
    if size(value) > _MOST_ITEMS or depth == _DEEPEST:
        return _Same(value, len(value))
    items = value.items() if isinstance(value, dict) else value
    return [mark_of(item, registered, size, depth + 1) for item in items]


def objects_in(mark: Any) -> Iterator[Any]:
    if type(mark) is _Same:
        yield mark.value
    elif type(mark) is list:
        for item in mark:
            yield from objects_in(item)


def label_of(mark: Any) -> str:
    """Short, and equal for equal values in two incarnations."""
    text = hex(mark) if isinstance(mark, int) and mark.bit_length() > 64 else repr(mark)
    return text if len(text) < 60 else f"{text[:48]}… ({zlib.crc32(ascii(text).encode()):08x})"


def refill(held: Any, value: Any) -> None:
    """Gives a container, an array or a tensor new contents. Something else may hold it too."""
    if isinstance(held, torch.Tensor):
        held.detach().copy_(value)
    elif isinstance(held, np.ndarray):
        held[...] = value
    else:
        held.clear()
        held.extend(value) if isinstance(held, list | deque) else held.update(value)


def _copies(value: Any, registered: set[int], depth: int = 0) -> Iterator[tuple[Any, Any]]:
    """Each part of the value that can change in place, with a copy of it."""
    if isinstance(value, torch.Tensor):
        if id(value) not in registered and value.is_leaf:
            yield value, value.detach().clone()
    elif isinstance(value, np.ndarray | list | set | dict | deque):
        yield value, value.copy()
    if isinstance(value, list | tuple | dict | deque) and depth < _DEEPEST:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _copies(item, registered, depth + 1)


@functools.cache
def _code_checksum(kind: type) -> int:
    """Of the methods that a subclass of `Module` adds, wherever in their file they stand."""

    def parts(code: Any) -> Any:
        if not isinstance(code, types.CodeType):
            return code
        return code.co_code, code.co_names, [parts(constant) for constant in code.co_consts]

    own = (base for base in kind.__mro__ if not base.__module__.startswith("torch."))
    methods = (m for base in own for m in vars(base).values() if isinstance(m, types.FunctionType))
    return zlib.crc32(ascii([parts(inspect.unwrap(m).__code__) for m in methods]).encode())


class Attributes:
    """Remembers one module's attributes as the code constructed them, and finds what changes."""

    def __init__(self, label: str, module: torch.nn.Module, registered: set[int]) -> None:
        self._label = label
        self._module = module
        self._registered = registered
        self._constructed = self._members()
        self._marks = {k: mark_of(value, registered) for k, value in self._constructed.items()}
        self._mutable = [k for k, mark in self._marks.items() if type(mark) in (list, _Same)]
        self._stored = self._stored_values()
        self._structure = set(map(id, module._modules.values())), self._hooks()

    def tensors(self) -> Iterator[tuple[str, int, torch.Tensor]]:
        """(attribute, a number within it, tensor), for those that the module was made with."""
        for key in self._mutable:
            for number, value in enumerate(objects_in(self._marks[key])):
                if isinstance(value, torch.Tensor):
                    yield key, number, value

    def is_rebuilt(self) -> bool:
        """Whether it has got submodules or hooks, which cannot come back."""
        children, hooks = self._structure
        return not children >= set(map(id, self._module._modules.values())) or self._hooks() > hooks

    def changes(self, can_hold: Callable[[Any], bool]) -> dict[str, Any] | None:
        """Empty if there are none. None if a snapshot cannot hold one of them."""
        stored = self._stored_values()
        same = len(stored) == len(self._stored) and all(map(operator.is_, stored, self._stored))
        now = self._constructed if same else self._members()
        marks = {
            key: mark_of(now[key], self._registered) for key in (self._mutable if same else now)
        }
        changed = [key for key in marks if not self._is_as_constructed(key, now[key], marks[key])]
        # A lazy module drops the handles of its hooks, and will do so again.
        deleted = [key for key in self._constructed.keys() - now if key not in self._mutable]
        if not (changed or deleted):
            return {}
        objects = [value for key in changed for value in objects_in(marks[key])]
        if not all(map(can_hold, objects)):
            return None
        return {
            "was": {key: self._was(key) for key in (*changed, *sorted(deleted))},
            "now": {key: now[key] for key in changed},
            "in_place": [key for key in changed if now[key] is self._constructed.get(key)],
            "buffers": [key for key in changed if key in self._module._buffers],
            "source": self._source((*changed, *deleted)) if objects else None,
        }

    def restore(self, changes: dict[str, Any], same_code: bool) -> list[str]:
        """Returns what has been edited since, and so does not come back."""
        was, now = changes["was"], changes["now"]
        # Code that makes the change itself before the loop constructs neither an edit nor the old.
        ends = {key: label_of(mark_of(now[key], set())) if key in now else _ABSENT for key in was}
        edited = [
            key for key in was if not same_code and self._was(key) not in (was[key], ends[key])
        ]
        if (
            changes["source"]
            and not same_code
            and (edited or changes["source"] != self._source(was))
        ):
            return [f"{self._label} was edited, so its {', '.join(was)} did not come back"]
        for key in was:
            if key in edited:
                continue
            if key in now:
                self._put(key, now[key], key in changes["in_place"], key in changes["buffers"])
            else:
                vars(self._module).pop(key, None)
        return [f"{self._label}.{key}: {was[key]} → {self._was(key)}" for key in edited]

    def remember(self) -> Callable[[Collection[str]], None]:
        """What it returns makes these attributes again as they are now."""
        module, caches = self._module, set(self._module._non_persistent_buffers_set)
        copies = {k: list(_copies(self._constructed[k], self._registered)) for k in self._mutable}

        def revert(keys: Collection[str]) -> None:
            for key in keys:
                for held, copied in copies.get(key, ()):
                    refill(held, copied)
                if key in self._constructed:
                    (module._buffers if key in caches else vars(module))[key] = self._constructed[
                        key
                    ]
                else:
                    delattr(module, key)

        return revert

    def _put(self, key: str, value: Any, in_place: bool, is_buffer: bool) -> None:
        held: Any = self._constructed.get(key) if in_place else None
        if is_buffer:
            self._module._buffers[key] = value
            self._module._non_persistent_buffers_set.add(key)
        elif held is value or type(held) is not type(value):
            vars(self._module)[key] = value
        elif isinstance(held, list | deque | set | dict) or (
            isinstance(held, np.ndarray) and held.shape == value.shape
        ):
            refill(held, value)
        else:
            vars(self._module)[key] = value

    def _is_as_constructed(self, key: str, value: Any, mark: Any) -> bool:
        if key not in self._constructed or type(value) is not type(self._constructed[key]):
            return False
        return bool([mark] == [self._marks[key]])  # In a list, a NaN equals itself.

    def _was(self, key: str) -> str:
        return label_of(self._marks[key]) if key in self._marks else _ABSENT

    def _source(self, changed: Collection[str]) -> list[int]:
        """What a cache may have been computed from: the other attributes, and the module's code."""
        kind: type = type(self._module)
        others = {key: label_of(mark) for key, mark in self._marks.items() if key not in changed}
        return [zlib.crc32(ascii(others).encode()), _code_checksum(kind)]

    def _members(self) -> dict[str, Any]:
        module = self._module
        members = {key: value for key, value in vars(module).items() if key not in _INTERNAL}
        caches = module._non_persistent_buffers_set
        return members | {key: value for key, value in module._buffers.items() if key in caches}

    def _stored_values(self) -> list[Any]:
        return [*vars(self._module).values(), *self._module._buffers.values()]

    def _hooks(self) -> int:
        return sum(len(getattr(self._module, hooks)) for hooks in _HOOKS)
