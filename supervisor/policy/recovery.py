"""Decides what to do about a failure: try again, halve the microbatch, or give up."""

import attrs

from tenure.actors.runtime.restart import backoff_s
from tenure.job.errors import FailureKind
from tenure.supervisor.policy.failure import Failure

_FIRST_BACKOFF_S = 0.05
# Trying again would only repeat a failure of these kinds.
_FINAL = (
    FailureKind.REFUSAL,
    FailureKind.EXIT,
    FailureKind.CLEAN_EXIT,
    FailureKind.DATA,
    FailureKind.UNREAPED,
)


@attrs.frozen
class Retry:
    """Start a new attempt, after this pause."""

    delay_s: float = 0.0


@attrs.frozen
class Shrink:
    """Start a new attempt with this smaller microbatch."""

    microbatch: int


@attrs.frozen
class StopRetrying:
    """Fail or hold the run."""


class RecoveryPolicy:
    """Counts the failures that come with no progress between them.

    Only a step that was never committed before resets the count. Otherwise a job that always fails
    in the same step would be retried for ever, since each attempt replays the steps before it.
    """

    def __init__(self, highest_step: int) -> None:
        self.highest_step = highest_step
        self.streak: list[Failure] = []
        """The failures since the run last passed its highest step."""

    def on_commit(self, step: int) -> None:
        if step > self.highest_step:
            self.highest_step = step
            self.streak.clear()

    def on_failure(
        self, failure: Failure, retries: int, microbatch: int | None, share: int
    ) -> Retry | Shrink | StopRetrying:
        """Judges a failure. `microbatch` is None if the step may not be split further.

        `share` is the most samples that one rank has in a step.
        """
        # Neither a restart that the user asked for nor a lost host says anything about the job.
        if failure.kind in (FailureKind.REQUESTED, FailureKind.HOST):
            return Retry()
        splittable = (
            failure.kind is FailureKind.MEMORY and failure.in_step and microbatch is not None
        )
        if splittable and (size := min(microbatch or 0, share)) > 1:
            return Shrink(-(-size // 2))
        # A glitch passes, but the same samples and weights will give the same loss again.
        is_repeated = failure.is_bad_loss and any(
            each.is_bad_loss and each.step == failure.step for each in self.streak
        )
        self.streak.append(failure)
        final = splittable or is_repeated or failure.kind in _FINAL
        if final or len(self.streak) > retries:
            return StopRetrying()
        return Retry(backoff_s(len(self.streak), _FIRST_BACKOFF_S))
