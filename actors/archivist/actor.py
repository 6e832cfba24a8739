"""Moves state between a snapshot buffer and a checkpoint file, so no consumer waits for a disk."""

import os
from pathlib import Path
from typing import Any

from ..errors import JobError, Refusal
from ..runtime.actor import Actor
from ..runtime.errors import Fault
from ..state import checkpoint, snapshot
from ..state.sources import is_sharded
from ..template.actor import import_job
from ..template.code import Code
from .protocol import ARCHIVIST, Commit, Open, OpenParts, Task, Torn, Write, WriteParts, Written


class Archivist(Actor):
    accepts = ARCHIVIST.accepts

    def __init__(self, code: Code) -> None:
        os.nice(10)
        import_job(code)  # Kept state may hold instances of the user's classes.

    def receive(self, message: Any) -> object:
        return serve(message)


def serve(message: Task) -> object:
    try:
        if isinstance(message, Write):
            (path := Path(message.path)).parent.mkdir(exist_ok=True)
            return Written(
                checkpoint.write(path, message.snapshot, message.block, message.last_finite)
            )
        if isinstance(message, Open) and not is_sharded(Path(message.path)):
            state, block = checkpoint.read(Path(message.path), message.source)
            snapshot.Buffer(message.snapshot).write(state)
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


def _serve_folder(message: WriteParts | Commit | Open | OpenParts) -> object:
    from ..state import folder, opening  # Only sharded runs should wait for this import.

    match message:
        case WriteParts(parts, draft):
            folder.write_parts(Path(draft), parts)
        case Commit(draft, path, block, last_finite):
            return Written(folder.commit(Path(draft), Path(path), block, last_finite))
        case Open(path, _, source):
            return opening.Folder(Path(path), source).block
        case OpenParts(path, parts, count, source):
            opened = opening.Folder(Path(path), source)
            for rank, memory in parts.items():
                snapshot.Buffer(memory).write(opened.part(rank, count))
    return None
