"""This module is the supervisor's process: its start, its signals and its end.

Every host of a run has one supervisor. On host 0 a `Driver` steers the run, and on any other host a
`Follower` takes its orders. Around either, this module runs what each host needs for itself: the
control socket, the sidecars, the time limit, and a regular tick.
"""

import asyncio
import contextlib
import math
import os
import resource
import signal
import sys
import time
import traceback
from typing import Any

from tenure.actors.runtime.startup import GROUP_SIGNALS
from tenure.job import wording
from tenure.job.errors import JobError
from tenure.supervisor.clock import AwakeClock
from tenure.supervisor.control.requests import RequestHandler
from tenure.supervisor.control.server import ControlServer
from tenure.supervisor.control.status import StatusBuilder
from tenure.supervisor.driver import Driver
from tenure.supervisor.hosts.follower import Follower
from tenure.supervisor.launch import Launch
from tenure.supervisor.node.context import Context
from tenure.supervisor.node.deadline import Deadline
from tenure.supervisor.node.gpu_claim import GpuClaim, choose_gpus
from tenure.supervisor.node.sidecars import Sidecars
from tenure.supervisor.policy.commands import RunState, Save
from tenure.supervisor.policy.view import RunView
from tenure.supervisor.records.console import Console
from tenure.supervisor.records.folder import RunFolder, write_json
from tenure.supervisor.records.journal import Journal
from tenure.supervisor.records.last_status import STATUS_FILE_S

# A detached run's output goes to a temporary file, which nobody reads once the run has begun.
_DETACHED_BYTES = 1 << 20
_TICK_S = 0.2
_GPUS_S = 2.0
# A deleted run folder is made again after this long, when whoever deletes it should have finished.
_REMAKE_S = 2.0


def open_run(launch: Launch, console: Console) -> tuple[RunFolder, Journal]:
    """Applies `--gpus`, locks the run folder and opens its journal.

    Raises `JobError` if there is no such GPU, or if a run is live in the folder.
    """
    wording.use(is_script=launch.code.script is not None)
    choose_gpus(launch.gpus)
    folder = RunFolder(launch.directory, one_of_several=launch.cluster.nodes > 1)
    lock = folder.claim()
    journal = Journal(folder, console, held=launch.fresh)
    journal.learn_secrets((*launch.code.args, launch.mirror or ""))
    if lock.is_local:
        journal.notice(
            f"the file system of {folder.path} has no locks, so nothing keeps another machine "
            "from starting a run in this folder too"
        )
    return folder, journal


def supervise(launch: Launch, detached: bool = False) -> int:
    """Runs the job to its end, and returns the exit status. Raises `JobError` for bad input."""
    # Each actor takes several descriptors, so the usual soft limit would cap the workers.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 16), hard))
    console = Console(most_bytes=_DETACHED_BYTES if detached else None)
    with contextlib.closing(console):
        folder, journal = open_run(launch, console)
        with folder.registered():
            return asyncio.run(_SupervisorProcess(launch, folder, journal).run())


class _SupervisorProcess:
    """A `_SupervisorProcess` takes one host through one start of a run, up to its exit status.

    However the run ends, by its last step, a request, a signal or an error of our own, it ends by
    the same path: the hosts part, the end is recorded, the actors are closed, and the sidecars
    finish.
    """

    def __init__(self, launch: Launch, folder: RunFolder, journal: Journal) -> None:
        self._launch = launch
        self._folder = folder
        self._journal = journal
        self._was_signalled = False
        self._is_stopping = False
        self._bug: BaseException | None = None
        self._own_ending: RunView | None = None
        """How the run ended, if it was cut short before the driver or follower could say."""

    async def run(self) -> int:
        """Returns the exit status, which is not 0 if the run failed or could not save its state."""
        launch = self._launch
        gpus = GpuClaim(launch, self._folder.name, self._journal)
        context = self._context = Context(self._folder, self._journal, gpus)
        course = Follower(context, launch) if launch.cluster.node else Driver(context, launch)
        self._course = course
        self._status = StatusBuilder(course, self._view)
        self._sidecars = Sidecars(course.node)
        self._sidecars_finished = asyncio.Event()
        self._deadline = Deadline(course.node, self._sidecars.mirror_s, self._checkpoint)
        control = ControlServer(
            course.node,
            RequestHandler(course, self._status, self._stop, self._sidecars_finished.wait),
        )
        self._folder.on_moved = lambda is_new: self._on_moved(control, is_new)
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(self._on_bug)
        for number in GROUP_SIGNALS:
            is_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not is_nohup:
                loop.add_signal_handler(number, self._on_signal, number)
        try:
            async with control.listening():
                ticking = context.spawner.background(self._tick())
                timing = context.spawner.background(self._stop_at_deadline())
                try:
                    await self._train()
                finally:
                    ticking.cancel()
                    timing.cancel()
                    await course.announce_end(sys.exception())
                    await self._finish()
        finally:
            await context.spawner.close()
        view = self._view()
        if view.state is RunState.FAILED:
            return view.failed_status
        return int(view.unsaved or self._bug is not None)

    def _view(self) -> RunView:
        return self._own_ending or self._course.view()

    def _stop(self) -> None:
        self._is_stopping = True
        self._course.stop()
        self._context.notify()

    async def _checkpoint(self) -> None:
        await self._course.operate({"request": "checkpoint"}, lambda text: None, asyncio.Future())

    async def _stop_at_deadline(self) -> None:
        """Stops the run early enough to save it within `--time-limit`, or within Slurm's limit."""
        reason = await self._deadline.wait_until_due()
        if not self._is_stopping:
            self._journal.say("out_of_time", f"{reason}: saving a checkpoint and stopping")
            self._stop()

    async def _prepare(self) -> None:
        await self._course.prepare(self._sidecars.fetch)
        if self._course.node.has_begun or self._view().state is RunState.COMPLETED:
            self._sidecars.start()

    async def _train(self) -> None:
        """Prepares the run and trains until it ends. A stop cancels a preparation
        that is under way.
        """
        course, context = self._course, self._context
        preparing = asyncio.create_task(self._prepare())
        preparing.add_done_callback(context.notify)
        await context.until(lambda: preparing.done() or self._is_stopping)
        if not preparing.done():
            preparing.cancel()
            self._own_ending = RunView(RunState.STOPPED, summary="stopped before the run began")
            return
        preparing.result()
        if self._is_stopping:  # The stop may have come just before there was a run to take it.
            course.stop()
        context.notify()
        if not self._view().has_ended:
            if course.node.has_begun:
                # However soon this process is killed, the folder then shows that it was here.
                write_json(self._folder.status, self._status.now())
            await course.run()

    async def _finish(self) -> None:
        """Records and announces how the run ended, closes the actors, and lets the
        sidecars finish.
        """
        node, console = self._course.node, self._journal.console
        if not self._view().has_ended:
            self._own_ending = RunView(RunState.FAILED)
        view, error = self._view(), sys.exception()
        # The leader's journal sends the run's last event to `--notify`. That cannot happen if the
        # run never began, or if the leader is what was lost, so then the event is sent from here.
        is_untold = not node.has_begun if self._launch.cluster.node == 0 else self._course.is_orphan
        if view.state is RunState.FAILED and is_untold:
            cause = {"cause": view.failure or view.summary or str(error)}
            self._sidecars.notify(
                {"time": time.time(), "event": "failed", "message": cause["cause"], **cause}
            )
        if node.has_begun and self._folder.follow():
            cause = {"cause": view.failure or str(error)} if view.state is RunState.FAILED else {}
            self._journal.record(view.state, view.summary, step=node.step, **cause)
            node.progress.metrics.flush()
            self._show_progress(view)
            await self._write_status()
        console.end_progress()
        if view.summary and not isinstance(error, JobError):
            console.say(view.summary, error=view.state is RunState.FAILED or view.unsaved)
        await node.close()
        self._context.gpus.release()
        self._deadline.remember()  # This write is in time for the mirror's last round.
        await self._sidecars.finish()
        self._deadline.remember()
        self._sidecars_finished.set()
        self._context.notify()

    async def _tick(self) -> None:
        """Checks the time limits, shows the progress and rewrites `status.json`,
        again and again.
        """
        node, clock = self._course.node, AwakeClock()
        written_state, written_s = "", 0.0
        then_s, observed_s = 0.0, -math.inf
        while True:
            now_s = clock.now_s()
            self._context.waits.on_tick(now_s - then_s)
            then_s = now_s
            if node.has_begun:
                self._folder.follow(patience_s=_REMAKE_S)
                node.on_tick()
                self._course.on_tick()
                if now_s - observed_s > _GPUS_S and self._observe_gpus():
                    observed_s = now_s
                view = self._view()
                self._show_progress(view)
                if view.state != written_state or now_s - written_s > STATUS_FILE_S:
                    written_state, written_s = view.state, now_s
                    self._context.spawner.background(self._write_status())
            await asyncio.sleep(_TICK_S)

    def _observe_gpus(self) -> bool:
        """Has the run hold the GPUs that its ranks use. Returns False until all have trained."""
        group = self._course.node.rank_group
        members = group.members if group and group.entered else []
        if not members or not all(each.metered.steps and each.child.alive for each in members):
            return False
        self._context.gpus.observe(
            [(m.child.pid, m.metered.gpu.uuid if m.metered.gpu else None) for m in members]
        )
        return True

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
            note = str(view.state)
            if view.state is RunState.RUNNING:
                note = "evaluating" if evaluating else ""
            node.progress.show(node.plan.schedule, node.step, note)

    def _on_moved(self, control: ControlServer, is_new: bool) -> None:
        """Warns that the run folder has moved. One that was made anew also needs a new socket."""
        if is_new:
            self._context.spawner.background(control.listen())
            self._journal.warn(
                f"the run folder was deleted, and has been made again at {self._folder.path}; its "
                "earlier checkpoints, metrics and logs are gone, so run `tenure checkpoint` now"
            )
        else:
            self._journal.warn(f"the run folder has been moved; it is now at {self._folder.path}")

    def _on_signal(self, number: int) -> None:
        """Stops in good order at the first signal. After that, only Ctrl-C does
        anything: it exits.
        """
        if not self._was_signalled:
            self._was_signalled = True
            name = signal.Signals(number).name
            hint = "; Ctrl-C again exits at once" if number == signal.SIGINT else ""
            self._journal.say("signal", f"{name}: saving a checkpoint and stopping{hint}")
            self._stop()
        elif number == signal.SIGINT:
            self._journal.console.end_progress()
            self._journal.say("failed", "interrupted; the last checkpoint stands")
            self._journal.console.close()
            os._exit(1)  # The kernel kills every actor when its pipe to us closes.

    def _on_bug(self, loop: asyncio.AbstractEventLoop, details: dict[str, Any]) -> None:
        """Handles an exception in a background task: says so, saves the user's work, and stops.

        Errors of a single connection are ignored, since they concern only that client.
        """
        error = details.get("exception")
        if error is None or "socket" in details or "transport" in details:
            return
        is_first = self._bug is None
        self._bug = error
        if isinstance(error, JobError | OSError):
            self._journal.warn(f"stopping: {error}")
        else:
            self._journal.warn(
                f"stopping after an error:\n{''.join(traceback.format_exception(error))}"
            )
        if is_first and self._course.node.step:
            self._course.node.tell(Save())  # The error may keep the run from ending in good order.
        self._stop()
