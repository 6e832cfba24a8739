"""What the supervisors of a run say to each other. Each travels as JSON.

Letters between two hosts arrive in order or not at all, and then the sender's host counts as lost.
One that is asked is answered with `Done` unless it says otherwise, or with a `Refusal`.
"""

from typing import Any

import attrs

from ...actors.consumer.protocol import Returned
from ...actors.errors import Refusal
from ...actors.hosts.codec import Codec
from ...actors.loop.protocol import Entered
from ...actors.schedule import Position
from ..recovery import Failure, Sighting
from ..replacement import Wish

Digests = dict[str, tuple[str, str]]
"""Each source file's name and digest, by module. The job file's key is empty."""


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
    reached: str
    """The IP address at which it found the store."""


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

    state: str
    hosts: list[Brief]
    status: dict[str, Any]
    """The entries of the status that only the leader knows."""


@attrs.frozen
class Said:
    """An event of the whole run."""

    event: str
    message: str
    style: str
    fields: dict[str, Any]


@attrs.frozen
class Farewell:
    reason: str


@attrs.frozen
class End:
    state: str
    reason: str = ""
    refused: bool = False
    """The input was wrong."""
    saved: bool = False
    """Host 0 has written the last checkpoint."""


# Joining, and replacing the code


@attrs.frozen
class Stage:
    """Asks for the `Profile` of the code that is to go by this tag."""

    tag: str
    number: int
    wish: Wish | None
    """None for the code that the host was started with."""


@attrs.frozen
class Profile:
    """What the hosts must agree on."""

    facts: dict[str, Any]
    code: Digests
    args: list[str]
    fresh: bool = False
    newest_step: int | None = None
    """Of the checkpoints on its disk."""
    record: dict[str, Any] = attrs.Factory(dict)
    """The `run.json` that lies with that checkpoint."""


@attrs.frozen
class Recall:
    """Asks a host to read its newest whole checkpoint into memory, for `Recalled`."""


@attrs.frozen
class Recalled:
    path: str = ""
    block: dict[str, Any] = attrs.Factory(dict)
    size_bytes: int = 0


@attrs.frozen
class Begin:
    tag: str
    start: Position | None
    identity: dict[str, Any]
    at_start: bool


@attrs.frozen
class Keep:
    """Any other code has been rolled back or replaced."""

    tag: str


@attrs.frozen
class Relayed:
    """A request to a follower's control socket, for its `Outcome`."""

    request: dict[str, Any]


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
class Save:
    completed: bool


# Rules


@attrs.frozen
class Prepare:
    """Asks a host to get its slots ready for the next term, for `Prepared`."""

    tag: str
    microbatch: int | None
    restore: bool


@attrs.frozen
class Prepared:
    retained_steps: int


@attrs.frozen
class Convene:
    term: int
    highest_step: int
    halt_on_entry: bool


@attrs.frozen
class Heard:
    """A rank has entered the loop, returned from `train`, or else halted."""

    term: int
    rank: int
    entered: Entered | None = None
    returned: Returned | None = None


@attrs.frozen
class Blamed:
    term: int
    failure: Failure
    starved: bool = False
    """A sample cannot be loaded. The steps before it can still be kept."""


@attrs.frozen
class Suspected:
    term: int
    rank: int
    cause: str
    clock: int


@attrs.frozen
class Look:
    """Asks where a host's ranks are, for `Sighted`."""

    term: int
    clock: int


@attrs.frozen
class Sighted:
    sightings: list[Sighting]


@attrs.frozen
class Dissolve:
    """Asks a host to end its consumers, and to answer after their last words."""

    term: int
    returned: bool


@attrs.frozen
class Concluded:
    term: int
    failure: Failure | None


CODEC = Codec(
    *(
        Done,
        Progress,
        Refusal,
        Hello,
        Welcome,
        Stranger,
        Ping,
        Brief,
        Bulletin,
        Said,
        Farewell,
        End,
    ),
    *(Stage, Profile, Recall, Recalled, Begin, Keep, Relayed, Outcome, Deliver, Save),
    *(Prepare, Prepared, Convene, Heard, Blamed, Suspected, Look, Sighted, Dissolve, Concluded),
)
