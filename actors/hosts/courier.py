"""The courier: copies a snapshot from one host's memory into every other's, beside the training.

The couriers form a process group of their own. Like the consumers' it is never rescued.
"""

import mmap
import os
from typing import Any

import torch
import torch._C._distributed_c10d as c10d

from .. import memory
from ..job import JobError
from ..messages import COURIER, Refusal
from ..runtime.actor import Actor
from . import store
from .protocol import Carry, Meeting

_PIECE_BYTES = 1 << 26
_PURPOSE = "a snapshot of the kept state"


class Courier(Actor):
    accepts = COURIER.accepts

    def __init__(self, meeting: Meeting, node: int, nodes: int) -> None:
        self._place = meeting, node, nodes
        self._group: c10d.ProcessGroupGloo | None = None

    def receive(self, message: Any) -> Refusal | None:
        try:
            data = _mapped(message)
        except JobError as error:
            return Refusal(str(error))
        if self._group is None:
            meeting, node, nodes = self._place
            self._group = c10d.ProcessGroupGloo(store.connect(meeting), node, nodes, store.TIMEOUT)
        for piece in torch.frombuffer(data, dtype=torch.uint8).split(_PIECE_BYTES):
            self._group.broadcast(piece, message.source).wait()  # type: ignore[attr-defined]
        return None


def _mapped(order: Carry) -> mmap.mmap:
    if (growth := order.size_bytes - os.fstat(order.memory.fileno()).st_size) > 0:
        memory.require(growth, _PURPOSE)
        memory.allocate(order.memory, 0, order.size_bytes, _PURPOSE)
    return mmap.mmap(order.memory.fileno(), order.size_bytes, mmap.MAP_SHARED | mmap.MAP_POPULATE)
