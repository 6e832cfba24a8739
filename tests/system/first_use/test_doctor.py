"""`tenure doctor` and the GPU report pass on a sound machine, and name what fails on another."""

import contextlib
import json
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from devices import lab_for, on_cuda, run_job
from forkserver import ForkedCommand

from harness import ROOT, Lab
from tenure.cli.doctor import command, trials
from tenure.cli.doctor.finding import examine

NEED_A_GPU = {"GPUs", "mixed precision", "overlapped snapshots", "pinned transfer", "NVML", "NCCL"}
NEED_A_GPU |= {"deferred augmentation"}


@pytest.mark.slow
@pytest.mark.timeout(480)
def test_the_gpu_report_runs_on_the_cpu_and_the_doctor_finds_it_well(tmp_path):
    with Lab(tmp_path) as lab:
        argv = [sys.executable, ROOT / "benchmarks" / "gpu_report.py", "--quick"]
        subprocess.run(argv, cwd=lab.path, env=lab.env)
        report = json.loads((lab.path / "gpu-report.json").read_text())
        assert [part for part in report.values() if part["status"] != "passed"] == []
        checks = report.pop("doctor")["result"]["checks"]
        assert {each["name"] for each in checks if each["status"] != "passed"} == NEED_A_GPU
        assert all(each["detail"] and each["status"] != "failed" for each in checks)
        assert "skipped" in report.pop("tests")["output"]
        assert all(part["result"] for part in report.values())
        assert not list(Path(lab.env["TMPDIR"]).glob("tenure-doctor-*"))


@pytest.mark.slow
def test_the_doctors_trials_for_a_gpu_hold_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    runs = trials.ON_ANY_MACHINE + trials.ON_A_GPU + trials.ON_TWO_RANKS
    with contextlib.closing(trials.Trials(tmp_path, runs)) as running:
        findings = [examine(*check) for check in running.checks()]
    others = {each.name: each.detail for each in findings if each.status != "passed"}
    assert list(others) == ["NVML"], others


@pytest.mark.slow
def test_the_doctor_names_the_cause_of_a_failure(tmp_path):
    with Lab(tmp_path) as lab:
        lab.write("import torch\ntorch.optim.AdamW.step = None", "site/sitecustomize.py")
        lab.env["PYTHONPATH"] = str(lab.path / "site")
        lines = lab.tenure("doctor", expect=1).stdout.splitlines()
        assert any(line.startswith("failed   training") and "NoneType" in line for line in lines)
        assert any(line.startswith("passed   memory") for line in lines)


def test_each_trial_has_a_time_limit_of_its_own(tmp_path, monkeypatch):
    clock = threading.local()  # A thread's time passes only while it waits for its own trials.

    def sleep(seconds):
        clock.now_s = monotonic() + seconds

    def monotonic():
        return getattr(clock, "now_s", 0.0)

    def start(argv, **options):
        end_s = monotonic() + trials._LIMIT_S * (1.1 if "hanging" in argv else 0.9)
        poll = lambda: 0 if monotonic() > end_s else None  # noqa: E731
        return SimpleNamespace(poll=poll, kill=poll, wait=poll, returncode=0)

    monkeypatch.setattr(trials, "time", SimpleNamespace(monotonic=monotonic, sleep=sleep))
    monkeypatch.setattr(trials, "subprocess", SimpleNamespace(Popen=start))
    runs = ("hanging", *map(str, range(12)))
    with contextlib.closing(trials.Trials(tmp_path, runs)) as running:
        assert [words for words in runs if running._outcome(words).error] == ["hanging"]


def consult_the_doctor(lab, monkeypatch):
    """Returns the checks that have not passed. The trials are forks, which saves their imports."""
    starting = threading.Lock()

    def fork(argv, env, stdout, stderr):
        with starting:
            return ForkedCommand([w for w in argv if w != "-P"], lab.path, lab.env, stdout)

    monkeypatch.setattr(trials, "subprocess", SimpleNamespace(Popen=fork))
    for name, value in lab.env.items():
        if name.startswith("SIM_"):
            monkeypatch.setenv(name, value)
    findings = list(command._findings(lab.path))
    assert {each.name for each in findings} >= NEED_A_GPU
    return {each.name: (each.status, each.detail) for each in findings if each.status != "passed"}


@pytest.mark.parametrize("place", [on_cuda(2)])
def test_the_doctor_finds_two_gpus_well(tmp_path, monkeypatch, place):
    with lab_for(tmp_path, place) as lab:
        assert consult_the_doctor(lab, monkeypatch) == {}


@pytest.mark.sim
@pytest.mark.parametrize("place", [on_cuda(2, pytest.mark.slow)])
def test_the_doctors_trials_take_turns_on_exclusive_gpus(tmp_path, monkeypatch, place):
    with lab_for(tmp_path, place) as lab:
        lab.env["SIM_EXCLUSIVE"] = "1"
        ((name, (status, _)),) = consult_the_doctor(lab, monkeypatch).items()
    assert (name, status) == ("warm standby", "skipped")


@pytest.mark.sim
@pytest.mark.parametrize("place", [on_cuda(1, pytest.mark.slow)])
def test_the_doctors_command_finds_one_gpu_well(tmp_path, place):
    with lab_for(tmp_path, place) as lab:
        checks = json.loads(lab.tenure("doctor", "--json").stdout)["checks"]
    assert [each["name"] for each in checks if each["status"] != "passed"] == ["NCCL"]


@pytest.mark.sim
@pytest.mark.timeout(600)
@pytest.mark.parametrize("place", [on_cuda(1)])
@pytest.mark.parametrize(
    "parts",
    [["snapshots"], pytest.param(["recovery", "feeding", "rnn", "blurs"], marks=pytest.mark.slow)],
    ids=" ".join,
)
def test_the_gpu_report_runs_on_the_stand_in_driver(tmp_path, place, parts):
    with lab_for(tmp_path, place) as lab:
        script = ROOT / "benchmarks" / "gpu_report.py"
        subprocess.run([sys.executable, script, "--quick", *parts], cwd=lab.path, env=lab.env)
        report = json.loads((lab.path / "gpu-report.json").read_text())
    assert [part for part in report.values() if part["status"] != "passed"] == []
    assert list(report) == parts and all(part["result"] for part in report.values())


@pytest.mark.preloaded
@pytest.mark.parametrize("place", [on_cuda(1)])
def test_a_graph_can_be_captured_in_the_loop(tmp_path_factory, place):
    assert not run_job(tmp_path_factory, "capturing", place).events("failure")
