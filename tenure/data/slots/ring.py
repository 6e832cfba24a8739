"""The slots: one sample each, in shared memory.

A slot is a header and a payload. The header names the sample, so that a reader can check what it
was given. The payload is the sample's fields followed by their layout, or, for a sample of any
other shape, the packed sample. One that outgrows its slot goes to that slot's part of a sparse
spill file, so no sample is too large and the ring never has to be rebuilt.

Large samples that are shaped like the run's first have their fields in *columns* instead: a second
memory, in which each field of consecutive slots lies side by side, as it does in a batch.

A slot may instead hold a *bundle*, which is a list of samples, or be empty.
"""

import ctypes
import functools
import mmap
import pickle
import struct
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tenure.data.packing import Bytes, Packed, aligned, fresh_bytes, read_at, unpack
from tenure.data.slots import memory
from tenure.data.slots.handle import RingHandle, Runs, Unit, slots_in
from tenure.data.slots.layout import Field, Layout, Writer
from tenure.job.errors import JobError

HEADER_BYTES = 64
_HEADER = struct.Struct("7q")  # An eighth word has the sample's index.
_ID, _SOURCE, _FORM, _SIZE, _SPILLED, _COUNT, _ENDS_EPOCH = range(7)
_PACKED = 0  # Any other form is a layout's digest.
_SPILL_BYTES = 1 << 43  # Within what the file systems that may stand in for memfd allow.
_PUNCH_HOLE = 3
_CHECKED_SPILL_BYTES = 1 << 24
_MOST_LAYOUTS = 256
_COLUMNAR_FROM_BYTES = 1 << 15
_RAGGED_ROOM_BYTES = 1 << 13  # Spilling costs small samples the most.
_FEW_RUNS, _GATHERED_BELOW_BYTES = 4, 1 << 13  # Copying these twice beats a call for each run.
_SHARING_BELOW_BYTES = 1 << 14  # Such samples of a unit share one allocation.

Allocate = Callable[[int], Bytes]


def columnar_layout_of(sample: object) -> int:
    """The digest of its layout, if it is large enough that sparing a copy is worthwhile. Or 0."""
    layout = Layout.of(sample)
    return layout.digest if layout and layout.size_bytes >= _COLUMNAR_FROM_BYTES else 0


def slot_bytes_for(sample: object) -> int:
    """A slot size for samples like this one, with room to spare if they may be ragged."""
    layout = Layout.of(sample)
    packed = Packed(sample).size_bytes
    payload = (
        max(layout.size_bytes + len(layout.blob), packed)
        if layout
        else packed * 5 // 4 + min(3 * packed, _RAGGED_ROOM_BYTES)
    )
    return HEADER_BYTES + aligned(payload)


def _select(rows: Any, runs: Runs) -> Any:
    return rows[runs[0][0] : sum(runs[0])] if len(runs) == 1 else rows[slots_in(runs)]


def _gather(cells: Bytes, runs: Runs, rows: Bytes) -> None:
    if len(runs) > _FEW_RUNS and rows.shape[1] < _GATHERED_BELOW_BYTES:
        rows[:] = cells[slots_in(runs)]
        return
    row = 0
    for slot, count in runs:
        rows[row : row + count] = cells[slot : slot + count]
        row += count


class Ring:
    def __init__(self, handle: RingHandle) -> None:
        self.handle = handle
        self._slot_bytes = handle.slot_bytes
        self._room = handle.slot_bytes - HEADER_BYTES
        self._stride = _SPILL_BYTES // handle.slots // mmap.PAGESIZE * mmap.PAGESIZE
        self._map = mmap.mmap(handle.memory.fileno(), handle.slots * handle.slot_bytes)
        self._bytes = np.frombuffer(self._map, np.uint8)
        self._rows = self._bytes.reshape(handle.slots, handle.slot_bytes)
        self._headers = self._rows[:, : _HEADER.size].view(np.int64)
        self._indices = self._rows[:, _HEADER.size : HEADER_BYTES].view(np.int64)[:, 0]
        self._view = memoryview(self._map)
        self._words = self._view.cast("q")
        self._layouts: dict[int, Layout] = {}
        self.columns: Bytes | None = None
        if handle.columns:
            columns = mmap.mmap(handle.columns.fileno(), handle.slots * handle.slot_bytes)
            self.columns = np.frombuffer(columns, np.uint8)

    def column_offset(self, layout: Layout, field: Field, slot: int) -> int | None:
        """Where in the columns this slot's field begins, if it lies there."""
        if layout.digest != self.handle.columnar:
            return None
        return field.offset * self.handle.slots + slot * field.size_bytes

    def cells(self, layout: Layout, field: Field) -> Bytes:
        """The field's bytes, with a row for each slot."""
        start, slots = self.column_offset(layout, field, 0), self.handle.slots
        if start is None or self.columns is None:
            start = HEADER_BYTES + field.offset
            return self._rows[:, start : start + field.size_bytes]
        return self.columns[start : start + slots * field.size_bytes].reshape(
            slots, field.size_bytes
        )

    def writer(self, source: str, first_sample: object) -> Callable[[int, int, object], None]:
        """`write(slot, id, sample)`, quickest for samples that are shaped like the first."""
        tag, view, slot_bytes = zlib.crc32(source.encode()), self._view, self._slot_bytes
        words, pack_into = self._words, _HEADER.pack_into
        layout = Layout.of(first_sample)
        if layout is None or layout.size_bytes + len(layout.blob) > self._room:
            return lambda slot, sample_id, sample: self._write_packed(slot, sample_id, tag, sample)
        write_fields: Writer = layout.writer(functools.partial(self.cells, layout))
        size, digest, blob = layout.size_bytes, layout.digest, layout.blob

        def write(slot: int, sample_id: int, sample: object) -> None:
            at = slot * slot_bytes
            if not write_fields(sample, slot):
                self._write_packed(slot, sample_id, tag, sample)
                return
            end = at + HEADER_BYTES + size
            view[end : end + len(blob)] = blob
            if words[at // 8 + _SPILLED]:
                self._trim_spill(slot, 0)
            pack_into(view, at, sample_id, tag, digest, size, 0, 1, 0)

        return write

    def write_bundle(
        self,
        source: str,
        slot: int,
        sample_id: int,
        samples: list[Any],
        ends_epoch: bool = False,
        indices: Sequence[int] = (),
    ) -> None:
        """With no samples, the slot is empty."""
        self._write_packed(slot, sample_id, zlib.crc32(source.encode()), (samples, indices))
        self._headers[slot, _COUNT:] = len(samples), ends_epoch

    def write_indices(self, slots: Sequence[int], indices: Sequence[int]) -> None:
        self._indices[list(slots)] = indices

    def indices(self, unit: Unit) -> list[int]:
        if unit.is_bundle:
            return list(self._read(unit, fresh_bytes, borrow=True)[0][1])
        found: list[int] = _select(self._indices, unit.runs).tolist()
        return found

    def contents(self, runs: Runs) -> tuple[list[int], bool]:
        """How many samples each slot has, and whether they are of an epoch's last step."""
        counts, ends = _select(self._headers, runs)[:, _COUNT:].T.tolist()
        return counts, any(ends)

    def _write_packed(self, slot: int, sample_id: int, tag: int, sample: object) -> None:
        packed, at = Packed(sample), slot * self._slot_bytes
        spilled = packed.size_bytes if packed.size_bytes > self._room else 0
        if spilled < self._words[at // 8 + _SPILLED] // 2:
            self._trim_spill(slot, spilled)
        held = max(spilled, self._words[at // 8 + _SPILLED])
        if spilled:
            self._spill(slot, sample_id, packed)
        else:
            packed.write(self._view[at + HEADER_BYTES :])
        _HEADER.pack_into(self._view, at, sample_id, tag, _PACKED, packed.size_bytes, held, 1, 0)

    def _spill(self, slot: int, sample_id: int, packed: Packed) -> None:
        purpose = f"sample {sample_id}"
        if packed.size_bytes > self._stride:
            raise JobError(f"{purpose} is too large for a run with so many slots; use fewer")
        growth = packed.size_bytes - int(self._headers[slot, _SPILLED])
        if growth > _CHECKED_SPILL_BYTES:
            memory.require(growth, purpose, "use fewer slots")
        memory.allocate(self.handle.spill, slot * self._stride, packed.size_bytes, purpose)
        packed.write_at(self.handle.spill, slot * self._stride)

    def _trim_spill(self, slot: int, keep_bytes: int) -> None:
        """Gives back the pages of an unusually large sample."""
        start, size = slot * self._stride + keep_bytes, self._stride - keep_bytes
        fallocate = ctypes.CDLL(None).fallocate
        fallocate(self.handle.spill.fileno(), _PUNCH_HOLE, *map(ctypes.c_int64, (start, size)))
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
        """Each in memory from `allocate`; or, if they may borrow, perhaps in the slot's own."""
        found = self._read(unit, allocate, borrow)
        return list(found[0][0]) if unit.is_bundle else found

    def _read(self, unit: Unit, allocate: Allocate, borrow: bool) -> list[Any]:
        found, rows, slots = list[Any](), self._rows, slots_in(unit.runs)
        forms, sizes = self._headers[slots, _FORM:_SPILLED].T.tolist()
        width = aligned(max(sizes))
        if not (borrow or any(forms)) and width <= min(self._room, _SHARING_BELOW_BYTES):
            together = allocate(len(slots) * width).reshape(-1, width)
            _gather(rows[:, HEADER_BYTES : HEADER_BYTES + width], unit.runs, together)
            return list(map(unpack, together))
        for slot, form, size in zip(slots, forms, sizes, strict=True):
            payload = rows[slot, HEADER_BYTES : HEADER_BYTES + size]
            if form != _PACKED and (layout := self._layout(slot)):
                found.append(self._laid_out(layout, slot, None if borrow else allocate(size)))
            elif size > self._room:
                found.append(
                    unpack(read_at(self.handle.spill, slot * self._stride, allocate(size)))
                )
            elif borrow:
                found.append(unpack(payload))
            else:
                (own := allocate(size))[:] = payload
                found.append(unpack(own))
        return found

    def _laid_out(self, layout: Layout, slot: int, own: Bytes | None) -> Any:
        def read(field: Field) -> Any:
            data = self.cells(layout, field)[slot]
            if own is None:
                return field.read(data)
            (copy := own[field.offset : field.offset + field.size_bytes])[:] = data
            return field.read(copy)

        return layout.build(read)

    def _layout(self, slot: int) -> Layout | None:
        form, size = self._headers[slot, _FORM : _SIZE + 1].tolist()
        if form != _PACKED and form not in self._layouts:
            if len(self._layouts) > _MOST_LAYOUTS:
                self._layouts.clear()
            blob = self._rows[slot, HEADER_BYTES + size :]
            self._layouts[form] = Layout(*pickle.loads(blob.data))
        return self._layouts.get(form)
