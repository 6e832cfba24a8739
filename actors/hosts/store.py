"""The run's `torch.distributed` store: serving it, and reaching it."""

import datetime
import ipaddress
import os
import socket
import time
from collections.abc import Iterator

import torch._C._distributed_c10d as c10d

from .protocol import Meeting

# The supervisor ends whatever waits for a dead or hung peer, so torch's limit would only misfire.
TIMEOUT = datetime.timedelta(days=7)
_DIAL_S = 2.0
_REDIAL_S = 0.05
_POPS_PER_CONNECTION = 1024


def serve(address: str, port: int) -> c10d.TCPStore:
    """Listens on that address alone if it is numeric. A name may mean another on other hosts."""
    try:
        own = str(ipaddress.ip_address("127.0.0.1" if address == "localhost" else address))
    except ValueError:
        own = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    family = socket.AF_INET6 if ":" in own else socket.AF_INET
    listener = socket.create_server((own, port), family=family, dualstack_ipv6=own == "::")
    return c10d.TCPStore(
        address,
        port,
        is_master=True,
        timeout=TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def await_server(address: str, port: int) -> str:
    """Returns the IP address at which it answers. Torch's own retries back off for too long."""
    while True:
        try:
            with socket.create_connection((address, port), _DIAL_S) as probe:
                if probe.getpeername() != probe.getsockname():  # TCP lets a socket dial itself.
                    return str(probe.getpeername()[0])
        except OSError:
            pass
        time.sleep(_REDIAL_S)


def connect(meeting: Meeting) -> c10d.Store:
    """Also tells gloo and NCCL which interface the other hosts are on, unless the user has."""
    if meeting.interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", meeting.interface)
    if meeting.interface == "lo":  # Otherwise NCCL knows better.
        os.environ.setdefault("NCCL_SOCKET_IFNAME", meeting.interface)
    store = c10d.TCPStore(meeting.address, meeting.port, timeout=TIMEOUT)
    return c10d.PrefixStore(meeting.prefix, store)


def follow(meeting: Meeting, queue: str) -> Iterator[bytes]:
    """Everything that is pushed to the queue, of which this must be the only reader."""
    while True:
        # The server remembers each wait on a queue, and is the slower for it, until we hang up.
        store = connect(meeting)
        for _ in range(_POPS_PER_CONNECTION):
            yield bytes(store.queue_pop(queue))
