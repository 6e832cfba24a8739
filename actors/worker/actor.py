"""The loader worker: builds the datasets once, then loads what the ledger hands it."""

import os
import sys
from typing import Any

import threadpoolctl

from tenure.actors.ledger.protocol import LEDGER, Advance, Load
from tenure.actors.runtime.actor import Actor
from tenure.actors.template.actor import import_job
from tenure.actors.template.code import Code, importer
from tenure.actors.template.files import Reads, open_files
from tenure.actors.template.protocol import FilesRead, Imported, Warned
from tenure.actors.worker.filling import Filler
from tenure.actors.worker.protocol import (
    WORKER,
    FindBookmark,
    MeasureData,
    Prime,
    Primed,
    StartLoading,
)
from tenure.actors.worker.reading import SampleReader
from tenure.data.datasets import EMPTY, Datasets
from tenure.data.lane import END
from tenure.data.packing import Packed, fresh_bytes, read_at, unpack
from tenure.data.slots import memory
from tenure.data.slots.ring import Ring, columnar_layout_of, slot_bytes_for
from tenure.job.cursor import Bookmark
from tenure.job.errors import JobError, Refusal, refusal_of
from tenure.job.schedule import TRAINING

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
        self._refused = False
        memory.keep_freed_pages()

    def receive(self, message: Any) -> object:
        self._mailroom.heartbeat.rest()
        match message:
            case Load() | Advance() if not self._refused:
                self._on_load(message)
            case MeasureData():
                cap_threads()
                try:
                    with self._reads:
                        self._datasets = Datasets(self._job, self._warn)
                except (Exception, SystemExit) as error:
                    return refusal_of(error, "building the dataset")
                self._reading = SampleReader(self._datasets, self._mailroom.heartbeat)
                self._mailroom.parent.tell(FilesRead(self._reads.checksums))
                return self._datasets.lengths
            case Prime():
                return self._prime(message)
            case StartLoading():
                self._on_employed(message)
        return None

    def on_stop(self) -> None:
        open_files.find_writers()
        open_files.flush()

    def _warn(self, text: str) -> None:
        self._mailroom.parent.tell(Warned(text))

    def _on_employed(self, employ: StartLoading) -> None:
        ring, parent = Ring(employ.ring), self._mailroom.parent
        self._filler = Filler(self._reading, ring, employ.portion, parent.tell, self._find_bookmark)
        if primed := employ.primed:
            self._filler.primed = primed.source, primed.id, lambda: self._primed_sample(primed)
        self._job._follow(employ.conventions)
        self._datasets.begin_at(employ.cursor)
        self._ledger = self._mailroom.connect("the ledger", employ.ledger, LEDGER.accepts)

    def _find_bookmark(self, wanted: Bookmark) -> Bookmark | None:
        found: Bookmark | None = self._mailroom.parent.ask(FindBookmark(wanted), None)
        return found

    def _first_sample(self, prime: Prime) -> Any:
        datasets, reading, source = self._datasets, self._reading, prime.source
        datasets.begin_at(prime.cursor)
        if reading.is_bundled(source):
            return reading.bundle(source, prime.id)
        if source in datasets.streams:
            reading.enter_lane(prime.id)
            lane, item = datasets.streams[source].first_item(
                prime.id, prime.cursor.epoch, self._warn
            )
            return item if item is END else reading.augmented(source, lane, item)
        ((index, seed),) = datasets.look_up(source, prime.id, 1)
        return END if index == EMPTY else reading.alone(source, prime.id, index, seed)

    def _prime(self, prime: Prime) -> Primed | Refusal | None:
        """None if there is no sample to go by."""
        try:
            sample = self._first_sample(prime)
        except JobError as error:
            return Refusal(str(error))
        if sample is END:
            return None
        primed = Primed(slot_bytes_for(sample), columnar_layout_of(sample))
        if prime.source == TRAINING and TRAINING in self._datasets.streams:
            return primed  # Its lane keeps it.
        self._mailroom.heartbeat.rest()
        packed = Packed(sample)
        if packed.size_bytes < memory.free_bytes() // 4:  # Else the slots will be refused anyway.
            packed.write_at(prime.memory, 0)
        return primed

    def _primed_sample(self, primed: Prime) -> Any:
        data = fresh_bytes(os.fstat(primed.memory.fileno()).st_size)
        return unpack(read_at(primed.memory, 0, data))

    def _on_load(self, load: Load | Advance) -> None:
        try:
            loaded = self._filler.serve(load)
        except (Exception, SystemExit) as error:
            self._refused = True  # The ledger would take our next answer for this load's.
            self._mailroom.parent.tell(refusal_of(error, "the sampler"))
        else:
            self._mailroom.post(self._ledger, loaded)
            self._mailroom.flush()
