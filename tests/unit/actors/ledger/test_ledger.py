"""Single schedules that deserve a name, and sizes that the state machines do not reach."""

import pytest

from tenure.actors.ledger import protocol as p
from tenure.actors.ledger.machine import Ledger, Rules
from tenure.actors.ledger.slots import Placement, Slots
from tenure.actors.ledger.view import view
from tenure.job.schedule import TRAINING


def started(rules: Rules, limit_step: int = 9) -> Ledger:
    """A ledger in attempt 1, with worker 1 at work."""
    ledger = Ledger(rules)
    for event in (p.FrontierReset(1, 0, limit_step, 9), p.WorkerAdded(1), p.Parked(1, False)):
        ledger.handle(event)
    return ledger


def load_everything(ledger: Ledger) -> None:
    while ledger.loads.in_hand[1]:
        ledger.handle(p.Loaded(1, 0.0))


def test_fewer_slots_than_a_batch_are_refused():
    with pytest.raises(p.LedgerError, match="3 slots cannot hold a batch of 4"):
        Ledger(Rules(ids_per_step=4, slots=3, ahead=3))


def test_a_late_acknowledgement_does_not_reopen_a_stopped_run():
    ledger = started(Rules(ids_per_step=1, slots=2, ahead=2))
    load_everything(ledger)
    ledger.handle(p.Committed(1, 1))
    ledger.handle(p.Committed(1, 2, last=True))
    assert ledger.handle(p.Covered(1, 1, limit_step=9)) == []


def test_a_stopped_run_is_not_stuck_on_a_sample_that_it_will_never_read():
    ledger = started(Rules(ids_per_step=1, slots=3, ahead=3, tries=1))
    ledger.handle(p.Loaded(1, 0.0))
    ledger.handle(p.Loaded(1, 0.0))
    ledger.handle(p.Loaded(1, 0.0, (p.BadSample(TRAINING, 2, 2, "raised"),)))
    ledger.handle(p.Committed(1, 1))
    assert ledger.handle(p.Committed(1, 2, last=True)) == []
    assert ledger.handle(p.Covered(1, 1, limit_step=9)) == []


@pytest.mark.parametrize(("step", "evaluated"), [(0, {"test": 1}), (1, {})])
def test_evaluated_samples_outlive_a_crash_only_within_their_phase(step, evaluated):
    ledger = started(Rules(ids_per_step=1, slots=1, ahead=1, set_sizes={"test": 1}), limit_step=0)
    ledger.handle(p.Read(1, 0, "test", 0, 1))
    load_everything(ledger)
    ledger.handle(p.Released(1, 0, "test", 0, 1))
    ledger.handle(p.Covered(1, 0, limit_step=1))
    load_everything(ledger)
    ledger.handle(p.FrontierReset(2, step, step, 9))
    assert view(ledger, 0.0).evaluated == evaluated


def test_the_view_stays_small_however_the_slots_are_split():
    ledger = started(Rules(ids_per_step=1000, slots=3000, ahead=3000))
    for first in range(1, 3000, 2):
        ledger.handle(p.Read(1, 0, TRAINING, first, 1))
    load_everything(ledger)
    seen = view(ledger, 0.0)
    assert len(seen.spans) <= 200 and len(seen.leases) <= 32
    assert sum(count for _, count in seen.spans) == 3000
    assert seen.counts["leased"] == seen.counts["ready"] == 1500


def test_loads_that_straddle_steps_go_back_to_used_slots():
    slots = Slots(64 * 60)
    placement = Placement(slots, 0, 64)
    for _ in range(200):
        placement.extend(37)
        placement.free_before(max(placement.end // 64 - 3, 0) * 64)
        assert len(placement.runs(placement.start, min(64, placement.end))) == 1
    assert slots.first_unused <= 64 * 5


@pytest.mark.parametrize(("lends", "held"), [(False, 2), (True, 1)])
def test_a_second_load_of_large_samples_waits_for_used_slots(lends, held):
    ledger = started(Rules(ids_per_step=1, slots=9, ahead=4, lends=lends))
    in_hand = ledger.loads.in_hand[1]
    assert len(in_hand) == held
    while in_hand:
        ledger.handle(p.Loaded(1, 1.0))
    assert ledger.placement.is_ready(0, 4)
    for step in (1, 2, 3):
        ledger.handle(p.Committed(1, step))
    assert len(in_hand) == held
    ledger.handle(p.Covered(1, 3, limit_step=9))
    ledger.handle(p.Loaded(1, 1.0))
    assert len(in_hand) == 2 and in_hand[-1].slot < 2
