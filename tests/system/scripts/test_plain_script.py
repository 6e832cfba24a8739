"""`tenure run` leaves what the plain script leaves: weights, files, logs and callbacks' state.

The scripts run without dropout here, since Tenure seeds each step in its own way.
"""

import pytest
from script_runs import (
    LIGHTNING,
    TRAINER,
    WITH_FRAMEWORKS,
    assert_close,
    outcome,
)

from harness import Lab

pytestmark = WITH_FRAMEWORKS
slow = pytest.mark.slow
IN_ORDER = (
    "--train_sampling_strategy sequential --dataloader_drop_last --per_device_eval_batch_size 3"
)
BY_EPOCH = "--eval_on_start --eval_strategy epoch --save_strategy epoch"


def compare(plain, lab, framework, ranks, more):
    framework.run_plainly(plain, ranks, more)
    framework.run(lab, ranks, more)
    assert not lab.events("warning", "failure")
    assert_close(outcome(lab), outcome(plain))


@pytest.mark.cold  # Tenure must also adapt a framework that is imported after it.
@pytest.mark.parametrize(
    ("framework", "more"),
    [pytest.param(TRAINER, "--patience 1", marks=slow), (LIGHTNING, "--epochs 9 --patience 1")],
    ids=["trainer", "lightning"],
)
def test_it_stops_early_where_the_plain_script_does(tmp_path, framework, more):
    with Lab(tmp_path / "plain") as plain, Lab(tmp_path / "ours") as lab:
        compare(plain, lab, framework, 1, more)
        assert lab.events("completed")[0]["step"] < lab.events("started")[0]["total_steps"]


@slow
@pytest.mark.parametrize(
    ("framework", "ranks", "more"),
    [
        pytest.param(TRAINER, 1, BY_EPOCH, id="trainer by epoch"),
        pytest.param(TRAINER, 2, "", id="trainer on two ranks"),
        pytest.param(TRAINER, 2, IN_ORDER, id="trainer in order"),
        pytest.param(TRAINER, 1, "--stream --max_steps 12", id="trainer on a stream"),
        pytest.param(LIGHTNING, 2, "", id="lightning on two ranks"),
        pytest.param(LIGHTNING, 1, "--manual", id="lightning manual"),
        pytest.param(LIGHTNING, 2, "--manual", id="lightning manual on two ranks"),
        pytest.param(LIGHTNING, 1, "--stream", id="lightning on a stream"),
        pytest.param(LIGHTNING, 2, "--sharded", id="lightning sharded", marks=pytest.mark.sharded),
    ],
)
def test_it_leaves_what_the_plain_script_leaves(tmp_path, framework, ranks, more):
    with Lab(tmp_path / "plain") as plain, Lab(tmp_path / "ours") as lab:
        compare(plain, lab, framework, ranks, more)
