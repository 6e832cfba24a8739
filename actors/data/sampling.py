"""A job's sampler, whose indices for an epoch are the same in every worker and after any restart.

A sampler may hold generators of its own. Each epoch then finds them as the epochs before it would
have left them, which is what one uninterrupted `DataLoader` gives. To get there after a restart,
the earlier epochs are drawn again.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

from ..errors import JobError
from .digest import digest
from .generators import find_generators, get_state, is_unseeded, preserved, reseed, set_state
from .seeds import Words, derive, seed_generators
from .source import Epochs

_REMEMBERED = 4

States = list[Any]


Drawn = TypeVar("Drawn")


class Sampling(Generic[Drawn]):
    def __init__(
        self,
        sampler: Callable[[int, Any], Any],
        dataset: Any,
        epochs: Epochs,
        seed: int,
        read: Callable[[int, Any], Drawn],
    ) -> None:
        """`read(epoch, given)` checks what the sampler has returned, and reads all of it."""
        self._sampler = sampler
        self._dataset = dataset
        self._epochs = epochs
        self._seed = seed
        self._read = read
        found = find_generators((sampler, dataset))
        self._generators = list(found.values())
        with preserved(self._generators):
            for path, generator in found.items():
                if is_unseeded(generator):
                    reseed(generator, derive(seed, "sampler", path))
            self._first: States = list(map(get_state, self._generators))
        self._starts: dict[int, States] = {}

    def indices(self, epoch: int) -> Drawn:
        known = max((at for at in self._starts if at <= epoch), default=0)
        states = self._starts.get(known, self._first)
        indices, after = self._draw(epoch, states)
        if known < epoch and digest(after) != digest(states) and self._draws_on(epoch, after):
            for earlier in range(known, epoch):
                _, states = self._draw(earlier, states)
            indices, after = self._draw(epoch, states)
        elif known < epoch:
            return indices
        self._starts[epoch + 1] = after
        if len(self._starts) > _REMEMBERED:
            del self._starts[next(iter(self._starts))]
        return indices

    def _draws_on(self, epoch: int, after: States) -> bool:
        """False for a sampler that seeds its generators, and so ends alike from any state."""
        return digest(self._draw(epoch, after)[1]) != digest(after)

    def _draw(self, epoch: int, states: States) -> tuple[Drawn, States]:
        self._epochs.enter(epoch)
        self._epochs.current = None  # The sampler may set another.
        with preserved(self._generators):
            for generator, state in zip(self._generators, states, strict=True):
                set_state(generator, state)
            seed_generators(derive(self._seed, "sampler", epoch))
            indices = self._read(epoch, self._sampler(epoch, self._dataset))
            return indices, list(map(get_state, self._generators))


class EqualEpochs:
    """Reads a sampler's indices."""

    def __init__(self, size: int | None) -> None:
        self._size = size
        self._length: int | None = None

    def __call__(self, epoch: int, given: Any) -> Words:
        if given is None or isinstance(given, int):
            raise JobError(f"the sampler must return an epoch's indices, not {given!r}")
        given = given if hasattr(given, "__array__") else list(given)
        if len(given) and np.ndim(given[0]):
            raise JobError(
                "the sampler must return whole numbers, but it returns lists of them; give it as "
                "Job's batch_sampler, in place of sampler and batch_size"
            )
        if self._length not in (None, len(given)):
            raise JobError(
                f"the sampler gave {len(given)} indices for epoch {epoch}, but "
                f"{self._length} for epoch 0; every epoch must have the same length"
            )
        self._length = len(given)
        return checked_indices("sampler", given, self._size)


def checked_indices(name: str, given: Any, size: int | None) -> Words:
    indices = np.asarray(given)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise JobError(f"the {name} must return whole numbers, not {indices[:3].tolist()}")
    outside = indices[(indices < 0) | (indices >= (np.inf if size is None else size))]
    if outside.size:
        raise JobError(f"the {name} gave index {outside[0]} for a dataset of {size} samples")
    return indices.astype(np.uint64)
