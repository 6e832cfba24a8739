"""One consumer of an attempt, as its own host's supervisor knows it."""

import asyncio
import time
from collections.abc import Callable

import attrs

from tenure.actors.consumer.protocol import Failed, Halted, Metered, Returned
from tenure.actors.runtime.child import Child
from tenure.job.errors import Kind
from tenure.supervisor.limits import LIMITS
from tenure.supervisor.node import dying
from tenure.supervisor.node.context import ActorRecord
from tenure.supervisor.policy.failure import Sighting

_POLL_S, _LARGE_BYTES = 0.02, 512 << 20
_HALT_GRACE_S = 5.0
_EXIT_GRACE_S = 60.0  # For the user's exit handlers, which may be uploading a run's records.


@attrs.define
class Member:
    rank: int
    seat: ActorRecord
    child: Child
    began_s: float = attrs.Factory(time.monotonic)
    metered: Metered = attrs.Factory(Metered)
    outcome: Failed | Halted | Returned | None = None
    died_s: float | None = None

    async def attend(self, is_urgent: Callable[[], bool]) -> None:
        """Notes when it dies. If that is urgent, it counts as gone while its memory is freed."""
        child, most_bytes = self.child, 0
        while child.alive and child.pid:
            if (size_bytes := dying.resident_bytes(child.pid)) is None:
                self.died_s = self.died_s or time.monotonic()
                if is_urgent() and (status := dying.final_status(child.pid)):
                    return child.bury(status, most_bytes)
            most_bytes = max(most_bytes, size_bytes or 0)
            await asyncio.sleep(_POLL_S if most_bytes > _LARGE_BYTES else 1.0)

    async def sight(self) -> Sighting:
        """Where it is while the ranks hang. A stopped one goes on, to write its stack."""
        child = self.child
        child.on_hang = lambda *_: None
        stopped, phase = child.stopped, child.reading().phase
        return Sighting(self.rank, stopped, phase, await child.stack())

    async def stop(self, all_returned: bool) -> None:
        """It may still be alive afterwards, if it is stuck in the kernel."""
        outcome, grace_s = self.outcome, 0.0
        if all_returned or (isinstance(outcome, Failed) and outcome.kind is Kind.CLEAN_EXIT):
            grace_s = _EXIT_GRACE_S
        elif isinstance(outcome, Halted):
            grace_s = _HALT_GRACE_S
        await self.child.stop(grace_s, LIMITS.lingering_s)
