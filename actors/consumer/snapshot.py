"""A tree of state in a snapshot buffer.

The buffer holds the offset of a pickle, the tensors' data, and then that pickle, in which each
tensor is a reference to its data. So a snapshot carries its own layout, and a buffer can grow.
"""

import contextlib
import io
import mmap
import pickle
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import memory
from ..data.packing import ALIGNMENT, aligned, is_plain
from ..job import JobError
from ..runtime.descriptors import Descriptor

_OFFSET = struct.Struct("<q")


class Place(NamedTuple):
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]


def _view(data: mmap.mmap, place: Place) -> torch.Tensor:
    count = torch.Size(place.shape).numel()
    if not count:
        return torch.empty(place.shape, dtype=place.dtype, device="cpu")
    flat = torch.frombuffer(data, dtype=place.dtype, count=count, offset=place.offset)
    return flat.as_strided(place.shape, place.stride)


def _tensor(number: int) -> torch.Tensor:
    raise NotImplementedError("this name stands for a tensor; `read` resolves it")


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self.tensors: list[torch.Tensor] = []

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.nn.Parameter:
            value = value.detach()
        if not is_plain(value):
            return NotImplemented
        self.tensors.append(value)
        return _tensor, (len(self.tensors) - 1,)


class Buffer:
    """A snapshot buffer, mapped for writing."""

    def __init__(self, descriptor: Descriptor) -> None:
        self._descriptor = descriptor
        self._data: mmap.mmap | None = None
        self._shapes: list[tuple[torch.dtype, torch.Size, tuple[int, ...], bool]] | None = None
        self._views: list[torch.Tensor] = []
        self._places = b""
        self._end = ALIGNMENT
        self._locked = 0
        self._lockable = True

    def lay_out(self, tree: object) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Writes all but the tensors' data. Returns their places in the buffer, and the tensors."""
        file = io.BytesIO()
        pickler = _Pickler(file)
        try:
            pickler.dump(tree)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise JobError(f"run.state or a kept object's state cannot be saved: {error}") from None
        tensors = pickler.tensors
        shapes = [(t.dtype, t.shape, t.stride(), t.is_cuda) for t in tensors]
        places = self._place(tensors) if shapes != self._shapes else None
        description = self._places + file.getvalue()
        size_bytes = self._end + len(description)
        if self._data is None or len(self._data) < size_bytes:
            self._data = self._grow(size_bytes + len(description))
            places = self._place(tensors)
        if places is not None:
            self._shapes, self._views = shapes, [_view(self._data, place) for place in places]
        if self._lockable and not self._locked and any(shape[3] for shape in shapes):
            self._lock_pages(self._data)
        _OFFSET.pack_into(self._data, 0, self._end)
        self._data[self._end : size_bytes] = description
        return self._views, tensors

    def write(self, tree: object) -> None:
        copy(*self.lay_out(tree))

    def release(self) -> None:
        if self._locked:
            torch.cuda.cudart().cudaHostUnregister(self._locked)
            self._locked = 0

    def _place(self, tensors: list[torch.Tensor]) -> list[Place]:
        places, end = [], ALIGNMENT
        for tensor in tensors:
            dense = tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")
            places.append(Place(end, tensor.dtype, tuple(tensor.shape), dense.stride()))
            end = aligned(end + tensor.nbytes)
        self._end = end
        self._places = pickle.dumps((places, [tensor.is_cuda for tensor in tensors]))
        return places

    def _grow(self, size_bytes: int) -> mmap.mmap:
        self.release()
        return memory.map_snapshot(self._descriptor, size_bytes)

    def _lock_pages(self, data: mmap.mmap) -> None:
        """Lets the GPU copy into the buffer without the CPU waiting."""
        address = torch.frombuffer(data, dtype=torch.uint8).data_ptr()
        try:
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, len(data), 0))
        except torch.cuda.CudaError:  # Some hosts cannot lock this memory. Copies then block.
            self._lockable = False
            # The runtime remembers the error, and torch would raise it at the user's next kernel.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device="cuda")
        else:
            self._locked = address


def copy(targets: list[torch.Tensor], sources: list[torch.Tensor], wait: bool = True) -> None:
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(targets, sources, non_blocking=not wait)


def read(
    descriptor: Descriptor, adopt: Callable[[torch.Tensor, bool], torch.Tensor] | None = None
) -> Any:
    """The tree. Its tensors are views of the buffer, unless `adopt(view, was_on_gpu)` copies."""
    data = mmap.mmap(descriptor.fileno(), 0, access=mmap.ACCESS_COPY)
    data.seek(_OFFSET.unpack_from(data)[0])
    places, on_gpu = pickle.load(data)

    def tensor(number: int) -> torch.Tensor:
        view = _view(data, places[number])
        return adopt(view, on_gpu[number]) if adopt else view

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return tensor if found is _tensor else found

    return Unpickler(data).load()
