"""The coordinator's events and commands."""

import attrs

from ..schedule import Position

Sums = dict[str, tuple[float, int]]
"""Logged numbers, as (sum, count) by name."""


class IllegalMove(Exception):
    """The event breaks the coordinator's rules. It has changed nothing."""


@attrs.frozen(slots=False)
class Finished:
    """A rank has finished a step, or the evaluation after it."""

    term: int
    rank: int
    step: int
    evaluation: bool
    logged: Sums
    stop: bool = False
    left: bool = False
    """It broke out of the loop, so that no evaluation can follow."""


@attrs.frozen(slots=False)
class Ready:
    """A rank holds a lease on its share of a step, and asks to begin it."""

    term: int
    rank: int
    step: int


@attrs.frozen
class HaltAsked:
    term: int


Event = Finished | Ready | HaltAsked


@attrs.frozen(slots=False)
class Agreed:
    """Every rank has reached this position."""

    position: Position
    evaluation: bool
    """It was an evaluation that they finished, not a step."""
    logged: dict[str, float]


@attrs.frozen(slots=False)
class Go:
    step: int


@attrs.frozen
class Halt:
    """Leave at this boundary, or between two evaluation groups."""


Command = Agreed | Go | Halt
