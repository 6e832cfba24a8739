"""Advice is given only where it would help."""

import attrs
import pytest

from tenure import Policy
from tenure.job import wording
from tenure.supervisor.control.bottleneck import Measurements, bottleneck
from tenure.supervisor.records.throughput import Throughput

WAITING, SNAPSHOTS = {"waiting": 0.6}, {"snapshot": 0.4}


@pytest.mark.parametrize(
    ("shares", "signs", "ending"),
    [
        ({"training": 0.9}, {}, "the model is the limit"),
        (
            WAITING,
            {},
            "waiting for data 60% of the time: try more workers, as with `tenure workers 2`",
        ),
        (WAITING, {"are_slots_full": True}, "more --slots"),
        (WAITING, {"are_cores_full": True}, "with every core busy: make samples cheaper to load"),
        (WAITING, {"starved_s": 40}, "no step has ended for 40 s: `tenure stack` shows where"),
        (WAITING, {"workers": 0}, "try `tenure workers 2`"),
        (SNAPSHOTS, {"still_s": 40, "doing": "snapshot"}, "(snapshot): `tenure stack` shows where"),
        (SNAPSHOTS, {"snapshot_gap": 2, "retained_steps": 50}, "40% of the time"),
        (SNAPSHOTS, {"snapshot_gap": 50, "retained_steps": 50}, "more --slots"),
        (
            SNAPSHOTS,
            {"snapshot_gap": 1, "retained_steps": 50, "policy": Policy(snapshot_every=1)},
            "try a larger `Policy(snapshot_every=STEPS)`",
        ),
    ],
)
def test_the_advice_follows_the_signs(shares, signs, ending):
    assert bottleneck(Measurements(shares=shares, **signs)).text.endswith(ending)


def test_a_scripts_user_hears_of_no_slots_and_no_policy_class():
    wording.use(is_script=True)
    signs = Measurements(shares=SNAPSHOTS, workers=None, snapshot_gap=5)
    assert bottleneck(signs) == ("taking snapshots 40% of the time", True)
    forced = attrs.evolve(signs, policy=Policy(snapshot_every=5))
    assert bottleneck(forced).text.endswith("try a larger `--policy snapshot_every=STEPS`")


def test_the_shares_are_of_the_recent_time():
    throughput = Throughput()
    throughput.sample(100.0, {"training": 90.0, "waiting": 0.0})
    throughput.sample(105.0, {"training": 91.9, "waiting": 3.1})
    assert throughput.shares["waiting"] == pytest.approx(0.62)
