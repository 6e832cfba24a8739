"""This module has `Kept`, which saves one rank's state, and restores it in the next process.

A consumer's process may die at any time. Its successor runs the job's code from the top, which
constructs new objects, and these must then get the old ones' state. That takes these calls:

1. `open` reads `run.state` from the last snapshot, since the job's set-up may use it.
2. `add` takes each object that the set-up gives to `run.keep`, if it gives any.
3. `watch` starts to track all that the loop can reach, where the set-up ends.
4. `restore` loads the rest of the snapshot into those objects (see `restoring`).
5. `capture` then collects their state for each new snapshot (see `schema`).
"""

import contextlib
import operator
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any, cast

import torch
import xxhash
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from tenure.actors.template.code import importer
from tenure.job.errors import JobError
from tenure.job.notice import Notice
from tenure.state import devices, ended_loops, finite, hyperparameters, portable, roots, zero
from tenure.state.buffers import SnapshotMemory
from tenure.state.naming import NAMED_KINDS, Namer
from tenure.state.objects import (
    add_fsdp_hooks,
    check_keepable,
    is_fsdp,
    is_sharded,
    parameters_of,
    refuse_unknown_sharding,
    unwrap,
)
from tenure.state.proof import ReadBackCheck
from tenure.state.references import Addresses, containers_in, holds
from tenure.state.restoration import Restoration
from tenure.state.restoring import Destination, Restore
from tenure.state.revisions import DataWatch
from tenure.state.schema import (
    Digests,
    EndedLoop,
    Entries,
    Exact,
    KeyPaths,
    StateOrigin,
)
from tenure.state.scope import Scope
from tenure.state.shards import Alone, Shards
from tenure.state.snapshot import Pickled, Prepickled, SnapshotState
from tenure.state.tracking import loader_workers
from tenure.state.tracking.refusals import ThreadCheck
from tenure.state.tracking.savers.streams import count_streams
from tenure.state.tracking.tracker import Tracker

_SET_UP_ALIKE = ". Check that the code before the loop makes the same objects and values each time"


class Kept:
    """One rank's state: `run.state`, the named objects, and all else that the loop can reach.

    `generation` identifies the job's code, so that a restore can tell whether the snapshot is from
    the same code or must allow for edits. With `leaves_out_frozen`, checkpoints omit the frozen
    weights that are still as the code constructs them.
    """

    def __init__(
        self,
        generation: str,
        device: torch.device,
        saved: Shards | SnapshotMemory | None,
        warn: Callable[[str], None] = lambda text: None,
        leaves_out_frozen: bool = False,
        ignored_paths: Collection[str] = (),
        data: DataWatch | None = None,
    ) -> None:
        loader_workers.install(warn)
        count_streams()
        self.objects: dict[str, Any] = {}
        """The objects that are in the portable layer, by name."""
        self.chosen: set[str] = set()
        """The names that the job has chosen. The others are those of variables."""
        self.per_rank: set[str] = set()
        """The names of which each rank has its own. Under another rank count they start afresh."""
        self.may_differ: set[str] = set()
        """The names that may differ by rank too, but get rank 0's under another rank count."""
        self.incomparable: set[str] = set()
        """The names in which two correct runs may differ, which `tenure check` leaves out."""
        self.ignored: list[Any] = []
        """The objects that are not state."""
        self.scope: Scope | None = None
        """It says whose variables are state."""
        self.is_rebuilt_by_hand = False
        """The set-up has asked how far the run has come, so it may differ without any edit."""
        self.addresses = Addresses()
        self.proof = ReadBackCheck()
        self.warn = warn
        self.run_state: dict[str, Any] = {}
        self.spare: list[torch.Tensor] = []
        """Tensors that a rehearsal has left, whose memory a restore can use."""
        self.tracker: Tracker | None = None
        self._data = data
        self._generation = generation
        self._device = device
        self.own_gpu = device.index or 0
        """The index from which the GPUs of saved tensors are numbered (see `devices`)."""
        self._leaves_out_frozen = leaves_out_frozen
        self._ignored_paths = ignored_paths
        self._namer = Namer()
        self._state_dicts = portable.StateDicts()
        self._roots = roots.Roots(self.objects, None)
        self._source = ""
        self._constructed: dict[str, tuple[int, KeyPaths]] = {}
        """The `id` and the first settings of each named optimizer and scheduler."""
        self._watched: finite.Watched = {}
        self._frozen: Digests = {}
        self._carried: dict[str, Any] = {}
        self._fsdp: list[Any] = []
        self._leaves: Prepickled | None = None
        self._restored_mapping: object = None
        """It is dropped at the next snapshot, so that a recovery does not wait for that."""
        self._are_names_stale = False
        self._has_loop_ended = False
        self.open(saved)

    def open(self, saved: Shards | SnapshotMemory | None) -> None:
        """Takes the snapshot that `restore` is to load, and reads `run.state` from it.

        A standby learns of its snapshot only after its set-up, and calls this a second time.
        """
        if not isinstance(saved, Shards):
            saved = Shards({0: saved} if saved else {}, 0, Alone())
        self._shards = saved
        self._saved = saved.base()
        reader = self._reader = saved.reader(self._saved, self._device) if self._saved else None
        loaded = reader["run_state"] if reader else {}
        if (self.objects or self.tracker) and type(loaded) is type(self.run_state) is dict:
            # A standby's code has run already and may hold this dict, so it is refilled.
            self.run_state.clear()
            self.run_state.update(loaded)
        else:
            self.run_state = loaded
        self._loaded_lists = containers_in(loaded)
        origin: StateOrigin = reader["origin"] if reader else {}
        is_usable = not (origin.get("is_untrusted") or origin.get("is_portable_only"))
        if self._data:  # A revision is a pickle of the exact layer's kind.
            self._data.open(reader["data"] if reader and is_usable else None)
        is_trusted = not origin.get("is_untrusted")
        has_course = reader is not None and is_trusted and "course" in reader
        self.course = ended_loops.course_in(reader) if reader and has_course else None
        """Where the script stood at the snapshot, if this is a script's."""
        is_ours = self.course is None or self.course["ranks"] == saved.peers.ranks
        self.is_exact = is_usable and is_ours
        """Whether the exact layer may be used. A script's fits only the same number of ranks."""
        self.is_same_code = origin.get("generation") == self._generation
        self._as_saved = self._fingerprint(origin.get("names", ())) if self.is_same_code else None
        for name in sorted(self.chosen):
            self.add(name, self.objects[name], name in self.per_rank)

    def add(self, name: str, value: Any, per_rank: bool = False) -> None:
        """Gives an object a name. Saved references to it become usable at once."""
        if value is None:
            return
        value = unwrap(value)
        check_keepable(name, value)
        self.objects[name] = value
        self.chosen.add(name)
        if per_rank:
            self.per_rank.add(name)
        else:
            self.per_rank.discard(name)
        # The next process may take the object from `run.state` and only then keep it. A reference
        # would have nothing to refer to at that point, so such an object is saved by value.
        is_in_run_state = holds(self.run_state, value, self.objects.values())
        if is_in_run_state and self.proof.can_hold(SnapshotState({"value": value})):
            self._carried[name] = value
        if (reader := self._reader) and (reader.references or reader["carried"]):
            stand_ins = [*reader.references, *((v, (k,)) for k, v in reader["carried"].items())]
            Addresses({name: value}).link(stand_ins, [self.run_state])

    def ignore(self, value: Any) -> None:
        """Says that an object is not state."""
        if self.tracker:
            self.tracker.ignore(value)
        else:
            self.ignored.append(value)

    def watch(self) -> None:
        """Notes everything as the job's set-up has left it. It is called as the loop is entered."""
        devices.wait_for_all()  # Work on another stream would land in what is being restored.
        self.name_objects()
        self._settle_fsdp()
        for name, value in self.objects.items():
            if (constructed := hyperparameters.as_constructed(value)) is not None:
                self._constructed[name] = id(value), constructed
        self.addresses = Addresses(
            {name: self.objects[name] for name in self.objects if name in self.chosen}
        )
        self._roots = roots.Roots(self.objects, self.scope, self.is_rebuilt_by_hand)
        self._roots.read(self.run_state)
        self._source = _source_checksum()
        out_of_reach = self._data.out_of_reach if self._data else []
        self._roots.tree.update(self._data.roots() if self._data else {})
        self.tracker = Tracker(
            self._roots.tree,
            [*self.ignored, *self._roots.cells, *out_of_reach],
            self._ignored_paths,
            copied=portable.tensors_of(self.objects),
            shifting=[self.run_state, *self._loaded_lists],
            vouched=filter(self._vouches_for_itself, self.objects.values()),
            own_gpu=self.own_gpu,
        )
        self._roots.headers.refuse_others(self.tracker)
        self._loaded_lists = []
        if self._data:
            self._data.on_dataset = self._add_root
        self._check_sharding(self.tracker)

    def restore(self) -> Restoration:
        """Loads the opened snapshot into the objects."""
        if self.tracker is None:
            self.watch()
        if self._data:
            self._data.prepare_restore()
        reader, saved, shards = self._reader, self._saved, self._shards
        self._reader = self._saved = None
        self._shards = Shards({}, 0, Alone())
        self._roots.read(self.run_state)
        restore = Restore(self._destination(), self._leaves_out_frozen)
        done = restore.run(reader, saved, shards) if reader and saved else restore.begin_afresh()
        self._frozen, self._watched = restore.frozen, restore.watched
        self._restored_mapping = restore.mapping
        self.run_state = self._roots.write()
        self._roots.let_go()
        self.spare = []
        if self.is_same_code and done.changes:
            advice = _SET_UP_ALIKE if self.is_exact else ""
            self.warn(f"this restart is not exact: {'; '.join(done.changes)}{advice}")
        return done

    def restore_ended_loop(self, ended: EndedLoop) -> None:
        """Gives the objects the state with which a script's earlier training loop has left them."""
        is_edited = ended["exact"]["source"] != self._source
        self._roots.read(self.run_state)
        ended_loops.restore(cast(Tracker, self.tracker), ended, self._device, is_edited=is_edited)
        self._roots.write()
        self._roots.let_go()

    def unwatch(self) -> None:
        """Stops tracking, and forgets all names. Another loop of the script may be watched next."""
        self.tracker = self.scope = self._leaves = None
        for held in (self.objects, self.chosen, self.per_rank, self._constructed, self._fsdp):
            held.clear()
        self._roots = roots.Roots(self.objects, None)
        self._state_dicts, self._namer = portable.StateDicts(), Namer()
        self._watched, self._frozen, self.addresses = {}, {}, Addresses()

    def has_snapshot(self) -> bool:
        """Says whether a snapshot is open, and has yet to be restored."""
        return self._reader is not None

    def saved_states(self) -> dict[str, Any]:
        """Returns the open snapshot's state dicts by name, and its `run_state`."""
        reader = self._reader
        return {**reader["state"], "run_state": reader["run_state"]} if reader else {}

    def is_at_boundary(self) -> bool:
        """Says whether `capture` may be called. A script's state is whole only between steps."""
        return self.scope is None or self.scope.is_at_boundary

    def remember(self) -> Callable[[], None]:
        """Returns a function that takes back all that has changed since `watch`."""
        undo = cast(Tracker, self.tracker).remember()

        def take_back() -> None:
            devices.wait_for_all()
            self.reshard()
            self._roots.read(self.run_state)
            undo()
            self.run_state = self._roots.write()

        return take_back

    def capture(self, at_boundary: bool = True) -> SnapshotState:
        """Returns the state for a snapshot. Its tensors are the live ones, not copies.

        Raises `JobError` if the loop has changed something that cannot be saved. That is passed
        over unless this is `at_boundary`, between two steps, since it may be gone by then.
        """
        devices.wait_for_all()
        self.reshard()
        loader_workers.on_snapshot()
        self._restored_mapping = None
        if self.tracker is None:
            self.name_objects()
        exact = None
        with contextlib.suppress(*() if at_boundary else (JobError,)):
            exact = self._capture_exact(at_boundary)
        tracker = self.tracker if exact and not self._has_loop_ended else None
        states = self._state_dicts.collect(self.objects, tracker)
        if not self._watched.keys() >= self.objects.keys():
            self._watched = finite.watch(self.objects, self._watched)
        entries = Entries(
            run_state=self.run_state,
            carried=self._carried,
            origin=StateOrigin(
                generation=self._generation,
                names=list(self.objects),
                covered=self._state_dicts.covered,
                per_rank=sorted(self.per_rank),
                zero={k: zero.own_numbers(v) for k, v in self.objects.items() if zero.is_zero(v)},
            ),
            data=self._data.saved() if self._data else None,
            course=self.scope.course() if self.scope else None,
            state=states,
            constructed=self._settings_as_constructed(),
            watched={name: keys for name, keys in self._watched.items() if name in states},
            frozen={name: digests for name, digests in self._frozen.items() if name in states},
            exact=exact,
            changes={},
        )
        addresses = self.addresses.by_id
        if self._carried:
            addresses = {key: at for key, at in addresses.items() if at[0] not in self._carried}
        frozen = self._state_dicts.frozen
        return SnapshotState(dict(entries), addresses, own_gpu=self.own_gpu, frozen=frozen)

    def changed_values(self) -> list[tuple[str, Any]]:
        """Returns the path and the value of all that the snapshots so far have seen change."""
        self._roots.read(self.run_state, at_boundary=False)
        values = list(self.tracker.changed_values()) if self.tracker else []
        self._roots.let_go()
        return values

    def on_step_ended(self) -> None:
        """Notes what the loops' headers hold, which can be read only at this moment."""
        loader_workers.on_step_ended()
        self._roots.headers.read()

    def on_loop_ended(self) -> None:
        """Fixes the exact layer, so that a continued run does not inherit a last `eval()`."""
        self.reshard()
        if self.tracker and not self._has_loop_ended:
            self._roots.read(self.run_state, at_boundary=False)
            self.tracker.freeze()
        self._has_loop_ended = True

    def name_objects(self) -> None:
        """Names objects after their variables, unless the job has chosen which weights to name."""
        chosen = {name: each for name, each in self.objects.items() if name in self.chosen}
        common = (each for name, each in chosen.items() if name not in self.per_rank)
        self.objects.clear()
        self.objects.update(chosen)
        has_weights = any(isinstance(each, torch.nn.Module | torch.Tensor) for each in common)
        if self.scope and not has_weights:
            taken = set(map(id, chosen.values()))
            for name, each in self._namer.find(*self.scope.variables_in_sight()).items():
                if id(each) not in taken:
                    self.objects.setdefault(name, each)
        # Modules come first, so that a parameter is known by its key, and not by a list's order.
        for name, value in list(self.objects.items()):
            if not isinstance(value, torch.nn.Module):
                self.objects[name] = self.objects.pop(name)

    def is_as_saved(self) -> bool:
        """Says whether the set-up has left `run.state` and the names as they were saved."""
        return self.is_same_code and self._fingerprint(self.objects) == self._as_saved

    def is_sharded(self) -> bool:
        """Says whether some state is spread over the ranks, so that each must save its own."""
        if self.tracker is None:
            return any(map(is_sharded, self.objects.values()))
        others = (each for each in self.objects.values() if not isinstance(each, torch.nn.Module))
        found = [*self.tracker.instances((DTensor, Optimizer)), *others]
        return bool(self._fsdp) or any(map(is_sharded, found))

    def of_type(self, kind: Any) -> Iterator[Any]:
        """Yields the named objects of a class."""
        return (value for value in self.objects.values() if isinstance(value, kind))

    def modules(self) -> list[torch.nn.Module]:
        """Returns every module that the loop could reach at the last capture."""
        if self.tracker:
            return self.tracker.instances(torch.nn.Module)
        return [part for root in self.of_type(torch.nn.Module) for part in root.modules()]

    def modules_in_reach(self, function: Callable[..., Any]) -> list[torch.nn.Module]:
        """Returns every module that the loop or this function can reach at this moment."""
        if self.tracker is None or self.scope is None:
            return self.modules()
        self._roots.read(self.run_state, at_boundary=False)
        self._roots.tree["evaluating"] = function
        found = self.tracker.instances(torch.nn.Module, refresh=True)
        del self._roots.tree["evaluating"]
        self._roots.let_go()
        return found

    def common_objects(self) -> list[Any]:
        """Returns the named objects that every rank has, as far as that can be assumed.

        A module that is named after its variable may be one rank's own, unless it is trained.
        """
        trained = {id(each) for owner in self.of_type(Optimizer) for each in parameters_of(owner)}
        return [
            each
            for name, each in self.objects.items()
            if name in self.chosen
            or not isinstance(each, torch.nn.Module)
            or not trained.isdisjoint(map(id, each.parameters()))
        ]

    def parameters(self) -> Iterator[torch.Tensor]:
        """Yields the named tensors, and the parameters of the named modules and optimizers."""
        yield from self.of_type(torch.Tensor)
        for module in self.of_type(torch.nn.Module):
            yield from module.parameters()
        for optimizer in self.of_type(Optimizer):
            yield from parameters_of(optimizer)

    def reshard(self) -> None:
        """Has FSDP put the sharded parameters back, as it does not after a lone forward pass."""
        modules: list[Any] = self._fsdp if self.tracker else list(filter(is_fsdp, self.modules()))
        for module in modules:
            module.reshard()

    def _settle_fsdp(self) -> None:
        """Puts FSDP's modules in the form that they have between two steps, named or not."""
        if "torch.distributed.fsdp" not in sys.modules:
            return
        seen = Namer().find(*self.scope.variables_in_sight()) if self.scope else {}
        models = (
            m for m in (*self.objects.values(), *seen.values()) if isinstance(m, torch.nn.Module)
        )
        modules: list[Any] = [part for model in models for part in model.modules() if is_fsdp(part)]
        for module in dict.fromkeys(modules):
            module.reshard()
            add_fsdp_hooks(module)

    def _check_sharding(self, tracker: Tracker) -> None:
        """Refuses the kinds of sharded state that cannot be saved, and notes FSDP's modules."""
        found = tracker.instances((torch.nn.Module, Optimizer, torch.Tensor))
        samples = {type(each): each for each in found}.values()
        for each in samples:
            refuse_unknown_sharding(tracker.path_of(each), each)
        kinds = {type(each) for each in samples if is_fsdp(each)}
        self._fsdp = [each for each in found if type(each) in kinds]
        for name, value in self.objects.items() if self.is_sharded() else ():
            check_keepable(name, value)
            if isinstance(value, torch.nn.Module) and any(p.is_meta for p in value.parameters()):
                raise JobError(f"{name} is still on the meta device; call to_empty before the loop")

    def _add_root(self, name: str, objects: list[Any]) -> None:
        ignored = set(map(id, self.ignored))
        cast(Tracker, self.tracker).add_root(
            name, objects, [each for each in objects if id(each) not in ignored]
        )

    def _capture_exact(self, at_boundary: bool) -> Exact | None:
        if self.tracker is None:
            return None
        self._roots.read(self.run_state, at_boundary)
        try:
            if at_boundary and ThreadCheck(self.tracker).settle():
                self._roots.read(self.run_state, at_boundary)
            changes = self.tracker.capture(with_gradients=at_boundary)
            self._are_names_stale |= any(issubclass(k, NAMED_KINDS) for k in self.tracker.turnover)
            if self._are_names_stale and at_boundary and not self._has_loop_ended:
                self._are_names_stale, before = False, self._ids_by_name()
                self.name_objects()
                if self._ids_by_name() != before:  # The names are among the tracker's roots.
                    self._state_dicts, self._leaves = portable.StateDicts(), None
                    changes = self.tracker.capture()
        finally:
            self._roots.let_go()
        if at_boundary and not self._has_loop_ended:
            self.tracker.guard_graphs()
            self._check_ignored_paths(self.tracker.unmatched_paths)
            for obstacle in self.tracker.obstacles:
                self.warn(f"a restart would be refused: {obstacle}")
        return Exact(
            records=changes.records,
            leaves=self._prepare(self.tracker, changes.leaves),
            in_place=changes.in_place,
            source=self._source,
            basis=self._roots.headers.basis(),
            next_hook=RemovableHandle.next_id,
            at_boundary=at_boundary,
        )

    def _ids_by_name(self) -> list[tuple[str, int]]:
        return [(name, id(each)) for name, each in self.objects.items()]

    def _prepare(self, tracker: Tracker, leaves: list[Any]) -> Prepickled:
        """Returns the last snapshot's value again, if nothing about the leaves has changed."""
        last, self._leaves = self._leaves, None
        if self._has_loop_ended:  # The tracker no longer looks at them.
            return Prepickled(None, leaves)
        is_as_long = last is not None and len(last.leaves) == len(leaves)
        if last and is_as_long and all(map(operator.is_, last.leaves, leaves)):
            self._leaves = last if tracker.has_left(last.index[1].keys()) else None
        if self._leaves is None and tracker.holds(leaves):
            self._leaves = Prepickled(None, leaves, stamp=object())
        return self._leaves or Prepickled(None, leaves)

    def _check_ignored_paths(self, unmatched: Collection[str]) -> None:
        """This is no error, since the loop may yet make the object, or an edit has removed it."""
        for path in sorted(unmatched):
            self.warn(
                Notice(
                    f"--ignore {path} matches nothing so far. That is right if the loop makes it "
                    "later; otherwise give the path as Tenure printed it, such as "
                    "'train().env.sim'"
                )
            )

    def _vouches_for_itself(self, value: Any) -> bool:
        """Says whether an object's state dict is trusted to hold what the tracker cannot save."""
        is_torchs = isinstance(value, torch.nn.Module | Optimizer | torch.Tensor)
        return self.scope is None or not is_torchs

    def _settings_as_constructed(self) -> dict[str, KeyPaths]:
        """Leaves out a name that the loop has given to another object."""
        pairs = self._constructed.items()
        return {name: each for name, (key, each) in pairs if id(self.objects.get(name)) == key}

    def _destination(self) -> Destination:
        return Destination(
            objects=self.objects,
            chosen=self.chosen,
            per_rank=self.per_rank,
            run_state=self.run_state,
            addresses=self.addresses,
            tracker=cast(Tracker, self.tracker),
            constructed={name: settings for name, (_, settings) in self._constructed.items()},
            is_same_code=self.is_same_code,
            unedited_source=self._source if self.is_rebuilt_by_hand else None,
            basis=self._roots.headers.basis(),
            device=self._device,
            spare=self.spare,
            is_portable_only=bool(self.course) and not self.is_exact,
        )

    def _fingerprint(self, names: Any) -> tuple[int, set[str]]:
        """Returns a checksum of `run.state`, and these names."""
        described = Pickled(SnapshotState({"run_state": self.run_state}, self.addresses.by_id))
        return described.checksum(), set(names)


def _source_checksum() -> str:
    """Returns a checksum of the user's modules that have been imported, and of the arguments."""
    total = xxhash.xxh3_64(ascii(sys.argv[1:]).encode())
    for name in sorted(importer.sources.keys() & sys.modules.keys()):
        total.update(importer.sources[name].text)
    return total.hexdigest()
