"""This module has the savers of CUDA's streams, events and graphs.

The GPUs have done all their work when the state is captured. So a stream is always empty, and an
event that has been recorded has happened.
"""

from typing import Any

import torch

from tenure.job.interruptions import raise_if_interruption
from tenure.state.tracking.saver import Fields, NotState, Recipe, Saver, Unrestorable


def stream_of(device_index: int, stream_id: int) -> torch.cuda.Stream:
    """Returns a device's default stream, whose ID is 0, or one from torch's pool of streams."""
    if not stream_id:
        return torch.cuda.default_stream(device_index)
    kind = torch.cuda.Stream(device_index).device_type  # The first stream fills the pool.
    return torch.cuda.Stream(stream_id=stream_id, device_index=device_index, device_type=kind)


def generic_stream_of(device_index: int, stream_id: int) -> torch.Stream:
    return torch.Stream(stream_id, device_index, stream_of(device_index, stream_id).device_type)


def is_from_pool(stream: torch.Stream) -> bool:
    """The default stream's ID is 0. That of another library's stream is its even address."""
    return bool(stream.stream_id % 2)


class CudaStreamSaver(Saver):
    """Saves a stream by its ID, so that two objects for one stream stay equal."""

    is_writable = False

    def recipe(self, value: torch.Stream) -> Recipe:
        if value.device.type != "cuda" or (value.stream_id and not is_from_pool(value)):
            raise NotState
        make = stream_of if isinstance(value, torch.cuda.Stream) else generic_stream_of
        return make, (value.device_index, value.stream_id)


def blank_event(kind: Any) -> Any:
    """An event does not say whether it keeps time, and one that does serves either way."""
    return kind(enable_timing=True)


class CudaEventSaver(Saver):
    """Saves on which GPU an event has been recorded, since one that has not cannot be timed."""

    def read(self, value: Any) -> Fields:
        device = value.device
        is_recorded = device is not None and device.type == "cuda" and device.index is not None
        return {"\0recorded_on": device.index if is_recorded else None}

    def write(self, value: Any, fields: Fields) -> None:
        index = fields["\0recorded_on"]
        if index is not None and self.read(value) != fields:
            value.record(torch.cuda.current_stream(index))

    def recipe(self, value: Any) -> Recipe:
        return blank_event, (type(value),)


class CudaGraphSaver(Saver):
    """Tells when the loop has captured a graph, which holds addresses in this process alone."""

    is_writable = False

    def read(self, value: Any) -> Fields:
        try:
            return {"\0pool": tuple(value.pool())}
        except RuntimeError as error:
            raise_if_interruption(error)
            # Only a graph that has been captured has a pool.
            return {}

    def recipe(self, value: Any) -> Recipe:
        if not self.read(value):
            return type(value), ()
        raise Unrestorable("is a CUDA graph that the loop captured", "capture it before the loop")


SAVERS: dict[str, Saver] = {
    "torch.Stream": CudaStreamSaver(),
    "torch.Event": CudaEventSaver(),
    "torch.cuda.streams.Event": CudaEventSaver(),
    "torch.cuda.graphs.CUDAGraph": CudaGraphSaver(),
}
