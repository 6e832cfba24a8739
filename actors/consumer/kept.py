"""The objects that survive a consumer: their state out, and back in."""

import copy
import random
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..data.packing import Packed
from ..job import JobError
from ..messages import Restoration
from ..runtime.descriptors import Descriptor
from . import settings, snapshot
from .trees import map_leaves

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def unwrap(value: Any) -> Any:
    """The module inside `torch.compile` and DistributedDataParallel."""
    while isinstance(value, torch.nn.Module):
        if isinstance(value, DistributedDataParallel):
            value = value.module
        elif "_orig_mod" in value._modules:
            value = value._modules["_orig_mod"]
        else:
            break
    return value


def has_state(value: object) -> bool:
    pair = hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")
    return pair or isinstance(value, _GENERATORS)


def state_of(value: Any) -> Any:
    match value:
        case torch.Tensor():
            return value.detach()
        case torch.Generator():
            return value.get_state()
        case np.random.Generator():
            return value.bit_generator.state
        case np.random.RandomState():
            return value.get_state(legacy=False)
        case random.Random():
            return value.getstate()
    state = value.state_dict()
    if isinstance(value, torch.nn.Module) and any("_orig_mod." in key for key in state):
        return OrderedDict((_uncompiled(key), item) for key, item in state.items())
    return state


def _uncompiled(key: str) -> str:
    return key.replace("_orig_mod.", "")


class Kept:
    def __init__(self, generation: str, device: torch.device, saved: Descriptor | None) -> None:
        self.objects: dict[str, Any] = {}
        self._generation = generation
        self._device = device
        self._constructed: dict[str, Any] = {}
        self._on_gpu: set[int] = set()
        self._saved: dict[str, Any] = snapshot.read(saved, self._note) if saved else {}
        self.run_state: dict[str, Any] = self._own(self._saved.get("run_state", {}))
        self.is_same_code = self._saved.get("generation") == generation
        self._as_saved = bytes(Packed(self.run_state)), set(self._saved.get("state", ()))

    def is_as_saved(self) -> bool:
        """Whether the code before the loop left nothing that the restored snapshot lacks."""
        return (bytes(Packed(self.run_state)), set(self.objects)) == self._as_saved

    def add(self, name: str, value: Any) -> None:
        if value is None:
            return
        value = unwrap(value)
        methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
        if not (methods or isinstance(value, (torch.Tensor, *_GENERATORS))):
            raise JobError(
                f"run.keep cannot keep {name}, a {type(value).__name__}: it takes objects with "
                "state_dict and load_state_dict, tensors and random generators. Put plain values "
                "in run.state"
            )
        self.objects[name] = value

    def of_type(self, kind: Any) -> Iterator[Any]:
        return (value for value in self.objects.values() if isinstance(value, kind))

    def parameters(self) -> Iterator[torch.Tensor]:
        yield from self.of_type(torch.Tensor)
        for module in self.of_type(torch.nn.Module):
            yield from module.parameters()
        for optimizer in self.of_type(Optimizer):
            for group in optimizer.param_groups:
                yield from group["params"]

    def capture(self) -> dict[str, Any]:
        return {
            "state": {name: state_of(value) for name, value in self.objects.items()},
            "run_state": self.run_state,
            "constructed": self._constructed,
            "generation": self._generation,
        }

    def restore(self) -> Restoration:
        for name, value in self.objects.items():
            if (constructed := settings.as_constructed(value)) is not None:
                self._constructed[name] = constructed
        saved, self._saved, done = self._saved, {}, Restoration()
        if not saved:
            return done
        edited = set()
        for name, value in self.objects.items():
            if name not in saved["state"] or (
                saved.get("imported") and saved["state"][name] is None
            ):
                done.missing.append(name)
                continue
            state, before = saved["state"][name], saved["constructed"].get(name)
            if before is not None and name in self._constructed and not self.is_same_code:
                now = self._constructed[name]
                if changes := settings.prefer_edits(name, state, value.state_dict(), before, now):
                    edited.add(id(value))
                    done.changes.extend(changes)
            self._load(name, value, state)
            done.restored.append(name)
        done.unused.extend(name for name in saved["state"] if name not in self.objects)
        if saved.get("imported") and done.missing and not done.restored:
            raise JobError(
                f"the checkpoint has none of the kept names {done.missing}; its first keys are "
                f"{done.unused[:5]}"
            )
        self._on_gpu.clear()
        if not self.is_same_code:
            self._align_schedulers(done, edited, saved.get("advance_scheduler", False))
        return done

    def _align_schedulers(self, done: Restoration, edited: set[int], advance: bool) -> None:
        optimizers = [scheduler.optimizer for scheduler in self.of_type(LRScheduler)]
        for name in done.restored:
            if not isinstance(scheduler := self.objects[name], LRScheduler):
                continue
            is_edited = bool(edited & {id(scheduler), id(scheduler.optimizer)})
            alone = optimizers.count(scheduler.optimizer) == 1
            done.changes.extend(settings.realign(name, scheduler, is_edited, alone))
            if advance and not isinstance(scheduler, ReduceLROnPlateau):
                scheduler.optimizer._opt_called = True  # type: ignore[attr-defined]
                scheduler.step()  # Without the flag, torch warns of the order of steps.

    def _note(self, view: torch.Tensor, on_gpu: bool) -> torch.Tensor:
        if on_gpu:
            self._on_gpu.add(id(view))
        return view

    def _own(self, tree: Any, fresh: Any = None) -> Any:
        """Copies the tensors out of the snapshot's buffer, which will be written again."""
        devices: set[torch.device] = set()

        def note_device(leaf: Any) -> Any:
            devices.update([leaf.device] if isinstance(leaf, torch.Tensor) else [])
            return leaf

        def own(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                on_gpu = id(leaf) in self._on_gpu or devices == {self._device}
                return leaf.to(self._device if on_gpu else "cpu", copy=True)
            if hasattr(leaf, "__dict__") and not callable(leaf):
                return copy.deepcopy(leaf)
            return leaf

        map_leaves(fresh, note_device)  # A checkpoint does not say where its tensors were.
        return map_leaves(tree, own)

    def _load(self, name: str, value: Any, state: Any) -> None:
        try:
            match value:
                case torch.Tensor():
                    _check_shape(name, state, value)
                    value.detach().copy_(state)
                case torch.Generator():
                    value.set_state(state.clone())
                case np.random.Generator():
                    value.bit_generator.state = state
                case np.random.RandomState():
                    value.set_state(state)
                case random.Random():
                    value.setstate(state)
                case torch.nn.Module():
                    self._load_module(name, value, state)
                case Optimizer():
                    _load_optimizer(value, self._own(state))
                case _:
                    value.load_state_dict(self._own(state, value.state_dict()))
        except (RuntimeError, ValueError, KeyError, TypeError, AttributeError) as error:
            if isinstance(error, JobError) or self.is_same_code:
                raise
            raise JobError(f"the saved state does not fit the kept {name}: {error}") from None

    def _load_module(self, name: str, module: torch.nn.Module, state: Any) -> None:
        fresh = module.state_dict()
        names = {_uncompiled(key): key for key in fresh}
        fitted: Any = OrderedDict()
        fitted._metadata = getattr(fresh, "_metadata", None)
        for key, item in state.items():
            key = _uncompiled(key)
            key = names.get(key) or names.get(key.removeprefix("module.")) or key
            if not key.endswith("_extra_state") and not self.is_same_code:
                _check_shape(f"{name}.{key}", item, fresh.get(key))
            # A module copies its parameters and buffers in. It may hold on to anything else.
            fitted[key] = self._own(item) if key.endswith("_extra_state") else item
        module.load_state_dict(fitted)


def _check_shape(name: str, saved: object, now: object) -> None:
    if not (isinstance(saved, torch.Tensor) and isinstance(now, torch.Tensor)):
        return
    if not torch.nn.parameter.is_lazy(now) and saved.shape != now.shape:
        raise JobError(
            f"a kept tensor's shape cannot change: {name} was {tuple(saved.shape)}, "
            f"and is now {tuple(now.shape)}"
        )


def _load_optimizer(optimizer: Optimizer, state: Any) -> None:
    optimizer.load_state_dict(state)
    # That cast the state to each parameter's dtype, which loses bits if it was kept in a wider one.
    numbers = (number for group in state["param_groups"] for number in group["params"])
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    for number, parameter in zip(numbers, parameters, strict=True):
        for key, saved in state["state"].get(number, {}).items():
            loaded = optimizer.state[parameter].get(key)
            if torch.is_tensor(saved) and torch.is_tensor(loaded) and saved.dtype != loaded.dtype:
                optimizer.state[parameter][key] = saved.to(loaded.device)
