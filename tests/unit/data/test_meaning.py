"""A job's data means what it would mean without Tenure."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    Sampler,
    TensorDataset,
    get_worker_info,
    random_split,
)

import tenure
from tenure.data.datasets import Datasets
from tenure.data.lane import END
from tenure.job.kinds import SourceKind
from tenure.job.summary import JobSummary
from tenure.supervisor.plan import make_plan


def job(data, **options):
    return tenure.Job(**({"train": print, "data": data, "steps": 9} | options))


def built(make, names=("held",)):
    sets = {name: (lambda name=name: make(name)) for name in names}
    evaluation = tenure.Evaluation(data=sets, batch_size=4)
    datasets = Datasets(job(lambda: make("train"), batch_size=4, evaluation=evaluation))
    return [items_of(datasets, name) for name in ("", *names)]


def items_of(datasets, source="", epoch=0):
    stream, items = datasets.sources[source], []
    if stream.kind is not SourceKind.STREAMED:
        return [stream.dataset[at] for at in range(stream.size)]
    for number in range(stream.lanes):
        lane = stream.at(number, epoch, 0, lambda lane: None)
        with lane.active():
            items += itertools.takewhile(lambda item: item is not END, iter(lane.take, None))
    return items


def by_sklearn():
    from sklearn.model_selection import train_test_split

    return train_test_split(np.arange(100), test_size=0.2)


def by_mask():
    is_held = np.random.default_rng().random(100) < 0.2
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def by_shuffle():
    random.Random().shuffle(rows := list(range(100)))
    return rows[:80], rows[80:]


@pytest.mark.parametrize(
    "split", [lambda: random_split(range(100), [80, 20]), by_sklearn, by_mask, by_shuffle]
)
@pytest.mark.parametrize("form", [list, iter])
def test_a_split_without_a_seed_holds_out_what_is_not_trained_on(split, form):
    def make(name):
        rows = [(int(each), each % 2, torch.ones(3)) for each in split()[name == "held"]]
        if name == "train":
            random.shuffle(rows)  # A draw that the other set does not make.
        return form(rows)

    trained, held = ({row[0] for row in rows} for rows in built(make))
    assert held and not trained & held and len(trained | held) == 100


def test_two_evaluation_sets_from_one_split_do_not_overlap():
    def make(name):
        return range(5) if name == "train" else random_split(range(40), [20, 20])[name == "b"]

    _, a, b = built(make, ("a", "b"))
    assert sorted(a + b) == list(range(40))


class Procedural:
    def __init__(self, count):
        self.count, self.base = count, random.getrandbits(30)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.from_numpy(np.random.default_rng(self.base + index).random(3)), index


@pytest.mark.parametrize(
    "make", [lambda n: TensorDataset(torch.randn(n, 16), torch.arange(n)), Procedural]
)
@pytest.mark.parametrize("count", [20, 64])
def test_samples_that_are_made_at_random_are_not_made_again_for_the_evaluation(make, count):
    sets = built(lambda name: make(64 if name == "train" else count), ("a", "b"))
    assert len({tuple(x.tolist()) for rows in sets for x, _ in rows}) == 64 + 2 * count


@pytest.fixture
def rows():
    import datasets

    return datasets.Dataset.from_dict({"id": range(200)}).to_iterable_dataset(num_shards=4)


@pytest.mark.parametrize("in_loader", [True, False])
def test_what_a_stream_skips_is_what_its_twin_takes(rows, in_loader):
    def ids(stream):
        given = job(DataLoader(stream, 8)) if in_loader else job(stream, batch_size=8)
        return [row["id"] for row in items_of(Datasets(given))]

    for whole in (rows, rows.shuffle(seed=1, buffer_size=10)):
        wanted = [[row["id"] for row in part] for part in (whole.take(40), whole.skip(40))]
        found = ids(whole.take(40)), ids(whole.skip(40))
        assert sorted(found[0] + found[1]) == list(range(200))
        assert list(found) == wanted or not in_loader


def test_a_loaders_workers_are_its_streams_lanes(rows):
    lanes = [Datasets(job(DataLoader(rows, 8, num_workers=n))).lengths.lanes[""] for n in (0, 2)]
    assert lanes == [1, 2] and Datasets(job(rows, batch_size=8)).lengths.lanes[""] == 4


def test_a_stream_in_a_loader_with_no_workers_sees_none_and_shuffles_anew():
    class Shuffled(IterableDataset):
        def __init__(self):
            self.order = random.Random(3)

        def __iter__(self):
            assert get_worker_info() is None
            return iter(self.order.sample(range(20), 20))

    datasets = Datasets(job(DataLoader(Shuffled(), 4, worker_init_fn=lambda _: 1 / 0)))
    assert list(Shuffled()) == items_of(datasets) != items_of(datasets, epoch=1)


class Scaling(DataLoader):
    def __iter__(self):
        return (batch / 255 for batch in super().__iter__())


class Half(Sampler):
    num_replicas = 2

    def __iter__(self):
        return iter(range(0, 8, 2))


def test_a_loader_whose_data_the_loop_would_not_get_is_refused():
    import webdataset

    held = tenure.Evaluation(data=Scaling(range(8), 4))
    for given, words in (
        (job(Scaling(range(8), 4)), "Scaling has its own __iter__"),
        (job(range(8), batch_size=4, evaluation=held), "Scaling has its own __iter__"),
        (job(DataLoader(range(8), 4, sampler=Half())), "only one rank's part"),
        (job(webdataset.WebLoader(range(8), num_workers=1), batch_size=4), "WebLoader's own"),
    ):
        with pytest.raises(tenure.JobError, match=words):
            JobSummary.of(given)
            Datasets(given)


class Forever(Sampler):
    def __init__(self, length=None):
        self.length = length

    def __len__(self):
        return self.length or len(None)

    def __iter__(self):
        generator = torch.Generator().manual_seed(4)
        while True:
            yield from torch.randperm(20, generator=generator).tolist()


@pytest.mark.parametrize("length", [None, 20, 10**15])
def test_an_endless_sampler_gives_its_own_indices_at_any_place(length):
    wanted = list(itertools.islice(Forever(length), 300_004))
    datasets = Datasets(job(DataLoader(range(20), 4, sampler=Forever(length))))
    assert datasets.lengths.epoch is None
    for first in (0, 4094, 300_000, 8):
        assert [index for index, _ in datasets.training.look_up(first, 4)] == wanted[
            first : first + 4
        ]


def test_an_endless_sampler_that_draws_is_not_disturbed_by_the_loads():
    def indices(epoch, dataset):
        return iter(lambda: random.randrange(20), None)

    one, other = (Datasets(job(range(20), batch_size=4, sampler=indices)) for _ in range(2))
    list(other.training.look_up(0, 4))
    random.random()
    assert list(one.training.look_up(9000, 9)) == list(other.training.look_up(9000, 9))


def test_an_endless_batch_sampler_gives_its_own_lists():
    class Lists(BatchSampler):
        pass

    source = Datasets(job(DataLoader(range(20), batch_sampler=Lists(Forever(), 3, False)))).training
    wanted = list(itertools.islice(Lists(Forever(), 3, False), 2000))
    assert [source.bundle(at).indices for at in (0, 17, 1999, 1)] == [
        wanted[at] for at in (0, 17, 1999, 1)
    ]


def test_a_long_epoch_is_not_taken_for_an_endless_one_and_epochs_need_an_end():
    long = RandomSampler(range(20), replacement=True, num_samples=100_000)
    assert Datasets(job(DataLoader(range(20), 4, sampler=long))).lengths.epoch == 100_000
    given = job(DataLoader(range(20), 4, sampler=Forever()), steps=None, epochs=1)
    with pytest.raises(tenure.JobError, match="endless, so the job needs steps"):
        make_plan(JobSummary.of(given), Datasets(given).lengths, 0)


def test_the_last_short_batch_is_kept_and_whole_epochs_stay_on_the_fast_path():
    def schedule(count):
        given = job(range(count), batch_size=64)
        return make_plan(JobSummary.of(given), Datasets(given).lengths, 0).schedule

    assert (schedule(100).epoch_steps, schedule(10).epoch_steps) == (2, 1)
    assert schedule(128).is_regular and not schedule(100).is_regular
