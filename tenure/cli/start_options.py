"""This module declares the options of `tenure run` and `tenure start`, with their help.

Each of the two commands lists its own options, and hands their values on as `StartFlags`.
"""

from pathlib import Path
from typing import Annotated, Any

import attrs
import typer

from tenure.cli.options import GPUS_HELP, WHICH_RUN, complete_name

_TRAINING = "Training"
_WATCHING = "Watching"
_FAILURES = "Failures and unattended runs"
_ELSEWHERE = "Starting from a checkpoint file"
_MACHINES = "Several machines"


def _option(panel: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel=panel, **settings)


NewName = Annotated[
    str | None,
    _option(
        WHICH_RUN,
        "--name",
        metavar="NAME",
        help="Name the run. Its files go to `runs/NAME`, and other commands take the name. By "
        "default it is named after your file.",
        autocompletion=complete_name,
    ),
]
NewRunDir = Annotated[
    Path | None,
    _option(
        WHICH_RUN,
        "--run-dir",
        metavar="DIR",
        help="Keep the run's files in this folder, and not under `./runs`.",
    ),
]
Fresh = Annotated[
    bool,
    _option(
        WHICH_RUN,
        "--fresh",
        help="Begin again at step 0. The earlier run's files move to `earlier-N` in its folder, "
        "and nothing is deleted.",
    ),
]
Continues = Annotated[
    bool,
    _option(
        WHICH_RUN,
        "--continue",
        help="Continue the run with this command's file, arguments and options, even if it has "
        "had others.",
    ),
]
Portable = Annotated[
    bool,
    _option(
        WHICH_RUN,
        "--portable",
        help="Continue from the checkpoint's state dicts alone, as after a library's upgrade. The "
        "result may differ from that of an unbroken run.",
    ),
]

StartRanks = Annotated[
    int | None,
    _option(
        _TRAINING,
        min=1,
        metavar="N",
        help="Train in N processes on each machine, usually one for each GPU, as `torchrun "
        "--nproc-per-node` does.",
    ),
]
StartGpus = Annotated[str | None, _option(_TRAINING, metavar="0,1", help=GPUS_HELP)]
ScriptSteps = Annotated[
    int | None,
    _option(
        _TRAINING,
        min=0,
        metavar="N",
        help="Stop after step N, without running the code after the loop. The same command "
        "without this option continues.",
    ),
]
JobSteps = Annotated[
    int | None,
    _option(
        _TRAINING,
        min=0,
        metavar="N",
        help="Train for N steps in all, whatever the job says. More steps extend a completed run.",
    ),
]
JobWorkers = Annotated[
    int | None,
    _option(_TRAINING, min=1, metavar="N", help="Load the data in N processes on each machine."),
]
JobMicrobatch = Annotated[
    int | None,
    _option(
        _TRAINING,
        min=1,
        metavar="N",
        help="Put at most N samples through one forward pass. The batch size stays the same.",
    ),
]
JobSlots = Annotated[
    int | None,
    _option(
        _TRAINING,
        min=1,
        metavar="N",
        help="Keep room for N loaded samples in each machine's memory.",
    ),
]

Detach = Annotated[
    bool,
    _option(
        _WATCHING, "--detach", help="Leave the run in the background, and return once it has begun."
    ),
]
Tui = Annotated[
    bool,
    _option(
        _WATCHING,
        "--tui",
        help="Show the dashboard. The run goes on if you leave it. This implies `--hold`.",
    ),
]
Track = Annotated[
    list[str] | None,
    _option(
        _WATCHING,
        metavar="NAME",
        help="Send the metrics to `tensorboard`, `wandb` or `mlflow`. May be repeated.",
    ),
]
Inline = Annotated[
    bool,
    _option(
        _WATCHING,
        "--inline",
        help="Train in this one process, so that `breakpoint()` works. The results are the same, "
        "but a failure is neither retried nor saved, and no other command can act on the run.",
    ),
]

Hold = Annotated[
    bool,
    _option(
        _FAILURES,
        "--hold",
        help="If a failure keeps coming back, do not exit. Wait with the state in memory for you "
        "to fix it and run `tenure replace`.",
    ),
]
StandbyKind = Annotated[
    str | None,
    _option(
        _FAILURES,
        metavar="warm|none",
        help="With `warm`, a spare process builds a second copy of the model, so that a restart is "
        "quicker. With `none`, not even the usual light spare is kept.",
    ),
]
TimeLimit = Annotated[
    str | None,
    _option(
        _FAILURES,
        metavar="TIME",
        help="Write a checkpoint and exit with 0 within this time, such as `4h` or `1h30m`. A "
        "Slurm job's own limit needs no option.",
    ),
]
MirrorUrl = Annotated[
    str | None,
    _option(
        _FAILURES,
        metavar="URL",
        help="Copy the checkpoints to this folder or URL, such as `s3://bucket/run`, and continue "
        "from there if it is ahead.",
    ),
]
Notify = Annotated[
    str | None,
    _option(
        _FAILURES,
        metavar="COMMAND",
        help="Run this shell command when the run completes, fails, skips a step or waits for "
        "you. It gets the event as JSON on its input.",
    ),
]

FromFile = Annotated[
    Path | None,
    _option(
        _ELSEWHERE,
        "--from",
        metavar="FILE",
        help="Begin with the state in this checkpoint, which Tenure or other code has written.",
    ),
]
FromStep = Annotated[
    int | None,
    _option(
        _ELSEWHERE,
        min=0,
        metavar="N",
        help="Say after which step the file was saved, if Tenure did not write it.",
    ),
]
AdvanceScheduler = Annotated[
    bool,
    _option(
        _ELSEWHERE,
        "--advance-scheduler",
        help="Step the learning-rate scheduler once, if the file was saved before it stepped.",
    ),
]
Trust = Annotated[
    bool,
    _option(
        _ELSEWHERE,
        "--trust",
        help="Let the file run code as it is unpickled. Use this only if you know who wrote it.",
    ),
]

Nodes = Annotated[
    int | None,
    _option(
        _MACHINES,
        min=1,
        metavar="N",
        help="Train on N machines, and give this command on each. Under `srun` or `torchrun`, "
        "this option and the next two come from the environment.",
    ),
]
NodeRank = Annotated[
    int | None,
    _option(_MACHINES, min=0, metavar="I", help="Say which machine this is, counting from 0."),
]
RendezvousAddress = Annotated[
    str | None,
    _option(_MACHINES, metavar="HOST:PORT", help="Meet the others at this address of machine 0."),
]
HostTimeout = Annotated[
    int,
    _option(_MACHINES, min=2, metavar="SECONDS", help="Wait this long for a missing machine."),
]

# A command takes the other's options only to say why they do not apply.
RefusedNumber = Annotated[int | None, typer.Option(hidden=True)]
RefusedFile = Annotated[Path | None, typer.Option(hidden=True)]
RefusedModule = Annotated[bool, typer.Option("-m", "--module", hidden=True)]


@attrs.frozen(kw_only=True)
class StartFlags:
    """The values of a start's arguments and options, named as the command's parameters are."""

    file: str
    args: list[str] | None
    name: str | None
    run_dir: Path | None
    fresh: bool
    continues: bool
    portable: bool
    ranks: int | None
    gpus: str | None
    steps: int | None
    workers: int | None
    microbatch: int | None
    slots: int | None
    module: bool
    accelerate_config: Path | None
    policy: list[str] | None
    ignore: list[str] | None
    detach: bool
    tui: bool
    track: list[str] | None
    inline: bool
    hold: bool
    standby: str | None
    time_limit: str | None
    mirror: str | None
    notify: str | None
    source: Path | None
    from_step: int | None
    advance_scheduler: bool
    trust: bool
    nodes: int | None
    node_rank: int | None
    rendezvous: str | None
    host_timeout: int
