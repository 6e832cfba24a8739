"""Runs the user's dataset code, and shows in the worker's heartbeat which sample it is at.

The supervisor reads the heartbeat to find a load that hangs. If the worker dies, the heartbeat is
all that is left to name the sample, so it is written before each call of the user's code:

- `item` is the sample ID, or `UNPLACED` for an item of the training stream;
- `detail` is the dataset index, or the position in the lane;
- `phase` is the lane's number plus one, or 0 if no lane is being read.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tenure.actors.ledger.protocol import UNPLACED
from tenure.actors.phases import Clock
from tenure.actors.runtime.heartbeat import Heartbeat
from tenure.actors.worker.read_only import only_reads
from tenure.data.batched import BatchedSource
from tenure.data.datasets import Datasets
from tenure.data.indexed import EMPTY
from tenure.data.lane import Lane
from tenure.data.lazy_seeds import LazySeeder
from tenure.data.sample_seeds import SampleSeeder
from tenure.data.source import Fetch, MapSource
from tenure.data.streamed import StreamedSource

_SAMPLE, _FIRST_ITEM = int(Clock.SAMPLE), int(Clock.FIRST_ITEM)
_FEWEST_UNSEEDED = 8  # A shorter run, such as a failed sample's next try, is always seeded.


class SampleReader:
    """Reads samples from a job's sources, each under its own seed and under the heartbeat.

    Only one that `owns_data` may skip the seeding, since elsewhere the loop can change a dataset.
    """

    def __init__(self, datasets: Datasets, heartbeat: Heartbeat, owns_data: bool = False) -> None:
        self._owns_data = owns_data
        self.datasets = datasets
        self.heartbeat = heartbeat
        self.seeder = SampleSeeder()
        self._lazy_seeders: dict[str, LazySeeder] = {}
        self.index = EMPTY
        """The dataset index, or the position in the lane, to blame if the present read raises."""
        self.lane: int | None = None
        """The lane that is being read, if any."""

    def alone(self, source: MapSource, sample_id: int, index: int, seed: int) -> Any:
        """Loads one sample by itself."""
        self.index = index
        self.heartbeat.begin(_SAMPLE, sample_id, index)
        self.seeder.seed(seed)
        return source.fetcher()(sample_id, index, seed)

    def one_by_one(self, source: MapSource, seeds: Sequence[int]) -> Fetch:
        """Returns the function that seeds and loads a sample, to be called for each in turn."""
        return self._lazy_seeder(source).seeded(source.fetcher(), seeds)

    def unseeded(
        self, source: MapSource, ids: Sequence[int], indices: Sequence[int], at_once: int
    ) -> Iterator[list[Any]]:
        """Yields the first of these samples, `at_once` at a time, if they can do without seeds.

        The rest, which may be all of them, must be loaded one by one.
        """
        if len(ids) < _FEWEST_UNSEEDED:
            return iter(())
        pieces = (
            self.heartbeat.each(_SAMPLE, ids[at : at + at_once], indices[at : at + at_once])
            for at in range(0, len(ids), at_once)
        )
        return self._lazy_seeder(source).unseeded(source.dataset, pieces)

    def _lazy_seeder(self, source: MapSource) -> LazySeeder:
        if source.name not in self._lazy_seeders:
            may_skip = self._owns_data and source.needs_only_an_index
            self._lazy_seeders[source.name] = LazySeeder(
                self.seeder, lambda: may_skip and only_reads(source.dataset)
            )
        return self._lazy_seeders[source.name]

    def in_bulk(
        self, source: MapSource, ids: Sequence[int], indices: Sequence[int], seeds: Sequence[int]
    ) -> Sequence[Any] | None:
        """Loads these samples in one call, or returns None if they must be loaded one by one."""

        def alone(at: int) -> Any:
            return self.alone(source, ids[at], indices[at], seeds[at])

        def on_wait(at: int) -> None:
            self.heartbeat.begin(_SAMPLE, ids[at], indices[at])

        return source.load_in_bulk(ids, indices, alone, on_wait)

    def bundle(
        self, source: BatchedSource | StreamedSource, sample_id: int, replaced: tuple[int, ...] = ()
    ) -> tuple[list[Any], bool]:
        """Loads samples that share a slot: a batch sampler's list, or a streamed set's group.

        Returns the samples, and whether they are of a training epoch's last step. The dataset
        indices in `replaced` have failed before, and get substitutes.
        """
        self.index = EMPTY
        if isinstance(source, StreamedSource):
            before_item = self.enter_lane(source.lane_of_group(sample_id), sample_id)
            return source.read_group(sample_id, before_item), False
        self.heartbeat.rest()  # The batch sampler may take any time.
        bundle = source.bundle(sample_id, replaced)
        indices, seeds = bundle.indices, bundle.seeds
        if not indices:
            return [], bundle.ends_epoch
        ids = [sample_id] * len(indices)
        if together := self.in_bulk(source, ids, indices, seeds):
            return list(together), bundle.ends_epoch
        if pieces := list(self.unseeded(source, ids, indices, at_once=len(ids))):
            return pieces[0], bundle.ends_epoch
        samples = []
        fetch = self.one_by_one(source, seeds)
        for index, seed in zip(indices, seeds, strict=True):
            self.index = index
            self.heartbeat.begin(_SAMPLE, sample_id, index)
            samples.append(fetch(sample_id, index, seed))
        return samples, bundle.ends_epoch

    def enter_lane(self, number: int, sample_id: int = UNPLACED) -> Callable[[Lane], None]:
        """Notes that a lane is about to be read. Returns what to call before each of its items.

        A lane's first item has a clock of its own, since opening a stream may take much longer
        than reading on in it.
        """
        self.lane, self.index = number, 0
        self.heartbeat.phase = number + 1
        begin = self.heartbeat.begin
        begin(_FIRST_ITEM, sample_id, 0)

        def before_item(lane: Lane) -> None:
            self.index = lane.position
            begin(_SAMPLE if lane.is_flowing else _FIRST_ITEM, sample_id, lane.position)

        return before_item

    def leave_lane(self) -> None:
        """Notes that what is read next belongs to no lane."""
        self.lane, self.index = None, 0
        self.heartbeat.phase = 0
