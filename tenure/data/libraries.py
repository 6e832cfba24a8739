"""What Tenure knows of other libraries' streams. It imports none of them.

It leans on these private parts, and does without any that is missing:
- Hugging Face: the chain of `_ex_iterable`, `ex_iterable` and `ex_iterables`, and the class names
  `BufferShuffledExamplesIterable`, `SkipExamplesIterable` and `TakeExamplesIterable`.
- WebDataset: a pipeline stage's `f`, `args` and `kw`, and its `epoch`, `seed` and `deterministic`.
"""

import itertools
import random
from collections.abc import Iterator
from typing import Any

from tenure.data.seeds import derive
from tenure.job.dataloaders import is_a


def splits_into(dataset: Any) -> int | None:
    """Returns how many lanes the dataset says that it can feed, or None if it does not say."""
    if stages := list(_stages(dataset)):
        is_split = any(getattr(stage, "__name__", "") == "split_by_worker" for stage in stages)
        is_resampled = is_a(stages[0], "ResampledShards")
        # Each lane would make an epoch of the length that `with_epoch` has set.
        if getattr(dataset, "nsamples", -1) > 0 or not (is_split or is_resampled):
            return None
        return len(getattr(stages[0], "urls", ())) or None
    for name in ("num_shards", "n_shards"):
        if isinstance(shards := getattr(dataset, name, None), int) and shards > 0:
            return shards
    return None


def make_repeatable(dataset: Any, seed: int, epoch: int) -> None:
    """Seeds the stages of a WebDataset that would go by the process ID and the clock."""
    for number, stage in enumerate(_stages(dataset)):
        if getattr(getattr(stage, "f", None), "__name__", "") == "_shuffle":
            given = (*stage.args[2:4], stage.kw.get("rng"), stage.kw.get("seed"))
            if all(each is None for each in given):
                stage.kw = stage.kw | {"rng": random.Random(derive(seed, number))}
        elif is_a(stage, "detshuffle") or is_a(stage, "ResampledShards"):
            stage.epoch += epoch  # They count the times that they are read.
            if not getattr(stage, "deterministic", True):
                stage.deterministic, stage.seed = True, derive(seed, number) >> 33


def forgets_its_buffer(dataset: Any) -> bool:
    """Returns whether its state is known to be incomplete, in a way that may be slow to show."""
    return any(is_a(link, "BufferShuffledExamplesIterable") for link in _links(dataset))


def counts_its_items(dataset: Any) -> bool:
    """Returns whether it skips or takes a number of items, as a held-out split does."""
    kinds = "SkipExamplesIterable", "TakeExamplesIterable"
    is_sliced = any(getattr(stage, "f", None) is itertools.islice for stage in _stages(dataset))
    return is_sliced or any(is_a(link, kind) for link in _links(dataset) for kind in kinds)


def has_own_workers(dataset: Any) -> bool:
    """Returns whether it is a `WebLoader` with workers, which could not be seeded or resumed."""
    return any(is_a(stage, "DataLoader") and stage.num_workers for stage in _stages(dataset))


def _links(dataset: Any) -> Iterator[Any]:
    """Yields the operations that a Hugging Face stream is made of."""
    pending: list[Any] = [getattr(dataset, "_ex_iterable", None)]
    while pending:
        yield (link := pending.pop())
        pending += getattr(link, "ex_iterables", ())
        pending += [link.ex_iterable] if hasattr(link, "ex_iterable") else []


def _stages(dataset: Any) -> Iterator[Any]:
    """Yields the stages of a WebDataset pipeline. Any other dataset has none."""
    for stage in dataset.pipeline if is_a(dataset, "DataPipeline") else ():
        if is_a(stage, "DataPipeline"):
            yield from _stages(stage)
        else:
            yield stage
