"""This module has `Tracker`, which captures how some objects have changed, and restores that."""

import contextlib
import gc
import itertools
import operator
import pickle
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Set
from typing import Any

import torch

from tenure.job.errors import JobError
from tenure.job.interruptions import raise_if_interruption
from tenure.state import devices, fresh_pages, frozen
from tenure.state.pieces import local
from tenure.state.tracking import memory
from tenure.state.tracking.graph import Graph, GraphNode, reachable
from tenure.state.tracking.modules import LoadedByPath
from tenure.state.tracking.patching import Manner, Patched, Patcher
from tenure.state.tracking.recording import EntryWriter
from tenure.state.tracking.records import Changes, Records
from tenure.state.tracking.saver import MEMORY, Fields, Saver
from tenure.state.tracking.savers.choice import saver_of
from tenure.state.tracking.savers.generators import has_cleanup
from tenure.state.tracking.savers.python import DictSaver, SequenceSaver
from tenure.state.tracking.savers.tensors import (
    HAS_GRAPH,
    DataSaver,
    DTensorSaver,
    TensorSaver,
    graph_refusal,
)
from tenure.state.tracking.values import ABSENT, COMMON_ATOMS
from tenure.state.tracking.watch import Watch, are_same

_LARGEST_REMEMBERED_BYTES = 1 << 26
_MOST_GARBAGE = _MOST_ITEMS_OF_GARBAGE = 32
_PLAIN_SAVERS = DictSaver, SequenceSaver
_number_of = operator.attrgetter("number")
_value_of = operator.attrgetter("value")


def _plainly() -> contextlib.AbstractContextManager[Any]:
    """Keeps tensor subclasses and torch's function modes out of what the tracker does."""
    return torch._C.DisableTorchFunction()


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """The tracker makes many objects and no cycles, so Python's collector would only slow it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Tracker:
    """Tracks all that some roots lead to, from the moment at which it is made.

    Make it where the set-up ends. `capture` then returns what has changed since. In another
    process, a tracker that was made at the same place can `restore` that.

    Args:
        roots: Objects by name. What an earlier one leads to is named after it.
        ignored: Objects that are not state, and are not looked into.
        ignored_paths: The paths of more of those.
        copied: Tensors whose data is saved without first checking whether it has changed.
        shifting: Containers whose contents the next set-up will find changed.
        vouched: Objects that have another way to save what the tracker cannot save in them.
        holds_new: Whether to hold every new object until the next capture. That may cost memory,
            but two captures with no change between them are then equal.
        choose: Returns the saver of each object that is there from the start.
        own_gpu: The index of the GPU from which the others are numbered (see `devices`).
    """

    def __init__(
        self,
        roots: dict[str, Any],
        ignored: Iterable[Any] = (),
        ignored_paths: Collection[str] = (),
        *,
        copied: Iterable[Any] = (),
        shifting: Iterable[Any] = (),
        vouched: Iterable[Any] = (),
        holds_new: bool = False,
        choose: Callable[[Any], Saver | None] = saver_of,
        own_gpu: int = 0,
    ) -> None:
        self._own_gpu = own_gpu
        self._holds_new = holds_new
        with _plainly(), _without_collecting():
            graph = self._graph = Graph(roots, ignored, ignored_paths, shifting, choose)
            nodes = list(graph.nodes.values())
            self._watch = Watch(nodes)
            self._data = [node for node in nodes if isinstance(node.saver, DataSaver)]
            """The originals that have data, other than DTensors."""
            self._tensors: dict[GraphNode, Any] = {}
            """The tensors that can have a gradient."""
            self._recorder = EntryWriter(graph, self._data, vouched)
            self._copied: dict[GraphNode, Any] = {}
            """The leaf of each original whose data is saved, and lies where the set-up put it."""
            self._reported: dict[GraphNode, None] = {}
            """The originals whose first checksum is recorded."""
            self._unintroduced: list[GraphNode] = []
            self._began_as: dict[GraphNode, str] = {}
            self._unchanged: list[GraphNode] = []
            self._note_data(nodes, set(map(id, copied)))
        self.versions = _versions_of({node.kind for node in nodes})
        """The version of each library that the set-up's objects come from."""
        self._loaded_by_path = LoadedByPath()
        self._changed_ids: set[int] = set()
        """The objects that have changed between the last capture and the one before it."""
        self._changing_ids: set[int] = set()
        self.turnover: set[type] = set()
        """The classes of the objects that came or went before the last capture."""
        self._made: dict[int, bytes] | None = None
        """The last capture's entries of new objects, unless any may be stale without a change."""
        self._garbage = self._renewals = 0
        self._unrecorded: dict[GraphNode, None] = {}
        self._stale: set[GraphNode] = set()
        """The nodes that held an object which the tracker has let go of."""
        self._new: set[GraphNode] = set()
        self._graphs: list[tuple[Any, str]] = []
        """The tensors that had an autograd graph of the loop's at the last capture, with paths."""
        self._seen_ids: set[int] = set()
        self._replaced: list[Any] = []
        """The set-up's generators that a restore has replaced. Freeing one would run its `finally`
        blocks, and so close what its successor goes on with."""
        self._restless: set[tuple[int, str]] = set()
        """The fields, by node number and key, that have been given one new object after another."""
        self._frozen: Changes | Exception | None = None

    @property
    def unmatched_paths(self) -> set[str]:
        """Those of the ignored paths at which nothing has been found so far."""
        return self._graph.unmatched_paths

    @property
    def left_out(self) -> list[str]:
        """The paths of what could not be saved within the `vouched` objects."""
        return sorted(self._recorder.left_out)

    @property
    def obstacles(self) -> Collection[JobError]:
        """The errors with which a restore of some of the captures so far would be refused."""
        return self._recorder.obstacles.values()

    def add_root(self, name: str, value: Any, unignored: Iterable[Any] = ()) -> None:
        """Tracks one more root from this moment on. A tracker that restores must add it first.

        The `unignored` objects are looked into from here on. The root must lead to them.
        """
        with _plainly():
            self._graph.unseal(unignored)
            nodes = self._graph.add_root(name, value)
            self._watch.gather(nodes)
            self._data += (node for node in nodes if isinstance(node.saver, DataSaver))
            self._made = None
            self._recorder.on_memory_moved()
            self._note_data(nodes, copied=set())

    def path_of(self, value: Any) -> str:
        return self._graph.nodes[id(value)].path()

    def ignore(self, value: Any) -> None:
        """Ignores an object that has been made since the last capture."""
        if self.holds([value]) and not self.is_ignored(value):
            raise JobError(
                f"{self.path_of(value)} is tracked already; call run.ignore before the loop, or in "
                "the step that makes it"
            )
        self._graph.seal(value)

    def is_ignored(self, value: Any) -> bool:
        return self._graph.is_sealed(value)

    def holds(self, values: Iterable[Any]) -> bool:
        """Says whether the tracker holds all these objects until its next capture."""
        graph = self._graph
        return all(each in graph.nodes or each in graph.dormant for each in map(id, values))

    def is_original(self, value: Any) -> bool:
        """Says whether the set-up has made an object, so that saving it costs only its name."""
        node = self._graph.nodes.get(id(value))
        return node is not None and node.is_named and not node.is_new

    def has_left(self, ids: Set[int]) -> bool:
        """Says whether the objects with these `id`s were the same in the last two captures."""
        return ids.isdisjoint(self._changed_ids)

    def instances(self, kind: Any, refresh: bool = False) -> list[Any]:
        """Returns the tracked objects of a class. `refresh` first looks for new ones."""
        changed: Collection[GraphNode] = ()
        if refresh and not self._frozen:
            with _plainly():
                changed = self._refresh()
        values = list(map(_value_of, self._graph.nodes.values()))
        kinds = {each for each in set(map(type, values)) if issubclass(each, kind)}
        found = [value for value in values if type(value) in kinds]
        if changed:
            self._release(changed)
        return found

    def changed_values(self) -> Iterator[tuple[str, Any]]:
        """Yields the path and the present value of all that the captures have seen change."""
        for node in sorted(self._graph.touched, key=_number_of):
            fields = node.saver.read(node.value)
            keys = (key for key in node.was or () if key in fields and key != MEMORY)
            yield from ((node.path_to(key), fields[key]) for key in keys if type(key) is str)
        yield from ((node.path(), node.value) for node in self._copied)

    def capture(self, with_gradients: bool = True) -> Changes:
        """Returns what has changed since the set-up. Raises `JobError` if that cannot be saved."""
        if isinstance(self._frozen, Exception):
            raise self._frozen
        if self._frozen:
            return self._frozen
        with _plainly(), _without_collecting():
            changed = self._refresh()
            try:
                self._find_changed_data()
                changes = self._record(with_gradients)
            finally:
                self._release(changed)
        self._changed_ids, self._changing_ids = self._changing_ids, set()
        return changes

    def freeze(self) -> None:
        """Has all later captures return the objects as they are now, but with their later data."""
        try:
            self._frozen = self.capture()
        except Exception as error:
            raise_if_interruption(error)
            # It matters only if there is a later capture.
            self._frozen = error

    def guard_graphs(self) -> None:
        """Makes a backward pass fail if it reaches a graph that was there at the last capture.

        Many loops hold such a tensor harmlessly, as in `total += loss`. Only a later backward pass
        shows that the graph itself is state, which no snapshot can hold.
        """
        for tensor, path in self._graphs:
            if (function := tensor.grad_fn) is not None and "tenure" not in function.metadata:
                function.metadata["tenure"] = function.register_prehook(_refusing(path))
        self._graphs = []

    def restore(self, changes: Changes, manner: Manner | None = None) -> Patched:
        """Patches the objects, which must be as they were when the tracker was made."""
        nodes = self._graph.nodes.values()
        closing = {node: node.value for node in nodes if node.kind is types.GeneratorType}
        closing = {node: each for node, each in closing.items() if has_cleanup(each)}
        with _plainly(), _without_collecting(), torch.no_grad():
            patched = Patcher(self._graph, changes, manner or Manner(), self._began_as).run()
            self._seen_ids = patched.made_ids  # Most of what a restore has made will last.
            if closing:
                self._release(self._refresh())
        self._replaced = [each for node, each in closing.items() if node.value is ABSENT]
        return patched

    def remember(self) -> Callable[[], None]:
        """Returns a function that makes the objects again as they were when the tracker was made.

        Nothing may be captured in between. The function raises `JobError` if something has changed
        that cannot be taken back, such as a generator that has gone on.
        """
        with _plainly():
            aliases = {n: n.value.detach() for n in self._data if isinstance(n.saver, TensorSaver)}
            gradients = [(node.value, node.value.grad) for node in self._tensors]
            leaves = {node: local(leaf) for node, leaf in self._copied.items()}
            for node in self._unchanged:
                if node.value.nbytes <= _LARGEST_REMEMBERED_BYTES:
                    leaves[node] = memory.leaf_of(node)
            held = [
                each for _, each in gradients if type(each) is torch.Tensor and not each.is_sparse
            ]
            live = [aliases.get(node, leaf) for node, leaf in leaves.items()] + held
            copies = memory.passing_copies(live)

        def undo() -> None:
            with _plainly(), torch.no_grad():
                self._put_fields_back(aliases)
                fresh_pages.unmap_files_under(live)  # The restore that follows then need not.
                for leaf, copy in zip(live, copies, strict=True):
                    memory.fill(leaf, copy)
                for tensor, gradient in gradients:
                    tensor.grad = gradient
                for node in self._unchanged:
                    if node not in leaves and self._has_other_data(node):
                        raise JobError(f"a step changes {node.path()}, which is too large to copy")

        return undo

    def _put_fields_back(self, aliases: dict[GraphNode, torch.Tensor]) -> None:
        for node in self._changes():
            if not node.saver.is_writable:
                raise JobError(f"a step changes {node.path()}, which cannot be taken back")
            memory_field = {MEMORY: aliases[node]} if node in aliases else {}
            if node in aliases and not node.value.is_leaf and not node.fields[HAS_GRAPH]:
                node.value.detach_()
            node.saver.write(node.value, node.fields | memory_field)
            if not are_same(node.fields, node.saver.read(node.value)):
                raise JobError(f"a step changes {node.path()}, which cannot be taken back")

    def _note_data(self, nodes: list[GraphNode], copied: set[int]) -> None:
        """Decides which originals are always copied, and takes the checksums of the others."""
        self._note_tensors(nodes)
        checked = []
        for node in nodes:
            value = node.value
            if isinstance(node.saver, DTensorSaver):
                self._copy(node)
            elif not isinstance(node.saver, DataSaver):
                continue
            elif id(value) in copied:
                self._copy(node)
            elif torch.is_tensor(value) or value.flags.writeable:
                checked.append(node)
        self._began_as.update(_checksums_of(checked))
        for node in checked:
            is_large = node.value.nbytes >= memory.LARGE_BYTES
            if getattr(node.value, "is_cuda", False) and not is_large:
                self._copy(node)
                continue
            self._unchanged.append(node)
            if node.is_named and is_large:
                self._reported[node] = None
                self._unintroduced.append(node)

    def _copy(self, node: GraphNode) -> None:
        """Has an original's data saved from now on."""
        self._copied[node] = memory.leaf_of(node)
        self._unintroduced.append(node)
        if node in self._began_as:
            self._reported[node] = None

    def _changes(self) -> dict[GraphNode, Fields]:
        graph, stale = self._graph, {node for node in self._stale if node.value is not ABSENT}
        graph.wake_filled_tables()
        self._watch.add(node for node in graph.woken if node.value is not ABSENT)
        graph.woken, self._stale = [], set()
        return self._watch.changes(stale)

    def _refresh(self) -> Collection[GraphNode]:
        """Brings the graph up to date, and returns the nodes that had changed."""
        graph = self._graph
        changed = self._changes()
        self._unrecorded |= dict.fromkeys(changed)
        self._changing_ids.update(id(node.value) for node in changed)
        has_moved = False
        for node, fields in changed.items():
            was_in_place = isinstance(node.saver, DataSaver) and not memory.has_own_memory(node)
            graph.update(node, fields)
            if was_in_place and memory.has_own_memory(node):
                has_moved = True
                self._copied.pop(node, None)
            if fields.get(HAS_GRAPH) is True:
                self._tensors.pop(node, None)
        dropped, graph.dropped = graph.dropped, []
        self._garbage += len(dropped)
        is_slight = self._garbage <= _MOST_GARBAGE and all(map(_is_small_container, dropped))
        if dropped and (self._holds_new or not is_slight):
            self._made = None
        if not all(node.is_new for node in dropped):
            lost = set(graph.nodes.values()) - reachable(graph.root)
            has_moved |= any(isinstance(node.saver, DataSaver) and not node.is_new for node in lost)
            self._forget(lost)
        if has_moved:
            self._made = None
            self._recorder.on_memory_moved()
        return changed

    def _has_other_data(self, node: GraphNode) -> bool:
        return frozen.checksum(memory.leaf_of(node)) != self._began_as[node]

    def _find_changed_data(self) -> None:
        """Moves the originals whose data has changed to those that are copied, for good."""
        present = (node for node in self._unchanged if node.value is not ABSENT)
        found = _checksums_of([node for node in present if not memory.has_own_memory(node)])
        self._unchanged = []
        for node, checksum in found:
            if checksum == self._began_as[node]:
                self._unchanged.append(node)
            else:
                self._copy(node)

    def _record(self, with_gradients: bool) -> Changes:
        graph, recorder = self._graph, self._recorder
        graph.fresh = [node for node in graph.fresh if node.value is not ABSENT]
        self._note_tensors(graph.fresh)
        plain_gradients, other_gradients = self._gradients() if with_gradients else ({}, {})
        self._unintroduced = [node for node in self._unintroduced if node.value is not ABSENT]
        for node in itertools.chain(self._unintroduced, plain_gradients, other_gradients):
            recorder.introduce(node)
            if node.is_new:  # It has no name, so it has been renewed.
                self._copied.pop(node, None)
        self._unintroduced = []
        made = self._update_entries(other_gradients.values())
        new = self._new
        self._graphs = [(node.value, node.path()) for node in recorder.with_graphs]

        gradients = {n: each for n, each in plain_gradients.items() if _is_restored(n, new)}
        leaves = [*self._copied.values(), *recorder.own_data.values(), *gradients.values()]
        records = Records(
            names=recorder.names(),
            patches=_entries_of(graph.touched),
            made=made,
            owners=[
                *map(_number_of, itertools.chain(self._copied, recorder.own_data)),
                *(~node.number for node in gradients),
            ],
            devices=devices.exact_numbers_of(leaves, self._own_gpu),
            gradients={
                node.number: gradient.number
                for node, gradient in other_gradients.items()
                if _is_restored(node, new)
            },
            began_as={
                node.number: self._began_as[node]
                for node in self._reported
                if not memory.has_own_memory(node)
            },
            versions=self.versions,
            modules=self._loaded_by_path.files(),
        )
        return Changes(pickle.dumps(tuple(records)), leaves, len(self._copied))

    def _update_entries(self, wanted: Collection[GraphNode]) -> dict[int, bytes]:
        """Writes the entries that are out of date, and returns those of the new objects.

        Finding out which new objects are still needed takes a walk over all of them. That is put
        off while the loop has dropped only a few containers of plain values.
        """
        graph, recorder = self._graph, self._recorder
        made, changed, self._made, self._unrecorded = self._made, self._unrecorded, None, {}
        self.turnover, graph.turnover = graph.turnover, set()
        if made is not None and not wanted and graph.renewals == self._renewals:
            needed = (node for node in changed if not node.is_new or node.number in made)
            written = [node for node in recorder.rewrite(needed) if node.is_new]
            made |= _entries_of(written)
            self._new.update(written)
        if made is None or wanted or graph.renewals != self._renewals:
            new = set(filter(operator.attrgetter("is_new"), recorder.record(wanted)))
            self._forget(self._new.difference(new, graph.fresh))
            self._new, made, self._garbage = new, _entries_of(new), 0
        self._made, self._renewals = None if wanted else made, graph.renewals
        return made

    def _note_tensors(self, nodes: Iterable[GraphNode]) -> None:
        kinds = TensorSaver, DTensorSaver
        found = (node for node in nodes if isinstance(node.saver, kinds))
        self._tensors |= {node: node.value for node in found if node.value.is_leaf}

    def _gradients(self) -> tuple[dict[GraphNode, torch.Tensor], dict[GraphNode, GraphNode]]:
        """Returns the gradients that need only be copied, and those that are objects of their own.

        Most loops make all gradients anew in each step, so the plain ones get no nodes.
        """
        plain, others = {}, {}
        gradients = list(map(operator.attrgetter("grad"), self._tensors.values()))
        is_there = map(operator.is_not, gradients, itertools.repeat(None))
        for node, gradient in itertools.compress(
            zip(self._tensors, gradients, strict=True), is_there
        ):
            is_plain = type(gradient) is torch.Tensor and gradient.layout is torch.strided
            if is_plain and id(gradient) not in self._graph.nodes:
                plain[node] = gradient
            elif found := self._graph.node_of(gradient, node):
                self._recorder.introduce(found)
                others[node] = found
        return plain, others

    def _release(self, changed: Iterable[GraphNode]) -> None:
        """Lets go of the new objects that are likely to be gone by the next capture.

        Holding them would keep their memory from being freed. That matters little for plain
        containers of plain values. Any other object is kept only if one at the same address was
        there the last time too, and its place has not proved that wrong before.
        """
        fresh = [node for node in self._graph.fresh if node.value is not ABSENT]
        self._graph.fresh = []
        costly: set[GraphNode | None] = set()
        for node in reversed(fresh):
            if node in costly or not isinstance(node.saver, _PLAIN_SAVERS):
                costly.update((node, node.parent))
        dropped: set[GraphNode] = set()
        for node in () if self._holds_new else fresh:
            is_lasting = id(node.value) in self._seen_ids and _place_of(node) not in self._restless
            if (node in costly and not is_lasting) or node.parent in dropped:
                dropped.add(node)
        if fresh or changed:
            self._seen_ids = {id(node.value) for node in dropped}
        kept = [node for node in fresh if node not in dropped]
        self._watch.add(kept)
        self._new.update(kept)
        holders = {*changed, *kept, *(node.parent for node in dropped if node.parent)} - dropped
        self._forget(dropped, are_gone=False)
        for node in holders if dropped else ():
            if not (dropped.isdisjoint(node.children) and dropped.isdisjoint(node.refers_to)):
                self._empty(node)

    def _empty(self, node: GraphNode) -> None:
        """Makes a node let go of its changed fields, and has it read again for the next capture."""
        was = node.was or ()
        node.fields = {
            key: None if key in was and type(value) not in COMMON_ATOMS else value
            for key, value in ({} if node.is_new else node.fields).items()
        }
        node.entry = None
        self._stale.add(node)
        self._watch.remove({node})

    def _forget(self, nodes: set[GraphNode], are_gone: bool = True) -> None:
        self._made = None if nodes else self._made
        self._watch.remove(nodes)
        self._new -= nodes
        self._recorder.with_graphs -= nodes
        for node in nodes:
            if are_gone and node.is_new and node.parent not in nodes and (place := _place_of(node)):
                self._restless.add(place)
            for table in (self._tensors, self._copied, self._reported, self._recorder.own_data):
                table.pop(node, None)
            self._graph.forget(node)


def _place_of(node: GraphNode) -> tuple[int, str] | None:
    """Returns the variable or attribute in which a new object was found, if it was in one."""
    if node.parent and node.route and len(node.route) == 1 and type(node.route[0]) is str:
        return node.parent.number, node.route[0]
    return None


def _is_restored(node: GraphNode, new: set[GraphNode]) -> bool:
    return node in new or not node.is_new


def _is_small_container(node: GraphNode) -> bool:
    is_plain = isinstance(node.saver, _PLAIN_SAVERS) and node.value is not ABSENT
    return is_plain and not node.children and len(node.value) <= _MOST_ITEMS_OF_GARBAGE


def _entries_of(nodes: Iterable[GraphNode]) -> dict[int, bytes]:
    return dict(sorted(map(operator.attrgetter("number", "entry"), nodes)))


def _checksums_of(nodes: list[GraphNode]) -> Iterator[tuple[GraphNode, str]]:
    return zip(nodes, frozen.checksums(list(map(memory.leaf_of, nodes))), strict=True)


def _refusing(path: str) -> Callable[[Any], None]:
    def refuse(gradients: Any) -> None:
        raise graph_refusal(path)

    return refuse


def _versions_of(kinds: Iterable[type]) -> dict[str, str]:
    packages = sorted({str(kind.__module__).partition(".")[0] for kind in kinds})
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in packages}
    return {name: str(version) for name, version in found.items() if version}
