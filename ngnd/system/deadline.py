"""A time limit on a whole exchange. A socket's own timeout starts again at every byte."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterator

from ngnd.core.problem import InvalidError


class Wires:
    """Sockets that another thread may cut, which ends any call that waits on them."""

    def __init__(self) -> None:
        self.is_cut = False
        self._held: list[socket.socket] = []

    def hold(self, fd: int) -> None:
        """Keeps a copy, as the owner may close its descriptor, and the number be reused."""
        self._held.append(socket.socket(fileno=os.dup(fd)))
        if self.is_cut:
            self.cut()

    def cut(self) -> None:
        self.is_cut = True
        for link in self._held[:]:
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def release(self) -> None:
        while self._held:
            self._held.pop().close()


@contextlib.contextmanager
def deadline(seconds: float) -> Iterator[Callable[[int], None]]:
    """Gives a function that takes a socket's descriptor. When time is up, it is shut down."""
    wires = Wires()
    timer = threading.Timer(seconds, wires.cut)
    timer.daemon = True
    timer.start()
    try:
        yield wires.hold
    finally:
        timer.cancel()
        timer.join()
        wires.release()
        if wires.is_cut:
            raise InvalidError(f"no full answer within {seconds:g}s") from None
