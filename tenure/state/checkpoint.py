"""The checkpoint file: a `torch.save` of plain data, which loads without Tenure.

    {"state": {kept name: its state}, "run_state": {...}, "constructed": {...}, "kept": {...},
     "tenure": block}

`encoding` says what becomes of a value that is not plain. A file has format 3 if it leaves out
frozen weights, 2 if it has a `linked` entry, and else format 1.
"""

import base64
import contextlib
import io
import pickle
import re
import sys
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from tenure.actors.runtime.descriptors import Descriptor
from tenure.actors.runtime.errors import Fault
from tenure.job.errors import JobError
from tenure.state import finite, frozen
from tenure.state.drafts import plainly_named, replacing
from tenure.state.encoding import Encoder, decode
from tenure.state.harmless import HarmlessUnpickler, Untrusted, allowed_to_torch
from tenure.state.reader import Reader
from tenure.state.regions import Place
from tenure.state.snapshot import SnapshotState
from tenure.state.sources import ImportKind, weights_in

FORMAT = 3
_PUBLIC = ("state", "run_state", "constructed")
_PRIVATE = ("carried", "changes", "watched", "frozen")
_IMPORT_FLAGS = ("imported", "advance_scheduler", "unplaced")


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
    if flags := import_flags(entries["origin"]):
        kept["origin"] = flags
    return {key: entries[key] for key in _PUBLIC} | {"kept": kept}


def encoded(reader: Reader, tree: dict[str, Any]) -> dict[str, Any]:
    with room_to_recurse():
        return Encoder(reader).encode(tree)


def import_flags(origin: dict[str, Any]) -> dict[str, bool]:
    """How state that is still as a `--from` file had it is to be restored. Empty for any other."""
    return {name: True for name in _IMPORT_FLAGS if origin.get(name)}


def read(
    path: Path, source: ImportKind | None = None
) -> tuple[SnapshotState, dict[str, Any] | None]:
    """The state and the block. A PyTorch checkpoint that is not Tenure's has no block."""
    if source and (files := weights_in(path)):
        return state_in(_load_safetensors(files), source)
    return state_in(load(path, is_trusted=source is None or source.is_trusted), source)


def _load_safetensors(files: list[Path]) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for file in files:
        try:
            with plainly_named(file) as name:
                tensors |= safetensors.torch.load_file(name)
        except safetensors.SafetensorError as error:
            raise TornFile(str(error)) from None
    return tensors


def harmless_block(block: dict[str, Any]) -> dict[str, Any]:
    """Without the bookmarks whose pickles could run code. They only save time."""

    def is_harmless(bookmark: list[Any]) -> bool:
        with contextlib.suppress(Exception):
            HarmlessUnpickler(io.BytesIO(zlib.decompress(base64.b64decode(bookmark[-1])))).load()
            return True
        return False

    return block | {"bookmarks": list(filter(is_harmless, block.get("bookmarks", ())))}


def check_format(block: dict[str, Any]) -> None:
    if block.get("format", 0) > FORMAT:
        raise JobError(
            f"it has format version {block['format']}, and this Tenure reads up to version "
            f"{FORMAT}; upgrade Tenure"
        )


def state_in(
    contents: Any, source: ImportKind | None
) -> tuple[SnapshotState, dict[str, Any] | None]:
    if isinstance(contents, torch.nn.Module):
        contents = contents.state_dict()
    if not isinstance(contents, dict):
        raise JobError(f"it must hold a dict of state, not a {type(contents).__name__}")
    is_trusted = source is None or source.is_trusted
    block = contents.get("tenure")
    if not isinstance(block, dict):
        contents, block = {"state": contents, "run_state": {}, "constructed": {}}, None
    else:
        check_format(block)
        try:
            with room_to_recurse():
                decode(contents, is_trusted)
        except Untrusted:
            raise
        except Exception as error:
            raise JobError(
                "it holds an object that the job's code cannot make again "
                f"({Fault.of(error).summary}); if a class was renamed or moved, leave its old "
                "name in place as an alias"
            ) from None
        block = block if is_trusted else harmless_block(block)
    kept = contents.get("kept", {})
    origin = {
        "imported": block is None,
        "is_source": source is not None,
        "advance_scheduler": bool(source and source.advance_scheduler),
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
    return SnapshotState(entries, addresses, set(map(Place.of, kept.get("on_gpu", ())))), block


def save(path: Path, contents: dict[str, Any]) -> None:
    """Either all of the new file is there, even after a power cut, or what was there before is."""
    try:
        with replacing(path) as draft, open(draft, "wb") as file, room_to_recurse():
            torch.save(contents, file)
    except RuntimeError as error:
        # Torch reports a failed write in attempts of its own, with the reason behind it.
        raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


def load(path: Path, is_trusted: bool = True) -> Any:
    """Raises `TornFile` only for damage. Skipping a whole file would throw its steps away."""
    zipped, checked = _examine(path)
    try:
        with plainly_named(path) as name:
            return unpickled(name, is_trusted, mmap=zipped)
    except Untrusted:
        raise
    except Exception as error:
        reason = str(error).strip().split(". ")[0] or type(error).__name__
        if checked or isinstance(error, MemoryError):
            raise JobError(f"it is whole, but torch cannot load it: {reason}") from None
        raise TornFile(reason) from None


def unpickled(file: str | io.BytesIO, is_trusted: bool, mmap: bool = False) -> Any:
    """What `torch.save` wrote. Raises `Untrusted`."""
    if is_trusted:
        return torch.load(file, "cpu", weights_only=False, mmap=mmap)
    try:
        with allowed_to_torch():
            return torch.load(file, "cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        if named := re.search(r"GLOBAL ([\w.]+)|but got <class '([\w.]+)'", str(error)):
            raise Untrusted(named[1] or named[2]) from None
        if mmap:  # Its checksums have vouched for it.
            raise Untrusted("value that `weights_only` does not take") from None
        raise


def _examine(path: Path) -> tuple[bool, bool]:
    """Whether it is a zip file, and whether it has checksums that vouch for it."""
    with open(path, "rb") as file:
        file.read(1)  # A failing disk is no torn file, and `is_zipfile` would hide its error.
        if not zipfile.is_zipfile(file):
            return False, False
        try:
            with zipfile.ZipFile(file) as archive:
                checked = any(entry.CRC for entry in archive.infolist())
                if checked and archive.testzip():
                    raise zipfile.BadZipFile("its checksums do not match")
                return True, checked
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
