"""This module finds the run that a command or `tenure.connect` is meant for.

Each live run has a link in a registry folder of its user's, so it can be found from any directory.
"""

import os
from pathlib import Path

from tenure.job.errors import JobError
from tenure.supervisor.records.folder import DEFAULT_PARENT, RunFolder, registry_folder


def known_runs() -> list[RunFolder]:
    """Returns this user's live runs on this machine, and every run under `./runs`."""
    registry = registry_folder()
    paths = {link.resolve() for link in registry.iterdir()} if registry else set()
    live = {path for path in paths if RunFolder(path).is_live()}
    locks = (*DEFAULT_PARENT.glob("*/lock"), *DEFAULT_PARENT.glob("*/node-*/lock"))
    local = {lock.parent.resolve() for lock in locks}
    return [RunFolder(path) for path in sorted(live | local)]


def find_run(directory: str | os.PathLike[str] | None) -> RunFolder:
    """Returns the run in `directory`; or else the one live run; or else the last in `./runs`.

    Live runs under the working directory come before the others. Raises `JobError` if there is no
    run, or if several live ones are equally likely.
    """
    if directory is not None:
        return _run_in(directory)
    runs = known_runs()
    live = [run for run in runs if run.is_live()]
    live = [run for run in live if run.path.is_relative_to(Path.cwd())] or live
    if len(live) > 1:
        listing = "".join(f"\n  {run.path}" for run in live)
        raise JobError(f"several runs are live; choose one with --run-dir:{listing}")
    if live:
        return live[0]
    ended = [run for run in runs if run.status.exists()]
    if not ended:
        raise JobError("no run is live, and there is none under ./runs; name one with --run-dir")
    return max(ended, key=lambda run: run.status.stat().st_mtime)


def _run_in(directory: str | os.PathLike[str]) -> RunFolder:
    """On a shared disk the followers' folders lie inside the leader's. This host's is preferred."""
    top = RunFolder(Path(directory))
    used = [
        folder
        for folder in (top, *top.host_folders())
        if any(path.exists() for path in (folder.path / "lock", folder.reports, folder.status))
    ]
    if not used:
        raise JobError(f"there is no run in {directory}")
    if len(used) == 1:
        return used[0]
    return next((folder for folder in used if folder.is_live()), used[0])
