"""`run.save`: the kept state as it is at this moment, written by the ranks themselves."""

import shutil
from pathlib import Path
from typing import Any

from tenure.actors.phases import Phase
from tenure.actors.runtime.descriptors import Descriptor, shared_memory
from tenure.job.errors import JobError
from tenure.loop.backend import Backend
from tenure.loop.step import Step
from tenure.state import checkpoint, snapshot
from tenure.state.drafts import draft_of

_PATIENCE_S = 300.0


def save(backend: Backend, step: Step | None, stem: Path) -> Path:
    position, at_boundary = backend.position, backend.heartbeat.phase == Phase.AFTER_THE_LOOP
    if step:
        position = position.after(step.number, False, False, False, step._work.shape)
    place = position.to_block() | {"evaluated": True, "stopping": False}
    block = backend.assignment.facts | place | {"at_boundary": at_boundary}
    block |= backend.job._conventions.to_record()
    is_split = backend.parts or backend.is_split()
    path = stem.with_name(f"{stem.name}.{'dcp' if is_split else 'pt'}")
    if backend.is_standing_by:
        return path
    if is_split:
        return _save_parts(backend, path, block)
    if backend.group.rank == 0:
        checkpoint.write(path, _captured(backend, at_boundary), block)
    return path


def _captured(backend: Backend, at_boundary: bool) -> Descriptor:
    buffer = snapshot.MappedBuffer(shared_memory("saving"))
    buffer.write(backend.kept.capture(at_boundary))
    buffer.release()
    return buffer.descriptor


def _save_parts(backend: Backend, path: Path, block: dict[str, Any]) -> Path:
    from tenure.state import folder  # Only sharded runs should wait for this import.

    group, patience_s = backend.group, backend.assignment.policy.step_timeout or _PATIENCE_S
    with backend.heartbeat.paused():
        have_all_come, rule = (
            group.arrive(),
            "the state is sharded, so every rank must call run.save",
        )
        if not have_all_come(patience_s / 20):
            backend.warn(f"rank {group.rank} waits for the others: {rule}")
        if not have_all_come(patience_s):
            raise JobError(rule)
    draft = draft_of(path)
    if group.rank == 0:
        for earlier in path.parent.glob(".*.dcp.*.partial"):  # A killed writer's.
            shutil.rmtree(earlier)
        draft.mkdir()
    draft, path = map(Path, group.gather((draft, path))[0])
    folder.write_parts(draft, {group.rank: _captured(backend, block["at_boundary"])})
    group.sum(0)
    if group.rank == 0:
        folder.commit(draft, path, block | {"parts": group.ranks}, None)
    group.sum(0)
    return path
