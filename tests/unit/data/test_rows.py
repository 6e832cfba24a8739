"""A Hugging Face batch that stays in columns gives the samples that `__getitems__` does."""

import os

import datasets
import numpy as np
import pytest
from torch.utils.data import Subset

from tenure.actors.runtime.descriptors import shared_memory
from tenure.data.digest import digest
from tenure.data.packing import fresh_bytes
from tenure.data.rows import Rows, load_together
from tenure.data.slots.handle import RingHandle, Unit, runs_of
from tenure.data.slots.ring import Ring, columnar_layout_of, slot_bytes_for
from tenure.data.slots.writing import RunWriter

NUMBERS = np.random.default_rng(0).integers(0, 100, (12, 5000))
TABLES = {
    "small": {"ids": NUMBERS[:, :7], "label": NUMBERS[:, 0], "weight": NUMBERS[:, 1] / 7},
    "large": {"ids": NUMBERS, "mask": NUMBERS[:, :6].reshape(12, 2, 3) > 50},
    "ragged": {"ids": [list(range(1 + at)) for at in range(12)]},
    "texts": {"ids": NUMBERS[:, :7], "text": [f"row {at}" for at in range(12)]},
}


@pytest.mark.parametrize("form", ["torch", "numpy", None])
@pytest.mark.parametrize("table", TABLES)
def test_the_slots_hold_what_getitems_gives(table, form):
    whole = datasets.Dataset.from_dict(TABLES[table]).with_format(form)
    dataset, indices = Subset(Subset(whole, range(11, 0, -1)), [7, 2, 2, 9, 0]), [4, 1, 2, 0]
    wanted, rows = dataset.__getitems__(indices), load_together(dataset, indices)
    assert isinstance(rows, Rows) and digest(list(rows)) == digest(wanted)

    size, memories = slot_bytes_for(wanted[0], True), [shared_memory("slots") for _ in range(3)]
    for memory in memories:
        os.ftruncate(memory.fileno(), 6 * size)
    ring = Ring(RingHandle(*memories[:2], 6, size, memories[2], columnar_layout_of(wanted[0])))
    writer, slots = RunWriter(ring, ""), [1, 2, 4, 5]
    is_written = writer.write_columns(slots, range(4), rows)
    assert is_written == (form is not None and table in ("small", "large"))
    if is_written:
        writer.seal()
        unit = Unit("", 0, 4, runs_of(slots), range(4))
        ring.check("", unit.keys, unit.runs)
        assert digest(ring.samples(unit, fresh_bytes)) == digest(wanted)


def test_a_subclass_keeps_its_own_getitems():
    class Doubling(datasets.Dataset):
        def __getitems__(self, keys):
            return [2 * key for key in keys]

    assert load_together(Doubling(datasets.Dataset.from_dict({"a": [1, 2]}).data), [1]) == [2]
