"""A dataset's `__getitems__`, used for as long as it gives the samples that `__getitem__` does.

Which samples are loaded together depends on timing, and each sample has its own seed. So a batched
call that draws from a generator, or whose samples depend on their neighbours, must not be used.
"""

from collections.abc import Callable, Sequence
from typing import Any

from .digest import digest
from .generators import fingerprint, global_generators
from .source import SampleSource
from .wrappers import unsubset

_PROBATION = 256  # This many samples are all compared. After that, two of each batch are.


def is_batched(dataset: Any) -> bool:
    inner = unsubset(dataset)
    # A Hugging Face transform is given the batch, and may pad a sample too rarely for us to see.
    transformed = getattr(inner, "_format_type", None) == "custom"
    return callable(getattr(inner, "__getitems__", None)) and not transformed


class Batching:
    def __init__(self, source: SampleSource, warn: Callable[[str], None]) -> None:
        self._source = source
        self._warn = warn
        self._agreed = self._batches = 0
        self._trusted = True

    def load(self, indices: Sequence[int], alone: Callable[[int], Any]) -> list[Any] | None:
        """None if they must be loaded one by one. `alone(n)` so loads the nth of them."""
        if not self._trusted or len(indices) < 2:
            return None
        self._batches += 1
        proven, turn = self._agreed >= _PROBATION, self._batches % len(indices)
        compared = {turn, len(indices) - 1 - turn} if proven else range(len(indices))
        try:
            expected = {at: digest(alone(at)) for at in compared}
        except Exception:  # Loading them one by one will name the sample.
            return None
        samples = self._together(indices)
        if samples and all(digest(samples[at]) == wanted for at, wanted in expected.items()):
            self._agreed += len(expected)
            return samples
        self._trusted = proven and not samples
        if proven and samples:
            self._warn(
                "the dataset's __getitems__ has stopped agreeing with its __getitem__, so earlier "
                "samples may have depended on those loaded with them; it is not used any more"
            )
        return None

    def _together(self, indices: Sequence[int]) -> list[Any] | None:
        before = list(map(fingerprint, global_generators()))
        try:
            samples = self._source.dataset.__getitems__(list(indices))
        except Exception:
            return None
        drew = self._source.has_drawn() or before != list(map(fingerprint, global_generators()))
        is_list = isinstance(samples, list) and len(samples) == len(indices)
        return samples if is_list and not drew else None
