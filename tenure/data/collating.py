"""A job's `collate`, called so that the batch depends on the samples and one seed alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tenure.data.generators import get_state, global_generators
from tenure.data.seeded import OwnGenerators
from tenure.data.seeds import seed_generators
from tenure.job.declaration import Evaluation, Job


class Collated(NamedTuple):
    batch: Any
    descriptors: torch.Tensor | None
    """Of the augmentation that is deferred to the device."""
    states: list[Any] | None = None
    """Of the global generators afterwards, if `prepare` is to go on drawing from them."""


def is_deferred(spec: Job | Evaluation) -> bool:
    return spec.augment is not None and spec.augment.deferred_field is not None


def collated(spec: Job | Evaluation, samples: list[Any]) -> Collated:
    collate: Any = spec.collate
    if not is_deferred(spec):
        return Collated(collate(samples), None)
    descriptors = torch.stack([pair[1] for pair in samples])
    return Collated(collate([pair[0] for pair in samples]), descriptors)


class Collating:
    """For collators. Any of them may get any batch, so `collate`'s own generators are seeded."""

    def __init__(self, spec: Job | Evaluation) -> None:
        self._spec = spec
        self._own = OwnGenerators(spec.collate, {})

    def run(self, read: Callable[[], list[Any]], seed: int) -> Collated:
        while True:
            samples = read()  # Afresh, since `collate` may change them.
            seed_generators(seed)
            self._own.seed(seed)
            result = collated(self._spec, samples)
            if self._own.were_seeded():
                break
        if self._spec.prepare is None:
            return result
        return result._replace(states=list(map(get_state, global_generators())))
