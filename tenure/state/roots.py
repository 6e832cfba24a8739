"""This module gathers the places from which all of a job's state can be reached.

They are the named objects, the variables of the user's running functions, the user's modules,
`run.state` and torch's global switches. The tracker takes them as plain dicts. So `read` copies the
variables and the switches into those before a capture, and `write` copies them back after a
restore.
"""

import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.modules.module as modules

from tenure.actors.template.code import importer
from tenure.job.interruptions import raise_if_interruption
from tenure.state import devices
from tenure.state.headers import Headers
from tenure.state.scope import Scope
from tenure.state.tracking import interpreter
from tenure.state.tracking.savers.cuda import is_from_pool, stream_of

NAMED = ""
"""The root of the named objects. It adds nothing to their paths."""
RUN = "run"
HEADERS = "for"
"""The root of what the headers of the running loops hold."""
_JOB_MODULE = "globals()"  # The job's file may have another name when the run is continued.

Switch = tuple[Callable[[], Any], Callable[[Any], object]]


def _attribute(owner: Any, name: str) -> Switch:
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


def _determinism() -> tuple[bool, bool]:
    is_on = torch.are_deterministic_algorithms_enabled()
    return is_on, torch.is_deterministic_algorithms_warn_only_enabled()


def _library(prefer: Callable[..., Any]) -> Switch:
    return lambda: prefer().name.lower(), prefer


def _current_gpu() -> int:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


def _set_current_gpu(index: int) -> None:
    """Unlike `torch.cuda.set_device`, it makes no context."""
    if index < torch.cuda.device_count():
        torch.cuda.init()
        torch.cuda._maybe_exchange_device(index)


def _current_streams() -> tuple[tuple[int, int], ...]:
    """Returns each current stream that is no default: its GPU from the current one, and its ID."""
    streams = filter(is_from_pool, map(torch.cuda.current_stream, devices.in_use()))
    return tuple((each.device_index - _current_gpu(), each.stream_id) for each in streams)


def _set_current_streams(streams: tuple[tuple[int, int], ...]) -> None:
    current = _current_gpu()
    wanted = dict.fromkeys(devices.in_use(), 0) | {current + at: each for at, each in streams}
    for index in filter(range(torch.cuda.device_count()).__contains__, wanted):
        torch.cuda.set_stream(stream_of(index, wanted[index]))  # This makes its GPU current.
    _set_current_gpu(current)


_cuda, _cudnn = torch.backends.cuda, torch.backends.cudnn
_SWITCHES: dict[str, Switch] = {
    "default_dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "grad_enabled": (torch.is_grad_enabled, torch._C._set_grad_enabled),
    "anomaly_detection": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "num_threads": (torch.get_num_threads, torch.set_num_threads),
    "deterministic_algorithms": (
        _determinism,
        lambda both: torch.use_deterministic_algorithms(both[0], warn_only=both[1]),
    ),
    "float32_matmul_precision": (
        torch.get_float32_matmul_precision,
        torch.set_float32_matmul_precision,
    ),
    "flash_sdp": (_cuda.flash_sdp_enabled, _cuda.enable_flash_sdp),
    "mem_efficient_sdp": (_cuda.mem_efficient_sdp_enabled, _cuda.enable_mem_efficient_sdp),
    "math_sdp": (_cuda.math_sdp_enabled, _cuda.enable_math_sdp),
    "cudnn_sdp": (_cuda.cudnn_sdp_enabled, _cuda.enable_cudnn_sdp),
    "math_sdp_reduction": (
        _cuda.fp16_bf16_reduction_math_sdp_allowed,
        _cuda.allow_fp16_bf16_reduction_math_sdp,
    ),
    "blas_library": _library(_cuda.preferred_blas_library),
    "linalg_library": _library(_cuda.preferred_linalg_library),
    "current_gpu": (_current_gpu, _set_current_gpu),
    "current_streams": (_current_streams, _set_current_streams),
    "mkldnn": _attribute(torch.backends.mkldnn, "enabled"),
    **{
        f"cudnn.{name}": _attribute(_cudnn, name)
        for name in ("enabled", "benchmark", "deterministic", "allow_tf32", "benchmark_limit")
    },
    **{
        name: _attribute(_cuda.matmul, name)
        for name in (
            "allow_fp16_reduced_precision_reduction",
            "allow_bf16_reduced_precision_reduction",
            "allow_fp16_accumulation",
        )
        if hasattr(_cuda.matmul, name)
    },
}
# Newer versions of torch have these beside `allow_tf32`.
if hasattr(torch.backends, "fp32_precision"):
    _PRECISIONS = {"": torch.backends, "matmul.": _cuda.matmul, "cudnn.": _cudnn}
    _PRECISIONS |= {f"cudnn.{name}.": getattr(_cudnn, name) for name in ("conv", "rnn")}
    _SWITCHES |= {
        f"{prefix}fp32_precision": _attribute(owner, "fp32_precision")
        for prefix, owner in _PRECISIONS.items()
    }


def _read_switches() -> Iterator[tuple[str, Any]]:
    for name, (read, _) in _SWITCHES.items():
        try:
            yield name, read()
        except RuntimeError as error:
            raise_if_interruption(error)
            # Torch will not read the older TF32 flags once the newer are set.
            continue


def switches_put_back() -> Callable[[], None]:
    """Returns a function that sets torch's global switches to what they are now."""
    wanted = dict(_read_switches())

    def put_back() -> None:
        for name, value in list(_read_switches()):
            if wanted.get(name, value) != value:
                _SWITCHES[name][1](wanted[name])

    return put_back


def _analyse_train() -> None:
    """Reads the code of `train` in the template, so that no restart has to."""
    if code := getattr(importer.job and importer.job.train, "__code__", None):
        interpreter.live_names(code, 0)


os.register_at_fork(before=_analyse_train)


class Roots:
    """The roots of one rank's state. `tree` is what the tracker takes.

    Without a `scope`, only the named objects and `run.state` are roots.
    """

    def __init__(
        self,
        named: dict[str, Any],
        scope: Scope | None,
        is_rebuilt_by_hand: bool = False,
    ) -> None:
        self.tree: dict[str, Any] = {NAMED: named}
        self.cells: list[types.CellType] = []
        """The running functions' own cells, whose contents are saved as their variables."""
        self._has_scope = scope is not None
        self._scope = scope or Scope(None)
        self._at_first: dict[str, tuple[int, set[str]]] = {}
        """Where each function stood as the loop was entered, and which variables it had bound."""
        self._live: dict[str, frozenset[str]] = {}
        """For each function, the variables that it may read after a boundary."""
        for name, frame in self._scope.frames().items():
            cells = interpreter.cells(frame)
            self.cells += cells.values()
            self.tree |= {name: {}, f"{name}.cells": cells}
            self._live[name] = frozenset()
            self._at_first[name] = frame.f_lasti, set(interpreter.variables(frame))
        if scope:
            hooks = {
                k: v for k, v in vars(modules).items() if k.startswith("_global_") and "hooks" in k
            }
            self.tree |= {"torch": {}, "torch.nn": hooks}
        self.tree[RUN] = {}
        self.headers = Headers(self._scope.outermost, is_rebuilt_by_hand)
        if self.headers.values:
            self.tree[HEADERS] = self.headers.values

    def read(self, run_state: dict[str, Any], at_boundary: bool = True) -> None:
        """Brings the tree up to date. Within a step it reads the variables of the last boundary."""
        for name, frame in self._scope.frames().items():
            if name in self._live:
                if at_boundary:
                    self._live[name] |= self._scope.live_names(frame)
                found = interpreter.variables(frame)
                self.tree[name].clear()
                self.tree[name].update({k: v for k, v in found.items() if k in self._live[name]})
        if self._has_scope:
            self.tree["torch"].update(_read_switches())
            for name in sorted(importer.sources.keys() & sys.modules.keys()):
                self.tree.setdefault(
                    _JOB_MODULE if name == importer.module else name, sys.modules[name]
                )
        self.tree[RUN]["state"] = run_state
        self._scope.read(self.tree)

    def let_go(self) -> None:
        """Drops the copies of the variables, so that they do not keep a step's tensors alive."""
        for name in self._live:
            self.tree[name].clear()
        self._scope.let_go()

    def write(self) -> dict[str, Any]:
        """Gives the variables and the switches the tree's values, and returns `run.state`."""
        for name, frame in self._scope.frames().items():
            if name in self._live:
                now, wanted = interpreter.variables(frame), self.tree[name]
                lasti, bound = self._at_first[name]
                gone = (self._live[name] & now.keys()) - wanted.keys()
                # Other variables cannot be unbound safely, so one that was deleted becomes None.
                unbound = gone - bound if frame.f_lasti == lasti else frozenset()
                interpreter.unbind(frame, unbound)
                interpreter.assign(frame, dict.fromkeys(gone - unbound) | wanted)
        if self._has_scope:
            wanted = self.tree["torch"]
            for name, value in list(_read_switches()):
                if wanted.get(name, value) != value:
                    _SWITCHES[name][1](wanted[name])
        self.headers.write()
        self._scope.write(self.tree)
        state: dict[str, Any] = self.tree[RUN]["state"]
        return state
