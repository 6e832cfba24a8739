"""What an aide is asked. Each works from the run folder alone, so a new one can take over."""

import attrs

from ...actors.runtime.child import Blueprint

TRACKERS = ("tensorboard", "wandb", "mlflow")


@attrs.frozen
class CatchUp:
    """Asks for a round of work, and whether more is waiting. It may answer with a `Refusal`."""

    is_last: bool = False
    """The run folder will not change any more."""


@attrs.frozen
class Look:
    """Asks a mirror for the step of its newest checkpoint, if that is beyond the run folder's."""


@attrs.frozen
class Fetch:
    """Asks a mirror to copy that one into the run folder, with what a start needs beside it."""


@attrs.frozen
class Execute:
    """Asks for a command's `Executed`."""

    command: tuple[str, ...]
    input: bytes = b""


@attrs.frozen
class Executed:
    status: int
    output: str


TRACKER = Blueprint(f"{__package__}.tracking:Tracker", (CatchUp,))
MIRROR = Blueprint(f"{__package__}.mirror:Mirror", (CatchUp, Look, Fetch))
SHELL = Blueprint(f"{__package__}.shell:Shell", (Execute,))
