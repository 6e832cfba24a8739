"""What a replacement would change: the files on disk, against the record of the running code."""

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
    provenance, lines = Provenance(RunFolder(folder)), []
    try:
        code = provenance.code(provenance.read(tag))
    except JobError as error:
        return plain(f"The changes are not known: {error}", FAINT)
    for source in code.sources.values():
        now = Path(source.path).read_bytes() if os.path.isfile(source.path) else b""
        was, new = (text.decode("utf-8-sig", "replace").splitlines() for text in (source.text, now))
        if diff := list(difflib.unified_diff(was, new, n=1, lineterm=""))[2:]:
            lines.append(
                plain(os.path.relpath(source.path, os.path.dirname(code.path)), f"bold {ACCENT}")
            )
            lines += (plain(each, _STYLES.get(each[:1], "")) for each in diff)
    return Text("\n").join(lines[:_MOST_LINES] or [plain("No source file has changed.", FAINT)])
