"""What ties a run folder to its mirror, for both directions of copying."""

import contextlib
import zipfile
import zlib
from pathlib import Path, PurePath
from typing import Any

import attrs
import cattrs

from tenure.actors.mirror.remote import Manifest, Remote, Stamps
from tenure.job.errors import JobError
from tenure.supervisor.records.folder import RunFolder, read_json, write_json


@attrs.define
class Known:
    """What this run folder knows of its mirror. `mirrored.json` holds it."""

    writer: str = ""
    checkpoints: dict[int, Stamps] | None = None
    """Those that this folder has written or gone on from. None before it has met the mirror."""
    looked: str = ""
    """The start that has looked at the mirror, and has not taken it over yet."""
    torn: list[int] = attrs.Factory(list)
    """The steps whose copy on the mirror has turned out to be damaged."""


class MirrorLink:
    """`writer` is the same for all of one start's mirror processes."""

    remote: Remote

    def __init__(self, folder: RunFolder, writer: str) -> None:
        self.folder, self.writer = folder, writer
        self.known = Known()
        with contextlib.suppress(cattrs.BaseValidationError):
            self.known = cattrs.structure(read_json(folder.mirrored) or {}, Known)
        self.written: Manifest | None = None

    def read(self) -> Manifest:
        if manifest := self.remote.read():
            return manifest
        if self.written:  # It has been removed or damaged since we wrote it.
            with contextlib.suppress(JobError):
                if not (found := self.remote.survey()).id:
                    return found
            return attrs.evolve(self.written, writer="")
        return self.remote.survey()

    def remember(self, **changes: Any) -> None:
        self.known = attrs.evolve(self.known, **changes)
        write_json(self.folder.mirrored, cattrs.unstructure(self.known))

    def inside(self, *parts: str) -> Path:
        if (path := PurePath(*parts)).is_absolute() or ".." in path.parts:
            raise ValueError(f"mirror.json names {path}, which is outside the run folder")
        return self.folder.path / path


def is_torn(path: Path) -> bool:
    """A checkpoint file has checksums of its own. Those of a folder are checked as it is loaded."""
    try:
        with zipfile.ZipFile(path) as archive:
            return any(entry.CRC for entry in archive.infolist()) and bool(archive.testzip())
    except (IsADirectoryError, FileNotFoundError):
        return False
    except (zipfile.BadZipFile, ValueError, EOFError, NotImplementedError, zlib.error, OSError):
        return True
