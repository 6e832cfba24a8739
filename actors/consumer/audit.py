"""The trace that `tenure check` compares: a digest of each sample and of all the state in sight."""

import hashlib
import json
import os
import signal
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import numpy as np
import torch

from ..data.packing import bytes_of, fresh_bytes
from ..runtime.errors import is_ours
from .host import Host
from .kept import has_state, state_of, unwrap
from .step import Step


class Audit:
    def __init__(self, host: Host) -> None:
        self._host = host

    def before(self, step: Step) -> None:
        host = self._host
        if host.group.rank == 0 and step.number - 1 in host.setting.kill_after:
            os.kill(os.getpid(), signal.SIGKILL)
        entries = list(self._state())
        for ids in step._parts:
            unit = host.unit(ids.start)
            slots = (slot for first, count in unit.runs for slot in range(first, first + count))
            for sample_id, slot in zip(ids, slots, strict=True):
                sample = host.stager.ring.sample(slot, fresh_bytes)
                entries.append(("sample", str(sample_id), sample))
        self._write(step.number, entries)

    def after(self) -> None:
        self._write(self._host.position.step + 1, list(self._state()))

    def _state(self) -> Iterator[tuple[str, str, Any]]:
        kept = self._host.kept
        if self._host.group.rank:
            return
        yield from (("kept", name, state_of(value)) for name, value in kept.objects.items())
        yield "kept", "run.state", kept.run_state
        known = {id(part) for module in kept.of_type(torch.nn.Module) for part in module.modules()}
        known |= {id(value) for value in kept.objects.values()}
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_name != "_live":
            if not is_ours(frame.f_code.co_filename):
                for name, value in {**frame.f_globals, **frame.f_locals}.items():
                    if has_state(value) and id(unwrap(value)) not in known:
                        yield "unkept", f"{name} ({type(value).__name__})", state_of(value)
            frame = frame.f_back

    def _write(self, step: int, entries: list[tuple[str, str, Any]]) -> None:
        with open(f"{self._host.setting.audit}.{self._host.group.rank}", "a") as file:
            for kind, name, value in entries:
                digest = hashlib.sha256()
                for piece in _pieces(value):
                    digest.update(piece)
                print(json.dumps([step, kind, name, digest.hexdigest()]), file=file)


def _pieces(value: Any, depth: int = 0) -> Iterator[bytes]:
    """Bytes that depend on the value alone. A pickle's depend on which objects are shared too."""
    if isinstance(value, torch.Tensor):
        yield repr((value.dtype, value.shape)).encode() + bytes_of(value.to_dense()).tobytes()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield repr((value.dtype, value.shape)).encode() + value.tobytes()
    elif isinstance(value, str | bytes | int | float | complex | np.generic | None):
        yield repr(value).encode()
    elif depth > 16 or callable(value):
        yield type(value).__name__.encode()
    elif isinstance(value, Mapping):
        yield from _pieces(sorted(value.items(), key=lambda item: repr(item[0])), depth + 1)
    elif isinstance(value, list | tuple | set | np.ndarray):
        for item in value:
            yield from _pieces(item, depth + 1)
    else:
        yield from _pieces(value.__getstate__(), depth + 1)
