"""Runs the same job files on the CPU and, where there is one, on GPUs."""

import os

import pytest

from harness import JOBS, Lab, read_lines


def on_cuda(ranks):
    """A fixture parameter that `lab_for` understands."""
    return pytest.param(("cuda", ranks), id=f"cuda-{ranks}", marks=pytest.mark.cuda)


def on_cpu(ranks):
    return pytest.param(("cpu", ranks), id=f"cpu-{ranks}")


def lab_for(path, place):
    lab = Lab(path)
    lab.device, lab.ranks = place
    if lab.device == "cuda":
        import torch

        if torch.cuda.device_count() < lab.ranks:
            pytest.skip(f"needs {lab.ranks} GPUs")
        del lab.env["CUDA_VISIBLE_DEVICES"]
        lab.env = {**os.environ, **lab.env, "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    return lab


def run_job(tmp_path_factory, job, place, *args, expect=0):
    """Runs a job file to its end, and returns its lab."""
    with lab_for(tmp_path_factory.mktemp(job), place) as lab:
        lab.start(JOBS / f"{job}.py", "--ranks", lab.ranks, "--", *args)
        lab.finish(expect)
    return lab


def records(lab, kind):
    """What the job gave to `recording.record`."""
    return read_lines(lab.path / f"{kind}.jsonl")
