"""Where host 0 listens, and how the other hosts find it there.

`torchrun` has a store of its own on the rendezvous port, which is open to all. Host 0 then takes a
free port, and leaves only that number in it. A stranger who changes the number gains no entry.
"""

import contextlib
import datetime
import socket
import ssl
import time

import attrs
import torch._C._distributed_c10d as c10d

from tenure.actors.hosts.protocol import Listen, Meeting
from tenure.actors.hosts.store import dial
from tenure.actors.hosts.wire import Wire
from tenure.job.errors import JobError

_DIAL_S = 2.0
_REDIAL_S = 0.05
_PORT_KEY = "tenure/port"


def listen(order: Listen) -> tuple[socket.socket, Meeting]:
    """On the rendezvous address alone. Returns the meeting at its IP address. Raises `JobError`."""
    meeting = order.meeting
    try:
        found = socket.getaddrinfo(meeting.address, meeting.port, type=socket.SOCK_STREAM)
        family, *_, (address, *_) = min(found, key=lambda each: each[0] != socket.AF_INET)
        port = 0 if order.has_launcher_store else meeting.port
        listener = socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)
        if order.has_launcher_store:
            _launcher_store(meeting).set(_PORT_KEY, str(listener.getsockname()[1]))
    except (OSError, RuntimeError) as error:
        reason = (getattr(error, "strerror", None) or str(error)).partition(" (")[0]
        raise JobError(
            f"cannot listen on {order.rendezvous}: {reason}; node rank 0 belongs on that host, "
            "and must not be repeated"
        ) from None
    return listener, attrs.evolve(meeting, address=str(address), port=listener.getsockname()[1])


def await_server(order: Listen) -> tuple[Wire, Meeting]:
    """Returns the meeting at the IP address that answered. Raises `JobError` for another key."""
    while True:
        with contextlib.suppress(OSError, RuntimeError):  # Host 0 is not there yet.
            meeting = attrs.evolve(order.meeting, port=_port_of(order))
            try:
                wire = dial(meeting, _DIAL_S)
            except ssl.SSLCertVerificationError:
                raise JobError(
                    f"this host's key is not that of host 0, at {order.rendezvous}; set "
                    "TENURE_SECRET to the same value on every host, or copy host 0's "
                    "~/.config/tenure/secret to the others"
                ) from None
            return wire, attrs.evolve(meeting, address=wire.socket.getpeername()[0])
        time.sleep(_REDIAL_S)


def _port_of(order: Listen) -> int:
    if not order.has_launcher_store:
        return order.meeting.port
    store = _launcher_store(order.meeting)
    port = store.get(_PORT_KEY) if store.check([_PORT_KEY]) else b""
    if not (port.isdigit() and len(port) < 6 and int(port) < 1 << 16):
        raise ConnectionRefusedError
    return int(port)


def _launcher_store(meeting: Meeting) -> c10d.TCPStore:
    return c10d.TCPStore(meeting.address, meeting.port, timeout=datetime.timedelta(seconds=30))
