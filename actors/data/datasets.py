"""A job's datasets, and which index and seed each sample ID has."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..errors import JobError
from ..job import Job, check_dataset, is_factory
from ..plugins import GroupedFactory
from ..schedule import TRAINING
from .batching import Batching, is_batched
from .generators import noting_unseeded
from .lengths import Lengths
from .order import permute
from .sampling import Sampling
from .seeds import Words, derive, scramble, seed_generators
from .source import Epochs, SampleSource
from .wrappers import overlap, with_epochs

_BLOCK = 4096  # IDs are looked up this many at a time.

Fetch = Callable[[int, int, int], Any]
"""Makes a sample from its ID, its dataset index and its seed."""


def build(job: Job, source: str) -> Any:
    data = job.evaluation.sets[source] if source and job.evaluation else job.data
    if is_factory(data):
        seed_generators(derive(job.seed, "dataset", source))
        with noting_unseeded():
            data = data()
        if isinstance(data, GroupedFactory):
            raise JobError("give tenure.Streams as the data itself, not a function that returns it")
        check_dataset(f"the evaluation set {source!r}" if source else "Job's data", data)
    return data


def _length(dataset: Any) -> int | None:
    return len(dataset) if hasattr(type(dataset), "__len__") else None


class Datasets:
    def __init__(self, job: Job, warn: Callable[[str], None] = lambda text: None) -> None:
        self._job = job
        names = [TRAINING, *(job.evaluation.sets if job.evaluation else ())]
        self.by_source = {name: build(job, name) for name in names}
        self._sizes = {name: _length(data) for name, data in self.by_source.items()}
        origins: dict[int, tuple[Any, bytes]] = {}
        self._has_streams = isinstance(job.data, GroupedFactory)
        self._sources = {name: SampleSource(data, origins) for name, data in self.by_source.items()}
        self._batchings = {
            name: Batching(source, warn)
            for name, source in self._sources.items()
            if is_batched(source.dataset) and job._spec_of(name).augment is None
        }
        self._epochs = Epochs(self.by_source[TRAINING], job.seed)
        self._with_epochs = {
            name
            for name, data in self.by_source.items()
            if any(id(target) in self._epochs.targets for target in with_epochs(data))
        }
        self._block = functools.lru_cache(maxsize=4)(self._look_up_block)
        self._epoch_length, order = self._sizes[TRAINING], ""
        if job.sampler:
            sampling = Sampling(job.sampler, self.by_source[TRAINING], self._epochs, job.seed)
            self._sampled = functools.lru_cache(maxsize=2)(sampling.indices)
            self._epoch_length = len(self._sampled(0))
            order = hashlib.sha256(self._sampled(0).tobytes()).hexdigest()[:16]
        groups = {}
        if self._has_streams:
            groups = {"+".join(names): n for names, n in self.by_source[TRAINING].groups.items()}
            order = f"{order} {'shuffled' if job.shuffle else 'sequential'} {groups}".strip()
        sizes = self._sizes[TRAINING], self._epoch_length
        self.lengths = Lengths(*sizes, order, self._set_sizes(), groups, tuple(self._overlaps()))

    def fetcher(self, source: str) -> Fetch:
        dataset, recipe = self.by_source[source], self._job._spec_of(source).augment
        if source == TRAINING and self._has_streams:
            period, seed = self._period(source) or 1, self._job.seed if self._job.shuffle else None
            return lambda sample_id, index, _: dataset.draw(index, sample_id // period, seed)
        load, has_epochs = self._sources[source].load, source in self._with_epochs

        def fetch(sample_id: int, index: int, seed: int) -> Any:
            if has_epochs:
                self._enter_epoch(source, sample_id)
            return (
                load(index, seed) if recipe is None else recipe.in_worker(load(index, seed), seed)
            )

        return fetch

    def together(
        self, source: str, ids: Sequence[int], indices: Sequence[int], alone: Callable[[int], Any]
    ) -> list[Any] | None:
        """These samples from one batched call, if that gives what `alone(n)` does for the nth."""
        if source not in self._batchings:
            return None
        if source in self._with_epochs and self._epoch(source, ids[0]) != self._epoch(
            source, ids[-1]
        ):
            return None
        return self._batchings[source].load(indices, alone)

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

    def _epoch(self, source: str, sample_id: int) -> int:
        """An evaluation set that shares the training set's parent always sees epoch 0."""
        period = self._period(source)
        return sample_id // period if period else 0

    def _enter_epoch(self, source: str, sample_id: int) -> None:
        if (epoch := self._epoch(source, sample_id)) == self._epochs.current:
            return
        self._epochs.enter(epoch)
        was, now = self._sizes[source], _length(self.by_source[source])
        if was != now and not self._job.sampler:
            raise JobError(
                f"set_epoch({epoch}) changed the dataset's length from {was} to {now}; every "
                "epoch must have the same length"
            )

    def _overlaps(self) -> Iterator[str]:
        for name, data in self.by_source.items():
            if name != TRAINING and (shared := overlap(self.by_source[TRAINING], data)):
                yield (
                    f"the training set and the evaluation set {name!r} overlap: {shared:,} of its "
                    f"{len(data):,} samples are trained on. Each set is built under a seed of its "
                    "own, so give the split one: random_split(..., "
                    "generator=torch.Generator().manual_seed(0))"
                )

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

    def _set_sizes(self) -> dict[str, int]:
        sets = {name: size for name, size in self._sizes.items() if name != TRAINING}
        for name, size in sets.items():
            if not size:
                flaw = "has no __len__" if size is None else "is empty"
                raise JobError(f"the evaluation set {name!r} {flaw}")
        return {name: size for name, size in sets.items() if size}
