"""A job's datasets, and which index and seed each sample ID has."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from tenure.data.batching import Batching, is_batched
from tenure.data.building import Built, declared
from tenure.data.bundles import Bundles
from tenure.data.entropy import install
from tenure.data.iterables import LaneSource, workers_for
from tenure.data.lane import as_worker
from tenure.data.lengths import Lengths
from tenure.data.order import permute
from tenure.data.sampling import (
    Endless,
    EqualEpochs,
    Sampling,
    Unending,
    checked_indices,
    longest_epoch,
)
from tenure.data.seeds import derive, scramble
from tenure.data.source import Epochs, SampleSource
from tenure.data.wrappers import overlap, with_epochs
from tenure.job.cursor import Cursor, filled_before
from tenure.job.dataloaders import is_stream
from tenure.job.declaration import Job
from tenure.job.errors import JobError
from tenure.job.kinds import SourceKind
from tenure.job.plugins import GroupedFactory
from tenure.job.schedule import TRAINING

EMPTY = -1  # The index at a place that has no sample.
_BLOCK = 4096  # IDs are looked up this many at a time.

Fetch = Callable[[int, int, int], Any]
"""Makes a sample from its ID, its dataset index and its seed."""


def _length(dataset: Any) -> int | None:
    return len(dataset) if hasattr(type(dataset), "__len__") else None


def _stream(job: Job, built: Built, source: str) -> LaneSource:
    spec, stream = job._spec_of(source), built.datasets[source]
    again = functools.partial(built.again, source)
    workers = workers_for(spec, stream, job._conventions)
    return LaneSource(spec, declared(job, source), again, stream, workers)


class Datasets:
    """A worker's datasets. It says which index and seed a sample ID has, and loads that sample."""

    def __init__(self, job: Job, warn: Callable[[str], None] = lambda text: None) -> None:
        self.job = job
        install()
        built = Built(job)
        seeds = built.seeds()
        self.streams = {
            name: _stream(job, built, name)
            for name, data in built.datasets.items()
            if is_stream(data)
        }
        self.by_source = {n: data for n, data in built.datasets.items() if n not in self.streams}
        self._check_kinds()
        self._initialise_workers()
        self._sizes = {name: _length(self.by_source.get(name)) for name in built.datasets}
        origins: dict[int, tuple[Any, bytes]] = {}
        self._has_streams = isinstance(job.data, GroupedFactory)
        self._sources = {name: SampleSource(data, origins) for name, data in self.by_source.items()}
        self._batchings = {
            name: Batching(source, job.threads, warn)
            for name, source in self._sources.items()
            if (job.threads > 1 or is_batched(source.dataset))
            and job._spec_of(name).augment is None
        }
        # The order's digest must be the same at every start, also before the seeds are settled.
        order = self._arrange(job._build_seed)
        self._with_epochs = {
            name
            for name, data in self.by_source.items()
            if any(id(target) in self._epochs.targets for target in with_epochs(data))
        }
        groups = {}
        if self._has_streams:
            groups = {"+".join(names): n for names, n in self.by_source[TRAINING].groups.items()}
            order = f"{order} {'shuffled' if job.shuffle else 'sequential'} {groups}".strip()
        self.lengths = Lengths(
            dataset=self._sizes[TRAINING],
            epoch=self._epoch_length,
            order=order,
            sets=self._set_sizes(),
            groups=groups,
            warnings=tuple(self._overlaps()),
            lanes={name: stream.lanes for name, stream in self.streams.items()},
            seeds=seeds,
            is_endless=self.is_endless,
            kind=SourceKind.BATCHED
            if self.bundles
            else SourceKind.STREAMED
            if TRAINING in self.streams
            else SourceKind.INDEXED,
        )
        self.begin_at(Cursor())

    def begin_at(self, cursor: Cursor) -> None:
        """Gets ready to load the steps from here on, under the seed that the job has by now."""
        if self.seed != self.job._training_seed:
            self._arrange(self.job._training_seed)
        if self.bundles:
            self.bundles.begin_at(cursor)

    def _arrange(self, seed: int) -> str:
        """Makes all that depends on the seed. Returns what tells this order from another."""
        job, dataset, order = self.job, self.by_source.get(TRAINING), ""
        self.seed, self._epochs = seed, Epochs(dataset, seed)
        self._block = functools.lru_cache(maxsize=4)(self._look_up_block)
        self._epoch_length = size = self._sizes[TRAINING]
        self.bundles: Bundles | None = None
        self._endless: Endless | None = None
        for name, stream in self.streams.items():
            stream.reseed(derive(seed, "lane", name))
        if job.batch_sampler:
            self.bundles = Bundles(job, dataset, size, self._epochs, seed)
            self._epoch_length, order = None, self.bundles.order
        elif TRAINING in self.streams:
            order = f"a stream in {self.streams[TRAINING].lanes} lanes"
        elif job.sampler:
            read = EqualEpochs(size, longest_epoch(job, size))
            sampling = Sampling(job.sampler, dataset, self._epochs, seed, read)
            self._sampled = functools.lru_cache(maxsize=2)(sampling.indices)
            try:
                self._epoch_length = len(first := self._sampled(0))
            except Unending:
                self._endless, self._epoch_length = Endless(sampling, _BLOCK), None
                first = checked_indices("sampler", self._endless.block(0), size)
            order = hashlib.sha256(first.tobytes()).hexdigest()[:16]
        return order

    @property
    def is_endless(self) -> bool:
        """Whether the sampler or the batch sampler never comes to an epoch's end."""
        return bool(self._endless or (self.bundles and self.bundles.is_endless))

    def fetcher(self, source: str) -> Fetch:
        dataset, recipe = self.by_source[source], self.job._spec_of(source).augment
        if source == TRAINING and self._has_streams:
            period, seed = self._period(source) or 1, self.seed if self.job.shuffle else None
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
        self,
        source: str,
        ids: Sequence[int],
        indices: Sequence[int],
        alone: Callable[[int], Any],
        on_wait: Callable[[int], None],
    ) -> list[Any] | None:
        """These samples from one batched call, if that gives what `alone(n)` does for the nth."""
        if source not in self._batchings:
            return None
        if source in self._with_epochs and self._epoch(source, ids[0]) != self._epoch(
            source, ids[-1]
        ):
            return None
        return self._batchings[source].load(indices, alone, on_wait)

    def loads_together(self, source: str) -> bool:
        return source in self._batchings and self._batchings[source].is_trusted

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

    def _check_kinds(self) -> None:
        job = self.job
        if TRAINING in self.streams and (job.sampler or job.batch_sampler):
            raise JobError("a stream has no indices, so it takes no sampler and no batch_sampler")
        if job.lanes and TRAINING not in self.streams:
            raise JobError("Job's lanes is for streams, and its data has __getitem__")
        if job.threads > 1 and (job.augment or isinstance(job.data, GroupedFactory)):
            raise JobError("Job's threads cannot be used with augment or with tenure.Streams")
        if job.batch_sampler and isinstance(job.data, GroupedFactory):
            raise JobError("tenure.Streams orders its own samples, so it takes no batch_sampler")

    def _initialise_workers(self) -> None:
        """Every worker is shown as the only one, so that no sample depends on which it is."""
        for name, dataset in self.by_source.items():
            if worker_init := self.job._spec_of(name)._habits.worker_init:
                with as_worker(0, 1, self.job._build_seed, dataset):
                    worker_init(0)

    def _epoch(self, source: str, sample_id: int) -> int:
        """An evaluation set that shares the training set's parent always sees epoch 0."""
        if self.bundles and source == TRAINING:
            return self.bundles.epoch(sample_id)
        period = self._period(source)
        return sample_id // period if period else 0

    def _enter_epoch(self, source: str, sample_id: int) -> None:
        if (epoch := self._epoch(source, sample_id)) == self._epochs.current:
            return
        self._epochs.enter(epoch)
        was, now = self._sizes[source], _length(self.by_source[source])
        if was != now and not (self.job.sampler or self.bundles):
            raise JobError(
                f"set_epoch({epoch}) changed the dataset's length from {was} to {now}; every "
                "epoch must have the same length"
            )

    def _overlaps(self) -> Iterator[str]:
        for name, data in self.by_source.items():
            if name != TRAINING and (shared := overlap(self.by_source.get(TRAINING), data)):
                yield (
                    f"the training set and the evaluation set {name!r} overlap: {shared:,} of its "
                    f"{len(data):,} samples are trained on. Unless that is meant, take both from "
                    "one split with a seed: random_split(..., "
                    "generator=torch.Generator().manual_seed(0))"
                )

    def _period(self, source: str) -> int | None:
        """How many IDs an epoch has."""
        if source != TRAINING or self._epoch_length is None:
            return None
        length, places = self._epoch_length, self.job._places
        return length - length % (places if self.job.drop_last else -places)

    def _seeds(self, source: str, first: int, count: int) -> list[int]:
        ids = np.arange(first, first + count, dtype=np.uint64)
        seeds: list[int] = scramble(ids, derive(self.seed, "sample", source)).tolist()
        return seeds

    def _look_up_block(self, source: str, epoch: int, block: int) -> npt.NDArray[np.int64]:
        job, period, start = self.job, self._period(source), block * _BLOCK
        places = np.arange(start, min(start + _BLOCK, period or start + _BLOCK))
        length = self._epoch_length or 0
        is_empty = np.zeros(len(places), bool)
        if period and period > length:
            full = period - job._places
            short = places >= full
            spread: Any = functools.partial(filled_before, places=job._places, count=length - full)
            before = spread(places[short] - full)
            is_empty[short] = before == spread(places[short] - full + 1)
            places[short] = np.minimum(full + before, length - 1)
        indices = places.astype(np.uint64)
        if self._endless and source == TRAINING:
            indices = checked_indices("sampler", self._endless.block(block), self._sizes[source])
        elif period and job.sampler:
            indices = self._sampled(epoch)[indices]
        elif period and job.shuffle:
            indices = permute(indices, length, derive(self.seed, "order", epoch))
        return np.where(is_empty, EMPTY, indices.astype(np.int64))

    def _substitute(self, source: str, sample_id: int, depth: int) -> tuple[int, int]:
        seed = derive(self.seed, "substitute", source, sample_id, depth)
        period, size = self._period(source), self._sizes[source]
        if period:  # From the same epoch's samples, so that a sampler's choice is respected.
            other = sample_id - sample_id % period + derive(seed) % period
            while (index := next(self.look_up(source, other, 1))[0]) == EMPTY:
                other -= 1
            return index, seed
        if self._endless and source == TRAINING:
            other = sample_id - sample_id % _BLOCK + derive(seed) % _BLOCK
            return next(self.look_up(source, other, 1))[0], seed
        return derive(seed) % (size or sample_id + _BLOCK), seed

    def _set_sizes(self) -> dict[str, int | None]:
        sets = {name: size for name, size in self._sizes.items() if name != TRAINING}
        for name, size in sets.items():
            if not size and name not in self.streams:
                flaw = "has no __len__" if size is None else "is empty"
                raise JobError(f"the evaluation set {name!r} {flaw}")
        return sets
