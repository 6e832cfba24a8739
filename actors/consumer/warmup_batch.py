"""Copies a step's samples out of the slots, into a small ring of their own."""

import mmap
import os

import attrs

from tenure.actors.consumer.protocol import WarmupBatch
from tenure.actors.runtime.descriptors import shared_memory
from tenure.data.slots.handle import RingHandle, Unit
from tenure.data.slots.ring import Ring
from tenure.job.schedule import TRAINING
from tenure.loop.batches import Stager
from tenure.loop.work import Work


def small_ring(slots: int) -> RingHandle:
    """Whatever outgrows a page spills."""
    handle = RingHandle(shared_memory("slots"), shared_memory("spill"), slots, mmap.PAGESIZE)
    os.ftruncate(handle.memory.fileno(), slots * mmap.PAGESIZE)
    return handle


def warmup_batch_of(work: Work, stager: Stager) -> WarmupBatch:
    ring, units = Ring(small_ring(len(work.units) or 1)), []
    for slot, unit in enumerate(work.units):
        samples, indices = stager.samples(unit, borrow=True), stager.ring.indices(unit)
        ring.write_bundle(TRAINING, slot, unit.first, samples, indices=indices)
        units.append(Unit(TRAINING, unit.first, unit.size, ((slot, 1),), [unit.first], True))
    return WarmupBatch(
        ring.handle, units, work.shape and attrs.evolve(work.shape, ends_epoch=False)
    )
