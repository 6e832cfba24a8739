"""This module names what an actor of a training run writes in its heartbeat.

The heartbeat is a page of shared memory. From its `Clock` the supervisor knows which time limit
applies to the actor, and from its `Phase` it can say where a consumer was when it died or hung.
"""

import enum


class Clock(enum.IntEnum):
    """The kinds of work that have a time limit. A heartbeat at rest has the number 0."""

    SAMPLE = 2
    """A worker loads a sample."""
    FIRST_STEP = 3
    """A consumer runs its first step, which may have to compile."""
    STEP = 4
    """A consumer runs a later step, or calls the kept objects' `state_dict` for a snapshot."""
    FIRST_GROUP = 5
    """A consumer computes the first of some evaluation groups, which may have to compile."""
    GROUP = 6
    """A consumer computes a later evaluation group."""
    MEETING = 7
    """The ranks form their process group, or run the first collective of `run.parallel`."""
    FIRST_ITEM = 8
    """A worker reads a lane's first item, for which it may have to fill a shuffle buffer."""
    COLLATE = 9
    """A collator collates a microbatch."""


LOADING = (Clock.SAMPLE, Clock.FIRST_ITEM, Clock.COLLATE)
"""The clocks of the data pipeline, as opposed to those of the consumers."""


class Phase(enum.IntEnum):
    """What a consumer is doing, in the order in which a step does it."""

    SETUP = 0
    RESTORE = 1
    WAITING = 2
    LOADING = 3
    TRANSFER = 4
    FORWARD = 5
    BACKWARD = 6
    UPDATE = 7
    SNAPSHOT = 8
    EVALUATION = 9
    AFTER_THE_LOOP = 10

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")
