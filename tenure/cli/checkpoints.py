"""This module is the command `tenure checkpoints`, which lists them and says why each is kept."""

import contextlib
import json
import time
from pathlib import Path
from typing import Any

from tenure.cli.options import AsJson, BareRun, RunDir, RunName, chosen_run
from tenure.cli.show import table
from tenure.data.slots.memory import format_bytes
from tenure.supervisor.policy.retention import Retention
from tenure.supervisor.records.console import number
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.retention import read_retention


def checkpoints(
    run: BareRun = None, name: RunName = None, run_dir: RunDir = None, as_json: AsJson = False
) -> None:
    """List a run's checkpoints, and why each one is kept.

    The last three stay, and so does the newest with finite weights. To keep more, start the run
    with `--policy keep_last=N`, `--policy keep_every=N` or `--policy keep_best=accuracy,max,2`.
    `rewind` and `fork` also reach the steps that have no checkpoint.
    """
    folder = RunFolder(chosen_run(name, run_dir, run, only_looks=True).dir)
    retention = read_retention(folder)
    files = folder.checkpoint_files()
    reasons = retention.reasons(step for step, _ in files)
    set_aside = sorted(folder.rewound_files(), key=lambda each: each[1])
    rows = []
    for step, path in (*files, *set_aside):
        is_set_aside = path.parent != folder.checkpoints
        with contextlib.suppress(FileNotFoundError):  # A live run has just pruned it.
            rows.append(
                {
                    "step": step,
                    "path": str(path),
                    "bytes": _size_bytes(path),
                    "time": path.stat().st_mtime,
                    "reasons": ["rewound"] if is_set_aside else reasons[step],
                    "logged": {} if is_set_aside else retention.logged.get(step, {}),
                }
            )
    if as_json:
        return print(json.dumps(rows, indent=2))
    lines = table(
        ("step", "written", "size", "why kept", "path"),
        (_cells(folder, retention, row) for row in rows),
    )
    print("\n".join(lines) if rows else "no checkpoints have been written yet")


def _size_bytes(path: Path) -> int:
    """Returns the size of a file, or of all the files in a folder."""
    return sum(each.stat().st_size for each in (path, *path.rglob("*")) if each.is_file())


def _cells(folder: RunFolder, retention: Retention, row: dict[str, Any]) -> list[object]:
    """Returns one checkpoint's row of the table, with the reasons for keeping it put in words."""
    name = retention.keep_best[0] if retention.keep_best else ""
    words = {
        "last": f"one of the last {retention.keep_last}",
        "every": f"every {retention.keep_every} steps",
        "best": f"best {name} ({number(row['logged'].get(name))})",
        "finite": "the last with finite weights",
        "promised": "kept by an earlier policy or run",
        "rewound": "set aside by a rewind",
    }
    why = (
        ", ".join(words[reason] for reason in row["reasons"])
        or "to be deleted at the next checkpoint"
    )
    written = time.strftime("%Y-%m-%d %H:%M", time.localtime(row["time"]))
    return [
        row["step"],
        written,
        format_bytes(row["bytes"]),
        why,
        Path(row["path"]).relative_to(folder.path),
    ]
