"""The hosts' portions cover each batch, and a host's ledger names samples by their IDs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tenure.actors.ledger import protocol as p
from tenure.actors.ledger.machine import Rules
from tenure.actors.ledger.portion import PortionLedger
from tenure.job.schedule import Portion


@given(st.integers(1, 4), st.integers(1, 4), st.integers(0, 9), st.integers(1, 7))
def test_the_hosts_portions_hold_each_sample_once(nodes, ranks, extra, load):
    ids_per_step, seen = nodes * ranks + extra, []
    for node in range(nodes):
        portion = Portion.of(ids_per_step, nodes * ranks, range(node * ranks, (node + 1) * ranks))
        places = 3 * portion.count
        loads = (portion.ids(at, min(load, places - at)) for at in range(0, places, load))
        ids = [sample for runs in loads for run in runs for sample in run]
        assert list(map(portion.place_of, ids)) == list(range(places))
        seen += ids
    assert sorted(seen) == list(range(3 * ids_per_step))


@pytest.fixture
def ledger():
    """Holds samples 6 to 9 of each ten, and has the first of them in a worker's hands."""
    ledger = PortionLedger(Rules(4, 8, 8, tries=1, substitute=True), Portion(10, 6, 4))
    for event in (p.FrontierReset(1, 0, 9, 9), p.WorkerAdded(0), p.Parked(0, False)):
        ledger.handle(event)
    return ledger


def test_a_read_of_another_hosts_samples_is_illegal(ledger):
    for first, count in ((4, 2), (5, 2), (8, 3)):
        with pytest.raises(p.LedgerError, match="another host"):
            ledger.handle(p.Read(1, 3, "", first, count))


def test_grants_and_substitutions_name_samples_by_id(ledger):
    bad = p.BadSample("", 6, 77, "broken")
    ledger.handle(p.Read(1, 3, "", 6, 1))
    commands = ledger.handle(p.Loaded(0, 1.0, (bad,)))
    for _ in range(2):
        commands += ledger.handle(p.Loaded(0, 1.0, last_index=5))
    told = [command for command in commands if not isinstance(command, p.Load)]
    assert told == [p.Substituted(bad, 5), p.Grant(3, "", 6, 1, ((0, 1),))]
