"""One past step, run again in this process. All that it writes goes to a scratch folder.

The steps before it are replayed by a supervisor in that folder, each under its own code and ranks.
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

from tenure.actors.checkpoint_io import actor as checkpoint_io
from tenure.actors.checkpoint_io.protocol import Task
from tenure.actors.consumer.inline import InlineBackend
from tenure.actors.coordinator.protocol import Agreed
from tenure.actors.runtime.errors import Fault, is_ours
from tenure.actors.template.actor import Threads
from tenure.actors.template.protocol import Warned
from tenure.cli.local.loading import load, recorded_code
from tenure.job.errors import JobError
from tenure.job.origin import is_users
from tenure.job.skips import Skips
from tenure.loop.backend import Leave
from tenure.loop.run import Run
from tenure.loop.work import Work
from tenure.state.parts import Alone, Shards
from tenure.supervisor.launch import Launch, origin_launch
from tenure.supervisor.node.checkpoints import Checkpoints
from tenure.supervisor.node.snapshots import Snapshots
from tenure.supervisor.plan import Sizing, make_plan, override
from tenure.supervisor.records.console import Console, printable
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.history import History, Stretch
from tenure.supervisor.records.journal import Journal
from tenure.supervisor.records.metrics import rows_between
from tenure.supervisor.records.provenance import Provenance, Record


class _Debugger(pdb.Pdb):
    """Its first stop is the first line of the step that is the user's."""

    has_stopped = False

    def stop_here(self, frame: FrameType) -> bool:
        code = frame.f_code
        is_theirs = is_users(code.co_filename) and not is_ours(code.co_filename)
        is_wanted = self.has_stopped or is_theirs or code.co_name == "training_step"
        return is_wanted and super().stop_here(frame)

    def interaction(self, *arguments: Any) -> None:
        self.has_stopped = True
        super().interaction(*arguments)


class _Backend(InlineBackend):
    debugger: _Debugger | None = None

    def await_step(self, step: int) -> Work:
        work = super().await_step(step)
        if self.debugger:
            self.debugger.set_trace()
        return work


def run_step(folder: RunFolder, scratch: RunFolder, step: int, debug: bool) -> int:
    """From the newest checkpoint in the scratch folder. Returns the exit status."""
    history = History.read(folder)
    if (stretch := history.stretch_of(step)) is None:
        raise JobError(f"the run folder has no record of the code of step {step}")
    record = Provenance(folder).read(stretch.code)
    with contextlib.closing(Console(inline=True)) as console:
        journal = Journal(scratch, console)
        for doubt in _doubts(folder, step, stretch, record):
            journal.warn(doubt)
        backend = _prepare(folder, scratch, journal, stretch, record, step)
        backend.debugger = _Debugger() if debug else None
        run = Run(backend)
        backend.seeding.begin_set_up()
        try:
            backend.job.train(run)
            run._loop.conclude()
        except (Leave, bdb.BdbQuit):
            pass
        except Exception as error:
            sys.settrace(None)
            print(printable(Fault.of(error).traceback), file=sys.stderr)
            if debug:
                pdb.post_mortem(error.__traceback__)
            return 1
    return 0


def _doubts(folder: RunFolder, step: int, stretch: Stretch, record: Record) -> list[str]:
    doubts = []
    if stretch.ranks > 1:
        doubts.append(
            f"step {step} had {stretch.ranks} ranks, so one process gives it only to rounding"
        )
    if record.data:
        doubts.append(f"the workers of step {step} had older code, and here they have the loop's")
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
    record: Record,
    step: int,
) -> _Backend:
    def hear(news: object) -> None:
        if isinstance(news, Warned):
            journal.warn_once(news.text)
        elif isinstance(news, Agreed) and not news.evaluation:
            sys.settrace(None)
            print(printable("\n".join(_compare(folder, step, news.logged))))
            raise Leave

    async def archive(message: Task) -> Any:
        return checkpoint_io.serve(message)

    code = recorded_code(folder, record, scratch.path)
    job, declared, datasets = load(code, journal.warn_once)
    outline = override(declared, record.settings | {"ranks": 1, "model_parallel": 1, "slots": None})
    plan = make_plan(outline, datasets.lengths, torch.cuda.device_count())
    if plan.lanes and stretch.nodes > 1:
        raise JobError("each host cut its own steps from the stream, which one process cannot do")
    launch = Launch(code=code, directory=scratch.path)
    if origin := History.read(folder).origin:
        launch = origin_launch(launch, origin) if not scratch.checkpoint_files() else launch
    checkpoints = Checkpoints(scratch, journal, snapshots := Snapshots(), archive)
    checkpoints.conventions = code.conventions
    asyncio.run(checkpoints.resume(launch, plan, {}))
    checkpoints.refuse_if_unreadable()
    share = -(-outline.batch_size * declared.model_parallel // stretch.ranks)
    microbatch = None if outline.has_batch_sampler else stretch.microbatch or share
    plan, current, position = (
        attrs.evolve(plan, microbatch=microbatch),
        snapshots.current,
        snapshots.position,
    )
    assignment = plan.assignment(scratch.path, folder.identity()["id"], "replay", position)
    assignment = attrs.evolve(assignment, highest_step=step)
    saved = Shards(current.memories, current.count, Alone()) if current else None
    rules = plan.rules(
        Sizing(plan.least_slots, 0, outline.batch_size * (1 + bool(plan.lanes))), position
    )
    torch.set_num_threads(Threads.per_rank(stretch.ranks))
    return _Backend(job, datasets, assignment, rules, saved, hear, checkpoints.bookmarks.find)


def _compare(folder: RunFolder, step: int, logged: dict[str, float]) -> list[str]:
    rows = [row.logged for row in rows_between(folder.metrics, step, step) if row.place[1] == 1]
    lines = [f"step {step} has run again" + ", and logged nothing" * (not logged)]
    for name, now in logged.items():
        if not rows or name not in rows[0]:
            lines.append(f"{name} {now!r}")
        elif (was := rows[0][name]) == now or (was is None and not math.isfinite(now)):
            lines.append(f"{name} {now!r}, as in the run")
        else:
            lines.append(f"{name} {now!r}; the run had {was!r}")
    return lines
