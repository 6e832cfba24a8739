"""`retention.json`, and the hold that a command puts on a checkpoint while it reads it."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path

import cattrs

from tenure.actors.runtime.descriptors import Descriptor
from tenure.job.declaration import Policy
from tenure.job.errors import JobError
from tenure.supervisor.policy.retention import Retention
from tenure.supervisor.records.folder import RunFolder, write_json

_STRICT = cattrs.Converter(forbid_extra_keys=True)  # A misspelt rule must not count as no rule.


def read_retention(folder: RunFolder) -> Retention:
    """Raises `JobError` if it is damaged. If there is none, all that exists so far stays."""
    try:
        found = _STRICT.structure(json.loads(folder.retention.read_bytes()), Retention)
        Policy(keep_last=found.keep_last, keep_every=found.keep_every, keep_best=found.keep_best)  # type: ignore[arg-type]
    except FileNotFoundError:
        return Retention(since=max((step + 1 for step, _ in folder.checkpoint_files()), default=0))
    except (cattrs.BaseValidationError, ValueError, TypeError, AttributeError, OSError) as error:
        is_listed = isinstance(error, cattrs.BaseValidationError)
        cause = "; ".join(cattrs.transform_error(error)) if is_listed else error
        raise JobError(
            f"{folder.retention} cannot be read ({cause}); mend it, or remove it, which keeps "
            "every checkpoint that is there now"
        ) from None
    return found


def write_retention(folder: RunFolder, retention: Retention) -> None:
    write_json(folder.retention, cattrs.unstructure(retention))


@contextlib.contextmanager
def holding(checkpoint: Path) -> Iterator[None]:
    """A live run does not remove it meanwhile, on a file system that has locks."""
    with contextlib.closing(Descriptor(os.open(checkpoint, os.O_RDONLY))) as held:
        with contextlib.suppress(OSError):
            fcntl.flock(held, fcntl.LOCK_SH)
        yield


def is_held(checkpoint: Path) -> bool:
    try:
        with contextlib.closing(Descriptor(os.open(checkpoint, os.O_RDONLY))) as probe:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
