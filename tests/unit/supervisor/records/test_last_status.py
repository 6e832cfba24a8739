"""What is said of a run whose supervisor cannot be asked."""

import json
import shutil
import time

import pytest

import tenure
from harness import ROOT


@pytest.fixture
def run(tmp_path):
    """It has a checkpoint of step 7, and its journal does not say how it ended."""
    run = shutil.copytree(ROOT / "tests" / "fixtures" / "released-run", tmp_path / "run")
    (run / "events.jsonl").write_text("")
    return run


def status_after(run, **changes):
    path = run / "status.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return tenure.connect(run).status()


def test_a_run_on_another_machine_is_running_there_with_the_age_of_that_news(run):
    status = status_after(run, state="running", host="another", time=time.time() - 20)
    assert status["state"] == "running" and 20 <= status["news_age_s"] < 120
    assert "running on another, as of" in status["bottleneck"]


def test_news_that_is_hours_old_is_not_taken_for_life(run):
    status = status_after(run, state="running", host="another", time=time.time() - 7200)
    assert status["state"] == "failed" and "no news from another" in status["failure"]


def test_a_stale_status_gives_way_to_the_checkpoints(run):
    status = status_after(run, state="running", step=2, checkpoint=None)
    assert (status["step"], status["checkpoint"]["step"]) == (7, 7)


@pytest.mark.parametrize("text", ["", '{"state": "runn', "{}", "[]"])
def test_a_torn_status_gives_way_to_the_checkpoints(run, text):
    (run / "status.json").write_text(text)
    status = tenure.connect(run).status()
    assert (status["step"], status["checkpoint"]["step"]) == (7, 7)
