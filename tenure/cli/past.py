"""This module has the commands about a run's past steps: `rewind`, `replay` and `samples`.

They work from the run folder, so they also suit a run that has ended. The folder's history divides
the steps into stretches that had the same code and split, and its provenance records hold that
code. `samples` and `replay` write only to a scratch folder, so they are safe beside a live run.
"""

import contextlib
import functools
import json
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NoReturn

import attrs
import typer

from tenure.cli.held_output import HeldOutput
from tenure.cli.operate import follow
from tenure.cli.options import AsJson, RunDir, RunName, check_output, chosen_run
from tenure.cli.reaching import (
    check_reached,
    copy_for_replay,
    reach,
    replay_in_child,
    rewinding_launch,
)
from tenure.cli.show import table
from tenure.cli.start import reexec_with_hash_seed
from tenure.files.interception import interception
from tenure.job import wording
from tenure.job.errors import JobError
from tenure.supervisor.client import Client
from tenure.supervisor.policy.commands import ENDED
from tenure.supervisor.policy.events import Rewind
from tenure.supervisor.policy.requests import parse_rewind
from tenure.supervisor.records.console import printable
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.history import History, Stretch
from tenure.supervisor.records.provenance import Provenance

StepNumber = Annotated[
    int, typer.Argument(min=1, metavar="STEP", help="The step's number. Steps count from 1.")
]
Skipped = Annotated[
    list[str] | None,
    typer.Option(
        "--skip",
        metavar="A-B",
        help="Leave out the updates of steps A to B, or of the one step A. Later steps keep their "
        "numbers and their samples. If A is not after STEP, step A-1 takes the place of STEP. May "
        "be repeated. Earlier skips stay in force, unless you give `--skip none`.",
    ),
]


def rewind(
    step: Annotated[
        int,
        typer.Argument(min=0, metavar="STEP", help="The last step to keep. 0 is the beginning."),
    ],
    name: RunName = None,
    run_dir: RunDir = None,
    skip: Skipped = None,
) -> None:
    """Take a run back to the end of an earlier step.

    Tenure loads the nearest earlier checkpoint, and replays from there with the code and the
    arguments that each step first had. A live run then trains on with its present code, and a
    paused one stays paused. A run that has ended goes on from that step when you repeat the command
    that started it.

    Nothing is deleted. Later checkpoints, and the files that your code wrote later, are kept in
    `rewound-N/` in the run's folder, and later metrics in `metrics-superseded.jsonl`. To leave the
    run as it is, use `tenure fork`.

        tenure rewind 200 --skip 209-215
    """
    client, request = chosen_run(name, run_dir), parse_rewind(step, skip or [])
    if client.live or client.status()["state"] not in ENDED:
        return follow(client.rewind(step, skip or []))
    folder = RunFolder(client.dir)
    history = History.read(folder)
    check_reached(client, history, request.step)
    history.route(folder, request.step)  # This raises if the step cannot be reached.
    last = history.stretches[-1] if history.stretches else None
    if last and last.nodes == 1 and Provenance(folder).read(last.code).host == socket.gethostname():
        from tenure.supervisor.main import supervise

        status = supervise(rewinding_launch(folder, folder, last, request))
        if status == 0:
            print("tenure: to train on from there, repeat the command that started the run")
        raise typer.Exit(status)
    # The replay needs hosts other than this one, so the request is left for the run's next start.
    folder.claim()
    with folder.writing():
        attrs.evolve(history, rewind=request).write(folder)
    print(f"the run's next start will take it back to the end of step {request.step}")


def replay(
    step: StepNumber,
    name: RunName = None,
    run_dir: RunDir = None,
    debug: Annotated[
        bool,
        typer.Option(
            "--pdb",
            help="Open the debugger at the step's first line, and at any exception. For a script, "
            "the step must have had one rank.",
        ),
    ] = False,
) -> None:
    """Run one past step again, to debug it, and change nothing.

    The step runs in this process, with the code, the weights and the samples that it first had, and
    its logged numbers are set beside the run's. The run may be live. What the code writes goes to a
    temporary folder. Environment variables are not recorded, so set those that your code reads.

    If a job file's step had several ranks, one process gives its numbers only to rounding. A
    script's step runs on as many ranks as it had.

        tenure replay 209 --pdb
    """
    client = chosen_run(name, run_dir, only_looks=True)
    folder = RunFolder(client.dir)
    history = History.read(folder)
    check_reached(client, history, step - 1)
    history.route(folder, step - 1)  # This raises if the step cannot be reached.
    reexec_with_hash_seed()
    stretch = _stretch_of_script(folder, step)
    if stretch and stretch.ranks > 1:
        return _replay_on_ranks(client, stretch, step, debug)
    with _scratch() as scratch:
        reach(folder, scratch, step - 1, functools.partial(print, flush=True))
        from tenure.cli.local.replay import Debugger, compare_logged, run_step
        from tenure.cli.local.script_replay import run_scripts_step

        if stretch:
            run_scripts_step(
                folder,
                scratch,
                stretch,
                step,
                before=Debugger().set_trace if debug else lambda: None,
                after=lambda logged: print(
                    printable("\n".join(compare_logged(folder, step, logged)))
                ),
                debug=debug,
                clean_up=lambda has_failed: _remove(scratch),
            )
        status = run_step(folder, scratch, step, debug)
    raise typer.Exit(status)


def _replay_on_ranks(client: Client, stretch: Stretch, step: int, debug: bool) -> None:
    """Runs a step of a script on as many ranks as it had, since one process cannot share it out."""
    folder = RunFolder(client.dir)
    history = History.read(folder)
    if debug:
        raise JobError(
            f"step {step} of the script had {stretch.ranks} ranks, and --pdb needs one; leave out "
            "--pdb to run it again on as many"
        )
    check_reached(client, history, step)
    with _scratch() as scratch:
        copy_for_replay(folder, scratch, history, history.route(folder, step - 1), step)
        warnings = replay_in_child(rewinding_launch(folder, scratch, stretch, Rewind(step)))
    is_exact = not any("not exact" in line for line in warnings)
    verdict = ", with the losses of the run" if is_exact else ""
    print(f"step {step} has run again on its {stretch.ranks} ranks{verdict}")


def samples(
    step: StepNumber,
    name: RunName = None,
    run_dir: RunDir = None,
    as_json: AsJson = False,
    save: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the step's tensors there, with `torch.save`."),
    ] = None,
) -> None:
    """Show which samples a past step trained on, or save its batch.

    For a job file, it lists each sample's `id` in the run and its `index` in the dataset. For an
    iterable dataset, the index is the item's position in its `lane`, in that epoch. `--save` writes
    the whole collated batch.

    A script loads its own data, so its step is run again, which needs a step that had one rank. The
    list then has the tensors that its models were called with, and `--save` writes them under
    `calls`.

    What your own code prints is shown only if it fails.

        tenure samples 209 --save batch.pt
    """
    client = chosen_run(name, run_dir, only_looks=True)
    folder = RunFolder(client.dir)
    if save:
        save = save.absolute()
        check_output(save)
    reexec_with_hash_seed()
    if stretch := _stretch_of_script(folder, step):
        check_reached(client, History.read(folder), step - 1)
        _show_inputs(folder, stretch, step, as_json, save)
    from tenure.cli.local.samples import PastStep
    from tenure.state import checkpoint  # The other commands do without torch.

    with _scratch() as scratch, HeldOutput() as output:
        past = PastStep(folder, step, scratch.path, output.warn)
        listed = past.listed() if as_json or not save else []
        if save:
            checkpoint.save(save, past.batch())
        saved = f"saved the batch of step {step} to {save}" if save else ""
        output.show(_text_of(listed, as_json, saved))


def _show_inputs(
    folder: RunFolder, stretch: Stretch, step: int, as_json: bool, save: Path | None
) -> NoReturn:
    """Runs a step of a script again, and lists or saves what its models are given."""
    if stretch.ranks > 1:
        raise JobError(
            f"step {step} had {stretch.ranks} ranks. A script loads its own data, so Tenure finds "
            "a step's samples by running it again in one process, which cannot stand in for several"
        )
    with _scratch() as scratch:
        reach(folder, scratch, step - 1, functools.partial(print, "tenure:", file=sys.stderr))
        from tenure.cli.local.inputs import ModelInputs
        from tenure.cli.local.script_replay import run_scripts_step
        from tenure.state import checkpoint

        inputs = ModelInputs()

        def show(logged: dict[str, float]) -> None:
            if save:
                with interception.paused():
                    checkpoint.save(save, {"calls": inputs.calls})
            if not (listed := inputs.listed()):
                output.warn(f"step {step} called no torch module with a tensor")
            saved = f"saved the inputs of the models in step {step} to {save}" if save else ""
            output.show(_text_of(listed, as_json, saved))

        def clean_up(has_failed: bool) -> None:
            output.release(shows_held=has_failed)
            _remove(scratch)

        with HeldOutput() as output:
            run_scripts_step(
                folder,
                scratch,
                stretch,
                step,
                before=inputs.calls.clear,
                after=show,
                clean_up=clean_up,
                warn=output.warn,
            )


def _text_of(listed: list[dict[str, Any]], as_json: bool, saved: str) -> str:
    """Returns what `samples` prints. `saved` says where the batch went, if it was saved."""
    if as_json:
        return json.dumps(listed)
    if saved or not listed:
        return printable(saved)
    return "\n".join(table(list(listed[0]), (list(each.values()) for each in listed)))


def _stretch_of_script(folder: RunFolder, step: int) -> Stretch | None:
    """Returns the stretch that has this step, if the run is a script's."""
    stretch = History.read(folder).stretch_of(step)
    is_script = bool(stretch and Provenance(folder).read(stretch.code).script)
    wording.use(is_script=is_script)
    return stretch if is_script else None


@contextlib.contextmanager
def _scratch() -> Iterator[RunFolder]:
    with tempfile.TemporaryDirectory(prefix="tenure-past-") as path:
        yield RunFolder(Path(path))


def _remove(scratch: RunFolder) -> None:
    """Deletes the scratch folder of a process that ends in the middle of a script."""
    with interception.paused():
        shutil.rmtree(scratch.path, ignore_errors=True)
