"""Versions of the job's code, each with a template that its actors fork from."""

import asyncio
import contextlib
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
    LIBRARIES,
    PROBE,
    TEMPLATE,
    Describe,
    Description,
    FilesRead,
    Fitness,
    Imported,
    Preload,
)
from tenure.actors.template.script import Libraries
from tenure.actors.worker.protocol import WORKER
from tenure.job.conventions import Conventions
from tenure.job.errors import Refusal, Refused
from tenure.supervisor.node import sweeper
from tenure.supervisor.node.retrying import Interrupted, retrying
from tenure.supervisor.node.waits import Waits
from tenure.supervisor.records.journal import Journal

_DYING_S = 2.0
_WORTH_PRELOADING = 20  # Modules.
_STREAMING = "glibc.cpu.x86_non_temporal_threshold"


@attrs.define(eq=False)
class Generation:
    number: int
    code: Code
    description: Description
    template: Child | None
    """For a script, the probe: it waits in the training call, so it has the data."""
    libraries: Child | None = None
    """A script's consumers run it from its first line, so they fork from here."""
    standing_by: dict[str, Child] = attrs.Factory(dict)
    """Forks that were made ahead of need, by the name that they will have."""
    files: dict[str, str] = attrs.Factory(dict)
    """A checksum of each file that its code has read while setting up."""
    used: tuple[str, ...] = ()
    """The modules that its first consumer had to import."""
    retired: bool = False
    reviving: asyncio.Lock = attrs.Factory(asyncio.Lock)

    @property
    def consumer(self) -> ActorType:
        return SCRIPT_CONSUMER if self.code.script else CONSUMER

    def template_for(self, actor_type: ActorType) -> Child | None:
        return self.libraries if actor_type is SCRIPT_CONSUMER else self.template


def actor_environment() -> dict[str, str]:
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
    """For a template whose fork failed. Its pipes close some time before it can be reaped."""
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
    """A template that dies is made again from the recorded code when it is next needed."""

    def __init__(self, spawner: Spawner, journal: Journal, waits: Waits) -> None:
        self.conventions = Conventions()
        """The run's, which all its code is loaded under."""
        self._waits = waits
        self._spawner = spawner
        self._journal = journal
        self._base: Child | None = None
        self._generations: list[Generation] = []
        self._mark = uuid.uuid4().hex
        self._sweeper = Descriptor(sweeper.start(self._mark))

    def sweep_later(self, paths: set[str]) -> None:
        """Has just these files removed if we are killed."""
        with contextlib.suppress(OSError):
            os.write(self._sweeper.fileno(), f"{' '.join(paths)}\n".encode())

    def helpers(self) -> list[tuple[str, Child]]:
        """(role, process) for those that are alive."""
        found = [("template", self._base)]
        for generation in self._generations:
            found += (("template", each) for each in (generation.template, generation.libraries))
            found += (("standby", child) for child in generation.standing_by.values())
        return [(role, child) for role, child in found if child and child.alive]

    async def load(self, code: Code, number: int) -> Generation:
        """Imports the code as it is on disk now."""
        code = attrs.evolve(code, conventions=self.conventions)
        self._journal.guard(code.args)
        if code.script:
            generation = await self._load_script(code, number)
        else:
            template, description = await self._import(code, f"template-{number}", echo=True)
            generation = Generation(number, code, description, template)
        description = generation.description
        aliases = tuple({*code.aliases, description.module})
        generation.code = attrs.evolve(
            code, sources=description.sources, aliases=aliases, script=description.script
        )
        generation.code = attrs.evolve(generation.code, conventions=self.conventions)
        generation.files.update(description.files)
        self._journal.guard((), description.sources.values())
        if description.spoiled and generation.template:
            self._journal.warn_once(
                f"importing the job spoils forking ({description.spoiled}), so each process will "
                "import it anew and restarts will be slower; move that work into a function"
            )
            generation.template.kill()
            generation.template = None
        self._generations.append(generation)
        return generation

    def follow(self, conventions: Conventions) -> None:
        """More of them has become known. Actors that start from now on are told."""
        self.conventions = conventions
        for generation in self._generations:
            generation.code = attrs.evolve(generation.code, conventions=conventions)

    async def _load_script(self, code: Code, number: int) -> Generation:
        libraries, fitness = await self._import_libraries(code, f"libraries-{number}")
        with _killed_on_error(libraries):
            parent = None if fitness.spoiled else libraries
            probe, found = await self._import(code, f"template-{number}", True, parent)
            with _killed_on_error(probe), contextlib.suppress(ActorDied):
                if found.script and not fitness.spoiled:
                    fitness = await libraries.ask(Preload(found.script.libraries))
        if fitness.spoiled:
            self._journal.warn_once(
                f"importing the script's libraries spoils forking ({fitness.spoiled}), so each "
                "restart will import them anew"
            )
            libraries.kill()
        found = attrs.evolve(found, gpus=fitness.gpus)
        return Generation(number, code, found, probe, None if fitness.spoiled else libraries)

    def retire(self, *, keep: set[Generation]) -> None:
        for generation in self._generations:
            if generation not in keep:
                generation.retired = True
                templates = generation.template, generation.libraries
                for child in (*templates, *generation.standing_by.values()):
                    if child:
                        child.kill()
        self._generations = [g for g in self._generations if not g.retired]

    async def fork(
        self,
        generation: Generation | None,
        name: str,
        actor_type: ActorType,
        on_message: Handler,
        *args: object,
        echo: bool = False,
        sinks: tuple[Sink, ...] = (),
    ) -> Child:
        """Returns once the actor has started, or has died of its own code.

        A template or a standby that dies on the way is no failure of the actor's: we try again.
        With no generation, the actor has torch and none of the user's code.
        """
        early: list[object] = []

        def receive(message: object) -> object:
            if isinstance(message, Imported) and generation:
                generation.code.sources.setdefault(message.source.module, message.source)
                self._journal.guard((), [message.source])
            elif isinstance(message, FilesRead) and generation:
                self._compare_files(generation, message.checksums)
            else:
                return on_message(message)
            return None

        def catch_up() -> None:
            child.on_message = receive
            for message in early:
                receive(message)

        async def try_once() -> Child:
            child = (not sinks and self._take_standby(generation, name)) or self._spawner.spawn(
                name,
                template=await self._template_of(generation, actor_type),
                sinks=sinks or self._journal.sinks(name, echo),
            )
            child.begin(actor_type, early.append, *args)
            with _killed_on_error(child):
                if await asyncio.shield(child.started):
                    return child
                if (exit := await child.wait()).kind is Ending.RAISED:
                    return child
            template = (generation and generation.template_for(actor_type)) or self._base
            if child.pid is None and template:
                await _await_death(template)
            raise Interrupted(Refusal(f"{name} could not be started: {exit.cause}", exit.detail))

        child = await retrying(try_once)
        asyncio.get_running_loop().call_soon(catch_up)  # When the caller has taken note of it.
        return child

    def _take_standby(self, generation: Generation | None, name: str) -> Child | None:
        standby = generation.standing_by.pop(name, None) if generation else None
        if standby and standby.stopped:
            standby.kill()
            return None
        return standby

    def stand_by(self, generation: Generation, name: str, echo: bool) -> None:
        """Forks now, so that the next restart need not."""
        template = generation.template_for(generation.consumer)
        if template and template.alive and name not in generation.standing_by:
            sinks = self._journal.sinks(name, echo)
            generation.standing_by[name] = self._spawner.spawn(name, template=template, sinks=sinks)

    async def preload(self, generation: Generation, modules: tuple[str, ...]) -> bool:
        """Spares later consumers these imports, once. Returns whether the standbys are outdated."""
        template = generation.template_for(generation.consumer)
        if generation.used or len(modules) < _WORTH_PRELOADING or template is None:
            return False
        generation.used = modules
        with contextlib.suppress(ActorDied):
            fitness: Fitness = await template.ask(Preload(Libraries(modules), are_late=True))
            if fitness.spoiled or fitness.has_drawn:
                template.kill()  # It is made again without them.
                return False
            while generation.standing_by:
                generation.standing_by.popitem()[1].kill()
        return True

    def _compare_files(self, generation: Generation, checksums: dict[str, str]) -> None:
        for path, checksum in checksums.items():
            if generation.files.setdefault(path, checksum) != checksum:
                self._journal.warn_once(
                    f"{path} has changed since the job first read it, and a restarted process has "
                    "read it again, so the run may not be exact from here. Edits that are meant to "
                    "take effect belong with `tenure replace`"
                )

    async def _template_of(self, generation: Generation | None, actor_type: ActorType) -> Child:
        if generation is None:
            return self._base_template()
        async with generation.reviving:
            template, code = generation.template_for(actor_type), generation.code
            if template is None or generation.retired:
                return self._base_template()  # Its fork will import the recorded code itself.
            if template.alive:
                return template
            if template is generation.libraries:
                generation.libraries, _ = await self._import_libraries(code, template.name)
                return generation.libraries
            generation.template, found = await self._import(code, template.name, echo=False)
            self._compare_files(generation, found.files)
            return generation.template

    def _base_template(self) -> Child:
        if self._base is None or not self._base.alive:
            sinks = self._journal.sinks("template")
            environment = actor_environment() | {sweeper.MARK: self._mark}
            self._base = self._spawner.spawn("template", environment=environment, sinks=sinks)
            self._base.begin(
                BASE, lambda message: None, (CHECKPOINT_IO, COLLATOR, CONSUMER, WORKER)
            )
        return self._base

    async def _import_libraries(self, code: Code, name: str) -> tuple[Child, Fitness]:
        question = Preload(code.script.libraries if code.script else Libraries())
        return await self._start(LIBRARIES, code, name, question, echo=True)

    async def _import(
        self, code: Code, name: str, echo: bool, parent: Child | None = None
    ) -> tuple[Child, Description]:
        actor_type = PROBE if code.script else TEMPLATE
        return await self._start(actor_type, code, name, Describe(), echo, parent)

    async def _start(
        self,
        actor_type: ActorType,
        code: Code,
        name: str,
        question: object,
        echo: bool,
        parent: Child | None = None,
    ) -> tuple[Child, Any]:
        """A template, and its answer to the question."""

        async def try_once() -> tuple[Child, Any]:
            base = parent if parent and parent.alive else self._base_template()
            sinks = self._journal.sinks("template", echo)
            template = self._spawner.spawn(name, template=base, sinks=sinks)
            template.begin(actor_type, lambda message: None, code)
            watch = self._waits.watching(
                "importing the job", lambda: [template if template.pid else base]
            )
            with watch, _killed_on_error(template), contextlib.suppress(ActorDied):
                return template, await template.ask(question)
            exit = await template.wait()
            if template.pid is None and await _await_death(base):
                exit = await base.wait()
            raise Interrupted(Refusal(f"importing {code.path} failed: {exit.cause}", exit.detail))

        template, answer = await retrying(try_once)
        if isinstance(answer, Refusal):
            await template.stop(1)
            raise Refused(answer)
        return template, answer
