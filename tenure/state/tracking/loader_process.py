"""This module is what runs in a worker process of a `DataLoader`.

Torch's own function seeds the worker and describes it to the dataset. The loop that follows is
ours: it reads a slot's number from a pipe, does the task in that slot, and answers with one byte.

A worker that replaces another first does that one's tasks again. So that those are few, a worker
tracks its own objects, and whenever that is cheap sends their state along with a batch. One whose
state cannot be saved, as that of a stream with requests under way cannot, sends none.
"""

import contextlib
import ctypes
import fcntl
import math
import os
import pickle
import random
import select
import signal
import struct
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch
import xxhash
from torch._utils import ExceptionWrapper
from torch.utils.data import IterDataPipe, _DatasetKind, default_collate, get_worker_info
from torch.utils.data._utils.worker import _worker_loop
from torch.utils.data.graph_settings import apply_random_seed

from tenure.actors.runtime.descriptors import Descriptor
from tenure.actors.runtime.errors import Fault
from tenure.data.entropy import entropy
from tenure.data.packing import Packed, unpack_copy
from tenure.data.slots.batch_format import BatchWriter, SlotStatus
from tenure.data.slots.memory import keep_freed_pages
from tenure.job import wording
from tenure.job.errors import JobError
from tenure.state.tracking.loader_inheritance import (
    AsInherited,
    is_shared,
    read_globals,
    write_globals,
)
from tenure.state.tracking.loader_tables import TableSaver
from tenure.state.tracking.patching import Manner
from tenure.state.tracking.records import Changes
from tenure.state.tracking.tracker import Tracker

SLOT_NUMBER = struct.Struct("<i")
CAUGHT_UP, LOADED = b"c", b"l"
"""A worker answers with the first once it has started, and with the second for each task."""
_CTYPES = ctypes.Array.__base__
_WORK_PER_CAPTURE = 30
"""A worker works for this many times as long as a capture takes, before it takes the next."""
_REST_PER_CAPTURE = 4
"""The same for a worker that has no other task, and so holds nobody up."""
_PICKLED, _PACKED = b"p", b"t"


def pack_task(indices: Any, epoch_seed: int | None) -> bytes:
    """Returns a task. With an `epoch_seed` it is a persistent worker's first of a later epoch."""
    if type(indices) is list and {int, type(None)}.issuperset(map(type, indices)):
        return _PICKLED + pickle.dumps((indices, epoch_seed), 5)
    # A plain pickle of a tensor would hold all of its storage, and differ between processes.
    return _PACKED + bytes(Packed((indices, epoch_seed)))


def _unpack_task(task: bytes) -> Any:
    return pickle.loads(task[1:]) if task[:1] == _PICKLED else unpack_copy(task[1:])


def key_after(key: bytes, task: bytes) -> bytes:
    """Returns the name of a task, given the name of the same worker's previous one."""
    return xxhash.xxh3_128_digest(key + task)


@attrs.define
class WorkerPast:
    """What brings a new worker to where the last one was."""

    state: bytes = b""
    """The last state that it has sent, if any."""
    key: bytes = b""
    """The name of the task that the state came with."""
    tasks: list[tuple[bytes, int]] = attrs.Factory(list)
    """The tasks that it has done since, each with how often in a row. A stream's are all alike."""

    def add(self, task: bytes, key: bytes, state: bytes) -> None:
        if state:
            self.state, self.key, self.tasks = state, key, []
        elif self.tasks and self.tasks[-1][0] == task:
            self.tasks[-1] = task, self.tasks[-1][1] + 1
        else:
            self.tasks.append((task, 1))


class WorkerEnds(NamedTuple):
    """A worker's descriptors. As connections they reach a worker that is spawned, too."""

    tasks: Connection
    answers: Connection
    lifeline: Connection
    """Nothing is ever written to it. The worker is killed when its other end is closed."""
    slots: Connection


@attrs.frozen
class WorkerSpec:
    """All that a worker is started with."""

    kind: int
    dataset: Any
    auto_collation: bool
    collate: Callable[[Any], Any]
    drop_last: bool
    init: Callable[[int], None] | None
    seed: int
    shared_seed: int | None
    """Torch has this second seed for a DataPipe."""
    origin: str
    """Where the run stood when the iterator was made. The worker's entropy depends on it."""
    code: str
    """It is another after each `replace`."""
    number: int
    workers: int
    is_persistent: bool
    global_names: tuple[tuple[str, str], ...] | None
    """The global variables to track along with the data. With None, nothing is tracked."""
    inherited: AsInherited
    past: WorkerPast


def run_worker(spec: WorkerSpec, ends: WorkerEnds) -> None:
    """Is the body of a worker's process."""
    _die_with_the_consumer(ends.lifeline)
    keep_freed_pages()
    spec.inherited.put_back()

    def serve(number: int) -> None:
        try:
            _Fetching(spec, ends).serve()
        except Exception as error:  # Torch would keep it for a task that never comes.
            raise SystemExit(f"a DataLoader's worker has failed: {error!r}") from error
        raise SystemExit  # Torch would go on to its own loop.

    no_queue: Any = None
    takes_holder = "dataset_holder" in _worker_loop.__code__.co_varnames  # It does from torch 2.14.
    _worker_loop(
        spec.kind,
        [spec.dataset] if takes_holder else spec.dataset,
        no_queue,
        no_queue,
        threading.Event(),
        spec.auto_collation,
        spec.collate,
        spec.drop_last,
        spec.seed,
        serve,
        spec.number,
        spec.workers,
        spec.is_persistent,
        spec.shared_seed,
    )


def _die_with_the_consumer(lifeline: Connection) -> None:
    """Has the kernel kill this process, which may be stuck in the dataset's native code.

    It must not go on to write into a slot that the next consumer has given to another worker. A
    parent's death signal would not do, as that follows the thread that has forked.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _unchanged(samples: Any) -> Any:
    return samples


class _Fetching:
    """Does a worker's tasks, and captures its state."""

    def __init__(self, spec: WorkerSpec, ends: WorkerEnds) -> None:
        self._spec = spec
        self._ends = ends
        self._writer = BatchWriter(Descriptor.duplicate(ends.slots.fileno()))
        self._dataset = getattr(get_worker_info(), "dataset", None)
        self._is_collated_here = spec.collate is default_collate
        self._roots: dict[str, Any] = {}
        self._key = spec.past.key
        self._captured_s, self._capture_cost_s = -math.inf, 0.0
        self._pipe = select.poll()
        self._pipe.register(ends.tasks, select.POLLIN)
        self._tables = TableSaver()

    def serve(self) -> None:
        """Returns when the consumer has closed its end of the pipe."""
        self._writer.install()
        failure = None
        try:
            self._start()
        except Exception as error:
            failure = self._wrap_error(error)
        tasks, answers = self._ends.tasks.fileno(), self._ends.answers.fileno()
        with contextlib.suppress(BrokenPipeError):
            os.write(answers, CAUGHT_UP)
        while (message := os.read(tasks, SLOT_NUMBER.size)) and not self._pipe_has(select.POLLHUP):
            task = self._writer.begin(*SLOT_NUMBER.unpack(message))
            if failure:
                self._writer.finish(SlotStatus.ERROR, failure, bytes)
            else:
                self._fill(task)
            with contextlib.suppress(BrokenPipeError):
                os.write(answers, LOADED)

    def _pipe_has(self, event: int) -> bool:
        return any(events & event for _, events in self._pipe.poll(0))

    def _start(self) -> None:
        spec = self._spec
        entropy.place = (spec.origin, b"") if spec.origin else None
        if spec.init is not None:
            spec.init(spec.number)
        if spec.global_names is not None:
            self._track(spec.global_names)
        if spec.past.state:
            self._restore(*pickle.loads(spec.past.state))
        else:
            self._begin_epoch()
        for task, count in spec.past.tasks:
            for _ in range(count):
                with contextlib.suppress(Exception):  # The loop has had that error already.
                    self._fetch(task)

    def _restore(self, code: str, changes: Changes) -> None:
        """As in the consumer, a value that an edit has made differently wins."""
        is_edited = code != self._spec.code
        patched = self._tracker.restore(changes, Manner(edits_win=is_edited))
        write_globals(self._variables.items())
        if is_edited and "fetcher" in self._roots:
            return
        for misfit in patched.misfits:
            raise JobError(
                f"a DataLoader's worker cannot go on where it was: {misfit.text}; have "
                f"{wording.program()} build the same dataset at each start"
            )
        for edit in patched.edits:
            self._writer.remark = f"{edit.text} than when the DataLoader's first workers began"

    def _begin_epoch(self) -> None:
        spec = self._spec
        collate = _unchanged if self._is_collated_here else spec.collate
        self._roots["fetcher"] = _DatasetKind.create_fetcher(
            spec.kind, self._dataset, spec.auto_collation, collate, spec.drop_last
        )

    def _fetch(self, task: bytes) -> tuple[SlotStatus, Any]:
        self._key = key_after(self._key, task)
        entropy.place = (self._spec.origin, self._key) if self._spec.origin else None
        indices, epoch_seed = _unpack_task(task)
        if epoch_seed is not None:
            if isinstance(self._dataset, IterDataPipe):
                apply_random_seed(self._dataset, torch.Generator().manual_seed(epoch_seed))
            self._begin_epoch()
        try:
            if self._roots["fetcher"] is not None:
                return SlotStatus.BATCH, self._roots["fetcher"].fetch(indices)
        except StopIteration:
            if self._spec.kind != _DatasetKind.Iterable:
                raise
            # Without the stream the state can be saved, so no later epoch has to repeat this one.
            self._roots["fetcher"] = None
            if self._spec.is_persistent:
                self._captured_s = -math.inf
        return SlotStatus.END, None

    def _fill(self, task: bytes) -> None:
        try:
            status, batch = self._fetch(task)
            if self._is_collated_here and status is SlotStatus.BATCH:
                batch = self._writer.collate(batch)
            self._writer.finish(status, batch, self._capture)
        except Exception as error:
            self._writer.finish(SlotStatus.ERROR, self._wrap_error(error), bytes)

    def _wrap_error(self, raised: Exception) -> ExceptionWrapper:
        error = ExceptionWrapper(where=f"in DataLoader worker process {self._spec.number}")
        error.exc_msg = Fault.of(raised).traceback  # That leaves out Tenure's own frames.
        try:
            pickle.dumps(error)
        except Exception:  # Its class is local to a function. The text still names it.
            error.exc_type = RuntimeError
        return error

    def _track(self, global_names: tuple[tuple[str, str], ...]) -> None:
        generators = [random._inst, np.random.mtrand._rand, torch.default_generator]
        self._variables = read_globals(global_names)
        data = self._dataset, self._spec.collate
        self._roots |= {"data": data, "globals": self._variables, "random": generators}
        self._tracker = Tracker(self._roots, choose=self._tables.choose)
        if shared := list(filter(is_shared, self._tracker.instances((torch.Tensor, _CTYPES)))):
            self._tracker = Tracker(self._roots, ignored=shared, choose=self._tables.choose)

    def _capture(self) -> bytes:
        """Returns the worker's state if it is time for that, and otherwise nothing."""
        ratio = _WORK_PER_CAPTURE if self._pipe_has(select.POLLIN) else _REST_PER_CAPTURE
        is_due = time.monotonic() - self._captured_s >= ratio * self._capture_cost_s
        if self._spec.global_names is None or not is_due:
            return b""
        started_s = time.thread_time()  # Other processes' use of the core is no cost of ours.
        self._variables.update(read_globals(self._spec.global_names))
        try:
            state = pickle.dumps((self._spec.code, self._tracker.capture()))
            return b"" if self._tables.has_failed else state
        except Exception:  # Its tasks will be done again, which needs nothing to be saveable.
            return b""
        finally:
            self._captured_s = time.monotonic()
            self._capture_cost_s = time.thread_time() - started_s
