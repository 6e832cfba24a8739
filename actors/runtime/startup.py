"""This module creates an actor's process, and runs it from the fork to its exit.

Invariants:
- Whoever forks it, an actor ends up as a direct child of its supervisor, which adopts orphans. So
  a template may die without taking its forks along, and exit statuses have one reader.
- An actor leads a process group, and the kernel kills that group when the supervisor is gone.
- An actor holds no descriptor of another actor's.

A new process reports `Forked`, waits for `BecomeActor`, makes the actor, and reports `Started`.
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

from tenure.actors.runtime.actor import Actor, Mailbox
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
    """This is what a new process needs before it can read its first message."""

    name: str
    pipe: Descriptor
    heartbeat: Descriptor
    lifeline: Descriptor
    """The reading end of a pipe that only the supervisor holds open for writing."""
    output: tuple[Descriptor, Descriptor] | None
    """Its standard output and standard error. With None it keeps its parent's."""


@attrs.frozen
class Forked:
    """A new process tells the supervisor its ID, before anything else."""

    pid: int


@attrs.frozen
class BecomeActor:
    """The supervisor's first message tells a new process which actor to be."""

    factory: str
    """The class as `module:name`, or empty if the fork was given a function to call."""
    args: tuple[object, ...]
    parent_accepts: Accepts


@attrs.frozen
class Started:
    """An actor tells the supervisor that its `__init__` has returned."""


@attrs.frozen
class Crashed:
    """An actor tells the supervisor of the exception that ends it."""

    fault: Fault


def fork(
    setup: ProcessSetup,
    inherited: frozenset[int],
    factory: Callable[[], Actor] | None = None,
    environment: Mapping[str, str] | None = None,
) -> int:
    """Forks an actor through an intermediate process, and returns the ID of that one.

    The intermediate process exits at once, which makes the actor an orphan for the supervisor to
    adopt. With an `environment`, the actor runs in a fresh interpreter.
    """
    flush_output()
    # These would kill the new process until it has set its own handlers, so they are held back.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HELD_SIGNALS)
    try:
        pid = os.fork()
        if pid == 0:
            try:
                _drop_parents_state(setup, inherited)
                multiprocessing.get_context("fork").Process(
                    target=_detach_and_run,
                    args=(setup, inherited, factory, environment),
                    name=setup.name,
                    daemon=False,
                ).start()
            finally:
                os._exit(0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return pid


def flush_output() -> None:
    """Flushes standard output and error, which a fork would repeat and `os._exit` would lose."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _drop_parents_state(setup: ProcessSetup, inherited: frozenset[int]) -> None:
    """Resets the parent's signal handling, redirects output, and closes foreign descriptors."""
    gc.freeze()  # Objects whose descriptors we close here must never be finalised.
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if setup.output:
        os.dup2(setup.output[0].fileno(), 1)
        os.dup2(setup.output[1].fileno(), 2)
    own = {setup.pipe.fileno(), setup.heartbeat.fileno(), setup.lifeline.fileno(), 0, 1, 2}
    for fd in open_descriptors() - inherited - own:
        os.close(fd)


def _detach_and_run(
    setup: ProcessSetup,
    inherited: frozenset[int],
    factory: Callable[[], Actor] | None,
    environment: Mapping[str, str] | None,
) -> None:
    """Makes the new process the leader of a session, and runs the actor in it."""
    os.setsid()
    lifeline = _die_with_supervisor(setup.lifeline)
    if environment is None:
        _run_actor(setup.name, setup.pipe, setup.heartbeat, inherited, factory)
        return
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # The fresh interpreter takes over this process, with its lifeline and its two descriptors.
    fds = setup.pipe.fileno(), setup.heartbeat.fileno()
    for fd in (*fds, lifeline):
        os.set_inheritable(fd, True)
    program = (
        f"import sys; sys.path[:] = {sys.path!r}; "
        f"from {__name__} import boot; boot({setup.name!r}, *{fds!r})"
    )
    os.execve(sys.executable, [sys.executable, "-c", program], environment)


def _die_with_supervisor(lifeline: Descriptor) -> int:
    """Has the kernel kill our whole group when the lifeline's only writer is gone.

    A parent-death signal would spare the processes that the user's code has started.
    """
    # The owner to be signalled belongs to the open file, so each actor must open its own.
    fd = os.open(f"/proc/self/fd/{lifeline.fileno()}", os.O_RDONLY | os.O_NONBLOCK)
    lifeline.close()
    fcntl.fcntl(fd, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_NONBLOCK | os.O_ASYNC)
    with contextlib.suppress(BlockingIOError):
        os.read(fd, 1)
        os._exit(1)  # End of file: the supervisor died before the signal was set up.
    return fd


def boot(name: str, pipe: int, heartbeat: int) -> None:
    """Runs an actor in a fresh interpreter, whose command line calls this."""
    _run_actor(name, Descriptor(pipe), Descriptor(heartbeat), frozenset(), None)
    flush_output()
    os._exit(0)


def _ignore_signal(number: int, frame: object) -> None:
    """Does nothing. Unlike SIG_IGN, a handler is not passed on to the programs that we start."""


def _restore_signals() -> None:
    """Lets the processes that the user's code forks be terminated as usual."""
    for number in GROUP_SIGNALS:
        if signal.getsignal(number) is _ignore_signal:
            signal.signal(number, signal.SIG_DFL)


os.register_at_fork(after_in_child=_restore_signals)


def _run_actor(
    name: str,
    pipe: Descriptor,
    memory: Descriptor,
    inherited: frozenset[int],
    factory: Callable[[], Actor] | None,
) -> None:
    """Runs the actor's whole life. Stacks that are shown to the user are cut at this function."""
    for number in GROUP_SIGNALS:
        signal.signal(number, _ignore_signal)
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
        Actor._mailbox = Mailbox(name, parent, heartbeat, inherited)
        actor = factory() if factory else _import(begin.factory)(*begin.args)
        del begin
        parent.tell(Started())
        actor._serve()
        atexit._run_exitfuncs()
    except BaseException as error:
        flush_output()
        parent.tell(Crashed(Fault.of(error)))
        _kill_group_if_orphaned(parent)
        os._exit(1)
    finally:
        _kill_group_if_orphaned(parent)


def _kill_group_if_orphaned(parent: Link) -> None:
    """Kills our process group if the supervisor has died.

    We may see its pipe close before the lifeline does. Our exit would then close our end of the
    lifeline, and so spare the rest of the group.
    """
    if parent.channel.ended or parent.channel.broken:
        flush_output()
        os.killpg(0, signal.SIGKILL)


def import_for_good(module: str, package: str | None = None) -> ModuleType:
    """Imports a module without collecting garbage, and freezes all objects afterwards.

    Collecting would add a sixth to the time of a large import, and find little.
    """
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
