"""This module makes the text of the header, and of the actors, leases, memory and events panels.

Each function takes a status, as `tenure status --json` prints it, and the size that it may fill.
None of them knows of Textual, so `tenure top --once` prints the same lines.
"""

import math
import textwrap
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.text import Text

from tenure.supervisor.policy.commands import ENDED
from tenure.supervisor.records.console import duration, number
from tenure.supervisor.records.folder import RunFolder
from tenure.tui.text import (
    ACCENT,
    BAD,
    FAINT,
    GOOD,
    OTHER,
    WARN,
    age,
    bar,
    fitting,
    line,
    plain,
    size,
    sparkline,
)

Status = Mapping[str, Any]

# These give the width of each column of the actors' table. A width of 0 takes what is left.
FEW_COLUMNS = {"actor": 14, "state": 8, "pid": 7, "↻": 3, "cpu": 5, "RAM": 6}
ACTOR_COLUMNS = {"actor": 14, "state": 8, "pid": 7, "↻": 3, "cpu": 5, "RAM": 5, "last exit": 0}
_ROLES = ("consumer", "coordinator", "ledger", "collator", "loader")
# These colour the states of a run, the states of an actor, and the kinds of event.
_COLOURS = {
    **dict.fromkeys(("running", "completed", "replaced", "resumed", "rewound"), GOOD),
    **dict.fromkeys(("starting", "waiting", "paused", "recovered", "out_of_time"), WARN),
    **dict.fromkeys(("warning", "slow", "halved", "substituted", "skipped"), WARN),
    **dict.fromkeys(("held", "failed", "failure", "rolled_back", "worker_restarted"), BAD),
    **dict.fromkeys(("parked", "exited", "checkpoint"), FAINT),
    "host_joined": GOOD,
    "host_lost": BAD,
}
_LEAST_BAR = 8
_MOST_NAME = 24
_PROGRESS_COLUMNS = 28  # The bar and the facts after it get at least this many.
_MOST_VERDICT_ROWS = 2
_CLOCK_WIDTH = len("00:00:00 ")


def header(status: Status, speeds: Sequence[float], width: int, notice: str = "") -> list[Text]:
    """Returns the lines of progress, of speed, and of what holds the run back.

    `speeds` is the recent throughput. A `notice`, such as a lost connection, takes the last line.
    """
    state = status["state"]
    badge = (f" {state.upper()} ", f"bold reverse {_COLOURS.get(state, ACCENT)}")
    name, file = RunFolder(Path(status["dir"])).name, Path(status["job"]).name
    title = line(badge, " ", plain(name[:_MOST_NAME], "bold"))
    program = line(" ", plain(file[:_MOST_NAME], FAINT))
    if status["generation"] is None:  # The run has not begun.
        doing = notice or status.get("bottleneck") or f"importing {file}"
        return [line(title, program), *_wrapped(doing, FAINT, width)]
    progress = _progress_line(status, title, program, width)
    return [progress, _speed_line(status, speeds, width), *_verdict_lines(status, notice, width)]


def speed_key(status: Status) -> str:
    """Returns the key of the run's speed, in the status and the history. A script counts steps."""
    return "steps_per_s" if status.get("is_script") else "samples_per_s"


def speed_unit(status: Status) -> str:
    return speed_key(status).replace("_per_", "/")


def _progress_line(status: Status, title: Text, program: Text, width: int) -> Text:
    """Shows how far the run is. The program's name is left out if the bar needs its room."""
    step, total, epoch = status["step"], status["total_steps"], f"{status['epoch']}"
    steps = line(("  step ", FAINT), (f"{step:,}", "bold"), "" if total is None else f"/{total:,}")
    if total is None and status.get("is_script"):  # Nothing tells how far the run is.
        return line(title, program, steps)
    if total is None:  # Only the epochs that are over tell how far the run is.
        done = 1.0 if status["state"] == "completed" else status["epoch"] / status["epochs"]
        facts = [line(("epoch ", FAINT), f"{epoch} of {status['epochs']}")]
    else:
        done = step / total if total else 1.0
        facts = [line(f"{done:.0%}")]
        if not status.get("is_script"):  # A script's epochs are its own affair.
            facts.append(line(("epoch ", FAINT), epoch))
    if status["phase"] not in (None, "training"):
        facts.append(line(_phase(status)))
    room = width - title.cell_len - steps.cell_len - 2
    # This does not depend on the present phase, or the name would come and go with evaluations.
    if room - program.cell_len >= _PROGRESS_COLUMNS:
        title, room = line(title, program), room - program.cell_len
    right = fitting(room, *facts)
    room -= right.cell_len
    return line(title, steps, " ", bar(room, (done, "━", ACCENT)), " ", right)


def _speed_line(status: Status, speeds: Sequence[float], width: int) -> Text:
    facts = []
    if status["state"] == "running":
        facts.append(
            line((number(status[speed_key(status)]), "bold"), (f" {speed_unit(status)}", FAINT))
        )
        if status["left_s"] is not None:
            facts.append(line(duration(status["left_s"]), (" left", FAINT)))
    if status["generation"] > 1:
        facts.append(line(("generation ", FAINT), f"{status['generation']}"))
    facts.append(line(("checkpoint ", FAINT), _since(status, "checkpoint")))
    if status["state"] not in ENDED:  # A snapshot is in memory, and goes with the run.
        facts.append(line(("snapshot ", FAINT), _since(status, "snapshot")))
    text = fitting(width, *facts)
    room = width - text.cell_len - 2
    has_sparkline = status["state"] == "running" and room >= _LEAST_BAR
    return line(text, "  ", sparkline(speeds, room)) if has_sparkline else text


def _verdict_lines(status: Status, notice: str, width: int) -> list[Text]:
    """Says what is wrong or holds the run back and, on the right, what failures have cost."""
    if problem := notice or status["failure"]:
        return _wrapped(problem, BAD, width)
    words = status["bottleneck"] or ("p resumes it" if status["state"] == "paused" else "")
    *above, left = _wrapped(words, WARN if status.get("needs_attention") else "", width)
    room = width - left.cell_len
    right = _failure_costs(status, room - 2)
    if right.cell_len + 2 > room:
        return [*above, left]
    return [*above, line(left, " " * (room - right.cell_len), right)]


def _wrapped(words: str, style: str, width: int) -> list[Text]:
    """Wraps a sentence, so that the advice at its end is not lost in a narrow terminal."""
    text = plain(words).plain
    rows = textwrap.wrap(text, max(width, 10), max_lines=_MOST_VERDICT_ROWS, placeholder="…")
    return [line((row, style)) for row in rows or [""]]


def _phase(status: Status) -> str:
    """Names the run's phase. An evaluation also shows how far it is, if its size is known."""
    if status["phase"] != "evaluation":
        return str(status["phase"] or "")
    sets = status.get("evaluation", {}).values()
    if any(each["size"] is None for each in sets):
        return "evaluation"
    done = sum(each["done"] for each in sets) / max(sum(each["size"] for each in sets), 1)
    return f"evaluation {done:.0%}"


def _since(status: Status, key: str) -> str:
    """Returns the age of the last snapshot or checkpoint, whichever `key` names."""
    if not status[key]:
        return "none yet"
    now_s = status["time"] if status.get("live", True) else time.time()
    return f"{age(now_s - status[key]['time'])} ago"


def _failure_costs(status: Status, width: int) -> Text:
    """Says what the failures have cost, in as much detail as fits."""
    totals = status["totals"]
    if not totals["failures"]:
        return line(("no failures", FAINT))
    facts = [
        "1 failure" if totals["failures"] == 1 else f"{totals['failures']} failures",
        f"{totals['steps_replayed']:,} steps replayed",
        f"{totals['samples_reused']:,} samples reused",
        f"{totals['recovering_s']:.2f} s recovering",
    ]
    if status.get("is_script"):
        del facts[2]
    while len(facts) > 1 and len(", ".join(facts)) > width:
        facts.pop()
    return line((", ".join(facts), WARN))


def actor_rows(status: Status) -> dict[str, list[Text]]:
    """Returns each actor's cells, by its name, in the order of `ACTOR_COLUMNS`.

    The consumers come first, so that many workers cannot push them out of sight.
    """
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


def lease_span(lease: Status) -> str:
    """Returns the first and the last sample ID of a lease."""
    return f"{lease['first']}–{lease['first'] + lease['count'] - 1}"


def leases(status: Status, width: int, rows: int) -> list[Text]:
    """Returns a line for each lease: its holder, kind, sample IDs, readers and age."""
    shown = status["leases"][:rows]
    span_width = max(map(len, map(lease_span, shown)), default=0)
    lines = []
    for lease in shown:
        kind = ("train", ACCENT) if lease["kind"] == "training" else ("eval ", OTHER)
        holder = lease["holder"].replace("consumer-", "rank ")
        facts = [
            line(f"{holder} ", kind, f" {lease_span(lease):{span_width}}"),
            line(f"×{lease['readers']}"),
            line((age(lease["age_s"]), FAINT)),
        ]
        if lease["kind"] != "training":
            facts.append(plain(lease["source"], FAINT))
        lines.append(fitting(width, *facts, gap=" "))
    return lines or [line(("none", FAINT))]


def memory(
    status: Status, past: Mapping[str, Sequence[float]], width: int, rows: int
) -> list[Text]:
    """Shows each GPU's memory or, without a GPU, each consumer's host memory.

    `past` has the earlier readings for the sparklines, by a GPU's UUID or a consumer's name.
    """
    gpus = status["gpus"]
    if gpus:
        if len(gpus) > rows:
            return _gpu_grid(gpus, width, rows)
        blocks = [_gpu(gpu, past.get(gpu["uuid"], ()), width) for gpu in gpus]
        return [each for block in blocks for each in block[: rows // len(gpus)]]
    lines = [line(("No GPU. RAM in use:", FAINT))]
    for actor in status["actors"]:
        if actor["role"] == "consumer":
            used = size(actor["memory_bytes"] if actor["pid"] else None)
            label = line(f"{actor['name']} ", (f"{used:>5} ", "bold"))
            history = past.get(actor["name"], ())
            top = 1.25 * max(history, default=1)
            lines.append(line(label, sparkline(history, width - label.cell_len, top)))
    return lines


def gpu_bar(gpu: Status, width: int, after: str = "") -> Text:
    """Draws a GPU's memory: first this run's part, and then that of other programs."""
    total, used, ours = gpu["total_bytes"] or 1, gpu["used_bytes"] or 0, gpu["run_bytes"] or 0
    label = line((f"GPU{gpu['index']} ", "bold"))
    figures = line(f" {size(gpu['used_bytes'])}/{size(gpu['total_bytes'])}", (after, FAINT))
    parts = (ours / total, "█", ACCENT), (used / total, "▒", OTHER)
    return line(label, bar(width - label.cell_len - figures.cell_len, *parts), figures)


def _gpu(gpu: Status, history: Sequence[float], width: int) -> list[Text]:
    """Returns one GPU's lines. The most useful come first, since not all may fit."""
    in_torch = []
    for name, key in (("alloc", "allocated"), ("peak", "peak"), ("reserved", "reserved")):
        readings = [consumer[f"{key}_bytes"] for consumer in gpu["consumers"]]
        in_torch.append(line((f"{name} ", FAINT), size(sum(readings) if readings else None)))
    return [
        gpu_bar(gpu, width, f" run {size(gpu['run_bytes'])}"),
        fitting(width, *in_torch, gap=" "),
        sparkline(history, width, gpu["total_bytes"]),
        line(plain(gpu["name"], FAINT)),
    ]


def _gpu_grid(gpus: Sequence[Status], width: int, rows: int) -> list[Text]:
    """Shows only the used and the total GiB of each GPU, several to a row."""
    across = math.ceil(len(gpus) / max(rows, 1))
    cells = []
    for gpu in gpus:
        used, total = (round((gpu[key] or 0) / 2**30) for key in ("used_bytes", "total_bytes"))
        cells.append(f"{gpu['index']}:{used}/{total}G".ljust(width // across - 1))
    starts = range(0, len(cells), across)
    return [fitting(width, *map(line, cells[at : at + across]), gap=" ") for at in starts]


def events(status: Status, width: int, rows: int) -> list[Text]:
    """Shows the latest failures, and below them as many of the latest other events as fit."""
    failures = status.get("troubles", ())
    lines = _failure_lines(failures, width, rows)
    shown = {(event["time"], event["event"]) for event in failures}
    routine = [event for event in status["events"] if (event["time"], event["event"]) not in shown]
    rows_left = rows - len(lines)
    for event in routine[max(len(routine) - rows_left, 0) :]:
        # A recovery's message begins by repeating its failure, which is shown above already.
        _, cut, outcome = event["message"].partition("; continued from")
        message = f"continued from{outcome}" if cut and failures else event["message"]
        lines.append(line((_clock(event), FAINT), plain(message, _COLOURS.get(event["event"], ""))))
    return lines


def _failure_lines(failures: Sequence[Status], width: int, rows: int) -> list[Text]:
    """Wraps the failures' messages, oldest first.

    The latest may take all the rows but one, which is left for what has happened since. An older
    one is shown only if it fits whole within half of the rows.
    """
    lines: list[Text] = []
    for newer, event in enumerate(reversed(failures)):
        wrapped = textwrap.wrap(plain(event["message"]).plain, max(width - _CLOCK_WIDTH, 10))
        if not newer:
            wrapped = wrapped[: max(rows - 1, 1)]
        elif len(lines) + len(wrapped) > rows // 2:
            break
        lines[:0] = [
            line((" " * _CLOCK_WIDTH if at else _clock(event), FAINT), (text, BAD))
            for at, text in enumerate(wrapped)
        ]
    return lines


def _clock(event: Status) -> str:
    return time.strftime("%H:%M:%S ", time.localtime(event["time"]))
