"""What a supervisor and its store relay and snapshot sender say to each other."""

import attrs

from tenure.actors.coordinator.protocol import ACROSS_HOSTS
from tenure.actors.runtime.child import ActorType
from tenure.actors.runtime.descriptors import Descriptor


@attrs.frozen
class Meeting:
    """Where in the store to meet the other hosts, and the network interface that leads to them."""

    address: str
    port: int
    prefix: str
    certificate: str = attrs.field(repr=False)
    """With its private key, which proves that we have the run's."""
    interface: str = ""


@attrs.frozen
class Listen:
    """Asks the store relay to reach the store, for its IP address and port, or a `Refusal`."""

    meeting: Meeting
    inbox: str
    serve: bool
    rendezvous: str = ""
    """As the user knows it."""
    has_launcher_store: bool = False
    """`torchrun` has taken the meeting's port."""


@attrs.frozen
class Send:
    inboxes: tuple[str, ...]
    text: str


@attrs.frozen
class Arrived:
    text: str


@attrs.frozen
class Rebuffed:
    """Somebody at this address has connected without the run's key."""

    address: str


@attrs.frozen
class Attach:
    """Joins this attempt's coordinator to those behind the inboxes."""

    attempt: int
    coordinator: Descriptor
    inboxes: tuple[str, ...]


@attrs.frozen
class Carry:
    """Asks for `memory` to be made what it is on the source host. The answer may be a `Refusal`."""

    source: int
    memory: Descriptor
    size_bytes: int


@attrs.frozen
class Trade:
    """Asks for shards to be sent and received, each as (its rank, the other host, its memory)."""

    sent: list[tuple[int, int, Descriptor]]
    received: list[tuple[int, int, Descriptor]]


STORE_RELAY = ActorType(
    "tenure.actors.hosts.store_relay:StoreRelay",
    (Listen, Send, Attach, *ACROSS_HOSTS),
    (Arrived, Rebuffed),
)
SNAPSHOT_SENDER = ActorType("tenure.actors.hosts.snapshot_sender:SnapshotSender", (Carry, Trade))
