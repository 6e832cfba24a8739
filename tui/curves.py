"""Curves of the logged numbers and of throughput, with restarts and replacements marked."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.strip import Strip
from textual_hires_canvas import Canvas, HiResMode

from ..supervisor.records.console import number
from .text import ACCENT, BAD, FAINT, GOOD, OTHER, line, plain
from .widgets import entitle

_PLOT_WIDTH = 48
_MOST_PLOTS = 4
_GUTTER = 7
_MARKS = {"restart": ("✕", BAD), "replacement": ("▲", GOOD)}
THROUGHPUT = "samples/s"

Points = Sequence[Sequence[float]]


def _short(value: float) -> str:
    for unit, scale in (("M", 1e6), ("k", 1e3)):
        if 1e3 * scale > abs(value) >= 10 * scale or (unit == "M" and 1e7 > abs(value) >= scale):
            return f"{value / scale:.3g}{unit}"
    return next(
        text
        for digits in (4, 3, 2, 1)
        if len(text := f"{value:.{digits}g}") < _GUTTER or digits == 1
    )


class Curve(Canvas):
    def __init__(self) -> None:
        super().__init__(1, 1)
        self._shown: tuple[Points, Sequence[Any], str] = (), (), ""

    def show(self, points: Points, marks: Sequence[Any], colour: str) -> None:
        if self._shown != (points, marks, colour):
            self._shown = points, marks, colour
            self._draw()

    def on_canvas_resize(self) -> None:
        self._draw()

    def render_line(self, y: int) -> Strip:
        # The canvas leaves some segments without a style, which the NO_COLOR filter cannot take.
        return super().render_line(y).apply_style(self.rich_style).simplify()

    def _draw(self) -> None:
        self.reset(self.size)
        (points, marks, colour), (width, height) = self._shown, self.size
        if not points or width < 3 * _GUTTER or not height:
            return
        rows = height - (height > 5)
        steps, values = zip(*points, strict=True)
        low, high = min(0, *values) if colour == OTHER else min(values), max(values)

        def across(step: float) -> float:
            return float(
                _GUTTER + (step - steps[0]) / (steps[-1] - steps[0] or 1) * (width - _GUTTER - 0.5)
            )

        def down(value: float) -> float:
            return float((high - value) / (high - low) if high > low else 0.5) * (rows - 0.25)

        for row in {0, rows // 2, rows - 1} if rows > 5 else {0, rows - 1}:
            level = high - (high - low) * row / max(rows - 1, 1)
            self._label(0, row, _short(level).rjust(_GUTTER - 1))
        if rows < height:
            self._label(_GUTTER, rows, _short(steps[0]))
            self._label(width - len(_short(steps[-1])), rows, _short(steps[-1]))
        shown = [mark for mark in marks if steps[0] <= mark["step"] <= steps[-1]]
        for mark, row in itertools.product(shown, range(rows)):
            self.set_pixel(int(across(mark["step"])), row, "┊", _MARKS[mark["kind"]][1])
        places = [(across(step), down(value)) for step, value in points]
        strokes = [(*a, *b) for a, b in itertools.pairwise([places[0], *places])]
        self.draw_hires_lines(strokes, HiResMode.BRAILLE, colour)
        for mark in shown:
            self.set_pixel(int(across(mark["step"])), 0, *_MARKS[mark["kind"]])

    def _label(self, x: int, y: int, text: str) -> None:
        for at, character in enumerate(text, x):
            self.set_pixel(at, y, character, FAINT)


class Curves(Horizontal):
    """As many curves as fit. `first` chooses which."""

    def __init__(self) -> None:
        super().__init__(id="curves")
        self.first = 0
        self._shown: tuple[Mapping[str, Any], Mapping[str, Any]] = {}, {}

    def compose(self) -> ComposeResult:
        for _ in range(_MOST_PLOTS):
            yield Curve()

    def on_resize(self) -> None:
        self.show(*self._shown)

    def show(self, status: Mapping[str, Any], history: Mapping[str, Any]) -> None:
        self._shown = status, history
        speeds = history.get("samples_per_s", [])
        # The number that is logged most often is most likely the loss.
        series = sorted(history.get("curves", {}).items(), key=lambda item: -len(item[1]))
        series.append((THROUGHPUT, list(enumerate(speeds, 1 - len(speeds)))))
        count = max(min(self.size.width // _PLOT_WIDTH, len(series), _MOST_PLOTS), 1)
        for at, curve in enumerate(self.query(Curve)):
            curve.display = at < count
            if at >= count:
                continue
            name, points = chosen = series[(self.first + at) % len(series)]
            if chosen is series[-1]:
                title = line(f"{name} ", (number(status.get("samples_per_s", 0)), "bold"))
                entitle(curve, line(title, ("  by second", FAINT)))
                curve.show(points, (), OTHER)
                continue
            title = line(
                plain(name[:30]), (f" {number(status.get('logged', {}).get(name))}", "bold")
            )
            for kind, (glyph, style) in _MARKS.items():
                if at == 0 and any(mark["kind"] == kind for mark in history["marks"]):
                    title = line(title, (f"  {glyph}", style), (f" {kind}", FAINT))
            entitle(curve, title)
            curve.show(points, history["marks"], ACCENT)
