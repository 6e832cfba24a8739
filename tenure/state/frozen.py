"""This module tracks frozen weights, which snapshots and checkpoints may be able to skip.

It always goes by a digest of their contents, since a write through `.data` leaves no other trace.
"""

import ctypes
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch.distributed.tensor import DTensor

from tenure.data.digest import contents
from tenure.data.packing import bytes_of, is_plain
from tenure.job import wording
from tenure.job.errors import JobError
from tenure.state.objects import state_of, uncompiled
from tenure.state.pieces import local
from tenure.state.regions import Leaf, Place
from tenure.state.row_sums import row_sums
from tenure.state.schema import Digests

_BY_ROWS = "rows:"


def digest(tensor: torch.Tensor) -> str:
    """Checkpoints hold these, so it must not change."""
    if tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        # NumPy's view would leave the storage unable to be resized.
        data = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
        return xxhash.xxh3_64_hexdigest(data if tensor.nbytes else b"")
    return xxhash.xxh3_64_hexdigest(bytes_of(tensor).data)


def checksum(leaf: Leaf) -> str:
    """Like `digest`, but a GPU's tensor stays where it is."""
    if isinstance(leaf, torch.Tensor):
        return digest(leaf) if leaf.is_cpu else checksums([leaf])[0]
    is_direct = leaf.flags.c_contiguous and leaf.dtype.kind in "biufc"
    return xxhash.xxh3_64_hexdigest(leaf.data if is_direct else contents(leaf).data)


def checksums(leaves: Sequence[Leaf]) -> list[str]:
    """Returns the `checksum` of each tensor or array, with one transfer from each GPU."""
    on_gpus: dict[torch.device, dict[int, torch.Tensor]] = defaultdict(dict)
    for number, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor) and not leaf.is_cpu:
            on_gpus[leaf.device][number] = leaf
    found = {
        number: _BY_ROWS + xxhash.xxh3_64_hexdigest(sums)
        for tensors in on_gpus.values()
        for number, sums in zip(tensors, row_sums(list(tensors.values())), strict=True)
    }
    return [found.get(number) or checksum(leaf) for number, leaf in enumerate(leaves)]


def stored_checksum(checksum: str, place: Place) -> bytes:
    """Returns the checksum that a snapshot's table has for a frozen tensor of this geometry."""
    return xxhash.xxh3_64_digest(f"{checksum} {place.dtype} {place.shape} {place.strides}".encode())


def are_known_to_differ(one: str, other: str) -> bool:
    """Compares two checksums. One from a GPU and one from the CPU say nothing about each other."""
    return one != other and one.startswith(_BY_ROWS) == other.startswith(_BY_ROWS)


def parameters(objects: Mapping[str, Any]) -> Iterator[tuple[str, str, torch.Tensor]]:
    """The kept modules' frozen ones, each with its kept name and its key."""
    for name, module in objects.items():
        if isinstance(module, torch.nn.Module):
            for key, parameter in module.named_parameters(remove_duplicate=False):
                is_made = not torch.nn.parameter.is_lazy(parameter)
                if is_made and not parameter.requires_grad and is_plain(local(parameter).detach()):
                    yield name, uncompiled(key), parameter


def as_constructed(objects: Mapping[str, Any], keys: Mapping[str, Collection[str]]) -> Digests:
    """A collective, if any of them is sharded."""
    found: Digests = {name: {} for name in sorted(keys.keys() & objects.keys())}
    for name in found:
        for key, tensor in state_of(objects[name]).items():
            if key in keys[name]:
                own = digest(local(tensor))
                whole = digest(tensor.full_tensor()) if isinstance(tensor, DTensor) else own
                found[name][key] = whole, own
    return found


def leave_out(entries: dict[str, Any]) -> list[Any]:
    """Removes the frozen weights that are as constructed from some entries, and returns them."""
    removed = []
    for name, digests in entries["frozen"].items():
        state = entries["state"][name]
        for key, (_, own) in digests.items():
            if key in state and digest(local(state[key])) == own:
                removed.append(state.pop(key))
    if removed and (exact := entries["exact"]):
        places = {Place.of(local(each)) for each in removed}
        for at, leaf in enumerate(exact["leaves"][: exact["in_place"]]):
            if leaf is not None and Place.of(local(leaf)) in places:
                exact["leaves"][at] = None
    return removed


def check(states: Mapping[str, Any], was: Digests, now: Digests) -> None:
    for name in was.keys() & now.keys():
        for key, (whole, _) in was[name].items():
            if key not in states[name] and key in now[name] and now[name][key][0] != whole:
                raise JobError(
                    f"the checkpoint leaves out the frozen {name}.{key}, and {wording.program()} "
                    "now makes other values for it; load the weights that the run began with"
                )


def put_back(objects: Mapping[str, Any], states: Mapping[str, Any], was: Digests) -> None:
    for name in was.keys() & objects.keys():
        fresh = state_of(objects[name])
        states[name].update(
            {k: fresh[k] for k in was[name] if k in fresh and k not in states[name]}
        )
