"""Streams as one dataset: a sample is one item from every pairing group."""

from collections.abc import Mapping

import numpy as np

from tenure.data.order import permute
from tenure.data.seeds import derive
from tenure.extras.streams.batch import StreamBatch
from tenure.extras.streams.needs import Needs
from tenure.extras.streams.source import Domain, OpenStream, check_paired, unite
from tenure.extras.streams.stream import Stream
from tenure.job.plugins import Grouped


def group_key(seed: int, group: tuple[str, ...], epoch: int) -> int:
    return derive(seed, "group", *group, epoch)


class StreamDataset(Grouped):
    def __init__(
        self,
        streams: Mapping[str, Stream],
        needs: Mapping[str, Needs],
        groups: list[tuple[str, ...]],
    ) -> None:
        self._streams = {
            name: OpenStream(name, stream, needs[name]) for name, stream in streams.items()
        }
        self.groups = {}
        for group in groups:
            members = [self._streams[name] for name in group]
            check_paired(members)
            self.groups[group] = min(stream.length for stream in members)
        self.domains: dict[str, Domain] = {}
        for name in dict.fromkeys(stream.domain for stream in self._streams.values()):
            members = [stream for stream in self._streams.values() if stream.domain == name]
            self.domains[name] = unite(name, members)

    def __len__(self) -> int:
        return min(self.groups.values())

    def __getitem__(self, index: int) -> StreamBatch:
        """As an evaluation reads it: every group at this index, with its longest window."""
        return self.draw(range(len(self))[index], None, None)

    def draw(self, index: int, epoch: int | None, seed: int | None) -> StreamBatch:
        """With a seed, each group sends the index through its own permutation for the epoch."""
        starts: dict[str, int] = {}
        for group, length in self.groups.items():
            start = index
            if seed is not None:
                key = group_key(seed, group, epoch or 0)
                start = int(permute(np.array([index], np.uint64), length, key)[0])
            starts |= dict.fromkeys(group, start)
        values, times = {}, {}
        for name, stream in self._streams.items():
            window = stream.needs.longest if epoch is None else stream.needs.window_at(epoch)
            values[name] = stream.read(starts[name], window)
            times[name] = stream.time.values[starts[name] : starts[name] + window].copy()
        return StreamBatch.of(values, times, epoch)
