"""What a run's machine is told. News of an attempt names it, so that late news changes nothing."""

import attrs

from tenure.actors.coordinator.protocol import Sums
from tenure.job.errors import Refusal
from tenure.job.schedule import Position
from tenure.job.skips import Skips, Span
from tenure.loop.protocol import Entered, Skipped
from tenure.supervisor.plan import Plan
from tenure.supervisor.policy.failure import Failure, Sighting


@attrs.frozen
class ReplaceRequest:
    """What `tenure replace` was asked for."""

    job: str | None = None
    args: list[str] | None = None
    microbatch: int | None = None
    ranks: int | None = None
    data: bool = False
    policy: list[str] = attrs.Factory(list)


@attrs.frozen
class Version:
    """One generation of the code, with the plan that it runs under."""

    tag: str
    """What every host knows it by."""
    number: int
    plan: Plan


@attrs.frozen
class Rewind:
    """What `tenure rewind` was asked for."""

    step: int
    skips: tuple[Span, ...] = ()
    forgets_skips: bool = False
    """Those after the step, which earlier rewinds asked for."""

    def applied_to(self, skips: Skips) -> Skips:
        return skips.back_to(self.step, self.forgets_skips).with_asked(self.skips)


@attrs.frozen
class Segment:
    """A part of a replay, under the code and the split that its steps first had."""

    version: Version
    until: Position


# Of an attempt


@attrs.frozen(slots=False)
class AttemptEvent:
    attempt: int


@attrs.frozen
class RankEntered(AttemptEvent):
    rank: int
    entered: Entered
    reused: int = 0
    """How many samples its host had in memory when the attempt began."""


@attrs.frozen
class RankHalted(AttemptEvent):
    rank: int


@attrs.frozen
class RankReturned(AttemptEvent):
    rank: int
    logged: Sums


@attrs.frozen
class Faulted(AttemptEvent):
    failure: Failure


@attrs.frozen
class Starved(AttemptEvent):
    """A sample cannot be loaded. The steps before it can still be kept."""

    failure: Failure


@attrs.frozen
class Overdue(AttemptEvent):
    """A rank has run out of time. It may only be waiting for the one that hangs."""

    rank: int
    cause: str
    clock: int
    for_s: float = 0.0


@attrs.frozen
class Sighted(AttemptEvent):
    sightings: list[Sighting]


@attrs.frozen(slots=False)
class Progressed(AttemptEvent):
    """Every rank has finished a step, or an evaluation."""

    position: Position
    evaluation: bool = False


@attrs.frozen(slots=False)
class SnapshotTaken(AttemptEvent):
    position: Position
    is_best: bool = False
    """`keep_best` would keep it."""


@attrs.frozen
class PassedOver(AttemptEvent):
    skipped: Skipped


@attrs.frozen
class ShardsTaken(AttemptEvent):
    """One host's ranks have written theirs. The machine hears `SnapshotTaken` once all have."""

    key: str


@attrs.frozen
class FellBack(AttemptEvent):
    """The snapshot is lost, and this older one has taken its place."""

    position: Position | None
    message: str


@attrs.frozen
class Lingered(AttemptEvent):
    """A killed rank has not ended yet. All that the ranks said has been heard."""


@attrs.frozen
class Dissolved(AttemptEvent):
    """No consumer runs any more, and all that they said has been heard."""


# Requests


@attrs.frozen
class ReplaceAsked:
    request: int
    wish: ReplaceRequest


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
    """0 for one that the run was started with."""
    rewind: Rewind


@attrs.frozen
class StopAsked:
    pass


@attrs.frozen
class ClientLeft:
    request: int
    was_waiting: bool


# Of what was ordered, and of the world


@attrs.frozen
class Staged:
    """Every host has imported a request's new code."""

    request: int
    version: Version
    changes: tuple[str, ...] = ()
    new_workers: bool = False


@attrs.frozen
class Warming:
    """A request's new code is imported, and its standbys have begun."""

    request: int


@attrs.frozen
class StagingFailed:
    request: int
    refusal: Refusal


@attrs.frozen
class WentBack:
    """What came after the rewind's step is set aside, and this is the current snapshot."""

    position: Position | None
    segments: tuple[Segment, ...]
    skips: Skips
    aside: str = ""
    went_on: bool = False
    """The run had trained beyond that step, so an early stop there has been overruled."""


@attrs.frozen
class RewindRefused:
    refusal: Refusal
    is_fatal: bool = False


@attrs.frozen
class Saved:
    number: int
    path: str
    step: int


@attrs.frozen
class SaveFailed:
    number: int
    reason: str
    is_final: bool = False
    """Trying again is pointless: another host has written it, or some of it is lost."""


@attrs.frozen
class HostsChanged:
    absent: tuple[int, ...] = ()
    joining: tuple[int, ...] = ()
    lost: Failure | None = None
    """If a host that had been admitted has just gone."""


@attrs.frozen
class Ticked:
    idle_workers: bool = False
    """Some host has no worker that loads."""


RequestEvent = ReplaceAsked | PauseAsked | ResumeAsked | CheckpointAsked | RewindAsked
Event = (
    AttemptEvent
    | RequestEvent
    | StopAsked
    | ClientLeft
    | Staged
    | Warming
    | StagingFailed
    | WentBack
    | RewindRefused
    | Saved
    | SaveFailed
    | HostsChanged
    | Ticked
)
