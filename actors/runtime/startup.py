"""How an actor's process comes to be, and what it does before and after the actor runs.

Invariants:
- Whoever forks it, an actor ends up as a direct child of its supervisor, which adopts orphans. So
  a template may die without taking its forks along, and exit statuses have one reader.
- An actor leads a process group, and the kernel kills that group when the supervisor is gone.
- An actor holds no descriptor of another actor's.
"""

import atexit
import contextlib
import fcntl
import gc
import importlib
import io
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import attrs

from tenure.actors.runtime.actor import Actor, Mailroom
from tenure.actors.runtime.channel import Channel
from tenure.actors.runtime.descriptors import Descriptor, open_descriptors
from tenure.actors.runtime.errors import Fault
from tenure.actors.runtime.heartbeat import STACK_SIGNAL, Heartbeat
from tenure.actors.runtime.link import Accepts, Link

# Terminals and batch schedulers send these to every process. Only the supervisor acts on them.
GROUP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
_HELD_SIGNALS = (*GROUP_SIGNALS, STACK_SIGNAL)


@attrs.frozen
class ProcessSetup:
    """What a new process needs before it can read its pipe."""

    name: str
    pipe: Descriptor
    heartbeat: Descriptor
    lifeline: Descriptor
    output: tuple[Descriptor, Descriptor] | None


@attrs.frozen
class Forked:
    pid: int


@attrs.frozen
class BecomeActor:
    """The first message to a new process: which actor to be."""

    factory: str
    """`module:name`, so that the parent need not import it. Empty if the fork brought one."""
    args: tuple[object, ...]
    parent_accepts: Accepts


@attrs.frozen
class Started:
    """The actor's `__init__` has returned."""


@attrs.frozen
class Crashed:
    fault: Fault


def fork(
    birth: ProcessSetup,
    inherited: frozenset[int],
    factory: Callable[[], Actor] | None = None,
    environment: Mapping[str, str] | None = None,
) -> int:
    """Forks an actor through a go-between that exits at once, and returns the latter's PID.

    With an `environment`, the actor runs in a fresh interpreter.
    """
    flush_output()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HELD_SIGNALS)
    try:
        pid = os.fork()
        if pid == 0:
            try:
                _shed(birth, inherited)
                multiprocessing.get_context("fork").Process(
                    target=_settle,
                    args=(birth, inherited, factory, environment),
                    name=birth.name,
                    daemon=False,
                ).start()
            finally:
                os._exit(0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return pid


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _shed(birth: ProcessSetup, inherited: frozenset[int]) -> None:
    gc.freeze()  # Objects whose descriptors we close here must never be finalised.
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if birth.output:
        os.dup2(birth.output[0].fileno(), 1)
        os.dup2(birth.output[1].fileno(), 2)
    own = {birth.pipe.fileno(), birth.heartbeat.fileno(), birth.lifeline.fileno(), 0, 1, 2}
    for fd in open_descriptors() - inherited - own:
        os.close(fd)


def _settle(
    birth: ProcessSetup,
    inherited: frozenset[int],
    factory: Callable[[], Actor] | None,
    environment: Mapping[str, str] | None,
) -> None:
    os.setsid()
    lifeline = _tie(birth.lifeline)
    if environment is None:
        _live(birth.name, birth.pipe, birth.heartbeat, inherited, factory)
        return
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    fds = birth.pipe.fileno(), birth.heartbeat.fileno()
    for fd in (*fds, lifeline):
        os.set_inheritable(fd, True)
    program = (
        f"import sys; sys.path[:] = {sys.path!r}; "
        f"from {__name__} import boot; boot({birth.name!r}, *{fds!r})"
    )
    os.execve(sys.executable, [sys.executable, "-c", program], environment)


def _tie(lifeline: Descriptor) -> int:
    """Has the kernel kill our whole group when the lifeline's only writer is gone.

    A parent-death signal would spare the processes that the user's code has started.
    """
    fd = os.open(f"/proc/self/fd/{lifeline.fileno()}", os.O_RDONLY | os.O_NONBLOCK)
    lifeline.close()
    fcntl.fcntl(fd, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_NONBLOCK | os.O_ASYNC)
    with contextlib.suppress(BlockingIOError):
        os.read(fd, 1)
        os._exit(1)  # End of file: the supervisor died before the line was tied.
    return fd


def boot(name: str, pipe: int, heartbeat: int) -> None:
    """The entry point of an actor in a fresh interpreter."""
    _live(name, Descriptor(pipe), Descriptor(heartbeat), frozenset(), None)
    flush_output()
    os._exit(0)


def _shrug(number: int, frame: object) -> None:
    """Unlike SIG_IGN, a handler is not passed on to the programs that the actor starts."""


def _restore_signals() -> None:
    for number in GROUP_SIGNALS:
        if signal.getsignal(number) is _shrug:
            signal.signal(number, signal.SIG_DFL)


os.register_at_fork(after_in_child=_restore_signals)


def _live(
    name: str,
    pipe: Descriptor,
    memory: Descriptor,
    inherited: frozenset[int],
    factory: Callable[[], Actor] | None,
) -> None:
    for number in GROUP_SIGNALS:
        signal.signal(number, _shrug)
        signal.siginterrupt(number, False)
    heartbeat = Heartbeat(memory)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _HELD_SIGNALS)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    atexit._clear()  # What was registered before the fork is not ours to run.
    parent = Link("the supervisor", Channel(pipe), (Forked, Started, Crashed))
    parent.tell(Forked(os.getpid()))
    try:
        while not parent.unread:
            if parent.channel.ended:
                return
            parent.unread.extend(parent.channel.receive(block=True))
        begin = parent.unread.popleft()
        if not isinstance(begin, BecomeActor):
            return
        parent.accepts += begin.parent_accepts
        Actor._mailroom = Mailroom(name, parent, heartbeat, inherited)
        actor = factory() if factory else _import(begin.factory)(*begin.args)
        del begin
        parent.tell(Started())
        actor._serve()
        atexit._run_exitfuncs()
    except BaseException as error:
        flush_output()
        parent.tell(Crashed(Fault.of(error)))
        _follow_supervisor(parent)
        os._exit(1)
    finally:
        _follow_supervisor(parent)


def _follow_supervisor(parent: Link) -> None:
    """If we see its death before the lifeline does, our exit would cut that and spare our group."""
    if parent.channel.ended or parent.channel.broken:
        flush_output()
        os.killpg(0, signal.SIGKILL)


def import_for_good(module: str, package: str | None = None) -> ModuleType:
    """Imports without collecting garbage, which would add a sixth to the time and find little."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        return importlib.import_module(module, package)
    finally:
        gc.freeze()
        if enabled:
            gc.enable()


def _import(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(import_for_good(module), name)
