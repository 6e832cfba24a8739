"""Measures, period by period, how the loop and the workers spend their time."""

import contextlib
import os
from pathlib import Path

import attrs
import psutil

from tenure.actors.consumer.protocol import Metered
from tenure.data.slots import memory
from tenure.supervisor.policy.autoscaling import Period

_PERIOD_S = 1.0
_LEAST_STEPS = 3


@attrs.frozen
class _Reading:
    at_s: float
    pids: list[int]
    metered: Metered
    workers_s: float
    idle_s: float


class Usage:
    def __init__(self) -> None:
        self._last: _Reading | None = None

    def period(self, now_s: float, pids: list[int], metered: Metered | None) -> Period | None:
        """None until one has passed with these workers at work and the same loop running."""
        last = self._last
        if metered is None or not pids:
            self._last = None
        elif last is None or last.pids != pids or metered.steps < last.metered.steps:
            self._last = _read(now_s, pids, metered)
        elif now_s - last.at_s >= _PERIOD_S and metered.steps - last.metered.steps >= _LEAST_STEPS:
            self._last = _read(now_s, pids, metered)
            return _between(last, self._last)
        return None


def _read(now_s: float, pids: list[int], metered: Metered) -> _Reading:
    workers_s, cores = 0.0, os.sched_getaffinity(0)
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            workers_s += sum(psutil.Process(pid).cpu_times()[:2])
    times = (each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in cores)
    return _Reading(now_s, pids, metered, workers_s, sum(each.idle + each.iowait for each in times))


def _between(old: _Reading, new: _Reading) -> Period:
    took_s, count = new.at_s - old.at_s, len(new.pids)
    waited_s = new.metered.seconds.get("waiting", 0.0) - old.metered.seconds.get("waiting", 0.0)
    cores, affordable = (new.workers_s - old.workers_s) / took_s, 0
    if waited_s > 0.05 * took_s:  # Reading a large process's map takes a while.
        with contextlib.suppress(psutil.Error):
            affordable = (
                memory.free_bytes()
                // 4
                // max(psutil.Process(new.pids[0]).memory_full_info().uss, 1)
            )
    idle = min((new.idle_s - old.idle_s) / took_s, quota_cores() - cores)
    steps_per_s = (new.metered.steps - old.metered.steps) / took_s
    return Period(count, steps_per_s, waited_s / took_s, cores / count, idle, affordable)


def quota_cores() -> float:
    """A container sees the whole machine's idle cores, whatever its own limit."""
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return int(quota) / int(period)
    except (OSError, ValueError):
        return float("inf")
