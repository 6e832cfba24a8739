"""The commands that the run's machine gives.

The driver and the executor carry them out, and many go to every host's node as they are. Where a
command has an outcome that the machine must know, its docstring names the event that follows.
"""

import enum
from typing import Any

import attrs

from tenure.actors.consumer.protocol import StandbyDepth
from tenure.actors.coordinator.protocol import Sums
from tenure.job.errors import Refusal
from tenure.job.skips import Skips
from tenure.loop.protocol import AttemptSpec
from tenure.supervisor.policy.events import ReplaceRequest, Rewind
from tenure.supervisor.policy.failure import Failure


class RunState(enum.StrEnum):
    """The one word by which the status and the client describe a run.

    It is coarser than the machine's `Mode`, and changes only once a change has taken effect. A run
    stays `running` through a restart, and stays `paused` while it tries new code.
    """

    STARTING = "starting"
    RUNNING = "running"
    PAUSED = "paused"
    HELD = "held"
    COMPLETED = "completed"
    STOPPED = "stopped"
    FAILED = "failed"


ENDED = (RunState.COMPLETED, RunState.STOPPED, RunState.FAILED)


# Attempts


@attrs.frozen
class BeginAttempt:
    """Start consumers on every host, from the current snapshot. `AttemptEvent`s follow."""

    spec: AttemptSpec


@attrs.frozen
class AskHalt:
    """Have the ranks leave their loop at the next boundary. Each answers with `RankHalted`."""

    attempt: int


@attrs.frozen
class AskSnapshot:
    """Have the ranks take a snapshot at the next boundary. `SnapshotTaken` follows."""

    attempt: int


@attrs.frozen
class RenewLimits:
    """Give every rank's present step the whole of its time limit again."""

    attempt: int


@attrs.frozen
class CollectStacks:
    """Collect the stack of every rank, to find the one that hangs. `StacksCollected` follows."""

    attempt: int
    clock: int
    """The time limit that has run out, as a `Clock`."""


@attrs.frozen
class EndRanks:
    """End the consumers. `RanksEnded` follows, after all that they have said."""

    attempt: int
    returned: bool
    """Whether `train` has returned on every rank, so that their exit handlers may take long."""


@attrs.frozen
class RecordOutcome:
    """Record how the attempt ended, in the events and in the cost reports."""

    attempt: int
    failure: Failure | None
    returned: bool = False


# Standbys


@attrs.frozen
class WarmStandbys:
    """Start a standby for each rank. Each host answers with `StandbysReady` or `StandbysLost`."""

    key: str
    """The name of this set of standbys. It is never used again."""
    generation: str
    microbatch: int | None
    depth: StandbyDepth
    first_loop: str = ""
    is_awaited: bool = False
    """A replacement waits for them, so they do not give way to the training."""
    is_confined: bool = False
    """They are warm without having been asked for, so they must be harmless and easily afforded."""


@attrs.frozen
class DismissStandbys:
    """Kill the standbys with this key, unless they are gone or have become consumers."""

    key: str


# Code


@attrs.frozen
class ImportReplacement:
    """Import new code on every host. `ReplacementImported` or `ImportFailed` follows."""

    request: int
    number: int
    """The number that the new generation will have."""
    asked: ReplaceRequest
    is_alone: bool = False
    """Whether the consumers have left, so that the import may use the GPUs."""


@attrs.frozen
class KeepGeneration:
    """Make this generation the run's only one.

    All that it has done becomes final. Any other generation is dropped, with all that it has done.
    """

    generation: str


# Snapshots and checkpoints


@attrs.frozen
class Save:
    """Write the newest snapshot that no rollback can undo. `Saved` or `SaveFailed` follows."""

    number: int = 0
    """The answer repeats it, since several saves can be under way."""
    completed: bool = False
    to: str | None = None
    """A path outside the run folder, if the user has named one."""
    awaited: bool = False
    """Whether something waits for this save, in which case the answer waits for every host."""


@attrs.frozen
class Replicate:
    """Give every host the current snapshot. A new attempt does that by itself."""


@attrs.frozen
class FallBack:
    """Replace a lost snapshot with the newest checkpoint. `FellBack` or its failure follows."""


@attrs.frozen
class GoBack:
    """Load the last checkpoint before a rewind's step. `WentBack` or `RewindRefused` follows."""

    rewind: Rewind
    skips: Skips


@attrs.frozen
class UndoEarlyStop:
    """Clear the current snapshot's note of an early stop, so that a replay can train past it."""


@attrs.frozen
class EndRewind:
    """Note in the run folder that the replay has arrived, so that no later start repeats it."""


# Hosts and time


@attrs.frozen
class Admit:
    """Take in the hosts that have come back. `HostsChanged` follows."""


@attrs.frozen
class Wake:
    """Send `Ticked` after this delay, because the regular tick would come too late."""

    delay_s: float


# Telling the user


@attrs.frozen
class Log:
    """Add the numbers that the job has logged outside a step to the metrics."""

    step: int
    phase: str
    sums: Sums


@attrs.frozen
class Say:
    """Record an event of the whole run, and print it, on every host."""

    event: str
    message: str
    style: str = ""
    fields: dict[str, Any] = attrs.Factory(dict)


@attrs.frozen
class Note:
    """Record an event on this host, without printing it."""

    event: str
    message: str
    fields: dict[str, Any] = attrs.Factory(dict)


@attrs.frozen
class Warn:
    """Record and print a warning on this host."""

    message: str
    fields: dict[str, Any] = attrs.Factory(dict)


@attrs.frozen
class Print:
    """Print on this host's console, without recording anything."""

    text: str = ""
    style: str = "yellow"
    details: tuple[str, ...] = ()
    """Tracebacks or stacks. Each is shown only the first time that it occurs."""
    repeats: bool = False
    """Whether to show those details even if they were shown before."""


@attrs.frozen
class Inform:
    """Tell a request's client how far the request has got."""

    request: int
    text: str


@attrs.frozen
class Answer:
    """Give a request its one answer."""

    request: int
    result: dict[str, Any] | Refusal


Command = (
    BeginAttempt
    | AskHalt
    | AskSnapshot
    | RenewLimits
    | CollectStacks
    | EndRanks
    | RecordOutcome
    | WarmStandbys
    | DismissStandbys
    | ImportReplacement
    | KeepGeneration
    | Save
    | Replicate
    | FallBack
    | GoBack
    | UndoEarlyStop
    | EndRewind
    | Admit
    | Wake
    | Log
    | Say
    | Note
    | Warn
    | Print
    | Inform
    | Answer
)


class Outbox(list[Command]):
    """The commands that the present event has led to so far.

    The run's machine and its parts share one outbox, which keeps their commands in order. It also
    carries the time of the event, so that none of them needs a clock.
    """

    now_s = 0.0

    def say(self, event: str, message: str, style: str = "", **fields: Any) -> None:
        self.append(Say(event, message, style, fields))

    def refuse(self, request: int, reason: str) -> None:
        self.append(Answer(request, Refusal(reason)))

    def take(self) -> list[Command]:
        """Returns the commands, and leaves the outbox empty."""
        commands = list(self)
        self.clear()
        return commands
