"""This module times one rank's steps, so that a rank that is steadily slower can be named.

The length of a step cannot tell that: under DDP the fast ranks wait inside their backward pass, and
all take equally long. But the ranks begin each step together, on `Go`, so we time when a rank
*arrives* at two places. One is the start of its last backward pass, before which DDP has not made
it wait. The other is the end of the step, which shows what it does after the gradients are shared.
A wait for another rank can make two arrivals equal, but cannot make the waiting rank the later one.

On a GPU the times are those of CUDA events, since the CPU runs ahead of the work. They are read
only once they have passed, so nothing here waits for a GPU.
"""

import sys
import time
from collections import deque

import torch

from tenure.actors.coordinator.protocol import Arrival
from tenure.loop.capturing import is_capturing

_STEPS = 40
_LEAST_STEPS = 20
_STEPS_PER_REPORT = 4

Moment = float | torch.cuda.Event


class Stopwatch:
    """A `Stopwatch` keeps a rank's arrivals in its recent steps. It is idle until `begin_step`."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._device = torch.device("cpu")
        """Where the last loss was. A script may train on another GPU than its current one."""
        self._gpu: torch.device | None = None
        """The GPU whose clock times the present step."""
        self._began: Moment | None = None
        self._backward: Moment | None = None
        self._ended: Moment | None = None
        self._delay_s = 0.0
        self._readings: deque[tuple[float, float, float]] = deque(maxlen=_STEPS)
        """Each has a step's two arrivals, and how much too early they may be."""

    def begin_step(self, delay_s: float) -> None:
        """Starts the clock. The other ranks may have begun up to `delay_s` before this one."""
        if self._ended is not None and not self._read():
            return  # The GPU has yet to finish the step that was timed, so this one is not.
        self._gpu = self._device if self._device.type == "cuda" else None
        self._began, self._backward, self._ended = self._now(), None, None
        self._delay_s = delay_s

    def before_backward(self, loss: torch.Tensor) -> None:
        if not torch.compiler.is_compiling() and self._is_running and not is_capturing():
            self._device, self._backward = loss.device, self._now()

    def end_step(self, step: int) -> tuple[Arrival, ...]:
        """Stops the clock. At every few steps it returns the two arrivals, for the rank's vote."""
        if self._is_running:
            self._ended = self._now()
        # The stages of a pipeline are meant to arrive one after another.
        is_pipelined = "torch.distributed.pipelining" in sys.modules
        if step % _STEPS_PER_REPORT or len(self._readings) < _LEAST_STEPS or is_pipelined:
            return ()
        return self._arrival(0), self._arrival(1)

    @property
    def _is_running(self) -> bool:
        return self._began is not None and self._ended is None

    def _now(self) -> Moment:
        if self._gpu is None:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._gpu))
        return event

    def _read(self) -> bool:
        """Notes the arrivals of the step that was timed, or returns False if some are to come."""
        began, *arrivals = moments = self._began, self._backward, self._ended
        if not all(each.query() for each in moments if isinstance(each, torch.cuda.Event)):
            return False
        backward_s, end_s = (_seconds_between(began, each) for each in arrivals)
        self._readings.append((backward_s, end_s, self._delay_s))
        return True

    def _arrival(self, place: int) -> Arrival:
        """Leaves out the rare steps, such as those in which rank 0 saves or logs."""
        earliest = sorted(each[place] for each in self._readings)
        latest = sorted(each[place] + each[-1] for each in self._readings)
        count = len(earliest)
        least_us, most_us = round(1e6 * earliest[count // 8]), round(1e6 * latest[count * 3 // 4])
        return Arrival(self._rank, least_us, most_us)


def _seconds_between(first: Moment | None, second: Moment | None) -> float:
    """Returns 0 if there was no second moment, as in a step without a backward pass."""
    if isinstance(first, torch.cuda.Event) and isinstance(second, torch.cuda.Event):
        return float(first.elapsed_time(second)) / 1000
    return second - first if isinstance(first, float) and isinstance(second, float) else 0.0
