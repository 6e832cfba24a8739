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
from typing import Annotated, NoReturn

import attrs
import typer

from tenure.actors.template.code import Code
from tenure.cli import start_options as offered
from tenure.cli.options import (
    WHICH_RUN,
    AccelerateConfig,
    GpuList,
    Ignored,
    JobArgs,
    Module,
    Policies,
    Ranks,
    ignoring,
    job_arguments,
)
from tenure.cli.start_options import StartFlags
from tenure.cli.top import attach, require_terminal
from tenure.job.errors import JobError
from tenure.scripts import reading
from tenure.scripts.target import find_script, with_launcher
from tenure.state import store
from tenure.supervisor.client import Client, RequestFailed
from tenure.supervisor.cluster import WAIT_S, Cluster, find_cluster
from tenure.supervisor.folder_choice import choose_folder
from tenure.supervisor.launch import Launch, parse_job, parse_policy
from tenure.supervisor.records.console import printable
from tenure.supervisor.records.finding import folder_named, words_for
from tenure.supervisor.records.folder import DEFAULT_PARENT, RunFolder

_DETACHED = "TENURE_DETACHED"
"""This environment variable tells the command that it is the copy in the background."""


def run(
    file: Annotated[
        str,
        typer.Argument(
            metavar="SCRIPT", help="Your training script, or an installed command that trains."
        ),
    ],
    args: JobArgs = None,
    name: offered.NewName = None,
    run_dir: offered.NewRunDir = None,
    fresh: offered.Fresh = False,
    continues: offered.Continues = False,
    portable: offered.Portable = False,
    ranks: offered.StartRanks = None,
    gpus: offered.StartGpus = None,
    steps: offered.ScriptSteps = None,
    workers: offered.RefusedNumber = None,
    microbatch: offered.RefusedNumber = None,
    slots: offered.RefusedNumber = None,
    module: Module = False,
    accelerate_config: AccelerateConfig = None,
    policy: Policies = None,
    ignore: Ignored = None,
    detach: offered.Detach = False,
    tui: offered.Tui = False,
    track: offered.Track = None,
    inline: offered.Inline = False,
    hold: offered.Hold = False,
    standby: offered.StandbyKind = None,
    time_limit: offered.TimeLimit = None,
    mirror: offered.MirrorUrl = None,
    notify: offered.Notify = None,
    source: offered.FromFile = None,
    from_step: offered.FromStep = None,
    advance_scheduler: offered.AdvanceScheduler = False,
    trust: offered.Trust = False,
    nodes: offered.Nodes = None,
    node_rank: offered.NodeRank = None,
    rendezvous: offered.RendezvousAddress = None,
    host_timeout: offered.HostTimeout = int(WAIT_S),
) -> None:
    """Run an unchanged training script so that it survives crashes, or continue its run.

    Use it where you would use `python`, `torchrun` or `accelerate launch`:

        tenure run train.py --name baseline --ranks 2 -- --lr 3e-4

    Ctrl-C, SIGTERM, SIGUSR1 or SIGHUP writes a checkpoint and stops, and a second Ctrl-C exits at
    once. The same command then continues the run, with whatever `tenure replace` has changed since.

    Other arguments are another experiment. It gets a name of its own, such as `train-3f9a1c`. If
    you name a run that has had other arguments, the command is refused unless you add `--continue`.
    """
    flags = StartFlags(**locals())
    if any(value is not None for value in (microbatch, workers, slots)):
        raise JobError(
            "a script loads its own batches, so leave out --microbatch, --workers and --slots; if "
            "the script has such an option itself, put it after --"
        )
    code = find_script(file, tuple(job_arguments(args) or ()), is_module=module)
    _check_kind(code, is_script=True)
    code, ranks, note = with_launcher(code, ranks, accelerate_config)
    if note:
        _say(note)
    _begin(code, attrs.evolve(flags, ranks=ranks))


def start(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE[:NAME]",
            help="A Python file that declares a `tenure.Job`. Add `:NAME` if its variable is not "
            "called `job`.",
        ),
    ],
    args: JobArgs = None,
    name: offered.NewName = None,
    run_dir: offered.NewRunDir = None,
    fresh: offered.Fresh = False,
    continues: offered.Continues = False,
    portable: offered.Portable = False,
    ranks: offered.StartRanks = None,
    gpus: offered.StartGpus = None,
    steps: offered.JobSteps = None,
    workers: offered.JobWorkers = None,
    microbatch: offered.JobMicrobatch = None,
    slots: offered.JobSlots = None,
    module: offered.RefusedModule = False,
    accelerate_config: offered.RefusedFile = None,
    policy: Policies = None,
    ignore: Ignored = None,
    detach: offered.Detach = False,
    tui: offered.Tui = False,
    track: offered.Track = None,
    inline: offered.Inline = False,
    hold: offered.Hold = False,
    standby: offered.StandbyKind = None,
    time_limit: offered.TimeLimit = None,
    mirror: offered.MirrorUrl = None,
    notify: offered.Notify = None,
    source: offered.FromFile = None,
    from_step: offered.FromStep = None,
    advance_scheduler: offered.AdvanceScheduler = False,
    trust: offered.Trust = False,
    nodes: offered.Nodes = None,
    node_rank: offered.NodeRank = None,
    rendezvous: offered.RendezvousAddress = None,
    host_timeout: offered.HostTimeout = int(WAIT_S),
) -> None:
    """Run a job file, which is a program written for Tenure, or continue its run.

    The options take the place of the job's own values:

        tenure start job.py --name baseline --ranks 2 -- --lr 3e-4

    Ctrl-C, SIGTERM, SIGUSR1 or SIGHUP writes a checkpoint and stops, and a second Ctrl-C exits at
    once. The same command then continues the run, with whatever `tenure replace` has changed since.

    Other arguments are another experiment. It gets a name of its own, such as `job-3f9a1c`. If you
    name a run that has had other arguments, the command is refused unless you add `--continue`.
    """
    flags = StartFlags(**locals())
    if module or accelerate_config:
        raise JobError("-m and --accelerate-config are for scripts, so they go with `tenure run`")
    code = parse_job(file, tuple(job_arguments(args) or ()))
    _check_kind(code, is_script=False)
    _begin(code, flags)


def _begin(code: Code, flags: StartFlags) -> NoReturn:
    """Starts or continues the run, and exits with its status."""
    cluster = find_cluster(flags.nodes, flags.node_rank, flags.rendezvous, os.environ)
    _check_together(flags, cluster)
    # The leader reads the file, and sends its state to the other hosts.
    source = flags.source if cluster.node == 0 else None
    if source is not None and not store.is_importable(source):
        raise JobError(f"there is no checkpoint file {source}")
    settings = list(flags.policy or ())
    if flags.standby:
        settings.append(f"standby={flags.standby}")
    overrides = {
        "ranks": flags.ranks,
        "workers": flags.workers,
        "microbatch": flags.microbatch,
        "slots": flags.slots,
        "steps": flags.steps,
        "policy": parse_policy(settings) | ignoring(flags.ignore),
    }
    launch = Launch(
        code=code,
        directory=_folder_for(code, flags, cluster),
        cluster=attrs.evolve(cluster, wait_s=flags.host_timeout),
        overrides={key: value for key, value in overrides.items() if value is not None},
        gpus=flags.gpus,
        hold=flags.hold or flags.tui,
        fresh=flags.fresh,
        continues=flags.continues,
        portable=flags.portable,
        source=source and source.resolve(),
        trusts_source=flags.trust,
        source_step=flags.from_step,
        advance_scheduler=flags.advance_scheduler,
    )
    if flags.track or flags.mirror or flags.notify or flags.time_limit is not None:
        launch = _with_sidecars(
            launch, flags.track or [], flags.mirror, flags.notify, flags.time_limit
        )
    if flags.inline:
        reexec_with_hash_seed()  # This comes first, or the name would be said twice.
    if flags.run_dir is None:
        name = RunFolder(launch.directory).name
        _say(f"this run is named {name}, and its files are in {launch.directory}")
    if flags.inline:
        from tenure.cli.local.inline import run_inline

        raise typer.Exit(run_inline(launch))
    raise typer.Exit(_run(launch, detach=flags.detach, tui=flags.tui))


def _check_together(flags: StartFlags, cluster: Cluster) -> None:
    """Refuses options that contradict each other, or that are empty."""
    _check_named_once(flags.name, flags.run_dir)
    is_about_source = flags.from_step is not None or flags.advance_scheduler or flags.trust
    if flags.source is None and is_about_source:
        raise JobError("--from-step, --trust and --advance-scheduler go with --from FILE")
    if flags.fresh and flags.continues:
        raise JobError("choose --fresh, which begins a new run, or --continue")
    if flags.inline and cluster.nodes > 1:
        raise JobError("--inline is one process, so it cannot run on several hosts")
    if flags.inline and (flags.hold or flags.tui or flags.detach or (flags.ranks or 1) > 1):
        raise JobError("--inline is one process: it rules out --hold, --tui, --detach and --ranks")
    if flags.inline and (flags.track or flags.mirror or flags.time_limit or flags.notify):
        raise JobError(
            "--inline is one process: it rules out --track, --mirror, --time-limit and --notify"
        )
    if "" in (flags.mirror, flags.notify):
        empty = "--mirror" if flags.mirror == "" else "--notify"
        raise JobError(f"{empty} was given an empty value")
    if flags.tui and flags.detach:
        raise JobError("choose --tui or --detach; leaving the dashboard detaches the run")


def _check_named_once(name: str | None, run_dir: Path | None) -> None:
    if name is not None and run_dir is not None:
        raise JobError("choose --name, which stands for the folder runs/NAME, or --run-dir")


def _folder_for(code: Code, flags: StartFlags, cluster: Cluster) -> Path:
    if flags.name is not None:
        directory = folder_named(flags.name)
    elif flags.run_dir is not None:
        directory = flags.run_dir
    else:
        stem = flags.file if flags.module else Path(code.path).stem
        usual = DEFAULT_PARENT / (stem if code.name == "job" else f"{stem}-{code.name}")
        directory = choose_folder(usual, code.args, flags.fresh or flags.continues, _say)
    if cluster.node and (flags.run_dir is None or flags.node_rank is None):
        # Every host may have been given the same folder on a shared disk, so each follower takes a
        # folder inside it. A user who names both the host and the folder gets just that folder.
        directory /= f"node-{cluster.node}"
    return directory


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


def _check_kind(code: Code, *, is_script: bool) -> None:
    """Refuses a job file that was given to `tenure run`, or a script given to `tenure start`."""
    tree = reading.parse(code)
    if is_script and reading.is_job_file(tree):
        raise JobError(f"{code.path} declares a tenure.Job, so it goes with `tenure start`")
    if not is_script and reading.is_script(tree, code.name):
        raise JobError(f"{code.path} trains by itself and has no job, so it goes with `tenure run`")


def demo(
    steps: Annotated[int, typer.Option(min=2, metavar="N", help="Train for N steps.")] = 600,
    name: Annotated[
        str | None,
        typer.Option(
            "--name",
            metavar="NAME",
            help="Give the run another name than `demo`.",
            rich_help_panel=WHICH_RUN,
        ),
    ] = None,
    run_dir: offered.NewRunDir = None,
    ranks: Ranks = None,
    gpus: GpuList = None,
    tui: offered.Tui = False,
    kill: Annotated[bool, typer.Option(help="Kill the training process half-way.")] = True,
) -> None:
    """Train a small transformer, kill it half-way, and watch it go on.

    It learns the source of Python's standard library, so nothing is downloaded. It begins afresh
    each time.
    """
    _check_named_once(name, run_dir)
    file = Path(__file__).parent.parent / "examples" / "char_transformer.py"
    launch = Launch(
        code=parse_job(str(file), ("--kill",) if kill else ()),
        directory=run_dir or folder_named("demo" if name is None else name),
        overrides={"steps": steps, "ranks": ranks or 1},
        gpus=gpus,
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
        print("tenure: starting…")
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
