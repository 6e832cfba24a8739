"""A job's datasets, and which index and seed each sample ID has."""

import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..data.augmentation.values import in_worker
from ..data.order import permute
from ..data.seeds import Words, derive, scramble, seed_generators
from ..data.streams.declaration import Streams
from ..job import Job, JobError, check_dataset, is_factory
from ..messages import Lengths
from ..schedule import TRAINING

_BLOCK = 4096  # IDs are looked up this many at a time.

Fetch = Callable[[int, int, int], Any]
"""Makes a sample from its ID, its dataset index and its seed."""


def build(job: Job, source: str) -> Any:
    data = job.evaluation.sets[source] if source and job.evaluation else job.data
    if is_factory(data):
        seed_generators(derive(job.seed, "dataset", source))
        data = data()
        if isinstance(data, Streams):
            raise JobError("give tenure.Streams as the data itself, not a function that returns it")
        check_dataset(f"the evaluation set {source!r}" if source else "Job's data", data)
    return data


class Datasets:
    def __init__(self, job: Job) -> None:
        self._job = job
        names = [TRAINING, *(job.evaluation.sets if job.evaluation else ())]
        self.by_source = {name: build(job, name) for name in names}
        self._sizes = {
            name: len(data) if hasattr(type(data), "__len__") else None
            for name, data in self.by_source.items()
        }
        self._sampled = functools.lru_cache(maxsize=2)(self._sample_epoch)
        self._block = functools.lru_cache(maxsize=4)(self._look_up_block)
        self._epoch_length: int | None = None
        order = ""
        if job.sampler is None:
            self._epoch_length = self._sizes[TRAINING]
        else:
            self._epoch_length = len(self._sampled(0))
            order = hashlib.sha256(self._sampled(0).tobytes()).hexdigest()[:16]
        self._has_streams, groups = isinstance(job.data, Streams), {}
        if self._has_streams:
            groups = {"+".join(names): n for names, n in self.by_source[TRAINING].groups.items()}
            order = f"{order} {'shuffled' if job.shuffle else 'sequential'} {groups}".strip()
        sets = self._set_sizes()
        self.lengths = Lengths(self._sizes[TRAINING], self._epoch_length, order, sets, groups)

    def fetcher(self, source: str) -> Fetch:
        dataset, recipe = self.by_source[source], self._job._spec_of(source).augment
        if source == TRAINING and self._has_streams:
            period, seed = self._period(source) or 1, self._job.seed if self._job.shuffle else None
            return lambda sample_id, index, _: dataset.draw(index, sample_id // period, seed)
        if recipe is None:
            return lambda sample_id, index, seed: dataset[index]
        return lambda sample_id, index, seed: in_worker(recipe, dataset[index], seed)

    def look_up(
        self, source: str, first: int, count: int, substitute: int = 0
    ) -> Iterator[tuple[int, int]]:
        """The dataset index and the seed of each of these samples."""
        if substitute:
            for sample_id in range(first, first + count):
                yield self._substitute(source, sample_id, substitute)
            return
        period = self._period(source)
        while count:
            epoch, place = divmod(first, period) if period else (0, first)
            block, skip = divmod(place, _BLOCK)
            indices = self._block(source, epoch, block)[skip : skip + count].tolist()
            yield from zip(indices, self._seeds(source, first, len(indices)), strict=True)
            first, count = first + len(indices), count - len(indices)

    def _period(self, source: str) -> int | None:
        """How many IDs an epoch has."""
        if source != TRAINING or self._epoch_length is None:
            return None
        return self._epoch_length - self._epoch_length % self._job.batch_size

    def _seeds(self, source: str, first: int, count: int) -> list[int]:
        ids = np.arange(first, first + count, dtype=np.uint64)
        seeds: list[int] = scramble(ids, derive(self._job.seed, "sample", source)).tolist()
        return seeds

    def _look_up_block(self, source: str, epoch: int, block: int) -> Words:
        job, period, start = self._job, self._period(source), block * _BLOCK
        places = np.arange(start, min(start + _BLOCK, period or start + _BLOCK), dtype=np.uint64)
        if period and job.sampler:
            return self._sampled(epoch)[places]
        if period and job.shuffle:
            return permute(places, self._epoch_length or 0, derive(job.seed, "order", epoch))
        return places

    def _substitute(self, source: str, sample_id: int, depth: int) -> tuple[int, int]:
        seed = derive(self._job.seed, "substitute", source, sample_id, depth)
        period, size = self._period(source), self._sizes[source]
        if period:  # From the same epoch's samples, so that a sampler's choice is respected.
            other = sample_id - sample_id % period + derive(seed) % period
            return next(self.look_up(source, other, 1))[0], seed
        return derive(seed) % (size or sample_id + _BLOCK), seed

    def _sample_epoch(self, epoch: int) -> Words:
        sampler, size = self._job.sampler, self._sizes[TRAINING]
        seed_generators(derive(self._job.seed, "sampler", epoch))
        given: Any = sampler(epoch, self.by_source[TRAINING]) if sampler else ()
        if given is None or isinstance(given, int):
            raise JobError(f"the sampler must return an epoch's indices, not {given!r}")
        indices = np.asarray(given if hasattr(given, "__array__") else list(given))
        if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
            raise JobError(f"the sampler must return whole numbers, not {indices[:3].tolist()}")
        if self._epoch_length not in (None, len(indices)):
            raise JobError(
                f"the sampler gave {len(indices)} indices for epoch {epoch}, but "
                f"{self._epoch_length} for epoch 0; every epoch must have the same length"
            )
        outside = indices[(indices < 0) | (indices >= (np.inf if size is None else size))]
        if outside.size:
            raise JobError(f"the sampler gave index {outside[0]} for a dataset of {size} samples")
        return indices.astype(np.uint64)

    def _set_sizes(self) -> dict[str, int]:
        sets = {name: size for name, size in self._sizes.items() if name != TRAINING}
        for name, size in sets.items():
            if not size:
                flaw = "has no __len__" if size is None else "is empty"
                raise JobError(f"the evaluation set {name!r} {flaw}")
        return {name: size for name, size in sets.items() if size}
