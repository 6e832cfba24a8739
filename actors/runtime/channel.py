"""This module sends pickled objects and file descriptors over one end of a pipe.

Nothing here blocks unless it says so: what the pipe cannot take yet waits in an outbox, and half a
message waits in an inbox. A peer that dies in mid-message loses that message and no other.
"""

import array
import pickle
import select
import socket
import struct
from collections import deque

from tenure.actors.runtime.descriptors import Descriptor, in_transit

_HEADER = struct.Struct("<QH")  # The pickle's size in bytes, and how many descriptors go with it.
_MOST_DESCRIPTORS = 253  # The kernel's limit for one write.
_ANCILLARY_BYTES = socket.CMSG_SPACE(4 * _MOST_DESCRIPTORS)
_READ_BYTES = 1 << 16
_JOINED_BYTES = 1 << 13
_SEND = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_RECEIVE_OR_WAIT = int(socket.MSG_CMSG_CLOEXEC)
_RECEIVE = _RECEIVE_OR_WAIT | int(socket.MSG_DONTWAIT)


class _Several(list[object]):
    """Messages that travel in one pickle, which names each of their classes only once."""


class Channel:
    """A `Channel` owns one end of a pipe, and frames each object as a header and a pickle.

    The pipe is a Unix socket, so each `Descriptor` inside an object can travel beside the pickle.
    """

    def __init__(self, end: Descriptor) -> None:
        self._socket = socket.socket(fileno=end.detach())
        self._socket.setblocking(True)
        self._outbox: deque[tuple[bytes | memoryview, list[Descriptor]]] = deque()
        self._unpickled = _Several()
        """What `queue_unchanging` has been given since the outbox last grew."""
        self._inbox = bytearray()
        self._arrived: deque[Descriptor] = deque()
        """The descriptors that have been received, for messages that are not yet unpickled."""
        self.ended = False
        """The peer has closed its end, and all that it sent has been received."""
        self.broken = False
        """The peer takes nothing more. What is sent from now on is dropped."""

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def backlog(self) -> int:
        """The number of writes that wait in the outbox."""
        return len(self._outbox) + bool(self._unpickled)

    def send(self, item: object) -> bool:
        """Queues `item` and sends what fits. Returns whether the outbox is now empty."""
        self.queue(item)
        return self.flush()

    def queue(self, item: object) -> None:
        """Adds `item` to the outbox. Small messages that wait together go in one write."""
        self._pickle_waiting()
        self._add_to_outbox(item)

    def queue_unchanging(self, item: object) -> None:
        """Queues an item that nobody will change, so that it can be pickled along with the next."""
        self._unpickled.append(item)

    def _pickle_waiting(self) -> None:
        if waiting := self._unpickled:
            self._unpickled = _Several()
            self._add_to_outbox(waiting if len(waiting) > 1 else waiting[0])

    def _add_to_outbox(self, item: object) -> None:
        descriptors: list[Descriptor] = []
        in_transit.outgoing = descriptors
        try:
            body = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
        finally:
            in_transit.outgoing = None
        data = _HEADER.pack(len(body), len(descriptors)) + body
        while len(descriptors) > _MOST_DESCRIPTORS:  # Each such lot goes with one byte of its own.
            self._outbox.append((data[:1], descriptors[:_MOST_DESCRIPTORS]))
            data, descriptors = data[1:], descriptors[_MOST_DESCRIPTORS:]
        if (  # Descriptors go with a write's first byte, so a message with any starts a new write.
            self._outbox
            and not descriptors
            and len(data) + len(self._outbox[-1][0]) < _JOINED_BYTES
        ):
            earlier, descriptors = self._outbox.pop()
            data = b"".join((earlier, data))
        self._outbox.append((data, descriptors))

    def flush(self) -> bool:
        """Sends what fits. Returns whether the outbox is now empty."""
        self._pickle_waiting()
        while self._outbox and not self.broken:
            data, descriptors = self._outbox[0]
            try:
                if descriptors:
                    fds = array.array("i", [descriptor.fileno() for descriptor in descriptors])
                    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)]
                    sent = self._socket.sendmsg([data], rights, _SEND)
                else:
                    sent = self._socket.send(data, _SEND)
            except BlockingIOError:
                return False
            except ConnectionError:
                self.broken = True
                break
            if sent == len(data):
                self._outbox.popleft()
            else:  # The descriptors have gone with the first piece.
                self._outbox[0] = (memoryview(data)[sent:], [])
        self._outbox.clear()
        return True

    def receive(self, *, block: bool = False) -> list[object]:
        """Reads once, and returns the messages that this completes."""
        return self._parse() if self._read(_RECEIVE_OR_WAIT if block else _RECEIVE) else []

    def receive_all(self) -> list[object]:
        """Returns every whole message that is in the pipe, such as a dead peer's last ones."""
        while self._read(_RECEIVE):
            pass
        return self._parse()

    def wait(self, timeout_s: float | None) -> bool:
        """Blocks until there is something to read, or the outbox can be sent.

        Returns False if the timeout comes first.
        """
        poller = select.poll()
        poller.register(self._socket, select.POLLIN | (select.POLLOUT if self.backlog else 0))
        return bool(poller.poll(None if timeout_s is None else max(timeout_s, 0) * 1000))

    def close(self) -> None:
        self.ended = self.broken = True
        self._outbox.clear()
        self._unpickled.clear()
        self._arrived.clear()
        self._socket.close()

    def _read(self, flags: int) -> bool:
        """Reads once into the inbox, and returns whether anything came."""
        if self.ended:
            return False
        try:
            data, ancillary, _, _ = self._socket.recvmsg(_READ_BYTES, _ANCILLARY_BYTES, flags)
        except BlockingIOError:
            return False
        except ConnectionError:
            data, ancillary = b"", []
        for _, _, rights in ancillary:
            self._arrived.extend(Descriptor(fd) for fd in array.array("i", rights))
        self._inbox += data
        self.ended = not data
        return bool(data)

    def _parse(self) -> list[object]:
        """Takes the whole messages out of the inbox, and unpickles them."""
        items: list[object] = []
        inbox = self._inbox
        while len(inbox) >= _HEADER.size:
            size, descriptors = _HEADER.unpack_from(inbox)
            end = _HEADER.size + size
            if len(inbox) < end:
                break
            body = inbox[_HEADER.size : end]
            del inbox[:end]
            if descriptors:
                in_transit.incoming = self._arrived
            item = pickle.loads(body)
            items += item if type(item) is _Several else (item,)
        return items
