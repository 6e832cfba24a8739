"""What a run remembers of the commands that it was given, under `settings` in `run.json`.

A scheduler starts a run again with its first command, whatever `tenure replace` has changed since.
So that command stands for the run as it is now. A setting that was changed holds until a flag or an
edit of the job file names a new value.
"""

import contextlib
import json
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
"""`ranks`, `microbatch` and the fields of the policy, by name."""

_SPLIT = ("ranks", "microbatch")


def values_in(overrides: dict[str, Any]) -> Values:
    """Takes the flags of a start. The values are as JSON has them, so that they can be compared."""
    found = {name: overrides[name] for name in _SPLIT if name in overrides}
    values: Values = json.loads(json.dumps(found | overrides.get("policy", {})))
    return values


def values_of(outline: JobSummary) -> Values:
    split = {name: getattr(outline, name) for name in _SPLIT}
    return values_in(split | {"policy": attrs.asdict(outline.policy)})


@attrs.frozen(kw_only=True)
class Settings:
    """It holds no secret, since the arguments are masked."""

    arguments: list[list[str]] = attrs.Factory(list)
    """All that the run has had, the present ones last. Empty if it has recorded none."""
    started: str = ""
    """The job that the last start named, as `FILE:NAME` without its folder."""
    replacement: str = ""
    """The job that has taken its place, if any, by its path from that file's folder."""
    flags: Values = attrs.Factory(dict)
    """What the last start's command line set."""
    declared: Values = attrs.Factory(dict)
    """What the job file said."""
    changed: Values = attrs.Factory(dict)
    """What is in force although that command would not give it; and which checkpoints are kept."""

    @classmethod
    def recorded_in(cls, record: dict[str, Any]) -> "Settings":
        return cattrs.structure(record.get("settings", {}), cls)

    def to_record(self) -> dict[str, Any]:
        return {"settings": attrs.asdict(self)}

    def has_had(self, args: Sequence[str]) -> bool:
        return not self.arguments or masked(args) in self.arguments

    def still_changed(self, flags: Values, declared: Values, insists: bool) -> Values:
        """What a start takes over. One that `insists` has its way with every flag that it gives."""

        def is_named_anew(name: str) -> bool:
            is_repeated = name in self.flags and self.flags[name] == flags.get(name)
            is_edited = self.declared.get(name, declared[name]) != declared[name]
            return (insists or not is_repeated) if name in flags else is_edited

        return {name: value for name, value in self.changed.items() if not is_named_anew(name)}

    def following(self, args: Sequence[str], declared: Values, now: Values) -> "Settings":
        """After a start or a replacement that has left these in force."""
        # Leaving a flag out by mistake must not cost the checkpoints that it has kept.
        flags = {name: value for name, value in self.flags.items() if not name.startswith("keep_")}
        changed = {name: value for name, value in now.items() if value != (declared | flags)[name]}
        changed |= {n: now[n] for n in self.flags.keys() - flags if now[n] != self.flags[n]}
        earlier = [each for each in self.arguments if each != masked(args)]
        arguments = [*earlier, masked(args)]
        return attrs.evolve(self, arguments=arguments, declared=declared, changed=changed)


def with_values(overrides: dict[str, Any], values: Values) -> dict[str, Any]:
    policy = {name: value for name, value in values.items() if name in attrs.fields_dict(Policy)}
    split = {name: value for name, value in values.items() if name in _SPLIT}
    return overrides | split | {"policy": overrides.get("policy", {}) | policy}


def stored_record(folder: RunFolder) -> dict[str, Any] | None:
    """The `run.json` of the run that a start in this folder would continue, if any."""
    for _, path in folder.reachable_checkpoints():
        return migrated(RunFolder(path.parent.parent))
    is_rewound = "rewinds" in folder.recorded() or History.read(folder).rewind
    return migrated(folder) if is_rewound else None


def migrated(folder: RunFolder) -> dict[str, Any]:
    """Its `run.json`. If that has no `settings`, they are worked out from the provenance."""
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
