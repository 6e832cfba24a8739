"""The slot map: the slots in sample order, with the mark, the frontier and the limit among them."""

from typing import Any

from rich.text import Text

from tenure.tui.text import ACCENT, FAINT, GOOD, OTHER, WARN, line

# In the order in which they claim a cell that stands for several slots.
STATES = {
    "loading": ("○", WARN),
    "leased": ("●", ACCENT),
    "evaluation": ("◆", OTHER),
    "ready": ("■", GOOD),
    "retained": ("▪", "#7aa2f7"),
    "free": ("·", FAINT),
}
MARK, FRONTIER, LIMIT, LIMIT_BEYOND = "[", "┃", "]", "»"
_MARKER = "bold #ff9e64"


def slots_per_cell(slots: dict[str, Any], width: int, rows: int) -> int:
    return int(max(-(-slots["total"] // max(width * rows - 3, 1)), 1))


def slot_map(slots: dict[str, Any], width: int, rows: int) -> list[Text]:
    group = slots_per_cell(slots, width, rows)
    states = ["free"] * -(-slots["total"] // group)
    claims, at = list(STATES), 0
    for state, count in slots["map"]:
        for cell in range(at // group, -(-(at + count) // group)):
            states[cell] = min(states[cell], state, key=claims.index)
        at += count
    cells = [STATES[state] for state in states]
    held, of = slots.get("portion", (1, 1))
    frontier, limit = ((slots[key] - slots["mark"]) * held // of for key in ("frontier", "limit"))
    cells.insert(-(-limit // group), (LIMIT if limit <= slots["total"] else LIMIT_BEYOND, _MARKER))
    cells.insert(frontier // group, (FRONTIER, _MARKER))
    cells.insert(0, (MARK, _MARKER))
    return [_row(cells[start : start + width]) for start in range(0, len(cells), max(width, 1))]


def _row(cells: list[tuple[str, str]]) -> Text:
    row, start = Text(no_wrap=True), 0
    for end in range(1, len(cells) + 1):
        if end == len(cells) or cells[end] != cells[start]:
            row.append(cells[start][0] * (end - start), cells[start][1])
            start = end
    return row


def legend(slots: dict[str, Any], width: int) -> Text:
    names = {"evaluation": "eval"} if width < 100 else {}
    parts: list[str | tuple[str, str]] = []
    for state in ("retained", "leased", "ready", "loading", "evaluation", "free"):
        parts += [STATES[state], f" {slots[state]} ", (f"{names.get(state, state)}  ", FAINT)]
    text = line(*parts)
    text.rstrip()
    return text


def lanes(status: dict[str, Any]) -> list[Text]:
    """Each lane's position, on one line; no line if the data is no stream."""
    parts: list[str | tuple[str, str]] = []
    for lane in status.get("lanes", ()):
        replayed = "" if lane["replayed"] is None else f"{lane['replayed']:,}→"
        style = WARN if replayed else FAINT if lane["ended"] else ""
        parts += [(f"  {lane['lane']}:", FAINT), (f"{replayed}{lane['position']:,}", style)]
    return [line(("lanes", FAINT), *parts)] if parts else []


def slots_title(slots: dict[str, Any], group: int) -> Text:
    return line(
        f"Slots {slots['total']:,}" + f" ({group}/cell)" * (group > 1),
        *((f"  {MARK}", _MARKER), (" snapshot ", FAINT), f"{slots['mark']}"),
        *((f"  {FRONTIER}", _MARKER), (" frontier ", FAINT), f"{slots['frontier']}"),
        *((f"  {LIMIT}", _MARKER), (" limit ", FAINT), f"{slots['limit']}"),
    )
