"""The loader worker: builds the datasets once, then loads what the ledger hands it."""

import itertools
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import threadpoolctl

from ..data.datasets import Datasets
from ..data.packing import Packed, fresh_bytes, unpack
from ..data.sample_seeds import SampleSeeder
from ..errors import JobError, Refusal, refusal_of
from ..ledger.protocol import LEDGER, BadSample, Load, Loaded
from ..phases import Clock
from ..runtime.actor import Actor
from ..runtime.errors import Fault
from ..schedule import TRAINING
from ..slots import memory
from ..slots.ring import Ring, slot_bytes_for
from ..template.actor import import_job
from ..template.code import Code, importer
from ..template.files import Reads, open_files
from ..template.protocol import FilesRead, Imported, Warned
from .protocol import WORKER, Employ, Prime, Survey

_THREAD_VARIABLES = (
    *(f"{library}_NUM_THREADS" for library in ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "RAYON")),
    "OPENCV_FOR_THREADS_NUM",
)


def cap_threads() -> None:
    """One thread per pool, in the libraries that are loaded and in those yet to be."""
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))
    threadpoolctl.threadpool_limits(1)
    if "cv2" in sys.modules:
        sys.modules["cv2"].setNumThreads(0)


class Worker(Actor):
    accepts = WORKER.accepts

    def __init__(self, code: Code) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Only consumers may create a CUDA context.
        self._reads = Reads()
        with self._reads:
            self._job = import_job(code)
        open_files.separate(os.O_RDWR)
        importer.on_new = lambda source: self._mailroom.parent.tell(Imported(source))
        self._writers: dict[str, Callable[[int, int, object], None]] = {}
        self._refused = False
        self._seeder = SampleSeeder()
        memory.keep_freed_pages()

    def receive(self, message: Any) -> object:
        self._mailroom.vitals.rest()
        match message:
            case Load() if not self._refused:
                self._on_load(message)
            case Survey():
                cap_threads()
                try:
                    with self._reads:
                        self._datasets = Datasets(self._job, self._warn)
                except (Exception, SystemExit) as error:
                    return refusal_of(error, "building the dataset")
                self._mailroom.parent.tell(FilesRead(self._reads.checksums))
                return self._datasets.lengths
            case Prime():
                return self._prime(message)
            case Employ():
                self._number, self._primed = message.worker, message.primed
                self._ring, self._portion = Ring(message.ring), message.portion
                self._ledger = self._mailroom.connect("the ledger", message.ledger, LEDGER.accepts)
        return None

    def on_stop(self) -> None:
        open_files.find_writers()
        open_files.flush()

    def _warn(self, text: str) -> None:
        self._mailroom.parent.tell(Warned(text))

    def _prime(self, prime: Prime) -> int | Refusal:
        index, seed = next(self._datasets.look_up(prime.source, prime.id, 1))
        self._mailroom.vitals.begin(Clock.SAMPLE, prime.id, index)
        self._seeder.seed(seed)
        try:
            sample = self._datasets.fetcher(prime.source)(prime.id, index, seed)
        except JobError as error:
            return Refusal(str(error))
        self._mailroom.vitals.rest()
        packed = Packed(sample)
        if packed.size_bytes < memory.free_bytes() // 4:  # Else the slots will be refused anyway.
            with open(prime.memory.fileno(), "wb", closefd=False) as file:
                for offset, piece in packed.pieces:
                    file.seek(offset)
                    file.write(piece)
                file.truncate(packed.size_bytes)
        return slot_bytes_for(sample)

    def _primed_sample(self, primed: Prime) -> Any:
        data = fresh_bytes(os.fstat(primed.memory.fileno()).st_size)
        with open(f"/proc/self/fd/{primed.memory.fileno()}", "rb") as file:
            file.readinto(data.data)
        return unpack(data)

    def _on_load(self, load: Load) -> None:
        runs = [range(load.first, load.first + load.count)]
        if load.source == TRAINING:
            runs = list(self._portion.ids(load.first, load.count))
        try:
            look_up = self._datasets.look_up
            entries = (look_up(load.source, ids.start, len(ids), load.substitute) for ids in runs)
            indices, seeds = zip(*itertools.chain(*entries), strict=True)
            loaded = self._load(load, list(itertools.chain(*runs)), indices, seeds)
        except (Exception, SystemExit) as error:  # The sampler's fault or the machine's.
            self._refused = True  # The ledger would take our next answer for this load's.
            self._mailroom.parent.tell(refusal_of(error, "the sampler"))
        else:
            self._mailroom.post(self._ledger, loaded)
            self._mailroom.flush()

    def _load(
        self, load: Load, ids: Sequence[int], indices: Sequence[int], seeds: Sequence[int]
    ) -> Loaded:
        started_s = time.perf_counter()
        source, primed = load.source, self._primed
        fetch, write = self._datasets.fetcher(source), self._writers.get(source)
        begin, clock = self._mailroom.vitals.begin, int(Clock.SAMPLE)
        primed_id = primed.id if primed and primed.source == source and not load.substitute else -1
        failures = []

        def alone(at: int) -> Any:
            begin(clock, ids[at], indices[at])
            self._seeder.seed(seeds[at])
            sample = fetch(ids[at], indices[at], seeds[at])
            begin(clock, ids[0], indices[0])  # For the batched call that follows.
            return sample

        batch = self._datasets.together(source, ids, indices, alone)
        seeding: Iterable[Any] = batch or self._seeder.each(seeds)
        slots = itertools.count(load.slot)
        for slot, sample_id, index, seed, sample in zip(slots, ids, indices, seeds, seeding):  # noqa: B905
            begin(clock, sample_id, index)
            try:
                if sample_id == primed_id and primed:
                    sample = self._primed_sample(primed)
                elif not batch:
                    sample = fetch(sample_id, index, seed)
                if write is None:
                    write = self._writers[source] = self._ring.writer(source, sample)
                write(slot, sample_id, sample)
            except JobError:
                raise
            except (Exception, SystemExit) as error:
                fault = Fault.of(error)
                failures.append(BadSample(source, sample_id, index, fault.summary, fault.traceback))
        self._mailroom.vitals.rest()
        took_s = time.perf_counter() - started_s
        return Loaded(self._number, took_s, tuple(failures), indices[-1])
