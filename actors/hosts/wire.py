"""This module has the connections between a run's hosts, which need the run's key at each end.

They are TLS 1.3. Both ends show the same certificate, which only that key gives, and trust no
other. Nothing is read from a peer before the handshake, and TLS authenticates and encrypts all that
follows.

A message is a list of byte strings. It is sent as their count, their sizes, and then their bytes.
"""

import functools
import os
import socket
import ssl
import struct
from collections.abc import Sequence

from tenure.actors.runtime.descriptors import shared_memory

HANDSHAKE_S = 10.0
_COUNT = struct.Struct("!I")


@functools.cache
def _context(certificate: str, is_server: bool) -> ssl.SSLContext:
    """Returns TLS settings that show this certificate, and demand the same of the peer."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False  # The certificate stands for the run, and not for a host.
    context.verify_mode = ssl.CERT_REQUIRED
    if is_server:
        context.num_tickets = 0  # A client that only sends would never read them.
    file = shared_memory("certificate")  # OpenSSL reads a private key only from a file.
    os.write(file.fileno(), certificate.encode())
    path = f"/proc/self/fd/{file.fileno()}"
    context.load_cert_chain(path)
    context.load_verify_locations(path)
    return context


class Wire:
    """A `Wire` is one connection, for one thread at a time. Once lost, it raises `OSError`."""

    def __init__(self, connected: socket.socket, certificate: str, is_server: bool) -> None:
        """Does the handshake. Raises `ssl.SSLError` if the peer has another key or protocol."""
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.settimeout(HANDSHAKE_S)
        self.socket = _context(certificate, is_server).wrap_socket(connected, is_server)
        self.socket.settimeout(None)  # The supervisors end whatever waits for a lost host.
        self._reader = self.socket.makefile("rb")

    def send(self, *parts: bytes) -> None:
        sizes = struct.pack(f"!{len(parts) + 1}I", len(parts), *map(len, parts))
        self.socket.sendall(b"".join((sizes, *parts)))

    def receive(self) -> Sequence[bytes]:
        (count,) = _COUNT.unpack(self._read(_COUNT.size))
        sizes = struct.unpack(f"!{count}I", self._read(_COUNT.size * count))
        return [self._read(size) for size in sizes]

    def close(self) -> None:
        self._reader.close()
        self.socket.close()

    def _read(self, size_bytes: int) -> bytes:
        if len(data := self._reader.read(size_bytes)) < size_bytes:
            raise ConnectionResetError("the other end has closed the connection")
        return data
