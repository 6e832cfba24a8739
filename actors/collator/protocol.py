"""What the supervisor and a rank ask of a collator."""

import attrs

from tenure.actors.runtime.child import ActorType
from tenure.actors.runtime.descriptors import Descriptor
from tenure.actors.template.protocol import Imported
from tenure.data.slots.handle import RingHandle, Unit


@attrs.frozen
class Serve:
    """An attempt's rank, in place of the one before."""

    ring: RingHandle
    rank: Descriptor
    output: Descriptor
    threads_shared_by: int


@attrs.frozen(slots=False)
class Collate:
    """Asks for the packed `Collated` in the output, and is answered with its size or a `Fault`."""

    unit: Unit
    seed: int


@attrs.frozen
class CollatorStarted:
    """Tells a rank of a collator, and how the one before it in that seat ended."""

    seat: str
    end: Descriptor
    output: Descriptor
    cause: str = ""
    detail: str = ""


COLLATOR = ActorType("tenure.actors.collator.actor:Collator", (Serve, Collate), (Imported,))
