"""This benchmark times the ledger and the coordinator, with 64 workers and 8 instant ranks.

Each machine pays for its messages as its actor would: it reads them from a real pipe, and writes
its commands to one.
"""

import time
from collections import deque
from typing import Any

from tenure.actors.coordinator.machine import Coordinator
from tenure.actors.coordinator.protocol import Agreed, Finished, Go, Ready
from tenure.actors.ledger.machine import Ledger, Rules
from tenure.actors.ledger.protocol import (
    Committed,
    Covered,
    FrontierReset,
    Grant,
    Load,
    Loaded,
    Parked,
    Read,
    WorkerAdded,
)
from tenure.actors.runtime.channel import Channel
from tenure.actors.runtime.descriptors import pipe
from tenure.job.schedule import Position

WORKERS, RANKS, STEPS = 64, 8, 300


class TimedMachine:
    """Adds up the CPU time of a machine that sends each of its commands `copies` times."""

    def __init__(self, machine: Any, copies: int) -> None:
        self.busy_s = 0.0
        self._machine, self._copies = machine, copies
        self._inside, self._outside = map(Channel, pipe())

    def handle(self, event: object) -> list[Any]:
        self._outside.send(event)
        started_s = time.process_time()
        commands = self._machine.handle(self._inside.receive()[0])
        for command in commands * self._copies:
            self._inside.send(command)
        self.busy_s += time.process_time() - started_s
        while not self._inside.flush():
            self._outside.receive_all()
        self._outside.receive_all()
        return commands


def simulate(batch_size: int, sample_s: float, slots_factor: int = 1) -> tuple[float, float]:
    """Returns the samples per second at which the ledger and the coordinator each fill a core."""
    ahead = 4 * batch_size
    ledger = TimedMachine(Ledger(Rules(batch_size, 16 * batch_size * slots_factor, ahead)), 1)
    coordinator = TimedMachine(Coordinator(1, RANKS, Position()), RANKS + 1)
    share = batch_size // RANKS
    events: deque[Any] = deque([FrontierReset(1, 0, 10**6, 10**6)])
    events += (event for w in range(WORKERS) for event in (WorkerAdded(w), Parked(w, False)))

    def reads(step: int) -> list[Read]:
        return [Read(1, r, "", (step - 1) * batch_size + r * share, share) for r in range(RANKS)]

    events += reads(1)
    committed = 0
    while committed < STEPS:
        event = events.popleft()
        machine = coordinator if isinstance(event, Ready | Finished) else ledger
        for command in machine.handle(event):
            match command:
                case Load():
                    events.append(Loaded(command.worker, command.count * sample_s))
                case Grant():
                    events.append(Ready(1, command.reader, committed + 1))
                case Go(step):
                    events += (
                        Finished(1, r, step, False, {"loss": (1.0, 1)}) for r in range(RANKS)
                    )
                case Agreed(position):
                    committed = position.step
                    events += Committed(1, committed), Covered(1, committed, 10**6)
                    events += reads(committed + 1)
    return STEPS * batch_size / ledger.busy_s, STEPS * batch_size / coordinator.busy_s


if __name__ == "__main__":
    for batch_size, sample_s in ((256, 0.01), (2048, 0.01), (256, 1e-4), (2048, 1e-4)):
        limits = "ledger {:,.0f}, coordinator {:,.0f}".format(*simulate(batch_size, sample_s))
        print(f"batch {batch_size}, {sample_s * 1000:g} ms a sample: {limits} samples/s")
