"""This module tells whether a dataset's loads do nothing but read, without running any of them.

Such a load changes no object that another load can see, writes no file, and takes nothing from a
global generator. So it gives the same sample whatever runs beside it, and whether or not it has
been seeded. A worker gives threads only to such a dataset, and leaves only such a one unseeded.

The search goes through every object that the dataset holds, and through each of the user's
functions that a load could come to (see `load_code`). Of a library it accepts only the parts that
`harmless` lists. Whatever is in doubt counts against the dataset, which costs only speed.
"""

import abc
import dataclasses
import enum
import functools
import gc
import math
import sys
import types
from collections import defaultdict, namedtuple
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tenure.actors.worker import harmless
from tenure.actors.worker.load_code import CONSTRUCTORS, InDoubt, LoadCode, is_users_class
from tenure.job.origin import is_users

_MOST_VALUES = 8_000_000  # The search then takes a second or two.
_CONTAINERS = (list, tuple, dict, set, frozenset)
_ATOMS = frozenset((str, bytes, int, float, complex, bool, type(None), type(...)))
_METACLASSES = (type, abc.ABCMeta, enum.EnumType)
_NEVER_RUN = frozenset(("__class_getitem__", "__init_subclass__", "__setstate__"))
_HOOKS = ("forward", "set_epoch")  # Torch and Tenure call these, so no load has to name them.
_FIELDS = (types.MemberDescriptorType, type(vars(namedtuple("Row", "field"))["field"]))
_BUILTIN_METHODS = (types.MethodDescriptorType, types.ClassMethodDescriptorType)


def only_reads(dataset: Any) -> bool:
    """Returns whether the loads of a map-style dataset are sure to do nothing but read."""
    return doubt_about(dataset) is None


def doubt_about(dataset: Any) -> str | None:
    """Returns a reason for which a dataset's loads may do more than read, if there is any."""
    try:
        _Search().run(dataset)
    except Exception as error:  # What cannot even be looked at must not fail the run.
        return f"{type(error).__name__}: {error}"
    return None


class _Search:
    """Goes through all that a load can get hold of, and raises `InDoubt` at the first doubt.

    A member of the user's classes is looked at only once some code that a load may run names it.
    """

    def __init__(self) -> None:
        self._functions = harmless.functions()
        self._open_classes = harmless.open_classes()
        self._library_classes = harmless.made_classes()
        self._seen: dict[int, Any] = {}
        self._count = 0
        self._classes: set[type] = set()
        self._codes: list[LoadCode] = []
        self._named: set[str] = set(_HOOKS)
        self._unnamed: dict[str, list[Any]] = defaultdict(list)
        self._users_names: set[str] = set()
        """The attributes and the members of the user's objects."""
        self._users_methods: set[str] = set()

    def run(self, dataset: Any) -> None:
        level = [dataset]
        while level:
            level = [part for group in self._groups(level) for part in self._parts(group)]
            for name in self._named & self._unnamed.keys():
                level += self._unnamed.pop(name)
        self._check_names()

    def _groups(self, values: list[Any]) -> Iterable[list[Any]]:
        """Returns the values that are met for the first time, class by class."""
        groups: dict[type, list[Any]] = defaultdict(list)
        for value in values:
            if (kind := type(value)) is tuple:  # There may be millions, and none holds itself.
                groups[kind].append(value)
            elif kind not in _ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                groups[kind].append(value)
        return groups.values()

    def _parts(self, group: list[Any]) -> Iterable[Any]:
        """Judges some values of one class, and returns what they lead to."""
        kind = type(group[0])
        if issubclass(kind, type):
            return [part for each in group for part in self._parts_of_constructor(each)]
        if kind in (types.FunctionType, types.BuiltinFunctionType, *_BUILTIN_METHODS):
            return [part for each in group for part in self._parts_of_function(each)]
        if kind is types.MethodType:
            return [part for each in group for part in (each.__func__, each.__self__)]
        if kind in (staticmethod, classmethod):
            return [each.__func__ for each in group]
        if kind is property:
            return [each.fget for each in group]
        if kind in _FIELDS or all(map(self._is_harmless, group)):
            return ()
        if (pandas := sys.modules.get("pandas")) and kind in (pandas.DataFrame, pandas.Series):
            columns = (column for each in group for _, column in pandas.DataFrame(each).items())
            return [each.to_numpy() for each in columns if each.dtype == object]
        return [*self._members_of(kind), *self._contents_of(group)]

    def _contents_of(self, group: list[Any]) -> list[Any]:
        kind: Any = type(group[0])
        is_array = issubclass(kind, np.ndarray)
        arrays = [each for each in group if each.dtype.hasobject] if is_array else []
        self._count += len(group) + sum(each.size for each in arrays)
        self._count += sum(map(len, group)) if kind in _CONTAINERS else 0
        if self._count > _MOST_VALUES:
            raise InDoubt("it holds too many objects")
        attributes = [vars(each) for each in group] if kind.__dictoffset__ else []
        if _is_closed(kind):
            items = [each.tolist() for each in arrays]
            return items + (attributes if is_users_class(kind) else [])
        names = set[str]().union(*attributes)
        self._users_names |= names
        self._users_methods |= names & harmless.COPIERS
        keywords = (each.keywords for each in group if issubclass(kind, functools.partial))
        is_in_place = "inplace" in names and any(each.get("inplace") for each in attributes)
        if is_in_place or not all(map(harmless.HARMFUL_KEYWORDS.isdisjoint, keywords)):
            raise InDoubt(f"it holds a {kind.__qualname__} that works in place")
        # An object refers to its class, which does not mean that a load can construct another.
        return [each for each in gc.get_referents(*group) if each is not kind]

    def _is_harmless(self, function: Any) -> bool:
        """Returns whether a library's function is harmless with any number of arguments."""
        return self._functions.get(id(function)) == math.inf

    def _parts_of_function(self, function: Any) -> Iterator[Any]:
        if type(function) is types.FunctionType and is_users(function.__code__.co_filename):
            code = LoadCode(function, self._functions)
            self._codes.append(code)
            self._named |= code.attributes
            self._users_names |= code.assigned
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            yield from (cell.cell_contents for name, cell in cells if name != "__class__")
            yield from (*code.values, function.__defaults__, function.__kwdefaults__)
            yield vars(function)
        elif not self._is_harmless(function):
            owner = getattr(function, "__self__", None)
            is_bound = owner is not None and not isinstance(owner, types.ModuleType)
            is_method = is_bound or type(function) in _BUILTIN_METHODS
            if not is_method or harmless.MEMBERS.get(function.__name__) != math.inf:
                raise InDoubt(f"it uses {function.__qualname__}")
            yield owner

    def _parts_of_constructor(self, kind: type) -> Iterator[Any]:
        """Judges a class that a load can get hold of, and so may call."""
        is_error = issubclass(kind, BaseException)
        if self._is_harmless(kind) or (is_error and not is_users_class(kind)):
            return
        if not is_users_class(kind):
            raise InDoubt(f"it uses {kind.__qualname__}")
        yield from self._members_of(kind)
        for base in filter(is_users_class, kind.__mro__):
            own = (vars(base).get(name) for name in (*CONSTRUCTORS, "__new__"))
            yield from (each for each in own if not _is_generated(each, base))
        for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
            self._users_names.add(field.name)
            if field.default_factory is not dataclasses.MISSING:
                yield field.default_factory

    def _members_of(self, kind: type) -> Iterator[Any]:
        """Judges the class of an object, and yields the members that run without being named."""
        if kind in self._classes:
            return
        self._classes.add(kind)
        libraries = [base for base in kind.__mro__ if not is_users_class(base)]
        self._library_classes.update(libraries)
        is_known = _is_closed(kind) or self._open_classes.issuperset(libraries)
        if not (is_known or issubclass(kind, BaseException)):
            raise InDoubt(f"it holds a {kind.__qualname__}")
        if is_users_class(kind) and type(kind) not in _METACLASSES:
            raise InDoubt(f"{kind.__qualname__} has a metaclass")
        for base in filter(is_users_class, kind.__mro__):
            for name, member in vars(base).items():
                self._users_names.add(name)
                is_code = callable(member) or hasattr(type(member), "__get__")
                if is_code:
                    self._users_methods.add(name)
                is_special = name.startswith("__") and name.endswith("__")
                if name in (*CONSTRUCTORS, "__new__", *_NEVER_RUN) or _is_generated(member, base):
                    continue
                if is_code and (is_special or any(name in vars(each) for each in libraries)):
                    yield member
                elif not is_special:
                    self._unnamed[name].append(member)
                    if type(member) is classmethod:  # It is given the class.
                        self._unnamed[name].append(kind)

    def _check_names(self) -> None:
        """Checks that each attribute which `harmless` does not list can only be the user's own."""
        libraries = set[str]().union(*map(dir, self._library_classes))
        inherited = set[str]().union(
            *(
                dir(base)
                for kind in filter(is_users_class, self._classes)
                for base in kind.__mro__
                if not is_users_class(base)
            )
        )
        for code in self._codes:
            doubtful = code.unlisted - (self._users_names - libraries)
            doubtful |= code.unlisted_on_self - (self._users_names - inherited)
            if doubtful := doubtful | (code.copiers & self._users_methods):
                raise InDoubt(f"it uses `{min(doubtful)}`")


@functools.cache
def _is_closed(kind: type) -> bool:
    names = (f"{base.__module__}.{base.__name__}" for base in kind.__mro__)
    return not harmless.CLOSED_CLASSES.isdisjoint(names)


def _is_generated(member: Any, kind: type) -> bool:
    """Returns whether Python has made a member of the user's class, as it does for a dataclass."""
    if type(member) is types.GetSetDescriptorType:
        return True
    code = getattr(getattr(member, "__func__", member), "__code__", None)
    is_record = "__dataclass_fields__" in vars(kind) or "_fields" in vars(kind)
    if code is None or not (is_record or issubclass(kind, enum.Enum)):
        return False
    wrapped = getattr(getattr(member, "__wrapped__", None), "__code__", code)
    return not (is_users(code.co_filename) or is_users(wrapped.co_filename))
