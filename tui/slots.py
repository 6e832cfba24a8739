"""This module makes the text of the slots panel, from the `slots` of a run's status.

The map has the slots in the order of their samples, with three markers between them. The mark is
the first sample that the newest snapshot does not cover. The frontier is the first that is not
committed. The limit is how far the workers may load ahead.
"""

import math
from collections.abc import Mapping
from typing import Any

from rich.text import Text

from tenure.tui.text import ACCENT, FAINT, GOOD, OTHER, WARN, TextPart, cells_line, fitting, line

# A cell that stands for several slots shows whichever of their states comes first here.
STATES = {
    "loading": ("○", WARN),
    "leased": ("●", ACCENT),
    "evaluation": ("◆", OTHER),
    "ready": ("■", GOOD),
    "retained": ("▪", "#7aa2f7"),
    "free": ("·", FAINT),
}
MARK, FRONTIER, LIMIT, LIMIT_BEYOND = "[", "┃", "]", "»"
MARKER_CELLS = 3
_MARKER = "bold #ff9e64"
_MARKERS = {
    "mark": (MARK, "snapshot"),
    "frontier": (FRONTIER, "frontier"),
    "limit": (LIMIT, "limit"),
}

Slots = Mapping[str, Any]


def slots_per_cell(slots: Slots, width: int, rows: int) -> int:
    """Returns how many slots a cell must stand for, if the map is to fit."""
    total: int = slots["total"]
    return max(math.ceil(total / max(width * rows - MARKER_CELLS, 1)), 1)


def slot_map(slots: Slots, width: int, rows: int) -> list[Text]:
    """Returns the map's rows. `slots["map"]` lists runs of slots, as a state and a count."""
    group = slots_per_cell(slots, width, rows)
    states = ["free"] * math.ceil(slots["total"] / group)
    priority = list(STATES)
    at = 0
    for state, count in slots["map"]:
        for cell in range(at // group, math.ceil((at + count) / group)):
            states[cell] = min(states[cell], state, key=priority.index)
        at += count
    cells = [STATES[state] for state in states]

    # The markers are sample IDs of the whole run, but this host holds only some of each batch.
    held, batch_size = slots.get("portion", (1, 1))
    frontier = (slots["frontier"] - slots["mark"]) * held // batch_size
    limit = (slots["limit"] - slots["mark"]) * held // batch_size
    limit_glyph = LIMIT if limit <= slots["total"] else LIMIT_BEYOND
    # They go in from right to left, so that none shifts the place of the next.
    cells.insert(math.ceil(limit / group), (limit_glyph, _MARKER))
    cells.insert(frontier // group, (FRONTIER, _MARKER))
    cells.insert(0, (MARK, _MARKER))
    return [
        cells_line(cells[start : start + width]) for start in range(0, len(cells), max(width, 1))
    ]


def count(slots: Slots, state: str) -> Text:
    """Returns a state's glyph, its number of slots, and its name."""
    return line(STATES[state], f" {slots[state]:,} ", (state, FAINT))


def legend(slots: Slots, width: int) -> Text:
    """Returns the line with each state's count. If not all fit, the empty states are left out."""
    states = ["retained", "leased", "ready", "loading", "evaluation", "free"]
    if sum(count(slots, state).cell_len + 2 for state in states) - 2 > width:
        states = [state for state in states if slots[state] or state == "ready"]
    return fitting(width, *(count(slots, state) for state in states))


def lanes(status: Mapping[str, Any]) -> list[Text]:
    """Returns one line with each lane's position, or no line if the data is not a stream."""
    parts: list[TextPart] = []
    for lane in status.get("lanes", ()):
        replayed = "" if lane["replayed"] is None else f"{lane['replayed']:,}→"
        style = WARN if replayed else FAINT if lane["ended"] else ""
        parts += [(f"  {lane['lane']}:", FAINT), (f"{replayed}{lane['position']:,}", style)]
    return [line(("lanes", FAINT), *parts)] if parts else []


def marker(slots: Slots, key: str) -> Text:
    """Explains the marker at the `mark`, the `frontier` or the `limit`, and gives its sample ID."""
    glyph, name = _MARKERS[key]
    return line((glyph, _MARKER), (f" {name} ", FAINT), f"{slots[key]:,}")


def slots_title(slots: Slots, group: int, width: int) -> Text:
    """Returns the panel's title, with each marker's sample ID. A cell is `group` slots."""
    name = f"Slots {slots['total']:,}" + (f" ({group}/cell)" if group > 1 else "")
    return fitting(width, line(name), *(marker(slots, key) for key in _MARKERS))
