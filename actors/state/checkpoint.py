"""The checkpoint file: a `torch.save` of plain data, which loads without Tenure.

    {"state": {kept name: its state}, "run_state": {...}, "constructed": {...}, "kept": {...},
     "tenure": block}

`encoding` says what becomes of a value that is not plain. A file has format 3 if it leaves out
frozen weights, 2 if it has a `linked` entry, and else format 1.
"""

import contextlib
import os
import pickle
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..errors import JobError
from ..runtime.descriptors import Descriptor
from ..runtime.errors import Fault
from . import finite, frozen
from .encoding import Encoder, decode
from .reader import Reader
from .regions import Place
from .snapshot import State

FORMAT = 3
_PUBLIC = ("state", "run_state", "constructed")
_PRIVATE = ("carried", "changes", "watched", "frozen")
_OUR_KEY = b"X\x06\x00\x00\x00tenure"  # As a pickle has it.


class TornFile(Exception):
    """The file is not a whole checkpoint."""


def write(
    path: Path, snapshot: Descriptor, block: dict[str, Any], last_finite: int | None = None
) -> list[str]:
    """Returns the kept tensors that are not finite. With any, the block has `last_finite`."""
    reader = Reader(snapshot)
    entries = reader.entries()
    spoilt = finite.spoilt(entries["state"], entries["watched"])
    is_lacking = frozen.leave_out(entries)
    contents = encoded(reader, tree_of(reader))
    block = {"format": 3 if is_lacking else 2 if "linked" in contents else 1, **block}
    save(path, {**contents, "tenure": block | ({"last_finite": last_finite} if spoilt else {})})
    return spoilt


def tree_of(reader: Reader) -> dict[str, Any]:
    entries, regions = reader.entries(), reader.layout.regions
    kept = {key: entries[key] for key in _PRIVATE}
    kept["references"] = [pair for pair in reader.references if torch.is_tensor(pair[0])]
    kept["on_gpu"] = [leaf for leaf, place in reader.leaves.values() if regions[place.space].on_gpu]
    return {key: entries[key] for key in _PUBLIC} | {"kept": kept}


def encoded(reader: Reader, tree: dict[str, Any]) -> dict[str, Any]:
    with room_to_recurse():
        return Encoder(reader).encode(tree)


def read(path: Path, advance_scheduler: bool = False) -> tuple[State, dict[str, Any] | None]:
    """The state and the block. A PyTorch checkpoint that is not Tenure's has no block."""
    return state_in(load(path), advance_scheduler)


def check_format(block: dict[str, Any]) -> None:
    if block.get("format", 0) > FORMAT:
        raise JobError(
            f"it has format version {block['format']}, and this Tenure reads up to version "
            f"{FORMAT}; upgrade Tenure"
        )


def state_in(contents: Any, advance_scheduler: bool) -> tuple[State, dict[str, Any] | None]:
    if not isinstance(contents, dict):
        raise JobError(f"it must hold a dict by kept name, not a {type(contents).__name__}")
    block = contents.get("tenure")
    if not isinstance(block, dict):
        contents, block = {"state": contents, "run_state": {}, "constructed": {}}, None
    else:
        check_format(block)
        try:
            with room_to_recurse():
                decode(contents)
        except Exception as error:
            raise JobError(
                "it holds an object that the job's code cannot make again "
                f"({Fault.of(error).summary}); if a class was renamed or moved, leave its old "
                "name in place as an alias"
            ) from None
    kept = contents.get("kept", {})
    origin = {
        "imported": block is None,
        "advance_scheduler": advance_scheduler,
        "unplaced": not kept,
    } | kept.get("origin", {})
    entries = {
        "run_state": contents["run_state"],
        "carried": kept.get("carried", {}),
        "origin": origin,
    }
    entries |= {key: contents[key] for key in _PUBLIC} | {
        key: kept.get(key, {}) for key in _PRIVATE
    }
    addresses = {id(tensor): address for tensor, address in kept.get("references", ())}
    return State(entries, addresses, set(map(Place.of, kept.get("on_gpu", ())))), block


def save(path: Path, contents: dict[str, Any]) -> None:
    """Either all of the new file is there, even after a power cut, or what was there before is."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb") as file:
            with room_to_recurse():
                torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except RuntimeError as error:
        # Torch reports a failed write in terms of its own, with the reason behind it.
        raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def load(path: Path) -> Any:
    """Raises `TornFile` only for damage. Skipping a whole file would throw its steps away."""
    zipped, checked, ours = _examine(path)
    try:
        try:
            return torch.load(path, "cpu", weights_only=True, mmap=zipped)
        except pickle.UnpicklingError:
            if not ours:
                raise
            # An earlier version wrote very long ints as they are. Our files hold pickles anyway.
            return torch.load(path, "cpu", weights_only=False, mmap=True)
    except Exception as error:
        if zipped and "Unsupported global" in str(error):
            raise JobError(
                "it holds pickled objects; save a dict of state dicts, which "
                "torch.load(weights_only=True) accepts"
            ) from None
        reason = str(error).strip().split(". ")[0] or type(error).__name__
        if checked or isinstance(error, MemoryError):
            raise JobError(f"it is whole, but torch cannot load it: {reason}") from None
        raise TornFile(reason) from None


def _examine(path: Path) -> tuple[bool, bool, bool]:
    """Whether it is a zip file, has checksums that vouch for it, and is Tenure's."""
    with open(path, "rb") as file:
        file.read(1)  # A failing disk is no torn file, and `is_zipfile` would hide its error.
        if not zipfile.is_zipfile(file):
            return False, False, False
        try:
            with zipfile.ZipFile(file) as archive:
                checked = any(entry.CRC for entry in archive.infolist())
                if checked and archive.testzip():
                    raise zipfile.BadZipFile("its checksums do not match")
                pickles = (name for name in archive.namelist() if name.endswith("/data.pkl"))
                return True, checked, checked and any(_OUR_KEY in archive.read(n) for n in pickles)
        except (zipfile.BadZipFile, ValueError, EOFError, NotImplementedError) as error:
            raise TornFile(str(error) or type(error).__name__) from None


@contextlib.contextmanager
def room_to_recurse() -> Iterator[None]:
    """Walking a tree takes several frames for each one that pickling it took."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(8 * limit)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
