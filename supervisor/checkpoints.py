"""Which checkpoint a run continues from, and writing and pruning new ones."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from pathlib import Path
from typing import Any

import attrs

from ..actors.archivist.protocol import Open, Torn, Write
from ..actors.errors import JobError, Refusal
from ..actors.schedule import Position
from ..actors.state.restoration import Restoration
from .folder import RunFolder
from .journal import Journal
from .launch import Launch
from .plan import Plan, sample_difference
from .snapshots import Snapshot, Snapshots

PERIOD_S = 600.0
_KEPT = 3
UNREADABLE_CURE = "put a whole copy back, or add --fresh to set them aside and start from step 0"

Archivist = Callable[[Write | Open], Awaitable[Any]]


@attrs.frozen
class Resumption:
    """The checkpoint that this start of the run came from."""

    path: Path
    block: dict[str, Any]
    position: Position
    completed: bool
    plan: Plan
    """With the microbatch as the earlier start had halved it."""
    doubts: tuple[str, ...]
    """Why the continuation may not be bit for bit."""

    def describe_completion(self) -> str:
        return (
            f"this run is already completed, at step {self.position.step} ({self.path}); "
            "--steps N extends it, and --fresh starts again"
        )

    def announce(self, journal: Journal, done: Restoration) -> None:
        doubts = [*self.doubts, *(f"{name} is missing" for name in done.missing)]
        doubts += [f"{name} is not kept any more" for name in done.unused if self.block]
        doubts += done.changes
        quality = f"not exact: {'; '.join(doubts)}" if doubts else "exact"
        journal.say(
            "resumed",
            f"continuing from step {self.position.step} of {self.path} "
            f"(restored {', '.join(done.restored) or 'nothing'}; {quality})",
            path=str(self.path),
            step=self.position.step,
            exact=not doubts,
            doubts=doubts,
            **attrs.asdict(done),
        )


class Checkpoints:
    def __init__(
        self, folder: RunFolder, journal: Journal, snapshots: Snapshots, archivist: Archivist
    ) -> None:
        self.last: dict[str, Any] | None = None
        """The step, path and time of the newest."""
        self.tried_s = time.monotonic()
        self._folder = folder
        self._journal = journal
        self._snapshots = snapshots
        self._archivist = archivist
        self._written: tuple[object, bool] | None = None
        self._imported: tuple[object, Path] | None = None
        self._torn: list[Path] = []
        self._last_finite: int | None = None
        """The step of the newest checkpoint whose weights are finite, which is never pruned."""
        self._is_spoilt = False
        self._turn = asyncio.Lock()

    def is_due(self) -> bool:
        """Never while one is being written, or a disk that hangs would stall training."""
        return time.monotonic() - self.tried_s > PERIOD_S and not self._turn.locked()

    def source_of(self, snapshot: Snapshot) -> Path | None:
        """The `--from` file, if that is all it is. A copy would lose --advance-scheduler."""
        taken_s, path = self._imported or (None, None)
        return path if taken_s == snapshot.taken_s else None

    async def resume(
        self, launch: Launch, plan: Plan, identity: dict[str, Any]
    ) -> Resumption | None:
        """Makes the newest whole checkpoint the current snapshot, or else the `--from` file."""
        if launch.fresh:
            self._folder.disown_relatives()
        paths = [path for _, path in self._folder.reachable_checkpoints()]
        from_source = launch.source is not None and not paths
        if paths:
            check_source(launch.source, identity, str(self._folder.path))
        if from_source:  # So that the same command, run again, continues and does not start over.
            identity["source"] = str(launch.source)
        for path in [launch.source] if from_source and launch.source else paths:
            buffer = self._snapshots.spare_buffer()
            advance = from_source and launch.advance_scheduler
            block = await self._archivist(Open(str(path), buffer.memory, advance))
            if isinstance(block, Refusal):
                raise JobError(f"cannot continue from {path}: {block.reason}")
            if isinstance(block, Torn):
                if from_source:
                    raise JobError(f"{path} is not a whole PyTorch checkpoint: {block.reason}")
                self._journal.warn(f"skipping {path}, which is torn: {block.reason}")
                self._torn.append(path)
                continue
            if not (block or from_source):
                raise JobError(f"Tenure did not write {path}; move it elsewhere, and use --from")
            found = judge(path, block, plan, launch.source_step if from_source else None)
            snapshot = self._snapshots.accept(buffer.number, found.position, found.plan.facts())
            if from_source:
                self._imported = snapshot.taken_s, path
            else:
                self._written = snapshot.taken_s, found.completed
                self._last_finite = block.get("last_finite", found.position.step)
                self.last = {
                    "step": found.position.step,
                    "path": str(path),
                    "time": path.stat().st_mtime,
                }
            return attrs.evolve(found, completed=found.completed and not from_source)
        return None

    def refuse_if_unreadable(self) -> None:
        """For a run that has found nothing to continue from."""
        if self._torn:
            raise JobError(
                f"no checkpoint in {self._torn[0].parent} can be read; {UNREADABLE_CURE}"
            )

    def set_torn_aside(self) -> None:
        """Someone may be able to mend them, so they must be neither overwritten nor pruned."""
        for path in self._torn:
            aside = RunFolder(path.parent.parent).unreadable / f"{uuid.uuid4().hex[:8]}-{path.name}"
            with (
                self._folder.writing(),
                contextlib.suppress(FileNotFoundError),
            ):  # Another host's doing.
                aside.parent.mkdir(exist_ok=True)
                path.rename(aside)
                self._journal.say("set_aside", f"moved {path.name} to {aside}", path=str(aside))
        self._torn.clear()

    def save(
        self, snapshot: Snapshot, completed: bool = False
    ) -> Coroutine[Any, Any, Path | Refusal]:
        """Pins the snapshot now, and writes it when the result is awaited."""
        self.tried_s = time.monotonic()
        pin = contextlib.ExitStack()
        pin.enter_context(self._snapshots.pinned(snapshot))
        return self._save(snapshot, completed, pin)

    async def _save(
        self, snapshot: Snapshot, completed: bool, pin: contextlib.ExitStack
    ) -> Path | Refusal:
        step = snapshot.position.step
        path = self._folder.checkpoint(step)
        block = snapshot.facts | attrs.asdict(snapshot.position) | {"completed": completed}
        with pin:
            async with self._turn:
                if source := self.source_of(snapshot):
                    return source
                written = (snapshot.taken_s, completed), (snapshot.taken_s, True)
                if self._written in written and path.exists():
                    return path
                _remove(self._folder.checkpoints.glob(".step-*.partial"))  # A killed writer's.
                order = Write(snapshot.buffer.memory, str(path), block, self._last_finite)
                answer = await self._archivist(order)
        if isinstance(answer, Refusal):
            reason = f"could not write the checkpoint for step {step}: {answer.reason}"
            self._journal.warn(f"{reason}; the older ones are kept")
            return Refusal(reason)
        self._written = snapshot.taken_s, completed
        self.last = {"step": step, "path": str(path), "time": time.time()}
        self._journal.record("checkpoint", f"saved {path.name}", step=step, path=str(path))
        self._note_finite(step, answer.not_finite)
        files = [(at, file) for at, file in self._folder.checkpoint_files() if at <= step]
        _remove(file for at, file in files[_KEPT:] if at != self._last_finite)
        return path

    def _note_finite(self, step: int, not_finite: list[str]) -> None:
        if not not_finite:
            self._last_finite, self._is_spoilt = step, False
        elif not self._is_spoilt:
            self._is_spoilt, last = True, self._last_finite
            more = f" and {len(not_finite) - 1} more" * (len(not_finite) > 1)
            kept = "no checkpoint has finite ones"
            if last is not None:
                kept = f"the last finite ones stay in {self._folder.checkpoint(last)}"
            self._journal.warn(
                f"the weights are not finite at step {step} ({not_finite[0]}{more}); {kept}"
            )


def _remove(files: Iterable[Path]) -> None:
    for file in files:
        with contextlib.suppress(OSError):
            file.unlink()


def check_source(source: Path | None, identity: dict[str, Any], owner: str) -> None:
    """A run with checkpoints takes only the `--from` that it began with."""
    if source and identity.get("source") != str(source):
        raise JobError(
            f"{owner} has checkpoints of its own; add --fresh to set them aside, "
            "or leave out --from to continue from them"
        )


def judge(path: Path, block: dict[str, Any], plan: Plan, source_step: int | None) -> Resumption:
    if not block:
        doubts = [] if source_step is not None else ["no --from-step, so it counts as step 0"]
        return Resumption(path, block, Position(source_step or 0), False, plan, tuple(doubts))
    if source_step not in (None, block["step"]):
        raise JobError(f"{path} is from step {block['step']}, so leave out --from-step")
    now, doubts = plan.facts(), []
    if difference := sample_difference(block, now):
        raise JobError(f"cannot continue from {path}: {difference}; use --fresh to start again")
    if block["asked_microbatch"] == now["asked_microbatch"]:
        plan = attrs.evolve(plan, microbatch=block["microbatch"])
    if (block["ranks"], block["microbatch"]) != (plan.ranks, plan.microbatch):
        doubts.append("the batch is split differently")
    if not block.get("at_boundary", True):
        doubts.append("it was saved within a step or an evaluation")
    total = plan.schedule.total_steps
    extended = total != block["total_steps"] and total > block["step"]
    position = Position(block["step"], block["evaluated"], block["stopping"] and not extended)
    completed = block.get("completed", False) and not extended
    return Resumption(path, block, position, completed, plan, tuple(doubts))
