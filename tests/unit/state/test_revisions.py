"""A `DataWatch` captures what a loop changes in its data, and a `Reviser` applies that."""

import hashlib
import sys

import pytest
import torch

import tenure
from tenure.data.datasets import Datasets
from tenure.state.revisions import DataWatch, Reviser


class Rows:
    def __init__(self):
        self.table, self.classes, self.transform = torch.zeros(1 << 16), ["cat"], None

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return self.table[index]


def hands_it_on(run):
    print(run.dataset)


def only_looks(run):
    print(len(run.dataset), run.dataset.classes)


@pytest.fixture
def warnings():
    return []


def watching(train, warnings, data=Rows):
    job = tenure.Job(train=train, data=data, batch_size=2, epochs=2)
    watch = DataWatch(job, warnings.append)
    watch.begin()
    return job, watch


def as_a_worker_has_it(job, watch, warnings):
    watch.adopt(is_training=True, packed=watch.compare(is_training=True)[1]())
    reviser = Reviser(job, watch.training, warnings.append)
    return Datasets(job, reviser=reviser).training.dataset


def test_a_revision_holds_what_has_changed_and_nothing_else(warnings):
    job, watch = watching(hands_it_on, warnings)
    dataset = watch.dataset()
    assert watch.compare(is_training=True)[0] == ""
    dataset.transform = torch.nn.Dropout(0.25)
    assert as_a_worker_has_it(job, watch, warnings).transform.p == 0.25
    assert watch.saved()["revision"].nbytes < dataset.table.nbytes / 10
    dataset.table[3] = 7
    assert as_a_worker_has_it(job, watch, warnings)[3] == 7
    assert not warnings


def test_the_key_changes_only_with_the_data(warnings):
    _, watch = watching(hands_it_on, warnings)
    keys = []
    for rate in (0.1, 0.2, 0.3):
        watch.dataset().transform = torch.nn.Dropout(rate)
        keys += [watch.compare(is_training=True)[0] for _ in range(3)]
    assert len(set(keys)) == 3


SETTINGS = None


class Scaled(Rows):
    def __init__(self):
        global SETTINGS
        super().__init__()
        SETTINGS = {"arguments": sys.argv[1:], "scale": 2, "hash": hashlib.sha256()}

    def __getitem__(self, index):
        return index * SETTINGS["scale"]


def test_what_building_the_dataset_changes_is_no_change_by_the_loop(warnings, monkeypatch):
    monkeypatch.setitem(globals(), "SETTINGS", None)
    _, watch = watching(hands_it_on, warnings, Scaled)
    watch.dataset()
    assert [watch.compare(is_training=True)[0] for _ in range(2)] == ["", ""]
    assert not warnings
    SETTINGS["scale"] = 3
    assert watch.compare(is_training=True)[0]


def test_of_a_dataset_that_is_only_looked_at_only_those_attributes_are_tracked(warnings):
    job, watch = watching(only_looks, warnings)
    watch.dataset().classes.append("dog")
    assert watch.roots()["run.dataset"] == [{"classes": ["cat", "dog"]}]
    assert as_a_worker_has_it(job, watch, warnings).classes == ["cat", "dog"]


def test_what_cannot_be_sent_is_named(warnings):
    job, watch = watching(hands_it_on, warnings)
    watch.dataset().transform = hashlib.sha256()
    assert as_a_worker_has_it(job, watch, warnings).transform is None
    assert "run.dataset.transform does not pickle" in warnings[0]


@pytest.mark.parametrize(("length", "epoch"), [({"epochs": 2}, 6), ({"steps": 20}, 64)])
def test_an_epoch_is_cut_only_if_the_job_would_reach_its_end(length, epoch):
    job = tenure.Job(train=hands_it_on, data=Rows, batch_size=2, **length)
    whole, cut = Datasets(job), Datasets(job, most_epoch_steps=3)
    assert cut.lengths.epoch == epoch
    assert list(cut.training.look_up(0, 6)) == list(whole.training.look_up(0, 6))
