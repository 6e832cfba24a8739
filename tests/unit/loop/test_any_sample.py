"""Any tree of samples reaches the loop as `DataLoader` would give it, by every path."""

import collections
import functools
import os

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, default_collate

import tenure
from tenure.actors.runtime.descriptors import shared_memory
from tenure.actors.runtime.heartbeat import Heartbeat
from tenure.data.collating import Collating
from tenure.data.packing import Packed, fresh_bytes
from tenure.data.slots.handle import RingHandle, Unit
from tenure.data.slots.layout import Layout
from tenure.data.slots.loans import Loans, can_lend
from tenure.data.slots.ring import HEADER_BYTES, Ring, columnar_layout_of, slot_bytes_for
from tenure.data.slots.writing import RunWriter
from tenure.loop.batches import Stager

Pair = collections.namedtuple("Pair", "left right")
COUNT = 3
PATHS = ["as they come", "together", "packed", "spilled", "collated ahead"]
SHAPES = st.lists(st.integers(0, 3), max_size=3).map(tuple)
DTYPES = ["?", "u1", "i2", "i8", "f2", "f4", "f8", "c8"]
VIEWS = [lambda x: x, lambda x: x.T if x.ndim == 2 else x, lambda x: x[::2] if x.ndim else x]


def array(number, shape, dtype, view, is_ragged):
    shape = (number, *shape[1:]) if is_ragged and shape else shape
    values = np.random.default_rng(number).random(shape) * 99
    return view(np.asarray(values).astype(dtype))


def tensor(number, shape, dtype, view, is_ragged):
    values = torch.from_numpy(array(number, shape, "f4", VIEWS[0], is_ragged))
    return view(values.to(dtype))


def leaves(may_be_ragged):
    """Each is a function from a sample's number to its value."""
    forms = st.sampled_from(VIEWS), st.booleans() if may_be_ragged else st.just(False)
    dtypes = st.sampled_from([torch.bool, torch.int32, torch.bfloat16, torch.float32, torch.cfloat])
    atoms = [int, float, bool, np.float32, np.int8, lambda n: "é" * n, lambda n: b"\0" * n]
    atoms += [lambda n: None, lambda n: [n] * n, lambda n: np.array([str(n)])] * may_be_ragged
    atoms += [lambda n: [0.5, 2**70, "\ud800"][n], lambda n: [n] * 7 * n] * may_be_ragged
    return st.one_of(
        st.tuples(SHAPES, st.sampled_from(DTYPES), *forms).map(lambda a: lambda n: array(n, *a)),
        st.tuples(SHAPES, dtypes, *forms).map(lambda a: lambda n: tensor(n, *a)),
        st.sampled_from(atoms),
    )


def branches(children):
    def joined(kind, makers):
        return lambda n: kind([make(n) for make in makers])

    def keyed(kind):
        return lambda values: kind(zip(("x", 1, "y", "z"), values, strict=False))

    kinds = st.sampled_from([tuple, list, keyed(dict), keyed(dict), keyed(collections.OrderedDict)])
    pairs = st.builds(joined, st.just(Pair._make), st.tuples(children, children))
    return st.builds(joined, kinds, st.lists(children, max_size=4)) | pairs


def trees(may_be_ragged):
    return st.recursive(leaves(may_be_ragged), branches, max_leaves=6)


def assert_same(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(wanted, torch.Tensor):
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    elif isinstance(wanted, np.ndarray):
        np.testing.assert_array_equal(got, wanted, strict=True)
    elif isinstance(wanted, dict):
        assert_same(list(got.items()), list(wanted.items()))
    elif isinstance(wanted, list | tuple):
        for pair in zip(got, wanted, strict=True):
            assert_same(*pair)
    else:
        assert got == wanted


def deliver(samples, path, collate=None):
    """Writes them as a worker would, and reads them as the loop or a collator would."""
    size = HEADER_BYTES + 64 if path == "spilled" else slot_bytes_for(samples[0], bool(collate))
    slots, columns = shared_memory("slots"), shared_memory("columns")
    for memory in (slots, columns):
        os.ftruncate(memory.fileno(), 4 * size)
    handle = RingHandle(
        slots, shared_memory("spill"), 4, size, columns, columnar_layout_of(samples[0])
    )
    writer = RunWriter(Ring(handle), "")
    write = functools.partial(Ring(handle).write_packed, "") if path == "packed" else writer.write
    write(1, 0, samples[0])
    done = 1 + (writer.write_alike([2, 3], [1, 2], samples[1:]) if path == "together" else 0)
    for number, sample in enumerate(samples[done:], done):
        write(1 + number, number, sample)
    writer.seal()
    if handle.columnar:  # A worker may still be at this while another has begun to load.
        Ring(handle).fault_in(Layout.of(samples[0]), 1)
    job = tenure.Job(train=print, data=[0], batch_size=COUNT, steps=1, collate=collate)
    ring, unit = Ring(handle), Unit("", 0, COUNT, ((1, COUNT),), range(COUNT))
    stager = Stager(job, ring, torch.device("cpu"), Heartbeat(), collections.defaultdict(float))
    stager.loans = Loans(columns) if path == "lent" else None
    if path == "collated ahead":
        packed = Packed(Collating(job).run(lambda: ring.samples(unit, fresh_bytes), 0))
        packed.write_at(output := shared_memory("output"), 0)
        return stager.deliver("", stager.fetch(unit, output, packed.size_bytes))
    batch = stager.deliver("", stager.stage(unit, may_lend=True))
    assert path != "lent" or stager._lent_bytes or not handle.columnar
    return batch


def from_loader(samples, collate):
    return next(iter(DataLoader(samples, COUNT, collate_fn=collate)))


@pytest.mark.parametrize("path", [*PATHS, "lent"])
@settings(max_examples=150)
@given(make=trees(may_be_ragged=False))
def test_the_default_batch_is_the_loaders(path, make):
    samples = [make(number) for number in range(COUNT)]
    if path == "lent":
        if not can_lend():
            pytest.skip("needs Linux 5.14")
        samples = [(torch.full((100_000,), n + 0.0), each) for n, each in enumerate(samples)]
    collate = default_collate if path == "collated ahead" else None
    assert_same(deliver(samples, path, collate), from_loader(samples, None))


@pytest.mark.parametrize("path", PATHS)
@settings(max_examples=200)
@given(make=trees(may_be_ragged=True), first=st.integers(0, 1))
def test_a_collate_function_gets_the_samples_as_they_were(path, make, first):
    samples = [make((first + number) % COUNT) for number in range(COUNT)]
    assert_same(deliver(samples, path, list), from_loader(samples, list))


ONES = torch.ones(2)
NEARLY_ALIKE = {
    "a tensor's dtype": (ONES, ONES.long()),
    "a tensor's shape": (ONES, torch.ones(1, 2)),
    "a tensor's length": (ONES, torch.ones(3)),
    "a sparse tensor": (ONES, ONES.to_sparse()),
    "a parameter": (ONES, torch.nn.Parameter(ONES)),
    "a conjugate view": (ONES * 1j, (ONES * 1j).conj()),
    "channels last": (
        torch.zeros(1, 3, 2, 2),
        torch.arange(12.0).view(1, 3, 2, 2).to(memory_format=torch.channels_last),
    ),
    "an array's dtype": (np.ones(2), np.ones(2, "f4")),
    "an array's shape": (np.ones(2), np.ones((2, 1))),
    "an array's order": (np.ones((2, 3)), np.arange(6.0).reshape(3, 2).T),
    "a truth value": (1, True),
    "a huge number": (1, 1 << 63),
    "the keys' order": ({"a": 1, "b": 2}, {"b": 1, "a": 2}),
    "a tuple's length": ((1, 2), (1, 2, 3)),
}


@pytest.mark.parametrize("odd_ones", [1, 2])
@pytest.mark.parametrize("name", NEARLY_ALIKE)
def test_samples_that_are_written_together_keep_what_sets_them_apart(name, odd_ones):
    usual, odd = NEARLY_ALIKE[name]
    samples = [(0.5, usual)] * (COUNT - odd_ones) + [(1.5, odd)] * odd_ones
    assert_same(deliver(samples, "together", list), samples)
