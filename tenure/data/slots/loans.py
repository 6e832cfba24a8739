"""Lends a batch as a private view of its slots, which spares a copy.

The user may change such a batch, since a write to a private mapping goes to a page of the process's
own and never reaches the slot. But a page that was not written follows the slot, so a batch that
the user keeps must get its own pages before the slot is used again.

Invariant: once `settle` has returned for a loan, nothing that the user holds depends on its slots.
"""

import ctypes
import functools
import mmap
import os
import sys
import threading
import weakref
from typing import Any

import numpy as np

from tenure.actors.runtime.descriptors import Descriptor, shared_memory
from tenure.data.packing import ALIGNMENT, Bytes
from tenure.data.slots.memory import advise, map_range, unmap_range

LENT_FROM_BYTES = 1 << 20
_MOST_MAPPINGS = 4096
_POPULATE_WRITE = 23  # madvise, from Linux 5.14.
# A page's word in /proc/self/pagemap has these flags in its highest byte.
_HIGHEST_BYTE = 7 if sys.byteorder == "little" else 0
_IS_MAPPED, _IS_SHARED = 3 << 6, 1 << 5
_UNWRITTEN = bytes(flags for flags in range(256) if flags & _IS_SHARED or not flags & _IS_MAPPED)
# A step whose loans were kept or written adds a penalty, and any other takes one point off. Past
# the limit, lending costs more than it saves, and stops for good.
_PENALTY, _MOST_PENALTY = 8, 20


def map_pages(memory: Descriptor, offset: int, size_bytes: int, flags: int) -> Bytes:
    """Maps whole pages of a file, which are unmapped when the last view of them is gone."""
    address = map_range(size_bytes, flags, memory, offset)
    # Each length is a class of its own, which is slow to make, so few lengths are used.
    pages: Any = (ctypes.c_ubyte * (1 << size_bytes.bit_length())).from_address(address)
    weakref.finalize(pages, unmap_range, address, size_bytes).atexit = False
    return np.frombuffer(pages, np.uint8, size_bytes)


def _open_pagemap() -> Descriptor:
    return Descriptor(os.open("/proc/self/pagemap", os.O_RDONLY))


class PrivateMapping:
    """A copy-on-write mapping of part of a file, which is unmapped when its last view is gone."""

    def __init__(self, memory: Descriptor, offset: int, size_bytes: int) -> None:
        self._skip = offset % mmap.PAGESIZE
        self._size = self._skip + size_bytes
        self._bytes = map_pages(memory, offset - self._skip, self._size, mmap.MAP_PRIVATE)
        self._address = self._bytes.ctypes.data
        self._unused_references = sys.getrefcount(self._bytes)

    def view(self) -> Bytes:
        return self._bytes[self._skip :]

    def is_in_use(self) -> bool:
        """Returns whether any view of it is still alive."""
        return sys.getrefcount(self._bytes) > self._unused_references

    def is_written(self, pagemap: Descriptor | None = None) -> bool:
        """Returns whether any page has been written, and so no longer follows the file.

        A caller that asks often keeps this process's `pagemap` open.
        """
        pagemap = pagemap or _open_pagemap()
        count, first = -(-self._size // mmap.PAGESIZE), self._address // mmap.PAGESIZE
        flags = os.pread(pagemap.fileno(), 8 * count, 8 * first)[_HIGHEST_BYTE::8]
        return len(flags) < count or bool(flags.translate(None, delete=_UNWRITTEN))

    def detach(self) -> None:
        """Gives the mapping pages of its own, with the same contents."""
        if error := advise(self._address, self._size, _POPULATE_WRITE):
            raise MemoryError(f"a kept batch could not be copied: {error.strerror}")


@functools.cache
def can_lend() -> bool:
    """Tries all that lending needs, since an old or emulated kernel may not support it."""
    os.ftruncate((memory := shared_memory("probe")).fileno(), 2 * mmap.PAGESIZE)
    try:
        mapping = PrivateMapping(memory, 0, 2 * mmap.PAGESIZE)
        view = mapping.view()
        seen = [view[0], view[-1]]
        os.pwrite(memory.fileno(), b"\1", 0)
        seen += view[0], mapping.is_written()
        view[-1] = 2
        seen += mapping.is_written(), os.pread(memory.fileno(), 1, len(view) - 1)[0]
        mapping.detach()
        os.pwrite(memory.fileno(), b"\3", 0)
    except (OSError, MemoryError):
        return False
    # The view followed the file until it was detached, and a write to it showed and stayed private.
    return [*seen, view[0]] == [0, 0, 1, False, True, 0, 1]


class Loans:
    """Keeps track of the views that one rank has lent to the user's loop."""

    def __init__(self, memory: Descriptor) -> None:
        self._memory = memory
        self._pagemap = _open_pagemap()
        self._idle: dict[tuple[int, int], PrivateMapping] = {}
        """Mappings to use again, by offset and size. Faulting pages in costs more than a copy."""
        self._lent: list[tuple[int, tuple[int, int], PrivateMapping]] = []
        self._penalty = 0
        self._lock = threading.RLock()
        weak = weakref.WeakMethod(self._before_fork)  # The hook can never be removed.

        def before_fork() -> None:
            if method := weak():
                method()

        os.register_at_fork(before=before_fork)

    @property
    def is_lending(self) -> bool:
        return self._penalty <= _MOST_PENALTY

    def lend(self, sample_id: int, offset: int, size_bytes: int) -> Bytes | None:
        """Returns a view of these bytes, or None if a copy is better.

        `sample_id` says which `settle` ends the loan. A loop that keeps or changes its batches soon
        gets only copies.
        """
        if size_bytes < LENT_FROM_BYTES or offset % ALIGNMENT or not self.is_lending:
            return None
        with self._lock:
            try:
                key = offset, size_bytes
                mapping = self._idle.pop(key, None) or PrivateMapping(self._memory, *key)
            except OSError:
                return None
            self._lent.append((sample_id, key, mapping))
            return mapping.view()

    def settle(self, end: int) -> None:
        """Ends the loans of the samples before this ID, so that their slots can be used again."""
        with self._lock:
            due = [loan for loan in self._lent if loan[0] < end]
            self._lent = [loan for loan in self._lent if loan[0] >= end]
            if not due:
                return
            are_clean = [self._take_back(key, mapping) for _, key, mapping in due]
            if self.is_lending:
                self._penalty = (
                    max(self._penalty - 1, 0) if all(are_clean) else self._penalty + _PENALTY
                )
            if not self.is_lending or len(self._idle) > _MOST_MAPPINGS:
                self._idle.clear()

    def _take_back(self, key: tuple[int, int], mapping: PrivateMapping) -> bool:
        """Ends one loan. Returns whether the user had neither kept nor written it."""
        if mapping.is_in_use():
            mapping.detach()
        elif not mapping.is_written(self._pagemap):
            self._idle[key] = mapping
            return True
        return False

    def _before_fork(self) -> None:
        """Detaches every loan, since a child may hold a batch for any time and settles nothing."""
        with self._lock:
            for _, _, mapping in self._lent:
                mapping.detach()
