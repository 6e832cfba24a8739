"""A sample depends on its ID alone, whatever the dataset or the sampler holds."""

import copy
import functools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
    random_split,
)

import tenure
from tenure.data.datasets import Datasets
from tenure.data.entropy import watching
from tenure.data.sample_seeds import SampleSeeder

MODULE_LEVEL = np.random.default_rng()


class Worker:
    def __init__(self, data, **options):
        self.warnings = []
        job = tenure.Job(train=print, data=data, batch_size=4, steps=1, **options)
        self.datasets = Datasets(job, self.warnings.append)

    def one(self, sample_id, source=""):
        index, seed = next(self.datasets.sources[source].look_up(sample_id, 1))
        SampleSeeder().seed(seed)
        return self.datasets.sources[source].fetcher()(sample_id, index, seed)

    def load(self, ids):
        indices = [index for index, _ in self.datasets.training.look_up(ids[0], len(ids))]
        together = self.datasets.training.load_in_bulk(
            ids, indices, lambda at: self.one(ids[at]), id
        )
        return together or [self.one(sample_id) for sample_id in ids]

    def epoch(self, number):
        return [index for index, _ in self.datasets.training.look_up(4 * number, 4)]


class Applying:
    def __init__(self, draw):
        self.transforms = {"train": [draw]}

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.transforms["train"][0]()


class Lazy:
    generator = None

    def __call__(self):
        self.generator = self.generator or np.random.default_rng()
        return self.generator.random()


def closure():
    generator = torch.Generator()
    return lambda: torch.rand((), generator=generator).item()


DRAWS = {
    "numpy": lambda: np.random.default_rng().random,
    "legacy numpy": lambda: np.random.RandomState().rand,
    "python": lambda: random.Random().random,
    "torch, in a closure": closure,
    "in a partial": lambda: functools.partial(lambda g: g.random(), np.random.default_rng(0)),
    "a global": lambda: lambda: MODULE_LEVEL.random(),
    "made on first use": Lazy,
}


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize(
    "wrap", [lambda d: d, lambda d: Subset(ConcatDataset([d, d]), range(4, 12))]
)
def test_a_datasets_own_generator_depends_on_the_sample_alone(name, wrap):
    one, other = (Worker(lambda: wrap(Applying(DRAWS[name]()))) for _ in range(2))
    samples = [one.one(sample_id) for sample_id in range(24)]
    assert [other.one(sample_id) for sample_id in reversed(range(24))] == samples[::-1]
    assert len(set(samples)) == 24


def test_generators_that_began_alike_stay_alike_and_a_constant_one_stays_constant():
    image, mask, other, constant = (np.random.default_rng(seed) for seed in (1, 1, 2, 3))
    draws = lambda: [g.random() for g in (image, mask, other, copy.deepcopy(constant))]  # noqa: E731
    worker = Worker(Applying(draws))
    for a, b, c, d in map(worker.one, range(8)):
        assert a == b != c and d == np.random.default_rng(3).random()


class Curriculum(Applying):
    def __init__(self):
        super().__init__(lambda: (self.epoch, self.drawn))

    def set_epoch(self, epoch):
        self.epoch, self.drawn = epoch, random.random()


@pytest.mark.parametrize(
    "sampler", [None, lambda epoch, data: data.dataset.set_epoch(9) or range(8)]
)
def test_each_sample_sees_its_own_epoch(sampler):
    parent = Curriculum()
    evaluation = tenure.Evaluation(data=Subset(parent, [0]), batch_size=1)
    worker = Worker(Subset(parent, range(8)), sampler=sampler, evaluation=evaluation)
    samples = [worker.one(sample_id) for sample_id in (17, 0, 8, 7, 16)]
    assert [epoch for epoch, _ in samples] == [2, 0, 1, 0, 2]
    assert len(set(samples)) == 3
    assert worker.one(0, "evaluation") == samples[1]


def test_set_epoch_may_not_change_the_length():
    class Growing(list):
        def set_epoch(self, epoch):
            self[:] = range(4 + epoch)

    with pytest.raises(tenure.JobError, match=r"set_epoch\(1\) changed the dataset's length"):
        Worker(Growing(range(4))).one(4)


def test_a_samplers_generator_gives_what_one_uninterrupted_loop_does():
    def make():
        return WeightedRandomSampler(torch.ones(99), 4, generator=torch.Generator().manual_seed(1))

    plain, ours = make(), make()
    epochs = [list(plain) for _ in range(12)]
    worker = Worker(range(99), sampler=lambda epoch, data: ours)
    order = [9, 10, 3, 0, 11, 1, 2, 4, 8]
    assert list(map(worker.epoch, order)) == [epochs[number] for number in order]


def test_a_sampler_that_seeds_its_generator_is_not_replayed():
    generator, calls = torch.Generator(), []

    def sampler(epoch, data):
        calls.append(epoch)
        return torch.randperm(4, generator=generator.manual_seed(epoch))

    Worker(range(4), sampler=sampler).epoch(1000)
    assert set(calls) == {0, 1000}


@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_samplers_unseeded_generator_is_the_same_in_every_start(kind):
    def start():
        with watching():
            generator = kind()
        worker = Worker(
            range(99), sampler=lambda *_: [int(99 * generator.random()) for _ in "abcd"]
        )
        return worker.epoch(0), worker.epoch(2)

    first, later = start()
    assert (first, later) == start() and first != later


class Rows:
    def __init__(self, batch=lambda rows: rows, row=lambda index: [index] * (index % 3)):
        self.batch, self.row, self.singles = batch, row, 0

    def __len__(self):
        return 4000

    def __getitem__(self, index):
        self.singles += 1
        return self.row(index)

    def __getitems__(self, indices):
        return self.batch([self.row(index) for index in indices])


def padded(rows):
    return [row + [0] * (max(map(len, rows)) - len(row)) for row in rows]


def load_all(worker):
    return [sample for at in range(0, 4000, 100) for sample in worker.load(range(at, at + 100))]


def test_a_batched_call_is_used_where_it_gives_the_same_samples():
    rows = Rows()
    assert load_all(Worker(Subset(rows, range(4000)))) == list(map(Worker(Rows()).one, range(4000)))
    assert rows.singles < 400


@pytest.mark.parametrize(
    "options",
    [
        {"batch": padded},
        {"batch": torch.tensor},
        {"row": lambda index: random.random() < 0.001},
        {"row": lambda index: MODULE_LEVEL.random() < 0.001},
    ],
    ids=["pads", "collates", "draws", "draws from its own"],
)
def test_any_other_batched_call_changes_no_sample(options):
    worker = Worker(Rows(**options))
    assert load_all(worker) == list(map(Worker(Rows(**options)).one, range(4000)))
    assert not worker.warnings


def test_a_batched_call_that_stops_agreeing_is_warned_of():
    worker = Worker(Rows(padded, lambda index: [1] * (1 + (index == 3050))), shuffle=False)
    assert sum(map(len, load_all(worker))) == 4001
    assert "has stopped agreeing" in worker.warnings[0]


def test_a_dataset_may_have_only_the_batched_call():
    class Batched(torch.utils.data.Dataset):
        def __getitems__(self, indices):
            return [10 * index for index in indices]

    assert Worker(Batched()).load(range(4)) == [0, 10, 20, 30]


def split(parent, part, seed=None):
    options = {} if seed is None else {"generator": torch.Generator().manual_seed(seed)}
    return lambda: random_split(parent(), [80, 20], **options)[part]


def numbers(first=0):
    return lambda: TensorDataset(torch.arange(first, first + 100))


@pytest.mark.parametrize(
    ("trained", "held", "warned"),
    [
        (split(numbers(), 0, 1), split(numbers(), 1, 2), True),
        (split(numbers(), 0), split(numbers(), 1), False),
        (split(numbers(), 0, 1), split(numbers(), 1, 1), False),
        (split(numbers(), 0), split(numbers(100), 1), False),
    ],
)
def test_overlapping_subsets_of_equal_parents_are_warned_of(trained, held, warned):
    worker = Worker(trained, evaluation=tenure.Evaluation(data=held, batch_size=4))
    assert ["manual_seed" in text for text in worker.datasets.lengths.warnings] == [True] * warned
