"""When the run must stop, so that its checkpoint is written before its time is up."""

import asyncio
import contextlib
import math
import os
import re
import shutil
import time
from collections.abc import Callable

import psutil

from ...actors.errors import JobError
from ...actors.runtime.errors import ActorError
from ..node.local import LocalNode
from ..records.console import duration
from .protocol import Execute
from .shell import execute

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?)([dhms])"
_SLURM = re.compile(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d\d)")
_LEAVING_S = 3.0
_DISK_BYTES_PER_S = 50e6  # Until a write has been timed.
_ASKING_S = 300.0


def parse_duration(text: str) -> float:
    """Such as `4h`, `1h30m` or `90s`; or `D-HH:MM:SS`, as Slurm has it."""
    if clock := _SLURM.fullmatch(text):
        seconds = sum(
            float(n or 0) * s for n, s in zip(clock.groups(), _UNITS.values(), strict=True)
        )
    else:
        parts = re.findall(_PART, text) if re.fullmatch(f"({_PART})+", text) else []
        seconds = sum(float(number) * _UNITS[unit] for number, unit in parts)
    if seconds <= 0:
        raise JobError(f"--time-limit takes a time such as 90s, 45m, 4h or 1h30m; not {text!r}")
    return seconds


class Deadline:
    def __init__(self, node: LocalNode, mirror_s: Callable[[], float]) -> None:
        self._node, self._mirror_s = node, mirror_s
        limit_s = node.launch.time_limit_s
        # The time of day, since a job's time runs on while the machine is suspended.
        self._own_s = psutil.Process().create_time() + limit_s if limit_s else math.inf
        self._job = os.environ.get("SLURM_JOB_ID")
        end = os.environ.get("SLURM_JOB_END_TIME", "")
        self._slurm_s = float(end) if self._job and end.isdigit() else math.inf

    async def arrive(self) -> str:
        """Returns when the run is to stop, with the reason."""
        asked_s = -math.inf
        while True:
            is_near = self._slurm_s - time.time() < self._margin_s()
            if is_near or time.time() - asked_s > _ASKING_S:  # The job may have been given more.
                await self._ask_slurm()
                asked_s = time.time()
            if (left_s := min(self._own_s, self._slurm_s) - time.time()) < self._margin_s():
                what = "the time limit" if self._own_s < self._slurm_s else "the Slurm job's end"
                return f"{what} is {duration(max(left_s, 0))} away"
            await asyncio.sleep(0.2)

    def _margin_s(self) -> float:
        """For the step in hand, a write that is under way, and the last write."""
        node, snapshot = self._node, self._node.snapshots.current
        size_bytes = snapshot.size_bytes * max(snapshot.count, 1) if snapshot else 0
        write_s = node.checkpoints.longest_s or 1 + size_bytes / _DISK_BYTES_PER_S
        return _LEAVING_S + 1.5 * node.chronicle.longest_step_s + 3 * write_s + self._mirror_s()

    async def _ask_slurm(self) -> None:
        if not (self._job and shutil.which("squeue")):
            return
        order = Execute(("squeue", "--noheader", f"--jobs={self._job}", "--format=%A %L"))
        with contextlib.suppress(ActorError, JobError):
            now_s = time.time()
            answer = await execute(self._node.context, "squeue", order, _LEAVING_S)
            if found := re.search(rf"(?m)^{re.escape(self._job)} (\S+)$", answer.output):
                is_endless = found[1] == "UNLIMITED"
                self._slurm_s = math.inf if is_endless else now_s + parse_duration(found[1])
