"""Works out how much of the GPUs' memory standbys may have, beside these consumers.

A standby is started only if what it is expected to need is to spare. A replacement's may need more
than the running code suggests, so each is also given an allowance that its allocator enforces.
"""

from collections.abc import Sequence

from tenure.actors.consumer.protocol import GpuAllowance
from tenure.data.slots.memory import format_bytes
from tenure.supervisor.node import gpus
from tenure.supervisor.node.member import Member

_CONTEXT_BYTES = 1 << 30  # A CUDA context with its libraries and NCCL's buffers.
_MARGIN = 0.25  # A later batch or an evaluation may exceed the consumers' peak by this share.


class GpuBudget:
    """Compares each GPU's free memory with the peak of the consumers that use it."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._used = {m.rank: m.metered.gpu for m in members if m.metered.gpu}
        consumers = {m.record.name: (m.child.pid, m.metered.gpu) for m in members if m.metered.gpu}
        self._free_bytes = {
            each["uuid"]: each["total_bytes"] - each["used_bytes"]
            for each in (gpus.Gpus().read(consumers) if consumers else ())
            if each["used_bytes"] is not None
        }

    def is_exclusive(self) -> bool:
        """Whether a consumer's GPU would refuse a second process."""
        return bool(self._used) and gpus.are_exclusive([each.uuid for each in self._used.values()])

    def lack(self, copies: int) -> str:
        """Returns why a context and so many copies of each consumer would not fit, if not."""
        for rank, own in self._used.items():
            if (allowance := self.allowance(rank)) is None:
                return "NVML does not say how much of the GPU's memory is free"
            wanted = copies * max(own.peak_bytes, own.reserved_bytes)
            if (short := wanted - allowance.size_bytes) > 0:
                free = self._free_bytes[own.uuid]
                return (
                    f"that needs {format_bytes(free + short)} of free GPU memory, and there is "
                    f"{format_bytes(free)}"
                )
        return ""

    def allowance(self, rank: int) -> GpuAllowance | None:
        """Returns what this rank's standby may allocate. It is negative if no context would fit."""
        own = self._used.get(rank)
        if own is None or own.uuid not in self._free_bytes:
            return None
        sharing = [each for each in self._used.values() if each.uuid == own.uuid]
        # A consumer that has emptied its cache will want that memory back.
        kept = sum(max(int((1 + _MARGIN) * e.peak_bytes) - e.reserved_bytes, 0) for e in sharing)
        kept = max(kept, sum(int(_MARGIN * each.peak_bytes) for each in sharing))
        spare = (self._free_bytes[own.uuid] - kept) // len(sharing)
        return GpuAllowance(own.uuid, spare - _CONTEXT_BYTES)
