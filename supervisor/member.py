"""One consumer of a term, as its own host's supervisor knows it."""

import time

import attrs

from ..actors.consumer.protocol import Failed, Halted, Metered, Returned
from ..actors.runtime.child import Child
from .context import Seat
from .recovery import Sighting

_HALT_GRACE_S = 5.0
_EXIT_GRACE_S = 60.0  # For the user's exit handlers, which may be uploading a run's records.


@attrs.define
class Member:
    rank: int
    seat: Seat
    child: Child
    began_s: float = attrs.Factory(time.monotonic)
    metered: Metered = attrs.Factory(Metered)
    outcome: Failed | Halted | Returned | None = None

    async def sight(self) -> Sighting:
        """Where it is while the ranks hang. A stopped one goes on, to write its stack."""
        child = self.child
        child.on_hang = lambda *_: None
        stopped, phase = child.stopped, child.reading().phase
        return Sighting(self.rank, stopped, phase, await child.stack())

    async def stop(self, all_returned: bool) -> None:
        outcome = self.outcome
        if all_returned or (isinstance(outcome, Failed) and outcome.kind == "clean exit"):
            await self.child.stop(_EXIT_GRACE_S)
        else:
            await self.child.stop(_HALT_GRACE_S if isinstance(outcome, Halted) else 0.0)
