"""Builds all of a job's datasets, and chooses the `Source` through which each is read.

This is the one place that decides what kind of data a job has. It cannot be decided from the job
alone, since the job may name a function that builds the dataset. The other processes learn the
answer from `Datasets.lengths`.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from tenure.data.batched import BatchedSource
from tenure.data.building import BuiltDatasets
from tenure.data.entropy import install
from tenure.data.indexed import IndexedSource
from tenure.data.lane import as_worker
from tenure.data.lengths import Lengths
from tenure.data.seeded import EpochSetter, FirstStates, SeededDataset
from tenure.data.source import Source
from tenure.data.streamed import StreamedSource
from tenure.data.wrappers import overlap
from tenure.job.cursor import Cursor
from tenure.job.dataloaders import is_stream
from tenure.job.declaration import Job
from tenure.job.errors import JobError
from tenure.job.notice import Notice
from tenure.job.plugins import GroupedFactory
from tenure.job.schedule import TRAINING


class Revises(Protocol):
    """Makes the changes to one worker's data that the loop has made to its own."""

    def revise_job(self) -> None: ...

    def revised(self, dataset: Any) -> Any: ...


class Datasets:
    """One worker's copy of a job's training data and evaluation sets.

    Making it runs the user's code: the functions that build the datasets, a `DataLoader`'s
    `worker_init_fn`, and the first epoch of a sampler. It raises `JobError` for data that cannot
    be used. `warn` is called later, if loading shows something that the user should know.
    """

    def __init__(
        self,
        job: Job,
        warn: Callable[[str], None] = lambda text: None,
        reviser: Revises | None = None,
        most_epoch_steps: int | None = None,
    ) -> None:
        self.job = job
        install()
        built = BuiltDatasets(job)
        seeds = built.seeds()
        if reviser:
            built.revise(reviser.revised)
            reviser.revise_job()
        self._map_style = {
            name: data for name, data in built.datasets.items() if not is_stream(data)
        }
        self.sources = self._choose_sources(built, warn)
        """The source of each dataset, by name."""
        self.training = self.sources[TRAINING]
        self.training.most_epoch_steps = most_epoch_steps
        # The order's digest must be the same at every start, so it is taken under the build seed.
        # The training seed is not known before the run's first set-up has ended.
        self._arrange(job._build_seed)
        self.lengths = self._measure(seeds)
        self.begin_at(Cursor())

    def begin_at(self, cursor: Cursor) -> None:
        """Gets ready to load the steps from this cursor on, under the job's present seed."""
        if self._seed != self.job._training_seed:
            self._arrange(self.job._training_seed)
        self.training.begin_at(cursor)

    def _choose_sources(
        self, built: BuiltDatasets, warn: Callable[[str], None]
    ) -> dict[str, Source]:
        job = self.job
        # The streams come first, so that they note their generators' states before any
        # `worker_init_fn` can draw from them.
        sources: dict[str, Source] = {
            name: StreamedSource(job, name, data, functools.partial(built.again, name))
            for name, data in built.datasets.items()
            if name not in self._map_style
        }
        _check_settings(job, is_streamed=TRAINING in sources)
        self._initialise_workers()
        self._epochs = EpochSetter(self._map_style.get(TRAINING))
        first_states: FirstStates = {}
        for name, data in self._map_style.items():
            kind = BatchedSource if name == TRAINING and job.batch_sampler else IndexedSource
            sources[name] = kind(job, name, SeededDataset(data, first_states), self._epochs, warn)
        return {name: sources[name] for name in built.datasets}

    def _initialise_workers(self) -> None:
        """Calls `worker_init_fn` as worker 0 of 1, so that no sample depends on who loads it."""
        for name, dataset in self._map_style.items():
            if worker_init := self.job._spec_of(name)._loader.worker_init:
                with as_worker(0, 1, self.job._build_seed, dataset):
                    worker_init(0)

    def _arrange(self, seed: int) -> None:
        self._seed = seed
        self._epochs.reseed(seed)
        for source in self.sources.values():
            source.arrange(seed)

    def _measure(self, seeds: str) -> Lengths:
        training = self.training
        return Lengths(
            kind=training.kind,
            dataset=training.size,
            epoch=training.epoch_length,
            order=training.order,
            is_endless=training.is_endless,
            is_cut=training.is_cut,
            sets=self._set_sizes(),
            groups=training.groups if isinstance(training, IndexedSource) else {},
            lanes={
                name: source.lanes
                for name, source in self.sources.items()
                if isinstance(source, StreamedSource)
            },
            warnings=tuple(self._overlap_warnings()),
            seeds=seeds,
        )

    def _set_sizes(self) -> dict[str, int | None]:
        sizes = {name: source.size for name, source in self.sources.items() if name != TRAINING}
        for name, size in sizes.items():
            if not size and name in self._map_style:
                flaw = "has no __len__" if size is None else "is empty"
                raise JobError(f"the evaluation set {name!r} {flaw}")
        return sizes

    def _overlap_warnings(self) -> Iterator[str]:
        for name, data in self._map_style.items():
            if name != TRAINING and (shared := overlap(self._map_style.get(TRAINING), data)):
                text = (
                    f"the training set and the evaluation set {name!r} overlap: {shared:,} of its "
                    f"{len(data):,} samples are trained on. Unless that is meant, take both from "
                    "one split with a seed: random_split(..., "
                    "generator=torch.Generator().manual_seed(0))"
                )
                # A set that lies wholly within the training set is most likely meant to.
                yield Notice(text) if shared == len(data) else text


def _check_settings(job: Job, is_streamed: bool) -> None:
    """Refuses the job's settings that do not go with the training data that it has built."""
    is_grouped = isinstance(job.data, GroupedFactory)
    if is_streamed and (job.sampler or job.batch_sampler):
        raise JobError(
            "a stream has no indices, so it takes no sampler and no batch_sampler; leave that "
            "out, and have the stream order its own items"
        )
    if job.lanes and not is_streamed:
        raise JobError("Job's lanes is for streams, and its data has __getitem__; leave lanes out")
    if job.threads > 1 and (job.augment or is_grouped):
        raise JobError("Job's threads cannot be used with augment or with tenure.Streams")
    if job.batch_sampler and is_grouped:
        raise JobError("tenure.Streams orders its own samples, so it takes no batch_sampler")
