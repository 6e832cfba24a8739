"""This module finds the checkpoint that a run continues from, and writes and prunes new ones.

Checkpoints are always read into a snapshot and written from one, by a checkpoint I/O actor. The
supervisor itself sees only a checkpoint's *block*, the plain facts about the run. A checkpoint that
is damaged is called *torn*. The run skips it, and later sets it aside.
"""

import asyncio
import contextlib
import functools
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
from tenure.actors.template.code import Code
from tenure.job.conventions import Conventions
from tenure.job.declaration import Policy
from tenure.job.errors import JobError, Refusal, Refused
from tenure.job.skips import Skips
from tenure.state import store
from tenure.state.sources import ImportKind
from tenure.supervisor.launch import Launch, origin_launch
from tenure.supervisor.node.bookmarks import Bookmarks
from tenure.supervisor.node.edits import is_edited
from tenure.supervisor.node.freeing import in_a_thread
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

_FOLDER_IS_GONE = (
    "the run folder is gone, and cannot be made again; check that its path can be written, and "
    "that no other run has taken it"
)
UNREADABLE_CURE = "put a whole copy back, or add --fresh to set them aside and start from step 0"

RunTask = Callable[[Task], Awaitable[Any]]
"""Runs a task of the checkpoint I/O actor's, and returns its answer."""


class Checkpoints:
    """One host's checkpoints, for as long as its supervisor lives."""

    def __init__(
        self, folder: RunFolder, journal: Journal, snapshots: Snapshots, checkpoint_io: RunTask
    ) -> None:
        self.last: dict[str, Any] | None = None
        """The `step`, `path` and `time` of the newest checkpoint, for the status."""
        self.bookmarks = Bookmarks()
        self.retention = Retention()
        self.skips = Skips()
        self.conventions = Conventions()
        """The run's seeds and edition, which each checkpoint records."""
        self.code = ""
        """The ID of the run's present generation, which each checkpoint records too."""
        self.rewind_to: int | None = None
        """The step that a rewind is going to. The checkpoint that leads there is not pruned."""
        self.write_s: deque[float] = deque(maxlen=3)
        """How long each of the latest writes took."""
        self.fetch_instead: Callable[[list[int]], Awaitable[int | None]] | None = None
        """Given the torn steps, fetches another checkpoint from a mirror and returns its step."""
        self.everywhere: Callable[[StoreShards | LoadShards], Awaitable[Torn | None]] = self._alone
        """Has all hosts do their share of the work on a checkpoint folder. Raises `JobError`."""
        self._folder = folder
        self._journal = journal
        self._snapshots = snapshots
        self._checkpoint_io = checkpoint_io
        self._written: tuple[object, bool] | None = None
        """The `taken_s` of the snapshot that is on disk, and whether it was saved as completed."""
        self._imported: tuple[object, Path] | None = None
        """The `taken_s` of the snapshot that was read from the `--from` file, and that file."""
        self._torn: list[Path] = []
        self._last_finite: int | None = None
        """The step of the newest checkpoint whose weights are finite, which is never pruned."""
        self._scored_step = 0
        """The last step that logged the number which `keep_best` goes by."""
        self._is_score_rare = False
        """That number came from an evaluation, or the step before did not log it."""
        self._has_warned_of_weights = False
        self._writing = asyncio.Lock()

    def begin(self, policy: Policy) -> None:
        """Reads the folder's record of what is kept, and applies the start's policy to it."""
        self.retention = read_retention(self._folder)
        self.follow(policy)

    def follow(self, policy: Policy) -> None:
        """Applies the `keep_` rules of a policy that has just come into force."""
        self._retain(self.retention.following(policy))

    def _retain(self, retention: Retention) -> None:
        """Adopts these rules and records, and writes `retention.json` unless it has them."""
        self.retention = retention
        update_retention(self._folder, retention)

    def on_agreed(self, agreed: Agreed) -> None:
        """Takes note of what the ranks have agreed on at the end of a step or an evaluation."""
        self.bookmarks.add(agreed.bookmarks)
        best, step = self.retention.keep_best, agreed.position.step
        if best and best[0] in agreed.logged:
            self._is_score_rare = agreed.evaluation or self._scored_step != step - 1
            self._scored_step = step

    def is_best(self, step: int, logged: dict[str, float]) -> bool:
        """Says whether `keep_best` calls for a checkpoint of this step.

        A number that every step logs never does, since early on that would mean one at each step.
        """
        return (
            self._is_score_rare
            and step == self._scored_step
            and self.retention.is_best(step, logged)
        )

    async def go_back(self, step: int, rewind: int) -> None:
        """Sets the checkpoints after this step aside for a rewind, once no write is under way."""
        async with self._writing:
            for folder in (self._folder, *self._folder.relatives()):
                folder.set_aside_after(step, rewind)
            self._written = None
            self._retain(self.retention.back_to(step))
            if self.last and self.last["step"] > step:
                self.last = None

    def source_of(self, snapshot: Snapshot) -> Path | None:
        """Returns the `--from` file if the snapshot is nothing but that file's contents.

        Such a snapshot is not saved. If the user named the wrong file, a checkpoint of it would
        keep the next start from naming another.
        """
        taken_s, path = self._imported or (None, None)
        return path if taken_s == snapshot.taken_s else None

    def take_over_source(self) -> bool:
        """Lets the next save copy the `--from` file after all. Returns whether the run is there."""
        durable = self._snapshots.durable
        is_source = durable is not None and self.source_of(durable) is not None
        self._imported = None
        return is_source

    def go_on(self) -> None:
        """Withdraws the request to stop that the current snapshot records."""
        if snapshot := self._snapshots.current:
            snapshot.position = attrs.evolve(snapshot.position, stopping=False)
            self._written = None

    def with_edits(self, found: Resumption, code: Code) -> Resumption:
        """Lets a script's completed run go on if it has been edited, which may have added steps."""
        if not (
            found.completed
            and code.script
            and is_edited(self._folder, found.block.get("code"), code)
        ):
            return found
        self._written = self._written and (self._written[0], False)
        return attrs.evolve(found, completed=False)

    async def resume_origin(
        self, launch: Launch, plan: Plan, identity: dict[str, Any]
    ) -> Resumption | None:
        """Reads the `--from` file again, for a run that began with one and has no checkpoint."""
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

        Returns None if there is nothing to continue from. `only` limits the search to those paths.
        `identity` is the contents of `run.json`, and gets the name of a `--from` file that is used.
        Raises `OtherConventions` if the job must first be imported again under other seeds.
        """
        if launch.fresh:
            self._folder.disown_relatives()
        paths = self._reachable() if only is None else list(only)
        if launch.source and not paths:
            # The record lets the same command, run again, continue instead of starting over.
            identity["source"] = str(launch.source)
            return await self._import(launch.source, launch, plan)
        self._torn = [path for path in self._torn if path not in paths]
        if paths:
            check_source(launch.source, identity, str(self._folder.path))
        while paths:
            path = paths.pop(0)
            block = await self._open(path, plan, launch, is_source=False)
            if not isinstance(block, Torn):
                return self._continue_from(path, block, plan)
            self._journal.warn(f"skipping {path}, which is damaged or cut short: {block.reason}")
            self._torn.append(path)
            if only is None and await self._has_fetched_instead():
                paths = [each for each in self._reachable() if each not in self._torn]
        return None

    def _reachable(self) -> list[Path]:
        return [path for _, path in self._folder.reachable_checkpoints()]

    async def _import(self, path: Path, launch: Launch, plan: Plan) -> Resumption:
        """Makes the `--from` file the current snapshot."""
        block = await self._open(path, plan, launch, is_source=True)
        if isinstance(block, Torn):
            raise JobError(f"{path} is not a whole PyTorch checkpoint: {block.reason}")
        found, snapshot = judge(path, block, plan, launch.source_step), self._snapshots.current
        self.bookmarks.add(block.get("bookmarks", ()))
        self._imported = snapshot and snapshot.taken_s, path
        return attrs.evolve(found, completed=False)

    def _continue_from(self, path: Path, block: dict[str, Any], plan: Plan) -> Resumption:
        """Takes note of the run's own checkpoint that has just become the current snapshot."""
        found, snapshot = judge(path, block, plan, source_step=None), self._snapshots.current
        self.bookmarks.add(block["bookmarks"])
        self._written = snapshot and snapshot.taken_s, found.completed
        self._last_finite = block["last_finite"]
        self.last = {"step": found.position.step, "path": str(path), "time": path.stat().st_mtime}
        return found

    async def _has_fetched_instead(self) -> bool:
        """Asks the mirror, if any, for a checkpoint in the place of the torn ones."""
        torn = {path: store.step_of(path.name) or 0 for path in self._torn}
        step = await self.fetch_instead(list(torn.values())) if self.fetch_instead else None
        replaced = [
            path for path in self._folder.checkpoints.glob("*") if torn.get(path, -1) == step
        ]
        self._torn = [path for path in self._torn if path not in replaced]
        return step is not None

    async def _open(
        self, path: Path, plan: Plan, launch: Launch, is_source: bool
    ) -> dict[str, Any] | Torn:
        """Makes a checkpoint the current snapshot and returns its block, unless it is torn.

        `is_source` says that the checkpoint is the start's `--from` file.
        """
        source, source_step = None, None
        if is_source:
            source = ImportKind(launch.advance_scheduler, launch.trusts_source)
            source_step = launch.source_step
        buffer = None if store.is_sharded(path) else self._snapshots.take_spare()
        await self._snapshots.until_swept()
        task = Open(str(path), buffer.memory if buffer else None, source, launch.portable)
        block: dict[str, Any] | Torn | Refusal = await self._checkpoint_io(task)
        if isinstance(block, Refusal):
            raise JobError(f"cannot continue from {path}: {block.reason}")
        if isinstance(block, Torn):
            return block
        if not (is_source or block):
            raise JobError(f"Tenure did not write {path}; move it elsewhere, and use --from")
        check_conventions(block, self.conventions, is_source, plan.summary.is_script)
        found = judge(path, block, plan, source_step)
        position, facts = found.position, found.plan.facts()
        if buffer:
            self._snapshots.adopt(Snapshot({0: buffer}, position, facts))
            return block
        count = block["parts"] if block else plan.ranks
        key, ranks = uuid.uuid4().hex, list(range(count))
        order = LoadShards(key, str(path), ranks, count, position, facts, source, launch.portable)
        try:
            return await self.everywhere(order) or block
        except Refused as error:
            raise JobError(f"cannot continue from {path}: {error}") from None

    async def serve(self, order: StoreShards | LoadShards) -> Torn | None:
        """Does this host's share of the work on a folder. What it reads is the pending snapshot."""
        if isinstance(order, StoreShards):
            snapshot = self._snapshots.find(order.key)
            held = snapshot.memories if snapshot else {}
            if not held.keys() >= set(order.ranks):
                raise Refused(Refusal("this host has only some of the shards; ask host 0"))
            answer = await self._checkpoint_io(
                WriteShards({r: held[r] for r in order.ranks}, order.draft)
            )
        else:
            shards = {rank: self._snapshots.take_spare(rank) for rank in order.ranks}
            await self._snapshots.until_swept()
            snapshot = Snapshot(shards, order.position, order.facts, order.count, order.key)
            task = OpenShards(
                order.path, snapshot.memories, order.count, order.source, order.portable
            )
            answer = await self._checkpoint_io(task)
            self._snapshots.pending = None if answer else snapshot
        if isinstance(answer, Refusal):
            raise Refused(answer)
        return answer  # type: ignore[no-any-return]

    async def _alone(self, order: StoreShards | LoadShards) -> Torn | None:
        """Stands in for `everywhere` in a run that has only this host."""
        torn = await self.serve(order)
        if isinstance(order, LoadShards) and self._snapshots.pending:
            self._snapshots.adopt(self._snapshots.pending)
        return torn

    def refuse_if_unreadable(self) -> None:
        """Keeps a run whose checkpoints are all torn from silently starting again at step 0."""
        if self._torn:
            raise JobError(
                f"no checkpoint in {self._torn[0].parent} can be read; {UNREADABLE_CURE}"
            )

    def set_torn_aside(self) -> None:
        """Moves torn checkpoints where nothing overwrites or prunes them, as they may be mended."""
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
            "code": self.code,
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
        """Writes a snapshot to this path, as a file or, if it is sharded, as a folder."""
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
                await in_a_thread(draft.discard)
        except JobError as error:
            return Refusal(str(error))
        except OSError as error:
            return Refusal(error.strerror or str(error))
        return answer

    async def _copy(self, snapshot: Snapshot, order: Save, block: dict[str, Any]) -> Path | Refusal:
        """Saves to a path of the user's.

        This does not wait for other writes, since it may be the way out when the run folder's disk
        hangs.
        """
        path = Path(order.to or "")
        if isinstance(answer := await self._write(snapshot, block, path), Refusal):
            return Refusal(f"could not write {path}: {answer.reason}")
        self._journal.record("copied", f"saved {path}", step=snapshot.position.step, path=str(path))
        return path

    async def _save(
        self, snapshot: Snapshot, block: dict[str, Any], logged: dict[str, float]
    ) -> Path | Refusal:
        """Saves into the run folder, unless the snapshot is there already, and then prunes."""
        step, completed = snapshot.position.step, block["completed"]
        async with self._writing:
            if source := self.source_of(snapshot):
                return source
            is_there = self._folder.follow()
            path = self._folder.store.path_for_step(step, sharded=bool(snapshot.count))
            # A checkpoint that says that the run is completed is not overwritten to say less.
            written = (snapshot.taken_s, completed), (snapshot.taken_s, True)
            answer: Written | Refusal = Refusal(_FOLDER_IS_GONE)
            if is_there:
                if self._written in written and path.exists():
                    return path
                await in_a_thread(self._folder.store.remove_step_drafts)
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
        drafts = self._folder.store.withdraw_other_format(step, sharded=bool(snapshot.count))
        for draft in (*drafts, *self._prune(step, logged)):
            await in_a_thread(functools.partial(store.remove, draft))
        return path

    def _prune(self, step: int, logged: dict[str, float]) -> list[Path]:
        """Records the new checkpoint, and withdraws the earlier ones that have no reason to stay.

        Returns their drafts, which are yet to be deleted.
        """
        on_disk = self._folder.checkpoint_files()
        steps = {at for at, _ in on_disk if at <= step}
        retention = attrs.evolve(self.retention, last_finite=self._last_finite)
        retention = retention.after_saving(step, logged, steps)
        removable = retention.removable(steps, self.rewind_to)
        doomed = [path for at, path in on_disk if at in removable and not store.is_held(path)]
        self._retain(retention.after_pruning(at for at, path in on_disk if path not in doomed))
        drafts = store.withdraw(doomed)
        if any(path.exists() for path in doomed):  # Keep their records, to try again next time.
            self._retain(retention.after_pruning(at for at, _ in self._folder.checkpoint_files()))
        return drafts

    def _note_finite(self, step: int, not_finite: list[str]) -> None:
        """Tracks the last finite checkpoint, and warns once when the weights stop being finite."""
        if not not_finite:
            self._last_finite = step
            self._has_warned_of_weights = False
            return
        if self._has_warned_of_weights:
            return
        self._has_warned_of_weights = True
        names = not_finite[0]
        if len(not_finite) > 1:
            names += f" and {len(not_finite) - 1} more"
        kept = "no checkpoint has finite ones"
        if (last := self._last_finite) is not None:
            on_disk = dict(self._folder.checkpoint_files())
            path = on_disk.get(last, self._folder.store.path_for_step(last))
            kept = (
                f"the last finite ones stay in {path}, and `tenure rewind {last}` goes back to them"
            )
        self._journal.warn(f"the weights are not finite at step {step} ({names}); {kept}")
