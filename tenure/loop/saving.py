"""This module implements `run.save`, which writes the kept state as it is at this moment.

The run's periodic checkpoints are written in the background, from snapshots. Here the ranks write
the checkpoint themselves, so that it is on the disk when the call returns.
"""

from pathlib import Path
from typing import Any

from tenure.actors.phases import Phase
from tenure.actors.runtime.descriptors import Descriptor, shared_memory
from tenure.job.errors import JobError
from tenure.job.skips import Skips
from tenure.loop.backend import Backend
from tenure.loop.step import Step
from tenure.state import checkpoint, snapshot
from tenure.state.store import CheckpointStore, FolderDraft

_PATIENCE_S = 300.0  # How long a rank waits for the others, if the policy has no `step_timeout`.


def save(backend: Backend, step: Step | None, stem: Path) -> Path:
    """Writes a checkpoint, and returns its path, which is `stem` with the format's suffix.

    `step` is the step that is under way, if any.
    """
    block = _block(backend, step)
    sharded = bool(backend.parts or backend.is_split())
    store = CheckpointStore(stem.parent)
    path = store.path_for_name(stem.name, sharded=sharded)
    if backend.is_standing_by:  # A standby only rehearses, and must leave no trace.
        return path
    if sharded:
        _save_shards(backend, store, path, block)
    elif backend.group.rank == 0:
        checkpoint.write(path, _captured(backend, block["at_boundary"]), block)
    return path


def _block(backend: Backend, step: Step | None) -> dict[str, Any]:
    """Returns the facts that let a run start from this checkpoint, after the present step."""
    position = backend.position
    if step:
        position = position.after(step.number, False, False, False, step._work.shape)
    return {
        **backend.assignment.facts,
        **position.to_block(),
        **backend.job._conventions.to_record(),
        **Skips().to_block(),
        "evaluated": True,
        "stopping": False,
        "completed": False,
        "bookmarks": [],
        "at_boundary": backend.heartbeat.phase == Phase.AFTER_THE_LOOP,
    }


def _captured(backend: Backend, at_boundary: bool) -> Descriptor:
    """Takes a snapshot into a buffer of its own, since checkpoints are written from snapshots."""
    buffer = snapshot.MappedBuffer(shared_memory("saving"))
    buffer.write(backend.kept.capture(at_boundary))
    buffer.release()
    return buffer.descriptor


def _save_shards(
    backend: Backend, store: CheckpointStore, path: Path, block: dict[str, Any]
) -> None:
    """Has every rank write its shard into one draft, which rank 0 begins and commits."""
    from tenure.state import folder  # Only sharded runs should wait for this import.

    group = backend.group
    _wait_for_all_ranks(backend)
    begun = None
    if group.rank == 0:
        store.remove_named_drafts()
        begun = FolderDraft.begin(path)
    draft = group.gather(begun)[0]
    folder.write_shards(draft.path, {group.rank: _captured(backend, block["at_boundary"])})
    group.sum(0)  # This is a barrier: all shards are written before the commit.
    if group.rank == 0:
        folder.commit(draft, block | {"parts": group.ranks}, last_finite=None)
    group.sum(0)  # No rank returns before the checkpoint is in place.


def _wait_for_all_ranks(backend: Backend) -> None:
    """Turns the common `if rank == 0: run.save(...)` into an error, where it would hang."""
    patience_s = backend.assignment.policy.step_timeout or _PATIENCE_S
    rule = "the state is sharded, so every rank must call run.save"
    with backend.heartbeat.paused():
        have_all_come = backend.group.arrive()
        if not have_all_come(patience_s / 20):
            backend.warn(f"rank {backend.group.rank} waits for the others: {rule}")
        if not have_all_come(patience_s):
            raise JobError(rule)
