"""This module starts a supervisor's actors, reaps them, and watches them for hangs."""

import asyncio
import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

import psutil

from tenure.actors.runtime.actor import Actor
from tenure.actors.runtime.child import Child, Sink
from tenure.actors.runtime.descriptors import Descriptor
from tenure.actors.runtime.startup import fork
from tenure.actors.runtime.template import Fork

_PR_SET_CHILD_SUBREAPER = 36
_TICK_S = 0.1
_MOST_UNCLAIMED = 256


class Spawner:
    """A `Spawner` owns all the child processes of a supervisor, and its background tasks.

    It makes this process a subreaper, so that the forks of a template become our children and not
    the template's. It also reaps every child, which would rob `subprocess` of its exit statuses. So
    make only one, in the main thread of a process that starts no children in another way.

    Args:
        inherited: The descriptors that stay open in our forks. All others are closed there.
    """

    def __init__(self, inherited: frozenset[int] = frozenset()) -> None:
        if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
            raise OSError(ctypes.get_errno(), "this kernel cannot adopt orphaned processes")
        self._inherited = inherited
        # Every actor holds the reading end, and is killed when our writing end closes.
        self._lifeline, self._lifeline_writer = map(Descriptor, os.pipe())
        self._children: set[Child] = set()
        self._by_pid: dict[int, Child] = {}
        self._unclaimed: dict[int, tuple[int, int]] = {}
        """The wait status and peak memory of reaped processes that no `Child` is known to be."""
        self._tasks: set[asyncio.Task[Any]] = set()
        self._loop = asyncio.get_running_loop()
        self._loop.add_signal_handler(signal.SIGCHLD, self._reap)
        self.background(self._watch_for_hangs())

    def spawn(
        self,
        name: str,
        *,
        template: Child | None = None,
        factory: Callable[[], Actor] | None = None,
        environment: Mapping[str, str] | None = None,
        sinks: tuple[Sink, ...] = (),
    ) -> Child:
        """Starts a process, which then waits for `Child.begin` to say which actor it is.

        With neither `template` nor `environment`, it is a fork of this process.

        Args:
            template: The template actor that is to fork it.
            factory: Makes the actor in a fork of this process, in place of an imported class.
            environment: The variables of a fresh interpreter in which it is to run.
            sinks: What takes its output. With none it shares its parent's.
        """
        child = Child(name, self._on_forked)
        self._children.add(child)
        child.exited.add_done_callback(lambda _: self._children.discard(child))
        setup = child.make_pipes(self._lifeline, sinks)
        if template:
            template.tell(Fork(setup))
        else:
            fork(setup, self._inherited, factory, environment)
        return child

    def background(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Runs `work` until it ends or the spawner closes. Its errors go to the loop's handler."""
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    async def close(self) -> None:
        """Cancels the background tasks, and kills the actors and the orphans that they leave."""
        for task in list(self._tasks):
            task.cancel()
        for child in self._children:
            child.kill()
        self._lifeline_writer.close()
        if self._children:
            await asyncio.wait([child.exited for child in self._children], timeout=5)
        deadline_s = time.monotonic() + 2
        while (orphans := psutil.Process().children()) and time.monotonic() < deadline_s:
            for orphan in orphans:
                with contextlib.suppress(psutil.Error):
                    orphan.kill()
            await asyncio.sleep(0.005)
            self._reap()

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            self._loop.call_exception_handler({"message": "", "exception": task.exception()})

    def _on_forked(self, child: Child) -> None:
        if child.pid is not None:
            self._by_pid[child.pid] = child
            if early := self._unclaimed.pop(child.pid, None):
                self._loop.call_soon(self._on_status, child.pid, *early)

    def _reap(self) -> None:
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            except ChildProcessError:
                return
            if not pid:
                return
            self._on_status(pid, status, usage.ru_maxrss * 1024)

    def _on_status(self, pid: int, status: int, peak_memory_bytes: int) -> None:
        """Passes what `wait4` said of a process on to its `Child`."""
        child = self._by_pid.get(pid)
        if child is None:
            # An orphan, or an actor whose `Forked` we have not read yet.
            if any(other.pid is None for other in self._children):
                self._unclaimed[pid] = status, peak_memory_bytes
            if len(self._unclaimed) > _MOST_UNCLAIMED:
                del self._unclaimed[next(iter(self._unclaimed))]
        elif os.WIFSTOPPED(status) or os.WIFCONTINUED(status):
            child.stopped = os.WIFSTOPPED(status)
        else:
            del self._by_pid[pid]
            child.on_reaped(status, peak_memory_bytes)

    async def _watch_for_hangs(self) -> None:
        then_s = time.monotonic()
        while True:
            await asyncio.sleep(_TICK_S)
            now_s = time.monotonic()
            # Time for which we were suspended ourselves must not count against the actors.
            elapsed_s, then_s = min(now_s - then_s, 5 * _TICK_S), now_s
            if all(child.pid for child in self._children):
                self._unclaimed.clear()  # Or a recycled PID would inherit another process's death.
            for child in list(self._children):
                if child.alive and (hang := child.watch(elapsed_s)):
                    if child.on_hang:
                        child.on_hang(child, hang)
                    else:
                        self.background(child.kill_as_hung(hang))
