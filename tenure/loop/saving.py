"""This module implements `run.save`, which writes the kept state as it is at this moment.

The run's periodic checkpoints are written in the background, from snapshots. Here the ranks write
the checkpoint themselves, so that it is on the disk when the call returns.
"""

from pathlib import Path
from typing import Any

from tenure.actors.phases import Phase
from tenure.files.guard import user_files
from tenure.job.errors import JobError
from tenure.job.skips import Skips
from tenure.loop.context import RankContext
from tenure.loop.step import Step
from tenure.state import checkpoint
from tenure.state.buffers import SnapshotMemory
from tenure.state.store import CheckpointStore, FolderDraft
from tenure.state.writer import MappedBuffer

_PATIENCE_S = 300.0  # How long a rank waits for the others, if the policy has no `step_timeout`.


def save(context: RankContext, step: Step | None, stem: Path) -> Path:
    """Writes a checkpoint, and returns its path, which is `stem` with the format's suffix.

    `step` is the step that is under way, if any.
    """
    block = _block(context, step)
    if not context.kept.tracker:
        context.kept.name_objects()
    sharded = bool(context.shards or context.is_split())
    store = CheckpointStore(stem.parent)
    path = store.path_for_name(stem.name, sharded=sharded)
    if context.is_standing_by:  # A standby only rehearses, and must leave no trace.
        return path
    if sharded:
        with user_files.saving(path) as place:
            _save_shards(context, CheckpointStore(place.parent), place, block)
    elif context.group.rank == 0:
        with user_files.saving(path) as place:
            checkpoint.write(place, _captured(context, block["at_boundary"]), block)
    return path


def _block(context: RankContext, step: Step | None) -> dict[str, Any]:
    """Returns the facts that let a run start from this checkpoint, after the present step."""
    position = context.position
    if step:
        position = position.after(step.number, False, False, False, step._work.shape)
    return {
        **context.assignment.facts,
        **position.to_block(),
        **context.job._conventions.to_record(),
        **Skips().to_block(),
        "evaluated": True,
        "stopping": False,
        "completed": False,
        "bookmarks": [],
        "at_boundary": context.heartbeat.phase == Phase.AFTER_THE_LOOP,
    }


def _captured(context: RankContext, at_boundary: bool) -> SnapshotMemory:
    """Takes a snapshot into a buffer of its own, since checkpoints are written from snapshots."""
    buffer = MappedBuffer(SnapshotMemory.extra())
    buffer.write(context.kept.capture(at_boundary))
    return buffer.memory


def _save_shards(
    context: RankContext, store: CheckpointStore, path: Path, block: dict[str, Any]
) -> None:
    """Has every rank write its shard into one draft, which rank 0 begins and commits."""
    from tenure.state import folder  # Only sharded runs should wait for this import.

    group = context.group
    _wait_for_all_ranks(context)
    begun = None
    if group.rank == 0:
        store.remove_named_drafts()
        begun = FolderDraft.begin(path)
    draft = group.gather(begun)[0]
    folder.write_shards(draft.path, {group.rank: _captured(context, block["at_boundary"])})
    group.sum(0)  # This is a barrier: all shards are written before the commit.
    if group.rank == 0:
        folder.commit(draft, block | {"parts": group.ranks}, last_finite=None)
    group.sum(0)  # No rank returns before the checkpoint is in place.


def _wait_for_all_ranks(context: RankContext) -> None:
    """Turns the common `if rank == 0: run.save(...)` into an error, where it would hang."""
    patience_s = context.assignment.policy.step_timeout or _PATIENCE_S
    rule = "the state is sharded, so every rank must call run.save, and not only rank 0"
    with context.heartbeat.paused():
        have_all_come = context.group.arrive()
        if not have_all_come(patience_s / 20):
            context.warn(f"rank {context.group.rank} waits for the others: {rule}")
        if not have_all_come(patience_s):
            raise JobError(rule)
