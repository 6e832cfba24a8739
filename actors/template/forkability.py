"""Whether forks of a process that has imported the job would work, and how many GPUs they see."""

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable

import torch

_TRIAL_S = 10
_COUNTING_S = 120  # A driver that is not yet loaded takes seconds for each GPU.


def examine() -> tuple[str, int]:
    """Why forks would not work, or nothing if they do; and the number of GPUs."""
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and type(thread).__name__ != "TMonitor":
            return f"it starts a thread ({thread.name})", _count_gpus()  # Forks do without tqdm's.
    if _is_cuda_started():
        return "it starts CUDA", _count_gpus()
    # Counting may start CUDA, as it does under a MIG mask. So a process that is to fork must not.
    if (gpus := _in_a_fork(_try_out)) is None:
        return "it uses CUDA, autograd or a thread pool", _count_gpus()
    return "", gpus


def _count_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _is_cuda_started() -> bool:
    """By any library. The driver refuses every such call until `cuInit`, and starts nothing."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


def _try_out() -> int:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_COUNTING_S)
    if torch.cuda._is_in_bad_fork():
        raise RuntimeError("torch had started CUDA")
    gpus = _count_gpus()
    signal.alarm(_TRIAL_S)
    torch.set_num_threads(2)
    with torch.enable_grad():
        (torch.ones(1 << 17, requires_grad=True) * 2).sum().backward()
    return gpus


def _in_a_fork(work: Callable[[], int]) -> int | None:
    """None if it raised or died."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.write(writer, b"%d" % work())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        answer = pipe.read()
    with contextlib.suppress(ChildProcessError):  # The job may ignore SIGCHLD.
        os.waitpid(pid, 0)
    return int(answer) if answer else None
