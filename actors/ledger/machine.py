"""The ledger as a pure state machine: an event in, commands out, no I/O and no clock.

The training samples form one sequence, on which the ledger keeps four points:

            mark           frontier           placement.end      limit
    -- freed -|-- retained --|-- leased, ready --|-- not loaded --|-- not to be loaded yet
                                 or loading

The *mark* is the first sample that no snapshot covers, and the *frontier* is the first that is not
committed. The samples between them stay in their slots, since a restart would train on them again.
If snapshots cost too much, the mark moves on without one, and a restart loads those samples again.
The *limit* keeps the workers from loading past the next evaluation, which needs free slots.

Invariants:
- `mark <= frontier`, and the training samples from the mark up to `placement.end` have slots.
- The frontier moves on by one batch per commit, and back only to a snapshot.
- A training slot is freed only when the mark passes it. But samples that were loaded ahead give way
  to another revision of the data, and to an evaluation that nobody foresaw and that finds no slots.
- A read is granted only when all of it is ready. A reader's training reads are granted in order.
- Where evaluations come unannounced, training never takes the last `reserve` slots.
- An illegal event raises and changes nothing. A stale one is ignored.
"""

from collections import deque

import attrs

from tenure.actors.ledger.evaluation import EvaluationTable
from tenure.actors.ledger.lanes import LaneRules, Lanes
from tenure.actors.ledger.loads import Loads, PendingLoad
from tenure.actors.ledger.protocol import (
    Advanced,
    Command,
    Committed,
    Covered,
    DataChanged,
    Event,
    FrontierReset,
    Grant,
    LedgerError,
    Loaded,
    Parked,
    PoolResized,
    Read,
    Released,
    Revised,
    Stuck,
    Withdrew,
    WorkerAdded,
    WorkerLost,
)
from tenure.actors.ledger.revisions import Revisions
from tenure.actors.ledger.slots import Placement, Slots
from tenure.job.schedule import TRAINING, StepIds


@attrs.frozen
class Rules:
    """The settings of a ledger, which stay the same for its whole life."""

    ids_per_step: int
    """How many sample IDs of each step this host loads. Each takes one slot."""
    slots: int
    ahead: int
    """How many samples to keep loaded beyond the frontier. The other slots are for retention."""
    first_step: int = 0
    """The step after which the ledger begins."""
    set_sizes: dict[str, int] = attrs.Factory(dict)
    """How many IDs a rank may ask for in each evaluation set."""
    tries: int = 4
    """How often a sample is loaded before it is given up."""
    substitute: bool = False
    """Whether a sample that is given up gets a substitute."""
    reserve: int = 0
    """How many slots training must leave free for an evaluation."""
    lends: bool = False
    """Whether a rank may still look at a step's slots until it has finished the next step."""
    stream: LaneRules | None = None
    """How to read the training data, if it is a stream."""
    set_lanes: dict[str, int] = attrs.Factory(dict)
    """The number of lanes of each evaluation set that is a stream."""
    awaits_revision: bool = False
    """Whether earlier steps may have changed the data, so that a rank must name the revision."""


@attrs.define
class Claim:
    """A rank's read of the training samples from `first` up to `end`. Once granted, a lease."""

    reader: int
    first: int
    end: int
    epoch: int = 0
    since_s: float = 0.0


class Ledger:
    """Decides what is loaded into which slot, who may read it, and when the slot is free again."""

    def __init__(self, rules: Rules) -> None:
        if rules.slots < rules.ids_per_step:
            raise LedgerError(f"{rules.slots} slots cannot hold a batch of {rules.ids_per_step}")
        self.rules = rules
        self.attempt = 0
        self.batches = StepIds(rules.ids_per_step)
        self.step = rules.first_step
        """The last step that has been committed."""
        self.mark = self.frontier = self.limit = self.batches.end(self.step)
        self.saved = self.mark
        """The end of the samples that the last snapshot covers. The mark may be beyond it."""
        self.end = self.frontier
        """The end of the run's samples. Each attempt sets it."""
        self.slots = Slots(rules.slots)
        self.revisions = Revisions(self.step, is_known=not rules.awaits_revision)
        self.loads = Loads(rules.tries, rules.substitute, rules.set_lanes, self.revisions)
        self.placement: Placement | Lanes = Placement(self.slots, self.frontier, rules.ids_per_step)
        """Says which slots the training samples have."""
        self.lanes: Lanes | None = None
        """The placement again, if the training data is a stream."""
        if rules.stream:
            if min(rules.ahead, rules.slots - rules.reserve) < 2 * rules.ids_per_step:
                raise LedgerError("a stream needs slots to load two batches ahead")
            lanes = Lanes(rules.stream, rules.ids_per_step, self.step, self.slots, self.loads)
            self.placement = self.lanes = lanes
        self.evaluation = EvaluationTable(self.slots, self.loads)
        self.reads: dict[int, deque[Claim]] = {}
        """The training reads that wait for their samples, by rank."""
        self.leases: list[Claim] = []
        self._wanted = 0  # The end of the furthest read.
        self._told_stuck = self._stopped = False
        self._epoch = rules.stream.cursor.epoch if rules.stream else 0

    def handle(self, event: Event, now_s: float = 0.0) -> list[Command]:
        """Applies an event, and returns the commands that follow. `now_s` only dates leases."""
        commands: list[Command] = []
        match event:
            case Loaded():
                for load in self.loads.on_loaded(event, commands):
                    self._on_loaded(load)
            case Advanced(worker) if self.lanes and worker in self.loads.in_hand:
                self.lanes.on_advanced(event)
            case Read() | Committed() | Covered() | Released() | Withdrew() | Revised():
                if event.attempt != self.attempt:
                    return []
                self._on_attempt_event(event)
            case FrontierReset():
                if event.attempt <= self.attempt:
                    return []
                self._on_frontier_reset(event)
            case WorkerAdded(worker, index):
                self.loads.add_worker(worker, index)
            case PoolResized(pool_size):
                self.loads.pool_size = pool_size
            case Parked(worker, parked):
                self.loads.park(worker, parked)
            case WorkerLost():
                for load in self.loads.on_lost(event):
                    self.slots.give_back(load.slot, load.count)
                if self.lanes:
                    self.lanes.on_lost(event)
        self._make_progress(commands, now_s)
        return commands

    def _on_loaded(self, load: PendingLoad) -> None:
        if load.is_abandoned:
            self.slots.give_back(load.slot, load.count)
            return
        self.slots.fill(load.slot, load.count)
        if load.source != TRAINING:
            self.evaluation.on_ready(load)

    def _on_attempt_event(
        self, event: Read | Committed | Covered | Released | Withdrew | Revised
    ) -> None:
        match event:
            case Read():
                self._on_read(event)
            case Committed():
                self._on_committed(event)
            case Covered():
                self._on_covered(event)
            case Released():
                self.evaluation.on_released(event)
            case Withdrew():
                self._withdraw(event.reader)
            case Revised():
                if event.step < self.step:
                    raise LedgerError(
                        f"the data cannot change before step {self.step}, which is committed"
                    )
                self._withdraw(event.reader)
                self.revisions.on_revised(event)

    def _withdraw(self, reader: int) -> None:
        self.reads.pop(reader, None)
        self.leases = [lease for lease in self.leases if lease.reader != reader]

    def _on_read(self, read: Read) -> None:
        """Checks a read and queues it. A read for a new epoch cancels the rank's older ones."""
        end = read.first + read.count
        if read.source == TRAINING:
            if self.lanes and read.phase < self._epoch:
                return  # It was asked before the epoch's end was known, and will be asked again.
            allowed = range(self.frontier, self.end)
        elif self.batches.end(read.phase) < self.frontier:
            raise LedgerError(f"the evaluation after step {read.phase} is over")
        else:
            allowed = range(self.rules.set_sizes.get(read.source, 0))
        if not allowed.start <= read.first < end <= allowed.stop or read.count > self.slots.total:
            raise LedgerError(
                f"rank {read.reader} asked for {read.source or 'training'} samples "
                f"{range(read.first, end)}; it may read up to {self.slots.total} of {allowed}"
            )
        if read.source == TRAINING:
            claim = Claim(read.reader, read.first, end, read.phase)
            reads = self.reads.setdefault(read.reader, deque())
            while reads and reads[0].epoch < claim.epoch:
                reads.popleft()
            reads.append(claim)
            self._wanted = max(self._wanted, end)
        else:
            self.evaluation.queued.append(read)

    def _on_committed(self, event: Committed) -> None:
        """Moves the frontier on by one step, and ends the claims that lie before it."""
        frontier = self.batches.end(self.step + 1)
        if self.batches.end(event.step) != frontier or self._stopped or frontier > self.end:
            raise LedgerError(f"step {event.step} is not the next; the frontier is {self.frontier}")
        if not self._is_ready(self.frontier, frontier):
            raise LedgerError(f"step {event.step} cannot have run: its samples are not loaded")
        self.step, self.frontier = event.step, frontier
        # What was loaded before an evaluation may be trained before the next snapshot is heard of.
        self.limit = max(self.limit, frontier)
        if event.last:
            self.limit, self._stopped = frontier, True
        self.leases = [lease for lease in self.leases if lease.end > frontier]
        for reader, reads in self.reads.items():
            self.reads[reader] = deque(read for read in reads if read.end > frontier)
        for claims in (self.leases, *self.reads.values()):
            for claim in claims:
                claim.first = max(claim.first, frontier)
        self.evaluation.finished.clear()

    def _on_covered(self, event: Covered) -> None:
        end = self.batches.end(event.step)
        if not self.saved <= end <= self.frontier or event.limit_step < event.step:
            raise LedgerError(
                f"no snapshot can be at step {event.step}: the frontier is {self.frontier}"
            )
        self.mark = max(self.mark, end)
        lent = self.rules.ids_per_step if self.rules.lends else 0
        self.placement.free_before(self.mark - lent)
        if event.is_saved:
            self._note_snapshot(event)

    def _note_snapshot(self, event: Covered | FrontierReset) -> None:
        """Sets the new limit, and turns a stream to the epoch that follows the snapshot."""
        self.saved = self.batches.end(event.step)
        if self.lanes:
            self.lanes.forget_before(self.saved)
        if self.lanes and event.epoch > self._epoch:
            self._epoch = event.epoch
            self.lanes.turn_to(event.epoch)
            self.leases.clear()
            for reader, reads in self.reads.items():
                self.reads[reader] = deque(read for read in reads if read.epoch == event.epoch)
        if not self._stopped:  # A snapshot from before the stop may be acknowledged after it.
            self.limit = max(self.batches.end(event.limit_step), self.frontier)

    def _on_frontier_reset(self, event: FrontierReset) -> None:
        # The news of the last commits and their snapshot may have died with the coordinator.
        mark = self.batches.end(event.step)
        is_loaded = mark <= self.mark or self._is_ready(self.mark, mark)
        if mark < self.saved or not is_loaded or event.limit_step < event.step:
            raise LedgerError(f"no snapshot can be at step {event.step}: the mark is {self.mark}")
        self.attempt, self._stopped = event.attempt, False
        if mark != self.frontier:
            self.evaluation.finished.clear()
        self.step, self.frontier, self._wanted = event.step, mark, mark
        self.end = self.batches.end(event.end_step)
        if mark < self.mark:  # Their slots were let go.
            self._give_up_from(mark)
        self.mark = mark
        self.placement.free_before(mark)  # No rank is left that could have borrowed any.
        self._note_snapshot(event)
        self.revisions.on_reset(event.step)
        self.reads.clear()
        self.leases.clear()
        self.evaluation.revoke()
        self.evaluation.drop_unwanted_failures()
        self.loads.reset_tries()
        if self.lanes:
            self.lanes.reset_tries()
        self._told_stuck = False

    def _give_up_from(self, first: int) -> None:
        """Gives up the training samples from `first` on, so that they are loaded again."""
        self.placement.restart_at(first)
        for load in self.loads.abandon_training():
            self.slots.take_again(load.slot, load.count)

    def _revise(self, commands: list[Command]) -> None:
        """Goes over to the revision that the ranks want, if the time has come."""
        if self.lanes:  # This only counts the last epoch's unused items, under its own revision.
            commands.extend(self.lanes.advance(self.frontier, 0, self.rules.reserve))
        if wanted := self.revisions.wanted():
            first = self.batches.end(wanted.step)
            if not self.lanes or (self.saved == first and not self.lanes.is_turning):
                self._give_up_from(first)
                self.revisions.adopt(wanted)
                if wanted.revision.key:
                    commands.append(DataChanged(wanted.step))

    def _is_ready(self, first: int, end: int) -> bool:
        return self.placement.is_ready(first, end)

    def _make_progress(self, commands: list[Command], now_s: float) -> None:
        """Does all that the last event has made possible: grants first, and then new loads."""
        revisions = self.revisions
        if not revisions.is_settled:
            self._revise(commands)
        if self.loads.bad:
            self.evaluation.drop_unwanted_failures()
        if self.evaluation.queued:
            self._place_evaluation()
        if self.evaluation.placed:
            commands.extend(self.evaluation.grants(now_s))
        if self.lanes:
            if self._stopped:
                commands.extend(self.lanes.conclude(self.frontier))
            ahead = self.rules.ahead if revisions.is_settled and not self._stopped else 0
            commands.extend(self.lanes.advance(self.frontier, ahead, self.rules.reserve))
        for reader, reads in self.reads.items():
            if not (revisions.is_settled or revisions.suits(reader)):
                continue
            while reads and self._is_ready(reads[0].first, reads[0].end):
                if self.lanes and self.lanes.epoch_at(reads[0].first) != reads[0].epoch:
                    break
                commands.append(self._grant(reads.popleft(), now_s))
        if self.rules.set_lanes:
            commands.extend(self.loads.assign_to_lanes())
        while self.loads.has_capacity:
            queued = self.loads.next_for_anyone() if self.loads.queue else None
            load = queued or self._admit()
            if load is None:
                break
            commands.append(self.loads.assign(load))
        if (self.loads.bad or self.lanes) and not self._told_stuck:
            self._report_stuck(commands)

    def _grant(self, lease: Claim, now_s: float) -> Grant:
        lease.since_s, count = now_s, lease.end - lease.first
        self.leases.append(lease)
        if isinstance(self.placement, Lanes):
            runs, items = self.placement.grant(lease.first, count)
        else:
            runs, items = self.placement.runs(lease.first, count), None
        key = self.revisions.training.key
        return Grant(lease.reader, TRAINING, lease.first, count, runs, items, key)

    def _place_evaluation(self) -> None:
        """Serves an evaluation once the step before it is committed and covered."""
        table = self.evaluation
        while table.queued:
            if not self.saved == self.frontier == self.batches.end(table.queued[0].phase):
                return
            if table.place_next():
                continue
            if table.cells or self.leases or isinstance(self.placement, Lanes):
                return
            # Nothing else will free a slot, so the training samples that were loaded ahead must.
            if self.placement.end == self.mark:
                return
            self._give_up_from(self.mark)

    def _admit(self) -> PendingLoad | None:
        """Gives slots to the next training samples, if it is time to load them."""
        if isinstance(self.placement, Lanes) or not self.revisions.is_settled:
            return None
        ahead = max(self.rules.ahead, 2 * len(self.loads.active))
        admitted = self.placement.end
        loadable = min(max(self.frontier + ahead, self._wanted), self.limit) - admitted
        free = self.slots.free - self.rules.reserve
        if loadable <= 0 or free <= 0 or self.evaluation.queued:
            return None
        needs_pages = self.rules.lends and self.placement.is_at_unused_slots
        if needs_pages and not self.loads.has_idle_worker:
            return None  # New pages are slow, and used slots may be free before a worker is.
        size = self.loads.size(TRAINING, ahead // 2)
        needed = max(self._wanted, self.batches.end(self.step + 1))
        if loadable < size and admitted >= needed and admitted + loadable < self.limit:
            return None  # Commits will allow a whole load before anyone needs these.
        first, count, slot = self.placement.extend(min(loadable, size, free))
        return PendingLoad(TRAINING, first, count, slot)

    def _report_stuck(self, commands: list[Command]) -> None:
        """Reports a sample that has been given up, but only once the run needs it.

        A run that stops or changes its data before then is not failed by it.
        """
        limit = self.limit if self.revisions.is_settled else self.frontier
        next_batch = range(self.frontier, min(self.batches.end(self.step + 1), limit))
        is_reached = next_batch and self.placement.end == self.frontier
        if self.lanes and is_reached and (item := self.lanes.obstacle()):
            self._told_stuck = True
            commands.append(Stuck(self.attempt, item, self.loads.tries))
            return
        for (source, sample), load in sorted(self.loads.bad.items()):
            if load.original and (source != TRAINING or sample in next_batch):
                self._told_stuck = True
                commands.append(Stuck(self.attempt, load.original, self.loads.tries))
                return
