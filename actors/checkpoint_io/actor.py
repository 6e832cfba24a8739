"""This module moves state between snapshot buffers and checkpoints on disk.

That takes a process of its own for two reasons: no consumer should wait for a disk, and the
supervisor must import neither torch nor the user's code.
"""

import contextlib
import os
from functools import partial
from pathlib import Path
from typing import Any

import attrs

from tenure.actors.checkpoint_io.protocol import (
    CHECKPOINT_IO,
    Commit,
    Open,
    OpenShards,
    Task,
    Torn,
    Write,
    WriteShards,
    Written,
)
from tenure.actors.runtime.actor import Actor
from tenure.actors.runtime.errors import Fault
from tenure.actors.template.actor import import_job
from tenure.actors.template.code import Code, importer
from tenure.files.interception import interception
from tenure.job import wording
from tenure.job.errors import JobError, Refusal
from tenure.state import absent, checkpoint, snapshot
from tenure.state.buffers import SnapshotMemory
from tenure.state.siblings import SiblingFiles
from tenure.state.writer import FindTwins, MappedBuffer


class CheckpointIO(Actor):
    """Serves one task of the supervisor's at a low priority, and is then stopped."""

    accepts = CHECKPOINT_IO.accepts

    def __init__(self, code: Code) -> None:
        os.nice(10)
        wording.use(is_script=code.script is not None)
        if not code.script:  # A script cannot be imported, since it would train.
            import_job(code)  # Kept state may hold instances of the user's classes.

    def receive(self, message: Any) -> object:
        return serve(message)


@interception.paused()  # Torch writes these files for Tenure, and not for the job.
def serve(message: Task) -> object:
    """Carries out a task and returns its answer. A failure is an answer too, and is not raised.

    Commands that have no actors, such as `tenure start --inline`, call this directly.
    """
    with contextlib.nullcontext() if importer.module else absent.standing_in():
        return _serve(message)


def _serve(message: Task) -> object:
    try:
        if isinstance(message, Write):
            path = Path(message.path)
            path.parent.mkdir(exist_ok=True)
            return Written(
                checkpoint.write(path, message.snapshot, message.block, message.last_finite)
            )
        if isinstance(message, Open) and message.snapshot:
            state, block = checkpoint.read(Path(message.path), message.source)
            _fill(message.snapshot, state, message.portable)
            return block or {}
        return _serve_folder(message)
    except checkpoint.TornFile as error:
        return Torn(str(error))
    except OSError as error:
        return Refusal(error.strerror or str(error))
    except JobError as error:
        return Refusal(str(error))
    except Exception as error:
        return Refusal(Fault.of(error).summary)


def _serve_folder(message: WriteShards | Commit | Open | OpenShards) -> object:
    from tenure.state import folder, opening  # Only sharded runs should wait for this import.

    match message:
        case WriteShards(memories, draft):
            folder.write_shards(Path(draft), memories)
        case Commit(draft, block, last_finite):
            return Written(folder.commit(draft, block, last_finite))
        case Open(path, _, source):
            return opening.CheckpointFolder(Path(path), source).block
        case OpenShards(path, memories, count, source, portable):
            opened = opening.CheckpointFolder(Path(path), source)
            siblings = SiblingFiles()
            for rank, memory in memories.items():
                find_twins = partial(siblings.find_twins, rank) if len(memories) > 1 else None
                _fill(memory, opened.shard(rank, count), portable, find_twins)
    return None


def _fill(
    memory: SnapshotMemory,
    state: snapshot.SnapshotState,
    portable: bool,
    find_twins: FindTwins | None = None,
) -> None:
    state.entries["origin"]["is_portable_only"] = portable
    MappedBuffer(memory).write(attrs.evolve(state, is_from_file=True), find_twins)
