"""Reaching the run's store: for a host's mail, and as its ranks' `torch.distributed` store."""

import contextlib
import datetime
import os
import socket
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch._C._distributed_c10d as c10d
import torch.distributed as dist

from tenure.actors.hosts.protocol import Meeting
from tenure.actors.hosts.wire import Wire

# The supervisor ends whatever waits for a dead or hung peer, so torch's limit would only misfire.
TIMEOUT = datetime.timedelta(days=7)

_stores: list["_Store"] = []  # Torch holds on only to the C++ half of a store.


def dial(meeting: Meeting, timeout_s: float | None = None) -> Wire:
    """Raises `OSError`, which is an `ssl.SSLCertVerificationError` if host 0 has another key."""
    connected = socket.create_connection((meeting.address, meeting.port), timeout_s)
    if connected.getpeername() == connected.getsockname():  # TCP lets a socket dial itself.
        connected.close()
        raise ConnectionRefusedError
    return Wire(connected, meeting.certificate, is_server=False)


def connect(meeting: Meeting) -> c10d.Store:
    """Also tells gloo and NCCL which interface the other hosts are on, unless the user has."""
    if meeting.interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", meeting.interface)
    if meeting.interface == "lo":  # Otherwise NCCL knows better.
        os.environ.setdefault("NCCL_SOCKET_IFNAME", meeting.interface)
    _stores.append(_Store(meeting))
    return c10d.PrefixStore(meeting.prefix, _stores[-1])


class Mail:
    """A follower's end of the inboxes. It has the methods for them that `Server` has."""

    def __init__(self, wire: Wire, meeting: Meeting) -> None:
        self._wire, self._meeting = wire, meeting

    def push(self, inbox: str, data: bytes) -> None:
        self._wire.send(b"push", inbox.encode(), data)

    def follow(self, inbox: str) -> Iterator[bytes]:
        """All that is pushed to the inbox after this has returned."""
        wire = dial(self._meeting)
        wire.send(b"follow", inbox.encode())
        wire.receive()
        return iter(lambda: wire.receive()[0], None)

    def flush(self) -> None:
        self._wire.send(b"count")  # A push has no answer. This does, and comes after it.
        self._wire.receive()


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


class _Store(c10d.Store):
    """Torch calls it from threads of its own too, so each call takes a connection that is free."""

    def __init__(self, meeting: Meeting) -> None:
        super().__init__()
        self.set_timeout(TIMEOUT)
        self._meeting = meeting
        self._free: list[Wire] = []
        self._lock = threading.Lock()

    def set(self, key: str, value: str | bytes) -> None:
        self._ask(b"set", key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._ask(b"get", key)

    def append(self, key: str, value: str | bytes) -> None:
        self._ask(b"append", key, value)

    def add(self, key: str, value: int) -> int:
        return int(self._ask(b"add", key, str(value)))

    def compare_set(
        self, key: str, expected_value: str | bytes, desired_value: str | bytes
    ) -> bytes:
        return self._ask(b"compare_set", key, expected_value, desired_value)

    def delete_key(self, key: str) -> bool:
        return self._ask(b"delete", key) == b"1"

    def num_keys(self) -> int:
        return int(self._ask(b"count"))

    def check(self, keys: Sequence[str]) -> bool:
        return self._ask(b"wait", "0", *keys) == b"1"

    def wait(self, keys: Sequence[str], timeout: datetime.timedelta | None = None) -> None:
        seconds = (timeout or self.timeout or TIMEOUT).total_seconds()  # type: ignore[attr-defined]
        if self._ask(b"wait", str(seconds), *keys) != b"1":
            raise dist.DistStoreError(f"the keys {keys} did not appear within {seconds:g} s")

    def clone(self) -> Any:
        return self

    # Torch's bindings look these two up under their C++ names.
    deleteKey = delete_key
    getNumKeys = num_keys

    def _ask(self, *request: str | bytes) -> bytes:
        try:
            with self._wire() as wire:
                wire.send(*map(_bytes, request))
                return wire.receive()[0]
        except OSError as error:
            raise dist.DistNetworkError(f"the store of host 0 is out of reach: {error}") from None

    @contextlib.contextmanager
    def _wire(self) -> Iterator[Wire]:
        with self._lock:
            wire = self._free.pop() if self._free else None
        yield (wire := wire or dial(self._meeting))
        self._free.append(wire)
