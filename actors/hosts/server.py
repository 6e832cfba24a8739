"""The run's store, which host 0 serves: an inbox for each host, and keys for the process groups.

Torch's own `TCPStore` serves anybody who can reach its port. This one answers only over a `Wire`.
"""

import contextlib
import queue
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from tenure.actors.hosts.wire import Wire

_MOST_HANDSHAKES = 256
_WAKE_S = 5.0  # A thread that waits for its client's sake looks this often whether that is gone.


class Server:
    """Has a thread for each connection. Host 0's store relay calls `push` and `follow` directly."""

    def __init__(
        self, listener: socket.socket, certificate: str, on_stranger: Callable[[str], None]
    ) -> None:
        """`on_stranger` is told the address of whoever has failed the handshake."""
        self._certificate, self._on_stranger = certificate, on_stranger
        self._values: dict[bytes, bytes] = {}
        self._changed = threading.Condition()
        self._inboxes: dict[str, queue.Queue[bytes]] = {}
        self._forwarded: set[queue.Queue[bytes]] = set()
        self._handshakes = threading.Semaphore(_MOST_HANDSHAKES)
        self._listener = listener

    def push(self, inbox: str, data: bytes) -> None:
        """It is dropped if nobody follows the inbox: that host is lost, or soon will be."""
        if waiting := self._inboxes.get(inbox):
            waiting.put(data)

    def follow(self, inbox: str) -> Iterator[bytes]:
        """Host 0's own inbox. Only now are the others let in, so that none of it is dropped."""
        waiting = self._inboxes[inbox] = queue.Queue()
        threading.Thread(target=self._accept, args=(self._listener,), daemon=True).start()
        return iter(waiting.get, None)

    def flush(self) -> None:
        """Returns once all that has been pushed is sent. The supervisor limits this wait."""
        for waiting in list(self._inboxes.values()):
            while waiting.unfinished_tasks and waiting in self._forwarded:
                time.sleep(0.001)

    def _accept(self, listener: socket.socket) -> None:
        while True:
            self._handshakes.acquire()  # So that strangers cannot use up our threads.
            try:
                connected, (address, *_) = listener.accept()
            except OSError:
                self._handshakes.release()
                time.sleep(0.1)  # We may be out of file descriptors.
            else:
                threading.Thread(target=self._serve, args=(connected, address), daemon=True).start()

    def _serve(self, connected: socket.socket, address: str) -> None:
        try:
            wire = Wire(connected, self._certificate, is_server=True)
        except OSError as error:
            connected.close()
            if type(error) in (ssl.SSLError, ssl.SSLCertVerificationError):
                self._on_stranger(address)
            return
        finally:
            self._handshakes.release()
        with contextlib.closing(wire), contextlib.suppress(OSError):
            while True:
                match wire.receive():
                    case b"push", inbox, data:
                        self.push(inbox.decode(), data)
                    case b"follow", inbox:
                        return self._forward(inbox.decode(), wire)
                    case b"wait", seconds, *keys:
                        wire.send(b"%d" % self._wait(keys, float(seconds), wire))
                    case request:
                        with self._changed:
                            answer = self._carry_out(request)
                        wire.send(answer)

    def _forward(self, inbox: str, wire: Wire) -> None:
        waiting = self._inboxes[inbox] = queue.Queue()
        self._forwarded.add(waiting)
        try:
            wire.send()  # From now on nothing is dropped.
            while True:
                try:
                    wire.send(waiting.get(timeout=_WAKE_S))
                    waiting.task_done()
                except queue.Empty:
                    _check_client(wire)
        finally:
            self._forwarded.discard(waiting)
            del self._inboxes[inbox]

    def _wait(self, keys: Sequence[bytes], timeout_s: float, wire: Wire) -> bool:
        deadline_s = time.monotonic() + timeout_s
        with self._changed:
            while not all(key in self._values for key in keys):
                if (left_s := deadline_s - time.monotonic()) <= 0:
                    return False
                _check_client(wire)
                self._changed.wait(min(left_s, _WAKE_S))
        return True

    def _carry_out(self, request: Sequence[bytes]) -> bytes:
        """Each means what it does in torch's stores."""
        values = self._values
        match request:
            case b"get", key:
                return values.get(key, b"")
            case b"delete", key:
                return b"%d" % (values.pop(key, None) is not None)
            case (b"count",):
                return b"%d" % len(values)
            case b"set", key, value:
                values[key] = value
            case b"append", key, value:
                values[key] = values.get(key, b"") + value
            case b"add", key, amount:
                values[key] = b"%d" % (int(values.get(key, b"0")) + int(amount))
            case b"compare_set", key, expected, value:
                if values.get(key, b"") != expected:
                    return values.get(key, expected)
                values[key] = value
            case _:
                raise ConnectionError("the request is of another version of Tenure")
        self._changed.notify_all()
        return values[key]


def _check_client(wire: Wire) -> None:
    """A client that waits sends nothing, so anything to read is the end of its connection."""
    poll = select.poll()
    poll.register(wire.socket, select.POLLIN)
    if poll.poll(0):
        raise ConnectionResetError("the client has gone")
