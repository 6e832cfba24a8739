"""The worker's process, which builds the job's datasets once and then loads for the ledger.

A worker holds nothing that the run needs. Every sample can be made again from its ID, or from its
position in a lane, so the supervisor may kill and replace a worker at any time. It does so when the
loop has changed the data, since a worker only ever has one revision of it.

A worker sees the GPUs as the plain program would, and makes a CUDA context only if the job's own
code does.
"""

import os
import sys
from typing import Any

import threadpoolctl

from tenure.actors.ledger.protocol import LEDGER, Advance, Load
from tenure.actors.runtime.actor import Actor
from tenure.actors.template.actor import import_job
from tenure.actors.template.code import Code, importer
from tenure.actors.template.gpu_gate import NEEDS_GPU, GpuGate
from tenure.actors.template.protocol import FilesRead, Imported, Warned
from tenure.actors.worker.filling import Filler, FirstSample
from tenure.actors.worker.protocol import (
    WORKER,
    FaultInSlots,
    FindBookmark,
    MeasureData,
    MeasureSample,
    SampleMeasured,
    StartLoading,
)
from tenure.actors.worker.reading import SampleReader
from tenure.actors.worker.threads import AutomaticThreads, StateSpoilt
from tenure.data.batched import BatchedSource
from tenure.data.datasets import Datasets
from tenure.data.indexed import EMPTY, IndexedSource
from tenure.data.lane import END
from tenure.data.lengths import Lengths
from tenure.data.packing import Packed, fresh_bytes, read_at, unpack
from tenure.data.revision import ORIGINAL, Outdated, Revision
from tenure.data.slots import memory
from tenure.data.slots.layout import Layout
from tenure.data.slots.ring import Ring, columnar_layout_of, slot_bytes_for
from tenure.data.source import MapSource
from tenure.data.streamed import StreamedSource
from tenure.files.answers import DATA
from tenure.files.guard import user_files
from tenure.files.open_files import open_files
from tenure.job.cursor import Bookmark
from tenure.job.errors import JobError, Refusal, refusal_of
from tenure.job.kinds import SourceKind
from tenure.job.schedule import TRAINING
from tenure.state.revisions import Reviser

_THREAD_VARIABLES = (
    *(f"{library}_NUM_THREADS" for library in ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "RAYON")),
    "OPENCV_FOR_THREADS_NUM",
)


def cap_threads() -> None:
    """Limits each library's thread pool to one thread, whether it is imported yet or not."""
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))
    threadpoolctl.threadpool_limits(1)
    if "cv2" in sys.modules:
        sys.modules["cv2"].setNumThreads(0)


class Worker(Actor):
    """The actor that loads samples into slots.

    The supervisor first has it build the datasets (`MeasureData`), may have it load one sample to
    size the slots by, and then gives it the slots and a pipe to the ledger (`StartLoading`). From
    then on it answers each `Load` and `Advance` of the ledger, in the order in which they came.
    """

    accepts = WORKER.accepts

    def __init__(self, code: Code, may_use_gpu: bool = True) -> None:
        self._may_use_gpu = may_use_gpu
        self._file_rules = code.files
        self._job = import_job(code)
        open_files.separate(os.O_RDWR)
        importer.on_new = lambda source: self._mailbox.parent.tell(Imported(source))
        self._most_epoch_steps = code.most_epoch_steps
        self._has_refused = False
        self._measured_layout: Layout | None = None
        self._ring: Ring | None = None
        memory.keep_freed_pages()

    def receive(self, message: Any) -> object:
        self._mailbox.heartbeat.rest()
        match message:
            case Load() | Advance() if not self._has_refused:
                self._on_load(message)
            case MeasureData(revision):
                build = self._build_datasets if self._may_use_gpu else self._build_off_the_gpu
                return build(revision)
            case MeasureSample():
                return self._measure_sample(message)
            case FaultInSlots():
                self._fault_in(message)
            case StartLoading():
                self._start_loading(message)
        return None

    def on_stop(self) -> None:
        open_files.find_writers()
        open_files.flush()

    def _warn(self, text: str) -> None:
        self._mailbox.parent.tell(Warned(text))

    def _build_off_the_gpu(self, revision: Revision) -> Lengths | Refusal:
        """Measures a replacement's datasets, while the old code trains."""
        gate = GpuGate(is_open=False)
        with gate.guarding():
            answer = self._build_datasets(revision)
        return NEEDS_GPU if gate.has_stopped_code else answer

    def _build_datasets(self, revision: Revision) -> Lengths | Refusal:
        cap_threads()
        try:
            with user_files.setting_up(self._file_rules, DATA) as checksums:
                self._reviser = Reviser(self._job, revision, self._warn)
                self._datasets = Datasets(
                    self._job, self._warn, self._reviser, self._most_epoch_steps
                )
        except (Exception, SystemExit) as error:
            return refusal_of(error, "building the dataset")
        self._reader = SampleReader(self._datasets, self._mailbox.heartbeat, owns_data=True)
        self._mailbox.parent.tell(FilesRead(checksums))
        return self._datasets.lengths

    def _fault_in(self, order: FaultInSlots) -> None:
        self._ring, layout, parent = Ring(order.ring), self._measured_layout, self._mailbox.parent
        for slot in range(order.slots):
            if layout is None or parent.unread or parent.channel.wait(0):
                return
            self._ring.fault_in(layout, slot)

    def _start_loading(self, message: StartLoading) -> None:
        ring, parent = self._ring or Ring(message.ring), self._mailbox.parent
        self._filler = Filler(self._reader, ring, message.portion, parent.tell, self._find_bookmark)
        if primed := message.primed:
            self._filler.first_sample = FirstSample(
                primed.source, primed.id, lambda: self._read_first_sample(primed)
            )
        self._job._follow(message.conventions)
        self._threads = {
            name: source.offer_bulk_loader(AutomaticThreads)
            for name, source in self._datasets.sources.items()
            if self._job.workers is None and isinstance(source, MapSource)
        }
        self._filler.begin_at(message.cursor, message.lengths)
        self._ledger = self._mailbox.connect("the ledger", message.ledger, LEDGER.accepts)

    def _find_bookmark(self, wanted: Bookmark) -> Bookmark | None:
        found: Bookmark | None = self._mailbox.parent.ask(FindBookmark(wanted), None)
        return found

    def _first_sample(self, request: MeasureSample) -> Any:
        """Returns what the slot for this request would hold, or `END` if that is nothing."""
        self._datasets.begin_at(request.cursor)
        reader = self._reader
        match self._datasets.sources[request.source]:
            case IndexedSource() as indexed:
                ((index, seed),) = indexed.look_up(request.id, 1)
                return END if index == EMPTY else reader.alone(indexed, request.id, index, seed)
            case StreamedSource() as stream if request.source == TRAINING:
                reader.enter_lane(request.id)
                lane, item = stream.first_item(request.id, request.cursor.epoch, self._warn)
                return item if item is END else stream.augmented(lane, item)
            case BatchedSource() | StreamedSource() as bundled:
                return reader.bundle(bundled, request.id)

    def _measure_sample(self, request: MeasureSample) -> SampleMeasured | Refusal | None:
        """Loads one sample, and says what slot it needs. Returns None if that ID has no sample.

        The sample is left in the request's memory, so that whichever worker is later told to load
        it can take it from there.
        """
        try:
            sample = self._first_sample(request)
        except JobError as error:
            return Refusal(str(error))
        if sample is END:
            return None
        columnar = columnar_layout_of(sample)
        self._measured_layout = Layout.of(sample) if columnar else None
        # Only a `collate` can make a batch of samples whose shapes differ.
        may_vary = self._job._spec_of(request.source).collate is not None and not columnar
        primed = SampleMeasured(slot_bytes_for(sample, may_vary), columnar)
        if request.source == TRAINING and self._datasets.training.kind is SourceKind.STREAMED:
            return primed  # The item stays in its lane, to be taken from there.
        self._mailbox.heartbeat.rest()
        packed = Packed(sample)
        if packed.size_bytes < memory.free_bytes() // 4:  # For a larger one, no slots would fit.
            packed.write_at(request.memory, 0)
        return primed

    def _read_first_sample(self, primed: MeasureSample) -> Any:
        data = fresh_bytes(os.fstat(primed.memory.fileno()).st_size)
        return unpack(read_at(primed.memory, 0, data))

    def _ask_to_be_replaced(self, load: Load | Advance) -> None:
        self._has_refused = True
        self._mailbox.parent.tell(Outdated(load.revision or ORIGINAL))

    def _on_load(self, load: Load | Advance) -> None:
        if not self._reviser.gives(load.revision, load.source == TRAINING):
            return self._ask_to_be_replaced(load)
        try:
            if isinstance(load, Load) and (threads := self._threads.get(load.source)):
                with threads.serving(load):
                    loaded = self._filler.serve(load)
            else:
                loaded = self._filler.serve(load)
        except StateSpoilt:
            self._ask_to_be_replaced(load)
        except (Exception, SystemExit) as error:
            self._has_refused = True  # The ledger would take our next answer for this load's.
            self._mailbox.parent.tell(refusal_of(error, "the sampler"))
        else:
            self._mailbox.post(self._ledger, loaded)
            self._mailbox.flush()
