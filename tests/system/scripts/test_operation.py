"""The commands for a live run, and `tenure check`, work on a script as they do on a job."""

import os
import signal

import pytest
from script_runs import BOTH, LIGHTNING, TRAINER, WITH_FRAMEWORKS, assert_same, edit, outcome
from spiky_runs import open_gate, reach_gate

from harness import Lab, wait_for

pytestmark = WITH_FRAMEWORKS
ENDLESS = {
    TRAINER: "--num_train_epochs 9999 --patience 99999",
    LIGHTNING: "--epochs 9999 --patience 9999",
}


def latest(lab, name, after):
    def find():
        rows = (row for row in lab.metrics() if row["step"] > after + 6)
        return [value for row in rows for key, value in row.items() if key == name]

    return wait_for(find)[-1]


@pytest.mark.parametrize(
    "framework",
    [pytest.param(TRAINER, marks=pytest.mark.slow), LIGHTNING],
    ids=["trainer", "lightning"],
)
def test_a_live_script_is_shown_paused_and_replaced(tmp_path, framework):
    loss = "loss" if framework is TRAINER else "loss_step"
    with Lab(tmp_path) as lab:
        script = lab.write(framework.script.read_text(), "script.py")
        framework.start(lab, 1, ENDLESS[framework], "--policy", "retries=1", script=script)
        lab.until(lambda status: status["step"] > 6 and loss in status["logged"])
        assert lab.tenure("status").stdout.startswith("running")
        assert loss in lab.tenure("top", "--once").stdout
        assert "paused" in lab.tenure("pause").stdout
        assert not any(lab.pids("consumer"))
        lab.tenure("resume")

        edit(script, "* LOSS_SCALE", "* LOSS_SCALE - 100")  # The loss itself may have reached 0.
        edit(script, 'self.events.append(f"epoch ', 'faults.note("new", f"epoch ')
        arguments = framework.command(1, ENDLESS[framework])
        if framework is TRAINER:
            arguments += ["--learning_rate", "0.002"]
        else:
            edit(script, "RATE = 0.05", "RATE = 0.002")
        said = lab.tenure("replace", "--policy", "checkpoint_every=500", "--", *arguments).stdout
        assert "0.002" in said and "checkpoint_every: None → 500" in said and "retries" not in said
        step = lab.events("replaced")[0]["step"]
        assert latest(lab, loss, step) < 0
        assert "epoch" in wait_for(
            lambda: (lab.path / "new").exists() and (lab.path / "new").read_text()
        )

        edit(script, "* LOSS_SCALE", "* UNDEFINED")
        assert "UNDEFINED" in lab.tenure("replace", expect=1).stdout
        lab.tenure("stop")
        lab.finish()
        steps = [row["step"] for row in lab.metrics() if row["phase"] == "train"]
        assert steps == sorted(set(steps))


@pytest.mark.slow
@pytest.mark.parametrize("framework", BOTH)
def test_check_passes_a_script_and_leaves_none_of_its_files(tmp_path, framework):
    with Lab(tmp_path) as lab:
        arguments = framework.command(1, framework.random)
        assert "ok: " in lab.tenure("check", framework.script, "--", *arguments).stdout
        assert not [file for file in lab.path.glob("out/**/*") if file.is_file()]


@pytest.mark.slow
@pytest.mark.parametrize("framework", BOTH)
def test_a_warm_standby_of_a_lone_rank_changes_nothing_that_a_script_leaves(tmp_path, framework):
    with Lab(tmp_path / "inline") as inline, Lab(tmp_path / "rough") as lab:
        framework.run(inline, 1, framework.random, "--inline")
        framework.start(lab, 1, f"{framework.random} --gates 6", "--standby", "warm")
        reach_gate(lab, 6)
        assert wait_for(lambda: lab.events("standby", "warning"))[0].get("rehearsed")
        os.kill(lab.pids("consumer")[0], signal.SIGKILL)
        open_gate(lab, 6)
        lab.finish()
        assert lab.events("recovered")[0]["parts"]["process group"] == 0
        assert not lab.events("warning")
        assert_same(outcome(lab), outcome(inline))
