"""This module has the heartbeat: shared memory in which an actor says what it is doing.

Writing it costs no message, and the supervisor can read it when the actor is hung, stopped or dead.
The memory begins with the five numbers of a `Beat`. After them `faulthandler` appends the actor's
stacks, on a crash or on `STACK_SIGNAL`. It does so from a signal handler, and so works even while
the GIL is held.
"""

import contextlib
import faulthandler
import fcntl
import itertools
import mmap
import os
import signal
import struct
from collections.abc import Iterable, Iterator

import attrs

from tenure.actors.runtime.descriptors import Descriptor, shared_memory
from tenure.actors.runtime.errors import is_ours

STACK_SIGNAL = signal.SIGRTMIN + 7  # One that neither users nor batch schedulers send.
PROBE_SIGNAL = signal.SIGRTMIN + 8  # It asks an actor that has a handler to `mark` if it works.
_FIELDS = struct.Struct("5q")
_SERIAL, _CLOCK, _PHASE, _ITEM, _DETAIL = range(5)
_MOST_STACK_BYTES = 1 << 16


@attrs.frozen
class Beat:
    """A `Beat` is what an actor's heartbeat said at one moment."""

    serial: int = 0
    """Counts the tasks begun, so that two slow tasks are not taken for one hung task."""
    clock: int = 0
    """Which time limit applies to the task; 0 when the actor is not on a timed task."""
    phase: int = 0
    """Each kind of actor gives this and the next two numbers meanings of its own."""
    item: int = 0
    detail: int = 0


class Heartbeat:
    """A `Heartbeat` is the side that an actor writes. With no memory, nobody can read it."""

    def __init__(self, memory: Descriptor | None = None) -> None:
        self._memory = memory
        page = mmap.mmap(memory.fileno(), _FIELDS.size) if memory else bytearray(_FIELDS.size)
        self._fields = memoryview(page).cast("q")
        if memory:
            faulthandler.enable(memory.fileno())
            faulthandler.register(STACK_SIGNAL, memory.fileno())

    def begin(self, clock: int, item: int = 0, detail: int = 0) -> None:
        """Says that a new task has begun, which the supervisor is to time on this clock."""
        fields = self._fields
        fields[_ITEM] = item
        fields[_DETAIL] = detail
        fields[_SERIAL] += 1
        fields[_CLOCK] = clock

    def each(self, clock: int, items: Iterable[int], details: Iterable[int]) -> Iterator[int]:
        """Begins one task after another and yields its detail, in less time than `begin` takes."""
        fields, serials = self._fields, itertools.count(self._fields[_SERIAL] + 1)
        fields[_CLOCK] = clock
        for serial, item, detail in zip(serials, items, details, strict=False):
            fields[_SERIAL], fields[_ITEM], fields[_DETAIL] = serial, item, detail
            yield detail

    def mark(self) -> None:
        """Counts, in the beat's `detail`, a sign that the present task is getting on."""
        self._fields[_DETAIL] += 1

    def rest(self) -> None:
        """Says that the actor is on no timed task, and so cannot be hung."""
        self._fields[_CLOCK] = 0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Takes the actor off its clock for the length of the block."""
        clock, self._fields[_CLOCK] = self._fields[_CLOCK], 0
        try:
            yield
        finally:
            self._fields[_CLOCK] = clock

    @property
    def phase(self) -> int:
        return self._fields[_PHASE]

    @phase.setter
    def phase(self, phase: int) -> None:
        self._fields[_PHASE] = phase


class HeartbeatReader:
    """A `HeartbeatReader` is the supervisor's side, which makes the memory and reads it."""

    def __init__(self) -> None:
        self.memory = shared_memory("heartbeat")
        self.clear_stack()
        fcntl.fcntl(self.memory, fcntl.F_SETFL, os.O_APPEND)

    def read(self) -> Beat:
        return Beat(*_FIELDS.unpack(os.pread(self.memory.fileno(), _FIELDS.size, 0)))

    def clear_stack(self) -> None:
        os.ftruncate(self.memory.fileno(), _FIELDS.size)

    def stack(self) -> str:
        """Returns the stacks that the actor has dumped since `clear_stack`, one for each thread."""
        dump = os.pread(self.memory.fileno(), _MOST_STACK_BYTES, _FIELDS.size)
        threads = dump.decode(errors="replace").partition("\nExtension modules:")[0].split("\n\n")
        return "\n\n".join(filter(None, map(_trim_stack, threads)))


def _trim_stack(thread: str) -> str:
    """Drops a thread's frames from before the fork, and Tenure's if any are the user's."""
    lines = []
    for line in thread.strip().splitlines():
        if line.endswith(" in _run_actor"):  # An actor's life begins in `startup._run_actor`.
            break
        lines.append(line)
    users_lines = [line for line in lines if not is_ours(line.removeprefix('  File "'))]
    return "\n".join(users_lines if len(users_lines) > 1 else lines)
