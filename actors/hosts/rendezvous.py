"""This module opens the port on which host 0 serves the store, and finds it from the other hosts.

That is normally the rendezvous port. But `torchrun` has a store of its own there, which is open to
all. Host 0 then takes a free port, and leaves only that number in the launcher's store. An outsider
who changes the number gains no entry, since every connection still needs the run's key.
"""

import contextlib
import datetime
import socket
import ssl
import time
from typing import Any

import attrs

from tenure.actors.hosts.client import dial
from tenure.actors.hosts.protocol import Listen, StoreAddress
from tenure.actors.hosts.wire import Wire
from tenure.job.errors import JobError

_DIAL_S = 2.0
_REDIAL_S = 0.05
_PORT_KEY = "tenure/port"


def listen(order: Listen) -> tuple[socket.socket, StoreAddress]:
    """Listens on the rendezvous address alone, and returns the socket and its IP address and port.

    Raises `JobError` if the address is not this host's, or the port is taken.
    """
    named = order.meeting
    try:
        found = socket.getaddrinfo(named.address, named.port, type=socket.SOCK_STREAM)
        ipv4 = [each for each in found if each[0] == socket.AF_INET]
        family, _, _, _, (address, *_) = (ipv4 or found)[0]
        port = 0 if order.has_launcher_store else named.port
        listener = socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)
        if order.has_launcher_store:
            _launcher_store(named).set(_PORT_KEY, str(listener.getsockname()[1]))
    except (OSError, RuntimeError) as error:
        reason = (getattr(error, "strerror", None) or str(error)).partition(" (")[0]
        raise JobError(
            f"cannot listen on {order.rendezvous}: {reason}; node rank 0 belongs on that host, "
            "and must not be repeated"
        ) from None
    return listener, attrs.evolve(named, address=str(address), port=listener.getsockname()[1])


def await_server(order: Listen) -> tuple[Wire, StoreAddress]:
    """Dials until host 0 answers, and returns the connection and the IP address and port it is to.

    The supervisor limits this wait. Raises `JobError` if host 0 has another key.
    """
    while True:
        with contextlib.suppress(OSError, RuntimeError):  # Host 0 is not there yet.
            store = attrs.evolve(order.meeting, port=_port_of(order))
            try:
                wire = dial(store, _DIAL_S)
            except ssl.SSLCertVerificationError:
                raise JobError(
                    f"this host's key is not that of host 0, at {order.rendezvous}; set "
                    "TENURE_SECRET to the same value on every host, or copy host 0's "
                    "~/.config/tenure/secret to the others"
                ) from None
            return wire, attrs.evolve(store, address=wire.socket.getpeername()[0])
        time.sleep(_REDIAL_S)


def _port_of(order: Listen) -> int:
    """Returns the store's port. Raises `OSError` if host 0 has not published a valid one yet."""
    if not order.has_launcher_store:
        return order.meeting.port
    store = _launcher_store(order.meeting)
    port = store.get(_PORT_KEY) if store.check([_PORT_KEY]) else b""
    if not (port.isdigit() and len(port) < 6 and int(port) < 1 << 16):
        raise ConnectionRefusedError
    return int(port)


def _launcher_store(at: StoreAddress) -> Any:
    from torch._C._distributed_c10d import TCPStore  # No other relay needs torch.

    return TCPStore(at.address, at.port, timeout=datetime.timedelta(seconds=30))
