"""Tells the user of failures: once, with their outcome, and with how long the run stood still."""

from ...actors.phases import Phase
from ..plan import count
from .commands import Outbox, Print
from .failure import Failure


class Outage:
    """The time from a failure until consumers are in the loop again."""

    def __init__(self, out: Outbox) -> None:
        self._out = out
        self._failure: Failure | None = None
        self._since_s = 0.0

    def on_retry(self, failure: Failure) -> None:
        if failure.phase == Phase.AFTER_THE_LOOP:  # The rerun may well pass, with no steps to take.
            self._out.append(Print(details=(failure.detail,)))
        if self._failure:
            self._out.append(Print(f"{self._failure}; trying again"))
        else:
            self._since_s = self._out.now_s
        self._failure = failure

    def on_halved(self, failure: Failure, microbatch: int) -> None:
        self._out.say(
            "halved",
            f"step {failure.step} ran out of memory, so the microbatch is now {microbatch}; "
            "batch norm and dropout results may change",
            "yellow",
            microbatch=microbatch,
        )

    def on_entered(self, step: int, reused: int) -> None:
        failure, self._failure = self._failure, None
        if failure is None:
            return
        seconds = self._out.now_s - self._since_s
        self._out.say(
            "recovered",
            f"{failure}; continued from step {step} in {seconds:.2f} s, "
            f"{count(reused, 'sample')} reused",
            "yellow",
            cause=failure.cause,
            step=step,
            seconds=round(seconds, 4),
            samples_reused=reused,
        )

    def abandon(self) -> None:
        """A pause or a stop has come before the recovery."""
        failure, self._failure = self._failure, None
        if failure:
            self._out.append(Print(str(failure)))

    def on_lasting(self, streak: list[Failure]) -> None:
        self._failure = None
        times = f" ({len(streak)} failures in a row)" if len(streak) > 1 else ""
        details = tuple(each.detail for each in streak)
        self._out.append(Print(f"{streak[-1]}{times}", "red", details))
