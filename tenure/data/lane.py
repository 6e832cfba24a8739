"""A lane is a virtual `DataLoader` worker: its own copy of a stream, worker info and generators.

Invariant: a lane's items depend on the job's seed, the epoch, the lane's number and the count of
lanes. They do not depend on which process reads it, or on which other lanes that process reads. So
the number of worker processes can change without changing the run's samples.
"""

import base64
import contextlib
import os
import pickle
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any, cast

import attrs
from torch.utils.data._utils import worker

from tenure.data.digest import checksum
from tenure.data.entropy import entropy, is_unseeded
from tenure.data.generators import find_generators, get_state, global_generators, reseed, set_state
from tenure.data.libraries import forgets_its_buffer, make_repeatable
from tenure.data.seeds import derive, seed_generators
from tenure.data.wrappers import with_epochs
from tenure.job.cursor import Bookmark, extend_digest

END: Any = object()
"""Stands in for an item when a lane has no more."""

_BOOKMARK_S = 0.02  # The least time of reading between two bookmarks, and so what a resume repeats.
_BOOKMARK_BUDGET = 0.02  # Bookmarks may take this share of the time of reading.


class _WorkerInfo(worker.WorkerInfo):
    """What `get_worker_info()` returns in a lane. It notices whether the stream splits itself."""

    asked_which = False
    """Whether anything in this process has read a worker's `id`."""

    def __getattribute__(self, name: str) -> Any:
        _WorkerInfo.asked_which |= name == "id"
        return super().__getattribute__(name)


@contextlib.contextmanager
def as_worker(number: int, count: int, seed: int, dataset: Any) -> Iterator[None]:
    """Shows the code within that it runs in `DataLoader` worker `number` of `count`.

    With a count of 0, it runs in no worker. Where the environment names a rank and a world size,
    they are set to a world of one, so that a stream does not also split itself by rank.
    """
    world = {
        "RANK": 0,
        "LOCAL_RANK": 0,
        "WORLD_SIZE": 1,
        "WORKER": number,
        "NUM_WORKERS": count or 1,
    }
    before = {name: os.environ[name] for name in world if name in os.environ}
    os.environ.update({name: str(world[name]) for name in before})
    was = worker._worker_info
    shown = _WorkerInfo(id=number, num_workers=count, seed=seed >> 1, dataset=dataset)
    worker._worker_info = shown if count else None
    try:
        yield
    finally:
        worker._worker_info = was
        os.environ.update(before)


@attrs.frozen
class LaneRecipe:
    """Holds all that is needed to make any lane of one stream."""

    make: Callable[[], Any]
    """Returns a new copy of the stream."""
    factory: Any
    """The user's function behind `make`, if there is one."""
    workers: int
    """How many workers the stream is shown: its lanes, or 0 for a `DataLoader` that has none."""
    seed: int
    worker_init: Callable[[int], None] | None
    first_states: dict[int, tuple[Any, Any]] = attrs.Factory(dict)
    """The generators that all copies may share, such as a module's, with their first states."""


class Lane:
    """One lane of a stream in one epoch, as far as it has been read.

    Several lanes may take turns in one process. Each keeps its own states of the generators, the
    global ones included, and swaps them in while it is `active`.
    """

    def __init__(self, recipe: LaneRecipe, number: int, epoch: int) -> None:
        self.number, self.epoch = number, epoch
        self.position = 0
        """How many items have been taken in this epoch."""
        self.digest = 0
        """A hash of those items, by which another process can check that it got the same."""
        self.is_ended = False
        self.is_flowing = False
        """Whether this copy has given an item, so that the stream is known to be open."""
        self._recipe = recipe
        self._seed = derive(recipe.seed, epoch, number)
        self._peeked: list[Any] = []
        self._read_s, self._bookmark_s = 0.0, _BOOKMARK_S
        with as_worker(number, recipe.workers, self._seed, None):
            self._dataset = recipe.make()
        self._generators = [*global_generators(), *self._own_generators()]
        seed_generators(self._seed)
        self._states = self._first_states = list(map(get_state, self._generators))
        make_repeatable(self._dataset, self._seed, epoch)
        self.flaw = ""
        """Why the lane gives no bookmarks although the stream has a state, if that is so."""
        if forgets_its_buffer(self._dataset):
            self.flaw = "its state leaves out its shuffle buffer"
        self._items: Iterator[Any] | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Swaps in the lane's generator states and worker info. It may be read only within this."""
        started_s = time.perf_counter()
        self._set_states(self._states)
        try:
            with as_worker(self.number, self._recipe.workers, self._seed, self._dataset):
                yield
        finally:
            self._states = list(map(get_state, self._generators))
            self._read_s += time.perf_counter() - started_s

    def take(self) -> Any:
        """Returns the next item, or `END`."""
        if self._peeked:
            item = self._peeked.pop()
        else:
            entropy.place = self._seed, self.position
            item = END if self.is_ended else next(self._reader(), END)
        if item is END:
            self.is_ended = True
        else:
            self.position, self.is_flowing = self.position + 1, True
            self.digest = extend_digest(self.digest, checksum(item))
        return item

    def peek(self) -> tuple[Any, bool]:
        """Returns the first item, which stays to be taken, and whether the stream splits itself.

        A stream is taken to split itself if anything has asked for a worker's `id`.
        """
        entropy.place = self._seed, self.position
        self._peeked = self._peeked or [next(self._reader(), END)]
        return self._peeked[0], _WorkerInfo.asked_which

    def restore(self, bookmark: Bookmark) -> None:
        """Takes a new, active lane to the position of a bookmark."""
        pickled = zlib.decompress(base64.b64decode(bookmark.state))
        dataset_state, iterator_state, generator_states = pickle.loads(pickled)
        entropy.place = self._seed, 0
        self._begin(dataset_state, iterator_state)
        for at, generator_state in generator_states.items():
            set_state(self._generators[at], generator_state)
        self.position, self.digest = bookmark.position, bookmark.digest

    def bookmark(self) -> Bookmark | None:
        """Returns a bookmark if one is due and the stream has a state. Not for an active lane."""
        if self._read_s < self._bookmark_s or self.is_ended or self._peeked or self.flaw:
            return None
        holders: Any = [
            each if _is_stateful(each) else None for each in (self._dataset, self._items)
        ]
        if holders[0] is None and holders[1] is None:
            return None
        started_s = time.perf_counter()
        # Only the generators that have been drawn from are stored, since their states are large.
        pairs = enumerate(zip(self._states, self._first_states, strict=True))
        drawn = {at: now for at, (now, first) in pairs if checksum(now) != checksum(first)}
        try:
            with self.active():
                states = [None if each is None else each.state_dict() for each in holders]
            state = base64.b64encode(zlib.compress(pickle.dumps((*states, drawn)), 1)).decode()
        except Exception as error:
            self.flaw = f"its state cannot be saved ({type(error).__name__}: {error})"
            return None
        cost_s, self._read_s = time.perf_counter() - started_s, 0.0
        self._bookmark_s = max(_BOOKMARK_S, cost_s / _BOOKMARK_BUDGET)
        return Bookmark(self.number, self.epoch, self.position, self.digest, state)

    def _reader(self) -> Iterator[Any]:
        return self._begin() if self._items is None else self._items

    def _begin(self, state: Any = None, iterator_state: Any = None) -> Iterator[Any]:
        """Starts iterating as a `DataLoader` worker would, from these states if there are any."""
        if self._recipe.worker_init and self._recipe.workers:
            self._recipe.worker_init(self.number)
        for target in with_epochs(self._dataset):
            target.set_epoch(self.epoch)
        if state is not None:
            self._dataset.load_state_dict(state)
        items: Any = iter(self._dataset)
        if iterator_state is not None:
            items.load_state_dict(iterator_state)
        self._items = items
        return cast(Iterator[Any], items)

    def _own_generators(self) -> list[Any]:
        """Finds the generators of this copy, and puts each in its first state for the epoch.

        That is the state in which a fresh fork would have it, and so the same in all lanes. But a
        loader with no workers forks nothing, so under one the generators draw anew in each epoch.
        """
        found = find_generators((self._recipe.factory, self._dataset))
        for path, generator in found.items():
            if is_unseeded(generator) or (self.epoch and not self._recipe.workers):
                reseed(generator, derive(self._recipe.seed, self.epoch, path))
            elif id(generator) in self._recipe.first_states:
                set_state(generator, self._recipe.first_states[id(generator)][1])
        return list(found.values())

    def _set_states(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            set_state(generator, state)


def _is_stateful(holder: object) -> bool:
    return hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")
