"""Samples through real slots and out again, with no processes."""

import collections
import copy
import dataclasses
import os

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

import tenure
from tenure.actors.runtime.descriptors import shared_memory
from tenure.actors.runtime.heartbeat import Heartbeat
from tenure.data.slots.handle import RingHandle, Unit
from tenure.data.slots.ring import Ring, slot_bytes_for
from tenure.data.slots.writing import RunWriter
from tenure.loop.batches import Stager

Pair = collections.namedtuple("Pair", "left right")
RUNS = ((6, 2), (1, 2))


@dataclasses.dataclass
class Thing:
    name: str
    weights: object


class Slots:
    def __init__(self, first, collate=None):
        size = slot_bytes_for(first, may_vary=bool(collate))
        self.handle = RingHandle(shared_memory("slots"), shared_memory("spill"), 8, size)
        os.ftruncate(self.handle.memory.fileno(), 8 * size)
        self.writer = RunWriter(Ring(self.handle), "")
        job = tenure.Job(train=print, data=[0], batch_size=4, steps=1, collate=collate)
        seconds = collections.defaultdict(float)
        self.stager = Stager(job, Ring(self.handle), torch.device("cpu"), Heartbeat(), seconds)

    def batch(self, samples, ids=range(4)):
        for sample_id, (slot, sample) in enumerate(zip((6, 7, 1, 2), samples, strict=True)):
            self.writer.write(slot, sample_id, sample)
        self.writer.seal()
        return self.stager.deliver("", self.stager.stage(Unit("", 0, 4, RUNS, ids)))


def assert_same(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(wanted, torch.Tensor):
        torch.testing.assert_close(got, wanted.detach(), rtol=0, atol=0)
    elif isinstance(wanted, np.ndarray):
        np.testing.assert_array_equal(got, wanted, strict=True)
    elif isinstance(wanted, dict):
        assert list(got) == list(wanted)
        assert_same(list(got.values()), list(wanted.values()))
    elif isinstance(wanted, list | tuple):
        for pair in zip(got, wanted, strict=True):
            assert_same(*pair)
    elif isinstance(wanted, Thing):
        assert_same(vars(got), vars(wanted))
    else:
        assert got == wanted


STACKABLE = {
    "tensor": lambda n: torch.randn(3, 2),
    "image": lambda n: (torch.randn(3, 80, 80), n),
    "volumes": lambda n: (torch.randn(33, 33, 33), np.random.rand(129, 129), torch.randn(1)),
    "turned volumes": lambda n: (torch.randn(182, 182).T, np.random.rand(129, 129).T),
    "dtypes": lambda n: [
        (torch.rand(3) * 9).to(dtype)
        for dtype in (torch.bool, torch.uint8, torch.half, torch.bfloat16, torch.cdouble)
    ],
    "views": lambda n: (torch.randn(4, 3).T, torch.randn(9)[::2], torch.randn(1).expand(3)),
    "conjugate": lambda n: (z := torch.randn(2, dtype=torch.cfloat).conj(), z.imag),
    "no dimensions": lambda n: (torch.tensor(n), np.array(n / 2)),
    "empty": lambda n: (torch.empty(0, 3), np.empty((2, 0)), (), {}, n),
    "empty and a string": lambda n: (torch.empty(0, 3), np.empty((2, 0)), str(n)),
    "needs a gradient": lambda n: torch.randn(2, requires_grad=True),
    "parameter": lambda n: torch.nn.Parameter(torch.randn(2), requires_grad=False),
    "arrays": lambda n: (np.random.rand(2, 3).T, np.arange(6, dtype=np.int16)[::2] + n),
    "numbers": lambda n: (n, n / 3, n > 1, -(2**63) + n),
    "numpy numbers": lambda n: (np.float32(n), np.float64(n), np.int8(n), np.bool_(n)),
    "a number that changes type": lambda n: [1.5, 2, True, 4.0][n],
    "a dtype that changes": lambda n: torch.ones(2, dtype=torch.double if n else torch.float),
    "string": lambda n: "é" * n,
    "strings": lambda n: {"text": "x" * 50 * n, "raw": b"\0" * n, "pair": (str(n), torch.ones(2))},
    "nested": lambda n: {"a": [{"b": (n, torch.randn(2))}], 7: np.ones(2)},
    "keys in any order": lambda n: {"a": n, "b": 0.5} if n % 2 else {"b": 1.5, "a": n},
    "named tuple": lambda n: Pair(torch.randn(20_000), n),
    "ordered dict": lambda n: collections.OrderedDict(z=torch.randn(2), a=n),
    "user dict": lambda n: collections.defaultdict(list, ids=torch.arange(3) + n),
    "many fields": lambda n: list(range(n, n + 300)),
}
UNSTACKABLE = {
    "ragged": lambda n: (torch.randn(1 + 40 * n), np.arange(n), list(range(n))),
    "objects": lambda n: Thing(str(n), {"w": torch.randn(n + 1), "set": {n}, "none": None}),
    "huge integer": lambda n: [n, None] if n == 3 else [2 ** (40 * n), 0],
    "odd arrays": lambda n: (np.array(["a" * n]), np.array([n, None]), np.ones(2, ">f4")),
    "odd tensors": lambda n: [torch.ones(2), torch.ones(2).to_sparse(), torch.ones(2, 1), None][n],
    "another structure": lambda n: {"x": torch.ones(n)} | ({"extra": n} if n == 2 else {}),
    "late giant": lambda n: torch.randn(1000 * 1000 if n == 2 else 1000),
}


@pytest.mark.parametrize("kind", STACKABLE)
def test_the_default_batch_is_what_dataloader_gives(kind):
    samples = [STACKABLE[kind](n) for n in range(4)]
    if kind == "numpy numbers" and torch.__version__ < "2.7":  # Its own collate refuses a bool_.
        samples = [sample[:-1] for sample in samples]
    slots = Slots(samples[0])
    batch = slots.batch(samples)
    slots.batch(samples[::-1])  # The first batch must not lie in the slots.
    assert_same(batch, default_collate(samples))


@pytest.mark.parametrize("kind", STACKABLE | UNSTACKABLE)
def test_collate_gets_the_samples_as_they_were_and_owns_them(kind):
    samples = [(STACKABLE | UNSTACKABLE)[kind](n) for n in range(4)]
    slots = Slots(samples[0], collate=list)
    batch = slots.batch(samples)
    assert_same(slots.batch(samples[::-1]), samples[::-1])
    assert_same(batch, samples)


def test_ragged_samples_without_a_collate_function_ask_for_one():
    with pytest.raises(TypeError, match=r"samples 0 to 3 .* need a collate function"):
        Slots(torch.ones(1)).batch([torch.ones(n + 1) for n in range(4)])


def test_a_giants_memory_is_given_back_when_its_slot_is_reused():
    small, slots = torch.ones(1000), Slots(torch.ones(1000), collate=list)
    slots.batch([small, torch.ones(1000 * 1000), small, small])
    assert os.fstat(slots.handle.spill.fileno()).st_blocks * 512 >= 4_000_000
    slots.batch([small] * 4)
    assert os.fstat(slots.handle.spill.fileno()).st_blocks == 0


def test_a_slot_that_holds_another_sample_raises():
    with pytest.raises(RuntimeError, match="sample 4 is stale"):
        Slots(1).batch([1] * 4, ids=range(4, 8))


@pytest.mark.parametrize(
    "keep",
    [lambda x: x, lambda x: x[1, 5:9], torch.Tensor.numpy, torch.Tensor.detach, torch.from_dlpack],
)
def test_a_batch_that_is_kept_or_changed_is_the_users_own(keep):
    slots = Slots(torch.ones(20_000))
    kept = [keep(slots.batch([torch.full((20_000,), n + 0.0)] * 4).neg_()) for n in range(12)]
    assert all((batch == -n).all() for n, batch in enumerate(kept))


def test_a_batch_that_only_autograd_holds_is_not_overwritten():
    slots, weight = Slots(torch.ones(20_000)), torch.ones(20_000, requires_grad=True)
    loss = sum((slots.batch([torch.full((20_000,), n + 0.0)] * 4) * weight).sum() for n in range(4))
    loss.backward()
    assert (weight.grad == 24).all()


def test_a_dropped_batchs_memory_is_reused():
    samples, slots = [torch.ones(20_000)] * 4, Slots(torch.ones(20_000))
    assert len({slots.batch(samples).data_ptr() for _ in range(10)}) == 1


def test_the_default_device_does_not_reach_the_batches():
    samples, slots = [(torch.ones(2), torch.empty(0), "a")] * 4, Slots(0)
    with torch.device("meta"):
        batch = slots.batch(samples)
    assert_same(batch, default_collate(samples))


def test_an_object_that_moves_in_place_stays_in_the_batch():
    class Boxes:
        def to(self, device):
            self.device = device

    assert Slots(0, collate=lambda samples: Boxes()).batch([0] * 4).device.type == "cpu"


FLAT = {
    "dict": lambda n: {"x": torch.rand(n + 1, 2), "text": "é" * n, 3: None, "ids": [1, "a"] * n},
    "tuple": lambda n: (np.arange(n + 1, dtype=">i2"), b"\0" * n, torch.tensor(True), 2**70),
    "list": lambda n: ["a", np.float32(n), torch.rand(3, 2).T, torch.empty(0), np.array(["x"])],
}


@pytest.mark.parametrize("make", FLAT.values(), ids=FLAT)
def test_ragged_samples_reach_collate_as_they_were_and_are_its_own(make):
    samples = list(map(make, range(4)))
    slots = Slots(samples[0], collate=list)
    batch = slots.batch(samples)
    slots.batch(samples[::-1])
    assert_same(batch, samples)


def test_a_tensor_that_a_sample_holds_twice_stays_one():
    samples = [dict.fromkeys(["input", "label"], torch.ones(n + 1)) | {"t": ""} for n in range(4)]
    batch = Slots(samples[0], collate=list).batch(samples)
    assert all(sample["input"] is sample["label"] for sample in batch)


@pytest.mark.parametrize("is_ragged", [False, True])
def test_a_dataset_may_use_the_same_memory_for_its_next_sample(is_ragged):
    buffer, sample = torch.zeros(9), {"ids": []}

    def load(n):
        sample["ids"][:] = [n] * (9 + n * is_ragged)
        sample["x"] = buffer.fill_(n)[: 5 + n * is_ragged]
        return sample

    batch = Slots(load(0), collate=list).batch(map(load, range(4)))
    assert_same(batch, [copy.deepcopy(load(n)) for n in range(4)])


def test_ragged_samples_soon_share_one_layout_and_reach_collate_aligned():
    samples = [{"x": torch.ones(3 + n), "ids": [n] * n, "text": "é" * n} for n in range(4)]
    slots = Slots(samples[0], collate=list)
    slots.batch(samples)
    assert all(sample["x"].data_ptr() % 64 == 0 for sample in slots.batch(samples))
    assert slots.stager.ring.check("", range(4), RUNS).is_ragged
