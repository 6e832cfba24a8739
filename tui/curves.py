"""This module has the main screen's row of plots: the logged numbers, and then the throughput."""

from collections.abc import Mapping
from typing import Any

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal

from tenure.supervisor.records.console import number
from tenure.tui.chart import MARKS, Chart, Points, Series
from tenure.tui.panels import speed_key, speed_unit
from tenure.tui.text import FAINT, line, plain
from tenure.tui.widgets import Plot, entitle

_PLOT_WIDTH = 48
_MOST_PLOTS = 3


def logged_curves(history: Mapping[str, Any]) -> dict[str, Points]:
    """Returns the history's curves by name: losses first, and then by how often they are logged.

    A loss with under a quarter of the most points, such as an evaluation's, gets no such priority.
    """
    curves = history.get("extremes") or history.get("curves", {})
    most = max(map(len, curves.values()), default=0)

    def rank(name: str) -> tuple[bool, int]:
        is_main_loss = "loss" in name.lower() and 4 * len(curves[name]) >= most
        return not is_main_loss, -len(curves[name])

    return {name: curves[name] for name in sorted(curves, key=rank)}


def legend(history: Mapping[str, Any]) -> Text:
    """Explains the glyph of each kind of mark that the history has, such as a restart."""
    kinds = {mark["kind"] for mark in history.get("marks", ())}
    parts = []
    for kind, (glyph, style) in MARKS.items():
        if kind in kinds:
            parts += [(f"  {glyph}", style), (f" {kind}", FAINT)]
    return line(*parts)


class Curves(Horizontal):
    """`Curves` shows as many plots as fit side by side, beginning with curve number `first`."""

    def __init__(self) -> None:
        super().__init__(id="curves")
        self.first = 0
        self.is_log = False
        self._shown: tuple[Mapping[str, Any], Mapping[str, Any]] = {}, {}

    def compose(self) -> ComposeResult:
        for _ in range(_MOST_PLOTS):
            yield Plot()

    def on_resize(self) -> None:
        self.show(*self._shown)

    def show(self, status: Mapping[str, Any], history: Mapping[str, Any]) -> None:
        self._shown = status, history
        series = list(logged_curves(history).items())
        speeds = history.get(speed_key(status), [])
        # The throughput is plotted against seconds, which end at 0 for the present.
        series.append((speed_unit(status), list(enumerate(speeds, 1 - len(speeds)))))
        # The style sheet gives the first plot twice the width, so it counts as two.
        count = max(min(self.size.width // _PLOT_WIDTH - 1, len(series), _MOST_PLOTS), 1)
        for at, plot in enumerate(self.query(Plot)):
            plot.display = at < count
            if at >= count:
                continue
            name, points = chosen = series[(self.first + at) % len(series)]
            if chosen is series[-1]:
                title = line(f"{name} ", (number(status.get(speed_key(status), 0)), "bold"))
                entitle(plot, line(title, ("  by second", FAINT)))
                plot.show(Chart([Series(name, points)], includes_zero=True, step_unit="s"))
                continue
            latest = number(status.get("logged", {}).get(name))
            scale = "  log" if self.is_log else ""
            title = line(plain(name[:30]), (f" {latest}", "bold"), (scale, FAINT))
            entitle(plot, title if at else line(title, legend(history)))
            plot.show(Chart([Series(name, points)], history["marks"], is_log=self.is_log))
