"""A warm standby makes a restart quick, and changes nothing else."""

import contextlib
import json
import os
import signal
import socket

import pytest
from cluster import Hosts
from devices import lab_for
from operating import notes
from sharded_runs import newest, whole

from harness import JOBS, LIMITS, Lab, gone, same_bits, wait_for
from tenure.supervisor.policy.delay import PARTS

JOB = JOBS / "standing.py"
slow = pytest.mark.slow


def standbys(lab):
    status = lab.until(lambda status: status["standby"] == "ready")
    return [helper["pid"] for helper in status["helpers"] if helper["role"] == "standby"]


def begin(lab, *quirks, ranks=1):
    lab.start(JOB, "--standby", "warm", "--ranks", ranks, "--", *quirks)
    wait_for((lab.path / "at-step").exists)


def kill_and_finish(lab):
    (lab.path / "killed").touch()
    os.kill(lab.pids("consumer")[-1], signal.SIGKILL)
    wait_for(lambda: lab.events("failure"))
    (lab.path / "open-step").touch()
    lab.finish()


def assert_as_if_calm(lab, clean):
    assert lab.metrics() == clean.metrics()
    for key in ("state", "run_state"):
        assert same_bits(whole(newest(lab))[key], whole(newest(clean))[key])


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("clean")) as lab:
        lab.tenure("start", JOB, "--standby", "none", "--", "calm")
        yield lab


def test_it_rehearses_quietly_takes_over_and_is_followed_by_another(tmp_path, clean):
    with Lab(tmp_path) as lab:
        begin(lab, "large")
        saved = (lab.dir / "first.pt").stat()
        (first,) = standbys(lab)
        assert (str(first), "1", "True") in notes(lab, "steps")
        assert (lab.dir / "first.pt").stat() == saved
        assert os.sched_getscheduler(first) == os.SCHED_BATCH

        os.kill(first, signal.SIGKILL)
        wait_for(lambda: lab.events("standby_lost"))
        (second,) = standbys(lab)
        kill_and_finish(lab)
        assert notes(lab, "ended") == [(str(second),)]
        assert notes(lab, "priority") == [(str(os.SCHED_OTHER), str(os.nice(0)))]
        assert lab.output.splitlines().count("step 1") == 1 and "step 12" in lab.output
        (recovered,) = lab.events("recovered")
        assert recovered["cause"] == "killed by SIGKILL"
        assert tuple(recovered["parts"]) == PARTS
        assert sum(recovered["parts"].values()) == pytest.approx(recovered["seconds"], abs=1e-3)
        assert not lab.events("warning")
        assert_as_if_calm(lab, clean)


@pytest.mark.parametrize(
    ("quirk", "event", "words"),
    [
        ("reading", "standby", "waits at run.state"),
        ("drawing", "warning", "train().counter, which cannot be taken back"),
        pytest.param("breaking", "warning", "left the loop", marks=slow),
        pytest.param("once", "warning", "restarts will run the set-up themselves", marks=slow),
    ],
)
def test_a_job_that_cannot_be_rehearsed_says_so_and_keeps_its_bits(
    tmp_path, clean, quirk, event, words
):
    with Lab(tmp_path) as lab:
        begin(lab, quirk)
        wait_for(lambda: any(words in each["message"] for each in lab.events(event)))
        ready = standbys(lab) if quirk != "once" else []
        assert not notes(lab, "ended")
        kill_and_finish(lab)
        assert [int(pid) for (pid,) in notes(lab, "ended")] == ready or quirk == "once"
        assert_as_if_calm(lab, clean)


def test_the_default_standby_warms_up_as_far_as_nothing_outside_can_tell(tmp_path, clean):
    with Lab(tmp_path) as lab, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as reports:
        with contextlib.chdir(lab.path):  # The whole path may be too long for a socket.
            reports.bind("reports")
        reports.settimeout(90)
        lab.env["TENURE_LIMITS"] = json.dumps(LIMITS | {"warm_after_s": 0})
        lab.start(JOB, "--", "sending")
        lab.until(lambda status: status["standby"] == "warming")
        (lab.path / "open-early").touch()
        assert [int(reports.recv(9)) for _ in range(7)] == [1, 2, 3, 4, 5, 6, 7]
        (lost,) = wait_for(lambda: lab.events("standby_lost"))
        assert lost["cause"] == "the job calls socket.sendto"
        standbys(lab)
        wait_for((lab.path / "at-step").exists)
        kill_and_finish(lab)
        assert [int(reports.recv(9)) for _ in range(6)] == [7, 8, 9, 10, 11, 12]
        (_, standby) = notes(lab, "set-ups")[1:]  # The restart has run no set-up of its own.
        assert notes(lab, "ended") == [standby] and not lab.events("warning")
        assert_as_if_calm(lab, clean)


@slow
def test_a_standby_is_replaced_once_the_run_has_compiled_for_any_shape(tmp_path):
    with Lab(tmp_path) as lab:
        begin(lab, "varying")
        (first,) = standbys(lab)
        (lab.path / "open-step").touch()
        wait_for(lambda: len(lab.events("standby")) == 2)
        (second,) = standbys(lab)
        general = dict(notes(lab, "general"))
        assert (general[str(first)], general[str(second)]) == ("False", "True")


def test_running_out_of_memory_beside_it_ends_the_standby_and_halves_nothing(tmp_path, clean):
    with Lab(tmp_path) as lab:
        begin(lab, "hungry")
        (standby,) = standbys(lab)
        (lab.path / "open-step").touch()
        lab.finish()
        assert (lab.path / "fired-memory").exists() and not lab.events("halved")
        assert (str(standby),) not in notes(lab, "ended")
        assert "no memory for a warm standby" in lab.events("warning")[0]["message"]
        assert_as_if_calm(lab, clean)


def test_a_replacement_warms_up_first_and_a_pause_leaves_no_standby(tmp_path):
    with Lab(tmp_path) as lab:
        job = lab.write(source := JOB.read_text())
        lab.start(job, "--standby", "warm", "--", "calm", "endless")
        (old,) = standbys(lab)
        job.write_text(
            source.replace("RATE = 0.05", "RATE = 0.01").replace("EXTRA = False", "EXTRA = True")
        )
        request = lab.client.replace()
        result = request.wait(90)
        assert any("warming" in update for update in request.progress)
        assert "optimizer lr: 0.05 → 0.01" in result["changes"] and gone(old)
        (consumer,) = lab.pids("consumer")
        assert (str(consumer), "1", "True") in notes(lab, "steps")
        assert standbys(lab) != [consumer]
        lab.client.pause().wait(90)
        lab.until(lambda status: all(each["role"] != "standby" for each in status["helpers"]))
        lab.tenure("stop")
        (row,) = [row for row in lab.metrics() if row["step"] == result["step"] + 1]
        assert row["extra"] == 1 and row["seen"] == row["steps"] == row["step"]


@pytest.mark.parametrize(
    ("place", "quirk"),
    [
        pytest.param(("cpu", 2), "sharded", marks=[pytest.mark.sharded, slow]),
        (("cpu", 2), "reading"),
        pytest.param(("cpu", 2), "compiled", marks=slow),
        pytest.param(("cuda", 1), "compiled", marks=[pytest.mark.cuda, slow]),
        pytest.param(("cuda", 2), "sharded", marks=pytest.mark.cuda),
    ],
)
def test_standbys_take_over_on_several_ranks(tmp_path, place, quirk):
    with lab_for(tmp_path / "clean", place) as clean, lab_for(tmp_path / "rough", place) as lab:
        lab.env["TMPDIR"] = clean.env["TMPDIR"]  # Torch's compiler keeps its cache there.
        clean.tenure("start", JOB, "--ranks", lab.ranks, "--", "calm", quirk)
        begin(lab, quirk, ranks=lab.ranks)
        ready = standbys(lab)
        assert lab.events("standby")[0]["rehearsed"] == (quirk != "reading")
        kill_and_finish(lab)
        assert {int(pid) for (pid,) in notes(lab, "ended")} >= set(ready)
        assert_as_if_calm(lab, clean)


@slow
@pytest.mark.hosts
def test_standbys_take_over_on_several_hosts(tmp_path):
    with Lab(tmp_path / "clean") as clean, Hosts(tmp_path, 2, "--standby", "warm") as hosts:
        clean.tenure("start", JOB, "--ranks", 2, "--", "calm")
        hosts.start_all(job=JOB)
        ready = [standbys(lab) for lab in hosts.labs]
        wait_for(lambda: hosts[0].events("standby") and (hosts[1].path / "at-step").exists())
        os.kill(hosts[1].pids("consumer")[0], signal.SIGKILL)
        for lab in hosts.labs:
            (lab.path / "open-step").touch()
        hosts.finish()
        assert [[int(pid) for (pid,) in notes(lab, "ended")] for lab in hosts.labs] == ready
        assert_as_if_calm(hosts[0], clean)
