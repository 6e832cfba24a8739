"""This module makes the text of the slots panel, from the `slots` of a run's status.

The map has the slots in the order of their samples, with three markers between them. The mark is
the first sample that the newest snapshot does not cover. The frontier is the first that is not
committed. The limit is how far the workers may load ahead.
"""

import math
from typing import Any

from rich.text import Text

from tenure.tui.text import ACCENT, FAINT, GOOD, OTHER, WARN, TextPart, cells_line, line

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


def slots_per_cell(slots: dict[str, Any], width: int, rows: int) -> int:
    """Returns how many slots a cell must stand for, if the map is to fit."""
    total: int = slots["total"]
    return max(math.ceil(total / max(width * rows - MARKER_CELLS, 1)), 1)


def slot_map(slots: dict[str, Any], width: int, rows: int) -> list[Text]:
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


def legend(slots: dict[str, Any], width: int) -> Text:
    """Returns the line that gives each state's glyph and its number of slots."""
    names = {"evaluation": "eval"} if width < 100 else {}
    parts: list[TextPart] = []
    for state in ("retained", "leased", "ready", "loading", "evaluation", "free"):
        parts += [STATES[state], f" {slots[state]} ", (f"{names.get(state, state)}  ", FAINT)]
    text = line(*parts)
    text.rstrip()
    return text


def lanes(status: dict[str, Any]) -> list[Text]:
    """Returns one line with each lane's position, or no line if the data is not a stream."""
    parts: list[TextPart] = []
    for lane in status.get("lanes", ()):
        replayed = "" if lane["replayed"] is None else f"{lane['replayed']:,}→"
        style = WARN if replayed else FAINT if lane["ended"] else ""
        parts += [(f"  {lane['lane']}:", FAINT), (f"{replayed}{lane['position']:,}", style)]
    return [line(("lanes", FAINT), *parts)] if parts else []


def slots_title(slots: dict[str, Any], group: int) -> Text:
    """Returns the panel's title, with each marker's sample ID. A cell is `group` slots."""
    parts: list[TextPart] = [f"Slots {slots['total']:,}"]
    if group > 1:
        parts.append(f" ({group}/cell)")
    parts += [(f"  {MARK}", _MARKER), (" snapshot ", FAINT), f"{slots['mark']}"]
    parts += [(f"  {FRONTIER}", _MARKER), (" frontier ", FAINT), f"{slots['frontier']}"]
    parts += [(f"  {LIMIT}", _MARKER), (" limit ", FAINT), f"{slots['limit']}"]
    return line(*parts)
