"""This module finds how runs differ in their arguments, their settings and their code.

It goes by each run's latest recorded code, and so needs none of the files that the runs began with.
Arguments are recorded with their secrets masked, and the text of a private file is never given out.
"""

import contextlib
import difflib
import os
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from tenure.job.errors import JobError
from tenure.job.skips import name_spans
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.history import History
from tenure.supervisor.records.masking import Masker, masked
from tenure.supervisor.records.provenance import GenerationRecord, Provenance, SourceFile


@attrs.frozen
class FileDifference:
    """One file in which a run differs from the first of those that are compared."""

    file: str
    run: str
    diff: list[str] | None
    """The lines of a unified diff. It is None if the file's text is not to be had, or shown."""
    note: str = ""
    """Why there is no diff."""


class RecordedCode:
    """What one run has recorded of its latest code. It is empty if the run has taken no step."""

    def __init__(self, folder: RunFolder, label: str) -> None:
        self.label = label
        self._provenance = Provenance(folder)
        self._history = History.read(folder)
        self.record: GenerationRecord | None = None
        with contextlib.suppress(JobError):
            if self._history.stretches:
                self.record = self._provenance.read(self._history.stretches[-1].code)
        self.args = masked(self.record.args) if self.record else []

    def settings(self) -> dict[str, Any]:
        """Returns all else that may change the numbers, by the names that the user knows."""
        if (record := self.record) is None:
            return {}
        last, skips = self._history.stretches[-1], self._history.skips
        found = {name: value for name, value in record.settings.items() if name != "policy"}
        found |= {"ranks": last.ranks, "microbatch": last.microbatch}
        found |= {f"policy {key}": value for key, value in record.settings["policy"].items()}
        found["skipped steps"] = name_spans(skips.asked) if skips and skips.asked else None
        found |= {"program": os.path.basename(record.job), "device": record.device}
        found |= {"git commit": record.git_commit and record.git_commit[:10]}
        found |= {"python": record.python}
        return found | {f"package {name}": version for name, version in record.packages.items()}

    def sources(self) -> dict[str, SourceFile]:
        """Returns the source files by their paths from the program, whose own key is empty."""
        if (record := self.record) is None:
            return {}
        files = record.sources.values()
        return {"" if each.path == record.job else self.short(each.path): each for each in files}

    def other_files(self) -> dict[str, str]:
        """Returns the checksum of each other file that was read before the first step."""
        files = self.record.files if self.record else {}
        return {self.short(path): checksum for path, checksum in files.items()}

    def short(self, path: str) -> str:
        return os.path.relpath(path, os.path.dirname(self.record.job if self.record else path))

    def lines(self, file: SourceFile) -> list[str] | None:
        """Returns a source file's lines with the secrets masked, or None for a private file."""
        if self._provenance.is_secret(file):
            return None
        masker = Masker()
        for args in self._provenance.known_arguments():
            masker.add_arguments(args)
        text: str = masker.mask(self._provenance.text(file).decode(errors="replace"))
        return text.splitlines()


def setting_differences(runs: Sequence[RecordedCode]) -> dict[str, list[Any]]:
    """Returns each setting on which the runs with a record disagree, with every run's value."""
    each = [run.settings() for run in runs]
    known = [settings for settings in each if settings]
    return {
        name: [settings.get(name) for settings in each]
        for name in dict.fromkeys(name for settings in known for name in settings)
        if any(settings.get(name) != known[0].get(name) for settings in known)
    }


def file_differences(first: RecordedCode, other: RecordedCode) -> Iterable[FileDifference]:
    """Yields each file that differs between two runs."""
    if not (first.record and other.record):
        return
    ours, theirs = first.sources(), other.sources()
    for key in sorted(ours.keys() | theirs.keys()):
        old, new = ours.get(key), theirs.get(key)
        name = key or other.short(other.record.job)
        if old and new and _digest_of(old) == _digest_of(new):
            continue
        if not (old and new):
            yield FileDifference(
                name, other.label, None, f"only {first.label if old else other.label} imported it"
            )
            continue
        try:
            before, after = first.lines(old), other.lines(new)
        except JobError as error:
            yield FileDifference(name, other.label, None, str(error))
            continue
        if before is None or after is None:
            note = "only its owner may read it, so its lines are not shown"
            yield FileDifference(name, other.label, None, note)
        else:
            diff = list(difflib.unified_diff(before, after, n=1, lineterm=""))[2:]  # No headings.
            yield FileDifference(name, other.label, list(map(_without_secrets, diff)))
    read, read_too = first.other_files(), other.other_files()
    for name in sorted(read.keys() & read_too.keys()):
        if read[name] != read_too[name]:
            yield FileDifference(name, other.label, None, "the two read it with other contents")


def _digest_of(file: SourceFile) -> str:
    return file.copy.partition("-")[0]


def _without_secrets(line: str) -> str:
    """Masks whatever would count as a secret in an argument, as in `token = "..."`."""
    masker = Masker()
    masker.add_arguments([line])
    shown: str = masker.mask(line)
    return shown
