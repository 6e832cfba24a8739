"""This module draws one curve in Braille dots, with its axes, its marks and a cursor."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import attrs
from textual.strip import Strip
from textual_hires_canvas import Canvas, HiResMode

from tenure.tui.text import ACCENT, BAD, FAINT, GOOD, OTHER, WARN

GUTTER = 7
"""The labels of the vertical axis take this many columns."""
_GREATEST = 1e306
MARKS = {
    "restart": ("✕", BAD),
    "replacement": ("▲", GOOD),
    "rewind": ("◀", OTHER),
    "skip": ("↷", WARN),
}
"""These are the glyph and the colour of each kind of event that is marked on a curve."""

Points = Sequence[Sequence[float]]
"""Each point is a step and a value, in the order of the steps."""


@attrs.frozen
class Series:
    """A `Series` is all that a plot shows. The plot redraws only when it gets a different one."""

    points: Points = ()
    marks: Sequence[Any] = ()
    colour: str = ACCENT
    is_log: bool = False
    """On a log scale, values that are not above 0 are left out."""
    includes_zero: bool = False
    """The vertical axis then reaches down to 0, so that small changes look small."""
    cursor: float | None = None


def _short(value: float) -> str:
    """Formats a label of the vertical axis so that it fits in the gutter."""
    if 1e6 <= abs(value) < 1e9:
        return f"{value / 1e6:.3g}M"
    if 1e4 <= abs(value) < 1e6:
        return f"{value / 1e3:.3g}k"
    for digits in (4, 3, 2):
        text = f"{value:.{digits}g}"
        if len(text) < GUTTER:
            return text
    return f"{value:.1g}"


class Plot(Canvas):
    """A `Plot` is a widget that draws one `Series`, scaled to fill it."""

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
        series = self._shown
        width, height = self.size
        points = series.points
        if series.is_log:
            points = [(step, math.log10(value)) for step, value in points if value > 0]
        # The values are clamped, since the distance between two huge floats could overflow.
        points = [(step, min(max(value, -_GREATEST), _GREATEST)) for step, value in points]
        if not points or width < 3 * GUTTER or not height:
            return
        rows = height - 1 if height > 5 else height  # A tall plot spares a row for the steps.
        steps, values = zip(*points, strict=True)
        low, high = min(values), max(values)
        if series.includes_zero:
            low = min(low, 0)

        def column_of(step: float) -> float:
            share = (step - steps[0]) / (steps[-1] - steps[0] or 1)
            return float(GUTTER + share * (width - GUTTER - 0.5))

        def row_of(value: float) -> float:
            return float((high - value) / (high - low) if high > low else 0.5) * (rows - 0.25)

        self._label_values(rows, low, high)
        if rows < height:
            self._label_steps(rows, steps[0], steps[-1])
        shown = [mark for mark in series.marks if steps[0] <= mark["step"] <= steps[-1]]
        rules = [(mark["step"], "┊", MARKS[mark["kind"]][1]) for mark in shown]
        if series.cursor is not None and steps[0] <= series.cursor <= steps[-1]:
            rules.append((series.cursor, "│", WARN))
        for step, glyph, style in rules:
            for row in range(rows):
                self.set_pixel(int(column_of(step)), row, glyph, style)
        places = [(column_of(step), row_of(value)) for step, value in points]
        # The first point is doubled, so that a curve of one point has a stroke too.
        strokes = [(*a, *b) for a, b in itertools.pairwise([places[0], *places])]
        self.draw_hires_lines(strokes, HiResMode.BRAILLE, series.colour)
        for mark in shown:
            self.set_pixel(int(column_of(mark["step"])), 0, *MARKS[mark["kind"]])
        for step, value in points:
            if step == series.cursor:
                self.set_pixel(int(column_of(step)), int(row_of(value)), "●", WARN)

    def _label_values(self, rows: int, low: float, high: float) -> None:
        ticks = max(min(rows // 3, 6), 1)
        labelled = {round(at * (rows - 1) / ticks) for at in range(ticks + 1)}
        if high <= low:  # A constant curve runs through the middle, and has only that label.
            labelled = {int((rows - 0.25) / 2)}
        for row in labelled:
            level = high - (high - low) * row / max(rows - 1, 1)
            value = 10**level if self._shown.is_log else level
            self._label(0, row, _short(value).rjust(GUTTER - 1))

    def _label_steps(self, row: int, first: float, last: float) -> None:
        width = self.size.width
        ticks = max(min((width - GUTTER) // 24, int(last - first)), 1)
        for at in range(ticks + 1):
            step = round(first + (last - first) * at / ticks)
            column = GUTTER + int((step - first) / (last - first or 1) * (width - GUTTER - 0.5))
            text = f"{step:,}"
            self._label(min(column, width - len(text)), row, text)

    def _label(self, x: int, y: int, text: str) -> None:
        for at, character in enumerate(text, x):
            self.set_pixel(at, y, character, FAINT)
