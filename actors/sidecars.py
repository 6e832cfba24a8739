"""This module has the one question that every sidecar answers, whether a tracker or the mirror.

A sidecar works from the run folder alone, and asks its tracker or mirror how far that has got. So
training never waits for one, and a new one can take over at any moment.
"""

import attrs

from tenure.actors.runtime.child import ActorType


@attrs.frozen
class CatchUp:
    """The supervisor asks a sidecar for one round of work.

    The answer says whether more is waiting, or is a `Refusal` if the sidecar can never work.
    """

    is_last: bool = False
    """The run folder will not change any more."""


@attrs.frozen
class FindNewer:
    """Asks a mirror for the step of its newest checkpoint, if that is beyond the run folder's."""

    torn_here: tuple[int, ...] = ()
    torn_there: tuple[int, ...] = ()
    """The steps that do not count, since their checkpoint is damaged on that side."""


@attrs.frozen
class Fetch:
    """Asks a mirror to copy a checkpoint into the run folder, with what a start needs beside it.

    It answers whether the copy is whole.
    """

    step: int


MIRROR = ActorType("tenure.actors.mirror.actor:Mirror", (CatchUp, FindNewer, Fetch))
