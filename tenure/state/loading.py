"""This module loads the portable layer: each named object's state dict, into that object.

`fill_in_place` first copies the saved tensors into the live ones. `Loading` then has each object
load its state, and lets the settings that the user has edited since win over the saved ones.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from tenure.data.digest import digest
from tenure.data.trees import map_leaves
from tenure.job.errors import JobError
from tenure.job.interruptions import raise_if_interruption
from tenure.job.origin import is_users
from tenure.state import hyperparameters
from tenure.state.importing import check_model_is_there
from tenure.state.objects import called, fit_keys, is_like, load, state_of
from tenure.state.pieces import walk
from tenure.state.portable import is_same_state
from tenure.state.reader import Reader
from tenure.state.regions import Place, is_leaf
from tenure.state.restoration import Restoration
from tenure.state.schema import Entries, StateOrigin
from tenure.state.snapshot import Pickled, SnapshotState
from tenure.state.tracking.tracker import Tracker


def fill_in_place(objects: Mapping[str, Any], preview: Reader, reader: Reader) -> None:
    """Copies saved tensors into their live counterparts, and has `reader` use that memory.

    So no tensor is allocated a second time, and a saved view of a kept tensor becomes a view of the
    live one.
    """
    homes: set[Place] = set()
    for live, saved in list(_counterparts(objects, preview, reader)):
        if is_leaf(live) and id(saved) in preview.leaves and Place.of(live) not in homes:
            homes.add(Place.of(live))
            reader.fill(live, preview.leaves[id(saved)][1])


def _counterparts(
    objects: Mapping[str, Any], preview: Reader, reader: Reader
) -> Iterator[tuple[Any, Any]]:
    """Yields each live tensor that can be filled, with what was saved of it."""
    for name, value in objects.items():
        saved = preview["state"].get(name)
        pairs: list[tuple[Any, Any]]
        if isinstance(value, torch.Tensor):
            pairs = [(value, saved)]
        elif not isinstance(saved, Mapping):
            continue
        elif isinstance(value, torch.nn.Module):
            fresh = value.state_dict()
            pairs = [(fresh.get(key), item) for key, item in fit_keys(saved, fresh).items()]
        else:
            # An unknown object's loading may do anything with its tensors, so they are left to it.
            # The exception is those that `run.state` has views of, which must stay views.
            shared = [key for key, item in saved.items() if _is_read(item, preview, reader)]
            fresh = state_of(value) if shared else {}
            pairs = [(fresh.get(key), saved[key]) for key in shared]
        yield from ((live, item) for live, item in pairs if is_like(live, item))
    for item, address in preview.references:
        if isinstance(item, torch.Tensor) and is_like(live := reader.resolve(address), item):
            yield live, item


def _is_read(item: Any, preview: Reader, reader: Reader) -> bool:
    """Says whether `reader` has already read a leaf from the same region as this saved item."""
    return id(item) in preview.leaves and reader.has_read(preview.leaves[id(item)][1])


class Loading:
    """One loading of state dicts. Make it while the objects are still as constructed.

    `constructed` has the settings of the optimizers and schedulers as the present code made them.
    """

    def __init__(
        self, objects: Mapping[str, Any], constructed: Mapping[str, Any], same_code: bool
    ) -> None:
        self.loaded: list[str] = []
        """The names of the objects that have loaded a state dict."""
        self._objects = objects
        self._constructed = constructed
        self._same_code = same_code
        self._done = Restoration()
        self._edited: set[int] = set()
        """The `id` of each object in which an edited setting has won."""
        self._fresh = {} if same_code else {name: _settings(objects[name]) for name in constructed}

    def run(self, saved: Entries, optional: set[str], only_where_different: bool) -> Restoration:
        """Loads the state dicts, or only those that differ from what the objects have by now.

        The `optional` names are not missed if they have none.
        """
        done, states, origin = self._done, saved["state"], saved["origin"]
        for name in self._objects:
            if name not in states or (origin.get("imported") and states[name] is None):
                done.missing.extend({name} - optional)
            else:
                loading = self._load_after_exact if only_where_different else self._load
                loading(name, states[name], saved["constructed"].get(name), origin)
                done.restored.append(name)
        done.unused.extend(name for name in states if name not in self._objects)
        if origin.get("imported") or origin.get("is_source"):
            check_model_is_there(self._objects, states, done)
        if not self._same_code:
            self._align_schedulers(origin.get("advance_scheduler", False))
        return done

    def _load_after_exact(self, name: str, state: Any, before: Any, origin: StateOrigin) -> None:
        """Loads an object that the exact layer has been through, as far as that is still needed."""
        value = self._objects[name]
        is_equal = is_same_state(state_of(value), state)
        if isinstance(value, torch.nn.Module | Optimizer):
            if not is_equal:
                self._load(name, state, before, origin)
            if isinstance(value, Optimizer) and not self._same_code:
                _follow_parameters(value)
        elif not is_equal:
            self._load(name, self._detached_from(value, state), before, origin)
        elif is_users(getattr(sys.modules.get(type(value).__module__), "__file__", None)):
            # The user's own loading may pass the state on, to a simulator for instance. But it may
            # also add to what the object holds, which is then taken back.
            others = [each for each in self._objects.values() if each is not value]
            take_back, wanted = Tracker({name: value}, others).remember(), digest(state)
            value.load_state_dict(self._detached_from(value, state))
            if digest(state_of(value)) != wanted:
                take_back()

    def _detached_from(self, value: Any, state: Any) -> Any:
        """Copies the tensors that are the object's own, which its loading may clear before use."""
        places = {Place.of(each) for _, each in walk(state_of(value)) if is_leaf(each)}

        def copied(leaf: Any) -> Any:
            is_own = type(leaf) is torch.Tensor and is_leaf(leaf) and Place.of(leaf) in places
            return leaf.clone() if is_own else leaf

        return map_leaves(state, copied)

    def _load(self, name: str, state: Any, before: Any, origin: StateOrigin) -> None:
        """Loads one object. `before` has its settings as the code that saved it had made them."""
        value = self._objects[name]
        self.loaded.append(name)
        if before is not None and name in self._fresh:
            now = self._constructed[name]
            if edits := hyperparameters.prefer_edits(name, state, self._fresh[name], before, now):
                self._edited.add(id(value))
                self._done.changes.extend(edits)
        try:
            if origin.get("unplaced") and torch.cuda.is_initialized():
                state = self._placed_like(value, state)
            load(name, value, state, check_shapes=not self._same_code)
        except (RuntimeError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise_if_interruption(error)
            if isinstance(error, JobError) or self._same_code:
                raise
            raise JobError(f"the saved state does not fit {called(name)}: {error}") from None

    def _placed_like(self, value: Any, state: Any) -> Any:
        """Moves state from a file that names no devices to a GPU, if the object's is all there.

        Tensors, modules and optimizers need no help, since torch moves their state as it loads it.
        """
        if isinstance(value, torch.Tensor | torch.nn.Module | Optimizer):
            return state
        leaves = Pickled(SnapshotState({"state": state_of(value)})).leaves
        found = {leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)}
        if len(found) != 1:
            return state
        device = found.pop()
        return map_leaves(state, lambda x: x.to(device) if torch.is_tensor(x) else x)

    def _align_schedulers(self, advance: bool) -> None:
        """Puts each optimizer on the curve that the new code gives its restored scheduler.

        With `advance`, each scheduler also takes the step that the `--from` file was saved before.
        """
        schedulers = {k: v for k, v in self._objects.items() if isinstance(v, LRScheduler)}
        optimizers = [scheduler.optimizer for scheduler in schedulers.values()]
        for name, scheduler in schedulers.items():
            if name not in self._done.restored:
                continue
            is_edited = bool(self._edited & {id(scheduler), id(scheduler.optimizer)})
            alone = optimizers.count(scheduler.optimizer) == 1
            self._done.changes.extend(hyperparameters.realign(name, scheduler, is_edited, alone))
            if advance and not isinstance(scheduler, ReduceLROnPlateau):
                scheduler.optimizer._opt_called = True  # type: ignore[attr-defined]
                scheduler.step()  # Without the flag, torch warns of the order of steps.


def _follow_parameters(optimizer: Optimizer) -> None:
    """Moves the state of each parameter that an edit has put on another GPU to that GPU."""
    for parameter, state in optimizer.state.items():
        if getattr(parameter, "is_cuda", False):
            for _, tensor in walk(state):
                if type(tensor) is torch.Tensor and tensor.is_cuda:
                    tensor.data = tensor.data.to(parameter.device)


def _settings(value: Any) -> Any:
    """Returns an object's settings, with copies of the tensors that are about to be overwritten."""
    state = state_of(value)
    state = {"param_groups": state["param_groups"]} if isinstance(value, Optimizer) else state
    return map_leaves(state, lambda leaf: leaf.clone() if torch.is_tensor(leaf) else leaf)
