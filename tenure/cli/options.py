"""This module declares the options and arguments that several commands share.

Help texts are Markdown, and the manual's reference of the commands is made from them.
"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from tenure.job.errors import JobError
from tenure.state.drafts import real_file
from tenure.supervisor.client import Client
from tenure.supervisor.records.finding import find_by_name, find_named, find_run, known_names

WHICH_RUN = "Which run"
"""This is the title of the help's panel with `--name` and `--run-dir`."""


def complete_name(incomplete: str) -> list[str]:
    """Returns the names of the runs that the shell may offer for a word that begins like this."""
    return [name for name in known_names() if name.startswith(incomplete) and name.isprintable()]


BareRun = Annotated[
    str | None,
    typer.Argument(
        metavar="[RUN]",
        help="The run's name or folder. You can leave it out if you mean the one live run that "
        "you started here, or else the latest under `./runs`.",
        autocompletion=complete_name,
        show_default=False,
    ),
]
RunName = Annotated[
    str | None,
    typer.Option(
        "--name",
        metavar="NAME",
        help="The run's name, as `tenure list` shows it.",
        autocompletion=complete_name,
        rich_help_panel=WHICH_RUN,
    ),
]
RunDir = Annotated[
    Path | None,
    typer.Option(
        "--run-dir",
        metavar="DIR",
        help="The run's folder, in place of its name.",
        rich_help_panel=WHICH_RUN,
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for a program to read.")]
JobArgs = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[-- ARGS]", help="Your program's own arguments, after `--`.", show_default=False
    ),
]
Ranks = Annotated[
    int | None,
    typer.Option(
        min=1, metavar="N", help="Train in N processes on each machine, usually one for each GPU."
    ),
]
GPUS_HELP = (
    "Use these GPUs, as `nvidia-smi` numbers them, or `none`. If `CUDA_VISIBLE_DEVICES` is set, "
    "they count within it. Naming a GPU that another run holds shares it."
)
GpuList = Annotated[str | None, typer.Option("--gpus", metavar="0,1", help=GPUS_HELP)]
Sets = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="NAME=VALUE",
        help="Change one of your program's arguments and keep the rest, as in "
        "`learning_rate=1e-4` or `amp=false`. May be repeated.",
    ),
]
Microbatch = Annotated[
    int | None,
    typer.Option(
        min=1,
        metavar="N",
        help="Put at most N samples through one forward pass of a job file. The batch size stays.",
    ),
]
Policies = Annotated[
    list[str] | None,
    typer.Option(
        "--policy",
        metavar="NAME=VALUE",
        help="Change a setting of `tenure.Policy`, as in `checkpoint_every=500`. May be repeated.",
    ),
]
Ignored = Annotated[
    list[str] | None,
    typer.Option(
        "--ignore",
        metavar="PATH",
        help="Do not save or restore this object. Give the path that Tenure printed when it could "
        "not save it, such as `'train().env.sim'`. May be repeated, and the run remembers it.",
    ),
]
Module = Annotated[
    bool, typer.Option("-m", "--module", help="Take the script for a module, as `python -m` does.")
]
AccelerateConfig = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Launch the script as `accelerate launch --config_file FILE` would."
    ),
]


def chosen_run(
    name: str | None, run_dir: Path | None, bare: str | None = None, *, only_looks: bool = False
) -> Client:
    """Returns the run that `--name`, `--run-dir` or the bare argument names, or else the likeliest.

    Only a command that `only_looks` may come to a run of another directory that nobody has named.
    """
    if sum(given is not None for given in (name, run_dir, bare)) > 1:
        raise JobError("name the run only once: by its name, or by its folder with --run-dir")
    if name is not None:
        return Client(find_by_name(name))
    if bare is not None:
        return Client(find_named(bare))
    return Client(find_run(run_dir, only_ours=not only_looks))


def ignoring(paths: list[str] | None) -> dict[str, tuple[str, ...]]:
    """Returns the field of `Policy` that the `--ignore` flags set, if there are any."""
    if paths and "" in paths:
        raise JobError("--ignore was given an empty value")
    return {"ignore": tuple(dict.fromkeys(paths))} if paths else {}


def check_output(path: Path) -> None:
    """Raises `JobError` if no file can be written at `path`, before any work is spent on it."""
    if not path.absolute().parent.is_dir():
        raise JobError(f"there is no folder {path.parent}")
    real_file(path)


def job_arguments(args: list[str] | None) -> list[str] | None:
    """Returns the job's own arguments, which follow `--`, or None if there is no `--`.

    The difference matters to `tenure replace`: a bare `--` clears the job's arguments, while no
    `--` keeps them. Typer drops the separator, so this looks for it in `sys.argv`.
    """
    if "--" in sys.argv:
        return args or []
    if args:
        raise JobError(f"unexpected argument {args[0]!r}; your program's own arguments go after --")
    return None


def run_and_arguments(words: list[str] | None) -> tuple[str | None, list[str] | None]:
    """Divides `[RUN] [-- ARGS]`, which Typer hands over as one list, into those two."""
    words = words or []
    after = len(sys.argv) - sys.argv.index("--") - 1 if "--" in sys.argv else 0
    before, arguments = words[: len(words) - after], words[len(words) - after :]
    if extra := [word for place, word in enumerate(before) if place or "=" in word]:
        raise JobError(
            f"unexpected argument {extra[0]!r}; your program's own arguments go after --"
        )
    return next(iter(before), None), job_arguments(arguments)
