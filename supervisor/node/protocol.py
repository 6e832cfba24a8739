"""The one interface of a host's node, near or far, and the orders that only nodes know of.

A node also takes the policy's `Keep`, `Look`, `Dissolve`, `Conclude`, `GoOn`, `Save` and `Say`.
It answers an order with nothing unless the order says otherwise, or raises `JobError`.
"""

import asyncio
from typing import Any, Protocol

import attrs

from tenure.actors.hosts.protocol import Meeting
from tenure.actors.runtime.descriptors import Descriptor, shared_memory
from tenure.job.cursor import Bookmark
from tenure.job.errors import Kind
from tenure.job.schedule import Position
from tenure.job.skips import Skips
from tenure.state.sources import ImportKind
from tenure.supervisor.policy.events import ReplaceRequest
from tenure.supervisor.records.history import Stretch

Digests = dict[str, tuple[str, str]]
"""Each source file's name and digest, by module. The job file's key is empty."""


class Node(Protocol):
    def tell(self, order: object) -> None: ...

    def ask(self, order: object) -> "asyncio.Future[Any]":
        """Orders take effect in the order of these calls, whenever they are awaited."""


class Network(Protocol):
    """How an attempt's processes reach the other hosts. Both methods give None on a lone host."""

    def attach(self, attempt: int) -> Descriptor | None:
        """A pipe for the attempt's coordinator, which leads to the other hosts' coordinators."""

    def meeting(self, name: str) -> Meeting | None: ...


@attrs.frozen
class Align:
    """Has a host that has not begun go by this `run.json`. It may have to import the job again."""

    record: dict[str, Any]


@attrs.frozen
class Stage:
    """Asks for the `Profile` of the code that is to go by this tag."""

    tag: str
    number: int
    wish: ReplaceRequest | None
    """None for the code that the host was started with."""
    past: Stretch | None = None
    """The steps whose recorded code is wanted instead."""


@attrs.frozen
class Profile:
    """What the hosts must agree on."""

    facts: dict[str, Any]
    code: Digests
    args: list[str]
    fresh: bool = False
    newest_step: int | None = None
    """Of the checkpoints on its disk."""
    record: dict[str, Any] = attrs.Factory(dict)
    """The `run.json` that lies with that checkpoint."""


@attrs.frozen
class Recall:
    """Asks a host to read its newest whole checkpoint into memory, for `Recalled`."""


@attrs.frozen
class Recalled:
    path: str = ""
    block: dict[str, Any] = attrs.Factory(dict)
    size_bytes: int = 0
    is_folder: bool = False
    """Then it has not been read, since every host must read its own parts."""


@attrs.frozen
class Begin:
    tag: str
    start: Position | None
    identity: dict[str, Any]
    at_start: bool
    bookmarks: tuple[Bookmark, ...] = ()


@attrs.frozen
class SetAside:
    """Has a host move away what came after the last of the `rewinds` in this `run.json`."""

    identity: dict[str, Any]
    skips: Skips


@attrs.frozen
class Prepare:
    """Asks a host to get its slots ready for the next attempt, for `Prepared`."""

    tag: str
    microbatch: int | None
    restore: bool
    renew: bool = False
    """The run has gone back further than the slots reach."""


@attrs.frozen
class Prepared:
    retained_steps: int


@attrs.frozen
class Convene:
    attempt: int
    highest_step: int
    halt_on_entry: bool
    retained_steps: int
    """The fewest that any host's slots can hold."""
    standbys: str = ""
    """The key of those that are to become the consumers."""
    skips: Skips = attrs.Factory(Skips)
    until: Position | None = None


def rendezvous_for(network: Network, name: str, ranks: int) -> Descriptor | Meeting | None:
    return network.meeting(name) or (shared_memory("rendezvous") if ranks > 1 else None)


# Standbys


@attrs.frozen
class Warm:
    """Asks a host for standbys in the place of any that it has, and for their `StandbyNews`."""

    key: str
    tag: str
    microbatch: int | None
    depth: int


@attrs.frozen
class Watch:
    """Asks for the `StandbyNews` of their end."""

    key: str


@attrs.frozen
class Dismiss:
    key: str


@attrs.frozen
class StandbyNews:
    text: str
    """Where they wait, which is empty after a rehearsal; or why they are lost."""
    loss: Kind | None = None
    detail: str = ""


# Sharded snapshots


@attrs.frozen
class Adopt:
    """Every host has its parts of this snapshot, so it becomes the current one."""

    key: str
    attempt: int | None = None
    """If that has just taken it."""
    carried_s: float = 0.0


@attrs.frozen
class Inventory:
    """Asks a host for `Holding`. One that had only lost touch still has its parts."""


@attrs.frozen
class Holding:
    parts: dict[str, list[int]]
    """Their ranks, by the snapshot's key."""


@attrs.frozen
class Pin:
    """Keeps a snapshot until the same order comes with no key."""

    number: int
    key: str = ""


@attrs.frozen
class StoreShards:
    """Asks a host to write these ranks' parts into a checkpoint's draft."""

    key: str
    draft: str
    ranks: list[int]


@attrs.frozen
class LoadShards:
    """Asks a host to read these ranks' parts of a checkpoint folder. It may answer `Torn`."""

    key: str
    path: str
    ranks: list[int]
    count: int
    position: Position
    facts: dict[str, Any]
    source: ImportKind | None = None
