"""Tells the user how much of this host's memory the snapshots take, and what does not fit."""

from tenure.data.slots.memory import format_bytes
from tenure.state.buffers import local_disk
from tenure.supervisor.node.snapshots import Snapshot
from tenure.supervisor.records.journal import Journal

_WORTH_RECORDING_BYTES = 1 << 20
_WORTH_PRINTING_BYTES = 256 << 20
_GROWTH = 1.25  # An optimizer makes its state only in the first step, so the first total is low.


class MemoryReport:
    """Speaks at the first snapshot, and again whenever the total has grown by much."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._said_bytes = 0
        self._said_costs: set[str] = set()

    def note(self, snapshot: Snapshot) -> None:
        memories = snapshot.memories.values()
        headers = [each.header() for each in memories]
        frozen_bytes = sum(each.frozen_bytes for each in headers)
        changing_bytes = sum(each.end for each in headers)
        total_bytes = frozen_bytes + 2 * changing_bytes
        if total_bytes >= max(_GROWTH * self._said_bytes, _WORTH_RECORDING_BYTES):
            parts = f"two copies of the {format_bytes(changing_bytes)} that changes"
            if frozen_bytes:
                parts += f", and one of the {format_bytes(frozen_bytes)} that is frozen"
            verb = "now take" if self._said_bytes >= _WORTH_PRINTING_BYTES else "take"
            is_printed = total_bytes >= _WORTH_PRINTING_BYTES
            tell = self._journal.say if is_printed else self._journal.record
            tell(
                "snapshot_memory",
                f"the snapshots for quick restarts {verb} {format_bytes(total_bytes)} of this "
                f"host's memory: {parts}",
                total_bytes=total_bytes,
                frozen_bytes=frozen_bytes,
                changing_bytes=changing_bytes,
            )
            self._said_bytes = total_bytes
        if on_disk_bytes := sum(each.frozen_on_disk_bytes for each in headers):
            cost = "restarts and checkpoints read them from there, and take longer"
            self._warn(f"{format_bytes(on_disk_bytes)} of frozen weights", cost)
        if on_disk := [each.header().end for each in memories if each.is_on_disk]:
            cost = "snapshots take longer and so come less often, and a restart replays more steps"
            self._warn(f"a snapshot of {format_bytes(sum(on_disk))}", cost)

    def _warn(self, what: str, cost: str) -> None:
        if cost not in self._said_costs:
            self._said_costs.add(cost)
            self._journal.warn(
                f"there is too little free memory for {what}, so Tenure uses the disk under "
                f"{local_disk()} instead: {cost}. Give the run more memory to avoid that"
            )
