"""Keeps the run's history up to date on host 0, and takes every host back along it.

The history says which code and which split each step had. A rewind needs that to replay its steps
exactly. The run's machine decides when to go back; this module does it, in an order that a crash at
any point cannot spoil.
"""

import contextlib
import uuid
from collections.abc import Callable

import attrs

from tenure.job.errors import JobError, Refusal, Refused, refusal_from
from tenure.job.schedule import Position
from tenure.job.skips import Skips
from tenure.supervisor.launch import Launch, origin_launch
from tenure.supervisor.node.local import LocalNode
from tenure.supervisor.node.protocol import (
    ImportGeneration,
    Node,
    SetAside,
    ask_all,
    raise_first_error,
)
from tenure.supervisor.policy.commands import GoBack
from tenure.supervisor.policy.events import Segment, WentBack
from tenure.supervisor.policy.generation import Generation
from tenure.supervisor.policy.resumption import Resumption
from tenure.supervisor.records.history import History, Origin, Route, Stretch
from tenure.supervisor.records.provenance import Provenance


class RewindUnfinished(JobError):
    """The run has neither its old state nor its new one, so it must end. A start will go on."""


def continued(history: History, launch: Launch, found: Resumption | None) -> History:
    """Returns the history as it stands for a run that starts from the checkpoint `found`."""
    skips = history.skips or (Skips.from_block(found.block) if found and found.block else Skips())
    if not (launch.rewind or history.rewind):
        skips = skips.back_to(found.position.step if found else 0)
    origin = history.origin if found or history.rewind else None
    if found and found.path == launch.source:
        origin = Origin(
            path=str(found.path),
            step=found.position.step,
            given_step=launch.source_step,
            advance_scheduler=launch.advance_scheduler,
            time_ns=found.path.stat().st_mtime_ns,
            is_trusted=launch.trusts_source,
        )
    return attrs.evolve(history, skips=skips, origin=origin)


class RewindExecutor:
    """Owns `history.json`, and carries out `GoBack`."""

    def __init__(self, home: LocalNode, nodes: Callable[[], list[Node]]) -> None:
        self.history = History()
        self._home = home
        self._nodes = nodes
        self._folder = home.context.folder
        self._noted_attempt = 0

    def on_progress(self) -> None:
        """Adds the running attempt's steps to the history, unless it is a trial or a replay."""
        rank_group = self._home.rank_group
        if rank_group is None or rank_group.spec.until or self._home.generations.is_on_trial:
            return
        spec = rank_group.spec
        if spec.number != self._noted_attempt:
            self._noted_attempt, plan = spec.number, rank_group.generation.plan
            step, evaluated = spec.start.order
            stretch = Stretch(
                step, evaluated, spec.generation, spec.microbatch, plan.ranks, plan.nodes
            )
            self.history.note(self._folder, stretch)
        self.history.reached = max(self.history.reached, rank_group.position.step)

    def note_skips(self, skips: Skips) -> None:
        if skips != (self.history.skips or Skips()):
            self.history.skips = skips
            self.write_history()

    def note_arrival(self) -> None:
        self.history.rewind = None
        self.write_history()

    def write_history(self) -> None:
        with contextlib.suppress(OSError):  # A full disk is no reason to end a run.
            self.history.write(self._folder)

    async def go_back(self, order: GoBack) -> WentBack:
        """Loads the checkpoint that leads to the rewind's step, and sets aside what came later.

        It raises `JobError` with the run still as it was, or else `RewindUnfinished`.
        """
        step, before = order.rewind.step, self.history
        route = before.route(self._folder, step)
        segments = [
            Segment(await self._generation_of(stretch, until), until)
            for stretch, until in route.segments
        ]
        after = attrs.evolve(
            before,
            stretches=[each for each in before.stretches if each.start.order < (step, True)],
            reached=step,
            skips=order.skips,
            rewind=order.rewind,
        )
        with self._folder.writing():
            after.write(self._folder)  # From here on, a start after a crash finishes the rewind.
        try:
            position = await self._load(route)
        except JobError:
            self.write_history()
            raise
        self.history = after
        aside = await self._set_aside(step, order.skips)
        return WentBack(
            position,
            tuple(segments),
            order.skips,
            aside,
            went_on=before.reached > step,
            is_imported=not segments and self._home.checkpoints.take_over_source(),
        )

    async def _load(self, route: Route) -> Position | None:
        """Makes the route's starting point the current snapshot, and returns its position."""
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

    async def _set_aside(self, step: int, skips: Skips) -> str:
        """Has every host move what came after the step. Returns host 0's folder for it, if any."""
        rewinds = [*self._home.identity.get("rewinds", ()), step]
        order = SetAside(self._home.identity | {"rewinds": rewinds}, skips)
        # Only our own answer matters. A host that is lost now does the same when it is back.
        error, *_ = await ask_all(self._nodes(), order)
        if error is not None:
            raise RewindUnfinished(f"the rewind could not be finished: {error}")
        aside = self._folder.rewound(len(rewinds))
        return str(aside) if aside.exists() else ""

    async def _generation_of(self, stretch: Stretch, until: Position) -> Generation:
        """Returns the code that replays these steps, after every host has imported it."""
        generations = self._home.generations
        try:
            if self._runs_as_adopted(stretch):
                return generations.adopted.with_microbatch(stretch.microbatch)
            order = ImportGeneration(uuid.uuid4().hex, past=stretch)
            raise_first_error(await ask_all(self._nodes(), order))
        except JobError as error:
            steps = f"steps {stretch.step + 1} to {until.step}"
            reason = f"{steps} cannot be replayed as they first ran: {error}"
            raise Refused(Refusal(reason, refusal_from(error).detail)) from None
        return generations[order.generation]

    def _runs_as_adopted(self, stretch: Stretch) -> bool:
        """Whether the code that the run has now would take these steps as they were taken."""
        adopted = self._home.generations.adopted
        if (stretch.ranks, stretch.nodes) != (adopted.plan.ranks, adopted.plan.nodes):
            return False
        if stretch.code == adopted.id:
            return True
        was, now = map(Provenance(self._folder).read, (stretch.code, adopted.id))
        keys = ("settings", "data", "device", "packages")
        return was.has_code_of(now) and all(getattr(was, k) == getattr(now, k) for k in keys)
