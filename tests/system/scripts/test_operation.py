"""The commands for a live run, on a script."""

import os
import signal

import pytest
from cluster import Hosts
from script_runs import BOTH, LIGHTNING, TRAINER, assert_same, fired, outcome

from harness import Lab, wait_for

slow = pytest.mark.slow
ENDLESS = {
    TRAINER: "--num_train_epochs 9999 --patience 99999",
    LIGHTNING: "--epochs 9999 --patience 9999",
}


def edit(script, old, new):
    text = script.read_text()
    assert old in text
    script.write_text(text.replace(old, new))


def latest(lab, name, after):
    def find():
        rows = (row for row in lab.metrics() if row["step"] > after + 6)
        return [value for row in rows for key, value in row.items() if key == name]

    return wait_for(find)[-1]


@pytest.mark.parametrize("framework", [pytest.param(TRAINER, marks=slow), LIGHTNING])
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


@slow
@pytest.mark.parametrize("framework", BOTH)
def test_a_held_script_goes_on_from_its_mending_with_the_same_bits(tmp_path, framework):
    broken = "(LOSS_SCALE if step < 7 else 1 / 0)".replace(
        "step", "step" if framework is TRAINER else "self.global_step"
    )
    with Lab(tmp_path / "clean") as clean, Lab(tmp_path / "held") as lab:
        framework.run(clean, 1, framework.random)
        script = lab.write(framework.script.read_text(), "script.py")
        edit(script, "* LOSS_SCALE", f"* {broken}")
        framework.start(lab, 1, framework.random, "--hold", script=script)
        assert "ZeroDivisionError" in lab.until(lambda status: status["state"] == "held")["failure"]
        edit(script, broken, "LOSS_SCALE")
        lab.tenure("replace")
        lab.finish()
        assert_same(outcome(lab), outcome(clean))


@slow
@pytest.mark.parametrize("framework", BOTH)
def test_check_passes_a_script_and_leaves_none_of_its_files(tmp_path, framework):
    with Lab(tmp_path) as lab:
        arguments = framework.command(1, framework.random)
        assert "ok: " in lab.tenure("check", framework.script, "--", *arguments).stdout
        assert not [file for file in lab.path.glob("out/**/*") if file.is_file()]


@slow
@pytest.mark.parametrize("framework", BOTH)
def test_inline_gives_the_same_bits(tmp_path, framework):
    with Lab(tmp_path / "clean") as clean, Lab(tmp_path / "inline") as lab:
        framework.run(clean, 1, framework.random)
        framework.run(lab, 1, framework.random, "--inline")
        assert_same(outcome(lab), outcome(clean))


@slow
@pytest.mark.hosts
@pytest.mark.parametrize("framework", BOTH)
def test_two_hosts_give_the_bits_of_two_ranks(tmp_path, framework):
    arguments = framework.command(2, framework.random)
    with Lab(tmp_path / "clean") as clean, Hosts(tmp_path, 2) as hosts:
        framework.run(clean, 2, framework.random)
        for node, lab in enumerate(hosts.labs):
            lab.env["LAB"] = str(hosts[0].path)
            out = "--output_dir" if framework is TRAINER else "--out", hosts[0].path / "out"
            lab.start(
                framework.script,
                *hosts.flags(node),
                "--",
                *arguments,
                *out,
                "--kills",
                command="run",
            )
        hosts.finish()
        assert fired(hosts[0]) == framework.faults
        assert_same(outcome(hosts[0]), outcome(clean))


@slow
@pytest.mark.parametrize("framework", BOTH)
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_warm_standby_changes_nothing_that_a_script_leaves(tmp_path, framework, ranks):
    with Lab(tmp_path / "clean") as clean, Lab(tmp_path / "rough") as lab:
        framework.run(clean, ranks, framework.random)
        framework.start(lab, ranks, f"{framework.random} --gate 6", "--standby", "warm")
        wait_for((lab.path / "at-step").exists)
        assert wait_for(lambda: lab.events("standby", "warning"))[0].get("rehearsed")
        os.kill(lab.pids("consumer")[0], signal.SIGKILL)
        (lab.path / "open-step").touch()
        lab.finish()
        assert lab.events("recovered")[0]["parts"]["process group"] == 0
        assert not lab.events("warning")
        assert_same(outcome(lab), outcome(clean))
