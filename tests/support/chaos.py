"""A seeded soak with real processes: `python tests/support/chaos.py [--faults N] [--seed N]`.

The seed fixes the draws of victims, faults and delays. Where a fault lands is up to the scheduler.
"""

import argparse
import contextlib
import json
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from cluster import Hosts
from plain_runs import run_script
from sharded_runs import newest, whole

import tenure
from harness import JOBS, LIMITS, Lab, gone, same_bits, wait_for

JOB, SCRIPT = JOBS / "chaotic.py", JOBS / "chaotic_script.py"
PAUSE_S = 0.003
SCRIPT_POLICY = ("retries=1000000", "snapshot_every=2", "checkpoint_every=10")
FAULTS = {"SIGKILL": 12, "SIGSEGV": 5, "exception": 6, "SIGSTOP": 1}  # A stop takes 2 s to notice.
ROLES = {
    "consumer": 12,
    "loader": 4,
    "collator": 3,
    "coordinator": 3,
    "ledger": 3,
    "checkpoint_io": 12,
    "snapshot_sender": 3,
    "store_relay": 3,
    "standby": 1,
    "template": 0.5,
}
EXCEPTION = signal.SIGUSR2
HOST_DEATHS = 0.03  # Of the rounds. Starting one again takes seconds.


class Soak:
    """Strikes a live run with random faults and requests, and counts the faults that fired."""

    def __init__(self, hosts, start, seed, standby):
        self.is_warm = bool(standby)
        self.hosts = hosts
        self.start = start
        self.random = random.Random(seed)
        self.fired = Counter()
        self.moments = Counter()
        self.request = None
        self.unconfirmed = []

    def strike(self):
        """Signals one actor on one host. It does nothing if the victim has just died."""
        lab = self.random.choice(self.hosts.labs)
        status = lab.until(lambda status: True)
        live = [each for each in status["actors"] + status["helpers"] if each["pid"]]
        present = sorted({each["role"] for each in live} & ROLES.keys())
        if not present:
            return
        (role,) = self.random.choices(present, [ROLES[role] for role in present])
        pid = self.random.choice([each["pid"] for each in live if each["role"] == role])
        (fault,) = self.random.choices(list(FAULTS), FAULTS.values())
        try:
            victim = psutil.Process(pid)
            if victim.ppid() != status["pid"] or gone(pid):
                return
            if fault == "exception" and not catches(pid, EXCEPTION):
                return
            victim.send_signal(EXCEPTION if fault == "exception" else signal.Signals[fault])
        except (psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            return
        moments = [status["phase"] or "between attempts"]
        if self.request is not None and not self.request.done:
            moments.append("a request")
        self.unconfirmed.append((lab, pid, role, fault, moments))

    def confirm(self):
        """Counts the faults that have fired. An exception may be overtaken by another death."""
        for lab, pid, role, fault, moments in self.unconfirmed:
            wait_for(lambda lab=lab, pid=pid, fault=fault: gone(pid) or raised(lab, pid, fault))
            if fault != "exception" or raised(lab, pid, fault):
                self.fired[role, fault] += 1
                self.moments.update(moments)
        self.unconfirmed.clear()

    def kill_a_host(self):
        """Kills a host and starts it again. Host 0 is spared, since the run would end."""
        node = self.random.randrange(1, len(self.hosts.labs))
        self.hosts.kill(node)
        self.fired["host", "SIGKILL"] += 1
        self.start(node)

    def operate(self):
        """Sends a request without waiting for it, so that the next faults land while it runs."""
        client = self.random.choice(self.hosts.labs).client
        self.request = self.random.choice([client.replace, client.replace, client.checkpoint])()
        time.sleep(self.random.uniform(0, 0.2))

    def settle(self):
        """Waits for the request, which a fault may rightly fail, and for a new step."""
        if self.request:
            with contextlib.suppress(tenure.RequestFailed):
                self.request.wait(90)
        self.confirm()
        step = self.hosts[0].until(lambda status: True)["step"]
        for lab in self.hosts.labs:
            lab.until(lambda status: status["step"] > step + 2)
        if self.is_warm and self.random.random() < 0.7:  # Or most faults would find none ready.
            self.hosts[0].until(lambda now: now["standby"] == "ready" or now["step"] > step + 40)

    def go_back_and_stop(self):
        """Rewinds the run by a few steps, and then stops every host and starts it again."""
        leader = self.hosts[0]
        leader.client.rewind(leader.until(lambda status: status["step"] > 12)["step"] - 3).wait(90)
        self.request = None
        self.settle()
        leader.client.stop()
        self.hosts.finish()
        (stopped,) = leader.events("stopped")
        for node in range(len(self.hosts.labs)):
            self.start(node)
        leader.until(lambda status: status["step"] > stopped["step"] + 2)

    def run(self, faults):
        while self.fired.total() < faults:
            if self.random.random() < 0.25:
                self.operate()
            for _ in range(self.random.choice([1, 1, 2, 3])):  # Later ones land in the recovery.
                time.sleep(self.random.uniform(0, 0.06))
                self.strike()
            if len(self.hosts.labs) > 1 and self.random.random() < HOST_DEATHS:
                self.kill_a_host()
            self.settle()


def raised(lab, pid, fault):
    """Whether the fault is an exception, and the job has noted that this process raised it."""
    notes = lab.path / "raised"
    return fault == "exception" and notes.exists() and str(pid) in notes.read_text().split()


def catches(pid, number):
    """Whether the process has a handler for this signal."""
    mask = Path(f"/proc/{pid}/status").read_text().partition("SigCgt:")[2].split()[0]
    return int(mask, 16) >> (number - 1) & 1


def weather(hosts, faults, seed, standby, arguments, **program):
    """Takes a run through the faults, a rewind and a stop, and then lets it end."""

    def start(node):
        flags = ["--standby", "warm"] if standby == "warm" else []
        if standby == "grown":
            hosts[node].env["TENURE_LIMITS"] = json.dumps(LIMITS | {"warm_after_s": 0})
        if program["job"] == SCRIPT:
            flags += [word for policy in SCRIPT_POLICY for word in ("--policy", policy)]
        hosts.start(node, *flags, "--", 10**9, *arguments, **program)

    for node in range(len(hosts.labs)):
        start(node)
    rough = hosts[0]
    rough.until(lambda status: status["step"] > 0)
    storm = Soak(hosts, start, seed, standby)
    storm.run(faults)
    storm.go_back_and_stop()
    rough.client.pause().wait(90)
    steps = rough.client.status()["step"] + 10
    rough.client.replace(args=[str(each) for each in (steps, *arguments)]).wait(90)
    rough.client.resume()
    hosts.finish()
    wait_for(lambda: not any(lab.processes() for lab in hosts.labs), 5)
    storm.takeovers = sum(
        not each["parts"]["process group"] for each in rough.events("recovered", "replaced")
    )
    assert not any("not exact" in each["message"] for each in rough.events("warning"))
    assert not any(lab.events("substituted", "fell_back") for lab in hosts.labs)
    return storm, steps


def place(labs, ranks, kind):
    """Gives each lab a GPU for each rank, if the kind asks for that."""
    if "cuda" in kind:
        for lab in labs:
            lab.show_gpus(ranks)


def soak_script(path, ranks, faults, seed, nodes, kind, standby):
    """Raises unless a script with this many faults writes what it does with no Tenure."""
    with Hosts(path, nodes, "--ranks", ranks) as hosts, Lab(path / "plain") as plain:
        place(hosts.labs, ranks, kind)
        place([plain], ranks * nodes, kind)
        storm, steps = weather(hosts, faults, seed, standby, [PAUSE_S], job=SCRIPT, command="run")
        assert [row["step"] for row in hosts[0].metrics()] == [*range(1, steps + 1)]
        run_script(plain, ranks * nodes, SCRIPT, steps, 0, limit_s=200 + steps)
        for rank in range(ranks * nodes):
            ours, theirs = (lab.path / f"log-{rank}.txt" for lab in (hosts[rank // ranks], plain))
            assert len(theirs.read_text().splitlines()) == steps
            assert ours.read_text() == theirs.read_text(), f"rank {rank} differs"
    return storm, steps


def soak(path, ranks, faults, seed, nodes=1, kind="plain", standby=None):
    """Raises unless a run with this many faults ends as a clean one does."""
    if "script" in kind:
        return soak_script(path, ranks, faults, seed, nodes, kind, standby)
    # Hosts own whole lanes, so a stream's steps depend on how many hosts there are.
    clean_nodes = nodes if "streamed" in kind else 1
    with (
        Hosts(path, nodes, "--ranks", ranks) as hosts,
        Hosts(path / "clean", clean_nodes, "--ranks", ranks * nodes // clean_nodes) as clean_hosts,
    ):
        place(hosts.labs, ranks, kind)
        place(clean_hosts.labs, ranks * nodes // clean_nodes, kind)
        storm, steps = weather(hosts, faults, seed, standby, [PAUSE_S, kind], job=JOB)
        rough = hosts[0]
        clean_hosts.start_all("--", steps, 0, kind, job=JOB)
        clean_hosts[0].process.wait(200 + steps)  # A long storm leaves many steps to repeat.
        clean_hosts.finish()
        clean = clean_hosts[0]
        assert [row["step"] for row in rough.metrics() if "values" in row] == [*range(1, steps + 1)]
        assert rough.metrics() == clean.metrics(), "the committed samples differ"
        for lab in hosts.labs[: 1 if "sharded" in kind or "zero" in kind else None]:
            *_, last = map(whole, sorted(lab.dir.glob("checkpoints/step-*")))  # None is torn.
            for key in ("state", "run_state"):
                assert same_bits(last[key], whole(newest(clean))[key]), f"{key} differs"
    return storm, steps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=500, help="for each rank count")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 3], help="on each host")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument(
        "--kind",
        default="plain",
        help="script or any of streamed, sharded, zero, frozen, peft and compiled, and cuda, "
        "joined by +",
    )
    parser.add_argument(
        "--standby",
        choices=["warm", "grown"],
        help="warm standbys, or the default ones as they are after a run's first minute",
    )
    options = parser.parse_args()
    for ranks in options.ranks:
        folder = Path(tempfile.mkdtemp(prefix="tenure-chaos-"))
        print(f"{ranks} rank(s), seed {options.seed}, in {folder}", flush=True)
        with open(folder / "output", "w") as output, contextlib.redirect_stdout(output):
            storm, steps = soak(
                folder,
                ranks,
                options.faults,
                options.seed,
                options.nodes,
                options.kind,
                options.standby,
            )
        print(f"  {storm.fired.total()} faults, {steps} steps: same samples and bits, nothing left")
        print("  " + ", ".join(f"{' '.join(key)} {n}" for key, n in sorted(storm.fired.items())))
        if options.standby:
            print(f"  {storm.takeovers} takeovers by standbys")
        print("  during " + ", ".join(f"{key} {n}" for key, n in storm.moments.most_common()))
