"""Owns the templates: processes that have done the slow imports, so that actors can fork from them.

One *base* template has imported torch and Tenure. Each import of the job is a fork of that, and is
in turn the template of the job's workers and consumers. A fork takes milliseconds where the imports
take seconds, which is what makes a restart quick.

A template is only a cache. One that dies is made again from the recorded source when it is next
needed. Where an import has made forking unsafe, as by starting a thread or CUDA, the template is
*bare*. It has the job's libraries, less those that spoil forking and those that need them, and each
actor imports the rest and the recorded source itself.
"""

import asyncio
import contextlib
import itertools
import os
import uuid
from collections.abc import Iterator
from typing import Any

import attrs

from tenure.actors.checkpoint_io.protocol import CHECKPOINT_IO
from tenure.actors.collator.protocol import COLLATOR
from tenure.actors.consumer.protocol import CONSUMER, SCRIPT_CONSUMER
from tenure.actors.runtime.child import ActorType, Child, Ending, Sink
from tenure.actors.runtime.descriptors import Descriptor
from tenure.actors.runtime.errors import ActorDied
from tenure.actors.runtime.port import Handler
from tenure.actors.runtime.spawner import Spawner
from tenure.actors.template.code import Code
from tenure.actors.template.protocol import (
    BASE,
    SCRIPT_TEMPLATE,
    TEMPLATE,
    Describe,
    Description,
    FilesRead,
    Forkability,
    Imported,
    Importing,
    Libraries,
    Preload,
)
from tenure.actors.template.script import preamble
from tenure.actors.worker.protocol import WORKER
from tenure.job import wording
from tenure.job.conventions import Conventions
from tenure.job.errors import JobError, Refusal, Refused
from tenure.supervisor.limits import LIMITS
from tenure.supervisor.node import gpus, sweeper
from tenure.supervisor.node.retrying import Interrupted, retrying
from tenure.supervisor.node.waits import Waits
from tenure.supervisor.policy.generation import ImportedJob
from tenure.supervisor.records.journal import Journal

_DYING_S = 2.0
_WORTH_PRELOADING = 20  # Fewer modules than this are quicker to import again than to preload.
_SPOILED_JOB = (
    "restarts will be slower, since each process must import the job again ({} as it is imported); "
    "move that work into a function to avoid this"
)
_SPOILED_LIBRARIES = "restarts will be slower, since each must import {1} again ({0} on import)"
_JOB_ON_GPU = (
    "restarts will be slower, since the job uses the GPU as it is imported. Each process must "
    "import it again and takes that GPU memory too, and `tenure replace` must halt the training to "
    "import; move that work into train to avoid this"
)
_JOB_ON_EXCLUSIVE_GPU = (
    "the job uses the GPU as it is imported, which each worker would do too, but the GPU is in "
    "exclusive-process mode and admits only the training process; move that work into train"
)
_MOST_NAMED = 4
_MOST_BUILDS = 5  # Each can show only one of the modules that start CUDA without torch.
_STREAMING = "glibc.cpu.x86_non_temporal_threshold"


@attrs.define
class _JobTemplates:
    """The processes that hold one import of the job."""

    name: str
    main: Child | None
    """The template with the job, or with libraries. It is None where the base does as well."""
    is_bare: bool = False
    """The import spoils forking, so the template has only the `leading` libraries in its place."""
    leading: tuple[Libraries, ...] = ()
    preloaded: tuple[Libraries, ...] = ()
    """The modules that the first consumer had to import."""
    later: tuple[Libraries, ...] = ()
    """Those of them that the template is to have too."""
    left_out: frozenset[str] = frozenset()
    """The modules that spoil forking, and those that need them."""
    forks: dict[str, Child] = attrs.Factory(dict)
    """Forks that were made ahead of need, by the name of the consumer that each will become."""
    changing: asyncio.Lock = attrs.Factory(asyncio.Lock)
    """It is held while the template is made again, or imports what may spoil it."""

    is_retired: bool = False

    def leave_out(self, modules: frozenset[str]) -> None:
        """Asks less of the next template. With nothing new to blame, it gives up a whole list."""
        if modules - self.left_out:
            self.left_out |= modules
        elif self.later:
            self.later = ()
        else:
            self.leading = ()

    def order(self, code: Code) -> Preload:
        later, leading = (
            tuple(each.without(self.left_out) for each in libraries)
            for libraries in (self.later, self.leading)
        )
        return Preload(later, tuple(code.sources.values()), leading)


def _is_worth_preloading(code: Code, libraries: tuple[Libraries, ...]) -> bool:
    """A script's template has source to read ahead, however few the modules are."""
    modules = sum(len(each.modules) for each in libraries)
    return bool(libraries) and (code.script is not None or modules >= _WORTH_PRELOADING)


def _list(modules: frozenset[str]) -> str:
    """Names some modules for the user, by their outermost packages."""
    names = sorted(name for name in modules if name.rpartition(".")[0] not in modules)
    rest = " and more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + rest if names else "the libraries"


def consumer_type(job: ImportedJob) -> ActorType:
    return SCRIPT_CONSUMER if job.code.script else CONSUMER


def actor_environment() -> dict[str, str]:
    """Returns the environment of the base template, which every actor inherits."""
    hash_seed = os.environ.get("PYTHONHASHSEED", "")
    # OpenMP's threads spin while they wait. When a worker has taken a core from one of them, the
    # default spin makes a CPU step ten times slower.
    spin = {} if "OMP_WAIT_POLICY" in os.environ else {"GOMP_SPINCOUNT": "5000"}
    # A large sample is copied for another core to read. Streaming it past this core's cache, as
    # glibc does only for far larger copies, is nearly twice as fast.
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if _STREAMING not in tunables:
        tunables = f"{tunables}:{_STREAMING}=0x80000".lstrip(":")
    return {
        **spin,
        **os.environ,
        "PYTHONHASHSEED": hash_seed if hash_seed.isdigit() else "0",
        "GLIBC_TUNABLES": tunables,
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    }


async def _await_death(template: Child) -> bool:
    """Returns whether a template whose fork failed is dead. Its pipes close before it is reaped."""
    await asyncio.wait([template.exited], timeout=_DYING_S)
    return not template.alive


@contextlib.contextmanager
def _killed_on_error(child: Child) -> Iterator[None]:
    try:
        yield
    except BaseException:  # Such as a cancellation.
        child.kill()
        raise


class Templates:
    """Imports the job, and starts every actor that needs torch or the user's code."""

    def __init__(self, spawner: Spawner, journal: Journal, waits: Waits) -> None:
        self.conventions = Conventions()
        """The run's seeds and rules, which all its code is imported under."""
        self._waits = waits
        self._spawner = spawner
        self._journal = journal
        self._base: Child | None = None
        self._base_variables: dict[str, str] = {}
        """What a script had set in the environment under which the base has imported torch."""
        self._templates: dict[ImportedJob, _JobTemplates] = {}
        self._gpu_users: set[Child] = set()
        """The consumers and standbys that have not been seen to be quite gone."""
        self._mark = uuid.uuid4().hex
        self._sweeper = Descriptor(sweeper.start(self._mark))

    def sweep_later(self, paths: set[str]) -> None:
        """Has the sweeper remove these files, and no earlier ones, if the supervisor is killed."""
        with contextlib.suppress(OSError):
            os.write(self._sweeper.fileno(), f"{' '.join(paths)}\n".encode())

    def helpers(self) -> list[tuple[str, Child]]:
        """Returns the role and the process of each template and spare fork that is alive."""
        found = [("template", self._base)]
        for templates in self._templates.values():
            found.append(("template", templates.main))
            found += (("standby", child) for child in templates.forks.values())
        return [(role, child) for role, child in found if child and child.alive]

    # Importing

    async def load(self, code: Code, number: int, *, is_alone: bool = True) -> ImportedJob:
        """Imports the job for the generation with this number. Bad code raises `JobError`.

        Modules that `code` has no source for are read from the disk, and recorded. Unless the
        import `is_alone` on the GPUs, code that would use one is refused before it has done so.
        """
        code = attrs.evolve(code, conventions=self.conventions)
        self._journal.learn_secrets(code.args)
        name, importing = f"template-{number}", Importing.BESIDE_THE_RUN
        if is_alone:
            importing = Importing.ALONE
            await self.await_free_gpus()
        template, found = await self._import(code, name, importing, echo=True)
        templates = _JobTemplates(name, template)
        code = attrs.evolve(
            code, sources=found.sources, aliases=tuple({*code.aliases, found.module})
        )
        self._journal.learn_secrets((), found.sources.values())
        job = ImportedJob(code, found, dict(found.files))
        if found.spoiled:
            template.kill()
            if found.uses_gpu:
                await template.await_group(LIMITS.lingering_s)
            await self._make_bare_template(job, templates)
        # More of the conventions may have become known meanwhile.
        job.code = attrs.evolve(job.code, conventions=self.conventions)
        self._templates[job] = templates
        return job

    async def await_free_gpus(self) -> None:
        """Waits until the processes that were killed, and their forks, have let go of the GPUs.

        A fork shares its parent's handle on the driver. So a dead consumer's memory is freed, and
        an exclusive GPU admits another process, only when its loaders' workers have gone too.
        """
        ending = [child for child in self._gpu_users if child.is_ending]
        if ending:
            await asyncio.gather(*(child.await_group(LIMITS.lingering_s) for child in ending))
        self._gpu_users.difference_update(ending)

    async def _make_bare_template(self, job: ImportedJob, templates: _JobTemplates) -> None:
        """Follows an import that has spoiled forking."""
        found = job.description
        if found.uses_gpu and gpus.are_exclusive():
            raise JobError(_JOB_ON_EXCLUSIVE_GPU)
        if not job.code.script:
            self._journal.notice(
                _JOB_ON_GPU if found.uses_gpu else _SPOILED_JOB.format(found.spoiled)
            )
        templates.is_bare = True
        if _is_worth_preloading(job.code, found.libraries):
            templates.leading = found.libraries
        await self._make_again(job, templates)

    def follow(self, conventions: Conventions) -> None:
        """Gives these conventions to every actor that starts from now on."""
        self.conventions = conventions
        for job in self._templates:
            job.code = attrs.evolve(job.code, conventions=conventions)

    def retire(self, *, keep: set[ImportedJob]) -> None:
        """Kills the templates and the spare forks of every other import."""
        for job in self._templates.keys() - keep:
            templates = self._templates.pop(job)
            templates.is_retired = True
            for child in (templates.main, *templates.forks.values()):
                if child:
                    child.kill()

    # Forking

    async def fork(
        self,
        job: ImportedJob | None,
        name: str,
        actor_type: ActorType,
        on_message: Handler,
        *args: object,
        echo: bool = False,
        sinks: tuple[Sink, ...] = (),
    ) -> Child:
        """Starts an actor, and returns once it runs or has died of its own code.

        A template or a spare fork that dies on the way is no failure of the actor's, so we try
        again. With no job, the actor has torch and none of the user's code. Its output goes to
        `sinks` if those are given, or else to its log, and with `echo` to the console too.
        """
        early: list[object] = []

        def receive(message: object) -> object:
            if isinstance(message, Imported) and job:
                job.code.sources.setdefault(message.source.module, message.source)
                self._journal.learn_secrets((), [message.source])
            elif isinstance(message, FilesRead) and job:
                self._compare_files(job, message.checksums)
            else:
                return on_message(message)
            return None

        def deliver_early_messages() -> None:
            child.on_message = receive
            for message in early:
                receive(message)

        async def try_once() -> Child:
            child = None if sinks else self._take_spare_fork(job, name)
            child = child or self._spawner.spawn(
                name,
                template=await self._living_template(job),
                sinks=sinks or self._journal.sinks(name, echo),
            )
            child.begin(actor_type, early.append, *args)
            if job and job.description.gpus and actor_type is consumer_type(job):
                self._gpu_users.add(child)
            with _killed_on_error(child):
                if await asyncio.shield(child.started):
                    return child
                if (exit := await child.wait()).kind is Ending.RAISED:
                    return child
            template = self._template_for(job) or self._base
            if child.pid is None and template:
                await _await_death(template)
            raise Interrupted(Refusal(f"{name} could not be started: {exit.cause}", exit.detail))

        child = await retrying(try_once)
        # The caller must have taken note of the child before its handler gets a message.
        asyncio.get_running_loop().call_soon(deliver_early_messages)
        return child

    def fork_ahead(self, job: ImportedJob, name: str, echo: bool) -> None:
        """Forks a spare process for the consumer with this name, so that a restart need not."""
        templates = self._templates.get(job)
        if templates is None or templates.changing.locked() or name in templates.forks:
            return
        if (template := templates.main) and template.alive:
            sinks = self._journal.sinks(name, echo)
            templates.forks[name] = self._spawner.spawn(name, template=template, sinks=sinks)

    def preloaded(self, job: ImportedJob) -> tuple[Libraries, ...]:
        return self._templates[job].preloaded if job in self._templates else ()

    async def preload(self, job: ImportedJob, libraries: tuple[Libraries, ...]) -> bool:
        """Has the template import what a consumer's first step did, unless it has done so before.

        It returns whether that has outdated the spare forks, which it has then killed.
        """
        templates = self._templates.get(job)
        if not templates or templates.preloaded or not _is_worth_preloading(job.code, libraries):
            return False
        templates.preloaded = templates.later = libraries
        async with templates.changing:
            template = templates.main
            if not (template and template.alive and await self._stock(job, templates, template)):
                with contextlib.suppress(JobError):  # The next fork tries again, and reports it.
                    await self._make_again(job, templates)
        while templates.forks:
            templates.forks.popitem()[1].kill()
        return True

    async def _stock(self, job: ImportedJob, templates: _JobTemplates, template: Child) -> bool:
        """Has a template import its libraries. Returns whether it can fork, or else kills it."""
        found: Forkability | None = None  # A library may end the process.
        watch = self._waits.watching("importing libraries", lambda: [template])
        with watch, _killed_on_error(template), contextlib.suppress(ActorDied):
            found = await template.ask(templates.order(job.code))
        if found and not (found.spoiled or found.has_drawn):
            return True
        template.kill()
        if found and found.spoiled and job.code.script and not templates.left_out:
            self._journal.notice(_SPOILED_LIBRARIES.format(found.spoiled, _list(found.left_out)))
        templates.leave_out(found.left_out if found else frozenset())
        return False

    async def _make_again(self, job: ImportedJob, templates: _JobTemplates) -> None:
        """Gives the job a template that can fork, with as many of its libraries as can be."""
        for builds in itertools.count(1):
            if builds >= _MOST_BUILDS:
                templates.leading = templates.later = ()
            has_libraries = bool(templates.leading or templates.later)
            if templates.is_retired or (templates.is_bare and not has_libraries):
                templates.main = None
                return
            if templates.is_bare:
                template = self._spawn(job.code, templates.name, Importing.NOT_AT_ALL, echo=False)
            else:
                importing = Importing.BESIDE_THE_RUN
                template, found = await self._import(
                    job.code, templates.name, importing, echo=False
                )
                self._compare_files(job, found.files)
            templates.main = template
            if templates.is_retired:  # That has happened during the import.
                return template.kill()
            if not has_libraries or await self._stock(job, templates, template):
                return

    def _take_spare_fork(self, job: ImportedJob | None, name: str) -> Child | None:
        fork = self._templates[job].forks.pop(name, None) if job in self._templates else None
        if fork and fork.stopped:
            fork.kill()
            return None
        return fork

    def _compare_files(self, job: ImportedJob, checksums: dict[str, str]) -> None:
        for path, checksum in checksums.items():
            if job.files.setdefault(path, checksum) != checksum:
                self._journal.warn_once(
                    f"{path} has changed since {wording.program()} first read it, and a restarted "
                    "process has read it again, so the run may not be exact from here. Edits that "
                    "are meant to take effect belong with `tenure replace`"
                )

    def _template_for(self, job: ImportedJob | None) -> Child | None:
        """Returns the job's own template, alive or dead, if it has one."""
        return self._templates[job].main if job in self._templates else None

    async def _living_template(self, job: ImportedJob | None) -> Child:
        """Returns the process to fork the job's actors from, after making it again if it died."""
        if job is None or (templates := self._templates.get(job)) is None:
            return self._base_template(job.code if job else None)
        async with templates.changing:
            if templates.main and not templates.main.alive:
                await self._make_again(job, templates)
            return templates.main or self._base_template(job.code)

    def _base_template(self, code: Code | None) -> Child:
        """Returns the base, which for a script has imported torch under the script's variables."""
        variables = self._base_variables
        if code and code.script:
            with contextlib.suppress(OSError):  # Its template will report that.
                variables = code.script.variables | preamble(code.main_source().text).variables
        if self._base and variables != self._base_variables:
            self._base.kill()
            self._base = None
        if self._base is None or not self._base.alive:
            sinks = self._journal.sinks("template")
            environment = actor_environment() | variables | {sweeper.MARK: self._mark}
            self._base = self._spawner.spawn("template", environment=environment, sinks=sinks)
            self._base_variables = variables
            self._base.begin(
                BASE, lambda message: None, (CHECKPOINT_IO, COLLATOR, CONSUMER, WORKER)
            )
        return self._base

    def _spawn(self, code: Code, name: str, importing: Importing, *, echo: bool) -> Child:
        sinks = self._journal.sinks("template", echo)
        template = self._spawner.spawn(name, template=self._base_template(code), sinks=sinks)
        actor_type = SCRIPT_TEMPLATE if code.script else TEMPLATE
        template.begin(actor_type, lambda message: None, code, importing)
        return template

    async def _import(
        self, code: Code, name: str, importing: Importing, *, echo: bool
    ) -> tuple[Child, Description]:
        """Starts a template, and returns it together with what it has found."""

        async def try_once() -> tuple[Child, Any]:
            base = self._base_template(code)
            template = self._spawn(code, name, importing, echo=echo)
            doing = wording.pick(job="importing the job", script="importing libraries")
            watch = self._waits.watching(doing, lambda: [template if template.pid else base])
            with watch, _killed_on_error(template), contextlib.suppress(ActorDied):
                return template, await template.ask(Describe())
            exit = await template.wait()
            if template.pid is None and await _await_death(base):
                exit = await base.wait()
            raise Interrupted(Refusal(f"importing {code.path} failed: {exit.cause}", exit.detail))

        template, answer = await retrying(try_once)
        if isinstance(answer, Refusal):
            await template.stop(1)
            if answer.is_unexplained:
                answer = attrs.evolve(answer, detail=template.last_words())
            raise Refused(answer)
        return template, answer
