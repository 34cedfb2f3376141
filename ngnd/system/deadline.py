"""A time limit on a whole exchange. A socket's own timeout starts again at every byte."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterator

from ngnd.core.problem import InvalidError


class SocketInterrupter:
    """Lets another thread shut sockets down, which ends any call that is blocked on them."""

    def __init__(self) -> None:
        self.interrupted = False
        self._sockets: list[socket.socket] = []

    def watch(self, fd: int) -> None:
        """Keeps a duplicate, as the owner may close its descriptor, and the number be reused."""
        self._sockets.append(socket.socket(fileno=os.dup(fd)))
        if self.interrupted:
            self.interrupt()

    def interrupt(self) -> None:
        self.interrupted = True
        for duplicate in self._sockets[:]:
            with contextlib.suppress(OSError):
                duplicate.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        while self._sockets:
            self._sockets.pop().close()


@contextlib.contextmanager
def deadline(timeout_s: float) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes a socket's descriptor, to be shut down when time is up."""
    interrupter = SocketInterrupter()
    timer = threading.Timer(timeout_s, interrupter.interrupt)
    timer.daemon = True
    timer.start()
    try:
        yield interrupter.watch
    finally:
        timer.cancel()
        timer.join()
        interrupter.close()
        if interrupter.interrupted:
            raise InvalidError(f"no full answer within {timeout_s:g}s") from None
