"""This module has the commands that start a run: `tenure start`, `tenure run` and `tenure demo`.

They check their flags and gather them in a `Launch`. This process then becomes the supervisor, or
under `--inline` the whole run. For `--detach` and `--tui` it starts the same command again in the
background, and that second process becomes the supervisor.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import attrs
import typer

from tenure.actors.template.code import Code
from tenure.cli.options import (
    AccelerateConfig,
    Ignored,
    JobArgs,
    JobFile,
    Microbatch,
    Module,
    Policies,
    Ranks,
    RunDir,
    RunName,
    ignoring,
    job_arguments,
)
from tenure.cli.top import attach, require_terminal
from tenure.job.errors import JobError
from tenure.scripts import reading
from tenure.scripts.target import find_script, with_launcher
from tenure.state import store
from tenure.supervisor.client import Client, RequestFailed
from tenure.supervisor.cluster import WAIT_S, find_cluster
from tenure.supervisor.folder_choice import choose_folder
from tenure.supervisor.launch import Launch, parse_job, parse_policy
from tenure.supervisor.records.console import printable
from tenure.supervisor.records.finding import folder_named, words_for
from tenure.supervisor.records.folder import DEFAULT_PARENT, RunFolder

_DETACHED = "TENURE_DETACHED"
"""This environment variable tells the command that it is the copy in the background."""
Tui = Annotated[bool, typer.Option("--tui", help="Run inside the dashboard. Implies --hold.")]


def start(
    context: typer.Context,
    file: JobFile,
    args: JobArgs = None,
    name: RunName = None,
    run_dir: RunDir = None,
    ranks: Ranks = None,
    module: Module = False,
    accelerate_config: AccelerateConfig = None,
    workers: Annotated[int | None, typer.Option(min=1, metavar="N", help="Loader workers.")] = None,
    microbatch: Microbatch = None,
    slots: Annotated[int | None, typer.Option(min=1, metavar="N", help="Sample slots.")] = None,
    steps: Annotated[int | None, typer.Option(min=0, metavar="N", help="Steps in all.")] = None,
    policy: Policies = None,
    ignore: Ignored = None,
    standby: Annotated[
        str | None, typer.Option(metavar="warm|none", help="What to keep ready for a restart.")
    ] = None,
    hold: Annotated[bool, typer.Option("--hold", help="After a lasting failure, wait.")] = False,
    tui: Tui = False,
    detach: Annotated[bool, typer.Option("--detach", help="Run in the background.")] = False,
    inline: Annotated[bool, typer.Option("--inline", help="One process, to debug.")] = False,
    fresh: Annotated[bool, typer.Option("--fresh", help="Set the earlier run aside.")] = False,
    continues: Annotated[
        bool, typer.Option("--continue", help="Go on with the run under these arguments.")
    ] = False,
    portable: Annotated[
        bool, typer.Option("--portable", help="Restore only the state dicts and run.state.")
    ] = False,
    source: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="Start from this checkpoint.")
    ] = None,
    trust: Annotated[
        bool, typer.Option("--trust", help="Let the --from file run the code in its pickles.")
    ] = False,
    from_step: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="The step of an untagged --from file.")
    ] = None,
    advance_scheduler: Annotated[
        bool,
        typer.Option("--advance-scheduler", help="It was saved before its scheduler stepped."),
    ] = False,
    nodes: Annotated[int | None, typer.Option(min=1, metavar="N", help="How many hosts.")] = None,
    node_rank: Annotated[
        int | None, typer.Option(min=0, metavar="I", help="Which host this is, from 0.")
    ] = None,
    rendezvous: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where host 0 listens.")
    ] = None,
    host_timeout: Annotated[
        int, typer.Option(min=2, metavar="SECONDS", help="How long to wait for a missing host.")
    ] = int(WAIT_S),
    track: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="tensorboard, wandb or mlflow.")
    ] = None,
    mirror: Annotated[
        str | None, typer.Option(metavar="URL", help="Copy checkpoints there.")
    ] = None,
    time_limit: Annotated[
        str | None, typer.Option(metavar="4h", help="End within this time.")
    ] = None,
    notify: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="Run it with each notable event as input.")
    ] = None,
) -> None:
    """Run a job, or continue it from the newest checkpoint in its run folder."""
    arguments = tuple(job_arguments(args) or ())
    is_script = context.info_name == "run"  # This function serves `tenure run` too.
    if is_script:
        if microbatch or workers or slots:
            raise JobError(
                "a script loads its own batches, so leave out --microbatch, --workers and --slots"
            )
        code = find_script(file, arguments, is_module=module)
    elif module or accelerate_config:
        raise JobError("-m and --accelerate-config go with `tenure run`")
    else:
        code = parse_job(file, arguments)
    _check_kind(code, is_script)
    if is_script:
        code, ranks, note = with_launcher(code, ranks, accelerate_config)
        if note:
            _say(note)
    if source is None and (from_step is not None or advance_scheduler or trust):
        raise JobError("--from-step, --trust and --advance-scheduler go with --from FILE")
    if fresh and continues:
        raise JobError("choose --fresh, which begins a new run, or --continue")
    cluster = find_cluster(nodes, node_rank, rendezvous, os.environ)
    if inline and cluster.nodes > 1:
        raise JobError("--inline is one process, so it cannot run on several hosts")
    if cluster.node != 0:
        source = None  # The leader reads the file, and sends its state to the other hosts.
    if source is not None and not store.is_importable(source):
        raise JobError(f"there is no checkpoint file {source}")
    if inline and (hold or tui or detach or (ranks or 1) > 1):
        raise JobError("--inline is one process: it rules out --hold, --tui, --detach and --ranks")
    if inline and (track or mirror or time_limit or notify):
        raise JobError(
            "--inline is one process: it rules out --track, --mirror, --time-limit and --notify"
        )
    if "" in (mirror, notify):
        raise JobError(f"{'--mirror' if mirror == '' else '--notify'} was given an empty value")
    if tui and detach:
        raise JobError("choose --tui or --detach; leaving the dashboard detaches the run")

    settings = list(policy or ())
    if standby:
        settings.append(f"standby={standby}")
    overrides = {
        "ranks": ranks,
        "workers": workers,
        "microbatch": microbatch,
        "slots": slots,
        "steps": steps,
        "policy": parse_policy(settings) | ignoring(ignore),
    }
    stem = file if module else Path(code.path).stem
    usual = DEFAULT_PARENT / (stem + ("" if code.name == "job" else f"-{code.name}"))
    directory = _given_folder(name, run_dir) or choose_folder(
        usual, code.args, fresh or continues, _say
    )
    if run_dir is None:
        _say(f"this run is named {directory.name}, and its files are in {directory}")
    if cluster.node and (run_dir is None or node_rank is None):
        # Every host may have been given the same folder on a shared disk, so each follower takes a
        # folder inside it. A user who names both the host and the folder gets just that folder.
        directory /= f"node-{cluster.node}"
    launch = Launch(
        code=code,
        directory=directory,
        cluster=attrs.evolve(cluster, wait_s=host_timeout),
        overrides={key: value for key, value in overrides.items() if value is not None},
        hold=hold or tui,
        fresh=fresh,
        continues=continues,
        portable=portable,
        source=source and source.resolve(),
        trusts_source=trust,
        source_step=from_step,
        advance_scheduler=advance_scheduler,
    )
    if track or mirror or notify or time_limit is not None:
        launch = _with_sidecars(launch, track or [], mirror, notify, time_limit)
    raise typer.Exit(_inline(launch) if inline else _run(launch, detach=detach, tui=tui))


def _given_folder(name: str | None, run_dir: Path | None) -> Path | None:
    if name is not None and run_dir is not None:
        raise JobError("choose --name, which stands for the folder runs/NAME, or --run-dir")
    return run_dir if name is None else folder_named(name)


def _say(text: str) -> None:
    if _DETACHED not in os.environ:  # Otherwise the command in the foreground has said it.
        print(printable(f"tenure: {text}"), flush=True)


def _with_sidecars(
    launch: Launch, track: list[str], mirror: str | None, notify: str | None, limit: str | None
) -> Launch:
    """Adds `--track`, `--mirror`, `--notify` and `--time-limit` to the launch, and checks them."""
    from tenure.supervisor.node.deadline import parse_duration
    from tenure.supervisor.node.sidecars import check_sidecars

    trackers = tuple(dict.fromkeys(name for given in track for name in given.split(",")))
    limit_s = None if limit is None else parse_duration(limit)
    launch = attrs.evolve(
        launch, trackers=trackers, mirror=mirror, notify=notify, time_limit_s=limit_s
    )
    check_sidecars(launch)
    return launch


def _check_kind(code: Code, is_script: bool) -> None:
    """Refuses a job file that was given to `tenure run`, or a script given to `tenure start`."""
    tree = reading.parse(code)
    if is_script and reading.is_job_file(tree):
        raise JobError(f"{code.path} declares a tenure.Job, so it goes with `tenure start`")
    if not is_script and reading.is_script(tree, code.name):
        raise JobError(f"{code.path} trains by itself and has no job, so it goes with `tenure run`")


def demo(
    steps: Annotated[int, typer.Option(min=2, metavar="N", help="Steps in all.")] = 600,
    run_dir: RunDir = None,
    ranks: Ranks = None,
    tui: Tui = False,
    kill: Annotated[bool, typer.Option(help="Kill the consumer half-way.")] = True,
) -> None:
    """Train a small transformer on Python's own source, and survive a SIGKILL half-way."""
    file = Path(__file__).parent.parent / "examples" / "char_transformer.py"
    launch = Launch(
        code=parse_job(str(file), ("--kill",) if kill else ()),
        directory=run_dir or DEFAULT_PARENT / "demo",
        overrides={"steps": steps, "ranks": ranks or 1},
        hold=tui,
        fresh=True,
    )
    raise typer.Exit(_run(launch, detach=False, tui=tui))


def _run(launch: Launch, *, detach: bool, tui: bool) -> int:
    """Supervises the run, here or in the background, and returns this command's exit status."""
    from tenure.supervisor.main import supervise

    detached = bool(os.environ.pop(_DETACHED, ""))
    if detached or not (detach or tui):
        return supervise(launch, detached)
    if tui:
        require_terminal("use --detach")
        print("tenure: importing the job…")
    status = _start_detached(launch)
    if tui and status is None:
        client = Client(RunFolder(launch.directory))
        attach(client)
        return int(not client.live and client.status()["state"] == "failed")
    if status is None:
        words = words_for(RunFolder(launch.directory))
        _say(f"running in the background; see `tenure status {words}` and `tenure stop {words}`")
    return status or 0


def _start_detached(launch: Launch) -> int | None:
    """Runs this same command in a session of its own, and waits until its run has begun.

    Returns None if the run goes on, and the command's exit status if it has ended already. In
    either case it prints what the command has printed so far.
    """
    folder = RunFolder(launch.directory)
    with tempfile.TemporaryFile() as output:
        supervisor = subprocess.Popen(
            [sys.executable, "-P", "-m", "tenure", *sys.argv[1:]],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**os.environ, _DETACHED: "1"},
            start_new_session=True,
        )
        try:
            while supervisor.poll() is None and not _has_begun(Client(folder), supervisor.pid):
                time.sleep(0.05)
        except KeyboardInterrupt:
            supervisor.terminate()
            raise
        printed = os.pread(output.fileno(), 1 << 20, 0).decode(errors="replace")
    print(printed, end="", file=sys.stderr if supervisor.returncode else sys.stdout)
    return supervisor.returncode


def _has_begun(client: Client, pid: int) -> bool:
    """Whether the supervisor with this PID has got far enough to be left alone."""
    try:
        status = client.status()
    except (RequestFailed, TimeoutError):
        return False
    # Waiting for hosts counts too, since the user may start the next host only when we return.
    begun = status["state"] in ("running", "paused", "held")
    return bool(status["pid"] == pid and (begun or status.get("phase") == "waiting for hosts"))


def reexec_with_hash_seed() -> None:
    """Executes this command afresh with the actors' `PYTHONHASHSEED`, unless it has that already.

    A command that runs the job's code in its own process calls this first. The order of a set of
    strings depends on that seed, which Python reads only as it starts.
    """
    from tenure.supervisor.node.templates import actor_environment

    environment = actor_environment()
    if environment["PYTHONHASHSEED"] != os.environ.get("PYTHONHASHSEED"):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def _inline(launch: Launch) -> int:
    reexec_with_hash_seed()
    from tenure.cli.local.inline import run_inline

    return run_inline(launch)
