"""The coordinator's events and commands."""

from collections.abc import Iterable

import attrs

from tenure.actors.ledger.protocol import Covered
from tenure.actors.runtime.child import ActorType
from tenure.actors.runtime.descriptors import Descriptor
from tenure.job.cursor import Bookmark, Shape
from tenure.job.schedule import Position, Schedule

Sums = dict[str, tuple[float, int]]
"""Logged numbers, as (sum, count) by name."""


def add_up(each: Iterable[Sums]) -> Sums:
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
class Finished:
    """A rank has finished a step, or the evaluation after it."""

    attempt: int
    rank: int
    step: int
    evaluation: bool
    logged: Sums
    stop: bool = False
    left: bool = False
    """It broke out of the loop, so that no evaluation can follow."""
    shape: Shape | None = None
    """From a lone rank, which has not said that it was ready."""
    can_snapshot: bool = False
    """It could afford its part of a snapshot at the boundary that follows."""


@attrs.frozen(slots=False)
class Ready:
    """A rank holds a lease on its share of a step, and asks to begin it."""

    attempt: int
    rank: int
    step: int
    share: Shape | None = None
    """None where every step is known to be full."""


@attrs.frozen
class HaltAsked:
    attempt: int


@attrs.frozen
class SnapshotAsked:
    attempt: int


Event = Finished | Ready | HaltAsked | SnapshotAsked


@attrs.frozen(slots=False)
class Agreed:
    """Every rank has reached this position."""

    position: Position
    evaluation: bool
    """It was an evaluation that they finished, not a step."""
    logged: dict[str, float]
    samples: int | None = None
    bookmarks: tuple[Bookmark, ...] = ()


@attrs.frozen(slots=False)
class Go:
    step: int
    shape: Shape | None = None


@attrs.frozen
class Halt:
    """Leave at this boundary, or between two evaluation groups."""


@attrs.frozen(slots=False)
class Snap:
    """Every rank is to write its part of a snapshot here, unless it has."""

    position: Position


Command = Agreed | Go | Halt | Snap


@attrs.frozen
class Form:
    attempt: int
    position: Position
    ledger: Descriptor
    ranks: tuple[Descriptor, ...]
    slack_steps: int
    """How many steps a lone rank can take before it needs anything to have heard of them."""
    all_ranks: int
    schedule: Schedule
    store_relay: Descriptor | None = None
    relays: bool = False
    """Another host's coordinator decides, and this one only passes messages on."""


@attrs.frozen
class Disband:
    """Asks the coordinator to read what the dead consumers left, and to answer after that."""


@attrs.frozen
class Snapshotted:
    position: Position
    buffer: int
    parts: int = 0
    """How many the snapshot has. 0 if this one holds for all ranks."""


ACROSS_HOSTS = (Finished, Ready, Agreed, Go, Halt, Snap, Covered)
"""What one host's coordinator may send to another's."""

COORDINATOR = ActorType(
    "tenure.actors.coordinator.actor:RankCoordinator",
    (Form, Disband, Snapshotted, HaltAsked, SnapshotAsked, *ACROSS_HOSTS),
    (Agreed, Snapshotted),
)
