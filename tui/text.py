"""This module has what every panel is made of: colours, safe text, short numbers and bars."""

import itertools
from collections.abc import Iterable, Sequence

from rich.text import Text

from tenure.supervisor.records.console import printable

ACCENT = "#7dcfff"
GOOD = "#9ece6a"
WARN = "#e0af68"
BAD = "#f7768e"
OTHER = "#bb9af7"
FAINT = "#737aa2"
_LEVELS = "▁▂▃▄▅▆▇█"

TextPart = str | Text | tuple[str, str]
"""A piece of a line. A tuple is a text and its style."""


def plain(text: object, style: str = "") -> Text:
    """Makes text from the user's code safe to show: neither markup nor escape codes take effect."""
    return Text(printable(str(text)).expandtabs(4), style)


def line(*parts: TextPart) -> Text:
    """Joins the parts into one line, which is cut short rather than wrapped."""
    text = Text.assemble(*parts, no_wrap=True, overflow="ellipsis")
    text.plain = text.plain.replace("\n", " ")
    return text


def fitting(width: int, *facts: Text, gap: str = "  ") -> Text:
    """Joins as many of the facts as fit. One is left out rather than cut, to keep its unit."""
    text = line(*facts[:1])
    for fact in facts[1:]:
        if text.cell_len + len(gap) + fact.cell_len <= width:
            text = line(text, gap, fact)
    return text


def cells_line(cells: Iterable[tuple[str, str]]) -> Text:
    """Joins (glyph, style) cells, with one span for each run of one style."""
    text = Text(no_wrap=True)
    for style, run in itertools.groupby(cells, key=lambda cell: cell[1]):
        text.append("".join(glyph for glyph, _ in run), style)
    return text


def size(size_bytes: float | None) -> str:
    """Formats bytes in a few characters, such as `1.5G`."""
    if size_bytes is None:
        return "-"
    for unit in "BKMGT":
        if size_bytes < 1000:
            return f"{size_bytes:.1f}{unit}" if size_bytes < 100 else f"{size_bytes:.0f}{unit}"
        size_bytes /= 1024
    return f"{size_bytes:.0f}P"


def age(seconds: float) -> str:
    """Formats a time in its largest whole unit, such as `3h`."""
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(seconds, 0):.1f}s" if seconds < 10 else f"{seconds:.0f}s"


def bar(width: int, *parts: tuple[float, str, str]) -> Text:
    """Draws a bar. Each part is (its end, from 0 to 1; glyph; style), and the rest is faint."""
    text = Text()
    for end, glyph, style in (*parts, (1.0, "─", FAINT)):
        text.append(glyph * (round(min(end, 1.0) * width) - len(text)), style)
    return text


def sparkline(values: Sequence[float], width: int, most: float | None = None) -> Text:
    """Draws the last `width` values, on a scale from 0 to `most` or else to the largest of them."""
    shown = list(values)[-width:] if width > 0 else []
    top = most or max(shown, default=0) or 1
    return Text("".join(_LEVELS[min(round(value / top * 7), 7)] for value in shown), ACCENT)
