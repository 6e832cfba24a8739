"""Reads and writes the slots, which hold one sample each in shared memory.

A slot is a header and a payload. The header names the sample, so that a reader can check what it
was given. The payload is the cells of the sample's fields, their layout, and the values of the
ragged ones; or, for a sample that has no layout, the packed sample. One that outgrows its slot goes
to that slot's part of a sparse spill file, so no sample is too large and the ring never has to be
rebuilt.

The ledger accounts for single slots, so that one bad sample can be tried again alone. But they are
sealed, checked and read a run at a time, and field by field.

Large samples that are shaped like the run's first have their fields in *columns* instead: a second
memory, in which each field of consecutive slots lies side by side, as it does in a batch.

A slot may instead hold a *bundle*, which is a list of samples, or be empty.

Nothing here locks. The ledger sees to it that a slot has either one writer or only readers.
"""

import itertools
import mmap
import pickle
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tenure.data.packing import ALIGNMENT, Bytes, Packed, aligned, fresh_bytes, read_at, unpack
from tenure.data.slots import memory
from tenure.data.slots.handle import RingHandle, Runs, Unit, runs_of, slots_in
from tenure.data.slots.layout import NUMBERS, Field, Layout
from tenure.job.errors import JobError

HEADER_BYTES = 64
# A header has eight words: the sample's ID, a hash of its source's name, the payload's form and
# size, the bytes that the slot holds in the spill file, the count of samples, and whether they are
# of an epoch's last step. The eighth, the sample's dataset index, is written separately.
_HEADER = struct.Struct("7q")
_ID, _SOURCE, _FORM, _SIZE, _SPILLED, _COUNT, _ENDS_EPOCH = range(7)
_PACKED = 0  # Any other form is a layout's digest.
_SPILL_BYTES = 1 << 43  # Within what the file systems that may stand in for memfd allow.
_CHECKED_SPILL_BYTES = 1 << 24
_MOST_LAYOUTS = 256
_COLUMNAR_FROM_BYTES = 1 << 15
_RAGGED_SPARE_BYTES = 1 << 13  # Small samples get more to spare, as spilling costs them the most.
# Small fields in many runs are copied twice, by one indexed read, which beats a call for each run.
_FEW_RUNS, _GATHERED_BELOW_BYTES = 4, 1 << 13
_SHARING_BELOW_BYTES = 1 << 14  # A unit's values up to this size share one allocation.

Allocate = Callable[[int], Bytes]


def columnar_layout_of(sample: object) -> int:
    """Returns the digest of a sample's layout if it is large enough for columns, or else 0."""
    layout = Layout.of(sample)
    return layout.digest if layout and layout.size_bytes >= _COLUMNAR_FROM_BYTES else 0


def slot_bytes_for(sample: object, may_vary: bool = False) -> int:
    """Returns a slot size for samples like this one, with some to spare if their sizes may vary.

    They may if `may_vary` says so, or if this one has a ragged field or no layout.
    """
    layout, payload = Layout.of(sample), Packed(sample).size_bytes
    is_ragged = layout is None or layout.is_ragged
    if layout:  # There is room for each field to become ragged.
        slack = ALIGNMENT * (len(layout.fields) + 1)
        payload = max(payload, layout.size_bytes) + len(layout.blob) + slack
    if is_ragged or may_vary:
        payload += payload // 4 + _RAGGED_SPARE_BYTES
    return HEADER_BYTES + aligned(payload)


def _select(rows: Any, runs: Runs) -> Any:
    """Returns the rows of these slots: a view for one run, and a copy for several."""
    return rows[runs[0][0] : sum(runs[0])] if len(runs) == 1 else rows[slots_in(runs)]


def index_of(slots: Sequence[int]) -> slice | list[int]:
    """Returns an index for these slots, which is a slice if they are consecutive."""
    run = range(slots[0], slots[0] + len(slots)) if slots else range(0)
    return slice(run.start, run.stop) if slots == run or slots == list(run) else list(slots)


def _copied(
    memory: Bytes, starts: list[int], sizes: list[int], allocate: Allocate
) -> Iterator[tuple[Bytes, list[int]]]:
    """Copies pieces of the memory, and yields each new buffer with its pieces' aligned offsets.

    Small pieces lie side by side in one buffer, and large ones get one each.
    """
    if max(sizes) > _SHARING_BELOW_BYTES:
        for start, size in zip(starts, sizes, strict=True):
            (own := allocate(size))[:] = memory[start : start + size]
            yield own, [0]
        return
    offsets = list(itertools.accumulate([size + -size % ALIGNMENT for size in sizes], initial=0))
    together = allocate(offsets.pop())
    source, target = memory.data, together.data
    for at, start, size in zip(offsets, starts, sizes, strict=True):
        target[at : at + size] = source[start : start + size]
    yield together, offsets


def _gather(cells: Bytes, runs: Runs, rows: Bytes) -> None:
    """Copies the cells of these slots into `rows`, in order."""
    if len(runs) > _FEW_RUNS and rows.shape[1] < _GATHERED_BELOW_BYTES:
        rows[:] = cells[slots_in(runs)]
        return
    row = 0
    for slot, count in runs:
        rows[row : row + count] = cells[slot : slot + count]
        row += count


class Ring:
    """One process's mapping of the slots. Workers write through it; ranks and collators read."""

    def __init__(self, handle: RingHandle) -> None:
        self.handle = handle
        self._slot_bytes = handle.slot_bytes
        self.payload_bytes = handle.slot_bytes - HEADER_BYTES
        self._spill_stride = _SPILL_BYTES // handle.slots // mmap.PAGESIZE * mmap.PAGESIZE
        self._map = mmap.mmap(handle.memory.fileno(), handle.slots * handle.slot_bytes)
        self._bytes = np.frombuffer(self._map, np.uint8)
        self._rows = self._bytes.reshape(handle.slots, handle.slot_bytes)
        self._headers = self._rows[:, : _HEADER.size].view(np.int64)
        self._indices = self._rows[:, _HEADER.size : HEADER_BYTES].view(np.int64)[:, 0]
        self.memory = memoryview(self._map)
        self._words = self.memory.cast("q")
        self._layouts: dict[int, Layout] = {}
        self.columns: Bytes | None = None
        if handle.columns:
            columns = mmap.mmap(handle.columns.fileno(), handle.slots * handle.slot_bytes)
            self.columns = np.frombuffer(columns, np.uint8)

    def column_offset(self, layout: Layout, field: Field, slot: int) -> int | None:
        """Returns where this slot's field begins in the columns, or None if it is not there."""
        if layout.digest != self.handle.columnar:
            return None
        return field.offset * self.handle.slots + slot * field.size_bytes

    def cells(self, layout: Layout, field: Field) -> Bytes:
        """Returns the bytes of one field, with a row for each slot."""
        start, slots = self.column_offset(layout, field, 0), self.handle.slots
        if start is None or self.columns is None:
            start = HEADER_BYTES + field.offset
            return self._rows[:, start : start + field.size_bytes]
        return self.columns[start : start + slots * field.size_bytes].reshape(
            slots, field.size_bytes
        )

    def fault_in(self, layout: Layout, slot: int) -> None:
        """Gives a slot's cells their pages, and maps them here. Their contents stay as they are."""
        for field in layout.fields.values():
            memory.map_now(self.cells(layout, field)[slot].ctypes.data, field.size_bytes)

    def write_headers(self, source: str, slots: list[int], keys: list[int], layout: Layout) -> None:
        """Makes a run of slots readable, whose fields have been written in this layout."""
        at, start = index_of(slots), HEADER_BYTES + layout.size_bytes
        for spilled in np.flatnonzero(self._headers[at, _SPILLED]).tolist():
            self._trim_spill(slots[spilled], 0)
        self._rows[at, start : start + len(layout.blob)] = np.frombuffer(layout.blob, np.uint8)
        tag = zlib.crc32(source.encode())
        self._headers[at, _SOURCE:] = tag, layout.digest, layout.size_bytes, 0, 1, 0
        self._headers[at, _ID] = keys

    def write_bundle(
        self,
        source: str,
        slot: int,
        sample_id: int,
        samples: list[Any],
        ends_epoch: bool = False,
        indices: Sequence[int] = (),
    ) -> None:
        """Writes a list of samples, and their dataset indices, into one slot. It may be empty."""
        self.write_packed(source, slot, sample_id, (samples, indices))
        self._headers[slot, _COUNT:] = len(samples), ends_epoch

    def write_indices(self, slots: Sequence[int], indices: Sequence[int]) -> None:
        """Notes each slot's dataset index, so that a rank can name the samples of its step."""
        self._indices[index_of(slots)] = indices

    def indices(self, unit: Unit) -> list[int]:
        """Returns the dataset index of each of a unit's samples."""
        if unit.is_bundle:
            return list(self._read(unit.runs, fresh_bytes, borrow=True)[0][1])
        found: list[int] = _select(self._indices, unit.runs).tolist()
        return found

    def contents(self, runs: Runs) -> tuple[list[int], bool]:
        """Returns how many samples each slot has, and whether they are of an epoch's last step."""
        counts, ends = _select(self._headers, runs)[:, _COUNT:].T.tolist()
        return counts, any(ends)

    def write_packed(self, source: str, slot: int, sample_id: int, sample: object) -> None:
        """Writes a sample that fits no layout: into its slot, or else into the spill file."""
        packed, at, tag = Packed(sample), slot * self._slot_bytes, zlib.crc32(source.encode())
        spilled = packed.size_bytes if packed.size_bytes > self.payload_bytes else 0
        if spilled < self._words[at // 8 + _SPILLED] // 2:
            self._trim_spill(slot, spilled)
        held = max(spilled, self._words[at // 8 + _SPILLED])
        if spilled:
            self._spill(slot, sample_id, packed)
        else:
            packed.write(self.memory[at + HEADER_BYTES :])
        _HEADER.pack_into(self.memory, at, sample_id, tag, _PACKED, packed.size_bytes, held, 1, 0)

    def _spill(self, slot: int, sample_id: int, packed: Packed) -> None:
        purpose = f"sample {sample_id}"
        if packed.size_bytes > self._spill_stride:
            raise JobError(
                f"{purpose} is too large for a run with so many slots (samples held in shared "
                "memory); lower --slots"
            )
        growth = packed.size_bytes - int(self._headers[slot, _SPILLED])
        if growth > _CHECKED_SPILL_BYTES:
            memory.require(growth, purpose, "use fewer slots")
        memory.allocate(self.handle.spill, slot * self._spill_stride, packed.size_bytes, purpose)
        packed.write_at(self.handle.spill, slot * self._spill_stride)

    def _trim_spill(self, slot: int, keep_bytes: int) -> None:
        """Gives back the pages of an unusually large sample."""
        start, size = slot * self._spill_stride + keep_bytes, self._spill_stride - keep_bytes
        memory.give_back(self.handle.spill, start, size)
        self._headers[slot, _SPILLED] = keep_bytes

    def check(self, source: str, keys: Sequence[int], runs: Runs) -> Layout | None:
        """Raises unless the slots hold these samples. Returns their layout, if they share one."""
        ids, tags, forms = _select(self._headers, runs)[:, :_SIZE].T.tolist()
        expected, tag = list(keys), zlib.crc32(source.encode())
        if ids != expected or tags.count(tag) != len(tags):
            at = next(at for at in range(len(ids)) if (ids[at], tags[at]) != (expected[at], tag))
            raise RuntimeError(
                f"the slot granted for {source or 'training'} sample {expected[at]} is stale or "
                f"misordered: it holds a sample {ids[at]}"
            )
        return self._layout(runs[0][0]) if forms.count(forms[0]) == len(forms) else None

    def gather(self, layout: Layout, field: Field, runs: Runs, target: Bytes) -> None:
        """Copies one field of each slot into `target`, back to back."""
        _gather(self.cells(layout, field), runs, target.reshape(-1, field.size_bytes))

    def samples(self, unit: Unit, allocate: Allocate, borrow: bool = False) -> list[Any]:
        """Returns a unit's samples, each copied into memory from `allocate`.

        With `borrow`, a sample may instead be a view of its slot, and is valid only during the
        lease.
        """
        found = self._read(unit.runs, allocate, borrow)
        return list(found[0][0]) if unit.is_bundle else found

    def values(
        self, layout: Layout, field: Field, runs: Runs, allocate: Allocate, borrow: bool = False
    ) -> list[Any]:
        """Returns the value that one field has in each of these slots, as `samples` has it."""
        cells = self.cells(layout, field)
        if field.kind in NUMBERS:
            numbers: list[Any] = _select(cells, runs).view(NUMBERS[field.kind][0])[:, 0].tolist()
            return numbers
        data = self._bytes
        if field.is_ragged:
            table = _select(cells, runs).view(np.int64)
            starts, sizes = table[:, :2].T.tolist()
            if not field.is_array:
                pairs = zip(starts, sizes, strict=True)
                return field.decoded([self.memory[start : start + size] for start, size in pairs])
            shapes = table[:, 2:].tolist()
        else:
            first, stride = self.column_offset(layout, field, 0), field.size_bytes
            if first is None or self.columns is None:
                first, stride = HEADER_BYTES + field.offset, self._slot_bytes
            else:
                data = self.columns
            starts = [first + slot * stride for slot in slots_in(runs)]
            sizes, shapes = [field.size_bytes] * len(starts), [field.shape] * len(starts)
        found: list[Any] = []
        for own, offsets in [(data, starts)] if borrow else _copied(data, starts, sizes, allocate):
            found += field.arrays(own, offsets, shapes[len(found) : len(found) + len(offsets)])
        return found

    def _read(self, runs: Runs, allocate: Allocate, borrow: bool) -> list[Any]:
        """Returns what each of these slots holds. For a bundle, that is samples and indices."""
        forms = _select(self._headers, runs)[:, _FORM].tolist()
        if forms.count(forms[0]) == len(forms):
            return self._read_alike(runs, len(forms), allocate, borrow)
        slots, found = slots_in(runs), dict[int, Any]()
        for form in set(forms):
            alike = [slot for slot, own in zip(slots, forms, strict=True) if own == form]
            samples = self._read_alike(runs_of(alike), len(alike), allocate, borrow)
            found.update(zip(alike, samples, strict=True))
        return [found[slot] for slot in slots]

    def _read_alike(self, runs: Runs, count: int, allocate: Allocate, borrow: bool) -> list[Any]:
        """Reads slots that all have one layout, or are all packed."""
        if layout := self._layout(runs[0][0]):
            return layout.samples(
                lambda field: self.values(layout, field, runs, allocate, borrow), count
            )
        sizes = _select(self._headers, runs)[:, _SIZE].tolist()
        slots = zip(slots_in(runs), sizes, strict=True)
        return [unpack(self._packed(slot, size, allocate, borrow)) for slot, size in slots]

    def _packed(self, slot: int, size_bytes: int, allocate: Allocate, borrow: bool) -> Bytes:
        if size_bytes > self.payload_bytes:
            return read_at(self.handle.spill, slot * self._spill_stride, allocate(size_bytes))
        payload: Bytes = self._rows[slot, HEADER_BYTES : HEADER_BYTES + size_bytes]
        if borrow:
            return payload
        (own := allocate(size_bytes))[:] = payload
        return own

    def _layout(self, slot: int) -> Layout | None:
        """Returns the layout of a slot's sample, or None if the sample is packed."""
        form, size = self._headers[slot, _FORM : _SIZE + 1].tolist()
        if form != _PACKED and form not in self._layouts:
            if len(self._layouts) > _MOST_LAYOUTS:
                self._layouts.clear()
            blob = self._rows[slot, HEADER_BYTES + size :]
            self._layouts[form] = Layout(pickle.loads(blob.data))
        return self._layouts.get(form)
