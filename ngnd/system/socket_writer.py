"""Writing to a stream socket without blocking."""

from __future__ import annotations

import socket


class SocketWriter:
    """Sends what the socket will take, and buffers the rest.

    While `pending_bytes` is not zero, call `flush` whenever the socket becomes writable. If the
    peer has gone, the data is dropped: the socket's reader sees the end of file and handles it.
    """

    def __init__(self, stream: socket.socket) -> None:
        self._socket = stream
        self._buffer = bytearray()

    @property
    def pending_bytes(self) -> int:
        return len(self._buffer)

    def write(self, data: bytes) -> None:
        self._buffer += data
        self.flush()

    def flush(self) -> None:
        if not self._buffer:
            return
        try:
            sent = self._socket.send(self._buffer, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return
        except OSError:
            self._buffer.clear()
        else:
            del self._buffer[:sent]
