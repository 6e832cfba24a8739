"""This module keeps Tenure's threads off the GPU while the job captures a CUDA graph.

In the default mode of capture, an allocation or a wait in any other thread spoils the graph.
"""

import functools
import threading
from typing import Any

import torch
import wrapt

gpu_turn = threading.RLock()
"""A thread of Tenure's holds this while it uses CUDA, and the job's during a capture."""
page_locking = threading.RLock()
"""The thread that locks the slots' pages holds this one, so that staging need not wait for it."""


@functools.cache
def guard_captures() -> None:
    """Patches `CUDAGraph` so that a capture holds both locks from its beginning to its end."""
    wrapt.wrap_function_wrapper(torch.cuda.CUDAGraph, "capture_begin", _begin)
    wrapt.wrap_function_wrapper(torch.cuda.CUDAGraph, "capture_end", _end)


def _begin(begin: Any, graph: object, args: Any, kwargs: Any) -> None:
    page_locking.acquire()
    gpu_turn.acquire()
    try:
        begin(*args, **kwargs)
    except BaseException:
        _release()
        raise


def _end(end: Any, graph: object, args: Any, kwargs: Any) -> None:
    try:
        end(*args, **kwargs)
    finally:
        _release()


def _release() -> None:
    gpu_turn.release()
    page_locking.release()
