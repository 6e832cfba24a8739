"""`tenure run` trains as the plain script does, and a fault changes nothing that it leaves."""

import pytest
from script_runs import BOTH, LIGHTNING, TRAINER, assert_close, assert_same, fired, outcome

from harness import Lab, wait_for

slow = pytest.mark.slow
IN_ORDER = (
    "--train_sampling_strategy sequential --dataloader_drop_last --per_device_eval_batch_size 3"
)
STREAM = "--stream --max_steps 12"


def steady(metrics):
    return [
        {k: v for k, v in row.items() if not k.endswith(("second", "runtime"))} for row in metrics
    ]


def cases(*rows):
    return [
        pytest.param(
            *row[:3], marks=row[3:], id=f"{row[0].script.stem}-{row[1]}{row[2].replace(' ', '')}"
        )
        for row in rows
    ]


@pytest.mark.parametrize(
    ("framework", "ranks", "more"),
    cases(
        (TRAINER, 1, "--patience 1"),
        (TRAINER, 1, "--eval_on_start --eval_strategy epoch --save_strategy epoch", slow),
        (TRAINER, 2, "", slow),
        (TRAINER, 2, IN_ORDER, slow),
        (TRAINER, 1, STREAM, slow),
        (LIGHTNING, 1, "--epochs 9 --patience 1"),
        (LIGHTNING, 2, "", slow),
        (LIGHTNING, 1, "--manual", slow),
        (LIGHTNING, 2, "--manual", slow),
        (LIGHTNING, 1, "--stream", slow),
        (LIGHTNING, 2, "--sharded", slow, pytest.mark.sharded),
    ),
)
def test_it_leaves_what_the_plain_script_leaves(tmp_path, framework, ranks, more):
    with Lab(tmp_path / "plain") as plain, Lab(tmp_path / "ours") as lab:
        framework.run_plainly(plain, ranks, more)
        framework.run(lab, ranks, more)
        assert_close(outcome(lab), outcome(plain))
        assert not lab.events("warning", "failure")
        if "patience" in more:
            assert lab.events("completed")[0]["step"] < lab.events("started")[0]["total_steps"]


@pytest.mark.parametrize(
    ("framework", "ranks", "more"),
    cases(
        (TRAINER, 2, ""),
        (TRAINER, 1, "--eval_on_start", slow),
        (TRAINER, 3, "--num_train_epochs 5", slow),
        (TRAINER, 1, STREAM, slow),
        (TRAINER, 2, STREAM, slow),
        (LIGHTNING, 2, ""),
        (LIGHTNING, 1, "", slow),
        (LIGHTNING, 2, "--manual", slow),
        (LIGHTNING, 2, "--stream", slow),
        (LIGHTNING, 2, "--sharded", slow, pytest.mark.sharded),
    ),
)
def test_kills_in_a_step_an_evaluation_a_save_and_the_tail_change_nothing(
    tmp_path, framework, ranks, more
):
    more = f"{framework.random} {more}"
    with Lab(tmp_path / "clean") as clean, Lab(tmp_path / "killed") as lab:
        framework.run(clean, ranks, more)
        framework.run(lab, ranks, f"{more} --kills")
        assert fired(lab) == framework.faults
        assert len(lab.events("recovered")) == len(framework.faults)
        assert not lab.events("warning")
        assert_same(outcome(lab), outcome(clean))
        assert steady(lab.metrics()) == steady(clean.metrics())
        assert any(name.startswith("loss") for row in lab.metrics() for name in row)
        if framework is TRAINER:  # Nothing was read again to get back.
            loads, calm = ((each.path / "loaded").read_text().split() for each in (lab, clean))
            assert "stream" in more or len(loads) == len(calm)


@slow
@pytest.mark.parametrize("framework", BOTH)
@pytest.mark.parametrize("ranks", [1, 2])
def test_stop_and_the_same_command_change_nothing(tmp_path, framework, ranks):
    with Lab(tmp_path / "clean") as clean, Lab(tmp_path / "stopped") as lab:
        framework.run(clean, ranks, framework.random)
        framework.start(lab, ranks, more := f"{framework.random} --gate 4")
        wait_for((lab.path / "at-step").exists)
        stopping = lab.client.stop()
        lab.client.status()
        (lab.path / "open-step").touch()
        stopping.wait()
        assert "stopped at step" in lab.finish()
        assert "exact)" in framework.run(lab, ranks, more)
        assert_same(outcome(lab), outcome(clean))
        assert "already completed" in framework.run(lab, ranks, more)


@slow
@pytest.mark.parametrize(
    ("framework", "longer", "steps"),
    [(TRAINER, "--num_train_epochs 5", [15, 15]), (LIGHTNING, "--epochs 5", 15)],
)
def test_a_finished_run_goes_on_for_more_epochs_on_fewer_ranks(tmp_path, framework, longer, steps):
    with Lab(tmp_path) as lab:
        framework.run(lab, 2)
        assert "split differently" in framework.run(lab, 1, longer)
        told = outcome(lab)["told"]
        assert told["steps"] == steps
        assert sum(str(event).startswith("epoch") for event in told["events"]) == 5
