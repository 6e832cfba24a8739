"""A rank's reads, asked for ahead, and the preparation stage that copies them from the slots."""

import threading
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from ..ledger.protocol import Grant, Read, Released, Withdrew
from ..loop.batches import Staged, Stager
from ..loop.work import Unit, Work, group_in, share_in
from ..phases import Phase
from ..runtime.link import Link
from ..schedule import TRAINING, Position
from .protocol import Appointment

_READS_AHEAD = 3
_STAGED_AHEAD = 2
_THREADED_FROM_BYTES = 1 << 19  # Handing a smaller unit to a thread costs more than copying it.

Key = tuple[str, int]


class Feed:
    def __init__(self, appointment: Appointment, ledger: Link, stager: Stager) -> None:
        assignment = self._assignment = appointment.assignment
        self._address = appointment.term, appointment.rank
        self._batches, self._rank = assignment.schedule.batches, appointment.rank
        self._ledger = ledger
        self._sending = threading.Lock()
        self._stager = stager
        self._threaded_from = 0 if assignment.cuda else _THREADED_FROM_BYTES
        self._slot_bytes = appointment.ring.slot_bytes
        self._thread = ThreadPoolExecutor(1, "preparation")
        self._asked_step = assignment.position.step
        self._withdrawn = False
        self._epoch = assignment.position.cursor.epoch * assignment.is_streamed
        self._shares: dict[int, Work] = {}
        """By their first ID."""
        self._units: dict[Key, Unit] = {}
        self._waiting: dict[Key, Unit] = {}
        self._staged: dict[Key, Future[Staged]] = {}
        self._groups: deque[Read] = deque()

    def advance(self, position: Position) -> None:
        """Asks for the steps that follow `position`."""
        if position.stopping and not self._withdrawn:
            self.forget(self._asked_step)
            self._withdrawn = True
            self._send(Withdrew(*self._address))
        if self._asked_step >= position.step + _READS_AHEAD:
            return
        # When many steps are loaded ahead they may be very quick, so ask for several at a time.
        extra = max(self._assignment.ahead_steps // 4 - 1, 0)
        last = min(
            position.step + _READS_AHEAD + extra, self._assignment.schedule.horizon(position)
        )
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
        return self._batches.share(step, self._assignment.ranks, self._rank)

    def forget(self, step: int) -> None:
        """Stops reading the slots of the steps up to this one, which a commit may then free."""
        end = self._batches.end(step)
        for first in [first for first in self._shares if first < end]:
            for unit in self._shares.pop(first).units:
                self._waiting.pop((TRAINING, unit.first), None)
                if unused := self._staged.pop((TRAINING, unit.first), None):
                    unused.result()
        self._top_up()

    def expect_groups(self, phase: int, source: str, groups: Iterable[range]) -> None:
        self._groups.extend(Read(*self._address, source, g.start, len(g), phase) for g in groups)
        for _ in range(_READS_AHEAD):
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
            self._shares[grant.first] = share_in(grant, ring, self._assignment)
            units = self._shares[grant.first].units
        for unit in units:
            if len(unit.keys) * self._slot_bytes >= self._threaded_from:
                self._waiting[unit.source, unit.first] = unit
        self._top_up()

    def unit(self, source: str, first: int) -> Unit | None:
        """The evaluation group that starts at this sample, once it is granted."""
        return self._units.get((source, first))

    def take(self, unit: Unit) -> Staged:
        key = unit.source, unit.first
        self._waiting.pop(key, None)
        future = self._staged.pop(key, None)
        self._top_up()
        staged = future.result() if future else self._stage(unit)
        if unit.source != TRAINING:
            del self._units[key]
            self._ask_for_group()
        return staged

    def _top_up(self) -> None:
        # Training units may wait through an unannounced evaluation, and must not hold it up.
        while self._waiting:
            key = next((key for key in self._waiting if key[0]), next(iter(self._waiting)))
            if sum(bool(other[0]) == bool(key[0]) for other in self._staged) >= _STAGED_AHEAD:
                return
            self._staged[key] = self._thread.submit(self._stage, self._waiting.pop(key))

    def _stage(self, unit: Unit) -> Staged:
        if unit.source == TRAINING:
            return self._stager.stage(unit)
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
