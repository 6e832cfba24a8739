"""A sample or a batch of streams."""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from tenure.job.plugins import Stackable


class StreamBatch(dict[str, dict[str, Any]], Stackable):
    """`batch[stream][variable]` has shape (samples, window, ...). A sample lacks the first axis."""

    epoch: int | None
    """None in an evaluation."""
    times: dict[str, npt.NDArray[Any]]
    """By stream, with shape (samples, window): `datetime64`, or `cftime` objects."""

    @classmethod
    def of(
        cls, values: dict[str, dict[str, Any]], times: dict[str, Any], epoch: int | None
    ) -> "StreamBatch":
        batch = cls(values)
        batch.times, batch.epoch = times, epoch
        return batch

    @classmethod
    def stack(cls, samples: list["StreamBatch"], collate: Callable[[Any], Any]) -> "StreamBatch":
        first = samples[0]
        times = {name: np.stack([sample.times[name] for sample in samples]) for name in first}
        return cls.of(collate([dict(sample) for sample in samples]), times, first.epoch)
