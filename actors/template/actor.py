"""The templates that a run's actors fork from: one with torch, and one per generation on top.

Neither may run a backward pass, step an optimizer, use torch's thread pool or ask CUDA anything:
each of those breaks the forks.
"""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tenure.actors.runtime.child import ActorType
from tenure.actors.runtime.descriptors import open_descriptors
from tenure.actors.runtime.startup import import_for_good
from tenure.actors.runtime.template import Template
from tenure.actors.template.code import Code, importer
from tenure.actors.template.files import Reads, open_files
from tenure.actors.template.forkability import examine
from tenure.actors.template.protocol import TEMPLATE, Describe, Description, Fitness, Preload
from tenure.actors.template.script import Libraries
from tenure.data.digest import digest
from tenure.data.entropy import watching
from tenure.data.generators import get_state, global_generators
from tenure.data.seeds import derive, mixed_with, seed_generators
from tenure.job.conventions import Conventions
from tenure.job.declaration import Job
from tenure.job.errors import Refusal, refusal_of
from tenure.job.origin import INSTALLED
from tenure.job.summary import JobSummary

# What torch would otherwise import on a consumer's way to its first step, at each restart.
_WARM = (
    "torch._dynamo",
    "torch.distributed.tensor",
    "torch.fx.experimental.symbolic_shapes",
    "torch.profiler._cupti_monitor",
)
_set_num_threads = torch.set_num_threads


class Threads:
    """How many threads torch may use, as the machine, the environment or the job file has it."""

    machine = torch.get_num_threads()
    asked: int | None = None

    @classmethod
    def per_rank(cls, ranks: int) -> int:
        named = os.environ.get("OMP_NUM_THREADS", "")
        return cls.asked or (int(named) if named.isdigit() else 0) or max(cls.machine // ranks, 1)


def import_job(code: Code) -> Job:
    if importer.job is None:
        return import_afresh(code)[0]
    torch.set_num_threads = _set_num_threads  # We are a fork of the process that imported it.
    torch.set_num_threads(1)
    open_files.separate(os.O_RDONLY)
    job = importer.load(code)
    job._follow(code.conventions)
    return job


def import_afresh(code: Code) -> tuple[Job, Conventions]:
    """Returns the job, and the conventions that a new run of it would begin with.

    If those have another `import_seed`, that run must import the job again, in a new process.
    """
    given, before = code.conventions, open_descriptors()
    # What the import draws must be the same in every process.
    seed_generators(derive("import", given.import_seed) if given.import_seed else derive("import"))
    with on_one_thread(), watching() as watch:
        job = importer.load(code)
    open_files.on_imported(open_descriptors() - before)
    own = given
    if not given.is_first_edition:
        own = Conventions(
            import_seed=given.import_seed or (job.seed if watch.has_drawn else 0),
            build_seed=mixed_with(job.seed, watch.seeds),
        )
        object.__setattr__(job, "_own_build_seed", own.build_seed)
    job._follow(own if given.build_seed is None else given)
    return job, own


@contextlib.contextmanager
def on_one_thread() -> Iterator[None]:
    """OpenMP's pool does not survive a fork."""

    def remember(count: int, /) -> None:
        Threads.asked = count

    _set_num_threads(1)
    torch.set_num_threads = remember  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.set_num_threads = _set_num_threads


class TorchTemplate(Template):
    def __init__(self, actor_types: Sequence[ActorType]) -> None:
        """Imports torch, and the actors that are to be forked from here."""
        self._actor_types = actor_types
        super().__init__()

    def prepare(self) -> None:
        for module in _WARM:
            with contextlib.suppress(ModuleNotFoundError):  # Torch's private modules come and go.
                import_for_good(module)
        for actor_type in self._actor_types:
            import_for_good(actor_type.factory.partition(":")[0])


class Preloading(Template):
    def preload(self, libraries: Libraries) -> Fitness:
        before, states = open_descriptors(), digest(list(map(get_state, global_generators())))
        replaced = {name: os.environ.get(name) for name in libraries.environment}
        os.environ.update(libraries.environment)  # A library may read them as it is imported.
        with on_one_thread(), warnings.catch_warnings(action="ignore"):
            for name in libraries.modules:
                with contextlib.suppress(Exception):
                    import_for_good(name)
            _prime_compiler()
        for name, value in replaced.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})
        self._bequeath(before)
        return Fitness(*examine(), states != digest(list(map(get_state, global_generators()))))


def _prime_compiler() -> None:
    """Each process would find these out again, which takes seconds even with the caches warm."""
    if "torch._inductor.compile_fx" in sys.modules:
        with contextlib.suppress(Exception):  # They are private, and only save time.
            sys.modules["torch._inductor.codecache"].torch_key()
            sys.modules["torch._inductor.cpu_vec_isa"].valid_vec_isa_list()


def installed_parts(modules: Sequence[str]) -> Libraries:
    """Those of packages that are imported here. Another may depend on the rank that imports it."""
    tops = {name: sys.modules.get(name.partition(".")[0]) for name in modules}
    files = {name: str(getattr(top, "__file__", "")) for name, top in tops.items()}
    return Libraries(tuple(name for name in modules if files[name].startswith(INSTALLED)))


class JobTemplate(Preloading):
    accepts = TEMPLATE.accepts

    def __init__(self, code: Code) -> None:
        self._code = code
        super().__init__()

    def prepare(self) -> None:
        self._description: Description | Refusal
        try:
            with Reads() as reads:
                job, conventions = import_afresh(self._code)
                outline = JobSummary.of(job)
        except (Exception, SystemExit) as error:
            self._description = refusal_of(error, f"importing {self._code.path}")
        else:
            found = outline, importer.module, importer.sources, reads.checksums
            self._description = Description(*found, *examine(), conventions=conventions)

    def receive(self, message: Any) -> Any:
        if isinstance(message, Preload):
            return self.preload(installed_parts(message.libraries.modules))
        return self._description if isinstance(message, Describe) else super().receive(message)
