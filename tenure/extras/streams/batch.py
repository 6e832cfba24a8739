"""This module has `StreamBatch`, the form in which the training loop gets `tenure.Streams` data."""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from tenure.job.plugins import Stackable


class StreamBatch(dict[str, dict[str, Any]], Stackable):
    """A `StreamBatch` is a dict of the streams' values, with their times and the epoch.

    `batch[stream][variable]` is a tensor on `run.device`, of shape (samples, window, ...), where
    the window counts time steps. A single sample has the same form, without the first axis.
    """

    epoch: int | None
    """The epoch, which decides the length of the windows. It is None in an evaluation."""
    times: dict[str, npt.NDArray[Any]]
    """Each stream's times, in shape (samples, window), as `datetime64` or `cftime` objects."""

    @classmethod
    def of(
        cls, values: dict[str, dict[str, Any]], times: dict[str, Any], epoch: int | None
    ) -> "StreamBatch":
        """Makes a sample or a batch from its values and times, both by stream."""
        batch = cls(values)
        batch.times, batch.epoch = times, epoch
        return batch

    @classmethod
    def stack(cls, samples: list["StreamBatch"], collate: Callable[[Any], Any]) -> "StreamBatch":
        """Makes a batch of samples. The times stay in NumPy, since a tensor cannot hold dates."""
        first = samples[0]
        times = {name: np.stack([sample.times[name] for sample in samples]) for name in first}
        return cls.of(collate([dict(sample) for sample in samples]), times, first.epoch)
