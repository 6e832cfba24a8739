"""This module turns samples in the slots into a batch of the job's own, on the rank's device.

It does so in two halves. `Stager.stage` copies the samples out, stacks them and starts their move
to the GPU. It may run ahead on the preparation thread, so it never touches the global generators.
`Stager.deliver` runs in the loop's own thread, and does whatever might: the job's own `collate` and
`prepare`.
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
from tenure.job.schedule import TRAINING
from tenure.loop.capturing import gpu_turn
from tenure.loop.direct import DirectCopier
from tenure.loop.pool import POOLED_FROM_BYTES, BatchMemoryPool

_DIRECT_FROM_BYTES = 1 << 20
_MOSTLY_LENT = 0.9  # The fraction of a microbatch's bytes from which it counts as a view.


@attrs.define
class StagedBatch:
    """A microbatch or an evaluation group that has been staged, and waits to be delivered."""

    size: int
    value: Any = None
    """The batch, or the list of its samples if the job's `collate` has yet to run."""
    copied: torch.cuda.Event | None = None
    """The event that marks the end of its copy to the GPU."""
    error: Exception | None = None
    """What staging raised. It is raised again on delivery, in the step that it belongs to."""
    phase: Phase = Phase.LOADING
    """How far staging has come, which is the phase that an error is reported in."""
    is_collated: bool = False
    """The job's `collate` has already run, in a collator or as in one."""
    states: list[Any] | None = None
    """The global generators' states after that `collate`, for `prepare` to go on from."""
    collate: Callable[[Job | Evaluation, list[Any]], Collated] = collated
    """What calls the job's `collate` on delivery, if that has not run."""


class Stager:
    """Makes batches from the slots of one ring.

    A field leaves its slots in one of three ways. It is lent as a view of them if there are
    `loans`, copied straight to a GPU if their pages are locked, or else copied into a buffer.
    """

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
        self._pool = BatchMemoryPool()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.generator = torch.cuda.default_generators[device.index] if self._stream else None
        self.loans: Loans | None = None
        """The feed sets this if the ledger keeps slots long enough for them to be lent."""
        self.is_copying = True
        """It is False if the last microbatch was mostly lent, and so cost almost nothing."""
        self._lent_bytes = 0
        self._direct = None
        if self._stream and ring.columns is not None and not (job.collate or job.on_cpu):
            self._direct = DirectCopier(ring.columns, device)
        self._collating = functools.cache(Collating)
        # These tell torch's `collate` how to stack each type.
        self._stackers = {**default_collate_fn_map, torch.Tensor: self._stack}
        self._stackers[Stackable] = lambda samples, **options: samples[0].stack(
            samples, functools.partial(collate, **options)
        )

    def stage(
        self, unit: Unit, on_copied: Callable[[Unit], None] | None = None, may_lend: bool = False
    ) -> StagedBatch:
        """Copies a unit out of its slots, and calls `on_copied` once they are no longer needed.

        With `may_lend`, large fields may stay views of the slots. An error is kept for `deliver`.
        """
        staged, spec = StagedBatch(unit.size), self._job._spec_of(unit.source)
        with self._staging(staged):
            if unit.size:
                self._lent_bytes = 0
                staged.value = self._timed("staging", self._copy_out, unit, may_lend)
                size_bytes = unit.size * self.ring.handle.slot_bytes
                self.is_copying = self._lent_bytes < _MOSTLY_LENT * size_bytes
            if on_copied:
                on_copied(unit)
            if spec.collate is None and unit.size:
                # A deferred augmentation sends its descriptors along with the samples.
                batch, descriptors = staged.value if is_deferred(spec) else (staged.value, None)
                self._move_ahead(spec, staged, batch, descriptors)
        return staged

    def fetch(self, unit: Unit, output: Descriptor, size_bytes: int) -> StagedBatch:
        """Stages the batch that a collator has left in its output memory."""
        staged = StagedBatch(unit.size, is_collated=True)
        with self._staging(staged):
            result: Collated = unpack(read_at(output, 0, self._pool.take(size_bytes)))
            batch, descriptors, staged.states = result
            self._move_ahead(self._job._spec_of(unit.source), staged, batch, descriptors)
        return staged

    def collate_as_a_collator(self, unit: Unit, seed: int) -> StagedBatch:
        """Stages a unit with the result that a collator would give, in a process that has none."""
        staged, spec = StagedBatch(unit.size, is_collated=True), self._job._spec_of(unit.source)
        result = self._collating(spec).run(functools.partial(self.samples, unit), seed)
        batch, descriptors, staged.states = result
        self._move_ahead(spec, staged, batch, descriptors)
        return staged

    def deliver(self, source: str, staged: StagedBatch, seed: int = 0) -> Any:
        """Finishes a staged batch. `seed` is for the draws of the job's `collate` and `prepare`."""
        if staged.error:
            self._heartbeat.phase = staged.phase
            raise staged.error
        batch, spec = staged.value, self._job._spec_of(source)
        if spec.prepare or (spec.collate and not staged.is_collated):
            seed_generators(seed, self.generator)
        for generator, state in zip(global_generators(), staged.states or (), strict=False):
            set_state(generator, state)
        if spec.collate and not staged.is_collated:
            batch, descriptors, _ = self._timed("collate", staged.collate, spec, batch)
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
            raise JobError("prepare must return the batch, but it returned None")
        return batch

    @contextlib.contextmanager
    def _staging(self, staged: StagedBatch) -> Iterator[None]:
        """Takes a turn on the GPU, if there is one, and keeps any error in `staged`."""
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
        """Starts a batch's copy to the GPU on a side stream, and augments it there."""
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
        """Calls `work`, and adds its time to the rank's total for this part of the work."""
        started_s = time.perf_counter()
        result = work(*arguments)
        self._seconds[part] += time.perf_counter() - started_s
        return result

    def samples(self, unit: Unit, borrow: bool = False) -> list[Any]:
        """Returns a unit's samples one by one. With `borrow` they may be views of the slots."""
        return self.ring.samples(unit, self._pool.take, borrow)

    def _copy_out(self, unit: Unit, may_lend: bool) -> Any:
        """Returns the unit as a stacked batch, or as a list if the job has its own `collate`."""
        ring = self.ring
        layout = ring.check(unit.source, unit.keys, unit.runs)
        if self._job._spec_of(unit.source).collate:
            return self.samples(unit)
        if layout and layout.is_stackable:  # No single sample need be built.
            return layout.batch(lambda leaf: self._gather(layout, leaf, unit, may_lend))
        # Views are safe since stacking copies them. A function that the user has registered with
        # torch's `collate` might not.
        borrow = all(fn.__module__ == collate.__module__ for fn in default_collate_fn_map.values())
        samples = self.samples(unit, borrow)
        try:
            return collate(samples, collate_fn_map=self._stackers)
        except (RuntimeError, TypeError, KeyError) as error:
            raise TypeError(
                f"{unit.describe()} cannot be stacked into a batch, so they need a collate "
                f"function: {error}"
            ) from None

    def _empty(self, dtype: torch.dtype, shape: tuple[int, ...]) -> tuple[torch.Tensor, Bytes]:
        """Returns an empty CPU tensor for a batch, and the same memory as an array of bytes."""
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

    def _gather(self, layout: Layout, field: Field, unit: Unit, may_lend: bool) -> Any:
        """Returns one field of all the unit's samples as a tensor, in the cheapest way it can.

        Texts stay as they are, in a list.
        """
        if field.is_ragged:
            return self.ring.values(layout, field, unit.runs, self._pool.take)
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
        """Returns whether a field is to be copied straight from its column to the GPU.

        Small fields are not worth the wait for that copy. An augmentation's descriptors are small.
        """
        is_ready = self._direct is not None and self._direct.is_ready
        return (
            is_ready
            and unit.source == TRAINING
            and offset is not None
            and size_bytes >= _DIRECT_FROM_BYTES
        )

    def _stack(self, tensors: list[torch.Tensor], **options: Any) -> Any:
        """Stacks tensors as torch's `collate` does, but into pooled or page-locked memory."""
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
        """Applies `move` to every leaf of the batch, except in the `on_cpu` fields."""
        staying = {key: field(batch, key) for key in spec.on_cpu}
        for key in staying:
            batch = with_field(batch, key, None)
        batch = self._timed("transfer", map_leaves, batch, move)
        for key, value in staying.items():
            batch = with_field(batch, key, value)
        return batch

    def _move_plain(self, leaf: Any) -> Any:
        """Moves only a plain tensor, since `_record_stream` cannot reach into other objects."""
        return self._move(leaf) if is_plain(leaf) else leaf

    def _move(self, leaf: Any) -> Any:
        """Moves a tensor, or any object with a `to` method, to the device."""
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
