"""This module records what each generation's code was, so that a rewind can run it again.

A generation's record is `provenance/TAG.json`, and copies of its source files lie in
`provenance/sources`. The mirror uploads that folder, so it must hold no secrets. Arguments that
look like secrets, and source files that only their owner may read, go to `private/` instead, which
is never mirrored. Environment variables are not recorded at all.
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
from tenure.actors.template.script import Script
from tenure.files.records import FileRecords
from tenure.files.rules import FileRules, ForkRules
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
    """A `SourceFile` names one of the job's modules: where it was, and which copy has its text."""

    path: str
    copy: str
    """The file's name in `provenance/sources` or `private`. It begins with a digest of the text."""


@attrs.frozen(kw_only=True)
class GenerationRecord:
    """A `GenerationRecord` describes one generation. Its fields name the stored JSON's keys.

    `job` and `name` are the job file and the variable in it, and `args` has its secrets masked.
    `sources` has the user's modules by name. The fields from `device` on say where the code ran.
    """

    generation: int
    job: str
    name: str
    args: tuple[str, ...]
    aliases: tuple[str, ...]
    sources: dict[str, SourceFile]
    files: dict[str, str]
    """A checksum of each other file that the code read while setting up."""
    settings: dict[str, Any]
    """The sizes and the policy, as the job and the flags together gave them."""
    data: str = ""
    """The tag of the generation that the workers ran, if that was an older one."""
    script: Script | None = None
    answers: str = ""
    """The key under which its set-up's answers from the clock and the disk are recorded."""
    device: str = "cpu"
    folder: str = ""
    host: str = ""
    git_commit: str | None = None
    python: str = ""
    packages: dict[str, str] = attrs.Factory(dict)

    def has_code_of(self, other: "GenerationRecord") -> bool:
        """Whether both have the same code. A module that only one has imported makes
        them differ.
        """
        keys = ("job", "name", "args", "sources", "files")
        return all(getattr(self, key) == getattr(other, key) for key in keys)

    def changed_packages(self) -> list[str]:
        """Lists the recorded packages that now have another version, as `name old → new`."""
        now = packages()
        return [
            f"{name} {version} → {now.get(name)}"
            for name, version in self.packages.items()
            if now.get(name) != version
        ]


def packages() -> dict[str, str]:
    """Returns the version of each installed package.

    It goes by the names of the `.dist-info` folders, since reading each one's metadata would hold
    up every start.
    """
    versions = {}
    for entry in reversed(sys.path):  # An earlier entry wins, as it does for an import.
        for folder in Path(entry).glob("*.dist-info"):
            name, _, version = folder.stem.partition("-")
            versions[name] = version
    return dict(sorted(versions.items()))


def _git_commit(job: str) -> str | None:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["git", "-C", os.path.dirname(job), "rev-parse", "HEAD"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=_GIT_S, check=True)
        return done.stdout.strip()
    return None


def record_of(
    code: Code, number: int, summary: JobSummary, cuda: bool, data: str = ""
) -> GenerationRecord:
    """Returns the record of generation `number`, as it runs on this machine.

    Its `sources` and `files` are empty. `Provenance.write` adds those as they become known.
    """
    policy = {
        k: list(v) if isinstance(v, tuple) else v for k, v in attrs.asdict(summary.policy).items()
    }
    return GenerationRecord(
        generation=number,
        job=code.path,
        name=code.name,
        args=tuple(masked(code.args)),
        aliases=tuple(sorted(code.aliases)),
        sources={},
        files={},
        settings={name: getattr(summary, name) for name in _SETTINGS} | {"policy": policy},
        data=data,
        script=code.script,
        answers=code.files.code_key,
        device="cuda" if cuda else "cpu",
        folder=os.getcwd(),
        host=socket.gethostname(),
        git_commit=_git_commit(code.path),
        python=platform.python_version(),
        packages=packages(),
    )


class Provenance:
    """`Provenance` writes and reads one run folder's records of its code.

    Reading also looks in the folders of the run's other hosts on this disk, since a host may get
    another node rank at each start.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def write(self, tag: str, record: GenerationRecord, code: Code, files: dict[str, str]) -> None:
        """Writes a generation's record, and copies of its sources.

        A full disk is no reason to end a run, so this never fails. A rewind then says what it
        lacks.
        """
        with contextlib.suppress(OSError):
            (self._folder.provenance / "sources").mkdir(parents=True, exist_ok=True)
            self._keep_secrets(code.args)
            sources = {module: self._copy(source) for module, source in code.sources.items()}
            record = attrs.evolve(record, sources=sources, files=dict(files), script=code.script)
            write_json(self._folder.provenance / f"{tag}.json", cattrs.unstructure(record))

    def protect(self) -> None:
        """Moves to `private/` the secrets that an earlier start has recorded openly."""
        for path in self._folder.provenance.glob("*.json"):
            with contextlib.suppress(OSError, cattrs.BaseValidationError):
                record = _record_in(path)
                if (args := tuple(masked(record.args))) != record.args:
                    self._keep_secrets(record.args)
                    replace_json(path, cattrs.unstructure(attrs.evolve(record, args=args)))
                for module, file in record.sources.items():
                    copy = self._folder.provenance / "sources" / file.copy
                    if copy.exists() and os.path.exists(file.path) and is_private(file.path):
                        self._copy(ModuleSource(module, file.path, copy.read_bytes()))

    def known_arguments(self) -> list[list[str]]:
        """Returns the run's stored argument lists with their secrets, the newest first."""
        folders = self._folder, *self._folder.relatives()
        found = (read_json(each.private / "arguments.json") or {} for each in folders)
        return [args for each in found for args in each.get("arguments", ())]

    def _keep_secrets(self, args: Sequence[str]) -> None:
        """Stores these arguments privately as the newest, if they have any secret."""
        known = self.known_arguments()
        if masked(args) != list(args) and known[:1] != [list(args)]:
            self._folder.private.mkdir(0o700, exist_ok=True)
            newest_first = [list(args), *(each for each in known if each != list(args))]
            replace_json(
                self._folder.private / "arguments.json", {"arguments": newest_first}, 0o600
            )

    def _copy(self, source: ModuleSource) -> SourceFile:
        """Stores a copy of a source file, which nobody can read who may not read the original."""
        name = f"{_digest(source.text)}-{Path(source.path).name[-50:]}"
        shared, private = self._folder.provenance / "sources" / name, self._folder.private / name
        try:
            mode = 0o600 | os.stat(source.path).st_mode & 0o044
        except OSError:  # The original is gone, but an earlier copy shows whether it was private.
            mode = 0o644 if shared.exists() else 0o600
        copy = private if mode == 0o600 else shared
        if not copy.exists() or copy.stat().st_size != len(source.text):
            copy.parent.mkdir(0o700, exist_ok=True)
            replace_bytes(copy, source.text, mode)
        if copy is private:
            shared.unlink(missing_ok=True)
        return SourceFile(source.path, name)

    def read(self, tag: str) -> GenerationRecord:
        """Returns the record with this tag. Raises `JobError` if it is missing or damaged."""
        try:
            return _record_in(self._find(f"{tag}.json"))
        except cattrs.BaseValidationError:
            raise JobError(f"{self._find(f'{tag}.json')} is damaged") from None

    def code(self, record: GenerationRecord, given: Sequence[str] = ()) -> Code:
        """Returns a record's code, which is imported from the copies under its original paths.

        The code gets the answers that it first had, and writes only to a scratch folder.

        `given` has the present arguments, whose secrets may be newer than the stored ones. Raises
        `JobError` if a source file or a secret is not here.
        """
        sources = {
            name: ModuleSource(name, f.path, self.text(f)) for name, f in record.sources.items()
        }
        args = unmasked(record.args, [given, *self.known_arguments()])
        check_unmasked(args, "start the run once on this machine, with that argument")
        records = FileRecords.continued_in(self._folder.path)
        files = FileRules(
            directory=records.directory,
            run_key=records.path.name,
            code_key=record.answers,
            is_continued=True,
            scratch=str(records.replay_scratch),
            is_past=True,
            fork=ForkRules.recorded_in(self._folder.recorded()),
        )
        return Code(
            record.job, record.name, args, sources, record.aliases, record.script, files=files
        )

    def text(self, file: SourceFile) -> bytes:
        """Returns a source file's recorded text, after checking it against its digest.

        A private copy stays on its machine. Elsewhere the original serves, if it has not changed.
        """
        folders = self._folder, *self._folder.relatives()
        homes = (home for each in folders for home in (each.provenance / "sources", each.private))
        copy = next((home / file.copy for home in homes if os.path.isfile(home / file.copy)), None)
        with contextlib.suppress(OSError):
            text = (copy or Path(file.path)).read_bytes()
            if file.copy.startswith(_digest(text)):
                return text
        if copy:
            raise JobError(f"{copy} has been changed, so it is not the code that ran")
        raise JobError(
            f"the record of the code that ran is missing: {file.copy}, a copy of {file.path}"
        )

    def is_secret(self, file: SourceFile) -> bool:
        """Whether a source file must not be shown, since only its owner could or can read it."""
        with contextlib.suppress(OSError):
            if is_private(file.path):
                return True
        folders = self._folder, *self._folder.relatives()
        return not any((each.provenance / "sources" / file.copy).is_file() for each in folders)

    def _find(self, name: str) -> Path:
        """Returns the path of a record, in this folder or in another host's."""
        for folder in (self._folder, *self._folder.relatives()):
            if (path := folder.provenance / name).is_file():
                return path
        raise JobError(
            f"the record of the code that ran is missing: {self._folder.provenance / name}"
        )


def _record_in(path: Path) -> GenerationRecord:
    plain = read_json(path)
    if plain and plain.get("is_script"):  # That is all that the first releases said of a script.
        plain["script"] = {}
    return cattrs.structure(plain, GenerationRecord)


def _digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:16]
