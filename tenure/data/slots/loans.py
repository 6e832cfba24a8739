"""Batches that are private views of their slots, which spares a copy and leaves them the user's.

A write to a private mapping goes to a page of the process's own, so it never reaches the slot. A
page that was not written follows the slot, so it must be dealt with before the slot is used again.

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

_LENT_FROM_BYTES = 1 << 20
_MOST_MAPPINGS = 4096
_POPULATE_WRITE = 23  # madvise, from Linux 5.14.
_IS_MAPPED, _IS_SHARED = np.uint64(3 << 62), np.uint64(1 << 61)  # In /proc/self/pagemap.
_STRIKE, _MOST_STRIKES = 8, 20  # A loan that goes well takes one off.

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class _Mapping:
    """Unlike Python's `mmap`, it holds no descriptor. It is unmapped with its last view."""

    def __init__(self, memory: Descriptor, offset: int, size_bytes: int) -> None:
        self._skip = offset % mmap.PAGESIZE
        self._size = self._skip + size_bytes
        access, start = mmap.PROT_READ | mmap.PROT_WRITE, offset - self._skip
        self._address = _libc.mmap(
            None, self._size, access, mmap.MAP_PRIVATE, memory.fileno(), start
        )
        if self._address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), "mmap failed")
        pages: Any = (ctypes.c_ubyte * self._size).from_address(self._address)
        weakref.finalize(pages, _libc.munmap, self._address, self._size).atexit = False
        self._bytes: Bytes = np.frombuffer(pages, np.uint8)
        self._unused_references = sys.getrefcount(self._bytes)

    def view(self) -> Bytes:
        return self._bytes[self._skip :]

    def is_in_use(self) -> bool:
        return sys.getrefcount(self._bytes) > self._unused_references

    def is_written(self) -> bool:
        count, first = -(-self._size // mmap.PAGESIZE), self._address // mmap.PAGESIZE
        with open("/proc/self/pagemap", "rb", buffering=0) as file:
            pages = np.frombuffer(os.pread(file.fileno(), 8 * count, 8 * first), np.uint64)
        return len(pages) < count or bool(np.any(pages[pages & _IS_SHARED == 0] & _IS_MAPPED))

    def detach(self) -> None:
        """Gives it pages of its own, with the same contents."""
        if _libc.madvise(self._address, self._size, _POPULATE_WRITE):
            raise MemoryError(
                f"a kept batch could not be copied: {os.strerror(ctypes.get_errno())}"
            )


@functools.cache
def can_lend() -> bool:
    """Kernels that are old, or that only emulate Linux, may not do all that is needed."""
    os.ftruncate((memory := shared_memory("probe")).fileno(), 2 * mmap.PAGESIZE)
    try:
        mapping = _Mapping(memory, 0, 2 * mmap.PAGESIZE)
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
    return [*seen, view[0]] == [0, 0, 1, False, True, 0, 1]


class Loans:
    def __init__(self, memory: Descriptor) -> None:
        self._memory = memory
        self._idle: dict[tuple[int, int], _Mapping] = {}
        """They stay mapped, since faulting their pages in would cost more than a copy."""
        self._lent: list[tuple[int, tuple[int, int], _Mapping]] = []
        self._strikes = 0
        self._lock = threading.RLock()
        is_alive = weakref.WeakMethod(self._before_fork)
        os.register_at_fork(before=lambda: (is_alive() or int)())

    @property
    def is_lending(self) -> bool:
        return self._strikes <= _MOST_STRIKES

    def lend(self, sample_id: int, offset: int, size_bytes: int) -> Bytes | None:
        """None if a copy is better. A loop that keeps or changes its batches soon gets copies."""
        if size_bytes < _LENT_FROM_BYTES or offset % ALIGNMENT or not self.is_lending:
            return None
        with self._lock:
            try:
                key = offset, size_bytes
                mapping = self._idle.pop(key, None) or _Mapping(self._memory, *key)
            except OSError:
                return None
            self._lent.append((sample_id, key, mapping))
            return mapping.view()

    def settle(self, end: int) -> None:
        """For the loans of the samples before this ID."""
        with self._lock:
            due = [loan for loan in self._lent if loan[0] < end]
            self._lent = [loan for loan in self._lent if loan[0] >= end]
            if not due:
                return
            are_clean = [self._take_back(key, mapping) for _, key, mapping in due]
            if self.is_lending:
                self._strikes = (
                    max(self._strikes - 1, 0) if all(are_clean) else self._strikes + _STRIKE
                )
            if not self.is_lending or len(self._idle) > _MOST_MAPPINGS:
                self._idle.clear()

    def _take_back(self, key: tuple[int, int], mapping: _Mapping) -> bool:
        if mapping.is_in_use():
            mapping.detach()
        elif not mapping.is_written():
            self._idle[key] = mapping
            return True
        return False

    def _before_fork(self) -> None:
        """A child may hold a batch for any time, and nobody would settle it there."""
        with self._lock:
            for _, _, mapping in self._lent:
                mapping.detach()
