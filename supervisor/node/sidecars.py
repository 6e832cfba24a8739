"""The sidecars that a run was started with. Host 0 has them for all hosts."""

import asyncio
import functools
import importlib.util
import time
import uuid
from typing import Any

from tenure.actors.sidecars import MIRROR, TRACKER, TRACKERS, Fetch, FindNewer
from tenure.job.errors import JobError
from tenure.supervisor.launch import Launch
from tenure.supervisor.limits import LIMITS
from tenure.supervisor.node.local import LocalNode
from tenure.supervisor.node.notifier import EVENTS, Notifier
from tenure.supervisor.node.sidecar import Sidecar, Trouble

_TRACKER_S = 600.0
_SLOWEST_BYTES_PER_S = 2e6


def check_sidecars(launch: Launch) -> None:
    """Raises `JobError` for what could never work."""
    if unknown := [name for name in launch.trackers if name not in TRACKERS]:
        raise JobError(f"--track takes one of {', '.join(TRACKERS)}; not {unknown[0]!r}")
    needs = {name: name for name in launch.trackers} | (
        {"mirror": "fsspec"} if launch.mirror else {}
    )
    for extra, module in needs.items():
        if importlib.util.find_spec(module) is None:
            raise JobError(f"{module} is not installed; run: pip install 'tenure[{extra}]'")


class Sidecars:
    def __init__(self, node: LocalNode) -> None:
        self._node, context, launch = node, node.context, node.launch
        self._trackers: list[Sidecar] = []
        self._mirror: Sidecar | None = None
        self._fetched, self._torn = -1, list[int]()
        """The step last fetched from the mirror, and those whose copy there is damaged."""
        self._notifier = (
            Notifier(context, launch.notify, launch.code.path) if launch.notify else None
        )
        if launch.cluster.node:
            return
        context.journal.on_event = self._on_event
        self._trackers = [
            Sidecar(context, name, TRACKER, _TRACKER_S, name) for name in launch.trackers
        ]
        if launch.mirror:
            about = launch.mirror, launch.fresh, uuid.uuid4().hex[:8]
            self._mirror = Sidecar(context, "the mirror", MIRROR, None, *about)

    def mirror_s(self) -> float | None:
        """The longest that a copy to the mirror has taken; None if there is no mirror."""
        return self._mirror.longest_s if self._mirror else None

    async def fetch(self) -> None:
        """Before anything reads the run folder. Raises `JobError`."""
        if self._mirror and not self._node.launch.fresh:
            self._node.checkpoints.fetch_instead = functools.partial(self._fetch, self._mirror)
            await self._fetch(self._mirror, [])

    async def _fetch(self, mirror: Sidecar, torn: list[int]) -> int | None:
        """Returns the step that it has fetched, if the mirror is ahead of what is not torn here."""
        context, deadline_s = self._node.context, time.time() + LIMITS.parting_s
        is_needed = all(step in torn for step, _ in context.folder.reachable_checkpoints())
        self._torn += [self._fetched] if self._fetched in torn else []
        while True:
            try:
                look = FindNewer(tuple(torn), tuple(self._torn))
                step: int | None = await mirror.ask(look, LIMITS.parting_s)
                if step is None:
                    return None
                is_needed = True
                context.journal.say("fetching", f"fetching step {step} from the mirror", step=step)
                if await mirror.ask(Fetch(step), None):
                    self._fetched = step
                    return step
                context.journal.warn(f"the mirror's copy of step {step} is damaged")
                self._torn.append(step)
            except Trouble as error:
                if not is_needed:
                    context.journal.warn(
                        f"the mirror cannot be read ({error}), and may have later steps"
                    )
                    return None
                if time.time() > deadline_s:
                    raise JobError(
                        f"the mirror cannot be read ({error}), so there is no telling where the "
                        "run stands; try again when it can be reached"
                    ) from None
                await asyncio.sleep(1)

    def start(self) -> None:
        for keeper in filter(None, (*self._trackers, self._mirror)):
            keeper.start()

    def notify(self, event: dict[str, Any]) -> None:
        if self._notifier:
            self._notifier.tell(event)

    async def finish(self) -> None:
        waits = [keeper.finish(LIMITS.parting_s) for keeper in self._trackers]
        if self._mirror:
            snapshot = self._node.snapshots.durable
            size_bytes = snapshot.size_bytes * max(snapshot.count, 1) if snapshot else 0
            waits.append(self._mirror.finish(LIMITS.parting_s, size_bytes / _SLOWEST_BYTES_PER_S))
        await asyncio.gather(*waits, *([self._notifier.finish()] if self._notifier else []))

    def _on_event(self, event: dict[str, Any]) -> None:
        if event["event"] in EVENTS:
            self.notify(event)
