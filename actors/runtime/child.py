"""A supervisor's view of one incarnation of an actor."""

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
from tenure.actors.runtime.heartbeat import STACK_SIGNAL, Beat, Monitor
from tenure.actors.runtime.link import Accepts, check_message
from tenure.actors.runtime.port import Handler, Port
from tenure.actors.runtime.startup import BecomeActor, Crashed, Forked, ProcessSetup, Started

Sink = Callable[[bytes], None]
"""Takes an actor's output as it comes, and then one empty piece."""

STOPPED_GRACE_S = 2.0  # A batch scheduler that suspends a job does not stop everyone at once.
_FATAL = (signal.SIGSEGV, signal.SIGFPE, signal.SIGABRT, signal.SIGBUS, signal.SIGILL)
_REAPING_S = 30.0


@attrs.frozen
class ActorType:
    """An actor's class by name, and the messages that go each way."""

    factory: str
    accepts: Accepts
    reports: Accepts = ()


class Ending(enum.Enum):
    """How a process ended."""

    STOPPED = enum.auto()
    """The supervisor ended it, and not for a fault."""
    RESTARTED = enum.auto()
    """The supervisor ended it, because the user asked for a new one."""
    RAISED = enum.auto()
    EXITED = enum.auto()
    CRASHED = enum.auto()
    """By a signal that its own code caused."""
    KILLED = enum.auto()
    HUNG = enum.auto()
    FROZEN = enum.auto()
    """It was stopped by a signal, and stayed so."""
    UNBORN = enum.auto()


@attrs.frozen
class Exit:
    kind: Ending
    cause: str
    detail: str = ""
    """Its traceback or its stack."""
    reading: Beat = attrs.Factory(Beat)
    peak_memory_bytes: int | None = None


_STOPPED = Exit(Ending.STOPPED, "stopped")
FROZEN = Exit(Ending.FROZEN, "stopped by a signal")


class HangLimits(Protocol):
    def limit_s(self, clock: int) -> float:
        """How long a task on this clock may take."""

    def observe(self, clock: int, took_s: float) -> None:
        """Learns that a task took this long and ended well."""


class Child:
    def __init__(self, name: str, on_born: Callable[["Child"], None]) -> None:
        loop = asyncio.get_running_loop()
        self.name = name
        self.pid: int | None = None
        self.started: asyncio.Future[bool] = loop.create_future()
        """True once the actor's `__init__` has returned; False if it died first."""
        self.exited: asyncio.Future[Exit] = loop.create_future()
        """Set when the process is dead and all that it sent has been handled. Never cancel it."""
        self.patience: HangLimits | None = None
        self.on_hang: Callable[[Child, Exit], object] | None = None
        self.stopped = False
        self._on_born = on_born
        self.on_message: Handler = lambda message: None
        self._accepts: Accepts = ()
        self._monitor = Monitor()
        self._outputs: dict[Descriptor, Sink] = {}
        self._fault: Fault | None = None
        self._verdict: Exit | None = None
        self._killed = False
        self._task = Beat()
        self._busy_s = self._stopped_s = 0.0
        self._hung = False
        self._dumping = asyncio.Lock()

    def conceive(self, lifeline: Descriptor, sinks: tuple[Sink, ...]) -> ProcessSetup:
        """Makes the pipes. With one sink, it takes both standard output and standard error."""
        near, far = pipe()
        self._port = Port(self.name, Channel(near), self._receive, self._on_end)
        writers = [self._capture(sink) for sink in sinks]
        output = (writers[0], writers[-1]) if writers else None
        return ProcessSetup(self.name, far, self._monitor.memory, lifeline, output)

    def begin(self, actor_type: ActorType, on_message: Handler, *args: object) -> None:
        self._accepts = (*actor_type.accepts, Introduce)
        self.on_message = on_message
        self._port.send(BecomeActor(actor_type.factory, args, actor_type.reports))

    @property
    def alive(self) -> bool:
        return not self.exited.done()

    @property
    def overdue_s(self) -> float:
        """For how long it has been at its present task, or stopped."""
        return max(self._busy_s, self._stopped_s)

    def tell(self, message: object) -> None:
        check_message(self.name, self._accepts, message)
        self._port.send(message)

    async def ask(self, message: object, timeout_s: float | None = None) -> Any:
        check_message(self.name, self._accepts, message)
        return await self._port.ask(message, timeout_s)

    def reading(self) -> Beat:
        return self._monitor.read() if self.alive else self.exited.result().reading

    async def wait(self) -> Exit:
        return await asyncio.shield(self.exited)

    def kill(self, verdict: Exit | None = None) -> None:
        """Kills its whole process group. With no verdict, that counts as an orderly stop."""
        if self.alive and not self._killed:
            self._killed = True
            self._verdict = verdict or self._verdict
            self._kill_group()

    async def stop(self, grace_s: float, reaping_s: float = _REAPING_S) -> None:
        """Asks the actor to exit, and kills it if it has not after `grace_s`.

        One that is stuck in the kernel may still be `alive` afterwards. It runs no more code.
        """
        self._verdict = self._verdict or _STOPPED
        if grace_s and not self.stopped:
            self._port.send(Quit())
            await asyncio.wait([self.exited], timeout=grace_s)
        self.kill()
        if self.alive:
            await asyncio.wait([self.exited], timeout=reaping_s)

    async def stack(self) -> str:
        """Every thread's Python stack, even if the process is stopped or holds the GIL."""
        async with self._dumping:
            if self.pid is None or not self.alive:
                return ""
            self._monitor.clear_stack()
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, STACK_SIGNAL)
                if self.stopped:
                    os.kill(self.pid, signal.SIGCONT)
            seen, deadline_s = "", time.monotonic() + 1
            while time.monotonic() < deadline_s:
                await asyncio.sleep(0.02)
                now = self._monitor.stack() if self.alive else seen
                if not self.alive or (now and now == seen):
                    break
                seen = now
            return seen

    def watch(self, elapsed_s: float) -> Exit | None:
        """Advances its clocks. Returns, once, how it is hung if it is."""
        if self._hung or self._killed:
            return None
        self._stopped_s = self._stopped_s + elapsed_s if self.stopped else 0.0
        self._hung = self._stopped_s > STOPPED_GRACE_S
        if self._hung:
            return FROZEN
        if self.patience is None:
            return None
        before, now = self._task, self._monitor.read()
        self._task = now
        if not now.clock or (now.serial, now.clock) != (before.serial, before.clock):
            if before.clock:
                self.patience.observe(before.clock, self._busy_s)
            self._busy_s = 0.0
            return None
        self._busy_s += elapsed_s
        limit_s = self.patience.limit_s(now.clock)
        self._hung = self._busy_s > limit_s
        if not self._hung:
            return None
        return FROZEN if self.stopped else Exit(Ending.HUNG, f"hung for more than {limit_s:g} s")

    async def put_down(self, hang: Exit) -> None:
        """Records the stack of a hung actor, and kills it."""
        reading = self.reading()
        self.kill(attrs.evolve(hang, detail=await self.stack(), reading=reading))

    def bury(self, status: int | None, peak_memory_bytes: int | None = None) -> None:
        """Takes note of the process's end; `status` is None if it never came to be."""
        if not self.alive:
            return
        self._kill_group()
        self._port.close()
        for reader in list(self._outputs):
            while self._read_output(reader):
                pass
            self._close_output(reader)
        exit = self._judge(status)
        reading = exit.reading if exit.reading.serial else self._monitor.read()
        self._monitor.memory.close()
        if not self.started.done():
            self.started.set_result(False)
        self.exited.set_result(
            attrs.evolve(exit, reading=reading, peak_memory_bytes=peak_memory_bytes)
        )

    def _judge(self, status: int | None) -> Exit:
        if self._fault:
            return Exit(Ending.RAISED, self._fault.summary, self._fault.traceback)
        if status is None:
            return Exit(Ending.STOPPED if self._killed else Ending.UNBORN, "lost before it started")
        code = os.waitstatus_to_exitcode(status)
        if code == 0 and self._verdict:
            return self._verdict
        if code == -signal.SIGKILL and self._killed:
            return self._verdict or _STOPPED
        if code >= 0:
            return Exit(Ending.EXITED, f"exited with status {code}")
        name = signal.Signals(-code).name if -code < signal.SIGRTMIN else f"signal {-code}"
        if -code in _FATAL:
            return Exit(Ending.CRASHED, f"killed by {name}", self._monitor.stack())
        return Exit(Ending.KILLED, f"killed by {name}")

    def _kill_group(self) -> None:
        if self.pid is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def _receive(self, message: object) -> object:
        match message:
            case Forked(pid):
                self.pid = pid
                if self._killed:
                    self._kill_group()
                self._on_born(self)
            case Started():
                if not self.started.done():
                    self.started.set_result(True)
            case Crashed(fault):
                self._fault = fault
            case _:
                return self.on_message(message)
        return None

    def _on_end(self) -> None:
        if self.pid is None:
            self.bury(None)

    def _capture(self, sink: Sink) -> Descriptor:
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
            self._outputs[reader](data)
        else:
            self._close_output(reader)
        return bool(data)

    def _close_output(self, reader: Descriptor) -> None:
        if sink := self._outputs.pop(reader, None):
            asyncio.get_running_loop().remove_reader(reader.fileno())
            reader.close()
            sink(b"")
