"""This module applies `records` to the objects that a new set-up has made.

The code may have been edited since the records were made. So whatever does not fit is passed over
and reported, and a value that the new set-up makes differently wins over the saved one.
"""

import io
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import attrs
import torch

from tenure.job import wording
from tenure.job.interruptions import raise_if_interruption
from tenure.state import devices, fresh_pages, frozen
from tenure.state.migrations import MigratingUnpickler
from tenure.state.objects import unwrap
from tenure.state.pieces import TensorPiece
from tenure.state.tracking import caches, memory
from tenure.state.tracking.graph import Graph, GraphNode
from tenure.state.tracking.modules import importable
from tenure.state.tracking.recording import kind_of, refusal, unrestorable
from tenure.state.tracking.records import (
    Changes,
    Computed,
    Made,
    Mention,
    Name,
    OwnData,
    Patch,
    Records,
    SharedData,
)
from tenure.state.tracking.saver import MEMORY, Fields, Saver
from tenure.state.tracking.savers.choice import saver_of
from tenure.state.tracking.savers.tensors import DataSaver
from tenure.state.tracking.values import ABSENT, COMMON_ATOMS, is_same, label


def unpickle(pickled: bytes) -> Any:
    return MigratingUnpickler(io.BytesIO(pickled)).load()


@attrs.frozen(kw_only=True)
class Manner:
    """How to restore."""

    device: torch.device = attrs.Factory(lambda: torch.device("cpu"))
    """The rank's own device, from which the GPUs of the saved tensors are found."""
    edits_win: bool = False
    """Whether the code or its settings may have been edited since the capture."""
    is_rebuilt_by_hand: bool = False
    """Whether the set-up has asked how far the run has come."""
    is_wanted: Callable[[GraphNode, Any], bool] = lambda node, key: True
    """Says whether to restore one field of an original. The key is None for its data."""
    restores_gradients: bool = True
    load: Callable[[bytes], Any] = unpickle
    is_trusted: bool = True
    """Whether the records may call the job's own functions, and not only those that they name."""
    spare: Collection[torch.Tensor] = ()
    """Tensors that nobody needs, whose memory is quicker to write than new memory."""
    is_filled: Callable[[Any, Any], bool] = lambda live, saved: False
    """Says whether a live leaf is known to have a saved one's data already."""


class Remark(NamedTuple):
    """Something that a restore has to report."""

    node: GraphNode
    """The original that it concerns, or else the nearest one above that."""
    text: str


@attrs.define
class Patched:
    """What a restore has done."""

    edits: list[Remark] = attrs.Factory(list)
    """The values that the set-up has made differently, and that have won."""
    misfits: list[Remark] = attrs.Factory(list)
    """What was saved and did not come back, since the objects have no place for it."""
    unwanted: list[GraphNode] = attrs.Factory(list)
    filled: list[tuple[Any, Any]] = attrs.Factory(list)
    """Each saved leaf, with the live tensor or array that has its data."""
    pieces: list[tuple[TensorPiece, Any]] = attrs.Factory(list)
    """Each saved piece of a DTensor, with the live DTensor that is yet to be filled."""
    versions: dict[str, str] = attrs.Factory(dict)
    made_ids: set[int] = attrs.Factory(set)
    """The `id` of each object that it has made."""


class _Misfit(Exception):
    """Raised for a saved object that has no counterpart, or that cannot be made."""

    def __init__(self, reason: str, near: GraphNode | None = None) -> None:
        super().__init__(reason)
        self.near = near


class _NotYet(Exception):
    """Raised for an object in a cycle, which can be made only after the one that mentions it."""


class Patcher:
    """Applies one `Changes` to a graph whose nodes' fields are still those of the set-up.

    `checksums` has the checksums that the originals' data had after the set-up, as far as known.
    """

    def __init__(
        self, graph: Graph, changes: Changes, manner: Manner, checksums: dict[GraphNode, str]
    ) -> None:
        self._graph = graph
        self._manner = manner
        self._checksums = checksums
        self._changes = changes
        self._records = Records(*manner.load(changes.records))
        self._names: dict[int, bytes] = manner.load(self._records.names)
        self._done = Patched(versions=self._records.versions)
        self._originals: dict[int, GraphNode | _Misfit] = {graph.root.number: graph.root}
        self._objects: dict[int, Any] = {}
        """The new objects. One that is not state is `ABSENT`, and one that failed a `_Misfit`."""
        self._entries: dict[int, Patch | Made] = {}
        self._own_data: dict[int, Any] = {}
        self._written: list[tuple[Saver, Any]] = []
        self._hooks: dict[GraphNode, dict[int, int]] = {}
        """For each dict of hooks, the numbers that the set-up gave them then and now."""
        self._stale_caches: set[int] = set()
        """The `id` of each module whose cached tensors do not come back."""

    def run(self) -> Patched:
        with importable(self._records.modules if self._manner.is_trusted else ()):
            self._read_entries()
            self._refuse_unrestorable()
            self._fill_originals()
            self._copy_other_leaves()
            self._judge_caches()
            self._make_and_write()
        for saver, value in self._written:
            saver.on_restored(value)
        self._note_pieces()
        self._done.made_ids = set(map(id, self._objects.values()))
        if self._manner.restores_gradients:
            self._restore_gradients()
        return self._done

    def _read_entries(self) -> None:
        for kind, entries in ((Patch, self._records.patches), (Made, self._records.made)):
            for number, pickled in entries.items():
                try:
                    self._entries[number] = kind(*self._manner.load(pickled))
                except Exception as error:
                    raise_if_interruption(error)
                    # A class or a function that it names is gone.
                    if kind is Made:
                        self._objects[number] = _Misfit(str(error))
                    elif node := self._target(number):
                        self._report(node, node.path(), error)

    def _refuse_unrestorable(self) -> None:
        """Raises `JobError` for such an object, unless it is ignored now.

        After an edit it is only reported, as any other misfit is, since the edit may be the cure.
        """
        for number, entry in self._entries.items():
            if type(entry) is Made and entry.function is unrestorable:
                if entry.arguments[0] in self._graph.sealed_paths:
                    self._objects[number] = ABSENT
                elif not self._manner.edits_win:
                    raise refusal(*entry.arguments)

    # Finding the originals

    def _original(self, number: int) -> GraphNode:
        """Returns the counterpart of a saved original, or raises `_Misfit`."""
        unfound: list[tuple[int, Name]] = []
        at = number
        while at not in self._originals:
            unfound.append((at, Name(*self._manner.load(self._names[at]))))
            at = unfound[-1][1].parent
        for at, name in reversed(unfound):
            parent = self._originals[name.parent]
            try:
                self._originals[at] = (
                    self._child(parent, name) if type(parent) is GraphNode else parent
                )
            except _Misfit as misfit:
                self._originals[at] = misfit
        if isinstance(found := self._originals[number], _Misfit):
            raise found
        return found

    def _child(self, parent: GraphNode, name: Name) -> GraphNode:
        key, *indices = self._decode(name.route)
        key = self._renumbered(parent, key)
        try:
            value = parent.fields[key]
            for at in indices:
                value = tuple.__getitem__(value, at)
        except (LookupError, TypeError):
            raise _Misfit(f"the set-up no longer makes {parent.path_to(key)}", parent) from None
        for each in (value, unwrap(value)) if issubclass(type(value), torch.nn.Module) else [value]:
            if (node := self._graph.find(each)) and kind_of(node) == name.kind:
                if name.hook_numbers and len(name.hook_numbers) == len(node.hook_numbers):
                    self._hooks[node] = dict(zip(name.hook_numbers, node.hook_numbers, strict=True))
                return node
        raise _Misfit(
            f"{parent.path_to(key)} is now a {type(value).__name__}",
            self._graph.nodes.get(id(value), parent),
        )

    def _renumbered(self, node: GraphNode, key: Any) -> Any:
        return self._hooks[node].get(key, key) if node in self._hooks else key

    def _target(self, number: int) -> GraphNode | None:
        """Returns the original that something is to be written into, or reports that it is gone."""
        try:
            return self._original(number)
        except _Misfit as misfit:
            finding = Remark(misfit.near or self._graph.root, f"{misfit}, so its state is dropped")
            if finding not in self._done.misfits:
                self._done.misfits.append(finding)
            return None

    def _is_wanted(self, node: GraphNode, key: Any) -> bool:
        is_wanted = self._manner.is_wanted(node, key)
        if not is_wanted:
            self._done.unwanted.append(node)
        return is_wanted

    def _report(self, node: GraphNode, path: str, error: Exception) -> None:
        self._done.misfits.append(Remark(node, f"{path} did not come back: {error}"))

    # The data of tensors and arrays

    def _leaves(self) -> Iterator[tuple[int, int, Any]]:
        """Yields the position, the owner's number and the data of each leaf."""
        pairs = zip(self._records.owners, self._changes.leaves, strict=True)
        return ((at, number, leaf) for at, (number, leaf) in enumerate(pairs))

    def _fill_originals(self) -> None:
        began_as, filled = self._records.began_as, set()
        for at, number, saved in self._leaves():
            if at >= self._changes.in_place or saved is None or type(saved) is TensorPiece:
                continue
            filled.add(number)
            if not (node := self._target(number)) or not self._is_wanted(node, None):
                continue
            live = memory.leaf_of(node)
            if (live.dtype, live.shape) != (saved.dtype, saved.shape):
                now = f"it was {_form(saved)}, and is now {_form(live)}"
                self._report(node, node.path(), _Misfit(now))
            elif self._is_edited_data(node, began_as.get(number), saved):
                self._done.edits.append(Remark(node, f"{node.path()} begins with other values"))
            else:
                self._done.filled.append((saved, live))
        self._fill_in_place(self._done.filled)
        for number in began_as.keys() - filled:  # The loop had left these as the set-up made them.
            try:
                node = self._original(number)
            except _Misfit:
                continue
            was = began_as[number]
            if frozen.are_known_to_differ(self._checksums.get(node, was), was):
                self._done.edits.append(Remark(node, f"{node.path()} has other values"))

    def _fill_in_place(self, pairs: list[tuple[Any, Any]]) -> None:
        pairs = [(saved, live) for saved, live in pairs if not self._manner.is_filled(live, saved)]
        fresh_pages.unmap_files_under(live for _, live in pairs)
        memory.fill_all((live, saved) for saved, live in pairs)

    def _is_edited_data(self, node: GraphNode, was: str | None, saved: Any) -> bool:
        """Says whether the set-up's data wins. Weights never do, since training has made them."""
        value = node.value
        is_weight = isinstance(value, torch.nn.Parameter) or getattr(value, "requires_grad", False)
        if not self._manner.edits_win or was is None or is_weight:
            return False
        now = self._checksums.get(node, was)
        return frozen.are_known_to_differ(now, was) and now != frozen.checksum(saved)

    def _copy_other_leaves(self) -> None:
        """Gives the new tensors memory, and the gradients too unless they have some that fits."""
        chosen, saved_on = [], dict(self._records.devices)
        for at, number, saved in self._leaves():
            if at < self._changes.in_place or type(saved) is TensorPiece:
                continue
            if number < 0 and (held := self._gradient_like(~number, saved)) is not None:
                self._own_data[number] = held
            elif number >= 0 or self._manner.restores_gradients:
                chosen.append((at, number, saved))
        leaves = [saved for *_, saved in chosen]
        numbers = [saved_on.get(at, devices.CPU) for at, *_ in chosen]
        copies = memory.private_copies(leaves, numbers, self._manner.device, self._manner.spare)
        self._own_data.update(zip((number for _, number, _ in chosen), copies, strict=True))
        self._done.filled += zip(leaves, copies, strict=True)

    def _gradient_like(self, number: int, saved: torch.Tensor) -> torch.Tensor | None:
        """Fills a gradient that the set-up has left, since a CUDA graph may be writing to it."""
        try:
            held = self._original(number).value.grad if number in self._names else None
        except _Misfit:
            return None
        if held is None or held.is_sparse or (held.dtype, held.shape) != (saved.dtype, saved.shape):
            return None
        memory.fill(held, saved)
        return held  # type: ignore[no-any-return]

    def _note_pieces(self) -> None:
        for _, number, saved in self._leaves():
            if type(saved) is TensorPiece:
                try:
                    self._done.pieces.append((saved, self._object(number)))
                except (_Misfit, _NotYet):
                    if number not in self._records.made:
                        self._target(number)

    def _restore_gradients(self) -> None:
        for node in self._graph.nodes.values():
            if issubclass(node.kind, torch.Tensor) and node.value.is_leaf:
                node.value.grad = None
        gradients: dict[int, Any] = {~n: each for n, each in self._own_data.items() if n < 0}
        gradients |= {n: Mention(each) for n, each in self._records.gradients.items()}
        for number, saved in gradients.items():
            try:
                tensor = self._object(number)
                gradient = self._decode(saved)
            except _Misfit:
                continue  # The tensor has been reported.
            if tensor is not ABSENT and tensor.shape == gradient.shape:
                tensor.grad = gradient.to(
                    tensor.device, getattr(tensor, "grad_dtype", tensor.dtype)
                )

    # The objects

    def _judge_caches(self) -> None:
        for number, patch in self._entries.items():
            if type(patch) is Patch and patch.basis and self._manner.edits_win:
                node, (changed, basis) = self._target(number), patch.basis
                module = node and caches.module_of(node)
                if node and module is not None and caches.checksum(module, changed) != basis:
                    self._stale_caches.add(id(module))
                    names = ", ".join(name for name in changed if name != "training")
                    text = f"{node.path()} was edited, so its {names} did not come back"
                    self._done.edits.append(Remark(node, text))

    def _is_stale_cache(self, node: GraphNode, key: Any) -> bool:
        if (module := caches.module_of(node)) is not None:
            return id(module) in self._stale_caches and key != "training"
        module = node.parent and node.route == ("_buffers",) and caches.module_of(node.parent)
        return id(module) in self._stale_caches and key in caches.cached_buffers(module)

    def _make_and_write(self) -> None:
        """Makes and writes every object after those that it mentions, except within a cycle."""
        waiting = [task for task in self._tasks() if not self._try(*task, is_last=False)]
        while waiting:
            left = [task for task in waiting if not self._try(*task, is_last=False)]
            if len(left) == len(waiting):
                self._try(*left.pop(0), is_last=True)
            waiting = left

    def _tasks(self) -> Iterator[tuple[Callable[[int, bool], None], int]]:
        """Walks the entries depth first, without recursion, since they may nest to any depth."""
        seen: set[int] = set()
        stack = [(number, False) for number in reversed(self._entries)]
        while stack:
            number, is_leaving = stack.pop()
            entry = self._entries.get(number)
            if is_leaving:
                if type(entry) is Made:
                    yield self._make, number
                yield self._write, number
            elif entry and number not in seen:
                seen.add(number)
                if type(entry) is Made and entry.fields is not None:
                    # A blank object is made early if it can be, so that a cycle can hold it.
                    self._try(self._make, number, is_last=False)
                stack.append((number, True))
                stack += ((mentioned, False) for mentioned in reversed(entry.mentions))

    def _try(self, task: Callable[[int, bool], None], number: int, is_last: bool) -> bool:
        """Says whether the task is done. One that fails may need an object that is not whole."""
        try:
            task(number, is_last)
        except _Misfit as misfit:
            self._objects[number] = misfit
        except Exception as error:
            raise_if_interruption(error)
            if not is_last:
                return False
            if number in self._records.made:
                self._objects[number] = _Misfit(f"{type(error).__name__}: {error}")
            elif node := self._target(number):
                self._report(node, node.path(), error)
        return True

    def _make(self, number: int, is_last: bool) -> None:
        entry = self._entries[number]
        if number in self._objects or type(entry) is not Made:
            return
        if entry.function is None:
            self._objects[number] = ABSENT
        else:
            self._objects[number] = self._decode(Computed(entry.function, entry.arguments))

    def _write(self, number: int, is_last: bool) -> None:
        entry = self._entries[number]
        if isinstance(entry, Patch):
            if node := self._target(number):
                self._patch(node, entry)
        elif entry.fields is not None and (saver := saver_of(value := self._object(number))):
            saver.write(value, dict(self._decode(entry.fields)))
            self._written.append((saver, value))

    def _patch(self, node: GraphNode, patch: Patch) -> None:
        before = node.saver.read(node.value)
        fields, done = dict(before), Patched()
        removals = ((key, ABSENT, was) for key, was in patch.removed)
        for saved_key, saved, was in (*patch.changed, *removals):
            key = None
            try:
                key = self._renumbered(node, self._decode(saved_key))
                if not self._is_wanted(node, key) or self._is_stale_cache(node, key):
                    continue
                value = (
                    self._object(saved.number) if type(saved) is Mention else self._decode(saved)
                )
            except _Misfit as misfit:
                text = f"{node.path_to(key)} did not come back: {misfit}"
                done.misfits.append(Remark(node, text))
                continue
            if value is ABSENT and saved is not ABSENT:  # It is not state.
                continue
            now, _, signature = self._graph.label(before.get(key, ABSENT)).partition("\0")
            was, _, old_signature = was.partition("\0")
            if self._manner.is_rebuilt_by_hand and old_signature and signature != old_signature:
                continue  # The set-up has put this iterator in its place, perhaps in other data.
            if (
                not is_same(key, MEMORY)
                and now not in (was, label(value))
                and self._do_edits_win(node)
            ):
                done.edits.append(Remark(node, f"{node.path_to(key)}: {was} → {now}"))
            elif value is ABSENT:
                fields.pop(key, None)
            else:
                fields[key] = value
        if patch.order is not None and not done.misfits:
            order = tuple(self._renumbered(node, key) for key in self._decode(patch.order))
            fields = self._in_order(fields, order)
        node.saver.write(node.value, fields)
        self._written.append((node.saver, node.value))
        self._done.misfits += done.misfits
        self._done.edits += () if self._graph.is_shifting(node) else done.edits

    def _do_edits_win(self, node: GraphNode) -> bool:
        """The set-up was given a shifting dict with its saved contents, so its changes stand."""
        return self._manner.edits_win or (self._graph.is_shifting(node) and node.parent is not None)

    def _in_order(self, fields: Fields, order: tuple[Any, ...]) -> Fields:
        """Orders the fields, and drops those that a set-up has made by hand under other keys.

        A hook is filed under a number, for example, and must not be there twice.
        """
        ordered = {key: fields[key] for key in order if key in fields}
        stays = self._manner.edits_win
        return ordered | {key: each for key, each in fields.items() if stays or type(key) is str}

    def _object(self, number: int) -> Any:
        if number not in self._records.made:
            return self._original(number).value
        if number not in self._objects:
            raise _NotYet
        if type(found := self._objects[number]) is _Misfit:
            raise found
        return found

    def _decode(self, value: Any) -> Any:
        kind = type(value)
        if kind is tuple:
            is_plain = COMMON_ATOMS.issuperset(map(type, value))
            return value if is_plain else tuple(map(self._decode, value))
        if kind is Mention:
            return None if (found := self._object(value.number)) is ABSENT else found
        if kind is Computed:
            if type(value.function) in (Mention, Computed) and not self._manner.is_trusted:
                raise _Misfit(
                    f"making it would run {wording.program()}'s code, which needs --trust"
                )
            return self._decode(value.function)(*self._decode(value.arguments))
        if kind is OwnData:
            return self._own_data[value.number]
        if kind is SharedData:
            node = self._original(value.base.number)
            base = memory.leaf_of(node)
            if not isinstance(node.saver, DataSaver) or memory.form_of(base) != value.base_form:
                raise _Misfit(f"it was a view of {node.path()}, which has another shape now")
            return memory.view_of(base, value.offset_bytes, value.form)
        return value


def _form(leaf: Any) -> str:
    return f"{str(leaf.dtype).removeprefix('torch.')} of shape {tuple(leaf.shape)}"
