"""Hashes that depend on a value alone, so that they are equal in every process.

A hash of a pickle would not do, since a pickle also depends on which objects within it are shared.
Seeds and checkpoints are made from these hashes, so their results must never change.
"""

import hashlib
import marshal
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from tenure.data.packing import Bytes, bytes_of
from tenure.job.interruptions import raise_if_interruption

_DEEPEST = 32
_ATOMS = frozenset((int, float, bool, str, type(None)))
_LOCATION_KEYS = ("__url__", "__local_path__")  # WebDataset's: a moved shard has the same items.


def digest(value: Any) -> str:
    """Returns a hash of any value, as hexadecimal text. It looks into containers and objects."""
    total = hashlib.blake2b(digest_size=16)
    for piece in _pieces(value, ()):
        total.update(piece)
    return total.hexdigest()


def checksum(item: Any) -> int:
    """Returns a 64-bit hash that is quick enough to take of every item of a stream."""
    total = xxhash.xxh3_64()
    _add(total.update, item)
    return total.intdigest()


def _add(update: Callable[[Any], None], value: Any) -> None:
    """Feeds a value to a checksum: directly for the common types, and by its `digest` otherwise."""
    kind = type(value)
    if kind is torch.Tensor:
        try:
            value, kind = value.numpy(), np.ndarray
        except (TypeError, RuntimeError):  # NumPy has no such type or layout.
            return update(digest(value).encode())
    if kind is np.ndarray and value.dtype.kind in "biufc":
        update(value if value.flags.c_contiguous else value.copy())
    elif kind is bytes:
        update(value)
    elif kind in _ATOMS or (kind is list and _ATOMS.issuperset(map(type, value))):
        update(marshal.dumps(value, 2))  # Later versions record what is shared.
    elif kind is dict:
        for key, part in value.items():
            if key not in _LOCATION_KEYS:
                _add(update, key)
                _add(update, part)
    elif kind is tuple or kind is list:
        for part in value:
            _add(update, part)
    else:
        update(digest(value).encode())


def contents(leaf: torch.Tensor | np.ndarray[Any, Any]) -> Bytes:
    """Returns the bytes of a tensor's or an array's elements, in row-major order."""
    if isinstance(leaf, torch.Tensor):
        return bytes_of(leaf)
    return np.ascontiguousarray(leaf).reshape(-1).view(np.uint8)


def _pieces(value: Any, above: tuple[int, ...]) -> Iterator[bytes | memoryview]:
    """Yields the bytes to hash. `above` has the IDs of the enclosing values, to end cycles."""
    yield type(value).__name__.encode()
    if isinstance(value, int):
        yield hex(value).encode()  # Python refuses to write a very long one in decimal.
    elif isinstance(value, bytes):
        yield from (hex(len(value)).encode(), value)
    elif isinstance(value, str | float | complex | np.generic | None):
        yield ascii(value).encode()
    elif isinstance(value, torch.Tensor):
        yield from _tensor_pieces(value)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield repr((value.dtype, value.shape)).encode()
        yield contents(value).data
    elif id(value) not in above and len(above) < _DEEPEST:
        for part in _parts(value):
            yield from _pieces(part, (*above, id(value)))
        yield b")"


def _tensor_pieces(tensor: torch.Tensor) -> Iterator[bytes | memoryview]:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return
    tensor = getattr(tensor, "_local_tensor", tensor)  # A DTensor's whole would need a collective.
    for part in tensor.unbind() if tensor.is_nested else [tensor]:
        yield repr((part.dtype, part.shape)).encode()
        yield contents(part.dequantize() if part.is_quantized else part.to_dense()).data


def _parts(value: Any) -> Iterator[Any]:
    """Yields what a container or an object is made of, in an order that no process changes."""
    if isinstance(value, Mapping):
        yield from sorted(value.items(), key=lambda item: digest(item[0]))
    elif isinstance(value, set | frozenset):
        yield from sorted(map(digest, value))
    elif isinstance(value, list | tuple | deque):
        yield from value
    elif isinstance(value, np.ndarray):
        yield from value.flat
    elif not callable(value):
        try:
            reduced = value.__reduce_ex__(4)
        except Exception as error:
            raise_if_interruption(error)
            # Its type is all that can be known of it.
            return
        parts = [reduced] if isinstance(reduced, str) else reduced[1:]
        yield from (list(part) if isinstance(part, Iterator) else part for part in parts)
