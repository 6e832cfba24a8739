"""This module measures how the loop and the workers spend their time, for the autoscaler."""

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
class _Counters:
    """These are running totals at one moment. A period is the difference between two of them."""

    at_s: float
    pids: list[int]
    metered: Metered
    workers_cpu_s: float
    idle_s: float


class Usage:
    """`Usage` cuts time into periods of at least a second and three steps, and measures each."""

    def __init__(self) -> None:
        self._last: _Counters | None = None

    def period(self, now_s: float, pids: list[int], metered: Metered | None) -> Period | None:
        """Returns the period that ends now, or None if it is not over yet.

        A period begins again whenever the workers change or the loop is restarted.
        """
        last = self._last
        if metered is None or not pids:
            self._last = None
        elif last is None or last.pids != pids or metered.steps < last.metered.steps:
            self._last = _read(now_s, pids, metered)
        elif now_s - last.at_s >= _PERIOD_S and metered.steps - last.metered.steps >= _LEAST_STEPS:
            self._last = _read(now_s, pids, metered)
            return _between(last, self._last)
        return None


def _read(now_s: float, pids: list[int], metered: Metered) -> _Counters:
    workers_cpu_s, cores = 0.0, os.sched_getaffinity(0)
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            used = psutil.Process(pid).cpu_times()
            workers_cpu_s += used.user + used.system
    by_core = enumerate(psutil.cpu_times(percpu=True))
    idle_s = sum(times.idle + times.iowait for core, times in by_core if core in cores)
    return _Counters(now_s, pids, metered, workers_cpu_s, idle_s)


def _between(old: _Counters, new: _Counters) -> Period:
    took_s, count = new.at_s - old.at_s, len(new.pids)
    waited_s = new.metered.seconds.get("waiting", 0.0) - old.metered.seconds.get("waiting", 0.0)
    cores = (new.workers_cpu_s - old.workers_cpu_s) / took_s
    # Reading a large process's map takes a while, and matters only if the loop waits for data.
    affordable = _affordable_workers(new.pids[0]) if waited_s > 0.05 * took_s else 0
    idle = min((new.idle_s - old.idle_s) / took_s, quota_cores() - cores)
    steps_per_s = (new.metered.steps - old.metered.steps) / took_s
    return Period(count, steps_per_s, waited_s / took_s, cores / count, idle, affordable)


def _affordable_workers(pid: int) -> int:
    """Returns how many more workers like this one fit in a quarter of the free memory."""
    try:
        own_bytes: int = psutil.Process(pid).memory_full_info().uss
    except psutil.Error:
        return 0
    return memory.free_bytes() // 4 // max(own_bytes, 1)


def quota_cores() -> float:
    """Returns the container's CPU limit, which the machine's idle times know nothing of."""
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return int(quota) / int(period)
    except (OSError, ValueError):
        return float("inf")
