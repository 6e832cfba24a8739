"""This module has the main screen's plots: the logged numbers, and then the speed."""

from collections.abc import Mapping
from typing import Any

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical

from tenure.supervisor.records.console import number
from tenure.tui.chart import Chart, Series, legend, marks_legend
from tenure.tui.choice import History, curve_names, logged_curves, overlaid
from tenure.tui.panels import speed_key, speed_unit
from tenure.tui.text import FAINT, fitting, line, plain
from tenure.tui.widgets import Lines, Plot, entitle

_LEAST_PLOT_WIDTH = 36
_WIDE = 150
_TWO_ROWS_HEIGHT = 22
_MOST_ABOVE, _MOST_BELOW = 3, 4
_MOST_LEGEND_ROWS = 3


class Curves(Vertical):
    """`Curves` shows as many plots as fit, beginning with curve number `first`.

    The first two, which are usually the loss and the evaluation's loss, are side by side and get
    the most room. A line below them explains the symbols.
    """

    def __init__(self) -> None:
        super().__init__(id="curves")
        self.first = 0
        self.is_log = False
        self._status: Mapping[str, Any] = {}
        self._histories: Mapping[str, History] = {}
        self._legend: list[Text] = []

    def compose(self) -> ComposeResult:
        for row, most in (("above", _MOST_ABOVE), ("below", _MOST_BELOW)):
            yield Horizontal(*(Plot() for _ in range(most)), id=row)
        yield Lines(lambda width, rows: self._legend, "legend")

    def on_resize(self) -> None:
        self.show(self._status, self._histories)

    def show(self, status: Mapping[str, Any], histories: Mapping[str, History]) -> None:
        """`histories` has those of the runs to draw, by name. The first is that of `status`."""
        self._status, self._histories = status, histories
        if not (status and histories):
            for row in self.query(Horizontal):
                row.display = False
            return
        # None stands for the speed, which a run that has ended does not have.
        names: list[str | None] = [*curve_names(histories)]
        if status["live"] or not names:
            names.append(None)
        first = self.first % len(names)
        waiting = names[first:] + names[:first]
        for row, count in zip(self.query(Horizontal), self._counts(len(names)), strict=True):
            row.display = bool(count)
            for at, plot in enumerate(row.query(Plot)):
                plot.display = at < count
                if at < count:
                    self._fill(plot, waiting.pop(0), self.size.width // count)
        self._explain(hidden=len(waiting))

    @property
    def _history(self) -> History:
        return next(iter(self._histories.values()))

    def _counts(self, curves: int) -> tuple[int, int]:
        """Returns how many plots the upper and the lower row get."""
        width, height = self.size
        across = max(width // _LEAST_PLOT_WIDTH, 1)
        if height < _TWO_ROWS_HEIGHT:
            return min(curves, across, _MOST_ABOVE if width >= _WIDE else 2), 0
        above = min(max(curves - 1, 1), across, 2)
        return above, min(curves - above, across, _MOST_BELOW)

    def _fill(self, plot: Plot, name: str | None, width: int) -> None:
        status, history = self._status, self._history
        if name is None:
            name, value, note = speed_unit(status), number(status.get(speed_key(status), 0)), ""
            speeds = history.get(speed_key(status), [])
            # The speed is plotted against seconds, which end at 0 for the present.
            points = list(enumerate(speeds, 1 - len(speeds)))
            chart = Chart([Series(name, points)], includes_zero=True, step_unit="s")
        else:
            if len(self._histories) > 1:
                series = overlaid(name, self._histories)
            else:
                series = [Series(name, logged_curves(history)[name])]
            chart = Chart(series, history.get("marks", ()), is_log=self.is_log)
            logged, note = status.get("logged", {}), "  log scale" if self.is_log else ""
            value = number(logged[name]) if name in logged else ""
        label = line(plain(name))
        label.truncate(max(width - len(value) - len(note) - 9, 4), overflow="ellipsis")
        entitle(plot, line(label, (f" {value}".rstrip(), "bold"), (note, FAINT)))
        plot.show(chart)

    def _explain(self, hidden: int) -> None:
        """Names the runs and the marks, and says how many curves have found no room."""
        width = self.size.width - 4  # In a tall terminal the line is indented.
        notes = marks_legend(self._history.get("marks", ()))
        if hidden:
            notes.append(line((f"g shows more curves ({hidden})", FAINT)))
        rows = legend(list(self._histories), width) if len(self._histories) > 1 else []
        if last := fitting(width, *rows[-1:], *notes, gap="   "):
            rows[-1:] = [last]
        self._legend = rows[:_MOST_LEGEND_ROWS]
        panel = self.query_one("#legend", Lines)
        panel.styles.height = len(self._legend)
        panel.redraw()
