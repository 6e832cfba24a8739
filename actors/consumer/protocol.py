"""What the supervisor and a consumer say to each other."""

import enum

import attrs

from tenure.actors.collator.protocol import CollatorStarted
from tenure.actors.coordinator.protocol import Sums
from tenure.actors.hosts.protocol import Meeting
from tenure.actors.phases import Phase
from tenure.actors.runtime.child import ActorType
from tenure.actors.runtime.descriptors import Descriptor
from tenure.actors.runtime.errors import Fault
from tenure.actors.template.code import Code
from tenure.actors.template.protocol import FilesRead, Imported, Warned
from tenure.data.slots.handle import RingHandle, Unit
from tenure.job.cursor import Shape
from tenure.job.errors import Kind
from tenure.loop.protocol import Assignment, Entered, RowFinished, RowKey, Skipped


@attrs.frozen
class RankSpec:
    code: Code
    assignment: Assignment
    attempt: int
    rank: int
    ring: RingHandle
    ledger: Descriptor
    coordinator: Descriptor
    rendezvous: Descriptor | Meeting | None
    snapshot: dict[int, Descriptor]
    """Those of its parts that this host has, by rank."""
    parts: int
    losses: Descriptor
    rows: dict[RowKey, bytes]
    halt_on_entry: bool


class Depth(enum.IntEnum):
    """How far a standby goes before it waits."""

    GROUP = 1
    SET_UP = 2
    REHEARSAL = 3


@attrs.frozen
class WarmupBatch:
    """A copy of a rank's share of one step, for a standby to rehearse on."""

    ring: RingHandle
    units: list[Unit]
    shape: Shape | None


@attrs.frozen
class StandbySpec:
    """Begins a consumer as a standby. Its `RankSpec` follows, if it is ever needed."""

    code: Code
    assignment: Assignment
    rank: int
    rendezvous: Descriptor | Meeting | None
    depth: Depth
    warmup_batch: WarmupBatch | None


@attrs.frozen
class Waiting:
    """A standby has gone as far as it can."""

    where: str
    """Empty if it has rehearsed."""


@attrs.frozen
class Used:
    """The modules that a consumer has had to import on the way through its first step."""

    modules: tuple[str, ...]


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
class StartProfile:
    """Has the next steps recorded. `Profiled` follows."""

    steps: int
    folder: str


@attrs.frozen
class Profiled:
    first_step: int
    last_step: int
    path: str = ""
    table: str = ""
    error: str = ""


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
    kind: Kind = Kind.ERROR
    shortfall_bytes: int | None = None
    on_gpu: bool = False
    is_bad_loss: bool = False


@attrs.frozen
class Halted:
    pass


@attrs.frozen
class Returned:
    logged: Sums


CONSUMER = ActorType(
    "tenure.actors.consumer.actor:Consumer",
    (RankSpec, Spare, TakeSnapshot, StartProfile, CollatorStarted),
    (
        *(Imported, FilesRead, Used, WarmupBatch, Waiting, Skipped, Profiled),
        *(Entered, RowFinished, Metered, Warned, Failed, Halted, Returned),
    ),
)
SCRIPT_CONSUMER = attrs.evolve(CONSUMER, factory="tenure.scripts.consumer:ScriptConsumer")
