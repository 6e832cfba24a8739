"""This module has the snapshot sender, which copies snapshots between hosts while training goes on.

The hosts' snapshot senders form a gloo process group of their own. Like the consumers' group it is
never repaired: after any failure the supervisors replace all its members.
"""

import mmap
from typing import Any

import torch
import torch._C._distributed_c10d as c10d

from tenure.actors.hosts import store
from tenure.actors.hosts.protocol import (
    SNAPSHOT_SENDER,
    BroadcastSnapshot,
    ExchangeShards,
    StoreAddress,
)
from tenure.actors.runtime.actor import Actor
from tenure.data.slots import memory
from tenure.job.errors import JobError, Refusal

_PIECE_BYTES = 1 << 26


class SnapshotSender(Actor):
    """A `SnapshotSender` sends from, and receives into, shared memory that its supervisor holds."""

    accepts = SNAPSHOT_SENDER.accepts

    def __init__(self, meeting: StoreAddress, node: int, nodes: int) -> None:
        self._meeting = meeting
        self._node = node
        self._nodes = nodes
        self._group: c10d.ProcessGroupGloo | None = None

    def receive(self, message: BroadcastSnapshot | ExchangeShards) -> Refusal | None:
        if self._group is None:  # Forming it waits for the other hosts, which a start must not.
            self._group = c10d.ProcessGroupGloo(
                store.connect(self._meeting), self._node, self._nodes, store.TIMEOUT
            )
        try:
            if isinstance(message, BroadcastSnapshot):
                _broadcast(self._group, message)
            else:
                _exchange(self._group, message)
        except JobError as error:
            return Refusal(str(error))
        return None


def _pieces(data: mmap.mmap, size_bytes: int) -> tuple[torch.Tensor, ...]:
    """Returns tensors that view the memory, each small enough for one transfer."""
    return torch.frombuffer(data, dtype=torch.uint8, count=size_bytes).split(_PIECE_BYTES)  # type: ignore[no-any-return]


def _broadcast(group: Any, order: BroadcastSnapshot) -> None:
    data = memory.map_snapshot(order.memory, order.size_bytes)
    for piece in _pieces(data, order.size_bytes):
        group.broadcast(piece, order.source).wait()


def _exchange(group: Any, order: ExchangeShards) -> None:
    """Sends and receives shards. Each goes as its size and then its pieces, tagged with its rank.

    The hosts form a ring, so all would wait for ever if each finished its sends before it received.
    """
    transfers = []
    for rank, host, shard in order.sent:
        data = memory.map_snapshot(shard, 0)
        for tensor in (torch.tensor([len(data)]), *_pieces(data, len(data))):
            transfers.append(group.send([tensor], host, rank))
    for rank, host, shard in order.received:
        size = torch.zeros(1, dtype=torch.int64)
        group.recv([size], host, rank).wait()
        data = memory.map_snapshot(shard, int(size))
        for piece in _pieces(data, int(size)):
            transfers.append(group.recv([piece], host, rank))
    for transfer in transfers:
        transfer.wait()
