"""A snapshot's parts, as a rank reaches them. Each of several hosts holds only some."""

import mmap
import os
from collections.abc import Iterator
from typing import Any, Protocol

import torch

from tenure.actors.runtime.descriptors import Descriptor, shared_memory
from tenure.data.slots import memory


class Peers(Protocol):
    rank: int
    ranks: int

    def gather(self, value: Any) -> list[Any]: ...

    def share(self, data: torch.Tensor, source: int) -> None: ...


class Alone:
    rank, ranks = 0, 1

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def share(self, data: torch.Tensor, source: int) -> None:
        """There is nobody to share it with."""


class Shards:
    def __init__(self, held: dict[int, Descriptor], count: int, peers: Peers) -> None:
        """A `count` of 0 stands for one part that holds for all ranks, and that every host has."""
        self.count, self._is_everywhere = max(count, 1), not count
        self.peers = peers
        self._held = held

    @property
    def are_ours(self) -> bool:
        """Whether each rank has one that it wrote itself."""
        return self.count == self.peers.ranks

    def base(self) -> Descriptor | None:
        """The rank's own, or else rank 0's. Only that last is a collective."""
        if self._is_everywhere:
            return self._held.get(0)
        return self._held[self.peers.rank] if self.are_ours else self._fetch(0)

    def __iter__(self) -> Iterator[Descriptor]:
        """A collective. One that had to be fetched is dropped before the next is."""
        return map(self._fetch, range(self.count))

    def _fetch(self, number: int) -> Descriptor:
        own = self._held.get(number)
        sizes = self.peers.gather(os.fstat(own.fileno()).st_size if own else 0)
        if own and all(sizes):
            return own
        source = next(rank for rank, size in enumerate(sizes) if size)
        if own and source == self.peers.rank:
            data = mmap.mmap(own.fileno(), 0, access=mmap.ACCESS_COPY)
        else:
            data = memory.map_snapshot(own := shared_memory("part"), sizes[source])
        self.peers.share(torch.frombuffer(data, dtype=torch.uint8), source)
        return own
