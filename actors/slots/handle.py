"""The ring of slots, as it is passed to another process."""

import attrs

from ..runtime.descriptors import Descriptor

Runs = tuple[tuple[int, int], ...]
"""Slots in sample order, as (first slot, count) for each consecutive run."""


@attrs.frozen
class RingHandle:
    memory: Descriptor
    spill: Descriptor
    slots: int
    slot_bytes: int
