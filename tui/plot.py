"""One curve on a canvas. It goes through each stretch's least and greatest value."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import attrs
from textual.strip import Strip
from textual_hires_canvas import Canvas, HiResMode

from tenure.tui.text import ACCENT, BAD, FAINT, GOOD, OTHER, WARN

GUTTER = 7
_GREATEST = 1e306
MARKS = {
    "restart": ("✕", BAD),
    "replacement": ("▲", GOOD),
    "rewind": ("◀", OTHER),
    "skip": ("↷", WARN),
}

Points = Sequence[Sequence[float]]


@attrs.frozen
class Series:
    points: Points = ()
    marks: Sequence[Any] = ()
    colour: str = ACCENT
    is_log: bool = False
    """Values that are not above 0 are then left out."""
    cursor: float | None = None


def _short(value: float) -> str:
    for unit, scale in (("M", 1e6), ("k", 1e3)):
        if 1e3 * scale > abs(value) >= 10 * scale or (unit == "M" and 1e7 > abs(value) >= scale):
            return f"{value / scale:.3g}{unit}"
    return next(
        text
        for digits in (4, 3, 2, 1)
        if len(text := f"{value:.{digits}g}") < GUTTER or digits == 1
    )


class Plot(Canvas):
    def __init__(self) -> None:
        super().__init__(1, 1)
        self._shown = Series()

    def show(self, series: Series) -> None:
        if self._shown != series:
            self._shown = series
            self._draw()

    def on_canvas_resize(self) -> None:
        self._draw()

    def render_line(self, y: int) -> Strip:
        # The canvas leaves some segments without a style, which the NO_COLOR filter cannot take.
        return super().render_line(y).apply_style(self.rich_style).simplify()

    def _draw(self) -> None:
        self.reset(self.size)
        series, (width, height) = self._shown, self.size
        points = series.points
        if series.is_log:
            points = [(step, math.log10(value)) for step, value in points if value > 0]
        # The distance between the greatest floats would itself be too great for one.
        points = [(step, min(max(value, -_GREATEST), _GREATEST)) for step, value in points]
        if not points or width < 3 * GUTTER or not height:
            return
        rows = height - (height > 5)
        steps, values = zip(*points, strict=True)
        is_from_0 = series.colour == OTHER and not series.is_log
        low, high = min(0, *values) if is_from_0 else min(values), max(values)

        def across(step: float) -> float:
            share = (step - steps[0]) / (steps[-1] - steps[0] or 1)
            return float(GUTTER + share * (width - GUTTER - 0.5))

        def down(value: float) -> float:
            return float((high - value) / (high - low) if high > low else 0.5) * (rows - 0.25)

        self._draw_axes(rows, (low, high), (steps[0], steps[-1]))
        shown = [mark for mark in series.marks if steps[0] <= mark["step"] <= steps[-1]]
        rules = [(mark["step"], "┊", MARKS[mark["kind"]][1]) for mark in shown]
        if series.cursor is not None and steps[0] <= series.cursor <= steps[-1]:
            rules.append((series.cursor, "│", WARN))
        for (step, *looks), row in itertools.product(rules, range(rows)):
            self.set_pixel(int(across(step)), row, *looks)
        places = [(across(step), down(value)) for step, value in points]
        strokes = [(*a, *b) for a, b in itertools.pairwise([places[0], *places])]
        self.draw_hires_lines(strokes, HiResMode.BRAILLE, series.colour)
        for mark in shown:
            self.set_pixel(int(across(mark["step"])), 0, *MARKS[mark["kind"]])
        for step, value in (point for point in points if point[0] == series.cursor):
            self.set_pixel(int(across(step)), int(down(value)), "●", WARN)

    def _draw_axes(
        self, rows: int, values: tuple[float, float], steps: tuple[float, float]
    ) -> None:
        (low, high), (width, height) = values, self.size
        ticks = max(min(rows // 3, 6), 1)
        labelled = {round(at * (rows - 1) / ticks) for at in range(ticks + 1)}
        for row in labelled if high > low else [int((rows - 0.25) / 2)]:
            level = high - (high - low) * row / max(rows - 1, 1)
            self._label(
                0, row, _short(10**level if self._shown.is_log else level).rjust(GUTTER - 1)
            )
        ticks = max(min((width - GUTTER) // 24, int(steps[1] - steps[0])), 1)
        for at in range(ticks + 1) if rows < height else ():
            step = round(steps[0] + (steps[1] - steps[0]) * at / ticks)
            x = GUTTER + int(
                (step - steps[0]) / (steps[1] - steps[0] or 1) * (width - GUTTER - 0.5)
            )
            self._label(min(x, width - len(f"{step:,}")), rows, f"{step:,}")

    def _label(self, x: int, y: int, text: str) -> None:
        for at, character in enumerate(text, x):
            self.set_pixel(at, y, character, FAINT)
