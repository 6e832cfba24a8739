"""A real Slurm with the nodes n1 and n2, in namespaces of its own. No port is open outside them."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import wait_for

CONFIG = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={home}/munge.sock,cred_expire=5  # A requeued job waits this long.
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
NodeName=n1 Port=7001 CPUs=2
NodeName=n2 Port=7002 CPUs=2
PartitionName=usual Nodes=ALL Default=YES
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
SETUP = """
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # Slurm resolves no name while 127.0.0.1 is the only address.
hostname head
echo 127.0.0.1 localhost head n1 n2 > hosts
mount --bind hosts /etc/hosts
mount -t tmpfs shm /dev/shm
mungekey --keyfile munge.key
exec munged --foreground --force --socket "$PWD/munge.sock" --key-file munge.key \
    --pid-file munge.pid --seed-file munge.seed
"""
# Killing this `unshare` kills all that its command has started, as a power cut would.
MACHINE = "unshare", "--pid", "--kill-child", "--mount-proc", "bash", "-c", '"$@" & wait', "init"


class Slurm:
    def __init__(self, home):
        self.home = home
        self.daemons = {}

    def boot(self):
        (self.home / "slurm.conf").write_text(CONFIG.format(home=self.home))
        self._start("munged", "unshare", "--net", "--mount", "--uts", "bash", "-ec", SETUP)
        wait_for((self.home / "munge.sock").exists, 10)
        self._start("slurmctld", *self._inside(self.home), *MACHINE, "slurmctld", "-D")
        self.power_on("n1")
        self.power_on("n2")

    def power_on(self, node):
        self._start(node, *self._inside(self.home), *MACHINE, "slurmd", "-D", "-N", node)
        wait_for(lambda: self.run("sinfo", "-hn", node, "-o%t").strip() in ("idle", "alloc"))

    def power_off(self, name):
        daemon = self.daemons.pop(name)
        daemon.kill()
        daemon.wait()

    def run(self, *argv, cwd=None, env=None):
        argv = [*self._inside(cwd or self.home), *argv]
        result = subprocess.run(argv, env=env, text=True, capture_output=True, timeout=90)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def _inside(self, cwd):
        enter = "nsenter", f"--target={self.daemons['munged'].pid}", "--net", "--mount", "--uts"
        return *enter, "env", f"--chdir={cwd}", f"SLURM_CONF={self.home}/slurm.conf"

    def _start(self, name, *argv):
        with open(self.home / f"{name}.log", "a") as log:
            self.daemons[name] = subprocess.Popen(
                ["setpriv", "--pdeathsig=KILL", *argv], cwd=self.home, stdout=log, stderr=log
            )


@pytest.fixture(scope="session")
def installed_slurm():
    if not shutil.which("slurmctld"):
        pytest.skip("slurmctld is not installed; Debian has it in slurm-wlm")
    if os.geteuid() or subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
        pytest.skip("needs root, and the right to make namespaces")


@pytest.fixture
def slurm(installed_slurm):
    with tempfile.TemporaryDirectory() as home:  # Short enough for the daemons' sockets.
        slurm = Slurm(Path(home))
        try:
            slurm.boot()
            yield slurm
        finally:
            for name in reversed(list(slurm.daemons)):
                slurm.power_off(name)
                print(f"--- {name}\n{(slurm.home / f'{name}.log').read_text()}")
