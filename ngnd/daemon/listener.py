"""Serving a TCP socket from threads. Until someone connects, that is one blocked thread."""

from __future__ import annotations

import contextlib
import errno
import socket
import threading
import time
from collections.abc import Callable

MAX_CLIENTS = 8


def serve(
    listener: socket.socket, handle: Callable[[socket.socket], object], name: str
) -> Callable[[], None]:
    """Call `handle` for each client, on a thread of its own. Returns a function that stops it."""
    seats = threading.Semaphore(MAX_CLIENTS)

    def attend(link: socket.socket) -> None:
        try:
            with link, contextlib.suppress(OSError):  # the client left
                handle(link)
        finally:
            seats.release()

    def accept() -> None:
        while True:
            try:
                link, _ = listener.accept()
            except OSError as error:
                if error.errno == errno.EINVAL:  # it was shut down
                    return
                time.sleep(0.1)  # out of descriptors, for now
                continue
            if seats.acquire(blocking=False):
                threading.Thread(target=attend, args=(link,), name=name, daemon=True).start()
            else:
                link.close()

    def stop() -> None:
        listener.shutdown(socket.SHUT_RDWR)  # wakes accept, as close would not
        thread.join()
        listener.close()

    thread = threading.Thread(target=accept, name=name, daemon=True)
    thread.start()
    return stop
