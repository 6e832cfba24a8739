"""Tells the user of a failure, and of the recovery from it.

A job's failure is not printed until the recovery is over, because one line that gives the cause and
the time that was lost says more than two would. A script's is printed at once, with the traceback
that Python would print, since the script then runs from its top and repeats its output.
"""

from tenure.actors.phases import Phase
from tenure.job.errors import FailureKind
from tenure.loop.protocol import Entered
from tenure.supervisor.plan import Plan, count
from tenure.supervisor.policy.commands import Outbox, Print
from tenure.supervisor.policy.delay import Delay
from tenure.supervisor.policy.failure import Failure


class Outage:
    """Follows the time from a failure to the end of the first new step, and then reports it."""

    def __init__(self, out: Outbox, plan: Plan) -> None:
        self._is_script = plan.summary.is_script
        # The other hosts print only the recovery, so for them it must name the failure.
        self._names_failure = not self._is_script or plan.nodes > 1
        self._out = out
        self._failure: Failure | None = None
        self._delay = Delay(0.0, 0.0)
        self._start = self._reused = 0

    def on_retry(self, failure: Failure, since_s: float, retry: str = "") -> None:
        """Notes a failure that will be retried. The training has stood still since `since_s`.

        `retry` is a phrase such as "retry 2 of 3", if the failure has come before.
        """
        is_raised = self._is_script and failure.kind in (FailureKind.ERROR, FailureKind.MEMORY)
        # After the loop the rerun may well pass, with no steps to take.
        if is_raised or failure.phase == Phase.AFTER_THE_LOOP:
            self._out.append(Print(details=(failure.detail,)))
        if self._is_script:
            remark = retry or "some output may repeat"
            self._out.append(Print(f"{failure}; restarting the script ({remark})"))
        elif self._failure:
            self._out.append(Print(f"{self._failure}; trying again"))
        if not self._failure:
            self._delay = Delay(since_s, self._out.now_s)
        self._failure = failure

    def on_halved(self, failure: Failure, microbatch: int) -> None:
        self._out.say(
            "halved",
            f"step {failure.step} ran out of memory, so the microbatch is now {microbatch}; "
            "batch norm and dropout results may change",
            "yellow",
            microbatch=microbatch,
        )

    def on_entered(self, entered: Entered, step: int, reused: int, *, is_rehearsed: bool) -> None:
        if self._failure:
            self._delay.is_rehearsed = is_rehearsed
            self._delay.on_entered(entered, self._out.now_s)
            self._start, self._reused = step, reused

    def on_replayed(self) -> None:
        self._delay.on_step(self._out.now_s)

    def end(self, at_s: float, is_cut_short: bool = False) -> None:
        """Reports the recovery, if a failure is waiting for one and the loop has been entered.

        It is cut short if the new attempt ends before it has made a new step.
        """
        failure, delay = self._failure, self._delay
        if failure is None or not delay.has_entered:
            return
        self._failure = None
        delay.end(at_s)
        took = delay.describe(has_advice=failure.kind is not FailureKind.HOST)
        if is_cut_short:
            took = f"{delay.seconds:.2f} s"
        reused = "" if self._is_script else f", {count(self._reused, 'sample')} reused"
        but = ", but made no new step" if is_cut_short else ""
        message = f"continued from step {self._start} in {took}{reused}{but}"
        self._out.say(
            "recovered",
            f"{failure}; {message}" if self._names_failure else message,
            "yellow",
            cause=failure.cause,
            step=self._start,
            seconds=round(delay.seconds, 4),
            samples_reused=self._reused,
            **delay.fields(),
        )

    def abandon(self) -> None:
        """Prints the failure by itself, because a pause or a stop has come before the recovery."""
        failure, self._failure = self._failure, None
        if failure and not self._is_script:
            self._out.append(Print(str(failure)))

    def on_lasting(self, streak: list[Failure], advice: str = "") -> None:
        """Prints the failures that have made the run give up, with their tracebacks."""
        self._failure = None
        times = f" ({len(streak)} failures in a row)" if len(streak) > 1 else ""
        details = tuple(each.detail for each in streak)
        # A script's output since the first of them has pushed that traceback out of sight.
        self._out.append(Print(f"{streak[-1]}{times}", "red", details, repeats=self._is_script))
        if advice:
            self._out.append(Print(advice, style=""))
