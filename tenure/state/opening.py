"""This module reads a checkpoint folder, which either Tenure or other code has written.

It needs no process group. A folder is read one rank's shard at a time to continue a run, or as
whole tensors to export it. In Tenure's own folders each rank has a *skeleton*, a checkpoint file
with markers in the place of the tensors in torch's `.distcp` files (see `folder`).

`read_block` and `read_whole` take a checkpoint file too, for callers that may be given either.
"""

import io
import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from tenure.job.errors import JobError
from tenure.job.interruptions import raise_if_interruption
from tenure.job.schedule import share
from tenure.state import checkpoint, frozen, store
from tenure.state.checkpoint import BLOCK, TornFile
from tenure.state.encoding import decode_branch
from tenure.state.folder import STORED, skeleton
from tenure.state.harmless import HarmlessUnpickler, Untrusted
from tenure.state.passing import PassingMemory
from tenure.state.pieces import Cut, TensorPiece, copy_overlap, cut_of
from tenure.state.references import replace
from tenure.state.snapshot import SnapshotState
from tenure.state.sources import ImportKind, weights_in

Marker = dict[str, Any]


def read_block(path: Path, source: ImportKind | None = None) -> dict[str, Any]:
    """Returns the block of a checkpoint in either format. It is empty unless Tenure wrote that."""
    if store.is_sharded(path):
        return CheckpointFolder(path, source).block
    is_trusted = checkpoint.trusts(source)
    contents = {} if weights_in(path) else checkpoint.load(path, is_trusted)
    block = contents.get(BLOCK) if isinstance(contents, dict) else None
    return checkpoint.opened_block(block, is_trusted) if isinstance(block, dict) else {}


def read_whole(path: Path) -> tuple[dict[str, Any], list[str]]:
    """Returns one of the run's checkpoints as a single file holds it, whichever format it has.

    The second item lists the kept names that are missing from it because they are per rank.
    """
    if store.is_sharded(path):
        return CheckpointFolder(path).whole()
    return checkpoint.load(path), []


def read_outline(path: Path) -> dict[str, Any]:
    """Returns a checkpoint's contents without gathering the tensors of a sharded one."""
    if store.is_sharded(path):
        return CheckpointFolder(path).outline()
    contents: dict[str, Any] = checkpoint.load(path)
    return contents


class CheckpointFolder:
    """A checkpoint folder that is open for reading. `source` is None for one of the run's own."""

    def __init__(self, path: Path, source: ImportKind | None = None) -> None:
        self._path, self._source = path, source
        self._is_trusted = checkpoint.trusts(source)
        self._reader = FileSystemReader(path)
        self._memory = PassingMemory(is_extra=False)
        try:
            with open(path / store.INDEX, "rb") as file:  # Torch would unpickle it unchecked.
                unpickler = pickle.Unpickler if self._is_trusted else HarmlessUnpickler
                self._index: meta.Metadata = unpickler(file).load()
        except Untrusted:
            raise
        except (FileNotFoundError, pickle.UnpicklingError, EOFError, ValueError) as error:
            if not path.is_dir():
                raise JobError(
                    f"there is no folder {path}; a sharded checkpoint needs a disk that all hosts "
                    "share, at the same path"
                ) from None
            raise TornFile(f"its .metadata cannot be read ({type(error).__name__})") from None
        self.block: dict[str, Any] = {}
        """The facts about the run that wrote it. This is empty unless Tenure wrote it."""
        if BLOCK in self._index.state_dict_metadata:
            stored = self._item(meta.MetadataIndex(BLOCK))
            self.block = checkpoint.opened_block(stored, self._is_trusted)

    def shard(self, rank: int, count: int) -> SnapshotState:
        """Returns one of the folder's `count` shards, as state for a snapshot.

        Tenure's own folder has a shard for each rank that wrote it. Any other is cut into `count`.
        """
        if not self.block:
            return checkpoint.state_in(self._foreign(rank, count), self._source)[0]
        contents = self._skeleton(rank)
        tied: dict[int, torch.Tensor] = {}
        values: dict[int, Any] = {}
        for marker in contents["kept"]["stored"]:
            if marker["tie"] not in tied:
                tied[marker["tie"]] = self._tensor(marker)
            data = tied[marker["tie"]].detach()
            if cut := _cut_in(marker):
                values[id(marker)] = TensorPiece(data, cut, marker["form"], marker["address"])
            else:
                values[id(marker)] = data
        source = self._source and ImportKind(is_trusted=self._is_trusted)
        return checkpoint.state_in(_filled(contents, values) | {BLOCK: self.block}, source)[0]

    def outline(self) -> dict[str, Any]:
        """Returns rank 0's contents, with markers in the place of the tensors."""
        return self._skeleton(0) | {BLOCK: self.block}

    def whole(self) -> tuple[dict[str, Any], list[str]]:
        """Returns the contents of an equivalent checkpoint file, with every tensor whole.

        Such a file cannot hold what is kept per rank. The second item lists those names.
        """
        contents = self._skeleton(0)
        kept = contents["kept"]
        origin, markers = kept["origin"], kept["stored"]
        wholes: dict[str, torch.Tensor] = {}
        values = {id(marker): self._start_whole(marker, wholes) for marker in markers}
        self._copy_pieces(contents, wholes)
        for rank in range(1, self.block["parts"]):
            other = self._skeleton(rank)
            self._copy_pieces(other, wholes)
            # Under ZeRO, each rank has the optimizer state of its own parameters.
            for name in origin["zero"].keys() - origin["per_rank"]:
                states = replace(other["state"][name]["state"], self._if_stored)
                contents["state"][name]["state"] |= decode_branch(states, other)
        _drop_what_needs_ranks(contents)
        block = {key: value for key, value in self.block.items() if key not in ("parts", "draft")}
        return _filled(contents, values) | {BLOCK: block}, origin["per_rank"]

    def _copy_pieces(self, contents: dict[str, Any], wholes: dict[str, torch.Tensor]) -> None:
        """Copies the pieces that one rank has written into the whole tensors."""
        for marker in contents["kept"]["stored"]:
            cut, whole = _cut_in(marker), wholes.get(marker[STORED])
            if cut and "at" in marker and whole is not None:
                piece = TensorPiece(self._tensor(marker), cut)
                copy_overlap(TensorPiece(whole, cut_of(whole)), piece)

    def _start_whole(self, marker: Marker, wholes: dict[str, torch.Tensor]) -> torch.Tensor:
        """Returns a marker's tensor, or for a piece the whole tensor, which is yet to be filled."""
        if "cut" not in marker:
            return self._tensor(marker)
        whole = self._memory.empty(Cut(*marker["cut"]).shape, marker["dtype"]).zero_()
        return wholes.setdefault(marker[STORED], whole)

    def _if_stored(self, value: Any) -> Any:
        return self._tensor(value) if type(value) is dict and STORED in value else value

    def _skeleton(self, rank: int) -> dict[str, Any]:
        path = skeleton(self._path, self.block["draft"], rank)
        if not path.exists():
            raise TornFile(f"{path.name} is missing")
        contents: dict[str, Any] = checkpoint.load(path, self._is_trusted)
        return contents

    def _tensor(self, marker: Marker) -> torch.Tensor:
        """Reads the data that a marker stands for, with the strides that it had in memory."""
        tensor = self._memory.empty(marker["sizes"], marker["dtype"], marker["strides"])
        if not tensor.numel():
            return tensor
        if "at" in marker:
            data: torch.Tensor = self._load(*marker["at"])
            if frozen.digest(data) != marker["digest"]:
                raise TornFile(f"the checksum of {marker[STORED]} does not match")
        else:  # Another rank has written this piece.
            offsets = torch.Size(Cut(*marker["cut"]).offsets)
            data = self._item(meta.MetadataIndex(marker[STORED], offsets))
        return data if 0 in tensor.stride() else tensor.copy_(data)

    def _item(self, index: meta.MetadataIndex) -> Any:
        at = self._index.storage_data[index]
        return self._load(at.relative_path, at.offset, at.length)

    def _load(self, name: str, offset: int, size_bytes: int) -> Any:
        try:
            with open(self._path / name, "rb") as file:
                file.seek(offset)
                data = io.BytesIO(file.read(size_bytes))
            return torch.load(data, "cpu", weights_only=True)
        except (
            FileNotFoundError,
            RuntimeError,
            pickle.UnpicklingError,
            EOFError,
            ValueError,
        ) as error:
            raise_if_interruption(error)
            raise TornFile(f"{name} is missing or damaged") from None

    def _foreign(self, rank: int, count: int) -> dict[str, Any]:
        """Reads one rank's shard of a folder that other code has written.

        Each tensor that was sharded is split evenly by rows, whatever its layout was. The restore
        then gives it the layout that the job's tensor has.
        """
        planner = _LoadPlanner(self._is_trusted)
        items: list[ReadItem] = []
        for name, described in self._index.state_dict_metadata.items():
            if isinstance(described, meta.BytesStorageMetadata):
                index, none = meta.MetadataIndex(name), torch.Size([0])
                items.append(ReadItem(LoadItemType.BYTE_IO, index, none, index, none, none))
                continue
            shape = tuple(described.size)
            offsets, sizes = [0] * len(shape), list(shape)
            if is_split := len(described.chunks) > 1 and count > 1:
                rows = share(shape[0], count, rank)
                offsets[0], sizes[0] = rows.start, len(rows)
            data = self._memory.empty(sizes, described.properties.dtype)
            planner.values[name] = (
                TensorPiece(data, Cut(shape, tuple(offsets))) if is_split else data
            )
            chunk = meta.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
            if data.numel():
                items += create_read_items_for_chunk_list(name, described, [chunk])
        self._reader.set_up_storage_reader(self._index, True)
        self._reader.read_data(LoadPlan(items), planner).wait()
        tree: dict[str, Any] = {}
        for name in self._index.state_dict_metadata:
            path = (self._index.planner_data or {}).get(name) or tuple(name.split(".", 1))
            set_element(tree, path, planner.values[name])
        return replace(tree, _with_numbered_state)  # type: ignore[no-any-return]


class _LoadPlanner(DefaultLoadPlanner):
    """Has torch's reader fill a flat dict, and unpickles only what the user trusts."""

    def __init__(self, is_trusted: bool) -> None:
        super().__init__()
        self._is_trusted = is_trusted
        self.values: dict[str, Any] = {}

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        self.values[read_item.dest_index.fqn] = checkpoint.unpickled(value, self._is_trusted)

    def lookup_tensor(self, index: meta.MetadataIndex) -> torch.Tensor:
        value = self.values[index.fqn]
        tensor: torch.Tensor = value.data if type(value) is TensorPiece else value
        return tensor


def _cut_in(marker: Marker) -> Cut | None:
    """Returns where a marker's piece lies in its DTensor, or None if it is a whole tensor."""
    return Cut(*marker["cut"]) if "cut" in marker else None


def _drop_what_needs_ranks(contents: dict[str, Any]) -> None:
    """Removes from rank 0's skeleton all that means nothing in a file of whole tensors."""
    kept = contents["kept"]
    kept["exact"] = kept["course"] = None
    for name in kept["origin"]["per_rank"]:
        for entry in (contents["state"], kept["changes"], kept["watched"], kept["frozen"]):
            entry.pop(name, None)
    cuts = map(_cut_in, kept.pop("stored"))
    if any(cut and cut.is_partial for cut in cuts):
        for record in kept["changes"].values():  # These gradients have not been summed yet.
            record["gradients"] = {}
    kept["origin"] = {k: v for k, v in kept["origin"].items() if k not in ("zero", "per_rank")}
    # Each frozen weight has two digests, of the whole and of a rank's piece. They become the same.
    kept["frozen"] = {
        name: {key: (whole, whole) for key, (whole, _) in digests.items()}
        for name, digests in kept["frozen"].items()
    }


def _with_numbered_state(value: Any) -> Any:
    """Mends an optimizer's state dict, whose keys torch has turned into strings to flatten it.

    Flattening also drops an empty `state`, which this puts back.
    """
    if type(value) is dict and isinstance(groups := value.get("param_groups"), list):
        keys = {str(key): key for group in groups for key in group.get("params", ())}
        value["state"] = {keys.get(key, key): item for key, item in value.get("state", {}).items()}
    return value


def _filled(contents: dict[str, Any], values: dict[int, Any]) -> dict[str, Any]:
    """Replaces a skeleton's markers with `values`, which are keyed by the markers' `id`."""
    with checkpoint.room_to_recurse():
        replace(contents, lambda value: values.get(id(value), value))
    return contents
