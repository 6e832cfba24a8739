"""This module describes state for a snapshot. `writer` writes that, and `reader` reads it back.

A snapshot may be taken at every step, so the bulk of the state must not go through `pickle`. The
data of tensors and arrays, which are called *leaves*, is copied straight into the snapshot's
memory. Only the structure around them is pickled, with each leaf as a number.
"""

import functools
import io
import itertools
import operator
import pickle
import types
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import attrs
import numpy as np
import torch
from torch.distributed.tensor import DTensor

from tenure.data.digest import contents
from tenure.job import wording
from tenure.job.errors import JobError
from tenure.job.interruptions import raise_if_interruption
from tenure.state.devices import number_of
from tenure.state.objects import refuse_unknown_sharding
from tenure.state.pieces import TensorPiece, cut_of, local
from tenure.state.references import Address, Reference
from tenure.state.regions import Arrangement, Leaf, Place, arrange, geometry_of, is_leaf

# A leaf's *form* is a sum of these flags, which say what its data alone does not.
_PARAMETER, _TRAINED, READ_ONLY = 1, 2, 4


@attrs.frozen
class SnapshotState:
    """What a snapshot is to hold."""

    entries: dict[str, Any]
    """The state, in named entries that can be read back one at a time, in this order."""
    addresses: Mapping[int, Address] = attrs.Factory(dict)
    """The address of each kept object and each part of one, by `id` (see `references`)."""
    devices: Mapping[Place, int] = attrs.Factory(dict)
    """The devices on which tensors belong, for state that has been read onto the CPU."""
    own_gpu: int = 0
    """The index of the GPU from which the others are numbered (see `devices`)."""
    frozen: Collection[int] = ()
    """The addresses of tensors that have probably not changed, and are checked before a copy."""
    checksums: Mapping[Place, str] = attrs.Factory(dict)
    """The present checksums of those tensors, as far as they have been computed already."""
    is_from_file: bool = False
    """A checkpoint does not say what is frozen, so all its large tensors go to the frozen store."""

    def arrange(self, leaves: list[Leaf], found: list[Place]) -> Arrangement:
        """Lays out a buffer for this state's leaves, which are `found` at these places."""
        pairs = zip(leaves, found, strict=True)
        numbers = [self.devices.get(at) or number_of(leaf, self.own_gpu) for leaf, at in pairs]
        return arrange(found, numbers)


@attrs.frozen(eq=False)
class Prepickled:
    """Stands in a snapshot's entries for a value that has been pickled ahead, without its leaves.

    The leaves are read back as plain tensors, whatever they are now. One that is in several such
    values is read back as one object.
    """

    pickled: bytes | None
    """It is None if the value is just the list of the leaves."""
    leaves: list[Any]
    stamp: object = None
    """Any object, which is the same only while the leaves are, and lie where they did."""
    numberings: dict[Any, Any] = attrs.field(factory=dict, init=False)
    """How `Pickled` last numbered the leaves."""

    @functools.cached_property
    def index(self) -> tuple[list[int], dict[int, Any], list[DTensor]]:
        """The `id` of each leaf, the distinct leaves by `id`, and the DTensors among those."""
        ids = list(map(id, self.leaves))
        by_id = dict(zip(ids, self.leaves, strict=True))
        kinds = {kind for kind in set(map(type, self.leaves)) if issubclass(kind, DTensor)}
        return ids, by_id, [each for each in by_id.values() if type(each) in kinds] if kinds else []

    @classmethod
    def of(cls, value: Any, stamp: object = None) -> "Prepickled":
        pickler = _LeafCollector(file := io.BytesIO(), 5)
        pickler.leaves = []
        pickler.dump(value)
        return cls(file.getvalue(), pickler.leaves, stamp)


class _LeafCollector(pickle.Pickler):
    """Pickles a value with each tensor and array as its place in `leaves`."""

    leaves: list[Any]

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, torch.Tensor | np.ndarray):
            return None
        self.leaves.append(value)
        return len(self.leaves) - 1


# A snapshot's pickles call these four functions, and `Reader` puts its own methods in their place.


def saved_leaf(number: int, form: int, address: Address | None) -> Leaf:
    raise NotImplementedError("this name stands for a tensor or an array; `Reader` resolves it")


def saved_piece(number: int, cut: tuple[Any, ...], form: int, address: Address | None) -> Any:
    raise NotImplementedError("this name stands for a DTensor's piece; `Reader` resolves it")


def saved_prepickled(pickled: bytes | None, numbers: list[int], cuts: dict[int, Any]) -> Any:
    raise NotImplementedError("this name stands for a `Prepickled`; `Reader` resolves it")


def saved_reference(address: Address) -> Any:
    raise NotImplementedError("this name stands for a kept object; `Reader` resolves it")


PLACEHOLDERS = saved_leaf, saved_piece, saved_prepickled, saved_reference


class Pickled(pickle.Pickler):
    """Pickles some state without the data of its leaves, which it collects in `leaves`."""

    def __init__(self, state: SnapshotState) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, 5)
        self.leaves: list[Leaf] = []
        self.whereabouts: list[Any] = []
        """This is equal for two states only if their leaves lie at the same places."""
        self.named: set[Any] = set()
        """The classes and functions that reading it will import."""
        self.has_shards = False
        """Whether the state has a piece of a DTensor."""
        self._addresses = state.addresses
        self._numbers: list[dict[int, int]] = []
        """For each `Prepickled` so far, the numbers of the leaves that it added, by their `id`."""
        self._stamps: list[tuple[int, object]] = []
        try:
            for entry in (tuple(state.entries), *state.entries.values()):
                self.dump(entry)
        except JobError:
            raise
        except Exception as error:
            raise_if_interruption(error)
            whose = wording.pick(job="run.state or a kept object's state", script="a state dict")
            raise JobError(
                f"{whose} cannot be saved: {error}; put only what pickles in it"
            ) from None
        self.pickled = self._file.getvalue()
        self.clear_memo()

    def reducer_override(self, value: Any) -> Any:
        """Puts a placeholder in the pickle for each leaf, piece and kept object."""
        if type(value) is Prepickled:
            return saved_prepickled, (value.pickled, *self._number(value))
        address = self._addresses.get(id(value))
        if is_leaf(value):
            self.leaves.append(value if type(value) is np.ndarray else value.detach())
            self.whereabouts.append(Place.of(self.leaves[-1]))
            return saved_leaf, (len(self.leaves) - 1, _form(value), address)
        if isinstance(value, DTensor):
            value = TensorPiece(local(value).detach(), cut_of(value), _form(value), address)
        if type(value) is TensorPiece:
            self.leaves.append(_plain_piece(value.data))
            self.whereabouts.append(Place.of(value.data))
            self.has_shards = True
            return saved_piece, (len(self.leaves) - 1, tuple(value.cut), value.form, value.address)
        if isinstance(value, type | types.FunctionType):
            self.named.add(value)
        elif isinstance(value, torch.Tensor):
            holder = wording.pick(job="run.state or a kept object", script="a state dict")
            refuse_unknown_sharding(holder, value)
        elif type(value) is Reference:
            return saved_reference, (value.address,)
        elif address:
            return saved_reference, (address,)
        elif type(value) is types.MethodType and (owner := self._addresses.get(id(value.__self__))):
            return saved_reference, ((*owner, "method", value.__name__),)
        return NotImplemented

    def _number(self, value: Prepickled) -> tuple[list[int], dict[int, tuple[Any, ...]]]:
        """Collects its leaves, and returns their numbers and the cuts of the DTensors."""
        ids, by_id, spread = value.index
        # The numbers are as they were the last time if all that comes before them is.
        key = len(self.leaves), *self._stamps
        is_steady = value.stamp is not None and not spread
        if (numbering := value.numberings.get(key)) is None:
            known = {each: at for earlier in self._numbers for each, at in earlier.items()}
            new = list(itertools.filterfalse(known.__contains__, by_id))
            own = dict(zip(new, itertools.count(len(self.leaves))))
            numbering = (
                own,
                list(map(by_id.__getitem__, new)),
                list(map((known | own).__getitem__, ids)),
            )
            value.numberings.clear()
            value.numberings[key] = numbering
        own, leaves, numbers = numbering
        self._numbers.append(own)
        self._stamps.append((len(self.leaves), value.stamp or object()))
        if spread:
            self.has_shards = True
            leaves = [_plain_piece(local(leaf)) for leaf in leaves]
        self.leaves += leaves
        self.whereabouts += [len(leaves), *([value.stamp] if is_steady else _whereabouts(leaves))]
        pairs = zip(numbers, value.leaves, strict=True) if spread else ()
        return numbers, {at: tuple(cut_of(each)) for at, each in pairs if isinstance(each, DTensor)}

    def checksum(self) -> int:
        """Returns a checksum of the whole state, with the leaves' data."""
        total = zlib.crc32(self.pickled)
        for leaf in self.leaves:
            total = zlib.crc32(contents(leaf).data, total)
        return total


def _plain_piece(data: Any) -> Any:
    if not is_leaf(data):
        raise JobError(
            f"Tenure cannot save a DTensor of {type(data).__name__}s; shard plain tensors"
        )
    return data


def _form(leaf: Leaf) -> int:
    if isinstance(leaf, np.ndarray):
        return 0 if leaf.flags.writeable else READ_ONLY
    form = _PARAMETER if isinstance(leaf, torch.nn.Parameter) else 0
    if leaf.requires_grad and leaf.is_leaf:
        form |= _TRAINED
    return form


def in_form(tensor: torch.Tensor, form: int) -> torch.Tensor:
    """Makes a plain tensor a parameter, or has it require a gradient, as its saved form says."""
    if form & _PARAMETER:
        return torch.nn.Parameter(tensor, bool(form & _TRAINED))
    return tensor.requires_grad_() if form & _TRAINED else tensor


def _whereabouts(leaves: list[Any]) -> list[Any]:
    """Returns what `Place.of` would tell of each leaf, in a fraction of the time."""
    is_array = [type(leaf) is np.ndarray for leaf in leaves]
    tensors = list(itertools.compress(leaves, map(operator.not_, is_array)))
    arrays = map(Place.of, itertools.compress(leaves, is_array))
    return [is_array, *arrays, *geometry_of(tensors), *map(operator.attrgetter("dtype"), tensors)]


def unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a view that has each item once, since torch will not write to an expanded tensor."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())]


def copy(targets: list[torch.Tensor], sources: list[torch.Tensor], wait: bool = True) -> None:
    """Copies each source into its target. Without `wait`, a GPU's copies are only queued."""
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(targets, sources, non_blocking=not wait)
