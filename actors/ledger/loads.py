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
class Errand:
    source: str
    first: int
    count: int
    slot: int
    substitute: int = 0
    attempts: int = 0
    original: BadSample | None = None
    replaced: tuple[int, ...] = ()
    singly: bool = False

    def part(self, first: int, end: int) -> "Errand":
        slot = self.slot + first - self.first
        return attrs.evolve(self, first=first, count=end - first, slot=slot)


def _failed(errand: Errand, failure: BadSample) -> Errand:
    original = errand.original if errand.substitute else failure
    return attrs.evolve(errand, attempts=errand.attempts + 1, original=original)


def next_attempt(
    errand: Errand, failure: BadSample, attempts: int, substitute: bool
) -> Errand | None:
    """What to load after one sample has failed: the same again, a substitute, or nothing."""
    errand = _failed(errand, failure)
    if errand.attempts < attempts:
        return errand
    if substitute and failure.lane is None and errand.substitute < MOST_SUBSTITUTES:
        replaced = *errand.replaced, failure.index
        return attrs.evolve(errand, substitute=len(replaced), attempts=0, replaced=replaced)
    return None


class Loads:
    def __init__(self, attempts: int, substitute: bool, lanes: dict[str, int]) -> None:
        """`lanes` has the count of each streamed evaluation set, whose groups take turns."""
        self.seats = 1
        self._lanes = lanes
        self._seated: dict[int, int] = {}
        self._homes: dict[str, dict[int, int]] = {}
        self.attempts = attempts
        self._substitute = substitute
        self.queue: deque[Errand] = deque()
        self.in_hand: dict[int, deque[Errand]] = {}
        self.bad: dict[tuple[str, int], Errand] = {}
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
        for errand in [errand for errand in self.queue if errand.source in self._lanes]:
            worker = self.home(errand.source, errand.first % self._lanes[errand.source])
            if worker is not None:
                self.queue.remove(errand)
                yield self.assign(errand, worker)

    def next_for_anyone(self) -> Errand | None:
        errand = next((each for each in self.queue if each.source not in self._lanes), None)
        if errand:
            self.queue.remove(errand)
        return errand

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

    def assign(self, errand: Errand, worker: int | None = None) -> Load:
        worker = next(iter(next(filter(None, self._with_room)))) if worker is None else worker
        self.in_hand[worker].append(errand)
        self._file(worker)
        what = errand.source, errand.first, errand.count, errand.slot
        return Load(worker, *what, errand.substitute, errand.replaced, errand.singly)

    def on_loaded(self, event: Loaded, commands: list[Command]) -> list[Errand]:
        """Returns the parts that are now ready."""
        errands = self.in_hand.get(event.worker)
        if errands is None:
            return []
        if not errands:
            raise IllegalMove(f"worker {event.worker} had nothing to load")
        errand = errands[0]
        ids = [failure.id for failure in event.failures]
        if ids and ids != sorted({n for n in ids if 0 <= n - errand.first < errand.count}):
            raise IllegalMove(f"worker {event.worker} was not loading samples {ids}")
        errands.popleft()
        self._file(event.worker)
        self.note_speed(errand.source, event.took_s / errand.count)
        self._is_batched[errand.source] = event.is_batched
        if errand.original and errand.substitute and not ids:
            commands.append(Substituted(errand.original, event.last_index))
        return list(self._set_apart(errand, event.failures)) if ids else [errand]

    def on_lost(self, event: WorkerLost) -> None:
        self.park(event.worker, True)
        errands = list(self.in_hand.pop(event.worker, ()))
        if errands and event.blame and 0 <= event.blame.id - errands[0].first < errands[0].count:
            blame = attrs.evolve(event.blame, source=errands[0].source)
            errands[:1] = self._set_apart(attrs.evolve(errands[0], singly=True), (blame,))
        self.queue.extendleft(reversed(errands))

    def forgive(self) -> None:
        """Gives the samples that failed a fresh set of attempts."""
        self.queue.extend(Errand(e.source, e.first, 1, e.slot) for e in self.bad.values())
        self.bad.clear()

    def drop_training(self) -> bool:
        """Forgets all training loads, unless a worker is writing one. Returns whether it did."""
        if any(e.source == TRAINING for errands in self.in_hand.values() for e in errands):
            return False
        self.queue = deque(errand for errand in self.queue if errand.source != TRAINING)
        self.bad = {key: errand for key, errand in self.bad.items() if key[0] != TRAINING}
        return True

    def _set_apart(self, errand: Errand, failures: tuple[BadSample, ...]) -> Iterator[Errand]:
        """Deals with the failed samples, and yields the parts between them."""
        start = errand.first
        for failure in failures:
            if start < failure.id:
                yield errand.part(start, failure.id)
            start = failure.id + 1
            self._retry(errand.part(failure.id, start), failure)
        if start < errand.first + errand.count:
            yield errand.part(start, errand.first + errand.count)

    def _retry(self, errand: Errand, failure: BadSample) -> None:
        if following := next_attempt(errand, failure, self.attempts, self._substitute):
            self.queue.appendleft(following)
        else:
            self.bad[errand.source, errand.first] = _failed(errand, failure)

    def _file(self, worker: int) -> None:
        for workers in self._with_room:
            workers.pop(worker, None)
        held = len(self.in_hand[worker])
        if worker in self.active and held < _LOADS_IN_HAND:
            self._with_room[held][worker] = None
