"""The objects that survive a consumer: their state out, and back in."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from ..runtime.descriptors import Descriptor
from . import changes, finite, hyperparameters
from .objects import check_keepable, is_like, parameters_of, state_of, unwrap
from .proof import Proof
from .references import Address, replace
from .regions import is_leaf
from .restoration import Restoration
from .restoring import Restoring, fill_in_place
from .snapshot import Pickled, Reader, State


class Kept:
    def __init__(
        self,
        generation: str,
        device: torch.device,
        saved: Descriptor | None,
        warn: Callable[[str], None] = lambda text: None,
    ) -> None:
        self.objects: dict[str, Any] = {}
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
        self._saved = saved
        self._reader = Reader(saved, device) if saved else None
        self.run_state: dict[str, Any] = self._reader["run_state"] if self._reader else {}
        origin = self._reader["origin"] if self._reader else {}
        self.is_same_code = origin.get("generation") == generation
        self._as_saved = self._outline(origin.get("names", ())) if self.is_same_code else None

    def is_as_saved(self) -> bool:
        """Whether the code before the loop left nothing that the restored snapshot lacks."""
        return self.is_same_code and self._outline(self.objects) == self._as_saved

    def add(self, name: str, value: Any) -> None:
        if value is None:
            return
        value = unwrap(value)
        check_keepable(name, value)
        self.objects[name] = value
        # The next incarnation may take it from run.state too, before there is one to refer to.
        if self._is_in_run_state(value) and self.proof.can_hold(State({"value": value})):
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

    def capture(self, at_boundary: bool = True) -> State:
        """Within a step, modes, attributes and gradients are not what a step should begin with."""
        records = self._at_end or self._records()
        if not at_boundary:
            records = {name: changes.lasting(record) for name, record in records.items()}
        entries = {
            "run_state": self.run_state,
            "carried": self._carried,
            "origin": {"generation": self._generation, "names": list(self.objects)},
            "state": {name: state_of(value) for name, value in self.objects.items()},
            "constructed": self._constructed,
            "changes": records,
            "watched": self._watched,
        }
        by_value = self._carried.keys()
        if not by_value:
            return State(entries, self.addresses)
        return State(entries, {k: a for k, a in self.addresses.items() if a[0] not in by_value})

    def on_loop_ended(self) -> None:
        """What comes after the loop, such as a last `eval()`, is no change to continue with."""
        self._at_end = self._records()

    def restore(self) -> Restoration:
        for name, value in self.objects.items():
            check_keepable(name, value)  # It may have been sharded since it was kept.
            if (constructed := hyperparameters.as_constructed(value)) is not None:
                self._constructed[name] = constructed
        self._changes = changes.watch(self.objects)
        self._live = {key: part for each in self._changes.values() for key, part in each.parts()}
        self.addresses = {id(part): address for address, part in reversed(self._live.items())}
        reader, saved, self._reader, self._saved = self._reader, self._saved, None, None
        if reader is None or saved is None:
            self._watched = finite.watch(self.objects, {})
            self._warn_of_unkept_parameters()
            return Restoration()
        restoring = Restoring(self.objects, self._constructed, self.is_same_code, self._device)
        preview = Reader(saved)
        self._watched = finite.watch(self.objects, preview["watched"])
        for name, record in preview["changes"].items():
            if name in self._changes:
                state = preview["state"][name]
                self._changes[name].prepare(record, state, self._live.get, self.is_same_code)
        reader.resolve = self._resolve
        fill_in_place(self.objects, preview, reader)
        moved = reader.moved()
        entries = reader.entries()
        self._link(reader, self._live, moved, entries)
        reader.close()
        preview.close()
        return restoring.run(entries, self._changes)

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
        described = Pickled(State({"run_state": self.run_state}, self.addresses))
        return described.checksum(), set(names)

    def _warn_of_unkept_parameters(self) -> None:
        optimizers = {
            k: v for k, v in self._changes.items() if isinstance(v, changes.OptimizerChanges)
        }
        loose = {name: [p for _, p in each.trainable()] for name, each in optimizers.items()}
        if not any(loose.values()):
            return
        states = {name: state_of(v) for name, v in self.objects.items() if name not in optimizers}
        held = Pickled(State({"run_state": self.run_state, "state": states}, self.addresses))
        shapes = {leaf.shape for leaf in held.leaves}  # Another object's state may hold copies.
        for name, parameters in loose.items():
            if any(
                is_leaf(parameter) and parameter.shape not in shapes for parameter in parameters
            ):
                self.warn(
                    f"{name} trains parameters that nothing keeps, so a restart would reset them; "
                    "add their module to run.keep"
                )
