"""Host 0's real envoy, store and coordinator, with many hosts played by one process.

`python crowd.py NODES ...` prints a bare round trip through the store, and then the CPU time that
host 0 spends on a step with each number of hosts.
"""

import asyncio
import json
import os
import sys
import time

import psutil
from driving import free_port

from tenure.actors.coordinator.protocol import COORDINATOR, Finished, Form, Ready
from tenure.actors.hosts import store
from tenure.actors.hosts.codec import Codec
from tenure.actors.hosts.protocol import ENVOY, Attach, Listen, Meeting
from tenure.actors.runtime.descriptors import pipe
from tenure.actors.runtime.nursery import Nursery
from tenure.actors.schedule import Position, Schedule

RANKS, VOTES = 8, 8000
CODEC = Codec(Finished, Ready)


def vote(meeting: Meeting, term: int, nodes: int, steps: int) -> None:
    client, last = store.connect(meeting), store.follow(meeting, f"host-{nodes - 1}")
    for step in range(steps + 1):
        for node in range(nodes):
            ranks = range(node * RANKS, (node + 1) * RANKS)
            votes = [Finished(term, r, step, False, {"loss": (0.1, 1)}) for r in ranks if step]
            for part in filter(None, (votes, [Ready(term, r, step + 1) for r in ranks])):
                client.queue_push("leader", "c" + json.dumps([term, list(map(CODEC.encode, part))]))
        while b"Go" not in next(last):
            pass
        for node in range(nodes - 1):
            while b"Go" not in client.queue_pop(f"host-{node}", block=False):
                pass


def round_trip_s(meeting: Meeting) -> float:
    client, started_s = store.connect(meeting), time.perf_counter()
    for _ in range(2000):
        client.queue_push("probe", "x" * 100)
        client.queue_pop("probe")
    return (time.perf_counter() - started_s) / 2000


async def main() -> None:
    nursery, meeting = Nursery(), Meeting("127.0.0.1", free_port(), "crowd")
    coordinator, envoy = (
        nursery.spawn("coordinator"),
        nursery.spawn("envoy", environment=os.environ),
    )
    coordinator.begin(COORDINATOR, lambda message: None)
    envoy.begin(ENVOY, lambda message: None)
    await envoy.ask(Listen(meeting, "leader", serve=True))
    host = [psutil.Process(child.pid) for child in (coordinator, envoy)]
    figures, endless = [round_trip_s(meeting)], Schedule(batch_size=1, total_steps=None)
    for term, nodes in enumerate(map(int, sys.argv[1:]), 1):
        (near, far), steps = pipe(), VOTES // nodes
        coordinator.tell(Form(term, Position(), pipe()[0], (), 0, nodes * RANKS, endless, far))
        await envoy.ask(Attach(term, near, tuple(f"host-{node}" for node in range(nodes))))
        before_s = sum(sum(process.cpu_times()[:2]) for process in host)
        await asyncio.to_thread(vote, meeting, term, nodes, steps)
        figures.append((sum(sum(p.cpu_times()[:2]) for p in host) - before_s) / steps)
    print("result", *figures)
    await nursery.close()


if __name__ == "__main__":
    asyncio.run(main())
