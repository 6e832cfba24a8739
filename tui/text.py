"""Small pieces of the screen: safe text, short numbers, bars and sparklines."""

from collections.abc import Sequence

from rich.text import Text

from tenure.supervisor.records.console import printable

ACCENT, GOOD, WARN, BAD, OTHER, FAINT = (
    "#7dcfff",
    "#9ece6a",
    "#e0af68",
    "#f7768e",
    "#bb9af7",
    "#737aa2",
)
_LEVELS = "▁▂▃▄▅▆▇█"


def plain(text: object, style: str = "") -> Text:
    """Text from the user's code, shown as it is: neither markup nor escape codes are read."""
    return Text(printable(str(text)).expandtabs(4), style)


def line(*parts: str | Text | tuple[str, str]) -> Text:
    """One line, cut short rather than wrapped."""
    text = Text.assemble(*parts, no_wrap=True, overflow="ellipsis")
    text.plain = text.plain.replace("\n", " ")
    return text


def size(size_bytes: float | None) -> str:
    if size_bytes is None:
        return "-"
    for unit in "BKMGT":
        if size_bytes < 1000:
            return f"{size_bytes:.1f}{unit}" if size_bytes < 100 else f"{size_bytes:.0f}{unit}"
        size_bytes /= 1024
    return f"{size_bytes:.0f}P"


def age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(seconds, 0):.1f}s" if seconds < 10 else f"{seconds:.0f}s"


def bar(width: int, *parts: tuple[float, str, str]) -> Text:
    """Each part is (where it ends, from 0 to 1; glyph; style). The rest is a faint track."""
    text = Text()
    for end, glyph, style in (*parts, (1.0, "─", FAINT)):
        text.append(glyph * (round(min(end, 1.0) * width) - len(text)), style)
    return text


def sparkline(values: Sequence[float], width: int, most: float | None = None) -> Text:
    shown = list(values)[-width:] if width > 0 else []
    top = most or max(shown, default=0) or 1
    return Text("".join(_LEVELS[min(round(value / top * 7), 7)] for value in shown), ACCENT)
