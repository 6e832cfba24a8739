"""What a run's machine orders. Many go to every host's node as they are."""

import enum
from typing import Any

import attrs

from tenure.actors.coordinator.protocol import Sums
from tenure.job.errors import Refusal
from tenure.job.schedule import Position
from tenure.job.skips import Skips
from tenure.supervisor.policy.events import ReplaceRequest, Rewind, Version
from tenure.supervisor.policy.failure import Failure


class RunState(enum.StrEnum):
    STARTING = "starting"
    RUNNING = "running"
    PAUSED = "paused"
    HELD = "held"
    COMPLETED = "completed"
    STOPPED = "stopped"
    FAILED = "failed"


ENDED = (RunState.COMPLETED, RunState.STOPPED, RunState.FAILED)


@attrs.frozen
class BeginAttempt:
    """Start consumers on every host, from the current snapshot."""

    attempt: int
    version: Version
    highest_step: int
    halt_on_entry: bool
    skips: Skips = attrs.Factory(Skips)
    until: Position | None = None
    """Where a segment of a replay ends."""


@attrs.frozen
class GoBack:
    """Make the nearest earlier checkpoint the snapshot. `WentBack` or `RewindRefused` follows."""

    rewind: Rewind
    skips: Skips


@attrs.frozen
class GoOn:
    """The current snapshot was the last of an early stop, and is not the last any more."""


@attrs.frozen
class EndRewind:
    """The replay has arrived, so no later start need take it up."""


@attrs.frozen
class StandBy:
    """Have standbys ready for this, if its policy wants any. With None, have none."""

    version: Version | None


@attrs.frozen
class AskHalt:
    attempt: int


@attrs.frozen
class AskSnapshot:
    attempt: int


@attrs.frozen
class Look:
    """Find where the ranks are. `Sighted` follows."""

    attempt: int
    clock: int


@attrs.frozen
class Dissolve:
    """End the consumers. `Dissolved` follows their last words."""

    attempt: int
    returned: bool


@attrs.frozen
class Conclude:
    """Record how the attempt ended."""

    attempt: int
    failure: Failure | None
    returned: bool = False


@attrs.frozen
class Import:
    """Import new code on every host. `Staged` or `StagingFailed` follows."""

    request: int
    number: int
    wish: ReplaceRequest


@attrs.frozen
class Keep:
    """This code is the run's. What it did is final; any other is dropped, with all that it did."""

    tag: str


@attrs.frozen
class Save:
    """Write the newest snapshot that no rollback can undo. `Saved` or `SaveFailed` follows."""

    number: int = 0
    completed: bool = False
    to: str | None = None
    awaited: bool = False
    """Someone waits for it, so the answer waits for every host's disk."""


@attrs.frozen
class Replicate:
    """Give every host the current snapshot, as no attempt is about to."""


@attrs.frozen
class Admit:
    """Take in the hosts that have come back."""


@attrs.frozen
class Log:
    step: int
    phase: str
    sums: Sums


@attrs.frozen
class Say:
    """An event of the whole run, for every host's journal and console."""

    event: str
    message: str
    style: str = ""
    fields: dict[str, Any] = attrs.Factory(dict)


@attrs.frozen
class Print:
    """For this host's console alone."""

    text: str = ""
    style: str = "yellow"
    details: tuple[str, ...] = ()
    """Tracebacks or stacks, of which each is shown once."""


@attrs.frozen
class Inform:
    """Tell a request's client how far it has got."""

    request: int
    text: str


@attrs.frozen
class Answer:
    request: int
    result: dict[str, Any] | Refusal


@attrs.frozen
class Wake:
    """Send `Ticked` after this long, if the usual tick would be too late."""

    delay_s: float


Command = (
    BeginAttempt
    | GoBack
    | GoOn
    | EndRewind
    | StandBy
    | AskHalt
    | AskSnapshot
    | Look
    | Dissolve
    | Conclude
    | Import
    | Keep
    | Save
    | Replicate
    | Admit
    | Log
    | Say
    | Print
    | Inform
    | Answer
    | Wake
)


class Outbox(list[Command]):
    """The commands that the event in hand has led to so far, and that event's time."""

    now_s = 0.0

    def say(self, event: str, message: str, style: str = "", **fields: Any) -> None:
        self.append(Say(event, message, style, fields))

    def refuse(self, request: int, reason: str) -> None:
        self.append(Answer(request, Refusal(reason)))

    def take(self) -> list[Command]:
        commands = list(self)
        self.clear()
        return commands
