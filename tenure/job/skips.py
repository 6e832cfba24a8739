"""The steps that a run passes over. Their numbers and their samples are used up all the same."""

import re
from collections.abc import Iterable
from typing import Any

import attrs

from tenure.job.errors import JobError

Span = tuple[int, int]
"""The first and the last step."""


def parse_span(text: str) -> Span:
    match = re.fullmatch(r"(\d+)(?:[-–](\d+))?", text.strip())
    first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 0 < first <= last:
        raise JobError(f"--skip takes a step or a range of steps, such as 209-215; not {text!r}")
    return first, last


def name_spans(spans: Iterable[Span]) -> str:
    return ", ".join(f"{first}" + f"-{last}" * (last > first) for first, last in spans)


@attrs.frozen
class Skips:
    asked: tuple[Span, ...] = ()
    bad: tuple[int, ...] = ()
    """Those that broke `loss_limit`."""

    def __contains__(self, step: int) -> bool:
        return step in self.bad or any(first <= step <= last for first, last in self.asked)

    def after(self, step: int) -> list[Span]:
        return [(max(first, step + 1), last) for first, last in self.asked if last > step]

    def with_asked(self, spans: Iterable[Span]) -> "Skips":
        return Skips(tuple(sorted({*self.asked, *spans})), self.bad)

    def with_bad(self, step: int) -> "Skips":
        return Skips(self.asked, (*self.bad, step))

    def back_to(self, step: int, forget_asked: bool = False) -> "Skips":
        """A later step may have another loss the next time."""
        earlier = tuple((first, min(last, step)) for first, last in self.asked if first <= step)
        bad = tuple(each for each in self.bad if each <= step)
        return Skips(earlier if forget_asked else self.asked, bad)

    def bad_in_a_row(self, step: int) -> int:
        """How many have been passed over for their loss since the last update before this step."""
        count = 0
        while (step := step - 1) in self:
            count += step in self.bad
        return count

    def to_block(self) -> dict[str, Any]:
        skips = {"asked": list(map(list, self.asked)), "bad": list(self.bad)}
        return {"skips": skips} if self.asked or self.bad else {}

    @classmethod
    def from_block(cls, block: dict[str, Any]) -> "Skips":
        skips = block.get("skips", {"asked": (), "bad": ()})
        return cls(tuple((first, last) for first, last in skips["asked"]), tuple(skips["bad"]))
