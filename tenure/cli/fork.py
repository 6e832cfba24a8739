"""This module is the command `tenure fork`, which starts a new run from a step of another.

It reaches the step as `replay` does, makes the new run's folder under a hidden name, and renames
that into place. It then carries out the `tenure run` or `tenure start` that continues the folder,
which is also the command that it prints. If that fails before a step, the folder is removed again.
"""

import contextlib
import os
import re
import shlex
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import attrs
import typer

from tenure.actors.template.code import Code, ModuleSource
from tenure.cli import start_options
from tenure.cli.options import (
    GpuList,
    Ignored,
    Microbatch,
    Policies,
    Ranks,
    RunDir,
    RunName,
    Sets,
    chosen_run,
    job_arguments,
)
from tenure.cli.past import Skipped
from tenure.cli.reaching import check_reached, reach, replay_in_child, rewinding_launch
from tenure.files.inheriting import InheritedFiles
from tenure.files.records import FileRecords
from tenure.files.replaying import hide_later_files
from tenure.files.rules import FORK_FILES, FileRules, ForkRules
from tenure.job import wording
from tenure.job.errors import JobError
from tenure.job.schedule import FAR
from tenure.supervisor.forks import make_fork
from tenure.supervisor.launch import parse_job, parse_policy
from tenure.supervisor.node.edits import present_options
from tenure.supervisor.policy.events import Rewind
from tenure.supervisor.policy.requests import parse_rewind
from tenure.supervisor.records.arguments import describe_changes, with_settings
from tenure.supervisor.records.console import printable
from tenure.supervisor.records.finding import folder_named
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.history import History
from tenure.supervisor.records.masking import check_unmasked, masked, unmasked
from tenure.supervisor.records.metrics import rows_between
from tenure.supervisor.records.provenance import GenerationRecord, Provenance
from tenure.supervisor.records.settings import Settings, migrated

_MOST_NAMED_FILES = 3


def fork(
    context: typer.Context,
    step: Annotated[
        int,
        typer.Argument(
            min=0, metavar="STEP", help="The last step that the two runs share. 0 is the beginning."
        ),
    ],
    new_name: Annotated[
        str, typer.Argument(metavar="NAME", help="The new run's name. Its folder is `runs/NAME`.")
    ],
    args: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[-- ARGS]",
            help="All of your program's arguments for the new run. Without `--` they stay.",
            show_default=False,
        ),
    ] = None,
    name: RunName = None,
    run_dir: RunDir = None,
    settings: Sets = None,
    job: Annotated[
        str | None,
        typer.Option(metavar="FILE[:NAME]", help="Go on with another script or job file."),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="End the new run after step N."),
    ] = None,
    skip: Skipped = None,
    ranks: Ranks = None,
    microbatch: Microbatch = None,
    policy: Policies = None,
    ignore: Ignored = None,
    gpus: GpuList = None,
    detach: start_options.Detach = False,
    tui: start_options.Tui = False,
    track: start_options.Track = None,
    hold: start_options.Hold = False,
    time_limit: start_options.TimeLimit = None,
    mirror: start_options.MirrorUrl = None,
    notify: start_options.Notify = None,
) -> None:
    """Start a new run from any step of another, and leave that one as it is.

    The first run may be live or have ended, and the step needs no checkpoint. The new run has your
    code as it is now, and the first one's latest arguments and options, apart from what you change.
    With nothing changed, it trains to the same bits. `--name` or `--run-dir` chooses the first run.
    Its mirror and its trackers' runs are not taken over.

    The files that your code writes go to `runs/NAME/fork-files/`, which begins with a copy of those
    that the first run had written by that step. Only a new path that you name in the arguments, as
    with `--set output_dir=out2`, is written where you say.

        tenure fork 500 low-lr --name baseline --set learning_rate=1e-4
    """
    target = folder_named(new_name).absolute()
    given, request = job_arguments(args), parse_rewind(step, skip or [])
    parse_policy(policy or ())
    if os.path.lexists(target) and not (target.is_dir() and not any(target.iterdir())):
        raise JobError(f"{folder_named(new_name)} exists already; give the new run another name")
    client = chosen_run(name, run_dir)
    first = RunFolder(client.dir)
    history = History.read(first)
    check_reached(client, history, request.step)
    history.route(first, request.step)  # This raises if the step cannot be reached.
    if not history.stretches:
        raise JobError(
            f"the run {first.name} has no record of its code, since it has taken no step"
        )
    record = Provenance(first).read(history.stretches[-1].code)
    wording.use(is_script=record.script is not None)
    code = _code_for(first, record, job, given, settings or [])
    started_in = os.getcwd()
    home = record.folder if os.path.isdir(record.folder) else started_in
    is_at_home = os.path.samefile(home, started_in)

    _say(f"forking {new_name} from step {request.step} of {first.name}")
    for change in describe_changes(masked(_arguments_at(first, request.step)), masked(code.args)):
        _say(change)
    files = _make_folder(first, target, request, code, home, gpus)
    folder = folder_named(new_name) if is_at_home else target
    _tell_of_files(first, files, folder)

    options = _sizes_of(first, code, request.step) | ({} if steps is None else {"steps": steps})
    options |= {"ranks": ranks, "microbatch": microbatch, "gpus": gpus, "mirror": mirror}
    options |= {"time-limit": time_limit, "notify": notify}
    words = _start_command(code, home)
    words += ["--name", new_name] if is_at_home else ["--run-dir", str(target)]
    words += [w for key, v in options.items() if v is not None for w in (f"--{key}", str(v))]
    for key, values in ("policy", policy), ("ignore", ignore), ("track", track):
        words += [word for value in values or () for word in (f"--{key}", value)]
    modes = [f"--{key}" for key, on in (("detach", detach), ("tui", tui), ("hold", hold)) if on]
    arguments = ["--", *code.args] if code.args else []
    command = shlex.join(["tenure", *masked([*words, *arguments])])
    if not is_at_home:
        command = f"cd {shlex.quote(home)} && {command}"
    _say(f"if it stops, continue it with: {command}")

    os.chdir(home)
    status = _start(context, [*words, *modes, *arguments], RunFolder(target), request.step)
    raise typer.Exit(status)


def _say(text: str) -> None:
    print(printable(f"tenure: {text}"), flush=True)


def _code_for(
    first: RunFolder,
    record: GenerationRecord,
    job: str | None,
    given: list[str] | None,
    settings: list[str],
) -> Code:
    """Returns the fork's program and arguments. `record` has the first run's latest code."""
    provenance = Provenance(first)
    latest = Settings.recorded_in(migrated(first)).arguments[-1:] or [list(record.args)]
    args = unmasked(latest[0] if given is None else given, provenance.known_arguments())
    if job is None and not os.path.isfile(record.job):
        raise JobError(f"{record.job} is no longer there; name {wording.program()} with --job FILE")
    code = Code(record.job, record.name) if job is None else parse_job(job, ())
    script = record.script
    if script and code.path != record.job:
        script = script.of_another_file()
    if settings:
        modules = {n: ModuleSource(n, file.path, b"") for n, file in record.sources.items()}
        options = present_options(Code(record.job, sources=modules), code.path)
        args = with_settings(args, settings, options)
    check_unmasked(args, "give it with --set, or give all the arguments after --")
    return attrs.evolve(code, args=args, script=script)


def _arguments_at(run: RunFolder, step: int) -> tuple[str, ...]:
    """Returns the arguments with which the run went on from this step, or else ended there."""
    history = History.read(run)
    return Provenance(run).read((history.stretch_of(step + 1) or history.stretches[0]).code).args


def _sizes_of(first: RunFolder, code: Code, step: int) -> dict[str, object]:
    """Returns the first run's `--steps`, `--workers` and `--slots`, which no start remembers."""
    sizes: dict[str, object] = dict(recorded := first.recorded().get("sizes", {}))
    if code.script and recorded.get("steps", 0) <= step:  # It only stops a script on its way.
        sizes.pop("steps", None)
    return sizes


def _start_command(code: Code, home: str) -> list[str]:
    """Returns the first words of the command that runs this code from the directory `home`."""
    path = os.path.relpath(code.path, home) if Path(code.path).is_relative_to(home) else code.path
    if code.script is None:
        return ["start", path if code.name == "job" else f"{path}:{code.name}"]
    if code.script.module:
        return ["run", "-m", code.script.module]
    typed = os.path.join(home, code.script.as_typed)
    return ["run", code.script.as_typed if os.path.realpath(typed) == code.path else path]


def _make_folder(
    first: RunFolder, target: Path, request: Rewind, code: Code, home: str, gpus: str | None
) -> InheritedFiles:
    """Makes the fork's folder, or else leaves nothing."""
    with RunFolder(target).writing(), _drafts_beside(target) as drafts:
        scratch, draft = RunFolder(drafts / "replay"), RunFolder(drafts / "fork")
        history = History.read(first)
        if (route := history.route(first, request.step)).segments:
            records = FileRecords.continued_in(first.path)
            rules = ForkRules.recorded_in(first.recorded())
            folder = FileRules().writing_in(scratch.path).scratch
            hide_later_files(records, rules, (route.first_step, True), folder)
        replayed_after = reach(first, scratch, request.step, _say, gpus)
        if history.origin and not scratch.checkpoint_files():  # A rewind copies its `--from` file.
            launch = rewinding_launch(first, scratch, history.stretches[0], Rewind(request.step))
            replay_in_child(attrs.evolve(launch, gpus=gpus))
        files = make_fork(first, draft, request, scratch, code, home, replayed_after)
        draft.path.rename(target)
    return files


@contextlib.contextmanager
def _drafts_beside(target: Path) -> Iterator[Path]:
    """Yields a hidden folder on the target's disk. It is deleted after a signal too."""
    target.parent.mkdir(exist_ok=True)
    endings = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    for number in endings:
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    try:
        with tempfile.TemporaryDirectory(prefix=".fork-", dir=target.parent) as path:
            yield Path(path)
    finally:
        for number in endings:
            signal.signal(number, signal.SIG_DFL)


def _tell_of_files(first: RunFolder, files: InheritedFiles, folder: Path) -> None:
    def named(paths: list[str]) -> str:
        shown = [path.removeprefix(f"{files.rules.home}/") for path in paths[:_MOST_NAMED_FILES]]
        more = len(paths) - len(shown)
        return ", ".join(shown) + (f" and {more} more" if more else "")

    # Most new values are numbers, which nobody means as paths.
    has_paths = any(not re.fullmatch(r"[-+\d.eE]+", Path(path).name) for path in files.rules.own)
    _say(
        f"the files that {wording.program()} writes go to {folder / FORK_FILES}/, so that those of "
        f"{first.name} stay as they are"
        + ("; a new path that you gave in the arguments is used as it is" if has_paths else "")
    )
    if files.emptied:
        _say(
            f"{first.name} has since overwritten or deleted {named(files.emptied)}, so the fork "
            "has an empty file there until it writes its own"
        )
    if files.later:
        _say(
            f"{first.name} has since overwritten {named(files.later)}, so the fork's copy has the "
            "later contents until it writes its own"
        )


def _start(context: typer.Context, words: list[str], fork: RunFolder, step: int) -> int:
    """Carries out the command that continues the fork, and returns its exit status."""
    sys.argv[1:] = words  # That command reads them there, to start itself in the background.
    status = 1
    try:
        command = context.find_root().command
        status = command.main(words, prog_name="tenure", standalone_mode=False) or 0
    finally:
        if status and not fork.is_live() and not _has_trained(fork, step):
            shutil.rmtree(fork.path, ignore_errors=True)
            _say(f"{fork.name} failed before its first step, so its folder has been removed")
    return status


def _has_trained(fork: RunFolder, step: int) -> bool:
    """Whether anything in the folder is of a later step. A full disk may have cost any record."""
    steps = History.read(fork).reached, *(at for at, _ in fork.checkpoint_files())
    return max(steps) > step or any(rows_between(fork.metrics, step + 1, FAR))
