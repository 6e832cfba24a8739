"""This module draws curves in Braille dots, as lines of text, with their axes and their legend.

It knows nothing of Textual, so a command can print a chart to a plain terminal or a pipe. Where
several curves share a chart, each has a colour and also wears a symbol at intervals. So the legend
holds without colour too.
"""

import itertools
import math
import string
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from rich.text import Text

from tenure.tui.axes import step_labels, value_labels
from tenure.tui.text import ACCENT, BAD, FAINT, GOOD, OTHER, WARN, cells_line, line, plain

MARKS = {
    "restart": ("✕", BAD),
    "replacement": ("▲", GOOD),
    "rewind": ("◀", OTHER),
    "skip": ("↷", WARN),
}
"""These are the glyph and the colour of each kind of event that is marked on a curve."""
_SYMBOLS = "●◇■+○◆□*" + string.ascii_letters
_COLOURS = (ACCENT, "#ff9e64", GOOD, OTHER, BAD, "#c0caf5")
_SYMBOL_COLUMNS = 12
_LEAST_GUTTER = 5
_LEAST_COLUMNS = 8
_GREATEST, _LEAST = 1e300, 1e-300
_FLAT = 1e-9  # A curve that varies by less than this share of its size is drawn as a constant.
_BRAILLE = 0x2800
_DOTS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))
"""A Braille character has two columns of four dots, and these are their bits."""

Points = Sequence[Sequence[float]]
"""Each point is a step and a value, in the order of the steps."""
Cells = dict[tuple[int, int], tuple[str, str]]
"""These are the glyph and the style at each (column, row) that is not blank."""


@attrs.frozen
class Series:
    """A `Series` is one named curve. Its place in a chart decides its colour and its symbol.

    So a run that lacks a curve should keep its place, with no points.
    """

    name: str
    points: Points


@attrs.frozen
class Chart:
    """A `Chart` is some curves on one pair of axes. The first lies on top of the others."""

    series: Sequence[Series] = ()
    marks: Sequence[Mapping[str, Any]] = ()
    """Each has a `step`, and a `kind` that is one of `MARKS`."""
    is_log: bool = False
    """On a log scale, values that are not above 0 are left out."""
    includes_zero: bool = False
    """The vertical axis then reaches down to 0, so that small changes look small."""
    cursor: float | None = None
    step_unit: str = ""
    """What follows each label of the horizontal axis, if that does not count steps."""

    def draw(self, width: int, height: int) -> list[Text]:
        """Returns `height` lines of at most `width` columns, or none if there is nothing to draw.

        The last line is the horizontal axis, unless the chart is too low to spare it.
        """
        curves = [self._heights(each.points) for each in self.series]
        if not any(curves) or height < 1:
            return []
        rows = height - 1 if height > 3 else height
        steps, values = zip(*itertools.chain(*curves), strict=True)
        low, high = min(values), max(values)
        if self.includes_zero:
            low = min(low, 0)
        if high - low <= _FLAT * max(abs(low), abs(high), 1 if self.is_log else _LEAST):
            low = high
        labels = self._labels(rows, low, high)
        gutter = max(_LEAST_GUTTER, *(len(label) + 1 for label in labels.values()))
        if width - gutter < _LEAST_COLUMNS:
            return []
        scale = _Scale(width - gutter, rows, min(steps), max(steps), low, high)
        cells = self._cells(scale, curves)
        lines = [
            line(
                (f"{labels.get(row, ''):>{gutter - 1}} ", FAINT),
                cells_line(cells.get((column, row), (" ", "")) for column in range(scale.columns)),
            )
            for row in range(rows)
        ]
        if rows < height:
            axis = step_labels(scale.first, scale.last, scale.columns, self.step_unit)
            lines.append(line(" " * gutter, (axis, FAINT)))
        for each in lines:
            each.rstrip()
        return lines

    def _heights(self, points: Points) -> Points:
        """Returns the points that can be drawn, with each value as a height on the axis."""
        # The values are clamped, since the distance between two huge floats could overflow.
        least = _LEAST if self.is_log else -_GREATEST
        return [
            (step, math.log10(clamped) if self.is_log else clamped)
            for step, value in points
            if math.isfinite(value) and (value > 0 or not self.is_log)
            for clamped in [min(max(value, least), _GREATEST)]
        ]

    def _labels(self, rows: int, low: float, high: float) -> dict[int, str]:
        """Returns the vertical axis's labels by row. A constant has one, in the middle."""
        labelled = [rows // 2]
        if high > low and rows > 1:
            gaps = max(min(rows // 3, 6), 1)
            labelled = [round(at * (rows - 1) / gaps) for at in range(gaps + 1)]
        levels = [high - (high - low) * row / max(rows - 1, 1) for row in labelled]
        values = [10**level for level in levels] if self.is_log else levels
        return dict(zip(labelled, value_labels(values, self.is_log), strict=True))

    def _cells(self, scale: "_Scale", curves: Sequence[Points]) -> Cells:
        """Draws the rules, then the curves over them, and last the symbols and the marks."""
        marks = [mark for mark in self.marks if scale.first <= mark["step"] <= scale.last]
        rules = [(mark["step"], "┊", MARKS[mark["kind"]][1]) for mark in marks]
        if self.cursor is not None and scale.first <= self.cursor <= scale.last:
            rules.append((self.cursor, "│", WARN))
        cells: Cells = {
            (scale.column(step), row): (glyph, style)
            for step, glyph, style in rules
            for row in range(scale.rows)
        }
        dots: dict[tuple[int, int], int] = {}
        symbols: Cells = {}
        for at, points in reversed(list(enumerate(curves))):
            spans, (glyph, colour) = scale.spans(points), symbol(at)
            for x, (top, bottom) in spans.items():
                for y in range(top, bottom + 1):
                    place = x // 2, y // 4
                    dots[place] = dots.get(place, 0) | _DOTS[x % 2][y % 4]
                    cells[place] = chr(_BRAILLE + dots[place]), colour
            if spans and (len(curves) > 1 or len(points) == 1):
                symbols |= dict.fromkeys(_symbol_places(spans, at, len(curves)), (glyph, colour))
        cells |= symbols
        cells |= {(scale.column(mark["step"]), 0): MARKS[mark["kind"]] for mark in marks}
        for step, value in curves[0]:
            if step == self.cursor:
                cells[scale.column(step), scale.y(value) // 4] = "◉", WARN
        return cells


@attrs.frozen
class _Scale:
    """A `_Scale` turns steps and heights into dots, which count from the top left."""

    columns: int
    rows: int
    first: float
    last: float
    low: float
    high: float

    def x(self, step: float) -> int:
        return round((step - self.first) / (self.last - self.first or 1) * (2 * self.columns - 1))

    def column(self, step: float) -> int:
        return self.x(step) // 2

    def y(self, value: float) -> int:
        if self.high == self.low:
            return self.rows // 2 * 4 + 1
        return round((self.high - value) / (self.high - self.low) * (4 * self.rows - 1))

    def spans(self, points: Points) -> dict[int, tuple[int, int]]:
        """Returns, for each column of dots that a curve crosses, its top and its bottom dot."""
        places = [(self.x(step), self.y(value)) for step, value in points]
        spans: dict[int, tuple[int, int]] = {}
        # The first point is doubled, so that a curve of one point has a stroke too.
        for (x0, y0), (x1, y1) in itertools.pairwise(places[:1] + places):
            for x in range(x0, x1 + 1):
                shares = (max(x - 0.5 - x0, 0), min(x + 0.5, x1) - x0)
                ends = [round(y0 + (y1 - y0) * s / (x1 - x0)) for s in shares if x1 > x0]
                if abs(y1 - y0) <= x1 - x0 and ends:  # A gentle slope is one dot thick.
                    ends = [sum(ends) // 2]
                touched = [*(ends or (y0, y1)), *spans.get(x, ())]
                if x == x1:
                    touched.append(y1)
                spans[x] = min(touched), max(touched)
        return spans


def _symbol_places(spans: dict[int, tuple[int, int]], at: int, count: int) -> list[tuple[int, int]]:
    """Returns the cells in which curve number `at` wears its symbol.

    The curves take turns along the axis, so that even two equal ones both show.
    """
    period = 2 * max(_SYMBOL_COLUMNS, 2 * count)
    chosen = [x for x in spans if x % period == period * (2 * at + 1) // (2 * count)]
    return [(x // 2, sum(spans[x]) // 8) for x in chosen or [max(spans)]]


def symbol(at: int) -> tuple[str, str]:
    """Returns the symbol and the colour of a chart's curve number `at`."""
    return _SYMBOLS[at % len(_SYMBOLS)], _COLOURS[at % len(_COLOURS)]


def legend(names: Sequence[str], width: int) -> list[Text]:
    """Puts each curve's symbol before its name, in as many lines as that takes."""
    lines: list[Text] = []
    for at, name in enumerate(names):
        glyph, colour = symbol(at)
        entry = line(plain(f"{glyph} {name}", colour))
        if lines and lines[-1].cell_len + 3 + entry.cell_len <= width:
            lines[-1] = line(lines[-1], "   ", entry)
        else:
            lines.append(entry)
    return lines


def marks_legend(marks: Sequence[Mapping[str, Any]]) -> list[Text]:
    """Explains the glyph of each kind of mark that there is, such as a restart."""
    kinds = {mark["kind"] for mark in marks}
    return [line(MARKS[kind], (f" {kind}", FAINT)) for kind in MARKS if kind in kinds]
