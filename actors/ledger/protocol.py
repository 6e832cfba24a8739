"""The ledger's events and commands.

An *attempt* is one life of the consumers as a group. A *worker* number is one life of a loader
worker. Events that name an earlier one are stale, and are ignored.

The classes that are sent at every step have no `__slots__`, which halves the time to pickle them.
"""

import attrs

from tenure.actors.runtime.child import ActorType
from tenure.actors.runtime.descriptors import Descriptor
from tenure.data.slots.handle import Runs
from tenure.job.cursor import Bookmark, Shape
from tenure.job.kinds import SourceKind


class IllegalMove(Exception):
    """The event breaks the ledger's rules. It has changed nothing."""


@attrs.frozen
class BadSample:
    source: str
    id: int
    index: int
    """In the dataset, or in the lane."""
    cause: str
    detail: str = ""
    lane: int | None = None

    def describe(self, kind: SourceKind | bool = SourceKind.INDEXED) -> str:
        source = f" of the evaluation set {self.source!r}" if self.source else ""
        if self.lane is not None:
            return f"the item at position {self.index} of lane {self.lane}{source}"
        if kind in (SourceKind.BATCHED, True) and not self.source:
            where = f"dataset index {self.index}" if self.index >= 0 else "in the batch sampler"
            return f"microbatch {self.id} ({where})"
        return f"sample {self.id}{source} (dataset index {self.index})"


UNPLACED = -1
"""Stands for the ID of a training lane's item, which has none until it is loaded."""


@attrs.frozen
class FrontierReset:
    """A new attempt begins at a snapshot. All of the last attempt's leases are revoked."""

    attempt: int
    step: int
    limit_step: int
    """The last step whose samples may be admitted."""
    end_step: int
    epoch: int = 0


@attrs.frozen(slots=False)
class Committed:
    attempt: int
    step: int
    last: bool = False
    """The run ends here, so nothing more is admitted."""


@attrs.frozen(slots=False)
class Covered:
    """A snapshot at this step has been acknowledged."""

    attempt: int
    step: int
    limit_step: int
    epoch: int = 0
    """The next step's, in a stream."""


@attrs.frozen(slots=False)
class Read:
    attempt: int
    reader: int
    source: str
    first: int
    count: int
    phase: int = 0
    """For an evaluation set, the step after which the evaluation runs. For a stream, the epoch."""


@attrs.frozen
class Released:
    """One reader is done with evaluation samples. Training leases end with a commit instead."""

    attempt: int
    reader: int
    source: str
    first: int
    count: int


@attrs.frozen
class Withdrew:
    """A reader gives up its training reads and leases, since it will train no further."""

    attempt: int
    reader: int


@attrs.frozen
class WorkerAdded:
    """A new worker, which starts parked."""

    worker: int
    seat: int = 0


@attrs.frozen
class Staffed:
    """Lanes are shared among this many seats, and each waits for its seat's worker."""

    seats: int


@attrs.frozen
class Parked:
    worker: int
    parked: bool


@attrs.frozen(slots=False)
class Loaded:
    """A worker has finished the oldest of its loads."""

    worker: int
    took_s: float
    failures: tuple[BadSample, ...] = ()
    last_index: int = 0
    is_batched: bool = False
    """Its samples are loaded in one go, so a longer load takes hardly more time."""


@attrs.frozen(slots=False)
class Advanced:
    """A worker has finished an `Advance`, or come as far as it could."""

    worker: int
    lane: int
    took_s: float
    digests: tuple[int, ...] = ()
    """The lane's, after each item that is now in a slot."""
    is_ended: bool = False
    failure: BadSample | None = None
    bookmark: Bookmark | None = None
    counted: int = 0


@attrs.frozen
class WorkerLost:
    """A worker is known to be dead, so the slots that it was writing may be written again."""

    worker: int
    blame: BadSample | None = None
    """What it was loading. Its `source` is not known to the sender, and is not used."""


Event = (
    FrontierReset
    | Committed
    | Covered
    | Read
    | Released
    | Withdrew
    | WorkerAdded
    | Staffed
    | Parked
    | Loaded
    | Advanced
    | WorkerLost
)


@attrs.frozen(slots=False)
class Load:
    """Consecutive samples into consecutive slots. Training samples go by their place here."""

    worker: int
    source: str
    first: int
    count: int
    slot: int
    substitute: int = 0
    """Which of the sample's substitutes to load; 0 for the sample itself."""
    replaced: tuple[int, ...] = ()
    """The dataset index that failed before each of those."""
    singly: bool = False
    """A worker was lost on them, so load them one by one, which finds the one to blame."""


@attrs.frozen(slots=False)
class Advance:
    """A training lane's next items into these slots. With no slots, the rest are only counted."""

    worker: int
    lane: int
    epoch: int
    position: int
    digest: int
    slots: tuple[int, ...]


@attrs.frozen(slots=False)
class Items:
    """What a grant from a stream holds. It may be fewer samples than were asked for."""

    epoch: int
    digests: tuple[int, ...]
    """What the slots' headers have in place of IDs."""
    shape: Shape


@attrs.frozen(slots=False)
class Grant:
    reader: int
    source: str
    first: int
    count: int
    runs: Runs
    items: Items | None = None


@attrs.frozen
class Substituted:
    sample: BadSample
    index: int
    """The dataset index that took its place."""


@attrs.frozen
class Stuck:
    """The run has reached a sample that cannot be loaded."""

    attempt: int
    sample: BadSample
    tries: int


@attrs.frozen
class LeftOut:
    """The items of this host's lanes that an epoch did not use."""

    epoch: int
    count: int
    is_exact: bool


Command = Load | Advance | Grant | Substituted | Stuck | LeftOut


@attrs.frozen
class Lease:
    holder: str
    kind: str
    source: str
    first: int
    count: int
    readers: int
    age_s: float


@attrs.frozen
class View:
    """The ledger at a glance. Its size does not grow with the number of slots."""

    frontier: int
    mark: int
    limit: int
    counts: dict[str, int]
    spans: tuple[tuple[str, int], ...]
    """(state, count) in sample order from the mark, then evaluation slots, then free ones."""
    leases: tuple[Lease, ...]
    evaluated: dict[str, int]
    """How many samples of each set the present evaluation has finished."""


@attrs.frozen
class AddWorker:
    worker: int
    seat: int
    end: Descriptor


@attrs.frozen
class ResetFrontier:
    """Begins an attempt. Its pipes come with it, so none of its messages can arrive earlier."""

    event: FrontierReset
    coordinator: Descriptor
    readers: dict[int, Descriptor]


@attrs.frozen
class Inspect:
    """Asks the ledger for its `View`."""


LEDGER = ActorType(
    "tenure.actors.ledger.actor:LedgerOwner",
    (
        *(AddWorker, ResetFrontier, Inspect, Staffed, Parked, WorkerLost, Loaded, Advanced),
        *(Committed, Covered, Read, Released, Withdrew),
    ),
    (Substituted, Stuck, LeftOut),
)
