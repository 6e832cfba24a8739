"""State in a snapshot buffer.

The buffer holds the offset of a description, the regions of tensor and array data, and then that
description: the layout, and each entry of the state as a pickle that refers to the regions. So a
snapshot carries its own layout, and a buffer can grow.
"""

import contextlib
import io
import mmap
import pickle
import struct
import types
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import attrs
import numpy as np
import torch
from torch.distributed.tensor import DTensor

from ..data.digest import contents
from ..errors import JobError
from ..runtime.descriptors import Descriptor
from ..slots import memory
from .frozen import checksum
from .objects import is_like, refuse_unknown_sharding
from .references import Address, Reference
from .regions import Arrangement, Leaf, Place, arrange, is_leaf
from .shards import Cut, Shard, cut_of, local

_OFFSET = struct.Struct("<q")
_PARAMETER, _TRAINED, _READ_ONLY = 1, 2, 4


@attrs.frozen
class State:
    entries: dict[str, Any]
    """They can be read back one at a time, in this order."""
    addresses: Mapping[int, Address] = attrs.Factory(dict)
    """Of the kept objects and their parts, by `id`."""
    on_gpu: Collection[Place] = ()
    """Where those tensors are that belong on a GPU, when none is on one."""
    frozen: Collection[Place] = ()
    """Where those are that have probably not changed since the last snapshot."""


def _leaf(number: int, form: int, address: Address | None) -> Leaf:
    raise NotImplementedError("this name stands for a tensor or an array; `Reader` resolves it")


def _shard(number: int, cut: tuple[Any, ...], form: int, address: Address | None) -> Any:
    raise NotImplementedError("this name stands for a DTensor's piece; `Reader` resolves it")


def _reference(address: Address) -> Any:
    raise NotImplementedError("this name stands for a kept object; `Reader` resolves it")


class Pickled(pickle.Pickler):
    """All of some state but the data of its leaves."""

    def __init__(self, state: State) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, 5)
        self.leaves: list[Leaf] = []
        self.named: set[Any] = set()
        """The classes and functions that reading it will import."""
        self.has_shards = False
        self._addresses = state.addresses
        try:
            for entry in (tuple(state.entries), *state.entries.values()):
                self.dump(entry)
        except JobError:
            raise
        except Exception as error:
            raise JobError(f"run.state or a kept object's state cannot be saved: {error}") from None
        self.pickled = self._file.getvalue()
        self.clear_memo()

    def reducer_override(self, value: Any) -> Any:
        address = self._addresses.get(id(value))
        if is_leaf(value):
            self.leaves.append(value if type(value) is np.ndarray else value.detach())
            return _leaf, (len(self.leaves) - 1, _form(value), address)
        if isinstance(value, DTensor):
            value = Shard(local(value).detach(), cut_of(value), _form(value), address)
        if type(value) is Shard:
            if not is_leaf(value.data):
                raise JobError(f"a DTensor of {type(value.data).__name__}s cannot be kept")
            self.leaves.append(value.data)
            self.has_shards = True
            return _shard, (len(self.leaves) - 1, tuple(value.cut), value.form, value.address)
        if isinstance(value, type | types.FunctionType):
            self.named.add(value)
        elif isinstance(value, torch.Tensor):
            refuse_unknown_sharding("run.state or a kept object", value)
        elif type(value) is Reference:
            return _reference, (value.address,)
        elif address:
            return _reference, (address,)
        elif type(value) is types.MethodType and (owner := self._addresses.get(id(value.__self__))):
            return _reference, ((*owner, "method", value.__name__),)
        return NotImplemented

    def checksum(self) -> int:
        total = zlib.crc32(self.pickled)
        for leaf in self.leaves:
            total = zlib.crc32(contents(leaf).data, total)
        return total


def _form(leaf: Leaf) -> int:
    if isinstance(leaf, np.ndarray):
        return 0 if leaf.flags.writeable else _READ_ONLY
    trained = leaf.requires_grad and leaf.is_leaf
    return _PARAMETER * isinstance(leaf, torch.nn.Parameter) | _TRAINED * trained


def in_form(tensor: torch.Tensor, form: int) -> torch.Tensor:
    if form & _PARAMETER:
        return torch.nn.Parameter(tensor, bool(form & _TRAINED))
    return tensor.requires_grad_() if form & _TRAINED else tensor


class Buffer:
    """A snapshot buffer, mapped for writing."""

    def __init__(self, descriptor: Descriptor) -> None:
        self.descriptor = descriptor
        self.named: set[Any] = set()
        """The classes and functions that reading the snapshot will import."""
        self.has_shards = False
        self._data: mmap.mmap | None = None
        self._checksums: dict[int, str | None] = {}
        """Of the frozen leaves that it holds. None for one that has been seen to change."""
        self._found: list[Place] | None = None
        self._layout = arrange([], [])
        self._pickled_layout = pickle.dumps(self._layout)
        self._views: list[Leaf] | None = None
        self._locked = 0
        self._lockable = True

    def lay_out(self, state: State) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Writes all but the tensors' data. Returns their places in the buffer, and the tensors."""
        described = Pickled(state)
        self.named, leaves = described.named, described.leaves
        self.has_shards = described.has_shards
        found = list(map(Place.of, leaves))
        if found != self._found:
            on_gpu = [getattr(leaf, "is_cuda", False) for leaf in leaves]
            if state.on_gpu:
                on_gpu = [place in state.on_gpu for place in found]
            self._found, layout = found, arrange(found, on_gpu)
            if layout != self._layout:
                self._layout, self._pickled_layout, self._views = layout, pickle.dumps(layout), None
                self._checksums.clear()
        views = self._describe(self._pickled_layout + described.pickled)
        targets, sources = [], []
        for view, number in zip(views, self._layout.copied, strict=True):
            source: Any = leaves[number]
            if isinstance(view, np.ndarray):
                np.copyto(view, source)
            elif not self._holds(number, source if found[number] in state.frozen else None):
                targets.append(view)
                sources.append(source if view.shape == source.shape else _unexpanded(source))
        return targets, sources

    def write(self, state: State) -> None:
        copy(*self.lay_out(state))

    def release(self) -> None:
        if self._locked:
            torch.cuda.cudart().cudaHostUnregister(self._locked)
            self._locked = 0

    def _holds(self, number: int, frozen: torch.Tensor | None) -> bool:
        """Whether this leaf is there already. If not, it must be copied now."""
        was = self._checksums.pop(number, "")
        if frozen is None:
            return False
        now = None if was is None else checksum(frozen)
        self._checksums[number] = now if was in ("", now) else None
        return now is not None and now == was

    def _describe(self, description: bytes) -> list[Leaf]:
        """Writes the description, and returns the views to copy the leaves into."""
        layout = self._layout
        size_bytes = layout.end + len(description)
        if self._data is None or len(self._data) < size_bytes:
            self.release()
            self._data = memory.map_snapshot(self.descriptor, size_bytes + len(description))
            self._views = None
        if self._views is None:
            storage = torch.frombuffer(self._data, dtype=torch.uint8).untyped_storage()
            places = (layout.places[number] for number in layout.copied)
            views = (place.over(storage, layout.regions[place.space].offset) for place in places)
            self._views = [v if isinstance(v, np.ndarray) else _unexpanded(v) for v in views]
            if self._lockable and not self._locked and torch.cuda.is_initialized():
                self._lock_pages(self._data)
        _OFFSET.pack_into(self._data, 0, layout.end)
        self._data[layout.end : size_bytes] = description
        return self._views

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


def _unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """Each item once. Torch will not write to a tensor that repeats them."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())]


def copy(targets: list[torch.Tensor], sources: list[torch.Tensor], wait: bool = True) -> None:
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(targets, sources, non_blocking=not wait)


class Reader(pickle.Unpickler):
    """Reads a snapshot's entries, each when it is first asked for.

    With a `device`, the leaves own their memory. Without one they are views of the buffer, which is
    good only until that is written again.
    """

    def __init__(self, descriptor: Descriptor, device: torch.device | None = None) -> None:
        self._data = mmap.mmap(descriptor.fileno(), 0, access=mmap.ACCESS_COPY)
        self._data.seek(_OFFSET.unpack_from(self._data)[0])
        self.layout: Arrangement = pickle.load(self._data)
        super().__init__(self._data)
        self.leaves: dict[int, tuple[Leaf, Place]] = {}
        """Those read so far, by `id`."""
        self.references: list[tuple[Any, Address]] = []
        """What has been read in the place of kept objects that were not at hand."""
        self.shards: list[Shard] = []
        """Those read so far. Their data is always a view of the buffer."""
        self.numbers: dict[int, int] = {}
        """Of the leaves and the shards, by `id`."""
        self.made: dict[int, torch.Tensor] = {}
        """What to read in the place of some leaves and shards, by number."""
        self.resolve: Callable[[Address], Any] = lambda address: None
        self._device = device
        self._homes: dict[int, tuple[torch.UntypedStorage, int]] = {}
        self._arrays = {place.space for place in self.layout.places if place.is_array}
        self._unread = list(self.load())
        self._entries: dict[str, Any] = {}

    def __getitem__(self, key: str) -> Any:
        while key not in self._entries:
            self._entries[self._unread.pop(0)] = self.load()
        return self._entries[key]

    def entries(self) -> dict[str, Any]:
        return {key: self[key] for key in (*self._entries, *self._unread)}

    def has_read(self, place: Place) -> bool:
        return place.space in self._homes

    def fill(self, live: torch.Tensor, place: Place) -> None:
        """Fills `live` with the leaf at `place`. If that is a whole region, it is its home."""
        saved: Any = place.over(self.storage(place.space))
        _unexpanded(live.detach()).copy_(_unexpanded(saved))
        whole = place.size_bytes and place.fills(self.layout.regions[place.space].used)
        if (
            whole
            and live.stride() == place.strides
            and (live.is_cpu or place.space not in self._arrays)
        ):
            offset = int(live.storage_offset()) * live.itemsize - place.start
            self._homes[place.space] = live.untyped_storage(), offset

    def moved(self) -> dict[int, Leaf]:
        """Has the leaves that were read before their region got a new home follow it.

        A tensor does so in place. Returns the arrays that are to replace others, by their `id`.
        """
        arrays: dict[int, Leaf] = {}
        for leaf, place in self.leaves.values():
            there = place.over(*self._homes[place.space])
            if isinstance(leaf, torch.Tensor):
                leaf.data = there  # type: ignore[assignment]
            elif Place.of(there) != Place.of(leaf):
                arrays[id(leaf)] = there
        return arrays

    def storage(self, number: int) -> torch.UntypedStorage:
        """A region, as it lies in the buffer."""
        offset, size_bytes, *_ = self.layout.regions[number]
        if not size_bytes:
            return torch.UntypedStorage(0, device="cpu")
        data = torch.frombuffer(self._data, dtype=torch.uint8, count=size_bytes, offset=offset)
        return data.untyped_storage()

    def close(self) -> None:
        """Lets go of all that it has read, without waiting for the garbage collector."""
        for held in (self.memo, self.leaves, self.references, self._homes, self._entries):
            held.clear()
        self.shards, self.made = [], {}

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is _shard:
            return self._shard
        return self._leaf if found is _leaf else self._reference if found is _reference else found

    def _shard(self, number: int, cut: tuple[Any, ...], form: int, address: Address | None) -> Any:
        if number in self.made:
            return self.made[number]
        place = self.layout.places[number]
        data: Any = place.over(self.storage(place.space))
        self.shards.append(shard := Shard(data, Cut(*cut), form, address))
        self.numbers[id(shard)] = number
        return shard

    def _leaf(self, number: int, form: int, address: Address | None) -> Leaf:
        if number in self.made:
            return self.made[number]
        place = self.layout.places[number]
        live = self.resolve(address) if address else None
        if is_like(live, place):
            return live  # type: ignore[return-value]
        leaf = place.over(*self.home(place.space))
        if isinstance(leaf, np.ndarray):
            leaf.flags.writeable = not form & _READ_ONLY
        else:
            leaf = in_form(leaf, form)
        self.leaves[id(leaf)], self.numbers[id(leaf)] = (leaf, place), number
        if address:
            self.references.append((leaf, address))
        return leaf

    def _reference(self, address: Address) -> Any:
        if (live := self.resolve(address)) is not None:
            return live
        self.references.append((Reference(address), address))
        return self.references[-1][0]

    def home(self, number: int) -> tuple[torch.UntypedStorage, int]:
        if number not in self._homes:
            storage = self.storage(number)
            if self._device is not None:
                device = self._device if self.layout.regions[number].on_gpu else "cpu"
                data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
                storage = data.to(device, copy=True).untyped_storage()
            self._homes[number] = storage, 0
        return self._homes[number]
