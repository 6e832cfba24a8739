"""Loading many samples in one go, for as long as that gives what loading them one by one does.

That is a dataset's `__getitems__`, or its `__getitem__` on several threads. Which samples are
loaded together depends on timing, and each sample has its own seed. So a batched call that draws
from a generator, or whose samples depend on their neighbours, must not be used.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tenure.data.digest import digest
from tenure.data.entropy import entropy
from tenure.data.generators import fingerprint, global_generators
from tenure.data.seeded import SeededDataset
from tenure.data.wrappers import unsubset

_PROBATION = 256  # This many samples are all compared. After that, two of each batch are.
_THREADED_PROBATION = 8  # Each takes a whole wait, and none is given its neighbours.


def has_getitems(dataset: Any) -> bool:
    inner = unsubset(dataset)
    # A Hugging Face transform is given the batch, and may pad a sample too rarely for us to see.
    transformed = getattr(inner, "_format_type", None) == "custom"
    return callable(getattr(inner, "__getitems__", None)) and not transformed


def _randomness() -> list[object]:
    """It changes with any draw from a global generator, and when one is made without a seed."""
    return [entropy.draws, *map(fingerprint, global_generators())]


class BulkLoader:
    def __init__(self, source: SeededDataset, threads: int, warn: Callable[[str], None]) -> None:
        self.is_trusted = True
        self._source = source
        self._warn = warn
        self._pool = ThreadPoolExecutor(threads, "load") if threads > 1 else None
        self._probation = _THREADED_PROBATION if self._pool else _PROBATION
        self._agreed = self._batches = 0

    def load(
        self, indices: Sequence[int], alone: Callable[[int], Any], on_wait: Callable[[int], None]
    ) -> list[Any] | None:
        """None if they must be loaded one by one.

        `alone(n)` so loads the nth of them, and `on_wait(n)` hears that the nth is waited for.
        """
        if not self.is_trusted or len(indices) < 2:
            return None
        self._batches += 1
        proven, turn = self._agreed >= self._probation, self._batches % len(indices)
        compared = {turn, len(indices) - 1 - turn}
        if not proven:
            compared.update(range(min(len(indices), self._probation)))
        try:
            expected = {at: digest(alone(at)) for at in compared}
        except Exception:  # Loading them one by one will name the sample.
            return None
        before = _randomness()
        try:
            samples = self._together(indices, on_wait)
        except Exception:
            self.is_trusted = proven or self._pool is not None
            return None
        if self._source.has_drawn() or before != _randomness():
            self.is_trusted = proven and not self._pool
            if self._pool:
                self._warn(
                    "the dataset draws random numbers, so its samples cannot be loaded on several "
                    "threads, and are loaded one by one; move its random transforms to collate"
                )
            return None
        is_list = isinstance(samples, list) and len(samples) == len(indices)
        if is_list and all(digest(samples[at]) == wanted for at, wanted in expected.items()):
            self._agreed += len(expected)
            return samples
        self.is_trusted = False
        if self._pool:
            self._warn(
                "the dataset gives other samples on several threads than on one, so earlier "
                "samples may have been wrong; they are loaded one by one from now on"
            )
        elif proven:
            self._warn(
                "the dataset's __getitems__ has stopped agreeing with its __getitem__, so earlier "
                "samples may have depended on those loaded with them; it is not used any more"
            )
        return None

    def _together(self, indices: Sequence[int], on_wait: Callable[[int], None]) -> list[Any]:
        dataset = self._source.dataset
        if self._pool is None:
            on_wait(0)
            return dataset.__getitems__(list(indices))  # type: ignore[no-any-return]
        futures = [self._pool.submit(dataset.__getitem__, index) for index in indices]
        for at, future in enumerate(futures):  # After an error too: no load may outlive the call.
            on_wait(at)
            future.exception()
        return [future.result() for future in futures]
