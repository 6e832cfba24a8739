"""This module makes writes atomic and durable.

A file or a folder is first written as a *draft*, under a hidden name beside its final path. It is
flushed to the disk and then renamed, so a reader never sees half of it.
"""

import contextlib
import os
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path

from tenure.job.errors import JobError

DRAFT_SUFFIX = ".partial"
# A draft uses only this much of the final name, so that its own name fits wherever that one does.
_NAME_BYTES = 200


def draft_of(path: Path) -> Path:
    """Returns a new hidden name beside the path. A random token makes it unique."""
    return path.with_name(f".{_shortened(path)}.{uuid.uuid4().hex[:8]}{DRAFT_SUFFIX}")


def _shortened(path: Path) -> str:
    return os.fsdecode(os.fsencode(path.name)[:_NAME_BYTES])


def token_of(draft: Path) -> str:
    """Returns the random token in a name that `draft_of` has made."""
    return draft.name.split(".")[-2]


def real_file(path: Path) -> Path:
    """Returns where a write to this path would end up. Refuses what a rename would destroy."""
    with contextlib.suppress(FileNotFoundError):
        if stat.S_ISDIR(mode := path.stat().st_mode):
            raise JobError(f"{path} is a folder")
        if not stat.S_ISREG(mode):
            raise JobError(f"{path} is a device, a pipe or a socket; name a regular file")
    return Path(os.path.realpath(path))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields an empty draft, which replaces the file at the path when the block ends.

    Even after a power cut, the path has either all of the new contents or the old ones. A link is
    written through, and a file that was there passes on its permissions.
    """
    path = real_file(path)
    # The name has no token, so that the next writer finds what a killed one has left.
    draft = path.with_name(f".{_shortened(path)}{DRAFT_SUFFIX}")
    try:
        draft.unlink(missing_ok=True)
        draft.touch(exist_ok=False)
        mode = (path if path.exists() else draft).stat().st_mode & 0o777
        with contextlib.suppress(OSError):  # Some file systems have no permissions.
            draft.chmod(mode | 0o600)
        yield draft
        sync(draft)
        with contextlib.suppress(OSError):
            draft.chmod(mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)


def sync(path: Path) -> None:
    """Waits until this file or folder has reached the disk."""
    opened = os.open(path, os.O_RDONLY)
    try:
        os.fsync(opened)
    finally:
        os.close(opened)


@contextlib.contextmanager
def plainly_named(path: Path) -> Iterator[str]:
    """Yields another name for a file or a folder, for libraries that take only names in UTF-8."""
    opened = os.open(path, os.O_PATH)
    try:
        yield f"/proc/self/fd/{opened}"
    finally:
        os.close(opened)
