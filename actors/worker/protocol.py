"""What the supervisor asks of a loader worker. Its loads come from the ledger."""

import attrs

from tenure.actors.runtime.child import ActorType
from tenure.actors.runtime.descriptors import Descriptor
from tenure.actors.template.protocol import FilesRead, Imported, Warned
from tenure.data.slots.handle import RingHandle
from tenure.job.conventions import Conventions
from tenure.job.cursor import Bookmark, Cursor, Diverged, Replaying
from tenure.job.errors import Refusal
from tenure.job.schedule import Portion


@attrs.frozen
class MeasureData:
    """Asks a worker to build its datasets, for their `Lengths` or a `Refusal`."""


@attrs.frozen
class Prime:
    """Asks a worker to load one sample into `memory`, for `Primed`."""

    source: str
    id: int
    """In a training stream, the lane."""
    memory: Descriptor
    cursor: Cursor


@attrs.frozen
class Primed:
    slot_bytes: int
    columnar: int


@attrs.frozen
class StartLoading:
    worker: int
    ring: RingHandle
    ledger: Descriptor
    primed: Prime | None
    """The sample that sized the slots, so that nobody loads it again."""
    portion: Portion
    cursor: Cursor
    conventions: Conventions
    """They may have been settled since the worker began."""


@attrs.frozen
class FindBookmark:
    """Asks the supervisor for the `Bookmark` from which to reach this one, or None."""

    wanted: Bookmark


WORKER = ActorType(
    "tenure.actors.worker.actor:Worker",
    (MeasureData, Prime, StartLoading),
    (Imported, FilesRead, Warned, Refusal, FindBookmark, Replaying, Diverged),
)
