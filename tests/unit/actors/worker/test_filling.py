"""A run of quick samples is loaded together, and a bad one among them is still named alone."""

import os

import pytest
import torch

import tenure
from tenure.actors.ledger.protocol import Load
from tenure.actors.runtime.descriptors import shared_memory
from tenure.actors.runtime.heartbeat import Heartbeat
from tenure.actors.worker import filling
from tenure.actors.worker.reading import SampleReader
from tenure.data import lazy_seeds
from tenure.data.datasets import Datasets
from tenure.data.entropy import entropy
from tenure.data.packing import fresh_bytes
from tenure.data.slots.handle import RingHandle, Unit
from tenure.data.slots.ring import Ring
from tenure.job.cursor import Cursor
from tenure.job.schedule import TRAINING, Portion

COUNT, SLOT_BYTES, ODD = lazy_seeds.TIMED_LOADS, 2048, lazy_seeds.TIMED_LOADS + 100


class Numbers:
    def __init__(self, odd):
        self.odd = odd

    def __len__(self):
        return 2 * COUNT

    def __getitem__(self, index):
        return self.odd(index) if index == ODD else (torch.full((3,), index), index)


class Dying(BaseException):
    """Stands for a crash, after which only the heartbeat is left."""


def die(index):
    raise Dying


@pytest.fixture
def second_load(monkeypatch):
    """Gives a function that loads two runs, of which the second is tried without seeds."""
    monkeypatch.setattr(lazy_seeds, "_QUICK_S", 60.0)
    monkeypatch.setattr(lazy_seeds, "_count_torch_reads", lambda: None)
    monkeypatch.setattr(filling, "_PIECE_BYTES", 30 * SLOT_BYTES)
    monkeypatch.setattr(entropy, "place", None)
    memory = shared_memory("slots")
    os.ftruncate(memory.fileno(), COUNT * SLOT_BYTES)
    ring = Ring(RingHandle(memory, shared_memory("spill"), COUNT, SLOT_BYTES, None, 0))

    def load(odd, heartbeat=None):
        job = tenure.Job(train=print, data=Numbers(odd), batch_size=COUNT, steps=2, shuffle=False)
        datasets = Datasets(job)
        reader = SampleReader(datasets, heartbeat or Heartbeat(), owns_data=True)
        filler = filling.Filler(reader, ring, Portion(COUNT, 0, COUNT), print, lambda _: None)
        filler.begin_at(Cursor(), datasets.lengths)
        assert not filler.serve(Load(0, TRAINING, 0, COUNT, 0)).failures
        assert reader._lazy_seeder(datasets.training).may_skip
        failures = filler.serve(Load(0, TRAINING, COUNT, COUNT, 0)).failures
        unit = Unit(TRAINING, COUNT, COUNT, ((0, COUNT),), range(COUNT, 2 * COUNT))
        return failures, ring.samples(unit, fresh_bytes)

    return load


def assert_usual(samples):
    wanted = [([index] * 3, index) for index in range(COUNT, 2 * COUNT) if index != ODD]
    del samples[ODD - COUNT]
    assert [(tensor.tolist(), number) for tensor, number in samples] == wanted


def test_a_sample_of_another_shape_arrives_with_the_others(second_load):
    failures, samples = second_load(lambda index: {"odd": index})
    assert (failures, samples[ODD - COUNT]) == ((), {"odd": ODD})
    assert_usual(samples)


@pytest.mark.parametrize("odd", [lambda index: index // 0, lambda index: memoryview(b"")])
def test_only_the_sample_that_cannot_be_loaded_or_written_fails(second_load, odd):
    failures, samples = second_load(odd)
    assert [(each.id, each.index) for each in failures] == [(ODD, ODD)]
    assert_usual(samples)


def test_the_heartbeat_names_the_sample_at_which_a_worker_dies(second_load):
    with pytest.raises(Dying):
        second_load(die, heartbeat := Heartbeat())
    assert heartbeat._fields.tolist()[3:] == [ODD, ODD]
