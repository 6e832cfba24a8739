"""This module has `FileRules`, which travel with a job's code to every process that runs it."""

import uuid
from pathlib import Path
from typing import Any

import attrs
import cattrs

FORK_FILES = "fork-files"
"""The folder, in a fork's run folder, that takes what its code writes."""


def new_key() -> str:
    return uuid.uuid4().hex[:12]


@attrs.frozen(kw_only=True)
class ForkRules:
    """`ForkRules` keep a fork's files apart from those of the run that it was forked from.

    They are stored in `run.json`, under these names, so they reach other hosts and the mirror.
    """

    home: str
    """The working directory, whose files have the same relative paths in the fork's folder."""
    own: tuple[str, ...] = ()
    """The new paths that the fork's arguments name. Only there does it write to the real disk."""
    shown: tuple[str, ...] = ()
    """All the paths that only the fork's arguments name. Nothing in them is hidden."""
    patterns: tuple[str, ...] = ()
    """The patterns of the paths that the first run's loop has written."""
    since_ns: int = 0
    """When that loop was first entered. An older file is not its work, whatever its name."""

    @classmethod
    def recorded_in(cls, record: dict[str, Any]) -> "ForkRules | None":
        return cattrs.structure(record["fork_files"], cls) if "fork_files" in record else None

    def to_record(self) -> dict[str, Any]:
        return {"fork_files": attrs.asdict(self)}


@attrs.frozen(kw_only=True)
class FileRules:
    """`FileRules` say where the records of a run's files are, and whether the code may write.

    The keys are random and belong to one host, so they do not count when two rules are compared.
    """

    directory: str = ""
    """The run folder. If it is empty, the code's use of files is left alone."""
    run_key: str = attrs.field(factory=new_key, eq=False)
    """It tells this run's records from those of an earlier run in the same folder."""
    code_key: str = attrs.field(factory=new_key, eq=False)
    """It names the answers that this code's set-up gets. Code that is read afresh has a new one."""
    is_continued: bool = False
    """Whether an earlier start has taken steps."""
    scratch: str = ""
    """The folder that takes the code's writes, if Tenure runs the code on its own account."""
    is_past: bool = False
    """Whether the code repeats steps that the run has taken, and so only reads the records."""
    fork: ForkRules | None = None
    """It is set if the run is a fork of another."""

    def for_new_code(self) -> "FileRules":
        """Returns the rules for code that is read from the disk anew, as its files will be."""
        return attrs.evolve(self, code_key=new_key())

    def moved_to(self, directory: str) -> "FileRules":
        """Returns the rules for a run whose folder may have been moved since they were made."""
        return self if self.is_past else attrs.evolve(self, directory=directory)

    def writing_in(self, folder: Path) -> "FileRules":
        """Returns the rules for code whose writes go to a temporary folder."""
        return attrs.evolve(self, scratch=str(folder / "user-files"))
