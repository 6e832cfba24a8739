"""A rank's reads, asked for ahead, and the preparation stage that copies them from the slots."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from tenure.actors.consumer.collation import Collation
from tenure.actors.consumer.protocol import RankSpec
from tenure.actors.ledger.protocol import Grant, Read, Released, Withdrew
from tenure.actors.phases import Phase
from tenure.actors.runtime.link import Link
from tenure.data.slots.handle import Unit
from tenure.data.slots.loans import Loans, can_lend
from tenure.job.declaration import Job, sample_tries
from tenure.job.schedule import TRAINING, Position
from tenure.loop.batches import StagedBatch, Stager
from tenure.loop.protocol import RowKey
from tenure.loop.work import Work, group_in, share_in

_READS_AHEAD = 3
_STAGED_AHEAD = 2
_THREADED_FROM_BYTES = 1 << 19  # Handing a smaller unit to a thread costs more than copying it.

Key = tuple[str, int]


class Feed:
    def __init__(
        self,
        job: Job,
        rank_spec: RankSpec,
        ledger: Link,
        stager: Stager,
        collate_seed: Callable[..., int],
    ) -> None:
        assignment = self._assignment = rank_spec.assignment
        self._address = rank_spec.attempt, rank_spec.rank
        self._batches = assignment.schedule.batches
        self._replica = rank_spec.rank // assignment.model_parallel
        self.is_in_lockstep = False
        self._ledger = ledger
        self._job, self._collate_seed = job, collate_seed
        self.collation = Collation(stager, sample_tries(assignment.policy))
        if assignment.lends and rank_spec.ring.columns and can_lend():
            stager.loans = Loans(rank_spec.ring.columns)
        self._sending = threading.Lock()
        self._stager = stager
        self._threaded_from = 0 if assignment.cuda else _THREADED_FROM_BYTES
        self._slot_bytes = rank_spec.ring.slot_bytes
        self._thread = ThreadPoolExecutor(1, "preparation")
        self._asked_step = assignment.position.step
        self._withdrawn = False
        self._epoch = assignment.schedule.read_epoch(assignment.position)
        self._shares: dict[int, Work] = {}
        """By their first ID."""
        self._units: dict[Key, Unit] = {}
        self._waiting: dict[Key, Unit] = {}
        self._staged: dict[Key, Future[StagedBatch]] = {}
        self._groups: deque[Read] = deque()
        self._row_keys: dict[Key, RowKey] = {}

    def advance(self, position: Position) -> None:
        """Asks for the steps that follow `position`."""
        if position.stopping and not self._withdrawn:
            self.forget(self._asked_step)
            self._withdrawn = True
            self._send(Withdrew(*self._address))
        ahead = max(_READS_AHEAD, min(self.collation.width + 1, self._assignment.ahead_steps))
        if self._asked_step >= position.step + ahead:
            return
        # When many steps are loaded ahead they may be very quick, so ask for several at a time.
        extra = max(self._assignment.ahead_steps // 4 - 1, 0)
        last = min(position.step + ahead + extra, self._assignment.schedule.horizon(position))
        steps = range(self._asked_step + 1, last + 1)
        self._asked_step += len(steps)
        shares = map(self._share, steps)
        self._send(*(Read(*self._address, TRAINING, i.start, len(i), self._epoch) for i in shares))

    def work(self, step: int) -> Work | None:
        """The rank's share of the step, once it is granted."""
        return self._shares.get(self._share(step).start)

    def end_epoch(self, step: int) -> None:
        """What a stream has granted beyond this step is of the epoch that has ended."""
        self.forget(self._asked_step)
        self._asked_step, self._epoch = step, self._epoch + 1

    def _share(self, step: int) -> range:
        return self._batches.share(step, self._assignment.replicas, self._replica)

    def forget(self, step: int) -> None:
        """Stops reading the slots of the steps up to this one, which a commit may then free."""
        end = self._batches.end(step)
        for first in [first for first in self._shares if first < end]:
            for unit in self._shares.pop(first).units:
                self._waiting.pop((TRAINING, unit.first), None)
                unused = self._staged.pop((TRAINING, unit.first), None)
                # What a collator makes of slots that have changed under it is never looked at.
                if unused and not unused.cancel() and not self._job._collates_ahead(TRAINING):
                    unused.result()
        self._top_up()

    def settle_loans(self, step: int) -> None:
        """Before this step is finished. The loop usually still refers to its last batch."""
        if self._stager.loans:
            self._stager.loans.settle(self._batches.end(step - 1))

    def expect_groups(self, source: str, groups: dict[RowKey, range]) -> None:
        for key, ids in groups.items():
            self._row_keys[source, ids.start] = key
            self._groups.append(Read(*self._address, source, ids.start, len(ids), key.step))
        ahead = max(_READS_AHEAD, self.collation.width + 1)
        if self.is_in_lockstep:  # We wait for our peers, so no group of ours may stay in the slots.
            ahead = _STAGED_AHEAD + self.collation.width * self._job._collates_ahead(source)
        for _ in range(ahead):
            self._ask_for_group()

    def abandon_groups(self) -> set[int]:
        """Asks for no more groups. Returns the first sample of each that was never asked for."""
        dropped = {read.first for read in self._groups}
        self._groups.clear()
        return dropped

    def on_grant(self, grant: Grant) -> None:
        ring = self._stager.ring
        if grant.source != TRAINING:
            units = [group_in(grant, ring, self._assignment)]
            self._units[grant.source, grant.first] = units[0]
        elif self._withdrawn or (grant.items and grant.items.epoch < self._epoch):
            return
        else:
            self._shares[grant.first] = share_in(
                grant, ring, self._assignment, self._assignment.turns * self.is_in_lockstep
            )
            units = self._shares[grant.first].units
        for unit in units:
            if self._is_for_collators(unit) or self._is_for_the_thread(unit):
                self._waiting[unit.source, unit.first] = unit
        self._top_up()

    def unit(self, source: str, first: int) -> Unit | None:
        """The evaluation group that starts at this sample, once it is granted."""
        return self._units.get((source, first))

    def is_collated(self, work: Work) -> bool:
        """Whether its first microbatch can be had with no wait for a collator."""
        future = self.first_collation(work)
        return future is None or future.done()

    def first_collation(self, work: Work) -> Future[StagedBatch] | None:
        if not (work.units and self._is_for_collators(work.units[0])):
            return None
        return self._staged.get((TRAINING, work.units[0].first))

    def take(
        self, unit: Unit, number: int, wait: Callable[[Future[StagedBatch]], None]
    ) -> StagedBatch:
        """For the pass of this number. `wait` must read the mail, for a collator's successor."""
        key = unit.source, unit.first
        self._waiting.pop(key, None)
        future = self._staged.pop(key, None)
        if self._is_for_collators(unit):
            future = future if future and not number else self._submit(unit, number)
            self._top_up()
            wait(future)
        else:
            self._top_up()
        staged = future.result() if future else self._stage(unit, not number)
        if unit.source != TRAINING:
            del self._units[key]
            self._row_keys.pop(key, None)
            self._ask_for_group()
        return staged

    def _is_for_collators(self, unit: Unit) -> bool:
        return bool(unit.size) and self._job._collates_ahead(unit.source)

    def _is_for_the_thread(self, unit: Unit) -> bool:
        if unit.source and self.is_in_lockstep:
            return True
        is_only_a_view = not (unit.source or self._job.augment or self._stager.is_copying)
        if is_only_a_view and len(unit.runs) == 1:
            return False
        return len(unit.keys) * self._slot_bytes >= self._threaded_from

    def _top_up(self) -> None:
        # Training units may wait through an unannounced evaluation, and must not hold it up.
        while self._waiting:
            key = next((key for key in self._waiting if key[0]), next(iter(self._waiting)))
            is_collated = self._is_for_collators(self._waiting[key])
            most = _STAGED_AHEAD + self.collation.width * is_collated
            if sum(bool(other[0]) == bool(key[0]) for other in self._staged) >= most:
                return
            unit = self._waiting.pop(key)
            staging = self._submit(unit, 0) if is_collated else None
            self._staged[key] = staging or self._thread.submit(self._stage, unit, True)

    def _submit(self, unit: Unit, number: int) -> Future[StagedBatch]:
        if unit.source == TRAINING:
            seed = self._collate_seed("microbatch", unit.first, number)
            return self.collation.submit(unit, seed, None)
        seed = self._collate_seed("group", *self._row_keys[unit.source, unit.first])
        return self.collation.submit(unit, seed, self._release)

    def _stage(self, unit: Unit, may_lend: bool) -> StagedBatch:
        if unit.source == TRAINING:
            return self._stager.stage(unit, may_lend=may_lend)
        staged = self._stager.stage(unit, self._release)
        if staged.error and staged.phase == Phase.LOADING:  # `evaluate` may catch it and go on.
            self._release(unit)
        return staged

    def _release(self, unit: Unit) -> None:
        self._send(Released(*self._address, unit.source, unit.first, len(unit.keys)))

    def _ask_for_group(self) -> None:
        if self._groups:
            self._send(self._groups.popleft())

    def _send(self, *messages: object) -> None:
        # Only a few reads are ever outstanding, so the pipe cannot fill.
        with self._sending:
            for message in messages:
                self._ledger.queue(message)
            self._ledger.channel.flush()
