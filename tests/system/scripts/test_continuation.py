"""A script is stopped, continued, saved by a warm standby, mended and extended, and loses no bit.

One run of each framework, on two ranks, goes through all of that.
"""

import os
import signal
from types import SimpleNamespace

import pytest
from script_runs import (
    BOTH,
    TRAINER,
    WITH_FRAMEWORKS,
    assert_same,
    edit,
    outcome,
    undisturbed_on_two_ranks,
)
from spiky_runs import open_gate, reach_gate

from harness import Lab, wait_for

pytestmark = [WITH_FRAMEWORKS, pytest.mark.slow]


@pytest.fixture(scope="module", params=BOTH)
def story(request, tmp_path_factory):
    """Of its 9 steps, it is stopped in the 4th, killed in the 7th and held by a bug in the last."""
    framework = request.param
    story = SimpleNamespace(framework=framework)
    step = "step" if framework is TRAINER else "self.global_step"
    broken = f"(LOSS_SCALE if {step} < 8 else 1 / 0)"
    more, options = f"{framework.random} --gates 4 7", ("--hold", "--standby", "warm")
    with Lab(tmp_path_factory.mktemp("story")) as lab:
        script = lab.write(framework.script.read_text(), "script.py")
        edit(script, "* LOSS_SCALE", f"* {broken}")

        framework.start(lab, 2, more, *options, script=script)
        reach_gate(lab, 4)
        stopping = lab.client.stop()
        lab.client.status()  # The supervisor has read the request when it answers this one.
        open_gate(lab, 4)
        stopping.wait()
        story.said_when_stopped = lab.finish()

        standbys = len(lab.events("standby"))
        framework.start(lab, 2, more, *options, script=script)
        reach_gate(lab, 7)
        story.standby = wait_for(lambda: lab.events("standby", "warning")[standbys:])[0]
        os.kill(lab.pids("consumer")[0], signal.SIGKILL)
        open_gate(lab, 7)
        story.recovery = wait_for(lambda: lab.events("recovered"))[0]
        story.warnings = [e for e in lab.events("warning") if e["time"] < story.recovery["time"]]

        story.failure = lab.until(lambda status: status["state"] == "held")["failure"]
        edit(script, broken, "LOSS_SCALE")
        lab.tenure("replace")
        story.said_when_continued = lab.finish()
        story.outcome = outcome(lab)

        story.said_when_complete = framework.run(lab, 2, more, script=script)
        longer = "--num_train_epochs 5" if framework is TRAINER else "--epochs 5"
        story.said_when_extended = framework.run(
            lab, 1, f"{more} {longer}", "--continue", script=script
        )
        story.extended = outcome(lab)
    return story


def test_a_stopped_script_is_continued_by_the_same_command(story):
    assert "stopped at step" in story.said_when_stopped
    assert "exact)" in story.said_when_continued
    assert "already completed" in story.said_when_complete


def test_a_warm_standby_takes_over_with_its_process_group_ready(story):
    assert story.standby.get("rehearsed")
    assert story.recovery["cause"] == "killed by SIGKILL"
    assert story.recovery["parts"]["process group"] == 0
    assert not story.warnings


def test_a_script_with_a_bug_is_held_until_it_is_mended(story):
    assert "ZeroDivisionError" in story.failure
    assert "completed at step 9" in story.said_when_continued


def test_none_of_that_changes_what_the_script_leaves(story, tmp_path_factory):
    clean = undisturbed_on_two_ranks(tmp_path_factory, story.framework)
    assert_same(story.outcome, outcome(clean))


def test_a_finished_run_goes_on_for_more_epochs_on_fewer_ranks(story):
    assert "split differently" in story.said_when_extended
    told = story.extended["told"]
    assert told["steps"] == ([15, 15] if story.framework is TRAINER else 15)
    assert sum(str(event).startswith("epoch") for event in told["events"]) == 5
