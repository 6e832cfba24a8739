"""The leader's membership, with the test playing the other hosts' letters."""

import asyncio

from tenure.supervisor.cluster import Cluster
from tenure.supervisor.hosts.membership import Membership
from tenure.supervisor.hosts.protocol import Done, End, Hello
from tenure.supervisor.node.context import Context
from tenure.supervisor.node.profile import version


class Bare(Context):
    def __init__(self):
        self._waiters = []


def test_a_host_that_is_started_again_while_the_run_ends_waits_for_the_next_start():
    async def done(*arguments):
        return Done()

    async def play():
        membership = Membership(Bare(), Cluster(2), done, lambda *_: None)
        membership.rpc.ask = done
        await membership._receive("first", Hello(version(), 1, 2, "a", "first"), print)
        await membership.end_all(End("stopped"))
        again = membership._receive("second", Hello(version(), 1, 2, "a", "second"), print)
        answered, _ = await asyncio.wait([asyncio.ensure_future(again)], timeout=0.05)
        return answered, [host.inbox for host in membership.hosts]

    assert asyncio.run(play()) == (set(), ["first"])
