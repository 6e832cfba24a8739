"""A rank's piece of a DTensor, as a snapshot holds it: its data, and where that lies."""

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

Path = tuple[str | int, ...]
_NAMED = ("state", "run_state", "changes")


class Cut(NamedTuple):
    shape: tuple[int, ...]
    """Of the whole."""
    offsets: tuple[int, ...]
    mesh: str = ""
    placements: tuple[str, ...] = ()
    is_first: bool = True
    """Among the ranks of its mesh that have the same piece."""

    @property
    def is_partial(self) -> bool:
        """The pieces are attempts of a sum, and mean nothing under another layout."""
        return any(each.startswith("P") for each in self.placements)


@attrs.define(eq=False)
class TensorPiece:
    data: torch.Tensor
    cut: Cut
    form: int = 0
    address: Address | None = None
    """If it is a kept object, or a part of one."""


def local(value: Any) -> Any:
    """What this rank has of it."""
    if isinstance(value, DTensor):
        return value._local_tensor
    return value.data if type(value) is TensorPiece else value


def cut_of(tensor: torch.Tensor) -> Cut:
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
    """None if one of them is of a kind that only a live tensor can give."""
    if any(name.startswith("?") for name in cut.placements):
        return None
    return [
        Replicate()
        if name == "R"
        else Split(int(name[1:]))
        if name[0] == "S"
        else Partial(name[1:])
        for name in cut.placements
    ]


def copy_overlap(target: TensorPiece, source: TensorPiece) -> int:
    """Returns how many items the two pieces have in common."""
    into, out_of = target.data, source.data
    if not (into.numel() and out_of.numel()):
        return 0
    for dim, starts in enumerate(zip(target.cut.offsets, source.cut.offsets, strict=True)):
        low = max(starts)
        size = min(starts[0] + into.shape[dim], starts[1] + out_of.shape[dim]) - low
        if size <= 0:
            return 0
        into, out_of = (
            into.narrow(dim, low - starts[0], size),
            out_of.narrow(dim, low - starts[1], size),
        )
    into.detach().copy_(out_of)
    return into.numel()


def walk(tree: Any, path: Path = (), above: tuple[int, ...] = ()) -> Iterator[tuple[Path, Any]]:
    """Each value with its path, as `torch.distributed.checkpoint` flattens a state dict."""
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


def paths_of(entries: Mapping[str, Any], shards: list[TensorPiece]) -> dict[int, Path]:
    """By `id`. A piece has the same path in every rank's part of a snapshot."""
    if not shards:
        return {}
    found = reversed(list(walk({key: entries[key] for key in _NAMED})))
    paths = {id(value): path for path, value in found if type(value) is TensorPiece}
    numbers = itertools.count()
    return {id(each): paths.get(id(each)) or ("other", str(next(numbers))) for each in shards}
