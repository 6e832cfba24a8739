"""This module writes the graph's changes down as `records`.

A node's entry is kept for as long as the node does not change, so a snapshot pickles only what has
changed since the last one.
"""

import enum
import importlib
import operator
import os
import pickle
import types
from collections.abc import Collection, Iterable
from typing import Any, NoReturn

import torch

from tenure.job import wording
from tenure.job.errors import JobError
from tenure.state.tracking import caches, memory
from tenure.state.tracking.graph import Graph, GraphNode
from tenure.state.tracking.records import Computed, Made, Mention, Name, OwnData, Patch, SharedData
from tenure.state.tracking.saver import MEMORY, Fields, NotState, Unrestorable, Unsaveable
from tenure.state.tracking.savers.python import InstanceSaver, native_base
from tenure.state.tracking.savers.tensors import HAS_GRAPH, DataSaver, DTensorSaver
from tenure.state.tracking.values import COMMON_ATOMS

_LEFT_OUT = pickle.dumps(tuple(Made((), None, (), None)))
_number_of = operator.attrgetter("number")
_NEVER_IDS = COMMON_ATOMS - {int}


def kind_of(node: GraphNode) -> str:
    """Returns what an object must have in common with its counterpart in another process."""
    if isinstance(node.saver, InstanceSaver) and not issubclass(node.kind, torch.nn.Module):
        return node.kind.__name__
    return type(node.saver).__name__.removesuffix("Saver")


def refusal(path: str, reason: str, cure: str = "") -> JobError:
    """Returns the error for state that cannot be saved."""
    in_code = wording.pick(job=", or pass it to run.ignore", script="")
    ignoring = f"if the training does not depend on it, add --ignore '{path}'{in_code}"
    advice = f"{cure}. Or, {ignoring}" if cure else ignoring
    return JobError(f"{path} {reason}, so a restart could not bring it back; {advice}")


def unrestorable(path: str, reason: str, cure: str) -> NoReturn:
    """Stands in the records for the function that would make an `Unrestorable` object."""
    raise LookupError(f"it {reason}")


def tuple_of(kind: Any, items: tuple[Any, ...]) -> Any:
    """Makes a tuple or a frozen set of any class, without running that class's Python code."""
    base: Any = native_base(kind)
    return base.__new__(kind, items)


class EntryWriter:
    """Makes the entries of a graph's nodes, and names the originals that those mention.

    What cannot be saved is left out if it is within one of the `vouched` objects.
    """

    def __init__(self, graph: Graph, data: Collection[GraphNode], vouched: Iterable[Any]) -> None:
        self.own_data: dict[GraphNode, Any] = {}
        """The leaf of each node whose entry needs one of its own."""
        self.with_graphs: set[GraphNode] = set()
        """The tensors to which the loop has given an autograd graph."""
        self.left_out: set[str] = set()
        self.obstacles: dict[str, JobError] = {}
        """The error with which each unrestorable object would refuse a restore, by its path."""
        self._graph = graph
        self._data = data
        self._vouched = {id(each): each for each in vouched}
        self._names: dict[int, bytes] = {}
        self._pickled_names: bytes | None = None
        self._bases: memory.Bases | None = None
        self._holder = graph.root
        self._mentioned: set[GraphNode] = set()

    def names(self) -> bytes:
        self._pickled_names = self._pickled_names or pickle.dumps(self._names)
        return self._pickled_names

    def on_memory_moved(self) -> None:
        """Forgets which leaves are views of originals, since one of those has lost its memory."""
        self._bases = None
        for node in self._graph.nodes.values():
            if isinstance(node.saver, DataSaver):
                node.entry = None

    def record(self, wanted: Iterable[GraphNode]) -> set[GraphNode]:
        """Brings the entries up to date, and returns the nodes that a restore needs.

        Those are the changed originals, the `wanted` nodes, and all that these mention.
        """
        graph, needed = self._graph, set[GraphNode]()
        frontier = graph.touched.union(wanted)
        while frontier:
            needed |= frontier
            renewals = graph.renewals
            stale = [node for node in frontier if node.entry is None and _has_entry(node)]
            for node in sorted(stale, key=_number_of):
                self._write_entry(node)
            mentioned = set().union(*filter(None, map(operator.attrgetter("refers_to"), frontier)))
            frontier = mentioned - needed
            if graph.renewals > renewals:  # That changes the originals that held them.
                frontier |= {node for node in graph.touched | needed if _lacks_entry(node)}
                frontier |= graph.touched - needed
        return needed

    def rewrite(self, nodes: Iterable[GraphNode]) -> list[GraphNode]:
        """Writes the entries that these nodes lack, and those of what they newly mention."""
        waiting, written = list(nodes), []
        for node in waiting:
            if _lacks_entry(node):
                self._write_entry(node)
                written.append(node)
                waiting += sorted(filter(_lacks_entry, node.refers_to), key=_number_of)
        return written

    def introduce(self, node: GraphNode) -> None:
        """Makes sure that another process will know which object a node's number stands for."""
        if not node.is_named:
            self._graph.renew(node)
        elif node.number not in self._names and not node.is_new:
            self._name(node)

    def _name(self, node: GraphNode) -> None:
        """Puts an original and its ancestors into the table of names."""
        waiting = [node]
        outer = self._holder, self._mentioned
        while waiting:
            node = waiting.pop()
            if node.parent and node.route and node.number not in self._names:
                self._holder, self._mentioned = node.parent, set()
                route = self._encode(node.route)
                name = Name(node.parent.number, route, kind_of(node), node.hook_numbers)
                self._names[node.number] = pickle.dumps(tuple(name))
                self._pickled_names = None
                waiting.append(node.parent)
        self._holder, self._mentioned = outer

    def _write_entry(self, node: GraphNode) -> None:
        self._holder, self._mentioned = node, set()
        self.own_data.pop(node, None)
        if node.fields.get(HAS_GRAPH) is True and (node.is_new or HAS_GRAPH in (node.was or ())):
            self.with_graphs.add(node)
        try:
            entry = self._made(node) if node.is_new else self._patch(node)
            node.entry = pickle.dumps(tuple(entry))
        except NotState:
            node.entry, self._mentioned = _LEFT_OUT, set()
        except (
            Unsaveable,
            pickle.PicklingError,
            TypeError,
            AttributeError,
            RecursionError,
        ) as error:
            node.entry, self._mentioned = self._entry_instead(node, error), set()
        node.refers_to = self._mentioned

    def _entry_instead(self, node: GraphNode, error: Exception) -> bytes:
        """Returns the entry of a node that cannot be saved, or raises `JobError`."""
        path = node.path()
        if any(id(each.value) in self._vouched for each in node.lineage()):
            self.left_out.add(path)
            return _LEFT_OUT
        if isinstance(error, Unrestorable):
            arguments = path, error.reason, error.cure
            self.obstacles[path] = refusal(*arguments)
            return pickle.dumps(tuple(Made((), unrestorable, arguments, None)))
        if isinstance(error, Unsaveable):
            raise refusal(path, error.reason, error.cure) from None
        raise refusal(path, f"holds what cannot be saved ({error})") from None

    def _made(self, node: GraphNode) -> Made:
        function, arguments = node.saver.recipe(node.value)
        function, arguments = self._encode(function), self._encode(arguments)
        fields = None
        if isinstance(node.saver, DataSaver):
            arguments += (self._data_of(node),)
        elif isinstance(node.saver, DTensorSaver):
            self.own_data[node] = node.value
        if node.saver.is_writable:
            keys = (key for key in node.fields if key is not MEMORY)
            fields = tuple((self._encode(key), self._field(node.fields, key)) for key in keys)
        return Made(self._numbers(), function, arguments, fields)

    def _patch(self, node: GraphNode) -> Patch:
        self.introduce(node)
        fields, was = node.fields, node.was or {}
        changed = tuple(
            (
                self._encode(key),
                self._data_of(node) if key is MEMORY else self._field(fields, key),
                was[key],
            )
            for key in fields
            if key in was
        )
        removed = tuple((self._encode(key), was[key]) for key in was if key not in fields)
        has_names_only = {str}.issuperset(map(type, fields))
        is_in_order = has_names_only and not node.is_reordered and not node.hook_numbers
        order = None if is_in_order else self._encode(tuple(fields))
        return Patch(self._numbers(), changed, removed, order, caches.basis_of(node, self._graph))

    def _numbers(self) -> tuple[int, ...]:
        return tuple(sorted(node.number for node in self._mentioned))

    def _data_of(self, node: GraphNode) -> OwnData | SharedData:
        leaf = memory.leaf_of(node)
        self._bases = self._bases or memory.Bases(self._data)
        if found := self._bases.find(leaf):
            base, offset_bytes = found
            base_form = memory.form_of(memory.leaf_of(base))
            return SharedData(self._mention(base), base_form, offset_bytes, memory.form_of(leaf))
        self.own_data[node] = leaf
        return OwnData(node.number)

    def _field(self, fields: Fields, key: Any) -> Any:
        value = fields[key]
        # Code that compares its process's ID with a stored one would take a restart for a fork.
        if type(value) is int and type(key) is str and "pid" in key and value == os.getpid():
            return Computed(os.getpid, ())
        return self._encode(value)

    def _encode(self, value: Any) -> Any:
        kind, nodes = type(value), self._graph.nodes
        if kind in _NEVER_IDS:
            return value
        if kind is int:  # It may be an object's `id`, as the key of a dict.
            return Computed(id, (self._mention(nodes[value]),)) if value in nodes else value
        if kind is tuple:
            is_plain = COMMON_ATOMS.issuperset(map(type, value)) and nodes.keys().isdisjoint(value)
            return value if is_plain else tuple(map(self._encode, value))
        if issubclass(kind, enum.Enum):
            return Computed(self._encode(kind), (self._encode(value.value),))
        if issubclass(kind, tuple | frozenset):
            return Computed(tuple_of, (self._encode(kind), self._encode(tuple(value))))
        if node := self._graph.node_of(value, self._holder):
            return self._mention(node)
        if issubclass(kind, types.ModuleType):
            return Computed(importlib.import_module, (value.__name__,))
        return value

    def _mention(self, node: GraphNode) -> Mention:
        self.introduce(node)
        self._mentioned.add(node)
        return Mention(node.number)


def _has_entry(node: GraphNode) -> bool:
    return node.is_new or node.was is not None


def _lacks_entry(node: GraphNode) -> bool:
    return node.entry is None and _has_entry(node)
