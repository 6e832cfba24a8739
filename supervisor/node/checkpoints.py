"""Which checkpoint a run continues from, and writing and pruning new ones."""

import asyncio
import contextlib
import time
import uuid
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any

import attrs

from tenure.actors.checkpoint_io.protocol import (
    Commit,
    Open,
    OpenShards,
    Task,
    Torn,
    Write,
    WriteShards,
    Written,
)
from tenure.actors.coordinator.protocol import Agreed
from tenure.job.conventions import Conventions
from tenure.job.declaration import Policy
from tenure.job.errors import JobError, Refusal, Refused
from tenure.job.skips import Skips
from tenure.state import store
from tenure.state.sources import ImportKind
from tenure.supervisor.launch import Launch, origin_launch
from tenure.supervisor.node.bookmarks import Bookmarks
from tenure.supervisor.node.protocol import LoadShards, StoreShards
from tenure.supervisor.node.snapshots import Snapshot, Snapshots
from tenure.supervisor.plan import Plan
from tenure.supervisor.policy.commands import Save
from tenure.supervisor.policy.events import Saved, SaveFailed
from tenure.supervisor.policy.resumption import Resumption, check_conventions, check_source, judge
from tenure.supervisor.policy.retention import Retention
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.history import History
from tenure.supervisor.records.journal import Journal
from tenure.supervisor.records.retention import read_retention, update_retention

UNREADABLE_CURE = "put a whole copy back, or add --fresh to set them aside and start from step 0"

CheckpointIO = Callable[[Task], Awaitable[Any]]


class Checkpoints:
    def __init__(
        self, folder: RunFolder, journal: Journal, snapshots: Snapshots, checkpoint_io: CheckpointIO
    ) -> None:
        self.last: dict[str, Any] | None = None
        """The step, path and time of the newest."""
        self.bookmarks = Bookmarks()
        self.retention, self.skips = Retention(), Skips()
        self.conventions = Conventions()
        """The run's, which each checkpoint records."""
        self.rewind_to: int | None = None
        self.write_s: deque[float] = deque(maxlen=3)
        """What the latest writes have taken."""
        self.fetch_instead: Callable[[list[int]], Awaitable[int | None]] | None = None
        """Takes the steps that are torn, and gives a step that it has fetched from a mirror."""
        self.everywhere: Callable[[StoreShards | LoadShards], Awaitable[Torn | None]] = self._alone
        """Has the hosts share the work on a checkpoint folder. Raises `JobError`."""
        self._folder = folder
        self._journal = journal
        self._snapshots = snapshots
        self._checkpoint_io = checkpoint_io
        self._written: tuple[object, bool] | None = None
        self._imported: tuple[object, Path] | None = None
        self._torn: list[Path] = []
        self._last_finite: int | None = None
        """The step of the newest checkpoint whose weights are finite, which is never pruned."""
        self._scored_step, self._is_rare = 0, False
        self._is_spoilt = False
        self._turn = asyncio.Lock()

    def begin(self, policy: Policy) -> None:
        self.retention = read_retention(self._folder)
        self.follow(policy)

    def follow(self, policy: Policy) -> None:
        self._retain(self.retention.following(policy))

    def _retain(self, retention: Retention) -> None:
        """Adopts these rules and records, and writes `retention.json` unless it has them."""
        self.retention = retention
        update_retention(self._folder, retention)

    def on_agreed(self, agreed: Agreed) -> None:
        self.bookmarks.add(agreed.bookmarks)
        best, step = self.retention.keep_best, agreed.position.step
        if best and best[0] in agreed.logged:
            self._is_rare = agreed.evaluation or self._scored_step != step - 1
            self._scored_step = step

    def is_best(self, step: int, logged: dict[str, float]) -> bool:
        """Whether `keep_best` calls for one. A number that every step logs calls for none."""
        return self._is_rare and step == self._scored_step and self.retention.is_best(step, logged)

    async def go_back(self, step: int, rewind: int) -> None:
        """Sets the later ones aside, once no write is under way."""
        async with self._turn:
            for folder in (self._folder, *self._folder.relatives()):
                folder.set_aside_after(step, rewind)
            self._written = None
            self._retain(self.retention.back_to(step))
            if self.last and self.last["step"] > step:
                self.last = None

    def source_of(self, snapshot: Snapshot) -> Path | None:
        """The `--from` file, if that is all it is. A copy of a wrong file would tie the run."""
        taken_s, path = self._imported or (None, None)
        return path if taken_s == snapshot.taken_s else None

    def take_over_source(self) -> bool:
        """Has the next save copy the `--from` file after all, if the run is back at that."""
        durable = self._snapshots.durable
        is_source = durable is not None and self.source_of(durable) is not None
        self._imported = None
        return is_source

    def go_on(self) -> None:
        if snapshot := self._snapshots.current:
            snapshot.position, self._written = attrs.evolve(snapshot.position, stopping=False), None

    async def resume_origin(
        self, launch: Launch, plan: Plan, identity: dict[str, Any]
    ) -> Resumption | None:
        """For a run with no checkpoint. If it began with `--from`, it does so again."""
        self.refuse_if_unreadable()
        if (origin := History.read(self._folder).origin) is None:
            return None
        if not origin.is_there():
            raise JobError(
                f"this run has no checkpoint, and the file that it began with, {origin.path}, is "
                "gone or changed; name one with --from, or add --fresh to start from step 0"
            )
        return await self.resume(origin_launch(launch, origin), plan, identity)

    async def resume(
        self, launch: Launch, plan: Plan, identity: dict[str, Any], only: list[Path] | None = None
    ) -> Resumption | None:
        """Makes the newest whole checkpoint the current snapshot, or else the `--from` file.

        Raises `OtherConventions` if the job has to be loaded again for it.
        """
        if launch.fresh:
            self._folder.disown_relatives()
        paths = [path for _, path in self._folder.reachable_checkpoints()] if only is None else only
        from_source = launch.source is not None and not paths
        self._torn = [path for path in self._torn if path not in paths]
        if paths:
            check_source(launch.source, identity, str(self._folder.path))
        if from_source:  # So that the same command, run again, continues and does not start over.
            identity["source"] = str(launch.source)
        paths = [launch.source] if from_source and launch.source else list(paths)
        while paths:
            path, step = paths.pop(0), launch.source_step if from_source else None
            block = await self._open(path, plan, launch if from_source else None)
            if isinstance(block, Refusal):
                raise JobError(f"cannot continue from {path}: {block.reason}")
            if isinstance(block, Torn):
                if from_source:
                    raise JobError(f"{path} is not a whole PyTorch checkpoint: {block.reason}")
                self._journal.warn(f"skipping {path}, which is torn: {block.reason}")
                self._torn.append(path)
                if only is None and await self._has_fetched_instead():
                    found_now = self._folder.reachable_checkpoints()
                    paths = [each for _, each in found_now if each not in self._torn]
                continue
            found, snapshot = judge(path, block, plan, step), self._snapshots.current
            self.bookmarks.add(block.get("bookmarks", ()))
            if from_source:
                self._imported = snapshot and snapshot.taken_s, path
            else:
                self._written = snapshot and snapshot.taken_s, found.completed
                self._last_finite = block["last_finite"]
                self.last = {
                    "step": found.position.step,
                    "path": str(path),
                    "time": path.stat().st_mtime,
                }
            return attrs.evolve(found, completed=found.completed and not from_source)
        return None

    async def _has_fetched_instead(self) -> bool:
        torn = {path: store.step_of(path.name) or 0 for path in self._torn}
        step = await self.fetch_instead(list(torn.values())) if self.fetch_instead else None
        replaced = [
            path for path in self._folder.checkpoints.glob("*") if torn.get(path, -1) == step
        ]
        self._torn = [path for path in self._torn if path not in replaced]
        return step is not None

    async def _open(
        self, path: Path, plan: Plan, importing: Launch | None
    ) -> dict[str, Any] | Torn | Refusal:
        """Makes it the current snapshot, if it returns its block. `importing` is for --from."""
        buffer, step = self._snapshots.take_spare(), importing.source_step if importing else None
        source = (
            ImportKind(importing.advance_scheduler, importing.trusts_source) if importing else None
        )
        block = await self._checkpoint_io(Open(str(path), buffer.memory, source))
        if not isinstance(block, dict):
            return block  # type: ignore[no-any-return]
        if not (importing or block):
            raise JobError(f"Tenure did not write {path}; move it elsewhere, and use --from")
        check_conventions(block, self.conventions, is_source=importing is not None)
        found = judge(path, block, plan, step)
        if not store.is_sharded(path):
            self._snapshots.adopt(Snapshot({0: buffer}, found.position, found.plan.facts()))
            return block
        count, about = block.get("parts", plan.ranks), (found.position, found.plan.facts(), source)
        order = LoadShards(uuid.uuid4().hex, str(path), [*range(count)], count, *about)
        try:
            return await self.everywhere(order) or block
        except Refused as error:
            return Refusal(str(error))

    async def serve(self, order: StoreShards | LoadShards) -> Torn | None:
        """This host's share of the work on a folder. What it reads is pending."""
        if isinstance(order, StoreShards):
            snapshot = self._snapshots.find(order.key)
            held = snapshot.memories if snapshot else {}
            if not held.keys() >= set(order.ranks):
                raise Refused(Refusal("this host has only some of the shards; ask host 0"))
            answer = await self._checkpoint_io(
                WriteShards({r: held[r] for r in order.ranks}, order.draft)
            )
        else:
            parts = {rank: self._snapshots.take_spare(rank) for rank in order.ranks}
            snapshot = Snapshot(parts, order.position, order.facts, order.count, order.key)
            task = OpenShards(order.path, snapshot.memories, order.count, order.source)
            answer = await self._checkpoint_io(task)
            self._snapshots.pending = None if answer else snapshot
        if isinstance(answer, Refusal):
            raise Refused(answer)
        return answer  # type: ignore[no-any-return]

    async def _alone(self, order: StoreShards | LoadShards) -> Torn | None:
        torn = await self.serve(order)
        if isinstance(order, LoadShards) and self._snapshots.pending:
            self._snapshots.adopt(self._snapshots.pending)
        return torn

    def refuse_if_unreadable(self) -> None:
        """For a run that has found nothing to continue from."""
        if self._torn:
            raise JobError(
                f"no checkpoint in {self._torn[0].parent} can be read; {UNREADABLE_CURE}"
            )

    def set_torn_aside(self) -> None:
        """Someone may be able to mend them, so they must be neither overwritten nor pruned."""
        for path in self._torn:
            aside = self._folder.move_into(RunFolder(path.parent.parent).unreadable, path)
            if aside.exists():
                self._journal.say("set_aside", f"moved {path.name} to {aside}", path=str(aside))
        self._torn.clear()

    def save(
        self, order: Save, logged: dict[str, float]
    ) -> Coroutine[Any, Any, Saved | SaveFailed]:
        """Pins the durable snapshot now, and writes it when the result is awaited."""
        snapshot, pin = self._snapshots.durable, contextlib.ExitStack()
        pin.enter_context(self._snapshots.pinned(snapshot))
        bookmarks = self.bookmarks.leading_to(snapshot.position.cursor) if snapshot else ()
        block = {
            "completed": order.completed,
            "at_boundary": True,
            "bookmarks": [list(bookmark) for bookmark in bookmarks],
            **self.skips.to_block(),
            **self.conventions.to_record(),
        }

        async def write() -> Saved | SaveFailed:
            if snapshot is None:
                return SaveFailed(order.number, "this host has no snapshot to save")
            with pin:
                if order.to:
                    written = await self._copy(snapshot, order, block)
                else:
                    written = await self._save(snapshot, block, logged)
            if isinstance(written, Refusal):
                return SaveFailed(order.number, written.reason)
            return Saved(order.number, str(written), snapshot.position.step)

        return write()

    async def _write(
        self, snapshot: Snapshot, block: dict[str, Any], path: Path
    ) -> Written | Refusal:
        block = snapshot.facts | snapshot.position.to_block() | block
        if snapshot.count:
            return await self._write_folder(snapshot, block | {"parts": snapshot.count}, path)
        message = Write(snapshot.memories[0], str(path), block, self._last_finite)
        answer: Written | Refusal = await self._checkpoint_io(message)
        return answer

    async def _write_folder(
        self, snapshot: Snapshot, block: dict[str, Any], path: Path
    ) -> Written | Refusal:
        try:
            draft = store.FolderDraft.begin(path)
            try:
                ranks = list(range(snapshot.count))
                await self.everywhere(StoreShards(snapshot.key, str(draft.path), ranks))
                commit = Commit(draft, block, self._last_finite)
                answer: Written | Refusal = await self._checkpoint_io(commit)
            finally:
                draft.discard()
        except JobError as error:
            return Refusal(str(error))
        except OSError as error:
            return Refusal(error.strerror or str(error))
        return answer

    async def _copy(self, snapshot: Snapshot, order: Save, block: dict[str, Any]) -> Path | Refusal:
        """It takes no turn, since the run folder's disk may hang."""
        path = Path(order.to or "")
        if isinstance(answer := await self._write(snapshot, block, path), Refusal):
            return Refusal(f"could not write {path}: {answer.reason}")
        self._journal.record("copied", f"saved {path}", step=snapshot.position.step, path=str(path))
        return path

    async def _save(
        self, snapshot: Snapshot, block: dict[str, Any], logged: dict[str, float]
    ) -> Path | Refusal:
        step, completed = snapshot.position.step, block["completed"]
        async with self._turn:
            if source := self.source_of(snapshot):
                return source
            is_there = self._folder.follow()
            path = self._folder.store.path_for_step(step, sharded=bool(snapshot.count))
            written = (snapshot.taken_s, completed), (snapshot.taken_s, True)
            answer: Written | Refusal = Refusal("the run folder is gone, and cannot be made again")
            if is_there:
                if self._written in written and path.exists():
                    return path
                self._folder.store.remove_step_drafts()
                started_s = time.monotonic()
                answer = await self._write(snapshot, block, path)
                self.write_s.append(time.monotonic() - started_s)
        if isinstance(answer, Refusal):
            reason = f"could not write the checkpoint for step {step}: {answer.reason}"
            self._journal.warn_once(f"{reason}; the older ones are kept")
            return Refusal(reason)
        self._written = snapshot.taken_s, completed
        self.last = {"step": step, "path": str(path), "time": time.time()}
        self._journal.record("checkpoint", f"saved {path.name}", step=step, path=str(path))
        self._note_finite(step, answer.not_finite)
        self._folder.store.remove_other_format(step, sharded=bool(snapshot.count))
        self._prune(step, logged)
        return path

    def _prune(self, step: int, logged: dict[str, float]) -> None:
        on_disk = self._folder.checkpoint_files()
        steps = {at for at, _ in on_disk if at <= step}
        retention = attrs.evolve(self.retention, last_finite=self._last_finite)
        retention = retention.after_saving(step, logged, steps)
        removable = retention.removable(steps, self.rewind_to)
        doomed = [path for at, path in on_disk if at in removable and not store.is_held(path)]
        # The new checkpoint is recorded first, since deleting may take long.
        self._retain(retention.after_pruning(at for at, path in on_disk if path not in doomed))
        for path in doomed:
            store.remove(path)
        if any(path.exists() for path in doomed):  # Keep their records, to try again next time.
            self._retain(retention.after_pruning(at for at, _ in self._folder.checkpoint_files()))

    def _note_finite(self, step: int, not_finite: list[str]) -> None:
        if not not_finite:
            self._last_finite, self._is_spoilt = step, False
        elif not self._is_spoilt:
            self._is_spoilt, last = True, self._last_finite
            more = f" and {len(not_finite) - 1} more" * (len(not_finite) > 1)
            kept = "no checkpoint has finite ones"
            if last is not None:
                file = dict(self._folder.checkpoint_files()).get(
                    last, self._folder.store.path_for_step(last)
                )
                kept = f"the last finite ones stay in {file}"
            self._journal.warn(
                f"the weights are not finite at step {step} ({not_finite[0]}{more}); {kept}"
            )
