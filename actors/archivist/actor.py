"""Moves state between a snapshot buffer and a checkpoint file, so no consumer waits for a disk."""

import os
from pathlib import Path
from typing import Any

from ..errors import JobError, Refusal
from ..runtime.actor import Actor
from ..runtime.errors import Fault
from ..state import checkpoint, snapshot
from ..template.actor import import_job
from ..template.code import Code
from .protocol import ARCHIVIST, Open, Torn, Write, Written


class Archivist(Actor):
    accepts = ARCHIVIST.accepts

    def __init__(self, code: Code) -> None:
        os.nice(10)
        import_job(code)  # Kept state may hold instances of the user's classes.

    def receive(self, message: Any) -> object:
        return serve(message)


def serve(message: Write | Open) -> dict[str, Any] | Written | Refusal | Torn:
    path = Path(message.path)
    try:
        if isinstance(message, Write):
            path.parent.mkdir(exist_ok=True)
            return Written(
                checkpoint.write(path, message.snapshot, message.block, message.last_finite)
            )
        state, block = checkpoint.read(path, message.advance_scheduler)
        snapshot.Buffer(message.snapshot).write(state)
    except checkpoint.TornFile as error:
        return Torn(str(error))
    except OSError as error:
        return Refusal(error.strerror or str(error))
    except JobError as error:
        return Refusal(str(error))
    except Exception as error:
        return Refusal(Fault.of(error).summary)
    return block or {}
