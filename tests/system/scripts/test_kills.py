"""Kills in a step, an evaluation, a save and the code after training change no bit of a script.

The scripts have dropout and shuffle their data here, so every generator must come back too.
"""

import pytest
from cluster import Hosts
from script_runs import (
    BOTH,
    LIGHTNING,
    TRAINER,
    WITH_FRAMEWORKS,
    assert_same,
    fired,
    outcome,
    undisturbed_on_two_ranks,
)

from harness import Lab

pytestmark = WITH_FRAMEWORKS
slow = pytest.mark.slow
STREAM = "--stream --max_steps 12"


def steady(metrics):
    """The rows without the values that depend on the clock."""
    return [
        {k: v for k, v in row.items() if not k.endswith(("second", "runtime"))} for row in metrics
    ]


def loads(lab):
    return len((lab.path / "loaded").read_text().split())


def assert_kills_change_nothing(lab, clean, framework, ranks, more=""):
    framework.run(lab, ranks, f"{framework.random} {more} --kills")
    assert fired(lab) == framework.faults
    assert len(lab.events("recovered")) == len(framework.faults)
    assert not lab.events("warning")
    assert_same(outcome(lab), outcome(clean))
    assert steady(lab.metrics()) == steady(clean.metrics())
    assert any(name.startswith("loss") for row in lab.metrics() for name in row)


@pytest.mark.parametrize(
    ("framework", "more"),
    [(TRAINER, "--eval_on_start"), (LIGHTNING, "")],
    ids=["trainer", "lightning"],
)
def test_a_killed_rank_ends_with_the_bits_of_an_inline_run(tmp_path, framework, more):
    with Lab(tmp_path / "inline") as inline, Lab(tmp_path / "killed") as lab:
        framework.run(inline, 1, f"{framework.random} {more}", "--inline")
        assert_kills_change_nothing(lab, inline, framework, 1, more)


@slow
@pytest.mark.parametrize("framework", BOTH)
def test_kills_change_nothing_on_two_ranks(tmp_path, tmp_path_factory, framework):
    clean = undisturbed_on_two_ranks(tmp_path_factory, framework)
    with Lab(tmp_path) as lab:
        assert_kills_change_nothing(lab, clean, framework, 2)
        if framework is TRAINER:  # Nothing was read again to get back.
            assert loads(lab) == loads(clean)


@slow
@pytest.mark.parametrize(
    ("framework", "ranks", "more"),
    [
        pytest.param(TRAINER, 3, "--num_train_epochs 5", id="trainer on three ranks"),
        pytest.param(TRAINER, 1, STREAM, id="trainer on a stream"),
        pytest.param(TRAINER, 2, STREAM, id="trainer on a shared stream"),
        pytest.param(LIGHTNING, 2, "--manual", id="lightning manual"),
        pytest.param(LIGHTNING, 2, "--stream", id="lightning on a shared stream"),
        pytest.param(LIGHTNING, 2, "--sharded", id="lightning sharded", marks=pytest.mark.sharded),
    ],
)
def test_kills_change_nothing_in_other_kinds_of_training(tmp_path, framework, ranks, more):
    with Lab(tmp_path / "clean") as clean, Lab(tmp_path / "killed") as lab:
        framework.run(clean, ranks, f"{framework.random} {more}")
        assert_kills_change_nothing(lab, clean, framework, ranks, more)
        if framework is TRAINER and more != STREAM:
            assert loads(lab) == loads(clean)


@slow
@pytest.mark.hosts
@pytest.mark.parametrize("framework", BOTH)
def test_two_killed_hosts_give_the_bits_of_two_ranks(tmp_path, tmp_path_factory, framework):
    clean = undisturbed_on_two_ranks(tmp_path_factory, framework)
    with Hosts(tmp_path, 2) as hosts:
        out = "--output_dir" if framework is TRAINER else "--out", hosts[0].path / "out"
        arguments = *framework.command(2, framework.random), *out, "--kills"
        for node, lab in enumerate(hosts.labs):
            lab.env["LAB"] = str(hosts[0].path)
            lab.start(framework.script, *hosts.flags(node), "--", *arguments, command="run")
        hosts.finish()
        assert fired(hosts[0]) == framework.faults
        assert_same(outcome(hosts[0]), outcome(clean))
