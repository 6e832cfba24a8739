"""The ledger of one host among several, which holds only that host's portion of each batch.

The host's sample IDs have gaps, where the other hosts' lie. So inside the ledger, and in a `Load`,
a training sample goes by its *place*, which numbers them without gaps (see `Portion`). All other
messages name it by its ID, and this module translates them.
"""

import attrs

from tenure.actors.ledger.machine import Ledger, Rules
from tenure.actors.ledger.protocol import (
    BadSample,
    Command,
    Event,
    Grant,
    LedgerError,
    Loaded,
    Read,
    Stuck,
    Substituted,
    View,
    WorkerLost,
)
from tenure.job.schedule import TRAINING, Portion


class PortionLedger(Ledger):
    """A ledger that turns IDs into places as events come in, and back as commands go out."""

    def __init__(self, rules: Rules, portion: Portion) -> None:
        super().__init__(rules)
        self._portion = portion

    def handle(self, event: Event, now_s: float = 0.0) -> list[Command]:
        return [self._by_id(command) for command in super().handle(self._by_place(event), now_s)]

    def _by_place(self, event: Event) -> Event:
        portion = self._portion
        match event:
            case Read(_, reader, source, first, count) if source == TRAINING:
                if not 0 <= first % portion.ids_per_step - portion.first <= portion.count - count:
                    raise LedgerError(
                        f"rank {reader} asked for samples {range(first, first + count)}, "
                        "which another host loads"
                    )
                return attrs.evolve(event, first=portion.place_of(first))
            case Loaded(worker, _, failures) if failures and self._is_loading_training(worker):
                return attrs.evolve(event, failures=tuple(map(self._placed, failures)))
            case WorkerLost(worker, blame) if blame and self._is_loading_training(worker):
                return WorkerLost(worker, self._placed(blame))
        return event

    def _by_id(self, command: Command) -> Command:
        if isinstance(command, Grant) and command.source == TRAINING:
            return attrs.evolve(command, first=self._portion.id_at(command.first))
        if isinstance(command, Substituted | Stuck) and command.sample.source == TRAINING:
            if command.sample.lane is not None:  # A stream's item has no ID.
                return command
            sample = attrs.evolve(command.sample, id=self._portion.id_at(command.sample.id))
            return attrs.evolve(command, sample=sample)
        return command

    def _placed(self, sample: BadSample) -> BadSample:
        return attrs.evolve(sample, id=self._portion.place_of(sample.id))

    def _is_loading_training(self, worker: int) -> bool:
        loads_held = self.loads.in_hand.get(worker)
        return bool(loads_held and loads_held[0].source == TRAINING)


def by_id(view: View, portion: Portion) -> View:
    """Returns a ledger's view with sample IDs in place of its host's places."""

    def boundary(place: int) -> int:
        return place // portion.count * portion.ids_per_step

    leases = (
        attrs.evolve(lease, first=portion.id_at(lease.first)) if lease.source == TRAINING else lease
        for lease in view.leases
    )
    return attrs.evolve(
        view,
        frontier=boundary(view.frontier),
        mark=boundary(view.mark),
        limit=boundary(view.limit),
        leases=tuple(leases),
    )
