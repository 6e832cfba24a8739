"""This module describes a rank's piece of a DTensor without needing a process group.

A DTensor belongs to a device mesh, which exists only among live ranks. So a snapshot stores the
rank's local data as a `TensorPiece`, with a plain description of where that lies in the whole
tensor. Any process can then write it to a checkpoint, or copy it into another layout.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import attrs
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate
from torch.distributed.tensor import Shard as Split
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from tenure.state.references import Address

KeyPath = tuple[str | int, ...]
"""The keys and indices that lead to a value in a snapshot's entries."""
_NAMED = ("state", "run_state", "changes")


class Cut(NamedTuple):
    """Where a piece lies in its whole tensor. Checkpoints store these as tuples, in this order."""

    shape: tuple[int, ...]
    """The shape of the whole tensor."""
    offsets: tuple[int, ...]
    mesh: str = ""
    """The mesh's ranks, as the text of a nested list. It is empty for a plain tensor."""
    placements: tuple[str, ...] = ()
    """For each axis of the mesh: "R" if replicated, "S0" if split on dimension 0, "Psum" if
    partial.

    Any other placement is its text after a "?".
    """
    is_first: bool = True
    """This is the first of the mesh's ranks that have this same piece."""

    @property
    def is_partial(self) -> bool:
        """Whether the pieces have yet to be summed, and so mean nothing under another layout."""
        return any(each.startswith("P") for each in self.placements)


@attrs.define(eq=False)
class TensorPiece:
    """One rank's piece of a DTensor, as it is read from a snapshot or a checkpoint."""

    data: torch.Tensor
    cut: Cut
    form: int = 0
    """The flags that `snapshot.in_form` takes: whether it is a parameter, and is trained."""
    address: Address | None = None
    """Where the DTensor is in a kept object, if it is in one."""


def local(value: Any) -> Any:
    """Returns this rank's data of a DTensor or a piece. Any other value is returned as it is."""
    if isinstance(value, DTensor):
        return value._local_tensor
    return value.data if type(value) is TensorPiece else value


def cut_of(tensor: torch.Tensor) -> Cut:
    """Returns where this rank's data lies in a tensor. A plain tensor is its own only piece."""
    if isinstance(tensor, DTensor):
        return _cut(tensor.device_mesh, tensor.placements, tensor.shape)
    return Cut(tuple(tensor.shape), (0,) * tensor.dim())


@functools.cache
def _cut(mesh: DeviceMesh, placements: tuple[Placement, ...], shape: torch.Size) -> Cut:
    offsets, place = (0,) * len(shape), mesh.get_coordinate()
    if place is not None:
        offsets = compute_local_shape_and_global_offset(shape, mesh, placements)[1]
    pairs = zip(place or (), placements, strict=False)
    is_first = place is not None and not any(at and each.is_replicate() for at, each in pairs)
    names = tuple(map(_name, placements))
    return Cut(tuple(shape), tuple(map(int, offsets)), str(mesh.mesh.tolist()), names, is_first)


def _name(placement: Placement) -> str:
    if isinstance(placement, Partial):
        return f"P{placement.reduce_op}"
    if type(placement) is Split:
        return f"S{placement.dim}"
    return "R" if placement.is_replicate() else f"?{placement}"


def placements_of(cut: Cut) -> list[Placement] | None:
    """Rebuilds a cut's placements, or returns None if one is of a kind that has no name here."""
    if any(name.startswith("?") for name in cut.placements):
        return None
    return [_placement(name) for name in cut.placements]


def _placement(name: str) -> Placement:
    if name == "R":
        return Replicate()
    if name.startswith("S"):
        return Split(int(name[1:]))
    return Partial(name[1:])


def copy_overlap(target: TensorPiece, source: TensorPiece) -> int:
    """Copies what two pieces of one tensor have in common, and returns how many items that is."""
    into, out_of = target.data, source.data
    if not (into.numel() and out_of.numel()):
        return 0
    starts = zip(target.cut.offsets, source.cut.offsets, strict=True)
    for dim, (target_start, source_start) in enumerate(starts):
        low = max(target_start, source_start)
        size = min(target_start + into.shape[dim], source_start + out_of.shape[dim]) - low
        if size <= 0:
            return 0
        into = into.narrow(dim, low - target_start, size)
        out_of = out_of.narrow(dim, low - source_start, size)
    into.detach().copy_(out_of)
    return into.numel()


def walk(
    tree: Any, path: KeyPath = (), above: tuple[int, ...] = ()
) -> Iterator[tuple[KeyPath, Any]]:
    """Yields each value with its path, as `torch.distributed.checkpoint` flattens a state dict.

    `above` has the `id` of each enclosing container, so that a cycle ends the walk.
    """
    nested = Mapping, torch.Tensor, TensorPiece, list
    if id(tree) in above:
        return
    if isinstance(tree, Mapping):
        for key, item in tree.items():
            yield from walk(item, (*path, str(key)), (*above, id(tree)))
    elif isinstance(tree, list | tuple) and any(isinstance(item, nested) for item in tree):
        for at, item in enumerate(tree):
            yield from walk(item, (*path, at), (*above, id(tree)))
    else:
        yield path, tree


def paths_of(entries: Mapping[str, Any], pieces: list[TensorPiece]) -> dict[int, KeyPath]:
    """Returns the path of each piece by its `id`. The path is the same in every rank's shard.

    A piece that `walk` does not reach, such as an attribute of an object, is numbered under
    "other".
    """
    if not pieces:
        return {}
    # This goes backwards, so that a piece that appears twice gets its first path.
    found = reversed(list(walk({key: entries[key] for key in _NAMED})))
    paths = {id(value): path for path, value in found if type(value) is TensorPiece}
    numbers = itertools.count()
    return {id(each): paths.get(id(each)) or ("other", str(next(numbers))) for each in pieces}
