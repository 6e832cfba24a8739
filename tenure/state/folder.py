"""This module writes a sharded checkpoint, which is a `torch.distributed.checkpoint` folder.

Writing has two stages, and needs no process group. First, any number of processes call
`write_shards` on one draft folder. Each rank's shard becomes three files:

- A `.distcp` file has the data of its tensors, in torch's format.
- Its *skeleton* is an ordinary checkpoint file, with markers in the place of those tensors.
- A temporary *manifest* says what torch's index is to list for this rank.

Then one process calls `commit`, which joins the manifests into the index and puts the folder in
place. Torch's tools read the folder through the index. Tenure reads it through the skeletons, which
also hold what torch's format cannot, such as ties and arbitrary objects.
"""

import dataclasses
import io
import math
import pickle
import types
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from tenure.job import wording
from tenure.job.errors import JobError
from tenure.state import checkpoint, finite, frozen, pieces
from tenure.state.buffers import SnapshotMemory
from tenure.state.checkpoint import BLOCK
from tenure.state.drafts import token_of
from tenure.state.pieces import TensorPiece
from tenure.state.reader import Reader
from tenure.state.references import replace
from tenure.state.regions import Place
from tenure.state.store import FolderDraft

STORED = "__stored__"
"""The key of a marker that stands for a tensor in a `.distcp` file."""

_VALUES = (int, float, str, bool, type(None))


class _Item(NamedTuple):
    """A tensor, a piece of one, or a plain value, as it was found in one rank's shard."""

    path: pieces.KeyPath
    value: Any
    key: str | None
    """What its data is written under. None for a replica that another rank writes."""


class _IndexEntry(NamedTuple):
    """What torch's index is to say of a piece of a tensor, or of a plain value."""

    path: pieces.KeyPath
    written: WriteResult
    shape: tuple[int, ...] = ()
    """The shape of the whole tensor."""
    sizes: tuple[int, ...] = ()
    """The shape of this piece."""
    dtype: torch.dtype | None = None
    """None for a plain value."""
    offsets: tuple[int, ...] = ()


def skeleton(folder: Path, token: str, rank: int) -> Path:
    """Returns the path of a rank's skeleton. `token` is that of the folder's draft."""
    return folder / f"rank-{rank}.{token}.pt"


class _SavePlanner(DefaultSavePlanner):
    """Hands torch's writer the values of a flat dict, with none of torch's own planning."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__()
        self._values = values

    def resolve_data(self, write_item: WriteItem) -> Any:
        value = self._values[write_item.index.fqn]
        if write_item.type is not WriteItemType.BYTE_IO:
            return value
        data = io.BytesIO()
        torch.save(value, data)
        return data


def _write(draft: Path, name: object, values: dict[str, Any]) -> dict[str, WriteResult]:
    """Writes values into one `.distcp` file, and returns where in it each one lies."""
    items = []
    for key, value in values.items():
        item = WriteItem(meta.MetadataIndex(key), WriteItemType.BYTE_IO)
        if torch.is_tensor(value):
            chunk = meta.ChunkStorageMetadata(torch.Size([0] * value.dim()), value.shape)
            data = TensorWriteData(chunk, meta.TensorProperties(value.dtype), value.shape)
            item = WriteItem(item.index, WriteItemType.TENSOR, tensor_data=data)
        items.append(item)
    plan = SavePlan(items, types.SimpleNamespace(prefix=f"__{name}_{token_of(draft)}_"))
    writer = FileSystemWriter(draft, per_thread_copy_ahead=0)  # Or it would make a CUDA context.
    try:
        return {
            each.index.fqn: each for each in writer.write_data(plan, _SavePlanner(values)).wait()
        }
    except RuntimeError as error:
        raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


def write_shards(draft: Path, memories: dict[int, SnapshotMemory]) -> None:
    """Writes these ranks' shards into a draft, one at a time. Equal tensors are stored once."""
    if not draft.is_dir():
        raise JobError(
            f"{draft.parent} is not the folder that host 0 sees; a sharded checkpoint needs a "
            "disk that all hosts share, at the same path"
        )
    stored: dict[str, WriteResult] = {}
    for rank, memory in sorted(memories.items()):
        reader = Reader(memory)
        _write_shard(draft, rank, reader, stored)
        reader.close()


def _write_shard(draft: Path, rank: int, reader: Reader, stored: dict[str, WriteResult]) -> None:
    """Writes one rank's data, skeleton and manifest, and adds what it has written to `stored`."""
    entries = reader.entries()
    not_finite = finite.newly_not_finite(entries["state"], entries["watched"])
    paths = pieces.paths_of(entries, reader.pieces)
    left_out = checkpoint.leave_out_frozen(reader)
    items = _items_of(rank, reader, paths)

    unwritten = {}
    for _, value, key in items:
        if key and key not in stored:
            data = pieces.local(value)
            unwritten[key] = data.detach() if torch.is_tensor(data) else data
    stored.update(_write(draft, rank, unwritten))

    tree, markers = checkpoint.tree_of(reader, left_out), _markers(reader, items, stored)
    with checkpoint.room_to_recurse():
        tree = replace(tree, lambda value: markers.get(id(value), value))
    tree["kept"]["stored"] = list(markers.values())
    tree["kept"]["origin"] |= {
        "zero": entries["origin"].get("zero", {}),
        "per_rank": entries["origin"].get("per_rank", []),
    }
    checkpoint.save(skeleton(draft, token_of(draft), rank), checkpoint.encoded(reader, tree))

    index_entries = (_index_entry(path, value, stored[key]) for path, value, key in items if key)
    manifest = [entry for entry in index_entries if entry], not_finite
    (draft / f"{rank}.manifest").write_bytes(pickle.dumps(manifest))


def _items_of(rank: int, reader: Reader, paths: dict[int, pieces.KeyPath]) -> list[_Item]:
    """Finds what belongs in torch's files. `paths` has the path of each tensor piece, by `id`."""
    entries = reader.entries()
    per_rank = entries["origin"].get("per_rank", ())
    named = list(pieces.walk({key: entries[key] for key in ("state", "run_state", "changes")}))
    named += [(paths[id(each)], each) for each in reader.pieces if paths[id(each)][0] == "other"]
    items: list[_Item] = []
    for path, value in named:
        is_per_rank = path[0] in ("state", "changes") and path[1] in per_rank
        if is_per_rank:
            path = ("ranks", str(rank), *path)
        if type(value) is TensorPiece:
            is_ours = is_per_rank or value.cut.is_first or value.cut.is_partial
            items.append(_Item(path, value, _content_key(value.data) if is_ours else None))
        elif torch.is_tensor(value) and id(value) in reader.leaves:
            items.append(_Item(path, value, _content_key(value)))
        elif rank == 0 and path[0] == "state" and _is_plain(value):
            # The skeleton has it too. This copy is for those who load the folder with torch.
            items.append(_Item(path, value, f"value {len(items)}"))
    return items


def _content_key(tensor: torch.Tensor) -> str:
    """Returns a key that begins with the tensor's digest, and is the same for equal tensors."""
    return f"{frozen.digest(tensor.detach())} {tensor.dtype} {tuple(tensor.shape)}"


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) in (list, tuple) else type(value) in _VALUES


def _index_entry(path: pieces.KeyPath, value: Any, written: WriteResult) -> _IndexEntry | None:
    """Returns None for a piece that torch's tools must not see: an unsummed or an empty one."""
    data = pieces.local(value)
    if not torch.is_tensor(data):
        return _IndexEntry(path, written)
    cut = value.cut if type(value) is TensorPiece else pieces.cut_of(data)
    if path[0] == "ranks":
        cut = pieces.cut_of(data)
    elif cut.is_partial or (not data.numel() and 0 not in cut.shape):
        return None
    return _IndexEntry(path, written, cut.shape, tuple(data.shape), data.dtype, cut.offsets)


def _markers(
    reader: Reader,
    items: list[_Item],
    stored: dict[str, WriteResult],
) -> dict[int, dict[str, Any]]:
    """Returns the skeleton's markers, by the `id` of the tensor that each stands for.

    Tensors at the same place get the same `tie`, so that they share memory again when read. A
    tensor that a marker could not bring back as it was, such as one that partly overlaps another,
    gets none and stays in the skeleton.
    """
    markers: dict[int, dict[str, Any]] = {}
    places_in = Counter(place.space for place in set(reader.layout.places))
    ties: dict[Place, int] = {}
    for path, value, key in items:
        if id(value) not in reader.numbers:
            continue
        place: Place = reader.layout.places[reader.numbers[id(value)]]
        marker = {
            STORED: _fqn(path),
            "tie": ties.setdefault(place, len(ties)),
            "sizes": place.shape,
            "dtype": place.dtype,
            "strides": place.strides,
        }
        if key:
            at = stored[key].storage_data
            marker |= {"at": (at.relative_path, at.offset, at.length), "digest": key.split()[0]}
        if type(value) is TensorPiece:
            marker |= {"cut": tuple(value.cut), "form": value.form, "address": value.address}
        elif places_in[place.space] > 1 or type(value) is not torch.Tensor or value.requires_grad:
            continue
        markers.setdefault(id(value), marker)
    return markers


def _fqn(path: pieces.KeyPath) -> str:
    """Returns the *fully qualified name* under which torch's index lists a path."""
    return ".".join(map(str, path))


def commit(draft: FolderDraft, block: dict[str, Any], last_finite: int | None) -> list[str]:
    """Writes the block and the index, and puts the checkpoint in place.

    All shards must have been written, and `block["parts"]` is their count. Returns the names of
    the kept tensors that are not finite.
    """
    manifests = [draft.path / f"{rank}.manifest" for rank in range(block["parts"])]
    loaded = [pickle.loads(manifest.read_bytes()) for manifest in manifests]
    not_finite = list(dict.fromkeys(name for _, names in loaded for name in names))
    block = checkpoint.finished_block(block | {"draft": draft.token}, not_finite, last_finite)
    pieces = [entry for entries, _ in loaded for entry in entries]
    pieces.append(_IndexEntry((BLOCK,), _write(draft.path, BLOCK, {BLOCK: block})[BLOCK]))
    index, results = _index(pieces)
    FileSystemWriter(draft.path).finish(index, [results])
    for manifest in manifests:
        manifest.unlink()
    draft.commit()
    return not_finite


def _index(pieces: list[_IndexEntry]) -> tuple[meta.Metadata, list[WriteResult]]:
    """Builds torch's index. Where several ranks have a copy of something, it lists the first."""
    by_name: dict[str, dict[tuple[int, ...], _IndexEntry]] = defaultdict(dict)
    for piece in pieces:
        by_name[_fqn(piece.path)].setdefault(piece.offsets, piece)
    described: dict[str, Any] = {}
    results, paths = [], {}
    for name, by_offsets in by_name.items():
        chosen = list(by_offsets.values())
        first = chosen[0]
        paths[name] = first.path
        chunks = []
        for piece in chosen:
            offsets = torch.Size(piece.offsets)
            at = meta.MetadataIndex(name, offsets if piece.dtype else None)
            results.append(dataclasses.replace(piece.written, index=at))
            chunks.append(meta.ChunkStorageMetadata(offsets, torch.Size(piece.sizes)))
        if first.dtype is None:
            described[name] = meta.BytesStorageMetadata()
        elif sum(math.prod(piece.sizes) for piece in chosen) == math.prod(first.shape):
            properties = meta.TensorProperties(first.dtype)
            described[name] = meta.TensorStorageMetadata(
                properties, torch.Size(first.shape), chunks
            )
        else:
            frozen = f"set {wording.policy('checkpoint_frozen', True)} if frozen weights change"
            cure = wording.pick(
                job=f"use keep_per_rank for what differs by rank, and {frozen}", script=frozen
            )
            raise JobError(f"the ranks' pieces of {name} do not make up a whole tensor; {cure}")
    return meta.Metadata(described, paths), results
