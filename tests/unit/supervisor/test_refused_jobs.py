"""A job that cannot run is refused when it is declared or planned, with a message that says why."""

import numpy as np
import pytest
import torch

import tenure
from tenure.data.datasets import Datasets
from tenure.job.summary import JobSummary
from tenure.supervisor.plan import make_plan, size_slots


class Endless:
    def __getitem__(self, index):
        return index


def plan(slot_bytes=128, **changes):
    job = tenure.Job(**{"train": print, "data": range(20), "batch_size": 4, "steps": 1} | changes)
    made = make_plan(JobSummary.of(job), Datasets(job).lengths, gpus=0)
    size_slots(made, 2, slot_bytes)
    return made


@pytest.mark.parametrize(
    "name", ["batch_size", "microbatch", "ranks", "workers", "slots", "epochs"]
)
@pytest.mark.parametrize("value", [0, -1, 4.0, "4", True, torch.tensor(4.5), np.ones(2, int)])
def test_a_size_must_be_a_positive_whole_number(name, value):
    with pytest.raises(tenure.JobError, match=f"{name} must be a whole number of at least 1"):
        plan(**{name: value})


def test_a_numpy_integer_is_a_whole_number():
    assert type(plan(batch_size=np.int64(4)).schedule.ids_per_step) is int


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": -1}, "steps must be a whole number"),
        ({"steps": 1e3}, "steps must be a whole number"),
        ({"steps": None}, "either steps or epochs"),
        ({"epochs": 1}, "not both"),
        ({"train": None}, "train must be a function"),
        ({"collate": 3}, "collate must be a function"),
        ({"policy": {"retries": 1}}, "must be a tenure.Policy"),
        ({"data": []}, "the dataset is empty"),
        ({"data": list}, "the dataset is empty"),
        ({"data": range(3), "drop_last": True}, "3 samples, fewer than one batch of 4"),
        (
            {"sampler": lambda epoch, data: [1], "drop_last": True},
            "the sampler gives 1 sample, fewer than one batch",
        ),
        ({"data": {"a": 1}}, "plain dict"),
        ({"data": "train.csv"}, "plain str"),
        ({"data": lambda: None}, "has no __getitem__"),
        ({"data": lambda: torch.utils.data.DataLoader([1])}, r"or else its \.dataset"),
        ({"data": Endless(), "steps": None, "epochs": 1}, "endless, so the job needs steps"),
        ({"workers": 100_000}, "workers must be from 1 to 1024"),
        ({"slots": 3}, "too few slots: 3 cannot hold a batch of 4"),
        ({"slots": 10**13}, r"shared memory .* TiB needed, .* free; use fewer slots"),
        ({"slot_bytes": 1 << 50}, "needed, .* free; use a smaller batch"),
    ],
)
def test_a_job_that_cannot_run_is_refused(changes, message):
    with pytest.raises(tenure.JobError, match=message):
        plan(**changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"retries": -1},
        {"step_timeout": 0},
        {"sample_timeout": float("nan")},
        {"on_bad_sample": "skip"},
        {"snapshot_every": 0.5},
    ],
)
def test_a_wrong_policy_is_refused(changes):
    with pytest.raises(tenure.JobError, match=next(iter(changes))):
        tenure.Policy(**changes)
