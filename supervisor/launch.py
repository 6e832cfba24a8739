"""What `tenure start` was asked for."""

from pathlib import Path

import attrs

from ..actors.errors import JobError
from ..actors.template.code import Code
from .cluster import Cluster
from .records.folder import RunFolder
from .records.journal import Journal


@attrs.frozen(kw_only=True)
class Launch:
    code: Code
    directory: Path
    overrides: dict[str, int] = attrs.Factory(dict)
    """Values from the command line for the job's `ranks`, `workers`, `microbatch` and so on."""
    hold: bool = False
    fresh: bool = False
    source: Path | None = None
    source_step: int | None = None
    advance_scheduler: bool = False
    cluster: Cluster = attrs.Factory(Cluster)
    audit: str = ""
    kill_after: tuple[int, ...] = ()


def start_afresh(launch: Launch, folder: RunFolder, journal: Journal) -> Launch:
    """Sets the earlier run aside. The `--from` file may move with it."""
    if aside := folder.set_aside():
        journal.console.say(f"the earlier run is now in {aside}")
        if launch.source and not launch.source.exists():
            launch = attrs.evolve(launch, source=aside / launch.source.relative_to(folder.path))
    journal.release()
    return launch


def parse_job(target: str, args: tuple[str, ...], base: Path | None = None) -> Code:
    """Reads `FILE[:NAME]`."""
    base = base or Path.cwd()
    file, name = target, "job"
    if not (base / target).exists() and target.rpartition(":")[2].isidentifier() and ":" in target:
        file, _, name = target.rpartition(":")
    path = base / file
    if not path.is_file():
        raise JobError(f"{file} is a folder" if path.is_dir() else f"there is no job file {file}")
    return Code(str(path.resolve()), name, args)
