"""The leader's roster, with the test playing the other hosts' letters."""

import asyncio

from tenure.supervisor.context import Context
from tenure.supervisor.hosts.cluster import Cluster
from tenure.supervisor.hosts.letters import Done, End, Hello
from tenure.supervisor.hosts.profile import version
from tenure.supervisor.hosts.roster import Roster


class Bare(Context):
    def __init__(self):
        self._waiters = []


def test_a_host_that_is_started_again_while_the_run_ends_waits_for_the_next_start():
    async def done(*arguments):
        return Done()

    async def play():
        roster = Roster(Bare(), Cluster(2), done, lambda *_: None)
        roster.post.ask = done
        await roster._receive("first", Hello(version(), 1, 2, "a", "first", ""), print)
        await roster.dismiss(End("stopped"))
        again = roster._receive("second", Hello(version(), 1, 2, "a", "second", ""), print)
        answered, _ = await asyncio.wait([asyncio.ensure_future(again)], timeout=0.05)
        return answered, [host.inbox for host in roster.hosts]

    assert asyncio.run(play()) == (set(), ["first"])
