"""This module brings the state of a past step into a scratch folder, and leaves the run as it is.

It is a rewind of a copy. The scratch folder gets the run's records and its nearest checkpoint, and
a supervisor that only rewinds replays the steps from there. `replay`, `samples` and `fork` all
begin that way.
"""

import contextlib
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable

import attrs

from tenure.job.errors import JobError
from tenure.state import store
from tenure.supervisor.client import Client, RequestFailed
from tenure.supervisor.forks import copy_records
from tenure.supervisor.launch import Launch
from tenure.supervisor.policy.events import Rewind
from tenure.supervisor.records.console import printable
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.history import History, Route, Stretch
from tenure.supervisor.records.metrics import copy_rows
from tenure.supervisor.records.provenance import Provenance
from tenure.supervisor.records.settings import migrated


def check_reached(client: Client, history: History, step: int) -> None:
    if step > (reached := max(client.status()["step"], history.reached)):
        raise RequestFailed(f"the run has only reached step {reached}")


def rewinding_launch(
    run: RunFolder, folder: RunFolder, stretch: Stretch, request: Rewind
) -> Launch:
    """Returns the launch of a supervisor that only rewinds, with a stretch's code and settings.

    The code is read from the records in `run`. The supervisor works in `folder`, which is either
    that same folder or a scratch copy. This also changes to the working directory that the run had.
    """
    provenance = Provenance(run)
    record = provenance.read(stretch.code)
    code = provenance.code(record)
    if folder is not run:
        code = attrs.evolve(code, files=code.files.writing_in(folder.path))
    with contextlib.suppress(OSError):
        os.chdir(record.folder)
    overrides = {name: value for name, value in record.settings.items() if value is not None}
    overrides["ranks"] = stretch.ranks
    return Launch(code=code, directory=folder.path, overrides=overrides, rewind=request)


def reach(
    run: RunFolder,
    scratch: RunFolder,
    step: int,
    say: Callable[[str], None],
    gpus: str | None = None,
) -> int:
    """Leaves a checkpoint of the step in the scratch folder, by replay if the run has none.

    The run's very beginning needs no checkpoint, and gets none. It returns the step after
    which the scratch folder has the files that the replayed code wrote.
    """
    history = History.read(run)
    route = history.route(run, step)
    copy_for_replay(run, scratch, history, route, step)
    if route.segments:
        first = route.first_step + 1
        steps = f"steps {first} to {step}" if first < step else f"step {step}"
        say(f"replaying {steps} first, since there is no checkpoint of step {step}")
        last_stretch, _ = route.segments[-1]
        launch = rewinding_launch(run, scratch, last_stretch, Rewind(step))
        replay_in_child(attrs.evolve(launch, gpus=gpus))
        return max(route.first_step, last_stretch.step)
    return step


def copy_for_replay(
    run: RunFolder, scratch: RunFolder, history: History, route: Route, step: int
) -> None:
    """Copies into the scratch folder all that a replay needs, from a route's start to a step.

    A link to the checkpoint would not do, since a live run may prune it at any time.
    """
    with scratch.writing():
        scratch.checkpoints.mkdir(parents=True)
        if checkpoint := route.checkpoint:
            store.copy(checkpoint, scratch.checkpoints / checkpoint.name)
        copy_records(run, scratch, migrated(run))
        attrs.evolve(history, rewind=None).write(scratch)
        copy_rows(run.metrics, scratch.metrics, route.first_step, step)


def replay_in_child(launch: Launch) -> list[str]:
    """Carries out the launch's rewind in a child process, which leaves a checkpoint of its goal.

    The child's warnings are always shown and returned, and the rest of its output only if it fails.
    """

    def work() -> None:
        from tenure.supervisor.main import supervise

        for fd in (1, 2):
            os.dup2(output.fileno(), fd)
        try:
            sys.exit(supervise(launch))
        except JobError as error:
            sys.exit(f"{getattr(error, 'detail', '')}{error}")

    with tempfile.TemporaryFile() as output:
        process = multiprocessing.get_context("fork").Process(target=work)
        process.start()
        try:
            process.join()
        finally:  # If this command is interrupted, its scratch folder is about to be deleted.
            process.terminate()
            process.join()
        output.seek(0)
        printed = output.read().decode(errors="replace")
    folder = RunFolder(launch.directory)
    is_cut_short = History.read(folder).rewind is not None
    if process.exitcode or is_cut_short or not folder.checkpoint_files():
        raise RequestFailed("the earlier steps could not be replayed; the cause is above", printed)
    warnings = [line for line in printed.splitlines() if "warning: " in line]
    for line in warnings:
        print(printable(line), file=sys.stderr)
    return warnings
