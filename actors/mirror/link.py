"""This module ties a run folder to its mirror. Copying and fetching share what it holds."""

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
    """What a run folder remembers of its mirror from one start to the next, in `mirrored.json`."""

    writer: str = ""
    """The start that had the mirror when this folder last wrote to it or fetched from it."""
    checkpoints: dict[int, Stamps] | None = None
    """The mirror's checkpoints at that time. It is None until the folder has met the mirror."""
    looked: str = ""
    """The start that has looked at the mirror, and has not taken it over yet."""
    torn: list[int] = attrs.Factory(list)
    """The steps whose copy on the mirror has turned out to be damaged."""


class MirrorLink:
    """A run folder, its mirror, and what the folder knows of that.

    `writer` identifies this start of the run, and stays the same if the mirror's process is
    replaced.
    """

    remote: Remote

    def __init__(self, folder: RunFolder, writer: str) -> None:
        self.folder, self.writer = folder, writer
        self.known = Known()
        with contextlib.suppress(cattrs.BaseValidationError):
            self.known = cattrs.structure(read_json(folder.mirrored) or {}, Known)
        self.written: Manifest | None = None
        """The manifest that this process wrote last."""

    def read(self) -> Manifest:
        """Returns the mirror's manifest, or reconstructs it if that is missing or damaged."""
        if manifest := self.remote.read():
            return manifest
        if self.written:  # It has been removed or damaged since we wrote it.
            with contextlib.suppress(JobError):
                if not (found := self.remote.survey()).id:
                    return found
            return attrs.evolve(self.written, writer="")
        return self.remote.survey()

    def remember(self, **changes: Any) -> None:
        """Changes some fields of `known`, and stores it."""
        self.known = attrs.evolve(self.known, **changes)
        write_json(self.folder.mirrored, cattrs.unstructure(self.known))

    def inside(self, *parts: str) -> Path:
        """Returns a path in the run folder. It comes from the mirror, so it must not lead out."""
        if (path := PurePath(*parts)).is_absolute() or ".." in path.parts:
            raise ValueError(f"mirror.json names {path}, which is outside the run folder")
        return self.folder.path / path


def is_torn(path: Path) -> bool:
    """Checks a checkpoint file against its checksums. A folder is checked only as it is loaded."""
    try:
        with zipfile.ZipFile(path) as archive:
            return any(entry.CRC for entry in archive.infolist()) and bool(archive.testzip())
    except (IsADirectoryError, FileNotFoundError):
        return False
    except (zipfile.BadZipFile, ValueError, EOFError, NotImplementedError, zlib.error, OSError):
        return True
