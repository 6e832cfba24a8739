"""This module watches all that a piece of the user's code depends on, and tells when that changes.

Tenure runs `collate` ahead of the loop, and loads samples on threads, only where that cannot change
a result. Both need to know that some code is *self-contained*: the state tracker sees everything
that it can read or change in memory. So it may hold no handle, such as a file, a lock or a logger,
and may use no library that could keep state in its own globals.

Whatever is in doubt counts as not self-contained, which costs only speed.
"""

import functools
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from tenure.data.bytecode import assigned_globals, imports_of
from tenure.data.generators import names_in
from tenure.data.reach import Path, Reach, Reached, is_code
from tenure.job.interruptions import raise_if_interruption
from tenure.job.origin import is_users
from tenure.state.data_parts import DataPart, TrackedGlobals, TrackedPart
from tenure.state.tracking.savers.choice import SEALED, saver_of
from tenure.state.tracking.savers.libraries import HandleSaver

_STATELESS_LIBRARIES = frozenset(
    """
    PIL attr attrs einops numpy pandas pyarrow regex scipy sentencepiece tiktoken timm tokenizers
    torch torch_geometric torchaudio torchvision transformers typing_extensions
    """.split()  # noqa: SIM905
)
# Objects of these modules stand for something outside the process, though they can be saved.
_HANDLE_MODULES = frozenset(("_io", "_csv", "_ctypes", "mmap", "sqlite3", "multiprocessing"))
_LOOKUPS = frozenset(("getattr", "hasattr", "setattr", "vars", "__dict__"))
_CONTAINERS = (list, tuple, deque, dict, set, frozenset)
_ATOMS = frozenset((str, bytes, int, float, bool, type(None)))
# What it takes to watch an object or an array, where a number or a string in a container takes 1.
_OBJECT_WEIGHT, _BYTES_PER_WEIGHT = 20, 128
_HEAVIEST_COLLATE = 300_000
# These reach a GPU, the other ranks or a file through compiled code, where nothing can stop them.
_NOT_FOR_A_COLLATOR = frozenset(("cuda", "distributed", "pin_memory", "save"))


class NotSelfContained(Exception):
    """Some code depends on what the tracker cannot watch, or not cheaply. The text says on what."""


class Dependencies:
    """Watches the objects and the globals that some code depends on, from the moment it is made.

    Raises `NotSelfContained` if there are others, or if they weigh more than `heaviest`. Objects of
    the `trusted` classes are not looked into, and the `libraries` count as having no state.
    """

    def __init__(
        self,
        root: Any,
        heaviest: int,
        trusted: Collection[str] = (),
        libraries: Collection[str] = (),
    ) -> None:
        self._trusted, self._libraries = trusted, _STATELESS_LIBRARIES.union(libraries)
        try:
            self._begin(root, heaviest)
        except Exception as error:
            raise_if_interruption(error)
            # An object that cannot even be looked at must not fail the run.
            raise NotSelfContained(str(error)) from error

    def _begin(self, root: Any, heaviest: int) -> None:
        roots: dict[Path, Any] = {("root",): root}
        reach = self._reach_of(roots)
        self.found = self._outside_trusted(reach)
        """What the code leads to, by `id`. A long container's first items stand for the others."""
        values = [each.value for each in self.found.values()]
        self.functions = _users_functions(self.found.values())
        if sum(map(_weight, values)) > heaviest:
            raise NotSelfContained("it holds too much to compare")
        for value in values:
            self._check(value)
        for (_, name), namespace in reach.globals.items():
            self._check(namespace.get(name))
        for function in self.functions:
            for module in imports_of(function):
                self._check_module(module)
        variables = TrackedGlobals(reach)
        followed = [k for k, v in variables.values.items() if type(v) is not types.ModuleType]
        self.reach = reach
        self.tracked = TrackedPart.of_shared(roots, variables, followed)
        self.objects = [
            each for each in self.tracked.tracker.instances(object) if not is_code(each)
        ]
        """All the mutable objects that are watched."""
        for value in self.objects:
            self._check(value)

    def have_changed(self) -> bool:
        """Returns whether anything has differed, at this call or at an earlier one."""
        try:
            return self.tracked.capture() is not None
        except Exception as error:
            raise_if_interruption(error)
            # It cannot be saved, or is changing on another thread.
            return True

    def _reach_of(self, roots: dict[Path, Any]) -> Reach:
        """Follows the roots, and adds to them the modules whose globals may be found by a text."""
        reach = Reach({"root": roots["root",]})
        functions = _users_functions(reach.everything())
        if any(not _LOOKUPS.isdisjoint(names_in(each.__code__)) for each in functions):
            read = (namespace[name] for (_, name), namespace in reach.globals.items())
            modules = {each.__name__: each for each in read if _is_users_module(each)}
            reach.extend(modules)
            roots |= {(name,): module for name, module in sorted(modules.items())}
        if reach.is_unbounded:
            raise NotSelfContained("it looks names up in a way that cannot be followed")
        for function in _users_functions(reach.everything()):
            for name in assigned_globals(function):
                reach.globals[function.__globals__["__name__"], name] = function.__globals__
        return reach

    def _outside_trusted(self, reach: Reach) -> dict[int, Reached]:
        found: dict[int, Reached] = {}
        for each in reach.everything():
            if (each.parent in found or not each.parent) and not self._is_trusted(each.value):
                found[id(each.value)] = each
        return found

    def _is_trusted(self, value: Any) -> bool:
        bases = type(value).__mro__ if self._trusted else ()
        return any(f"{each.__module__}.{each.__name__}" in self._trusted for each in bases)

    def _check(self, value: Any) -> None:
        kind = type(value)
        if kind in _CONTAINERS or kind in _ATOMS or self._is_trusted(value):
            return
        if is_code(value):
            is_module = issubclass(kind, types.ModuleType)
            return self._check_module(value.__name__ if is_module else value.__module__)
        for base in kind.__mro__:
            self._check_module(base.__module__)
        if _is_handle(value):
            raise NotSelfContained(f"it holds a {kind.__qualname__} whose state cannot be watched")

    def _check_module(self, name: str | None) -> None:
        package = (name or "builtins").partition(".")[0]
        is_known = package in sys.stdlib_module_names or package in self._libraries
        is_users_own = _is_users_module(sys.modules.get(name or ""))
        if not (is_known or is_users_own) or f"{name}.".startswith("torch.distributed."):
            raise NotSelfContained(f"it uses {name}, which may have state of its own")


class CollateState:
    """Carries all that a job's `collate` depends on from a rank to its collators.

    Both make one before anything has used `collate`. The rank then captures what has changed, by
    the set-up, the loop, a restore or `collate` itself, and a collator restores that.
    """

    def __init__(self, collate: Callable[..., Any]) -> None:
        self._collate = collate
        self._tracked = self.watch().tracked

    @classmethod
    def of(cls, collate: Callable[..., Any]) -> "CollateState | None":
        """Returns None for a `collate` that can never run ahead of the loop."""
        try:
            return cls(collate)
        except NotSelfContained:
            return None

    def watch(self) -> Dependencies:
        """Begins to watch for changes from now on, or raises `NotSelfContained`."""
        dependencies = Dependencies(self._collate, _HEAVIEST_COLLATE)
        for function in dependencies.functions:
            if names := _NOT_FOR_A_COLLATOR.intersection(names_in(function.__code__)):
                raise NotSelfContained(f"it uses `{min(names)}`")
        return dependencies

    def capture(self, present: Dependencies) -> DataPart | None:
        """Returns the changes so far, or None if there are none. It raises `NotSelfContained`."""
        self._tracked.globals.add(present.reach)
        try:
            part = self._tracked.capture()
        except Exception as error:
            raise_if_interruption(error)
            raise NotSelfContained(str(error)) from error
        if left_out := self._tracked.tracker.left_out:
            raise NotSelfContained(f"{left_out[0]} cannot be sent to another process")
        return part

    def restore(self, part: DataPart | None) -> None:
        """Makes the changes that a rank has captured, or raises `NotSelfContained`."""
        if part and (misfits := self._tracked.restore(part)):
            raise NotSelfContained(misfits[0])


def _is_handle(value: Any) -> bool:
    """Returns whether an object has state that the tracker passes over, or that others share."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return not value.is_cpu or (value.layout is torch.strided and value.is_shared())
    if issubclass(kind, np.ndarray):
        return issubclass(kind, np.memmap) and value.flags.writeable
    if kind is functools._lru_cache_wrapper:  # It may hand out one mutable object again and again.
        return _is_users_module(sys.modules.get(value.__module__))
    saver = saver_of(value)
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    is_passed_over = saver is SEALED or isinstance(saver, HandleSaver)
    return is_passed_over or not _HANDLE_MODULES.isdisjoint(packages)


def _weight(value: Any) -> int:
    """Estimates what it takes to compare an object, with the items that the search has left out."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return int(value.numel() * value.itemsize) // _BYTES_PER_WEIGHT
    if issubclass(kind, np.ndarray):
        return int(value.nbytes) // _BYTES_PER_WEIGHT if value.flags.writeable else 0
    base: Any = next((each for each in _CONTAINERS if issubclass(kind, each)), None)
    if base is None:
        return _OBJECT_WEIGHT
    count: int = base.__len__(value)
    first: Any = next(_items(base, value), None)
    if type(first) in _ATOMS:
        return count
    is_nested = type(first) in _CONTAINERS and _ATOMS.issuperset(map(type, first))
    if is_nested and type(first) is tuple:  # It cannot change, so it is compared as a whole.
        return 2 * count
    is_array = issubclass(type(first), torch.Tensor | np.ndarray)
    return count * (_OBJECT_WEIGHT + (_weight(first) if is_nested or is_array else 0))


def _items(base: Any, container: Any) -> Iterator[Any]:
    return iter(dict.values(container) if base is dict else base.__iter__(container))


def _users_functions(found: Iterable[Reached]) -> list[types.FunctionType]:
    functions = (each.value for each in found if type(each.value) is types.FunctionType)
    return [each for each in functions if is_users(each.__code__.co_filename)]


def _is_users_module(value: object) -> bool:
    if not issubclass(type(value), types.ModuleType):
        return False
    names = vars(value)
    return is_users(names.get("__file__") or next(iter(names.get("__path__") or ()), None))
