"""The random generators that an object holds, however deep: finding, reading and seeding them."""

import contextlib
import functools
import pickle
import random
import sys
import types
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from ..origin import is_users
from .trees import slots_of

GENERATORS = (
    *(torch.Generator, random.Random),
    *(np.random.Generator, np.random.RandomState, np.random.BitGenerator),
)
_OPAQUE = (str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor)
_DEEPEST = 100
_FEW = 256  # A longer container is searched whole only if its first items hold a generator.

_entropies: set[int] = set()
_unseeded: weakref.WeakSet[random.Random] = weakref.WeakSet()


def get_state(generator: Any) -> Any:
    match generator:
        case torch.Generator():
            return generator.get_state()
        case np.random.RandomState():
            return generator.get_state(legacy=False)
        case random.Random():
            return generator.getstate()
    return _bits(generator).state


def set_state(generator: Any, state: Any) -> None:
    match generator:
        case torch.Generator():
            generator.set_state(state.clone())
        case np.random.RandomState():
            generator.set_state(state)
        case random.Random():
            generator.setstate(state)
        case _:
            _bits(generator).state = state


def fingerprint(generator: Any) -> bytes:
    """Equal for two generators that will draw alike."""
    state = get_state(generator)
    return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif not isinstance(generator, np.random.RandomState):
        set_state(generator, type(_bits(generator))(seed).state)
    elif type(_bits(generator)) is np.random.MT19937:
        generator.seed(divmod(seed, 1 << 32))
    else:
        generator.set_state(get_state(np.random.RandomState(type(_bits(generator))(seed))))


@contextlib.contextmanager
def preserved(generators: Iterable[Any]) -> Iterator[None]:
    """Puts their states back afterwards."""
    states = [(generator, get_state(generator)) for generator in generators]
    try:
        yield
    finally:
        for generator, state in states:
            set_state(generator, state)


def _bits(generator: Any) -> Any:
    return getattr(generator, "_bit_generator", generator)


@contextlib.contextmanager
def noting_unseeded() -> Iterator[None]:
    """Notes the generators that the system seeds meanwhile. It changes none of them."""
    numpy: Any = np.random.bit_generator
    draw, seed = numpy.randbits, random.Random.seed

    def draw_entropy(bits: int) -> int:
        _entropies.add(entropy := draw(bits))
        return int(entropy)

    def seed_python(self: random.Random, a: Any = None, version: int = 2) -> None:
        (_unseeded.add if a is None else _unseeded.discard)(self)
        seed(self, a, version)

    numpy.randbits, random.Random.seed = draw_entropy, seed_python  # type: ignore[method-assign]
    try:
        yield
    finally:
        numpy.randbits, random.Random.seed = draw, seed  # type: ignore[method-assign]


def is_unseeded(generator: Any) -> bool:
    if isinstance(generator, random.Random):
        return generator in _unseeded
    entropy = getattr(getattr(_bits(generator), "seed_seq", None), "entropy", None)
    return isinstance(entropy, int) and entropy in _entropies


def inherit_unseeded(original: object, made: object) -> None:
    """For a deep copy. NumPy's generators bring the sign along by themselves."""
    pairs = zip(find_generators(original).values(), find_generators(made).values(), strict=False)
    for old, new in pairs:
        if isinstance(old, random.Random) and old in _unseeded:
            _unseeded.add(new)


def global_generators() -> tuple[Any, ...]:
    return torch.default_generator, np.random.mtrand._rand, random.seed.__self__  # type: ignore[attr-defined]


def find_generators(root: object) -> dict[str, Any]:
    """By a path that is the same in every process. The global generators are left out.

    It follows attributes, containers and closures, and the globals that the user's own code names.
    """
    found: dict[str, Any] = {}
    seen: dict[int, object] = {id(each): each for each in global_generators()}

    def visit(value: Any, path: str, depth: int) -> None:
        if issubclass(type(value), _OPAQUE) or id(value) in seen or depth > _DEEPEST:
            return
        seen[id(value)] = value
        if issubclass(type(value), GENERATORS):
            if not isinstance(value, random.SystemRandom):
                found[path] = value
            return
        before = len(found)
        for at, (name, part) in enumerate(_parts(value)):
            if at == _FEW and len(found) == before and not hasattr(value, "__dict__"):
                break
            visit(part, f"{path}.{name}", depth + 1)

    visit(root, "", 0)
    return found


def _parts(value: Any) -> Iterator[tuple[object, Any]]:
    kind = type(value)
    if kind is types.FunctionType:
        yield from _function_parts(value)
    elif kind is types.MethodType or kind is types.BuiltinMethodType:
        yield from (("self", value.__self__), ("function", getattr(value, "__func__", None)))
    elif kind in (staticmethod, classmethod, property):
        yield "function", value.fget if kind is property else value.__func__
    elif issubclass(kind, type):
        yield from _class_parts(value)
    elif not issubclass(kind, types.ModuleType):
        with contextlib.suppress(AttributeError):
            yield from list(object.__getattribute__(value, "__dict__").items())
        for slot in slots_of(kind):
            with contextlib.suppress(AttributeError):
                yield slot.__name__, slot.__get__(value)
        yield "class", kind
        if issubclass(kind, functools.partial):
            yield from enumerate((value.func, value.args, value.keywords))
        for container in (list, tuple, deque, dict):  # Past a subclass's methods, which may load.
            if issubclass(kind, container):
                yield from enumerate(
                    dict.values(value) if container is dict else container.__iter__(value)
                )


def _class_parts(kind: type) -> Iterator[tuple[str, Any]]:
    for base in kind.__mro__:
        is_own = is_users(getattr(sys.modules.get(base.__module__), "__file__", None))
        for name, member in list(vars(base).items()):
            if is_own or issubclass(type(member), GENERATORS):
                yield name, member


def _function_parts(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is empty.
            yield name, cell.cell_contents
    yield "defaults", (function.__defaults__, function.__kwdefaults__)
    if not is_users(code.co_filename):
        return
    names = sorted(set(_names(code)))
    for name in names:
        value = function.__globals__.get(name)
        yield name, value
        if type(value) is types.ModuleType and is_users(vars(value).get("__file__")):
            yield from ((f"{name}.{inner}", vars(value).get(inner)) for inner in names)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
