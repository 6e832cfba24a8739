"""The templates that a run's actors fork from: one with torch, and one per generation on top.

Neither may run a backward pass, step an optimizer, use torch's thread pool or ask CUDA anything:
each of those breaks the forks.
"""

import contextlib
import os
import signal
import threading
from typing import Any

import torch

from .code import Code, importer
from .data.seeds import derive, seed_generators
from .job import Job, JobError, Outline
from .messages import TEMPLATE, Describe, Description, Refusal
from .runtime.birth import import_for_good
from .runtime.errors import Fault
from .runtime.template import Template

# What a consumer would otherwise import on its way to its first step, at each restart.
_WARM = (
    "torch._dynamo",
    "torch.distributed",
    "torch.distributed.tensor",
    "torch.fx.experimental.symbolic_shapes",
    "torch.profiler._cupti_monitor",
    "numpy.random",
    ".archivist",
    ".consumer.actor",
    ".loader.worker",
)
_PROBE_S = 10


class Threads:
    """How many threads torch may use, as the machine, the environment or the job file has it."""

    machine = torch.get_num_threads()
    asked: int | None = None

    @classmethod
    def per_rank(cls, ranks: int) -> int:
        named = os.environ.get("OMP_NUM_THREADS", "")
        return cls.asked or (int(named) if named.isdigit() else 0) or max(cls.machine // ranks, 1)


def import_job(code: Code) -> Job:
    """Imports on one thread, since OpenMP's pool does not survive a fork."""

    def remember(count: int, /) -> None:
        Threads.asked = count

    if importer.job is None:  # What it draws must be the same in every process that imports it.
        seed_generators(derive("import"))
    set_num_threads = torch.set_num_threads
    set_num_threads(1)
    torch.set_num_threads = remember  # type: ignore[assignment]
    try:
        return importer.load(code)
    finally:
        torch.set_num_threads = set_num_threads


def refusal_of(error: BaseException, doing: str) -> Refusal:
    if isinstance(error, JobError):
        return Refusal(str(error))
    if isinstance(error, SystemExit):
        return Refusal(f"{doing} ended in sys.exit({error.code!r})")
    fault = Fault.of(error)
    return Refusal(f"{doing} raised {fault.summary}", fault.traceback)


class TorchTemplate(Template):
    def prepare(self) -> None:
        for module in _WARM:
            with contextlib.suppress(ModuleNotFoundError):  # Torch's private modules come and go.
                import_for_good(module, __package__)


class JobTemplate(Template):
    accepts = TEMPLATE.accepts

    def __init__(self, code: Code) -> None:
        self._code = code
        super().__init__()

    def prepare(self) -> None:
        self._description: Description | Refusal
        try:
            outline = Outline.of(import_job(self._code))
        except (Exception, SystemExit) as error:
            self._description = refusal_of(error, f"importing {self._code.path}")
        else:
            gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
            self._description = Description(
                outline, importer.module, importer.sources, _spoiled(), gpus
            )

    def receive(self, message: Any) -> Any:
        return self._description if isinstance(message, Describe) else super().receive(message)


def _spoiled() -> str:
    """Why forks of this process would not work, as far as a trial shows."""
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and type(thread).__name__ != "TMonitor":
            return f"it starts a thread ({thread.name})"  # Forks do without tqdm's monitor.
    pid = os.fork()
    if pid == 0:
        status = 1
        try:
            signal.alarm(_PROBE_S)
            if not torch.cuda._is_in_bad_fork():
                torch.set_num_threads(2)
                with torch.enable_grad():
                    (torch.ones(1 << 17, requires_grad=True) * 2).sum().backward()
                status = 0
        finally:
            os._exit(status)
    return "it uses CUDA, autograd or a thread pool" if os.waitpid(pid, 0)[1] else ""
