"""This module has `Kept`, which holds what a consumer must not lose, and saves and restores it.

A consumer's process may die at any time. Its successor runs the job's code from the top, which
constructs new objects, and these must then get the old ones' state. That takes four calls:

1. `open` reads `run.state` from the last snapshot, since the job's set-up may use it.
2. `add` takes each object that the set-up gives to `run.keep`.
3. `restore` loads the rest of the snapshot into those objects, as the loop is entered.
4. `capture` then collects their state for each new snapshot.

The entries of a snapshot are explained in `capture`.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from tenure.actors.runtime.descriptors import Descriptor
from tenure.job.errors import JobError
from tenure.state import changes, finite, frozen, hyperparameters, zero
from tenure.state.importing import match_states
from tenure.state.objects import (
    check_keepable,
    is_fsdp,
    is_like,
    is_sharded,
    parameters_of,
    state_of,
    unwrap,
)
from tenure.state.pieces import local, paths_of
from tenure.state.proof import ReadBackCheck
from tenure.state.reader import Reader
from tenure.state.references import Address, replace
from tenure.state.regions import Place, is_leaf
from tenure.state.resharding import Resharding
from tenure.state.restoration import Restoration
from tenure.state.restoring import Restoring, fill_in_place
from tenure.state.shards import Alone, Shards
from tenure.state.snapshot import Pickled, SnapshotState

_COMPARED_FROM_BYTES = 1 << 16  # A smaller frozen weight is quicker to copy.


class Kept:
    """One rank's `run.state` and kept objects.

    `generation` identifies the job's code, so that a restore can tell whether the snapshot is from
    the same code or must allow for edits. With `leaves_out_frozen`, checkpoints omit the frozen
    weights that are still as the code constructs them.
    """

    def __init__(
        self,
        generation: str,
        device: torch.device,
        saved: Shards | Descriptor | None,
        warn: Callable[[str], None] = lambda text: None,
        leaves_out_frozen: bool = False,
    ) -> None:
        self.objects: dict[str, Any] = {}
        self.per_rank: set[str] = set()
        """The names of which each rank has its own. Under another rank count they start afresh."""
        self.may_differ: set[str] = set()
        """The names that may differ by rank too, but get rank 0's under another rank count."""
        self.incomparable: set[str] = set()
        """The names in which two correct runs may differ, which `tenure check` leaves out."""
        self.addresses: dict[int, Address] = {}
        """The address of each kept object and each part of one, by `id`. `_live` is the reverse."""
        self.proof = ReadBackCheck()
        self.warn = warn
        self._generation = generation
        self._device = device
        self._constructed: dict[str, Any] = {}
        self._changes: dict[str, changes.Changes] = {}
        self._watched: finite.Watched = {}
        self._live: dict[Address, Any] = {}
        self._carried: dict[str, Any] = {}
        self._at_end: dict[str, changes.Record] | None = None
        """The objects' changes as they were when the loop ended."""
        self._leaves_out_frozen = leaves_out_frozen
        self._frozen: frozen.Constructed = {}
        self.run_state: dict[str, Any] = {}
        self.spare_states: dict[Optimizer, dict[Any, Any]] = {}
        """Optimizer state that a rehearsal has left, whose memory a restore can use."""
        self.open(saved)

    def open(self, saved: Shards | Descriptor | None) -> None:
        """Takes the snapshot that `restore` is to load, and reads `run.state` from it.

        A standby learns of its snapshot only after its set-up, and calls this a second time.
        """
        if not isinstance(saved, Shards):
            saved = Shards({0: saved} if saved else {}, 0, Alone())
        self._shards = saved
        self._saved = saved.base()
        reader = self._reader = Reader(self._saved, self._device) if self._saved else None
        held = self.run_state
        self.run_state = reader["run_state"] if reader else {}
        if self.objects and type(held) is type(self.run_state) is dict:
            # A standby's code has run already and may hold this dict, so it is refilled.
            held.clear()
            held.update(self.run_state)
            self.run_state = held
        origin = reader["origin"] if reader else {}
        self.is_same_code = origin.get("generation") == self._generation
        self._as_saved = self._fingerprint(origin.get("names", ())) if self.is_same_code else None
        for name, value in list(self.objects.items()):
            self.add(name, value, name in self.per_rank)

    def twin(self, saved: Shards | None) -> "Kept":
        """Returns a `Kept` of the same objects, which can save and restore them independently."""
        twin = Kept(self._generation, self._device, saved)
        for name, value in self.objects.items():
            twin.add(name, value, name in self.per_rank)
        return twin

    def remember(self) -> Callable[[], None]:
        """Returns a function that takes back later changes that no state dict holds.

        It must be called after `restore`, which notes the objects' present form.
        """
        reverts = [each.remember() for each in self._changes.values()]

        def revert() -> None:
            self.reshard()
            records = self._records().values()
            for each, record in zip(reverts, records, strict=True):
                each(record)

        return revert

    def is_as_saved(self) -> bool:
        """Says whether the set-up has left `run.state` and the kept names as they were saved."""
        return self.is_same_code and self._fingerprint(self.objects) == self._as_saved

    def is_sharded(self) -> bool:
        return any(map(is_sharded, self.objects.values()))

    def add(self, name: str, value: Any, per_rank: bool = False) -> None:
        """Keeps an object under a name. Saved references to it become usable at once."""
        if value is None:
            return
        value = unwrap(value)
        check_keepable(name, value)
        self.objects[name] = value
        if per_rank:
            self.per_rank.add(name)
        else:
            self.per_rank.discard(name)
        # The next process may take the object from `run.state` and only then keep it. A reference
        # would have nothing to refer to at that point, so such an object is saved by value.
        if self._is_in_run_state(value) and self.proof.can_hold(SnapshotState({"value": value})):
            self._carried[name] = value
        if self._reader and (self._reader.references or self._reader["carried"]):
            self._link(self._reader, dict(changes.watch({name: value})[name].parts()), {})

    def of_type(self, kind: Any) -> Iterator[Any]:
        return (value for value in self.objects.values() if isinstance(value, kind))

    def parameters(self) -> Iterator[torch.Tensor]:
        """Yields the kept tensors, and the parameters of the kept modules and optimizers."""
        yield from self.of_type(torch.Tensor)
        for module in self.of_type(torch.nn.Module):
            yield from module.parameters()
        for optimizer in self.of_type(Optimizer):
            yield from parameters_of(optimizer)

    def can_hold(self, value: Any) -> bool:
        """Says whether a snapshot could hold this value and give it back."""
        return self.proof.can_hold_kind(value, self.addresses)

    def capture(self, at_boundary: bool = True) -> SnapshotState:
        """Returns the state for a snapshot. Its tensors are the live ones, not copies.

        Unless this is `at_boundary`, between two steps, the modes, attributes and gradients are
        left out, since they are not what a step should begin with. The entries are:

        - `run_state` is `run.state`, and `carried` has the kept objects that are also in it.
        - `origin` says which code and names the snapshot is of, and what is per rank.
        - `state` has each object's state dict, and `changes` has what state dicts leave out.
        - `constructed` has the optimizers' and schedulers' settings as the code made them.
        - `watched` says which tensors must stay finite, and `frozen` has the digests of frozen
          weights.
        """
        self.reshard()
        records = self._at_end or self._records()
        zeros = {name: zero.own_numbers(v) for name, v in self.objects.items() if zero.is_zero(v)}
        origin = {"generation": self._generation, "names": list(self.objects)}
        if not at_boundary:
            records = {name: changes.lasting(record) for name, record in records.items()}
        entries = {
            "run_state": self.run_state,
            "carried": self._carried,
            "origin": origin | {"zero": zeros, "per_rank": sorted(self.per_rank)},
            "state": {name: state_of(value) for name, value in self.objects.items()},
            "constructed": self._constructed,
            "changes": records,
            "watched": self._watched,
            "frozen": self._frozen,
        }
        addresses = self.addresses
        if self._carried:
            addresses = {key: at for key, at in addresses.items() if at[0] not in self._carried}
        pieces = (local(each).detach() for *_, each in frozen.parameters(self.objects))
        unchanging = {Place.of(piece) for piece in pieces if piece.nbytes >= _COMPARED_FROM_BYTES}
        return SnapshotState(entries, addresses, frozen=unchanging)

    def on_loop_ended(self) -> None:
        """Fixes the recorded changes, so that a continued run does not inherit a last `eval()`."""
        self.reshard()
        self._at_end = self._records()

    def restore(self) -> Restoration:
        """Loads the opened snapshot into the kept objects. It is called as the loop is entered."""
        self._note_as_constructed()
        reader, saved, shards = self._reader, self._saved, self._shards
        self._reader = self._saved = None
        self._shards = Shards({}, 0, Alone())
        if reader is None or saved is None:
            self._note_frozen({}, {})
            self._watched = finite.watch(self.objects, {})
            self._warn_of_unkept_parameters()
            return Restoration()
        restoring = Restoring(self.objects, self._constructed, self.is_same_code, self._device)

        # A preview reads everything as views of the buffer. It shows what is coming at no cost in
        # memory, so that the objects can be given the saved form first.
        preview = Reader(saved)
        paths = paths_of(preview.entries(), preview.pieces)
        afresh = self._drop_other_ranks_state(shards, preview)
        self._note_frozen(preview["frozen"], preview["state"])
        self._watched = finite.watch(self.objects, preview["watched"])
        for name, record in preview["changes"].items():
            if name in self._changes:
                state = preview["state"][name]
                self._changes[name].prepare(record, state, self._live.get, self.is_same_code)

        # The saved data goes straight into the live tensors, and the reader is told to use those.
        resharding = Resharding(self.objects, preview, paths, self._resolve, self._device)
        resharding.run(shards, self.is_same_code)
        reader.resolve, reader.made = self._resolve, resharding.made
        fill_in_place(self.objects, preview, reader, self.spare_states)
        self.spare_states = {}

        entries = self._read_remaining_entries(reader)
        _adapt(entries, self.objects, afresh)
        for name, states in resharding.states.items():
            entries["state"][name]["state"].update(states)
        frozen.put_back(self.objects, entries["state"], entries["frozen"])
        reader.close()
        preview.close()
        return restoring.run(entries, self._changes)

    def _note_as_constructed(self) -> None:
        """Checks the objects as the job's set-up has left them, and gives their parts addresses."""
        self.reshard()
        for name, value in self.objects.items():
            check_keepable(name, value)  # It may have been sharded since it was kept.
            tensors = value.parameters() if isinstance(value, torch.nn.Module) else ()
            if any(each.is_meta for each in tensors) and is_sharded(value):
                raise JobError(f"{name} is still on the meta device; call to_empty before the loop")
            if (constructed := hyperparameters.as_constructed(value)) is not None:
                self._constructed[name] = constructed
        self._changes = changes.watch(self.objects)
        self._live = {key: part for each in self._changes.values() for key, part in each.parts()}
        # This goes backwards, so that a part with several addresses gets the first.
        self.addresses = {id(part): address for address, part in reversed(self._live.items())}

    def _read_remaining_entries(self, reader: Reader) -> dict[str, Any]:
        """Returns all entries, with what `open` has read of them pointing at the live tensors."""
        swaps: dict[int, Any] = reader.repoint_leaves()
        early_pieces = list(reader.pieces)
        entries = reader.entries()
        swaps |= {id(piece): reader.made[reader.numbers[id(piece)]] for piece in early_pieces}
        self._link(reader, self._live, swaps, entries)
        return entries

    def reshard(self) -> None:
        """Has FSDP put the sharded parameters back, as it does not after a lone forward pass."""
        modules = (part for root in self.of_type(torch.nn.Module) for part in root.modules())
        for module in modules:
            if hasattr(type(module), "reshard") and is_fsdp(module):
                module.reshard()

    def _drop_other_ranks_state(self, shards: Shards, preview: Reader) -> set[str]:
        """Drops per-rank state if the rank count has changed, and returns the names concerned."""
        afresh = set() if shards.are_ours else self.per_rank
        if lost := sorted(_adapt(preview.entries(), self.objects, afresh)):
            self.warn(
                f"{', '.join(lost)} was kept for each of {shards.count} rank(s), so with "
                f"{shards.peers.ranks} it starts afresh"
            )
        return afresh

    def _note_frozen(self, saved: frozen.Constructed, states: dict[str, Any]) -> None:
        """Checks that new code constructs the frozen weights that a checkpoint has left out.

        It also notes their digests for later checkpoints, so it must run before anything is filled.
        """
        if self.is_same_code:
            self._frozen = saved
            return
        keys = {name: set(digests) for name, digests in saved.items()}
        if self._leaves_out_frozen:
            for name, key, _ in frozen.parameters(self.objects):
                keys.setdefault(name, set()).add(key)
        now = frozen.as_constructed(self.objects, keys)
        frozen.check(states, saved, now)
        self._frozen = now if self._leaves_out_frozen else {}

    def _records(self) -> dict[str, changes.Record]:
        return {name: each.record(self) for name, each in self._changes.items()}

    def _resolve(self, address: Address, live: dict[Address, Any] | None = None) -> Any:
        """Returns the live object at an address, which may name a bound method, or else None."""
        live = self._live if live is None else live
        if address[-2:-1] == ("method",) and address not in live:
            return getattr(live.get(address[:-2]), str(address[-1]), None)
        return live.get(address)

    def _link(
        self, reader: Reader, live: dict[Address, Any], others: dict[int, Any], *trees: Any
    ) -> None:
        """Puts live objects in the place of the stand-ins that were read before they were kept.

        It changes `run.state` and `trees`. `others` has further replacements, by the old value's
        `id`.
        """
        swaps = dict(others)
        carried = ((value, (name,)) for name, value in reader["carried"].items())
        for value, address in (*reader.references, *carried):
            found = self._resolve(address, live)
            if is_like(found, value) if torch.is_tensor(value) else found is not None:
                swaps[id(value)] = found
        if swaps:
            replace([self.run_state, *trees], lambda v: swaps.get(id(v), v), live.values())

    def _is_in_run_state(self, wanted: object) -> bool:
        found = []

        def note(value: Any) -> Any:
            if value is wanted:
                found.append(value)
            return value

        if not isinstance(wanted, torch.Tensor):  # A tensor's value is always saved with it.
            replace(self.run_state, note, self.objects.values())
        return bool(found)

    def _fingerprint(self, names: Any) -> tuple[int, set[str]]:
        """Returns a checksum of `run.state`, and these kept names."""
        described = Pickled(SnapshotState({"run_state": self.run_state}, self.addresses))
        return described.checksum(), set(names)

    def _warn_of_unkept_parameters(self) -> None:
        """Warns of an optimizer whose parameters seem to be in no kept object's state."""
        optimizers = {
            k: v for k, v in self._changes.items() if isinstance(v, changes.OptimizerChanges)
        }
        loose = {name: [p for _, p in each.trainable()] for name, each in optimizers.items()}
        if not any(loose.values()):
            return
        states = {name: state_of(v) for name, v in self.objects.items() if name not in optimizers}
        held = Pickled(
            SnapshotState({"run_state": self.run_state, "state": states}, self.addresses)
        )
        shapes = {leaf.shape for leaf in held.leaves}  # Another object's state may hold copies.
        for name, parameters in loose.items():
            if any(is_leaf(each) and each.shape not in shapes for each in map(local, parameters)):
                self.warn(
                    f"{name} trains parameters that nothing keeps, so a restart would reset them; "
                    "add their module to run.keep"
                )


def _adapt(entries: dict[str, Any], objects: dict[str, Any], afresh: set[str]) -> set[str]:
    """Renames an imported file's entries, and removes the saved state of the `afresh` names.

    Returns which of those names had any.
    """
    states = entries["state"]
    if entries["origin"].get("imported"):
        match_states(states, objects)
    had: set[str] = afresh & states.keys()
    for key in ("state", "changes", "frozen"):
        for name in had:
            entries[key].pop(name, None)
    return had
