"""The steps that a run skips. Their numbers and their samples are used up all the same."""

import re
from collections.abc import Iterable
from typing import Any

import attrs

from tenure.job.errors import JobError

Span = tuple[int, int]
"""A range of steps, as its first and its last."""


def parse_span(text: str) -> Span:
    """Reads the value of `--skip`, such as "209" or "209-215"."""
    match = re.fullmatch(r"(\d+)(?:[-–](\d+))?", text.strip())
    first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 0 < first <= last:
        raise JobError(f"--skip takes a step or a range of steps, such as 209-215; not {text!r}")
    return first, last


def name_spans(spans: Iterable[Span]) -> str:
    """Returns spans as text, such as "7, 209-215"."""
    return ", ".join(f"{first}-{last}" if last > first else f"{first}" for first, last in spans)


@attrs.frozen
class Skips:
    """All the steps that a run skips. `step in skips` says whether a step is one of them."""

    asked: tuple[Span, ...] = ()
    """The steps that the user has named with `--skip`."""
    bad: tuple[int, ...] = ()
    """The steps whose loss broke `loss_limit`, under `on_bad_loss="skip"`."""

    def __contains__(self, step: int) -> bool:
        return step in self.bad or any(first <= step <= last for first, last in self.asked)

    def after(self, step: int) -> list[Span]:
        """Returns the parts of the asked spans that come after this step."""
        return [(max(first, step + 1), last) for first, last in self.asked if last > step]

    def with_asked(self, spans: Iterable[Span]) -> "Skips":
        return Skips(tuple(sorted({*self.asked, *spans})), self.bad)

    def with_bad(self, step: int) -> "Skips":
        return Skips(self.asked, (*self.bad, step))

    def back_to(self, step: int, forget_asked: bool = False) -> "Skips":
        """Returns the skips for a run that has gone back to this step.

        Later bad steps are forgotten, since they may have another loss the next time. Later steps
        that the user named stay, unless `forget_asked` is set.
        """
        earlier = tuple((first, min(last, step)) for first, last in self.asked if first <= step)
        bad = tuple(each for each in self.bad if each <= step)
        return Skips(earlier if forget_asked else self.asked, bad)

    def bad_in_a_row(self, step: int) -> int:
        """Returns how many steps were skipped for their loss since the last update before this."""
        count = 0
        while (step := step - 1) in self:
            if step in self.bad:
                count += 1
        return count

    def to_block(self) -> dict[str, Any]:
        """Returns the key under which a checkpoint records the skips."""
        return {"skips": {"asked": list(map(list, self.asked)), "bad": list(self.bad)}}

    @classmethod
    def from_block(cls, block: dict[str, Any]) -> "Skips":
        """Reads the skips that a checkpoint has recorded."""
        skips = block["skips"]
        return cls(tuple((first, last) for first, last in skips["asked"]), tuple(skips["bad"]))
