"""A leader and a follower in one process, with real store relays and no template."""

import subprocess
import sys

import pytest

# A `Spawner` reaps all the children of its process, so this needs a process of its own.
PROGRAM = """
import asyncio, socket, sys
from pathlib import Path

from tenure.actors.runtime.spawner import Spawner
from tenure.supervisor.cluster import Cluster
from tenure.supervisor.hosts.contact import Contact
from tenure.supervisor.hosts.membership import Membership
from tenure.supervisor.hosts.protocol import HostSummary
from tenure.supervisor.node.context import Context


class Journal:
    def sinks(self, name):
        return ()


class StuckTemplates:
    async def fork(self, *arguments):
        await asyncio.Event().wait()


class HostContext(Context):
    def __init__(self, spawner):
        self.spawner, self.journal, self.templates = spawner, Journal(), StuckTemplates()
        self.records, self._waiters = {}, []


async def main(victim):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    spawner, breaks = Spawner(), []
    context = HostContext(spawner)
    leader = Membership(HostContext(spawner), Cluster(2, 0, "127.0.0.1", port), None, bool)
    follower = Contact(context, Cluster(2, 1, "127.0.0.1", port), None, breaks.append)
    await leader.open(lambda: None)
    spawner.background(follower.keep(lambda: HostSummary(1)))
    await context.until(lambda: follower.is_made)
    {"leader": leader, "follower": follower}[victim].rpc.store_relay.kill()
    await context.until(lambda: breaks and follower.is_made)
    assert [host.node for host in leader.hosts] == [1]
    await spawner.close()


sys.modules["torch"] = None  # The relays are forks of this process, so they cannot import it.
asyncio.run(asyncio.wait_for(main(sys.argv[1]), 60))
print("reconnected")
"""


@pytest.mark.parametrize("victim", ["leader", "follower"])
def test_a_dead_store_relay_is_replaced_without_a_template_or_torch(victim, monkeypatch):
    monkeypatch.setenv("TENURE_SECRET", "a key for this test")
    done = subprocess.run([sys.executable, "-c", PROGRAM, victim], capture_output=True, text=True)
    assert done.stdout == "reconnected\n", done.stderr
