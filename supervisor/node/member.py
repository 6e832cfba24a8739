"""What a host's supervisor knows of one consumer, and how it watches and ends that consumer."""

import asyncio
import time
from collections.abc import Callable

import attrs

from tenure.actors.consumer.protocol import Failed, Halted, Metered, Returned, StartAgain
from tenure.actors.runtime.child import Child
from tenure.job.allowances import Pace, allowance_s, state_bytes_within
from tenure.job.errors import FailureKind
from tenure.supervisor.limits import LIMITS
from tenure.supervisor.node import dying, priority
from tenure.supervisor.node.context import ActorRecord
from tenure.supervisor.policy.failure import Failure, RankStack

_LARGE_BYTES = 512 << 20  # From this size on, freeing a dead process's memory takes a while.
_POLL_S = 0.02
_HALT_GRACE_S = 5.0
_EXIT_GRACE_S = 60.0  # For the user's exit handlers, which may be uploading a run's records.


@attrs.define
class Member:
    """One rank of a `RankGroup`."""

    rank: int
    record: ActorRecord
    child: Child
    began_s: float = attrs.Factory(time.monotonic)
    metered: Metered = attrs.Factory(Metered)
    outcome: Failed | Halted | Returned | StartAgain | None = None
    """Its last message, once it has sent that."""
    died_s: float | None = None
    """When it was first seen to be dying, which may be well before the kernel reports its end."""
    peak_bytes: int = 0
    """The most memory that it has been seen to have, which includes the snapshots that it maps."""
    may_hold_exclusively: bool = True
    """It has not said that it is without ports, locks and devices, which outlast its memory."""

    @property
    def freeing_s(self) -> int:
        """How long the kernel may take to free its memory, before it reports the death."""
        return allowance_s(self.peak_bytes, Pace.MEMORY)

    def failure_of(self, failed: Failed) -> Failure:
        detail = failed.fault.traceback
        if failed.is_unexplained:
            detail += self.child.last_words()
        return Failure(
            actor=self.record.name,
            cause=failed.fault.summary,
            detail=detail,
            kind=failed.kind,
            rank=self.rank,
            phase=failed.phase,
            shortfall_bytes=failed.shortfall_bytes,
            on_gpu=failed.on_gpu,
            is_bad_loss=failed.is_bad_loss,
            exit_status=failed.exit_status,
        )

    async def watch_for_death(self, may_go_on: Callable[[], bool]) -> None:
        """Notes when the process begins to die.

        The kernel reports a death only after it has freed the memory, which takes long for a large
        process. If `may_go_on` says that nothing needs to wait for that, it counts as dead at once.
        """
        child = self.child
        while child.alive and child.pid:
            is_large = self.peak_bytes > _LARGE_BYTES
            if (size_bytes := dying.resident_bytes(child.pid)) is None:
                self.died_s = self.died_s or time.monotonic()
                if is_large and may_go_on() and (status := dying.final_status(child.pid)):
                    priority.lower(child.pid)  # The restore has more need of the core.
                    return child.on_reaped(status, self.peak_bytes)
            self.peak_bytes = max(self.peak_bytes, size_bytes or 0)
            await asyncio.sleep(_POLL_S if self.peak_bytes > _LARGE_BYTES else 1.0)

    async def stack(self) -> RankStack:
        """Returns where it is while the ranks hang. A stopped one is woken to write its stack."""
        child = self.child
        child.on_hang = lambda *_: None
        stopped, phase = child.stopped, child.last_beat().phase
        return RankStack(self.rank, stopped, phase, await child.stack())

    async def stop(self, all_returned: bool) -> None:
        """Ends it, with time to finish if it left of itself. One stuck in the kernel lives on."""
        outcome, grace_s = self.outcome, 0.0
        if all_returned or (isinstance(outcome, Failed) and outcome.kind is FailureKind.CLEAN_EXIT):
            grace_s = _EXIT_GRACE_S + allowance_s(state_bytes_within(self.peak_bytes), Pace.DISK)
        elif isinstance(outcome, Halted):
            grace_s = _HALT_GRACE_S
        await self.child.stop(grace_s, LIMITS.lingering_s + self.freeing_s)
