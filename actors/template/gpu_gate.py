"""This module keeps an import off the GPU, so that its process can still fork and takes no memory.

Most code that starts CUDA as it is imported only asks what kind of GPU there is, as bitsandbytes
does. A short-lived fork asks the driver in its place. Any other use of CUDA through torch passes
one function, `torch._C._cuda_init`, before it has made a context, and can be stopped there.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import wrapt

from tenure.actors.template.forkability import in_a_fork, is_cuda_started
from tenure.job.errors import Refusal

NEEDS_GPU = Refusal("the code uses the GPU, which the training processes have", needs_gpu=True)
_PLAIN = (bool, int, float, str, bytes, list, tuple, type(None))


class GpuNeeded(BaseException):
    """Code that must keep off the GPU was about to use it. `except Exception` lets this pass."""


class Properties:
    """A copy of torch's description of a device, which cannot itself be pickled."""

    def __init__(self, original: object) -> None:
        self._text = str(original)
        for name in dir(original):
            if not name.startswith("_") and not callable(value := getattr(original, name)):
                setattr(self, name, value if isinstance(value, _PLAIN) else Properties(value))

    def __repr__(self) -> str:
        return self._text


class GpuGate:
    """Answers questions about the GPUs in a block. Unless it `is_open`, it stops their use."""

    def __init__(self, *, is_open: bool) -> None:
        self.has_stopped_code = False
        """It has raised `GpuNeeded`, which the code may have caught."""
        self._is_open = is_open
        self._guarded_pid: int | None = None
        self._devices: dict[str | None, list[Properties]] = {}
        """What the driver has said, for each value of `CUDA_VISIBLE_DEVICES`."""

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Guards the block, and ends it early where it is stopped."""
        if not torch.backends.cuda.is_built():
            yield
            return
        self._guarded_pid = os.getpid()
        with (
            self._replacing(torch.cuda, "current_device", self._current_device),
            self._replacing(torch.cuda, "get_device_properties", self._properties),
            self._replacing(torch._C, "_cuda_init", self._start),
            contextlib.suppress(GpuNeeded),
        ):
            try:
                yield
            finally:
                self._guarded_pid = None

    @contextlib.contextmanager
    def _replacing(self, module: Any, name: str, answer: Callable[..., Any]) -> Iterator[None]:
        def call(real: Any, _: None, args: Any, kwargs: Any) -> Any:
            # A library may have imported this by name, and call it in a consumer.
            if self._guarded_pid != os.getpid() or torch.cuda._initialized:
                return real(*args, **kwargs)
            return answer(real, *args, **kwargs)

        original = getattr(module, name)
        setattr(module, name, wrapper := wrapt.FunctionWrapper(original, call))
        try:
            yield
        finally:
            if getattr(module, name) is wrapper:
                setattr(module, name, original)

    def _current_device(self, real: Callable[[], int]) -> int:
        return 0 if self._visible_devices() else real()

    def _properties(self, real: Callable[[Any], Any], device: Any = None) -> Any:
        if not (devices := self._visible_devices()):
            return real(device)
        index = torch.cuda._get_device_index(device, optional=True)  # type: ignore[attr-defined]
        if index not in range(len(devices)):
            raise AssertionError("Invalid device id")
        return devices[index]

    def _start(self, real: Callable[[], None]) -> None:
        # With no GPU the code is to get torch's own error, which it may expect.
        if not self._is_open and (is_cuda_started() or self._visible_devices()):
            self.has_stopped_code = True
            raise GpuNeeded
        real()

    def _visible_devices(self) -> list[Properties]:
        mask = os.environ.get("CUDA_VISIBLE_DEVICES")
        if mask not in self._devices:
            self._devices[mask] = in_a_fork(_describe_devices) or []
        return self._devices[mask]


def _describe_devices() -> list[Properties]:
    torch.cuda._initialization_lock = threading.Lock()  # The parent may have forked under it.
    torch.cuda.init()
    indices = range(torch.cuda.device_count())
    return [Properties(torch.cuda.get_device_properties(index)) for index in indices]
