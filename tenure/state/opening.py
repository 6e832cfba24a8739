"""Reading a checkpoint folder one part at a time: Tenure's own, or one that torch wrote."""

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
from tenure.job.schedule import share
from tenure.state import checkpoint, frozen
from tenure.state.checkpoint import TornFile
from tenure.state.folder import BLOCK, STORED, skeleton
from tenure.state.harmless import HarmlessUnpickler, Untrusted
from tenure.state.references import replace
from tenure.state.shards import Cut, TensorPiece, copy_overlap, cut_of
from tenure.state.snapshot import SnapshotState
from tenure.state.sources import ImportKind

Marker = dict[str, Any]


class Folder:
    """An open checkpoint folder. `source` is None for one of the run's own."""

    def __init__(self, path: Path, source: ImportKind | None = None) -> None:
        self._path, self._source = path, source
        self._is_trusted = source is None or source.is_trusted
        self._reader = FileSystemReader(path)
        try:
            with open(path / ".metadata", "rb") as file:  # Torch would unpickle it unchecked.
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
        """Empty unless Tenure wrote it."""
        if BLOCK in self._index.state_dict_metadata:
            self.block = self._item(meta.MetadataIndex(BLOCK))
            checkpoint.check_format(self.block)
            self.block = self.block if self._is_trusted else checkpoint.harmless_block(self.block)

    def part(self, rank: int, count: int) -> SnapshotState:
        if not self.block:
            return checkpoint.state_in(self._foreign(rank, count), self._source)[0]
        contents, tied = self._skeleton(rank), dict[int, torch.Tensor]()
        values: dict[int, Any] = {}
        for marker in contents["kept"]["stored"]:
            if marker["tie"] not in tied:
                tied[marker["tie"]] = self._tensor(marker)
            data = tied[marker["tie"]].detach()
            values[id(marker)] = (
                data
                if "cut" not in marker
                else TensorPiece(data, Cut(*marker["cut"]), marker["form"], marker["address"])
            )
        source = self._source and ImportKind(is_trusted=self._is_trusted)
        return checkpoint.state_in(_filled(contents, values) | {BLOCK: self.block}, source)[0]

    def whole(self) -> tuple[dict[str, Any], list[str]]:
        """What a checkpoint file of it would hold, and the per-rank names that this lacks."""
        contents = self._skeleton(0)
        kept, wholes = contents["kept"], dict[str, torch.Tensor]()
        origin, stored = kept.pop("origin"), kept["stored"]
        values = {id(marker): self._start_whole(marker, wholes) for marker in stored}
        for rank in range(self.block["parts"]):
            other = self._skeleton(rank) if rank else contents
            for marker in other["kept"]["stored"]:
                cut = Cut(*marker["cut"]) if "cut" in marker else None
                if cut and "at" in marker and (whole := wholes.get(marker[STORED])) is not None:
                    copy_overlap(
                        TensorPiece(whole, cut_of(whole)), TensorPiece(self._tensor(marker), cut)
                    )
            for name in origin["zero"].keys() - origin["per_rank"] if rank else ():
                states = other["state"][name]["state"]
                contents["state"][name]["state"] |= replace(states, self._if_stored)
        for name in origin["per_rank"]:
            for entry in (contents["state"], kept["changes"], kept["watched"], kept["frozen"]):
                entry.pop(name, None)
        if any(Cut(*marker["cut"]).is_partial for marker in stored if "cut" in marker):
            for record in kept["changes"].values():  # Pending gradients, which are not summed yet.
                record["gradients"] = {}
        del kept["stored"]
        kept["frozen"] = {
            n: {k: (d[0], d[0]) for k, d in keys.items()} for n, keys in kept["frozen"].items()
        }
        is_lacking = any(
            keys.keys() - contents["state"][n].keys() for n, keys in kept["frozen"].items()
        )
        block = {key: value for key, value in self.block.items() if key not in ("parts", "draft")}
        block["format"] = 3 if is_lacking else 2 if "linked" in contents else 1
        return _filled(contents, values) | {BLOCK: block}, origin["per_rank"]

    def _start_whole(self, marker: Marker, wholes: dict[str, torch.Tensor]) -> torch.Tensor:
        if "cut" not in marker:
            return self._tensor(marker)
        whole = torch.zeros(Cut(*marker["cut"]).shape, dtype=marker["dtype"])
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
        tensor = torch.empty_strided(marker["sizes"], marker["strides"], dtype=marker["dtype"])
        if not tensor.numel():
            return tensor
        if "at" in marker:
            data = self._load(*marker["at"])
            if frozen.digest(data) != marker["digest"]:
                raise TornFile(f"the checksum of {marker[STORED]} does not match")
        else:  # Another rank has written this piece.
            offsets = torch.Size(Cut(*marker["cut"]).offsets)
            data = self._item(meta.MetadataIndex(marker[STORED], offsets))
        return (
            data if data.stride() == tensor.stride() or 0 in tensor.stride() else tensor.copy_(data)
        )

    def _item(self, index: meta.MetadataIndex) -> Any:
        at = self._index.storage_data[index]
        return self._load(at.relative_path, at.offset, at.length)

    def _load(self, name: str, offset: int, size_bytes: int) -> Any:
        try:
            with open(self._path / name, "rb") as file:
                file.seek(offset)
                data = io.BytesIO(file.read(size_bytes))
            return torch.load(data, "cpu", weights_only=True)
        except (FileNotFoundError, RuntimeError, pickle.UnpicklingError, EOFError, ValueError):
            raise TornFile(f"{name} is missing or damaged") from None

    def _foreign(self, rank: int, count: int) -> dict[str, Any]:
        """Each tensor that was sharded is split evenly among the parts, whatever its layout was."""
        planner, items = _Planner(self._is_trusted), list[ReadItem]()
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
            data = torch.empty(sizes, dtype=described.properties.dtype)
            planner.values[name] = (
                TensorPiece(data, Cut(shape, tuple(offsets))) if is_split else data
            )
            chunk = meta.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
            items += create_read_items_for_chunk_list(name, described, [chunk] * bool(data.numel()))
        self._reader.set_up_storage_reader(self._index, True)
        self._reader.read_data(LoadPlan(items), planner).wait()
        tree: dict[str, Any] = {}
        for name in self._index.state_dict_metadata:
            path = (self._index.planner_data or {}).get(name) or tuple(name.split(".", 1))
            set_element(tree, path, planner.values[name])
        return replace(tree, _with_numbered_state)  # type: ignore[no-any-return]


class _Planner(DefaultLoadPlanner):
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


def _with_numbered_state(value: Any) -> Any:
    """Flattening has made strings of an optimizer's keys, and dropped an empty state."""
    if type(value) is dict and isinstance(groups := value.get("param_groups"), list):
        keys = {str(key): key for group in groups for key in group.get("params", ())}
        value["state"] = {keys.get(key, key): item for key, item in value.get("state", {}).items()}
    return value


def _filled(contents: dict[str, Any], values: dict[int, Any]) -> dict[str, Any]:
    with checkpoint.room_to_recurse():
        replace(contents, lambda value: values.get(id(value), value))
    return contents
