"""This module reports to the supervisor what a consumer has spent, for the status and the costs.

It also runs the rank's stopwatch, whose readings go to the coordinator with the votes.
"""

import time
from collections.abc import Callable

import torch

from tenure.actors.consumer.protocol import GpuMemory, Metered
from tenure.actors.coordinator.protocol import Arrival
from tenure.loop.context import Rank

_INTERVAL_S = 0.1


class Meter:
    """Sends a rank's running totals as `Metered` messages, each of which replaces the last."""

    def __init__(self, context: Rank, report: Callable[[Metered], None]) -> None:
        self.steps = 0
        """How many steps this process has finished."""
        self._context = context
        self._report = report
        self._sent_s = 0.0
        self._snapshots_s = 0.0

    def begin_step(self) -> None:
        """Times the step, if there are other ranks that do the same work as this one."""
        context = self._context
        if context.group.ranks > 1 and context.group.model_parallel == 1:
            # A rank may have said `Ready` before its snapshot, and so have begun after the others.
            before_s, self._snapshots_s = self._snapshots_s, context.seconds.get("snapshot", 0.0)
            context.stopwatch.begin_step(delay_s=self._snapshots_s - before_s)

    def end_step(self, step: int) -> tuple[Arrival, ...]:
        """Counts a step, and returns the arrivals that are to go with the vote on it."""
        self.steps += 1
        return self._context.stopwatch.end_step(step)

    def send_if_due(self) -> None:
        """Sends the totals unless it has just done so. It is cheap enough for every step."""
        if time.perf_counter() - self._sent_s > _INTERVAL_S:
            self.send()

    def send(self) -> None:
        context = self._context
        self._sent_s = time.perf_counter()
        gpu = _gpu_memory(context.group.device) if context.group.device.type == "cuda" else None
        self._report(
            Metered(
                steps=self.steps,
                seconds=dict(context.seconds),
                gpu=gpu,
                losses_compared=context.losses.compared,
                losses_differing=context.losses.differing,
                evaluations=context.evaluations,
            )
        )


def _gpu_memory(device: torch.device) -> GpuMemory:
    stats = torch.cuda.memory_stats(device)
    properties = torch.cuda.get_device_properties(device)
    return GpuMemory(
        uuid=f"GPU-{properties.uuid}",
        total_bytes=properties.total_memory,
        allocated_bytes=stats.get("allocated_bytes.all.current", 0),
        reserved_bytes=stats.get("reserved_bytes.all.current", 0),
        peak_bytes=stats.get("allocated_bytes.all.peak", 0),
    )
