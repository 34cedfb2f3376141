"""A project's live endpoint, which runs the code that the dashboard's editor sends.

Every `ngn run` carries it, so until someone connects it is one socket and one blocked thread.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import socket
from collections.abc import Callable

from ngnd.core.locations import Locations
from ngnd.core.loopback import ADDRESS
from ngnd.core.problem import RefusedError
from ngnd.core.settings import Settings
from ngnd.daemon.listener import serve
from ngnd.sources.settings_file import LIVE_PORT

MAX_CODE = 1 << 20  # bytes


def pass_file(locations: Locations) -> str:
    """Where the URL and token are kept. On a command line, `ps` would show them to anyone."""
    return os.path.join(locations.state, "live.json")


def start(settings: Settings) -> tuple[str, Callable[[], None]]:
    """Listen on the settings' port. Returns the URL, and a function that stops it."""
    assert settings.port is not None
    listener = _listen(settings.port)
    url = f"http://{ADDRESS}:{listener.getsockname()[1]}"
    token = os.urandom(24).hex()  # importing secrets would load OpenSSL
    path = pass_file(settings.locations)
    with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        os.fchmod(file.fileno(), 0o600)
        json.dump({"url": url, "token": token}, file)

    def handle(link: socket.socket) -> None:
        from ngnd.daemon.live_request import LiveRequest

        LiveRequest(link, token, settings.locations.socket, MAX_CODE)

    stop_serving = serve(listener, handle, "live")

    def stop() -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        stop_serving()

    return url, stop


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((ADDRESS, port))
    except OSError as error:
        if port == LIVE_PORT and error.errno == errno.EADDRINUSE:
            return _listen(0)  # most likely another project has it
        raise RefusedError(
            f"port: cannot listen on {ADDRESS}:{port} ({os.strerror(error.errno or 0)}); "
            "choose another port in ngn.yaml"
        ) from None
