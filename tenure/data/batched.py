"""The source for a map-style dataset under a batch sampler.

A sample ID stands for one of the sampler's lists. The list's samples are loaded together into one
slot, as a *bundle*, and a rank trains on them as one microbatch.

Each epoch may have another number of lists, so the epoch of an ID is found by drawing the epochs
before it. If the lists do not fill an epoch's last step, they are spread evenly over that step's
IDs, and the other IDs get empty bundles. Under `drop_last` they are left out instead.
"""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

from tenure.data.sampling import (
    EndlessBlocks,
    EndlessEpoch,
    SeededSampler,
    as_list,
    checked_indices,
    longest_epoch,
    one_epoch,
)
from tenure.data.seeds import Words, derive, scramble
from tenure.data.source import MapSource
from tenure.job.cursor import Cursor, filled_before
from tenure.job.errors import JobError
from tenure.job.kinds import SourceKind

_ENDLESS_BLOCK = 16  # An endless batch sampler is read this many lists at a time.


@attrs.frozen
class Bundle:
    """The samples that one ID stands for. An unused ID of a short step has none."""

    indices: list[int]
    seeds: list[int]
    ends_epoch: bool
    """Whether its step is the last of an epoch."""


@attrs.frozen
class _Lists:
    """Many lists of indices, joined into one array to save memory."""

    indices: Words
    starts: list[int]
    """Where each list begins in `indices`, followed by where the last one ends."""

    def __len__(self) -> int:
        return len(self.starts) - 1


class BatchedSource(MapSource):
    """Training data whose batch sampler decides which samples each microbatch has."""

    kind = SourceKind.BATCHED

    def arrange(self, seed: int) -> None:
        self._seed, self._ids_per_step = seed, self._job._ids_per_step
        given: Any = self._job.batch_sampler
        sampler = SeededSampler(given, self.dataset, self._epochs, seed, self._read_epoch)
        self._lists = functools.lru_cache(maxsize=2)(sampler.draw_epoch)
        self._endless: EndlessBlocks | None = None
        try:
            first = self._lists(0)
        except EndlessEpoch:
            self._endless = EndlessBlocks(sampler, _ENDLESS_BLOCK, as_list)
            first = self._joined(0, self._endless.block(0))
        contents = first.indices.tobytes() + np.array(first.starts, np.uint64).tobytes()
        self.order = hashlib.sha256(contents).hexdigest()[:16]
        self.is_endless = self._endless is not None
        self.begin_at(Cursor())

    def begin_at(self, cursor: Cursor) -> None:
        """Takes the start of the cursor's epoch as known, which spares drawing the earlier ones."""
        self._first_epoch = cursor.epoch
        # How many steps come before each epoch from that one on, as far as they have been drawn.
        self._steps_before = [cursor.start]

    def epoch_of(self, sample_id: int) -> int:
        if self._endless:
            return 0
        per_step, steps_before = self._ids_per_step, self._steps_before
        step = sample_id // per_step
        while steps_before[-1] <= step:
            count = len(self._lists(self._first_epoch + len(steps_before) - 1))
            steps = count // per_step if self._job.drop_last else -(-count // per_step)
            steps_before.append(steps_before[-1] + steps)
        return self._first_epoch + bisect.bisect_right(steps_before, step) - 1

    def indices_of(self, ids: range) -> list[tuple[int, int]]:
        return [(each, index) for each in ids for index in self.bundle(each).indices]

    def bundle(self, sample_id: int, replaced: tuple[int, ...] = ()) -> Bundle:
        """Returns the indices and the seeds that a sample ID stands for.

        Each index in `replaced` has failed to load, and gets a substitute from the same epoch. They
        are replaced in turn, since a later one may be the substitute of an earlier one.
        """
        indices, candidates, ends_epoch = self._list_at(sample_id)
        seed = derive(self._seed, "bundle", sample_id)
        for depth, bad in enumerate(replaced):
            indices[indices == bad] = candidates[derive(seed, depth) % len(candidates)]
        seeds = scramble(np.arange(len(indices), dtype=np.uint64), seed)
        return Bundle(indices.tolist(), seeds.tolist(), ends_epoch)

    def _list_at(self, sample_id: int) -> tuple[Words, Words, bool]:
        """Returns an ID's list, the indices that may substitute, and if its step ends an epoch."""
        if self._endless:
            block, first = divmod(sample_id, _ENDLESS_BLOCK)
            lists = self._joined(0, self._endless.block(block))
            end, ends_epoch = first + 1, False
        else:
            epoch, per_step = self.epoch_of(sample_id), self._ids_per_step
            step, offset = divmod(sample_id, per_step)
            at = epoch - self._first_epoch
            lists, used = self._lists(epoch), (step - self._steps_before[at]) * per_step
            in_step = min(len(lists) - used, per_step)
            first = used + filled_before(offset, per_step, in_step)
            end = used + filled_before(offset + 1, per_step, in_step)  # `first`, for an unused ID.
            ends_epoch = step + 1 == self._steps_before[at + 1]
        indices = lists.indices[lists.starts[first] : lists.starts[end]].copy()
        return indices, lists.indices, ends_epoch

    def _read_epoch(self, epoch: int, given: Any) -> _Lists:
        """Reads and checks all that the batch sampler has returned for an epoch."""
        if not isinstance(given, Iterable):
            given = [given]  # It is then refused for not being a list of indices.
        lists = one_epoch(given, longest_epoch(self._job, self.size), has_lists=True)
        if len(lists) < (self._ids_per_step if self._job.drop_last else 1):
            raise JobError(
                f"the batch sampler gave {len(lists)} lists for epoch {epoch}, and a step takes "
                f"{self._ids_per_step}; lower Job's microbatches"
            )
        return self._joined(epoch, lists[: self._cut(len(lists))])

    def _joined(self, epoch: int, lists: list[list[Any]]) -> _Lists:
        if not all(lists):
            raise JobError(
                f"the batch sampler gave an empty list in epoch {epoch}; each must hold an index"
            )
        indices = list(itertools.chain.from_iterable(lists))
        starts = [0, *itertools.accumulate(map(len, lists))]
        return _Lists(checked_indices("batch sampler", indices, self.size), starts)
