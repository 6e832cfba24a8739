"""A job's stream: making its lanes, and bringing one back to a position that was recorded."""

import copy
import time
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import torch

from tenure.actors.runtime.errors import Fault
from tenure.data.digest import checksum
from tenure.data.entropy import inherit_unseeded
from tenure.data.generators import find_generators, get_state
from tenure.data.lane import END, Lane, LaneRecipe
from tenure.data.libraries import counts_its_items, has_own_workers, splits_into
from tenure.job.conventions import Conventions
from tenure.job.cursor import Bookmark, Diverged, Replaying
from tenure.job.declaration import Evaluation, Job, is_factory
from tenure.job.errors import JobError

_MOST_DEFAULT_LANES = 8
_SHARED_FROM_BYTES = 1 << 26
_PROBED_ITEMS, _PROBE_S = 1024, 1.0
_REPORT_S = 0.2

Begin = Callable[[Lane], None]
"""Called before each item is read, for the clock that finds a hang."""


def twins_refusal(one: int, other: int) -> JobError:
    return JobError(
        f"lanes {one} and {other} of the stream give the same items, so each would be trained on "
        "more than once; split the stream by torch.utils.data.get_worker_info(), or set lanes=1"
    )


def workers_for(spec: Job | Evaluation, stream: Any, conventions: Conventions) -> int:
    """How many `DataLoader` workers the stream is to see. Each is a lane, and 0 is one lane too.

    Splitting may change a stream's items, since each worker would skip or take its own. So a
    loader's own count wins, and a stream that counts its items is not split unasked.
    """
    by_shards, asked = min(splits_into(stream) or 0, _MOST_DEFAULT_LANES), spec._habits.workers
    if has_own_workers(stream) and not conventions.is_first_edition:
        raise JobError(
            "a WebLoader's own workers could not be resumed, so a restart would repeat some items "
            "and miss others; give its dataset, or torch's DataLoader with the same arguments"
        )
    if spec.lanes or conventions.is_first_edition:
        return spec.lanes or by_shards or asked or 1
    if asked is not None:
        return asked
    return 1 if counts_its_items(stream) else by_shards or 1


class LaneSource:
    def __init__(
        self, spec: Job | Evaluation, data: Any, build: Callable[[], Any], built: Any, workers: int
    ) -> None:
        """`data` is what the job names, and `built` is what one call of `build` has made of it."""
        self.lanes = max(workers, 1)
        self._open: dict[int, Lane] = {}
        self._why_replayed = "it has no state_dict, or none from this early in the epoch"
        shared = find_generators((data, built)).values()
        first_states = {id(each): (each, get_state(each)) for each in shared}

        def make() -> Any:
            made = build() if is_factory(data) else built
            return _copy_of(made) if made is built else made

        factory, worker_init = data if is_factory(data) else None, spec._habits.worker_init
        self._recipe = LaneRecipe(make, factory, workers, 0, worker_init, first_states)

    def reseed(self, seed: int) -> None:
        """Must be called before a lane is read. Any that are open begin again."""
        self._recipe = attrs.evolve(self._recipe, seed=seed)
        self._open.clear()

    def first_item(self, number: int, epoch: int, warn: Callable[[str], None]) -> tuple[Lane, Any]:
        """Also refuses lanes that duplicate each other, where that shows so early."""
        lane = self._open[number] = Lane(self._recipe, number, epoch)
        try:
            with lane.active():
                item, is_split = lane.peek()
        except BaseException:
            self.drop(number)
            raise
        if self.lanes > 1 and not is_split and not epoch:
            one, other = (self._probe(each) for each in (0, 1))
            if 2 * len(one & other) > min(len(one), len(other)):
                raise twins_refusal(0, 1)
            warn(
                f"the stream has not asked which worker reads it, so its {self.lanes} lanes differ "
                "only by their random draws; if it is a fixed set of items, set lanes=1"
            )
        return lane, item

    def at(self, number: int, epoch: int, position: int, begin: Begin) -> Lane:
        """The lane at this position, or ended before it. Nothing is checked."""
        lane = self._open.get(number)
        if lane is None or lane.epoch != epoch or lane.position > position:
            lane = self._open[number] = Lane(self._recipe, number, epoch)
        _read_to(lane, position, begin)
        return lane

    def resume(
        self,
        wanted: Bookmark,
        begin: Begin,
        find: Callable[[Bookmark], Bookmark | None],
        tell: Callable[[Replaying | Diverged], None],
    ) -> Lane:
        """The lane at the position, checked by the digest. `find` gives an earlier state."""
        number, epoch, position, digest, _ = wanted
        lane = self._open.get(number)
        if lane and (lane.epoch, lane.position, lane.digest) == (epoch, position, digest):
            return lane
        if position and (bookmark := find(wanted)) and (lane := self._try(bookmark, wanted, begin)):
            self._open[number] = lane
            return lane
        lane = self._open.get(number)
        if lane is None or lane.epoch != epoch or lane.position:
            lane = self._open[number] = Lane(self._recipe, number, epoch)
        if position:
            self._replay(lane, wanted, begin, tell)
        return lane

    def drop(self, number: int) -> None:
        """For a lane that has raised, since a generator cannot go on after that."""
        self._open.pop(number, None)

    def _try(self, bookmark: Bookmark, wanted: Bookmark, begin: Begin) -> Lane | None:
        lane = Lane(self._recipe, wanted.lane, wanted.epoch)
        try:
            begin(lane)
            with lane.active():
                lane.restore(bookmark)
            _read_to(lane, wanted.position, begin)
        except Exception as error:
            self._why_replayed = f"going on from its state raised {Fault.of(error).summary}"
            return None
        if (lane.position, lane.digest) == (wanted.position, wanted.digest):
            return lane
        self._why_replayed = "its state_dict leaves something out: other items followed it"
        return None

    def _replay(
        self, lane: Lane, wanted: Bookmark, begin: Begin, tell: Callable[[Any], None]
    ) -> None:
        total, told_s = wanted.position, time.monotonic()
        reason = lane.flaw or self._why_replayed

        def begin_and_report(lane: Lane) -> None:
            nonlocal told_s
            begin(lane)
            if time.monotonic() - told_s > _REPORT_S:
                told_s = time.monotonic()
                tell(Replaying(lane.number, lane.position, total, reason))

        tell(Replaying(lane.number, 0, total, reason))
        try:
            _read_to(lane, total, begin_and_report)
        finally:
            tell(Replaying(lane.number, total, total, reason))
        if (lane.position, lane.digest) != (total, wanted.digest):
            tell(Diverged(lane.number, lane.epoch, total, lane.position))
            lane.position, lane.digest = total, wanted.digest

    def _probe(self, number: int) -> set[int]:
        lane, found = Lane(self._recipe, number, 0), set[int]()
        until_s = time.monotonic() + _PROBE_S
        with lane.active():
            while lane.position < _PROBED_ITEMS and (item := lane.take()) is not END:
                found.add(checksum(item))
                if time.monotonic() > until_s:
                    break
        return found


def _read_to(lane: Lane, position: int, begin: Begin) -> None:
    if lane.position < position and not lane.is_ended:
        with lane.active():
            while lane.position < position and not lane.is_ended:
                begin(lane)
                lane.take()


def _copy_of(dataset: Any) -> Any:
    """As a fork would have it. Very large arrays are taken for the data, and are shared."""
    held = getattr(dataset, "__dict__", {}).values()
    arrays = (value for value in held if isinstance(value, np.ndarray | torch.Tensor))
    large = {id(a): a for a in arrays if isinstance(a, np.memmap) or a.nbytes >= _SHARED_FROM_BYTES}
    try:
        made = copy.deepcopy(dataset, large)
    except Exception as error:
        raise JobError(
            f"each lane needs its own copy of the stream, but copying it raised "
            f"{Fault.of(error).summary}; give a function that builds a new one at each call"
        ) from None
    inherit_unseeded(dataset, made)
    return made
