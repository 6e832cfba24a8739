"""Carries out the ledger's orders, by reading from a source and writing into slots.

What goes into a slot depends on the source:

- An indexed source puts one sample in each slot.
- A batched source puts one of the batch sampler's lists in each, as a bundle.
- A streamed evaluation set puts one group in each, also as a bundle.
- The training stream puts one item in each. Its orders are `Advance`, and all others are `Load`.

A sample that raises is reported in the answer, and the ledger decides whether to try it again.
"""

import bdb
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tenure.actors.ledger.protocol import UNPLACED, Advance, Advanced, BadSample, Load, Loaded
from tenure.actors.phases import Clock
from tenure.actors.runtime.errors import Fault
from tenure.actors.template.protocol import Warned
from tenure.actors.worker.reading import SampleReader
from tenure.data.batched import BatchedSource
from tenure.data.indexed import EMPTY, IndexedSource
from tenure.data.lane import END, Lane
from tenure.data.lengths import Lengths
from tenure.data.rows import Rows
from tenure.data.slots.ring import Ring
from tenure.data.slots.writing import RunWriter
from tenure.data.source import Fetch
from tenure.data.streamed import StreamedSource
from tenure.job.cursor import LANE_SPAN, Bookmark, Cursor
from tenure.job.errors import JobError
from tenure.job.schedule import TRAINING, Portion

_SAMPLE = int(Clock.SAMPLE)
_PIECE_BYTES = 1 << 19  # Unseeded samples are loaded so much at a time, which stays in the cache.
_COUNTING_S = 5.0  # The limit on counting a lane's unused items. The next epoch waits meanwhile.
_NOT_THE_SAMPLES_FAULT = (JobError, bdb.BdbQuit)  # The second is the user quitting a debugger.


class FirstSample(NamedTuple):
    """The sample that was loaded to size the slots, and so need not be loaded again."""

    source: str
    id: int
    read: Callable[[], Any]


class _Wanted(NamedTuple):
    """Samples of an indexed source that are to be loaded, as one sequence for each fact."""

    slots: Sequence[int]
    ids: Sequence[int]
    indices: Sequence[int]
    seeds: Sequence[int]

    def part(self, start: int, stop: int | None = None) -> "_Wanted":
        return _Wanted(*[column[start:stop] for column in self])


class Filler:
    """Fills slots for one worker. It has no pipes, so `--inline` uses it in the loop's process.

    `tell` takes news for the supervisor. `find` returns the nearest stored bookmark from which a
    lane can reach the given position, if there is one.
    """

    def __init__(
        self,
        reader: SampleReader,
        ring: Ring,
        portion: Portion,
        tell: Callable[[Any], None],
        find: Callable[[Bookmark], Bookmark | None],
    ) -> None:
        self.first_sample: FirstSample | None = None
        self.on_error: Callable[[BadSample, BaseException], None] = lambda sample, error: None
        """Is given each failed sample's exception, of which the answer has only the text."""
        self._reader, self._sources = reader, reader.datasets.sources
        self._ring, self._portion = ring, portion
        self._tell, self._find = tell, find
        self._writers = {name: RunWriter(ring, name) for name in self._sources}
        self._first_cursor = self._cursor = Cursor()
        self._planned = reader.datasets.lengths

    def begin_at(self, cursor: Cursor, planned: Lengths) -> None:
        """Gets ready for the steps from this cursor on, of a run that has these lengths."""
        self._first_cursor = self._cursor = cursor
        self._planned = planned
        self._reader.datasets.begin_at(cursor)

    def serve(self, order: Load | Advance) -> Loaded | Advanced:
        """Carries out an order, and returns the answer for the ledger.

        It raises only for what is no sample's fault, such as a bad sampler or a lack of memory.
        """
        source = self._sources[order.source]
        if order.revision:
            self._planned.check_revised(self._reader.datasets.lengths, order.source)
            self._count_epochs_from(order.revision.cursor)
        try:
            match order, source:
                case Load() as load, IndexedSource() as indexed:
                    return self._load_indexed(load, indexed)
                case Load() as load, (BatchedSource() | StreamedSource()) as bundled:
                    return self._load_bundles(load, bundled)
                case Advance() as advance, StreamedSource() as stream:
                    return self._advance(advance, stream)
            raise TypeError(f"{order} cannot be carried out on {source.kind.value} data")
        finally:
            self._reader.heartbeat.rest()
            self._writers[order.source].seal()

    def _count_epochs_from(self, cursor: Cursor | None) -> None:
        """Passes over the epochs before a revision's first, whose lengths it may not reproduce."""
        if cursor:
            later = max(cursor, self._first_cursor, key=lambda each: each.epoch)
            if later != self._cursor:
                self._cursor = later
                self._reader.datasets.begin_at(later)

    def _id_ranges(self, load: Load) -> list[range]:
        """Returns a load's sample IDs. The ledger names training samples by their places."""
        if load.source == TRAINING:
            return list(self._portion.ids(load.first, load.count))
        return [range(load.first, load.first + load.count)]

    def _first_sample_for(self, load: Load) -> FirstSample | None:
        first = self.first_sample
        return first if first and first.source == load.source and not load.substitute else None

    def _load_indexed(self, load: Load, source: IndexedSource) -> Loaded:
        self._reader.leave_lane()
        ranges = self._id_ranges(load)
        ids = list(itertools.chain(*ranges))
        indices, seeds = list[int](), list[int]()
        for each in ranges:
            for some_indices, their_seeds in source.columns(each.start, len(each), load.substitute):
                indices += some_indices
                seeds += their_seeds
        started_s = time.perf_counter()
        slots = range(load.slot, load.slot + load.count)
        self._ring.write_indices(slots, indices)
        columns: Any = slots, ids, indices, seeds
        if EMPTY in indices:  # A short step's unused IDs get empty slots, and are left out below.
            for slot, sample_id, index in zip(slots, ids, indices, strict=True):
                if index == EMPTY:
                    self._ring.write_bundle(load.source, slot, sample_id, [])
            is_filled = [index != EMPTY for index in indices]
            columns = [list(itertools.compress(column, is_filled)) for column in columns]
        run = _Wanted(*columns)
        failures = tuple(self._load_samples(load, source, run)) if run.ids else ()
        took_s = time.perf_counter() - started_s
        return Loaded(load.worker, took_s, failures, indices[-1], source.loads_in_bulk)

    def _load_samples(self, load: Load, source: IndexedSource, run: _Wanted) -> Iterator[BadSample]:
        """Writes each sample into its slot by the quickest safe way, and yields those that fail."""
        reader, done = self._reader, 0
        if load.singly:
            yield from self._load_one_by_one(load, source, run)
            return
        if loaded := reader.in_bulk(source, run.ids, run.indices, run.seeds):
            writer = self._writers[source.name]
            if not (isinstance(loaded, Rows) and writer.write_columns(run.slots, run.ids, loaded)):
                yield from self._write_loaded(source, run, list(loaded))
            return
        at_once = max(_PIECE_BYTES // self._ring.handle.slot_bytes, 1)
        for samples in reader.unseeded(source, run.ids, run.indices, at_once):
            yield from self._write_loaded(source, run.part(done, done + len(samples)), samples)
            done += len(samples)
        if done < len(run.ids):
            yield from self._load_one_by_one(load, source, run.part(done))

    def _write_loaded(
        self, source: IndexedSource, run: _Wanted, samples: list[Any]
    ) -> Iterator[BadSample]:
        """Writes samples that have been loaded together, and yields those that cannot be."""
        done = self._writers[source.name].write_alike(run.slots, run.ids, samples)
        if done < len(samples):
            rest = iter(samples[done:])
            yield from self._write_each(source, run.part(done), lambda *_: next(rest))

    def _load_one_by_one(
        self, load: Load, source: IndexedSource, run: _Wanted
    ) -> Iterator[BadSample]:
        first = self._first_sample_for(load)
        if first is None or first.id not in run.ids:
            return self._write_each(source, run, self._reader.one_by_one(source, run.seeds))
        seeds = [seed for each, seed in zip(run.ids, run.seeds, strict=True) if each != first.id]
        fetch_other = self._reader.one_by_one(source, seeds)

        def fetch(sample_id: int, index: int, seed: int) -> Any:
            return first.read() if sample_id == first.id else fetch_other(sample_id, index, seed)

        return self._write_each(source, run, fetch)

    def _write_each(self, source: IndexedSource, run: _Wanted, fetch: Fetch) -> Iterator[BadSample]:
        """Writes each sample as soon as `fetch` has given it, and yields those that fail."""
        begin, write = self._reader.heartbeat.begin, self._writers[source.name].write
        for slot, sample_id, index, seed in zip(*run, strict=True):
            begin(_SAMPLE, sample_id, index)
            try:
                write(slot, sample_id, fetch(sample_id, index, seed))
            except _NOT_THE_SAMPLES_FAULT:
                raise
            except (Exception, SystemExit) as error:
                yield self._blame(source.name, sample_id, index, error)

    def _load_bundles(self, load: Load, source: BatchedSource | StreamedSource) -> Loaded:
        reader, first = self._reader, self._first_sample_for(load)
        reader.leave_lane()
        ids = list(itertools.chain(*self._id_ranges(load)))
        batched = source if isinstance(source, BatchedSource) else None
        started_s, failures = time.perf_counter(), []
        for slot, sample_id in enumerate(ids, load.slot):
            try:
                if first and first.id == sample_id:
                    samples, ends_epoch = first.read()
                else:
                    samples, ends_epoch = reader.bundle(source, sample_id, load.replaced)
            except bdb.BdbQuit:
                raise
            except (Exception, SystemExit) as error:
                # Even a `JobError` only fails the bundle. It may come from an epoch that is being
                # loaded ahead, and that the run will never reach.
                failures.append(self._blame(source.name, sample_id, reader.index, error))
            else:
                indices = batched.bundle(sample_id, load.replaced).indices if batched else ()
                self._ring.write_bundle(source.name, slot, sample_id, samples, ends_epoch, indices)
        substitute = 0
        if batched and load.replaced and not failures:
            substitute = self._substitute_in(batched, ids[0], load.replaced)
        return Loaded(load.worker, time.perf_counter() - started_s, tuple(failures), substitute)

    def _substitute_in(
        self, source: BatchedSource, sample_id: int, replaced: tuple[int, ...]
    ) -> int:
        """Returns the index that took the place of a list's first failure, and warns of others."""
        before = source.bundle(sample_id).indices
        after = source.bundle(sample_id, replaced).indices
        if others := sorted(set(replaced[1:]) & set(before)):
            self._tell(
                Warned(
                    f"dataset indices {others} failed too, and other samples have taken their place"
                )
            )
        return after[before.index(replaced[0])] if replaced[0] in before else EMPTY

    def _advance(self, order: Advance, stream: StreamedSource) -> Advanced:
        """Brings a lane to the order's position if it stands elsewhere, and reads on from there."""
        before_item = self._reader.enter_lane(order.lane)
        wanted = Bookmark(order.lane, order.epoch, order.position, order.digest, "")
        digests: list[int] = []
        started_s, counted = time.perf_counter(), 0
        first = order.lane * LANE_SPAN + order.position
        self._ring.write_indices(order.slots, range(first, first + len(order.slots)))
        try:
            lane = stream.resume(wanted, before_item, self._find, self._tell)
            started_s = time.perf_counter()  # Catching up says nothing of the lane's speed.
            with lane.active():
                if order.slots:
                    self._take_items(stream, lane, order.slots, before_item, digests)
                else:
                    counted = _count_rest(lane, before_item, started_s + _COUNTING_S)
            took_s = time.perf_counter() - started_s
            bookmark = lane.bookmark()
        except _NOT_THE_SAMPLES_FAULT:
            raise
        except (Exception, SystemExit) as error:
            stream.drop(order.lane)
            failure = self._blame(TRAINING, UNPLACED, self._reader.index, error)
            took_s = time.perf_counter() - started_s
            return Advanced(order.worker, order.lane, took_s, tuple(digests), failure=failure)
        return Advanced(
            order.worker,
            order.lane,
            took_s,
            tuple(digests),
            is_ended=lane.is_ended,
            bookmark=bookmark,
            counted=counted,
        )

    def _take_items(
        self,
        stream: StreamedSource,
        lane: Lane,
        slots: Sequence[int],
        before_item: Callable[[Lane], None],
        digests: list[int],
    ) -> None:
        """Fills slots until the lane ends. `digests` grows as it goes, so an error loses none."""
        write, is_augmented = self._writers[TRAINING].write, stream.augmentation is not None
        for slot in slots:
            before_item(lane)
            if (item := lane.take()) is END:
                return
            if is_augmented:
                item = stream.augmented(lane, item)
            write(slot, lane.digest, item)  # The item has no ID yet, so the digest names it.
            digests.append(lane.digest)

    def _blame(self, source: str, sample_id: int, index: int, error: BaseException) -> BadSample:
        fault, lane = Fault.of(error), self._reader.lane
        sample = BadSample(source, sample_id, index, fault.summary, fault.traceback, lane)
        self.on_error(sample, error)
        return sample


def _count_rest(lane: Lane, before_item: Callable[[Lane], None], deadline_s: float) -> int:
    """Reads an active lane to its end or until the deadline, and returns how many items it had."""
    count = 0
    while not lane.is_ended:
        before_item(lane)
        if lane.take() is not END:
            count += 1
        if time.perf_counter() > deadline_s:
            break
    return count
