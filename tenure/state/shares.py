"""This module divides the copying of a snapshot among the ranks of rank 0's host.

Ranks with equal state write one snapshot, which is rank 0's (see `ranks`). Each GPU has a link of
its own to the host's memory, though. So each rank copies a *share* of the large tensors that it has
in common with rank 0, from its own GPU straight into rank 0's buffer. That divides the pause, and
the pages that each must pin.
"""

import mmap
import pickle
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch

from tenure.state.buffers import SnapshotBuffer, SnapshotMemory
from tenure.state.pinning import BufferMapping
from tenure.state.ranks import Gathering, Links
from tenure.state.regions import Leaf, Place
from tenure.state.writer import MappedBuffer

_LEAST_BYTES = 8 << 20  # Less is copied in the time that dividing it would take.


class SharedCopy(NamedTuple):
    """One tensor that a rank is to copy."""

    leaf: int
    """Its number among the leaves that rank 0 has offered for comparison."""
    place: Place
    """Where it goes in the buffer."""
    pages: range


class Division(NamedTuple):
    """What rank 0 tells the other ranks."""

    shares: dict[int, list[SharedCopy]]
    """The share of each rank that has one, other than rank 0."""
    mappings_made: int

    @property
    def writers(self) -> int:
        return 1 + len(self.shares)

    def pages(self) -> set[range]:
        return {each.pages for share in self.shares.values() for each in share}


class Copies(NamedTuple):
    """What one rank is to copy into a buffer."""

    targets: list[torch.Tensor]
    sources: list[torch.Tensor]
    mapping: BufferMapping | None
    writers: int
    """How many ranks copy into that buffer."""


class Sharing:
    """Both ends of the exchange, in which rank 0 calls `deal_out` and the others `copy_share`.

    Each rank leaves only once rank 0 has made its copies. One that went on sooner would spend its
    step's time limit waiting for a slower one, or could break a connection that rank 0 is reading.
    """

    def __init__(self, links: Links, own_ranks: Collection[int]) -> None:
        self._links = links
        self._own_ranks = own_ranks
        self._buffers: dict[int, _SharedBuffer] = {}
        """Rank 0's buffers by number, on a rank that copies a share of them."""

    def deal_out(
        self,
        buffer: MappedBuffer,
        targets: list[torch.Tensor],
        sources: list[torch.Tensor],
        gathering: Gathering,
        copy: Callable[[Copies], None],
    ) -> None:
        """Tells the other ranks their shares of these copies, and has `copy` make the rest."""
        division = _divide(buffer, targets, sources, gathering, self._own_ranks)
        if division:
            self._links.announce(pickle.dumps(division))
        buffer.claim(division.pages() if division else ())
        copy(Copies(targets, sources, buffer.mapping, division.writers if division else 1))
        if division:
            self._links.sum(0)
        else:
            self._links.announce(pickle.dumps(None))

    def copy_share(
        self, common: SnapshotBuffer | None, gathering: Gathering, copy: Callable[[Copies], None]
    ) -> None:
        """Has `copy` make this rank's share, if it gets one. Only rank 0's host has `common`."""
        rank = self._links.rank
        division: Division | None = pickle.loads(self._links.announce(b""))
        if common and division and rank in division.shares:
            buffer = self._buffers.setdefault(common.number, _SharedBuffer())
            copy(buffer.lay_out(common.memory, division, rank, gathering.counterparts()))
        elif common:
            self._buffers.pop(common.number, None)
        if division:
            self._links.sum(0)

    def keep_only(self, numbers: Collection[int]) -> None:
        """Unmaps all other buffers of rank 0's."""
        self._buffers = {n: each for n, each in self._buffers.items() if n in numbers}

    def mappings(self) -> list[BufferMapping | None]:
        return [each.mapping for each in self._buffers.values()]


def _divide(
    buffer: MappedBuffer,
    targets: list[torch.Tensor],
    sources: list[torch.Tensor],
    gathering: Gathering,
    ranks: Collection[int],
) -> Division | None:
    """Deals copies out to these ranks, and removes from the two lists those that it gives away."""
    if len(ranks) < 2 or not buffer.mapping or sum(each.nbytes for each in sources) < _LEAST_BYTES:
        return None
    base, shared = buffer.mapping.storage.data_ptr(), gathering.compared()
    numbers = {
        each.leaf.data_ptr(): n for n, each in enumerate(shared) if torch.is_tensor(each.leaf)
    }
    loads = dict.fromkeys(ranks, 0)
    shares: dict[int, list[SharedCopy]] = {}
    own = []
    for at in sorted(range(len(sources)), key=lambda at: -sources[at].nbytes):
        source, start = sources[at], targets[at].data_ptr() - base
        number = numbers.get(source.data_ptr())
        pages = buffer.large_pages.get(start - start % mmap.PAGESIZE)
        rank = 0
        if number is not None and pages and shared[number].leaf.shape == source.shape:
            able = (each for each in ranks if each not in shared[number].lacking)
            if rank := min(able, key=loads.__getitem__):
                place = Place.of(targets[at])._replace(start=start)
                shares.setdefault(rank, []).append(SharedCopy(number, place, pages))
        loads[rank] += source.nbytes
        own += [] if rank else [at]
    targets[:], sources[:] = [targets[at] for at in own], [sources[at] for at in own]
    return Division(shares, buffer.mappings_made) if shares else None


class _SharedBuffer:
    """Rank 0's buffer, as another rank maps it in order to copy its share."""

    def __init__(self) -> None:
        self.mapping: BufferMapping | None = None
        self._mappings_made = 0

    def lay_out(
        self, memory: SnapshotMemory, division: Division, rank: int, leaves: dict[int, Leaf]
    ) -> Copies:
        """Returns this rank's share.

        `leaves` has the rank's own leaf for each number among rank 0's.
        """
        if self.mapping is None or self._mappings_made != division.mappings_made:
            self.mapping, self._mappings_made = BufferMapping(memory), division.mappings_made
        share = division.shares[rank]
        targets: list[torch.Tensor] = [each.place.over(self.mapping.storage) for each in share]  # type: ignore[misc]
        sources = [torch.as_tensor(leaves[each.leaf]).detach() for each in share]
        pairs = zip(share, sources, strict=True)
        self.mapping.claim({each.pages: source.is_cuda for each, source in pairs})
        return Copies(targets, sources, self.mapping, division.writers)
