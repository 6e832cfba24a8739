"""What the supervisor and a run's actors say to each other, and who accepts what.

Those that only the ledger, the coordinator or the hosts know of are in their `protocol` modules.
"""

import enum
from typing import Any, NamedTuple

import attrs

from .code import Code, Source
from .coordinator import protocol as coordinator
from .hosts.protocol import Arrived, Attach, Carry, Listen, Meeting, Send
from .job import Outline, Policy
from .ledger import protocol as ledger
from .runtime.child import Blueprint
from .runtime.descriptors import Descriptor
from .runtime.errors import Fault
from .runtime.template import Fork
from .schedule import Portion, Position, Schedule


class Clock(enum.IntEnum):
    """The time limits that an actor's vitals can name."""

    SAMPLE = 2
    FIRST_STEP = 3
    STEP = 4
    FIRST_GROUP = 5
    GROUP = 6


class Phase(enum.IntEnum):
    """What a consumer is doing, in the order in which a step does it."""

    SETUP = 0
    RESTORE = 1
    WAITING = 2
    LOADING = 3
    TRANSFER = 4
    FORWARD = 5
    BACKWARD = 6
    UPDATE = 7
    SNAPSHOT = 8
    EVALUATION = 9
    AFTER_THE_LOOP = 10

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


@attrs.frozen
class Refusal:
    """What was asked cannot be done, and trying again would not help."""

    reason: str
    detail: str = ""


# Templates


@attrs.frozen
class Describe:
    """Asks a template for its `Description`, or a `Refusal`."""


@attrs.frozen
class Description:
    outline: Outline
    module: str
    sources: dict[str, Source]
    files: dict[str, str]
    """A checksum of each other file that the import read."""
    spoiled: str
    """Why forks of this template would not work; empty if they do."""
    gpus: int


@attrs.frozen
class Imported:
    source: Source


@attrs.frozen
class FilesRead:
    """What the job's code read as it set up. Another incarnation should find the same."""

    checksums: dict[str, str]


@attrs.frozen
class Warned:
    text: str


# Loader workers


@attrs.frozen
class RingHandle:
    memory: Descriptor
    spill: Descriptor
    slots: int
    slot_bytes: int


@attrs.frozen
class Survey:
    """Asks a worker to build its datasets, for their `Lengths` or a `Refusal`."""


@attrs.frozen
class Lengths:
    dataset: int | None
    epoch: int | None
    """Samples per epoch, the remainder included."""
    order: str
    """A digest of the sampler's first epoch, and how streams are grouped."""
    sets: dict[str, int]
    groups: dict[str, int] = attrs.Factory(dict)
    """The length of each pairing group of streams."""
    warnings: tuple[str, ...] = attrs.field(default=(), eq=False)


@attrs.frozen
class Prime:
    """Asks a worker to load one sample into `memory`, for the size of slot that it needs."""

    source: str
    id: int
    memory: Descriptor


@attrs.frozen
class Employ:
    worker: int
    ring: RingHandle
    ledger: Descriptor
    primed: Prime | None
    """The sample that sized the slots, so that nobody loads it again."""
    portion: Portion


# The ledger


@attrs.frozen
class Hire:
    worker: int
    end: Descriptor


@attrs.frozen
class Rewind:
    """Begins a term. Its pipes come with it, so nothing of that term can arrive before it."""

    event: ledger.Rewound
    coordinator: Descriptor
    readers: dict[int, Descriptor]


@attrs.frozen
class Inspect:
    """Asks the ledger for its `View`."""


# The coordinator


@attrs.frozen
class Form:
    term: int
    position: Position
    ledger: Descriptor
    ranks: tuple[Descriptor, ...]
    slack_steps: int
    """How many steps a lone rank can take before it needs anything to have heard of them."""
    all_ranks: int
    envoy: Descriptor | None = None
    relays: bool = False
    """Another host's coordinator decides, and this one only passes messages on."""


@attrs.frozen
class Disband:
    """Asks the coordinator to read what the term's dead consumers left, and to answer after it."""


# Consumers


@attrs.frozen
class Setting:
    """What a consumer needs to know of its run."""

    directory: str
    run_id: str
    generation: str
    """Differs between any two imports of the job's code."""
    schedule: Schedule
    lengths: Lengths
    policy: Policy
    ranks: int
    own_ranks: range
    """Those on this host."""
    microbatch: int | None
    cuda: bool
    position: Position
    highest_step: int
    """The highest ever committed."""
    retained_steps: int
    """How many steps the slots can hold for replay, and so the most between two snapshots."""
    facts: dict[str, Any]
    """What every checkpoint records of the run."""
    ahead_steps: int = 1
    """How many steps are kept loaded beyond the frontier."""
    audit: str = ""
    """A file in which `tenure check` wants a trace."""
    kill_after: tuple[int, ...] = ()


class RowKey(NamedTuple):
    step: int
    call: int
    """Which call of `map` in the evaluation after that step."""
    source: str
    group: int


@attrs.frozen
class Appointment:
    code: Code
    setting: Setting
    term: int
    rank: int
    ring: RingHandle
    ledger: Descriptor
    coordinator: Descriptor
    rendezvous: Descriptor | Meeting | None
    snapshot: Descriptor | None
    losses: Descriptor
    rows: dict[RowKey, bytes]
    halt_on_entry: bool


@attrs.frozen
class Spare:
    """The buffer for the next snapshot. It also says that the last one was acknowledged."""

    buffer: int
    memory: Descriptor
    alive: tuple[int, ...]
    """The consumer may keep these buffers mapped."""
    carried_s: float = 0.0
    """How long the last snapshot took to reach the other hosts."""


@attrs.frozen
class TakeSnapshot:
    pass


@attrs.frozen
class Snapshotted:
    position: Position
    buffer: int


@attrs.frozen
class Restoration:
    changes: list[str] = attrs.Factory(list)
    """The edited settings that won over the restored ones."""
    restored: list[str] = attrs.Factory(list)
    missing: list[str] = attrs.Factory(list)
    """Kept, but not in the saved state."""
    unused: list[str] = attrs.Factory(list)
    """In the saved state, but not kept."""


@attrs.frozen
class Entered:
    """The rank has restored what it keeps, and is in the loop."""

    device: str
    restoration: Restoration
    logged: coordinator.Sums


@attrs.frozen
class RowFinished:
    key: RowKey
    row: bytes


@attrs.frozen
class GpuMemory:
    uuid: str
    total_bytes: int
    allocated_bytes: int
    reserved_bytes: int
    peak_bytes: int


@attrs.frozen
class Metered:
    """What an incarnation has spent so far."""

    steps: int = 0
    seconds: dict[str, float] = attrs.Factory(dict)
    gpu: GpuMemory | None = None
    losses_compared: int = 0
    losses_differing: int = 0


@attrs.frozen
class Failed:
    fault: Fault
    phase: Phase
    kind: str = "error"
    """`error`, `refusal`, `exit`, `clean exit`, `memory`, or `connection` (a peer's doing)."""
    shortfall_bytes: int | None = None
    on_gpu: bool = False


@attrs.frozen
class Halted:
    pass


@attrs.frozen
class Returned:
    logged: coordinator.Sums


# Checkpoints


@attrs.frozen
class Write:
    """Asks for a snapshot to be written to disk. The answer is `Written` or a `Refusal`."""

    snapshot: Descriptor
    path: str
    block: dict[str, Any]
    last_finite: int | None
    """The step of the newest checkpoint whose weights are finite."""


@attrs.frozen
class Written:
    not_finite: list[str]


@attrs.frozen
class Open:
    """Asks to read a checkpoint into a snapshot buffer, for its block, `Torn` or a `Refusal`."""

    path: str
    snapshot: Descriptor
    advance_scheduler: bool = False


@attrs.frozen
class Torn:
    reason: str


_PACKAGE = __name__.rpartition(".")[0]
BASE = Blueprint(f"{_PACKAGE}.templates:TorchTemplate", (Fork,))
TEMPLATE = Blueprint(f"{_PACKAGE}.templates:JobTemplate", (Fork, Describe))
ARCHIVIST = Blueprint(f"{_PACKAGE}.archivist:Archivist", (Write, Open))
WORKER = Blueprint(
    f"{_PACKAGE}.loader.worker:Worker",
    (Survey, Prime, Employ, ledger.Load),
    (Imported, FilesRead, Warned, Refusal),
)
LEDGER = Blueprint(
    f"{_PACKAGE}.ledger.actor:LedgerOwner",
    (
        *(Hire, Rewind, Inspect, ledger.Parked, ledger.WorkerLost, ledger.Loaded),
        *(ledger.Committed, ledger.Covered, ledger.Read, ledger.Released, ledger.Withdrew),
    ),
    (ledger.Substituted, ledger.Stuck),
)
COORDINATOR = Blueprint(
    f"{_PACKAGE}.coordinator.actor:RankCoordinator",
    (
        *(Form, Disband, Snapshotted, ledger.Covered),
        *(coordinator.Finished, coordinator.Ready, coordinator.HaltAsked),
        *(coordinator.Agreed, coordinator.Go, coordinator.Halt),
    ),
    (coordinator.Agreed, Snapshotted),
)
ENVOY = Blueprint(
    f"{_PACKAGE}.hosts.envoy:Envoy",
    (
        *(Listen, Send, Attach, ledger.Covered, coordinator.Finished, coordinator.Ready),
        *(coordinator.Agreed, coordinator.Go, coordinator.Halt),
    ),
    (Arrived,),
)
COURIER = Blueprint(f"{_PACKAGE}.hosts.courier:Courier", (Carry,))
CONSUMER = Blueprint(
    f"{_PACKAGE}.consumer.actor:Consumer",
    (Spare, TakeSnapshot, ledger.Grant, coordinator.Agreed, coordinator.Go, coordinator.Halt),
    (Imported, FilesRead, Entered, RowFinished, Metered, Warned, Failed, Halted, Returned),
)
