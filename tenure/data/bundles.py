"""A batch sampler's lists, each of which is loaded into one slot as a *bundle*."""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

from tenure.data.sampling import (
    Endless,
    Sampling,
    Unending,
    as_list,
    checked_indices,
    longest_epoch,
    one_epoch,
)
from tenure.data.seeds import Words, derive, scramble
from tenure.data.source import Epochs
from tenure.job.cursor import Cursor, filled_before
from tenure.job.declaration import Job
from tenure.job.errors import JobError

_ENDLESS_BLOCK = 16  # Lists.


@attrs.frozen
class Bundle:
    indices: list[int]
    """None at all, at an empty place."""
    seeds: list[int]
    ends_epoch: bool


@attrs.frozen
class _Lists:
    indices: Words
    starts: list[int]
    """Of each list, and then the end of the last."""


class Bundles:
    """Says which indices and seeds the bundle with a sample ID has."""

    def __init__(self, job: Job, dataset: Any, size: int | None, epochs: Epochs, seed: int) -> None:
        self._job, self._size, self._places, self._seed = job, size, job._places, seed
        sampler: Any = job.batch_sampler
        sampling = Sampling(sampler, dataset, epochs, seed, self._read)
        self._lists = functools.lru_cache(maxsize=2)(sampling.indices)
        self._endless: Endless | None = None
        try:
            first = self._lists(0)
        except Unending:
            self._endless = Endless(sampling, _ENDLESS_BLOCK, as_list)
            first = self._joined(0, self._endless.block(0))
        contents = first.indices.tobytes() + np.array(first.starts, np.uint64).tobytes()
        self.order = hashlib.sha256(contents).hexdigest()[:16]
        self.is_endless = self._endless is not None
        self._first_epoch, self._starts = 0, [0]

    def begin_at(self, cursor: Cursor) -> None:
        """Spares drawing the earlier epochs, only to learn their lengths."""
        self._first_epoch, self._starts = cursor.epoch, [cursor.start]

    def epoch(self, sample_id: int) -> int:
        if self._endless:
            return 0
        step = sample_id // self._places
        while self._starts[-1] <= step:
            count = len(self._lists(self._first_epoch + len(self._starts) - 1).starts) - 1
            steps = count // self._places if self._job.drop_last else -(-count // self._places)
            self._starts.append(self._starts[-1] + steps)
        return self._first_epoch + bisect.bisect_right(self._starts, step) - 1

    def look_up(self, sample_id: int, replaced: tuple[int, ...] = ()) -> Bundle:
        """Each index in `replaced` gets a substitute from the same epoch, in turn."""
        indices, others, ends_epoch = self._list_at(sample_id)
        seed = derive(self._seed, "bundle", sample_id)
        for depth, bad in enumerate(replaced):
            indices[indices == bad] = others[derive(seed, depth) % len(others)]
        seeds = scramble(np.arange(len(indices), dtype=np.uint64), seed)
        return Bundle(indices.tolist(), seeds.tolist(), ends_epoch)

    def _list_at(self, sample_id: int) -> tuple[Words, Words, bool]:
        """Its indices, those that substitutes come from, and whether its step ends an epoch."""
        if self._endless:
            block, first = divmod(sample_id, _ENDLESS_BLOCK)
            lists, last, ends_epoch = self._joined(0, self._endless.block(block)), first + 1, False
        else:
            epoch, (step, place) = self.epoch(sample_id), divmod(sample_id, self._places)
            start, end = self._starts[epoch - self._first_epoch :][:2]
            lists, before = self._lists(epoch), (step - start) * self._places
            count = min(len(lists.starts) - 1 - before, self._places)
            first, last = (
                before + filled_before(n, self._places, count) for n in (place, place + 1)
            )
            ends_epoch = step + 1 == end
        indices = lists.indices[lists.starts[first] : lists.starts[last]].copy()
        return indices, lists.indices, ends_epoch

    def _read(self, epoch: int, given: Any) -> _Lists:
        given = given if isinstance(given, Iterable) else [given]
        lists = one_epoch(given, longest_epoch(self._job, self._size), has_lists=True)
        if len(lists) < (self._places if self._job.drop_last else 1):
            raise JobError(
                f"the batch sampler gave {len(lists)} lists for epoch {epoch}, and a step takes "
                f"{self._places}"
            )
        return self._joined(epoch, lists)

    def _joined(self, epoch: int, lists: list[list[Any]]) -> _Lists:
        if not all(lists):
            raise JobError(f"the batch sampler gave an empty list in epoch {epoch}")
        indices = list(itertools.chain.from_iterable(lists))
        starts = [0, *itertools.accumulate(map(len, lists))]
        return _Lists(checked_indices("batch sampler", indices, self._size), starts)
