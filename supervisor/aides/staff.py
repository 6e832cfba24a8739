"""The aides that a run was started with. Host 0 has them for all hosts."""

import asyncio
import importlib.util
import time
from typing import Any

from ...actors.errors import JobError
from ..launch import Launch
from ..limits import LIMITS
from ..node.local import LocalNode
from .keeper import Keeper, Trouble
from .notifier import EVENTS, Notifier
from .protocol import MIRROR, TRACKER, TRACKERS, Fetch, Look

_TRACKER_S = 600.0
_SLOWEST_BYTES_PER_S = 2e6


def check_aides(launch: Launch) -> None:
    """Raises `JobError` for what could never work."""
    if unknown := [name for name in launch.trackers if name not in TRACKERS]:
        raise JobError(f"--track takes one of {', '.join(TRACKERS)}; not {unknown[0]!r}")
    needs = {name: name for name in launch.trackers} | (
        {"mirror": "fsspec"} if launch.mirror else {}
    )
    for extra, module in needs.items():
        if importlib.util.find_spec(module) is None:
            raise JobError(f"{module} is not installed; run: pip install 'tenure[{extra}]'")


class Staff:
    def __init__(self, node: LocalNode) -> None:
        self._node, context, launch = node, node.context, node.launch
        self._trackers: list[Keeper] = []
        self._mirror: Keeper | None = None
        self._notifier = (
            Notifier(context, launch.notify, launch.code.path) if launch.notify else None
        )
        if launch.cluster.node:
            return
        context.journal.on_event = self._on_event
        self._trackers = [
            Keeper(context, name, TRACKER, _TRACKER_S, name) for name in launch.trackers
        ]
        if launch.mirror:
            self._mirror = Keeper(context, "the mirror", MIRROR, None, launch.mirror, launch.fresh)

    def mirror_s(self) -> float:
        """How long the last checkpoint may take to get there."""
        return 2 * self._mirror.longest_s if self._mirror else 0.0

    async def fetch(self) -> None:
        """Before anything reads the run folder. Raises `JobError`."""
        context, mirror = self._node.context, self._mirror
        if mirror is None or self._node.launch.fresh:
            return
        is_needed, deadline_s = (
            not context.folder.reachable_checkpoints(),
            time.time() + LIMITS.parting_s,
        )
        while True:
            try:
                if (step := await mirror.ask(Look(), LIMITS.parting_s)) is not None:
                    is_needed = True
                    context.journal.say(
                        "fetching", f"fetching step {step} from the mirror", step=step
                    )
                    await mirror.ask(Fetch(), None)
                return
            except Trouble as error:
                if not is_needed:
                    return context.journal.warn(
                        f"the mirror cannot be read ({error}), and may have later steps"
                    )
                if time.time() > deadline_s:
                    raise JobError(
                        f"the mirror cannot be read ({error}), so there is no telling where the "
                        "run stands; try again, or add --fresh to start from step 0"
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
