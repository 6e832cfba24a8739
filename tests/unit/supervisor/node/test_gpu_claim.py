"""Runs on one machine keep off each other's GPUs, here three GPUs of a mocked NVML."""

import multiprocessing
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from tenure.actors.template.code import Code, ModuleSource
from tenure.actors.template.script import Script
from tenure.job.errors import JobError
from tenure.supervisor.cluster import Cluster
from tenure.supervisor.launch import Launch
from tenure.supervisor.node import gpu_claim
from tenure.supervisor.node.gpu_choice import MASK, need_of, variables_for
from tenure.supervisor.node.gpus import HostGpu

GPUS = [HostGpu(index, f"GPU-{index}{index}", "Mock") for index in range(3)]
ON_CUDA, TRAINER = "model.cuda()", "from transformers import Trainer"


def code(text=None, *args, launcher="python"):
    """A script with this text, or else a job file."""
    source = ModuleSource("__main__", "train.py", (text or "").encode())
    script = Script(launcher=launcher) if text else None
    return Code(source.path, args=args, sources={source.module: source}, script=script)


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Starts a run as far as its GPUs go. Its process with ID N is seen on GPU N."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(gpu_claim, "host_gpus", lambda: GPUS)
    monkeypatch.setattr(gpu_claim, "used_by", lambda pids: {GPUS[n].uuid for n in pids if n < 3})
    monkeypatch.setattr(os, "environ", {})
    claims = []

    def start(name, job=None, ranks=1, gpus=None, mask=None, **options):
        os.environ.clear()
        os.environ.update({} if mask is None else {MASK: mask})
        job, said = job or code(), []
        journal = SimpleNamespace(say=lambda event, message, *_, **fields: said.append(message))
        gpu_claim.choose_gpus(gpus)
        launch = Launch(code=job, directory=Path(name), gpus=gpus, **options)
        claims.append(claim := gpu_claim.GpuClaim(launch, name, journal))
        seen = len(os.environ.get(MASK, "0,1,2").replace(",", ""))
        claim.take(job, ranks, seen)
        claim.keep(job, ranks, seen)
        claim.said = said
        return claim

    yield start
    for claim in claims:
        claim.release()


@pytest.mark.parametrize(
    ("text", "mask", "expected"),
    [
        ("2, 0", None, {MASK: "2,0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}),
        ("1", "2,0", {MASK: "0"}),
        ("0", "GPU-22,1", {MASK: "GPU-22"}),
        ("1", "MIG-a,MIG-b", {MASK: "MIG-b"}),
        ("none", None, {MASK: ""}),
        ("3", None, "there is no GPU 3: this machine has GPUs 0,1,2. --gpus says which"),
        ("2", "2,0", "count within CUDA_VISIBLE_DEVICES=2,0, which has GPUs 0,1"),
        ("0", "", "which has no GPU"),
        ("0,0", None, "twice"),
        *((bad, None, "takes the GPUs' numbers") for bad in ("", "-1", "0,", "all", "0-1")),
    ],
)
def test_the_flag_chooses_by_number_or_is_refused(text, mask, expected):
    if isinstance(expected, dict):
        assert variables_for(text, GPUS, mask) == expected
    else:
        with pytest.raises(JobError, match=expected):
            variables_for(text, GPUS, mask)


@pytest.mark.parametrize(
    ("job", "ranks", "expected"),
    [
        (code(), 2, [0, 1]),
        (code(ON_CUDA), 1, [0]),
        (code("import torch\nloss.backward()"), 1, []),
        (code("import model"), 1, [0]),
        (code(ON_CUDA, "--device", "cpu"), 1, []),
        (code(ON_CUDA, "--device=cuda:2"), 1, [2]),
        (code(TRAINER), 1, [0, 1, 2]),
        (code(TRAINER, launcher="torchrun"), 2, [0, 1]),
        (code(f"os.environ['{MASK}'] = '2'\n{TRAINER}"), 1, [2]),
    ],
)
def test_the_code_shows_which_gpus_it_will_use(job, ranks, expected):
    assert sorted(gpu.index for gpu in need_of(job, ranks, GPUS, {}).gpus) == expected


def test_any_gpu_of_a_mixed_machine_may_be_cudas_first():
    mixed = [*GPUS, HostGpu(3, "GPU-33", "Faster")]
    assert len(need_of(code(), 1, mixed, {}).gpus) == 4
    assert need_of(code(), 1, mixed, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}).gpus == {GPUS[0]}


def test_a_held_gpu_is_refused_unless_it_is_asked_for(start):
    first = start("first")
    with pytest.raises(JobError, match=r"GPU 0 is held by the run first. GPUs 1,2 .* `--gpus 1`"):
        start("second")
    with pytest.raises(JobError, match=r"only GPUs 1,2 are free. To share, add `--gpus 0,1,2`"):
        start("second", ranks=3)
    second = start("second", gpus="1,2")
    assert (first.numbers, second.numbers, second.said) == ([0], [1, 2], [])
    assert start("third", gpus="none").numbers == []
    for asking in (start("flag", gpus="0"), start("variable", mask="1,0")):
        assert len(asking.numbers) == len(asking.said) == 1 and "shares" in asking.said[0]
    with pytest.raises(JobError, match="would undo --gpus"):
        start("own", code(f"os.environ['{MASK}'] = '0'"), gpus="2")


def test_of_starts_in_one_moment_one_wins_and_its_death_frees_the_gpu(start):
    forking = multiprocessing.get_context("fork")
    together, outcomes = forking.Barrier(4), forking.SimpleQueue()

    def race():
        together.wait()
        try:
            outcomes.put(start("racing").numbers)
        except JobError:
            outcomes.put([])
        together.wait()  # This never ends, as the test does not come to it a second time.

    racers = [forking.Process(target=race, daemon=True) for _ in range(3)]
    for racer in racers:
        racer.start()
    together.wait()
    assert sorted(outcomes.get() for _ in racers) == [[], [], [0]]
    for racer in racers:
        racer.kill()
        racer.join()
    assert start("after").numbers == [0]


def test_a_script_holds_what_it_is_seen_to_use(start):
    trainer = start("trainer", code(TRAINER))
    trainer.observe([(1, "GPU-11")])
    on_cpu = start("cpu", code(ON_CUDA))
    on_cpu.observe([(99, None)])
    assert (trainer.numbers, on_cpu.numbers, start("job").numbers) == ([1], [], [0])
    trainer.take_for_new_code(code(TRAINER), 1, 3)
    on_cpu.take_for_new_code(code(ON_CUDA, launcher="torchrun"), 2, 3)
    assert (trainer.numbers, on_cpu.numbers) == ([1], [])
    trainer.observe([(0, "GPU-00"), (1, "GPU-11")])
    assert trainer.numbers == [0, 1] and "GPU 0 is held by the run job" in trainer.said[0]


def test_more_ranks_need_free_gpus_which_a_rollback_gives_back(start):
    start("other", gpus="2")
    run = start("run")
    with pytest.raises(JobError, match=r"GPU 2 is held by the run other. Stop or pause that run"):
        run.take_for_new_code(code(), 3, 3)
    run.take_for_new_code(code(), 2, 3)
    run.observe([(0, "GPU-00")])
    assert run.numbers == [0, 1]
    run.keep(code(), 1, 3)
    run.observe([(0, "GPU-00")])
    assert run.numbers == [0]


def test_a_paused_run_goes_on_only_once_its_gpu_is_free_again(start):
    paused = start("paused")
    with paused.serving(lambda: True, runs_code=False):
        pass
    other = start("other")
    refusal = pytest.raises(JobError, match=r"held by the run other.* `--gpus 1`")
    with refusal, paused.serving(lambda: True, runs_code=True):
        pass
    other.release()
    with paused.serving(iter([True, False]).__next__, runs_code=True):
        pass
    assert paused.numbers == [0]


def test_the_hosts_of_one_run_need_gpus_of_their_own(start):
    start("run", cluster=Cluster(2, 0, "127.0.0.1", 1))
    with pytest.raises(JobError, match=r"held by the run run \(host 0\)"):
        start("run", cluster=Cluster(2, 1, "127.0.0.1", 1))


def test_check_and_doctor_keep_to_the_free_gpus(start):
    start("live")
    with pytest.raises(JobError, match=f"put `{MASK}=0,1,2` before"):
        start("check", ranks=3, audit="trace")
    assert start("check", audit="trace").numbers == [1]
    os.environ.clear()
    assert gpu_claim.hide_held_gpus().startswith("GPU 0 is held by the run live, and GPU 1 is")
    assert os.environ[MASK] == "2"
    start("last", gpus="2")
    with pytest.raises(JobError, match=f"put `{MASK}=0` before"):
        start("check", audit="trace")
