"""A script's `DataLoader` gives torch's batches through faults, and loads none of them twice."""

import collections
import os
import shutil
import signal

import pytest
from script_runs import (
    WITH_ENGINE,
    assert_recovered,
    assert_same,
    edit,
    fired,
    outcome,
    plain_outcome,
    start,
    supervise,
)

from harness import JOBS, Lab, wait_for

pytestmark = WITH_ENGINE
SCRIPT = JOBS / "loading_script.py"


def loads(lab):
    """Counts how often each sample of the first epoch has been loaded."""
    lines = map(str.split, (lab.path / "loads").read_text().splitlines())
    return collections.Counter(int(index) for epoch, index in lines if epoch == "0")


def test_batches_outlive_their_consumer_and_a_dead_worker_is_replaced(tmp_path):
    plain = plain_outcome(tmp_path, SCRIPT)
    with Lab(tmp_path / "killed") as lab:
        start(lab, SCRIPT, "--gate", 6, "--faults", "worker")
        wait_for((lab.path / "at-step").exists)
        wait_for(lambda: len(loads(lab)) == 10)
        assert "batches take" in lab.tenure("status").stdout
        os.kill(lab.pids("consumer")[0], signal.SIGKILL)
        (lab.path / "open-step").touch()
        lab.finish()
        assert_same(outcome(lab), plain)
        assert fired(lab) == ["worker"] and len(lab.events("failure")) == 1
        assert "worker 1 of a DataLoader was killed by signal 9" in lab.output
        # A worker may have been killed while it wrote one of the later ones.
        had = (plain["result.pt"]["batches"][:8, 1] / 2).int().tolist()
        assert [loads(lab)[index] for index in had] == [1] * 8
        assert not lab.processes()


@pytest.mark.slow
def test_a_replacement_that_edits_the_data_gets_no_batch_of_the_old_code(tmp_path):
    with Lab(tmp_path) as lab:
        script = lab.path / "train.py"
        shutil.copy(SCRIPT, script)
        start(lab, script, "--samples", 10**4, "--epochs", 1, "--step-s", 0.1)
        lab.until(lambda now: now["step"] > 3)
        edit(script, "VERSION = 1", "VERSION = 5")
        lab.tenure("replace")
        lab.finish()
        old = lab.events("replaced")[0]["step"] + 1  # At a boundary the loop has its next batch.
        batches = outcome(lab)["result.pt"]["batches"] / 2
    assert batches[:, 0].tolist() == [1] * old + [5] * 6
    assert len(batches[:, 1].unique()) == old + 6


@pytest.mark.slow
def test_spawned_workers_go_on_too(tmp_path):
    args = "--epochs", 1, "--workers", 1
    plain = plain_outcome(tmp_path, SCRIPT, *args)  # How its workers start changes no batch.
    with Lab(tmp_path / "killed") as lab:
        supervise(lab, SCRIPT, *args, "--context", "spawn", "--faults", 4)
        assert_recovered(lab, "4")
        assert_same(outcome(lab), plain)
