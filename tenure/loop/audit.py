"""The trace that `tenure check` compares: a digest of each sample and of all the state in sight.

Each line is `[step, kind, name, digest]`. The kinds are `sample`; `kept`; `unkept`, for an object
that `run.keep` would take, or `generator` if it is one; `variable`, for a plain value; and
`omitted`, for an attribute of a kept object.
"""

import json
import os
import random
import signal
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Sized
from types import FrameType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from tenure.data.digest import digest
from tenure.data.generators import GENERATORS, global_generators
from tenure.job.origin import is_users
from tenure.loop.context import RankContext
from tenure.loop.step import Step
from tenure.state.objects import has_state, modules_of, state_of, unwrap

_PLAIN = (int, float, str, list, tuple, dict, set, deque, np.ndarray, np.generic, type(None))
_LARGEST = 1 << 22  # Items in a variable. A larger one is most likely the data.

Entry = tuple[str, str, Any]


class Audit:
    def __init__(self, context: RankContext) -> None:
        self._context = context

    def before(self, step: Step) -> None:
        context = self._context
        if context.group.rank == 0 and step.number - 1 in context.assignment.kill_after:
            os.kill(os.getpid(), signal.SIGKILL)
        entries = self._named_state()
        for unit in step._work.units:
            for at, sample in enumerate(context.stager.samples(unit)):
                name = f"{at} of microbatch {unit.first}" if unit.is_bundle else unit.first + at
                entries.append(("sample", str(name), sample))
        self._write(step.number, entries)

    def after(self) -> None:
        self._write(self._context.position.step + 1, self._named_state())

    def _named_state(self) -> list[Entry]:
        rank = self._context.group.rank
        if rank and not self._context.shards:
            return []
        where = f" on rank {rank}" * bool(rank)
        return [
            (kind, name + where, value)
            for kind, name, value in self._state()
            if kind == "kept" or not rank
        ]

    def _state(self) -> Iterator[Entry]:
        kept = self._context.kept
        for name, value in kept.objects.items():
            if name not in kept.incomparable:
                yield "kept", name, state_of(value)
                yield from self._attributes(name, value)
        yield "kept", "run.state", kept.run_state
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_name != "_live":
            if is_users(frame.f_code.co_filename):
                for name, value in {**frame.f_globals, **frame.f_locals}.items():
                    yield from self._loose(name, value)
            frame = frame.f_back

    def _attributes(self, name: str, value: Any) -> Iterator[Entry]:
        if isinstance(value, torch.nn.Module):  # Its plain ones are kept.
            for prefix, module in modules_of(value):
                for key, item in vars(module).items():
                    if has_state(item) or _is_users(item):
                        yield from self._loose(f"{name}.{prefix}{key}", item)
        elif _is_users(value):
            for key, item in vars(value).items():
                if _is_small(item) or isinstance(item, GENERATORS):
                    yield "omitted", f"{name}.{key}", item

    def _loose(self, name: str, value: Any) -> Iterator[Entry]:
        """For something that the loop can see, unless it is kept."""
        kept, label = self._context.kept, f"{name} ({type(value).__name__})"
        if name.startswith("__") or id(unwrap(value)) in kept.addresses:
            return
        if has_state(value) and not isinstance(value, random.SystemRandom):
            if not any(value is each for each in global_generators()):
                yield (
                    "generator" if isinstance(value, GENERATORS) else "unkept",
                    label,
                    state_of(value),
                )
        elif _is_small(value) and value is not kept.run_state:
            yield "variable", name, value
        elif _is_users(value):
            for key, item in vars(value).items():
                if _is_small(item):
                    yield "variable", f"{name}.{key}", item

    def _write(self, step: int, entries: list[Entry]) -> None:
        with open(f"{self._context.assignment.audit}.{self._context.group.rank}", "a") as file:
            for kind, name, value in entries:
                print(json.dumps([step, kind, name, digest(value)]), file=file)


def _is_small(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return not torch.nn.parameter.is_lazy(value) and value.numel() <= _LARGEST
    if isinstance(value, np.ndarray):
        return value.size <= _LARGEST
    return isinstance(value, _PLAIN) and (
        not isinstance(value, Sized) or len(value) <= _LARGEST >> 8
    )


def _is_users(value: Any) -> bool:
    """Whether it is an instance, with attributes, of one of the user's classes or a namespace."""
    own = is_users(getattr(sys.modules.get(type(value).__module__), "__file__", None))
    return (own or isinstance(value, SimpleNamespace | Namespace)) and hasattr(value, "__dict__")
