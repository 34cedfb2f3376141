"""The daemon's socket to one supervisor."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import socket
import termios
from collections.abc import Callable
from typing import TYPE_CHECKING

from ngnd.core.messages import Decoder, encode
from ngnd.system.socket_writer import SocketWriter

if TYPE_CHECKING:
    from ngnd.core.messages import Message

_READ_BYTES = 64 << 10


class SupervisorConnection:
    """Sends and receives messages on a non-blocking socket, from the running event loop."""

    def __init__(
        self,
        stream: socket.socket,
        on_message: Callable[[Message], None],
        on_disconnect: Callable[[], None],
    ) -> None:
        self._socket = stream
        self._on_message = on_message
        self._on_disconnect = on_disconnect
        self._loop = asyncio.get_running_loop()
        self._decoder = Decoder()
        self._writer = SocketWriter(stream)
        self._waiting_to_write = False
        self.received_bytes = 0
        self._loop.add_reader(stream.fileno(), self._read)

    def send(self, message: Message) -> None:
        self._write(encode(message))

    def send_with_descriptors(self, message: Message, descriptors: list[int]) -> None:
        """Only for the first message, since it bypasses the write buffer."""
        data = encode(message)
        with contextlib.suppress(ConnectionError):  # the next read reports the disconnection
            sent = socket.send_fds(self._socket, [data], descriptors)
            self._write(data[sent:])

    def has_unread_messages(self) -> bool:
        """Whether the supervisor has yet to read something that was sent to it."""
        return any(fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4)))

    def stop_reading(self) -> None:
        self._loop.remove_reader(self._socket.fileno())

    def detach(self) -> socket.socket:
        """Stop using the socket, and return it still open."""
        self.stop_reading()
        self._stop_writing()
        return self._socket

    def _write(self, data: bytes) -> None:
        self._writer.write(data)
        if self._writer.pending_bytes and not self._waiting_to_write:
            self._waiting_to_write = True
            self._loop.add_writer(self._socket.fileno(), self._flush)

    def _flush(self) -> None:
        self._writer.flush()
        if not self._writer.pending_bytes:
            self._stop_writing()

    def _stop_writing(self) -> None:
        if self._waiting_to_write:
            self._waiting_to_write = False
            self._loop.remove_writer(self._socket.fileno())

    def _read(self) -> None:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._on_disconnect()
            return
        self.received_bytes += len(data)
        for message in self._decoder.feed(data):
            self._on_message(message)
