"""This module has the savers for objects that are written in C, whose insides Python cannot see.

`FOREIGN` serves any such type that has no saver of its own, and goes by the object's own pickle.
The common types of the standard library have savers that change them in place.
"""

import array
import ctypes
import functools
import gc
import io
import pickle
import struct
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import xxhash

from tenure.job import wording
from tenure.job.interruptions import raise_if_interruption
from tenure.state.tracking.saver import Fields, NotState, Recipe, Saver, Unsaveable
from tenure.state.tracking.savers.footprint import footprint, own_bytes

_ATOMS = (type(None), bool, int, float, complex, str, bytes)


def unpicklable(value: Any) -> Unsaveable:
    """Returns the error for an object that keeps its state where it cannot be read."""
    return Unsaveable(
        f"is a {type(value).__qualname__}, which is written in C and does not pickle",
        wording.pick(
            job="make it pickle, as with copyreg, or give run.keep an object whose state_dict and "
            "load_state_dict save it",
            script="make it pickle, as with copyreg",
        ),
    )


def attributes_of(value: Any) -> Fields:
    """Returns the object's own `__dict__`, or an empty dict if it has none."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes if isinstance(attributes, dict) else {}


def set_attributes(value: Any, attributes: Fields) -> None:
    """Makes the object's `__dict__` have exactly these items."""
    own = attributes_of(value)
    own.clear()
    own.update(attributes)


class PickleSaver(Saver):
    """Saves an object whole, by its own pickle, whenever a digest of that pickle has changed."""

    is_writable = False

    def read(self, value: Any) -> Fields:
        digest = xxhash.xxh3_64()
        try:
            held = self._dump(value, digest.update, lambda data: digest.update(data.raw()))
        except Exception as error:
            raise_if_interruption(error)
            return self._read_unpicklable(value)
        return {"pickle": digest.intdigest(), **dict(enumerate(held))}

    def recipe(self, value: Any) -> Recipe:
        data = io.BytesIO()
        try:
            held = self._dump(value, data.write, None)
        except Exception as error:
            raise_if_interruption(error)
            raise unpicklable(value) from error
        return unpickled, (data.getvalue(), *held)

    def _held_by(self, value: Any) -> Iterable[Any]:
        """Returns the objects that the tracker is to save in place of the pickle."""
        return ()

    def _read_unpicklable(self, value: Any) -> Fields:
        """Returns fields that change with the object, so that a change leads to its refusal."""
        return {"footprint": footprint(own_bytes(value))}

    def _dump(
        self,
        value: Any,
        write: Callable[[Any], Any],
        take_buffer: Callable[[pickle.PickleBuffer], None] | None,
    ) -> list[Any]:
        """Pickles the object, and returns the held objects, which are numbers in the pickle."""
        file = types.SimpleNamespace(write=write)
        candidates = {id(each) for each in self._held_by(value)} - {id(value)}
        if not candidates:  # A `persistent_id` costs a call for each string and number.
            pickle.Pickler(file, 5, buffer_callback=take_buffer).dump(value)
            return []
        pickler = _NumberingPickler(file, 5, buffer_callback=take_buffer)
        pickler.candidates, pickler.held, pickler.numbers = candidates, [], {}
        pickler.dump(value)
        return pickler.held


class _NumberingPickler(pickle.Pickler):
    """Writes a number for each of the `candidates` that it meets, and lists those in `held`."""

    candidates: set[int]
    held: list[Any]
    numbers: dict[int, int]

    def persistent_id(self, value: Any) -> int | None:
        if id(value) in self.candidates and id(value) not in self.numbers:
            self.numbers[id(value)] = len(self.held)
            self.held.append(value)
        return self.numbers.get(id(value))


def unpickled(data: bytes, *held: Any) -> Any:
    """Loads a pickle in which each number stands for one of the `held` objects."""

    class NumberedUnpickler(pickle.Unpickler):
        """Puts the held objects in place of their numbers."""

        def persistent_load(self, number: int) -> Any:
            return held[number]

    return NumberedUnpickler(io.BytesIO(data)).load()


class ForeignSaver(PickleSaver):
    """Saves an object by its own pickle, but leaves the objects that it holds to the tracker.

    So a list or a model that it shares with other objects is still shared after a restore.
    """

    def read(self, value: Any) -> Fields:
        return attributes_of(value) | super().read(value)

    def _held_by(self, value: Any) -> Iterator[Any]:
        own = attributes_of(value)
        waiting = [*gc.get_referents(value), *own.values()]
        while waiting:
            each = waiting.pop()
            if type(each) is tuple:
                waiting += each
            elif type(each) not in _ATOMS and each is not own and each is not type(value):
                yield each


class ConstantSaver(Saver):
    """Saves an object that never changes, so it is pickled only if the loop has made it."""

    is_writable = False

    def recipe(self, value: Any) -> Recipe:
        return PICKLED.recipe(value)


class AtomSaver(Saver):
    """Has the tracker treat an object like a number, which is pickled where it stands."""

    def for_value(self, value: Any) -> None:
        return None


class StructSaver(ConstantSaver):
    """Saves a `struct.Struct`, which does not pickle."""

    def recipe(self, value: Any) -> Recipe:
        return struct.Struct, (value.format,)


class MatchSaver(ConstantSaver):
    """Saves the match of a regular expression, by matching again where it was found."""

    def recipe(self, value: Any) -> Recipe:
        return match_at, (value.re, value.string, value.span(), value.endpos)


def match_at(pattern: Any, text: Any, span: tuple[int, int], limit: int) -> Any:
    found = pattern.match(text, span[0], limit)
    return found if found and found.span() == span else pattern.fullmatch(text, *span)


def blank(kind: Any, base: Any, *arguments: Any) -> Any:
    """Makes an instance of `kind` as its C base would, without running a subclass's code."""
    value = base.__new__(kind, *arguments)
    base.__init__(value, *arguments)
    return value


class InPlaceSaver(Saver):
    """Saves an object as the attributes in its `__dict__`, and the fields that its C base has.

    A subclass names those in `own`, and says how they are got and set.
    """

    own: tuple[str, ...] = ()

    def __init__(self, base: type) -> None:
        self._base = base

    def read(self, value: Any) -> Fields:
        return attributes_of(value) | dict(zip(self.own, self._get(value), strict=True))

    def write(self, value: Any, fields: Fields) -> None:
        self._set(value, *(fields[name] for name in self.own))
        set_attributes(value, {name: fields[name] for name in fields if name not in self.own})

    def recipe(self, value: Any) -> Recipe:
        return blank, (type(value), self._base, *self._arguments(value))

    def _get(self, value: Any) -> Iterable[Any]:
        return [getattr(value, name) for name in self.own]

    def _set(self, value: Any, *own: Any) -> None:
        for name, each in zip(self.own, own, strict=True):
            setattr(value, name, each)

    def _arguments(self, value: Any) -> tuple[Any, ...]:
        return ()


class PartialSaver(InPlaceSaver):
    """Saves a `functools.partial`."""

    own = ("func", "args", "keywords")

    def _set(self, value: Any, *own: Any) -> None:
        value.__setstate__((*own, vars(value)))

    def _arguments(self, value: Any) -> tuple[Any, ...]:
        return (print,)


class ExceptionSaver(InPlaceSaver):
    """Saves an exception without its traceback. Its own pickle often does not load."""

    own = ("args",)

    def recipe(self, value: Any) -> Recipe:
        base: Any = next(each for each in type(value).__mro__ if each.__module__ == "builtins")
        return blank, (type(value), base, *base.__reduce__(value)[1])


class BufferSaver(InPlaceSaver):
    """Saves a `bytearray` or an `array.array`."""

    own = ("<bytes>",)

    def _get(self, value: Any) -> Iterable[Any]:
        return [memoryview(value).tobytes()]

    def _set(self, value: Any, *own: Any) -> None:
        is_array = isinstance(value, array.array)
        value[:] = array.array(value.typecode, *own) if is_array else own[0]

    def _arguments(self, value: Any) -> tuple[Any, ...]:
        return (value.typecode,) if isinstance(value, array.array) else ()


class MemoryFileSaver(InPlaceSaver):
    """Saves a `BytesIO` or a `StringIO`. The state is None once the file is closed."""

    own = ("<state>",)

    def _get(self, value: Any) -> Iterable[Any]:
        base: Any = self._base
        return [None if value.closed else base.__getstate__(value)[:-1]]

    def _set(self, value: Any, *own: Any) -> None:
        base: Any = self._base
        if own[0] is None:
            value.close()
        else:
            base.__setstate__(value, (*own[0], None))


def _bytes_of(value: Any) -> bytes:
    return ctypes.string_at(ctypes.addressof(value), ctypes.sizeof(value))


class PointerSaver(Saver):
    """Tells when what a pointer of `ctypes` leads to has changed. That cannot be saved."""

    is_writable = False

    def read(self, value: Any) -> Fields:
        return {"footprint": footprint(_bytes_of(value))}

    def recipe(self, value: Any) -> Recipe:
        raise unpicklable(value)


_POINTERS = PointerSaver()


class CtypesSaver(Saver):
    """Saves a value of `ctypes` as its bytes, unless it has a pointer in it."""

    def for_value(self, value: Any) -> Saver:
        try:
            value.__reduce__()
        except (ValueError, AttributeError):
            return _POINTERS
        return self

    def read(self, value: Any) -> Fields:
        return {"bytes": _bytes_of(value)}

    def write(self, value: Any, fields: Fields) -> None:
        (ctypes.c_char * ctypes.sizeof(value)).from_buffer(value).raw = fields["bytes"]

    def recipe(self, value: Any) -> Recipe:
        kind: Any = type(value)
        lengths = []
        while issubclass(kind, ctypes.Array):  # The types of arrays have no names.
            lengths.append(kind._length_)
            kind = kind._type_
        return blank_ctypes, (kind, *reversed(lengths))


def blank_ctypes(kind: Any, *lengths: int) -> Any:
    for length in lengths:
        kind *= length
    return kind.__new__(kind)


class CachedFunctionSaver(Saver):
    """Saves a function under `functools.lru_cache`. A cache can be filled again, and is dropped."""

    is_writable = False

    def read(self, value: Any) -> Fields:
        return {"__wrapped__": vars(value).get("__wrapped__")}

    def recipe(self, value: Any) -> Recipe:
        name = getattr(value, "__qualname__", "")
        if getattr(sys.modules.get(value.__module__), name, None) is value:
            return unpickled, (pickle.dumps(value),)
        return cached, (value.__wrapped__, *value.cache_parameters().values())


def cached(function: Callable[..., Any], maxsize: int | None, typed: bool) -> Any:
    return functools.lru_cache(maxsize, typed)(function)


class DictViewSaver(Saver):
    """Saves the result of a dict's `keys`, `values` or `items`, which follows that dict."""

    is_writable = False

    def read(self, value: Any) -> Fields:
        return {"mapping": gc.get_referents(value)[0]}

    def recipe(self, value: Any) -> Recipe:
        return view_of, (self.read(value)["mapping"], type(value).__name__.partition("_")[2])


def view_of(mapping: Any, method: str) -> Any:
    return getattr(mapping, method)()


class MappingProxySaver(DictViewSaver):
    """Saves a read-only view of a mapping."""

    def recipe(self, value: Any) -> Recipe:
        return proxy_of, (self.read(value)["mapping"],)


def proxy_of(mapping: Any) -> Any:
    return types.MappingProxyType(mapping)


class WeakProxySaver(Saver):
    """Saves a `weakref.proxy` as a proxy of the same object. Its pickle would be a copy of that."""

    is_writable = False

    def recipe(self, value: Any) -> Recipe:
        try:
            target = value.__sizeof__.__self__  # A proxy hands out its target's bound methods.
        except ReferenceError:
            raise NotState from None
        except AttributeError:
            raise Unsaveable("is a weak proxy of a class", "refer to the class itself") from None
        return weak_proxy, (target,)


def weak_proxy(target: Any) -> Any:
    return weakref.proxy(target)


class StreamDigestSaver(Saver):
    """Tells when a hash or a compressor has been fed, by finishing a copy. Neither can be saved."""

    is_writable = False

    def read(self, value: Any) -> Fields:
        try:
            copy = value.copy()
            finish = copy.flush if hasattr(copy, "flush") else copy.digest
            return {"result": finish(), "footprint": footprint(own_bytes(value))}
        except Exception as error:
            raise_if_interruption(error)
            # It is finished already, or its digest needs a length.
            return {"footprint": footprint(own_bytes(value))}

    def recipe(self, value: Any) -> Recipe:
        raise unpicklable(value)


def table(saver: Saver, names: str) -> dict[str, Saver]:
    """Returns rows for a `SAVERS` table, from keys that are separated by white space."""
    return dict.fromkeys(names.split(), saver)


FOREIGN = ForeignSaver()
PICKLED = PickleSaver()
CONSTANT = ConstantSaver()

SAVERS: dict[str, Saver] = {
    "array.array": BufferSaver(array.array),
    "builtins.BaseException": ExceptionSaver(BaseException),
    "builtins.bytearray": BufferSaver(bytearray),
    "builtins.mappingproxy": MappingProxySaver(),
    "re.Match": MatchSaver(),
    "functools.partial": PartialSaver(functools.partial),
    "functools._lru_cache_wrapper": CachedFunctionSaver(),
    "types.SimpleNamespace": InPlaceSaver(types.SimpleNamespace),
    "_io.BytesIO": MemoryFileSaver(io.BytesIO),
    "_io.StringIO": MemoryFileSaver(io.StringIO),
    "_struct.Struct": StructSaver(),
    **table(WeakProxySaver(), "weakref.CallableProxyType weakref.ProxyType"),
    **table(DictViewSaver(), "builtins.dict_items builtins.dict_keys builtins.dict_values"),
    **table(
        CtypesSaver(),
        "_ctypes.Array _ctypes.Structure _ctypes.Union _ctypes._Pointer _ctypes._SimpleCData",
    ),
    **table(AtomSaver(), "_ctypes.PyCStructType _ctypes.UnionType"),
    **table(StreamDigestSaver(), "_hashlib.HASH _hashlib.HMAC zlib.Compress"),
    **table(
        CONSTANT,
        """
        builtins.getset_descriptor builtins.member_descriptor datetime.tzinfo numpy.ufunc
        numpy._ArrayFunctionDispatcher
        """,
    ),
}
