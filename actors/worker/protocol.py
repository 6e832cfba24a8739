"""The messages between the supervisor and a worker.

A worker's loads come from the ledger, so those messages are in `tenure.actors.ledger.protocol`.
"""

import attrs

from tenure.actors.runtime.child import ActorType
from tenure.actors.runtime.descriptors import Descriptor
from tenure.actors.template.protocol import FilesRead, Imported, Warned
from tenure.data.lengths import Lengths
from tenure.data.revision import ORIGINAL, Outdated, Revision
from tenure.data.slots.handle import RingHandle
from tenure.job.conventions import Conventions
from tenure.job.cursor import Bookmark, Cursor, Diverged, Replaying
from tenure.job.errors import Refusal
from tenure.job.schedule import Portion


@attrs.frozen
class MeasureData:
    """The supervisor asks a worker to build its datasets. It answers `Lengths` or a `Refusal`."""

    revision: Revision = ORIGINAL
    """The loop's changes, which the worker is to make to its own data."""


@attrs.frozen
class MeasureSample:
    """The supervisor asks a worker to load one sample into `memory`, to size the slots by.

    It answers `SampleMeasured`, a `Refusal`, or None if that ID has no sample.
    """

    source: str
    id: int
    """The sample's ID; or in the training stream, the lane whose first item is wanted."""
    memory: Descriptor
    cursor: Cursor


@attrs.frozen
class SampleMeasured:
    """A worker's answer that says what slots samples like the one that it has loaded need."""

    slot_bytes: int
    columnar: int
    """The digest of the sample's layout if its fields should lie in columns, and otherwise 0."""


@attrs.frozen
class FaultInSlots:
    """The supervisor has the worker that measured a sample give pages to the first slots' columns.

    New pages cost several times what a load into them does, and until the job's set-up has ended
    the worker has nothing else to do. It stops as soon as another message comes.
    """

    ring: RingHandle
    slots: int


@attrs.frozen
class StartLoading:
    """The supervisor gives a worker the slots and a pipe to the ledger, which it then serves."""

    worker: int
    ring: RingHandle
    ledger: Descriptor
    primed: MeasureSample | None
    """The request for the sample that sized the slots, so that nobody loads that one again."""
    portion: Portion
    cursor: Cursor
    """Where the run stands. No training step before it will be asked for."""
    conventions: Conventions
    """The run's conventions, whose seeds may have been settled since the worker began."""
    lengths: Lengths
    """What the data measured before the loop had changed it."""


@attrs.frozen
class FindBookmark:
    """A worker asks the supervisor for the nearest `Bookmark` before `wanted`, or None."""

    wanted: Bookmark


WORKER = ActorType(
    "tenure.actors.worker.actor:Worker",
    (MeasureData, MeasureSample, FaultInSlots, StartLoading),
    (Imported, FilesRead, Warned, Refusal, FindBookmark, Replaying, Diverged, Outdated),
)
