"""Advice is given only where it would help."""

import pytest

from tenure import Policy
from tenure.supervisor.control.bottleneck import Measurements, bottleneck
from tenure.supervisor.records.throughput import Throughput

WAITING, SNAPSHOTS = {"waiting": 0.6}, {"snapshot": 0.4}


@pytest.mark.parametrize(
    ("shares", "signs", "ending"),
    [
        ({"training": 0.9}, {}, "the model is the limit"),
        (WAITING, {}, "waiting for data 60% of the time: try more workers"),
        (WAITING, {"are_slots_full": True}, "try more slots"),
        (WAITING, {"are_cores_full": True}, "with every core busy"),
        (WAITING, {"starved_s": 40}, "no step has ended for 40 s: see `tenure stack`"),
        (WAITING, {"workers": 0}, "try `tenure workers 2`"),
        (SNAPSHOTS, {"still_s": 40, "doing": "snapshot"}, "40 s (snapshot): see `tenure stack`"),
        (SNAPSHOTS, {"snapshot_gap": 2, "retained_steps": 50}, "40% of the time"),
        (SNAPSHOTS, {"snapshot_gap": 50, "retained_steps": 50}, "try more slots"),
        (
            SNAPSHOTS,
            {"snapshot_gap": 1, "retained_steps": 50, "policy": Policy(snapshot_every=1)},
            "try a larger snapshot_every",
        ),
    ],
)
def test_the_advice_follows_the_signs(shares, signs, ending):
    assert bottleneck(Measurements(shares=shares, **signs)).endswith(ending)


def test_the_shares_are_of_the_recent_time():
    throughput = Throughput()
    throughput.sample(100.0, {"training": 90.0, "waiting": 0.0})
    throughput.sample(105.0, {"training": 91.9, "waiting": 3.1})
    assert throughput.shares["waiting"] == pytest.approx(0.62)
