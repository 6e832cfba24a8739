"""Which errors count as running out of memory, and by how much."""

import pytest
import torch

from tenure.actors.consumer.failure import describe
from tenure.actors.phases import Phase

GIB = 1 << 30
CUDA = (
    "CUDA out of memory. Tried to allocate 4.00 GiB. GPU 0 has a total capacity of 79.11 GiB of "
    "which {free} is free. Including non-PyTorch memory, this process has 7.50 GiB memory in use. "
    "{allowed}Of the allocated memory 6.00 GiB is allocated by PyTorch, and 1.00 GiB is reserved "
    "by PyTorch but unallocated."
)


@pytest.mark.parametrize(
    ("free", "allowed", "shortfall"),
    [
        ("1.50 GiB", "", 2.5 * GIB),
        ("512.00 MiB", "", 3.5 * GIB),
        ("0 bytes", "", 4 * GIB),
        ("70.00 GiB", "8.00 GiB allowed; ", 3 * GIB),
    ],
)
def test_the_shortfall_is_the_part_that_did_not_fit(free, allowed, shortfall):
    failed = describe(
        torch.OutOfMemoryError(CUDA.format(free=free, allowed=allowed)), Phase.FORWARD
    )
    assert (failed.kind, failed.on_gpu, failed.shortfall_bytes) == ("memory", True, shortfall)


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (RuntimeError("CUDA error: out of memory"), "memory"),
        (
            RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"),
            "memory",
        ),
        (
            RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
            "memory",
        ),
        (RuntimeError("Triton Error [CUDA]: out of memory"), "memory"),
        (RuntimeError("CUDA driver error: out of memory"), "memory"),
        (
            torch.distributed.DistBackendError("NCCL error\nCuda failure 2 'out of memory'"),
            "memory",
        ),
        (MemoryError(), "memory"),
        (RuntimeError("this model is out of memory cells"), "error"),
    ],
)
def test_no_shortfall_is_made_up(error, kind):
    failed = describe(error, Phase.FORWARD)
    assert (failed.kind, failed.shortfall_bytes) == (kind, None)
