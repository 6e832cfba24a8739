"""The batch script of docs/clusters.md, under a real Slurm."""

import os
import re
import sys
from pathlib import Path

import pytest
from operating import advance, edit, same_state

from harness import ROOT, Lab, wait_for

pytestmark = pytest.mark.slurm

STEPS = 300
PACE_S = 0.5  # Until the fault, so that the run cannot complete before it.
ONE_NODE, TWO_NODES = 0, 1
both_scripts = pytest.mark.parametrize(
    "script",
    [pytest.param(ONE_NODE, id="one"), pytest.param(TWO_NODES, id="two", marks=pytest.mark.hosts)],
)


def scaled_down(script):
    """The page's script for two ranks in all, with no GPUs."""
    page = (ROOT / "docs" / "clusters.md").read_text()
    (text,) = re.findall(r"(?s)```sh\n(#!/bin/bash\n.*?)```", page)
    for pattern, smaller in {
        r" --gpus-per-node=\d+": "",
        r"--cpus-per-task=\d+": "--cpus-per-task=2",
        r"--nodes=\d+": f"--nodes={1 if script == ONE_NODE else 2}",
        r"--ranks \d+": f"--ranks {2 if script == ONE_NODE else 1}",
    }.items():
        text = re.sub(pattern, smaller, text)
    return text


class Batch:
    """One submission of a script."""

    def __init__(self, slurm, lab, script, **constants):
        self.slurm, self.lab = slurm, lab
        edit(lab, STEPS=STEPS, **{"PACE_S": PACE_S} | constants)
        lab.write(scaled_down(script), "job.sh")
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.env = {**lab.env, "SCRATCH": str(lab.path), "PATH": path}
        del self.env["TENURE_SECRET"]  # Hosts that share a home need no set-up.
        self.env["XDG_CONFIG_HOME"] = str(lab.path / "config")
        self.id = slurm.run("sbatch", "--parsable", "job.sh", cwd=lab.path, env=self.env).strip()

    def until(self, **fields):
        wanted = {f"{key}={value}" for key, value in fields.items()}
        wait_for(lambda: wanted <= set(self.slurm.run("scontrol", "show", "job", self.id).split()))

    def train(self):
        """Returns once the run is under way. Its next start will not dawdle."""
        advance(self.lab)
        edit(self.lab, STEPS=STEPS, PACE_S=0)

    def assert_continues_to(self, reference, restarts=1):
        self.until(JobState="COMPLETED", Restarts=restarts)
        assert re.search(r"continuing from step [1-9].*; exact\)", self.output)
        assert same_state(self.lab.checkpoint(), reference)

    @property
    def output(self):
        return (self.lab.path / f"slurm-{self.id}.out").read_text()


def preempt(slurm, grace_s):
    slurm.run("scontrol", "update", "PartitionName=usual", f"GraceTime={grace_s}")
    slurm.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")


@pytest.fixture
def lab(slurm, tmp_path):
    with Lab(tmp_path, "runs/job") as lab:
        yield lab
        print(*(path.read_text() for path in sorted(tmp_path.glob("slurm-*.out"))))


@pytest.fixture(scope="module")
def reference(installed_slurm, tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("undisturbed")) as lab:
        lab.tenure("start", edit(lab, STEPS=STEPS, PACE_S=0), "--ranks", 2)
        return lab.checkpoint()


@both_scripts
def test_a_job_that_runs_out_of_time_requeues_itself(slurm, lab, reference, script):
    batch = Batch(slurm, lab, script)
    batch.train()
    overlap = "srun", "--jobid", batch.id, "--overlap", "--nodes=1", "--ntasks=1"
    status = slurm.run(*overlap, "tenure", "status", "--run-dir", lab.dir, env=batch.env)
    assert status.startswith("running")

    # Slurm looks at the limits every 30 s, and then finds less than 300 s left.
    slurm.run("scontrol", "update", f"JobId={batch.id}", "TimeLimit=5")
    batch.until(Restarts=1)
    slurm.run("scontrol", "update", f"JobId={batch.id}", "TimeLimit=60")
    batch.assert_continues_to(reference)
    assert re.search(r"(?m)^stopped at step", batch.output)  # From the `tenure stop` in the trap.


@pytest.mark.hosts
def test_a_preempted_job_checkpoints_and_is_requeued(slurm, lab, reference):
    batch = Batch(slurm, lab, TWO_NODES)
    batch.train()
    preempt(slurm, grace_s=0)
    batch.assert_continues_to(reference)
    assert "DUE TO PREEMPTION" in batch.output


@both_scripts
def test_a_grace_time_requeues_but_stop_and_scancel_do_not(slurm, lab, reference, script):
    batch = Batch(slurm, lab, script)
    advance(lab)
    preempt(slurm, grace_s=600)
    batch.until(JobState="RUNNING", Restarts=1)
    assert "SIGTERM: saving a checkpoint" in batch.output

    advance(lab)
    lab.tenure("stop")
    batch.until(JobState="COMPLETED", Restarts=1)

    batch = Batch(slurm, lab, script)
    step = advance(lab)["step"]
    slurm.run("scancel", batch.id)
    batch.until(JobState="CANCELLED", Restarts=0)
    status = lab.client.status()
    assert status["state"] == "stopped" and status["checkpoint"]["step"] >= step

    Batch(slurm, lab, script, PACE_S=0).assert_continues_to(reference, restarts=0)


@pytest.mark.hosts
@pytest.mark.parametrize("node", ["n1", "n2"])
def test_the_survivor_of_a_lost_node_checkpoints(slurm, lab, reference, node):
    batch = Batch(slurm, lab, TWO_NODES)
    advance(lab)
    lab.until(lambda status: status["snapshot"] and status["snapshot"]["step"])
    batch.train()
    slurm.power_off(node)
    slurm.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
    batch.until(JobState="PENDING", Restarts=1)
    slurm.power_on(node)
    batch.assert_continues_to(reference)


def test_a_failed_run_fails_the_job(slurm, lab):
    batch = Batch(slurm, lab, ONE_NODE, BROKEN="step")
    batch.until(JobState="FAILED", ExitCode="1:0", Restarts=0)
    assert "broken step" in batch.output
