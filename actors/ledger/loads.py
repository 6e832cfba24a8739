"""Which worker is loading what, and what happens to a sample that will not load.

Invariant: a slot that is taken and not ready is in exactly one of three places: the queue, one
live worker's hands, or `bad`.
"""

from collections import deque
from collections.abc import Iterator

import attrs

from tenure.actors.ledger.protocol import (
    BadSample,
    Command,
    IllegalMove,
    Load,
    Loaded,
    Substituted,
    WorkerLost,
)
from tenure.job.schedule import TRAINING

_LOADS_IN_HAND = 2  # A worker has its next load at hand when it finishes one.
_LOAD_S = 0.03  # Long enough to make messages cheap, short enough to spread a batch over workers.
_SHORTEST_LOAD_S = 0.003  # Spreading quicker work over more workers would only add messages.
MOST_SUBSTITUTES = 8


@attrs.frozen
class PendingLoad:
    source: str
    first: int
    count: int
    slot: int
    substitute: int = 0
    tries: int = 0
    original: BadSample | None = None
    replaced: tuple[int, ...] = ()
    singly: bool = False

    def part(self, first: int, end: int) -> "PendingLoad":
        slot = self.slot + first - self.first
        return attrs.evolve(self, first=first, count=end - first, slot=slot)


def _failed(pending_load: PendingLoad, failure: BadSample) -> PendingLoad:
    original = pending_load.original if pending_load.substitute else failure
    return attrs.evolve(pending_load, tries=pending_load.tries + 1, original=original)


def next_try(
    pending_load: PendingLoad, failure: BadSample, tries: int, substitute: bool
) -> PendingLoad | None:
    """What to load after one sample has failed: the same again, a substitute, or nothing."""
    pending_load = _failed(pending_load, failure)
    if pending_load.tries < tries:
        return pending_load
    if substitute and failure.lane is None and pending_load.substitute < MOST_SUBSTITUTES:
        replaced = *pending_load.replaced, failure.index
        return attrs.evolve(pending_load, substitute=len(replaced), tries=0, replaced=replaced)
    return None


class Loads:
    def __init__(self, tries: int, substitute: bool, lanes: dict[str, int]) -> None:
        """`lanes` has the count of each streamed evaluation set, whose groups take turns."""
        self.seats = 1
        self._lanes = lanes
        self._seated: dict[int, int] = {}
        self._homes: dict[str, dict[int, int]] = {}
        self.tries = tries
        self._substitute = substitute
        self.queue: deque[PendingLoad] = deque()
        self.in_hand: dict[int, deque[PendingLoad]] = {}
        self.bad: dict[tuple[str, int], PendingLoad] = {}
        self.active: set[int] = set()
        # The active workers with room, by how many loads they hold. Dicts serve as ordered sets.
        self._with_room: list[dict[int, None]] = [{} for _ in range(_LOADS_IN_HAND)]
        self._sample_s: dict[str, float] = {}
        self._is_batched: dict[str, bool] = {}

    def hire(self, worker: int, seat: int) -> None:
        if worker in self.in_hand:
            raise IllegalMove(f"worker {worker} is hired already")
        self.in_hand[worker] = deque()
        self._seated[seat] = worker

    def home(self, source: str, lane: int) -> int | None:
        """The worker that reads a lane, if it is there. Any other would have to catch up first."""
        homes = self._homes.setdefault(source, {})
        number = homes.setdefault(lane, len(homes))
        worker = self._seated.get(number % self.seats) if self.seats else None
        return worker if worker in self.active else None

    def assign_to_lanes(self) -> Iterator[Load]:
        """Takes the groups of streamed sets out of the queue, if their workers are there."""
        for pending_load in [
            pending_load for pending_load in self.queue if pending_load.source in self._lanes
        ]:
            worker = self.home(
                pending_load.source, pending_load.first % self._lanes[pending_load.source]
            )
            if worker is not None:
                self.queue.remove(pending_load)
                yield self.assign(pending_load, worker)

    def next_for_anyone(self) -> PendingLoad | None:
        pending_load = next((each for each in self.queue if each.source not in self._lanes), None)
        if pending_load:
            self.queue.remove(pending_load)
        return pending_load

    def note_speed(self, source: str, sample_s: float) -> None:
        self._sample_s[source] = (sample_s + self._sample_s.get(source, sample_s)) / 2

    def park(self, worker: int, parked: bool) -> None:
        if worker in self.in_hand:
            (self.active.discard if parked else self.active.add)(worker)
            self._file(worker)

    @property
    def has_room(self) -> bool:
        return any(self._with_room)

    def size(self, source: str, total: int) -> int:
        """How many samples to put in one load, when the workers are to share `total`."""
        sample_s = max(self._sample_s.get(source, _LOAD_S), 1e-7)
        fair = total // max(len(self.active), 1)
        worthwhile = min(total // 2, int(_SHORTEST_LOAD_S / sample_s))
        if self._is_batched.get(source):
            return max(1, fair, worthwhile)
        return max(1, min(max(fair, worthwhile), int(_LOAD_S / sample_s)))

    def assign(self, pending_load: PendingLoad, worker: int | None = None) -> Load:
        worker = next(iter(next(filter(None, self._with_room)))) if worker is None else worker
        self.in_hand[worker].append(pending_load)
        self._file(worker)
        what = pending_load.source, pending_load.first, pending_load.count, pending_load.slot
        return Load(
            worker, *what, pending_load.substitute, pending_load.replaced, pending_load.singly
        )

    def on_loaded(self, event: Loaded, commands: list[Command]) -> list[PendingLoad]:
        """Returns the parts that are now ready."""
        pending_loads = self.in_hand.get(event.worker)
        if pending_loads is None:
            return []
        if not pending_loads:
            raise IllegalMove(f"worker {event.worker} had nothing to load")
        pending_load = pending_loads[0]
        ids = [failure.id for failure in event.failures]
        if ids and ids != sorted(
            {n for n in ids if 0 <= n - pending_load.first < pending_load.count}
        ):
            raise IllegalMove(f"worker {event.worker} was not loading samples {ids}")
        pending_loads.popleft()
        self._file(event.worker)
        self.note_speed(pending_load.source, event.took_s / pending_load.count)
        self._is_batched[pending_load.source] = event.is_batched
        if pending_load.original and pending_load.substitute and not ids:
            commands.append(Substituted(pending_load.original, event.last_index))
        return list(self._set_apart(pending_load, event.failures)) if ids else [pending_load]

    def on_lost(self, event: WorkerLost) -> None:
        self.park(event.worker, True)
        pending_loads = list(self.in_hand.pop(event.worker, ()))
        if (
            pending_loads
            and event.blame
            and 0 <= event.blame.id - pending_loads[0].first < pending_loads[0].count
        ):
            blame = attrs.evolve(event.blame, source=pending_loads[0].source)
            pending_loads[:1] = self._set_apart(
                attrs.evolve(pending_loads[0], singly=True), (blame,)
            )
        self.queue.extendleft(reversed(pending_loads))

    def forgive(self) -> None:
        """Gives the samples that failed a fresh set of tries."""
        self.queue.extend(PendingLoad(e.source, e.first, 1, e.slot) for e in self.bad.values())
        self.bad.clear()

    def drop_training(self) -> bool:
        """Forgets all training loads, unless a worker is writing one. Returns whether it did."""
        if any(
            e.source == TRAINING for pending_loads in self.in_hand.values() for e in pending_loads
        ):
            return False
        self.queue = deque(
            pending_load for pending_load in self.queue if pending_load.source != TRAINING
        )
        self.bad = {
            key: pending_load for key, pending_load in self.bad.items() if key[0] != TRAINING
        }
        return True

    def _set_apart(
        self, pending_load: PendingLoad, failures: tuple[BadSample, ...]
    ) -> Iterator[PendingLoad]:
        """Deals with the failed samples, and yields the parts between them."""
        start = pending_load.first
        for failure in failures:
            if start < failure.id:
                yield pending_load.part(start, failure.id)
            start = failure.id + 1
            self._retry(pending_load.part(failure.id, start), failure)
        if start < pending_load.first + pending_load.count:
            yield pending_load.part(start, pending_load.first + pending_load.count)

    def _retry(self, pending_load: PendingLoad, failure: BadSample) -> None:
        if following := next_try(pending_load, failure, self.tries, self._substitute):
            self.queue.appendleft(following)
        else:
            self.bad[pending_load.source, pending_load.first] = _failed(pending_load, failure)

    def _file(self, worker: int) -> None:
        for workers in self._with_room:
            workers.pop(worker, None)
        held = len(self.in_hand[worker])
        if worker in self.active and held < _LOADS_IN_HAND:
            self._with_room[held][worker] = None
