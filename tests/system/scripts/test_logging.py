"""What a script logs arrives once in its trackers, and is shown with its loss."""

import pytest
import trackers
from plain_runs import run_script
from script_runs import (
    assert_recovered,
    assert_same,
    outcome,
    plain_outcome,
    start,
    supervise,
)

from harness import JOBS, Lab

pytestmark = pytest.mark.preloaded("tenure.scripts.template", "torch.utils.tensorboard")

WITH_TRACKERS = pytest.mark.preloaded(
    "tenure.scripts.template", "wandb", "mlflow.store.tracking.sqlalchemy_store"
)
SCRIPT = JOBS / "logging_script.py"
KILLS = "step-1", "step-6", "step-9", "end"


def run_through_faults(lab, *arguments):
    """Runs the script with each of the `KILLS`, and with a stop. It returns the arguments."""
    arguments = *arguments, "gate-3", *(f"kill-{kill.removeprefix('step-')}" for kill in KILLS)
    start(lab, SCRIPT, *arguments)
    lab.until(lambda status: status["step"] == 2)
    stop = lab.client.stop()
    lab.client.status()  # The supervisor has read the request when it answers this one.
    (lab.path / "open").touch()
    stop.wait()
    lab.finish()
    assert lab.client.status()["step"] < 6
    supervise(lab, SCRIPT, *arguments)
    assert_recovered(lab, *KILLS)
    return arguments


def test_tensorboard_gets_the_plain_scripts_events_and_the_metrics_have_the_loss(tmp_path):
    plain = plain_outcome(tmp_path, SCRIPT, "tensorboard")
    expected = trackers.boards_in(tmp_path / "plain")
    assert len(expected) == 6
    with Lab(tmp_path / "supervised") as lab:
        arguments = run_through_faults(lab, "tensorboard")
        assert_same(outcome(lab), plain)
        assert trackers.boards_in(lab.path) == expected
        rows = {row["step"]: row for row in lab.metrics() if row["phase"] == "train"}
        for name in ("loss", "error", "counted"):
            shown = [rows[step][name] for step in range(1, 13)]
            assert shown == pytest.approx(plain["result.pt"]["losses"], rel=1e-5)
        assert rows[12]["late/b"] == pytest.approx(-rows[12]["loss"], rel=1e-5)
        frame = lab.tenure("top", "--once").stdout
        assert "step 12" in frame and "late/a" in frame
        assert not any(word in frame for word in ("samples", "Slots", "Leases", "epoch"))

        lab.tenure("rewind", 7)
        supervise(lab, SCRIPT, *arguments)
        assert trackers.boards_in(lab.path) == expected


@pytest.mark.slow
@WITH_TRACKERS
def test_wandb_and_mlflow_go_on_in_one_run_and_get_each_value_once(tmp_path):
    with Lab(tmp_path / "plain") as lab:
        trackers.prepare(lab)
        lab.env["NO_FAULTS"] = "1"
        run_script(lab, 1, SCRIPT, "wandb", "mlflow")
        (rows,), curves = trackers.wandb_runs(lab).values(), trackers.mlflow_runs(lab)
        assert (len(rows), len(curves)) == (13, 4)
    with Lab(tmp_path / "supervised") as lab:
        trackers.prepare(lab)
        arguments = run_through_faults(lab, "wandb", "mlflow")
        assert list(trackers.wandb_runs(lab).values()) == [rows]
        assert trackers.mlflow_runs(lab) == curves
        assert {"sent.error", "rate", "stepless", "loss"} <= lab.metrics()[5].keys()

        lab.tenure("rewind", 10)
        assert trackers.mlflow_runs(lab) == curves
        supervise(lab, SCRIPT, *arguments)
        assert list(trackers.wandb_runs(lab).values()) == [rows, rows]
        steps = [step for step, _ in dict(trackers.mlflow_runs(lab))["epoch-2"]["error"]]
        assert steps == [9, 10, 11, 11, 12, 12]

        curves = trackers.mlflow_runs(lab)
        lab.tenure("fork", 10, "fork")
        assert list(trackers.wandb_runs(lab).values()) == [rows, rows, rows]
        now = trackers.mlflow_runs(lab)
        own = dict(run for run in now if run not in curves)
        assert len(now) == len(curves) + 2 and list(own) == ["epoch-2", "whole"]
        assert [step for step, _ in own["epoch-2"]["error"]] == [11, 12]


@pytest.mark.slow
@WITH_TRACKERS
def test_runs_that_a_loop_opens_or_that_come_between_two_loops_go_on_too(tmp_path):
    with Lab(tmp_path) as lab:
        trackers.prepare(lab)
        supervise(lab, JOBS / "folds_script.py")
        assert_recovered(lab, "fold-0", "fold-1", "fold-2")
        folds, steps = range(3), range(3)
        rows = [[{"fold": fold, "_step": step} for step in steps] for fold in folds]
        assert list(trackers.wandb_runs(lab).values()) == rows
        curves = [(str(fold), {"fold": [(step, fold) for step in steps]}) for fold in folds]
        assert trackers.mlflow_runs(lab) == curves
