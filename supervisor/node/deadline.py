"""When the run must stop, so that its checkpoint is written before its time is up."""

import asyncio
import contextlib
import math
import os
import re
import shutil
import time
from collections.abc import Awaitable, Callable

import cattrs
import psutil

from tenure.actors.runtime.errors import ActorError
from tenure.actors.sidecars import Execute
from tenure.job.errors import JobError
from tenure.supervisor.node.local import LocalNode
from tenure.supervisor.node.shell import execute
from tenure.supervisor.policy.margin import LEAVING_S, Times, is_guess_capped, margin_s
from tenure.supervisor.records.console import duration
from tenure.supervisor.records.folder import read_json, write_json

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?)([dhms])"
_SLURM = re.compile(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d\d)")
_ASKING_S = 300.0
_TIMED_FROM_BYTES = 1 << 25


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
    """Watches the time that is left. It also times the writes for the run's later starts."""

    def __init__(
        self,
        node: LocalNode,
        mirror_s: Callable[[], float | None],
        save: Callable[[], Awaitable[object]],
    ) -> None:
        self._node, self._mirror_s, self._save = node, mirror_s, save
        self._remembered: Times | None = None
        self._noted = Times()
        self._is_timing = False
        self._began_s = psutil.Process().create_time()
        limit_s = node.launch.time_limit_s
        # The time of day, since a job's time runs on while the machine is suspended.
        self._own_s = self._began_s + limit_s if limit_s else math.inf
        self._job = os.environ.get("SLURM_JOB_ID")
        end = os.environ.get("SLURM_JOB_END_TIME", "")
        self._slurm_s = float(end) if self._job and end.isdigit() else math.inf

    async def arrive(self) -> str:
        """Returns when the run is to stop, with the reason."""
        asked_s = -math.inf
        while True:
            self.remember()
            self._time_a_write()
            is_near = self._slurm_s - time.time() < self._margin_s()
            if is_near or time.time() - asked_s > _ASKING_S:  # The job may have been given more.
                await self._ask_slurm()
                asked_s = time.time()
            if (left_s := min(self._own_s, self._slurm_s) - time.time()) < self._margin_s():
                what = "the time limit" if self._own_s < self._slurm_s else "the Slurm job's end"
                return f"{what} is {duration(max(left_s, 0))} away"
            await asyncio.sleep(0.2)

    def remember(self) -> None:
        """Reads `timings.json` once the run has begun, and keeps it up to date."""
        folder = self._node.context.folder
        if self._remembered is None and self._node.has_begun:
            self._remembered = Times()
            with contextlib.suppress(cattrs.BaseValidationError):
                self._remembered = cattrs.structure(read_json(folder.timings) or {}, Times)
        longest = self._longest()
        noted = Times(write_s=longest.write_s, mirror_s=longest.mirror_s)
        if self._node.checkpoints.write_s and noted != self._noted:
            self._noted = noted
            write_json(folder.timings, {"write_s": noted.write_s, "mirror_s": noted.mirror_s})

    def _longest(self) -> Times:
        """This start's figures take the place of the remembered ones."""
        node, remembered, mirror_s = self._node, self._remembered or Times(), self._mirror_s()
        writes = node.checkpoints.write_s
        if mirror_s is not None and len(writes) < 2:  # Its first copy may not have ended yet.
            mirror_s = max(mirror_s, remembered.mirror_s)
        write_s = max(writes, default=remembered.write_s)
        return Times(
            step_s=node.chronicle.longest_step_s, write_s=write_s, mirror_s=mirror_s or 0.0
        )

    def _allotted_s(self) -> float:
        return min(self._own_s, self._slurm_s) - self._began_s

    def _size_bytes(self) -> int:
        snapshot = self._node.snapshots.current
        return snapshot.size_bytes * max(snapshot.count, 1) if snapshot else 0

    def _margin_s(self) -> float:
        node, writes = self._node, self._node.checkpoints.write_s
        latest = Times(
            step_s=node.chronicle.latest_step_s,
            write_s=writes[-1] if writes else 0.0,
            mirror_s=self._mirror_s() or 0.0,
        )
        return margin_s(self._allotted_s(), self._size_bytes(), latest, self._longest())

    def _time_a_write(self) -> None:
        """Asks for one early checkpoint, if the margin would otherwise rest on a capped guess."""
        node, size_bytes = self._node, self._size_bytes()
        if self._is_timing or self._longest().write_s or node.launch.cluster.node:
            return
        is_large = size_bytes > _TIMED_FROM_BYTES and is_guess_capped(
            self._allotted_s(), size_bytes
        )
        if is_large and node.chronicle.latest_step_s:
            self._is_timing = True
            node.context.spawner.background(self._save_if_possible())

    async def _save_if_possible(self) -> None:
        with contextlib.suppress(JobError):  # The failure has been warned of.
            await self._save()

    async def _ask_slurm(self) -> None:
        if not (self._job and shutil.which("squeue")):
            return
        order = Execute(("squeue", "--noheader", f"--jobs={self._job}", "--format=%A %L"))
        with contextlib.suppress(ActorError, JobError):
            now_s = time.time()
            answer = await execute(self._node.context, "squeue", order, LEAVING_S)
            if found := re.search(rf"(?m)^{re.escape(self._job)} (\S+)$", answer.output):
                is_endless = found[1] == "UNLIMITED"
                self._slurm_s = math.inf if is_endless else now_s + parse_duration(found[1])
