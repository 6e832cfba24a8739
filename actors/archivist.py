"""Moves state between a snapshot buffer and a checkpoint file, so no consumer waits for a disk."""

import os
from pathlib import Path
from typing import Any

from . import checkpoint
from .code import Code
from .consumer import snapshot
from .job import JobError
from .messages import ARCHIVIST, Open, Refusal, Torn, Write
from .runtime.actor import Actor
from .templates import import_job


class Archivist(Actor):
    accepts = ARCHIVIST.accepts

    def __init__(self, code: Code) -> None:
        os.nice(10)
        import_job(code)  # Kept state may hold instances of the user's classes.

    def receive(self, message: Any) -> object:
        return serve(message)


def serve(message: Write | Open) -> dict[str, Any] | Refusal | Torn | None:
    path = Path(message.path)
    try:
        if isinstance(message, Write):
            path.parent.mkdir(exist_ok=True)
            checkpoint.write(path, snapshot.read(message.snapshot), message.block)
            return None
        tree, block = checkpoint.read(path)
        tree.update(advance_scheduler=message.advance_scheduler, imported=block is None)
        snapshot.Buffer(message.snapshot).write(tree)
    except checkpoint.TornFile as error:
        return Torn(str(error))
    except OSError as error:
        return Refusal(error.strerror or str(error))
    except JobError as error:
        return Refusal(str(error))
    return block or {}
