"""A stream's items in slots: which lane is read next, and which step each item belongs to.

The lanes take turns item by item, and one that has ended is passed over. A step is cut from that
sequence once it is known whether another can follow in the epoch.

Invariants:
- The steps from `start` up to `end` are whole and loaded. Their items do not depend on timing.
- Every item that is loaded or loading lies within `ahead` items of the frontier. A lane's end only
  brings other items forward, so this holds whatever the lanes' lengths are.
- A lane has at most one load under way.
- Nothing of the next epoch is loaded until a snapshot covers the last step of this one.
"""

import itertools
from collections import deque
from collections.abc import Iterator

import attrs

from tenure.actors.ledger.loads import Loads
from tenure.actors.ledger.protocol import (
    UNPLACED,
    Advance,
    Advanced,
    BadSample,
    IllegalMove,
    Items,
    LeftOut,
    WorkerLost,
)
from tenure.actors.ledger.slots import Slots
from tenure.data.slots.handle import Runs
from tenure.job.cursor import Bookmark, Cursor, LaneMark, Shape, filled_before
from tenure.job.schedule import TRAINING

Item = tuple[int, int, int, int]
"""Its slot; and its lane's digest, number and position after it."""


@attrs.frozen
class LaneRules:
    own: range
    """The lanes that this host reads."""
    drop_last: bool
    cursor: Cursor
    outlasts_hosts: bool = False
    """Under `drop_last`, whether the epoch goes on while another host can fill its portion."""

    @property
    def ends_epoch(self) -> bool:
        """Whether this host's last step is the epoch's. If not, empty ones may follow it."""
        return self.drop_last and not self.outlasts_hosts


@attrs.define
class _Lane:
    number: int
    position: int = 0
    digest: int = 0
    is_ended: bool = False
    ready: deque[Item] = attrs.Factory(deque)
    bookmarks: deque[Bookmark] = attrs.Factory(deque)
    loading: Advance | None = None
    failure: BadSample | None = None
    tries: int = 0


@attrs.frozen
class _Step:
    epoch: int
    items: list[Item]
    is_last: bool
    marks: tuple[LaneMark, ...]
    bookmarks: tuple[Bookmark, ...]


class Lanes:
    def __init__(
        self, rules: LaneRules, places: int, step: int, slots: Slots, loads: Loads
    ) -> None:
        self.start = self.end = step * places
        self._rules, self._places = rules, places
        self._slots, self._loads = slots, loads
        self._steps: deque[_Step] = deque()
        self._sequence: list[Item] = []
        self._left_out: LeftOut | None = None
        """While the rest of an epoch that has ended is being counted."""
        cursor = rules.cursor
        self._begin(cursor.epoch, cursor.lanes if cursor.start < step else ())
        for number in rules.own:
            loads.home(TRAINING, number)

    def is_ready(self, first: int, end: int) -> bool:
        return end <= self.end

    def epoch_at(self, place: int) -> int:
        return self._steps[(place - self.start) // self._places].epoch

    def grant(self, first: int, count: int) -> tuple[Runs, Items]:
        """The host's first rank passes on where the lanes stand."""
        at, place = divmod(first - self.start, self._places)
        step, ends_epoch = self._steps[at], self._rules.ends_epoch
        ends = (filled_before(n, self._places, len(step.items)) for n in (place, place + count))
        items = step.items[slice(*ends)]
        news = ((), ()) if place else (step.marks, step.bookmarks)
        is_over = step.is_last and ends_epoch, step.is_last and not ends_epoch
        shape = Shape(len(items), *is_over, False, *news)
        runs = tuple([(item[0], 1) for item in items])
        return runs, Items(step.epoch, tuple([item[1] for item in items]), shape)

    def readiness(self) -> bytearray:
        lanes = self._lanes.values()
        ready = sum(len(step.items) for step in self._steps) + len(self._sequence)
        ready += sum(len(lane.ready) for lane in lanes)
        loading = sum(len(lane.loading.slots) for lane in lanes if lane.loading)
        return bytearray(b"\1" * ready + bytes(loading))

    def held_before(self, place: int) -> int:
        """How many slots the steps before this place have."""
        steps = itertools.islice(self._steps, (place - self.start) // self._places)
        return sum(len(step.items) for step in steps)

    def free_before(self, start: int) -> None:
        while self.start < start:
            self._slots.give_each_back([item[0] for item in self._steps.popleft().items])
            self.start += self._places

    def turn_to(self, epoch: int) -> None:
        """Gives up all that is loaded, if the epoch that it belongs to has ended at `start`."""
        if epoch <= self.epoch or self._left_out:
            return
        unused = [item for step in self._steps for item in step.items] + self._sequence
        for lane in self._lanes.values():
            unused += lane.ready
            lane.ready.clear()
        self._slots.give_each_back([item[0] for item in unused])
        self._steps.clear()
        self._sequence, self.end = [], self.start
        self._left_out = LeftOut(self.epoch, len(unused), is_exact=True)

    def conclude(self, frontier: int) -> Iterator[LeftOut]:
        """After the run's last step. Its snapshot may never be acknowledged."""
        is_rest = self._rules.outlasts_hosts and not self._order
        is_rest = is_rest and self.held_before(frontier) == self.held_before(self.end)
        if (is_rest or (self._is_over and frontier == self.end)) and self._sequence:
            unused, self._sequence = self._sequence, []
            self._slots.give_each_back([item[0] for item in unused])
            yield LeftOut(self.epoch, len(unused), is_exact=True)

    def on_advanced(self, event: Advanced) -> None:
        lane = self._lanes.get(event.lane)
        load = lane.loading if lane else None
        if not (lane and load and load.worker == event.worker):
            raise IllegalMove(f"worker {event.worker} was not reading lane {event.lane}")
        if (count := len(event.digests)) > len(load.slots):
            raise IllegalMove(f"lane {event.lane} had slots for only {len(load.slots)} items")
        positions = itertools.count(lane.position + 1)
        lane.loading, lane.is_ended = None, event.is_ended
        if count:
            lane.position, lane.digest = lane.position + count, event.digests[-1]
            self._loads.note_speed(TRAINING, event.took_s / count)
        if self._left_out:
            self._slots.give_each_back(load.slots)
            is_cut_short = bool(event.failure) or not (load.slots or event.is_ended)
            return self._count_left_out(lane, count + event.counted, is_cut_short)
        self._slots.give_each_back(load.slots[count:])
        lane.ready += zip(load.slots, event.digests, itertools.repeat(lane.number), positions)
        lane.bookmarks += filter(None, [event.bookmark])
        if event.failure:
            lane.failure, lane.tries = event.failure, lane.tries + 1
        elif lane.failure and (lane.position > lane.failure.index or lane.is_ended):
            lane.failure, lane.tries = None, 0

    def on_lost(self, event: WorkerLost) -> None:
        blame = event.blame if event.blame and event.blame.id == UNPLACED else None
        for lane in self._lanes.values():
            if lane.loading and lane.loading.worker == event.worker:
                failure = blame if blame and blame.lane == lane.number else None
                if self._left_out and not lane.loading.slots:
                    self._count_left_out(lane, 0, is_cut_short=True)
                self._slots.give_each_back(lane.loading.slots)
                lane.loading = None
                if failure:
                    lane.failure, lane.tries = failure, lane.tries + 1

    def forgive(self) -> None:
        for lane in self._lanes.values():
            lane.tries = 0

    def obstacle(self) -> BadSample | None:
        """The item that keeps the next step from being cut, if it has been given up."""
        lane = self._order[0] if self._order and not self._left_out else None
        is_given_up = lane and not lane.ready and lane.tries >= self._loads.tries
        return lane.failure if lane and is_given_up else None

    def advance(self, frontier: int, ahead: int, reserve: int) -> Iterator[Advance | LeftOut]:
        if self._left_out:
            yield from self._close(self._left_out)
        if not self._left_out:
            self._merge()
            while self.end - frontier < ahead and self._cut():
                pass
            yield from self._admit(self.end - frontier + len(self._sequence), ahead, reserve)

    def _begin(self, epoch: int, marks: tuple[LaneMark, ...]) -> None:
        known = {mark.lane: mark for mark in marks}
        self.epoch, self._is_over = epoch, False
        self._marks = {number: known.get(number, LaneMark(number)) for number in self._rules.own}
        self._lanes = {
            n: _Lane(n, m.position, m.digest, m.is_ended) for n, m in self._marks.items()
        }
        by_turn = sorted(self._marks.values(), key=lambda mark: mark.is_served)
        self._order = deque(self._lanes[mark.lane] for mark in by_turn)

    def _merge(self) -> None:
        order, append = self._order, self._sequence.append
        while order:
            if order[0].ready:
                append(order[0].ready.popleft())
                order.rotate(-1)
            elif order[0].is_ended:
                order.popleft()
            else:
                return

    def _cut(self) -> bool:
        places, drop_last = self._places, self._rules.drop_last
        is_followed = len(self._sequence) >= places + (places if drop_last else 1)
        is_last = not (is_followed or self._order)
        if self._is_over or not (is_followed or is_last):
            return False
        count = 0 if self._rules.outlasts_hosts and len(self._sequence) < places else places
        items, self._sequence = self._sequence[:count], self._sequence[count:]
        bookmarks = self._mark(items)
        self._steps.append(_Step(self.epoch, items, is_last, (*self._marks.values(),), bookmarks))
        self.end += places
        self._is_over = is_last and self._rules.ends_epoch
        return True

    def _mark(self, items: list[Item]) -> tuple[Bookmark, ...]:
        """Moves the marks past these items. Returns each lane's newest bookmark among them."""
        newest, bookmarks = {item[2]: item for item in items}, {}
        for number, lane in self._lanes.items():
            _, position, digest, is_served, _ = self._marks[number]
            if number in newest:
                _, digest, _, position = newest[number]
            is_served = number <= items[-1][2] if items else is_served
            is_ended = lane.is_ended and lane.position == position
            self._marks[number] = LaneMark(number, position, digest, is_served, is_ended)
            while lane.bookmarks and lane.bookmarks[0].position <= position:
                bookmarks[number] = lane.bookmarks.popleft()
        return tuple(bookmarks.values())

    def _admit(self, held: int, ahead: int, reserve: int) -> Iterator[Advance]:
        count, is_needed = len(self._order), held < 2 * self._places
        whole = min(self._loads.size(TRAINING, ahead), max(ahead // (2 * max(count, 1)), 1))
        for turn, lane in enumerate(self._order):
            if lane.loading or lane.is_ended or lane.tries >= self._loads.tries:
                continue
            room = -(-(ahead - held - turn) // count) - len(lane.ready)
            size = min(room, whole, self._slots.free - reserve)
            if size <= 0 or (size < whole and not is_needed):
                continue
            if lane.failure:  # So that the items before the one that fails are not lost with it.
                size = min(size, max(lane.failure.index - lane.position, 1))
            yield from self._load(lane, size)

    def _load(self, lane: _Lane, size: int) -> Iterator[Advance]:
        if (worker := self._loads.home(TRAINING, lane.number)) is not None:
            where = lane.number, self.epoch, lane.position, lane.digest
            lane.loading = Advance(worker, *where, self._slots.take_each(size))
            yield lane.loading

    def _close(self, left_out: LeftOut) -> Iterator[Advance | LeftOut]:
        unended = [lane for lane in self._lanes.values() if not lane.is_ended]
        for lane in unended:
            if not lane.loading:
                yield from self._load(lane, 0)
        if not unended:
            self._left_out = None
            self._begin(self.epoch + 1, ())
            if left_out.count or not left_out.is_exact:
                yield left_out

    def _count_left_out(self, lane: _Lane, count: int, is_cut_short: bool) -> None:
        if so_far := self._left_out:
            is_exact = so_far.is_exact and not is_cut_short
            self._left_out = LeftOut(so_far.epoch, so_far.count + count, is_exact)
            lane.is_ended |= is_cut_short
