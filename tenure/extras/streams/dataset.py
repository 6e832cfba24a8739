"""This module makes one dataset of a job's streams. A sample has a window from each of them."""

from collections.abc import Mapping

import numpy as np

from tenure.data.order import permute
from tenure.data.seeds import derive
from tenure.extras.streams.batch import StreamBatch
from tenure.extras.streams.needs import Needs
from tenure.extras.streams.source import Domain, OpenStream, check_paired, merge_domain
from tenure.extras.streams.stream import Stream
from tenure.job.plugins import Grouped


def group_key(seed: int, group: tuple[str, ...], epoch: int) -> int:
    """Returns the key of a group's permutation, which differs between groups and between epochs."""
    return derive(seed, "group", *group, epoch)


class StreamDataset(Grouped):
    """A `StreamDataset` is the opened streams. The training loop sees it as `run.dataset`.

    The streams of one pairing group are read from the same start time, and each group is shuffled
    by itself. A group is as long as its shortest stream, and the dataset as its shortest group.
    `domains` describes the grids, by name.
    """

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
            self.domains[name] = merge_domain(name, members)

    def __len__(self) -> int:
        return min(self.groups.values())

    def __getitem__(self, index: int) -> StreamBatch:
        """Reads as an evaluation does: every group at this index, with the longest windows."""
        return self.draw(range(len(self))[index], None, None)

    def draw(self, index: int, epoch: int | None, seed: int | None) -> StreamBatch:
        """Reads the sample at this index of an epoch.

        With a seed, each group sends the index through its own permutation for the epoch. With no
        epoch, each stream's window is the longest of its schedule.
        """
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
