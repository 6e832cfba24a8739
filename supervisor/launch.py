"""This module has `Launch`, which carries a command's flags to the supervisor, and
their parsers.
"""

import ast
import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs

from tenure.actors.template.code import Code
from tenure.job.declaration import Policy
from tenure.job.errors import JobError
from tenure.supervisor.cluster import Cluster
from tenure.supervisor.policy.events import Rewind
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.history import Origin
from tenure.supervisor.records.journal import Journal


@attrs.frozen(kw_only=True)
class Launch:
    """A `Launch` is all that one start of a run was asked for. Most fields mirror a flag."""

    code: Code
    directory: Path
    overrides: dict[str, Any] = attrs.Factory(dict)
    """These replace the job's own `ranks`, `workers` and so on. `policy` is a dict of fields."""
    hold: bool = False
    fresh: bool = False
    continues: bool = False
    """With `--continue`, this command's job, arguments and flags win over the run's
    earlier ones.
    """
    portable: bool = False
    """Whether to go on from the checkpoint's state dicts and `run.state` alone."""
    source: Path | None = None
    """This is the `--from` file. The next three fields are the flags that go with it."""
    trusts_source: bool = False
    source_step: int | None = None
    advance_scheduler: bool = False
    gpus: str | None = None
    """The text of `--gpus`, which the supervisor checks."""
    cluster: Cluster = attrs.Factory(Cluster)
    audit: str = ""
    """For `tenure check`: each rank writes its trace to this path, with the rank as a suffix."""
    kill_after: tuple[int, ...] = ()
    """For `tenure check`: rank 0 kills itself once after each of these steps."""
    rewind: Rewind | None = None
    """If this is set, the supervisor only carries out the rewind, and then stops."""
    trackers: tuple[str, ...] = ()
    mirror: str | None = None
    notify: str | None = None
    time_limit_s: float | None = None


def origin_launch(launch: Launch, origin: Origin) -> Launch:
    """Returns the launch with the `--from` file that the run began with, and that file's flags."""
    return attrs.evolve(
        launch,
        source=Path(origin.path),
        trusts_source=origin.is_trusted,
        source_step=origin.given_step,
        advance_scheduler=origin.advance_scheduler,
    )


def start_afresh(launch: Launch, folder: RunFolder, journal: Journal) -> Launch:
    """Sets the earlier run's files aside for `--fresh`, and lets the journal begin to write.

    If the `--from` file was among those files, the returned launch has its new path.
    """
    if aside := folder.set_aside():
        journal.console.say(f"the earlier run is now in {aside}")
        if launch.source and not launch.source.exists():
            launch = attrs.evolve(launch, source=aside / launch.source.relative_to(folder.path))
    journal.release()
    return launch


def parse_job(target: str, args: tuple[str, ...], base: Path | None = None) -> Code:
    """Parses `FILE[:NAME]`, relative to `base`. A file with a colon in its name is taken whole."""
    base = base or Path.cwd()
    file, name = target, "job"
    if not (base / target).exists() and target.rpartition(":")[2].isidentifier() and ":" in target:
        file, _, name = target.rpartition(":")
    path = base / file
    if not path.is_file():
        raise JobError(f"{file} is a folder" if path.is_dir() else f"there is no job file {file}")
    return Code(str(path.resolve()), name, args)


def parse_policy(settings: Iterable[str]) -> dict[str, Any]:
    """Parses each `NAME=VALUE` of `--policy`, and raises `JobError` if `Policy` would refuse it.

    A value is a Python literal or a bare word, and commas make a tuple.
    """

    def literal(text: str) -> Any:
        with contextlib.suppress(ValueError, SyntaxError):
            return ast.literal_eval(text.strip())
        return tuple(map(literal, text.split(","))) if "," in text else text.strip()

    names = attrs.fields_dict(Policy)
    values = {}
    for setting in settings:
        name, equals, text = setting.partition("=")
        if not equals or name not in names:
            raise JobError(f"--policy takes NAME=VALUE, with one of {', '.join(names)}; not {name}")
        values[name] = literal(text)
        try:
            Policy(**{name: values[name]})
        except JobError as error:  # Who types the option need not know of the class.
            reason = str(error).replace("Policy's ", "")
            raise JobError(f"--policy {setting}: {reason}") from None
    return values
