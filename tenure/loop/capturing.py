"""Keeps our own threads off the GPU while the loop captures a CUDA graph.

In the default mode of capture, an allocation or a wait in any other thread spoils the graph.
"""

import functools
import threading
from typing import Any

import torch
import wrapt

gpu_turn = threading.RLock()
"""Held by a thread of ours while it uses CUDA, and by the loop's thread throughout a capture."""
page_locking = threading.RLock()
"""The same for the thread that locks the slots' pages, which staging must not wait for."""


@functools.cache
def guard_captures() -> None:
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
