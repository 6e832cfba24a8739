"""This module shows what a replacement would change, as a diff of the job's source files.

The old side is the run's record of the code that is running, and the new side is the disk.
"""

import difflib
import os
from pathlib import Path

from rich.text import Text

from tenure.job.errors import JobError
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.provenance import Provenance
from tenure.tui.text import ACCENT, BAD, FAINT, GOOD, plain

_MOST_LINES = 400
_STYLES = {"+": GOOD, "-": BAD, "@": FAINT}


def changes(folder: Path, tag: str) -> Text:
    """Returns the coloured diff against the generation with this tag, in the run `folder`."""
    provenance = Provenance(RunFolder(folder))
    try:
        code = provenance.code(provenance.read(tag))
    except JobError as error:
        return plain(f"The changes are not known: {error}", FAINT)
    lines = []
    for source in code.sources.values():
        on_disk = Path(source.path).read_bytes() if os.path.isfile(source.path) else b""
        diff = difflib.unified_diff(_lines(source.text), _lines(on_disk), n=1, lineterm="")
        if hunks := list(diff)[2:]:  # The first two lines would name the files.
            name = os.path.relpath(source.path, os.path.dirname(code.path))
            lines.append(plain(name, f"bold {ACCENT}"))
            lines += (plain(each, _STYLES.get(each[:1], "")) for each in hunks)
    return Text("\n").join(lines[:_MOST_LINES] or [plain("No source file has changed.", FAINT)])


def _lines(source: bytes) -> list[str]:
    return source.decode("utf-8-sig", "replace").splitlines()
