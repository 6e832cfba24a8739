"""This module writes and reads the checkpoint file, a `torch.save` that loads without Tenure.

The file holds a dict with these keys:

- `state` has each kept object's state, by its kept name.
- `run_state` is `run.state`.
- `constructed` has the optimizers' and schedulers' settings as the job's code made them.
- `kept` has everything else that a restore needs, above all the exact layer (see `schema`).
- `tenure` is the *block*: plain facts about the run, such as its step, seed and batch size. The
  supervisor decides from the block alone whether and how a run can continue.
- `linked` has the values that are not plain data, if there are any. `encoding` explains it.

The same functions read a `--from` file that other code has written. Such a file has no block.
"""

import base64
import contextlib
import io
import pickle
import re
import sys
import types
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, cast

import safetensors.torch
import torch

from tenure.actors.runtime.errors import Fault
from tenure.job import wording
from tenure.job.errors import JobError
from tenure.job.interruptions import is_from_signal_handler
from tenure.state import finite, frozen, migrations, ranks
from tenure.state.buffers import SnapshotMemory
from tenure.state.drafts import plainly_named, replacing
from tenure.state.encoding import Encoder, decode
from tenure.state.harmless import HarmlessUnpickler, Untrusted, allowed_to_torch
from tenure.state.reader import Reader, mapped_privately
from tenure.state.regions import Place
from tenure.state.schema import Contents, Entries, Private, StateOrigin
from tenure.state.snapshot import SnapshotState
from tenure.state.sources import ImportKind, weights_in

FORMAT = 4
BLOCK = "tenure"
"""The key under which a checkpoint has its block."""

# This stands in for the `pickle` module in `torch.load`, so that moved classes are found.
_MIGRATING_PICKLE = types.SimpleNamespace(
    __name__="pickle", Unpickler=migrations.MigratingUnpickler, load=pickle.load
)


class TornFile(Exception):
    """Raised for a checkpoint that is damaged or incomplete. A run then tries the one before."""


def write(
    path: Path, snapshot: SnapshotMemory, block: dict[str, Any], last_finite: int | None = None
) -> list[str]:
    """Writes a snapshot to a checkpoint file, and returns the names of its non-finite tensors.

    `last_finite` is the step of the newest earlier checkpoint whose weights are finite.
    """
    reader = Reader(snapshot)
    entries = reader.entries()
    not_finite = finite.newly_not_finite(entries["state"], entries["watched"])
    tree = tree_of(reader, leave_out_frozen(reader))
    if others := entries.get(ranks.ENTRY):
        is_edited = bool(entries["frozen"])
        tree["kept"][ranks.ENTRY] = ranks.edited(reader, frozen.leave_out) if is_edited else others
    contents = encoded(reader, tree)
    save(path, contents | {BLOCK: finished_block(block, not_finite, last_finite)})
    return not_finite


def leave_out_frozen(reader: Reader) -> set[Place]:
    """Removes the frozen weights that the job makes again, and returns their places."""
    removed = frozen.leave_out(reader.entries())
    return {reader.layout.places[reader.numbers[id(each)]] for each in removed}


def finished_block(
    block: dict[str, Any], not_finite: list[str], last_finite: int | None
) -> dict[str, Any]:
    """Adds what only the writer knows: the format, and which checkpoint is the last finite one."""
    if not not_finite:
        last_finite = block.get("step")
    return {"format": FORMAT, **block, "last_finite": last_finite}


def tree_of(reader: Reader, left_out: Collection[Place]) -> dict[str, Any]:
    """Arranges a snapshot's entries as a checkpoint file has them, not yet encoded.

    `left_out` has the places of the frozen weights that have been removed from them.
    """
    entries, regions = cast(Entries, reader.entries()), reader.layout.regions
    exact: Any = entries["exact"]
    if exact:  # Torch stores bytes as text, which is slow and takes more room.
        exact = exact | {
            "records": torch.frombuffer(bytearray(exact["records"]), dtype=torch.uint8)
        }
    origin = entries["origin"]
    on_gpu = [
        (leaf, regions[place.space].device)
        for leaf, place in reader.leaves.values()
        if regions[place.space].device and place not in left_out
    ]
    kept = Private(
        carried=entries["carried"],
        # A run may save before it has restored its `--from` file. The checkpoint then holds that
        # file's state as it was, and these flags say how it is to be restored.
        origin=StateOrigin(
            imported=origin.get("imported", False),
            advance_scheduler=origin.get("advance_scheduler", False),
            unplaced=origin.get("unplaced", False),
            is_untrusted=origin.get("is_untrusted", False),
        ),
        data=entries["data"],
        course=entries["course"],
        watched=entries["watched"],
        frozen=entries["frozen"],
        exact=exact,
        changes=entries["changes"],
        references=[pair for pair in reader.references if torch.is_tensor(pair[0])],
        on_gpu=[leaf for leaf, _ in on_gpu],
        devices=[number for _, number in on_gpu],
    )
    contents = Contents(
        state=entries["state"],
        run_state=entries["run_state"],
        constructed=entries["constructed"],
        kept=kept,
    )
    return dict(contents)


def encoded(reader: Reader, tree: dict[str, Any]) -> dict[str, Any]:
    with room_to_recurse():
        return Encoder(reader).encode(tree)


def read(
    path: Path, source: ImportKind | None = None
) -> tuple[SnapshotState, dict[str, Any] | None]:
    """Returns a checkpoint file's state and its block, which is None unless Tenure wrote it.

    `source` is None for one of the run's own checkpoints.
    """
    if source and (files := weights_in(path)):
        return state_in(_load_safetensors(files), source)
    return state_in(load(path, trusts(source)), source)


def trusts(source: ImportKind | None) -> bool:
    """Says whether a checkpoint's pickles may run code. Those of the run's own always may."""
    return source is None or source.is_trusted


def _load_safetensors(files: list[Path]) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for file in files:
        try:
            with plainly_named(file) as name:
                tensors |= safetensors.torch.load_file(name)
        except safetensors.SafetensorError as error:
            raise TornFile(str(error)) from None
    return tensors


def opened_block(stored: dict[str, Any], is_trusted: bool) -> dict[str, Any]:
    """Returns a stored block in the current form. Raises `JobError` if its format is too new."""
    if stored.get("format", 0) > FORMAT:
        raise JobError(
            f"it has format version {stored['format']}, and this Tenure reads up to version "
            f"{FORMAT}; upgrade Tenure"
        )
    block = migrations.upgrade_block(stored)
    return migrations.upgrade_bookmarks(block) if is_trusted else harmless_block(block)


def harmless_block(block: dict[str, Any]) -> dict[str, Any]:
    """Drops the bookmarks whose pickles could run code.

    Those states only save time: without one, a lane is read again from the start of its epoch.
    """

    def is_harmless(bookmark: list[Any]) -> bool:
        with contextlib.suppress(Exception):
            HarmlessUnpickler(io.BytesIO(zlib.decompress(base64.b64decode(bookmark[-1])))).load()
            return True
        return False

    return block | {"bookmarks": list(filter(is_harmless, block.get("bookmarks", ())))}


def state_in(
    contents: Any, source: ImportKind | None
) -> tuple[SnapshotState, dict[str, Any] | None]:
    """Turns the loaded contents of a file into state for a snapshot, and returns the block too."""
    if isinstance(contents, torch.nn.Module):
        contents = contents.state_dict()
    if not isinstance(contents, dict):
        raise JobError(f"it must hold a dict of state, not a {type(contents).__name__}")
    block = None
    if isinstance(contents.get(BLOCK), dict):
        block = opened_block(contents[BLOCK], trusts(source))
        _decode(contents, trusts(source))
    else:
        contents = {"state": contents, "run_state": {}, "constructed": {}}
    contents = migrations.upgrade_contents(contents)
    kept = contents["kept"]
    origin = kept["origin"] | {"is_source": source is not None}
    if block is None:
        origin["imported"] = True
    if not trusts(source):
        origin["is_untrusted"] = True
    if source and source.advance_scheduler:
        origin["advance_scheduler"] = True
    exact = kept["exact"]
    entries = Entries(
        run_state=contents["run_state"],
        carried=kept["carried"],
        origin=origin,
        data=kept["data"],
        course=kept["course"],
        state=contents["state"],
        constructed=contents["constructed"],
        watched=kept["watched"],
        frozen=kept["frozen"],
        exact=exact and exact | {"records": exact["records"].numpy().tobytes()},
        changes=kept["changes"],
    )
    addresses = {id(tensor): address for tensor, address in kept["references"]}
    devices = dict(zip(map(Place.of, kept["on_gpu"]), kept["devices"], strict=True))
    state = SnapshotState(dict(entries), addresses, devices)
    if others := kept.get(ranks.ENTRY):
        state = ranks.with_entry(state, others | {"origin": origin})
    return state, block


def _decode(contents: dict[str, Any], is_trusted: bool) -> None:
    try:
        with room_to_recurse():
            decode(contents, is_trusted)
    except Untrusted:
        raise
    except Exception as error:
        if is_from_signal_handler(error):
            raise
        raise JobError(
            f"it holds an object that {wording.program()}'s code cannot make again "
            f"({Fault.of(error).summary}); if a class was renamed or moved, leave its old name in "
            "place as an alias"
        ) from None


def save(path: Path, contents: dict[str, Any]) -> None:
    """Saves atomically: even after a power cut, the path has the whole new file or the old one."""
    try:
        with replacing(path) as draft, open(draft, "wb") as file, room_to_recurse():
            torch.save(contents, file)
    except RuntimeError as error:
        # Torch reports a failed write in its own words. The `OSError` behind it says why.
        raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


def load(path: Path, is_trusted: bool = True) -> Any:
    """Returns a file's contents, still encoded.

    This raises `TornFile` only for damage. A run skips a torn checkpoint, so calling a whole one
    torn would throw its steps away.
    """
    zipped, checked = _examine(path)
    try:
        with plainly_named(path) as name, _mapping_any_size(name):
            return unpickled(name, is_trusted, mmap=zipped)
    except Untrusted:
        raise
    except Exception as error:
        if is_from_signal_handler(error):
            raise
        reason = str(error).strip().split(". ")[0] or type(error).__name__
        if checked or isinstance(error, MemoryError):
            raise JobError(f"it is whole, but torch cannot load it: {reason}") from None
        raise TornFile(reason) from None


@contextlib.contextmanager
def _mapping_any_size(name: str) -> Iterator[None]:
    """Lets `torch.load` map this file even if it is larger than the host's memory.

    The kernel refuses torch's own private mapping of such a file, and torch has no option for that.
    """
    kind: Any = torch.UntypedStorage
    original, own = kind.from_file, vars(kind).get("from_file")

    def from_file(filename: str, *arguments: Any, **keywords: Any) -> Any:
        if filename != name:  # Another thread is loading a file of the user's.
            return original(filename, *arguments, **keywords)
        with open(name, "rb") as file:
            data = mapped_privately(file.fileno())
        return torch.frombuffer(data, dtype=torch.uint8).untyped_storage()

    kind.from_file = staticmethod(from_file)
    try:
        yield
    finally:
        if own:
            kind.from_file = own
        else:
            del kind.from_file


def unpickled(file: str | io.BytesIO, is_trusted: bool, mmap: bool = False) -> Any:
    """Loads what `torch.save` wrote. Raises `Untrusted` if that would run untrusted code."""
    if is_trusted:
        return torch.load(file, "cpu", _MIGRATING_PICKLE, weights_only=False, mmap=mmap)
    try:
        with allowed_to_torch():
            return torch.load(file, "cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        if named := re.search(r"GLOBAL ([\w.]+)|but got <class '([\w.]+)'", str(error)):
            raise Untrusted(named[1] or named[2]) from None
        if mmap:  # It is a zip file that `_examine` has passed, so this is not damage.
            raise Untrusted("value that `weights_only` does not take") from None
        raise


def _examine(path: Path) -> tuple[bool, bool]:
    """Returns whether the file is a zip file, and whether it has checksums that vouch for it."""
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
    """Raises the recursion limit, since walking a tree takes more frames than pickling it did."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(8 * limit)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
