"""This module tells what kind of failure an exception from `train` is.

The supervisor decides by that `FailureKind` alone, so all matching on the wording of errors is done
here. Torch and the CUDA libraries report most lacks of memory and lost connections as a
`RuntimeError`.
"""

import re

import torch
import torch.distributed as dist

from tenure.actors.consumer.protocol import Failed
from tenure.actors.phases import Phase
from tenure.actors.runtime.errors import Fault
from tenure.data.slots.memory import free_bytes
from tenure.job.complaints import complaint_of, error_behind
from tenure.job.errors import FailureKind, JobError, Refused
from tenure.job.interruptions import interruption_behind
from tenure.loop.calls import PeerFailed
from tenure.loop.passes import LossLimitExceeded

_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}
_SIZE = rf"([\d.]+) ({'|'.join(_UNITS)})"
_GPU_REFUSAL = re.compile(rf"Tried to allocate {_SIZE}.*? of which {_SIZE} is free", re.DOTALL)
_GPU_ALLOWANCE = re.compile(
    rf"{_SIZE} allowed; Of the allocated memory {_SIZE} is allocated.*? {_SIZE} is reserved"
)
_CPU_REFUSAL = re.compile(r"DefaultCPUAllocator: .*you tried to allocate (\d+) bytes")
_GPU_FULL = re.compile(
    r"(CUDA error|CUDA driver error|Triton Error \[CUDA\]): out of memory"
    r"|Cuda failure (2 )?'out of memory'"  # NCCL
    r"|CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_(ALLOC_FAILED|\w*DEVICE_ALLOCATION_FAILED)"
    r"|CUFFT_ALLOC_FAILED|CUDA_ERROR_OUT_OF_MEMORY"
)
_CONNECTION = re.compile(r"gloo.*(Connection|Socket|Broken pipe)|remote process exited", re.I)
# Torch raises another process's error again with the whole traceback as its message.
_RAISED_AGAIN = re.compile(r"Caught (\w+) (in .+)\.\nOriginal (?s:.*)\n([\w.<>]*\1\b.*)")


def describe(error: BaseException, phase: Phase) -> Failed:
    """Returns the message that reports this error, which was raised in this phase."""
    error = error_behind(error)
    if isinstance(error, JobError):  # It would end the run, so it must be the job's own fault.
        error = interruption_behind(error)
    fault, text = Fault.of(error), str(error)
    if original := _RAISED_AGAIN.match(text):
        fault = Fault(f"{original[3]} ({original[2]})", fault.traceback)
    if isinstance(error, SystemExit):
        kind = FailureKind.EXIT if error.code else FailureKind.CLEAN_EXIT
        status = error.code % 256 if isinstance(error.code, int) else 1
        complaint = complaint_of(error)
        fault = complaint or Fault(f"sys.exit({error.code!r})", fault.traceback)
        is_unexplained = kind is FailureKind.EXIT and complaint is None
        return Failed(fault, phase, kind, exit_status=status or 1, is_unexplained=is_unexplained)
    if isinstance(error, PeerFailed):
        return Failed(Fault(text, fault.traceback), phase, FailureKind.CONNECTION)
    if isinstance(error, Refused):
        return Failed(Fault(text, error.detail), phase, FailureKind.REFUSAL)
    if isinstance(error, JobError):
        # In these phases the traceback would only show the line of the loop, which is not at fault.
        traceback = "" if phase in (Phase.RESTORE, Phase.SNAPSHOT) else fault.traceback
        return Failed(Fault(text, traceback), phase, FailureKind.REFUSAL)
    if refused := _CPU_REFUSAL.search(text):
        shortfall = int(refused[1]) - free_bytes()
        return Failed(fault, phase, FailureKind.MEMORY, shortfall if shortfall > 0 else None)
    if isinstance(error, torch.OutOfMemoryError) or _GPU_FULL.search(text):
        return Failed(fault, phase, FailureKind.MEMORY, _gpu_shortfall(text), on_gpu=True)
    if isinstance(error, MemoryError) or text == "std::bad_alloc":
        return Failed(fault, phase, FailureKind.MEMORY)
    if isinstance(error, dist.DistNetworkError | dist.DistStoreError) or _CONNECTION.search(text):
        return Failed(fault, phase, FailureKind.CONNECTION)
    return Failed(fault, phase, is_bad_loss=isinstance(error, LossLimitExceeded))


def _gpu_shortfall(text: str) -> int | None:
    """Returns how many bytes of the refused allocation did not fit, by the allocator's message."""
    if not (refused := _GPU_REFUSAL.search(text)):
        return None
    wanted, free = _sizes(refused)
    if allowance := _GPU_ALLOWANCE.search(text):  # The job has set a memory fraction.
        allowed, allocated, reserved = _sizes(allowance)
        free = min(free, allowed - allocated - reserved)
    return max(round(wanted - free), 0)


def _sizes(match: re.Match[str]) -> list[float]:
    """Returns the sizes in bytes, from a match whose groups are numbers and units in turn."""
    parts = match.groups()
    return [float(size) * _UNITS[unit] for size, unit in zip(parts[::2], parts[1::2], strict=True)]
