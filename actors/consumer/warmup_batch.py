"""This module makes the warm-up batch, on which a standby rehearses a step.

A standby must not touch the run's slots, so a consumer copies its share of one step into a
small ring of its own, which the supervisor passes on to the standbys.
"""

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
    """Returns a new ring whose slots have one page each. Anything larger goes to its spill file."""
    handle = RingHandle(shared_memory("slots"), shared_memory("spill"), slots, mmap.PAGESIZE)
    os.ftruncate(handle.memory.fileno(), slots * mmap.PAGESIZE)
    return handle


def warmup_batch_of(work: Work, stager: Stager) -> WarmupBatch:
    """Copies the work into a new ring, with each microbatch as a bundle in one slot."""
    ring = Ring(small_ring(len(work.units) or 1))
    units = []
    for slot, unit in enumerate(work.units):
        samples, indices = stager.samples(unit, borrow=True), stager.ring.indices(unit)
        ring.write_bundle(TRAINING, slot, unit.first, samples, indices=indices)
        units.append(
            Unit(TRAINING, unit.first, unit.size, ((slot, 1),), [unit.first], is_bundle=True)
        )
    shape = work.shape and attrs.evolve(work.shape, ends_epoch=False)
    return WarmupBatch(ring.handle, units, shape)
