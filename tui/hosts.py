"""This module makes the text of the hosts panel, from the `hosts` of a run's status."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.text import Text

from tenure.tui.text import BAD, FAINT, GOOD, WARN, fitting, line, plain, size

Host = Mapping[str, Any]

_GLYPHS = {"present": ("●", GOOD), "joining": ("○", WARN), "missing": ("✗", BAD)}
_MOST_NAME = 16


def title(status: Mapping[str, Any]) -> Text:
    present = sum(host["state"] == "present" for host in status["hosts"])
    return line(f"Hosts {present}/{status['nodes']}", (f"  this is host {status['node']}", FAINT))


def lines(hosts: Sequence[Host], width: int, rows: int) -> list[Text]:
    """Returns a line for each host if they all fit, and otherwise a grid with a cell for each."""
    if len(hosts) <= rows:
        name_width = min(max(len(host["name"] or "") for host in hosts), _MOST_NAME)
        return [_line(host, name_width, width) for host in hosts]
    digits = len(str(len(hosts) - 1))
    across = max(width // (digits + 3), 1)
    if len(hosts) > across * rows:  # Not all fit, so those in trouble come first.
        hosts = sorted(hosts, key=lambda host: host["state"] == "present")
    cells = [line(_glyph(host), f" {host['node']:<{digits}} ") for host in hosts[: across * rows]]
    return [line(*cells[start : start + across]) for start in range(0, len(cells), across)]


def _glyph(host: Host) -> tuple[str, str]:
    return _GLYPHS.get(host["state"], _GLYPHS["joining"])


def _line(host: Host, name_width: int, width: int) -> Text:
    name = plain(f"{(host['name'] or '')[:name_width]:{name_width}}", "bold")
    head = line(_glyph(host), f" {host['node']} ", name)
    if host["state"] != "present":
        return line(head, plain(f"  {host['state']}", _glyph(host)[1]))
    ranks, waiting = host["ranks"], host["waiting_share"]
    facts = {
        "ranks": f"{ranks[0]}–{ranks[-1]}" if len(ranks) > 1 else f"{ranks[0]}",
        "step": f"{host['step']:,}",
        "workers": f"{host['workers']}",
        "data wait": f"{waiting:.0%}",
        "restarts": f"{host['restarts']}",
    }
    if host["workers"] is None:  # A script loads its own data.
        del facts["workers"], facts["data wait"]
    if host["gpu_bytes"]:
        facts["GPU"] = size(host["gpu_bytes"])
    return fitting(width, head, *(line((f"{key} ", FAINT), text) for key, text in facts.items()))
