"""A limit on a whole exchange with a server, however slowly it drips."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterator

from ngnd.core.problem import InvalidError


@contextlib.contextmanager
def deadline(seconds: float) -> Iterator[Callable[[int], None]]:
    """Gives a function that takes a socket's descriptor. When time is up, it is shut down."""
    sockets: list[socket.socket] = []
    late = threading.Event()

    def cut() -> None:
        late.set()
        for link in sockets:
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def guard(fd: int) -> None:
        sockets.append(socket.socket(fileno=os.dup(fd)))
        if late.is_set():
            cut()

    timer = threading.Timer(seconds, cut)
    timer.daemon = True
    timer.start()
    try:
        yield guard
    finally:
        timer.cancel()
        timer.join()
        for link in sockets:
            link.close()
        if late.is_set():
            raise InvalidError(f"no full answer within {seconds:g}s") from None
