"""Tells the user of failures: once, with their outcome, and with how long the run stood still."""

import time

from ..actors.phases import Phase
from .journal import Journal
from .plan import count
from .recovery import Failure


class Outage:
    """The time from a failure until consumers are in the loop again."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._failure: Failure | None = None
        self._since_s = 0.0

    def on_retry(self, failure: Failure) -> None:
        if failure.phase == Phase.AFTER_THE_LOOP:  # The rerun may well pass, with no steps to take.
            self._journal.show_once(failure.detail)
        if self._failure:
            self._journal.console.say(f"{self._failure}; trying again", "yellow")
        else:
            self._since_s = time.monotonic()
        self._failure = failure

    def on_halved(self, failure: Failure, microbatch: int) -> None:
        self._journal.say(
            "halved",
            f"step {failure.step} ran out of memory, so the microbatch is now {microbatch}; "
            "batch norm and dropout results may change",
            "yellow",
            microbatch=microbatch,
        )

    def on_entered(self, step: int, reused: int) -> float | None:
        """Returns how long the outage took, if there was one."""
        failure, self._failure = self._failure, None
        if failure is None:
            return None
        seconds = time.monotonic() - self._since_s
        self._journal.say(
            "recovered",
            f"{failure}; continued from step {step} in {seconds:.2f} s, "
            f"{count(reused, 'sample')} reused",
            "yellow",
            cause=failure.cause,
            step=step,
            seconds=round(seconds, 4),
            samples_reused=reused,
        )
        return seconds

    def abandon(self) -> None:
        """A pause or a stop has come before the recovery."""
        failure, self._failure = self._failure, None
        if failure:
            self._journal.console.say(str(failure), "yellow")

    def on_lasting(self, streak: list[Failure], failure: Failure) -> None:
        self._failure = None
        for each in streak:
            self._journal.show_once(each.detail)
        times = f" ({len(streak)} failures in a row)" if len(streak) > 1 else ""
        self._journal.console.say(f"{failure}{times}", "red", error=True)
