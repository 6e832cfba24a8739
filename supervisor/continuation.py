"""What a start takes over from the run that it continues, and which run that is.

Other arguments mean another experiment. It gets a folder of its own, and continues the first only
if the user says so.
"""

import contextlib
import difflib
import fcntl
import hashlib
import json
import os
import shlex
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs
import psutil

from tenure.actors.runtime.descriptors import Descriptor
from tenure.actors.template.code import Code
from tenure.job.conventions import Conventions
from tenure.job.errors import JobError
from tenure.job.summary import JobSummary
from tenure.supervisor.launch import Launch, parse_job
from tenure.supervisor.plan import override
from tenure.supervisor.policy.commands import ENDED
from tenure.supervisor.records.folder import RunFolder, read_json, write_json
from tenure.supervisor.records.masking import check_unmasked, masked, unmasked
from tenure.supervisor.records.provenance import Provenance
from tenure.supervisor.records.settings import (
    Settings,
    migrated,
    stored_record,
    values_in,
    values_of,
    with_values,
)

_RESERVATION = ".reserved.json"


class Continuation:
    """One start's command, merged with the `run.json` of the run that it continues."""

    def __init__(self, launch: Launch, folder: RunFolder, record: dict[str, Any] | None) -> None:
        """`record` is None for a new run. Raises `JobError` if the command is for another run."""
        self._launch, self._folder = launch, folder
        self._settings = Settings.recorded_in(record or {})
        conventions = Conventions(edition=1 if launch.code.script else 2)
        conventions = conventions if record is None else Conventions.recorded_in(record)
        self.code = attrs.evolve(self._present_code(), conventions=conventions)
        """The job and the arguments that the run goes on with."""

    def outline(self, declared: JobSummary) -> JobSummary:
        """The job's values, with the flags and what the run remembers in their place."""
        return override(declared, with_values(self._launch.overrides, self._changed(declared)))

    def describe(self, declared: JobSummary) -> str:
        """How the run differs from what the command alone would give; empty if it does not."""
        given, started = self._launch.code, values_of(override(declared, self._launch.overrides))
        parts = [f"{n}={v}" for n, v in self._changed(declared).items() if v != started[n]]
        if masked(self.code.args) != masked(given.args):
            parts.insert(0, f"the arguments {_shown(masked(self.code.args))}")
        if (self.code.path, self.code.name) != (given.path, given.name):
            parts.insert(0, f"the job {self.code.path}")
        if not parts or self._launch.rewind:
            return ""
        return (
            f"going on with {', '.join(parts)}, as the run last had; with --continue, what this "
            "command names would win"
        )

    def record(self, code: Code, declared: JobSummary, now: JobSummary) -> dict[str, Any]:
        """What `run.json` is to hold while this code is the run's."""
        given, settings = self._launch.code, self._settings
        if not self._launch.rewind:  # That runs recorded code, and is no command of the user's.
            is_replaced = (code.path, code.name) != (given.path, given.name)
            path = os.path.relpath(code.path, os.path.dirname(given.path))
            settings = attrs.evolve(
                settings,
                started=_name_of(given),
                replacement=f"{path}:{code.name}" if is_replaced else "",
                flags=values_in(self._launch.overrides),
            )
            settings = settings.following(given.args, values_of(declared), values_of(now))
            settings = settings.following(code.args, values_of(declared), values_of(now))
            self._settings = attrs.evolve(self._settings, arguments=settings.arguments)
        return settings.to_record() | code.conventions.to_record()

    def _changed(self, declared: JobSummary) -> dict[str, Any]:
        launch = self._launch
        if launch.rewind:
            return {n: v for n, v in self._settings.changed.items() if n.startswith("keep_")}
        flags = values_in(launch.overrides)
        return self._settings.still_changed(flags, values_of(declared), launch.continues)

    def _present_code(self) -> Code:
        launch, code, settings = self._launch, self._launch.code, self._settings
        if launch.rewind or launch.continues or not settings.arguments:
            return code
        if not settings.has_had(code.args):
            if launch.cluster.node:  # A host may have paths of its own. Host 0 speaks for the run.
                return code
            raise JobError(
                f"the run in {self._folder.path} has other arguments: "
                f"{difference(settings.arguments[-1], masked(code.args))}. Name another --run-dir "
                "for a new experiment, or add --continue to go on with this run under the new ones"
            )
        if settings.replacement and settings.started == _name_of(code):
            try:
                found = parse_job(settings.replacement, code.args, Path(code.path).parent)
            except JobError as error:
                cure = "add --continue to go on with the one that this command names"
                raise JobError(f"the run's job was replaced, and {error}; {cure}") from None
            code = attrs.evolve(code, path=found.path, name=found.name)
        if masked(code.args) == settings.arguments[-1]:
            return code
        known = code.args, *Provenance(self._folder).known_arguments()
        args = unmasked(settings.arguments[-1], known)
        check_unmasked(args, f"give the run's present arguments: {_shown(settings.arguments[-1])}")
        return attrs.evolve(code, args=args)


def record_for(launch: Launch, folder: RunFolder) -> dict[str, Any] | None:
    """The `run.json` of the run that this start continues; None if it begins a new one."""
    if launch.rewind:
        return migrated(folder)
    return None if launch.fresh else stored_record(folder)


def _name_of(code: Code) -> str:
    return f"{os.path.basename(code.path)}:{code.name}"


def _shown(args: Sequence[str]) -> str:
    return f"`{shlex.join(args)}`" if args else "none"


def difference(was: list[str], now: list[str]) -> str:
    """Only what differs, each time with the option that it belongs to."""
    parts = []
    for kind, *ends in difflib.SequenceMatcher(None, was, now, autojunk=False).get_opcodes():
        old, new = was[ends[0] : ends[1]], now[ends[2] : ends[3]]
        option = was[max(ends[0] - 1, 0) : ends[0]]
        if not (option and option[0].startswith("-")) or "".join(old + new).startswith("--"):
            option = []
        if kind != "equal":
            parts.append(f"{_shown(option + old)} there and {_shown(option + new)} here")
    return ", ".join(parts)


def choose_folder(
    usual: Path, args: Sequence[str], is_sure: bool, say: Callable[[str], None]
) -> Path:
    """For a start with no `--run-dir`: the folder that has had these arguments, or else a free one.

    With `--fresh` or `--continue` the user `is_sure`, and the usual folder need not be free.
    """
    shown = masked(args)
    own = usual.with_name(
        f"{usual.name}-{hashlib.sha256(json.dumps(shown).encode()).hexdigest()[:6]}"
    )
    with RunFolder(usual).writing():
        usual.parent.mkdir(parents=True, exist_ok=True)
        parent = Descriptor(os.open(usual.parent, os.O_RDONLY))
    with contextlib.closing(parent):
        with contextlib.suppress(OSError):  # A sweep's starts take turns, where there are locks.
            fcntl.flock(parent, fcntl.LOCK_EX)
        others = sorted(p for p in usual.parent.iterdir() if _is_variant(p.name, usual.name))
        had = {path: _arguments_of(RunFolder(path)) for path in (usual, *others)}
        chosen = next((path for path, each in had.items() if shown in each), None)
        chosen = chosen or (own if had[usual] and not is_sure else usual)
        if chosen == usual and not had[usual]:
            with RunFolder(usual).writing():
                usual.mkdir(exist_ok=True)
            reservation = {"arguments": shown, "host": socket.gethostname(), "pid": os.getpid()}
            write_json(usual / _RESERVATION, reservation)
    if chosen != usual and had[usual] and not had.get(chosen):
        say(
            f"the run in {usual} has other arguments ({difference(had[usual][-1], shown)}), so "
            f"this is a new one, in {chosen}"
        )
    return chosen


def _is_variant(name: str, usual: str) -> bool:
    stem, _, suffix = name.rpartition("-")
    return stem == usual and len(suffix) == 6 and set(suffix) <= set("0123456789abcdef")


def _arguments_of(folder: RunFolder) -> list[list[str]]:
    """Those of the run that has the folder. A start that has ended with nothing stored has not."""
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
