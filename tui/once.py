"""This module has `tenure top --once`, which prints the dashboard's panels one below the other."""

import math
from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tenure.supervisor.client import Client
from tenure.supervisor.records.console import number
from tenure.tui import hosts, panels, slots
from tenure.tui.chart import Chart, Points, legend
from tenure.tui.choice import History, curve_names, logged_curves, overlaid, run_labels
from tenure.tui.text import FAINT, line, plain, sparkline

_ROWS = 32
_CHARTS, _CHART_ROWS = 2, 10


def print_once(client: Client, others: Sequence[Client] = ()) -> None:
    """Prints one frame. It needs no terminal, and draws each curve as a sparkline.

    With `others`, it also draws the first curves of all those runs together.
    """
    status, history = client.status(), client.history()
    console = Console(highlight=False)
    width = console.width

    def section(title: str | Text, *contents: Text | Table) -> None:
        console.rule(line(title), align="left", style=FAINT)
        for content in contents:
            console.print(content, no_wrap=True, overflow="ellipsis")

    for text in panels.header(status, history.get(panels.speed_key(status), ()), width):
        console.print(text)
    if status.get("hosts"):
        section(hosts.title(status), *hosts.lines(status["hosts"], width, _ROWS))
    if ring := status["slots"]:
        title = slots.slots_title(ring, slots.slots_per_cell(ring, width, 3), width - 2)
        section(
            title, *slots.slot_map(ring, width, 3), slots.legend(ring, width), *slots.lanes(status)
        )
    actors = Table(*panels.ACTOR_COLUMNS, box=None, header_style=FAINT, pad_edge=False)
    for cells in panels.actor_rows(status).values():
        actors.add_row(*cells)
    section("Processes", actors)
    if not status.get("is_script"):
        section("Leases", *panels.leases(status, width, _ROWS))
    section("Memory", *filter(None, panels.memory(status, {}, width, _ROWS)))
    curves = [
        _curve_line(name, status["logged"].get(name), points, width)
        for name, points in logged_curves(history).items()
    ]
    section("Logged", *curves)
    if histories := _histories(client, history, others):
        for name in curve_names(histories)[:_CHARTS]:
            chart = Chart(overlaid(name, histories)).draw(width, _CHART_ROWS)
            section(plain(name), *chart, *legend(list(histories), width))
    section("Events", *panels.events(status, width, 8))


def _histories(client: Client, history: History, others: Sequence[Client]) -> Mapping[str, History]:
    """Returns the histories to compare, by the runs' names, or none if there is no other run."""
    unique = {other.dir: other for other in others if other.dir != client.dir}
    histories = [history, *(other.history() for other in unique.values())]
    labels = run_labels([client.dir, *unique])
    return dict(zip(labels, histories, strict=True)) if unique else {}


def _curve_line(name: str, latest: float | None, points: Points, width: int) -> Text:
    """Draws a curve on one line. A cell shows the highest of its points, so spikes stay."""
    label = line(plain(name[:30]), (f" {number(latest)} ", "bold"))
    cells = max(width - label.cell_len, 1)
    per_cell = max(math.ceil(len(points) / cells), 1)
    values = [
        max(value for _, value in points[at : at + per_cell])
        for at in range(0, len(points), per_cell)
    ]
    # The difference of two huge floats can overflow, but that of their halves cannot.
    heights = [value / 2 - min(values) / 2 for value in values]
    return line(label, sparkline(heights, cells))
