"""This module looks after the data of tensors and arrays, which are called *leaves*.

Whether an original's data has changed is judged by a checksum. Torch's version counter would not
do: it misses writes through `.data` and NumPy, fused optimizers, and batch norm's running mean.
"""

import bisect
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from tenure.state import devices
from tenure.state.passing import PassingMemory
from tenure.state.regions import Arrangement, Leaf, Place, arrange
from tenure.state.snapshot import unexpanded
from tenure.state.tracking.graph import GraphNode
from tenure.state.tracking.saver import MEMORY
from tenure.state.tracking.savers.tensors import DataSaver
from tenure.state.tracking.values import ABSENT

LARGE_BYTES = 1 << 16
"""A smaller tensor is quicker to copy from a GPU than to checksum there."""
_MOST_THREADS = 4  # More would only wait for the memory bus.


def leaf_of(node: GraphNode) -> Any:
    """Returns what has the object's data: a plain tensor, an array or a DTensor."""
    return node.saver.leaf(node.value) if isinstance(node.saver, DataSaver) else node.value


def has_own_memory(node: GraphNode) -> bool:
    """Says whether the object's data lies elsewhere than in memory that the set-up gave it."""
    return node.is_new or MEMORY in (node.was or ())


def form_of(leaf: Leaf) -> tuple[Any, ...]:
    """Returns a leaf's dtype, shape and strides."""
    return tuple(Place.of(leaf)[2:])


def fill(live: Leaf, saved: Any) -> None:
    """Copies saved data into a live leaf of the same shape."""
    if isinstance(live, np.ndarray):
        np.copyto(live, saved)
        return
    with torch.inference_mode(live.is_inference()):
        target = unexpanded(live.detach())
        target.copy_(saved[tuple(map(slice, target.shape))] if target.dim() else saved)


def fill_all(pairs: Iterable[tuple[Leaf, Any]], least_bytes_for_threads: int = 32 << 20) -> None:
    """Fills each live leaf from its saved one. Those in one storage are filled in their order.

    Torch copies on one core where it has been given one thread, as under `torchrun`. Nothing else
    of the rank's runs during a restore, so large tensors on the host are then dealt out to threads.
    """
    by_storage: defaultdict[int, list[tuple[Leaf, Any]]] = defaultdict(list)
    for live, saved in pairs:
        if isinstance(live, torch.Tensor) and live.is_cpu:
            by_storage[live.untyped_storage().data_ptr()].append((live, saved))
        else:
            fill(live, saved)

    def size_bytes(group: list[tuple[Leaf, Any]]) -> int:
        return sum(live.nbytes for live, _ in group)

    def fill_group(group: list[tuple[Leaf, Any]]) -> None:
        for live, saved in group:
            fill(live, saved)

    groups = sorted(by_storage.values(), key=size_bytes, reverse=True)
    if torch.get_num_threads() == 1 and sum(map(size_bytes, groups)) >= least_bytes_for_threads:
        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS)) as pool:
            list(pool.map(fill_group, groups))
    else:
        list(map(fill_group, groups))


def view_of(base: Leaf, offset_bytes: int, form: tuple[Any, ...]) -> Leaf:
    """Returns a leaf of this form that lies in the base's memory, so far from its start."""
    if isinstance(base, np.ndarray):
        base = torch.from_numpy(base.ravel("K").view(np.uint8))
    start = int(base.storage_offset()) * base.itemsize + offset_bytes
    return Place(0, start, *form).over(base.untyped_storage())


class Bases:
    """Finds the original in whose memory a leaf lies, so that a view comes back as a view."""

    def __init__(self, nodes: Iterable[GraphNode]) -> None:
        found = []
        for node in nodes:
            if node.value is not ABSENT and node.is_named and not has_own_memory(node):
                place = Place.of(leaf := leaf_of(node))
                is_usable = torch.is_tensor(leaf) or (leaf.flags.forc and leaf.flags.writeable)
                if is_usable and place.size_bytes and place.fills(extent := place.extent()):
                    found.append((place.space, extent.start, -extent.stop, node.number, node))
        self._starts: list[tuple[int, int]] = []
        self._bases: list[tuple[int, GraphNode]] = []
        for space, start, negative_stop, _, node in sorted(found):
            is_inside = self._starts and self._starts[-1][0] == space
            if not (is_inside and -negative_stop <= self._bases[-1][0]):
                self._starts.append((space, start))
                self._bases.append((-negative_stop, node))

    def find(self, leaf: Leaf) -> tuple[GraphNode, int] | None:
        """Returns the original and the leaf's distance from its start in bytes, if there is one."""
        place = Place.of(leaf)
        at = bisect.bisect_right(self._starts, (place.space, place.start)) - 1
        if at < 0 or self._starts[at][0] != place.space or place.start >= self._bases[at][0]:
            return None
        (_, start), (stop, node), extent = self._starts[at], self._bases[at], place.extent()
        is_aligned = not start % leaf.itemsize and not place.start % leaf.itemsize
        if extent and start <= extent.start and extent.stop <= stop and is_aligned:
            return node, place.start - start
        return None


def private_copies(
    leaves: Sequence[Leaf],
    numbers: Sequence[int],
    own: torch.device,
    spare: Collection[torch.Tensor] = (),
) -> list[Leaf]:
    """Copies leaves into new memory, in which they overlap each other as they do now.

    Each goes to the device that its number stands for, where the rank has this `own` device. The
    memory of the `spare` tensors is used first.
    """
    layout = arrange(list(map(Place.of, leaves)), numbers)
    unused = defaultdict(list)
    for storage in {id(each.untyped_storage()): each.untyped_storage() for each in spare}.values():
        unused[storage.nbytes(), storage.device].append(storage)
    storages = []
    for region in layout.regions:
        where = devices.find(region.device, own)
        if region.device == devices.PINNED and own.type == "cuda":
            pinned = torch.empty(
                region.size_bytes, dtype=torch.uint8, device=where, pin_memory=True
            )
            storages.append(pinned.untyped_storage())
        elif fitting := unused.get((region.size_bytes, where)):
            storages.append(fitting.pop())
        else:
            storages.append(torch.UntypedStorage(region.size_bytes, device=where))
    return _copied_into(storages, layout, leaves)


def passing_copies(leaves: Sequence[Leaf]) -> list[Leaf]:
    """Does the same on the host, for copies that only serve to fill the leaves again."""
    layout = arrange(list(map(Place.of, leaves)), [devices.CPU] * len(leaves))
    memory = PassingMemory(is_extra=True)
    return _copied_into(
        [memory.storage(each.size_bytes) for each in layout.regions], layout, leaves
    )


def _copied_into(
    storages: list[torch.UntypedStorage], layout: Arrangement, leaves: Sequence[Leaf]
) -> list[Leaf]:
    copies = [place.over(storages[place.space]) for place in layout.places]
    fill_all((copies[number], leaves[number]) for number in layout.copied)
    return copies
