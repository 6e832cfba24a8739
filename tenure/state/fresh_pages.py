"""This module spares a restore from copying the pages of a file that it is about to overwrite.

Weights that were loaded by safetensors or `torch.load(mmap=True)` lie in a private mapping of their
file. Writing to those has the kernel first copy each small page, which takes several times as long
as the write. So the pages are exchanged for fresh ones, which are huge where the kernel has those.
"""

import errno
import mmap
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from tenure.data.slots import memory
from tenure.state.buffers import SMALL_BYTES, whole_pages
from tenure.state.regions import Leaf, Place

_MADV_HUGEPAGE = 14
_LEAST_BYTES = 2 << 20  # Each exchange splits a mapping, and a process can have only so many.


def unmap_files_under(leaves: Iterable[Leaf]) -> None:
    """Gives these leaves fresh pages where they had a file's. They must be filled next."""
    extents = [Place.of(leaf).extent() for leaf in leaves if _is_exchangeable(leaf)]
    if sum(map(len, extents)) <= SMALL_BYTES:
        return
    mappings = list(_private_file_mappings())
    for extent in _joined(extents):
        for mapping in mappings:
            start = whole_pages(max(extent.start, mapping.start))
            stop = min(extent.stop, mapping.stop) // mmap.PAGESIZE * mmap.PAGESIZE
            if stop - start >= _LEAST_BYTES:
                _exchange(start, stop - start)


def _is_exchangeable(leaf: Leaf) -> bool:
    """A GPU would go on reading the old pages of a pinned tensor."""
    if not (isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.is_contiguous()):
        return False
    return not (torch.cuda.is_initialized() and leaf.is_pinned())


def _joined(extents: list[range]) -> list[range]:
    """Joins the extents that touch or overlap."""
    joined: list[range] = []
    for extent in sorted(extents, key=lambda each: each.start):
        if joined and extent.start <= joined[-1].stop:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, extent.stop))
        else:
            joined.append(extent)
    return joined


def _private_file_mappings() -> Iterator[range]:
    """Yields the addresses of each mapping of a file that can be written without changing it."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, permissions, _, _, inode, *_ = line.split()
        if permissions == b"rw-p" and inode != b"0":
            start, stop = (int(each, 16) for each in addresses.split(b"-"))
            if stop - start >= _LEAST_BYTES:
                yield range(start, stop)


def _exchange(address: int, size_bytes: int) -> None:
    try:
        memory.map_range(size_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, over=address)
    except OSError as error:
        if error.errno != errno.EINVAL:  # As on hugetlbfs, whose pages are then still there.
            raise MemoryError("the kernel has refused fresh pages for restored weights") from error
    else:
        memory.advise(address, size_bytes, _MADV_HUGEPAGE)
