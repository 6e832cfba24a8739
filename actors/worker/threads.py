"""This module gives a worker threads for loads that wait, where no load can affect another.

A load that only reads what loads share, and draws no random number, gives the same sample whatever
runs beside it. So a dataset gets threads only after all of this:

1. Its loads, one by one, have spent most of their time waiting.
2. Its source shows that its loads only read (see `read_only`), and it is self-contained, so it
   shares no file or connection between them.
3. Some loads have left its state alone. Others, each alone on a thread, have also done so while
   they were under way, and have given the same samples as before.

A library may do more than is known of it, so every later call is checked too, before any of its
samples is used. One that has drawn a number or was about to write a file is done again one by one.
If one has changed the state, threads may have raced over that, and the worker is replaced.
"""

import contextlib
import enum
import functools
import os
import resource
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tenure.actors.ledger.protocol import Load
from tenure.actors.worker.harmless import CLIENTS
from tenure.actors.worker.read_only import only_reads
from tenure.data.bulk import BulkLoader, randomness
from tenure.data.digest import digest
from tenure.data.effects import EffectGuard, OutsideEffect
from tenure.data.load_threads import LoadThreads, ThreadedLoads
from tenure.data.seeded import SeededDataset
from tenure.data.seeds import derive, seed_generators
from tenure.state.dependencies import Dependencies, NotSelfContained

_MOST_THREADS = 256
_OBSERVED_SAMPLES = 4
_TRIALS = 3
_SHORTEST_WAIT_S = 0.001
_MOST_CPU_SHARE = 0.25
_HEAVIEST_DATASET = 3_000_000
_LIBRARIES = ("botocore", "cv2", "httpx", "requests", "soundfile", "urllib3")
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_READING_EVENTS = ("os.listdir", "os.scandir", "os.walk", "os.getxattr")


class StateSpoilt(BaseException):
    """Loads on several threads have changed the dataset, so this process must not use it again."""


class _Clearance(enum.Enum):
    OBSERVING = enum.auto()
    ON_TRIAL = enum.auto()
    THREADED = enum.auto()
    GIVEN_UP = enum.auto()


class AutomaticThreads(BulkLoader):
    """Loads one dataset's samples on threads, once that has proved useful and safe."""

    def __init__(self, seeded: SeededDataset) -> None:
        super().__init__(seeded, _MOST_THREADS, warn=lambda text: None)
        self._enter(_Clearance.OBSERVING)
        self._dependencies: Dependencies | None = None
        self._samples = 0
        self._is_hurried = False

    @contextlib.contextmanager
    def serving(self, load: Load) -> Iterator[None]:
        """Learns from a block that carries out an order of the ledger."""
        self._is_hurried = load.expects_bulk
        with self._observing(load.count):
            yield

    @contextlib.contextmanager
    def _observing(self, count: int) -> Iterator[None]:
        """Measures a block that loads this many samples."""
        if self._clearance is not _Clearance.OBSERVING:
            yield
            return
        before, started_s = resource.getrusage(resource.RUSAGE_THREAD), time.perf_counter()
        started_cpu_s = time.thread_time()
        yield
        took_s, cpu_s = time.perf_counter() - started_s, time.thread_time() - started_cpu_s
        after = resource.getrusage(resource.RUSAGE_THREAD)
        # On a busy machine a load may wait for a core, which threads cannot help.
        is_preempted = after.ru_nivcsw - before.ru_nivcsw > after.ru_nvcsw - before.ru_nvcsw
        is_waiting = took_s > count * _SHORTEST_WAIT_S and cpu_s < _MOST_CPU_SHARE * took_s
        self._samples = self._samples + count if is_waiting and not is_preempted else 0
        if self._samples >= _OBSERVED_SAMPLES and self._clearance is _Clearance.OBSERVING:
            self._samples = 0
            self._on_waiting()

    def load(
        self, indices: Sequence[int], alone: Callable[[int], Any], on_wait: Callable[[int], None]
    ) -> list[Any] | None:
        if self._is_hurried and len(indices) > 2 * _OBSERVED_SAMPLES:
            self._catch_up(indices, alone)
        if self._dependencies and self._clearance is _Clearance.ON_TRIAL:
            self._try(self._dependencies, indices[0], alone)
        elif self._dependencies and self._clearance is _Clearance.THREADED and len(indices) > 1:
            return self._load_on_threads(self._dependencies, indices, alone, on_wait)
        return None

    def _enter(self, clearance: _Clearance) -> None:
        self._clearance, self.is_trusted = clearance, clearance is _Clearance.THREADED
        if clearance is _Clearance.GIVEN_UP:
            self._dependencies = self._pool = None

    def _catch_up(self, indices: Sequence[int], alone: Callable[[int], Any]) -> None:
        """Goes through the checks at once, in a worker that joins others which have threads."""
        for first in (0, _OBSERVED_SAMPLES):
            if self._clearance is _Clearance.OBSERVING:
                try:
                    for at in range(first, first + _OBSERVED_SAMPLES):
                        alone(at)
                except (Exception, SystemExit):  # Its real load will name the sample.
                    return
                self._on_waiting()
        for _ in range(_TRIALS):
            if self._dependencies and self._clearance is _Clearance.ON_TRIAL:
                self._try(self._dependencies, indices[0], alone)

    def _on_waiting(self) -> None:
        """Begins to watch the dataset, or puts it on trial if it has stayed the same since."""
        if self._dependencies:
            self._enter(
                _Clearance.GIVEN_UP if self._dependencies.have_changed() else _Clearance.ON_TRIAL
            )
        elif (dependencies := shareable(self._seeded.dataset)) is None:
            self._enter(_Clearance.GIVEN_UP)
        else:
            self._dependencies = dependencies

    def _try(self, dependencies: Dependencies, index: int, alone: Callable[[int], Any]) -> None:
        """Loads a sample as usual and then on a thread, and watches the state meanwhile."""
        try:
            expected = digest(alone(0))
        except (Exception, SystemExit):  # Its real load will name the sample.
            return
        with self._checking():
            loads = self._begin([index])
            while not (dependencies.have_changed() or loads.has_finished(_SHORTEST_WAIT_S)):
                pass
            loads.wait(lambda at: None)
            is_same = not loads.errors and digest(loads.samples[0]) == expected
            if dependencies.have_changed() or not is_same:
                self._enter(_Clearance.GIVEN_UP)
        self._agreed += 1
        if self._clearance is _Clearance.ON_TRIAL and self._agreed >= _TRIALS:
            self._enter(_Clearance.THREADED)

    def _load_on_threads(
        self,
        dependencies: Dependencies,
        indices: Sequence[int],
        alone: Callable[[int], Any],
        on_wait: Callable[[int], None],
    ) -> list[Any] | None:
        with self._checking():
            loads = self._begin(indices)
            loads.wait(on_wait)
        if dependencies.have_changed():
            raise StateSpoilt
        if self._clearance is not _Clearance.THREADED:
            return None
        try:
            for at in sorted(loads.errors):
                loads.samples[at] = alone(at)
        except (Exception, SystemExit):  # Loading them one by one will name the sample.
            return None
        # A load that fails only beside others may have met a limit, such as a server's.
        threads = self._threads // 2 + 1 if loads.errors else self._threads + 1
        self._threads = min(threads, _MOST_THREADS)
        return loads.samples

    def _begin(self, indices: Sequence[int]) -> ThreadedLoads:
        self._pool = self._pool or LoadThreads()
        return self._pool.begin(self._seeded.dataset.__getitem__, indices, self._threads)

    @contextlib.contextmanager
    def _checking(self) -> Iterator[None]:
        """Gives threads up if the loads in a block draw a number or try to write a file."""
        self._calls += 1
        seed_generators(derive("threads", self._calls))  # So that no load can arrive at this state.
        before = randomness()
        try:
            with _guard().guarding():
                yield
        except OutsideEffect:
            self._enter(_Clearance.GIVEN_UP)
        if randomness() != before:
            self._enter(_Clearance.GIVEN_UP)


def shareable(dataset: Any) -> Dependencies | None:
    """Begins to watch a dataset. Returns None if there is a sign that threads cannot share it."""
    if not only_reads(dataset):
        return None
    try:
        return Dependencies(dataset, _HEAVIEST_DATASET, CLIENTS, _LIBRARIES)
    except NotSelfContained:
        return None


@functools.cache
def _guard() -> EffectGuard:
    return EffectGuard(_is_write)


def _is_write(event: str, arguments: tuple[Any, ...]) -> bool:
    if event == "open":
        return bool(arguments[2] & _WRITING)
    return event.startswith(("os.", "subprocess.", "sqlite3.")) and event not in _READING_EVENTS
