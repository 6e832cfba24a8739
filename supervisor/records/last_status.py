"""This module makes the status of a run whose supervisor cannot be asked, from the run folder.

The supervisor may have ended, died, or be running on another machine that shares the disk. It
rewrites `status.json` only every few seconds, so that file may be stale, or torn by a crash. The
checkpoints and the journal are written first, so where they know more, they win.
"""

import contextlib
import json
import os
import socket
import time
from pathlib import Path
from typing import Any

from tenure.job.schedule import StepIds
from tenure.supervisor.policy.commands import ENDED, RunState
from tenure.supervisor.records.console import duration
from tenure.supervisor.records.folder import RunFolder, read_json

STATUS_FILE_S = 10.0
"""A live supervisor rewrites `status.json` this often."""
# A run on another machine counts as dead once its status is this old. The margin is wide, since
# shared disks cache for up to a minute, and two machines' clocks differ.
_DIED = "the supervisor died; start the run again to continue from its newest checkpoint"
_STALE_S = 180.0
_TAIL_BYTES = 1 << 16
_IDLE = {
    "samples_per_s": 0.0,
    "steps_per_s": 0.0,
    "left_s": None,
    "bottleneck": "",
    "phase": None,
    "needs_attention": False,
    "slow_rank": None,
}


def blank_status(folder: RunFolder, job: str) -> dict[str, Any]:
    """Returns the status of a run that has not begun. Every status has at least these keys."""
    return {
        "state": RunState.STARTING,
        "dir": str(folder.path),
        "job": job,
        "step": 0,
        "frontier": 0,
        "slots": {},
        "pid": None,
        "generation": None,
        "microbatch": None,
        "ranks": None,
        "total_steps": None,
        "leases": [],
        "gpus": [],
        "actors": [],
        "events": [],
    }


def last_status(folder: RunFolder) -> dict[str, Any] | None:
    """Returns the status as the folder's files give it, or None if no run has begun there."""
    blank, recorded = blank_status(folder, "a job"), read_json(folder.status) or {}
    files = folder.checkpoint_files()
    if not (recorded or files):
        return None
    status = recorded if blank.keys() <= recorded.keys() else blank
    status.pop("history", None)
    ending = _last_ending(folder)
    if ending and ending["time"] > status.get("time", 0) + 0.01 and "step" in ending:
        status |= _IDLE | {"state": ending["event"], "step": ending["step"], "failure": None}
    if files:
        step, path = files[0]
        if step > status["step"] and not ending and status["state"] in ENDED:
            # A later start got further, and has not said how it ended.
            status["state"] = RunState.RUNNING
        _add_checkpoint(status, step, path)
    if status["state"] in ENDED or not _judge_silence(status):
        status["actors"] = [{**a, "pid": None, "state": "exited"} for a in status["actors"]]
    return status | {"state": str(status["state"]), "leases": [], "helpers": [], "live": False}


def _add_checkpoint(status: dict[str, Any], step: int, path: Path) -> None:
    """Puts the newest checkpoint in the status, and moves the status up to that step."""
    with contextlib.suppress(OSError):
        status["checkpoint"] = {"step": step, "path": str(path), "time": path.stat().st_mtime}
    status["step"] = max(step, status["step"])
    if "batch_size" in status:
        status["frontier"] = StepIds(status["batch_size"] or 0).end(status["step"])
        status["total_steps"] = status["total_steps"] and max(status["total_steps"], status["step"])


def _judge_silence(status: dict[str, Any]) -> bool:
    """Returns whether a run that has recorded no end may still be going, and notes it in `status`.

    On this machine its socket would have answered, so it has died. A run on another machine cannot
    be asked, and counts as live while its status is fresh.
    """
    host, failure = status.get("host"), _DIED
    if host not in (None, socket.gethostname()):
        age_s = status["news_age_s"] = round(max(time.time() - status["time"], 0.0), 1)
        if age_s < _STALE_S:
            status["bottleneck"] = f"{status['state']} on {host}, as of {age_s:.0f} s ago"
            return True
        failure = (
            f"there has been no news from {host} for {duration(age_s)}; it may only be suspended, "
            "so look there before you start the run again"
        )
    status |= _IDLE | {"state": RunState.FAILED, "failure": failure}
    return False


def _last_ending(folder: RunFolder) -> dict[str, Any] | None:
    """Returns the event that ended the run's latest start, if the end of the journal has one."""
    with contextlib.suppress(OSError), open(folder.events, "rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        for line in reversed(file.readlines()):
            with contextlib.suppress(ValueError, LookupError, TypeError):
                event: dict[str, Any] = json.loads(line)
                if event["event"] in ("started", *ENDED):
                    return event if event["event"] in ENDED else None
    return None
