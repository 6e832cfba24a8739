"""A batch sampler's lists, each of which is loaded into one slot as a *bundle*."""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

from ..cursor import Cursor, filled_before
from ..errors import JobError
from ..job import Job
from .sampling import Sampling, checked_indices
from .seeds import Words, derive, scramble
from .source import Epochs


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
    def __init__(self, job: Job, dataset: Any, size: int | None, epochs: Epochs) -> None:
        self._job, self._size, self._places = job, size, job._places
        sampler: Any = job.batch_sampler
        sampling = Sampling(sampler, dataset, epochs, job.seed, self._read)
        self._lists = functools.lru_cache(maxsize=2)(sampling.indices)
        first = self._lists(0)
        contents = first.indices.tobytes() + np.array(first.starts, np.uint64).tobytes()
        self.order = hashlib.sha256(contents).hexdigest()[:16]
        self._first_epoch, self._starts = 0, [0]

    def begin_at(self, cursor: Cursor) -> None:
        """Spares drawing the earlier epochs, only to learn their lengths."""
        self._first_epoch, self._starts = cursor.epoch, [cursor.start]

    def epoch(self, sample_id: int) -> int:
        step = sample_id // self._places
        while self._starts[-1] <= step:
            count = len(self._lists(self._first_epoch + len(self._starts) - 1).starts) - 1
            steps = count // self._places if self._job.drop_last else -(-count // self._places)
            self._starts.append(self._starts[-1] + steps)
        return self._first_epoch + bisect.bisect_right(self._starts, step) - 1

    def look_up(self, sample_id: int, replaced: tuple[int, ...] = ()) -> Bundle:
        """Each index in `replaced` gets a substitute from the same epoch, in turn."""
        epoch, (step, place) = self.epoch(sample_id), divmod(sample_id, self._places)
        start, end = self._starts[epoch - self._first_epoch :][:2]
        lists, before = self._lists(epoch), (step - start) * self._places
        count = min(len(lists.starts) - 1 - before, self._places)
        first, last = (before + filled_before(at, self._places, count) for at in (place, place + 1))
        indices = lists.indices[lists.starts[first] : lists.starts[last]].copy()
        seed = derive(self._job.seed, "bundle", sample_id)
        for depth, bad in enumerate(replaced):
            indices[indices == bad] = lists.indices[derive(seed, depth) % len(lists.indices)]
        seeds = scramble(np.arange(len(indices), dtype=np.uint64), seed)
        return Bundle(indices.tolist(), seeds.tolist(), step + 1 == end)

    def _read(self, epoch: int, given: Any) -> _Lists:
        lists = list(map(_as_list, given if isinstance(given, Iterable) else [given]))
        if not all(lists):
            raise JobError(f"the batch sampler gave an empty list in epoch {epoch}")
        if len(lists) < (self._places if self._job.drop_last else 1):
            raise JobError(
                f"the batch sampler gave {len(lists)} lists for epoch {epoch}, and a step takes "
                f"{self._places}"
            )
        indices = list(itertools.chain.from_iterable(lists))
        starts = [0, *itertools.accumulate(map(len, lists))]
        return _Lists(checked_indices("batch sampler", indices, self._size), starts)


def _as_list(given: Any) -> list[Any]:
    """At once, since a sampler may yield the same list again with other contents."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, Iterable):
        raise JobError(f"the batch sampler must return lists of indices, not {given!r}")
    return list(given)
