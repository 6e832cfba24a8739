"""Decides which steps are skipped, and tells the user of each of them once.

A step is skipped because a rewind asked for that, or because its loss broke the job's limit under
`on_bad_loss="skip"`.
"""

from tenure.job.declaration import Policy
from tenure.job.skips import Skips
from tenure.supervisor.policy.commands import Outbox
from tenure.supervisor.policy.events import StepSkipped
from tenure.supervisor.policy.failure import Failure


class Skipping:
    """Holds the run's skips, which go to the consumers with each attempt."""

    def __init__(self, out: Outbox, skips: Skips, step: int) -> None:
        self.skips = skips
        self._out = out
        self._told = step
        """Skips up to this step are not reported, since a restart passes over them again."""

    def go_back(self, step: int, skips: Skips | None = None) -> None:
        """Takes on a rewind's skips, or else forgets the bad losses that came after `step`."""
        self.skips, self._told = skips or self.skips.back_to(step), step

    def on_failure(self, failure: Failure, policy: Policy) -> bool:
        """Marks the failed step to be skipped if the policy wants that, and returns whether."""
        is_wanted = failure.is_bad_loss and failure.in_step and policy.on_bad_loss == "skip"
        if not is_wanted or self.skips.bad_in_a_row(failure.step) >= policy.retries:
            return False
        self.skips = self.skips.with_bad(failure.step)
        self._told = min(self._told, failure.step - 1)
        return True

    def on_skipped(self, event: StepSkipped) -> None:
        if (step := event.skipped.step) > self._told:
            self._told, is_bad = step, step in self.skips.bad
            why = "for its loss" if is_bad else "as asked"
            self._out.say(
                "skipped",
                f"skipped step {step} {why}: {event.skipped.named}",
                "yellow",
                step=step,
                cause="loss_limit" if is_bad else "rewind",
                samples=event.skipped.samples,
            )
