"""What each generation of the code was: `provenance/TAG.json`, and the source that it names.

Nothing of the environment's variables is recorded, since they may hold secrets.
"""

import contextlib
import hashlib
import os
import platform
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

import attrs
import cattrs

from ...actors.errors import JobError
from ...actors.summary import JobSummary
from ...actors.template.code import Code, Source
from .folder import RunFolder, read_json, write_json

_SETTINGS = ("ranks", "microbatch", "slots", "steps", "epochs")
_GIT_S = 2.0


@attrs.frozen
class SourceFile:
    path: str
    copy: str
    """Its name in `provenance/sources`, which begins with a digest of its text."""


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
        args=code.args,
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
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def write(self, tag: str, record: Record, code: Code, files: dict[str, str]) -> None:
        """A full disk is no reason to end a run. A rewind then says what it lacks."""
        sources, store = {}, self._folder.provenance / "sources"
        with contextlib.suppress(OSError):
            store.mkdir(parents=True, exist_ok=True)
            for module, source in code.sources.items():
                copy = store / f"{_digest(source.text)}-{Path(source.path).name}"
                if not copy.exists() or copy.stat().st_size != len(source.text):
                    copy.write_bytes(source.text)
                sources[module] = SourceFile(source.path, copy.name)
            record = attrs.evolve(record, sources=sources, files=dict(files))
            write_json(self._folder.provenance / f"{tag}.json", cattrs.unstructure(record))

    def read(self, tag: str) -> Record:
        """Raises `JobError`."""
        try:
            return cattrs.structure(read_json(self._find(f"{tag}.json")), Record)
        except cattrs.BaseValidationError:
            raise JobError(f"{self._find(f'{tag}.json')} is damaged") from None

    def code(self, record: Record) -> Code:
        """It is imported from the copies, under the paths that it had. Raises `JobError`."""
        sources = {}
        for module, file in record.sources.items():
            text = (path := self._find(f"sources/{file.copy}")).read_bytes()
            if not file.copy.startswith(_digest(text)):
                raise JobError(f"{path} has been changed, so it is not the code that ran")
            sources[module] = Source(module, file.path, text)
        return Code(record.job, record.name, record.args, sources, record.aliases)

    def _find(self, name: str) -> Path:
        for folder in (self._folder, *self._folder.relatives()):
            if (path := folder.provenance / name).is_file():
                return path
        raise JobError(
            f"the record of the code that ran is missing: {self._folder.provenance / name}"
        )


def _digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:16]
