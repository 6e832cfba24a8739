"""Host 0's work on the run's history: keeping it, and taking every host back along it."""

import asyncio
import contextlib
import uuid
from collections.abc import Callable

import attrs

from tenure.job.errors import JobError, Refusal, Refused, refusal_from
from tenure.job.schedule import Position
from tenure.job.skips import Skips
from tenure.supervisor.launch import Launch, origin_launch
from tenure.supervisor.node.local import LocalNode
from tenure.supervisor.node.protocol import Node, SetAside, Stage
from tenure.supervisor.policy.commands import GoBack
from tenure.supervisor.policy.events import Segment, Version, WentBack
from tenure.supervisor.policy.resumption import Resumption
from tenure.supervisor.records.history import History, Origin, Route, Stretch
from tenure.supervisor.records.provenance import Provenance


def continued(history: History, launch: Launch, found: Resumption | None) -> History:
    """The history, as a start from this checkpoint takes it up."""
    skips = history.skips or Skips.from_block(found.block if found else {})
    if not (launch.rewind or history.rewind):
        skips = skips.back_to(found.position.step if found else 0)
    origin = history.origin if found or history.rewind else None
    if found and found.path == launch.source:
        given = launch.source_step, launch.advance_scheduler, found.path.stat().st_mtime_ns
        origin = Origin(str(found.path), found.position.step, *given, launch.trusts_source)
    return attrs.evolve(history, skips=skips, origin=origin)


class RewindExecutor:
    def __init__(self, home: LocalNode, nodes: Callable[[], list[Node]]) -> None:
        self.history = History()
        self._home, self._nodes = home, nodes
        self._folder = home.context.folder
        self._noted = 0

    def on_progress(self) -> None:
        """An attempt's steps join the history once one is committed, and no longer on trial."""
        rank_group, codebook = self._home.rank_group, self._home.codebook
        if rank_group and not (codebook.is_on_trial or rank_group.assignment.until):
            if rank_group.number != self._noted:
                self._noted, given = rank_group.number, rank_group.assignment
                (step, evaluated), nodes = given.position.order, self._home.plan.nodes
                stretch = Stretch(
                    step, evaluated, given.generation, given.microbatch, given.ranks, nodes
                )
                self.history.note(self._folder, stretch)
            self.history.reached = max(self.history.reached, rank_group.position.step)

    def note(self, **changes: object) -> None:
        self.history = attrs.evolve(self.history, **changes)  # type: ignore[arg-type]
        with contextlib.suppress(OSError):
            self.history.write(self._folder)

    def note_skips(self, skips: Skips) -> None:
        if skips != (self.history.skips or Skips()):
            self.note(skips=skips)

    async def go(self, order: GoBack) -> WentBack:
        """Raises `JobError` while the run is still as it was."""
        home, step, before = self._home, order.rewind.step, self.history
        route = before.route(self._folder, step)
        segments = [
            Segment(await self._version(stretch, until), until) for stretch, until in route.segments
        ]
        stretches = [each for each in before.stretches if each.start.order < (step, True)]
        changes = {"stretches": stretches, "reached": step, "skips": order.skips}
        after = attrs.evolve(before, rewind=order.rewind, **changes)  # type: ignore[arg-type]
        with self._folder.writing():
            after.write(self._folder)  # From here on, a start after a crash finishes the rewind.
        try:
            position = await self._load(route)
        except JobError:
            self.note()
            raise
        self.history = after
        rewinds = [*home.identity.get("rewinds", ()), step]
        set_aside = SetAside(home.identity | {"rewinds": rewinds}, order.skips)
        # A host that is lost now does the same when it is back.
        asks = (node.ask(set_aside) for node in self._nodes())
        if (error := (await asyncio.gather(*asks, return_exceptions=True))[0]) is not None:
            raise Unfinished(f"the rewind could not be finished: {error}")
        aside = self._folder.rewound(len(rewinds))
        named = str(aside) if aside.exists() else ""
        return WentBack(
            position, tuple(segments), order.skips, named, went_on=before.reached > step
        )

    async def _load(self, route: Route) -> Position | None:
        home, origin = self._home, self.history.origin
        if route.checkpoint is None and origin is None:
            home.snapshots.clear()
            return None
        launch = attrs.evolve(home.launch, fresh=False, source=None)
        if origin and route.checkpoint is None:
            launch = origin_launch(launch, origin)
        only = [route.checkpoint] if route.checkpoint else []
        if found := await home.checkpoints.resume(launch, home.plan, home.identity, only):
            return found.position
        home.checkpoints.set_torn_aside()
        raise JobError(f"{route.checkpoint} was torn; ask again, to go by an earlier checkpoint")

    async def _version(self, stretch: Stretch, until: Position) -> Version:
        adopted = self._home.codebook.adopted
        try:
            if self._is_adopted(stretch):
                plan = attrs.evolve(self._home.plan, microbatch=stretch.microbatch)
                return Version(adopted.tag, adopted.deployment.generation.number, plan)
            order = Stage(uuid.uuid4().hex, 0, None, stretch)
            asks = (node.ask(order) for node in self._nodes())
            for answer in await asyncio.gather(*asks, return_exceptions=True):
                if isinstance(answer, BaseException):
                    raise answer
        except JobError as error:
            steps = f"steps {stretch.step + 1} to {until.step}"
            reason = f"{steps} cannot be replayed as they first ran: {error}"
            raise Refused(Refusal(reason, refusal_from(error).detail)) from None
        deployment = self._home.codebook[order.tag].deployment
        return Version(order.tag, deployment.generation.number, deployment.plan)

    def _is_adopted(self, stretch: Stretch) -> bool:
        """Whether the code that the run has now would take these steps as they were taken."""
        plan, tag = self._home.plan, self._home.codebook.adopted.tag
        if (stretch.ranks, stretch.nodes) != (plan.ranks, plan.nodes):
            return False
        if stretch.code == tag:
            return True
        was, now = map(Provenance(self._folder).read, (stretch.code, tag))
        keys = ("settings", "data", "device", "packages")
        return was.has_code_of(now) and all(getattr(was, k) == getattr(now, k) for k in keys)


class Unfinished(JobError):
    """The run has neither its old state nor its new one, so it must end. A start will go on."""
