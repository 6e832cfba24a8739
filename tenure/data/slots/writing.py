"""Writes a run of samples into their slots.

A sample's values are copied as soon as the dataset has returned it, since a dataset may use the
same memory for its next one. Only samples that have been loaded together are copied together, with
one call for each field. All else is done once for the whole run, when it is sealed.

The functions that copy a field run once per sample. So they are built ahead for each layout, and
ask a value no more than they must.
"""

import ctypes
import functools
import itertools
import operator
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tenure.data.packing import ALIGNMENT, Bytes, aligned, bytes_of, is_plain, tensor_over
from tenure.data.rows import Rows
from tenure.data.slots import memory
from tenure.data.slots.layout import NUMBERS, Branch, Field, Layout, Node, is_pickled_whole
from tenure.data.slots.ring import HEADER_BYTES, Ring, index_of

Copy = Callable[[Any, int], bool]
"""Copies a value into a slot, or returns False if the layout or the slot does not take it."""

_MAPPED_FROM_BYTES = 1 << 15
_DTYPE = operator.attrgetter("dtype")
_MUTABLE = (torch.Tensor, np.ndarray, list)
# The process's memory, by address. Copying a small tensor through it takes a third of the time of
# `ctypes.memmove`, and an eighth of the time of `Tensor.numpy`.
_MEMORY = memoryview((ctypes.c_ubyte * (sys.maxsize >> 1)).from_address(0)).cast("B")


class RunWriter:
    """Writes one source's samples. Their slots can be read once `seal` has been called.

    The first sample decides the layout, and later ones make those fields ragged in which they
    differ. A sample that fits no such layout, or not in its slot, is pickled.
    """

    def __init__(self, ring: Ring, source: str) -> None:
        self._ring = ring
        self._source = source
        self._layout: Layout | None = None
        self._copy: Copy = lambda sample, slot: False
        self._slots: list[int] = []
        self._keys: list[int] = []

    def write(self, slot: int, key: int, sample: object) -> None:
        """Copies a sample into a slot. `key` is its ID, or for a stream's item its digest."""
        if self._copy(sample, slot) or (self._adapt_to(sample) and self._copy(sample, slot)):
            self._slots.append(slot)
            self._keys.append(key)
        else:
            self._ring.write_packed(self._source, slot, key, sample)

    def write_alike(self, slots: Sequence[int], keys: Sequence[int], samples: list[Any]) -> int:
        """Copies the first samples, as far as the present layout takes them. Returns how many."""
        layout = self._layout
        is_small = layout and not layout.is_ragged and layout.size_bytes < _MAPPED_FROM_BYTES
        if layout and is_small and self._copy_fields(layout, layout.root, index_of(slots), samples):
            count = len(samples)
        else:
            count = len(list(itertools.takewhile(bool, map(self._copy, samples, slots))))
        self._slots += slots[:count]
        self._keys += keys[:count]
        return count

    def _copy_fields(self, layout: Layout, node: Node, at: Any, values: Sequence[Any]) -> bool:
        """Copies one node's values of many samples, unless one of them does not fit it."""
        if set(map(type, values)) != {node.kind}:
            return False
        if isinstance(node, Field):
            if (data := _stacked(node, values)) is not None:
                self._ring.cells(layout, node)[at] = data.reshape(len(values), node.size_bytes)
            return data is not None
        if node.kind is dict:
            if set(map(tuple, values)) != {node.keys}:
                return False
            values = list(map(dict.values, values))
        elif set(map(len, values)) != {len(node.children)}:
            return False
        columns = zip(node.children, zip(*values, strict=True), strict=True)
        return all(self._copy_fields(layout, child, at, column) for child, column in columns)

    def write_columns(self, slots: Sequence[int], keys: Sequence[int], rows: Rows) -> bool:
        """Copies a run with one call for each column. Returns False unless all are arrays."""
        if not all(map(_is_numeric_array, rows.columns.values())):
            return False
        # The rows of an array are all alike, so a layout that takes the first takes every one.
        first, slot = rows[0], slots[0]
        fits = self._copy(first, slot) or (self._adapt_to(first) and self._copy(first, slot))
        if not fits or self._layout is None or self._layout.is_ragged:
            return False
        for (name,), field in self._layout.fields.items():
            column = rows.columns[name]
            data = bytes_of(column) if is_plain(column) else np.ascontiguousarray(column)
            cells = self._ring.cells(self._layout, field)
            cells[list(slots)] = data.view(np.uint8).reshape(len(slots), field.size_bytes)
        self._slots += slots
        self._keys += keys
        return True

    def seal(self) -> None:
        """Writes the headers of the samples that have been copied since the last call."""
        if self._layout and self._slots:
            self._ring.write_headers(self._source, self._slots, self._keys, self._layout)
            self._slots, self._keys = [], []

    def _adapt_to(self, sample: object) -> bool:
        """Goes over to a layout that takes this sample too. Returns whether that is a new one."""
        layout = Layout.of(sample, self._layout)
        if layout is None or layout is self._layout:
            return False
        if layout.size_bytes + len(layout.blob) > self._ring.payload_bytes:
            return False
        self.seal()
        self._layout, self._copy = layout, _SampleCopier(self._ring, layout).for_samples()
        return True


class _SampleCopier:
    """Builds the functions that copy the samples of one layout.

    The values of ragged fields go one after another into the rest of the slot, behind the cells and
    the layout's blob.
    """

    def __init__(self, ring: Ring, layout: Layout) -> None:
        self._ring = ring
        self._layout = layout
        self._next = self._end = 0
        """The part of the ring that is left for the present sample's ragged values."""

    def for_samples(self) -> Copy:
        layout, slot_bytes = self._layout, self._ring.handle.slot_bytes
        copy_fields = self._for_node(layout.root)
        if not layout.is_ragged:
            return copy_fields
        start = HEADER_BYTES + aligned(layout.size_bytes + len(layout.blob))
        paths = [path for path, each in layout.fields.items() if each.kind in (*_MUTABLE, object)]
        may_repeat = len(paths) > 1

        def copy(sample: Any, slot: int) -> bool:
            self._next, self._end = slot * slot_bytes + start, (slot + 1) * slot_bytes
            return copy_fields(sample, slot) and not (may_repeat and _repeats(sample, paths))

        return copy

    def _for_node(self, node: Node) -> Copy:
        if isinstance(node, Branch):
            return _branch_copy(node, [self._for_node(child) for child in node.children])
        cells = self._ring.cells(self._layout, node)
        if node.is_ragged:
            return self._for_ragged(node, cells)
        if node.kind in NUMBERS:
            return _number_copy(node, cells)
        copy = (_tensor_copy if node.kind is torch.Tensor else _array_copy)(node, cells)
        return _mapping_first(copy, cells) if node.size_bytes >= _MAPPED_FROM_BYTES else copy

    def _for_ragged(self, field: Field, cells: Bytes) -> Copy:
        encode, write_entry, slots = _encoder(field), field.entry.pack_into, self._ring.memory
        address, stride = cells.ctypes.data, cells.strides[0]

        def copy(value: Any, slot: int) -> bool:
            if (encoded := encode(value)) is None:
                return False
            data, shape = encoded
            start, size = self._next, len(data)
            if start + size > self._end:
                return False
            slots[start : start + size] = data
            write_entry(_MEMORY, address + slot * stride, start, size, *shape)
            self._next = start + size + -size % ALIGNMENT
            return True

        return copy


def _stacked(field: Field, values: Sequence[Any]) -> Bytes | None:
    """Returns the bytes of values of a field's kind, or None if one has another dtype or shape."""
    try:
        if field.kind in NUMBERS:
            return np.array(values, NUMBERS[field.kind][0]).view(np.uint8)
        dtype = field.dtype if field.kind is torch.Tensor else np.dtype(field.numpy_dtype)
        if set(map(_DTYPE, values)) != {dtype}:
            return None
        if field.kind is not torch.Tensor:
            array = np.array(values, field.numpy_dtype, order="C")
            return array.reshape(-1).view(np.uint8) if array.shape[1:] == field.shape else None
        tensor = torch.stack(tuple(values))
    except (OverflowError, ValueError, RuntimeError):
        return None
    fits = is_plain(tensor) and tensor.is_cpu and tensor.shape[1:] == field.shape
    return bytes_of(tensor) if fits else None


def _is_numeric_array(value: object) -> bool:
    return is_plain(value) or (type(value) is np.ndarray and value.dtype.kind in "biufc")


def _mapping_first(copy: Copy, cells: Bytes) -> Copy:
    """Returns `copy`, extended to map a cell's pages before this process first writes to it."""
    is_mapped = bytearray(len(cells))

    def map_and_copy(value: Any, slot: int) -> bool:
        if not is_mapped[slot]:
            is_mapped[slot] = True
            memory.map_now(cells[slot].ctypes.data, cells.shape[1])
        return copy(value, slot)

    return map_and_copy


def _repeats(sample: Any, paths: list[tuple[Any, ...]]) -> bool:
    """Returns whether two of these fields are one object, which only pickling preserves."""
    values = [functools.reduce(operator.getitem, path, sample) for path in paths]
    ids = [id(value) for value in values if type(value) in _MUTABLE]
    return len(set(ids)) < len(ids)


def _encoder(field: Field) -> Callable[[Any], tuple[Any, tuple[int, ...]] | None]:
    """Returns a function that gives a ragged field's bytes and shape, or None for a misfit."""
    kind: Any = field.kind
    dtype, numpy_dtype, dimensions = field.dtype, field.numpy_dtype, len(field.shape)
    is_real = not dtype.is_complex

    def of_tensor(value: Any) -> Any:
        if type(value) is not kind or value.dtype is not dtype or not value.is_cpu:
            return None
        try:
            source, shape = value.data_ptr(), value.shape
        except RuntimeError:  # A sparse tensor has no such data, and a nested one no shape.
            return None
        if len(shape) != dimensions:
            return None
        if source and is_real and value.is_contiguous() and not value.is_neg():
            return _MEMORY[source : source + value.nbytes], shape
        return (bytes_of(value).data, shape) if is_plain(value) else None

    def of_array(value: Any) -> Any:
        if type(value) is not kind or value.dtype != numpy_dtype or value.ndim != dimensions:
            return None
        return np.ascontiguousarray(value).reshape(-1).view(np.uint8).data, value.shape

    def of_text(value: Any) -> Any:
        if type(value) is not kind:
            return None
        return value.encode("utf-8", "surrogatepass") if kind is str else value, ()

    def of_object(value: Any) -> Any:
        return (pickle.dumps(value, 5), ()) if is_pickled_whole(value) else None

    return {torch.Tensor: of_tensor, np.ndarray: of_array, object: of_object}.get(kind, of_text)


def _branch_copy(node: Branch, copies: list[Copy]) -> Copy:
    kind: Any = node.kind
    keys, count = node.keys, len(copies)

    def copy(value: Any, slot: int) -> bool:
        if type(value) is not kind or len(value) != count:
            return False
        if kind is dict:
            if tuple(value) != keys:
                return False
            value = value.values()
        for copy_item, item in zip(copies, value):  # noqa: B905, SIM110 (once per sample)
            if not copy_item(item, slot):
                return False
        return True

    return copy


def _tensor_copy(field: Field, cells: Bytes) -> Copy:
    dtype, shape, size = field.dtype, field.shape, field.size_bytes
    address, stride = cells.ctypes.data, cells.strides[0]
    tensor, is_real = torch.Tensor, not dtype.is_complex

    def copy(value: Any, slot: int) -> bool:
        if type(value) is not tensor or value.dtype is not dtype or not value.is_cpu:
            return False
        try:
            source = value.data_ptr()
            if value.shape != shape:
                return False
        except RuntimeError:  # A sparse tensor has no such data, and a nested one no shape.
            return False
        if source and is_real and value.is_contiguous() and not value.is_neg():
            target = address + slot * stride
            _MEMORY[target : target + size] = _MEMORY[source : source + size]
        elif is_plain(value):
            tensor_over(cells[slot], dtype, shape).copy_(value.detach())
        else:
            return False
        return True

    return copy


def _array_copy(field: Field, cells: Bytes) -> Copy:
    kind: Any = field.kind
    shape, dtype = field.shape, np.dtype(field.numpy_dtype)
    values = cells.view(dtype).reshape(len(cells), *shape)

    def copy(value: Any, slot: int) -> bool:
        if type(value) is not kind or value.dtype != dtype or value.shape != shape:
            return False
        values[slot] = value
        return True

    return copy


def _number_copy(field: Field, cells: Bytes) -> Copy:
    kind, values = field.kind, cells.view(NUMBERS[field.kind][0])[:, 0]

    def copy(value: Any, slot: int) -> bool:
        if type(value) is not kind:
            return False
        try:
            values[slot] = value
        except OverflowError:
            return False
        return True

    return copy
