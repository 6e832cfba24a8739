"""The questions that the supervisor asks the mirror's process, besides `CatchUp`."""

import attrs

from tenure.actors.runtime.child import ActorType
from tenure.actors.sidecars import CatchUp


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
