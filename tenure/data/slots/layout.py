"""Writes samples of one fixed shape field by field, with no pickling.

A layout is a tree of tuples, lists and dicts whose leaves are tensors, arrays and numbers, each at
a fixed offset. One field of many samples can then be gathered with one strided copy.
"""

import ctypes
import hashlib
import math
import pickle
import struct
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import torch

from tenure.data.packing import Bytes, aligned, is_plain, tensor_over

_NUMBERS = {bool: ("?", torch.bool), int: ("q", torch.int64), float: ("d", torch.float64)}
_MOST_FIELDS = 256


@attrs.frozen
class Field:
    """A leaf of a layout: a tensor, an array or a number, at a fixed offset within the sample."""

    kind: type
    """`torch.Tensor`, `numpy.ndarray`, a NumPy scalar type, `bool`, `int` or `float`."""
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int
    numpy_dtype: str = ""

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, data: Bytes) -> Any:
        """Returns the value in these bytes, as its own type. A tensor or an array shares them."""
        if self.kind is torch.Tensor:
            return tensor_over(data, self.dtype, self.shape)
        if self.kind in _NUMBERS:
            return struct.unpack(_NUMBERS[self.kind][0], data.data)[0]
        array = data.view(self.numpy_dtype).reshape(self.shape)
        return array if self.kind is np.ndarray else array[()]


@attrs.frozen
class Branch:
    """A tuple, list or dict of a layout. Only a dict has `keys`."""

    kind: type
    keys: tuple[Any, ...]
    children: tuple["Branch | Field", ...]


Node = Branch | Field
Writer = Callable[[Any, int], bool]
"""Writes a value into a slot, or returns False if the value does not fit the layout."""
Cells = Callable[[Field], Bytes]
"""Returns where a field lies: its bytes, with a row for each slot."""


class _Irregular(Exception):
    """Is raised for a sample that no layout can describe."""


class Layout:
    """The shape of a sample: its tree of fields, and the bytes that they take.

    `blob` is the layout's pickle, which is written behind a sample so that any reader can rebuild
    it. `digest` names the layout in a slot's header, and is never 0.
    """

    def __init__(self, root: Node, size_bytes: int) -> None:
        self.root = root
        self.size_bytes = size_bytes
        self.blob = pickle.dumps((root, size_bytes), 5)
        digest = hashlib.blake2b(self.blob, digest_size=7).digest()
        self.digest = int.from_bytes(digest, "little") + 1

    @classmethod
    def of(cls, sample: object) -> "Layout | None":
        """Returns a sample's layout, or None if the sample has to be pickled."""
        fields: list[Field] = []
        try:
            root = _describe(sample, fields)
        except _Irregular:
            return None
        return cls(root, fields[-1].offset + fields[-1].size_bytes) if fields else None

    def build(self, leaf: Callable[[Field], Any], *, batched: bool = False) -> Any:
        """Returns the tree with `leaf(field)` at its leaves.

        In a batch, tuples become lists, as they do in torch's `default_collate`.
        """
        return _build(self.root, leaf, batched)

    def writer(self, cells: Cells) -> Writer:
        """Returns a function that writes a sample. It is built ahead, to be quick."""
        return _writer(self.root, cells)


def _describe(value: Any, fields: list[Field]) -> Node:
    """Returns the node for a value, and appends its leaves to `fields`."""
    kind = type(value)
    if kind is dict and all(type(key) in (str, int) for key in value):
        return Branch(kind, tuple(value), tuple(_describe(v, fields) for v in value.values()))
    if kind in (tuple, list):
        return Branch(kind, (), tuple(_describe(item, fields) for item in value))
    numpy_dtype = ""
    if kind in _NUMBERS:
        dtype, shape = _NUMBERS[kind][1], ()
    elif is_plain(value) and value.is_cpu:
        dtype, shape = value.dtype, tuple(value.shape)
    elif (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
        try:
            dtype, shape = torch.from_numpy(np.empty(0, value.dtype)).dtype, value.shape
        except (TypeError, ValueError):
            raise _Irregular from None
        numpy_dtype = value.dtype.str
    else:
        raise _Irregular
    if len(fields) == _MOST_FIELDS:
        raise _Irregular
    offset = aligned(fields[-1].offset + fields[-1].size_bytes) if fields else 0
    fields.append(Field(kind, dtype, shape, offset, numpy_dtype))
    return fields[-1]


def _build(node: Node, leaf: Callable[[Field], Any], batched: bool) -> Any:
    if isinstance(node, Field):
        return leaf(node)
    children = [_build(child, leaf, batched) for child in node.children]
    if node.kind is dict:
        return dict(zip(node.keys, children, strict=True))
    return children if batched else node.kind(children)


def _writer(node: Node, cells: Cells) -> Writer:
    if isinstance(node, Branch):
        return _branch_writer(node, [_writer(child, cells) for child in node.children])
    if node.kind is torch.Tensor:
        return _tensor_writer(node, cells(node))
    return (_number_writer if node.kind in _NUMBERS else _array_writer)(node, cells(node))


def _branch_writer(node: Branch, writers: list[Writer]) -> Writer:
    kind: Any = node.kind
    keys, count = node.keys, len(writers)

    def write(value: Any, at: int) -> bool:
        if type(value) is not kind or len(value) != count:
            return False
        if kind is dict:
            if tuple(value) != keys:
                return False
            value = value.values()
        for writer, item in zip(writers, value):  # noqa: B905, SIM110 (once per sample)
            if not writer(item, at):
                return False
        return True

    return write


def _tensor_writer(field: Field, rows: Bytes) -> Writer:
    dtype, shape, size = field.dtype, field.shape, field.size_bytes
    address, stride, memmove = rows.ctypes.data, rows.strides[0], ctypes.memmove
    tensor, strided, simple = torch.Tensor, torch.strided, not dtype.is_complex

    def write(value: Any, slot: int) -> bool:
        if type(value) is not tensor or value.dtype is not dtype or value.layout is not strided:
            return False
        if value.is_nested or value.shape != shape or not value.is_cpu:
            return False
        if simple and value.is_contiguous() and not value.is_neg():
            memmove(address + slot * stride, value.data_ptr(), size)
        else:
            tensor_over(rows[slot], dtype, shape).copy_(value.detach())
        return True

    return write


def _array_writer(field: Field, rows: Bytes) -> Writer:
    kind: Any = field.kind
    shape, dtype = field.shape, np.dtype(field.numpy_dtype)
    values = rows.view(dtype).reshape(len(rows), *shape)

    def write(value: Any, slot: int) -> bool:
        if type(value) is not kind or value.dtype != dtype or value.shape != shape:
            return False
        values[slot] = value
        return True

    return write


def _number_writer(field: Field, rows: Bytes) -> Writer:
    kind, values = field.kind, rows.view(_NUMBERS[field.kind][0])[:, 0]

    def write(value: Any, slot: int) -> bool:
        if type(value) is not kind:
            return False
        try:
            values[slot] = value
        except OverflowError:
            return False
        return True

    return write
