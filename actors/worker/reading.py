"""Making samples and bundles, under the clock that finds a hang."""

from collections.abc import Callable, Sequence
from typing import Any

from tenure.actors.ledger.protocol import UNPLACED
from tenure.actors.phases import Clock
from tenure.actors.runtime.heartbeat import Heartbeat
from tenure.data.datasets import EMPTY, Datasets
from tenure.data.lane import END, Lane
from tenure.data.sample_seeds import SampleSeeder
from tenure.data.seeds import derive
from tenure.job.schedule import TRAINING

_SAMPLE, _FIRST_ITEM = int(Clock.SAMPLE), int(Clock.FIRST_ITEM)


class SampleReader:
    """Makes samples, and says in the heartbeat which one. Their phase is 1 more than its lane."""

    def __init__(self, datasets: Datasets, heartbeat: Heartbeat) -> None:
        self.datasets = datasets
        self.heartbeat = heartbeat
        self.seeder = SampleSeeder()
        self.index = EMPTY
        """In the dataset or the lane, of the sample that is being made."""
        self.lane: int | None = None

    def alone(self, source: str, sample_id: int, index: int, seed: int) -> Any:
        self.index = index
        self.heartbeat.begin(_SAMPLE, sample_id, index)
        self.seeder.seed(seed)
        return self.datasets.fetcher(source)(sample_id, index, seed)

    def together(
        self, source: str, ids: Sequence[int], indices: Sequence[int], seeds: Sequence[int]
    ) -> list[Any] | None:
        def alone(at: int) -> Any:
            return self.alone(source, ids[at], indices[at], seeds[at])

        def on_wait(at: int) -> None:
            self.heartbeat.begin(_SAMPLE, ids[at], indices[at])

        return self.datasets.together(source, ids, indices, alone, on_wait)

    def is_bundled(self, source: str) -> bool:
        """Whether a slot holds a whole microbatch or group of it."""
        datasets = self.datasets
        return bool(datasets.bundles) if source == TRAINING else source in datasets.streams

    def bundle(
        self, source: str, sample_id: int, replaced: tuple[int, ...] = ()
    ) -> tuple[list[Any], bool]:
        """Its samples, and whether it is in an epoch's last step."""
        bundles, self.index = self.datasets.bundles, EMPTY
        if source != TRAINING or bundles is None:
            return self._group(source, sample_id), False
        self.heartbeat.rest()  # The sampler may take any time.
        bundle = bundles.look_up(sample_id, replaced)
        ids, indices, seeds = [sample_id] * len(bundle.indices), bundle.indices, bundle.seeds
        samples = self.together(source, ids, indices, seeds) if ids else []
        if samples is None:
            samples, fetch = [], self.datasets.fetcher(source)
            for index, seed, _ in zip(indices, seeds, self.seeder.each(seeds), strict=True):
                self.index = index
                self.heartbeat.begin(_SAMPLE, sample_id, index)
                samples.append(fetch(sample_id, index, seed))
        return samples, bundle.ends_epoch

    def enter_lane(self, number: int | None, sample_id: int = UNPLACED) -> Callable[[Lane], None]:
        """Returns what to call before each of its items."""
        self.lane, self.index, begin = number, 0, self.heartbeat.begin
        self.heartbeat.phase = 0 if number is None else number + 1
        if number is not None:
            begin(_FIRST_ITEM, sample_id, 0)

        def before_item(lane: Lane) -> None:
            self.index = lane.position
            begin(_SAMPLE if lane.is_flowing else _FIRST_ITEM, sample_id, lane.position)

        return before_item

    def augmented(self, source: str, lane: Lane, item: Any) -> Any:
        job = self.datasets.job
        if (recipe := job._spec_of(source).augment) is None:
            return item
        where = source, lane.epoch, lane.number, lane.position
        return recipe.in_worker(item, derive(self.datasets.seed, "item", *where))

    def _group(self, source: str, sample_id: int) -> list[Any]:
        """A streamed set's groups come from its lanes in turn. One past a lane's end is empty."""
        stream, size = self.datasets.streams[source], self.datasets.job._spec_of(source).batch_size
        turn, number = divmod(sample_id, stream.lanes)
        before_item, group = self.enter_lane(number, sample_id), list[Any]()
        try:
            lane = stream.at(number, 0, turn * (size or 0), before_item)
            with lane.active():
                while len(group) < (size or 0):
                    before_item(lane)
                    if (item := lane.take()) is END:
                        break
                    group.append(self.augmented(source, lane, item))
        except BaseException:
            stream.drop(number)
            raise
        return group
