"""The checkpoint file: a `torch.save` of plain data, which loads without Tenure.

    {"state": {kept name: its state}, "run_state": {...}, "constructed": {...}, "tenure": block}

A value that `weights_only=True` would refuse is stored as `{"__pickle__": uint8 tensor}`.
"""

import copy
import os
import pickle
import zipfile
from collections import Counter, OrderedDict
from pathlib import Path
from typing import Any

import torch

from .job import JobError

FORMAT = 1
_PICKLE = "__pickle__"
_PLAIN = (
    *(str, int, float, bool, complex, type(None)),
    *(torch.Tensor, torch.nn.Parameter, torch.dtype, torch.device, torch.Size),
)
_MAPPINGS = (dict, OrderedDict, Counter)


class TornFile(Exception):
    """The file is not a whole checkpoint."""


def write(path: Path, tree: dict[str, Any], block: dict[str, Any]) -> None:
    """Either all of the new file is there, even after a power cut, or what was there before is."""
    contents = {key: _encode(tree[key]) for key in ("state", "run_state", "constructed")}
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb") as file:
            torch.save({**contents, "tenure": {"format": FORMAT, **block}}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except RuntimeError as error:
        # Torch reports a failed write in terms of its own, with the reason behind it.
        raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def read(path: Path) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The tree and the block. A PyTorch checkpoint that is not Tenure's has no block."""
    try:
        if zipped := zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
                    raise zipfile.BadZipFile("its checksums do not match")
        contents = torch.load(path, "cpu", weights_only=True, mmap=zipped)
    except (PermissionError, MemoryError):
        raise  # The file may be whole, and skipping it would throw its steps away.
    except Exception as error:
        if zipfile.is_zipfile(path) and "Unsupported global" in str(error):
            raise JobError(
                "it holds pickled objects; save a dict of state dicts, which "
                "torch.load(weights_only=True) accepts"
            ) from None
        raise TornFile(str(error).strip().split(". ")[0] or type(error).__name__) from None
    if not isinstance(contents, dict):
        raise JobError(f"it must hold a dict by kept name, not a {type(contents).__name__}")
    block = contents.get("tenure")
    if not isinstance(block, dict):
        return {"state": contents, "run_state": {}, "constructed": {}}, None
    if block.get("format", 0) > FORMAT:
        raise JobError(
            f"it has format version {block['format']}, and this Tenure reads up to version "
            f"{FORMAT}; upgrade Tenure"
        )
    return {key: _decode(contents[key]) for key in ("state", "run_state", "constructed")}, block


def _encode(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value.cpu() if isinstance(value, torch.Tensor) else value
    if type(value) in (list, tuple):
        return type(value)(map(_encode, value))
    if type(value) in _MAPPINGS and _PICKLE not in value and all(map(_is_plain_key, value)):
        return _map_values(value, _encode)
    return {_PICKLE: torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)}


def _decode(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_decode, value))
    if type(value) not in _MAPPINGS:
        return value
    if _PICKLE in value:
        return pickle.loads(value[_PICKLE].numpy().tobytes())
    return _map_values(value, _decode)


def _is_plain_key(key: object) -> bool:
    return all(map(_is_plain_key, key)) if type(key) is tuple else type(key) in _PLAIN


def _map_values(mapping: Any, change: Any) -> Any:
    changed = copy.copy(mapping)  # With a state dict's `_metadata`.
    for key, value in mapping.items():
        changed[key] = change(value)
    return changed
