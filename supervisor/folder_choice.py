"""This module chooses the run folder for a start that has no `--run-dir`.

The job's arguments tell experiments apart. The first experiment gets the *usual* folder, which is
named after the job. One with other arguments gets a folder beside it, with a hash of the arguments
in its name. So the same command always continues its own run, and a sweep needs no bookkeeping.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil

from tenure.actors.runtime.descriptors import Descriptor
from tenure.supervisor.policy.commands import ENDED
from tenure.supervisor.records.folder import RunFolder, read_json, write_json
from tenure.supervisor.records.masking import masked
from tenure.supervisor.records.settings import Settings, argument_difference, stored_record

_RESERVATION = ".reserved.json"
_HASH_DIGITS = 6


def choose_folder(
    usual: Path, args: Sequence[str], is_sure: bool, say: Callable[[str], None]
) -> Path:
    """Returns the folder whose run has had these arguments, or else a free one.

    A user who gives `--fresh` or `--continue` `is_sure`, and then gets the usual folder even if a
    run with other arguments is in it.
    """
    arguments = masked(args)
    with _taking_turns(usual):
        variants = sorted(p for p in usual.parent.iterdir() if _is_variant(p.name, usual.name))
        had = {path: _arguments_of(RunFolder(path)) for path in (usual, *variants)}
        chosen = next((path for path in had if arguments in had[path]), None)
        if chosen is None:
            chosen = _variant(usual, arguments) if had[usual] and not is_sure else usual
        if chosen == usual and not had[usual]:
            _reserve(usual, arguments)
    if chosen != usual and had[usual] and not had.get(chosen):
        difference = argument_difference(had[usual][-1], arguments)
        say(
            f"the run in {usual} has other arguments ({difference}), so "
            f"this is a new one, in {chosen}"
        )
    return chosen


@contextlib.contextmanager
def _taking_turns(usual: Path) -> Iterator[None]:
    """Keeps the starts of a sweep from choosing at the same time, if the file system has locks."""
    with RunFolder(usual).writing():
        usual.parent.mkdir(parents=True, exist_ok=True)
        parent = Descriptor(os.open(usual.parent, os.O_RDONLY))
    with contextlib.closing(parent):
        with contextlib.suppress(OSError):
            fcntl.flock(parent, fcntl.LOCK_EX)
        yield


def _reserve(usual: Path, arguments: list[str]) -> None:
    """Marks the usual folder as taken, since it will be a while before the run has a record."""
    with RunFolder(usual).writing():
        usual.mkdir(exist_ok=True)
    reservation = {"arguments": arguments, "host": socket.gethostname(), "pid": os.getpid()}
    write_json(usual / _RESERVATION, reservation)


def _variant(usual: Path, arguments: list[str]) -> Path:
    digest = hashlib.sha256(json.dumps(arguments).encode()).hexdigest()
    return usual.with_name(f"{usual.name}-{digest[:_HASH_DIGITS]}")


def _is_variant(name: str, usual: str) -> bool:
    stem, _, suffix = name.rpartition("-")
    return stem == usual and len(suffix) == _HASH_DIGITS and set(suffix) <= set("0123456789abcdef")


def _arguments_of(folder: RunFolder) -> list[list[str]]:
    """Returns all the arguments that the folder's run has had. The list is empty for a free folder.

    A start that has ended without storing anything leaves its folder free.
    """
    if (record := stored_record(folder)) is not None:
        return Settings.recorded_in(record).arguments
    if folder.is_live() and (arguments := Settings.recorded_in(folder.recorded()).arguments):
        return arguments
    reservation = read_json(folder.path / _RESERVATION) or {}
    if reservation.get("host") == socket.gethostname():
        is_held = psutil.pid_exists(reservation["pid"]) or folder.is_live()
    else:
        is_held = bool(reservation) and (read_json(folder.status) or {}).get("state") not in ENDED
    return [reservation["arguments"]] if is_held else []
