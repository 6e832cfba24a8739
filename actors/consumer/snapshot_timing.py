"""This module decides when a rank takes a snapshot, which `snapshotter` then does.

A snapshot is *needed* where the run could not go on without one, or would break a promise. It is
*affordable* while snapshots take only a small fraction of the time. Several ranks take each
snapshot together, so whether one is needed must depend only on what all ranks know.

The samples of the steps since the last snapshot are retained in their slots. When no more fit, a
snapshot frees them if it is cheap. Otherwise they are let go, and a restart loads them again.
"""

import math
import statistics
import time
from collections import deque
from collections.abc import Container

from tenure.actors.consumer.protocol import SpareBuffer
from tenure.job.kinds import SourceKind
from tenure.job.schedule import Position
from tenure.loop.protocol import Assignment
from tenure.state.tracking import loader_workers

_BUDGET = 0.018  # The share of the time for optional snapshots, which are to stay under 2%.
_FIRST_SNAPSHOTS = 3
# The same for sending them to other hosts, which holds nobody up but does use the network.
_SENDING_BUDGET = 0.1
_REPLAY_S = 5.0  # A replay goes for this long without an optional snapshot.
_QUICK_S = 0.05
_CHEAP_S = 0.01
_LARGE_STEP_BYTES = 4 << 20
_PAGES_PER_SNAPSHOT_BYTES = 2 << 20  # A quick snapshot costs about as much as these new pages.
_BYTES_PER_S = 20e9  # About what PCIe 4 carries, and more than one core copies.


class SnapshotTiming:
    """Knows a rank's last snapshot and what its snapshots cost, and so when one is due."""

    def __init__(self, assignment: Assignment) -> None:
        self.last: Position | None = None
        """The position of the newest snapshot."""
        self.asked = False
        """A lone rank is to take a snapshot at the next boundary, whatever it costs."""
        self.waited_s = 0.0
        """How long the rank has waited for samples since the newest snapshot."""
        self.changing_bytes = 0
        """The size of the last snapshot's buffer."""
        self._assignment = assignment
        self._most_steps_between = assignment.policy.snapshot_every or 1 << 62
        if assignment.audit:  # `tenure check` must not see steps replayed.
            self._most_steps_between = min(self._most_steps_between, assignment.retained_steps)
        self._let_go_step = 0
        """The last step whose slots were freed without a snapshot."""
        self._costs_s: deque[float] = deque(maxlen=_FIRST_SNAPSHOTS + 3)
        self._taken_s = time.perf_counter()
        self._scored_step = assignment.attempt.start.step - 1
        """The last step that logged the number by which `keep_best` ranks checkpoints."""
        self._is_candidate = False
        """The present step may turn out to be the best."""

    def on_logged(self, position: Position, names: Container[str]) -> None:
        """Notes whether a commit has logged the number of `keep_best`, and so needs a snapshot.

        A number that is logged in every step does not force one, as that would cost too much.
        """
        best = self._assignment.policy.keep_best
        is_scored = best is not None and best[0] in names
        self._is_candidate = is_scored and self._scored_step < position.step - 1
        self._scored_step = position.step if is_scored else self._scored_step

    def on_taken(self, position: Position, started_s: float, late_bytes: int) -> None:
        """Notes a snapshot, of which a GPU will copy `late_bytes` during the next step."""
        self.last = position
        self.asked = False
        self.waited_s = 0.0
        self._taken_s = time.perf_counter()
        # What overlaps the forward pass is not free: it holds up the optimizer if it is slow.
        self._costs_s.append(self._taken_s - started_s + late_bytes / _BYTES_PER_S)

    def is_awaited(self, position: Position) -> bool:
        """Returns whether the run cannot go on until a snapshot covers this position."""
        is_at_horizon = self._assignment.schedule.horizon(position) == position.step
        has_left_loop = self._assignment.is_script and position.evaluated
        return (
            is_at_horizon
            or has_left_loop
            or (self._assignment.schedule.kind is SourceKind.STREAMED and position.ends_epoch)
        )

    def is_needed(self, position: Position) -> bool:
        """Returns whether the run would stall, or break a promise, without a snapshot here."""
        return position != self.last and (
            self.last is None
            or self.asked
            or position.step - self.last.step >= self._most_steps_between
            or position.evaluated
            or self.is_awaited(position)
            or self._is_candidate
            or self._assignment.policy._is_checkpointed(position.step)
        )

    def is_affordable(self, step: int, spare: SpareBuffer | None) -> bool:
        """Returns whether an optional snapshot after this step is worth its time.

        `spare` is the buffer that it would go into, if the rank has one yet.
        """
        # A buffer's first use costs several times its later ones, so the first few are left out.
        costs_s = list(self._costs_s)[_FIRST_SNAPSHOTS:][-3:]
        # Until then the size gives a guess, which keeps a large state's out of a recovery.
        cost_s = statistics.median_low(costs_s) if costs_s else self.changing_bytes / _BYTES_PER_S
        if cost_s < _CHEAP_S and (self._are_slots_full(step) or loader_workers.wants_snapshot()):
            return True
        if spare is None:
            return False
        if cost_s < self.waited_s and self._retains_new_slots(step):
            return True
        since_s = time.perf_counter() - self._taken_s
        # A new process's first snapshots are its slowest, and a recovery should not wait for them.
        attempt = self._assignment.attempt
        if step <= attempt.highest_step and attempt.until is None and since_s < _REPLAY_S:
            return False
        return cost_s <= _BUDGET * since_s and spare.sending_s <= _SENDING_BUDGET * since_s

    def let_go(self, step: int) -> bool:
        """Returns whether the slots up to this step must be freed, with no snapshot of it."""
        if is_due := self._are_slots_full(step):
            self._let_go_step = step
        return is_due

    def is_quick(self) -> bool:
        """Returns whether a snapshot at the next boundary is known to take almost no time."""
        return max(list(self._costs_s)[-3:], default=_QUICK_S) < _QUICK_S

    def _retains_new_slots(self, step: int) -> bool:
        """Returns whether the steps since the last snapshot take more new slots than they should.

        A page's first use costs the workers several times as much as a later one. So a loop that
        waits for large samples spends some of that wait on snapshots, and takes up slots gradually.
        Their number grows with the root of the steps, at which the two costs are about equal.
        """
        start, step_bytes = self._assignment.attempt.start, self._assignment.step_bytes
        if step_bytes < _LARGE_STEP_BYTES:
            return False
        most = 1 + math.isqrt((step - start.step) * _PAGES_PER_SNAPSHOT_BYTES // step_bytes)
        return step - (self.last or start).step > most

    def _are_slots_full(self, step: int) -> bool:
        freed_step = max(self.last.step if self.last else 0, self._let_go_step)
        return step - freed_step >= self._assignment.retained_steps
