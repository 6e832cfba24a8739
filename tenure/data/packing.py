"""Any picklable tree as plain bytes, with its tensors' and arrays' data kept out of the pickle.

A tensor that went through `multiprocessing`'s pickler would become a handle that dies with its
sender. Here it becomes its bytes, which are copied once and can be read in place.
"""

import io
import os
import pickle
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from tenure.actors.runtime.descriptors import Descriptor

Bytes = npt.NDArray[np.uint8]
ALIGNMENT = 64  # As torch's own allocator has it. Some kernels' rounding depends on alignment.
_ATOMS = frozenset((int, float, bool, str, bytes, type(None)))
_COUNT = struct.Struct("<q")


def aligned(size_bytes: int) -> int:
    return -(-size_bytes // ALIGNMENT) * ALIGNMENT


def is_plain(value: object) -> bool:
    """Whether it is a tensor that its dtype, shape and bytes describe in full."""
    return (
        type(value) is torch.Tensor
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested or value.is_meta)
    )


def bytes_of(tensor: torch.Tensor) -> Bytes:
    try:
        return np.frombuffer(tensor.numpy(), np.uint8)  # A fifth of the time of the general way.
    except (TypeError, ValueError, RuntimeError):
        pass
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()


def tensor_over(data: Any, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    """A tensor that shares `data`'s memory and keeps it alive."""
    if not len(data):
        return torch.empty(shape, dtype=dtype, device="cpu")
    flat = torch.frombuffer(data, dtype=dtype)
    return flat if len(shape) == 1 else flat.view(shape)


def _rebuild(data: Any, dtype: torch.dtype, shape: tuple[int, ...], cuda: bool) -> torch.Tensor:
    tensor = tensor_over(data, dtype, shape)
    return tensor.cuda() if cuda else tensor


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if is_plain(value):
            data = pickle.PickleBuffer(bytes_of(value).data)
            return _rebuild, (data, value.dtype, tuple(value.shape), value.is_cuda)
        if type(value) is np.ndarray and not (value.flags.c_contiguous and value.flags.writeable):
            return value.copy().__reduce_ex__(5)
        return NotImplemented


def _flatten(tree: Any) -> tuple[bytes, list[memoryview]] | None:
    """The usual sample, a dict or tuple of arrays and plain values, with no class to pickle.

    That takes a third of the time both ways. None for any other tree.
    """
    kind = type(tree)
    if kind not in (dict, tuple, list):
        return None
    rest, arrays, buffers, seen = tree.copy() if kind is dict else list(tree), [], [], set()
    for key, value in tree.items() if kind is dict else enumerate(tree):
        form = type(value)
        if form in _ATOMS or (form is list and _ATOMS.issuperset(map(type, value))):
            continue
        if form not in (torch.Tensor, np.ndarray) or id(value) in seen:
            return None
        seen.add(id(value))
        try:
            array = value.numpy() if form is torch.Tensor else value
            buffers.append(array.data.cast("B"))
        except (TypeError, ValueError, RuntimeError):  # It has gaps, or is empty or unusual.
            return None
        if array.dtype.kind not in "biuf" or not array.size:  # An empty one may begin past the end.
            return None
        rest[key] = None
        arrays.append((key, form is torch.Tensor, array.dtype.str, array.shape))
    return pickle.dumps((rest, kind is tuple, arrays), 5), buffers


def _unflatten(data: Bytes, end: int) -> Any:
    tree, is_tuple, arrays = pickle.loads(data.data[8:end])
    for key, is_tensor, dtype, shape in arrays:
        start = -(-end // ALIGNMENT) * ALIGNMENT
        array: Any = np.ndarray(shape, dtype, data, start)
        tree[key], end = torch.from_numpy(array) if is_tensor else array, start + array.nbytes
    return tuple(tree) if is_tuple else tree


class Packed:
    """A count, each part's size, then the parts on aligned offsets: the pickle and its buffers.

    A flattened tree begins with the end of its pickle instead, as a negative number.
    """

    def __init__(self, tree: object) -> None:
        if flat := _flatten(tree):
            end = 8 + len(flat[0])
            self.pieces = [(0, memoryview(_COUNT.pack(-end) + flat[0]))]
            for part in flat[1]:
                start = -(-end // ALIGNMENT) * ALIGNMENT
                self.pieces.append((start, part))
                end = start + len(part)
            self.size_bytes = end
            return
        file = io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []
        _Pickler(file, 5, buffer_callback=buffers.append).dump(tree)
        parts = [file.getbuffer(), *(buffer.raw() for buffer in buffers)]
        table = struct.pack(f"<{len(parts) + 1}q", len(parts), *map(len, parts))
        self.pieces = [(0, memoryview(table))]
        self.size_bytes = len(table)
        for part in parts:
            self.pieces.append((aligned(self.size_bytes), part))
            self.size_bytes = aligned(self.size_bytes) + len(part)

    def write(self, target: memoryview) -> None:
        for offset, piece in self.pieces:
            target[offset : offset + len(piece)] = piece

    def write_at(self, file: Descriptor, start: int) -> None:
        for offset, piece in self.pieces:
            done = 0
            while done < len(piece):
                done += os.pwrite(file.fileno(), piece[done:], start + offset + done)

    def __bytes__(self) -> bytes:
        data = bytearray(self.size_bytes)
        self.write(memoryview(data))
        return bytes(data)


def read_at(file: Descriptor, start: int, target: Bytes) -> Bytes:
    done = 0
    while done < len(target):
        if not (count := os.preadv(file.fileno(), [target[done:].data], start + done)):
            return target[:done]  # The padding before an empty part was never written.
        done += count
    return target


def unpack(data: Bytes) -> Any:
    """The tree, whose tensors and arrays share `data`'s memory."""
    (count,) = _COUNT.unpack_from(data.data)
    if count < 0:
        return _unflatten(data, -count)
    end = 8 * (count + 1)
    parts = []
    for size in struct.unpack_from(f"<{count}q", data.data, 8):
        parts.append(data[aligned(end) : aligned(end) + size])
        end = aligned(end) + size
    return pickle.loads(parts[0].data, buffers=parts[1:])


def fresh_bytes(size_bytes: int) -> Bytes:
    return torch.empty(size_bytes, dtype=torch.uint8, device="cpu").numpy()


def unpack_copy(data: bytes) -> Any:
    own = fresh_bytes(len(data))
    own[:] = np.frombuffer(data, np.uint8)
    return unpack(own)
