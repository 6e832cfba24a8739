"""Any state as the plain data that `torch.load(weights_only=True)` accepts, and back.

Plain containers and tensors stay as they are, and torch keeps their ties and cycles. Any other
value becomes a marker. One that shares nothing is `{"__pickle__": its pickle}`. The others are
`{"__linked__": n}`: they are pickled together, and that pickle refers to the plain containers and
to the data of tensors and arrays, so that each is stored once.
"""

import enum
import io
import pickle
import types
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tenure.state.harmless import HarmlessUnpickler
from tenure.state.reader import Reader
from tenure.state.references import Reference, replace
from tenure.state.regions import Place

_PICKLE, _LINKED = "__pickle__", "__linked__"
_ATOMS = (str, float, bool, complex, type(None), torch.dtype, torch.device, torch.Size)
_LONGEST_BITS = 2000  # Torch does not read the opcode that longer ints are pickled with.
_PICKLED_BYTES = 1 << 16  # A larger array is stored as a tensor's data is, with no copy.
_IMMUTABLE = (
    *(*_ATOMS, int, bytes, tuple, frozenset, type, enum.Enum, np.dtype, np.generic),
    *(types.FunctionType, types.BuiltinFunctionType, pickle.PickleBuffer),
)


def _is_atom(value: object) -> bool:
    return value.bit_length() < _LONGEST_BITS if type(value) is int else type(value) in _ATOMS


def _is_plain_key(key: object) -> bool:
    return all(map(_is_plain_key, key)) if type(key) is tuple else _is_atom(key)


def _is_plain_mapping(value: Any) -> bool:
    if type(value) is Counter and not all(map(_is_atom, value.values())):
        return False
    if type(value) not in (dict, OrderedDict, Counter) or _PICKLE in value or _LINKED in value:
        return False
    return all(map(_is_plain_key, value))


class _Pickler(pickle.Pickler):
    def __init__(self, persistent_id: Any) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, 5)
        self._persistent_id = persistent_id

    def persistent_id(self, value: Any) -> Any:
        return self._persistent_id(value)

    def tensor(self, value: Any) -> torch.Tensor:
        self.dump(value)
        return torch.frombuffer(self.file.getbuffer(), dtype=torch.uint8)


class Encoder:
    """Of state that `reader` has read as views of its buffer."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._encoded: dict[int, Any] = {}
        self._markers: list[tuple[Any, dict[str, Any]]] = []
        self._parts: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._leaves_in = Counter(place.space for place in reader.layout.places)
        # Torch saves a storage under one dtype only.
        tensors = (place for place in reversed(reader.layout.places) if not place.is_array)
        self._dtypes = {place.space: place.dtype for place in tensors}

    def encode(self, tree: dict[str, Any]) -> dict[str, Any]:
        """The tree, with a `linked` entry if it needs one."""
        encoded: dict[str, Any] = self._encode(tree)
        surveys = [self._survey(value) for value, _ in self._markers]
        holders = Counter(key for _, inside in surveys for key in inside)
        linked: list[Any] = []
        for (value, marker), (pickled, inside) in zip(self._markers, surveys, strict=True):
            if pickled is not None and all(holders[key] == 1 for key in inside):
                marker[_PICKLE] = pickled
            else:
                marker[_LINKED] = len(linked)
                linked.append(value)
        if linked:
            encoded["linked"] = {
                "pickle": _Pickler(self._link).tensor(linked),
                "parts": self._parts,
            }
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
            self._markers.append((value, encoded))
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
        """Whether the linked pickle refers to it, and does not hold it."""
        if id(value) in self._reader.leaves:
            small = isinstance(value, np.ndarray) and value.nbytes <= _PICKLED_BYTES
            return not small or self._leaves_in[self._place(value).space] > 1
        if id(value) in self._encoded and (type(value) is list or _is_plain_mapping(value)):
            return True
        return type(value) is Reference

    def _survey(self, value: Any) -> tuple[torch.Tensor | None, dict[int, Any]]:
        """Its pickle, unless that would refer to parts; and what else in it could be shared."""
        inside: dict[int, Any] = {}
        parts = []

        def note(item: Any) -> int | None:
            if isinstance(item, _IMMUTABLE):
                return None
            if self._is_part(item):
                parts.append(item)
                return 0
            inside[id(item)] = item
            return None

        pickled = _Pickler(note).tensor(value)
        return None if parts else pickled, inside

    def _link(self, value: Any) -> Any:
        if isinstance(value, _IMMUTABLE) or not self._is_part(value):
            return None
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._parts)
            self._parts.append(self._part(value))
        number = self._numbers[id(value)]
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


def decode(contents: dict[str, Any], is_trusted: bool = True) -> dict[str, Any]:
    """Changes `contents` in place. Its tensors and arrays go on sharing the file's memory."""
    linked = contents.pop("linked", None)
    markers: dict[int, dict[str, Any]] = {}

    def note(value: Any) -> Any:
        if type(value) is dict and (_PICKLE in value or (linked and _LINKED in value)):
            markers[id(value)] = value
        return value

    replace(contents, note)
    unpickler = _Unpickler if is_trusted else _WaryUnpickler
    together = unpickler(linked["pickle"], linked["parts"]).load() if linked else []
    values = {
        key: unpickler(marker[_PICKLE]).load() if _PICKLE in marker else together[marker[_LINKED]]
        for key, marker in markers.items()
    }
    replace([contents, together], lambda value: values.get(id(value), value))
    return contents


class _Unpickler(pickle.Unpickler):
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
        if kind != "view":
            return Reference(part) if kind == "reference" else part
        view = Place(*place).over(part.untyped_storage())
        if isinstance(view, torch.Tensor):
            return view.requires_grad_(flag)
        view.flags.writeable = flag
        return view


class _WaryUnpickler(_Unpickler, HarmlessUnpickler):
    """For a file from outside the run."""
