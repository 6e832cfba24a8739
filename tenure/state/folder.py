"""Writing a sharded checkpoint, which is a `torch.distributed.checkpoint` folder.

Each rank's part becomes its tensors in a `.distcp` file, and a *skeleton*: a checkpoint file with
markers in the place of those tensors. The parts are written into a draft, by any number of
processes. One then adds torch's index, and moves the draft into place.

Invariant: files are named after their draft, and only `.metadata` says which of them count. So a
checkpoint is whole or absent, also while another one replaces it.
"""

import dataclasses
import io
import math
import pickle
import shutil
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

from tenure.actors.runtime.descriptors import Descriptor
from tenure.job.errors import JobError
from tenure.state import checkpoint, finite, frozen, shards
from tenure.state.drafts import sync, token_of
from tenure.state.reader import Reader
from tenure.state.references import replace
from tenure.state.regions import Place
from tenure.state.shards import TensorPiece

STORED = "__stored__"
BLOCK = "tenure"
_VALUES = (int, float, str, bool, type(None))


class _Piece(NamedTuple):
    """What torch's index is to say of a tensor's piece, or of a plain value."""

    path: shards.Path
    written: WriteResult
    shape: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    offsets: tuple[int, ...] = ()


def skeleton(folder: Path, draft: str, rank: int) -> Path:
    return folder / f"rank-{rank}.{draft}.pt"


class _Planner(DefaultSavePlanner):
    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__()
        self._values = values

    def resolve_data(self, write_item: WriteItem) -> Any:
        if write_item.type is not WriteItemType.BYTE_IO:
            return self._values[write_item.index.fqn]
        torch.save(self._values[write_item.index.fqn], data := io.BytesIO())
        return data


def _write(draft: Path, name: object, values: dict[str, Any]) -> dict[str, WriteResult]:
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
        return {each.index.fqn: each for each in writer.write_data(plan, _Planner(values)).wait()}
    except RuntimeError as error:
        raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


def write_parts(draft: Path, parts: dict[int, Descriptor]) -> None:
    """One at a time. A tensor that is the same in several of them is stored once."""
    if not draft.is_dir():
        raise JobError(
            f"{draft.parent} is not the folder that host 0 sees; a sharded checkpoint needs a "
            "disk that all hosts share, at the same path"
        )
    stored: dict[str, WriteResult] = {}
    for rank, memory in sorted(parts.items()):
        reader = Reader(memory)
        _write_part(draft, rank, reader, stored)
        reader.close()


def _write_part(draft: Path, rank: int, reader: Reader, stored: dict[str, WriteResult]) -> None:
    entries = reader.entries()
    spoilt, origin = finite.spoilt(entries["state"], entries["watched"]), entries["origin"]
    paths = shards.paths_of(entries, reader.shards)
    frozen.leave_out(entries)
    named = list(shards.walk({key: entries[key] for key in ("state", "run_state", "changes")}))
    named += [(paths[id(s)], s) for s in reader.shards if paths[id(s)][0] == "other"]
    values: dict[str, Any] = {}
    found: list[tuple[shards.Path, Any, str | None]] = []
    for path, value in named:
        is_own = path[0] in ("state", "changes") and path[1] in origin.get("per_rank", ())
        path = ("ranks", str(rank), *path) if is_own else path
        if type(value) is TensorPiece or (torch.is_tensor(value) and id(value) in reader.leaves):
            data, key = shards.local(value).detach(), None
            is_copy = type(value) is TensorPiece and not (
                is_own or value.cut.is_first or value.cut.is_partial
            )
            if not is_copy:
                key = f"{frozen.digest(data)} {data.dtype} {tuple(data.shape)}"
                values.update({} if key in stored else {key: data})
            found.append((path, value, key))
        elif rank == 0 and path[0] == "state" and _is_plain(value):
            values[key := f"value {len(found)}"] = value
            found.append((path, value, key))
    stored.update(_write(draft, rank, values))
    tree, markers = checkpoint.tree_of(reader), _markers(reader, found, stored)
    with checkpoint.room_to_recurse():
        tree = replace(tree, lambda value: markers.get(id(value), value))
    tree["kept"] |= {"stored": list(markers.values()), "origin": _lasting(origin)}
    checkpoint.save(skeleton(draft, token_of(draft), rank), checkpoint.encoded(reader, tree))
    pieces = [_piece(path, value, stored[key]) for path, value, key in found if key]
    manifest = pickle.dumps(([piece for piece in pieces if piece], spoilt))
    (draft / f"{rank}.manifest").write_bytes(manifest)


def _lasting(origin: dict[str, Any]) -> dict[str, Any]:
    lasting = {"zero": origin.get("zero", {}), "per_rank": origin.get("per_rank", [])}
    return lasting | checkpoint.import_flags(origin)


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) in (list, tuple) else type(value) in _VALUES


def _piece(path: shards.Path, value: Any, written: WriteResult) -> _Piece | None:
    data = shards.local(value)
    if not torch.is_tensor(data):
        return _Piece(path, written)
    cut = value.cut if type(value) is TensorPiece else shards.cut_of(data)
    if path[0] == "ranks":
        cut = shards.cut_of(data)
    elif cut.is_partial or (not data.numel() and 0 not in cut.shape):
        return None
    return _Piece(path, written, cut.shape, tuple(data.shape), data.dtype, cut.offsets)


def _markers(
    reader: Reader,
    found: list[tuple[shards.Path, Any, str | None]],
    stored: dict[str, WriteResult],
) -> dict[int, dict[str, Any]]:
    """By the `id` of what they stand for. Tensors that overlap in part stay in the skeleton."""
    markers: dict[int, dict[str, Any]] = {}
    places_in = Counter(place.space for place in set(reader.layout.places))
    ties: dict[Place, int] = {}
    for path, value, key in found:
        if id(value) not in reader.numbers:
            continue
        place: Place = reader.layout.places[reader.numbers[id(value)]]
        marker = {
            STORED: _fqn(path),
            "tie": ties.setdefault(place, len(ties)),
            "sizes": place.shape,
        }
        marker |= {"dtype": place.dtype, "strides": place.strides}
        if key:
            at = stored[key].storage_data
            marker |= {"at": (at.relative_path, at.offset, at.length), "digest": key.split()[0]}
        if type(value) is TensorPiece:
            marker |= {"cut": tuple(value.cut), "form": value.form, "address": value.address}
        elif places_in[place.space] > 1 or type(value) is not torch.Tensor or value.requires_grad:
            continue
        markers.setdefault(id(value), marker)
    return markers


def _fqn(path: shards.Path) -> str:
    return ".".join(map(str, path))


def commit(draft: Path, path: Path, block: dict[str, Any], last_finite: int | None) -> list[str]:
    """`block["parts"]` have been written. Returns the kept tensors that are not finite."""
    manifests = [draft / f"{rank}.manifest" for rank in range(block["parts"])]
    loaded = [pickle.loads(manifest.read_bytes()) for manifest in manifests]
    spoilt = list(dict.fromkeys(name for _, names in loaded for name in names))
    block = {"format": 3, **block, "draft": token_of(draft)}
    block |= {"last_finite": last_finite} if spoilt else {}
    pieces = [piece for pieces, _ in loaded for piece in pieces]
    pieces.append(_Piece((BLOCK,), _write(draft, BLOCK, {BLOCK: block})[BLOCK]))
    index, results = _index(pieces)
    FileSystemWriter(draft).finish(index, [results])
    for manifest in manifests:
        manifest.unlink()
    _move(draft, path)
    return spoilt


def _index(pieces: list[_Piece]) -> tuple[meta.Metadata, list[WriteResult]]:
    """Where ranks have their own copies of something, the first rank's counts."""
    by_name: dict[str, dict[tuple[int, ...], _Piece]] = defaultdict(dict)
    for piece in pieces:
        by_name[_fqn(piece.path)].setdefault(piece.offsets, piece)
    described: dict[str, Any] = {}
    results, paths = [], {}
    for name, by_offsets in by_name.items():
        first, *_ = chosen = list(by_offsets.values())
        paths[name], chunks = first.path, list[meta.ChunkStorageMetadata]()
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
            raise JobError(
                f"the ranks' pieces of {name} do not make up a whole tensor; use keep_per_rank for "
                "what differs by rank, and checkpoint_frozen=True if frozen weights change"
            )
    return meta.Metadata(described, paths), results


def _move(draft: Path, path: Path) -> None:
    sync(draft)
    if (path / ".metadata").exists():
        files = sorted(draft.iterdir(), key=lambda file: file.name == ".metadata")
        for file in files:
            if file.name == ".metadata":
                sync(path)
            file.replace(path / file.name)
        sync(path)
        for file in (*path.glob("__*.distcp"), *path.glob("rank-*.pt")):
            if token_of(draft) not in file.name:
                file.unlink()
        shutil.rmtree(draft)
    else:
        draft.rename(path)
    sync(path.parent)
