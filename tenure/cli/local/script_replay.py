"""This module runs one past step of a script again in this process.

That serves `tenure replay`, and `tenure samples`, since only the script knows its data. The script
cannot be unwound without running its handlers, so the process ends with the step.
"""

import bdb
import functools
import os
import pdb
import sys
from collections.abc import Callable
from typing import NoReturn

import torch

from tenure.actors.consumer.protocol import StartAgain
from tenure.actors.coordinator.protocol import Agreed
from tenure.actors.runtime.errors import Fault
from tenure.actors.runtime.startup import flush_output
from tenure.actors.template.protocol import Warned
from tenure.cli.local.replay import doubts_about, load_start
from tenure.cli.local.run import recorded_code
from tenure.cli.local.script import LocalScript, known_first_loop, start_again
from tenure.data.lengths import NO_DATA
from tenure.job.errors import JobError
from tenure.job.summary import JobSummary
from tenure.loop.interfaces import Leave
from tenure.loop.protocol import AttemptSpec
from tenure.scripts import moments
from tenure.supervisor.plan import make_plan, override
from tenure.supervisor.records.console import Console, printable
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.history import Stretch
from tenure.supervisor.records.journal import Journal
from tenure.supervisor.records.provenance import Provenance


def run_scripts_step(
    folder: RunFolder,
    scratch: RunFolder,
    stretch: Stretch,
    step: int,
    *,
    before: Callable[[], None],
    after: Callable[[dict[str, float]], None],
    debug: bool = False,
    clean_up: Callable[[bool], None],
    warn: Callable[[str], None] | None = None,
) -> NoReturn:
    """Runs the step between `before` and `after`, and then ends the process.

    `after` gets what the step has logged. `clean_up` comes last, and is told whether the step has
    failed. Tenure's warnings go to `warn`, or else to the console.
    """
    record, console = Provenance(folder).read(stretch.code), Console(inline=True)
    journal = Journal(scratch, console)
    warn_once = functools.cache(warn or journal.warn)
    for doubt in doubts_about(folder, step, stretch, record):
        warn_once(doubt)
    code = recorded_code(folder, record, scratch.path)
    summary = override(JobSummary.of_script(), record.settings | {"steps": None})
    plan = make_plan(summary, NO_DATA, torch.cuda.device_count())
    snapshots, _ = load_start(folder, scratch, journal, code, plan)
    spec = AttemptSpec(
        generation=stretch.code,
        microbatch=None,
        start=snapshots.position,
        highest_step=step,
        first_loop=known_first_loop(),
    )

    def hear(news: object) -> None:
        if isinstance(news, Warned):
            warn_once(news.text)
        elif isinstance(news, Agreed) and not news.evaluation:
            sys.settrace(None)
            after(news.logged)
            raise Leave

    def leave(status: int) -> NoReturn:
        flush_output()
        clean_up(status != 0)
        os._exit(status)

    def end(cause: BaseException | StartAgain) -> NoReturn:
        sys.settrace(None)
        if isinstance(cause, StartAgain) and not cause.ranks:
            flush_output()
            clean_up(False)
            start_again(cause)
        console.close()
        if isinstance(cause, Leave | bdb.BdbQuit):
            leave(0)
        if isinstance(cause, JobError | StartAgain):
            print(printable(f"tenure: {cause}"), file=sys.stderr)
        else:
            print(printable(Fault.of(cause).traceback), file=sys.stderr)
            if debug:
                pdb.post_mortem(cause.__traceback__)
        leave(1)

    # A process with no snapshot learns that a loop trains only at the end of the step's work.
    if snapshots.current:
        moments.entered.append(before)
    else:
        moments.before_watch.append(lambda frame: before())
    script = LocalScript(
        code, plan.assignment(scratch.path, folder.identity(), spec), snapshots, hear
    )
    try:
        script.run(end)
    except BaseException as error:
        end(error)
    end(JobError(f"the script ended before it came to step {step}"))
