"""Looks through torch's `Subset` and `ConcatDataset`, and finds splits that overlap."""

import bisect
import os
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from tenure.data.digest import digest

_COMPARED_ROWS = 16


def members(dataset: Any) -> list[Any]:
    """Returns the datasets that a `Subset` or a `ConcatDataset` wraps. Any other has none."""
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    return list(dataset.datasets) if isinstance(dataset, ConcatDataset) else []


def member_at(dataset: Any, index: int) -> Any:
    """Returns the innermost dataset that makes the sample at this index.

    It stops at a subclass of either wrapper, which may map its indices in any way.
    """
    while type(dataset) in (Subset, ConcatDataset):
        if type(dataset) is Subset:
            dataset, index = dataset.dataset, int(dataset.indices[index])
        else:
            ends = dataset.cumulative_sizes
            at = bisect.bisect_right(ends, index := index % ends[-1])
            dataset, index = dataset.datasets[at], index - (ends[at - 1] if at else 0)
    return dataset


def unsubset(dataset: Any) -> Any:
    """Returns the dataset within any number of plain `Subset`s."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return dataset


def with_epochs(dataset: Any) -> Iterator[Any]:
    """Yields the outermost datasets within this one that have `set_epoch`."""
    if callable(getattr(dataset, "set_epoch", None)):
        yield dataset
    else:
        for member in members(dataset):
            yield from with_epochs(member)


def overlap(trained: Any, held: Any) -> int:
    """Returns how many samples of `held` are in `trained`, if both are subsets of equal parents."""
    if not (isinstance(trained, Subset) and isinstance(held, Subset)):
        return 0
    (one, ours), (other, theirs) = _resolved(trained), _resolved(held)
    if one is not other and not _are_equal(one, other):
        return 0
    return int(np.isin(theirs, ours).sum())


def _resolved(subset: Any) -> tuple[Any, Any]:
    """Returns the dataset within nested subsets, and the outermost subset's indices in it."""
    indices = np.asarray(subset.indices, np.int64)
    while isinstance(subset := subset.dataset, Subset):
        indices = np.asarray(subset.indices, np.int64)[indices]
    return subset, indices


def _are_equal(one: Any, other: Any) -> bool:
    """Guesses whether two datasets have the same samples, without loading any.

    It compares the tables that they hold with a row for each sample, or else their paths. Their
    transforms may differ.
    """
    if type(one) is not type(other) or not isinstance(one, Sized) or len(one) != len(other):
        return False
    tables = [list(_tables(parent, len(one), 3)) for parent in (one, other)]
    if any(tables):
        return tables[0] == tables[1]
    held = (getattr(parent, "__dict__", {}).values() for parent in (one, other))
    first, second = ([v for v in values if isinstance(v, str | os.PathLike)] for values in held)
    return first == second


def _tables(value: Any, length: int, depth: int) -> Iterator[str]:
    """Yields a digest of some rows of each table of this length within the value."""
    is_table = isinstance(value, list | tuple | range) or bool(getattr(value, "shape", ()))
    if is_table and len(value) == length and not hasattr(value, "__getitems__"):
        rows = getattr(value, "iloc", value)
        yield digest([rows[at] for at in range(0, length, max(length // _COMPARED_ROWS, 1))])
    elif depth and isinstance(value, list | tuple):
        for item in value[:_COMPARED_ROWS]:
            yield from _tables(item, length, depth - 1)
    elif depth and not callable(value):
        for item in getattr(value, "__dict__", {}).values():
            yield from _tables(item, length, depth - 1)
