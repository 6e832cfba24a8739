"""This module turns any state into the plain data that `torch.load(weights_only=True)` accepts.

That lets people load their weights safely and without Tenure, whatever else the run has kept.

Plain containers and tensors stay as they are, and torch preserves their ties and cycles. Any other
value is replaced by a *marker*, `{"__linked__": n}`. It stands for item `n` of one pickled list,
which is stored as a tensor of bytes under the file's `linked` key. Where a pickled value holds a
plain container, a tensor or a large array, the pickle has only a *link* to an item of the plain
list `linked["parts"]`. So each is stored once, and comes back as the same object.
"""

import io
import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tenure.state.harmless import HarmlessUnpickler
from tenure.state.migrations import OWN_PICKLE, MigratingUnpickler
from tenure.state.reader import Reader
from tenure.state.references import Reference, replace
from tenure.state.regions import Place

_LINKED = "__linked__"
_ATOMS = (str, float, bool, complex, type(None), torch.dtype, torch.device, torch.Size)
_LONGEST_BITS = 2000  # Torch does not read the opcode that longer ints are pickled with.
_PICKLED_BYTES = 1 << 16  # A larger array is stored as a tensor's data is, with no copy.


def _is_atom(value: object) -> bool:
    return value.bit_length() < _LONGEST_BITS if type(value) is int else type(value) in _ATOMS


def _is_plain_key(key: object) -> bool:
    return all(map(_is_plain_key, key)) if type(key) is tuple else _is_atom(key)


def _is_plain_mapping(value: Any) -> bool:
    if type(value) is Counter and not all(map(_is_atom, value.values())):
        return False
    if type(value) not in (dict, OrderedDict, Counter):
        return False
    if _LINKED in value or OWN_PICKLE in value:  # It would be mistaken for a marker.
        return False
    return all(map(_is_plain_key, value))


class _LinkingPickler(pickle.Pickler):
    """Pickles into a tensor. Where `link` returns something for a value, that is stored instead."""

    def __init__(self, link: Callable[[Any], Any]) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, 5)
        self._link = link

    def persistent_id(self, value: Any) -> Any:
        return self._link(value)

    def to_tensor(self, value: Any) -> torch.Tensor:
        self.dump(value)
        return torch.frombuffer(self._file.getbuffer(), dtype=torch.uint8)


class Encoder:
    """Encodes one tree of state, whose tensors and arrays `reader` has read from a snapshot."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._encoded: dict[int, Any] = {}
        """What each value has become, by the value's `id`. This keeps ties and cycles."""
        self._pickled_values: list[Any] = []
        self._parts: list[Any] = []
        self._part_numbers: dict[int, int] = {}
        self._leaves_in_region = Counter(place.space for place in reader.layout.places)
        # Torch saves a storage under one dtype only, so each region takes its first tensor's.
        tensors = (place for place in reversed(reader.layout.places) if not place.is_array)
        self._dtypes = {place.space: place.dtype for place in tensors}

    def encode(self, tree: dict[str, Any]) -> dict[str, Any]:
        """Returns the tree as plain data. It has a `linked` entry if it has any markers."""
        encoded: dict[str, Any] = self._encode(tree)
        if self._pickled_values:
            pickled = _LinkingPickler(self._link).to_tensor(self._pickled_values)
            encoded["linked"] = {"pickle": pickled, "parts": self._parts}
        return encoded

    def _encode(self, value: Any) -> Any:
        if _is_atom(value):
            return value
        # Each tuple is a new one, since torch cannot read one that holds itself.
        if type(value) is tuple:
            return tuple(map(self._encode, value))
        if id(value) in self._encoded:
            return self._encoded[id(value)]
        if self._is_plain_tensor(value):
            return value
        plain = type(value) is list or _is_plain_mapping(value)
        encoded: Any = type(value)() if plain else {}
        self._encoded[id(value)] = encoded
        if type(value) is list:
            encoded.extend(map(self._encode, value))
        elif plain:
            for key, item in value.items():
                encoded[key] = self._encode(item)
            if type(value) is OrderedDict:  # A state dict has `_metadata`.
                vars(encoded).update({k: self._encode(v) for k, v in vars(value).items()})
        else:
            encoded[_LINKED] = len(self._pickled_values)
            self._pickled_values.append(value)
        return encoded

    def _is_plain_tensor(self, value: Any) -> bool:
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.is_nested:
            return False
        if id(value) not in self._reader.leaves:
            return True
        return bool(value.dtype == self._dtypes[self._place(value).space])

    def _place(self, leaf: Any) -> Place:
        return self._reader.leaves[id(leaf)][1]

    def _is_part(self, value: Any) -> bool:
        """Says whether the pickle is to link to this value instead of holding it."""
        if id(value) in self._reader.leaves:
            is_small_array = isinstance(value, np.ndarray) and value.nbytes <= _PICKLED_BYTES
            # NumPy's own pickle forgets that an array of dates was read-only.
            if is_small_array and value.flags.writeable:
                return self._leaves_in_region[self._place(value).space] > 1
            return True
        if id(value) in self._encoded and (type(value) is list or _is_plain_mapping(value)):
            return True
        return type(value) is Reference

    def _link(self, value: Any) -> Any:
        """Returns the link that stands for a value in the pickle, or None to pickle the value.

        A link has the number of a part and its kind. A "plain" part is the value itself, and a
        "reference" part is the address of a kept object. A "view" part is a whole region of memory,
        and the link says where in it the tensor or the array lies.
        """
        if not self._is_part(value):
            return None
        if id(value) not in self._part_numbers:
            self._part_numbers[id(value)] = len(self._parts)
            self._parts.append(self._part(value))
        number = self._part_numbers[id(value)]
        if type(value) is Reference:
            return number, "reference"
        if id(value) not in self._reader.leaves or self._is_plain_tensor(value):
            return number, "plain"
        flag = value.flags.writeable if isinstance(value, np.ndarray) else value.requires_grad
        return number, "view", tuple(self._place(value)), flag

    def _part(self, value: Any) -> Any:
        if type(value) is Reference:
            return value.address
        if id(value) not in self._reader.leaves or self._is_plain_tensor(value):
            return self._encode(value)
        region = self._place(value).space
        dtype = self._dtypes.get(region, torch.uint8)
        return torch.empty(0, dtype=dtype, device="cpu").set_(self._reader.home(region)[0])


def markers_in(tree: Any, *, has_linked: bool) -> dict[int, dict[str, Any]]:
    """Returns the markers in an encoded tree, by their `id`.

    In a file with no `linked` entry, a dict with the key `__linked__` is the user's own.
    """
    markers: dict[int, dict[str, Any]] = {}

    def note(value: Any) -> Any:
        if type(value) is dict and (OWN_PICKLE in value or (has_linked and _LINKED in value)):
            markers[id(value)] = value
        return value

    replace(tree, note)
    return markers


def decode(contents: dict[str, Any], is_trusted: bool = True) -> dict[str, Any]:
    """Replaces each marker in a file's contents with its value, in place, and returns them.

    Tensors and arrays go on sharing the file's memory.
    """
    linked = contents.pop("linked", None)
    markers = markers_in(contents, has_linked=bool(linked))
    unpickler = _LinkUnpickler if is_trusted else _HarmlessLinkUnpickler
    together = unpickler(linked["pickle"], linked["parts"]).load() if linked else []
    values = {}
    for key, marker in markers.items():
        if OWN_PICKLE in marker:
            values[key] = unpickler(marker[OWN_PICKLE]).load()
        else:
            values[key] = together[marker[_LINKED]]
    # The unpickled values may hold plain containers, which may hold markers in turn.
    replace([contents, together], lambda value: values.get(id(value), value))
    return contents


def decode_branch(branch: Any, contents: dict[str, Any]) -> Any:
    """Returns one branch of a trusted file's contents, with its markers replaced by their values.

    Markers mean nothing outside their file, so this is for a branch that is to be saved elsewhere.
    Nothing is unpickled for a branch with no markers.
    """
    linked = contents.get("linked")
    if not markers_in(branch, has_linked=bool(linked)):
        return branch
    return decode({"branch": branch, "linked": linked})["branch"]


class _LinkUnpickler(MigratingUnpickler):
    """Reads a pickle from a tensor, and resolves the links that `Encoder._link` has put in it."""

    def __init__(self, pickled: torch.Tensor, parts: Sequence[Any] = ()) -> None:
        super().__init__(io.BytesIO(pickled.numpy().data))
        self._parts = parts
        self._made: dict[int, Any] = {}

    def persistent_load(self, link: Any) -> Any:
        number, kind, *details = link
        if number not in self._made:
            self._made[number] = self._make(self._parts[number], kind, *details)
        return self._made[number]

    @staticmethod
    def _make(part: Any, kind: str, place: Any = (), flag: bool = False) -> Any:
        if kind == "reference":
            return Reference(part)
        if kind == "plain":
            return part
        view = Place(*place).over(part.untyped_storage())
        if isinstance(view, torch.Tensor):
            return view.requires_grad_(flag)
        view.flags.writeable = flag
        return view


class _HarmlessLinkUnpickler(HarmlessUnpickler, _LinkUnpickler):
    """Does the same for a file from outside the run, in which only harmless types may appear."""
