"""This module knows where the records of a run's files lie, and how they are written.

They are in `file-records/RUN_KEY/`, in each host's run folder:

    answers/STAGE.CODE_KEY.json   what a first set-up found; STAGE.json is a copy of the newest
    copies/                       the small files that it read, which may hold secrets
    written.jsonl                 the kinds of path that the loop has written
    journal-RANK.jsonl            what each step has written
    strays.json                   what lost steps have made, and was left in place
    entered, finished             exist once the loop was entered, and while the run is complete
    scratch/                      the writes of standbys, repeated set-ups and a rewind's replay

Only the owner may read the folder, and the mirror does not copy it. A full disk is no reason to end
a run, so a record that cannot be written is left out.
"""

import contextlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

from tenure.files.rules import FileRules, new_key

FOLDER = "file-records"
_RUN_FOLDER = "<run>/"
_QUOTED_RUN_FOLDER = f'"{_RUN_FOLDER}'


class FileRecords:
    """One host's records of one run's files."""

    def __init__(self, directory: str, run_key: str) -> None:
        self.directory = directory
        self.path = Path(directory, FOLDER, run_key)
        self.entered = self.path / "entered"
        self.finished = self.path / "finished"
        self.written = self.path / "written.jsonl"
        self.strays = self.path / "strays.json"
        self.scratch = self.path / "scratch"
        self.replay_scratch = self.scratch / "replay"
        self._prefix = os.path.join(directory, "")
        self._quoted_prefix = json.dumps(self._prefix).removesuffix('"')

    @classmethod
    def of(cls, rules: FileRules) -> "FileRecords":
        return cls(rules.directory, rules.run_key)

    @classmethod
    def current(cls, directory: Path, run_id: str | None = None) -> "FileRecords | None":
        """Returns the records of the run that last began in a folder, if it has the given ID."""
        with contextlib.suppress(OSError, ValueError):
            found_id, run_key = (directory / FOLDER / "current").read_text().split()
            if run_id in (None, found_id):
                return cls(str(directory), run_key)
        return None

    @classmethod
    def continued_in(cls, directory: Path) -> "FileRecords":
        """Returns the current records, or empty ones for a run that has come without any."""
        return cls.current(directory) or cls(str(directory), new_key())

    def make_current(self, run_id: str) -> None:
        """Notes that the run has begun, and deletes the records of any earlier one."""
        with contextlib.suppress(OSError):
            self.make_folder()
            self._replace(self.path.parent / "current", f"{run_id} {self.path.name}".encode())
            for other in self.path.parent.glob("*/"):
                if other != self.path:
                    shutil.rmtree(other, ignore_errors=True)

    def move_to(self, directory: Path) -> None:
        """Moves these records, which are the current ones, into another run folder."""
        with contextlib.suppress(OSError):
            (folder := directory / FOLDER).mkdir(0o700)
            (self.path.parent / "current").rename(folder / "current")
            self.path.rename(folder / self.path.name)

    def copy_answers_to(self, directory: Path, run_id: str) -> "FileRecords":
        """Gives another run folder all that a set-up needs, and returns the records there.

        The journals stay behind, since whoever has those would cut and move this run's files.
        """
        copy = FileRecords(str(directory), self.path.name)
        copy.make_current(run_id)
        for name in ("answers", "copies"):
            if (self.path / name).is_dir():
                drafts = shutil.ignore_patterns(".*")
                shutil.copytree(self.path / name, copy.path / name, ignore=drafts)
        for file in (self.written, self.entered):
            if file.exists():
                shutil.copy2(file, copy.path)
        return copy

    def relatives(self) -> list["FileRecords"]:
        """Returns the records of the run's other hosts, if they share this disk."""
        own = Path(self.directory)
        top = own.parent if own.name.startswith("node-") else own
        with contextlib.suppress(OSError, ValueError):
            if others := [folder for folder in (top, *top.glob("node-*")) if folder != own]:
                run_id, _ = (self.path.parent / "current").read_text().split()
                return [found for folder in others if (found := self.current(folder, run_id))]
        return []

    def journal(self, rank: int) -> Path:
        return self.path / f"journal-{rank}.jsonl"

    def journals(self) -> list[Path]:
        return sorted(self.path.glob("journal-*.jsonl"))

    def make_folder(self, *names: str) -> Path:
        """Makes a folder of the records. It never makes a run folder that has been moved away."""
        folder = Path(self.directory)
        for name in (FOLDER, self.path.name, *names):
            folder /= name
            folder.mkdir(0o700, exist_ok=True)
        return folder

    def shortened(self, path: str) -> str:
        """Returns a path in a form that stays the same if the run folder is moved."""
        return path.replace(self._prefix, _RUN_FOLDER, 1) if path.startswith(self._prefix) else path

    def encode(self, value: object) -> bytes:
        """Returns a line of JSON, with its paths shortened."""
        text = json.dumps(value, separators=(",", ":"))
        return f"{text.replace(self._quoted_prefix, _QUOTED_RUN_FOLDER)}\n".encode()

    def decode(self, line: bytes) -> Any:
        """Reverses `encode`. Raises `ValueError` for a line that a crash has cut short."""
        return json.loads(line.decode().replace(_QUOTED_RUN_FOLDER, self._quoted_prefix))

    def read(self, path: Path) -> Any:
        """Returns what `write` has stored, or None."""
        with contextlib.suppress(OSError, ValueError):
            return self.decode(path.read_bytes())
        return None

    def write(self, path: Path, value: object) -> None:
        with contextlib.suppress(OSError):
            self.write_bytes(path, self.encode(value))

    def write_bytes(self, path: Path, data: bytes) -> None:
        """Replaces a record atomically, or raises `OSError`."""
        self.make_folder(*path.parent.relative_to(self.path).parts)
        self._replace(path, data)

    def open_for_appending(self, path: Path) -> int | None:
        with contextlib.suppress(OSError):
            self.make_folder()
            return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        return None

    def _replace(self, path: Path, data: bytes) -> None:
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
        draft.replace(path)


def append(descriptor: int | None, line: bytes) -> None:
    """Adds a line to a record that `open_for_appending` has opened."""
    if descriptor is not None:
        with contextlib.suppress(OSError):
            os.write(descriptor, line)
