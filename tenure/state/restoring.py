"""This module restores a snapshot into the objects that a job's set-up has made, phase by phase.

The exact layer comes first, and is all that most restores need. The portable layer then serves as
its check: an object whose state dict still differs from the saved one loads that. So an object with
state outside Python comes back by its own `load_state_dict`, and so does every object of a
checkpoint that has no exact layer.

Two readers of the snapshot take part. The *preview* reads everything as views of the buffer, which
costs no memory. The other one makes the values that the objects will keep.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, cast

import attrs
import torch
from torch.utils.hooks import RemovableHandle

from tenure.job import wording
from tenure.job.errors import JobError
from tenure.state import finite, frozen, headers, old_changes
from tenure.state.buffers import SnapshotMemory
from tenure.state.importing import match_states
from tenure.state.loading import Loading, fill_in_place
from tenure.state.pieces import paths_of
from tenure.state.reader import Reader
from tenure.state.references import Addresses
from tenure.state.resharding import Resharding
from tenure.state.restoration import Restoration
from tenure.state.roots import HEADERS, NAMED, RUN
from tenure.state.schema import Digests, Entries, Exact, KeyPaths
from tenure.state.shards import Shards
from tenure.state.tracking import caches
from tenure.state.tracking.graph import GraphNode
from tenure.state.tracking.patching import Manner, Patched, Remark, unpickle
from tenure.state.tracking.records import Changes
from tenure.state.tracking.tracker import Tracker
from tenure.state.tracking.untrusted import unpickle_harmless

_MOST_REPORTED = 8


@attrs.frozen(kw_only=True)
class Destination:
    """What a restore fills: the objects as the set-up has left them."""

    objects: dict[str, Any]
    """The named ones. The exact layer changes this, if the loop had given a name to another."""
    chosen: Collection[str]
    per_rank: Collection[str]
    run_state: dict[str, Any]
    addresses: Addresses
    tracker: Tracker
    constructed: Mapping[str, KeyPaths]
    is_same_code: bool
    unedited_source: str | None
    """If the saved source is this one, what the set-up makes differently is no edit."""
    basis: headers.Basis
    device: torch.device
    spare: Collection[torch.Tensor]
    is_portable_only: bool


class Restore:
    """One restore. It leaves what later snapshots are to record in `frozen` and `watched`."""

    def __init__(self, into: Destination, leaves_out_frozen: bool) -> None:
        self.frozen: Digests = {}
        self.watched: finite.Watched = {}
        self.mapping: object = None
        """The mapping through which the snapshot was read. Dropping a large one takes a while."""
        self._into = into
        self._leaves_out_frozen = leaves_out_frozen
        self._afresh: set[str] = set()
        """The names whose saved state is another rank's, and is not restored."""

    def begin_afresh(self) -> Restoration:
        """Stands for the restore of a run that has no state yet."""
        self._check_frozen({}, {})
        self.watched = finite.watch(self._into.objects, {})
        return Restoration()

    def run(self, reader: Reader, memory: SnapshotMemory, shards: Shards) -> Restoration:
        """Restores the snapshot in `memory`, of which `reader` has read `run.state` so far."""
        into, preview = self._into, shards.reader(memory)
        saved = cast(Entries, preview.entries())
        paths = paths_of(saved, preview.pieces)
        loading = Loading(into.objects, into.constructed, into.is_same_code)

        self._match_names(saved, shards)
        self._check_frozen(saved["frozen"], saved["state"])
        self.watched = finite.watch(into.objects, saved["watched"])
        patched = self._apply_exact_layer(saved, preview)
        resharding = self._reshard(preview, paths, patched, shards)
        if self._is_covered(saved, patched):
            done = Restoration(restored=list(into.objects))
        else:
            entries = self._read_portable_layer(reader, preview, patched, resharding, shards)
            done = self._load_portable_layer(entries, loading, patched)
        if patched:
            self._report(patched, loading.loaded, done)
        elif saved["origin"].get("is_portable_only"):
            done.changes.append(f"only {_portable_layer()} came back, as --portable asks")
        self.mapping = preview.mapping
        reader.close()
        preview.close()
        return done

    def _match_names(self, saved: Entries, shards: Shards) -> None:
        """Gives the saved states the objects' present names, and drops those of other ranks."""
        into, states = self._into, saved["state"]
        if saved["origin"].get("imported"):
            match_states(states, into.objects)
        elif not into.is_same_code:  # A variable may have been renamed.
            unused = {name: states.pop(name) for name in list(states) if name not in into.objects}
            unmatched = (name for name in into.objects if name not in (*states, *into.chosen))
            match_states(unused, {name: into.objects[name] for name in unmatched})
            states.update(unused)
        if not shards.are_ours:
            self._afresh = {*saved["origin"].get("per_rank", ()), *into.per_rank} & states.keys()
        for name in self._afresh:
            for entry in (states, saved["changes"], saved["frozen"]):
                entry.pop(name, None)

    def _check_frozen(self, saved: Digests, states: dict[str, Any]) -> None:
        """Checks that the frozen weights which a checkpoint has left out are constructed the same.

        It also notes their digests for later checkpoints, so it must run before anything is filled.
        """
        objects = self._into.objects
        if self._into.is_same_code:
            self.frozen = saved
            return
        keys = {name: set(digests) for name, digests in saved.items()}
        if self._leaves_out_frozen:
            for name, key, _ in frozen.parameters(objects):
                keys.setdefault(name, set()).add(key)
        now = frozen.as_constructed(objects, keys)
        frozen.check(states, saved, now)
        self.frozen = now if self._leaves_out_frozen else {}

    def _apply_exact_layer(self, saved: Entries, preview: Reader) -> Patched | None:
        into, exact = self._into, saved["exact"]
        for name, record in saved["changes"].items():
            old_changes.give_form(into.objects.get(name), record, into.addresses.find, into.device)
        if exact is None or into.is_portable_only or saved["origin"].get("is_portable_only"):
            return None
        RemovableHandle.next_id = max(RemovableHandle.next_id, exact["next_hook"])
        is_trusted = not saved["origin"].get("is_untrusted")
        is_unedited = exact["source"] == into.unedited_source and not self._afresh
        manner = Manner(
            device=into.device,
            edits_win=not into.is_same_code and not is_unedited,
            is_rebuilt_by_hand=into.unedited_source is not None,
            is_wanted=self._wanted_of(exact, is_trusted),
            restores_gradients=exact["at_boundary"],
            load=unpickle if is_trusted else unpickle_harmless,
            is_trusted=is_trusted,
            spare=into.spare,
            is_filled=preview.is_frozen_as,
        )
        changes = Changes(exact["records"], exact["leaves"], exact["in_place"])
        patched = into.tracker.restore(changes, manner)
        _refuse_after_an_upgrade(patched, into.tracker.versions)
        others = [node for node in patched.unwanted if _root_of(node) not in (NAMED, RUN)]
        if others and not is_trusted:
            text = f"the state in {others[0].path()} comes back only with --trust"
            patched.misfits.append(Remark(others[0], text))
        return patched

    def _wanted_of(self, exact: Exact, is_trusted: bool) -> Callable[[GraphNode, Any], bool]:
        """Returns a function that says whether one field of an object is to be restored."""
        objects = self._into.objects
        afresh = {id(objects[name]) for name in self._afresh & objects.keys()}
        are_headers_rebuilt = headers.is_rebuilt(exact["basis"], self._into.basis)

        def is_wanted(node: GraphNode, key: Any) -> bool:
            # The model may have been in eval mode for the moment at which `run.save` was called.
            is_mode = type(key) is str and key == "training" and caches.module_of(node) is not None
            if is_mode and not exact["at_boundary"]:
                return False
            if not is_trusted and _root_of(node) != NAMED:
                return False
            if are_headers_rebuilt and _root_of(node) == HEADERS:
                return False
            return not afresh or not any(id(each.value) in afresh for each in node.lineage())

        return is_wanted

    def _reshard(
        self, preview: Reader, paths: dict[int, Any], patched: Patched | None, shards: Shards
    ) -> Resharding:
        """Fills the DTensors, from other ranks' shards too if the layout has changed."""
        into = self._into
        resharding = Resharding(into.objects, preview, paths, into.addresses.find, into.device)
        resharding.run(shards, into.is_same_code, patched.pieces if patched else [])
        return resharding

    def _is_covered(self, saved: Entries, patched: Patched | None) -> bool:
        """Says whether the exact layer is known to have done everything."""
        if not patched or patched.misfits or not self._into.is_same_code:
            return False
        return (
            set(saved["origin"].get("covered", ()))
            == saved["state"].keys()
            == self._into.objects.keys()
        )

    def _read_portable_layer(
        self,
        reader: Reader,
        preview: Reader,
        patched: Patched | None,
        resharding: Resharding,
        shards: Shards,
    ) -> Entries:
        """Reads the state dicts. Where a live tensor has their data already, they have that one."""
        into = self._into
        reader.resolve, reader.made = into.addresses.find, resharding.made
        if patched:
            places = preview.layout.places
            live_at = {places[preview.numbers[id(saved)]]: live for saved, live in patched.filled}
            filled = {n: _bare(live_at[at]) for n, at in enumerate(places) if at in live_at}
            reader.made = filled | resharding.made  # A whole tensor may have to be a DTensor now.
            swaps: dict[int, Any] = {}
        else:
            fill_in_place(into.objects, preview, reader)
            swaps = reader.repoint_leaves()
        swaps |= {id(piece): reader.made[reader.numbers[id(piece)]] for piece in reader.pieces}
        entries = cast(Entries, reader.entries())
        stand_ins = [*reader.references, *((v, (k,)) for k, v in entries["carried"].items())]
        into.addresses.link(stand_ins, [into.run_state, entries["state"]], swaps)
        self._match_names(entries, shards)
        for name, states in resharding.states.items():
            entries["state"][name]["state"].update(states)
        frozen.put_back(into.objects, entries["state"], entries["frozen"])
        return entries

    def _load_portable_layer(
        self, entries: Entries, loading: Loading, patched: Patched | None
    ) -> Restoration:
        into = self._into
        # A file with no exact layer may have the model's state within that of a chosen object.
        has_chosen = patched is None and not entries["state"].keys().isdisjoint(into.chosen)
        optional = into.objects.keys() - set(into.chosen) if has_chosen else set()
        done = loading.run(entries, optional, only_where_different=patched is not None)
        for name in done.restored:
            if record := entries["changes"].get(name):
                done.changes.extend(old_changes.apply(name, into.objects[name], record))
        return done

    def _report(self, patched: Patched, loaded: Collection[str], done: Restoration) -> None:
        """Adds the exact layer's findings, but for those that a state dict has made good."""
        objects = [self._into.objects[name] for name in loaded]
        whole = {id(each) for each in objects if not isinstance(each, torch.nn.Module)}
        modules = {id(each) for each in objects} - whole
        # Resharding fills parameters in place, after which their module has nothing to load.
        restored = (self._into.objects[name] for name in done.restored)
        filled = {id(p) for m in restored if isinstance(m, torch.nn.Module) for p in m.parameters()}

        def is_made_good(node: GraphNode) -> bool:
            above = {id(each.value) for each in node.lineage()}
            is_weight = issubclass(node.kind, torch.Tensor)
            return bool(above & whole or (is_weight and above & modules) or node.path() == "")

        # `run.state` is in the portable layer too.
        filled.add(id(self._into.run_state))
        misfits = (each for each in patched.misfits if id(each.node.value) not in filled)
        texts = [text for node, text in (*patched.edits, *misfits) if not is_made_good(node)]
        done.changes.extend(texts[:_MOST_REPORTED])
        if len(texts) > _MOST_REPORTED:
            done.changes.append(f"and {len(texts) - _MOST_REPORTED} more such differences")


def _root_of(node: GraphNode) -> Any:
    """Returns the key of the root that an object is named after."""
    below_root = [each for each in node.lineage() if each.parent][-1:]
    return below_root[0].route[0] if below_root and below_root[0].route else None


def _portable_layer() -> str:
    return wording.pick(job="the state dicts and run.state", script="the state dicts")


def _bare(leaf: Any) -> Any:
    return leaf.detach() if torch.is_tensor(leaf) else leaf


def _refuse_after_an_upgrade(patched: Patched, versions: Mapping[str, str]) -> None:
    """Raises `JobError` if state does not fit the objects of a library that has been upgraded."""
    for node, text in patched.misfits:
        for package in (str(each.kind.__module__).partition(".")[0] for each in node.lineage()):
            was, now = patched.versions.get(package), versions.get(package)
            if was and now and was != now:
                raise JobError(
                    f"the state was saved with {package} {was}, and does not fit {now}: {text}. "
                    f"Install {package} {was} to go on exactly, or add --portable to go on from "
                    f"{_portable_layer()} alone"
                )
