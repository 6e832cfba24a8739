"""The events that the run's machine is told of.

An event states a fact and leaves the decision to the machine. News of an attempt names the attempt,
and news of standbys names their key, so that the machine can ignore news that comes too late.
"""

import enum

import attrs

from tenure.actors.consumer.protocol import StartAgain
from tenure.actors.coordinator.protocol import Sums
from tenure.job.errors import Refusal
from tenure.job.schedule import Position
from tenure.job.skips import Skips, Span
from tenure.loop.protocol import Entered, Skipped
from tenure.supervisor.policy.failure import Failure, RankStack
from tenure.supervisor.policy.generation import Generation


@attrs.frozen
class ReplaceRequest:
    """The options of one `tenure replace`. None leaves a value as it is."""

    job: str | None = None
    args: list[str] | None = None
    microbatch: int | None = None
    ranks: int | None = None
    data: bool = False
    """Whether the workers are to run the new code too."""
    policy: list[str] = attrs.Factory(list)
    set: list[str] = attrs.Factory(list)
    """Single arguments to change, each as `NAME=VALUE`."""


@attrs.frozen
class Rewind:
    """The options of one `tenure rewind`. `history.json` stores them under these names."""

    step: int
    skips: tuple[Span, ...] = ()
    forgets_skips: bool = False
    """Whether to drop the skips after `step` that earlier rewinds have asked for."""

    def applied_to(self, skips: Skips) -> Skips:
        """Returns the run's skips as they will be after this rewind."""
        return skips.back_to(self.step, self.forgets_skips).with_asked(self.skips)


@attrs.frozen
class Segment:
    """Consecutive steps of a replay that first ran under the same code and the same split."""

    generation: Generation
    until: Position


# News of an attempt


@attrs.frozen(slots=False)
class AttemptEvent:
    """The base of all news of an attempt."""

    attempt: int


@attrs.frozen
class RankEntered(AttemptEvent):
    """A rank has finished its set-up and its restore, and is in the training loop."""

    rank: int
    entered: Entered
    reused: int = 0
    """How many samples its host had in memory when the attempt began."""


@attrs.frozen
class RankHalted(AttemptEvent):
    """A rank has left its loop at a boundary, as it was asked to."""

    rank: int


@attrs.frozen
class StillWorking(AttemptEvent):
    """A rank has shown work in a step that has taken long."""


@attrs.frozen
class RankStartsAgain(AttemptEvent):
    """A script's rank has learnt something that all ranks must know from their first line."""

    request: StartAgain


@attrs.frozen
class RankReturned(AttemptEvent):
    """The user's `train` has returned on a rank."""

    rank: int
    logged: Sums


@attrs.frozen
class Faulted(AttemptEvent):
    """A rank, or something that the ranks depend on, has failed."""

    failure: Failure


@attrs.frozen
class DataFailed(AttemptEvent):
    """A sample cannot be loaded. The steps before it can still be kept."""

    failure: Failure


@attrs.frozen
class Overdue(AttemptEvent):
    """A rank has run out of time. It may only be waiting for the one that hangs."""

    rank: int
    cause: str
    clock: int
    for_s: float = 0.0
    """How long the rank has been standing still."""


@attrs.frozen
class StacksCollected(AttemptEvent):
    """The ranks' stacks have been collected. Those of a lost host are missing."""

    stacks_of_ranks: list[RankStack]


@attrs.frozen(slots=False)
class Progressed(AttemptEvent):
    """Every rank has finished a step, or an evaluation."""

    position: Position
    evaluation: bool = False


@attrs.frozen(slots=False)
class SnapshotTaken(AttemptEvent):
    """A new snapshot is whole, and a restart would now begin from it."""

    position: Position
    is_best: bool = False
    """Whether `Policy.keep_best` would keep a checkpoint of it."""


@attrs.frozen
class StepSkipped(AttemptEvent):
    """The loop has skipped a step."""

    skipped: Skipped


@attrs.frozen
class ShardsTaken(AttemptEvent):
    """One host's ranks have written their shards of a snapshot.

    The executor collects these, and the machine hears `SnapshotTaken` once every shard is safe.
    """

    key: str


@attrs.frozen
class SnapshotLost(AttemptEvent):
    """The attempt cannot start, because both hosts that held some shard have been lost."""

    cause: str


@attrs.frozen
class Lingered(AttemptEvent):
    """A killed rank has not ended yet. All that the ranks said has been heard."""


@attrs.frozen
class RanksEnded(AttemptEvent):
    """No consumer runs any more, and all that they said has been heard."""


# News of standbys


class StandbyLoss(enum.Enum):
    """Why a host no longer has its standbys."""

    DIED = "died"
    """One was killed, or lost its connection to another."""
    RAISED = "raised"
    """The user's code raised in one."""
    NO_MEMORY = "no memory"
    EXCLUSIVE_GPU = "exclusive GPU"
    """None was started, because a consumer's GPU admits only one process."""
    OUTDATED = "outdated"
    """The consumers have compiled something since the standbys began."""
    TOO_LATE = "too late"
    """The consumers or the code that they were ordered for had gone when the order came."""


@attrs.frozen
class StandbysReady:
    """One host's standbys have gone as far as they can."""

    key: str
    where: str = ""
    """The place in the user's code at which they had to stop, or empty if they have warmed up."""


@attrs.frozen
class StandbysLost:
    """One host's standbys are gone, or could not be started."""

    key: str
    loss: StandbyLoss
    cause: str
    detail: str = ""


StandbyEvent = StandbysReady | StandbysLost


# Requests. Each has a number, by which the machine informs and answers its client.


@attrs.frozen
class ReplaceAsked:
    request: int
    asked: ReplaceRequest


@attrs.frozen
class PauseAsked:
    request: int


@attrs.frozen
class ResumeAsked:
    request: int


@attrs.frozen
class CheckpointAsked:
    request: int
    to: str | None = None


@attrs.frozen
class RewindAsked:
    request: int
    """It is 0 for a rewind that the run was started with, which has no client."""
    rewind: Rewind


@attrs.frozen
class StopAsked:
    """A signal or `tenure stop` has come. It needs no answer."""


@attrs.frozen
class ClientLeft:
    """The client of a request has disconnected."""

    request: int
    was_waiting: bool
    """Whether it was interrupted while it waited, rather than never meaning to wait."""
    state_bytes: int = 0
    """The size of the state, whose weights a replacement's set-up may have to read."""


# The outcomes of commands


@attrs.frozen
class ReplacementImported:
    """Every host has imported a replacement's code, and they agree on it."""

    request: int
    generation: Generation


@attrs.frozen
class ImportFailed:
    """A replacement's code could not be imported, or does not fit the run."""

    request: int
    refusal: Refusal


@attrs.frozen
class WentBack:
    """All that came after a rewind's step is set aside, and an earlier snapshot is current."""

    position: Position | None
    """The position of that snapshot, or None if the run is back at its beginning."""
    segments: tuple[Segment, ...]
    """The replay that leads from there to the rewind's step."""
    skips: Skips
    aside: str = ""
    """The folder that now holds the later checkpoints, if there were any."""
    went_on: bool = False
    """Whether the run had trained beyond the step, which overrules an early stop there."""
    is_imported: bool = False
    """Whether the step's state is the `--from` file, of which the run folder has no copy."""


@attrs.frozen
class RewindRefused:
    """The run could not go back."""

    refusal: Refusal
    is_fatal: bool = False
    """Whether it has lost its present state on the way, so that it cannot go on."""


@attrs.frozen
class FellBack:
    """A checkpoint has taken the place of the snapshot that was lost."""

    position: Position | None
    """It is None if there was no checkpoint, so that the run is back at its beginning."""
    path: str = ""


@attrs.frozen
class FallBackFailed:
    failure: Failure


@attrs.frozen
class Saved:
    number: int
    path: str
    step: int


@attrs.frozen
class SaveFailed:
    number: int
    reason: str
    is_saved_elsewhere: bool = False
    """Whether another host has written the same checkpoint to its own disk."""
    has_lost_shards: bool = False


# The world


@attrs.frozen
class HostsChanged:
    """A host has been lost, has come back, or has been admitted again."""

    absent: tuple[int, ...] = ()
    joining: tuple[int, ...] = ()
    """The hosts that are back and have yet to be admitted."""
    lost: Failure | None = None
    """The failure, if a host that had been admitted has just gone."""


@attrs.frozen
class Ticked:
    """Some time has passed."""

    idle_workers: bool = False
    """Whether some host has no worker that loads."""


RequestEvent = ReplaceAsked | PauseAsked | ResumeAsked | CheckpointAsked | RewindAsked
Event = (
    AttemptEvent
    | StandbyEvent
    | RequestEvent
    | StopAsked
    | ClientLeft
    | ReplacementImported
    | ImportFailed
    | WentBack
    | RewindRefused
    | FellBack
    | FallBackFailed
    | Saved
    | SaveFailed
    | HostsChanged
    | Ticked
)
