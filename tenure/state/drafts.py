"""Where a file or a checkpoint folder is put together, before it is moved into place."""

import contextlib
import os
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path

from tenure.job.errors import JobError

_NAME_BYTES = 200  # Of the final name, so that the draft's fits wherever that does.


def draft_of(path: Path) -> Path:
    name = os.fsdecode(os.fsencode(path.name)[:_NAME_BYTES])
    return path.with_name(f".{name}.{uuid.uuid4().hex[:8]}.partial")


def token_of(draft: Path) -> str:
    """Its files have this in their names."""
    return draft.name.split(".")[-2]


def real_file(path: Path) -> Path:
    """Where writing to this path would end up. Refuses what a rename would destroy."""
    with contextlib.suppress(FileNotFoundError):
        if stat.S_ISDIR(mode := path.stat().st_mode):
            raise JobError(f"{path} is a folder")
        if not stat.S_ISREG(mode):
            raise JobError(f"{path} is a device, a pipe or a socket; name a regular file")
    return Path(os.path.realpath(path))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields an empty draft. Then all of it is at the path, even after a power cut, or none is.

    A link is written through, and a file that was there passes on its permissions.
    """
    path = real_file(path)
    draft = path.with_name(draft_of(path).name.rsplit(".", 2)[0] + ".partial")
    try:
        draft.unlink(missing_ok=True)  # A killed writer's.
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
    """Waits until the disk has this file or folder."""
    opened = os.open(path, os.O_RDONLY)
    try:
        os.fsync(opened)
    finally:
        os.close(opened)


@contextlib.contextmanager
def plainly_named(path: Path) -> Iterator[str]:
    """Another name for a file or a folder, for the libraries that take only names in UTF-8."""
    opened = os.open(path, os.O_PATH)
    try:
        yield f"/proc/self/fd/{opened}"
    finally:
        os.close(opened)
