"""What a template is asked, and what any process that runs the job's code reports of it."""

import attrs

from tenure.actors.runtime.child import ActorType
from tenure.actors.runtime.template import Fork
from tenure.actors.template.code import ModuleSource
from tenure.actors.template.script import Libraries, Script
from tenure.job.conventions import Conventions
from tenure.job.summary import JobSummary


@attrs.frozen
class Describe:
    """Asks a template for its `Description`, or a `Refusal`."""


@attrs.frozen
class Description:
    outline: JobSummary
    module: str
    sources: dict[str, ModuleSource]
    files: dict[str, str]
    """A checksum of each other file that the import read."""
    spoiled: str
    """Why forks of this template would not work; empty if they do."""
    gpus: int
    script: Script | None = None
    """With what the probe has found out."""
    conventions: Conventions = attrs.Factory(lambda: Conventions(edition=1))
    """Those that a new run of this code would begin with."""


@attrs.frozen
class Preload:
    """Asks a template to import these too. It answers with its `Fitness`."""

    libraries: Libraries
    are_late: bool = False
    """A consumer has imported them, after others had started without them."""


@attrs.frozen
class Fitness:
    spoiled: str
    gpus: int
    has_drawn: bool = False
    """The imports have drawn random numbers, so a fork that skips them would draw other ones."""


@attrs.frozen
class Imported:
    source: ModuleSource


@attrs.frozen
class FilesRead:
    """What the job's code read as it set up. Another incarnation should find the same."""

    checksums: dict[str, str]


@attrs.frozen
class Warned:
    text: str


BASE = ActorType("tenure.actors.template.actor:TorchTemplate", (Fork,))
TEMPLATE = ActorType("tenure.actors.template.actor:JobTemplate", (Fork, Describe, Preload))
LIBRARIES = ActorType("tenure.scripts.templates:LibraryTemplate", (Fork, Preload))
PROBE = ActorType("tenure.scripts.templates:Probe", (Fork, Describe))
