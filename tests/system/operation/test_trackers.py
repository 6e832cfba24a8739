"""Each step reaches each real tracker once, whatever is killed on the way."""

import os
import signal

import pytest
import trackers
from spiky_runs import SPIKY, open_gate, pause_at, reach_gate

from harness import Lab, wait_for

pytestmark = pytest.mark.preloaded
ALL = [word for name in trackers.READERS for word in ("--track", name)]


def logged(lab, name):
    return [(row["step"], pytest.approx(row[name])) for row in lab.metrics() if name in row]


def helper(lab, role):
    def find(status):
        return [each["pid"] for each in status["helpers"] if each["role"] == role and each["pid"]]

    return find(lab.until(find))[0]


def test_each_step_arrives_once_across_kills_a_replacement_and_a_resume(tmp_path):
    start = SPIKY, *ALL, "--", "--gates", 9, 14, "--kills", 7
    with Lab(tmp_path) as lab:
        trackers.prepare(lab)
        (lab.path / "armed").touch()
        lab.start(*start)
        reach_gate(lab, 9)
        wait_for(
            lambda: (lab.dir / "tensorboard").exists() and trackers.from_tensorboard(lab, "loss")
        )
        for name, number in (("tensorboard", signal.SIGSTOP), ("wandb", signal.SIGKILL)):
            os.kill(helper(lab, name), number)
        pause_at(lab, 9)
        lab.tenure("replace")
        lab.tenure("resume")
        reach_gate(lab, 14)
        wait_for(lambda: len(lab.events("caught_up")) == 2)
        wait_for(lambda: len(trackers.from_tensorboard(lab, "loss")) == 13)
        lab.process.kill()
        lab.finish(-9)
        open_gate(lab, 14)
        lab.env["TENURE_LIMITS"] = '{"parting_s": 120}'
        assert "continuing from step 10" in lab.tenure("start", *start).stdout
        assert (lab.path / "fired-7").exists()
        for read in trackers.READERS.values():
            assert read(lab, "loss") == logged(lab, "loss") and len(logged(lab, "loss")) == 24
            assert read(lab, "error") == logged(lab, "error")


@pytest.mark.slow
def test_a_rewind_shows_as_the_manual_says_and_a_complete_run_can_catch_up(tmp_path):
    with Lab(tmp_path) as lab:
        trackers.prepare(lab)
        lab.env["TENURE_LIMITS"] = '{"parting_s": 120}'
        lab.tenure("start", SPIKY)
        assert "already completed" in lab.tenure("start", SPIKY, *ALL).stdout
        before = logged(lab, "loss")
        lab.tenure("rewind", 17, "--skip", 19)
        lab.tenure("start", SPIKY, *ALL)
        after = logged(lab, "loss")
        assert len(after) == 23
        assert trackers.from_tensorboard(lab, "loss") == trackers.from_wandb(lab, "loss") == after
        assert trackers.from_mlflow(lab, "loss") == before + after[17:]


@pytest.mark.slow
def test_a_tracker_that_cannot_work_never_fails_the_run(tmp_path):
    with Lab(tmp_path) as lab:
        trackers.prepare(lab)
        lab.env |= {"MLFLOW_TRACKING_URI": "nonsense://x", "TENURE_LIMITS": '{"parting_s": 3}'}
        lab.start(SPIKY, "--track", "mlflow", "--", "--gates", 20)
        wait_for(lambda: "mlflow has failed" in lab.output)
        open_gate(lab, 20)
        said = lab.finish()
        assert "completed at step 24" in said and "mlflow is behind" in said
        assert said.count("mlflow has failed") == 1
