"""Host 0's real store relay, store and coordinator, with many hosts played by one process.

`python crowd.py NODES ...` prints a bare round trip through the store, and then the CPU time that
host 0 spends on a step with each number of hosts.
"""

import asyncio
import json
import os
import sys
import time
from collections.abc import Iterator

import psutil
from driving import free_port

from tenure.actors.coordinator.protocol import COORDINATOR, Finished, Form, Ready
from tenure.actors.hosts import store
from tenure.actors.hosts.codec import Codec
from tenure.actors.hosts.protocol import STORE_RELAY, Attach, Listen, Meeting
from tenure.actors.runtime.descriptors import pipe
from tenure.actors.runtime.spawner import Spawner
from tenure.job.schedule import Position, Schedule
from tenure.supervisor.hosts.key import certificate_for

RANKS, VOTES = 8, 8000
CODEC = Codec(Finished, Ready)


def vote(mail: store.Mail, inboxes: list[Iterator[bytes]], attempt: int, steps: int) -> None:
    for step in range(steps + 1):
        for node in range(len(inboxes)):
            ranks = range(node * RANKS, (node + 1) * RANKS)
            votes = [Finished(attempt, r, step, False, {"loss": (0.1, 1)}) for r in ranks if step]
            for part in filter(None, (votes, [Ready(attempt, r, step + 1) for r in ranks])):
                mail.push(
                    "leader", b"c" + json.dumps([attempt, list(map(CODEC.encode, part))]).encode()
                )
        for inbox in inboxes:
            while b"Go" not in next(inbox):
                pass


def round_trip_s(mail: store.Mail) -> float:
    inbox, started_s = mail.follow("probe"), time.perf_counter()
    for _ in range(2000):
        mail.push("probe", b"x" * 100)
        next(inbox)
    return (time.perf_counter() - started_s) / 2000


async def main() -> None:
    certificate = certificate_for(os.urandom(32))
    spawner, meeting = Spawner(), Meeting("127.0.0.1", free_port(), "crowd", certificate)
    coordinator, store_relay = (
        spawner.spawn("coordinator"),
        spawner.spawn("store_relay", environment=os.environ),
    )
    coordinator.begin(COORDINATOR, lambda message: None)
    store_relay.begin(STORE_RELAY, lambda message: None)
    await store_relay.ask(Listen(meeting, "leader", serve=True))
    host = [psutil.Process(child.pid) for child in (coordinator, store_relay)]
    mail = store.Mail(store.dial(meeting), meeting)
    figures, endless = [round_trip_s(mail)], Schedule(batch_size=1, total_steps=None)
    for attempt, nodes in enumerate(map(int, sys.argv[1:]), 1):
        (near, far), steps = pipe(), VOTES // nodes
        coordinator.tell(Form(attempt, Position(), pipe()[0], (), 0, nodes * RANKS, endless, far))
        names = tuple(f"host-{attempt}-{node}" for node in range(nodes))
        inboxes = list(map(mail.follow, names))
        await store_relay.ask(Attach(attempt, near, names))
        before_s = sum(sum(process.cpu_times()[:2]) for process in host)
        await asyncio.to_thread(vote, mail, inboxes, attempt, steps)
        figures.append((sum(sum(p.cpu_times()[:2]) for p in host) - before_s) / steps)
    print("result", *figures)
    await spawner.close()


if __name__ == "__main__":
    asyncio.run(main())
