"""This module saves Python's own iterators, and those of `itertools`.

An iterator is saved as what it draws from and where it stands. It is made again by its constructor,
which checks the types, and then its counters are set. So no item is drawn a second time from
anything that could notice.

Most kinds are one row of `SAVERS`: the members of the C structure, and a function that makes an
iterator from those. Checkpoints store the members' names and the row's name.
"""

import itertools
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any

from tenure.job.interruptions import raise_if_interruption
from tenure.state.tracking import interpreter
from tenure.state.tracking.saver import Fields, Recipe, Saver, Unsaveable
from tenure.state.tracking.savers.generators import RUNNING, is_driving
from tenure.state.tracking.structures import CStructure, objects_at, sizes_at


class _Given:
    """Hands a constructor an iterator without calling its `__iter__`, which may start it again."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    def __iter__(self) -> Any:
        return self._iterator


_ENDED: Iterator[Any] = iter(())
"""Stands for a source that an iterator has let go of, because it had ended."""


def iterator_of(kind: str, fields: tuple[tuple[str, Any], ...]) -> Any:
    """Makes an iterator from the fields that the saver of this name has read."""
    return SAVERS[kind].make(**dict(fields))


class IteratorSaver(Saver):
    """Saves an iterator by the members of its structure."""

    is_writable = False

    def __init__(self, structure: CStructure, make: Callable[..., Any]) -> None:
        self.structure = structure
        self.make = make

    def for_value(self, value: Any) -> Saver:
        return RUNNING if is_running(value) else self

    def read(self, value: Any) -> Fields:
        return self.structure.read(value)

    def recipe(self, value: Any) -> Recipe:
        if (kind := _name_of(value)) not in SAVERS:
            reason = f"is a {type(value).__name__}, which inherits from a built-in iterator"
            raise Unsaveable(reason, "have the class hold that iterator in an attribute instead")
        return iterator_of, (kind, tuple(self._saved(value).items()))

    def _saved(self, value: Any) -> Fields:
        """Returns the arguments of `make`, which may cost more to work out than the fields."""
        return self.read(value)


def _name_of(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def structure_of(value: Any) -> CStructure:
    return SAVERS[_name_of(value)].structure


def sources_of(value: Any) -> tuple[Any, ...]:
    """Returns the iterators that one of Python's own iterators draws its items from."""
    saver = SAVERS.get(_name_of(value))
    fields = saver.read(value) if saver else {}
    return fields.get("sources") or tuple(
        fields[key] for key in ("source", "active") if key in fields
    )


def is_running(value: Any) -> bool:
    """Says whether an iterator gives the loop its steps, or draws from one that does."""
    if _name_of(value) == "builtins.generator":
        return is_driving(value)
    return any(map(is_running, sources_of(value)))


# Iterators over containers

_INDEXED = CStructure(index="size", sequence="object")


def _indexed(start: Callable[[Any], Any]) -> IteratorSaver:
    """`start` must give an iterator that has this structure. All of those check their index."""

    def make(index: int, sequence: Any = _ENDED) -> Any:
        if sequence is _ENDED:
            return iter(())
        made = start(sequence)
        if getattr(SAVERS.get(_name_of(made)), "structure", None) is not _INDEXED:
            raise TypeError(f"a {type(sequence).__name__} is not iterated by index")
        _INDEXED.write(made, index=index)
        return made

    return IteratorSaver(_INDEXED, make)


class RangeIteratorSaver(IteratorSaver):
    """Saves the iterator of a range as the range that is left."""

    def read(self, value: Any) -> Fields:
        return {"left": range_left(value)}


def range_left(iterator: Any) -> range:
    _, (whole,), index = iterator.__reduce__()
    left: range = whole[index:]
    return left


class SetIteratorSaver(IteratorSaver):
    """Saves the items that are left, since the set may have another order in another process."""

    def _saved(self, value: Any) -> Fields:
        try:
            return {"left": tuple(value.__reduce__()[1][0])}
        except RuntimeError as error:
            raise_if_interruption(error)
            return {}


def _spoiled() -> Iterator[Any]:
    """Returns an iterator that raises, as one does whose container has changed its size."""
    container = {0: 0}
    made = iter(container)
    container.clear()
    return made


def _rest_of(left: Any = None) -> Iterator[Any]:
    return _spoiled() if left is None else iter(left)


def _advanced(iterator: Iterator[Any], container: Any, size: int, left: int) -> Iterator[Any]:
    """Skips items of a dict or a deque, which runs none of the user's code."""
    if (found := _native_length(container)) != size:
        raise ValueError(f"it was going through {size} items, and there are {found}")
    deque(itertools.islice(iterator, max(size - left, 0)), maxlen=0)
    return iterator


def _native_length(container: Any) -> int:
    return dict.__len__(container) if isinstance(container, dict) else deque.__len__(container)


class CountedSaver(IteratorSaver):
    """Saves the iterator of a dict or a deque by how many items are left."""

    def __init__(self, structure: CStructure, start: Callable[[Any], Iterator[Any]]) -> None:
        def make(container: Any = _ENDED, size: int = 0, left: int = 0) -> Iterator[Any]:
            if container is _ENDED:
                return iter(()) if size >= 0 else _spoiled()
            return _advanced(start(container), container, size, left)

        super().__init__(structure, make)

    def _saved(self, value: Any) -> Fields:
        fields = self.read(value)
        if "container" not in fields:
            return {}
        size = _native_length(fields["container"])
        return fields | {"size": size} if fields.get("size", size) == size else {"size": -1}


_DICT = CStructure(container="object", size="size", _position="size", _pair="object", left="size")
_DEQUE = CStructure(_block="pointer", _index="size", container="object", _state="size", left="size")


def _dict_savers() -> Iterator[tuple[str, IteratorSaver]]:
    for name, view in (("key", dict.keys), ("value", dict.values), ("item", dict.items)):
        for prefix, start in (("", iter), ("reverse", reversed)):
            saver = CountedSaver(_DICT, _composed(start, view))
            yield f"builtins.dict_{prefix}{name}iterator", saver


def _composed(outer: Any, inner: Any) -> Callable[[Any], Any]:
    return lambda value: outer(inner(value))


_ORDERED = CStructure(kind="int", container="object", size="size", _state="size", next_key="object")
_REVERSED_BIT = 1
_ORDERED_VIEWS: dict[int, Any] = {2: OrderedDict.keys, 4: OrderedDict.values, 6: OrderedDict.items}


class OrderedIteratorSaver(IteratorSaver):
    """Saves the iterator of an `OrderedDict`, which knows only the key that comes next."""

    def _saved(self, value: Any) -> Fields:
        fields = self.read(value)
        if "next_key" not in fields or "container" not in fields:
            return {"left": 0}
        try:
            left = len(value.__reduce__()[1][0])
        except (RuntimeError, KeyError) as error:
            raise_if_interruption(error)
            return {}
        del fields["next_key"]
        return fields | {"left": left}


def _ordered(kind: int = 0, container: Any = None, size: int = 0, left: int | None = None) -> Any:
    if not left:
        return _spoiled() if left is None else iter(())
    view = _ORDERED_VIEWS[kind & ~_REVERSED_BIT](container)
    return _advanced(reversed(view) if kind & _REVERSED_BIT else iter(view), container, size, left)


# Iterators over other iterators

_ENUMERATE = CStructure(count="size", source="object", _pair="object", large_count="object")
_ZIP = CStructure(_size="size", sources="object", _result="object", strict="int")
_STRICT = {"strict": "int"} if sys.version_info >= (3, 14) else {}
_MAP = CStructure(sources="object", function="object", **_STRICT)
_FUNCTION_AND_SOURCE = CStructure(function="object", source="object")
_WHILE = CStructure(function="object", source="object", has_turned="size")
_ACCUMULATE = CStructure(total="object", source="object", function="object", initial="object")
_CHAIN = CStructure(source="object", active="object")
_CYCLE = CStructure(source="object", saved="object", index="size")
_ISLICE = CStructure(source="object", upcoming="size", stop="size", step="size", count="size")
_PAIRWISE = CStructure(source="object", last="object")
_STRICT_BATCHES = {"strict": "bool"} if sys.version_info >= (3, 13) else {}
_BATCHED = CStructure(source="object", size="size", **_STRICT_BATCHES)


def _enumerate(count: int, source: Any, large_count: int | None = None) -> Any:
    return enumerate(_Given(source), count if large_count is None else large_count)


def _zip(sources: tuple[Any, ...], strict: int) -> Any:
    return zip(*map(_Given, sources), strict=bool(strict))


_ZIP_RESULT = CStructure(_size="size", _sources="object", items="object")


def put_source(iterator: Any, at: int, source: Any) -> None:
    """Replaces one argument of a `zip` or a `map`."""
    sources = list(sources_of(iterator))
    sources[at] = iter(_Given(source))
    structure_of(iterator).write(iterator, sources=tuple(sources))


def items_under_way(iterator: Any) -> Any:
    """Returns the tuple that a `zip` is filling, while it is asked for its first item."""
    return _ZIP_RESULT.read(iterator)["items"]


def put_item_under_way(iterator: Any, at: int, item: Any) -> None:
    items = items_under_way(iterator)
    interpreter.store(id(items) + tuple.__basicsize__ + at * tuple.__itemsize__, item)


def _map(sources: tuple[Any, ...], function: Any, strict: int = 0) -> Any:
    return map(function, *map(_Given, sources), **{"strict": True} if strict else {})


def _call_until(function: Any = _ENDED, sentinel: Any = None) -> Any:
    return iter(()) if function is _ENDED else iter(function, sentinel)


def _applying(kind: Any) -> IteratorSaver:
    def make(function: Any, source: Any) -> Any:
        return kind(function, _Given(source))

    return IteratorSaver(_FUNCTION_AND_SOURCE, make)


def _turning(kind: Any) -> IteratorSaver:
    def make(function: Any, source: Any, has_turned: int) -> Any:
        made = kind(function, _Given(source))
        _WHILE.write(made, has_turned=has_turned)
        return made

    return IteratorSaver(_WHILE, make)


def _accumulate(source: Any, initial: Any, function: Any = None, **total: Any) -> Any:
    made = itertools.accumulate(_Given(source), function, initial=initial)
    _ACCUMULATE.write(made, **total)
    return made


def _chain(source: Any = _ENDED, active: Any = _ENDED) -> Any:
    made: Any = itertools.chain.from_iterable(_Given(source))
    if active is not _ENDED:
        _CHAIN.write(made, active=iter(_Given(active)))
    return made


def _count(count: int, step: Any, large_count: Any = None) -> Any:
    return itertools.count(count if large_count is None else large_count, step)


def _cycle(saved: list[Any], index: int, source: Any = _ENDED) -> Any:
    """The list of saved items is an object of its own, so that it is recorded only as it grows."""
    if type(saved) is not list or index >= max(len(saved), 1):
        raise ValueError(f"the cycle's item {index} is not there")
    made: Any = itertools.cycle(_Given(source))
    if source is _ENDED:
        next(made, None)  # This ends its first pass.
        _CYCLE.write(made, index=index)
    _CYCLE.write(made, saved=saved)
    return made


def _islice(upcoming: int, stop: int, step: int, count: int, source: Any = _ENDED) -> Any:
    made: Any = itertools.islice(_Given(source), upcoming, None if stop < 0 else stop, step)
    _ISLICE.write(made, count=count)
    return made


def _pairwise(source: Any = _ENDED, **last: Any) -> Any:
    made: Any = itertools.pairwise(_Given(source))
    _PAIRWISE.write(made, **last)
    return made


def _repeat(item: Any, left: int) -> Any:
    return itertools.repeat(item) if left < 0 else itertools.repeat(item, left)


def _batched(size: int, source: Any = _ENDED, strict: bool = False) -> Any:
    if source is _ENDED or size < 1:
        return iter(())
    return vars(itertools)["batched"](_Given(source), size, **{"strict": True} if strict else {})


def _compress(sources: tuple[Any, Any]) -> Any:
    return itertools.compress(_Given(sources[0]), _Given(sources[1]))


class CompressSaver(IteratorSaver):
    """Saves `compress`, which draws from two sources as `zip` does."""

    def read(self, value: Any) -> Fields:
        return {"sources": tuple(self.structure.read(value).values())}


class ZipLongestSaver(IteratorSaver):
    """Saves `zip_longest`, whose tuple of sources has a null for each one that has ended."""

    def read(self, value: Any) -> Fields:
        fields = self.structure.read(value)
        count = fields["size"] if fields["active"] else 0
        sources = objects_at(fields["sources"], tuple.__basicsize__, count, null=())
        return {"sources": sources, "fill": fields["fill"]}


def _zip_longest(sources: tuple[Any, ...], fill: Any) -> Any:
    given = (each if type(each) is tuple else _Given(each) for each in sources)
    return itertools.zip_longest(*given, fillvalue=fill)


# Iterators that share their state with others

_GROUPBY = CStructure(
    source="object",
    function="object",
    group_key="object",
    key="object",
    item="object",
    _group="pointer",
)
_CURRENT_GROUP = CStructure(**{f"_{at}": "object" for at in range(5)}, group="pointer")
_TEE = CStructure(source="object", index="int")
_TEE_BLOCK = CStructure(source="object", size="int", _is_running="int", following="object")
_TEE_ITEMS_OFFSET_BYTES = object.__basicsize__ + _TEE_BLOCK.size_bytes


def _groupby(source: Any, function: Any, **state: Any) -> Any:
    made: Any = itertools.groupby(_Given(source), function)
    _GROUPBY.write(made, **state)
    return made


class GroupSaver(IteratorSaver):
    """Saves one group of a `groupby`. It has ended if that has gone on to another."""

    def read(self, value: Any) -> Fields:
        fields = self.structure.read(value)
        return fields if _CURRENT_GROUP.read(fields["source"])["group"] == id(value) else {}


def _group(source: Any = _ENDED, key: Any = None) -> Any:
    return iter(()) if source is _ENDED else vars(itertools)["_grouper"](source, key)


class TeeBlockSaver(IteratorSaver):
    """Saves one block of the linked list in which `tee` keeps the items that it has drawn."""

    def read(self, value: Any) -> Fields:
        fields = self.structure.read(value)
        return fields | {"items": objects_at(value, _TEE_ITEMS_OFFSET_BYTES, fields["size"])}


def _tee_block(source: Any, size: int, items: tuple[Any, ...], following: Any = None) -> Any:
    return vars(itertools)["_tee_dataobject"](iter(_Given(source)), list(items[:size]), following)


def _tee(source: Any, index: int) -> Any:
    if _name_of(source) != "itertools._tee_dataobject" or index > _TEE_BLOCK.read(source)["size"]:
        raise ValueError(f"the tee's item {index} is not there")
    made: Any = itertools.tee((), 1)[0]
    _TEE.write(made, source=source, index=index)
    return made


# Combinatorial iterators


class ChoicesSaver(IteratorSaver):
    """Saves an iterator that chooses from a pool, by its arrays of indices and its last result."""

    def __init__(self, kind: Any, **members: str) -> None:
        super().__init__(CStructure(pool="object", **members, has_ended="int"), self._make)
        self._kind = kind

    def read(self, value: Any) -> Fields:
        fields = self.structure.read(value)
        if fields.pop("has_ended"):
            return {}
        return fields | {name: tuple(array) for name, array in self._arrays(fields).items()}

    def _arrays(self, members: Fields) -> dict[str, Any]:
        pool_size = len(members["pool"])
        size = members.get("size", pool_size)
        sizes = {"indices": pool_size, "cycles": size} if "cycles" in members else {"indices": size}
        return {name: sizes_at(members[name], count) for name, count in sizes.items()}

    def _make(self, pool: Any = None, size: int | None = None, **state: Any) -> Any:
        if pool is None:
            return iter(())
        made = self._kind(*pool) if size is None else self._kind(pool, size)
        if "result" in state:
            self.structure.write(made, result=tuple(iter(state["result"])))
            for name, array in self._arrays(self.structure.read(made)).items():
                array[:] = state[name]
        return made


_COMBINATIONS = {"indices": "pointer", "result": "object", "size": "size"}
_BY_INDEX = ("", "str_", "str_ascii_", "bytes_", "bytearray_", "memory_")

SAVERS: dict[str, IteratorSaver] = {
    **{f"builtins.{prefix}iterator": _indexed(iter) for prefix in _BY_INDEX},
    # A subclass's own `__iter__` may well be what called these.
    "builtins.list_iterator": _indexed(list.__iter__),
    "builtins.list_reverseiterator": _indexed(list.__reversed__),
    "builtins.tuple_iterator": _indexed(tuple.__iter__),
    "builtins.reversed": _indexed(reversed),
    "array.arrayiterator": _indexed(iter),
    "builtins.range_iterator": RangeIteratorSaver(CStructure(), _rest_of),
    "builtins.longrange_iterator": RangeIteratorSaver(CStructure(), _rest_of),
    "builtins.set_iterator": SetIteratorSaver(
        CStructure(container="object", _size="size", _position="size", left="size"), _rest_of
    ),
    **dict(_dict_savers()),
    "builtins.odict_iterator": OrderedIteratorSaver(_ORDERED, _ordered),
    **{
        f"{module}._deque_{name}iterator": CountedSaver(_DEQUE, start)
        for module in ("collections", "_collections")  # The latter is Python 3.11's.
        for name, start in (("", deque.__iter__), ("reverse_", deque.__reversed__))
    },
    "builtins.enumerate": IteratorSaver(_ENUMERATE, _enumerate),
    "builtins.zip": IteratorSaver(_ZIP, _zip),
    "builtins.map": IteratorSaver(_MAP, _map),
    "builtins.filter": _applying(filter),
    "builtins.callable_iterator": IteratorSaver(
        CStructure(function="object", sentinel="object"), _call_until
    ),
    "itertools.accumulate": IteratorSaver(_ACCUMULATE, _accumulate),
    "itertools.batched": IteratorSaver(_BATCHED, _batched),
    "itertools.chain": IteratorSaver(_CHAIN, _chain),
    "itertools.compress": CompressSaver(CStructure(items="object", selectors="object"), _compress),
    "itertools.count": IteratorSaver(
        CStructure(count="size", large_count="object", step="object"), _count
    ),
    "itertools.cycle": IteratorSaver(_CYCLE, _cycle),
    "itertools.dropwhile": _turning(itertools.dropwhile),
    "itertools.filterfalse": _applying(itertools.filterfalse),
    "itertools.islice": IteratorSaver(_ISLICE, _islice),
    "itertools.pairwise": IteratorSaver(_PAIRWISE, _pairwise),
    "itertools.repeat": IteratorSaver(CStructure(item="object", left="size"), _repeat),
    "itertools.starmap": _applying(itertools.starmap),
    "itertools.takewhile": _turning(itertools.takewhile),
    "itertools.zip_longest": ZipLongestSaver(
        CStructure(size="size", active="size", sources="object", _result="object", fill="object"),
        _zip_longest,
    ),
    "itertools.groupby": IteratorSaver(_GROUPBY, _groupby),
    "itertools._grouper": GroupSaver(CStructure(source="object", key="object"), _group),
    "itertools._tee": IteratorSaver(_TEE, _tee),
    "itertools._tee_dataobject": TeeBlockSaver(_TEE_BLOCK, _tee_block),
    "itertools.combinations": ChoicesSaver(itertools.combinations, **_COMBINATIONS),
    "itertools.combinations_with_replacement": ChoicesSaver(
        itertools.combinations_with_replacement, **_COMBINATIONS
    ),
    "itertools.permutations": ChoicesSaver(
        itertools.permutations, indices="pointer", cycles="pointer", result="object", size="size"
    ),
    "itertools.product": ChoicesSaver(itertools.product, indices="pointer", result="object"),
}
