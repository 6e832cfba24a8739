"""This module records what the loop changes in a kept object and its state dict leaves out.

For a module that is its modes, `requires_grad`, buffers that were replaced or resized, and plain
attributes. For an optimizer it is which parameters it has. For both, and for a tensor, it is
pending gradients. All but the gradients are recorded only where they differ from the object as it
entered the loop.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from tenure.state.attributes import Attributes
from tenure.state.objects import is_like, modules_of, parameters_of, persistent_buffers
from tenure.state.references import Address

Record = dict[str, Any]
Find = Callable[[Address], Any]


class ChangeContext(Protocol):
    """What recording a change needs from `Kept`."""

    addresses: dict[int, Address]
    """Of the kept objects and their parts, by `id`."""

    def can_hold(self, value: Any) -> bool: ...

    def warn(self, text: str) -> None: ...


class Changes:
    """Records and restores a kept tensor's `requires_grad` and gradient.

    It is also the base of the other recorders, and stands for objects that have nothing to record.
    """

    def __init__(self, name: str, value: Any) -> None:
        self.name = name
        self._value = value
        self._trained = {key: tensor.requires_grad for key, tensor in self.trainable()}

    def trainable(self) -> Iterator[tuple[str, torch.Tensor]]:
        if isinstance(self._value, torch.Tensor) and self._value.is_leaf:
            yield "", self._value

    def parts(self) -> Iterator[tuple[Address, Any]]:
        """What saved state may refer to."""
        yield (self.name,), self._value

    def record(self, context: ChangeContext) -> Record:
        trained, gradients = {}, {}
        for key, tensor in self.trainable():
            if tensor.requires_grad != self._trained.get(key, True):
                trained[key] = tensor.requires_grad
            if tensor.grad is not None:
                gradients[key] = tensor.grad
        return {"requires_grad": trained, "gradients": gradients}

    def prepare(self, record: Record, saved: Any, find: Find, same_code: bool) -> None:
        """Gives the object the form that its saved state has."""

    def restore(self, record: Record, same_code: bool) -> list[str]:
        """Follows the loading of its state. Returns the edits that won over the record."""
        for key, tensor in self.trainable():
            tensor.requires_grad = record["requires_grad"].get(key, tensor.requires_grad)
            saved = record["gradients"].get(key)
            if saved is None or tensor.shape != saved.shape:
                tensor.grad = None
            elif tensor.grad is not None and is_like(tensor.grad, saved) and not saved.is_sparse:
                tensor.grad.detach().copy_(saved)
            else:
                tensor.grad = saved.to(tensor.device, getattr(tensor, "grad_dtype", tensor.dtype))
        return []

    def remember(self) -> Callable[[Record], None]:
        """What it returns takes back the changes in a later record."""
        return self._revert

    def _revert(self, record: Record) -> None:
        for key, tensor in self.trainable():
            tensor.requires_grad = self._trained.get(key, tensor.requires_grad)


class ModuleChanges(Changes):
    """Records and restores a kept module's modes, buffers, attributes and gradients."""

    def __init__(self, name: str, root: torch.nn.Module) -> None:
        self._modules = dict(modules_of(root))
        super().__init__(name, root)
        self._modes = {prefix: module.training for prefix, module in self._modules.items()}
        self._buffers = dict(self._persistent_buffers())
        self._forms = {key: _form(buffer) for key, buffer in self._buffers.items()}
        registered = set(map(id, (*root.parameters(), *self._buffers.values())))
        self._attributes = {
            prefix: Attributes(f"{name}.{prefix}"[:-1], module, registered)
            for prefix, module in self._modules.items()
            if not isinstance(module, torch.jit.ScriptModule)
        }

    def trainable(self) -> Iterator[tuple[str, torch.Tensor]]:
        seen = set()
        for prefix, module in self._modules.items():
            for key, parameter in module._parameters.items():
                if parameter is not None and parameter.is_leaf and id(parameter) not in seen:
                    seen.add(id(parameter))
                    yield prefix + key, parameter

    def parts(self) -> Iterator[tuple[Address, Any]]:
        yield from super().parts()
        yield from (((self.name, "module", key), part) for key, part in self._modules.items())
        yield from (((self.name, "parameter", key), part) for key, part in self.trainable())
        for (prefix, key), buffer in self._buffers.items():
            yield (self.name, "buffer", prefix + key), buffer
        for prefix, attributes in self._attributes.items():
            for key, number, tensor in attributes.tensors():
                yield (self.name, "attribute", prefix + key, number), tensor

    def record(self, context: ChangeContext) -> Record:
        self._modules = dict(modules_of(self._value))
        modes = {
            prefix: module.training
            for prefix, module in self._modules.items()
            if module.training != self._modes.get(prefix, True)
        }
        replaced = {
            key: (self._forms.get(key), _form(buffer))
            for key, buffer in self._persistent_buffers()
            if buffer is not self._buffers.get(key) or buffer.shape != self._forms[key][0]
        }
        attributes = dict(self._changed_attributes(context))
        own = {"training": modes, "buffers": replaced, "attributes": attributes}
        return super().record(context) | own

    def prepare(self, record: Record, saved: Any, find: Find, same_code: bool) -> None:
        for (prefix, key), (was, now) in record.get("buffers", {}).items():
            held = self._buffers.get((prefix, key))
            unedited = same_code or self._forms.get((prefix, key)) in (was, now)
            if unedited and prefix in self._modules and prefix + key in saved:
                shape, dtype, device = now
                device = held.device if held is not None else _own_device(device)
                self._modules[prefix]._buffers[key] = torch.empty(shape, dtype=dtype, device=device)

    def restore(self, record: Record, same_code: bool) -> list[str]:
        edits = super().restore(record, same_code)
        for prefix, training in record.get("training", {}).items():
            if prefix in self._modules:  # What else `train()` does shows in the other state.
                self._modules[prefix].training = training
        for prefix, changes in record.get("attributes", {}).items():
            if prefix in self._attributes:
                edits += self._attributes[prefix].restore(changes, same_code)
        return edits

    def remember(self) -> Callable[[Record], None]:
        attributes = {prefix: each.remember() for prefix, each in self._attributes.items()}

        def revert(record: Record) -> None:
            self._revert(record)
            for prefix in record["training"].keys() & self._modes.keys():
                self._modules[prefix].training = self._modes[prefix]
            for (prefix, key), (was, _) in record["buffers"].items():
                held = self._buffers.get((prefix, key))
                self._modules[prefix]._buffers[key] = held if held is None else held.resize_(was[0])
            for prefix, changes in record["attributes"].items():
                attributes[prefix](changes["was"])

        return revert

    def _changed_attributes(self, context: ChangeContext) -> Iterator[tuple[str, Record]]:
        for prefix, attributes in self._attributes.items():
            if (changes := attributes.changes(context.can_hold)) == {}:
                continue
            # An attribute may say that a hook or a layer is there, which it then would not be.
            inside = (each for key, each in self._attributes.items() if key.startswith(prefix))
            if changes is None or any(each.is_rebuilt() for each in inside):
                context.warn(
                    f"the loop gave {f'{self.name}.{prefix}'[:-1]} a hook, a submodule or an "
                    "attribute that cannot be saved, so a restart resets all its plain attributes"
                )
            else:
                yield prefix, changes

    def _persistent_buffers(self) -> Iterator[tuple[tuple[str, str], torch.Tensor]]:
        for prefix, module in self._modules.items():
            if module._buffers and not isinstance(module, torch.jit.ScriptModule):
                yield from (((prefix, key), buffer) for key, buffer in persistent_buffers(module))


def _form(buffer: torch.Tensor) -> tuple[tuple[int, ...], torch.dtype, str]:
    return tuple(buffer.shape), buffer.dtype, buffer.device.type


def _own_device(kind: str) -> torch.device:
    """A checkpoint from a GPU may be continued without one."""
    return torch.device(kind if torch.cuda.is_initialized() else "cpu")


class OptimizerChanges(Changes):
    """Records and restores which parameters are in each of a kept optimizer's groups."""

    def __init__(self, name: str, optimizer: Optimizer, kept: set[int]) -> None:
        self._kept = kept
        super().__init__(name, optimizer)
        self._groups = [list(group["params"]) for group in optimizer.param_groups]
        self._ids = self._present_ids()

    def trainable(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The parameters that no kept module or tensor answers for."""
        for number, parameter in enumerate(parameters_of(self._value)):
            if id(parameter) not in self._kept and parameter.is_leaf:
                yield str(number), parameter

    def parts(self) -> Iterator[tuple[Address, Any]]:
        yield from super().parts()
        for number, group in enumerate(self._value.param_groups):
            for key, value in group.items():
                if isinstance(value, torch.Tensor):
                    yield (self.name, "group", number, key), value
        for number, parameter in enumerate(parameters_of(self._value)):
            yield (self.name, "parameter", number), parameter
            for key, value in self._value.state.get(parameter, {}).items():
                if isinstance(value, torch.Tensor):
                    yield (self.name, "state", number, key), value

    def record(self, context: ChangeContext) -> Record:
        record = super().record(context)
        if self._present_ids() != self._ids:
            groups = self._value.param_groups
            now = [[context.addresses.get(id(p)) for p in group["params"]] for group in groups]
            record["groups"] = list(map(len, self._groups)), now
        return record

    def prepare(self, record: Record, saved: Any, find: Find, same_code: bool) -> None:
        was, now = record.get("groups", (None, ()))
        wanted = [[address and find(address) for address in group] for group in now]
        if was != list(map(len, self._groups)) or any(p is None for g in wanted for p in g):
            return  # The code has added them itself. If not, loading the state will say so.
        groups = self._value.param_groups
        groups += [{**self._value.defaults, "params": []} for _ in wanted[len(groups) :]]
        del groups[len(wanted) :]
        for group, parameters in zip(groups, wanted, strict=True):
            group["params"][:] = parameters

    def _revert(self, record: Record) -> None:
        super()._revert(record)
        groups = self._value.param_groups
        del groups[len(self._groups) :]
        for group, parameters in zip(groups, self._groups, strict=True):
            group["params"][:] = parameters

    def _present_ids(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in self._value.param_groups]


def lasting(record: Record) -> Record:
    """The part of a record that holds within a step too."""
    return {**record, "gradients": {}, "training": {}, "attributes": {}}


def watch(objects: Mapping[str, Any]) -> dict[str, Changes]:
    """Notes each object as it is now. Those that own parameters come first."""
    watched: dict[str, Changes] = {}
    for name, value in objects.items():
        if not isinstance(value, Optimizer):
            kind = ModuleChanges if isinstance(value, torch.nn.Module) else Changes
            watched[name] = kind(name, value)
    kept = {id(tensor) for changes in watched.values() for _, tensor in changes.trainable()}
    for name, value in objects.items():
        if isinstance(value, Optimizer):
            watched[name] = OptimizerChanges(name, value, kept)
    return watched
