"""This module tells a script's evaluations from its training, for the report and the status.

A script never says that it evaluates. A *span* is a stretch of a step that may be an evaluation. It
opens when a module is put in eval mode, or when a loop iterates with gradients off, and it closes
when that is undone or the step ends. It is an evaluation if a forward pass runs in it, unless:

- an update is made in it, as with a frozen batch norm; or
- such spans come before the update in one step after another, as a teacher's or a GAN's do.

A forward pass is seen by a profile function, which removes itself at the first one. Hooks on the
modules would slow each call down, and change what `torch.compile` compiles. All the spans of one
step count as one evaluation. Nothing but the accounts depends on any of this.
"""

import functools
import os
import sys
import time
from types import CodeType, FrameType
from typing import Any

import attrs
import torch
from torch.compiler import is_dynamo_compiling

from tenure.scripts.engine import hooks

_FORWARD_FUNCTIONS = ("_call_impl", "forward", "compile_wrapper", "_fn")
"""The last two are what newer and older releases of torch call a compiled function's wrapper."""
_MOST_EVENTS = 500_000
"""A span with so many calls and returns is taken to have a forward pass, to bound the cost."""
_SETTLED = 16
"""After so many spans in a row with the same answer, a line's spans are no longer looked into."""

Site = tuple[CodeType, int]


@attrs.define
class _EvaluationSpan:
    site: Site
    module: torch.nn.Module | None
    """The module that is in eval mode, or None for a loop with gradients off."""
    began_s: float
    seen_s: float
    """The last time at which the span was known to go on."""
    has_forward: bool = False
    is_looked_into: bool = False


class EvaluationWatch:
    """Follows the spans of one rank, and adds up those that are evaluations."""

    def __init__(self) -> None:
        self._span: _EvaluationSpan | None = None
        self._streaks: dict[Site, int] = {}
        """How many spans in a row have had a forward pass, or if negative, have had none."""
        self._events = 0
        self._after_update: list[float] = []
        self._before_update: list[float] = []
        """The seconds of this step's closed spans, which an update has not, or has, followed."""
        self._was_before_update = True

    def install(self) -> None:
        """Makes this the watch that hears of the script's loops and modules."""
        _patch_train()
        hooks.watcher = self

    def on_mode(self, module: torch.nn.Module, is_training: bool, frame: FrameType) -> None:
        """The frame is about to put a module in training mode, or in eval mode."""
        span = self._span
        if is_training:
            if span and span.module is module:
                self._close()
        elif module.training and (span is None or span.module is None):
            caller = frame.f_back if frame.f_code.co_name == "eval" and frame.f_back else frame
            self._open((caller.f_code, caller.f_lineno), module)

    def on_iteration(self, frame: FrameType) -> None:
        """A loop begins an iteration, with gradients off or while a span is open."""
        span = self._span
        if span and span.module is not None:
            if span.module.training:  # Lightning sets the attribute, and calls no method.
                self._close()
        elif torch.is_grad_enabled():
            self._close()
        elif span and (span.has_forward or span.is_looked_into):
            span.seen_s = time.perf_counter()
        elif (site := (frame.f_code, frame.f_lineno)) != (span and span.site):
            self._open(site, None)

    def on_update(self) -> None:
        if span := self._span:
            is_over = torch.is_grad_enabled() if span.module is None else span.module.training
            if is_over:
                self._close(span.seen_s)
            else:
                self._drop()
        self._before_update += self._after_update
        self._after_update.clear()

    def take_step(self) -> float | None:
        """Ends the step, and returns for how long it has evaluated, or None if it has not."""
        self._close()
        spans = self._after_update + ([] if self._was_before_update else self._before_update)
        self._was_before_update = bool(self._before_update)
        self._after_update, self._before_update = [], []
        return sum(spans) if spans else None

    def forget_set_up(self) -> None:
        """Drops the spans so far. The next step has none before it to be compared with."""
        self.take_step()
        self._was_before_update = True

    def _open(self, site: Site, module: torch.nn.Module | None) -> None:
        self._close()
        now_s, streak = time.perf_counter(), self._streaks.get(site, 0)
        span = self._span = _EvaluationSpan(site, module, now_s, now_s)
        hooks.is_watching = True
        if abs(streak) >= _SETTLED:
            span.has_forward = streak > 0
        elif sys.getprofile() is not None:  # The script is being profiled, so we cannot look.
            span.has_forward = module is not None or streak > 0
        else:
            span.is_looked_into, self._events = True, 0
            sys.setprofile(self._look)

    def _look(self, frame: FrameType, event: str, argument: Any) -> None:
        self._events += 1
        span, code = self._span, frame.f_code
        # A compiled function is seen at its wrapper, so the compiler never meets this one.
        is_forward = event == "call" and code.co_name in _FORWARD_FUNCTIONS
        if span and (is_forward or self._events > _MOST_EVENTS):
            _stop_looking()
            span.has_forward = span.module is not None or not torch.is_grad_enabled()

    def _close(self, ended_s: float | None = None) -> None:
        if (span := self._drop()) and span.has_forward:
            self._after_update.append((ended_s or time.perf_counter()) - span.began_s)

    def _drop(self) -> _EvaluationSpan | None:
        span, self._span, hooks.is_watching = self._span, None, False
        if span and span.is_looked_into:
            _stop_looking()
            streak = self._streaks.get(span.site, 0)
            self._streaks[span.site] = (
                max(streak, 0) + 1 if span.has_forward else min(streak, 0) - 1
            )
        return span

    def give_way(self) -> None:
        """Stops looking for a forward pass, in a span so long that it is taken to have one."""
        if self._span and _stop_looking():
            self._span.has_forward = True


def _stop_looking() -> bool:
    """Removes the profile function if it is a watch's, and returns whether it was."""
    is_ours = isinstance(getattr(sys.getprofile(), "__self__", None), EvaluationWatch)
    if is_ours:
        sys.setprofile(None)
    return is_ours


@functools.cache
def _patch_train() -> None:
    """`Module.eval` calls `train` too. The wrapper is a plain function, which Dynamo can trace."""
    original = torch.nn.Module.train

    @functools.wraps(original)
    def train(self: torch.nn.Module, mode: bool = True) -> torch.nn.Module:
        if not is_dynamo_compiling() and hooks.watcher and hooks.is_watched():
            hooks.watcher.on_mode(self, mode, sys._getframe(1))
        return original(self, mode)

    torch.nn.Module.train = train  # type: ignore[method-assign,assignment]
    os.register_at_fork(after_in_child=_stop_looking)
