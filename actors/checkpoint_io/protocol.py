"""What a checkpoint I/O process is asked, and its answers."""

from typing import Any

import attrs

from tenure.actors.runtime.child import ActorType
from tenure.actors.runtime.descriptors import Descriptor
from tenure.state.sources import ImportKind


@attrs.frozen
class Write:
    """Asks for a snapshot to be written to disk. The answer is `Written` or a `Refusal`."""

    snapshot: Descriptor
    path: str
    block: dict[str, Any]
    last_finite: int | None
    """The step of the newest checkpoint whose weights are finite."""


@attrs.frozen
class WriteShards:
    """Asks for these ranks' parts to be written into a draft. May answer a `Refusal`."""

    parts: dict[int, Descriptor]
    draft: str


@attrs.frozen
class Commit:
    """Asks for a draft that has all its parts to become a checkpoint. Is answered like `Write`."""

    draft: str
    path: str
    block: dict[str, Any]
    last_finite: int | None


@attrs.frozen
class Written:
    not_finite: list[str]


@attrs.frozen
class Open:
    """Asks to read a checkpoint into a snapshot buffer, for its block, `Torn` or a `Refusal`.

    Of a folder only the block is read.
    """

    path: str
    snapshot: Descriptor
    source: ImportKind | None = None
    """None for one of the run's own."""


@attrs.frozen
class OpenShards:
    """Asks to read some of a folder's `count` parts into buffers. May answer as `Open` fails."""

    path: str
    parts: dict[int, Descriptor]
    count: int
    source: ImportKind | None = None
    """None for one of the run's own."""


@attrs.frozen
class Torn:
    reason: str


Task = Write | WriteShards | Commit | Open | OpenShards

CHECKPOINT_IO = ActorType(
    "tenure.actors.checkpoint_io.actor:CheckpointIO", (Write, WriteShards, Commit, Open, OpenShards)
)
