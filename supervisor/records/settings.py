"""This module keeps what a run remembers of its commands, under `settings` in `run.json`.

A scheduler starts a run again with its first command, whatever `tenure replace` has changed since.
That command must therefore stand for the run as it is now. A setting that was changed stays in
force until a flag or an edit of the job file names a new value for it.
"""

import contextlib
import difflib
import json
import shlex
from collections.abc import Sequence
from typing import Any

import attrs
import cattrs

from tenure.job.conventions import Conventions
from tenure.job.declaration import Policy
from tenure.job.errors import JobError
from tenure.job.summary import JobSummary
from tenure.state import migrations
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.history import History
from tenure.supervisor.records.masking import masked
from tenure.supervisor.records.provenance import Provenance

Values = dict[str, Any]
"""The settings that a run can change: `ranks`, `microbatch` and the policy's fields, by name."""

_SPLIT = ("ranks", "microbatch")


def values_in(overrides: dict[str, Any]) -> Values:
    """Returns the values that a start's flags set, in JSON's types so that they compare."""
    found = {name: overrides[name] for name in _SPLIT if name in overrides}
    values: Values = json.loads(json.dumps(found | overrides.get("policy", {})))
    return values


def values_of(summary: JobSummary) -> Values:
    """Returns all the values that a job has."""
    split = {name: getattr(summary, name) for name in _SPLIT}
    return values_in(split | {"policy": attrs.asdict(summary.policy)})


@attrs.frozen(kw_only=True)
class Settings:
    """The `settings` entry of `run.json`. Secrets in the arguments are masked."""

    arguments: list[list[str]] = attrs.Factory(list)
    """Every list of arguments that the run has had, with the present one last."""
    started: str = ""
    """The job that the last start named, as `FILE:NAME` without its folder."""
    replacement: str = ""
    """The job that has replaced that one, if any, by its path from that file's folder."""
    flags: Values = attrs.Factory(dict)
    """The values that the last start's command line set."""
    declared: Values = attrs.Factory(dict)
    """The values that the job file set."""
    changed: Values = attrs.Factory(dict)
    """The values that are in force although the last command would not give them."""

    @classmethod
    def recorded_in(cls, record: dict[str, Any]) -> "Settings":
        return cattrs.structure(record.get("settings", {}), cls)

    def to_record(self) -> dict[str, Any]:
        return {"settings": attrs.asdict(self)}

    def has_had(self, args: Sequence[str]) -> bool:
        """Says whether these arguments are this run's. Any are, if it has recorded none."""
        return not self.arguments or masked(args) in self.arguments

    def still_changed(self, flags: Values, declared: Values, insists: bool) -> Values:
        """Returns the changes that a start with these flags and this job file takes over.

        A flag that only repeats the last command does not undo a change, unless the user `insists`
        with `--continue`.
        """

        def is_named_anew(name: str) -> bool:
            if name in flags:
                is_repeated = name in self.flags and self.flags[name] == flags[name]
                return insists or not is_repeated
            return bool(self.declared.get(name, declared[name]) != declared[name])

        return {name: value for name, value in self.changed.items() if not is_named_anew(name)}

    def following(self, args: Sequence[str], declared: Values, now: Values) -> "Settings":
        """Returns the settings after a start or a replacement that has left `now` in force."""
        # A `keep_` flag counts as a change, so that it stays in force when a later start leaves it
        # out. Otherwise that slip would delete the checkpoints that the flag has kept. So does
        # `--ignore`, without which the run would be refused.
        lasting = ("keep_", "ignore")
        flags = {name: value for name, value in self.flags.items() if not name.startswith(lasting)}
        from_command = declared | flags
        changed = {name: value for name, value in now.items() if value != from_command[name]}
        for name in self.flags.keys() - flags.keys():
            if now[name] != self.flags[name]:
                changed[name] = now[name]
        earlier = [each for each in self.arguments if each != masked(args)]
        arguments = [*earlier, masked(args)]
        return attrs.evolve(self, arguments=arguments, declared=declared, changed=changed)


def quoted(args: Sequence[str]) -> str:
    """Shows arguments in a message."""
    return f"`{shlex.join(args)}`" if args else "none"


def argument_difference(was: list[str], now: list[str]) -> str:
    """Describes where two lists of arguments differ, with the option that each value belongs to."""
    phrases = []
    matcher = difflib.SequenceMatcher(None, was, now, autojunk=False)
    for kind, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if kind == "equal":
            continue
        old, new = was[old_start:old_end], now[new_start:new_end]
        follows_option = old_start > 0 and was[old_start - 1].startswith("-")
        if follows_option and not "".join(old + new).startswith("--"):
            option = was[old_start - 1]
            old, new = [option, *old], [option, *new]
        phrases.append(f"{quoted(old)} there and {quoted(new)} here")
    return ", ".join(phrases)


def with_values(overrides: dict[str, Any], values: Values) -> dict[str, Any]:
    """Returns a start's flags with these values set on top of them."""
    policy = {name: value for name, value in values.items() if name in attrs.fields_dict(Policy)}
    split = {name: value for name, value in values.items() if name in _SPLIT}
    return overrides | split | {"policy": overrides.get("policy", {}) | policy}


def stored_record(folder: RunFolder) -> dict[str, Any] | None:
    """Returns the `run.json` of the run that a start in this folder would continue, if any.

    That is the one beside the newest checkpoint, which may be in another host's folder.
    """
    if checkpoints := folder.reachable_checkpoints():
        _, newest = checkpoints[0]
        return migrated(RunFolder(newest.parent.parent))
    is_kept = folder.recorded().keys() & {"rewinds", "fork"} or History.read(folder).rewind
    return migrated(folder) if is_kept else None


def migrated(folder: RunFolder) -> dict[str, Any]:
    """Returns the folder's `run.json` in the current form. Raises `JobError` if it is damaged."""
    record = migrations.upgrade_record(folder.recorded())
    try:
        conventions, settings = Conventions.recorded_in(record), Settings.recorded_in(record)
    except (cattrs.BaseValidationError, TypeError):
        raise JobError(
            f"{folder.record} is damaged; mend it, or take out its `conventions` and `settings`"
        ) from None
    if "settings" not in record:
        with contextlib.suppress(JobError):  # The first release recorded no provenance.
            settings = _from_provenance(folder)
    return record | conventions.to_record() | settings.to_record()


def _from_provenance(folder: RunFolder) -> Settings:
    provenance = Provenance(folder)
    records = [provenance.read(stretch.code) for stretch in History.read(folder).stretches]
    generations = [
        migrations.PastGeneration(
            record.generation, masked(record.args), values_in(record.settings)
        )
        for record in records
    ]
    return Settings(**migrations.settings_from_provenance(generations))
