"""A page of shared memory in which an actor says what it is doing, and its stack after it.

Writing it costs no message, and the parent can read it when the actor is hung, stopped or dead.
`faulthandler` appends stacks from a signal handler, so that works while the GIL is held too.
"""

import contextlib
import faulthandler
import fcntl
import mmap
import os
import signal
import struct
from collections.abc import Iterator

import attrs

from tenure.actors.runtime.descriptors import Descriptor, shared_memory
from tenure.actors.runtime.errors import is_ours

STACK_SIGNAL = signal.SIGRTMIN + 7  # One that neither users nor batch schedulers send.
_FIELDS = struct.Struct("5q")
_SERIAL, _CLOCK, _PHASE, _ITEM, _DETAIL = range(5)
_MOST_STACK_BYTES = 1 << 16


@attrs.frozen
class Beat:
    serial: int = 0
    """Counts the tasks begun, so that two slow tasks are not taken for one hung task."""
    clock: int = 0
    """Which time limit applies to the task; 0 when the actor is not on a timed task."""
    phase: int = 0
    item: int = 0
    detail: int = 0


class Heartbeat:
    """The actor's side."""

    def __init__(self, memory: Descriptor | None = None) -> None:
        self._memory = memory
        page = mmap.mmap(memory.fileno(), _FIELDS.size) if memory else bytearray(_FIELDS.size)
        self._fields = memoryview(page).cast("q")
        if memory:
            faulthandler.enable(memory.fileno())
            faulthandler.register(STACK_SIGNAL, memory.fileno())

    def begin(self, clock: int, item: int = 0, detail: int = 0) -> None:
        fields = self._fields
        fields[_ITEM] = item
        fields[_DETAIL] = detail
        fields[_SERIAL] += 1
        fields[_CLOCK] = clock

    def rest(self) -> None:
        self._fields[_CLOCK] = 0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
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


class Monitor:
    """The parent's side."""

    def __init__(self) -> None:
        self.memory = shared_memory("heartbeat")
        self.clear_stack()
        fcntl.fcntl(self.memory, fcntl.F_SETFL, os.O_APPEND)

    def read(self) -> Beat:
        return Beat(*_FIELDS.unpack(os.pread(self.memory.fileno(), _FIELDS.size, 0)))

    def clear_stack(self) -> None:
        os.ftruncate(self.memory.fileno(), _FIELDS.size)

    def stack(self) -> str:
        dump = os.pread(self.memory.fileno(), _MOST_STACK_BYTES, _FIELDS.size)
        threads = dump.decode(errors="replace").partition("\nExtension modules:")[0].split("\n\n")
        return "\n\n".join(filter(None, map(_tidy, threads)))


def _tidy(thread: str) -> str:
    """Drops the frames from before the fork, and ours if there are any of the user's."""
    lines = []
    for line in thread.strip().splitlines():
        if line.endswith(" in _live"):
            break
        lines.append(line)
    theirs = [line for line in lines if not is_ours(line.removeprefix('  File "'))]
    return "\n".join(theirs if len(theirs) > 1 else lines)
