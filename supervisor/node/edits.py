"""This module finds what the user has edited since some code ran."""

import contextlib
import os
from pathlib import Path

from tenure.actors.template.code import Code
from tenure.files.records import FileRecords
from tenure.files.setting_up import checksum_of
from tenure.files.written import Trait, WrittenPaths
from tenure.job.errors import JobError
from tenure.supervisor.records.arguments import describe_changes
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.history import History
from tenure.supervisor.records.masking import masked
from tenure.supervisor.records.provenance import Provenance
from tenure.supervisor.records.script_options import ScriptOptions, read_options


def is_edited(folder: RunFolder, generation_id: str | None, code: Code) -> bool:
    """Says whether this code differs from a recorded generation, or else from the run's last.

    Without a record it counts as the same. So does a run that has only been moved.
    """
    provenance, stretches = Provenance(folder), History.read(folder).stretches
    try:
        record = provenance.read(generation_id or (stretches[-1].code if stretches else ""))
        old = provenance.code(record, code.args)
    except JobError:
        return False
    if old.path != code.path:
        return old.args != code.args or old.main_source().text != code.main_source().text
    return bool(code_changes(old, code) or file_changes(old, record.files))


def code_changes(old: Code, new: Code) -> list[str]:
    """Lists for the user the files and the arguments that differ."""
    new_texts = {source.path: source.text for source in new.sources.values()}
    changes = []
    if (old.path, old.name) != (new.path, new.name):
        changes.append(f"job: {new.path}:{new.name}")
    for source in old.sources.values():
        path = Path(source.path)
        # A module that `train` imports has not been imported by the new code yet.
        text = new_texts.get(source.path) or (path.read_bytes() if path.is_file() else None)
        if text != source.text:
            changes.append(f"edited {os.path.relpath(path, os.path.dirname(new.path))}")
    if old.args != new.args:
        unseen = "a secret, or the form of the arguments, has changed"
        changes = [*(describe_changes(masked(old.args), masked(new.args)) or [unseen]), *changes]
    return changes


def present_options(code: Code, path: str) -> ScriptOptions:
    """Reads which options the file at `path` takes now, with the modules that `code` has used."""
    modules = sorted({source.path for source in code.sources.values()} - {code.path, path})
    texts = []
    for each in (path, *modules):
        with contextlib.suppress(OSError):
            texts.append(Path(each).read_bytes())
    return read_options(texts)


def file_changes(old: Code, checksums: dict[str, str]) -> list[str]:
    """Lists the other files that the old code read while it set up, and that have been edited."""
    written, home = WrittenPaths(FileRecords.of(old.files)), os.path.dirname(old.path)
    return [
        f"edited {os.path.relpath(path, home)}"
        for path, checksum in checksums.items()
        if checksum_of(path) != checksum and not written.has(Trait.OWN, path)
    ]
