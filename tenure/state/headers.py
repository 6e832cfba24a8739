"""This module finds the state that lies in the headers of the running `for` statements.

In `for i, step in enumerate(run.steps())` no variable has the count, and in `zip(run.steps(),
loader)` none has the loader's iterator. Only the frame's value stack holds them. The same goes for
the iterator of an outer loop, such as one over epochs.

A boundary lies within a call of `next` on these wrappers, so a restore cannot replace them. It
changes their members, which CPython reads again when that call returns. A `zip` may also have drawn
the next step's item from an earlier argument already, and that item is state too.

Nothing here keeps a reference to a wrapper. That would keep `run.steps()` open after a `break`.
"""

import functools
import itertools
import linecache
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FrameType, GeneratorType
from typing import Any, NamedTuple

import numpy as np
import torch

from tenure.actors.runtime.errors import is_ours
from tenure.job.errors import JobError
from tenure.job.origin import is_users
from tenure.state.tracking import interpreter
from tenure.state.tracking.savers import iterators
from tenure.state.tracking.savers.choice import saver_of
from tenure.state.tracking.tracker import Tracker
from tenure.state.tracking.values import objects_in

Basis = dict[str, Any]
"""Some numbers that a set-up has made, and on which a loop's header may depend."""

_COUNTERS: dict[type, tuple[str, ...]] = {
    enumerate: ("count",),
    itertools.islice: ("upcoming", "stop", "step", "count"),
}
_STATELESS = (
    filter,
    itertools.chain,
    itertools.filterfalse,
    itertools.starmap,
    itertools.takewhile,
)
_RANGE_ITERATOR = type(iter(range(0)))
_SIZED = (list, range, deque, torch.Tensor, np.ndarray)
_MOST_MEASURED = 200


class _HeldValue(NamedTuple):
    """One value in a header, and how to put another in its place."""

    value: Any
    put: Callable[[Any], object]


_HeldValues = Iterator[tuple[str, _HeldValue]]


class _DrawnAhead:
    """Stands for an argument of `zip` that comes before the steps, and notes its last item.

    `zip` collects the items in a tuple that can be found only during its first call.
    """

    def __init__(self, source: Any, item: Any) -> None:
        self.source = source
        self.item = item
        self.is_first_call = True

    def __iter__(self) -> "_DrawnAhead":
        return self

    def __next__(self) -> Any:
        self.is_first_call, self.item = False, None
        self.item = next(self.source)
        return self.item


class Headers:
    """The headers of the loops that are running within `outermost`, when the job's loop is entered.

    `is_rebuilt_by_hand` says that the set-up has asked how far the run has come. Such a job may see
    to its headers itself, so it is refused nothing.
    """

    def __init__(self, outermost: CodeType | None, is_rebuilt_by_hand: bool = False) -> None:
        self.values: dict[str, Any] = {}
        """What the tracker takes, by keys such as `train()[0].zip[1]`."""
        self._outermost = outermost
        self._is_rebuilt_by_hand = is_rebuilt_by_hand
        self._entry = self._place()
        self._checked: list[tuple[CodeType, int]] = []
        """The instructions at which the frames stood when their place was last that one."""
        self._wrappers: set[int] = set()
        """The `id` of each wrapper that was found when the headers were last read."""
        self._read_members()
        self._has_state = bool(self.values)
        self._is_measured = is_rebuilt_by_hand and self._has_state
        self._numbers = self._integers() if self._is_measured else {}
        self._sizes = _sizes_in(self.values.values()) if self._is_measured else ()

    def read(self) -> None:
        """Brings `values` up to date. Call it for each step, while the job asks for the next one.

        At any other time a wrapper may be half freed, and a new `zip` may be past its first call.
        """
        instructions = _instructions(self._outermost)
        place = self._entry if instructions == self._checked else self._place()
        if place == self._entry:
            self._checked = instructions
            if self._has_state:
                self._read_members()
        elif self._is_rebuilt_by_hand:
            self.values.clear()
        else:
            pairs = itertools.zip_longest(self._entry, place)
            first, later = next(pair for pair in pairs if pair[0] != pair[1])
            raise JobError(
                f"the job asked for its first step at {first} and asks for this one at {later}, so "
                "a restart would go on in the wrong place; take all steps in one `for` loop, and "
                "choose what to do by step.number"
            )

    def write(self) -> None:
        """Gives the headers what a restore has put in `values`."""
        for key, member in list(self._members()) if self._has_state else ():
            if (wanted := self.values.get(key, member.value)) is not member.value:
                member.put(wanted)

    def refuse_others(self, tracker: Tracker) -> None:
        """Raises `JobError` for a wrapper that only an attribute holds, and that `next` drives."""
        if self._is_rebuilt_by_hand or not any("next(" in place for place in self._entry):
            return
        for each in tracker.instances((*_COUNTERS, zip, map)):
            if iterators.is_running(each) and id(each) not in self._wrappers:
                raise JobError(
                    f"{tracker.path_of(each)} gives the steps, and a restart could not bring its "
                    "state back; loop over it with `for`, or hold it in a local variable"
                )

    def basis(self) -> Basis:
        """Returns what would differ in the next set-up if that rebuilt the headers by hand.

        Those are the sizes of what the loops draw from, as in `data[run.completed_steps:]`, and the
        integers that the loop leaves alone, such as the `start` in `start + i`.
        """
        if not self._is_measured:
            return {}
        unchanged = self._numbers.items() & self._integers().items()
        return dict(sorted(unchanged)) | {"sizes": self._sizes}

    def _read_members(self) -> None:
        self._wrappers.clear()
        self.values.clear()
        self.values.update((key, member.value) for key, member in self._members())

    def _place(self) -> list[str]:
        """Returns the user's statements that are asking for a step.

        Two calls of `next` that read the same count as one, as at the top and end of a `while`.
        """
        places = []
        for frame in running_frames(self._outermost).values():
            text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
            is_call_of_next = "next(" in text and not text.startswith("for ")
            places.append(f"`{text}`" if is_call_of_next else f"line {frame.f_lineno} (`{text}`)")
        return places

    def _integers(self) -> dict[str, int]:
        return {
            f"{name}.{variable}": value
            for name, frame in running_frames(self._outermost).items()
            for variable, value in _live_variables(frame).items()
            if type(value) is int
        }

    def _members(self) -> _HeldValues:
        """A library's frames count too, since a progress bar may be the one to hold a `zip`."""
        for name, frame in running_frames(self._outermost, lambda path: not is_ours(path)).items():
            is_own = is_users(frame.f_code.co_filename)
            held = interpreter.loop_iterators(frame)
            for depth, iterator in enumerate(held):
                if iterators.is_running(iterator):
                    yield from self._of_wrapper(f"{name}[{depth}]", iterator)
                elif is_own:
                    put = functools.partial(interpreter.set_loop_iterator, frame, depth)
                    yield from _of_source(f"{name}[{depth}]", iterator, put)
            for variable, value in _live_variables(frame).items() if is_own else ():
                if iterators.is_running(value) and not any(value is each for each in held):
                    yield from self._of_wrapper(f"{name}.{variable}", value)

    def _of_wrapper(self, key: str, wrapper: Any) -> _HeldValues:
        """Yields the members of an iterator that is waiting for a step, and of those within it."""
        kind = type(wrapper)
        if kind is GeneratorType:  # Its frame is running, and has its own turn.
            return
        self._wrappers.add(id(wrapper))
        key, structure = f"{key}.{kind.__name__}", iterators.structure_of(wrapper)
        sources, members = iterators.sources_of(wrapper), structure.read(wrapper)
        inner = next(at for at, each in enumerate(sources) if iterators.is_running(each))
        if kind is zip or (kind is map and inner == 0):
            yield from self._of_arguments(key, wrapper, inner)
        elif kind in _COUNTERS:
            for name in _COUNTERS[kind]:
                put = functools.partial(_put_member, wrapper, name)
                yield f"{key}.{name}", _HeldValue(members[name], put)
        elif kind not in _STATELESS and not self._is_rebuilt_by_hand:
            raise JobError(
                f"the job takes its steps through {kind.__name__}(), whose state a restart could "
                "not bring back; loop over run.steps(), or over enumerate or zip of it"
            )
        if "function" in members:  # It is not replaced, but its closure may be state.
            yield f"{key}.function", _HeldValue(members["function"], lambda function: None)
        yield from self._of_wrapper(key, sources[inner])

    def _of_arguments(self, key: str, wrapper: Any, inner: int) -> _HeldValues:
        for at, source in enumerate(iterators.sources_of(wrapper)):
            if at > inner:
                put = functools.partial(iterators.put_source, wrapper, at)
                yield from _of_source(f"{key}[{at}]", source, put)
            elif at < inner:
                if type(source) is not _DrawnAhead:
                    source = _DrawnAhead(source, iterators.items_under_way(wrapper)[at])
                    iterators.put_source(wrapper, at, source)
                put = functools.partial(setattr, source, "source")
                yield from _of_source(f"{key}[{at}]", source.source, put)
                put = functools.partial(_put_item, wrapper, at, source)
                yield f"{key}[{at}].item", _HeldValue(source.item, put)


def is_rebuilt(saved: Basis, present: Basis) -> bool:
    """Says whether a set-up has brought its headers up to date itself, so that they must stay."""
    return any(present.get(key, value) != value for key, value in saved.items())


def running_frames(
    outermost: CodeType | None, is_wanted: Callable[[str], bool] = is_users
) -> dict[str, FrameType]:
    """Returns the functions of some files that run within `outermost`, by names like `train()`."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe() if outermost else None
    while frame and frame.f_code is not outermost:
        if is_wanted(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    named: dict[str, FrameType] = {}
    for each in reversed(frames if frame else []):
        name = f"{each.f_code.co_name}()"
        while name in named:
            name += "'"
        named[name] = each
    return named


def _instructions(outermost: CodeType | None) -> list[tuple[CodeType, int]]:
    """Returns where each frame stands, at a fraction of the cost of looking up their lines."""
    found, frame = [], sys._getframe().f_back
    while frame and frame.f_code is not outermost:
        found.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return found


def _live_variables(frame: FrameType) -> Mapping[str, Any]:
    live = interpreter.live_names(frame.f_code, frame.f_lasti)
    return {name: value for name, value in interpreter.variables(frame).items() if name in live}


def _of_source(key: str, iterator: Any, put: Callable[[Any], object]) -> _HeldValues:
    """A range is given as its numbers, so that an edit of the number of epochs takes effect."""
    if type(iterator) is not _RANGE_ITERATOR:
        yield key, _HeldValue(iterator, put)
        return
    left = iterators.range_left(iterator)
    numbers = {"start": left.start, "stop": left.stop, "step": left.step}

    def put_number(name: str, number: int) -> None:
        numbers[name] = number
        put(iter(range(*numbers.values())))

    for name, number in numbers.items():
        yield f"{key}.{name}", _HeldValue(number, functools.partial(put_number, name))


def _put_member(wrapper: Any, name: str, value: int) -> None:
    iterators.structure_of(wrapper).write(wrapper, **{name: value})


def _put_item(wrapper: Any, at: int, ahead: _DrawnAhead, item: Any) -> None:
    if not ahead.is_first_call:
        raise JobError("a step draws an item for zip() that cannot be taken back")
    ahead.item = item
    iterators.put_item_under_way(wrapper, at, item)


def _sizes_in(values: Iterable[Any]) -> tuple[int, ...]:
    """Returns the lengths of the sequences that are nearest to some objects."""
    found = [each for value in values for _, each in objects_in(value)]
    seen, sizes = set(map(id, found)), []
    for value in itertools.islice(found, _MOST_MEASURED):  # The list grows meanwhile.
        if issubclass(type(value), _SIZED):
            sizes.append(len(value) if getattr(value, "ndim", 1) else 0)
        elif saver := saver_of(value):
            fields = tuple(saver.read(value).values())
            sizes += (len(each) for each in fields if type(each) in (tuple, range))
            for _, each in objects_in(fields):
                if id(each) not in seen:
                    seen.add(id(each))
                    found.append(each)
    return tuple(sizes)
