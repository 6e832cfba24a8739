"""Curves of the logged numbers and of throughput, with what has happened to the run marked."""

from collections.abc import Mapping
from typing import Any

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal

from tenure.supervisor.records.console import number
from tenure.tui.plot import MARKS, Plot, Points, Series
from tenure.tui.text import FAINT, OTHER, line, plain
from tenure.tui.widgets import entitle

_PLOT_WIDTH = 48
_MOST_PLOTS = 3
THROUGHPUT = "samples/s"


def logged_curves(history: Mapping[str, Any]) -> dict[str, Points]:
    """A loss first, and then the numbers that are logged most often."""
    curves = history.get("extremes") or history.get("curves", {})
    most = max(map(len, curves.values()), default=0)

    def rank(name: str) -> tuple[bool, int]:
        return "loss" not in name.lower() or 4 * len(curves[name]) < most, -len(curves[name])

    return {name: curves[name] for name in sorted(curves, key=rank)}


def legend(history: Mapping[str, Any]) -> Text:
    kinds = {mark["kind"] for mark in history.get("marks", ())}
    shown = ((kind, *looks) for kind, looks in MARKS.items() if kind in kinds)
    return line(*(line((f"  {glyph}", style), (f" {kind}", FAINT)) for kind, glyph, style in shown))


class Curves(Horizontal):
    """As many curves as fit, of which the first has twice the room. `first` chooses which."""

    def __init__(self) -> None:
        super().__init__(id="curves")
        self.first, self.is_log = 0, False
        self._shown: tuple[Mapping[str, Any], Mapping[str, Any]] = {}, {}

    def compose(self) -> ComposeResult:
        for _ in range(_MOST_PLOTS):
            yield Plot()

    def on_resize(self) -> None:
        self.show(*self._shown)

    def show(self, status: Mapping[str, Any], history: Mapping[str, Any]) -> None:
        self._shown = status, history
        speeds, series = history.get("samples_per_s", []), list(logged_curves(history).items())
        series.append((THROUGHPUT, list(enumerate(speeds, 1 - len(speeds)))))
        count = max(min(self.size.width // _PLOT_WIDTH - 1, len(series), _MOST_PLOTS), 1)
        for at, plot in enumerate(self.query(Plot)):
            plot.display = at < count
            if at >= count:
                continue
            name, points = chosen = series[(self.first + at) % len(series)]
            if chosen is series[-1]:
                title = line(f"{name} ", (number(status.get("samples_per_s", 0)), "bold"))
                entitle(plot, line(title, ("  by second", FAINT)))
                plot.show(Series(points, colour=OTHER))
                continue
            latest = f" {number(status.get('logged', {}).get(name))}", "bold"
            title = line(plain(name[:30]), latest, ("  log" * self.is_log, FAINT))
            entitle(plot, title if at else line(title, legend(history)))
            plot.show(Series(points, history["marks"], is_log=self.is_log))
