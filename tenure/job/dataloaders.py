"""Reads a torch `DataLoader` as the arguments of a job, and tells datasets from streams.

Tenure never iterates a loader. Its own workers load the dataset, as the loader's settings say. This
module does not import torch, so it knows torch's classes by their names.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from tenure.job.notice import Notice


def is_a(value: object, name: str) -> bool:
    """Returns whether the value's class, or one of its bases, has this name."""
    return any(kind.__name__ == name for kind in type(value).__mro__)


def is_loader(data: object) -> bool:
    return is_a(data, "DataLoader")


def is_indexed(data: object) -> bool:
    """Returns whether `data` can be asked for a sample by its index."""
    return hasattr(type(data), "__getitem__") or hasattr(type(data), "__getitems__")


def is_stream(data: object) -> bool:
    """Returns whether `data` can only be read in order.

    The `IterableDataset` classes of torch and of Hugging Face are streams, although both have a
    `__getitem__`.
    """
    is_iterable = hasattr(type(data), "__iter__") and not isinstance(data, set | frozenset)
    return is_a(data, "IterableDataset") or (is_iterable and not is_indexed(data))


@attrs.frozen
class LoaderExtras:
    """What a `DataLoader` says that no argument of a job does. Data without a loader has none."""

    worker_init: Callable[[int], None] | None = None
    workers: int | None = None
    """The loader's `num_workers`, or None if the data came in no loader."""
    unhonoured: tuple[Notice, ...] = ()
    """A notice for each setting that has no effect here, and that some datasets rely on."""
    unfaithful: tuple[str, ...] = ()
    """Each reason why the loop would not get the data that the loader gives, with its cure."""


@attrs.frozen
class LoaderSettings:
    """A `DataLoader`'s settings, under the names that `Job` has for them."""

    dataset: Any
    batch_size: int | None
    """None if the loader takes whole batches from its dataset or from its batch sampler."""
    sampler: "_LoaderSampler | None"
    batch_sampler: "_LoaderSampler | None"
    shuffle: bool
    drop_last: bool
    collate: Callable[[list[Any]], Any] | None
    workers: int | None
    extras: LoaderExtras


@attrs.frozen(slots=False, eq=False)
class _LoaderSampler:
    """Makes a torch sampler into a job's, which is called with the epoch and returns indices.

    Seeds are derived from the path to a generator within it, so its field must keep its name.
    """

    sampler: Any

    def __call__(self, epoch: int, dataset: Any) -> Any:
        for each in (self.sampler, getattr(self.sampler, "sampler", None)):
            if callable(set_epoch := getattr(each, "set_epoch", None)):
                set_epoch(epoch)
        return self.sampler


@attrs.frozen(slots=False, eq=False)
class _WholeBatchCollate:
    """The collate function for a loader with `batch_size=None`, whose every sample is a batch."""

    convert: Callable[[Any], Any]

    def __call__(self, samples: list[Any]) -> Any:
        (batch,) = samples
        return self.convert(batch)


def unpack_loader(loader: Any) -> LoaderSettings:
    """Returns a loader's settings.

    Torch's plain samplers become `shuffle` and `batch_size`. Any other sampler is kept, and run.
    """
    batches, sampler, drop_last = loader.batch_sampler, loader.sampler, loader.drop_last
    batch_size, collate = loader.batch_size, loader.collate_fn
    if batches is None:
        collate = _WholeBatchCollate(collate)
    elif _is_torchs(collate, "default_collate"):
        collate = None
    if _is_torchs(type(batches), "BatchSampler"):
        sampler, batch_size, drop_last = batches.sampler, batches.batch_size, batches.drop_last
        batches = None
    shuffle = _is_plain_shuffle(sampler, loader.dataset)
    is_plain = shuffle or is_stream(loader.dataset) or _is_in_order(sampler, loader.dataset)
    extras = LoaderExtras(
        worker_init=loader.worker_init_fn,
        workers=loader.num_workers,
        unhonoured=tuple(_ignored_settings(loader)),
        unfaithful=tuple(_flaws(loader)),
    )
    return LoaderSettings(
        dataset=loader.dataset,
        batch_size=batch_size,
        sampler=None if is_plain else _LoaderSampler(_undistributed(sampler)),
        batch_sampler=None if batches is None else _LoaderSampler(_undistributed(batches)),
        shuffle=shuffle,
        drop_last=drop_last,
        collate=collate,
        workers=loader.num_workers or None,
        extras=extras,
    )


def _is_torchs(thing: Any, name: str) -> bool:
    """Returns whether a class or a function is torch's own of that name, and not an override."""
    module = getattr(thing, "__module__", None) or ""
    return getattr(thing, "__name__", "") == name and module.startswith(("torch.", "torchdata."))


def _is_in_order(sampler: Any, dataset: Any) -> bool:
    return _is_torchs(type(sampler), "SequentialSampler") and _spans(sampler, dataset)


def _is_plain_shuffle(sampler: Any, dataset: Any) -> bool:
    if not _is_torchs(type(sampler), "RandomSampler"):
        return False
    return _spans(sampler, dataset) and not (sampler.replacement or sampler.generator)


def _spans(sampler: Any, dataset: Any) -> bool:
    """Returns whether a sampler covers exactly this dataset."""
    return sampler.data_source is dataset and len(sampler) == len(dataset)


def _undistributed(sampler: Any) -> Any:
    """Returns a sampler for a world of one rank, since Tenure deals the samples out itself."""
    if is_a(inner := getattr(sampler, "sampler", None), "DistributedSampler"):
        sampler = copy.copy(sampler)
        sampler.sampler = _undistributed(inner)
    if is_a(sampler, "DistributedSampler"):
        sampler = copy.copy(sampler)
        sampler.num_replicas, sampler.rank = 1, 0
        sampler.num_samples = sampler.total_size = len(sampler.dataset)
    return sampler


def _ignored_settings(loader: Any) -> Iterator[Notice]:
    """Settings such as `prefetch_factor` have no effect either, but cannot change the samples."""
    stream = loader.dataset
    if loader.persistent_workers and is_stream(stream) and not hasattr(stream, "set_epoch"):
        yield Notice(
            "the DataLoader's persistent_workers is not used: each epoch reads a fresh copy of the "
            "dataset. If that counts its own epochs, give it a set_epoch method, which Tenure calls"
        )


def _flaws(loader: Any) -> Iterator[str]:
    for name in ("__iter__", "_get_iterator"):
        if hasattr(loader, name) and not _is_torchs(getattr(type(loader), name), name):
            yield (
                f"{type(loader).__name__} has its own {name}, which Tenure's workers would "
                "never call; give a plain DataLoader, and move that work into the dataset, the "
                "collate function or Job's prepare"
            )
    batches = loader.batch_sampler
    for each in (batches, getattr(batches, "sampler", loader.sampler)):
        if getattr(each, "num_replicas", 1) > 1 and not is_a(each, "DistributedSampler"):
            yield (
                f"its {type(each).__name__} gives only one rank's part of the data; make it with "
                "num_replicas=1, since Tenure deals the samples out to the ranks"
            )
