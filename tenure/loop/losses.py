"""This module checks that a recovery is exact, by comparing the losses of the replayed steps.

Each recent microbatch's loss is kept in shared memory that outlives the consumer. It is filed under
its step and its number in the step, with a tag for the code and the split that gave it. A replay
under other code or another split finds another tag, and so no loss to compare with.
"""

import math
import mmap
import os
import struct
from collections import deque
from collections.abc import Callable

import torch

from tenure.actors.runtime.descriptors import Descriptor
from tenure.data.seeds import derive
from tenure.job import wording
from tenure.loop.protocol import Assignment

_ENTRY = struct.Struct("dQ")  # The tag comes last, so that half an entry is no entry.
_STEPS = 2048  # A later step's losses overwrite those of this many steps before.
_CALLS = 32  # Only a step's first losses are filed.
_RANK_BYTES = _STEPS * _CALLS * _ENTRY.size
# How far kernels that are not deterministic may move a loss. On a GPU their effect grows as
# the steps are replayed, but the first step's forward pass starts from the very same weights.
_CPU_TOLERANCE = 1e-6
_GPU_TOLERANCE = 1e-4
_GPU_LATER_TOLERANCE = 2e-2
# A gradient scaler, or the loop itself, may rightly pass over a loss that is not finite. Only this
# many steps in a row show that it has reached the weights.
_DIVERGED_STEPS = 3


class Losses:
    """Files one rank's losses, and warns once if they diverge, or differ in a replay."""

    def __init__(
        self, memory: Descriptor, assignment: Assignment, rank: int, warn: Callable[[str], None]
    ) -> None:
        self.compared = self.differing = 0
        size_bytes = len(assignment.own_ranks) * _RANK_BYTES
        if os.fstat(memory.fileno()).st_size < size_bytes:
            os.ftruncate(memory.fileno(), size_bytes)
        offset = assignment.own_ranks.index(rank) * _RANK_BYTES
        self._data = mmap.mmap(memory.fileno(), _RANK_BYTES, offset=offset)
        self._tag = derive(
            assignment.attempt.generation,
            assignment.ranks,
            assignment.attempt.microbatch or 0,
            rank,
        )
        self._first_step = assignment.attempt.start.step + 1
        self._where = f" on rank {rank}" if assignment.ranks > 1 else ""
        self._warn = warn
        self._step = self._call = 0
        self._not_finite: list[tuple[int, float]] = []
        """The latest steps in a row that had a loss which is not finite, each with that loss."""
        self._has_diverged = False
        self._arriving: deque[tuple[int, int, torch.Tensor, torch.cuda.Event]] = deque()
        """The losses on their way from a GPU: the step, the call, the copy and its event."""

    def note(self, step: int, loss: torch.Tensor) -> None:
        """Takes the step's next loss. It never waits for a GPU, whose loss is filed later."""
        self._call = self._call + 1 if step == self._step else 0
        self._step = step
        if loss.numel() != 1 or not loss.is_floating_point():
            return
        if not loss.is_cuda:
            self._file(step, self._call, loss, on_gpu=False)
        elif not torch.cuda.is_current_stream_capturing():
            copy = loss.detach().to("cpu", non_blocking=True)
            # In a model that spans several GPUs, the loss need not be on the current one.
            arrived = torch.cuda.current_stream(loss.device).record_event()
            self._arriving.append((step, self._call, copy, arrived))
            self.collect()

    def collect(self, wait: bool = False) -> None:
        """Files the losses that have arrived from the GPU, or with `wait` all of them."""
        while self._arriving and (wait or self._arriving[0][3].query()):
            step, call, loss, arrived = self._arriving.popleft()
            arrived.synchronize()
            self._file(step, call, loss, on_gpu=True)

    def _file(self, step: int, call: int, loss: torch.Tensor, on_gpu: bool) -> None:
        value = loss.item()
        if not math.isfinite(value):
            self._on_not_finite(step, value)
        if call >= _CALLS:
            return
        at = (step % _STEPS * _CALLS + call) * _ENTRY.size
        tag = self._tag ^ step
        before, filed_tag = _ENTRY.unpack_from(self._data, at)
        _ENTRY.pack_into(self._data, at, value, tag)
        if filed_tag == tag:
            self._compare(step, before, value, self._tolerance(step, loss.dtype, on_gpu))

    def _on_not_finite(self, step: int, value: float) -> None:
        if not self._not_finite or self._not_finite[-1][0] < step - 1:
            self._not_finite = [(step, value)]
        elif self._not_finite[-1][0] < step and not self._has_diverged:
            self._not_finite.append((step, value))
        if len(self._not_finite) == _DIVERGED_STEPS and not self._has_diverged:
            self._has_diverged = True
            first, was = self._not_finite[0]
            self._warn(
                f"the loss is {was} in step {first}{self._where}, and has not been finite since. "
                "`tenure rewind STEP` takes the run back, and "
                f"{wording.policy('loss_limit', 'LIMIT')} ends such a step before it reaches the "
                "weights"
            )

    def _tolerance(self, step: int, dtype: torch.dtype, on_gpu: bool) -> float:
        lenient = torch.is_deterministic_algorithms_warn_only_enabled()
        if torch.are_deterministic_algorithms_enabled() and not lenient:
            return 0.0
        gpu = _GPU_TOLERANCE if step == self._first_step else _GPU_LATER_TOLERANCE
        return max(gpu if on_gpu else _CPU_TOLERANCE, torch.finfo(dtype).eps)

    def _compare(self, step: int, before: float, now: float, tolerance: float) -> None:
        self.compared += 1
        if math.isclose(before, now, rel_tol=tolerance) or (math.isnan(before) and math.isnan(now)):
            return
        self.differing += 1
        if self.differing == 1:
            self._warn(
                f"the recovery is not exact: a loss in step {step}{self._where} was {before:.9g} "
                f"before the restart, and is {now:.9g} now. The loop depends on something that "
                "Tenure has not restored, such as the clock, a server or a library's globals; "
                "`tenure check` helps to find it"
            )
