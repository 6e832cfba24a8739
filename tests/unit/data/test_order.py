"""Which dataset index and which seed each sample ID has."""

import random

import numpy as np
import pytest
import torch

import tenure
from tenure.data.datasets import Datasets


class Endless:
    def __getitem__(self, index):
        return index


def datasets(data, batch_size=10, **options):
    options = {"steps": 1, "drop_last": True} | options
    return Datasets(tenure.Job(train=print, data=data, batch_size=batch_size, **options))


def indices(found, first, count):
    return [index for index, _ in found.training.look_up(first, count)]


@pytest.mark.parametrize("length", [10, 23, 4096, 4097, 20_003])
def test_an_epoch_repeats_no_sample_and_leaves_out_the_remainder(length):
    found, whole = datasets(range(length)), length // 10 * 10
    first, second = indices(found, 0, whole), indices(found, whole, whole)
    assert len(set(first) & set(range(length))) == len(set(second) & set(range(length))) == whole
    assert sorted(first) != first != second
    assert first != indices(datasets(range(length), seed=1), 0, whole)


def test_a_large_shuffle_mixes_well_and_is_never_stored():
    drawn = np.array(indices(datasets(range(10**12)), 0, 10_000)) / 10**12
    assert np.histogram(drawn, 10, (0, 1))[0].min() > 880
    assert abs(np.corrcoef(drawn[:-1], drawn[1:])[0, 1]) < 0.04


def test_without_shuffle_the_order_is_the_datasets():
    assert indices(datasets(range(23), shuffle=False), 0, 40) == [*range(20)] * 2


def test_a_sample_does_not_depend_on_how_ids_are_asked_for():
    together = list(datasets(range(5003)).training.look_up(4000, 1200))
    apart = datasets(range(5003))
    assert [next(apart.training.look_up(n, 1)) for n in reversed(range(4000, 5200))] == together[
        ::-1
    ]
    assert len({seed for _, seed in together}) == 1200


def test_an_endless_dataset_is_indexed_by_sample_id():
    found = datasets(Endless())
    assert found.lengths.epoch is None
    assert indices(found, 10**12, 5000) == [*range(10**12, 10**12 + 5000)]


@pytest.mark.parametrize(
    "sampler",
    [
        lambda epoch, data: torch.randperm(len(data))[:25],
        lambda epoch, data: np.random.randint(len(data), size=25),
        lambda epoch, data: (random.randrange(len(data)) for _ in range(25)),
        lambda epoch, data: torch.utils.data.WeightedRandomSampler([1.0] * len(data), 25),
    ],
)
def test_a_sampler_is_seeded_per_epoch(sampler):
    one, other = (datasets(range(100), sampler=sampler) for _ in range(2))
    epochs = [indices(one, 20 * epoch, 20) for epoch in range(4)]
    assert [indices(other, 20 * epoch, 20) for epoch in (3, 2, 1, 0)] == epochs[::-1]
    assert len(set(map(tuple, epochs))) == 4


def test_a_sampler_gives_the_order_and_its_substitutes():
    found = datasets(range(100), sampler=lambda epoch, data: range(epoch, 22 + epoch, 2))
    assert indices(found, 0, 20) == [*range(0, 20, 2), *range(1, 21, 2)]
    assert all(index % 2 for index, _ in found.training.look_up(10, 10, substitute=1))


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (lambda epoch, data: None, "must return an epoch's indices"),
        (lambda epoch, data: [0.5] * 10, "whole numbers"),
        (lambda epoch, data: [[0, 1]] * 10, "whole numbers"),
        (lambda epoch, data: [100] * 10, "index 100 for a dataset of 100"),
        (lambda epoch, data: [-1] * 10, "index -1"),
        (lambda epoch, data: range(10 + epoch), "11 indices for epoch 1, but 10"),
    ],
)
def test_a_wrong_sampler_is_refused(sampler, message):
    with pytest.raises(tenure.JobError, match=message):
        indices(datasets(range(100), sampler=sampler), 0, 20)


def test_each_worker_builds_the_same_dataset():
    def build():
        return [torch.rand(()).item(), np.random.rand(), random.random()]

    assert datasets(build).training.dataset == datasets(build).training.dataset
    assert datasets(build).training.dataset != datasets(build, seed=1).training.dataset
