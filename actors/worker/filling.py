"""Carrying out the ledger's loads: samples, bundles and a stream's items into their slots."""

import bdb
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tenure.actors.ledger.protocol import UNPLACED, Advance, Advanced, BadSample, Load, Loaded
from tenure.actors.phases import Clock
from tenure.actors.runtime.errors import Fault
from tenure.actors.template.protocol import Warned
from tenure.actors.worker.reading import SampleReader
from tenure.data.datasets import EMPTY
from tenure.data.lane import END, Lane
from tenure.data.slots.ring import Ring
from tenure.job.cursor import LANE_SPAN, Bookmark
from tenure.job.errors import JobError
from tenure.job.schedule import TRAINING, Portion

_SAMPLE = int(Clock.SAMPLE)
_COUNTING_S = 5.0  # For each lane's unused items. The next epoch waits meanwhile.
_PASSED_ON = (JobError, bdb.BdbQuit)


class Filler:
    def __init__(
        self,
        reading: SampleReader,
        ring: Ring,
        portion: Portion,
        tell: Callable[[Any], None],
        find: Callable[[Bookmark], Bookmark | None],
    ) -> None:
        self.primed: tuple[str, int, Callable[[], Any]] | None = None
        """The source and ID of a sample that has been loaded already, and how to get it."""
        self.on_error: Callable[[BadSample, BaseException], None] = lambda sample, error: None
        self._reading, self._datasets = reading, reading.datasets
        self._ring, self._portion = ring, portion
        self._tell, self._find = tell, find
        self._writers: dict[str, Callable[[int, int, object], None]] = {}

    def serve(self, order: Load | Advance) -> Loaded | Advanced:
        """What it raises is the sampler's fault or the machine's, and no sample's."""
        try:
            return self._advance(order) if isinstance(order, Advance) else self._load(order)
        finally:
            self._reading.heartbeat.rest()

    def _load(self, load: Load) -> Loaded:
        self._reading.enter_lane(None)
        runs = [range(load.first, load.first + load.count)]
        if load.source == TRAINING:
            runs = list(self._portion.ids(load.first, load.count))
        ids = list(itertools.chain(*runs))
        if self._reading.is_bundled(load.source):
            return self._load_bundles(load, ids)
        look_up = self._datasets.look_up
        entries = (look_up(load.source, each.start, len(each), load.substitute) for each in runs)
        indices, seeds = zip(*itertools.chain(*entries), strict=True)
        started_s = time.perf_counter()
        columns: Any = range(load.slot, load.slot + load.count), ids, indices, seeds
        self._ring.write_indices(columns[0], indices)
        if EMPTY in indices:
            for slot, sample_id, index, _ in zip(*columns, strict=True):
                if index == EMPTY:
                    self._ring.write_bundle(load.source, slot, sample_id, [])
            is_filled = [index != EMPTY for index in indices]
            columns = [list(itertools.compress(column, is_filled)) for column in columns]
        failures = tuple(self._load_samples(load, *columns)) if columns[0] else ()
        took_s, is_batched = (
            time.perf_counter() - started_s,
            self._datasets.loads_together(load.source),
        )
        return Loaded(load.worker, took_s, failures, indices[-1], is_batched)

    def _load_samples(
        self,
        load: Load,
        slots: Sequence[int],
        ids: Sequence[int],
        indices: Sequence[int],
        seeds: Sequence[int],
    ) -> Iterator[BadSample]:
        source, primed, begin = load.source, self.primed, self._reading.heartbeat.begin
        fetch, write = self._datasets.fetcher(source), self._writers.get(source)
        primed_id = primed[1] if primed and primed[0] == source and not load.substitute else -1
        batch = None if load.singly else self._reading.together(source, ids, indices, seeds)
        seeding = batch or self._reading.seeder.each(seeds)
        for slot, sample_id, index, seed, sample in zip(slots, ids, indices, seeds, seeding):  # noqa: B905
            begin(_SAMPLE, sample_id, index)
            try:
                if sample_id == primed_id and primed:
                    sample = primed[2]()
                elif not batch:
                    sample = fetch(sample_id, index, seed)
                write = write or self._writer(source, sample)
                write(slot, sample_id, sample)
            except _PASSED_ON:
                raise
            except (Exception, SystemExit) as error:
                yield self._blame(source, sample_id, index, error)

    def _load_bundles(self, load: Load, ids: list[int]) -> Loaded:
        reading, source, primed = self._reading, load.source, self.primed
        started_s, failures, substitute = time.perf_counter(), [], 0
        bundles = self._datasets.bundles if source == TRAINING else None
        for slot, sample_id in enumerate(ids, load.slot):
            try:
                if primed and primed[:2] == (source, sample_id) and not load.substitute:
                    samples, ends_epoch = primed[2]()
                else:
                    samples, ends_epoch = reading.bundle(source, sample_id, load.replaced)
            except bdb.BdbQuit:
                raise
            except (Exception, SystemExit) as error:  # The run may end before a bad epoch.
                failures.append(self._blame(source, sample_id, reading.index, error))
            else:
                indices = bundles.look_up(sample_id, load.replaced).indices if bundles else ()
                self._ring.write_bundle(source, slot, sample_id, samples, ends_epoch, indices)
        if load.replaced and not failures and self._datasets.bundles:
            bundles = self._datasets.bundles
            was, now = (bundles.look_up(ids[0], r).indices for r in ((), load.replaced))
            substitute = now[was.index(load.replaced[0])] if load.replaced[0] in was else EMPTY
            if others := sorted(set(load.replaced[1:]) & set(was)):
                self._tell(Warned(f"dataset indices {others} failed too, and have substitutes"))
        return Loaded(load.worker, time.perf_counter() - started_s, tuple(failures), substitute)

    def _advance(self, order: Advance) -> Advanced:
        reading, stream = self._reading, self._datasets.streams[TRAINING]
        before_item, digests = reading.enter_lane(order.lane), list[int]()
        wanted = Bookmark(order.lane, order.epoch, order.position, order.digest, "")
        started_s, counted = time.perf_counter(), 0
        first = order.lane * LANE_SPAN + order.position
        self._ring.write_indices(order.slots, range(first, first + len(order.slots)))
        try:
            lane = stream.resume(wanted, before_item, self._find, self._tell)
            started_s = time.perf_counter()
            with lane.active():
                self._take_items(lane, order.slots, before_item, digests)
                while not (order.slots or lane.is_ended):
                    before_item(lane)
                    counted += lane.take() is not END
                    if time.perf_counter() - started_s > _COUNTING_S:
                        break
            took_s, bookmark = time.perf_counter() - started_s, lane.bookmark()
        except _PASSED_ON:
            raise
        except (Exception, SystemExit) as error:
            stream.drop(order.lane)
            failure = self._blame(TRAINING, UNPLACED, reading.index, error)
            took_s = time.perf_counter() - started_s
            return Advanced(order.worker, order.lane, took_s, tuple(digests), failure=failure)
        found = tuple(digests), lane.is_ended, None, bookmark, counted
        return Advanced(order.worker, order.lane, took_s, *found)

    def _take_items(
        self,
        lane: Lane,
        slots: Sequence[int],
        before_item: Callable[[Lane], None],
        digests: list[int],
    ) -> None:
        write, is_augmented = self._writers.get(TRAINING), self._datasets.job.augment is not None
        for slot in slots:
            before_item(lane)
            if (item := lane.take()) is END:
                return
            if is_augmented:
                item = self._reading.augmented(TRAINING, lane, item)
            write = write or self._writer(TRAINING, item)
            write(slot, lane.digest, item)
            digests.append(lane.digest)

    def _writer(self, source: str, sample: object) -> Callable[[int, int, object], None]:
        return self._writers.setdefault(source, self._ring.writer(source, sample))

    def _blame(self, source: str, sample_id: int, index: int, error: BaseException) -> BadSample:
        fault, lane = Fault.of(error), self._reading.lane
        sample = BadSample(source, sample_id, index, fault.summary, fault.traceback, lane)
        self.on_error(sample, error)
        return sample
