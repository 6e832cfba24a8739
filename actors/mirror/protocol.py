"""This module has what the supervisor asks the mirror's process before a run begins.

While the run goes on, the mirror is sent `CatchUp`, as every sidecar is.
"""

import attrs

from tenure.actors.runtime.child import ActorType
from tenure.actors.sidecars import CatchUp


@attrs.frozen
class FindNewer:
    """Asks for the step of the mirror's newest checkpoint, if that is ahead of the run folder."""

    torn_here: tuple[int, ...] = ()
    """The steps that do not count in the run folder, since their checkpoints are damaged."""
    torn_there: tuple[int, ...] = ()
    """The same for the mirror."""


@attrs.frozen
class Fetch:
    """Asks for a checkpoint to be copied into the run folder, with what a start needs beside it.

    The answer says whether the copy is whole.
    """

    step: int


MIRROR = ActorType("tenure.actors.mirror.actor:Mirror", (CatchUp, FindNewer, Fetch))
