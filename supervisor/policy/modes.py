"""What a run can be doing, and which of those things may follow which.

A run is in exactly one `Mode` at a time, and `MOVES` lists every change of mode that is legal.
What the user wants next is a separate value, the `Goal`, because a request can arrive in any mode
and is acted on only between attempts.
"""

import enum


class Mode(enum.Enum):
    """What the run is doing at this moment."""

    # Consumers run in these three modes, and in no other.
    TRAINING = enum.auto()
    """An attempt runs the adopted code."""
    ON_TRIAL = enum.auto()
    """An attempt runs new code, which is adopted when it commits a step."""
    REPLAYING = enum.auto()
    """An attempt repeats past steps under the code that they first had, to finish a rewind."""

    # In these four nothing is under way, and any event may decide what comes next.
    BETWEEN_ATTEMPTS = enum.auto()
    """The run is about to choose its next mode, or waits out the pause before a retry."""
    PAUSED = enum.auto()
    HELD = enum.auto()
    """The job has failed for good, and `--hold` keeps its state in memory for mended code."""
    WAITING_FOR_HOSTS = enum.auto()

    # In these three the snapshot is about to be exchanged, so every request waits.
    SAVING_FOR_REWIND = enum.auto()
    GOING_BACK = enum.auto()
    """The hosts load the checkpoint from which a rewind's replay starts."""
    FALLING_BACK = enum.auto()
    """The hosts load the newest checkpoint, because shards of the snapshot are lost."""

    CLOSING = enum.auto()
    """The last checkpoint is being written."""
    UNSAVED = enum.auto()
    """The last checkpoint could not be written, so the state stays in memory for a while."""
    ENDED = enum.auto()


IDLE = frozenset({Mode.BETWEEN_ATTEMPTS, Mode.PAUSED, Mode.HELD, Mode.WAITING_FOR_HOSTS})
EXCHANGING = frozenset({Mode.SAVING_FOR_REWIND, Mode.GOING_BACK, Mode.FALLING_BACK})
ENDING = frozenset({Mode.CLOSING, Mode.UNSAVED, Mode.ENDED})

_AFTER_IDLE = IDLE | EXCHANGING | {Mode.TRAINING, Mode.ON_TRIAL, Mode.REPLAYING, Mode.CLOSING}

MOVES: dict[Mode, frozenset[Mode] | set[Mode]] = {
    Mode.TRAINING: {Mode.BETWEEN_ATTEMPTS},
    Mode.ON_TRIAL: {Mode.TRAINING, Mode.BETWEEN_ATTEMPTS},
    Mode.REPLAYING: {Mode.BETWEEN_ATTEMPTS},
    Mode.BETWEEN_ATTEMPTS: _AFTER_IDLE,
    Mode.PAUSED: _AFTER_IDLE,
    Mode.HELD: _AFTER_IDLE,
    Mode.WAITING_FOR_HOSTS: _AFTER_IDLE,
    Mode.SAVING_FOR_REWIND: {Mode.GOING_BACK, Mode.BETWEEN_ATTEMPTS},
    Mode.GOING_BACK: {Mode.SAVING_FOR_REWIND, Mode.BETWEEN_ATTEMPTS},
    Mode.FALLING_BACK: {Mode.BETWEEN_ATTEMPTS},
    Mode.CLOSING: {Mode.UNSAVED, Mode.ENDED},
    Mode.UNSAVED: {Mode.ENDED},
    Mode.ENDED: set(),
}


def checked_move(old: Mode, new: Mode) -> Mode:
    """Returns the new mode, or raises if the table has no such move."""
    if new not in MOVES[old]:
        raise RuntimeError(f"a run cannot go from {old.name} to {new.name}")
    return new


class Goal(enum.Enum):
    """What the run is to do once no attempt, replacement or rewind is in the way."""

    TRAIN = enum.auto()
    PAUSE = enum.auto()
    HOLD = enum.auto()
    STOP = enum.auto()
