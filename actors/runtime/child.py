"""This module has the `Child`, which is a supervisor's handle on one incarnation of an actor."""

import asyncio
import contextlib
import enum
import os
import signal
import time
from collections.abc import Callable
from typing import Any, Protocol

import attrs

from tenure.actors.runtime.actor import Introduce, Quit
from tenure.actors.runtime.channel import Channel
from tenure.actors.runtime.descriptors import Descriptor, pipe
from tenure.actors.runtime.errors import Fault
from tenure.actors.runtime.heartbeat import STACK_SIGNAL, Beat, HeartbeatReader
from tenure.actors.runtime.link import Accepts, check_message
from tenure.actors.runtime.port import Handler, Port
from tenure.actors.runtime.startup import BecomeActor, Crashed, Forked, ProcessSetup, Started

Sink = Callable[[bytes], None]
"""Takes an actor's output piece by piece as it comes, and an empty piece at its end."""

STOPPED_GRACE_S = 2.0  # A batch scheduler that suspends a job does not stop everyone at once.
_FATAL = (signal.SIGSEGV, signal.SIGFPE, signal.SIGABRT, signal.SIGBUS, signal.SIGILL)
_REAPING_S = 30.0
_GROUP_POLL_S = 0.005
_TAIL_BYTES, _TAIL_LINES = 2048, 6


@attrs.frozen
class ActorType:
    """An `ActorType` describes an actor to a supervisor, which then need not import its code."""

    factory: str
    """The actor's class, as `module:name`."""
    accepts: Accepts
    """The messages that the actor may be sent."""
    reports: Accepts = ()
    """The messages that it may send to its supervisor."""


class Ending(enum.Enum):
    """An `Ending` says in which way a process ended."""

    STOPPED = enum.auto()
    """The supervisor ended it, and not for a fault."""
    RESTARTED = enum.auto()
    """The supervisor ended it, because the user asked for a new one."""
    RAISED = enum.auto()
    """An exception ended the actor, which reported it."""
    EXITED = enum.auto()
    """It exited without having been asked to, and reported no exception."""
    CRASHED = enum.auto()
    """It died of a signal that its own code caused, such as SIGSEGV."""
    KILLED = enum.auto()
    """It died of a signal from outside, as when the kernel runs out of memory."""
    HUNG = enum.auto()
    """The supervisor killed it, because a task had taken too long."""
    FROZEN = enum.auto()
    """It was stopped by a signal, and stayed so."""
    NEVER_STARTED = enum.auto()
    """It never reported a process ID, as when its template died before the fork."""


@attrs.frozen
class Exit:
    """An `Exit` is all that is known of how a process ended."""

    kind: Ending
    cause: str
    """A phrase for the user, such as "killed by SIGKILL"."""
    detail: str = ""
    """Its traceback or its stack."""
    beat: Beat = attrs.Factory(Beat)
    """What its heartbeat said last."""
    peak_memory_bytes: int | None = None


_STOPPED = Exit(Ending.STOPPED, "stopped")
FROZEN = Exit(Ending.FROZEN, "stopped by a signal")


class HangLimits(Protocol):
    """`HangLimits` says when an actor counts as hung, for each clock of its heartbeat."""

    def limit_s(self, clock: int) -> float:
        """Returns how long a task on this clock may take."""

    def observe(self, clock: int, took_s: float) -> None:
        """Learns that a task took this long and ended well."""


class Child:
    """A `Child` talks to one actor's process, times its tasks, and says how it ended.

    The `Spawner` makes it before the process exists, so `pid` is None until the process reports
    `Forked`. Messages may be sent from the start, and wait in the pipe. `begin` says which actor
    the process is to be, which may come long after the fork.
    """

    def __init__(self, name: str, on_forked: Callable[["Child"], None]) -> None:
        loop = asyncio.get_running_loop()
        self.name = name
        self.pid: int | None = None
        self.started: asyncio.Future[bool] = loop.create_future()
        """True once the actor's `__init__` has returned; False if it died first."""
        self.exited: asyncio.Future[Exit] = loop.create_future()
        """Set when the process is dead and all that it sent has been handled. Never cancel it."""
        self.hang_limits: HangLimits | None = None
        """How long its tasks may take. With None they may take any time."""
        self.on_hang: Callable[[Child, Exit], object] | None = None
        """Decides what follows a hang. With None, the spawner kills the process."""
        self.stopped = False
        """It has been stopped by a signal, such as SIGSTOP, and not continued."""
        self._on_forked = on_forked
        self.on_message: Handler = lambda message: None
        self._accepts: Accepts = ()
        self._heartbeat = HeartbeatReader()
        self._outputs: dict[Descriptor, Sink] = {}
        self._tail = b""
        self._fault: Fault | None = None
        self._intended_exit: Exit | None = None
        """Why we asked it to exit or killed it. A death of another cause overrules this."""
        self._killed = False
        self._last_beat = Beat()
        self._busy_s = 0.0
        self._stopped_s = 0.0
        self._hung = False
        self._stack_lock = asyncio.Lock()

    def make_pipes(self, lifeline: Descriptor, sinks: tuple[Sink, ...]) -> ProcessSetup:
        """Makes the pipes, and returns the ends that the new process is to have.

        Two sinks take standard output and standard error. A single one takes both.
        """
        near, far = pipe()
        self._port = Port(self.name, Channel(near), self._receive, self._on_end)
        writers = [self._capture(sink) for sink in sinks]
        output = (writers[0], writers[-1]) if writers else None
        return ProcessSetup(self.name, far, self._heartbeat.memory, lifeline, output)

    def begin(self, actor_type: ActorType, on_message: Handler, *args: object) -> None:
        """Tells the process which actor to be, and passes `args` to that actor's `__init__`."""
        self._accepts = (*actor_type.accepts, Introduce)
        self.on_message = on_message
        self._port.send(BecomeActor(actor_type.factory, args, actor_type.reports))

    @property
    def alive(self) -> bool:
        return not self.exited.done()

    @property
    def is_ending(self) -> bool:
        """Whether it has been killed, or is dead."""
        return self._killed or not self.alive

    @property
    def overdue_s(self) -> float:
        """The seconds for which it has been at its present task, or stopped by a signal."""
        return max(self._busy_s, self._stopped_s)

    def tell(self, message: object) -> None:
        """Sends a message without blocking. It is dropped if the actor is dead."""
        check_message(self.name, self._accepts, message)
        self._port.send(message)

    async def ask(self, message: object, timeout_s: float | None = None) -> Any:
        """Returns the actor's answer. Raises `AskTimeout`, `RemoteError` or `ActorDied`."""
        check_message(self.name, self._accepts, message)
        return await self._port.ask(message, timeout_s)

    def last_beat(self) -> Beat:
        """Returns what its heartbeat says, or said last."""
        return self._heartbeat.read() if self.alive else self.exited.result().beat

    def last_words(self) -> str:
        """Returns the last lines that it has printed, under a heading, or "" if there are none."""
        for reader in list(self._outputs):  # A message may have overtaken what was printed first.
            self._read_output(reader)
        lines = [line for line in self._tail.decode(errors="replace").splitlines() if line.strip()]
        shown = "".join(f"  {line}\n" for line in lines[-_TAIL_LINES:])
        return shown and f"The last that it printed:\n{shown}"

    async def wait(self) -> Exit:
        """Waits for the process to end. Unlike awaiting `exited`, this is safe to cancel."""
        return await asyncio.shield(self.exited)

    async def await_group(self, limit_s: float) -> None:
        """Waits for a while until it has ended, and all the processes that it has started."""
        deadline_s = time.monotonic() + limit_s
        await asyncio.wait([self.exited], timeout=limit_s)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            while self.pid is not None and time.monotonic() < deadline_s:
                os.killpg(self.pid, 0)  # The kernel has no event for the end of a group.
                await asyncio.sleep(_GROUP_POLL_S)

    def kill(self, reason: Exit | None = None) -> None:
        """Kills its whole process group. With no reason, that counts as an orderly stop."""
        if self.alive and not self._killed:
            self._killed = True
            self._intended_exit = reason or self._intended_exit
            self._kill_group()

    async def stop(self, grace_s: float, reaping_s: float = _REAPING_S) -> None:
        """Asks the actor to exit, and kills it if it has not after `grace_s`.

        One that is stuck in the kernel may still be `alive` afterwards. It runs no more code.
        """
        self._intended_exit = self._intended_exit or _STOPPED
        if grace_s and not self.stopped:
            self._port.send(Quit())
            await asyncio.wait([self.exited], timeout=grace_s)
        self.kill()
        if self.alive:
            await asyncio.wait([self.exited], timeout=reaping_s)

    async def stack(self) -> str:
        """Returns every thread's Python stack, even if the GIL is held.

        A process that is stopped by a signal is continued, so that it can answer.
        """
        async with self._stack_lock:
            if self.pid is None or not self.alive:
                return ""
            self._heartbeat.clear_stack()
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, STACK_SIGNAL)
                if self.stopped:
                    os.kill(self.pid, signal.SIGCONT)
            # Nothing marks the end of the dump, so we read until it has stopped growing.
            seen, deadline_s = "", time.monotonic() + 1
            while time.monotonic() < deadline_s:
                await asyncio.sleep(0.02)
                now = self._heartbeat.stack() if self.alive else seen
                if not self.alive or (now and now == seen):
                    break
                seen = now
            return seen

    def watch(self, elapsed_s: float) -> Exit | None:
        """Adds to its present task's time. If it is hung, returns the `Exit` for that, once."""
        if self._hung or self._killed:
            return None
        self._stopped_s = self._stopped_s + elapsed_s if self.stopped else 0.0
        self._hung = self._stopped_s > STOPPED_GRACE_S
        if self._hung:
            return FROZEN
        if self.hang_limits is None:
            return None
        before, now = self._last_beat, self._heartbeat.read()
        self._last_beat = now
        if not now.clock or (now.serial, now.clock) != (before.serial, before.clock):
            if before.clock:
                self.hang_limits.observe(before.clock, self._busy_s)
            self._busy_s = 0.0
            return None
        self._busy_s += elapsed_s
        limit_s = self.hang_limits.limit_s(now.clock)
        self._hung = self._busy_s > limit_s
        if not self._hung:
            return None
        if self.stopped:
            return FROZEN
        return Exit(Ending.HUNG, f"hung for more than {limit_s:g} s")

    def excuse(self) -> None:
        """Gives its present task the whole of its time limit again."""
        self._busy_s = 0.0

    async def kill_as_hung(self, hang: Exit) -> None:
        """Records the stack of a hung actor, and kills it."""
        beat = self.last_beat()
        self.kill(attrs.evolve(hang, detail=await self.stack(), beat=beat))

    def on_reaped(self, status: int | None, peak_memory_bytes: int | None = None) -> None:
        """Reads all that the dead process has left, and sets `exited`.

        `status` is its wait status, or None if the process never came to be.
        """
        if not self.alive:
            return
        self._kill_group()
        self._port.close()
        for reader in list(self._outputs):
            while self._read_output(reader):
                pass
            self._close_output(reader)
        exit = self._explain_exit(status)
        # For a hang, we keep the heartbeat from the moment at which it was noticed.
        beat = exit.beat if exit.beat.serial else self._heartbeat.read()
        self._heartbeat.memory.close()
        if not self.started.done():
            self.started.set_result(False)
        self.exited.set_result(attrs.evolve(exit, beat=beat, peak_memory_bytes=peak_memory_bytes))

    def _explain_exit(self, status: int | None) -> Exit:
        """Works out how the process ended, from its report, its status and what we did to it."""
        if self._fault:
            return Exit(Ending.RAISED, self._fault.summary, self._fault.traceback)
        if status is None:
            return Exit(
                Ending.STOPPED if self._killed else Ending.NEVER_STARTED, "lost before it started"
            )
        code = os.waitstatus_to_exitcode(status)
        if code == 0 and self._intended_exit:
            return self._intended_exit
        if code == -signal.SIGKILL and self._killed:
            return self._intended_exit or _STOPPED
        if code >= 0:
            return Exit(Ending.EXITED, f"exited with status {code}")
        name = signal.Signals(-code).name if -code < signal.SIGRTMIN else f"signal {-code}"
        if -code in _FATAL:
            return Exit(Ending.CRASHED, f"killed by {name}", self._heartbeat.stack())
        return Exit(Ending.KILLED, f"killed by {name}")

    def _kill_group(self) -> None:
        if self.pid is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def _receive(self, message: object) -> object:
        """Handles the messages about the process's own life, and passes the others on."""
        match message:
            case Forked(pid):
                self.pid = pid
                if self._killed:
                    self._kill_group()
                self._on_forked(self)
            case Started():
                if not self.started.done():
                    self.started.set_result(True)
            case Crashed(fault):
                self._fault = fault
            case _:
                return self.on_message(message)
        return None

    def _on_end(self) -> None:
        """Handles the pipe's end. A process whose ID is known ends only when it is reaped."""
        if self.pid is None:
            self.on_reaped(None)

    def _capture(self, sink: Sink) -> Descriptor:
        """Returns the writing end of a pipe whose data goes to the sink."""
        reader, writer = map(Descriptor, os.pipe())
        os.set_blocking(reader.fileno(), False)
        self._outputs[reader] = sink
        asyncio.get_running_loop().add_reader(reader.fileno(), self._read_output, reader)
        return writer

    def _read_output(self, reader: Descriptor) -> bool:
        try:
            data = os.read(reader.fileno(), 1 << 16)
        except BlockingIOError:
            return False
        if data:
            self._tail = (self._tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
            self._outputs[reader](data)
        else:
            self._close_output(reader)
        return bool(data)

    def _close_output(self, reader: Descriptor) -> None:
        if sink := self._outputs.pop(reader, None):
            asyncio.get_running_loop().remove_reader(reader.fileno())
            reader.close()
            sink(b"")
