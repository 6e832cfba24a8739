"""Accounts for the time in which a run made no new step, after a fault or for a replacement.

The time is split into parts, so that a slow recovery can come with the advice that would help.
"""

from typing import Any

from tenure.job import wording
from tenure.loop.protocol import Entered

PARTS = ("detection", "process", "process group", "set-up", "restore", "first step", "replay")
_WORTH_PARTS_S = 1.0
_WORTH_ADVICE_S = 5.0


def _advice_on(part: str) -> str:
    """Returns what would shorten this one of the `PARTS`, or an empty string if nothing would."""
    warm = "`--standby warm` would do that ahead"
    return {
        "detection": f"a lower {wording.policy('step_timeout', 'SECONDS')} notices a hang sooner",
        "process": "libraries may still have been importing",
        "process group": "",
        "set-up": wording.pick(job=f"{warm}, up to any read of run.state", script=warm),
        "restore": wording.pick(job="keep only what the training changes", script=""),
        "first step": f"if it compiles or tunes kernels, {warm}",
        "replay": f"a lower {wording.policy('snapshot_every', 'STEPS')} leaves less to repeat",
    }[part]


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
        if self.seconds < _WORTH_PARTS_S:
            return text
        shown = (f"{name} {s:.2f}" for name, s in self.parts.items() if s >= self.seconds / 20)
        is_advised = has_advice and self.parts[largest] > max(self.seconds / 2, _WORTH_ADVICE_S)
        is_advised &= not (self.is_rehearsed and largest == "first step")
        cure = _advice_on(largest)
        advice = f"; {largest}: {cure}" if is_advised and cure else ""
        return f"{text} ({', '.join(shown)}{advice})"

    def _spend(self, part: str, now_s: float) -> None:
        if not self.is_over:
            self.parts[part] += max(now_s - self._at_s, 0.0)
            self._at_s = now_s
