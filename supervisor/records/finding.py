"""This module finds the run that a command or `tenure.connect` is meant for.

A run's name is its folder's name, and `--name NAME` on a start stands for `runs/NAME`. Each live
run also has a link in a registry folder of its user's, so it can be found from any directory.

A run is *ours* if it lies under `./runs`, or was started from the working directory. Where no run
is named, ours come first, and a command that changes a run considers no other.
"""

import contextlib
import difflib
import os
import shlex
from collections.abc import Iterable
from pathlib import Path

from tenure.job.errors import JobError
from tenure.supervisor.records.folder import DEFAULT_PARENT, HOST_FOLDER, RunFolder, registry_folder

_MOST_NAME_BYTES = 255
_MOST_LISTED = 12


def folder_named(name: str) -> Path:
    """Returns the folder that a new run of this name gets. Raises `JobError` for an unfit name."""
    if not name.strip():
        raise JobError("a run's name cannot be empty")
    if "/" in name or name in (".", ".."):
        raise JobError(f"{name!r} is a path, not a run's name; give a folder with --run-dir")
    if name[0] in ".-" or name != name.strip() or not name.isprintable():
        raise JobError(
            f"{name!r} cannot be a run's name, which must be printable, and cannot begin with a "
            "dot or a dash, or begin or end with a space"
        )
    if HOST_FOLDER.fullmatch(name):
        raise JobError(f"{name} is reserved for the folder of one host of a run; take another name")
    if len(name.encode()) > _MOST_NAME_BYTES:
        raise JobError(f"a run's name can have at most {_MOST_NAME_BYTES} bytes")
    return DEFAULT_PARENT / name


def words_for(folder: RunFolder) -> str:
    """Returns what to type after a command such as `tenure stop`, from here, to reach this run."""
    if (DEFAULT_PARENT / folder.name).resolve() in (folder.path, folder.path.parent):
        return shlex.quote(folder.name)
    return f"--run-dir {shlex.quote(str(folder.path))}"


def known_runs() -> list[RunFolder]:
    """Returns this user's live runs on this machine, and every run under `./runs`."""
    paths = {run.path for run in (*_live_runs(), *_local_runs())}
    return [RunFolder(path) for path in sorted(paths)]


def known_names() -> list[str]:
    """Returns the names of those runs."""
    return sorted({run.name for run in known_runs()})


def find_run(where: str | os.PathLike[str] | None, *, only_ours: bool = False) -> RunFolder:
    """Returns the run in the folder `where`. A string that is no run's folder may be a run's name.

    With None, it is our one live run; or else the last under `./runs`; or else, unless `only_ours`,
    the one live run of another directory. Raises `JobError` if there is no run, or if several live
    ones are equally likely.
    """
    if where is None:
        return _likeliest(only_ours)
    if isinstance(where, str) and where and _run_in(where) is None:
        return find_named(where)
    if (found := _run_in(where)) is None:
        raise JobError(f"there is no run in {where}")
    return found


def find_named(name_or_path: str) -> RunFolder:
    """Returns the run that a command's argument stands for, which is its name or its folder."""
    if "/" in name_or_path or name_or_path in (".", ".."):
        return find_run(Path(name_or_path))
    beside = _run_in(name_or_path) if name_or_path else None
    if beside is None:
        return find_by_name(name_or_path)
    named = _run_in(DEFAULT_PARENT / name_or_path)
    if named and named.path != beside.path:
        raise JobError(
            f"two runs are named {name_or_path}; write ./{name_or_path} or "
            f"{DEFAULT_PARENT / name_or_path}"
        )
    return beside


def find_by_name(name: str) -> RunFolder:
    """Returns the run in `./runs/NAME`, or else the live run of that name."""
    if found := _run_in(folder_named(name)):
        return found
    live = _ours_first(run for run in _live_runs() if run.name == name)
    if len(live) > 1:
        listing = "".join(f"\n  {run.path}" for run in live)
        raise JobError(f"several live runs are named {name}; choose one with --run-dir:{listing}")
    if live:
        return live[0]
    names = known_names()
    if nearest := difflib.get_close_matches(name, names, n=1):
        advice = f"did you mean {nearest[0]}?"
    elif len(names) > _MOST_LISTED:
        advice = "`tenure list` shows the names"
    elif names:
        advice = f"the runs are {', '.join(names)}"
    else:
        advice = "none is live, and there is none under ./runs"
    raise JobError(f"there is no run named {name}; {advice}")


def _likeliest(only_ours: bool) -> RunFolder:
    live = _live_runs()
    candidates = [run for run in live if _is_ours(run)]
    if not candidates:
        if ended := [run for run in _local_runs() if run.status.exists()]:
            return max(ended, key=lambda run: run.status.stat().st_mtime)
        if not live:
            raise JobError(
                "no run is live, and there is none under ./runs; go to the directory that you "
                "started it from, or give its folder with --run-dir"
            )
        if only_ours:
            raise JobError(
                "no run was started from this directory; to act on one from elsewhere, name it "
                f"with --name:{_listing(live)}"
            )
        candidates = [run for run in live if run.path.is_relative_to(Path.cwd())] or live
    if len(candidates) > 1:
        raise JobError(f"several runs are live; choose one with --name:{_listing(candidates)}")
    return candidates[0]


def _listing(runs: list[RunFolder]) -> str:
    width = max(len(run.name) for run in runs)
    return "".join(f"\n  {run.name:{width}}  {run.path}" for run in runs)


def _live_runs() -> list[RunFolder]:
    registry = registry_folder()
    paths = {link.resolve() for link in registry.iterdir()} if registry else set()
    # A run under ./runs may have another registry, since a scheduler gives each job its own TMPDIR.
    ours = []
    for run in _local_runs():
        with contextlib.suppress(JobError):  # It belongs to another user.
            ours += [run.path] if run.is_live() else []
    live = {path for path in paths if RunFolder(path).is_live()}
    return [RunFolder(path) for path in sorted(live.union(ours))]


def _local_runs() -> list[RunFolder]:
    locks = (*DEFAULT_PARENT.glob("*/lock"), *DEFAULT_PARENT.glob("*/node-*/lock"))
    return [RunFolder(lock.parent) for lock in locks]


def _ours_first(live: Iterable[RunFolder]) -> list[RunFolder]:
    """Returns those of the live runs that are ours, or all of them if none is."""
    runs = list(live)
    return [run for run in runs if _is_ours(run)] or runs


def _is_ours(live: RunFolder) -> bool:
    """Whether a live run is under `./runs`, was started from here, or has us inside its folder."""
    here = Path.cwd()
    named = (DEFAULT_PARENT / live.name).resolve()
    if live.path.is_relative_to(named) or here.is_relative_to(live.path):
        return True
    try:
        supervisor = int((live.path / "lock").read_text())
        return here.samefile(f"/proc/{supervisor}/cwd")
    except (OSError, ValueError):
        return False


def _run_in(directory: str | os.PathLike[str]) -> RunFolder | None:
    """On a shared disk the followers' folders lie inside the leader's. This host's is preferred."""
    top = RunFolder(Path(directory))
    used = [
        folder
        for folder in (top, *top.host_folders())
        if any(path.exists() for path in (folder.path / "lock", folder.reports, folder.status))
    ]
    if len(used) > 1:
        return next((folder for folder in used if folder.is_live()), used[0])
    return used[0] if used else None
