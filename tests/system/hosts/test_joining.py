"""How hosts find each other, and which are refused."""

import re
import subprocess
import sys

import pytest
from cluster import Hosts, reserved_port
from operating import edit, same_state

from harness import Lab, wait_for
from tenure import JobError
from tenure.supervisor.cluster import Cluster, find_cluster, interface_towards
from tenure.supervisor.node.profile import version
from tenure.supervisor.records.folder import RunFolder, write_json

pytestmark = pytest.mark.hosts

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
        folder.checkpoint(int(name[-1])).touch()
        write_json(folder.record, record)

    def steps(folder):
        return [step for step, _ in folder.reachable_checkpoints()]

    assert steps(RunFolder(tmp_path / "node-1")) == [1]
    assert steps(RunFolder(tmp_path / "node-1", one_of_several=True)) == [2, 1]
    assert steps(RunFolder(tmp_path)) == [2]


def test_hosts_that_disagree_are_all_refused_with_each_difference_named(tmp_path):
    with Hosts(tmp_path, 2) as hosts:
        edit(hosts[0])
        edit(hosts[1], SEED=3, BATCH=10, LENGTH=50)
        hosts.start_all()
        for output in hosts.finish(2):
            assert "the seed is 3 on host 1 and 0 on host 0" in output
            assert "the batch size is 10 on host 1 and 8 on host 0" in output
            assert "the dataset length is 50 on host 1 and 40 on host 0" in output
            assert "the job code (job.py) differs" in output


@pytest.mark.slow
def test_another_version_of_tenure_is_refused(tmp_path):
    with Hosts(tmp_path, 2) as hosts:
        hosts.edit()
        hosts[1].write("Name: tenure\nVersion: 99.0\n", "site/tenure-99.0.dist-info/METADATA")
        hosts[1].env["PYTHONPATH"] += f":{hosts[1].path / 'site'}"
        hosts.start_all()
        for output in hosts.finish(2):
            assert f"the Tenure version is 99.0 on host 1 and {version()} on host 0" in output


@pytest.mark.slow
def test_a_job_that_one_host_cannot_import_is_refused_on_the_others(tmp_path):
    with Hosts(tmp_path, 2) as hosts:
        edit(hosts[0])
        hosts[1].write("import faults; faults.gate('import'); import missing")
        hosts.start_all()
        hosts[0].until(lambda status: status["hosts"][1]["pid"])
        (hosts[1].path / "open-import").touch()
        assert all("No module named 'missing'" in output for output in hosts.finish(2))


@pytest.mark.slow
@pytest.mark.parametrize(("present", "absent"), [(0, "host 1 of 2"), (1, "host 0")])
def test_a_host_that_never_arrives_gives_a_timeout(tmp_path, present, absent):
    with Hosts(tmp_path, 2, "--host-timeout", 2) as hosts:
        hosts.edit()
        hosts.start(present)
        message = f"timed out: {absent} did not arrive at 127.0.0.1:{hosts.port} within 2 s"
        assert message in hosts[present].finish(1)
        assert not hosts[present].processes()


@pytest.mark.slow
def test_a_hosts_own_slow_start_does_not_use_up_its_wait(tmp_path):
    with Hosts(tmp_path, 2) as hosts:
        hosts.edit()
        slow = "import sys, time; time.sleep(4 * ('boot(' in sys.orig_argv[-1]))"
        hosts[1].env["PYTHONPATH"] += f":{hosts[1].write(slow, 'site/sitecustomize.py').parent}"
        hosts.start(0)
        hosts[0].until(lambda status: status.get("phase") == "waiting for hosts")
        hosts.start(1, "--host-timeout", 3)
        hosts[0].until(lambda status: status["hosts"][1]["name"])
        assert "timed out" not in hosts[1].output


@pytest.mark.slow
def test_a_detached_start_returns_while_it_waits_and_can_be_stopped(tmp_path):
    with Hosts(tmp_path, 2) as hosts:
        hosts.edit()
        hosts[0].tenure("start", "job.py", *hosts.flags(0), "--detach")
        assert re.search(r"waiting for host 1: \d+ s left", hosts[0].tenure("status").stdout)
        hosts[0].tenure("stop")
        wait_for(lambda: not hosts[0].processes())


def launch_both(lab, command_and_env):
    launched = [
        subprocess.Popen(
            list(map(str, command)),
            cwd=lab.path,
            env=lab.env | env,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        for command, env in map(command_and_env, (0, 1))
    ]
    outputs = [process.communicate()[0] for process in launched]
    assert [process.returncode for process in launched] == [0, 0], outputs
    return outputs


@pytest.mark.slow
def test_torchrun_and_srun_share_one_run_folder_which_one_host_can_continue(tmp_path):
    with Lab(tmp_path / "shared") as lab, Lab(tmp_path / "one") as one, reserved_port() as port:
        start = lab.argv("start", edit(lab, PACE_S=0))
        torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 1
        meeting = "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port, "--no-python"
        outputs = launch_both(
            lab, lambda n: ([*torchrun, "--node-rank", n, *meeting, *start, "--steps", 10], {})
        )
        assert all("2 ranks of 2 hosts" in output for output in outputs)
        assert not list(lab.dir.glob("node-1/checkpoints/*"))

        # As if the hosts had disks of their own, and the node ranks had been dealt anew.
        (lab.dir / "checkpoints").rename(lab.dir / "node-1" / "checkpoints")
        srun = SRUN | {"SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NUM_TASKS": "2"}
        srun |= {"SLURM_STEP_NODELIST": "127.0.0.[1-2]", "MASTER_PORT": str(port)}
        outputs = launch_both(
            lab, lambda n: ([*start, "--steps", 20], srun | {"SLURM_NODEID": str(n)})
        )
        assert all("continuing from step 10" in output for output in outputs)

        assert "; exact)" in lab.tenure("start", "job.py", "--ranks", 2, "--steps", 30).stdout
        one.tenure("start", edit(one, PACE_S=0), "--ranks", 2, "--steps", 30)
        assert same_state(lab.checkpoint(), one.checkpoint())

        lab.tenure("start", "job.py", "--fresh", "--steps", 1)
        assert "continuing from step 1 " in lab.tenure("start", "job.py", "--steps", 2).stdout
