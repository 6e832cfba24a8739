"""Accounts for the time in which a run made no new step, after a fault or for a replacement.

The time is split into parts, so that a slow recovery can come with the advice that would help.
"""

from typing import Any

from tenure.loop.protocol import Entered

PARTS = ("detection", "process", "process group", "set-up", "restore", "first step", "replay")
_WORTH_ADVICE_S = 1.0
_WARM = "`--standby warm` would do that ahead"
_ADVICE = {
    "detection": "a hang is noticed sooner with a shorter step_timeout",
    "process": "a template may still have been importing; "
    "if the import warned of something, move that into a function",
    "process group": "a standby that is ready has formed it ahead",
    "set-up": f"{_WARM}, up to any read of a job's run.state",
    "restore": "keep only what the training changes",
    "first step": f"if it compiles or tunes kernels, {_WARM}",
    "replay": "a smaller snapshot_every leaves less to replay",
}


class Delay:
    """A stopwatch that books the time since its last reading to one of the `PARTS`."""

    def __init__(self, since_s: float, now_s: float) -> None:
        """The training stopped at `since_s`, and the old consumers were gone at `now_s`."""
        self.parts = dict.fromkeys(PARTS, 0.0) | {"detection": now_s - since_s}
        self.is_over = self.has_entered = False
        self.is_rehearsed = False
        """A standby that had rehearsed has taken over, so its first step was like any other."""
        self._at_s = now_s
        self._steps = 0

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    def on_entered(self, entered: Entered, now_s: float) -> None:
        """Books what the rank has timed itself, and the rest to starting its process."""
        self.has_entered = True
        self._spend("process", now_s)
        for name, seconds in entered.seconds.items():
            seconds = min(seconds, self.parts["process"])
            self.parts[name] += seconds
            self.parts["process"] -= seconds

    def on_step(self, now_s: float) -> None:
        self._spend("replay" if self._steps else "first step", now_s)
        self._steps += 1

    def end(self, now_s: float) -> None:
        if self.has_entered:
            self.on_step(now_s)
        self.is_over = True

    def fields(self) -> dict[str, Any]:
        return {"parts": {name: round(seconds, 4) for name, seconds in self.parts.items()}}

    def describe(self, has_advice: bool = True) -> str:
        """Returns the time as text. A long one also says where it went, and what would help."""
        text, largest = f"{self.seconds:.2f} s", max(self.parts, key=lambda name: self.parts[name])
        if self.seconds < _WORTH_ADVICE_S:
            return text
        shown = (f"{name} {s:.2f}" for name, s in self.parts.items() if s >= self.seconds / 20)
        is_advised = has_advice and self.parts[largest] > self.seconds / 2
        is_advised &= not (self.is_rehearsed and largest == "first step")
        advice = f"; {largest}: {_ADVICE[largest]}" if is_advised else ""
        return f"{text} ({', '.join(shown)}{advice})"

    def _spend(self, part: str, now_s: float) -> None:
        if not self.is_over:
            self.parts[part] += max(now_s - self._at_s, 0.0)
            self._at_s = now_s
