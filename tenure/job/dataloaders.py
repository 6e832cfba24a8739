"""Reads a torch `DataLoader` as the arguments of a job. It does not import torch."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import attrs


def is_a(value: object, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(value).__mro__)


def is_loader(data: object) -> bool:
    return is_a(data, "DataLoader")


def is_indexed(data: object) -> bool:
    return hasattr(type(data), "__getitem__") or hasattr(type(data), "__getitems__")


def is_stream(data: object) -> bool:
    """Torch's and Hugging Face's `IterableDataset` both have a `__getitem__` too."""
    is_iterable = hasattr(type(data), "__iter__") and not isinstance(data, set | frozenset)
    return is_a(data, "IterableDataset") or (is_iterable and not is_indexed(data))


@attrs.frozen
class LoaderExtras:
    """What a loader does that no argument of a job says."""

    worker_init: Callable[[int], None] | None = None
    workers: int | None = None
    """Its `num_workers`. None if the data came in no loader."""
    unhonoured: tuple[str, ...] = ()
    """Settings that have no effect here, which does not change what is trained on."""
    unfaithful: tuple[str, ...] = ()
    """Why the loop would not get the data that this loader gives, each with its cure."""


@attrs.frozen
class LoaderSettings:
    dataset: Any
    batch_size: int | None
    """None if it takes whole batches from its dataset or its batch sampler."""
    sampler: "_LoaderSampler | None"
    batch_sampler: "_LoaderSampler | None"
    shuffle: bool
    drop_last: bool
    collate: Callable[[list[Any]], Any] | None
    workers: int | None
    extras: LoaderExtras


@attrs.frozen(slots=False, eq=False)
class _LoaderSampler:
    """A torch sampler as a job's: it is told the epoch, and gives all ranks' indices."""

    sampler: Any

    def __call__(self, epoch: int, dataset: Any) -> Any:
        for each in (self.sampler, getattr(self.sampler, "sampler", None)):
            if callable(set_epoch := getattr(each, "set_epoch", None)):
                set_epoch(epoch)
        return self.sampler


@attrs.frozen(slots=False, eq=False)
class _WholeBatchCollate:
    convert: Callable[[Any], Any]

    def __call__(self, samples: list[Any]) -> Any:
        (batch,) = samples
        return self.convert(batch)


def unpack_loader(loader: Any) -> LoaderSettings:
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
        loader.worker_init_fn, loader.num_workers, (*_unhonoured(loader),), (*_unfaithful(loader),)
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
    module = getattr(thing, "__module__", None) or ""
    return getattr(thing, "__name__", "") == name and module.startswith(("torch.", "torchdata."))


def _is_in_order(sampler: Any, dataset: Any) -> bool:
    return _is_torchs(type(sampler), "SequentialSampler") and _spans(sampler, dataset)


def _is_plain_shuffle(sampler: Any, dataset: Any) -> bool:
    if not _is_torchs(type(sampler), "RandomSampler"):
        return False
    return _spans(sampler, dataset) and not (sampler.replacement or sampler.generator)


def _spans(sampler: Any, dataset: Any) -> bool:
    return sampler.data_source is dataset and len(sampler) == len(dataset)


def _undistributed(sampler: Any) -> Any:
    """A copy that serves a world of one rank, since Tenure deals the samples out."""
    if is_a(inner := getattr(sampler, "sampler", None), "DistributedSampler"):
        sampler = copy.copy(sampler)
        sampler.sampler = _undistributed(inner)
    if is_a(sampler, "DistributedSampler"):
        sampler = copy.copy(sampler)
        sampler.num_replicas, sampler.rank = 1, 0
        sampler.num_samples = sampler.total_size = len(sampler.dataset)
    return sampler


def _unhonoured(loader: Any) -> Iterator[str]:
    if loader.timeout:
        yield "timeout is not used; Policy(sample_timeout=...) limits each sample"
    if loader.prefetch_factor not in (None, 2):
        yield "prefetch_factor is not used; Job's slots decide how far the workers load ahead"
    if loader.multiprocessing_context is not None:
        yield "multiprocessing_context is not used; workers fork from a process with no CUDA"
    if not getattr(loader, "in_order", True):
        yield "in_order=False is not used, since it would make the samples depend on timing"
    if loader.persistent_workers and is_stream(loader.dataset):
        yield "persistent_workers is not used; each epoch reads a fresh copy, after set_epoch"


def _unfaithful(loader: Any) -> Iterator[str]:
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
