"""This module runs one past step again in this process, for `tenure replay`.

The command has prepared a scratch run folder whose newest checkpoint is of the step before. The
step runs from there, under the code that was recorded for it, and writes only to that folder.
"""

import asyncio
import bdb
import contextlib
import math
import pdb
import sys
from types import FrameType
from typing import Any

import attrs
import torch

from tenure.actors.coordinator.protocol import Agreed
from tenure.actors.runtime.errors import Fault
from tenure.actors.template.actor import Threads
from tenure.actors.template.code import Code
from tenure.actors.template.protocol import Warned
from tenure.cli.local.run import LocalRun, local_checkpoints, recorded_code
from tenure.job.errors import JobError
from tenure.job.kinds import SourceKind
from tenure.job.origin import is_users
from tenure.job.skips import Skips
from tenure.loop.interfaces import Leave
from tenure.loop.loop import Loop
from tenure.loop.protocol import AttemptSpec
from tenure.loop.run import call_train
from tenure.supervisor.launch import Launch, origin_launch
from tenure.supervisor.node.checkpoints import Checkpoints
from tenure.supervisor.node.snapshots import Snapshots
from tenure.supervisor.plan import Plan, make_plan, override
from tenure.supervisor.records.console import Console, printable
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.history import History, Stretch
from tenure.supervisor.records.journal import Journal
from tenure.supervisor.records.metrics import rows_between
from tenure.supervisor.records.provenance import GenerationRecord, Provenance


class Debugger(pdb.Pdb):
    """A `pdb` that passes over Tenure's and the libraries' frames until its first stop."""

    has_stopped = False

    def stop_here(self, frame: FrameType) -> bool:
        code = frame.f_code
        is_wanted = (
            self.has_stopped or is_users(code.co_filename) or code.co_name == "training_step"
        )
        return is_wanted and super().stop_here(frame)

    def interaction(self, *arguments: Any) -> None:
        self.has_stopped = True
        super().interaction(*arguments)


def run_step(folder: RunFolder, scratch: RunFolder, step: int, debug: bool) -> int:
    """Runs the step, and prints how its logged numbers compare. Returns the exit status."""
    history = History.read(folder)
    if (stretch := history.stretch_of(step)) is None:
        raise JobError(f"the run folder has no record of the code of step {step}")
    record = Provenance(folder).read(stretch.code)
    with contextlib.closing(Console(inline=True)) as console:
        journal = Journal(scratch, console)
        for doubt in doubts_about(folder, step, stretch, record):
            journal.warn(doubt)
        loop = _prepare(folder, scratch, journal, stretch, record, step, debug)
        try:
            call_train(loop)
        except (Leave, bdb.BdbQuit):
            pass
        except Exception as error:
            sys.settrace(None)
            print(printable(Fault.of(error).traceback), file=sys.stderr)
            if debug:
                pdb.post_mortem(error.__traceback__)
            return 1
    return 0


def doubts_about(
    folder: RunFolder, step: int, stretch: Stretch, record: GenerationRecord
) -> list[str]:
    """Returns the reasons why the step may come out differently than it did in the run."""
    doubts = []
    if stretch.ranks > 1:
        doubts.append(
            f"step {step} had {stretch.ranks} ranks, so one process gives it only to rounding"
        )
    if record.data:
        doubts.append(
            f"the data of step {step} was loaded by older code than the loop had, and here the "
            "loop's code loads it, so the samples may differ"
        )
    if record.device != ("cuda" if torch.cuda.device_count() else "cpu"):
        doubts.append(f"step {step} ran on another kind of device, so its numbers may differ")
    if changed := record.changed_packages():
        doubts.append(f"the replay may not be exact: {', '.join(changed[:8])}")
    if step in (History.read(folder).skips or Skips()):
        doubts.append(f"the run has skipped step {step}; this is what it would have done")
    return doubts


def _prepare(
    folder: RunFolder,
    scratch: RunFolder,
    journal: Journal,
    stretch: Stretch,
    record: GenerationRecord,
    step: int,
    debug: bool,
) -> Loop:
    """Returns a loop that restores the scratch checkpoint, and leaves after one step."""

    def hear(news: object) -> None:
        if isinstance(news, Warned):
            journal.warn_once(news.text)
        elif isinstance(news, Agreed) and not news.evaluation:
            sys.settrace(None)
            print(printable("\n".join(compare_logged(folder, step, news.logged))))
            raise Leave

    local = LocalRun(recorded_code(folder, record, scratch.path), journal.warn_once)
    code, declared = local.code, local.declared
    summary = override(declared, record.settings | {"ranks": 1, "model_parallel": 1, "slots": None})
    plan = make_plan(summary, local.datasets.lengths, torch.cuda.device_count())
    if plan.kind is SourceKind.STREAMED and stretch.nodes > 1:
        raise JobError(
            f"step {step} read an iterable dataset on {stretch.nodes} machines, each of which had "
            "its own part of it, so one process cannot run that step again"
        )
    snapshots, checkpoints = load_start(folder, scratch, journal, code, plan)
    # This one rank has the whole batch. Microbatches no larger than a rank's share was keep the
    # forward passes as they were.
    share = -(-summary.ids_per_step * declared.model_parallel // stretch.ranks)
    microbatch = None if plan.kind is SourceKind.BATCHED else stretch.microbatch or share
    plan = attrs.evolve(plan, microbatch=microbatch)
    position = snapshots.position
    # With this highest step, `step.replayed` is true.
    spec = AttemptSpec(
        generation="replay", microbatch=microbatch, start=position, highest_step=step
    )
    assignment = plan.assignment(scratch.path, folder.identity(), spec)
    torch.set_num_threads(Threads.per_rank(stretch.ranks))
    before_step = Debugger().set_trace if debug else None
    return local.loop(plan, assignment, snapshots, checkpoints.bookmarks, hear, before_step)


def load_start(
    folder: RunFolder, scratch: RunFolder, journal: Journal, code: Code, plan: Plan
) -> tuple[Snapshots, Checkpoints]:
    """Reads the state with which the step begins."""
    launch = Launch(code=code, directory=scratch.path)
    origin = History.read(folder).origin
    if origin and not scratch.checkpoint_files():  # The step is the first after `--from`.
        launch = origin_launch(launch, origin)
    snapshots = Snapshots()
    checkpoints = local_checkpoints(scratch, journal, snapshots)
    checkpoints.conventions = code.conventions
    asyncio.run(checkpoints.resume(launch, plan, {}))
    checkpoints.refuse_if_unreadable()
    return snapshots, checkpoints


def compare_logged(folder: RunFolder, step: int, logged: dict[str, float]) -> list[str]:
    """Returns lines that set each logged number beside the one in the run's metrics."""
    rows = [row.logged for row in rows_between(folder.metrics, step, step) if row.place[1] == 1]
    lines = [f"step {step} has run again"]
    if not logged:
        lines[0] += ", and logged nothing"
    for name, now in logged.items():
        if not rows or name not in rows[0]:
            lines.append(f"{name} {now!r}")
        elif (was := rows[0][name]) == now or (was is None and not math.isfinite(now)):
            lines.append(f"{name} {now!r}, as in the run")
        else:
            lines.append(f"{name} {now!r}; the run had {was!r}")
    return lines
