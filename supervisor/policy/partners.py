"""Which hosts hold which parts of a sharded snapshot: each part's owner, and the next host."""

from collections.abc import Collection, Mapping

Holdings = Mapping[int, Collection[int]]
"""The ranks whose parts a host has, for each host that is there."""


def owner(rank: int, count: int, nodes: int) -> int:
    """It holds for parts that were written under another rank count too."""
    return rank * nodes // count


def keepers(rank: int, count: int, nodes: int) -> list[int]:
    first = owner(rank, count, nodes)
    return [first, (first + 1) % nodes]


def sources(holdings: Holdings, count: int, nodes: int) -> dict[int, int | None]:
    """For each part a host that has it, its owner if possible. None if it is lost."""
    return {
        rank: next((h for h in keepers(rank, count, nodes) if rank in holdings.get(h, ())), None)
        for rank in range(count)
    }


def moves(holdings: Holdings, count: int, nodes: int) -> list[tuple[int, int, int]]:
    """(rank, from, to), for each part that one of its keepers lacks and the other has."""
    return [
        (rank, source, host)
        for rank, source in sources(holdings, count, nodes).items()
        for host in keepers(rank, count, nodes)
        if source is not None and host in holdings and rank not in holdings[host]
    ]
