"""A host learns its place in a run from the flags or its launcher, and finds its peers' folders."""

import pytest

from tenure import JobError
from tenure.supervisor.cluster import Cluster, find_cluster, interface_towards
from tenure.supervisor.records.folder import RunFolder, write_json

SRUN = {
    "SLURM_JOB_ID": "4711",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_NODES": "3",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_STEP_NODELIST": "gpu[08-09,12]",
    "SLURM_NODEID": "2",
}
TORCHRUN = {
    "TORCHELASTIC_RUN_ID": "none",
    "TORCHELASTIC_USE_AGENT_STORE": "True",
    "LOCAL_WORLD_SIZE": "1",
    "WORLD_SIZE": "2",
    "RANK": "1",
    "MASTER_ADDR": "head",
    "MASTER_PORT": "29500",
}


@pytest.mark.parametrize(
    ("flags", "env", "expected"),
    [
        ((None, None, None), {}, Cluster()),
        ((2, 1, "[::1]:80"), {}, Cluster(2, 1, "::1", 80)),
        ((None, None, None), SRUN, Cluster(3, 2, "gpu08", 24711)),
        ((None, None, "ib0:9"), SRUN, Cluster(3, 2, "ib0", 9)),
        (
            (None, None, None),
            SRUN | {"MASTER_ADDR": "a", "MASTER_PORT": "7"},
            Cluster(3, 2, "a", 7),
        ),
        ((None, None, None), SRUN | {"SLURM_STEP_NODELIST": "a,b[1-2]"}, Cluster(3, 2, "a", 24711)),
        ((1, None, None), SRUN, Cluster()),
        ((None, None, None), SRUN | {"SLURM_STEP_ID": "4294967290"}, Cluster()),
        ((None, None, None), {"SLURM_NNODES": "3", "SLURM_NODEID": "0"}, Cluster()),
        ((None, None, None), TORCHRUN, Cluster(2, 1, "head", 29500, has_store=True)),
        ((None, None, "head:1"), TORCHRUN, Cluster(2, 1, "head", 1)),
        ((None, None, None), TORCHRUN | SRUN, Cluster(2, 1, "head", 29500, has_store=True)),
        ((None, None, None), TORCHRUN | {"WORLD_SIZE": "1", "RANK": "0"}, Cluster()),
    ],
)
def test_the_flags_come_first_and_then_the_launcher(flags, env, expected):
    assert find_cluster(*flags, env) == expected


@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        ((2, None, "a:1"), {}, "needs --node-rank, from 0 to 1"),
        ((2, 0, None), {}, "needs --rendezvous"),
        ((2, 2, "a:1"), {}, "it cannot be 2"),
        ((None, 1, "a:1"), {}, "go with --nodes"),
        ((2, 0, "a"), {}, "must be HOST:PORT"),
        ((2, 0, "a:0"), {}, "must be HOST:PORT"),
        ((None, None, None), TORCHRUN | {"LOCAL_WORLD_SIZE": "2"}, "--nproc-per-node 1"),
        ((None, None, None), TORCHRUN | {"RANK": "x"}, "RANK must be a whole number"),
        ((None, None, None), SRUN | {"SLURM_STEP_NUM_TASKS": "6"}, "--ntasks-per-node 1"),
    ],
)
def test_flags_that_name_no_host_are_refused(flags, env, message):
    with pytest.raises(JobError, match=message):
        find_cluster(*flags, env)


def test_the_interface_is_the_one_that_leads_to_the_address():
    assert interface_towards("127.0.0.1") == "lo"
    assert interface_towards("not an address") == ""


def test_runs_of_one_host_are_unrelated_whatever_their_folders_are_called(tmp_path):
    for name, record in (("node-1", {}), ("node-2", {"leader": "x"}), ("node-3", {})):
        folder = RunFolder(tmp_path / name)
        folder.checkpoints.mkdir(parents=True)
        folder.store.path_for_step(int(name[-1])).touch()
        write_json(folder.record, record)

    def steps(folder):
        return [step for step, _ in folder.reachable_checkpoints()]

    assert steps(RunFolder(tmp_path / "node-1")) == [1]
    assert steps(RunFolder(tmp_path / "node-1", one_of_several=True)) == [2, 1]
    assert steps(RunFolder(tmp_path)) == [2]
