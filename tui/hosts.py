"""The hosts panel: a line for each host while they fit, and then a cell for each."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.text import Text

from tenure.tui.text import BAD, FAINT, GOOD, WARN, line, plain, size

Host = Mapping[str, Any]

_LOOKS = {"present": ("●", GOOD), "joining": ("○", WARN), "missing": ("✗", BAD)}
_MOST_NAME = 16


def title(status: Mapping[str, Any]) -> Text:
    present = sum(host["state"] == "present" for host in status["hosts"])
    return line(f"Hosts {present}/{status['nodes']}", (f"  this is host {status['node']}", FAINT))


def lines(hosts: Sequence[Host], width: int, rows: int) -> list[Text]:
    if len(hosts) <= rows:
        room = min(max(len(host["name"] or "") for host in hosts), _MOST_NAME)
        return [_line(host, room) for host in hosts]
    digits = len(str(len(hosts) - 1))
    across = max(width // (digits + 3), 1)
    if len(hosts) > across * rows:  # What does not fit is the hosts that are well.
        hosts = sorted(hosts, key=lambda host: host["state"] == "present")
    cells = [line(_look(host), f" {host['node']:<{digits}} ") for host in hosts[: across * rows]]
    return [line(*cells[start : start + across]) for start in range(0, len(cells), across)]


def _look(host: Host) -> tuple[str, str]:
    return _LOOKS.get(host["state"], _LOOKS["joining"])


def _line(host: Host, room: int) -> Text:
    name = plain(f"{(host['name'] or '')[:room]:{room}}", "bold")
    head = line(_look(host), f" {host['node']} ", name)
    if host["state"] != "present":
        return line(head, plain(f"  {host['state']}", _look(host)[1]))
    ranks, waiting = host["ranks"], host["waiting_share"]
    facts = {
        "ranks": f"{ranks[0]}–{ranks[-1]}" if len(ranks) > 1 else f"{ranks[0]}",
        "step": f"{host['step']:,}",
        "workers": f"{host['workers']}",
        "data wait": f"{waiting:.0%}",
        "↻": f"{host['restarts']}",
        **({"GPU": size(host["gpu_bytes"])} if host["gpu_bytes"] else {}),
    }
    return line(
        head, *(part for key, text in facts.items() for part in ((f"  {key} ", FAINT), text))
    )
