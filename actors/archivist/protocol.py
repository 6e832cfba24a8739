"""What an archivist is asked, and its answers."""

from typing import Any

import attrs

from ..runtime.child import Blueprint
from ..runtime.descriptors import Descriptor


@attrs.frozen
class Write:
    """Asks for a snapshot to be written to disk. The answer is `Written` or a `Refusal`."""

    snapshot: Descriptor
    path: str
    block: dict[str, Any]
    last_finite: int | None
    """The step of the newest checkpoint whose weights are finite."""


@attrs.frozen
class Written:
    not_finite: list[str]


@attrs.frozen
class Open:
    """Asks to read a checkpoint into a snapshot buffer, for its block, `Torn` or a `Refusal`."""

    path: str
    snapshot: Descriptor
    advance_scheduler: bool = False


@attrs.frozen
class Torn:
    reason: str


ARCHIVIST = Blueprint(f"{__package__}.actor:Archivist", (Write, Open))
