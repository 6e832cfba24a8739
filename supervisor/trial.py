"""New code on trial: from the halt of the old consumers to the first commit of the new ones.

Until then nothing that the new code does is final. The snapshot that it started from stays pinned,
and its evaluation rows and logged numbers are kept apart.
"""

import contextlib
import time

from ..actors.errors import JobError
from ..actors.loop.protocol import RowKey
from ..actors.state.restoration import Restoration
from .journal import Journal
from .metrics import Metrics
from .plan import count
from .replacement import Replacement, Setup
from .snapshots import Snapshots


class Trial:
    def __init__(
        self,
        replacement: Replacement,
        before: Setup,
        snapshots: Snapshots,
        rows: dict[RowKey, bytes],
        halted_s: float,
    ) -> None:
        self.before = before
        self.pinned = snapshots.current
        self.rows = dict(rows) if replacement.same_code else {}
        self.logged: list[tuple[int, str, dict[str, float]]] = []
        self._changes = list(replacement.changes)
        self._verdict = replacement.verdict
        self._snapshots = snapshots
        self._halted_s = halted_s
        self._pause_s = 0.0
        self._pin = contextlib.ExitStack()
        self._pin.enter_context(snapshots.pinned(self.pinned))

    def on_entered(self, done: Restoration) -> None:
        self._pause_s = time.monotonic() - self._halted_s
        self._changes += done.changes
        self._changes += [f"{name} starts fresh" for name in done.missing]
        self._changes += [f"{name} is dropped" for name in done.unused]

    def on_halved(self, microbatch: int) -> None:
        self._changes.append(f"microbatch halved to {microbatch} for want of memory")

    def adopt(self, setup: Setup, step: int, held: int, journal: Journal, metrics: Metrics) -> None:
        """The new code took over after `step`, when the slots had `held` samples in them."""
        self._pin.close()
        for row in self.logged:
            metrics.add(*row)
        number, changes = setup.generation.number, list(dict.fromkeys(self._changes))
        reused = held if setup.data_generation is self.before.data_generation else 0
        result = {"generation": number, "step": step, "changes": changes}
        result |= {"pause_s": round(self._pause_s, 4), "samples_reused": reused}
        message = (
            f"generation {number} took over after step {step}: paused {self._pause_s:.2f} s, "
            f"{count(reused, 'sample')} reused; {'; '.join(changes) or 'nothing changed'}"
        )
        journal.say("replaced", message, "green", **result)
        self._verdict.set_result({"message": message, **result})

    def roll_back(self, error: JobError, journal: Journal) -> None:
        self._snapshots.return_to(self.pinned)
        self._pin.close()
        number, detail = self.before.generation.number, getattr(error, "detail", "")
        journal.say("rolled_back", f"back to generation {number}: {error}", "yellow", detail=detail)
        self._verdict.set_result(error)
