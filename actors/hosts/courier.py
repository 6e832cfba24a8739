"""The courier: copies a snapshot from one host's memory into every other's, beside the training.

The couriers form a process group of their own. Like the consumers' it is never rescued.
"""

from typing import Any

import torch
import torch._C._distributed_c10d as c10d

from ..errors import JobError, Refusal
from ..runtime.actor import Actor
from ..slots import memory
from . import store
from .protocol import COURIER, Meeting

_PIECE_BYTES = 1 << 26


class Courier(Actor):
    accepts = COURIER.accepts

    def __init__(self, meeting: Meeting, node: int, nodes: int) -> None:
        self._place = meeting, node, nodes
        self._group: c10d.ProcessGroupGloo | None = None

    def receive(self, message: Any) -> Refusal | None:
        try:
            data = memory.map_snapshot(message.memory, message.size_bytes)
        except JobError as error:
            return Refusal(str(error))
        if self._group is None:
            meeting, node, nodes = self._place
            self._group = c10d.ProcessGroupGloo(store.connect(meeting), node, nodes, store.TIMEOUT)
        used = torch.frombuffer(data, dtype=torch.uint8, count=message.size_bytes)
        for piece in used.split(_PIECE_BYTES):
            self._group.broadcast(piece, message.source).wait()  # type: ignore[attr-defined]
        return None
