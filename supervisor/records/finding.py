"""How a command finds the run that it is meant for."""

import os
from pathlib import Path

from tenure.job.errors import JobError
from tenure.supervisor.records.folder import DEFAULT_PARENT, RunFolder, registry_folder


def known_runs() -> list[RunFolder]:
    """This user's live runs, and every run under `./runs`."""
    registry = registry_folder()
    paths = {link.resolve() for link in registry.iterdir()} if registry else set()
    live = {path for path in paths if RunFolder(path).is_live()}
    locks = (*DEFAULT_PARENT.glob("*/lock"), *DEFAULT_PARENT.glob("*/node-*/lock"))
    local = {lock.parent.resolve() for lock in locks}
    return [RunFolder(path) for path in sorted(live | local)]


def find_run(directory: str | os.PathLike[str] | None) -> RunFolder:
    """The run in `directory`; or else the one live run; or else the last one under `./runs`."""
    if directory is not None:
        top = RunFolder(Path(directory))
        used = [
            folder
            for folder in (top, *top.host_folders())
            if any(path.exists() for path in (folder.path / "lock", folder.reports, folder.status))
        ]
        if not used:
            raise JobError(f"there is no run in {directory}")
        return next((folder for folder in used if len(used) == 1 or folder.is_live()), used[0])
    runs = known_runs()
    live = [run for run in runs if run.is_live()]
    live = [run for run in live if run.path.is_relative_to(Path.cwd())] or live
    if len(live) > 1:
        listing = "".join(f"\n  {run.path}" for run in live)
        raise JobError(f"several runs are live; choose one with --run-dir:{listing}")
    ended = sorted((r for r in runs if r.status.exists()), key=lambda r: -r.status.stat().st_mtime)
    if not live and not ended:
        raise JobError("no run is live, and there is none under ./runs; name one with --run-dir")
    return (live or ended)[0]
