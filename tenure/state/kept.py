"""The objects that survive a consumer: their state out, and back in."""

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
from tenure.state.parts import Alone, Shards
from tenure.state.proof import Proof
from tenure.state.reader import Reader
from tenure.state.references import Address, replace
from tenure.state.regions import Place, is_leaf
from tenure.state.resharding import Resharding
from tenure.state.restoration import Restoration
from tenure.state.restoring import Restoring, fill_in_place
from tenure.state.shards import local, paths_of
from tenure.state.snapshot import Pickled, SnapshotState

_COMPARED_FROM_BYTES = 1 << 16  # A smaller frozen weight is quicker to copy.


class Kept:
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
        self.may_differ: set[str] = set()
        """Each rank gets its own back, and under another rank count all get rank 0's."""
        self.incomparable: set[str] = set()
        """Two right runs may differ in these, so `tenure check` leaves them out."""
        self.addresses: dict[int, Address] = {}
        self.proof = Proof()
        self.warn = warn
        self._generation = generation
        self._device = device
        self._constructed: dict[str, Any] = {}
        self._changes: dict[str, changes.Changes] = {}
        self._watched: finite.Watched = {}
        self._live: dict[Address, Any] = {}
        self._carried: dict[str, Any] = {}
        self._at_end: dict[str, changes.Record] | None = None
        self._leaves_out_frozen = leaves_out_frozen
        self._frozen: frozen.Constructed = {}
        self.run_state: dict[str, Any] = {}
        self.spare_states: dict[Optimizer, dict[Any, Any]] = {}
        """Optimizer state that a rehearsal has left, whose memory a restore can use."""
        self.open(saved)

    def open(self, saved: Shards | Descriptor | None) -> None:
        """Takes the snapshot that `restore` is to read. A standby learns of it late."""
        self._parts = (
            saved if isinstance(saved, Shards) else Shards({0: saved} if saved else {}, 0, Alone())
        )
        self._saved = saved = self._parts.base()
        reader = self._reader = Reader(saved, self._device) if saved else None
        held, self.run_state = self.run_state, reader["run_state"] if reader else {}
        if self.objects and type(held) is type(self.run_state) is dict:  # The loop may hold it.
            held.clear()
            held.update(self.run_state)
            self.run_state = held
        origin = reader["origin"] if reader else {}
        self.is_same_code = origin.get("generation") == self._generation
        self._as_saved = self._outline(origin.get("names", ())) if self.is_same_code else None
        for name, value in list(self.objects.items()):
            self.add(name, value, name in self.per_rank)

    def twin(self, saved: Shards | None) -> "Kept":
        """Keeps the same objects, with a memory of its own."""
        twin = Kept(self._generation, self._device, saved)
        for name, value in self.objects.items():
            twin.add(name, value, name in self.per_rank)
        return twin

    def remember(self) -> Callable[[], None]:
        """Follows `restore`. What it returns takes back the changes that no state dict has."""
        reverts = [each.remember() for each in self._changes.values()]

        def revert() -> None:
            self.reshard()
            records = self._records().values()
            for each, record in zip(reverts, records, strict=True):
                each(record)

        return revert

    def is_as_saved(self) -> bool:
        """Whether the code before the loop left nothing that the restored snapshot lacks."""
        return self.is_same_code and self._outline(self.objects) == self._as_saved

    def is_sharded(self) -> bool:
        return any(map(is_sharded, self.objects.values()))

    def add(self, name: str, value: Any, per_rank: bool = False) -> None:
        if value is None:
            return
        value = unwrap(value)
        check_keepable(name, value)
        self.objects[name] = value
        (self.per_rank.add if per_rank else self.per_rank.discard)(name)
        # The next incarnation may take it from run.state too, before there is one to refer to.
        if self._is_in_run_state(value) and self.proof.can_hold(SnapshotState({"value": value})):
            self._carried[name] = value
        if self._reader and (self._reader.references or self._reader["carried"]):
            self._link(self._reader, dict(changes.watch({name: value})[name].parts()), {})

    def of_type(self, kind: Any) -> Iterator[Any]:
        return (value for value in self.objects.values() if isinstance(value, kind))

    def parameters(self) -> Iterator[torch.Tensor]:
        yield from self.of_type(torch.Tensor)
        for module in self.of_type(torch.nn.Module):
            yield from module.parameters()
        for optimizer in self.of_type(Optimizer):
            yield from parameters_of(optimizer)

    def can_hold(self, value: Any) -> bool:
        return self.proof.can_hold_kind(value, self.addresses)

    def capture(self, at_boundary: bool = True) -> SnapshotState:
        """Within a step, modes, attributes and gradients are not what a step should begin with."""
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
        addresses, by_value = self.addresses, self._carried.keys()
        if by_value:
            addresses = {key: at for key, at in addresses.items() if at[0] not in by_value}
        pieces = (local(each).detach() for *_, each in frozen.parameters(self.objects))
        still = {Place.of(piece) for piece in pieces if piece.nbytes >= _COMPARED_FROM_BYTES}
        return SnapshotState(entries, addresses, frozen=still)

    def on_loop_ended(self) -> None:
        """What comes after the loop, such as a last `eval()`, is no change to continue with."""
        self.reshard()
        self._at_end = self._records()

    def restore(self) -> Restoration:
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
        self.addresses = {id(part): address for address, part in reversed(self._live.items())}
        reader, saved, self._reader, self._saved = self._reader, self._saved, None, None
        parts, self._parts = self._parts, Shards({}, 0, Alone())
        if reader is None or saved is None:
            self._note_frozen({}, {})
            self._watched = finite.watch(self.objects, {})
            self._warn_of_unkept_parameters()
            return Restoration()
        restoring = Restoring(self.objects, self._constructed, self.is_same_code, self._device)
        preview = Reader(saved)
        paths = paths_of(preview.entries(), preview.pieces)
        afresh = self._drop_other_ranks_state(parts, preview)
        self._note_frozen(preview["frozen"], preview["state"])
        self._watched = finite.watch(self.objects, preview["watched"])
        for name, record in preview["changes"].items():
            if name in self._changes:
                state = preview["state"][name]
                self._changes[name].prepare(record, state, self._live.get, self.is_same_code)
        resharding = Resharding(self.objects, preview, paths, self._resolve, self._device)
        resharding.run(parts, self.is_same_code)
        reader.resolve, reader.made = self._resolve, resharding.made
        fill_in_place(self.objects, preview, reader, self.spare_states)
        self.spare_states = {}
        moved: dict[int, Any] = reader.moved()
        early = [*reader.pieces]
        entries = reader.entries()
        moved |= {id(shard): reader.made[reader.numbers[id(shard)]] for shard in early}
        self._link(reader, self._live, moved, entries)
        _adapt(entries, self.objects, afresh)
        for name, states in resharding.states.items():
            entries["state"][name]["state"].update(states)
        frozen.put_back(self.objects, entries["state"], entries["frozen"])
        reader.close()
        preview.close()
        return restoring.run(entries, self._changes)

    def reshard(self) -> None:
        """After a forward pass with no backward, FSDP has others in the parameters' place."""
        modules = (part for root in self.of_type(torch.nn.Module) for part in root.modules())
        for module in modules:
            if hasattr(type(module), "reshard") and is_fsdp(module):
                module.reshard()

    def _drop_other_ranks_state(self, parts: Shards, preview: Reader) -> set[str]:
        """Returns the names that start afresh."""
        afresh = set() if parts.are_ours else self.per_rank
        if lost := sorted(_adapt(preview.entries(), self.objects, afresh)):
            self.warn(
                f"{', '.join(lost)} was kept for each of {parts.count} rank(s), so with "
                f"{parts.peers.ranks} it starts afresh"
            )
        return afresh

    def _note_frozen(self, saved: frozen.Constructed, states: dict[str, Any]) -> None:
        """Before anything is restored."""
        if self.is_same_code:
            self._frozen = saved
            return
        keys = {name: set(digests) for name, digests in saved.items()}
        for name, key, _ in frozen.parameters(self.objects) if self._leaves_out_frozen else ():
            keys.setdefault(name, set()).add(key)
        now = frozen.as_constructed(self.objects, keys)
        frozen.check(states, saved, now)
        self._frozen = now if self._leaves_out_frozen else {}

    def _records(self) -> dict[str, changes.Record]:
        return {name: each.record(self) for name, each in self._changes.items()}

    def _resolve(self, address: Address, live: dict[Address, Any] | None = None) -> Any:
        live = self._live if live is None else live
        if address[-2:-1] == ("method",) and address not in live:
            return getattr(live.get(address[:-2]), str(address[-1]), None)
        return live.get(address)

    def _link(
        self, reader: Reader, live: dict[Address, Any], others: dict[int, Any], *trees: Any
    ) -> None:
        """Puts live objects in the place of those that were read before they were at hand."""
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
            found.extend([value] if value is wanted else [])
            return value

        if not isinstance(wanted, torch.Tensor):  # A tensor's value is always saved with it.
            replace(self.run_state, note, self.objects.values())
        return bool(found)

    def _outline(self, names: Any) -> tuple[int, set[str]]:
        described = Pickled(SnapshotState({"run_state": self.run_state}, self.addresses))
        return described.checksum(), set(names)

    def _warn_of_unkept_parameters(self) -> None:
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
    """Leaves the saved state that is to be restored. Returns which of `afresh` it had."""
    states = entries["state"]
    if entries["origin"].get("imported"):
        match_states(states, objects)
    had: set[str] = afresh & states.keys()
    for key in ("state", "changes", "frozen"):
        for name in had:
            entries[key].pop(name, None)
    return had
