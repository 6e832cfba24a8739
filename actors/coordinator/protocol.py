"""This module has the coordinator's messages.

The ranks vote with `Ready` and `Finished`, and the coordinator answers with a `Command`. Every
event names its attempt, and one of another attempt is ignored. `machine` lists the invariants.

One vote may stand for several consecutive ranks, since `votes` combines them on their way.
"""

from collections.abc import Iterable

import attrs

from tenure.actors.ledger.protocol import Covered
from tenure.actors.runtime.child import ActorType
from tenure.actors.runtime.descriptors import Descriptor
from tenure.job.cursor import Bookmark, Shape
from tenure.job.schedule import Position, Schedule

Sums = dict[str, tuple[float, int]]
"""The numbers that a rank has logged, as their sum and their count by name."""


def add_up(each: Iterable[Sums]) -> Sums:
    """Merges several `Sums` into one."""
    totals: Sums = {}
    for sums in each:
        for name, (total, count) in sums.items():
            before = totals.get(name, (0.0, 0))
            totals[name] = before[0] + total, before[1] + count
    return totals


def means(sums: Sums) -> dict[str, float]:
    return {name: total / count for name, (total, count) in sums.items()}


class IllegalMove(Exception):
    """The event breaks the coordinator's rules. It has changed nothing."""


@attrs.frozen(slots=False)
class Arrival:
    """An `Arrival` says how long after `Go` some ranks come to one place in their recent steps.

    It has the times of the latest of them, and a sum for the others, so its size does not grow with
    the ranks. The times are whole microseconds, whose sum does not depend on the order.
    """

    rank: int
    least_us: int
    """Nearly all of that rank's steps took at least this long to come there."""
    most_us: int
    """Most of them took at most this long."""
    others: int = 0
    others_most_us: int = 0
    """The sum of `most_us` over the other ranks."""


@attrs.frozen(slots=False)
class Finished:
    """A rank reports that it has finished a step, or the evaluation after it."""

    attempt: int
    rank: int
    step: int
    evaluation: bool
    logged: Sums
    stop: bool = False
    """The user's code has asked for the run to stop."""
    left: bool = False
    """It has left its loop, so that no evaluation can follow."""
    shape: Shape | None = None
    """What the step held. Only a lone rank gives it here, since it sends no `Ready`."""
    can_snapshot: bool = False
    """It could afford its part in a snapshot at the boundary that follows."""
    ranks: int = 1
    """How many ranks the vote stands for, from `rank` on."""
    addends: dict[str, list[float]] | None = None
    """In a combined vote `logged` has each name's first sum and its whole count, and this has the
    later ranks' sums. Floats are added only once all are there, so that the order is fixed."""
    arrivals: tuple[Arrival, ...] = ()
    """At every few steps, the ranks' arrivals at each place that `loop.stopwatch` times."""


@attrs.frozen(slots=False)
class Ready:
    """A rank holds a lease on its share of a step, and asks to begin it."""

    attempt: int
    rank: int
    step: int
    share: Shape | None = None
    """What its share holds, or None where every step is known to be full."""
    ranks: int = 1
    """How many ranks the vote stands for, from `rank` on."""


@attrs.frozen
class HaltAsked:
    """The supervisor asks for the attempt to end. The ranks hear `Halt` at the next boundary."""

    attempt: int


@attrs.frozen
class SnapshotAsked:
    """The supervisor or a rank asks all ranks for a snapshot, at this boundary or the next."""

    attempt: int
    torn: Position | None = None
    """Where the snapshot was taken that rank 0 has had to drop, if that is the reason."""


Event = Finished | Ready | HaltAsked | SnapshotAsked


@attrs.frozen(slots=False)
class Agreed:
    """The coordinator announces that every rank has reached this position.

    After a step, this is the commit.
    """

    position: Position
    evaluation: bool
    """It was an evaluation that they finished, not a step."""
    logged: dict[str, float]
    """The mean of each logged number, over all calls and ranks."""
    samples: int | None = None
    """How many samples the step held, or None if no rank reported a shape."""
    bookmarks: tuple[Bookmark, ...] = ()
    snapshot: bool = False
    """Several ranks are to take a snapshot here, before they do anything else."""
    arrivals: tuple[Arrival, ...] = ()
    """The arrivals over all ranks, if each has reported its own with this step."""


@attrs.frozen(slots=False)
class Go:
    """The coordinator tells the ranks to begin a step, since all of them have their samples."""

    step: int
    shape: Shape | None = None
    """What the step holds over all ranks, or None where every step is known to be full."""


@attrs.frozen
class Halt:
    """The coordinator tells the ranks to leave, at this boundary or between evaluation groups."""


@attrs.frozen(slots=False)
class SnapshotNow:
    """The coordinator tells ranks that wait for a step to take a snapshot, unless they have."""

    position: Position
    again: bool = False
    """The one that they have taken here was torn."""


Command = Agreed | Go | Halt | SnapshotNow


@attrs.frozen
class OpenAttempt:
    """The supervisor starts an attempt, and hands the coordinator that attempt's pipes."""

    attempt: int
    position: Position
    ledger: Descriptor | None
    """A script's run has no ledger."""
    ranks: tuple[Descriptor, ...]
    """The pipes to this host's ranks."""
    slack_steps: int
    """How many steps a lone rank can take before it needs anything to have heard of them."""
    all_ranks: int
    """The number of ranks on all hosts."""
    schedule: Schedule
    store_relay: Descriptor | None = None
    is_follower: bool = False
    """Another host's coordinator decides, and this one only passes messages on."""


@attrs.frozen
class CloseAttempt:
    """The supervisor ends an attempt. The answer comes once the ranks' last votes are counted."""


@attrs.frozen
class Snapshotted:
    """A rank reports that it has written a snapshot. This is passed on to the supervisor."""

    position: Position
    buffer: int
    """Which of the snapshot buffers holds it."""
    shards: int = 0
    """How many shards the snapshot has, or 0 if this one buffer serves all ranks."""
    writers: int = 1
    """How many ranks have copied a share into the buffer. Each sends this message."""
    is_torn: bool = False
    """The step has changed a tensor while a GPU was copying it, so the snapshot is of no use."""


ACROSS_HOSTS = (Finished, Ready, Agreed, Go, Halt, SnapshotNow, Covered)
"""What one host's coordinator may send to another's."""

COORDINATOR = ActorType(
    "tenure.actors.coordinator.actor:RankCoordinator",
    (OpenAttempt, CloseAttempt, Snapshotted, HaltAsked, SnapshotAsked, *ACROSS_HOSTS),
    (Agreed, Snapshotted),
)
