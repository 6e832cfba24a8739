"""The supervisor's process: its signals, its clock, and how it starts and ends."""

import asyncio
import contextlib
import os
import resource
import signal
import sys
import time
import traceback
from typing import Any

from ..actors.errors import JobError
from ..actors.runtime.birth import GROUP_SIGNALS
from .console import Console
from .context import Context
from .control import Control
from .director import Director
from .folder import RunFolder, write_json
from .journal import Journal
from .launch import Launch
from .operations import Operations
from .requests import Requests
from .status import Status
from .training import ENDED, Training

# Nobody reads a detached run's output once it has begun; the logs have it.
_DETACHED_BYTES = 1 << 20
_TICK_S = 0.2
_STATUS_FILE_S = 30.0


def open_run(launch: Launch, console: Console) -> tuple[RunFolder, Journal]:
    folder = RunFolder(launch.directory, one_of_several=launch.cluster.nodes > 1)
    lock = folder.claim()
    journal = Journal(folder, console, held=launch.fresh)
    if lock.is_local:
        journal.warn(
            f"the file system of {folder.path} has no locks, so nothing keeps another machine "
            "from starting a run in this folder too"
        )
    return folder, journal


def supervise(launch: Launch, detached: bool = False) -> int:
    """Runs the job to its end, and returns the exit status. Raises `JobError` for bad input."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 16), hard))
    folder, journal = open_run(launch, Console(most_bytes=_DETACHED_BYTES if detached else None))
    with folder.registered():
        return asyncio.run(_Supervisor(launch, folder, journal).run())


def _assemble(context: Context, launch: Launch) -> tuple[Training, Status, Requests]:
    if launch.cluster.nodes == 1:
        director = Director(context, launch)
        status = Status(director)
        return director, status, Operations(director, status)
    from .hosts.follower import Follower, RelayedRequests  # Which one host need not wait for.
    from .hosts.leader import Leader

    if launch.cluster.node:
        follower = Follower(context, launch)
        status = Status(follower)
        return follower, status, RelayedRequests(follower, status)
    leader = Leader(context, launch)
    status = Status(leader)
    leader.requests = Operations(leader, status)
    return leader, status, leader.requests


class _Supervisor:
    def __init__(self, launch: Launch, folder: RunFolder, journal: Journal) -> None:
        self._launch = launch
        self._folder = folder
        self._journal = journal
        self._signalled = False
        self._bug: BaseException | None = None

    async def run(self) -> int:
        context = self._context = Context(self._folder, self._journal)
        training, self._status, self._requests = _assemble(context, self._launch)
        self._training = training
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(self._on_bug)
        for number in GROUP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                loop.add_signal_handler(number, self._on_signal, number)
        try:
            async with Control(training, self._requests).listening():
                try:
                    await self._train()
                finally:
                    await training.take_leave(sys.exception())
                    await self._finish()
        finally:
            await context.nursery.close()
        return int(training.state == "failed" or training.unsaved or self._bug is not None)

    async def _train(self) -> None:
        training, context = self._training, self._context
        preparing = asyncio.create_task(training.prepare())
        preparing.add_done_callback(context.notify)
        await context.until(lambda: preparing.done() or training.stopping)
        if not preparing.done():
            preparing.cancel()
            training.state, training.summary = "stopped", "stopped before the run began"
        elif preparing.result():
            context.nursery.background(self._tick())
            context.notify()
            try:
                await training.run()
            except Exception:  # Even an error of our own must not cost the user's work.
                if (snapshot := training.durable) and snapshot.position.step:
                    await training.save(snapshot)
                raise

    async def _finish(self) -> None:
        training, console = self._training, self._journal.console
        if training.state not in ENDED:
            training.state = "failed"
        if training.prepared:
            training.metrics.flush()
            self._show_progress()
            await self._write_status()
        console.close()
        if training.summary:
            console.say(training.summary, error=training.state == "failed" or training.unsaved)
        if coordinator := self._context.seat("coordinator").occupant:
            await coordinator.stop(1)
        if training.supplied:
            await training.supply.close(grace_s=0.2)
        self._context.notify()

    async def _tick(self) -> None:
        training, written = self._training, ("", 0.0)
        while True:
            training.on_tick()
            self._show_progress()
            now_s = time.monotonic()
            if written[0] != training.state or now_s - written[1] > _STATUS_FILE_S:
                written = training.state, now_s
                await self._write_status()
            await asyncio.sleep(_TICK_S)

    async def _write_status(self) -> None:
        status = await self._status.fresh()
        write_json(self._folder.status, {**status, "history": self._status.history()})

    def _show_progress(self) -> None:
        training, schedule = self._training, self._training.setup.plan.schedule
        if training.state == "starting":
            return
        speed = training.pace.steps_per_s(time.monotonic())
        evaluating = training.term and schedule.evaluation_due(training.term.position)
        note = training.state if training.state != "running" else "evaluating" * bool(evaluating)
        left_s = (schedule.total_steps - training.step) / speed if speed else None
        self._journal.console.progress(
            training.step,
            schedule.total_steps,
            speed * schedule.batch_size,
            left_s,
            training.metrics.latest,
            note,
        )

    def _on_signal(self, number: int) -> None:
        if not self._signalled:
            self._signalled = True
            name = signal.Signals(number).name
            hint = "; Ctrl-C again exits at once" if number == signal.SIGINT else ""
            self._journal.say("signal", f"{name}: saving a checkpoint and stopping{hint}")
            self._requests.stop()
        elif number == signal.SIGINT:
            self._journal.console.close()
            self._journal.say("failed", "interrupted; the last checkpoint stands")
            os._exit(1)  # The lifeline takes every actor with us.

    def _on_bug(self, loop: asyncio.AbstractEventLoop, details: dict[str, Any]) -> None:
        """An error of our own, outside the main course: save the user's work, and say so."""
        error = details.get("exception")
        if error is None or "socket" in details or "transport" in details:
            return
        self._bug = error
        if isinstance(error, JobError | OSError):
            self._journal.warn(f"stopping: {error}")
        else:
            self._journal.warn(
                f"stopping after an error:\n{''.join(traceback.format_exception(error))}"
            )
        self._requests.stop()
