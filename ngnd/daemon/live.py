"""A project's live endpoint, which runs the code that the dashboard's editor sends.

Every `ngn run` carries it, so until someone connects it is one socket and one blocked thread.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import socket
import threading
import time
from collections.abc import Callable

from ngnd.core.loopback import ADDRESS
from ngnd.core.place import Place
from ngnd.core.problem import RefusedError
from ngnd.core.settings import Settings

DEFAULT_PORT = 4545
MAX_CODE = 1 << 20  # bytes
MAX_CLIENTS = 8


def pass_file(place: Place) -> str:
    """Where the URL and token are kept. On a command line, `ps` would show them to anyone."""
    return os.path.join(place.state, "live.json")


def start(settings: Settings) -> tuple[str, Callable[[], None]]:
    """Listen on the settings' port. Returns the URL, and a function that stops it."""
    listener = _listen(DEFAULT_PORT if settings.port is None else settings.port)
    url = f"http://{ADDRESS}:{listener.getsockname()[1]}"
    token = os.urandom(24).hex()  # importing secrets would load OpenSSL
    path = pass_file(settings.place)
    with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        os.fchmod(file.fileno(), 0o600)
        json.dump({"url": url, "token": token}, file)
    thread = threading.Thread(
        target=_accept, args=(listener, token, settings.place.socket), name="live", daemon=True
    )
    thread.start()

    def stop() -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        listener.shutdown(socket.SHUT_RDWR)  # wakes accept, as close would not
        thread.join()
        listener.close()

    return url, stop


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((ADDRESS, port))
    except OSError as error:
        if port == DEFAULT_PORT and error.errno == errno.EADDRINUSE:
            return _listen(0)  # most likely another project has it
        raise RefusedError(
            f"port: cannot listen on {ADDRESS}:{port} ({os.strerror(error.errno or 0)}); "
            "choose another port in ngn.yaml"
        ) from None


def _accept(listener: socket.socket, token: str, control: str) -> None:
    seats = threading.Semaphore(MAX_CLIENTS)

    def serve(link: socket.socket) -> None:
        try:
            from ngnd.daemon.live_request import LiveRequest

            with contextlib.suppress(OSError):  # the client left
                LiveRequest(link, token, control, MAX_CODE)
        finally:
            link.close()
            seats.release()

    while True:
        try:
            link, _ = listener.accept()
        except OSError as error:
            if error.errno == errno.EINVAL:  # it was shut down
                return
            time.sleep(0.1)  # out of descriptors, for now
            continue
        if seats.acquire(blocking=False):
            threading.Thread(target=serve, args=(link,), name="live", daemon=True).start()
        else:
            link.close()
