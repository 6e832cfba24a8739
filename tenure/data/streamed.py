"""The source for an iterable dataset, which can only be read in order.

A stream is read in lanes, each a virtual `DataLoader` worker with its own copy of the dataset (see
`tenure.data.lane`). The ledger asks a worker for a lane's items from some position on, and names
the digest of the items before. Usually the worker's lane stands just there. If it does not, because
the run was resumed, a worker died or the lane has moved to another worker, the lane catches up:
- It restores the nearest bookmark, which is the stream's own `state_dict`, and reads on.
- If there is none, or the digest then differs, it is replayed from the start of the epoch.
- If the digest differs even so, the stream is not repeatable. The run is told, and goes on.
"""

import copy
import time
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import torch

from tenure.actors.runtime.errors import Fault
from tenure.data.building import declared
from tenure.data.digest import checksum
from tenure.data.entropy import inherit_unseeded
from tenure.data.generators import find_generators, get_state
from tenure.data.lane import END, Lane, LaneRecipe
from tenure.data.libraries import counts_its_items, has_own_workers, splits_into
from tenure.data.seeds import derive
from tenure.data.source import Source
from tenure.job.conventions import Conventions
from tenure.job.cursor import Bookmark, Diverged, Replaying
from tenure.job.declaration import Evaluation, Job, is_factory
from tenure.job.errors import JobError
from tenure.job.kinds import SourceKind
from tenure.job.notice import Notice

_MOST_DEFAULT_LANES = 8
_SHARED_FROM_BYTES = 1 << 26  # An array of this size is not copied for each lane.
_PROBED_ITEMS, _PROBE_S = 1024, 1.0  # How far a lane is read to compare it with another.
_REPORT_S = 0.2  # The time between two reports of a replay's progress.

BeforeItem = Callable[[Lane], None]
"""Is called before each item is read, so that the worker's heartbeat can show a hang."""


def twins_refusal(one: int, other: int) -> JobError:
    """Returns the error for a stream that does not split itself among its lanes."""
    return JobError(
        f"lanes {one} and {other} of the stream give the same items, so each would be trained on "
        "more than once. A lane is a copy of the stream, like a DataLoader worker's; split the "
        "stream by torch.utils.data.get_worker_info(), or set lanes=1 to read only one"
    )


def _workers_shown(spec: Job | Evaluation, stream: Any, conventions: Conventions) -> int:
    """Returns how many `DataLoader` workers the stream is to see. Each is a lane; 0 is one lane.

    Splitting may change a stream's items, since each worker would skip or take its own. So a
    loader's own count wins, and a stream that counts its items is not split unasked.
    """
    by_shards = min(splits_into(stream) or 0, _MOST_DEFAULT_LANES)
    asked = spec._loader.workers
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


class StreamedSource(Source):
    """An iterable dataset, of which this worker holds the lanes that it has been asked to read."""

    kind = SourceKind.STREAMED

    def __init__(self, job: Job, name: str, built: Any, build_again: Callable[[], Any]) -> None:
        """`built` is the stream. If a function of the job built it, `build_again` calls that."""
        super().__init__(job, name)
        spec, data = job._spec_of(name), declared(job, name)
        workers = _workers_shown(spec, built, job._conventions)
        self.lanes = max(workers, 1)
        self.order = f"a stream in {self.lanes} lanes"
        self.augmentation = spec.augment
        self._open: dict[int, Lane] = {}
        self._why_replayed = "it has no state_dict, or none from this early in the epoch"
        shared = find_generators((data, built)).values()

        def make() -> Any:
            made = build_again() if is_factory(data) else built
            return _copy_of(made) if made is built else made  # A function may return one object.

        self._recipe = LaneRecipe(
            make=make,
            factory=data if is_factory(data) else None,
            workers=workers,
            seed=0,
            worker_init=spec._loader.worker_init,
            first_states={id(each): (each, get_state(each)) for each in shared},
        )

    def arrange(self, seed: int) -> None:
        self._seed = seed
        self._recipe = attrs.evolve(self._recipe, seed=derive(seed, "lane", self.name))
        self._open.clear()

    def augmented(self, lane: Lane, item: Any) -> Any:
        """Applies the job's augmentation, if it has one, to the item that a lane has just given."""
        if self.augmentation is None:
            return item
        seed = derive(self._seed, "item", self.name, lane.epoch, lane.number, lane.position)
        return self.augmentation.in_worker(item, seed)

    def lane_of_group(self, group: int) -> int:
        """Returns the lane that gives an evaluation group. The lanes give whole groups in turn."""
        return group % self.lanes

    def read_group(self, group: int, before_item: BeforeItem) -> list[Any]:
        """Reads a group of an evaluation set. It is short or empty if its lane runs out."""
        turn, number = divmod(group, self.lanes)
        size = self._job._spec_of(self.name).batch_size or 0
        items: list[Any] = []
        try:
            lane = self.at(number, 0, turn * size, before_item)
            with lane.active():
                while len(items) < size:
                    before_item(lane)
                    if (item := lane.take()) is END:
                        break
                    items.append(self.augmented(lane, item))
        except BaseException:
            self.drop(number)
            raise
        return items

    def first_item(self, number: int, epoch: int, warn: Callable[[str], None]) -> tuple[Lane, Any]:
        """Opens a lane, and returns it with its first item, which stays there to be taken.

        If the stream has several lanes and never asked which worker reads it, two of them are
        compared. The job is refused if they give mostly the same items, and told otherwise.
        """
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
                Notice(
                    f"the stream does not split itself by get_worker_info(), so {self.lanes} "
                    "copies of it are read side by side. That is right if it draws its items at "
                    f"random; if it is a fixed set, each item comes {self.lanes} times, so split "
                    "it or set lanes=1"
                )
            )
        return lane, item

    def at(self, number: int, epoch: int, position: int, before_item: BeforeItem) -> Lane:
        """Returns a lane at this position, or at its end if sooner. It checks no digest."""
        lane = self._open.get(number)
        if lane is None or lane.epoch != epoch or lane.position > position:
            lane = self._open[number] = Lane(self._recipe, number, epoch)
        _read_to(lane, position, before_item)
        return lane

    def resume(
        self,
        wanted: Bookmark,
        before_item: BeforeItem,
        find: Callable[[Bookmark], Bookmark | None],
        tell: Callable[[Replaying | Diverged], None],
    ) -> Lane:
        """Returns a lane that stands at the `wanted` position, after catching up if it has to.

        `find` returns the nearest stored bookmark before that position. `tell` takes news of a
        replay.
        """
        number, epoch, position, digest, _ = wanted
        lane = self._open.get(number)
        if lane and (lane.epoch, lane.position, lane.digest) == (epoch, position, digest):
            return lane
        bookmark = find(wanted) if position else None
        if bookmark and (lane := self._restore(bookmark, wanted, before_item)):
            self._open[number] = lane
            return lane
        lane = self._open.get(number)
        if lane is None or lane.epoch != epoch or lane.position:
            lane = self._open[number] = Lane(self._recipe, number, epoch)
        if position:
            self._replay(lane, wanted, before_item, tell)
        return lane

    def drop(self, number: int) -> None:
        """Forgets a lane that has raised, since a Python generator cannot go on after that."""
        self._open.pop(number, None)

    def _restore(
        self, bookmark: Bookmark, wanted: Bookmark, before_item: BeforeItem
    ) -> Lane | None:
        """Returns a new lane that has reached `wanted` from a bookmark, or None if that failed."""
        lane = Lane(self._recipe, wanted.lane, wanted.epoch)
        try:
            before_item(lane)
            with lane.active():
                lane.restore(bookmark)
            _read_to(lane, wanted.position, before_item)
        except Exception as error:
            self._why_replayed = f"going on from its state raised {Fault.of(error).summary}"
            return None
        if (lane.position, lane.digest) == (wanted.position, wanted.digest):
            return lane
        self._why_replayed = "its state_dict leaves something out: other items followed it"
        return None

    def _replay(
        self, lane: Lane, wanted: Bookmark, before_item: BeforeItem, tell: Callable[[Any], None]
    ) -> None:
        """Reads a fresh lane up to `wanted`, and reports its progress and any difference."""
        total, told_s = wanted.position, time.monotonic()
        reason = lane.flaw or self._why_replayed

        def note_and_report(lane: Lane) -> None:
            nonlocal told_s
            before_item(lane)
            if time.monotonic() - told_s > _REPORT_S:
                told_s = time.monotonic()
                tell(Replaying(lane.number, lane.position, total, reason))

        tell(Replaying(lane.number, 0, total, reason))
        try:
            _read_to(lane, total, note_and_report)
        finally:
            tell(Replaying(lane.number, total, total, reason))
        if (lane.position, lane.digest) != (total, wanted.digest):
            tell(Diverged(lane.number, lane.epoch, total, lane.position))
            # The run goes on, so the lane takes the position and the digest that the ledger has.
            lane.position, lane.digest = total, wanted.digest

    def _probe(self, number: int) -> set[int]:
        """Returns the checksums of a lane's first items, read from a copy that is then dropped."""
        lane, found = Lane(self._recipe, number, 0), set[int]()
        until_s = time.monotonic() + _PROBE_S
        with lane.active():
            while lane.position < _PROBED_ITEMS and (item := lane.take()) is not END:
                found.add(checksum(item))
                if time.monotonic() > until_s:
                    break
        return found


def _read_to(lane: Lane, position: int, before_item: BeforeItem) -> None:
    if lane.position < position and not lane.is_ended:
        with lane.active():
            while lane.position < position and not lane.is_ended:
                before_item(lane)
                lane.take()


def _copy_of(dataset: Any) -> Any:
    """Returns a lane's own copy of a stream, as a forked `DataLoader` worker would have it.

    Very large arrays are taken to be the data, which nobody changes, and are shared.
    """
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
