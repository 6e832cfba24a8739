"""The messages between the supervisor and a consumer, the actor that runs `train` for one rank."""

import enum

import attrs

from tenure.actors.collator.protocol import CollatorStarted, CollatorsWanted
from tenure.actors.coordinator.protocol import Sums
from tenure.actors.hosts.protocol import StoreAddress
from tenure.actors.phases import Phase
from tenure.actors.runtime.child import ActorType
from tenure.actors.runtime.descriptors import Descriptor
from tenure.actors.runtime.errors import Fault
from tenure.actors.template.code import Code
from tenure.actors.template.protocol import FilesRead, Imported, Libraries, Warned
from tenure.data.slots.handle import RingHandle, Unit
from tenure.job.cursor import Shape
from tenure.job.errors import FailureKind
from tenure.loop.protocol import Assignment, Entered, RowFinished, RowKey, Skipped, StepsExpected
from tenure.state.buffers import SnapshotBuffer, SnapshotMemory


@attrs.frozen
class SampleSupply:
    """What a job's rank needs in order to get its samples, and to skip those that it has done."""

    ring: RingHandle
    ledger: Descriptor
    rows: dict[RowKey, bytes]
    """The rank's evaluation rows that an earlier attempt has finished."""


@attrs.frozen
class RankSpec:
    """Makes a process the consumer of one rank, and hands it that rank's memory and pipes."""

    code: Code
    assignment: Assignment
    rank: int
    samples: SampleSupply | None
    """It is None for a script, which loads its own data."""
    coordinator: Descriptor
    rendezvous: Descriptor | StoreAddress | None
    """Where the process group forms: in shared memory, at the hosts' store, or not at all."""
    snapshot: dict[int, SnapshotMemory]
    """The shards of the snapshot that this host has, by rank. It is empty at a run's beginning."""
    shards: int
    """How many shards the snapshot has on all hosts, or 0 if it is not sharded."""
    losses: Descriptor
    """The memory in which recent losses outlive a consumer, so that a replay can be compared."""
    batches: Descriptor
    """The memory in which the batches of a script's own loaders outlive this rank's consumer."""
    dtensor_shapes: bytes = b""
    """What an earlier consumer of this rank has reported in `FirstStepTaken`."""


class StandbyDepth(enum.IntEnum):
    """How far a standby goes before it waits."""

    GROUP = 1
    """It makes its CUDA context and forms the process group."""
    SET_UP = 2
    """It also runs `train` up to the loop."""
    REHEARSAL = 3
    """It also takes one step on a warm-up batch, so that compiling and tuning are done."""


@attrs.frozen
class WarmupBatch:
    """A consumer sends this copy of one step's samples, for a standby to warm up on."""

    ring: RingHandle
    units: list[Unit]
    shape: Shape | None


@attrs.frozen
class SendWarmupBatch:
    """Asks a consumer for a `WarmupBatch` of its next step."""


@attrs.frozen
class Recompiled:
    """A consumer has compiled something, which a standby that has rehearsed may hold otherwise."""


@attrs.frozen
class GpuAllowance:
    """How much a standby may allocate on the GPU that it shares with a consumer."""

    uuid: str
    size_bytes: int


@attrs.frozen
class StandbySpec:
    """Begins a consumer as a standby. Its `RankSpec` follows, if it is ever needed."""

    code: Code
    assignment: Assignment
    rank: int
    rendezvous: Descriptor | StoreAddress | None
    depth: StandbyDepth
    warmup_batch: WarmupBatch | None
    gpu_allowance: GpuAllowance | None = None
    is_confined: bool = False
    """Nobody has asked for a warm standby, so it must not act outside its process."""


@attrs.frozen
class Waiting:
    """A standby has gone as far as it can."""

    where: str
    """The place in the user's code at which it had to stop, or empty if it has warmed up."""


@attrs.frozen
class FirstStepTaken:
    """A consumer reports what its set-up and its first step have shown about the next restart."""

    libraries: tuple[Libraries, ...]
    """The modules that it has had to import, for the template to preload."""
    dtensor_shapes: bytes
    """What its successor need not work out again (see `dtensor_shapes`)."""
    holds_exclusively: bool
    """It has a port, a lock or a device, so its successor must wait until it is quite gone."""


@attrs.frozen
class SpareBuffer:
    """Gives a consumer the buffer for its next snapshot, and so acknowledges the last one."""

    buffers: dict[int, SnapshotBuffer]
    """One for each rank of the host. Unless the state is sharded, only rank 0's is used."""
    alive: tuple[int, ...]
    """The consumer may keep these buffers mapped."""
    changing_bytes: int = 0
    """The size of the last snapshot's buffer."""
    sending_s: float = 0.0
    """How long the last snapshot took to reach the other hosts."""


@attrs.frozen
class TakeSnapshot:
    """Asks rank 0 for a snapshot at the next boundary."""


@attrs.frozen
class StartProfile:
    """Asks a consumer to profile its next steps. `Profiled` follows."""

    steps: int
    folder: str


@attrs.frozen
class Profiled:
    """A consumer has written a trace to `path`, or says in `error` why it could not."""

    first_step: int
    last_step: int
    path: str = ""
    table: str = ""
    error: str = ""


@attrs.frozen
class GpuMemory:
    """What torch's allocator reports of a consumer's GPU."""

    uuid: str
    total_bytes: int
    allocated_bytes: int
    reserved_bytes: int
    peak_bytes: int


@attrs.frozen
class Metered:
    """A consumer reports what it has spent so far, for the status and the cost reports."""

    steps: int = 0
    seconds: dict[str, float] = attrs.Factory(dict)
    gpu: GpuMemory | None = None
    losses_compared: int = 0
    losses_differing: int = 0
    evaluations: int = 0


@attrs.frozen
class Failed:
    """The user's `train` has raised. This is the consumer's last message."""

    fault: Fault
    phase: Phase
    kind: FailureKind = FailureKind.ERROR
    shortfall_bytes: int | None = None
    on_gpu: bool = False
    is_bad_loss: bool = False
    exit_status: int = 1
    """What `python` would have exited with."""
    is_unexplained: bool = False
    """The code has exited, and only what it has printed can tell why."""


@attrs.frozen
class Halted:
    """The consumer has left its loop at a boundary, as it was asked to."""


@attrs.frozen
class StartAgain:
    """A script's consumer has learnt something that all its ranks must know from their first line.

    This is its last message, and no failure.
    """

    ranks: int = 0
    """How many ranks the script starts by itself, if that is the news."""
    first_loop: str = ""
    """Where it trains, if that is the news."""


@attrs.frozen
class Returned:
    """The user's `train` has returned, having logged these numbers after its loop."""

    logged: Sums


CONSUMER = ActorType(
    "tenure.actors.consumer.actor:Consumer",
    (RankSpec, SpareBuffer, TakeSnapshot, SendWarmupBatch, StartProfile, CollatorStarted),
    (
        Imported,
        FilesRead,
        FirstStepTaken,
        CollatorsWanted,
        WarmupBatch,
        Recompiled,
        Waiting,
        Skipped,
        StepsExpected,
        StartAgain,
        Profiled,
        Entered,
        RowFinished,
        Metered,
        Warned,
        Failed,
        Halted,
        Returned,
    ),
)
SCRIPT_CONSUMER = attrs.evolve(CONSUMER, factory="tenure.scripts.consumer:ScriptConsumer")
