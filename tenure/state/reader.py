"""Reading state back from a snapshot buffer."""

import mmap
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tenure.actors.runtime.descriptors import Descriptor
from tenure.state.objects import is_like
from tenure.state.references import Address, Reference
from tenure.state.regions import Arrangement, Leaf, Place
from tenure.state.shards import Cut, TensorPiece
from tenure.state.snapshot import (
    OFFSET,
    READ_ONLY,
    in_form,
    saved_leaf,
    saved_reference,
    saved_shard,
    unexpanded,
)


class Reader(pickle.Unpickler):
    """Reads a snapshot's entries, each when it is first asked for.

    With a `device`, the leaves own their memory. Without one they are views of the buffer, which is
    good only until that is written again.
    """

    def __init__(self, descriptor: Descriptor, device: torch.device | None = None) -> None:
        self._data = mmap.mmap(descriptor.fileno(), 0, access=mmap.ACCESS_COPY)
        self._data.seek(OFFSET.unpack_from(self._data)[0])
        self.layout: Arrangement = pickle.load(self._data)
        super().__init__(self._data)
        self.leaves: dict[int, tuple[Leaf, Place]] = {}
        """Those read so far, by `id`."""
        self.references: list[tuple[Any, Address]] = []
        """What has been read in the place of kept objects that were not at hand."""
        self.pieces: list[TensorPiece] = []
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
        unexpanded(live.detach()).copy_(unexpanded(saved))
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
        self.pieces, self.made = [], {}

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is saved_shard:
            return self._shard
        return (
            self._leaf
            if found is saved_leaf
            else self._reference
            if found is saved_reference
            else found
        )

    def _shard(self, number: int, cut: tuple[Any, ...], form: int, address: Address | None) -> Any:
        if number in self.made:
            return self.made[number]
        place = self.layout.places[number]
        data: Any = place.over(self.storage(place.space))
        self.pieces.append(shard := TensorPiece(data, Cut(*cut), form, address))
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
            leaf.flags.writeable = not form & READ_ONLY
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
