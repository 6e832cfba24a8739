"""What each panel says, as lines of text made from a status. `--once` prints the same lines."""

import textwrap
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.text import Text

from tenure.supervisor.records.console import duration, number
from tenure.tui.text import (
    ACCENT,
    BAD,
    FAINT,
    GOOD,
    OTHER,
    WARN,
    age,
    bar,
    line,
    plain,
    size,
    sparkline,
)

Status = Mapping[str, Any]

FEW_COLUMNS = {"actor": 14, "state": 8, "pid": 7, "↻": 3, "cpu": 5, "memory": 7}
ACTOR_COLUMNS = {"actor": 14, "state": 8, "pid": 7, "↻": 3, "cpu": 4, "memory": 6, "last exit": 0}
_ROLES = ("consumer", "coordinator", "ledger", "collator", "loader")
_COLOURS = {
    **dict.fromkeys(("running", "completed", "replaced", "resumed", "host_joined"), GOOD),
    **dict.fromkeys(("starting", "paused", "recovered", "warning", "halved", "substituted"), WARN),
    **dict.fromkeys(("skipped", "out_of_time"), WARN),
    "rewound": GOOD,
    **dict.fromkeys(("held", "failed", "failure", "rolled_back", "worker_restarted"), BAD),
    "waiting": WARN,
    "host_lost": BAD,
    **dict.fromkeys(("parked", "exited", "checkpoint"), FAINT),
}


def header(status: Status, speeds: Sequence[float], width: int, notice: str = "") -> list[Text]:
    state, total = status["state"], status["total_steps"]
    badge = (f" {state.upper()} ", f"bold reverse {_COLOURS.get(state, ACCENT)}")
    name = plain(Path(status["job"]).name[:24], "bold")
    if status["generation"] is None:
        doing = notice or status.get("bottleneck") or "importing the job"
        return [line(badge, " ", name), line((doing, FAINT))]
    done, share, of = status["step"] / total if total else 1.0, "", f"/{total or 0:,} "
    if total is None:  # Only the epochs that are over tell how far it is.
        epochs, of = status["epochs"], " "
        done, share = (1.0 if state == "completed" else status["epoch"] / epochs), f" of {epochs}"
    left = line(badge, " ", name, ("  step ", FAINT), (f"{status['step']:,}", "bold"), of)
    epoch = ("  epoch ", FAINT), f"{status['epoch']}{share}"
    right = line(f" {done:.0%}" * (total is not None), *epoch, f"  {_phase(status)}")
    right.rstrip()
    first = line(left, bar(width - left.cell_len - right.cell_len, (done, "━", ACCENT)), right)
    facts = line(
        *((number(status["samples_per_s"]), "bold"), (" samples/s  ", FAINT)),
        *(() if total is None else (duration(status["left_s"]), (" left  ", FAINT))),
        *(("generation ", FAINT), f"{status['generation']}"),
        *(("  snapshot ", FAINT), _since(status, "snapshot", width)),
        *(("  checkpoint ", FAINT), _since(status, "checkpoint", width), "  "),
    )
    second = line(facts, sparkline(speeds, width - facts.cell_len))
    if notice or status["failure"]:
        return [first, second, line(plain(notice or status["failure"], BAD))]
    words = status["bottleneck"] or {"paused": "p resumes it"}.get(state, "")
    verdict = line((words, WARN if "try" in words or "host" in words else ""))
    losses = _losses(status, width - verdict.cell_len - 2)
    return [
        first,
        second,
        line(verdict, " " * (width - verdict.cell_len - losses.cell_len), losses),
    ]


def _phase(status: Status) -> str:
    if status["phase"] != "evaluation":
        return str(status["phase"] or "")
    sets = status.get("evaluation", {}).values()
    if any(each["size"] is None for each in sets):
        return "evaluation"
    done = sum(each["done"] for each in sets) / max(sum(each["size"] for each in sets), 1)
    return f"evaluation {done:.0%}"


def _since(status: Status, key: str, width: int) -> str:
    now_s = status["time"] if status.get("live", True) else time.time()
    return age(now_s - status[key]["time"]) + " ago" * (width > 100) if status[key] else "none"


def _losses(status: Status, room: int) -> Text:
    totals = status["totals"]
    if not totals["failures"]:
        return line(("no failures", FAINT))
    failures = f"{totals['failures']} failure{'s' * (totals['failures'] > 1)}"
    replayed = f"{failures}, {totals['steps_replayed']:,} steps replayed"
    reused = f"{replayed}, {totals['samples_reused']:,} samples reused"
    whole = f"{reused}, {totals['recovering_s']:.2f} s recovering"
    return line((next((t for t in (whole, reused, replayed) if len(t) <= room), failures), WARN))


def actor_rows(status: Status) -> dict[str, list[Text]]:
    """By name. The consumers come first, so that many workers cannot push them out of sight."""
    actors = sorted(status["actors"], key=lambda actor: _ROLES.index(actor["role"]))
    return {
        actor["name"]: [
            line(("└ " if actor is actors[-1] else "├ ", FAINT), actor["name"]),
            line((actor["state"], _COLOURS.get(actor["state"], BAD))),
            Text(str(actor["pid"] or "-"), justify="right"),
            Text(str(actor["restarts"]), WARN if actor["restarts"] else FAINT, justify="right"),
            Text(_percent(actor["cpu_percent"] if actor["pid"] else None), justify="right"),
            Text(size(actor["memory_bytes"] if actor["pid"] else None), justify="right"),
            line(plain(actor["last_exit"] or "", WARN if actor["restarts"] else FAINT)),
        ]
        for actor in actors
    }


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}%"


def leases(status: Status, width: int, rows: int) -> list[Text]:
    shown = status["leases"][:rows]
    spans = [f"{lease['first']}–{lease['first'] + lease['count'] - 1}" for lease in shown]
    room, wide = max(map(len, spans), default=0), width >= 50
    lines = []
    for lease, span in zip(shown, spans, strict=True):
        training = lease["kind"] == "training"
        kind = f"{lease['kind']:10}" if wide else "train" if training else "eval "
        lines.append(
            line(
                lease["holder"] if wide else lease["holder"].replace("consumer-", "rank "),
                (f" {kind} ", ACCENT if training else OTHER),
                f"{span:{room}} ×{lease['readers']} ",
                (age(lease["age_s"]), FAINT),
                plain("" if training else f" {lease['source']}", FAINT),
            )
        )
    return lines or [line(("none", FAINT))]


def memory(
    status: Status, past: Mapping[str, Sequence[float]], width: int, rows: int
) -> list[Text]:
    """`past` has earlier readings, by GPU UUID or by consumer."""
    gpus = status["gpus"]
    if gpus:
        parts = [_gpu(gpu, past.get(gpu["uuid"], ()), width) for gpu in gpus]
        if len(gpus) <= rows:
            return [each for part in parts for each in part[: rows // len(gpus)]]
        return _gpu_grid(gpus, width, rows)
    lines = [line(("No GPU. Consumers' host memory:", FAINT))]
    for actor in status["actors"]:
        if actor["role"] == "consumer":
            used = size(actor["memory_bytes"] if actor["pid"] else None)
            label = line(f"{actor['name']} ", (f"{used:>5} ", "bold"))
            history = past.get(actor["name"], ())
            top = 1.25 * max(history, default=1)
            lines.append(line(label, sparkline(history, width - label.cell_len, top)))
    return lines


def _gpu(gpu: Status, history: Sequence[float], width: int) -> list[Text]:
    total, used, ours = gpu["total_bytes"] or 1, gpu["used_bytes"] or 0, gpu["run_bytes"]
    label = line((f"GPU{gpu['index']} ", "bold"))
    figures = line(
        f" {size(gpu['used_bytes'])}/{size(gpu['total_bytes'])}", (" run ", FAINT), size(ours)
    )
    parts = ((ours or 0) / total, "█", ACCENT), (used / total, "▒", OTHER)
    sums = {
        name: size(
            sum(each[f"{key}_bytes"] for each in gpu["consumers"]) if gpu["consumers"] else None
        )
        for name, key in (("alloc", "allocated"), ("reserved", "reserved"), ("peak", "peak"))
    }
    return [
        line(label, bar(width - label.cell_len - figures.cell_len, *parts), figures),
        line(
            *(part for name, value in sums.items() for part in ((f"{name} ", FAINT), f"{value} "))
        ),
        sparkline(history, width, total),
        line(plain(gpu["name"], FAINT)),
    ]


def _gpu_grid(gpus: Sequence[Status], width: int, rows: int) -> list[Text]:
    across = -(-len(gpus) // max(rows, 1))
    gib = [
        [round((gpu[key] or 0) / 2**30) for key in ("used_bytes", "total_bytes")] for gpu in gpus
    ]
    cells = [
        f"{gpu['index']}:{used}/{total}G" for gpu, (used, total) in zip(gpus, gib, strict=True)
    ]
    padded = [cell.ljust(width // across) for cell in cells]
    return [line(*padded[start : start + across]) for start in range(0, len(cells), across)]


def events(status: Status, width: int, rows: int) -> list[Text]:
    """The latest failures come first, and whole. They leave a row for what has happened since."""
    troubles, lines = status.get("troubles", ()), list[Text]()
    for at, event in enumerate(reversed(troubles)):
        wrapped = textwrap.wrap(plain(event["message"]).plain, max(width - 9, 10))
        room = max(rows - 1, 1) if at == 0 else rows // 2 - len(lines)
        if at and len(wrapped) > room:
            break
        heads = [_clock(event), *[" " * 9] * room]
        lines[:0] = [
            line((head, FAINT), (text, BAD))
            for head, text in zip(heads, wrapped[:room], strict=False)
        ]
    times = {(event["time"], event["event"]) for event in troubles}
    routine = [event for event in status["events"] if (event["time"], event["event"]) not in times]
    for event in routine[max(len(routine) - rows + len(lines), 0) :]:
        # A recovery repeats its failure, and adds how it ended.
        _, cut, outcome = event["message"].partition("; continued from")
        message = f"continued from{outcome}" if cut and troubles else event["message"]
        lines.append(line((_clock(event), FAINT), plain(message, _COLOURS.get(event["event"], ""))))
    return lines


def _clock(event: Status) -> str:
    return time.strftime("%H:%M:%S ", time.localtime(event["time"]))
