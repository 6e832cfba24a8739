"""Decides which hosts hold each shard of a snapshot.

Each shard is on two hosts: its owner, whose rank wrote it, and the owner's partner, which is the
next host. So a snapshot survives the loss of any hosts, provided that no two of them are partners.
Throughout, `count` is the number of shards and `nodes` the number of hosts.
"""

from collections.abc import Collection, Mapping

Holdings = Mapping[int, Collection[int]]
"""For each host that is there, this gives the ranks whose shards it has."""


def owner(rank: int, count: int, nodes: int) -> int:
    """Returns the host of this rank. It also deals out shards from another number of ranks."""
    return rank * nodes // count


def keepers(rank: int, count: int, nodes: int) -> list[int]:
    """Returns the two hosts that should hold this rank's shard, the owner first."""
    first = owner(rank, count, nodes)
    return [first, (first + 1) % nodes]


def sources(holdings: Holdings, count: int, nodes: int) -> dict[int, int | None]:
    """Returns for each shard a host that has it, its owner if possible, or None if it is lost."""
    return {
        rank: next((h for h in keepers(rank, count, nodes) if rank in holdings.get(h, ())), None)
        for rank in range(count)
    }


def moves(holdings: Holdings, count: int, nodes: int) -> list[tuple[int, int, int]]:
    """Returns (rank, from, to) for each shard that only one of its two hosts has."""
    return [
        (rank, source, host)
        for rank, source in sources(holdings, count, nodes).items()
        for host in keepers(rank, count, nodes)
        if source is not None and host in holdings and rank not in holdings[host]
    ]
