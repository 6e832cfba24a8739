"""A live run answers what it is asked, whoever else knocks, and a SIGKILL leaves nothing of it.

The run waits in a step, under a long path. It starts cold, since its imports are examined.
"""

import json
import os
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from harness import Lab, wait_for
from tenure.supervisor.records.folder import RunFolder

JOB = """
    import multiprocessing, os, subprocess, sys, time
    import faults, threadpoolctl, torch, tenure

    def set_loose():
        os.setsid()
        time.sleep(1000)

    def start_processes(who):
        sleeper = ["sleep", "1000"]
        started = [subprocess.Popen(sleeper), subprocess.Popen(sleeper, start_new_session=True)]
        for target, args in ((time.sleep, (1000,)), (set_loose, ())):
            started.append(multiprocessing.get_context("fork").Process(target=target, args=args))
            started[-1].start()
        faults.note(who, *(process.pid for process in started))

    def data():
        start_processes("by-worker")
        pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
        print("threads:", max(torch.get_num_threads(), *pools))
        return range(100)

    def ponder():
        faults.note("pondering")
        time.sleep(1000)

    def train(run):
        start_processes("by-consumer")
        print("to stdout")
        print("to stderr", file=sys.stderr)
        for step in run.steps():
            run.log(score=step.number)
            if step.number == 3:
                ponder()

    job = tenure.Job(train=train, data=data, batch_size=4, steps=9, workers=1,
                     policy=tenure.Policy(step_timeout=1000))
"""


def start(lab):
    lab.env["OMP_NUM_THREADS"] = "2"
    lab.start(lab.write(JOB))
    lab.until(lambda status: status["step"] == 2 and (lab.path / "pondering").exists())
    return lab


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("live"), run_dir="a long name " * 15 + "/run") as lab:
        yield start(lab)


def test_status_has_the_contracts_fields(lab):
    status = json.loads(lab.tenure("status", "--json").stdout)
    assert {"microbatch", "slots", "leases", "gpus"} <= status.keys()
    fields = ("state", "step", "frontier", "generation", "ranks")
    assert [status[field] for field in fields] == ["running", 2, 8, 1, 1]
    actors = status["actors"]
    assert sorted(a["role"] for a in actors) == ["consumer", "coordinator", "ledger", "loader"]
    assert len({status["pid"], *(actor["pid"] for actor in actors)}) == 5
    assert {(actor["state"], actor["restarts"]) for actor in actors} == {("running", 0)}


def test_status_finds_the_one_live_run_and_does_not_import_torch(lab):
    command = [sys.executable, "-X", "importtime", "-m", "tenure", "status"]
    result = subprocess.run(command, env=lab.env, cwd="/", capture_output=True, text=True)
    assert "step 2 of 9" in result.stdout
    assert "score 2" in result.stdout
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy"}


def test_the_supervisor_and_the_ledger_do_not_load_torch(lab):
    for pid in (lab.process.pid, *lab.pids("ledger")):
        assert not any("libtorch" in each.path for each in psutil.Process(pid).memory_maps())


def test_rank_0s_prints_pass_through_and_the_logs_have_everyones(lab):
    assert {"to stdout", "to stderr"} <= set(lab.output.splitlines())
    assert "threads" not in lab.output
    assert "consumer-0: to stderr\n" in lab.tenure("logs").stdout
    assert "no process 'nobody'" in lab.tenure("logs", "nobody", expect=2).stdout


def test_a_workers_thread_pools_are_capped(lab):
    assert lab.tenure("logs", "loader-0").stdout == "threads: 1\n"


def test_stack_shows_the_users_code_and_disturbs_nothing(lab):
    output = lab.tenure("stack").stdout
    assert "in ponder" in output.partition("== consumer-0 ==")[2]
    assert "== ledger ==" in output
    lab.tenure("stack", "nobody", expect=2)
    assert not lab.events("failure")


def test_the_socket_is_open_to_its_owner_only(lab):
    assert stat.S_IMODE((lab.dir / "control.sock").stat().st_mode) == 0o600


@pytest.mark.parametrize(
    "garbage",
    [
        b"\xff\xfe\0\n",
        b"[1]\n",
        b'{"request": {"a": []}}\n',
        b'{"request": "workers", "count": "many"}\n',
        b'{"request": "stack", "actor": 5}\n',
        b"[" * 50_000 + b"\n",
        b"x" * 100_000,
    ],
    ids=range(7),
)
def test_garbage_gets_an_error_and_the_run_goes_on(lab, garbage):
    with RunFolder(lab.dir).dial() as connection:
        connection.sendall(garbage)
        assert json.loads(connection.makefile().readline())["status"] == 2
    assert lab.client.status()["state"] == "running"


def test_silent_vanishing_and_many_clients_keep_nobody_out(lab):
    silent = [RunFolder(lab.dir).dial() for _ in range(300)]
    for message in (b'{"request": "sta', b'{"request": "status"}\n'):
        with RunFolder(lab.dir).dial() as connection:
            connection.sendall(message)
    with ThreadPoolExecutor(60) as pool:
        assert all(pool.map(lambda _: lab.client.status()["live"], range(60)))
    for connection in silent:
        connection.close()
    assert not lab.events("warning")


def test_a_second_start_is_refused_and_moves_nothing(lab):
    assert "already live" in lab.tenure("start", "job.py", "--fresh", expect=2).stdout
    assert lab.client.status()["pid"] == lab.process.pid
    assert lab.events("started")


def test_an_idle_run_uses_no_cpu_to_speak_of(lab):
    processes = lab.processes()

    def used_s():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before_s = used_s()
    time.sleep(2)  # The span that is measured. One spinning process would use most of it.
    assert used_s() - before_s < 0.2


def test_sigkill_of_the_supervisor_leaves_nothing(tmp_path):
    with Lab(tmp_path) as lab:
        start(lab)
        noted = " ".join((lab.path / who).read_text() for who in ("by-worker", "by-consumer"))
        theirs = set(map(int, noted.split()))
        assert len(theirs & {process.pid for process in lab.processes()}) == 8
        maps = psutil.Process(lab.pids("consumer")[0]).memory_maps()
        assert any("memfd:tenure-slots" in each.path for each in maps)
        assert not any(each.path.startswith("/dev/shm") for each in maps)
        os.kill(lab.pids("loader")[0], signal.SIGSTOP)
        lab.process.kill()
        wait_for(lambda: not lab.processes(), 5)
        assert "the supervisor died" in lab.tenure("status").stdout
