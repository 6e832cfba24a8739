"""This module presents the run's store to torch, so that process groups can form through it."""

import contextlib
import datetime
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch._C._distributed_c10d as c10d
import torch.distributed as dist

from tenure.actors.hosts.client import dial
from tenure.actors.hosts.protocol import StoreAddress
from tenure.actors.hosts.wire import Wire

# The supervisor ends whatever waits for a dead or hung peer, so torch's limit would only misfire.
TIMEOUT = datetime.timedelta(days=7)

# Torch holds on only to the C++ half of a store, so the Python half must be kept alive here.
_stores: list["_TlsStore"] = []


def connect(meeting: StoreAddress) -> c10d.Store:
    """Returns the store for one process group, whose keys all begin with the group's prefix.

    It also tells gloo and NCCL which interface the other hosts are on, unless the user has.
    """
    if meeting.interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", meeting.interface)
    if meeting.interface == "lo":  # Otherwise NCCL knows better.
        os.environ.setdefault("NCCL_SOCKET_IFNAME", meeting.interface)
    _stores.append(_TlsStore(meeting))
    return c10d.PrefixStore(meeting.prefix, _stores[-1])


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


class _TlsStore(c10d.Store):
    """A `_TlsStore` implements torch's `Store` by asking host 0's `Server`.

    Torch calls it from threads of its own too, and a `wait` blocks its connection. So each call
    borrows a connection that is free, or opens a new one.
    """

    def __init__(self, meeting: StoreAddress) -> None:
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
        wire = wire or dial(self._meeting)
        yield wire
        self._free.append(wire)  # After an error it is dropped, since an answer may be in it.
