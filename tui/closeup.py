"""This module has the close-up: one curve on the whole screen, with a cursor.

It serves to find the step of a spike, and from there to list that step's samples or to rewind. The
whole curve comes from the run's bounded history. A zoomed window is read from `metrics.jsonl` and
its index, so it can show single steps.
"""

import asyncio
import itertools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from rich.text import Text
from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import Footer

from tenure.supervisor.client import Client
from tenure.supervisor.records.console import number
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.metrics import read_window, rows_between
from tenure.tui.chart import Chart, Points, Series, marks_legend
from tenure.tui.choice import logged_curves
from tenure.tui.past import RewindDialog, SamplesDialog
from tenure.tui.text import FAINT, WARN, fitting, line, plain
from tenure.tui.widgets import Lines, Plot, entitle

_LEAST_STEPS = 8


class CloseUp(Screen[None]):
    """The `CloseUp` screen shows one curve, and below it all that was logged at the cursor's step.

    `history` returns the history that the main screen keeps polling, so the curve goes on growing.
    `first` is the number of the curve to begin with.
    """

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "move(-1)", "move", key_display="←→"),
        Binding("right", "move(1)", show=False),
        Binding("shift+left,pageup", "move(-10)", show=False),
        Binding("shift+right,pagedown", "move(10)", show=False),
        Binding("m", "peak", "peak"),
        Binding("plus,equals_sign", "zoom(0.25)", "zoom", key_display="+/-"),
        Binding("minus", "zoom(4)", show=False),
        Binding("l", "log", "log"),
        Binding("g", "next_curve", "next curve"),
        Binding("enter", "samples", "samples"),
        Binding("w", "rewind", "rewind"),
        Binding("escape,f,q", "app.pop_screen", "back"),
    ]

    def __init__(
        self,
        client: Client,
        history: Callable[[], Mapping[str, Any]],
        *,
        first: int,
        is_log: bool,
        readonly: bool,
        has_samples: bool,
    ) -> None:
        super().__init__()
        self.cursor: int | None = None
        """The step that the cursor is on. It is None until there is a curve."""
        self._client = client
        self._history = history
        self._is_offered = {"rewind": not readonly, "samples": has_samples}
        self._curve_number = first
        self._is_log = is_log
        self._curve = ""
        self._window: tuple[int, int] | None = None
        """The first and the last step in view, or None while the whole curve is."""
        self._points: Points = ()
        """The points in view. `_whole` has those of the whole curve."""
        self._whole: Points = ()

    def compose(self) -> ComposeResult:
        yield Plot()
        yield Lines(self._draw_readout, "readout")
        yield Footer(compact=True)

    def on_mount(self) -> None:
        self._load()
        self.set_interval(2, self._load)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        return self._is_offered.get(action, True)

    def action_move(self, columns: int) -> None:
        """Moves the cursor to the highest point of another column, so that it skips no spike."""
        if self.cursor is None or not self._points:
            return
        first, last = self._window or (self._points[0][0], self._points[-1][0])
        column_steps = (last - first) / max(self.query_one(Plot).size.width, 1)
        direction = 1 if columns > 0 else -1
        for _ in range(abs(columns)):
            beyond = [point for point in self._points if (point[0] - self.cursor) * direction > 0]
            if direction < 0:
                beyond.reverse()  # The nearest point comes first.
            if not beyond:
                self._pan(direction)
                break
            near = (point for point in beyond if abs(point[0] - beyond[0][0]) <= column_steps)
            self.cursor = int(max(near, key=lambda point: point[1])[0])
        self._show()

    def action_peak(self) -> None:
        """Moves the cursor to the point that rises furthest above the lowest one before it.

        The highest point would not do, since a loss usually begins at its highest.
        """
        lows = itertools.accumulate((value for _, value in self._points), min)
        rises = [
            (value - low, value, step)
            for (step, value), low in zip(self._points, lows, strict=True)
        ]
        if rises:
            self.cursor = int(max(rises)[2])
            self._show()

    def action_zoom(self, factor: float) -> None:
        """Multiplies the number of steps in view by `factor`, around the cursor."""
        if self.cursor is None or not self._whole:
            return
        start, end = int(self._whole[0][0]), int(self._whole[-1][0])
        first, last = self._window or (start, end)
        steps = max(round((last - first) * factor), _LEAST_STEPS)
        first = max(min(self.cursor - steps // 2, end - steps), start)
        self._window = None if steps >= end - start else (first, first + steps)
        self._load()

    def action_log(self) -> None:
        self._is_log = not self._is_log
        self._show()

    def action_next_curve(self) -> None:
        self._curve_number += 1
        self._load()

    def action_samples(self) -> None:
        if self.cursor:
            self.app.push_screen(SamplesDialog(self._client, self.cursor))

    def action_rewind(self) -> None:
        if self.cursor:
            self.app.push_screen(RewindDialog(self._client, self.cursor))

    def _pan(self, direction: int) -> None:
        """Shifts a zoomed window by half its width, as far as the curve goes."""
        if self._window and self._whole:
            first, last = self._window
            available = (
                int(self._whole[-1][0]) - last if direction > 0 else first - int(self._whole[0][0])
            )
            shift = direction * max(min((last - first) // 2, available), 0)
            self._window = first + shift, last + shift
            self._load()

    @work(exclusive=True)
    async def _load(self) -> None:
        """Fetches the points in view, brings the cursor among them, and redraws."""
        if not (curves := list(logged_curves(self._history()).items())):
            return self._show()
        self._curve, self._whole = curves[self._curve_number % len(curves)]
        points = self._whole
        if self._window:
            metrics = RunFolder(self._client.dir).metrics
            points = await asyncio.to_thread(read_window, metrics, self._curve, *self._window)
        self._points = points
        if points and self.cursor is None:
            self.action_peak()
        elif points and not points[0][0] <= (self.cursor or 0) <= points[-1][0]:
            self.cursor = int(min(points, key=lambda point: abs(point[0] - (self.cursor or 0)))[0])
        self._show()

    def _show(self) -> None:
        plot, history = self.query_one(Plot), self._history()
        notes = "  steps {:,} to {:,}".format(*self._window) if self._window else ""
        if self._is_log:
            notes += "  log scale"
        marks, title = history.get("marks", ()), line(plain(self._curve[:40]), (notes, FAINT))
        entitle(plot, fitting(self.size.width - 6, title, *marks_legend(marks)))
        plot.show(
            Chart(
                [Series(self._curve, self._points)], marks, is_log=self._is_log, cursor=self.cursor
            )
        )
        self.query_one("#readout", Lines).redraw()

    def _draw_readout(self, width: int, rows: int) -> list[Text]:
        if self.cursor is None:
            return [line(("Nothing has been logged yet.", FAINT))]
        found = rows_between(RunFolder(self._client.dir).metrics, self.cursor, self.cursor)
        logged = {name: value for row in found for name, value in row.logged.items()}
        names = sorted(logged, key=lambda name: name != self._curve)
        values = (line(plain(f"{name} ", FAINT), number(logged[name])) for name in names)
        return [fitting(width, line((f"step {self.cursor:,}", f"bold {WARN}")), *values)]
