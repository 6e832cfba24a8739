"""This module writes a `DataLoader`'s batch into a slot, and reads it back.

A slot is a window of a sparse file, so it fits a batch of any size and holds only the pages that
were used. It begins with a header and the *task*, which the consumer writes. The worker adds the
data of the batch's tensors and arrays, then an index of those with a pickle of the rest, and last a
new header. So a slot whose header says that it is loaded is whole, whoever was killed when.

As under torch, a tensor keeps its strides, and tensors that overlap in memory still do.
"""

import ctypes
import enum
import io
import mmap
import os
import pickle
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data._utils.collate import collate, collate_tensor_fn, default_collate_fn_map

from tenure.actors.runtime.descriptors import Descriptor
from tenure.data.packing import ALIGNMENT, Bytes, aligned, is_plain, tensor_over
from tenure.data.slots import memory
from tenure.data.slots.loans import map_pages
from tenure.job.errors import JobError

SLOT_BYTES = 1 << 34
_HEADER = struct.Struct("<16s16s5q")
_STACKED_FROM_BYTES = 1 << 16  # A smaller tensor is as quickly copied into the slot.
_QUANTIZED = torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4
_CHECKED_BYTES = 1 << 24
_PURPOSE = "a DataLoader's batch"


class SlotStatus(enum.IntEnum):
    """What a slot holds besides its task."""

    EMPTY = 0
    BATCH = 1
    END = 2
    """The worker's stream has ended."""
    ERROR = 3
    """An exception stands in the batch's place."""


class SlotHeader(NamedTuple):
    owner: bytes
    """It names the loader's iterator."""
    key: bytes
    """It names the task, and all that the same worker had before it."""
    task_bytes: int
    held_bytes: int
    """How much of the slot has pages, which a larger batch may have left."""
    status: int = SlotStatus.EMPTY
    index_at: int = 0
    index_bytes: int = 0


class SlotIndex(NamedTuple):
    """Describes a batch, apart from the data of its tensors and arrays."""

    state: bytes
    """The worker's state after this batch, if it has sent one."""
    remark: str
    """Why the worker's batches may differ from those of the one that it replaces."""
    tree: bytes
    """A pickle in which each tensor is a number."""
    blocks: list[tuple[int, int]]
    """The offset and size of each block of data: first the arrays', and then the storages."""
    arrays: int
    tensors: list[tuple[int, torch.dtype, int, tuple[int, ...], tuple[int, ...]]]
    """Each tensor's storage, dtype, offset in elements, shape and strides."""


def read_header(file: Descriptor, slot: int) -> SlotHeader:
    data = os.pread(file.fileno(), _HEADER.size, slot * SLOT_BYTES)
    return SlotHeader._make(_HEADER.unpack(data.ljust(_HEADER.size, b"\0")))


def write_task(file: Descriptor, slot: int, header: SlotHeader, task: bytes) -> None:
    _write(file, slot * SLOT_BYTES, _HEADER.pack(*header) + task)


def read_task(file: Descriptor, slot: int, header: SlotHeader) -> bytes:
    return os.pread(file.fileno(), header.task_bytes, slot * SLOT_BYTES + _HEADER.size)


def read_index(file: Descriptor, slot: int, header: SlotHeader) -> SlotIndex:
    data = os.pread(file.fileno(), header.index_bytes, slot * SLOT_BYTES + header.index_at)
    return SlotIndex._make(pickle.loads(data))


def rebuild(index: SlotIndex, blocks: list[Bytes]) -> Any:
    """Returns the batch, whose tensors and arrays are views of these blocks."""
    storages = [torch.from_numpy(block).untyped_storage() for block in blocks[index.arrays :]]
    tensors = [
        torch.empty(0, dtype=dtype, device="cpu").set_(storages[number], offset, shape, strides)
        for number, dtype, offset, shape, strides in index.tensors
    ]
    return _BatchUnpickler(index.tree, blocks[: index.arrays], tensors).load()


def _write(file: Descriptor, offset: int, data: Any) -> None:
    rest = memoryview(data)
    while rest:
        count = os.pwrite(file.fileno(), rest, offset)
        rest, offset = rest[count:], offset + count


def _tensor_numbered(number: int) -> torch.Tensor:
    raise pickle.UnpicklingError("a batch's tensors can be read only along with its slot")


def _storage_of(tensor: torch.Tensor) -> Any:
    return tensor._typed_storage()


def _extent(tensor: torch.Tensor) -> int:
    """Returns how many elements lie from a tensor's first to its last."""
    return 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _is_row_like(value: Any, first: torch.Tensor) -> bool:
    """Returns whether a value's bytes, as they lie, make a row in a stack that `first` begins."""
    if not is_plain(value) or (value.dtype, value.shape) != (first.dtype, first.shape):
        return False
    is_special = value.requires_grad or value.is_conj() or value.is_neg()
    return bool(value.is_cpu and value.is_contiguous() and value.data_ptr() and not is_special)


class _BatchPickler(pickle.Pickler):
    """Leaves the data of tensors and arrays out of the pickle, and lists them."""

    def __init__(self, file: io.BytesIO) -> None:
        self.arrays: list[pickle.PickleBuffer] = []
        self.tensors: list[torch.Tensor] = []
        super().__init__(file, 5, buffer_callback=self.arrays.append)

    def reducer_override(self, value: Any) -> Any:
        if is_plain(value):
            is_special = value.requires_grad or value.is_conj() or value.is_neg()
            if is_special or not value.is_cpu or not value.numel():
                return NotImplemented
            if not value.is_contiguous() and _extent(value) > max(4 * value.numel(), 1 << 18):
                value = value.clone()  # A column must not take its whole table along.
            self.tensors.append(value)
            return _tensor_numbered, (len(self.tensors) - 1,)
        if type(value) is torch.storage.TypedStorage:  # Torch pickles other tensors by these.
            data = value._untyped_storage
            is_quantized = value.dtype in _QUANTIZED
            if data.device.type == "cpu" and data.nbytes() and not is_quantized:
                return _storage_of, (torch.empty(0, dtype=value.dtype, device="cpu").set_(data),)
        if type(value) is np.ndarray and not value.flags.writeable:
            return value.copy("A").__reduce_ex__(5)
        return NotImplemented


class _BatchUnpickler(pickle.Unpickler):
    """Reads what `_BatchPickler` has written."""

    def __init__(self, tree: bytes, arrays: list[Bytes], tensors: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(tree), buffers=arrays)
        self._tensors = tensors

    def find_class(self, module: str, name: str) -> Any:
        if name == _tensor_numbered.__name__ and module == __name__:
            return self._tensors.__getitem__
        return super().find_class(module, name)


class _Span(NamedTuple):
    """A range of bytes in a storage, with the numbers of the tensors that lie in it."""

    storage: torch.UntypedStorage
    start: int
    end: int
    members: list[int]


def _spans(tensors: list[torch.Tensor]) -> Iterator[_Span]:
    """Yields the ranges that these tensors cover, joining those that overlap."""
    places = []
    for number, tensor in enumerate(tensors):
        width = tensor.element_size()
        start = int(tensor.storage_offset()) * width
        size = tensor.nbytes if tensor.is_contiguous() else _extent(tensor) * width
        places.append((tensor.data_ptr() - start, start, start + size, number))
    span, base = None, 0
    for address, start, end, number in sorted(places):
        if span and address == base and start < span.end:
            span.members.append(number)
            span = span._replace(end=max(span.end, end))
            continue
        if span:
            yield span
        # Some kernels' rounding depends on alignment, so a tensor keeps its own.
        start -= start % ALIGNMENT
        span, base = _Span(tensors[number].untyped_storage(), start, end, [number]), address
    if span:
        yield span


class BatchWriter:
    """Fills slots in a loader's worker, one at a time: `begin`, perhaps `collate`, and `finish`."""

    def __init__(self, file: Descriptor) -> None:
        self.remark = ""
        self._file = file
        self._mappings: dict[int, Bytes] = {}
        """They are kept, since faulting the pages in again would cost as much as filling them."""
        self._slot = self._end = self._held = 0
        self._header = SlotHeader(b"", b"", 0, 0)
        self._stacked: dict[int, int] = {}
        """The offset in the slot of each storage that lies there already, by its address."""
        self._is_collating = False

    def install(self) -> None:
        """Keeps torch's `default_collate` from making a file of shared memory for each tensor."""

        def new_shared(like: Any, count: int, *, device: Any = None) -> Any:
            size_bytes = count * like._element_size()
            if self._is_collating and size_bytes >= _STACKED_FROM_BYTES:
                return _storage_of(tensor_over(self._stack_space(size_bytes), like.dtype, (-1,)))
            return like._new_wrapped_storage(
                torch.UntypedStorage(size_bytes, device=device or "cpu")
            )

        torch.storage.TypedStorage._new_shared = new_shared  # type: ignore[method-assign]

    def begin(self, slot: int) -> bytes:
        """Returns the task that the consumer has put into the slot."""
        self._slot, self._header = slot, read_header(self._file, slot)
        self._end, self._held = _HEADER.size + self._header.task_bytes, self._header.held_bytes
        self._stacked.clear()
        return read_task(self._file, slot, self._header)

    def collate(self, samples: Any) -> Any:
        """Runs `default_collate` so that it stacks straight into the slot.

        A function of the user's does not get that, since it may keep what it has stacked.
        """
        stackers = dict(default_collate_fn_map)
        if stackers.get(torch.Tensor) is collate_tensor_fn:
            stackers[torch.Tensor] = self._stack
        self._is_collating = True
        try:
            return collate(samples, collate_fn_map=stackers)
        finally:
            self._is_collating = False

    def finish(self, status: SlotStatus, batch: Any, state: Callable[[], bytes]) -> None:
        """Writes the batch and then marks the slot. If that raises, it may be called again."""
        file = io.BytesIO()
        pickler = _BatchPickler(file)
        pickler.dump(batch)
        blocks = [self._append(array.raw()) for array in pickler.arrays]
        tensors: list[Any] = [None] * len(pickler.tensors)
        for storage, span in enumerate(_spans(pickler.tensors)):
            for number in span.members:
                each = pickler.tensors[number]
                offset = int(each.storage_offset()) - span.start // each.element_size()
                tensors[number] = storage, each.dtype, offset, tuple(each.shape), each.stride()
            blocks.append(self._place(span))
        index = state(), self.remark, file.getvalue(), blocks, len(pickler.arrays), tensors
        at, size_bytes = self._append(pickle.dumps(index, 5))
        header = self._header._replace(
            held_bytes=self._held, status=status, index_at=at, index_bytes=size_bytes
        )
        _write(self._file, self._slot * SLOT_BYTES, _HEADER.pack(*header))

    def _stack(self, tensors: Any, **options: Any) -> Any:
        """Stacks tensors as torch does, but with one plain copy for each large one."""
        first = tensors[0]
        is_large = is_plain(first) and first.nbytes >= _STACKED_FROM_BYTES
        if not (is_large and all(_is_row_like(each, first) for each in tensors)):
            return collate_tensor_fn(tensors, **options)
        size_bytes, space = first.nbytes, self._stack_space(len(tensors) * first.nbytes)
        address = space.ctypes.data
        for row, each in enumerate(tensors):
            ctypes.memmove(address + row * size_bytes, each.data_ptr(), size_bytes)
        return tensor_over(space, first.dtype, (len(tensors), *first.shape))

    def _place(self, span: _Span) -> tuple[int, int]:
        if (at := self._stacked.get(span.storage.data_ptr())) is not None:
            return at + span.start, span.end - span.start
        whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(span.storage)
        return self._append(whole.numpy()[span.start : span.end])

    def _append(self, data: Any) -> tuple[int, int]:
        at = self._reserve(len(data))
        _write(self._file, self._slot * SLOT_BYTES + at, data)
        return at, len(data)

    def _reserve(self, size_bytes: int) -> int:
        at = aligned(self._end)
        if (end := at + size_bytes) > SLOT_BYTES:
            raise JobError(
                f"a batch takes over {memory.format_bytes(SLOT_BYTES)}, which is the most that a "
                "slot holds; lower the DataLoader's batch_size"
            )
        if (lacking := end - self._held) > 0:
            if lacking > _CHECKED_BYTES:
                memory.require(lacking, _PURPOSE, "lower prefetch_factor or num_workers")
            memory.allocate(self._file, self._slot * SLOT_BYTES + self._held, lacking, _PURPOSE)
            self._held = end
        self._end = end
        return at

    def _stack_space(self, size_bytes: int) -> Bytes:
        at = self._reserve(size_bytes)
        if len(self._mappings.get(self._slot, ())) < self._end:
            flags, start = mmap.MAP_SHARED | mmap.MAP_POPULATE, self._slot * SLOT_BYTES
            self._mappings[self._slot] = map_pages(self._file, start, self._held, flags)
        space = self._mappings[self._slot][at : self._end]
        self._stacked[space.ctypes.data] = at
        return space
