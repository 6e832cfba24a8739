"""The snapshot sender: copies a snapshot from one host's memory into others', beside the training.

The snapshot senders form a process group of their own. Like the consumers' it is never rescued.
"""

import mmap
from typing import Any

import torch
import torch._C._distributed_c10d as c10d

from tenure.actors.hosts import store
from tenure.actors.hosts.protocol import SNAPSHOT_SENDER, Carry, Meeting, Trade
from tenure.actors.runtime.actor import Actor
from tenure.data.slots import memory
from tenure.job.errors import JobError, Refusal

_PIECE_BYTES = 1 << 26


class SnapshotSender(Actor):
    accepts = SNAPSHOT_SENDER.accepts

    def __init__(self, meeting: Meeting, node: int, nodes: int) -> None:
        self._place = meeting, node, nodes
        self._group: c10d.ProcessGroupGloo | None = None

    def receive(self, message: Carry | Trade) -> Refusal | None:
        if self._group is None:
            meeting, node, nodes = self._place
            self._group = c10d.ProcessGroupGloo(store.connect(meeting), node, nodes, store.TIMEOUT)
        try:
            (_carry if isinstance(message, Carry) else _trade)(self._group, message)
        except JobError as error:
            return Refusal(str(error))
        return None


def _pieces(data: mmap.mmap, size_bytes: int) -> tuple[torch.Tensor, ...]:
    return torch.frombuffer(data, dtype=torch.uint8, count=size_bytes).split(_PIECE_BYTES)  # type: ignore[no-any-return]


def _carry(group: Any, carry: Any) -> None:
    for piece in _pieces(memory.map_snapshot(carry.memory, carry.size_bytes), carry.size_bytes):
        group.broadcast(piece, carry.source).wait()


def _trade(group: Any, trade: Any) -> None:
    """Nothing is waited for until it has all been begun, since the hosts form a ring."""
    works, sizes = [], [torch.zeros(1, dtype=torch.int64) for _ in trade.received]
    for rank, host, part in trade.sent:
        data = memory.map_snapshot(part, 0)
        pieces = torch.tensor([len(data)]), *_pieces(data, len(data))
        works += [group.send([piece], host, rank) for piece in pieces]
    for (rank, host, part), size in zip(trade.received, sizes, strict=True):
        group.recv([size], host, rank).wait()
        pieces = _pieces(memory.map_snapshot(part, int(size)), int(size))
        works += [group.recv([piece], host, rank) for piece in pieces]
    for work in works:
        work.wait()
