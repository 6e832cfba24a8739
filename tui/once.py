"""`tenure top --once`: the dashboard's panels, printed one below the other."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tenure.supervisor.client import Client
from tenure.supervisor.records.console import number
from tenure.tui import hosts, panels, slots
from tenure.tui.curves import logged_curves
from tenure.tui.text import FAINT, line, plain, sparkline

_ROWS = 32


def print_once(client: Client) -> None:
    status, history = client.status(), client.history()
    console = Console(highlight=False)
    width = console.width

    def section(title: str | Text, *contents: Text | Table) -> None:
        console.rule(line(title), align="left", style=FAINT)
        for content in contents:
            console.print(content, no_wrap=True, overflow="ellipsis")

    for text in panels.header(status, history.get("samples_per_s", ()), width):
        console.print(text)
    if status.get("hosts"):
        section(hosts.title(status), *hosts.lines(status["hosts"], width, _ROWS))
    if ring := status["slots"]:
        title = slots.slots_title(ring, slots.slots_per_cell(ring, width, 3))
        section(
            title, *slots.slot_map(ring, width, 3), slots.legend(ring, width), *slots.lanes(status)
        )
    actors = Table(*panels.ACTOR_COLUMNS, box=None, header_style=FAINT, pad_edge=False)
    for cells in panels.actor_rows(status).values():
        actors.add_row(*cells)
    section("Supervisor", actors)
    section("Leases", *panels.leases(status, width, _ROWS))
    section("Memory", *filter(None, panels.memory(status, {}, width, _ROWS)))
    curves = []
    for name, points in logged_curves(history).items():
        label = line(plain(name[:30]), (f" {number(status['logged'].get(name))} ", "bold"))
        room = max(width - label.cell_len, 1)
        size = max(-(-len(points) // room), 1)
        values = [max(v for _, v in points[at : at + size]) for at in range(0, len(points), size)]
        heights = [value / 2 - min(values) / 2 for value in values]  # Halved, lest they overflow.
        curves.append(line(label, sparkline(heights, room)))
    section("Logged", *curves)
    section("Events", *panels.events(status, width, 8))
