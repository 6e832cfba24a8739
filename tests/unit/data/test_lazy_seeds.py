"""A dataset gives the same samples whether or not the worker skips the seeding."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch

import tenure
from tenure.actors.runtime.heartbeat import Heartbeat
from tenure.actors.worker.reading import SampleReader
from tenure.data import lazy_seeds
from tenure.data.datasets import Datasets
from tenure.data.entropy import entropy, install
from tenure.data.generators import global_generators
from tenure.data.lazy_seeds import TIMED_LOADS, LazySeeder
from tenure.data.sample_seeds import SampleSeeder
from tenure.data.seeds import derive

RUN = 32
LATE = TIMED_LOADS + RUN + 3
SEEDS = [derive(number) for number in range(LATE + 2 * RUN)]


def undone(get_state, set_state, draw):
    state, value = get_state(), draw()
    set_state(state)
    return value


def forked():
    with torch.random.fork_rng(devices=[]):
        return torch.rand(1).item()


def failing():
    if (value := random.random()) < 2:
        raise ValueError(value)


_torch, _numpy, _python = global_generators()
USES = {
    "torch": lambda: torch.rand(1).item(),
    "a whole twist of torch": lambda: torch.rand(624).sum().item(),
    "numpy": lambda: np.random.randn(),
    "a whole twist of numpy": lambda: np.random.rand(312).sum(),
    "random": lambda: random.gauss(0, 1),
    "torch, reseeded": lambda: (torch.rand(1).item(), torch.manual_seed(0).initial_seed()),
    "numpy, reseeded": lambda: (np.random.rand(), np.random.seed(0)),
    "random, reseeded": lambda: (random.random(), random.seed(0)),
    "torch's state": lambda: torch.get_rng_state().numpy().tobytes(),
    "numpy's state": lambda: np.random.get_state()[1].tolist(),
    "numpy's bit generator": lambda: np.random.get_bit_generator().state["state"]["key"].tolist(),
    "random's state": lambda: random.getstate(),
    "fork_rng": forked,
    "torch's seed": lambda: torch.initial_seed(),
    "a generator without a seed": lambda: np.random.default_rng().random(),
    "torch, undone": lambda: undone(_torch.get_state, _torch.set_state, USES["torch"]),
    "numpy, undone": lambda: undone(np.random.get_state, np.random.set_state, np.random.rand),
    "random, undone": lambda: undone(_python.getstate, _python.setstate, random.random),
    "torch, copied": lambda: torch.Generator().set_state(_torch.get_state()).initial_seed(),
    "an error": failing,
}


@pytest.fixture(autouse=True)
def _all_loads_are_quick(monkeypatch):
    """It also takes back the wrappers that count torch's state reads."""
    install()  # As building any job's datasets does.
    monkeypatch.setattr(lazy_seeds, "_QUICK_S", 60.0)
    monkeypatch.setattr(entropy, "place", None)
    for module in (torch, torch.random):
        for name in ("get_rng_state", "initial_seed"):
            monkeypatch.setattr(module, name, getattr(module, name))
    lazy_seeds._count_torch_reads.cache_clear()
    yield
    lazy_seeds._count_torch_reads.cache_clear()


def load_all(use, since, is_lazy=True):
    """Returns the samples, how many loads were repeated, and whether the seeding is needed.

    The loads are taken to only read, as if they had been changed after their source was read.
    """
    lazy, calls, samples = LazySeeder(SampleSeeder(), lambda: True), Counter(), []
    assert not lazy.is_needed, "the generators are not laid out as expected on this interpreter"
    lazy.is_needed = not is_lazy

    class Dataset:
        def __getitem__(self, index):
            calls[index] += 1
            return use() if index >= since else None

    for start in range(0, len(SEEDS), RUN):
        seeds, dataset = SEEDS[start : start + RUN], Dataset()
        indices = range(start, start + len(seeds))
        unseeded = list(lazy.unseeded(dataset, [indices]))
        samples += itertools.chain(*unseeded)
        fetch = lazy.seeded(lambda _, index, seed, dataset=dataset: dataset[index], seeds)
        for index, seed in () if unseeded else zip(indices, seeds, strict=True):
            try:
                samples.append(fetch(index, index, seed))
            except ValueError as error:
                samples.append(error.args)
        _torch.set_state(_torch.get_state())  # Between two runs the states are sound.
        _python.setstate(_python.getstate())
    return samples, calls.total() - len(SEEDS), lazy.is_needed


@pytest.mark.parametrize("name", USES)
def test_a_late_use_of_a_generator_repeats_one_run_at_most_and_changes_no_sample(name):
    wanted, _, _ = load_all(USES[name], LATE, is_lazy=False)
    samples, repeated, is_needed = load_all(USES[name], LATE)
    assert (samples, is_needed) == (wanted, True)
    assert 0 < repeated <= RUN


@pytest.mark.parametrize("name", ["torch", "numpy", "random", "numpy, undone", "an error"])
def test_an_early_use_of_a_generator_repeats_no_load(name):
    use, since = USES[name], TIMED_LOADS - 1
    assert load_all(use, since) == (load_all(use, since, is_lazy=False)[0], 0, True)


def test_loads_that_need_no_seed_are_done_once():
    assert load_all(lambda: 7, 0) == ([7] * len(SEEDS), 0, False)


def test_an_error_that_owes_nothing_to_a_generator_does_not_bring_the_seeding_back():
    samples, _, is_needed = load_all(lambda: int("x"), LATE)
    assert (samples, is_needed) == (load_all(lambda: int("x"), LATE, is_lazy=False)[0], False)


def test_slow_loads_are_always_seeded(monkeypatch):
    monkeypatch.setattr(lazy_seeds, "_QUICK_S", 0.0)
    assert load_all(random.random, LATE)[1:] == (0, True)


class Rare:
    """Its loads call a function that no load has called before, from the index `LATE` on."""

    def __init__(self, late):
        self.late, self.cache = late, {}

    def __len__(self):
        return len(SEEDS)

    def __getitem__(self, index):
        return self.late(self) if index >= LATE else None


def through_reader(dataset, owns_data):
    """Returns the samples, and whether the last of them were left unseeded."""
    job = tenure.Job(train=print, data=dataset, batch_size=2, steps=1)
    reader, samples = SampleReader(Datasets(job), Heartbeat(), owns_data), []
    for start in range(0, len(SEEDS) - RUN, RUN):
        seeds = SEEDS[start : start + RUN]
        indices, source = range(start, start + RUN), reader.datasets.training
        samples += itertools.chain(*reader.unseeded(source, indices, indices, RUN))
        if not (is_unseeded := len(samples) > start):
            samples += map(reader.one_by_one(source, seeds), indices, indices, seeds)
    return samples, is_unseeded


def caches_a_draw(dataset):
    return dataset.cache.setdefault(0, torch.empty(1).normal_().item())


def draws_and_puts_back(dataset):
    return undone(_numpy.get_state, _numpy.set_state, _numpy.rand)


_python_state = _python.getstate
UNSEEN_USES = {
    "torch's generator": lambda dataset: _torch.get_state().numpy().tobytes(),
    "a copy of it": lambda dataset: torch.rand(1, generator=_torch.clone_state()).item(),
    "numpy's generator": lambda dataset: _numpy.get_state()[1].tolist(),
    "a method that was bound before": lambda dataset: _python_state(),
    "a draw that is put back": draws_and_puts_back,
    "a draw that a second load would keep": caches_a_draw,
}


@pytest.mark.parametrize("name", UNSEEN_USES)
def test_a_late_use_that_no_check_of_the_generators_could_mend_has_its_seed(name):
    wanted = through_reader(Rare(UNSEEN_USES[name]), owns_data=False)
    assert wanted[0][LATE] is not None
    assert through_reader(Rare(UNSEEN_USES[name]), owns_data=True) == wanted


@pytest.mark.parametrize("owns_data", [True, False])
def test_a_dataset_that_only_reads_ends_up_unseeded_unless_the_loop_can_change_it(owns_data):
    assert through_reader(Rare(lambda dataset: len(dataset.cache)), owns_data)[1] == owns_data
