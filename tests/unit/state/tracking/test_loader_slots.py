"""A loader's batches travel in slots, mean what they mean in torch, and outlive their consumer."""

import collections
import os
import pickle
import random
import signal
import time

import numpy as np
import pytest
import torch
from resuming import begin
from torch.utils.data import DataLoader, _utils, default_collate

from harness import gone, wait_for
from tenure.actors.runtime.descriptors import shared_memory
from tenure.data.slots import batch_slots
from tenure.state.tracking import loader_lane, loader_process, loader_workers

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
LARGE = 1 << 18  # This many floats are lent, and not copied.
Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture(autouse=True)
def warnings(monkeypatch):
    told = []
    monkeypatch.setattr(loader_process, "_WORK_PER_CAPTURE", 0)
    monkeypatch.setattr(loader_process, "_REST_PER_CAPTURE", 0)
    monkeypatch.setattr(DataLoader, "_get_iterator", DataLoader._get_iterator)
    monkeypatch.setattr(batch_slots, "_present", None)
    monkeypatch.setattr(loader_workers, "_warn", [])
    loader_workers.install(told.append)
    yield told
    for each in list(loader_workers._iterators):
        each._shutdown_workers()


class Loads:
    """Calls a function for each sample, and can note the index in a file."""

    def __init__(self, load, length=12, log=None):
        self.load, self.length, self.log = load, length, log

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.log:
            with open(self.log, "a") as file:
                print(index, file=file)
        return self.load(index)


def drawn(index):
    return torch.tensor([index, random.random()])


def large(index):
    return torch.full((LARGE,), float(index))


def unchanged(sample):
    return sample


def held_bytes():
    return os.fstat(batch_slots.present().file.fileno()).st_blocks * 512


class Marked(torch.Tensor):
    pass


def odd_batch(index):
    tokens, table = torch.arange(40).view(4, 10), torch.ones(2048, 2048)
    return {
        "overlapping": Pair(tokens[:, :-1], tokens[:, 1:]),
        "channels last": torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "of a table": (table[7], table[:, 7]),
        "kinds": [
            torch.ones(3).bfloat16(),
            torch.tensor(True),
            torch.empty(0, 3),
            torch.tensor(1j),
        ],
        "special": [torch.eye(3).to_sparse(), torch.ones(2).as_subclass(Marked)],
        "trained": torch.ones(2, requires_grad=True),
        "arrays": [np.eye(3).T[1:], np.broadcast_to(1, 3), np.array(["a", None]), np.ones(0)],
        "plain": [None, "text", b"bytes", {1, 2}],
    }


def test_any_batch_arrives_as_it_was_made():
    (batch,) = DataLoader(Loads(odd_batch, 1), None, num_workers=1, collate_fn=unchanged)
    made = odd_batch(0)
    assert repr(batch) == repr(made)
    assert batch["channels last"].stride() == made["channels last"].stride()
    batch["overlapping"].left[0, 1] = -1
    assert batch["overlapping"].right[0, 0] == -1
    assert all(each.flags.writeable for each in batch["arrays"])
    assert held_bytes() < 1 << 16, "a view has taken its whole table along"


def large_fields(index):
    values = torch.arange(183.0 * 183).view(183, 183) + index
    return {
        "plain": (values, values.bfloat16().repeat(2, 1), values.numpy()),
        "turned": values.T if index else values,
        "promoted": values.double() if index else values,
        "marked": values.as_subclass(Marked),
    }


def test_large_fields_are_stacked_as_torch_stacks_them():
    (batch,) = DataLoader(Loads(large_fields, 3), 3, num_workers=1)
    wanted = default_collate([large_fields(index) for index in range(3)])
    # In a worker, torch stacks into a tensor that is like the first.
    wanted["promoted"] = wanted["promoted"].float()
    torch.testing.assert_close(batch, wanted, rtol=0, atol=0, check_stride=True)


class Mixing:
    """A collator that keeps what it has stacked, as one for mixup may."""

    last = 0

    def __call__(self, samples):
        last, self.last = self.last, default_collate(samples)
        return self.last + last


def test_batches_may_be_kept_and_changed_and_the_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(batch_slots, "_MOST_LENT", 2)
    kept = [batch.add_(1) for batch in DataLoader(Loads(large, 10), num_workers=1)]
    kept += DataLoader(Loads(large, 20), num_workers=1)
    expected = [*range(1, 11), *range(20)]
    assert [each.unique().tolist() for each in kept] == [[each] for each in expected]
    assert held_bytes() < 8 * 4 * LARGE
    for _ in range(2):  # Once the loop is known to change its batches, it gets copies.
        changed = (batch.neg_() for batch in DataLoader(Loads(large), num_workers=1))
        kept = [batch for at, batch in enumerate(changed) if at % 4 == 0]
        assert [each.unique().tolist() for each in kept] == [[0], [-4], [-8]]
    assert batch_slots.present()._copies
    mixed = DataLoader(Loads(large, 8), num_workers=1, collate_fn=Mixing())
    assert [each.max().item() for each in mixed] == [0, 1, 3, 5, 7, 9, 11, 13]


def run_and_restore(tmp_path, label, load=drawn):
    """Takes a snapshot after 2 batches and has 3 more. Returns those, and a restored iterator."""
    memory, log = shared_memory("batches"), tmp_path / "loads"

    def set_up(held):
        held.loader = DataLoader(Loads(load, log=log), num_workers=2)

    batch_slots.attach(memory, "first", 1)
    held, tracker = begin(set_up)
    held.batches = iter(held.loader)
    next(held.batches), next(held.batches)
    loader_workers.on_step_ended()
    loader_workers.on_snapshot()
    snapshot = pickle.dumps(tracker.capture())
    had = [next(held.batches).tolist() for _ in range(3)]
    had += [next(held.batches).mul_(-1).neg().tolist() for _ in range(7)]
    del held.batches, tracker
    for each in list(loader_workers._iterators):
        each._shutdown_workers()
    log.write_text("")
    batch_slots.attach(memory, label, 1)
    held, tracker = begin(set_up)
    assert not tracker.restore(pickle.loads(snapshot)).misfits
    return had, held.batches, log


def test_a_restored_iterator_needs_no_workers_for_what_has_been_loaded(tmp_path):
    had, batches, log = run_and_restore(tmp_path, "first")
    loader_workers.on_snapshot()
    assert [each.tolist() for each in batches] == had
    assert log.read_text() == ""


def test_other_code_loads_its_batches_anew(tmp_path):
    had, batches, log = run_and_restore(tmp_path, "edited")
    assert [each.tolist() for each in batches] == had
    assert set(map(int, log.read_text().split())) >= set(range(2, 12))


def test_a_worker_that_has_far_to_catch_up_does_so_before_the_first_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(loader_process._Fetching, "_capture", lambda self: b"")
    monkeypatch.setattr(loader_lane, "_MANY_TASKS", 2)
    had, batches, log = run_and_restore(tmp_path, "first")
    assert next(batches).tolist() == had[0]
    assert set(map(int, log.read_text().split())) >= set(range(6))
    assert [each.tolist() for each in batches] == had[1:]


def test_a_killed_worker_is_replaced_by_one_that_gives_the_same_batches(warnings):
    data = Loads(drawn, 20)
    loader = DataLoader(data, num_workers=2, shuffle=True, generator=torch.Generator())
    loader.generator.manual_seed(0)
    expected = [each.tolist() for each in loader_workers._torchs_get_iterator(loader)]
    loader.generator.manual_seed(0)
    batches = iter(loader)
    found = [next(batches).tolist() for _ in range(3)]
    data.load = None  # The first workers do not see this, so the next must not.
    batches._workers[1].kill()
    assert found + [each.tolist() for each in batches] == expected
    assert warnings == [
        "worker 1 of a DataLoader was killed by signal 9; another goes on where it was"
    ]


def failing(index):
    if index == 1:
        raise KeyError("no such sample")
    return index if index < 3 else os._exit(7)


def test_errors_reach_the_loop_as_they_do_in_torch():
    batches = iter(DataLoader(Loads(failing), None, num_workers=1, prefetch_factor=1))
    assert next(batches) == 0
    with pytest.raises(KeyError, match="no such sample"):
        next(batches)
    assert next(batches) == 2
    with pytest.raises(RuntimeError, match="exited unexpectedly: it exited with status 7"):
        next(batches)


def test_a_worker_that_is_stuck_dies_with_its_consumer():
    reading, writing = os.pipe()

    def stuck(index):
        os.write(writing, b"%d" % os.getpid())
        time.sleep(600)

    if not (consumer := os.fork()):
        try:
            next(iter(DataLoader(Loads(stuck), num_workers=1)))
        finally:
            os._exit(1)
    os.close(writing)
    worker = int(os.read(reading, 20))
    os.close(reading)
    os.kill(consumer, signal.SIGKILL)
    os.waitpid(consumer, 0)
    wait_for(lambda: gone(worker))


def test_batches_are_pinned_by_torchs_own_thread(monkeypatch):
    """A stand-in for the accelerator marks what it was given to pin."""
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(_utils.pin_memory, "pin_memory", lambda batch, _: ("pinned", batch.max()))
    options = {"num_workers": 2, "pin_memory": True, "persistent_workers": True}
    loader = DataLoader(Loads(large, 7), **options)
    next(iter(loader))
    assert list(loader) == [("pinned", index) for index in range(7)]


@pytest.mark.cuda
def test_a_loader_whose_pinning_thread_has_ended_raises_as_torchs_does(monkeypatch):
    monkeypatch.setattr(loader_workers, "_CHECK_S", 0.01)
    pinning = loader_workers._Pinning(None)
    pinning.stop()
    with pytest.raises(RuntimeError, match="Pin memory thread exited"):
        pinning.take(0)
