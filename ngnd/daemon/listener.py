"""Serving a TCP socket from threads. Until someone connects, that is one blocked thread."""

from __future__ import annotations

import contextlib
import errno
import socket
import threading
import time
from collections.abc import Callable

from ngnd.core.problem import InvalidError
from ngnd.system.deadline import deadline

MAX_CLIENTS = 8
PATIENCE = 20  # seconds for a whole request and its answer


def serve(
    listener: socket.socket, handle: Callable[[socket.socket], object], name: str
) -> Callable[[], None]:
    """Call `handle` for each client, on a thread of its own. Returns a function that stops it."""
    seats = threading.Semaphore(MAX_CLIENTS)

    def attend(link: socket.socket) -> None:
        try:
            # The client may leave, or drip.
            with link, contextlib.suppress(OSError, InvalidError), deadline(PATIENCE) as guard:
                guard(link.fileno())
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
            if not seats.acquire(blocking=False):
                link.close()
                continue
            try:
                threading.Thread(target=attend, args=(link,), name=name, daemon=True).start()
            except RuntimeError:  # out of threads, for now
                seats.release()
                link.close()

    def stop() -> None:
        listener.shutdown(socket.SHUT_RDWR)  # wakes accept, as close would not
        thread.join()
        listener.close()

    thread = threading.Thread(target=accept, name=name, daemon=True)
    thread.start()
    return stop
