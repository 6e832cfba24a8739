"""This module has the one question that every sidecar answers, whether a tracker or the mirror.

A sidecar works from the run folder alone, and asks its tracker or mirror how far that has got. So
training never waits for one, and a new one can take over at any moment.
"""

import attrs


@attrs.frozen
class CatchUp:
    """The supervisor asks a sidecar for one round of work.

    The answer says whether more is waiting, or is a `Refusal` if the sidecar can never work.
    """

    is_last: bool = False
    """The run folder will not change any more."""
