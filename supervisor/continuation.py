"""This module merges a start's command line with what the run that it continues remembers.

A scheduler restarts a run with its first command, although `tenure replace` may since have changed
the job file, the arguments or the policy. Such a start must go on with those changes. A command
with arguments that the run has never had is another experiment, and is refused unless the user adds
`--continue`.
"""

import os
from pathlib import Path
from typing import Any

import attrs

from tenure.actors.template.code import Code
from tenure.actors.template.script import Script
from tenure.files.records import FileRecords
from tenure.files.rules import FileRules, ForkRules
from tenure.job.conventions import Conventions
from tenure.job.errors import JobError
from tenure.job.summary import JobSummary
from tenure.supervisor.launch import Launch, parse_job
from tenure.supervisor.plan import override
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.masking import check_unmasked, masked, unmasked
from tenure.supervisor.records.provenance import Provenance
from tenure.supervisor.records.settings import (
    Settings,
    argument_difference,
    migrated,
    quoted,
    stored_record,
    values_in,
    values_of,
    with_values,
)

_SIZES = ("steps", "workers", "slots")


class Continuation:
    """One start's command, merged with the `run.json` of the run that it continues.

    In its methods, `declared` is the job as its file declares it, before any flag is applied.
    """

    def __init__(self, launch: Launch, folder: RunFolder, record: dict[str, Any] | None) -> None:
        """`record` is None for a new run. Raises `JobError` if the command is for another run."""
        self._launch, self._folder = launch, folder
        self._settings = Settings.recorded_in(record or {})
        _check_kind(launch, folder, record or {})
        given = launch.code.conventions
        conventions = given if record is None else Conventions.recorded_in(record)
        files = _file_rules(launch, folder, record)
        code = self._present_code()
        script = _script_of(code.script, launch, record or {})
        self.code = attrs.evolve(code, conventions=conventions, files=files, script=script)
        """The job and the arguments that the run goes on with."""

    def summary(self, declared: JobSummary) -> JobSummary:
        """Returns the declared job with the flags and the remembered changes applied."""
        return override(declared, with_values(self._launch.overrides, self._changed(declared)))

    def describe(self, declared: JobSummary) -> str:
        """Tells the user how the run differs from what the command alone would give, if it does."""
        given, started = self._launch.code, values_of(override(declared, self._launch.overrides))
        parts = [f"{n}={v}" for n, v in self._changed(declared).items() if v != started[n]]
        if self.code.script and self.code.script.starts_own_ranks:  # No flag has chosen those.
            parts = [part for part in parts if not part.startswith("ranks=")]
        if masked(self.code.args) != masked(given.args):
            parts.insert(0, f"the arguments {quoted(masked(self.code.args))}")
        if (self.code.path, self.code.name) != (given.path, given.name):
            parts.insert(0, f"the job {self.code.path}")
        if not parts or self._launch.rewind:
            return ""
        return (
            f"going on with {', '.join(parts)}, as the run last had; with --continue, what this "
            "command names would win"
        )

    def record(self, code: Code, declared: JobSummary, now: JobSummary) -> dict[str, Any]:
        """Returns the entries for `run.json` while this code runs with the values of `now`."""
        given, settings = self._launch.code, self._settings
        if not self._launch.rewind:  # A rewind runs recorded code, so it changes no setting.
            is_replaced = (code.path, code.name) != (given.path, given.name)
            path = os.path.relpath(code.path, os.path.dirname(given.path))
            settings = attrs.evolve(
                settings,
                started=_name_of(given),
                replacement=f"{path}:{code.name}" if is_replaced else "",
                flags=values_in(self._launch.overrides),
            )
            # The command's arguments and the present ones may differ, and the run has had both.
            settings = settings.following(given.args, values_of(declared), values_of(now))
            settings = settings.following(code.args, values_of(declared), values_of(now))
            self._settings = attrs.evolve(self._settings, arguments=settings.arguments)
        record = settings.to_record() | code.conventions.to_record()
        if not self._launch.rewind:  # A start does not remember these flags, but a fork does.
            flags = {name: self._launch.overrides.get(name) for name in _SIZES}
            record["sizes"] = {n: v for n, v in flags.items() if v and v == getattr(now, n)}
        if script := code.script:
            record["launcher"] = {"launcher": script.launcher, "variables": script.variables}
        return record

    def _changed(self, declared: JobSummary) -> dict[str, Any]:
        """Returns the remembered changes that stay in force for this start."""
        launch = self._launch
        if launch.rewind:
            return {n: v for n, v in self._settings.changed.items() if n.startswith("keep_")}
        flags = values_in(launch.overrides)
        return self._settings.still_changed(flags, values_of(declared), launch.continues)

    def _present_code(self) -> Code:
        """Returns the job and the arguments that the run last had, if the command is this run's."""
        launch, code, settings = self._launch, self._launch.code, self._settings
        if launch.rewind or launch.continues or not settings.arguments:
            return code
        if not settings.has_had(code.args):
            if launch.cluster.node:  # Another host's paths may differ, and only host 0's count.
                return code
            difference = argument_difference(settings.arguments[-1], masked(code.args))
            raise JobError(
                f"the run in {self._folder.path} has other arguments: {difference}. Give another "
                "--name or --run-dir for a new experiment, or add --continue to go on with this "
                "run under the new ones"
            )
        if settings.replacement and settings.started == _name_of(code):
            try:
                found = parse_job(settings.replacement, code.args, Path(code.path).parent)
            except JobError as error:
                cure = "add --continue to go on with the one that this command names"
                raise JobError(f"the run's job was replaced, and {error}; {cure}") from None
            script = code.script and code.script.of_another_file()
            code = attrs.evolve(code, path=found.path, name=found.name, script=script)
        if masked(code.args) == settings.arguments[-1]:
            return code
        known = code.args, *Provenance(self._folder).known_arguments()
        args = unmasked(settings.arguments[-1], known)
        check_unmasked(args, f"give the run's present arguments: {quoted(settings.arguments[-1])}")
        return attrs.evolve(code, args=args)


def record_for(launch: Launch, folder: RunFolder) -> dict[str, Any] | None:
    """Returns the `run.json` of the run that this start continues, or None for a new run."""
    if launch.rewind:
        return migrated(folder)
    return None if launch.fresh else stored_record(folder)


def _check_kind(launch: Launch, folder: RunFolder, record: dict[str, Any]) -> None:
    """Refuses to continue a script's run with a job file, or a job's run with a script."""
    was_script = "launcher" in record or "script" in record  # The latter is the first releases'.
    if "id" in record and was_script != bool(launch.code.script):
        command = "run" if was_script else "start"
        raise JobError(
            f"the run in {folder.path} was begun by `tenure {command}`. Give another --name or "
            "--run-dir, and add --from with one of its checkpoints to go on from its weights"
        )


def _script_of(given: Script | None, launch: Launch, record: dict[str, Any]) -> Script | None:
    """Returns how a script is launched: as the run last did it, unless the command names ranks."""
    if given is None or "ranks" in launch.overrides or "launcher" not in record:
        return given
    return attrs.evolve(given, **record["launcher"])


def _file_rules(launch: Launch, folder: RunFolder, record: dict[str, Any] | None) -> FileRules:
    """Returns the rules for a start, which reads the user's files afresh as it does the code."""
    given = launch.code.files
    if given.is_past:
        return given
    fork = ForkRules.recorded_in(record or {})
    rules = FileRules(directory=str(folder.path), scratch=given.scratch, fork=fork)
    if launch.fresh or not _has_trained(launch, folder, record):
        return rules
    run_key = FileRecords.continued_in(folder.path).path.name
    return attrs.evolve(rules, run_key=run_key, is_continued=True)


def _has_trained(launch: Launch, folder: RunFolder, record: dict[str, Any] | None) -> bool:
    """Whether the run's loop may have written files before this start."""
    if record is None:
        # A host may come back to a live run that has no checkpoint yet. If the others' record then
        # shows the run to be new, the job is imported again.
        return launch.cluster.nodes > 1 and FileRecords.current(folder.path) is not None
    # Hosts also exchange the record of a run that is only about to begin.
    has_set_up = Conventions.recorded_in(record).training_seed is not None
    has_gone_back = "rewinds" in record or "fork" in record
    return has_set_up or has_gone_back or bool(folder.reachable_checkpoints())


def _name_of(code: Code) -> str:
    return f"{os.path.basename(code.path)}:{code.name}"
