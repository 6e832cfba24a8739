"""What the supervisors of a run say to each other. Each travels as JSON.

Messages between two hosts arrive in order or not at all, and then the sender's host counts as lost.
One that is asked is answered with `Done` unless it says otherwise, or with a `Refusal`.
"""

from typing import Any

import attrs

from tenure.actors.checkpoint_io.protocol import Torn
from tenure.actors.hosts.codec import Codec
from tenure.job.errors import Refusal
from tenure.job.schedule import Position
from tenure.supervisor.node.protocol import (
    Adopt,
    Align,
    Begin,
    Convene,
    Dismiss,
    Holding,
    Inventory,
    LoadShards,
    Pin,
    Prepare,
    Prepared,
    Profile,
    Recall,
    Recalled,
    SetAside,
    Stage,
    StandbyNews,
    StoreShards,
    Warm,
    Watch,
)
from tenure.supervisor.policy.commands import (
    Conclude,
    Dissolve,
    GoOn,
    Keep,
    Look,
    RunState,
    Save,
    Say,
)
from tenure.supervisor.policy.events import (
    Faulted,
    Lingered,
    Overdue,
    RankEntered,
    RankHalted,
    RankReturned,
    Saved,
    SaveFailed,
    ShardsTaken,
    Sighted,
    Starved,
)
from tenure.supervisor.policy.view import RunView


@attrs.frozen
class Done:
    pass


@attrs.frozen
class Progress:
    """Of an ask that is still being answered."""

    text: str


# Staying in touch


@attrs.frozen
class Hello:
    """A follower asks for its `Welcome`. This and `End` must stay readable by every version."""

    version: str
    node: int
    nodes: int
    name: str
    supervisor: str
    """Differs between any two starts."""


@attrs.frozen
class Welcome:
    supervisor: str


@attrs.frozen
class Stranger:
    """The leader does not know the sender, or not any more. It may say `Hello` again."""


@attrs.frozen
class Ping:
    pass


@attrs.frozen
class Brief:
    """One host, as `status` shows it. A follower sends its own every second."""

    node: int
    state: str = "missing"
    name: str | None = None
    dir: str | None = None
    pid: int | None = None
    step: int | None = None
    ranks: list[int] = attrs.Factory(list)
    workers: int | None = None
    restarts: int | None = None
    waiting_share: float | None = None
    gpu_bytes: int | None = None


@attrs.frozen
class Bulletin:
    """The leader sends this every second, and when the run's state changes."""

    view: RunView
    hosts: list[Brief]
    totals: dict[str, Any] = attrs.Factory(dict)


@attrs.frozen
class Farewell:
    reason: str


@attrs.frozen
class End:
    state: RunState
    reason: str = ""
    refused: bool = False
    """The input was wrong."""
    saved: bool = False
    """Host 0 has written the last checkpoint."""


# Requests


@attrs.frozen
class Relayed:
    """A request to a follower's control socket, for its `Outcome`."""

    request: dict[str, Any]
    key: str = ""


@attrs.frozen
class Left:
    """The client of the request that was relayed under this key has gone."""

    key: str
    was_waiting: bool


@attrs.frozen
class Outcome:
    result: dict[str, Any]
    bad_request: str = ""


# Snapshots


@attrs.frozen
class Deliver:
    """Asks each host to take part in copying the source's current snapshot to all the others."""

    group: int
    source: int
    size_bytes: int
    position: Position
    facts: dict[str, Any]
    durable: bool
    """No rollback can undo it, so it may be written as a checkpoint."""


@attrs.frozen
class Swap:
    """Asks each host to take part in copying parts of a sharded snapshot between hosts."""

    group: int
    key: str
    moves: list[tuple[int, int, int]]
    """Each as (its rank, the host that has it, the host that is to get it)."""
    size_bytes: int
    """About how much any one host has to move."""
    position: Position
    facts: dict[str, Any]
    count: int


CODEC = Codec(
    *(Done, Progress, Refusal, Hello, Welcome, Stranger, Ping, Brief, Bulletin, Farewell, End),
    *(Relayed, Left, Outcome, Deliver, Swap),
    *(Adopt, Inventory, Holding, Pin, StoreShards, LoadShards, Torn, ShardsTaken),
    *(Align, Stage, Profile, Recall, Recalled, Begin, Prepare, Prepared, Convene, SetAside),
    *(Warm, Watch, Dismiss, StandbyNews),
    *(GoOn, Keep, Look, Dissolve, Conclude, Save, Say),
    *(RankEntered, RankHalted, RankReturned, Faulted, Starved, Overdue, Lingered),
    *(Sighted, Saved, SaveFailed),
)
