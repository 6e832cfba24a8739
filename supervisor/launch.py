"""What `tenure start` was asked for."""

import ast
import contextlib
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs

from tenure.actors.template.code import Code
from tenure.actors.template.script import Script
from tenure.job.declaration import Policy
from tenure.job.errors import JobError
from tenure.supervisor.cluster import Cluster
from tenure.supervisor.policy.events import Rewind
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.history import Origin
from tenure.supervisor.records.journal import Journal

NO_MICROBATCH = "a script's own batch size is its microbatch, so leave out --microbatch"


@attrs.frozen(kw_only=True)
class Launch:
    code: Code
    directory: Path
    overrides: dict[str, Any] = attrs.Factory(dict)
    """The command line's `ranks`, `workers` and so on. Its `policy` is a dict of some fields."""
    hold: bool = False
    fresh: bool = False
    continues: bool = False
    """The command's own job, arguments and flags win over those that the run has had."""
    source: Path | None = None
    trusts_source: bool = False
    """The `--from` file may hold any pickle."""
    source_step: int | None = None
    advance_scheduler: bool = False
    cluster: Cluster = attrs.Factory(Cluster)
    audit: str = ""
    kill_after: tuple[int, ...] = ()
    rewind: Rewind | None = None
    """The run is started only to do this, and stops then."""
    trackers: tuple[str, ...] = ()
    mirror: str | None = None
    notify: str | None = None
    time_limit_s: float | None = None


def as_script(launch: Launch) -> Launch:
    """For `tenure run`. A run that has checkpoints keeps what its first start fixed."""
    if "microbatch" in launch.overrides:
        raise JobError(NO_MICROBATCH)
    folder = RunFolder(launch.directory, one_of_several=launch.cluster.nodes > 1)
    ranks = launch.overrides.get("ranks", 1) * launch.cluster.nodes
    is_check = bool(launch.code.script and launch.code.script.is_check)
    script = Script(ranks, time.time(), str(folder.path), is_check=is_check)
    owners = [RunFolder(path.parent.parent) for _, path in folder.reachable_checkpoints()]
    owners += [folder] * bool(launch.rewind or "rewinds" in folder.recorded())
    if owners and not launch.fresh:
        script = attrs.evolve(script, is_new=False, **owners[0].recorded().get("script", {}))
    return attrs.evolve(launch, code=attrs.evolve(launch.code, script=script))


def origin_launch(launch: Launch, origin: Origin) -> Launch:
    """With the `--from` that the run began with."""
    return attrs.evolve(
        launch,
        source=Path(origin.path),
        trusts_source=origin.is_trusted,
        source_step=origin.given_step,
        advance_scheduler=origin.advance_scheduler,
    )


def identity_of(launch: Launch, folder: RunFolder) -> dict[str, Any]:
    """What `run.json` is to hold."""
    if script := launch.code.script:
        return folder.identity() | {"script": {"ranks": script.ranks, "began_s": script.began_s}}
    return folder.identity()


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


def parse_policy(settings: Iterable[str]) -> dict[str, Any]:
    """Reads each `NAME=VALUE`. A value is a Python literal or a bare word; commas make a tuple."""

    def literal(text: str) -> Any:
        with contextlib.suppress(ValueError, SyntaxError):
            return ast.literal_eval(text.strip())
        return tuple(map(literal, text.split(","))) if "," in text else text.strip()

    values, names = {}, attrs.fields_dict(Policy)
    for name, equals, text in (setting.partition("=") for setting in settings):
        if not equals or name not in names:
            raise JobError(f"--policy takes NAME=VALUE, with one of {', '.join(names)}; not {name}")
        values[name] = literal(text)
    Policy(**values)
    return values
