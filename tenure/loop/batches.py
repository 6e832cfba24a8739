"""From slots to a batch that the user owns, on the rank's device.

`Stager.stage` may run on the preparation thread, so it never touches the global generators.
`Stager.deliver` runs in the loop's own thread, and does whatever might.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch.utils.data._utils.collate import collate, collate_tensor_fn, default_collate_fn_map

from tenure.actors.phases import Phase
from tenure.actors.runtime.descriptors import Descriptor
from tenure.actors.runtime.heartbeat import Heartbeat
from tenure.data.collating import Collated, Collating, collated, is_deferred
from tenure.data.fields import field, with_field
from tenure.data.generators import global_generators, set_state
from tenure.data.packing import Bytes, bytes_of, is_plain, read_at, tensor_over, unpack
from tenure.data.seeds import seed_generators
from tenure.data.slots.handle import Unit
from tenure.data.slots.layout import Field, Layout
from tenure.data.slots.loans import Loans
from tenure.data.slots.ring import Ring
from tenure.data.trees import map_leaves
from tenure.job.declaration import Evaluation, Job
from tenure.job.errors import JobError
from tenure.job.plugins import Stackable
from tenure.loop.capturing import gpu_turn
from tenure.loop.direct import Direct
from tenure.loop.pool import POOLED_FROM_BYTES, Pool

_DIRECT_FROM_BYTES = 1 << 20


@attrs.define
class StagedBatch:
    size: int
    value: Any = None
    copied: torch.cuda.Event | None = None
    error: Exception | None = None
    phase: Phase = Phase.LOADING
    is_collated: bool = False
    """By a collator."""
    states: list[Any] | None = None


class Stager:
    def __init__(
        self,
        job: Job,
        ring: Ring,
        device: torch.device,
        heartbeat: Heartbeat,
        seconds: dict[str, float],
    ) -> None:
        self.ring = ring
        self._job = job
        self._device = device
        self._heartbeat = heartbeat
        self._seconds = seconds
        self._pool = Pool()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.generator = torch.cuda.default_generators[device.index] if self._stream else None
        self.loans: Loans | None = None
        self.is_copying = True
        """False if the last microbatch was mostly views of its slots."""
        self._lent_bytes = 0
        self._direct = None
        if self._stream and ring.columns is not None and not (job.collate or job.on_cpu):
            self._direct = Direct(ring.columns, device)
        self._collating = functools.cache(Collating)
        self._collators = {**default_collate_fn_map, torch.Tensor: self._stack}
        self._collators[Stackable] = lambda samples, **options: samples[0].stack(
            samples, functools.partial(collate, **options)
        )

    def stage(
        self, unit: Unit, on_copied: Callable[[Unit], None] | None = None, may_lend: bool = False
    ) -> StagedBatch:
        """Copies the unit out of its slots, then tells `on_copied`. Errors wait for `deliver`."""
        staged, spec = StagedBatch(unit.size), self._job._spec_of(unit.source)
        with self._staging(staged):
            if unit.size:
                self._lent_bytes = 0
                staged.value = self._timed("staging", self._copy_out, unit, may_lend)
                self.is_copying = self._lent_bytes < 0.9 * unit.size * self.ring.handle.slot_bytes
            if on_copied:
                on_copied(unit)
            if spec.collate is None and unit.size:
                self._move_ahead(
                    spec, staged, *staged.value if is_deferred(spec) else (staged.value, None)
                )
        return staged

    def fetch(self, unit: Unit, output: Descriptor, size_bytes: int) -> StagedBatch:
        """The batch that a collator has left in its output."""
        staged = StagedBatch(unit.size, is_collated=True)
        with self._staging(staged):
            result: Collated = unpack(read_at(output, 0, self._pool.take(size_bytes)))
            staged.states = result.states
            self._move_ahead(self._job._spec_of(unit.source), staged, *result[:2])
        return staged

    def collate_as_a_collator(self, unit: Unit, seed: int) -> StagedBatch:
        """For `--inline`, which has none."""
        staged, spec = StagedBatch(unit.size, is_collated=True), self._job._spec_of(unit.source)
        result = self._collating(spec).run(functools.partial(self.samples, unit), seed)
        staged.states = result.states
        self._move_ahead(spec, staged, *result[:2])
        return staged

    def deliver(self, source: str, staged: StagedBatch, seed: int = 0) -> Any:
        if staged.error:
            self._heartbeat.phase = staged.phase
            raise staged.error
        batch, spec = staged.value, self._job._spec_of(source)
        if spec.prepare or (spec.collate and not staged.is_collated):
            seed_generators(seed, self.generator)
        for generator, state in zip(global_generators(), staged.states or (), strict=False):
            set_state(generator, state)
        if spec.collate and not staged.is_collated:
            batch, descriptors, _ = self._timed("collate", collated, spec, batch)
            self._heartbeat.phase = Phase.TRANSFER
            batch = self._augment(spec, self._transfer(spec, batch, self._move), descriptors)
        elif staged.copied:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(staged.copied)
            self._heartbeat.phase = Phase.TRANSFER
            batch = self._transfer(
                spec,
                batch,
                lambda leaf: _record_stream(leaf, stream) if is_plain(leaf) else self._move(leaf),
            )
        if spec.prepare and (batch := self._timed("prepare", spec.prepare, batch)) is None:
            raise JobError("prepare must return the batch")
        return batch

    @contextlib.contextmanager
    def _staging(self, staged: StagedBatch) -> Iterator[None]:
        try:
            with gpu_turn if self._stream else contextlib.nullcontext():
                if self._stream:
                    torch.cuda.set_device(self._device)  # A new thread starts on GPU 0.
                yield
        except Exception as error:
            staged.error = error

    def _move_ahead(
        self, spec: Job | Evaluation, staged: StagedBatch, batch: Any, descriptors: Any
    ) -> None:
        staged.phase = Phase.TRANSFER
        if self._stream is None:
            for key in spec.on_cpu:  # So that a misspelt field is an error without a GPU too.
                field(batch, key)
            staged.value = self._augment(spec, batch, descriptors)
            return
        with torch.cuda.stream(self._stream):
            batch = self._transfer(spec, batch, self._move_plain)
            staged.value = self._augment(spec, batch, descriptors)
        staged.copied = self._stream.record_event()

    def _augment(self, spec: Job | Evaluation, batch: Any, descriptors: Any) -> Any:
        if spec.augment is None or descriptors is None:
            return batch
        return self._timed("augmentation", spec.augment.on_device, batch, descriptors)

    def _timed(self, part: str, work: Callable[..., Any], *arguments: Any) -> Any:
        started_s = time.perf_counter()
        result = work(*arguments)
        self._seconds[part] += time.perf_counter() - started_s
        return result

    def samples(self, unit: Unit, borrow: bool = False) -> list[Any]:
        return self.ring.samples(unit, self._pool.take, borrow)

    def _copy_out(self, unit: Unit, may_lend: bool) -> Any:
        ring = self.ring
        layout = ring.check(unit.source, unit.keys, unit.runs)
        if self._job._spec_of(unit.source).collate:
            return self.samples(unit)
        if layout:
            return layout.build(
                lambda leaf: self._gather(layout, leaf, unit, may_lend), batched=True
            )
        # Stacking copies. A collator that the user has registered with torch might not.
        borrow = all(fn.__module__ == collate.__module__ for fn in default_collate_fn_map.values())
        samples = self.samples(unit, borrow)
        try:
            return collate(samples, collate_fn_map=self._collators)
        except (RuntimeError, TypeError, KeyError) as error:
            raise TypeError(
                f"{unit.describe()} cannot be stacked into a batch, so they need a collate "
                f"function: {error}"
            ) from None

    def _empty(self, dtype: torch.dtype, shape: tuple[int, ...]) -> tuple[torch.Tensor, Bytes]:
        size_bytes = torch.Size(shape).numel() * dtype.itemsize
        if self._stream:  # Torch pools page-locked memory, and knows when a copy from it has ended.
            data = torch.empty(size_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        elif size_bytes < POOLED_FROM_BYTES:
            data = torch.empty(size_bytes, dtype=torch.uint8, device="cpu")
        else:
            pooled = self._pool.take(size_bytes)
            return tensor_over(pooled, dtype, shape), pooled
        batch = data.view(dtype).view(shape) if size_bytes else data.new_empty(shape, dtype=dtype)
        return batch, data.numpy()

    def _gather(self, layout: Layout, field: Field, unit: Unit, may_lend: bool) -> torch.Tensor:
        shape, size_bytes = (unit.size, *field.shape), unit.size * field.size_bytes
        offset = self.ring.column_offset(layout, field, unit.runs[0][0])
        is_lendable = may_lend and len(unit.runs) == 1 and offset is not None
        if self.loans and is_lendable:
            if (view := self.loans.lend(unit.first, offset or 0, size_bytes)) is not None:
                self._lent_bytes += size_bytes
                return tensor_over(view, field.dtype, shape)
        elif self._is_direct(unit, offset, size_bytes) and self._direct and self._stream:
            rows = self._direct.copy(self.ring.cells(layout, field), unit.runs, self._stream)
            return rows.view(-1).view(field.dtype).view(shape)
        batch, data = self._empty(field.dtype, shape)
        if size_bytes:
            self.ring.gather(layout, field, unit.runs, data)
        return batch

    def _is_direct(self, unit: Unit, offset: int | None, size_bytes: int) -> bool:
        """Small fields are not worth a wait. An augmentation's descriptors are among them."""
        is_ready = self._direct is not None and self._direct.is_ready
        return (
            is_ready and not unit.source and offset is not None and size_bytes >= _DIRECT_FROM_BYTES
        )

    def _stack(self, tensors: list[torch.Tensor], **options: Any) -> Any:
        first = tensors[0]
        alike = all(
            is_plain(t) and t.dtype == first.dtype and t.shape == first.shape for t in tensors
        )
        if not alike or not first.numel():
            return collate_tensor_fn(tensors, **options)
        batch, data = self._empty(first.dtype, (len(tensors), *first.shape))
        for row, tensor in zip(data.reshape(len(tensors), -1), tensors, strict=True):
            row[:] = bytes_of(tensor)  # NumPy's copy, since torch's would start a thread pool.
        return batch

    def _transfer(self, spec: Job | Evaluation, batch: Any, move: Callable[[Any], Any]) -> Any:
        staying = {key: field(batch, key) for key in spec.on_cpu}
        for key in staying:
            batch = with_field(batch, key, None)
        batch = self._timed("transfer", map_leaves, batch, move)
        for key, value in staying.items():
            batch = with_field(batch, key, value)
        return batch

    def _move_plain(self, leaf: Any) -> Any:
        """Only these may move on the side stream: `_record_stream` cannot reach into the others."""
        return self._move(leaf) if is_plain(leaf) else leaf

    def _move(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            moved = leaf.to(self._device) if callable(getattr(leaf, "to", None)) else None
            return leaf if moved is None else moved  # Some objects move in place.
        if self._stream and leaf.is_cpu and leaf.layout is torch.strided and not leaf.is_nested:
            leaf = leaf.pin_memory()
        return leaf.to(self._device, non_blocking=bool(self._stream))


def _record_stream(leaf: torch.Tensor, stream: torch.cuda.Stream) -> torch.Tensor:
    """Keeps the allocator from reusing a batch's memory while the loop's stream still reads it."""
    if leaf.is_cuda:
        leaf.record_stream(stream)
    return leaf
