"""This benchmark runs host 0's store relay and coordinator against many simulated hosts.

`python crowd.py NODES ...` prints the time of a bare round trip through the store, and then the CPU
time that host 0 spends on a step with each number of hosts. One process plays all the others.
"""

import asyncio
import json
import os
import sys
import time
from collections.abc import Iterator

import psutil
from driving import free_port

from tenure.actors.coordinator.protocol import COORDINATOR, Finished, OpenAttempt, Ready
from tenure.actors.hosts.client import InboxClient, dial
from tenure.actors.hosts.codec import Codec
from tenure.actors.hosts.protocol import STORE_RELAY, Attach, Listen, StoreAddress
from tenure.actors.runtime.descriptors import pipe
from tenure.actors.runtime.spawner import Spawner
from tenure.job.schedule import Position, Schedule
from tenure.supervisor.hosts.key import certificate_for

RANKS, VOTES = 8, 8000
CODEC = Codec(Finished, Ready)


def vote(client: InboxClient, inboxes: list[Iterator[bytes]], attempt: int, steps: int) -> None:
    """Casts every host's votes for each step, and waits until each host has heard `Go`."""
    for step in range(steps + 1):
        for node in range(len(inboxes)):
            ranks = range(node * RANKS, (node + 1) * RANKS)
            votes = [Finished(attempt, r, step, False, {"loss": (0.1, 1)}) for r in ranks if step]
            for batch in filter(None, (votes, [Ready(attempt, r, step + 1) for r in ranks])):
                client.push(
                    "leader", b"c" + json.dumps([attempt, list(map(CODEC.encode, batch))]).encode()
                )
        for inbox in inboxes:
            while b"Go" not in next(inbox):
                pass


def round_trip_s(client: InboxClient) -> float:
    """Returns the mean time from pushing a small message to reading it from an inbox."""
    inbox, started_s = client.follow("probe"), time.perf_counter()
    for _ in range(2000):
        client.push("probe", b"x" * 100)
        next(inbox)
    return (time.perf_counter() - started_s) / 2000


async def main() -> None:
    certificate = certificate_for(os.urandom(32))
    spawner, meeting = Spawner(), StoreAddress("127.0.0.1", free_port(), "crowd", certificate)
    coordinator, store_relay = (
        spawner.spawn("coordinator"),
        spawner.spawn("store_relay", environment=os.environ),
    )
    coordinator.begin(COORDINATOR, lambda message: None)
    store_relay.begin(STORE_RELAY, lambda message: None)
    await store_relay.ask(Listen(meeting, "leader", serve=True))
    host = [psutil.Process(child.pid) for child in (coordinator, store_relay)]
    client = InboxClient(dial(meeting), meeting)
    figures, endless = [round_trip_s(client)], Schedule(ids_per_step=1, total_steps=None)
    for attempt, nodes in enumerate(map(int, sys.argv[1:]), 1):
        (near, far), steps = pipe(), VOTES // nodes
        coordinator.tell(
            OpenAttempt(attempt, Position(), pipe()[0], (), 0, nodes * RANKS, endless, far)
        )
        names = tuple(f"host-{attempt}-{node}" for node in range(nodes))
        inboxes = list(map(client.follow, names))
        await store_relay.ask(Attach(attempt, near, names))
        before_s = sum(sum(process.cpu_times()[:2]) for process in host)
        await asyncio.to_thread(vote, client, inboxes, attempt, steps)
        figures.append((sum(sum(p.cpu_times()[:2]) for p in host) - before_s) / steps)
    print("result", *figures)
    await spawner.close()


if __name__ == "__main__":
    asyncio.run(main())
