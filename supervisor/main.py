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

from tenure.actors.runtime.startup import GROUP_SIGNALS
from tenure.job.errors import JobError
from tenure.supervisor.clock import AwakeClock
from tenure.supervisor.control.requests import Requests
from tenure.supervisor.control.server import Control
from tenure.supervisor.control.status import Status
from tenure.supervisor.driver import Driver
from tenure.supervisor.hosts.follower import Follower
from tenure.supervisor.launch import Launch
from tenure.supervisor.node.context import Context
from tenure.supervisor.node.deadline import Deadline
from tenure.supervisor.node.sidecars import Sidecars
from tenure.supervisor.policy.commands import RunState, Save
from tenure.supervisor.policy.view import RunView
from tenure.supervisor.records.console import Console
from tenure.supervisor.records.folder import RunFolder, write_json
from tenure.supervisor.records.journal import Journal
from tenure.supervisor.records.last_status import STATUS_FILE_S

# Nobody reads a detached run's output once it has begun; the logs have it.
_DETACHED_BYTES = 1 << 20
_TICK_S = 0.2
_REMAKE_S = 2.0  # Whoever is deleting the run folder should have finished by then.


def open_run(launch: Launch, console: Console) -> tuple[RunFolder, Journal]:
    folder = RunFolder(launch.directory, one_of_several=launch.cluster.nodes > 1)
    lock = folder.claim()
    journal = Journal(folder, console, held=launch.fresh)
    journal.guard((*launch.code.args, launch.mirror or ""))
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
    console = Console(most_bytes=_DETACHED_BYTES if detached else None)
    with contextlib.closing(console):
        folder, journal = open_run(launch, console)
        with folder.registered():
            return asyncio.run(_Supervisor(launch, folder, journal).run())


class _Supervisor:
    def __init__(self, launch: Launch, folder: RunFolder, journal: Journal) -> None:
        self._launch = launch
        self._folder = folder
        self._journal = journal
        self._signalled = self._is_stopping = False
        self._bug: BaseException | None = None
        self._cut_short: RunView | None = None

    async def run(self) -> int:
        context = self._context = Context(self._folder, self._journal)
        launch = self._launch
        course = Follower(context, launch) if launch.cluster.node else Driver(context, launch)
        self._course, self._status = course, Status(course, self._view)
        self._staff, self._parted = Sidecars(course.node), asyncio.Event()
        self._deadline = Deadline(course.node, self._staff.mirror_s, self._checkpoint)
        control = Control(
            course.node, Requests(course, self._status, self._stop, self._parted.wait)
        )
        self._folder.on_moved = lambda is_new: self._on_moved(control, is_new)
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(self._on_bug)
        for number in GROUP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                loop.add_signal_handler(number, self._on_signal, number)
        try:
            async with control.listening():
                ticking = context.spawner.background(self._tick())
                timing = context.spawner.background(self._mind_the_time())
                try:
                    await self._train()
                finally:
                    ticking.cancel()
                    timing.cancel()
                    await course.take_leave(sys.exception())
                    await self._finish()
        finally:
            await context.spawner.close()
        view = self._view()
        return int(view.state is RunState.FAILED or view.unsaved or self._bug is not None)

    def _view(self) -> RunView:
        return self._cut_short or self._course.view()

    def _stop(self) -> None:
        self._is_stopping = True
        self._course.stop()
        self._context.notify()

    async def _checkpoint(self) -> None:
        await self._course.operate({"request": "checkpoint"}, lambda text: None, asyncio.Future())

    async def _mind_the_time(self) -> None:
        reason = await self._deadline.arrive()
        if not self._is_stopping:
            self._journal.say("out_of_time", f"{reason}: saving a checkpoint and stopping")
            self._stop()

    async def _prepare(self) -> None:
        await self._course.prepare(self._staff.fetch)
        if self._course.node.has_begun or self._view().state is RunState.COMPLETED:
            self._staff.start()

    async def _train(self) -> None:
        course, context = self._course, self._context
        preparing = asyncio.create_task(self._prepare())
        preparing.add_done_callback(context.notify)
        await context.until(lambda: preparing.done() or self._is_stopping)
        if not preparing.done():
            preparing.cancel()
            self._cut_short = RunView(RunState.STOPPED, summary="stopped before the run began")
            return
        preparing.result()
        if self._is_stopping:  # It may have come just before there was a run to take it.
            course.stop()
        context.notify()
        if not self._view().has_ended:
            if course.node.has_begun:  # However soon we are killed, the folder says who was here.
                write_json(self._folder.status, self._status.now())
            await course.run()

    async def _finish(self) -> None:
        node, console = self._course.node, self._journal.console
        if not self._view().has_ended:
            self._cut_short = RunView(RunState.FAILED)
        view, error = self._view(), sys.exception()
        # Host 0 tells of the run's end, unless there is no run yet, or host 0 is what was lost.
        is_untold = not node.has_begun if self._launch.cluster.node == 0 else self._course.is_orphan
        if view.state is RunState.FAILED and is_untold:
            cause = {"cause": view.failure or view.summary or str(error)}
            self._staff.notify(
                {"time": time.time(), "event": "failed", "message": cause["cause"], **cause}
            )
        if node.has_begun and self._folder.follow():
            cause = {"cause": view.failure or str(error)} if view.state is RunState.FAILED else {}
            self._journal.record(view.state, view.summary, step=node.step, **cause)
            node.chronicle.metrics.flush()
            self._show_progress(view)
            await self._write_status()
        console.end_progress()
        if view.summary and not isinstance(error, JobError):
            console.say(view.summary, error=view.state is RunState.FAILED or view.unsaved)
        await node.close()
        self._deadline.remember()  # In time for the mirror's last round.
        await self._staff.finish()
        self._deadline.remember()
        self._parted.set()
        self._context.notify()

    async def _tick(self) -> None:
        node, clock = self._course.node, AwakeClock()
        written, then_s = ("", 0.0), 0.0
        while True:
            now_s = clock.now_s()
            self._context.waits.on_tick(now_s - then_s)
            then_s = now_s
            if node.has_begun:
                self._folder.follow(patience_s=_REMAKE_S)
                node.on_tick()
                self._course.on_tick()
                self._show_progress(view := self._view())
                if written[0] != view.state or now_s - written[1] > STATUS_FILE_S:
                    written = view.state, now_s
                    self._context.spawner.background(self._write_status())
            await asyncio.sleep(_TICK_S)

    async def _write_status(self) -> None:
        status = await self._status.fresh()
        write_json(self._folder.status, {**status, "history": self._status.history()})

    def _show_progress(self, view: RunView) -> None:
        node = self._course.node
        done, total = self._context.feeding.replay_progress()
        if total:
            line = f"step {node.step}  replaying the stream: {done:,} of {total:,} items"
            self._journal.console.bar(done, total, line)
        elif view.state is not RunState.STARTING:
            evaluating = node.rank_group and node.plan.schedule.evaluation_due(
                node.rank_group.position
            )
            note = "evaluating" * bool(evaluating) if view.state is RunState.RUNNING else view.state
            node.chronicle.show(node.plan.schedule, node.step, note)

    def _on_moved(self, control: Control, is_new: bool) -> None:
        if is_new:
            self._context.spawner.background(control.listen())
        news = "was deleted, and has been made again" if is_new else "has been moved; it is now"
        self._journal.warn(f"the run folder {news} at {self._folder.path}")

    def _on_signal(self, number: int) -> None:
        if not self._signalled:
            self._signalled = True
            name = signal.Signals(number).name
            hint = "; Ctrl-C again exits at once" if number == signal.SIGINT else ""
            self._journal.say("signal", f"{name}: saving a checkpoint and stopping{hint}")
            self._stop()
        elif number == signal.SIGINT:
            self._journal.console.end_progress()
            self._journal.say("failed", "interrupted; the last checkpoint stands")
            self._journal.console.close()
            os._exit(1)  # The lifeline takes every actor with us.

    def _on_bug(self, loop: asyncio.AbstractEventLoop, details: dict[str, Any]) -> None:
        """An error of our own, outside the main course: save the user's work, and say so."""
        error = details.get("exception")
        if error is None or "socket" in details or "transport" in details:
            return
        is_first, self._bug = self._bug is None, error
        if isinstance(error, JobError | OSError):
            self._journal.warn(f"stopping: {error}")
        else:
            self._journal.warn(
                f"stopping after an error:\n{''.join(traceback.format_exception(error))}"
            )
        if is_first and self._course.node.step:
            self._course.node.tell(Save())  # The error may keep the run from ending in good order.
        self._stop()
