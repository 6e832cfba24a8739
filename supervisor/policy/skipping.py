"""Which steps are passed over, and telling the user of each one once."""

from tenure.job.declaration import Policy
from tenure.job.skips import Skips
from tenure.supervisor.policy.commands import Outbox
from tenure.supervisor.policy.events import PassedOver
from tenure.supervisor.policy.failure import Failure


class Skipping:
    def __init__(self, out: Outbox, skips: Skips, step: int) -> None:
        self.skips = skips
        self._out = out
        self._told = step

    def go_back(self, step: int, skips: Skips | None = None) -> None:
        self.skips, self._told = skips or self.skips.back_to(step), step

    def on_failure(self, failure: Failure, policy: Policy) -> bool:
        """Returns whether its step is to be skipped."""
        is_wanted = failure.is_bad_loss and failure.in_step and policy.on_bad_loss == "skip"
        if not is_wanted or self.skips.bad_in_a_row(failure.step) >= policy.retries:
            return False
        self.skips = self.skips.with_bad(failure.step)
        self._told = min(self._told, failure.step - 1)
        return True

    def on_passed_over(self, event: PassedOver) -> None:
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
