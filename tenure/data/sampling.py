"""Runs a job's sampler so that an epoch's indices are the same in every worker and after a restart.

A sampler may hold generators of its own. Each epoch then finds them as the epochs before it would
have left them, which is what one uninterrupted `DataLoader` gives. To get there after a restart,
the earlier epochs are drawn again.

A sampler that never ends is read a block at a time instead, as one epoch. All of this holds for
batch samplers too.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np

from tenure.data.digest import digest
from tenure.data.entropy import entropy, is_unseeded
from tenure.data.generators import (
    find_generators,
    get_state,
    global_generators,
    preserved,
    reseed,
    set_state,
)
from tenure.data.seeded import EpochSetter
from tenure.data.seeds import Words, derive, seed_generators
from tenure.job.declaration import Job
from tenure.job.errors import JobError

_REMEMBERED = 4  # The generators' states are kept for the starts of this many epochs.
_RECENT_BLOCKS = 64  # An endless sampler's blocks are kept this long.
_READ_AT_ONCE = 256
_MOST_BELIEVED = 1 << 27  # An endless sampler may give a huge number as its length.

States = list[Any]


Drawn = TypeVar("Drawn")


class EndlessEpoch(JobError):
    """Is raised when a sampler has given more indices than any epoch could have.

    In the first epoch the source catches it, and treats the sampler as endless. Only in a later one
    does the user see it.
    """


def longest_epoch(job: Job, size: int | None) -> float:
    """Returns how many indices a sampler may give, beyond its `len`, before it counts as endless.

    A job that asks for `epochs` expects them to end, so its sampler is read much further.
    """
    if job._conventions.is_first_edition:
        return math.inf
    floor, passes = (1 << 16, 4) if job.epochs is None else (1 << 21, 64)
    return max(floor, passes * (size or 0))


def one_epoch(given: Iterable[Any], most: float, has_lists: bool = False) -> list[Any]:
    """Reads all that a sampler or a batch sampler gives, or raises `EndlessEpoch` past `most`."""
    claimed = 0
    with contextlib.suppress(TypeError, NotImplementedError, OverflowError):
        claimed = len(given)  # type: ignore[arg-type]
    claimed = claimed if claimed <= _MOST_BELIEVED else 0
    remaining = map(as_list, given) if has_lists else iter(given)
    items, count = list[Any](), 0
    while some := list(itertools.islice(remaining, _READ_AT_ONCE)):
        items += some
        count += sum(len(each) or 1 for each in some) if has_lists else len(some)
        if count > most and len(items) > claimed:
            raise EndlessEpoch("the sampler's first epoch ended, but a later one does not")
    return items


def as_list(given: Any) -> list[Any]:
    """Copies one list of a batch sampler, which may yield that list again with other contents."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, Iterable):
        raise JobError(f"the batch sampler must return lists of indices, not {given!r}")
    return list(given)


class SeededSampler(Generic[Drawn]):
    """Draws any epoch of a sampler or a batch sampler, in any order, with the same result."""

    def __init__(
        self,
        sampler: Callable[[int, Any], Any],
        dataset: Any,
        epochs: EpochSetter,
        seed: int,
        read: Callable[[int, Any], Drawn],
    ) -> None:
        """`read(epoch, given)` checks what the sampler has returned, and reads all of it."""
        self._sampler = sampler
        self._dataset = dataset
        self._epochs = epochs
        self._seed = seed
        self._read = read
        found = find_generators((sampler, dataset))
        self._generators = list(found.values())
        with preserved(self._generators):
            for path, generator in found.items():
                if is_unseeded(generator):
                    reseed(generator, derive(seed, "sampler", path))
            self._first: States = list(map(get_state, self._generators))
        self._starts: dict[int, States] = {}  # The states in which an epoch begins, by epoch.

    def draw_epoch(self, epoch: int) -> Drawn:
        """Returns what `read` makes of the sampler's output for this epoch."""
        known = max((at for at in self._starts if at <= epoch), default=0)
        states = self._starts.get(known, self._first)
        # The epochs in between are drawn only if this one turns out to depend on them.
        indices, after = self._draw(epoch, states)
        if known < epoch and digest(after) != digest(states) and self._draws_on(epoch, after):
            for earlier in range(known, epoch):
                _, states = self._draw(earlier, states)
            indices, after = self._draw(epoch, states)
        elif known < epoch:
            return indices
        self._starts[epoch + 1] = after
        if len(self._starts) > _REMEMBERED:
            del self._starts[next(iter(self._starts))]
        return indices

    def blocks(self, size: int, convert: Callable[[Any], Any]) -> Iterator[list[Any]]:
        """Yields what an endless sampler gives, `size` entries at a time.

        Samples are loaded between two blocks, so the generators' states are set aside meanwhile.
        """
        self._epochs.enter(0)
        passes = (self._sampler(number, self._dataset) for number in itertools.count())
        items = map(convert, itertools.chain.from_iterable(passes))
        generators = [*global_generators(), *self._generators]
        seed_generators(derive(self._seed, "sampler", 0))
        states = [*map(get_state, global_generators()), *self._first]
        for number in itertools.count():
            with preserved(generators):
                for generator, state in zip(generators, states, strict=True):
                    set_state(generator, state)
                entropy.place = self._seed, number
                block = list(itertools.islice(items, size))
                states = list(map(get_state, generators))
            yield block

    def _draws_on(self, epoch: int, after: States) -> bool:
        """Returns whether an epoch depends on the states in which it finds the generators.

        It does not if the sampler seeds them itself, which shows in that it ends alike from any
        state.
        """
        return digest(self._draw(epoch, after)[1]) != digest(after)

    def _draw(self, epoch: int, states: States) -> tuple[Drawn, States]:
        """Draws an epoch from these generator states. Returns it, and the states that it leaves."""
        self._epochs.enter(epoch)
        self._epochs.current = None  # The sampler may set another.
        with preserved(self._generators):
            for generator, state in zip(self._generators, states, strict=True):
                set_state(generator, state)
            seed_generators(derive(self._seed, "sampler", epoch))
            indices = self._read(epoch, self._sampler(epoch, self._dataset))
            return indices, list(map(get_state, self._generators))


class EndlessBlocks:
    """Finds any block of an endless sampler. For one that is long past, it begins again."""

    def __init__(
        self,
        sampling: SeededSampler[Any],
        size: int,
        convert: Callable[[Any], Any] = lambda item: item,
    ) -> None:
        self._begin = functools.partial(sampling.blocks, size, convert)
        self._blocks = enumerate(self._begin())
        self._recent: dict[int, list[Any]] = {}

    def block(self, number: int) -> list[Any]:
        if number < min(self._recent, default=0):
            self._blocks, self._recent = enumerate(self._begin()), {}
        while number not in self._recent:
            newest, block = next(self._blocks)
            self._recent[newest] = block
            self._recent.pop(newest - _RECENT_BLOCKS, None)
        return self._recent[number]


class IndexReader:
    """Reads and checks a sampler's indices, epoch by epoch. All epochs must be equally long."""

    def __init__(self, size: int | None, most: float) -> None:
        self._size, self._most = size, most
        self._length: int | None = None

    def __call__(self, epoch: int, given: Any) -> Words:
        if given is None or isinstance(given, int):
            raise JobError(f"the sampler must return an epoch's indices, not {given!r}")
        given = given if hasattr(given, "__array__") else one_epoch(given, self._most)
        if len(given) and np.ndim(given[0]):
            raise JobError(
                "the sampler must return whole numbers, but it returns lists of them; give it as "
                "Job's batch_sampler, in place of sampler and batch_size"
            )
        if self._length not in (None, len(given)):
            raise JobError(
                f"the sampler gave {len(given)} indices for epoch {epoch}, but "
                f"{self._length} for epoch 0; every epoch must have the same length"
            )
        self._length = len(given)
        return checked_indices("sampler", given, self._size)


def checked_indices(name: str, given: Any, size: int | None) -> Words:
    """Returns indices as an array, or refuses them. `name` says who gave them, for the error."""
    indices = np.asarray(given)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise JobError(f"the {name} must return whole numbers, not {indices[:3].tolist()}")
    outside = indices[(indices < 0) | (indices >= (np.inf if size is None else size))]
    if outside.size:
        raise JobError(f"the {name} gave index {outside[0]} for a dataset of {size} samples")
    return indices.astype(np.uint64)
