"""The ledger's account of which worker is loading what, and of the samples that will not load.

A sample that fails is tried again by itself. When its tries are used up it gets a substitute, if
the policy allows that, and is otherwise given up.

Invariant: a slot that is taken and not ready is in exactly one of three places: the queue, one live
worker's hands, or `bad`. A worker cannot be called off, so a load that is no longer wanted is
*abandoned*: it stays in that worker's hands, and keeps its slots until the worker is done or dead.
"""

from collections import defaultdict, deque
from collections.abc import Iterator

import attrs

from tenure.actors.ledger.protocol import (
    BadSample,
    Command,
    LedgerError,
    Load,
    Loaded,
    Substituted,
    WorkerLost,
)
from tenure.actors.ledger.revisions import Revisions
from tenure.job.schedule import TRAINING

_LOADS_IN_HAND = 2  # A worker has its next load at hand when it finishes one.
_LOAD_S = 0.03  # Long enough to make messages cheap, short enough to spread a batch over workers.
_SHORTEST_LOAD_S = 0.003  # Spreading quicker work over more workers would only add messages.
_LONG_LOAD = 64
MOST_SUBSTITUTES = 8


@attrs.frozen
class PendingLoad:
    """Consecutive samples that have slots, and are not loaded yet.

    It has the fields of the `Load` that a worker is sent for it, and the history of its failures.
    """

    source: str
    first: int
    count: int
    slot: int
    substitute: int = 0
    tries: int = 0
    """How often the sample, or its present substitute, has failed."""
    original: BadSample | None = None
    """The last failure of the sample itself, which is the one that the user is told of."""
    replaced: tuple[int, ...] = ()
    singly: bool = False
    is_abandoned: bool = False
    losses: int = 0
    """How many workers have ended while it was the oldest load in their hands."""

    def has(self, sample: int) -> bool:
        return self.first <= sample < self.first + self.count

    def part(self, first: int, end: int) -> "PendingLoad":
        """Returns the load of only the samples from `first` up to `end`."""
        slot = self.slot + first - self.first
        return attrs.evolve(self, first=first, count=end - first, slot=slot)


def _failed(load: PendingLoad, failure: BadSample) -> PendingLoad:
    original = load.original if load.substitute else failure
    return attrs.evolve(load, tries=load.tries + 1, original=original)


def next_try(
    load: PendingLoad, failure: BadSample, tries: int, substitute: bool
) -> PendingLoad | None:
    """Returns what to load after a sample has failed: the same again, a substitute, or None."""
    load = _failed(load, failure)
    if load.tries < tries:
        return load
    if substitute and failure.lane is None and load.substitute < MOST_SUBSTITUTES:
        replaced = *load.replaced, failure.index
        return attrs.evolve(load, substitute=len(replaced), tries=0, replaced=replaced)
    return None


class Loads:
    """Deals loads out to the workers, and takes back those that fail or whose worker dies."""

    def __init__(
        self, tries: int, substitute: bool, lanes: dict[str, int], revisions: Revisions
    ) -> None:
        """`lanes` has the number of lanes of each evaluation set that is a stream."""
        self.pool_size = 1
        self.revisions = revisions
        self._lanes = lanes
        self._by_index: dict[int, int] = {}  # The newest worker at each index of the pool.
        # For each source, its lanes on this host, numbered in the order in which they were met.
        self._lane_numbers: dict[str, dict[int, int]] = {}
        self.tries = tries
        self._substitute = substitute
        self.queue: deque[PendingLoad] = deque()
        """The loads that wait for a worker."""
        self.in_hand: dict[int, deque[PendingLoad]] = {}
        """The loads that each live worker has been sent and has not answered, oldest first."""
        self.bad: dict[tuple[str, int], PendingLoad] = {}
        """The samples that have been given up, by source and ID. They keep their slots."""
        self.active: set[int] = set()
        """The workers that are not parked."""
        # The active workers that can take a load, by how many they hold. Each dict is a queue.
        self._with_capacity: list[dict[int, None]] = [{} for _ in range(_LOADS_IN_HAND)]
        self._sample_s: dict[str, float] = {}
        self._in_bulk: dict[str, bool] = {}
        # For each source, the workers whose last load of it was one sample at a time.
        self._one_by_one: defaultdict[str, set[int]] = defaultdict(set)

    def add_worker(self, worker: int, index: int) -> None:
        if worker in self.in_hand:
            raise LedgerError(f"worker {worker} has been added already")
        self.in_hand[worker] = deque()
        self._by_index[index] = worker

    def worker_for(self, source: str, lane: int) -> int | None:
        """Returns the worker that reads a lane, or None if that one is parked or not running.

        The lane then waits for it, since any other worker would have to catch up first.
        """
        numbers = self._lane_numbers.setdefault(source, {})
        number = numbers.setdefault(lane, len(numbers))
        worker = self._by_index.get(number % self.pool_size) if self.pool_size else None
        return worker if worker in self.active else None

    def assign_to_lanes(self) -> Iterator[Load]:
        """Hands each queued group of a streamed evaluation set to the worker of its lane."""
        for load in [load for load in self.queue if load.source in self._lanes]:
            worker = self.worker_for(load.source, load.first % self._lanes[load.source])
            if worker is not None:
                self.queue.remove(load)
                yield self.assign(load, worker)

    def next_for_anyone(self) -> PendingLoad | None:
        """Takes the oldest load that any worker can do out of the queue."""
        load = next((each for each in self.queue if each.source not in self._lanes), None)
        if load:
            self.queue.remove(load)
        return load

    def note_speed(self, source: str, sample_s: float) -> None:
        """Updates the running estimate of how long one sample of a source takes."""
        self._sample_s[source] = (sample_s + self._sample_s.get(source, sample_s)) / 2

    def park(self, worker: int, parked: bool) -> None:
        if worker not in self.in_hand:
            return
        if parked:
            self.active.discard(worker)
        else:
            self.active.add(worker)
        self._update_capacity(worker)

    @property
    def has_capacity(self) -> bool:
        """Whether some active worker can take another load."""
        return any(self._with_capacity)

    @property
    def has_idle_worker(self) -> bool:
        """Whether some active worker has no load at all."""
        return bool(self._with_capacity[0])

    def size(self, source: str, total: int) -> int:
        """Returns how many samples to put in one load, when the workers are to share `total`."""
        sample_s = max(self._sample_s.get(source, _LOAD_S), 1e-7)
        fair = total // max(len(self.active), 1)
        worthwhile = min(total // 2, int(_SHORTEST_LOAD_S / sample_s))
        if self._in_bulk.get(source) and self._one_by_one[source].isdisjoint(self.active):
            return max(1, fair, worthwhile)
        return max(1, min(max(fair, worthwhile), int(_LOAD_S / sample_s)))

    def assign(self, load: PendingLoad, worker: int | None = None) -> Load:
        """Hands a load to this worker, or to the least busy one. Returns the message for it."""
        if worker is None:
            least_busy = next(filter(None, self._with_capacity))
            worker = next(iter(least_busy))
        self.in_hand[worker].append(load)
        self._update_capacity(worker)
        return Load(
            worker,
            load.source,
            load.first,
            load.count,
            load.slot,
            load.substitute,
            load.replaced,
            load.singly,
            self.revisions.of(load.source),
            # A load that ends every worker which tries it on threads must get a plain turn.
            self._in_bulk.get(load.source, False) and load.losses <= self.pool_size,
        )

    def on_loaded(self, event: Loaded, commands: list[Command]) -> list[PendingLoad]:
        """Ends a worker's oldest load, and returns its ready parts, or all of it if abandoned."""
        held = self.in_hand.get(event.worker)
        if held is None:
            return []
        if not held:
            raise LedgerError(f"worker {event.worker} had nothing to load")
        load = held[0]
        ids = [failure.id for failure in event.failures]
        if ids and ids != sorted({n for n in ids if load.has(n)}):
            raise LedgerError(f"worker {event.worker} was not loading samples {ids}")
        held.popleft()
        self._update_capacity(event.worker)
        self.note_speed(load.source, event.took_s / load.count)
        self._in_bulk[load.source] = event.in_bulk
        if event.in_bulk:
            self._one_by_one[load.source].discard(event.worker)
        else:
            self._one_by_one[load.source].add(event.worker)
        if load.is_abandoned:
            return [load]
        if load.original and load.substitute and not ids:
            commands.append(Substituted(load.original, event.last_index))
        return list(self._set_apart(load, event.failures)) if ids else [load]

    def on_lost(self, event: WorkerLost) -> list[PendingLoad]:
        """Puts a dead worker's loads at the front of the queue, and fails the sample to blame.

        Returns those that were abandoned, which nobody is to do again.
        """
        self.park(event.worker, True)
        held = list(self.in_hand.pop(event.worker, ()))
        for workers in self._one_by_one.values():
            workers.discard(event.worker)
        held[:1] = [attrs.evolve(load, losses=load.losses + 1) for load in held[:1]]
        if held and event.blame and held[0].has(event.blame.id) and not held[0].is_abandoned:
            blame = attrs.evolve(event.blame, source=held[0].source)
            # Going through a long load one by one is slow, and one loss may be no sample's fault.
            singly = held[0].singly or held[0].count <= _LONG_LOAD or held[0].losses > 1
            held[:1] = self._set_apart(attrs.evolve(held[0], singly=singly), (blame,))
        self.queue.extendleft(load for load in reversed(held) if not load.is_abandoned)
        return [load for load in held if load.is_abandoned]

    def reset_tries(self) -> None:
        """Queues the samples that were given up again, each with a fresh set of tries."""
        for load in self.bad.values():
            self.queue.append(PendingLoad(load.source, load.first, 1, load.slot))
        self.bad.clear()

    def abandon_training(self) -> list[PendingLoad]:
        """Forgets the training loads that wait. Abandons those under way, and returns them."""
        self.queue = deque(load for load in self.queue if load.source != TRAINING)
        self.bad = {key: load for key, load in self.bad.items() if key[0] != TRAINING}
        abandoned = []
        for held in self.in_hand.values():
            for at, load in enumerate(list(held)):
                if load.source == TRAINING and not load.is_abandoned:
                    held[at] = attrs.evolve(load, is_abandoned=True)
                    abandoned.append(load)
        return abandoned

    def _set_apart(
        self, load: PendingLoad, failures: tuple[BadSample, ...]
    ) -> Iterator[PendingLoad]:
        """Retries or gives up each failed sample of a load, and yields the parts between them."""
        start = load.first
        for failure in failures:
            if start < failure.id:
                yield load.part(start, failure.id)
            start = failure.id + 1
            self._retry(load.part(failure.id, start), failure)
        if start < load.first + load.count:
            yield load.part(start, load.first + load.count)

    def _retry(self, load: PendingLoad, failure: BadSample) -> None:
        if following := next_try(load, failure, self.tries, self._substitute):
            self.queue.appendleft(following)
        else:
            self.bad[load.source, load.first] = _failed(load, failure)

    def _update_capacity(self, worker: int) -> None:
        for workers in self._with_capacity:
            workers.pop(worker, None)
        held = len(self.in_hand[worker])
        if worker in self.active and held < _LOADS_IN_HAND:
            self._with_capacity[held][worker] = None
