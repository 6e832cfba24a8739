"""The interface through which a worker reads one of a job's datasets.

    Source
    ├─ MapSource             has indices, so any sample can be loaded at any time
    │  ├─ IndexedSource      a sample ID stands for one index
    │  └─ BatchedSource      a sample ID stands for one list of a batch sampler
    └─ StreamedSource        is read in order, in lanes

A job has one source for its training data, whose name is `TRAINING`, and one for each evaluation
set, under that set's name. Messages carry that name in a field called `source`.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

from tenure.data.bulk import BulkLoader, has_getitems
from tenure.data.seeded import EpochSetter, SeededDataset
from tenure.job.cursor import Cursor
from tenure.job.declaration import Job
from tenure.job.errors import JobError
from tenure.job.kinds import SourceKind
from tenure.job.plugins import GroupedFactory

Loader = TypeVar("Loader", bound=BulkLoader)
Fetch = Callable[[int, int, int], Any]
"""Loads a sample, given its ID, its dataset index and its seed."""


class Source(abc.ABC):
    """One dataset of a job, together with the order in which the run reads it.

    The order depends on the run's seed, so `arrange` must be called before anything is read.
    """

    kind: ClassVar[SourceKind]

    def __init__(self, job: Job, name: str) -> None:
        self.name = name
        self.size: int | None = None
        """The dataset's `len`, unless it has none or is a stream."""
        self.epoch_length: int | None = None
        """How many samples a training epoch has, if all have the same number."""
        self.order = ""
        """Text that tells this order from another. It is empty if `shuffle` alone decides."""
        self.is_endless = False
        """Whether its sampler or batch sampler never comes to an epoch's end."""
        self.most_epoch_steps: int | None = None
        """How many steps to cut an epoch to. A stream's is never cut."""
        self.is_cut = False
        self._job = job
        self._seed = 0

    @abc.abstractmethod
    def arrange(self, seed: int) -> None:
        """Makes the order that this seed gives, and forgets all that came of an earlier seed."""

    def begin_at(self, cursor: Cursor) -> None:  # noqa: B027 (most sources need no notice)
        """Gives notice that no training step before this cursor will be asked for."""


class MapSource(Source):
    """A source over a map-style dataset. It loads by index, and a subclass picks the indices."""

    def __init__(
        self,
        job: Job,
        name: str,
        seeded: SeededDataset,
        epochs: EpochSetter,
        warn: Callable[[str], None],
    ) -> None:
        """All sources share `epochs`, as two may be subsets of one dataset with `set_epoch`."""
        super().__init__(job, name)
        self.dataset = seeded.dataset
        self.size = _length(self.dataset)
        self._seeded = seeded
        self._epochs = epochs
        self._follows_epochs = epochs.reaches(self.dataset)
        self._augmentation = job._spec_of(name).augment
        self._bulk: BulkLoader | None = None
        if (job.threads > 1 or has_getitems(self.dataset)) and self._augmentation is None:
            self._bulk = BulkLoader(seeded, job.threads, warn)

    @abc.abstractmethod
    def epoch_of(self, sample_id: int) -> int:
        """Returns the epoch that a sample ID belongs to. An evaluation set has only epoch 0."""

    @abc.abstractmethod
    def indices_of(self, ids: range) -> list[tuple[int, int]]:
        """Returns a pair of ID and dataset index for each sample that these IDs stand for."""

    def fetcher(self) -> Fetch:
        """Returns the function that loads one sample. Its caller seeds the global generators."""
        load, augmentation = self._seeded.load, self._augmentation
        follows_epochs, dataset = self._follows_epochs, self.dataset
        if self._seeded.is_plain and augmentation is None and not follows_epochs:
            return lambda sample_id, index, seed: dataset[index]

        def fetch(sample_id: int, index: int, seed: int) -> Any:
            if follows_epochs:
                self._enter_epoch(self.epoch_of(sample_id))
            if augmentation is None:
                return load(index, seed)
            return augmentation.in_worker(load(index, seed), seed)

        return fetch

    def offer_bulk_loader(self, make: Callable[[SeededDataset], Loader]) -> Loader | None:
        """Takes on a bulk loader, unless it has one or a load needs more than an index."""
        if self._bulk or not self.needs_only_an_index:
            return None
        self._bulk = loader = make(self._seeded)
        return loader

    @property
    def needs_only_an_index(self) -> bool:
        """Whether a load comes down to indexing the dataset, with no epoch and no augmentation."""
        is_grouped = isinstance(self._job.data, GroupedFactory)
        return self._augmentation is None and not (self._follows_epochs or is_grouped)

    @property
    def loads_in_bulk(self) -> bool:
        """Whether `load_in_bulk` is still worth trying."""
        return self._bulk is not None and self._bulk.is_trusted

    def load_in_bulk(
        self,
        ids: Sequence[int],
        indices: Sequence[int],
        alone: Callable[[int], Any],
        on_wait: Callable[[int], None],
    ) -> Sequence[Any] | None:
        """Loads these samples in one call, or returns None if they must be loaded one by one.

        `alone(n)` must load the nth of them by itself, for comparison. `on_wait(n)` is called when
        the wait for the nth begins.
        """
        if self._bulk is None:
            return None
        if self._follows_epochs and self.epoch_of(ids[0]) != self.epoch_of(ids[-1]):
            return None
        return self._bulk.load(indices, alone, on_wait)

    def _cut(self, ids: int) -> int:
        """Returns how many of an epoch's sample IDs are used.

        An epoch whose end the job would never reach stays whole.
        """
        job, per_step = self._job, self._job._ids_per_step
        is_reached = job.steps is None or job.steps * per_step > ids
        if self.most_epoch_steps and is_reached and ids > self.most_epoch_steps * per_step:
            self.is_cut = True
            return self.most_epoch_steps * per_step
        return ids

    def _enter_epoch(self, epoch: int) -> None:
        if epoch == self._epochs.current:
            return
        self._epochs.enter(epoch)
        size = _length(self.dataset)
        if size != self.size and not (self._job.sampler or self._job.batch_sampler):
            raise JobError(
                f"set_epoch({epoch}) changed the dataset's length from {self.size} to {size}; "
                "every epoch must have the same length"
            )


def _length(dataset: Any) -> int | None:
    return len(dataset) if hasattr(type(dataset), "__len__") else None
