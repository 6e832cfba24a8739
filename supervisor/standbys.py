"""Host 0's charge of the standbys that run ahead: all hosts' begin, serve and go together.

Whatever happens to them costs only speed. An attempt that finds none ready starts from forks.
"""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from tenure.actors.consumer.protocol import Depth
from tenure.job.errors import JobError, Kind
from tenure.supervisor.node.context import Context
from tenure.supervisor.node.protocol import Dismiss, Node, StandbyNews, Warm, Watch
from tenure.supervisor.policy.events import Version

_DEATHS = 3  # In one attempt. After these, the next attempt tries again.
_INSTEAD = {
    Depth.REHEARSAL: "the next will not rehearse",
    Depth.SET_UP: "restarts will run the set-up themselves",
    Depth.GROUP: "restarts will start from forks",
}


class Standbys:
    def __init__(self, context: Context, nodes: Callable[[], list[Node]]) -> None:
        self._context, self._nodes = context, nodes
        self._task: asyncio.Task[None] | None = None
        self._order: Warm | None = None
        self._is_ready = False
        self._depths: dict[str, int] = {}
        """By tag, for code that has failed at a greater one."""
        self._tried = asyncio.Event()

    def stand_by(self, version: Version | None) -> None:
        if version and self._order and _suits(self._order, version):
            return
        self._dismiss()
        if self._task:
            self._task.cancel()
        self._tried.set()
        if version and _depth_for(version):
            self._tried = asyncio.Event()
            self._task = self._context.spawner.background(self._keep(version, self._tried))

    async def warm_up(self, version: Version) -> None:
        """Returns when they are ready, or have failed once."""
        self.stand_by(version)
        await self._tried.wait()

    def take(self, version: Version) -> str:
        """Their key, if they are ready for this. Those of a replacement go on warming up."""
        order, key = self._order, ""
        if order and self._is_ready and _suits(order, version):
            self._order, key = None, order.key
        if order is None or order.tag == version.tag:
            self.stand_by(None)
        return key

    async def _keep(self, version: Version, tried: asyncio.Event) -> None:
        depth, deaths = self._depths.get(version.tag, _depth_for(version)), 0
        least = Depth.GROUP if version.plan.cuda else Depth.SET_UP
        while depth >= least and deaths < _DEATHS:
            order = Warm(uuid.uuid4().hex, version.tag, version.plan.microbatch, depth)
            news = await self._live(order, tried)
            self._dismiss()
            tried.set()
            if news.loss is Kind.REQUESTED:
                break
            self._report(news, Depth(depth))
            deaths += news.loss is Kind.DEATH
            if news.loss is Kind.ERROR:
                depth = self._depths[version.tag] = depth - 1
            elif news.loss is Kind.MEMORY:
                depth = min(depth - 1, Depth.GROUP)
        tried.set()

    async def _live(self, order: Warm, tried: asyncio.Event) -> StandbyNews:
        """Returns why they were lost."""
        self._order, started_s, nodes = order, time.monotonic(), self._nodes()
        news = await _first_notable(node.ask(order) for node in nodes)
        if news.loss:
            return news
        self._is_ready = True
        tried.set()
        if order.depth > Depth.GROUP:
            seconds, how = time.monotonic() - started_s, news.text and f"waits {news.text}"
            message = f"a standby {how or 'has rehearsed'}, after {seconds:.1f} s"
            fields = {"rehearsed": not news.text, "seconds": round(seconds, 3)}
            self._context.journal.record("standby", message, **fields)
        return await _first_notable(node.ask(Watch(order.key)) for node in nodes)

    def _report(self, news: StandbyNews, depth: Depth) -> None:
        journal = self._context.journal
        if news.loss is Kind.DEATH:
            message = f"a standby was lost ({news.text}), which costs only speed"
            journal.say("standby_lost", message, "yellow", cause=news.text)
        elif news.loss is Kind.ERROR:
            journal.warn(
                f"a standby failed ({news.text}), so {_INSTEAD[depth]}", detail=news.detail
            )
        else:
            kind = "warm standby" if depth > Depth.GROUP else "standby with a CUDA context"
            journal.warn(f"there is no memory for a {kind}, so a restart takes longer: {news.text}")

    def _dismiss(self) -> None:
        order, self._order, self._is_ready = self._order, None, False
        for node in self._nodes() if order else ():
            node.tell(Dismiss(order.key if order else ""))


def _depth_for(version: Version) -> int:
    """0 where a bare fork is all that is wanted."""
    standby = version.plan.outline.policy.standby
    return (
        Depth.REHEARSAL if standby == "warm" else Depth.GROUP * (version.plan.cuda and not standby)
    )


def _suits(order: Warm, version: Version) -> bool:
    return (order.tag, order.microbatch) == (version.tag, version.plan.microbatch)


async def _first_notable(asks: Iterable[Awaitable[Any]]) -> StandbyNews:
    """The first answer that has something to say, or else the last."""

    async def answer(ask: Awaitable[Any]) -> StandbyNews:
        try:
            news: StandbyNews = await ask
        except JobError as error:  # Its host is lost, which ends the attempt too.
            return StandbyNews(str(error), Kind.REQUESTED)
        return news

    for following in asyncio.as_completed([asyncio.ensure_future(answer(each)) for each in asks]):
        if (news := await following).text:
            break
    return news
