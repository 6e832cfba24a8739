"""This module has the widgets that show the panels' text.

The status is polled every second, and most of it stays the same. So each widget remembers what it
shows, and redraws only when that has changed.
"""

from collections.abc import Callable, Mapping
from typing import Any

from rich.text import Text
from textual.content import Content
from textual.strip import Strip
from textual.widget import Widget
from textual.widgets import DataTable

from tenure.tui import panels
from tenure.tui.chart import Chart
from tenure.tui.text import line


def entitle(widget: Widget, title: Text) -> None:
    """Sets the title in a widget's border, unless it has that title already."""
    if getattr(widget, "_shown_title", None) != title:
        widget._shown_title = title  # type: ignore[attr-defined]
        widget.border_title = Content.from_rich_text(title)


class Lines(Widget):
    """A `Lines` widget shows whatever lines `draw(width, rows)` returns for its size."""

    def __init__(
        self, draw: Callable[[int, int], list[Text]], id: str | None = None, title: str = ""
    ) -> None:
        super().__init__(id=id)
        self.border_title = title
        self.lines: list[Text] = []
        self._draw = draw

    def redraw(self) -> None:
        lines = self._draw(*self.size) if self.size.area else []
        if lines != self.lines:
            self.lines = lines
            self.refresh()

    def on_resize(self) -> None:
        self.redraw()

    def render_line(self, y: int) -> Strip:
        text = self.lines[y].copy() if y < len(self.lines) else Text()
        text.truncate(self.size.width, overflow="ellipsis", pad=True)
        segments = line(text).render(self.app.console)
        return Strip(segments, self.size.width).apply_style(self.rich_style)


class Plot(Lines):
    """A `Plot` draws one `Chart`, scaled to fill it."""

    def __init__(self) -> None:
        super().__init__(lambda width, rows: self.chart.draw(width, rows))
        self.chart = Chart()

    def show(self, chart: Chart) -> None:
        if self.chart != chart:
            self.chart = chart
            self.redraw()


class ActorTable(DataTable[Text]):
    """The `ActorTable` has a row for each actor, and keeps the user's selection as rows change."""

    def __init__(self) -> None:
        super().__init__(id="actors", cursor_type="row", cursor_foreground_priority="renderable")
        self.border_title = "Processes"
        self._rows: dict[str, list[Text]] = {}

    @property
    def selected(self) -> str | None:
        """The name of the actor under the cursor, if there is any."""
        return list(self._rows)[self.cursor_row] if self._rows else None

    @property
    def _widths(self) -> dict[str, int]:
        """The columns and their widths. A narrow table has no column for the last exit."""
        return panels.ACTOR_COLUMNS if self.size.width >= 68 else panels.FEW_COLUMNS

    def show(self, status: Mapping[str, Any]) -> None:
        rows = panels.actor_rows(status)
        if list(rows) != list(self._rows):
            self._lay_out(rows)
        for name, cells in rows.items():
            for column, cell, before in zip(self._widths, cells, self._rows[name], strict=False):
                if cell != before:
                    self.update_cell(name, column, cell)
        self._rows = rows

    def on_resize(self) -> None:
        self._lay_out(self._rows)

    def _lay_out(self, rows: dict[str, list[Text]]) -> None:
        """Builds the table anew, for another size or another set of actors."""
        selected, self._rows = self.selected, rows
        self.clear(columns=True)
        taken = sum(width + 2 for width in panels.ACTOR_COLUMNS.values()) + 1
        self.show_header = self.size.height > len(rows)
        self.cell_padding = 1 if self._widths is panels.ACTOR_COLUMNS else 0
        for column, width in self._widths.items():
            label = Text(column, justify="right" if 0 < width < 8 else "left")
            self.add_column(label, key=column, width=width or max(self.size.width - taken, 9))
        for name, cells in rows.items():
            self.add_row(*cells[: len(self._widths)], key=name)
        if selected in rows:
            self.move_cursor(row=list(rows).index(selected))
