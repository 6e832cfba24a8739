"""Which datasets may get threads by default."""

import io

import pytest
import torch

from tenure.actors.worker.threads import shareable


class Plain(torch.utils.data.Dataset):
    def __init__(self, transform=None, held=None):
        self.rows, self.transform, self.held = torch.ones(4, 2), transform, held

    def __getitem__(self, index):
        return self.transform(self.rows[index]) if self.transform else self.rows[index]


def scales(row):
    return row * 2


def scales_in_place(row):
    row *= 2


@pytest.mark.parametrize("dataset", [Plain(), torch.utils.data.Subset(Plain(scales), [0])])
def test_a_dataset_that_only_reads_what_it_holds_is_shareable_until_that_changes(dataset):
    dependencies = shareable(dataset)
    dataset[0]
    assert not dependencies.have_changed()
    getattr(dataset, "dataset", dataset).rows.numpy()[0] = 5
    assert dependencies.have_changed()


UNSHAREABLE = {
    "more than reading": lambda: Plain(scales_in_place),
    "file": lambda: Plain(held=io.BytesIO()),
    "too large": lambda: Plain(held=[{}] * 200_000),
}


@pytest.mark.parametrize("name", UNSHAREABLE)
def test_a_dataset_whose_loads_could_affect_each_other_is_not_shareable(name):
    assert shareable(UNSHAREABLE[name]()) is None


def test_a_client_that_is_made_for_threads_may_be_shared():
    assert shareable(Plain(held=pytest.importorskip("urllib3").PoolManager()))
