"""What an actor writes in its heartbeat: which time limit applies, and what it is doing."""

import enum


class Clock(enum.IntEnum):
    """The time limits that an actor's heartbeat can name."""

    SAMPLE = 2
    FIRST_STEP = 3
    STEP = 4
    FIRST_GROUP = 5
    GROUP = 6
    MEETING = 7
    """Forming the process group, and the first collective of `run.parallel`."""
    FIRST_ITEM = 8
    """Of a lane, which may have a shuffle buffer to fill."""
    COLLATE = 9


LOADING = (Clock.SAMPLE, Clock.FIRST_ITEM, Clock.COLLATE)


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
