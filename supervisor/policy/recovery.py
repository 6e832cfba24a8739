"""What to do about a failure: try again, halve the microbatch, or give up."""

import attrs

from tenure.actors.runtime.restart import backoff_s
from tenure.job.errors import Kind
from tenure.supervisor.policy.failure import Failure

_FINAL = (Kind.REFUSAL, Kind.EXIT, Kind.CLEAN_EXIT, Kind.DATA, Kind.UNREAPED)


@attrs.frozen
class Retry:
    delay_s: float = 0.0


@attrs.frozen
class Shrink:
    microbatch: int


@attrs.frozen
class StopRetrying:
    pass


class RecoveryPolicy:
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
        if failure.kind in (Kind.REQUESTED, Kind.HOST):
            return Retry()
        splittable = failure.kind is Kind.MEMORY and failure.in_step and microbatch is not None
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
        return Retry(backoff_s(len(self.streak), 0.05))
