"""Loads many samples in one call, for as long as that gives what loading them one by one does.

The call is a dataset's `__getitems__`, or its `__getitem__` on several threads. Which samples are
loaded together depends on timing, and each sample has its own seed. So a call that draws from a
generator, or whose samples depend on their neighbours, would make the run unrepeatable. That cannot
be known in advance, so every call is checked against some samples that are loaded alone.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tenure.data.digest import digest
from tenure.data.entropy import entropy
from tenure.data.generators import fingerprint, global_generators
from tenure.data.load_threads import LoadThreads
from tenure.data.rows import Rows, load_together
from tenure.data.seeded import SeededDataset
from tenure.data.wrappers import unsubset
from tenure.job.notice import Notice

_CHECKED_SAMPLES = 256  # The first so many are all compared. After that, two of each call are.
_CHECKED_THREADED_SAMPLES = 8  # Each takes a whole wait, and a thread sees no other sample.


def has_getitems(dataset: Any) -> bool:
    """Returns whether the dataset has a `__getitems__` that is worth trying."""
    inner = unsubset(dataset)
    # A Hugging Face transform is given the batch, and may pad a sample too rarely for us to see.
    transformed = getattr(inner, "_format_type", None) == "custom"
    return callable(getattr(inner, "__getitems__", None)) and not transformed


def randomness() -> list[object]:
    """Returns a value that changes when a global generator draws, or one is made unseeded."""
    return [entropy.draws, *map(fingerprint, global_generators())]


class BulkLoader:
    """Loads one dataset's samples in bulk, and stops doing so when the checks fail."""

    def __init__(self, seeded: SeededDataset, threads: int, warn: Callable[[str], None]) -> None:
        self.is_trusted = True
        """False, for good, once loading in bulk has been seen to differ."""
        self._seeded = seeded
        self._warn = warn
        self._threads = threads
        self._pool = LoadThreads() if threads > 1 else None
        self._to_check = _CHECKED_THREADED_SAMPLES if self._pool else _CHECKED_SAMPLES
        self._agreed = self._calls = 0

    def load(
        self, indices: Sequence[int], alone: Callable[[int], Any], on_wait: Callable[[int], None]
    ) -> Sequence[Any] | None:
        """Returns the samples at these indices, or None if they must be loaded one by one.

        `alone(n)` must load the nth of them by itself. `on_wait(n)` is called when the wait for the
        nth begins.
        """
        if not self.is_trusted or len(indices) < 2:
            return None
        self._calls += 1
        is_proven = self._agreed >= self._to_check
        turn = self._calls % len(indices)
        compared = {turn, len(indices) - 1 - turn}
        if not is_proven:
            compared.update(range(min(len(indices), self._to_check)))
        try:
            expected = {at: digest(alone(at)) for at in compared}
        except Exception:  # Loading them one by one will name the sample.
            return None
        before = randomness()
        try:
            samples = self._load_all(indices, on_wait)
        except Exception:
            # A `__getitems__` that has never worked is given up. Otherwise a sample is to blame.
            self.is_trusted = is_proven or self._pool is not None
            return None
        if self._seeded.has_drawn() or before != randomness():
            # In a proven `__getitems__` draws are rare, so only this call's result is dropped.
            self.is_trusted = is_proven and not self._pool
            if self._pool:
                self._warn(
                    Notice(
                        "the dataset draws random numbers, so its samples cannot be loaded on "
                        "several threads, and are loaded one by one; to use the threads, move its "
                        "random transforms to collate"
                    )
                )
            return None
        is_list = isinstance(samples, list | Rows) and len(samples) == len(indices)
        if is_list and all(digest(samples[at]) == wanted for at, wanted in expected.items()):
            self._agreed += len(expected)
            return samples
        self._distrust(is_proven)
        return None

    def _distrust(self, is_proven: bool) -> None:
        self.is_trusted = False
        if self._pool:
            self._warn(
                "the dataset gives other samples on several threads than on one, so earlier "
                "samples may have been wrong; they are loaded one by one from now on. Make its "
                "__getitem__ thread-safe, or leave out Job's threads"
            )
        elif is_proven:
            self._warn(
                "the dataset's __getitems__ has stopped agreeing with its __getitem__, so earlier "
                "samples may have depended on those loaded with them; it is not used any more"
            )

    def _load_all(self, indices: Sequence[int], on_wait: Callable[[int], None]) -> Sequence[Any]:
        dataset = self._seeded.dataset
        if self._pool is None:
            on_wait(0)
            return load_together(dataset, indices)  # type: ignore[no-any-return]
        loads = self._pool.begin(dataset.__getitem__, indices, self._threads)
        loads.wait(on_wait)  # After an error too: no load may outlive the call.
        if loads.errors:
            raise loads.errors[min(loads.errors)]
        return loads.samples
