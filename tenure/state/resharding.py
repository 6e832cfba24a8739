"""Giving saved tensors the layout that the kept objects have now.

Under the same layout a rank needs only its own part. Under any other, the ranks go through all the
parts together, and each copies what falls in its own pieces. Whole tensors count as one piece.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed.tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from tenure.data.trees import map_leaves
from tenure.job.errors import JobError
from tenure.state import zero
from tenure.state.objects import fit_keys, is_like, parameters_of, state_of
from tenure.state.parts import Shards
from tenure.state.reader import Reader
from tenure.state.references import Address
from tenure.state.shards import (
    Path,
    TensorPiece,
    copy_overlap,
    cut_of,
    local,
    paths_of,
    placements_of,
    walk,
)
from tenure.state.snapshot import in_form


class Resharding:
    def __init__(
        self,
        objects: Mapping[str, Any],
        preview: Reader,
        paths: dict[int, Path],
        resolve: Callable[[Address], Any],
        device: torch.device,
    ) -> None:
        """`paths` are those of the preview's shards, before any were dropped or moved."""
        self.made: dict[int, torch.Tensor] = {}
        """What is to be read in the place of a leaf, by its number."""
        self.states: dict[str, dict[Any, Any]] = {}
        """The optimizer state that other ranks had under ZeRO, by kept name and parameter."""
        self._objects = objects
        self._preview = preview
        self._entries = preview.entries()
        self._paths = paths
        self._resolve = resolve
        self._device = device
        self._models: dict[int, tuple[torch.Tensor, bool]] = {}
        """By a saved value's `id`: a live tensor of its layout, and whether to fill that one."""
        self._saved: dict[int, Any] = {id(shard): shard for shard in preview.pieces}
        self._were_whole: set[int] = set()

    def run(self, parts: Shards, same_code: bool) -> None:
        states = self._entries["state"]
        kept = {n: v for n, v in self._objects.items() if n in states}
        for name in sorted(kept, key=lambda name: isinstance(kept[name], Optimizer)):
            self._pair(name, kept[name], states[name])
        lacking: dict[Any, TensorPiece] = {}
        for key, saved in self._saved.items():
            path = self._paths.get(key, ())
            if key in self._models or path[0] not in ("state", "changes") or self._is_kept(path):
                source = saved if type(saved) is TensorPiece else TensorPiece(saved, cut_of(saved))
                if target := self._make(key, source, path, parts.are_ours):
                    lacking[path] = target
        wanted = zero.lacking(kept, self._entries["origin"])
        is_needed = bool(lacking or wanted)
        if not same_code and parts.count > 1:
            is_needed = any(parts.peers.gather(is_needed))
        if is_needed:
            self._collect(parts, lacking, wanted)

    def _is_kept(self, path: Path) -> bool:
        is_imported = self._entries["origin"].get("imported")  # Its names may lie one level down.
        name = path[1] if path[1] in self._objects or not is_imported else path[:3][-1]
        return name in self._objects and name in self._entries["state"]

    def _pair(self, name: str, value: Any, saved: Any) -> None:
        if isinstance(value, torch.Tensor):
            self._note(value, saved, in_place=True)
        elif not isinstance(saved, Mapping):
            return
        elif isinstance(value, torch.nn.Module):
            fresh = value.state_dict(keep_vars=True) if self._may_matter(value) else {}
            gradients = self._entries["changes"].get(name, {}).get("gradients", {})
            for key, item in fit_keys(saved, fresh).items():
                self._note(fresh.get(key), item, in_place=True)
            for key, item in fit_keys(gradients, fresh).items():
                self._note(fresh.get(key), item, in_place=False)
        elif isinstance(value, Optimizer):
            groups = saved.get("param_groups", ())
            numbers = (number for group in groups for number in group["params"])
            for number, parameter in zip(numbers, parameters_of(value), strict=False):
                for item in saved.get("state", {}).get(number, {}).values():
                    if type(item) is TensorPiece or id(parameter) in self._were_whole:
                        self._note(parameter, item, in_place=False)
        elif self._preview.pieces or self._were_whole:
            by_path = dict(walk(state_of(value)))
            for path, item in walk(saved):
                self._note(by_path.get(path), item, in_place=False)

    def _may_matter(self, module: torch.nn.Module) -> bool:
        tensors = *module.parameters(), *module.buffers()
        return bool(self._preview.pieces) or any(isinstance(each, DTensor) for each in tensors)

    def _note(self, live: Any, saved: Any, in_place: bool) -> None:
        is_whole = id(saved) in self._preview.leaves and torch.is_tensor(saved)
        if not (isinstance(live, DTensor) if is_whole else type(saved) is TensorPiece):
            return
        shape = saved.shape if is_whole else saved.cut.shape
        if torch.is_tensor(live) and not torch.nn.parameter.is_lazy(live) and live.shape == shape:
            self._saved[id(saved)] = saved
            self._models[id(saved)] = live, in_place and live.dtype == local(saved).dtype
            self._were_whole.update([id(live)] if is_whole else [])

    def _make(self, key: int, source: TensorPiece, path: Any, is_ours: bool) -> TensorPiece | None:
        """Returns our piece of the new tensor, if other parts are needed to fill it."""
        live = self._resolve(source.address) if source.address else None
        whole = torch.empty(source.cut.shape, dtype=source.data.dtype, device="meta")
        model, in_place = self._models.get(key, (None, False))
        if live is not None and is_like(live, whole):
            tensor = live
        elif model is None or source.cut.is_partial:
            tensor = in_form(self._on_mesh(source, path, is_ours), source.form)
        elif in_place:
            tensor = model.detach()
        else:
            tensor = in_form(torch.empty_like(model.detach(), dtype=whole.dtype), source.form)
        self.made[self._preview.numbers[key]] = tensor
        target = TensorPiece(local(tensor), cut_of(tensor))
        return target if copy_overlap(target, source) < target.data.numel() else None

    def _on_mesh(self, source: TensorPiece, path: Any, is_ours: bool) -> torch.Tensor:
        """For a piece that no live tensor answers to. It goes where others from its mesh went."""
        cut, dtype = source.cut, source.data.dtype
        kin = [live for live, saved in self._kin() if saved.cut.mesh == cut.mesh]
        twins = [live for live, saved in self._kin() if saved.cut[:4] == cut[:4]]
        if twins and not cut.is_partial:
            return torch.empty_like(twins[0].detach(), dtype=dtype)
        is_unsharded = not any(isinstance(live, DTensor) for live in kin)
        if not cut.is_partial and (not cut.mesh or (kin and is_unsharded)):
            return torch.empty(cut.shape, dtype=dtype, device=self._device if cut.mesh else "cpu")
        placements = placements_of(cut)
        for mesh in (live.device_mesh for live in kin if isinstance(live, DTensor)):
            is_same = is_ours and str(mesh.mesh.tolist()) == cut.mesh
            if placements and mesh.ndim == len(placements) and (is_same or not cut.is_partial):
                make = torch.distributed.tensor.empty
                return make(cut.shape, dtype=dtype, device_mesh=mesh, placements=placements)
        raise JobError(
            f"the saved {'.'.join(map(str, path))} is a DTensor of shape {cut.shape} on the ranks "
            f"{cut.mesh}, and no kept tensor shows how it is to be laid out now"
        )

    def _kin(self) -> Iterator[tuple[torch.Tensor, TensorPiece]]:
        for key, (live, _) in self._models.items():
            if type(saved := self._saved[key]) is TensorPiece:
                yield live, saved

    def _collect(
        self, parts: Shards, lacking: dict[Any, TensorPiece], wanted: dict[str, set[int]]
    ) -> None:
        filled: dict[Any, dict[tuple[int, ...], int]] = {path: {} for path in lacking}
        for memory in parts:
            reader = Reader(memory)
            entries = reader.entries()
            paths = paths_of(entries, reader.pieces)
            for shard in reader.pieces:
                target = lacking.get(path := paths[id(shard)])
                is_piece = target and target.cut.shape == shard.cut.shape and shard.data.numel()
                if target and is_piece and shard.cut.offsets not in filled[path]:
                    filled[path][shard.cut.offsets] = copy_overlap(target, shard)
            for name, numbers in wanted.items():
                parameters = parameters_of(self._objects[name])
                for number, state in entries["state"][name]["state"].items():
                    if number in numbers:
                        own = map_leaves(state, functools.partial(_own_copy, parameters[number]))
                        self.states.setdefault(name, {})[number] = own
            reader.close()
        for path, target in lacking.items():
            if sum(filled[path].values()) != target.data.numel():
                name = ".".join(map(str, path))
                raise JobError(f"the ranks' saved pieces of {name} do not make up a whole tensor")


def _own_copy(parameter: torch.Tensor, leaf: Any) -> Any:
    if not (isinstance(parameter, DTensor) and getattr(leaf, "shape", None) == parameter.shape):
        return leaf.clone() if torch.is_tensor(leaf) else leaf
    own = torch.empty_like(parameter.detach(), dtype=leaf.dtype)
    copy_overlap(TensorPiece(local(own), cut_of(own)), TensorPiece(leaf, cut_of(leaf)))
    return own
