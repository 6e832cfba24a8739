"""This module puts the state of all ranks into rank 0's snapshot, and gives each rank its own back.

Ranks that train one model have almost the same state, so a snapshot from each would mostly hold
copies. Each rank works out the snapshot that it would write, its *outline*, and sends rank 0 only
what differs from rank 0's:

- Its description (see `snapshot`), as a delta.
- The regions whose data rank 0 does not have. That goes by checksums, since a tensor can change
  without any other trace. These regions lie together in one *block* of bytes.

If any rank differs, rank 0's snapshot begins with the entry `ranks`. That is plain data, so it
passes through checkpoints and reaches other hosts like any other entry:

- `base` is rank 0's description as it was, since a checkpoint gives the snapshot another.
- `shared` has the leaf that fills each of rank 0's regions, and `blocks` has the blocks.
- `differences` has each distinct `_Difference`, and `of_rank` has each rank's number in that list,
  or None for a rank that is like rank 0.
- `origin` is there if the snapshot was read from a checkpoint, and replaces each rank's own.

A rank reads its snapshot through its own description. So it gets the ties and the views that it
had, and no others, wherever their bytes lie.
"""

import pickle
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import attrs
import numpy as np
import torch

from tenure.data.packing import aligned
from tenure.state import deltas, frozen
from tenure.state.buffers import SnapshotMemory
from tenure.state.harmless import find_harmless
from tenure.state.migrations import MigratingUnpickler
from tenure.state.reader import Reader
from tenure.state.regions import Arrangement, Leaf, Place, Region, fillers_of
from tenure.state.snapshot import PLACEHOLDERS, Pickled, Prepickled, SnapshotState

ENTRY = "ranks"
_IN_BLOCK = -1
_OWN_NAMES = {
    (each.__module__, each.__name__) for each in (Arrangement, Region, Place, *PLACEHOLDERS)
}

LeafKey = tuple[str, int]
"""What a leaf holds, and how many earlier leaves of the same rank hold the same."""


class Links(Protocol):
    """The ways between rank 0 and the other ranks."""

    rank: int
    ranks: int

    def announce(self, data: bytes) -> bytes:
        """Returns rank 0's `data` on every rank."""

    def sum(self, value: float) -> float: ...

    def send(self, data: bytes, rank: int) -> None: ...

    def receive(self, rank: int) -> bytes: ...

    def send_tensor(self, data: torch.Tensor, rank: int) -> None: ...

    def receive_tensor(self, into: torch.Tensor, rank: int) -> None: ...


class _Difference(NamedTuple):
    """How one rank's snapshot differs from rank 0's. The entry has it as a plain tuple."""

    description: deltas.Delta
    sources: bytes
    """For each region, its number in `shared` or `_IN_BLOCK`, as `_packed` stores them."""
    block: str
    """The digest of its block, which is the block's key in `blocks`."""
    block_bytes: int


class SharedLeaf(NamedTuple):
    """One of rank 0's leaves that the other ranks have compared with theirs."""

    leaf: Leaf
    lacking: list[int]
    """The ranks that have no leaf with the same values."""


class _Outline:
    """The snapshot that one rank would write, with checksums in the place of its data.

    `earlier` is the outline of the same rank's last snapshot, whose layout may still hold.
    """

    def __init__(self, state: SnapshotState, earlier: "_Outline | None" = None) -> None:
        described = Pickled(state)
        self.named = {f"{each.__module__}:{each.__qualname__}": each for each in described.named}
        """The classes and functions that reading the snapshot would import, by name."""
        self.has_shards = described.has_shards
        self._leaves = leaves = described.leaves
        self._found: list[Any] = described.whereabouts
        if earlier and earlier._found == self._found:
            self._layout: Arrangement = earlier._layout
            self._pickled_layout: bytes = earlier._pickled_layout
        else:
            self._layout = state.arrange(leaves, list(map(Place.of, leaves)))
            self._pickled_layout = pickle.dumps(self._layout)
        self.description = self._pickled_layout + described.pickled
        self._fillers = fillers_of(self._layout)
        self._checksums = frozen.checksums(self.shared())
        self.keys = _keys_of(self.shared(), self._checksums)
        """The key of each leaf in `shared`."""

    def shared(self) -> list[Leaf]:
        """Returns the leaves that fill a region alone. Only such regions are compared."""
        return [self._leaves[number] for number in self._fillers.values()]

    def checksums_at(self, addresses: Collection[int]) -> dict[Place, str]:
        """Returns the checksums of the tensors that begin at these addresses."""
        pairs = zip(self.shared(), self._checksums, strict=True) if addresses else ()
        return {
            Place.of(leaf): checksum
            for leaf, checksum in pairs
            if isinstance(leaf, torch.Tensor) and leaf.data_ptr() in addresses
        }

    def let_go(self) -> None:
        """Drops the leaves, so that an outline which is kept for its layout holds no memory."""
        self._leaves = []

    def less(self, base: bytes, keys: list[LeafKey]) -> tuple[_Difference, torch.Tensor] | None:
        """Returns the difference from rank 0's outline and its block, or None if there is none."""
        layout, numbers = self._layout, {key: number for number, key in enumerate(keys)}
        sources = [_IN_BLOCK] * len(layout.regions)
        for region, key in zip(self._fillers, self.keys, strict=True):
            sources[region] = numbers.get(key, _IN_BLOCK)
        offsets, size_bytes = _block_layout(layout, sources)
        if self.description == base and self.keys == keys and not size_bytes:
            return None
        block = torch.zeros(size_bytes, dtype=torch.uint8, device="cpu")
        for number in layout.copied:
            if (place := layout.places[number]).space in offsets:
                target = place.over(block.untyped_storage(), offsets[place.space])
                _copy(target, self._leaves[number])
        description = deltas.subtract(self.description, base)
        return _Difference(description, _packed(sources), frozen.digest(block), size_bytes), block


class Gathering:
    """One rank's part in gathering each snapshot. All ranks call `gather`, and then `let_go`."""

    def __init__(self, links: Links) -> None:
        self._links = links
        self._outline: _Outline | None = None
        self._blocks: dict[int, torch.Tensor] = {}
        """Rank 0's memory for each rank's block. While that stays, so does the buffer's layout."""
        self.named_alone: set[Any] = set()
        """The classes and functions that this rank's last snapshot names, and rank 0's does not."""
        self.has_shards = False
        """Whether this rank's last snapshot has a piece of a DTensor."""
        self._differences: list[_Difference | None] = []
        """On rank 0, those of the other ranks."""
        self._first_keys: list[LeafKey] = []
        """On the other ranks, the keys of rank 0's leaves."""

    def gather(self, state: SnapshotState) -> SnapshotState:
        """Returns the state, which on rank 0 has the other ranks' differences added."""
        links = self._links
        own = self._outline = _Outline(state, self._outline)
        self.has_shards = own.has_shards
        if links.rank == 0:
            links.announce(pickle.dumps((own.description, own.keys, set(own.named))))
            others = list(map(self._receive, range(1, links.ranks)))
            self._differences = [other and other[0] for other in others]
            state = with_entry(state, _entry(own, others))
            state = attrs.evolve(state, checksums=own.checksums_at(state.frozen))
        else:
            base, self._first_keys, named = pickle.loads(links.announce(b""))
            self.named_alone = {each for name, each in own.named.items() if name not in named}
            difference, block = own.less(base, self._first_keys) or (None, None)
            links.send(pickle.dumps(difference), 0)
            if block is not None:
                links.send_tensor(block, 0)
        return state

    def compared(self) -> list[SharedLeaf]:
        """Returns, on rank 0, the leaves that it has offered for comparison."""
        found = [SharedLeaf(leaf, []) for leaf in (self._outline.shared() if self._outline else ())]
        for rank, difference in enumerate(self._differences, 1):
            if difference:
                for number in set(range(len(found))).difference(_unpacked(difference.sources)):
                    found[number].lacking.append(rank)
        return found

    def counterparts(self) -> dict[int, Leaf]:
        """Returns, on another rank, its own leaves by the number of rank 0's that are equal."""
        outline = self._outline
        own = dict(zip(outline.keys, outline.shared(), strict=True)) if outline else {}
        return {number: own[key] for number, key in enumerate(self._first_keys) if key in own}

    def let_go(self) -> None:
        """Drops the leaves, so that they hold no memory until the next snapshot."""
        if self._outline:
            self._outline.let_go()

    def _receive(self, rank: int) -> tuple[_Difference, torch.Tensor] | None:
        difference: _Difference | None = pickle.loads(self._links.receive(rank))
        block = self._blocks.pop(rank, None)
        if difference is None:
            return None
        if block is None or len(block) != difference.block_bytes:
            block = torch.empty(difference.block_bytes, dtype=torch.uint8, device="cpu")
        self._blocks[rank] = block
        self._links.receive_tensor(block, rank)
        return difference, block


def with_entry(state: SnapshotState, entry: dict[str, Any] | None) -> SnapshotState:
    """Returns the state with `ranks` as its first entry, unless that is None."""
    if entry is None:
        return state
    entry = entry | {"shared": Prepickled(None, entry["shared"])}
    return attrs.evolve(state, entries={ENTRY: entry, **state.entries})


def reader(
    memory: SnapshotMemory, rank: int, ranks: int, device: torch.device | None = None
) -> Reader:
    """Returns a reader of the snapshot as this rank would have written it.

    If another number of ranks took the snapshot, that is rank 0's.
    """
    whole = Reader(memory, device)
    if ENTRY not in whole:
        return whole
    entry = whole.pop(ENTRY)
    if len(entry["of_rank"]) != ranks or (number := entry["of_rank"][rank]) is None:
        return whole
    return _RankReader(entry, number, whole, whole.layout.places.__getitem__, device)


def edited(whole: Reader, edit: Callable[[dict[str, Any]], object]) -> dict[str, Any] | None:
    """Has `edit` change the other ranks' entries in place, and returns the new `ranks` entry.

    `whole` has read the snapshot as views, and its entries have been edited already. The result's
    `shared` leaves are among those that it has read.
    """
    entry = whole[ENTRY]
    first = _Outline(_state_of(whole))
    differences = []
    for number in range(len(entry["differences"])):
        other = _RankReader(entry, number, whole, lambda leaf: whole.leaves[id(leaf)][1], None)
        edit(other.entries())
        differences.append(_Outline(_state_of(other)).less(first.description, first.keys))
    result = _entry(first, [None if n is None else differences[n] for n in entry["of_rank"][1:]])
    if result:
        read = {Place.of(leaf): leaf for leaf, _ in whole.leaves.values()}
        result["shared"] = [read[Place.of(leaf)] for leaf in result["shared"]]
    return result


class _RankReader(Reader, MigratingUnpickler):
    """Reads another rank's snapshot than rank 0's, by one of the entry's `differences`.

    `whole` reads rank 0's, and `place_of` says where in that an item of `shared` or `blocks` lies.
    """

    def __init__(
        self,
        entry: dict[str, Any],
        number: int,
        whole: Reader,
        place_of: Callable[[Any], Place],
        device: torch.device | None,
    ) -> None:
        difference = _Difference(*entry["differences"][number])
        memory = SnapshotMemory.describing(deltas.add(difference.description, entry["base"]))
        self._origin = entry.get("origin", {})
        super().__init__(memory, device)
        self._whole = whole
        self._shared = list(map(place_of, entry["shared"]))
        self._block = place_of(entry["blocks"][difference.block])
        self._sources = _unpacked(difference.sources)
        self._offsets, _ = _block_layout(self.layout, self._sources)
        self._fillers = fillers_of(self.layout)

    def __getitem__(self, key: str) -> Any:
        return self._origin if self._origin and key == "origin" else super().__getitem__(key)

    def find_class(self, module: str, name: str) -> Any:
        if self._origin.get("is_untrusted") and (module, name) not in _OWN_NAMES:
            return find_harmless(module, name)
        return super().find_class(module, name)

    def storage(self, number: int) -> torch.UntypedStorage:
        size_bytes = self.layout.regions[number].size_bytes
        if not size_bytes:
            return super().storage(number)
        if number in self._offsets:
            start = self._block.start + self._offsets[number]
            return self._whole.part_of(self._block.space, start, size_bytes)
        place = self.layout.places[self._fillers[number]]
        there = self._shared[self._sources[number]]
        if place.start == 0 and place.strides == there.strides and place.fills(range(size_bytes)):
            return self._whole.part_of(there.space, there.start, size_bytes)
        # Rank 0 has the same values, but not in the same order or with the same padding.
        storage = torch.zeros(size_bytes, dtype=torch.uint8, device="cpu").untyped_storage()
        _copy(place.over(storage), there.over(self._whole.storage(there.space)))
        return storage


def _entry(
    first: _Outline, others: Sequence[tuple[_Difference, torch.Tensor] | None]
) -> dict[str, Any] | None:
    """Returns the `ranks` entry, from each other rank's difference and block, or else None."""
    differences: list[Any] = []
    blocks: dict[str, torch.Tensor] = {}
    of_rank: list[int | None] = [None]
    for other in others:
        if other:
            blocks.setdefault(other[0].block, other[1])
            if other[0] not in differences:
                differences.append(tuple(other[0]))
        of_rank.append(differences.index(other[0]) if other else None)
    if not differences:
        return None
    return {
        "of_rank": of_rank,
        "differences": differences,
        "base": first.description,
        "shared": first.shared(),
        "blocks": blocks,
    }


def _state_of(reader: Reader) -> SnapshotState:
    """Returns what a reader has read as views, as state for another snapshot."""
    entries = {key: value for key, value in reader.entries().items() if key != ENTRY}
    addresses = {id(value): at for value, at in reader.references if torch.is_tensor(value)}
    regions = reader.layout.regions
    devices = {Place.of(leaf): regions[at.space].device for leaf, at in reader.leaves.values()}
    return SnapshotState(entries, addresses, devices)


def distinct_keys(contents: Iterable[str]) -> list[LeafKey]:
    """Returns keys that all differ, so that a rank's equal leaves get memory of their own."""
    seen: Counter[str] = Counter()
    keys = []
    for content in contents:
        keys.append((content, seen[content]))
        seen[content] += 1
    return keys


def _keys_of(leaves: list[Leaf], checksums: list[str]) -> list[LeafKey]:
    pairs = zip(leaves, checksums, strict=True)
    return distinct_keys(f"{checksum} {leaf.dtype} {tuple(leaf.shape)}" for leaf, checksum in pairs)


def _block_layout(layout: Arrangement, sources: list[int]) -> tuple[dict[int, int], int]:
    """Returns the offset of each region that lies in the rank's block, and the block's size."""
    offsets, end = {}, 0
    for number, (region, source) in enumerate(zip(layout.regions, sources, strict=True)):
        if source == _IN_BLOCK:
            offsets[number], end = end, aligned(end + region.size_bytes)
    return offsets, end


def _packed(sources: list[int]) -> bytes:
    """Compresses numbers that mostly count upwards."""
    return zlib.compress(np.diff(sources, prepend=0).astype("<i4").tobytes())


def _unpacked(packed: bytes) -> list[int]:
    sources: list[int] = np.frombuffer(zlib.decompress(packed), "<i4").cumsum().tolist()
    return sources


def _copy(target: Any, source: Any) -> None:
    if isinstance(target, np.ndarray):
        np.copyto(target, source)
    else:  # Torch will not write to an expanded tensor, so each item is copied once.
        once = tuple(slice(None if step else 1) for step in target.stride())
        target[once].copy_(source.detach()[once])
