"""This module gives saved tensors the layout across ranks that the kept objects have now.

It first pairs each saved piece of a DTensor with the live tensor whose layout it is to have, and
fills what it can from the shard that this rank starts from. Under an unchanged layout that is
everything. Otherwise the ranks go through all the shards together, and each copies what falls
within its own pieces. A whole tensor counts as a single piece, so a run can also begin or cease to
be sharded.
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
from tenure.state.pieces import (
    KeyPath,
    TensorPiece,
    copy_overlap,
    cut_of,
    local,
    paths_of,
    placements_of,
    walk,
)
from tenure.state.reader import Reader
from tenure.state.references import Address
from tenure.state.shards import Shards
from tenure.state.snapshot import in_form


class Resharding:
    """One rank's resharding during one restore. `run` leaves its results in `made` and `states`."""

    def __init__(
        self,
        objects: Mapping[str, Any],
        preview: Reader,
        paths: dict[int, KeyPath],
        resolve: Callable[[Address], Any],
        device: torch.device,
    ) -> None:
        """`preview` has read the shard as views, and `paths` has its pieces' paths by `id`."""
        self.made: dict[int, torch.Tensor] = {}
        """The tensors that are to be read in the place of saved ones, by their number."""
        self.states: dict[str, dict[Any, Any]] = {}
        """The optimizer state that other ranks had under ZeRO, by kept name and parameter."""
        self._objects = objects
        self._preview = preview
        self._entries = preview.entries()
        self._paths = paths
        self._resolve = resolve
        self._device = device
        self._layouts: dict[int, tuple[torch.Tensor, bool]] = {}
        """By a saved value's `id`: a live tensor of its new layout, and whether to fill that."""
        self._saved: dict[int, Any] = {id(piece): piece for piece in preview.pieces}
        """The saved pieces, and the whole tensors that are to become DTensors, by `id`."""
        self._were_whole: set[int] = set()
        """The `id` of each live DTensor that was saved as a whole tensor."""

    def run(self, shards: Shards, same_code: bool, known: list[tuple[TensorPiece, Any]]) -> None:
        """`known` has the pieces whose live tensors the exact layer has found or made."""
        states = self._entries["state"]
        kept = {n: v for n, v in self._objects.items() if n in states}
        # Optimizers come last, since their state follows their parameters.
        for name in sorted(kept, key=lambda name: isinstance(kept[name], Optimizer)):
            self._pair(name, kept[name], states[name])
        for piece, live in known:
            # The exact layer makes a DTensor as it was laid out. If its parameter is now laid out
            # otherwise, the state dict has to replace it.
            paired, _ = self._layouts.get(id(piece), (live, False))
            if _layout_of(paired) == _layout_of(live):
                self._note(live, piece, in_place=True)
        lacking: dict[Any, TensorPiece] = {}
        for key, saved in self._saved.items():
            path = self._paths.get(key, ())
            if key in self._layouts or path[0] not in ("state", "changes") or self._is_kept(path):
                source = saved if type(saved) is TensorPiece else TensorPiece(saved, cut_of(saved))
                if target := self._make(key, source, path, shards.are_ours):
                    lacking[path] = target
        wanted = zero.lacking(kept, self._entries["origin"])
        is_needed = bool(lacking or wanted)
        if not same_code and shards.count > 1:
            # Collecting is a collective, so if one rank needs it, all must take part.
            is_needed = any(shards.peers.gather(is_needed))
        if is_needed:
            self._collect(shards, lacking, wanted)

    def _is_kept(self, path: KeyPath) -> bool:
        """Says whether the saved value at this path belongs to an object that is restored."""
        is_imported = self._entries["origin"].get("imported")  # Its names may lie one level down.
        name = path[1] if path[1] in self._objects or not is_imported else path[:3][-1]
        return name in self._objects and name in self._entries["state"]

    def _pair(self, name: str, value: Any, saved: Any) -> None:
        """Pairs the tensors in one kept object's saved state with their live counterparts."""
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
        """Says whether there is any sharding, saved or live. If not, pairing would waste time."""
        tensors = *module.parameters(), *module.buffers()
        return bool(self._preview.pieces) or any(isinstance(each, DTensor) for each in tensors)

    def _note(self, live: Any, saved: Any, in_place: bool) -> None:
        """Records a pair, if either side is sharded and their whole shapes agree."""
        is_whole = id(saved) in self._preview.leaves and torch.is_tensor(saved)
        if not (isinstance(live, DTensor) if is_whole else type(saved) is TensorPiece):
            return
        shape = saved.shape if is_whole else saved.cut.shape
        if torch.is_tensor(live) and not torch.nn.parameter.is_lazy(live) and live.shape == shape:
            self._saved[id(saved)] = saved
            self._layouts[id(saved)] = live, in_place and live.dtype == local(saved).dtype
            self._were_whole.update([id(live)] if is_whole else [])

    def _make(self, key: int, source: TensorPiece, path: Any, is_ours: bool) -> TensorPiece | None:
        """Makes the tensor that replaces a saved one, and copies into it what `source` has of it.

        Returns this rank's piece of that tensor if other shards are needed to fill it.
        """
        live = self._resolve(source.address) if source.address else None
        whole = torch.empty(source.cut.shape, dtype=source.data.dtype, device="meta")
        layout, in_place = self._layouts.get(key, (None, False))
        if live is not None and is_like(live, whole):
            tensor = live
        elif layout is None or (source.cut.is_partial and not (in_place and is_ours)):
            tensor = in_form(self._on_mesh(source, path, is_ours), source.form)
        elif in_place:
            tensor = layout.detach()
        else:
            tensor = in_form(torch.empty_like(layout.detach(), dtype=whole.dtype), source.form)
        self.made[self._preview.numbers[key]] = tensor
        target = TensorPiece(local(tensor), cut_of(tensor))
        return target if copy_overlap(target, source) < target.data.numel() else None

    def _on_mesh(self, source: TensorPiece, path: Any, is_ours: bool) -> torch.Tensor:
        """Makes an empty tensor for a piece that has no live counterpart, as in `run.state`.

        It is laid out as the other pieces from its device mesh are now.
        """
        cut, dtype = source.cut, source.data.dtype
        same_mesh = [live for live, saved in self._paired_pieces() if saved.cut.mesh == cut.mesh]
        same_cut = [live for live, saved in self._paired_pieces() if saved.cut[:4] == cut[:4]]
        if same_cut and not cut.is_partial:
            return torch.empty_like(same_cut[0].detach(), dtype=dtype)
        is_unsharded = not any(isinstance(live, DTensor) for live in same_mesh)
        if not cut.is_partial and (not cut.mesh or (same_mesh and is_unsharded)):
            return torch.empty(cut.shape, dtype=dtype, device=self._device if cut.mesh else "cpu")
        placements = placements_of(cut)
        for mesh in (live.device_mesh for live in same_mesh if isinstance(live, DTensor)):
            is_same = is_ours and str(mesh.mesh.tolist()) == cut.mesh
            if placements and mesh.ndim == len(placements) and (is_same or not cut.is_partial):
                make = torch.distributed.tensor.empty
                return make(cut.shape, dtype=dtype, device_mesh=mesh, placements=placements)
        raise JobError(
            f"the saved {'.'.join(map(str, path))} is a DTensor of shape {cut.shape} on the ranks "
            f"{cut.mesh}, and no tensor of the model shows how it is to be laid out now; continue "
            "with the number of ranks that the run had"
        )

    def _paired_pieces(self) -> Iterator[tuple[torch.Tensor, TensorPiece]]:
        for key, (live, _) in self._layouts.items():
            if type(saved := self._saved[key]) is TensorPiece:
                yield live, saved

    def _collect(
        self, shards: Shards, lacking: dict[Any, TensorPiece], wanted: dict[str, set[int]]
    ) -> None:
        """Goes through all shards, and copies the pieces and ZeRO states that this rank lacks."""
        filled: dict[Any, dict[tuple[int, ...], int]] = {path: {} for path in lacking}
        for memory in shards:
            reader = Reader(memory)
            entries = reader.entries()
            paths = paths_of(entries, reader.pieces)
            for piece in reader.pieces:
                target = lacking.get(path := paths[id(piece)])
                is_piece = target and target.cut.shape == piece.cut.shape and piece.data.numel()
                if target and is_piece and piece.cut.offsets not in filled[path]:
                    filled[path][piece.cut.offsets] = copy_overlap(target, piece)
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
                raise JobError(
                    f"the ranks' saved pieces of {name} do not make up a whole tensor; continue "
                    "with the number of ranks that the run had"
                )


def _layout_of(tensor: Any) -> Any:
    return (tensor.device_mesh, tensor.placements) if isinstance(tensor, DTensor) else None


def _own_copy(parameter: torch.Tensor, leaf: Any) -> Any:
    """Copies a leaf of optimizer state out of its shard, laid out as its parameter is."""
    if not (isinstance(parameter, DTensor) and getattr(leaf, "shape", None) == parameter.shape):
        return leaf.clone() if torch.is_tensor(leaf) else leaf
    own = torch.empty_like(parameter.detach(), dtype=leaf.dtype)
    copy_overlap(TensorPiece(local(own), cut_of(own)), TensorPiece(leaf, cut_of(leaf)))
    return own
