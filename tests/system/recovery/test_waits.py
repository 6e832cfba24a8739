"""Every wait ends, or says why it has not."""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import subprocess

import psutil
import pytest
import torch
from operating import advance

import tenure
from harness import JOBS, LIMITS, Lab, gone, wait_for

JOB = JOBS / "waiting.py"
PTRACE_SEIZE, PTRACE_O_TRACEEXIT, WALL = 0x4206, 0x40, 0x40000000


@pytest.fixture
def lab(tmp_path):
    short = {"slow_s": 2, "contested_s": 0.5, "least_meeting_s": 1, "lingering_s": 0.3}
    with Lab(tmp_path) as lab:
        lab.env["TENURE_LIMITS"] = json.dumps(LIMITS | short | {"reaping_s": 2})
        yield lab


def told(lab, words):
    return wait_for(lambda: [e for e in lab.events("slow") if words in e["message"]])[0]


@pytest.mark.slow
def test_a_reader_that_stops_reading_stalls_neither_training_nor_signals(lab):
    argv = lab.argv("start", JOB, "--", "flood")
    with subprocess.Popen(argv, env=lab.env, stdout=subprocess.PIPE) as process:
        try:
            lab.until(lambda status: status["step"] > 100)  # A pipe holds six steps' lines.
            process.send_signal(signal.SIGTERM)
            process.wait(60)
        finally:
            process.kill()
    assert lab.checkpoint()["tenure"]["step"] > 100


@pytest.mark.slow
def test_a_replacement_that_hangs_gives_way_and_the_old_code_goes_on(lab):
    lab.start(JOB)
    advance(lab)
    for place, sign in (("import", "importing the new code"), ("setup", "trying the new code")):

        def hanging(place=place, sign=sign):
            request = lab.client.replace(args=[place])
            wait_for(lambda: request.poll() or sign in request.progress)
            return request

        request = hanging()
        assert lab.client.checkpoint().wait(30)["step"]
        lab.client.pause().wait(30)
        lab.client.resume().wait(30)
        if place == "import":  # It was in nobody's way until now.
            lab.client.replace(args=[]).wait(30)
        with pytest.raises(tenure.RequestFailed, match=r"newer replacement|is to pause"):
            request.wait(30)

        generation, ended = advance(lab)["generation"], len(lab.events("abandoned", "rolled_back"))
        argv = lab.argv("replace", "--", place)
        with subprocess.Popen(argv, env=lab.env, stdout=-1, stderr=-2, text=True) as client:
            assert any(sign in line for line in client.stdout)
            client.kill()
        last = wait_for(lambda n=ended: lab.events("abandoned", "rolled_back")[n:])[0]
        assert "its client has left" in last["message"]
        assert advance(lab)["generation"] == generation


@pytest.mark.parametrize(
    ("place", "what"),
    [
        pytest.param("dataset", "building the dataset", marks=pytest.mark.slow),
        ("setup", "setting up"),
    ],
)
def test_a_slow_start_is_shown_with_its_stack_and_can_be_stopped(lab, place, what):
    lab.start(JOB, "--", place)
    assert "hang_in" in "".join(told(lab, what)["stacks"].values())
    assert what in lab.client.status()["waits"]
    assert f"{what} has taken" in lab.tenure("status").stdout
    assert "hang_in" in lab.tenure("stack").stdout
    lab.tenure("stop")
    said = lab.finish()
    assert f"{what} has taken" in said and "warning" not in said and "hang_in" not in said


def test_a_stall_that_no_limit_would_soon_end_is_shown_with_its_stack(lab):
    lab.env["TENURE_LIMITS"] = json.dumps(LIMITS | {"slow_s": 0.3})

    def shown():
        stalls = [each for each in lab.events("slow") if "wait_in" in str(each.get("stacks"))]
        return {each["message"].partition(" has taken")[0] for each in stalls}

    lab.start(JOB, "--", "stalls")
    for place in ("the first step", "an evaluation", "the code outside the steps"):
        wait_for(lambda place=place: place in shown())
        assert place in lab.client.status()["waits"]
        (lab.dir / f"leave {place}").touch()
    lab.finish()


@pytest.mark.slow
def test_a_slow_load_state_dict_is_shown_with_its_stack(lab):
    lab.tenure("start", JOB, "--steps", 2)
    lab.start(JOB, "--continue", "--", "restore")
    assert "load_state_dict" in "".join(told(lab, "setting up")["stacks"].values())


@pytest.mark.slow
def test_ranks_that_never_meet_fail_in_the_end(lab):
    said = lab.tenure("start", JOB, "--ranks", 2, "--", "setup", "hurried", expect=1).stdout
    assert "while the ranks were to meet" in said and "hang_in" in said


@pytest.mark.parametrize(
    ("how", "error"), [("skip", "must make the same calls"), ("catch", "not on all ranks")]
)
def test_ranks_that_disagree_about_map_get_an_error(lab, how, error):
    assert error in lab.tenure("start", JOB, "--ranks", 2, "--", how, expect=1).stdout


@pytest.mark.slow
def test_a_rank_that_cannot_be_reaped_does_not_block_the_checkpoint(lab):
    lab.start(JOB, "--ranks", 2)
    lab.until(lambda status: (status.get("snapshot") or {}).get("step"))
    first, second = lab.pids("consumer")
    # A tracer that never collects its tracee keeps the parent from reaping it.
    if ctypes.CDLL(None).ptrace(PTRACE_SEIZE, second, 0, PTRACE_O_TRACEEXIT):
        pytest.skip("this machine forbids ptrace")
    try:
        os.kill(first, signal.SIGKILL)
        assert f"rank 1 (PID {second}) was killed and does not end" in lab.finish(expect=1)
        assert lab.checkpoint()["tenure"]["step"] > 0
    finally:
        with contextlib.suppress(OSError):
            os.kill(second, signal.SIGKILL)
            ctypes.CDLL(None).ptrace(17, second, 0, 0)  # PTRACE_DETACH
            os.waitpid(second, WALL | os.WNOHANG)
    wait_for(lambda: gone(second))


@pytest.mark.parametrize("fate", ["moved", "deleted"])
def test_the_last_checkpoint_follows_a_moved_folder_and_remakes_a_deleted_one(lab, fate):
    lab.start(JOB)
    step = advance(lab)["step"]
    lab.client.pause().wait(30)
    # The supervisor must not write into the folder, or follow it, while it is being deleted.
    lab.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: psutil.Process(lab.process.pid).status() == psutil.STATUS_STOPPED)
    if fate == "deleted":
        shutil.rmtree(lab.dir)
    else:
        lab.dir = lab.dir.rename(lab.path / "elsewhere")
    lab.process.send_signal(signal.SIGCONT)
    lab.process.send_signal(signal.SIGTERM)
    assert f"saved {lab.dir}" in lab.finish()
    assert lab.checkpoint()["tenure"]["step"] >= step


def test_the_jobs_own_files_follow_a_moved_folder(lab):
    lab.start(JOB)
    advance(lab)
    lab.dir = lab.dir.rename(lab.path / "elsewhere")
    (lab.dir / "save-now").touch()
    wait_for((lab.dir / "best.pt").exists)


@pytest.mark.cold  # The limits are read as Tenure is imported.
@pytest.mark.parametrize("text", ["10", "{", '{"hold": 1}', '{"hold_s": "1"}', '{"hold_s": -1}'])
def test_limits_that_make_no_sense_are_refused(lab, text):
    lab.env["TENURE_LIMITS"] = text
    said = lab.tenure("start", JOB, expect=1).stdout
    assert said.startswith("tenure: TENURE_LIMITS must be") and "Traceback" not in said


def test_a_run_that_cannot_save_holds_its_state_until_it_is_saved_elsewhere(lab):
    lab.start(JOB)
    advance(lab)
    step = lab.client.pause().wait(30)["step"]
    (lab.dir / "checkpoints" / f"step-{step:09d}.pt").mkdir(parents=True)  # In the file's way.
    lab.process.send_signal(signal.SIGTERM)
    assert "checkpoint --to FILE" in wait_for(lambda: lab.events("unsaved"))[0]["message"]
    assert "checkpoint --to FILE" in lab.tenure("status").stdout
    lab.tenure("checkpoint", "--to", "rescued.pt")
    assert "--from" in lab.finish()
    assert torch.load(lab.path / "rescued.pt", weights_only=True)["tenure"]["step"] == step
    said = lab.tenure("start", JOB, "--fresh", "--from", "rescued.pt", "--steps", step + 2).stdout
    assert f"completed at step {step + 2}" in said


SLOW_START = """
import os, time, torch, faults, tenure

def train(run):
    run.ignore(caches := [])
    for step in run.steps():
        if not caches and faults.exists("fired-kill"):
            time.sleep(1.5)  # As compiling would.
        caches.append(step.number)
        if step.number == 3 and faults.first_time("kill"):
            faults.inflict("kill")

job = tenure.Job(train=train, data=range(99), batch_size=2, steps=4, workers=1)
"""


def test_a_recovery_counts_its_first_step_and_says_where_the_time_went(tmp_path):
    with Lab(tmp_path) as lab:
        lab.tenure("start", lab.write(SLOW_START), "--policy", "snapshot_every=1")
        (event,) = lab.events("recovered")
        assert event["seconds"] >= event["parts"]["first step"] > 1.4
        assert lab.client.report().totals.recovering_s == event["seconds"]
        assert "first step 1." in event["message"]


SLOW_SAVE = """
import os, time, torch, tenure

def train(run):
    run.keep(weights=(weights := torch.ones(10**7)))
    for step in run.steps():
        if step.number == 2 and run.rank == 0:
            time.sleep(0.5)  # As gathering the state would.
            with open(os.devnull, "wb") as file:
                for _ in range(7):
                    torch.save(weights, file)
            time.sleep(3)  # As a slow disk would.
        torch.distributed.barrier()

job = tenure.Job(train=train, data=range(99), batch_size=2, steps=2, workers=1)
"""


def test_a_step_that_saves_its_state_to_a_slow_disk_is_not_taken_to_hang(tmp_path):
    with Lab(tmp_path) as lab:
        said = lab.tenure("start", lab.write(SLOW_SAVE), "--ranks", 2, "--policy", "step_timeout=2")
        assert "hung" not in said.stdout and not lab.events("recovered")
