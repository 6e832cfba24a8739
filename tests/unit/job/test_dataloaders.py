"""`Job(data=loader)`, and the arguments that say how a step is made up."""

import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    WeightedRandomSampler,
    get_worker_info,
)

import tenure
from tenure.data.datasets import Datasets
from tenure.data.indexed import EMPTY
from tenure.data.lane import END
from tenure.job.notice import Notice
from tenure.job.summary import JobSummary

NUMBERS = list(range(10))


def job_of(data, **options):
    return tenure.Job(train=print, data=data, epochs=1, **options)


def indices(job, epoch=0, places=12):
    found = Datasets(job).training.look_up(epoch * places, places)
    return [index for index, _ in found if index != EMPTY]


def items(job, number, epoch=0):
    lane = Datasets(job).training.at(number, epoch, 0, lambda lane: None)
    with lane.active():
        return list(iter(lane.take, END))


def test_a_loader_gives_its_settings():
    job = job_of(DataLoader(NUMBERS, 4, num_workers=2, collate_fn=sum))
    assert (job.batch_size, job.microbatch, job.workers, job.drop_last) == (4, None, 2, False)
    assert job.collate is sum and indices(job) == NUMBERS
    larger = job_of(DataLoader(NUMBERS, 2, shuffle=True, drop_last=True), batch_size=8)
    assert (larger.batch_size, larger.microbatch, larger.drop_last) == (8, 2, True)
    assert larger.collate is None and larger.shuffle and larger.sampler is None


def test_a_distributed_sampler_is_seen_through():
    sampler = DistributedSampler(NUMBERS, num_replicas=4, rank=3, seed=5)
    for loader in (
        DataLoader(NUMBERS, 4, sampler=sampler),
        DataLoader(NUMBERS, batch_sampler=BatchSampler(sampler, 4, False)),
    ):
        for epoch in (0, 3):
            whole = DistributedSampler(NUMBERS, num_replicas=1, rank=0, seed=5)
            whole.set_epoch(epoch)
            assert indices(job_of(loader), epoch) == list(whole)


def test_a_loaders_own_samplers_are_used():
    weighted = WeightedRandomSampler([0] * 9 + [1], 12)
    assert indices(job_of(DataLoader(NUMBERS, 4, sampler=weighted))) == [9] * 12
    job = job_of(DataLoader(NUMBERS, batch_sampler=[[1], [2, 3], [4]]), microbatches=2)
    bundles = [Datasets(job).training.bundle(n) for n in range(5)]
    assert [bundle.indices for bundle in bundles] == [[1], [2, 3], [4], [], [1]]
    assert [bundle.ends_epoch for bundle in bundles] == [False, False, True, True, False]


def test_a_loader_of_whole_batches_passes_them_on():
    job = job_of(DataLoader(torch.ones(3, 5), batch_size=None), ranks=2)
    assert (job.batch_size, job.microbatch) == (2, 1)
    assert job.collate([torch.ones(5)]).shape == (5,)


class Ranged(IterableDataset):
    def __init__(self):
        self.numbers, self.order = NUMBERS, torch.Generator().manual_seed(1)

    def __iter__(self):
        return (self.numbers[at] for at in torch.randperm(len(self.numbers), generator=self.order))


def take_own_part(worker):
    info = get_worker_info()
    info.dataset.numbers = info.dataset.numbers[worker :: info.num_workers]


def test_lanes_give_what_the_loaders_workers_do():
    loader = DataLoader(Ranged(), 5, num_workers=2, worker_init_fn=take_own_part)
    theirs = [batch.tolist() for batch in loader]
    assert [items(job_of(loader), number) for number in (0, 1)] == theirs


def test_only_a_setting_that_could_change_the_samples_is_remarked_on():
    loader = DataLoader(Ranged(), 2, num_workers=1, persistent_workers=True)
    (remark,) = JobSummary.of(job_of(loader)).warnings
    assert isinstance(remark, Notice) and "persistent_workers is not used" in remark
    tuning = {"timeout": 3, "prefetch_factor": 4, "multiprocessing_context": "spawn"}
    loader = DataLoader(NUMBERS, 2, num_workers=1, persistent_workers=True, **tuning)
    assert not JobSummary.of(job_of(loader)).warnings


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        (NUMBERS, {"batch_size": 2, "sampler": lambda *_: [[1], [2, 3]]}, "Job's batch_sampler"),
        (NUMBERS, {"batch_size": 2, "batch_sampler": print}, "leave out Job's batch_size"),
        (NUMBERS, {"batch_sampler": lambda *_: NUMBERS}, "lists of indices, not 0"),
        (NUMBERS, {"batch_sampler": lambda *_: [[1], []]}, "an empty list"),
        (NUMBERS, {"batch_sampler": lambda *_: [[10]]}, "index 10 for a dataset of 10"),
        (NUMBERS, {"batch_size": 2, "microbatches": 2}, "goes with batch_sampler"),
        (NUMBERS, {"batch_size": 2, "lanes": 2}, "lanes is for streams"),
        (NUMBERS, {}, "batch_size must be a whole number"),
        (iter(NUMBERS), {"batch_size": 2}, "give the function that makes it"),
        (Ranged(), {"batch_size": 2, "sampler": print}, "a stream has no indices"),
        (lambda: DataLoader(NUMBERS), {"batch_size": 2}, "give the loader itself"),
        (DataLoader(NUMBERS), {"sampler": print}, "has its own sampler"),
    ],
)
def test_what_cannot_work_is_refused(data, options, words):
    with pytest.raises(tenure.JobError, match=words):
        Datasets(job_of(data, **options))
