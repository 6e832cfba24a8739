"""What each generation of the code was: `provenance/TAG.json`, and the source that it names.

Nothing of the environment's variables is recorded, since they may hold secrets. Arguments that look
like secrets, and sources that only their owner may read, go to `private/`, which is never mirrored.
"""

import contextlib
import hashlib
import os
import platform
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import cattrs

from tenure.actors.template.code import Code, ModuleSource
from tenure.job.errors import JobError
from tenure.job.summary import JobSummary
from tenure.supervisor.records.folder import (
    RunFolder,
    read_json,
    replace_bytes,
    replace_json,
    write_json,
)
from tenure.supervisor.records.masking import check_unmasked, is_private, masked, unmasked

_SETTINGS = ("ranks", "microbatch", "slots", "steps", "epochs")
_GIT_S = 2.0


@attrs.frozen
class SourceFile:
    path: str
    copy: str
    """Its name in `provenance/sources` or in `private`, which begins with a digest of its text."""


@attrs.frozen(kw_only=True)
class Record:
    generation: int
    job: str
    name: str
    args: tuple[str, ...]
    aliases: tuple[str, ...]
    sources: dict[str, SourceFile]
    files: dict[str, str]
    """A checksum of each other file that the code read while setting up."""
    settings: dict[str, Any]
    """As the job and the flags together had them."""
    data: str = ""
    """The tag of the workers' code, if that was older."""
    is_script: bool = False
    device: str = "cpu"
    folder: str = ""
    host: str = ""
    git_commit: str | None = None
    python: str = ""
    packages: dict[str, str] = attrs.Factory(dict)

    def has_code_of(self, other: "Record") -> bool:
        """A module that only one has imported so far makes them differ."""
        keys = ("job", "name", "args", "sources", "files")
        return all(getattr(self, key) == getattr(other, key) for key in keys)

    def changed_packages(self) -> list[str]:
        now = packages()
        return [
            f"{name} {version} → {now.get(name)}"
            for name, version in self.packages.items()
            if now.get(name) != version
        ]


def packages() -> dict[str, str]:
    """By the names of their folders. Reading each one's metadata would hold up every start."""
    folders = (each for entry in sys.path[::-1] for each in Path(entry).glob("*.dist-info"))
    return dict(sorted(dict(folder.stem.partition("-")[::2] for folder in folders).items()))


def _git_commit(job: str) -> str | None:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["git", "-C", os.path.dirname(job), "rev-parse", "HEAD"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=_GIT_S, check=True)
        return done.stdout.strip()
    return None


def record_of(code: Code, number: int, outline: JobSummary, cuda: bool, data: str = "") -> Record:
    """Without the sources and the files, which `Provenance.write` adds as they become known."""
    policy = {
        k: list(v) if isinstance(v, tuple) else v for k, v in attrs.asdict(outline.policy).items()
    }
    return Record(
        generation=number,
        job=code.path,
        name=code.name,
        args=tuple(masked(code.args)),
        aliases=tuple(sorted(code.aliases)),
        sources={},
        files={},
        settings={name: getattr(outline, name) for name in _SETTINGS} | {"policy": policy},
        data=data,
        is_script=code.script is not None,
        device="cuda" if cuda else "cpu",
        folder=os.getcwd(),
        host=socket.gethostname(),
        git_commit=_git_commit(code.path),
        python=platform.python_version(),
        packages=packages(),
    )


class Provenance:
    """A run folder's records of its code."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def write(self, tag: str, record: Record, code: Code, files: dict[str, str]) -> None:
        """A full disk is no reason to end a run. A rewind then says what it lacks."""
        with contextlib.suppress(OSError):
            (self._folder.provenance / "sources").mkdir(parents=True, exist_ok=True)
            self._keep_secrets(code.args)
            sources = {module: self._copy(source) for module, source in code.sources.items()}
            record = attrs.evolve(record, sources=sources, files=dict(files))
            write_json(self._folder.provenance / f"{tag}.json", cattrs.unstructure(record))

    def protect(self) -> None:
        """Moves to `private/` what an earlier start has recorded in the open, and is secret now."""
        for path in self._folder.provenance.glob("*.json"):
            with contextlib.suppress(OSError, cattrs.BaseValidationError):
                record = cattrs.structure(read_json(path), Record)
                if (args := tuple(masked(record.args))) != record.args:
                    self._keep_secrets(record.args)
                    replace_json(path, cattrs.unstructure(attrs.evolve(record, args=args)))
                for module, file in record.sources.items():
                    copy = self._folder.provenance / "sources" / file.copy
                    if copy.exists() and os.path.exists(file.path) and is_private(file.path):
                        self._copy(ModuleSource(module, file.path, copy.read_bytes()))

    def known_arguments(self) -> list[list[str]]:
        """Those with secrets that the run has had on this disk, the newest first."""
        folders = self._folder, *self._folder.relatives()
        found = (read_json(each.private / "arguments.json") or {} for each in folders)
        return [args for each in found for args in each.get("arguments", ())]

    def _keep_secrets(self, args: Sequence[str]) -> None:
        known = self.known_arguments()
        if masked(args) != list(args) and known[:1] != [list(args)]:
            self._folder.private.mkdir(0o700, exist_ok=True)
            newest_first = [list(args), *(each for each in known if each != list(args))]
            replace_json(
                self._folder.private / "arguments.json", {"arguments": newest_first}, 0o600
            )

    def _copy(self, source: ModuleSource) -> SourceFile:
        """The copy can be read by nobody who may not read the original."""
        name = f"{_digest(source.text)}-{Path(source.path).name[-50:]}"
        shared, private = self._folder.provenance / "sources" / name, self._folder.private / name
        try:
            mode = 0o600 | os.stat(source.path).st_mode & 0o044
        except OSError:  # It runs from an earlier copy, which shows what it was.
            mode = 0o644 if shared.exists() else 0o600
        copy = private if mode == 0o600 else shared
        if not copy.exists() or copy.stat().st_size != len(source.text):
            copy.parent.mkdir(0o700, exist_ok=True)
            replace_bytes(copy, source.text, mode)
        if copy is private:
            shared.unlink(missing_ok=True)
        return SourceFile(source.path, name)

    def read(self, tag: str) -> Record:
        """Raises `JobError`."""
        try:
            return cattrs.structure(read_json(self._find(f"{tag}.json")), Record)
        except cattrs.BaseValidationError:
            raise JobError(f"{self._find(f'{tag}.json')} is damaged") from None

    def code(self, record: Record, given: Sequence[str] = ()) -> Code:
        """It is imported from the copies, under the paths that it had. Raises `JobError`.

        `given` are the present arguments, whose secrets may be newer than the recorded ones.
        """
        sources = {
            name: ModuleSource(name, f.path, self._text(f)) for name, f in record.sources.items()
        }
        args = unmasked(record.args, [given, *self.known_arguments()])
        check_unmasked(args, "start the run once on this machine, with that argument")
        return Code(record.job, record.name, args, sources, record.aliases)

    def _text(self, file: SourceFile) -> bytes:
        """A private copy stays on its machine, so another one goes by the original."""
        folders = self._folder, *self._folder.relatives()
        homes = (home for each in folders for home in (each.provenance / "sources", each.private))
        copy = next((home / file.copy for home in homes if os.path.isfile(home / file.copy)), None)
        with contextlib.suppress(OSError):
            if file.copy.startswith(_digest(text := (copy or Path(file.path)).read_bytes())):
                return text
        if copy:
            raise JobError(f"{copy} has been changed, so it is not the code that ran")
        raise JobError(
            f"the record of the code that ran is missing: {file.copy}, a copy of {file.path}"
        )

    def _find(self, name: str) -> Path:
        for folder in (self._folder, *self._folder.relatives()):
            if (path := folder.provenance / name).is_file():
                return path
        raise JobError(
            f"the record of the code that ran is missing: {self._folder.provenance / name}"
        )


def _digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:16]
